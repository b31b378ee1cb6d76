//! All the memory of one call, and the checks that concern it as a whole.

use std::ops::Range;
use std::sync::Arc;

use super::region::Origin;
use super::{Allocation, Argument, overlap};
use crate::runtime::backend::RowOffsets;
use crate::runtime::stream::Access;
use crate::{ArgumentKind, Device, Result};

/// How many arguments fit on the stack. A grouped NVFP4 dual GEMM with every option has fewer.
const ON_STACK: usize = 24;

/// A list of arguments of any length. Only those beyond [`ON_STACK`] go to the heap.
#[derive(Default)]
pub(crate) struct Arguments<'a> {
    slots: [Option<Argument<'a>>; ON_STACK],
    len: usize,
    overflow: Vec<Argument<'a>>,
}

impl<'a> Arguments<'a> {
    pub fn of(required: &[Argument<'a>]) -> Self {
        let mut arguments = Self::default();
        required.iter().for_each(|&argument| arguments.add(&[Some(argument)]));
        arguments
    }

    /// Adds those of `optional` that are present.
    pub fn add(&mut self, optional: &[Option<Argument<'a>>]) {
        for &argument in optional.iter().flatten() {
            match self.slots.get_mut(self.len) {
                Some(slot) => (*slot, self.len) = (Some(argument), self.len + 1),
                None => self.overflow.push(argument),
            }
        }
    }

    fn iter(&self) -> impl Iterator<Item = &Argument<'a>> + Clone {
        self.slots[..self.len].iter().flatten().chain(&self.overflow)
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
                // Borrowing keeps owned views apart, the halves of a split too. A placeholder is nowhere.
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

    /// The addresses that the call can write.
    pub fn written(&self) -> impl Iterator<Item = Range<u64>> {
        self.iter()
            .filter(|argument| argument.access == Access::Exclusive)
            .map(|argument| argument.addresses())
    }

    /// The addresses of the raw views among them, whose other users the library cannot see.
    pub fn raw(&self) -> impl Iterator<Item = Range<u64>> {
        self.iter()
            .filter(|argument| matches!(argument.origin, Origin::Raw))
            .map(|argument| argument.addresses())
    }

    /// The offsets that divide the output's rows into groups or sequences, if there are any.
    pub fn row_offsets(&self) -> Option<RowOffsets> {
        let offsets = self.iter().find(|argument| matches!(argument.name, "group_offsets" | "q_offsets"))?;
        Some(RowOffsets { address: offsets.address, len: offsets.layout.len() })
    }

    /// The owned memory among them, for `Stream::enqueue`.
    pub fn uses(&self) -> impl Iterator<Item = (&'a Arc<Allocation>, Access)> + Clone {
        self.iter().filter_map(|argument| Some((argument.region.allocation()?, argument.access)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::memory::{Layout, Region};
    use crate::{DType, Error};

    #[test]
    fn arguments_beyond_the_stack_are_checked_too() {
        let word =
            |index| Region::raw(4096 + 4 * index, Layout::contiguous(&[1]).unwrap(), DType::F32).unwrap();
        let words = Vec::from_iter((0..3 * ON_STACK as u64).map(word));
        let mut all = Arguments::default();
        words.iter().for_each(|word| all.add(&[None, Some(word.input("input"))]));
        assert_eq!(all.iter().count(), words.len());
        assert!(all.check_overlap().is_ok());
        all.add(&[words.last().map(|word| word.output("last"))]);
        assert!(matches!(all.check_overlap(), Err(Error::Argument { argument: "last", .. })));
    }
}
