//! Pinned host memory, and the queued copies between it and the device.

use std::marker::PhantomData;
use std::sync::Arc;
use std::{fmt, slice};

use super::copy::runs;
use super::{Allocation, Argument, Arguments, Layout};
use crate::runtime::backend::Launcher;
use crate::runtime::stream::{Access, Users};
use crate::{ArgumentKind, Device, Element, Result, Stream, View, ViewMut, lock, try_lock};

/// Page-locked host memory, which the device copies to and from while the host goes on.
///
/// [`ViewMut::copy_from_pinned`] and [`View::copy_to_pinned`] queue the copies, and a graph can capture them.
/// The host reaches the elements through [`as_slice`](Self::as_slice) and [`as_mut_slice`](Self::as_mut_slice),
/// which first wait for the copies that they would race with. They do not wait for work that was queued after
/// those, so two buffers that are used in turn keep the device busy. Dropping the buffer waits for its copies.
///
/// ```
/// use ferrofuse::{Buffer, Device, PinnedBuffer, SimulatorOptions};
///
/// let device = Device::simulator(SimulatorOptions::new());
/// let stream = device.stream()?;
/// let mut tokens = Buffer::<u32>::zeros(&stream, &[2])?;
/// let mut host = PinnedBuffer::<u32>::zeros(&device, 4)?;
///
/// host.as_mut_slice()?[..2].copy_from_slice(&[7, 8]);
/// tokens.view_mut().copy_from_pinned(&stream, &host, 0)?;
/// tokens.view().copy_to_pinned(&stream, &mut host, 2)?;
/// assert_eq!(host.as_slice()?, [7, 8, 7, 8]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
pub struct PinnedBuffer<T> {
    memory: Arc<Allocation>,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Element> PinnedBuffer<T> {
    /// Allocates `len` zeros, for copies to and from `device`. Pinning is slow, so keep the buffer for many copies.
    ///
    /// # Errors
    /// [`OutOfMemory`](crate::Error::OutOfMemory), if the host cannot pin so much.
    pub fn zeros(device: &Device, len: usize) -> Result<Self> {
        let bytes = Layout::contiguous(&[len])?.len() * size_of::<T>();
        let memory = Allocation::pinned(&device.backend, bytes)?;
        // SAFETY: the allocation has `bytes`, and nothing else knows of it yet.
        unsafe { memory.host_pointer().write_bytes(0, bytes) };
        Ok(Self { memory, len, element: PhantomData })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether every copy that was queued to or from this buffer is known to be done. It never waits, so it may be
    /// false while another thread is in a call on this buffer.
    pub fn is_ready(&self) -> bool {
        try_lock(&self.memory.users).is_some_and(|users| users.are_over())
    }

    /// Waits for the queued copies into this buffer, and lends its elements.
    pub fn as_slice(&self) -> Result<&[T]> {
        lock(&self.memory.users).wait_for_writer()?;
        // SAFETY: the memory is aligned and holds `len` elements, for which any bits are valid. No copy is writing
        // it. Queueing one takes `&mut self`, or a replay whose caller has promised that no slice is borrowed.
        Ok(unsafe { slice::from_raw_parts(self.memory.host_pointer().cast(), self.len) })
    }

    /// Waits for all queued copies to and from this buffer, and lends its elements for writing.
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        let mut users = lock(&self.memory.users);
        users.wait()?;
        *users = Users::default();
        // SAFETY: as in `as_slice`, and no copy is reading it either.
        Ok(unsafe { slice::from_raw_parts_mut(self.memory.host_pointer().cast(), self.len) })
    }

    /// Checks and orders a copy between `view` and the elements from `offset` on. Then it calls `copy` with the
    /// device address, the host pointer and the bytes of each contiguous run.
    fn transfer(
        &self,
        stream: &Stream,
        view: Argument<'_>,
        (name, access): (&'static str, Access),
        offset: usize,
        copy: impl Fn(&Launcher<'_>, u64, *mut u8, usize) -> Result<()>,
    ) -> Result<()> {
        let (device, count) = (stream.device(), view.layout.len());
        if offset.checked_add(count).is_none_or(|end| end > self.len) {
            let rule = format!("the copy takes {count} from offset {offset}");
            return Err(ArgumentKind::Shape.error(name, format!("has {} elements", self.len), rule));
        }
        if !device.is(&self.memory.backend) {
            let rule = format!("it must be pinned for the stream's device, {}", device.name());
            return Err(ArgumentKind::Device.error(name, "belongs to another device", rule));
        }
        let arguments = Arguments::of(&[view]);
        arguments.check(device)?;
        // The buffer could not know when that graph's replays use it.
        stream.refuse_in_foreign_capture("put pinned memory into another library's graph")?;
        stream.enqueue(arguments.uses().chain([(&self.memory, access)]), |launcher| {
            let (run, addresses) = runs(&view, view.layout.contiguous_from());
            addresses.enumerate().try_for_each(|(index, address)| {
                let host = self.memory.host_pointer().wrapping_add((offset + index * run) * size_of::<T>());
                copy(launcher, address, host, run * size_of::<T>())
            })
        })
    }
}

impl<T: Element> View<'_, T> {
    /// Queues a copy of the elements, in row-major order, to those of `destination` from `offset` on.
    ///
    /// # Errors
    /// If `destination` is too short or belongs to another device, or if another library is capturing `stream`.
    pub fn copy_to_pinned(
        &self,
        stream: &Stream,
        destination: &mut PinnedBuffer<T>,
        offset: usize,
    ) -> Result<()> {
        let (from, to) = (self.region.input("self"), ("destination", Access::Exclusive));
        // SAFETY: each run lies inside the view and inside the buffer, and `transfer` has ordered both.
        destination.transfer(stream, from, to, offset, |launcher, device, host, bytes| unsafe {
            launcher.backend.copy_to_pinned(launcher.stream, host, device, bytes)
        })
    }
}

impl<T: Element> ViewMut<'_, T> {
    /// Queues filling this view, in row-major order, with the elements of `source` from `offset` on.
    ///
    /// # Errors
    /// If `source` is too short or belongs to another device, or if another library is capturing `stream`.
    pub fn copy_from_pinned(
        &mut self,
        stream: &Stream,
        source: &PinnedBuffer<T>,
        offset: usize,
    ) -> Result<()> {
        let (to, from) = (self.region.output("self"), ("source", Access::Shared));
        // SAFETY: each run lies inside the view and inside the buffer, and `transfer` has ordered both.
        source.transfer(stream, to, from, offset, |launcher, device, host, bytes| unsafe {
            launcher.backend.copy_from_pinned(launcher.stream, device, host, bytes)
        })
    }
}

impl<T: Element> fmt::Debug for PinnedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PinnedBuffer")
            .field("dtype", &T::DTYPE)
            .field("len", &self.len)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;
    use std::time::Duration;

    use super::*;
    use crate::SimulatorOptions;

    #[test]
    fn is_ready_does_not_wait_for_a_thread_that_waits() -> Result<()> {
        let buffer = PinnedBuffer::<u32>::zeros(&Device::simulator(SimulatorOptions::new()), 1)?;
        let (sender, receiver) = mpsc::channel();
        let answer = thread::scope(|scope| {
            // `as_slice` holds this lock for as long as it waits.
            let _waiting = lock(&buffer.memory.users);
            scope.spawn(|| sender.send(buffer.is_ready()));
            receiver.recv_timeout(Duration::from_secs(30))
        });
        assert_eq!(answer, Ok(false));
        assert!(buffer.is_ready());
        Ok(())
    }
}
