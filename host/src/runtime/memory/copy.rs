//! Copies and fills. Each takes one transfer for each contiguous run of its views.

use super::{Argument, Arguments, Layout};
use crate::runtime::backend::Launcher;
use crate::runtime::stream::Users;
use crate::{ArgumentKind, Element, Error, Result, Stream, View, ViewMut, lock};

impl<T: Element> View<'_, T> {
    /// Copies the elements to the host in row-major order, after the stream's earlier work. Blocks until done.
    pub fn to_vec(&self, stream: &Stream) -> Result<Vec<T>> {
        stream.refuse_in_capture("copy to the host")?;
        let from = self.region.input("self");
        transfer(stream, [from], |Launcher { backend, stream }| {
            let mut data = Vec::new();
            data.try_reserve_exact(self.len())
                .map_err(|_| Error::OutOfMemory { bytes: Some(self.len() * size_of::<T>()) })?;
            data.resize(self.len(), T::zeroed());
            let (run, addresses) = runs(&from, from.layout.contiguous_from());
            for (to, from) in data.chunks_mut(run).zip(addresses) {
                // SAFETY: the run lies inside the view, which `transfer` has checked and ordered.
                unsafe { backend.download(*stream, bytemuck::cast_slice_mut(to), from) }?;
            }
            Ok(data)
        })
    }
}

impl<T: Element> ViewMut<'_, T> {
    /// Copies `data` from the host in row-major order, after the stream's earlier work. Blocks until done.
    pub fn copy_from_slice(&mut self, stream: &Stream, data: &[T]) -> Result<()> {
        check_len(data.len(), &self.region.layout)?;
        stream.refuse_in_capture("copy from the host")?;
        let to = self.region.output("self");
        transfer(stream, [to], |Launcher { backend, stream }| {
            let (run, addresses) = runs(&to, to.layout.contiguous_from());
            // SAFETY: each run lies inside the view, which `transfer` has checked and ordered.
            addresses
                .zip(data.chunks(run))
                .try_for_each(|(to, from)| unsafe { backend.upload(*stream, to, bytemuck::cast_slice(from)) })
        })?;
        if let Some(memory) = to.allocation().filter(|_| !data.is_empty()) {
            // The copy followed all earlier uses and is done, so uploaded weights never tie two streams together.
            *lock(&memory.users) = Users::default();
        }
        Ok(())
    }

    /// Queues a copy from `source`, which has the same shape and is on the same device.
    pub fn copy_from<'s>(&mut self, stream: &Stream, source: impl Into<View<'s, T>>) -> Result<()> {
        let source = source.into();
        let (to, from) = (self.region.output("self"), source.region.input("source"));
        from.expect_shape(to.shape(), "as the destination")?;
        transfer(stream, [to, from], |Launcher { backend, stream }| {
            let outer = to.layout.contiguous_from().max(from.layout.contiguous_from());
            let ((run, to), (_, from)) = (runs(&to, outer), runs(&from, outer));
            // SAFETY: the runs lie inside the views, which `transfer` has found disjoint and has ordered.
            to.zip(from)
                .try_for_each(|(to, from)| unsafe { backend.copy(*stream, to, from, run * size_of::<T>()) })
        })
    }

    /// Queues setting every element to `value`.
    pub fn fill(&mut self, stream: &Stream, value: T) -> Result<()> {
        let to = self.region.output("self");
        transfer(stream, [to], |Launcher { backend, stream }| {
            let (run, mut addresses) = runs(&to, to.layout.contiguous_from());
            // SAFETY: each run lies inside the view, which `transfer` has checked and ordered.
            addresses.try_for_each(|to| unsafe { backend.fill(*stream, to, bytemuck::bytes_of(&value), run) })
        })
    }
}

pub(super) fn check_len(len: usize, layout: &Layout) -> Result<()> {
    if len == layout.len() {
        return Ok(());
    }
    let rule = format!("shape {:?} has {}", layout.shape(), layout.len());
    Err(ArgumentKind::Shape.error("data", format!("has {len} elements"), rule))
}

fn transfer<R, const N: usize>(
    stream: &Stream,
    arguments: [Argument<'_>; N],
    work: impl FnOnce(&Launcher<'_>) -> Result<R>,
) -> Result<R> {
    let arguments = Arguments::of(&arguments);
    arguments.check(stream.device())?;
    stream.enqueue(arguments.uses(), work)
}

/// The length and the addresses of the runs that the dimensions from `outer` on make up.
fn runs<'a>(argument: &Argument<'a>, outer: usize) -> (usize, impl Iterator<Item = u64> + use<'a>) {
    let region = argument.region;
    let run = region.shape()[outer..].iter().product::<usize>().max(1);
    (run, region.layout.offsets(outer).map(|offset| region.address_of(offset)))
}
