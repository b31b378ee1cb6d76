//! Copies and fills. Each takes one transfer for each contiguous run of its views.

use std::ops::RangeBounds;

use super::{Argument, Arguments, Layout, Region};
use crate::runtime::backend::Launcher;
use crate::runtime::stream::Users;
use crate::{ArgumentKind, Element, Error, Result, Stream, View, ViewMut, lock};

impl<T: Element> View<'_, T> {
    /// Copies the elements to the host in row-major order, after the stream's earlier work. Blocks until done.
    pub fn to_vec(&self, stream: &Stream) -> Result<Vec<T>> {
        stream.refuse_in_capture("copy to the host")?;
        let from = self.region.input("self");
        let Launcher { backend, stream, .. } = blocking_transfer(stream, from)?;
        let mut data = Vec::new();
        data.try_reserve_exact(self.len())
            .map_err(|_| Error::OutOfMemory { bytes: Some(self.len() * size_of::<T>()) })?;
        data.resize(self.len(), T::zeroed());
        let (run, addresses) = runs(&from, from.layout.contiguous_from());
        for (to, from) in data.chunks_mut(run).zip(addresses) {
            // SAFETY: the run lies inside the view, which has been checked and ordered.
            unsafe { backend.download(stream, bytemuck::cast_slice_mut(to), from) }?;
        }
        Ok(data)
    }
}

impl<T: Element> ViewMut<'_, T> {
    /// Copies `data` from the host in row-major order, after the stream's earlier work. Blocks until done.
    pub fn copy_from_slice(&mut self, stream: &Stream, data: &[T]) -> Result<()> {
        check_len(data.len(), &self.region.layout)?;
        stream.refuse_in_capture("copy from the host")?;
        let to = self.region.output("self");
        let Launcher { backend, stream, .. } = blocking_transfer(stream, to)?;
        let (run, addresses) = runs(&to, to.layout.contiguous_from());
        for (to, from) in addresses.zip(data.chunks(run)) {
            // SAFETY: the run lies inside the view, which has been checked and ordered.
            unsafe { backend.upload(stream, to, bytemuck::cast_slice(from)) }?;
        }
        if let Some(memory) = to.allocation().filter(|memory| !data.is_empty() && !memory.was_split()) {
            // The copy followed all earlier uses and is done, so uploaded weights never tie two streams together.
            // A buffer that was split keeps its users: another thread may have added one meanwhile.
            *lock(&memory.users) = Users::default();
        }
        Ok(())
    }

    /// Queues a copy from `source`, which has the same shape and is on the same device.
    pub fn copy_from<'s>(&mut self, stream: &Stream, source: impl Into<View<'s, T>>) -> Result<()> {
        let source = source.into();
        let (to, from) = (self.region.output("self"), source.region.input("source"));
        from.expect_shape(to.shape(), "as the destination")?;
        // SAFETY: `transfer` has found the views disjoint, and has ordered them.
        transfer(stream, [to, from], |launcher| unsafe { copy_runs(launcher, &to, &from) })
    }

    /// Queues a copy of the indices `source` of dimension `dim` to as many from `destination` on. That is how a
    /// page of a cache is copied to another, as when two sequences stop sharing it.
    ///
    /// ```
    /// use ferrofuse::{Buffer, Device, SimulatorOptions};
    ///
    /// let stream = Device::simulator(SimulatorOptions::new()).stream()?;
    /// let mut pages = Buffer::from_slice(&stream, &[1, 2, 3, 4, 5, 6], &[3, 2])?;
    /// pages.view_mut().copy_within(&stream, 0, 2..3, 0)?;
    /// assert_eq!(pages.to_vec(&stream)?, [5, 6, 3, 4, 5, 6]);
    /// # Ok::<(), ferrofuse::Error>(())
    /// ```
    ///
    /// # Errors
    /// If either range reaches beyond the dimension, or the two overlap.
    pub fn copy_within(
        &mut self,
        stream: &Stream,
        dim: usize,
        source: impl RangeBounds<usize>,
        destination: usize,
    ) -> Result<()> {
        let layout = &self.region.layout;
        let (source, size) = (layout.range(dim, "source", source)?, layout.size_of(dim)?);
        let refuse = |kind: ArgumentKind, rule: String| {
            Err(kind.error("destination", format!("is {destination}"), rule))
        };
        if destination > size - source.len() {
            return refuse(
                ArgumentKind::Shape,
                format!("the {} indices must fit within 0..{size}", source.len()),
            );
        }
        if destination.abs_diff(source.start) < source.len() {
            return refuse(
                ArgumentKind::Overlap,
                format!("the copy must not overlap its source, {source:?}"),
            );
        }
        let to = self.region.subregion(layout.slice(dim, destination..destination + source.len())?);
        let from = self.region.subregion(layout.slice(dim, source)?);
        // SAFETY: the two are different indices of one view, whose elements `transfer` has found disjoint, and
        // which it has ordered.
        transfer(stream, [self.region.output("self")], |launcher| unsafe { copy_runs(launcher, &to, &from) })
    }

    /// Queues setting every element to `value`.
    pub fn fill(&mut self, stream: &Stream, value: T) -> Result<()> {
        let to = self.region.output("self");
        transfer(stream, [to], |Launcher { backend, stream, .. }| {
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

/// Checks and orders `argument` for a copy that is complete when it returns. Such a copy holds no lock, so other
/// threads go on queueing while this one waits.
fn blocking_transfer<'s>(stream: &'s Stream, argument: Argument<'_>) -> Result<Launcher<'s>> {
    transfer(stream, [argument], |_| Ok(())).map(|()| stream.launcher())
}

/// # Safety
/// The regions have one shape and type. They are disjoint, and valid and free of conflicting work until the copy has run.
unsafe fn copy_runs(launcher: &Launcher<'_>, to: &Region<'_>, from: &Region<'_>) -> Result<()> {
    let outer = to.layout.contiguous_from().max(from.layout.contiguous_from());
    let ((run, to_runs), (_, from_runs)) = (runs(to, outer), runs(from, outer));
    let bytes = run * to.dtype.bytes();
    // SAFETY: the caller's promise, as the runs lie inside the regions.
    to_runs
        .zip(from_runs)
        .try_for_each(|(to, from)| unsafe { launcher.backend.copy(launcher.stream, to, from, bytes) })
}

/// The length and the addresses of the runs that the dimensions from `outer` on make up.
pub(super) fn runs(region: &Region<'_>, outer: usize) -> (usize, impl Iterator<Item = u64>) {
    let run = region.shape()[outer..].iter().product::<usize>().max(1);
    (run, region.layout.offsets(outer).map(|offset| region.address_of(offset)))
}
