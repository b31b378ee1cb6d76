//! All the memory of one call, and the checks that concern it as a whole.

use std::sync::Arc;

use super::region::Origin;
use super::{Allocation, Argument, overlap};
use crate::runtime::stream::Access;
use crate::{ArgumentKind, Device, Result};

/// The most that a call has: a grouped dual GEMM on NVFP4, with every option and its workspace.
const CAPACITY: usize = 15;

/// A list of arguments on the stack.
#[derive(Default)]
pub(crate) struct Arguments<'a> {
    slots: [Option<Argument<'a>>; CAPACITY],
    len: usize,
}

impl<'a> Arguments<'a> {
    pub fn of(required: &[Argument<'a>]) -> Self {
        let mut arguments = Self::default();
        required.iter().for_each(|&argument| arguments.add(&[Some(argument)]));
        arguments
    }

    /// Adds those of `optional` that are present.
    pub fn add(&mut self, optional: &[Option<Argument<'a>>]) {
        for &argument in optional.iter().filter(|argument| argument.is_some()) {
            self.slots[self.len] = argument;
            self.len += 1;
        }
    }

    fn iter(&self) -> impl Iterator<Item = &Argument<'a>> {
        self.slots[..self.len].iter().filter_map(Option::as_ref)
    }

    /// Refuses what `device` cannot work on: placeholders, other devices' buffers and overlapping outputs.
    pub fn check(&self, device: &Device) -> Result<()> {
        for argument in self.iter() {
            let found = match argument.origin {
                Origin::Placeholder => "is a placeholder",
                Origin::Owned(memory) if !device.is(&memory.backend) => "is on another device",
                Origin::Owned(_) | Origin::Raw => continue,
            };
            let rule = format!("it must be memory of the stream's device, {}", device.name());
            return Err(ArgumentKind::Device.error(argument.name, found, rule));
        }
        self.check_overlap()
    }

    /// Refuses an output that may share memory with itself or with another argument.
    pub fn check_overlap(&self) -> Result<()> {
        for output in self.iter().filter(|argument| argument.access == Access::Exclusive) {
            if overlap::may_overlap_itself(output) {
                let found =
                    format!("has shape {:?} and strides {:?}", output.shape(), output.layout.strides());
                let rule = "an output's elements must not share memory, nor its dimensions interleave";
                return Err(ArgumentKind::Overlap.error(output.name, found, rule));
            }
            let clashes = |other: &&Argument<'_>| match (output.origin, other.origin) {
                // Borrowing keeps buffers apart, and a placeholder is nowhere.
                (Origin::Owned(_), Origin::Owned(_))
                | (Origin::Placeholder, _)
                | (_, Origin::Placeholder) => false,
                _ => !std::ptr::eq(output, *other) && overlap::may_overlap(output, other),
            };
            if let Some(other) = self.iter().find(clashes) {
                let found = format!("overlaps `{}`", other.name);
                return Err(ArgumentKind::Overlap.error(
                    output.name,
                    found,
                    "an output needs memory of its own",
                ));
            }
        }
        Ok(())
    }

    /// The owned memory among them, for `Stream::enqueue`.
    pub fn uses(&self) -> impl Iterator<Item = (&'a Arc<Allocation>, Access)> {
        self.iter().filter_map(|argument| Some((argument.region.allocation()?, argument.access)))
    }
}
