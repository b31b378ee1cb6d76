//! Streams, and how work is queued on them.

mod event;
#[cfg(feature = "cuda")]
mod from_cust;
mod graph;
mod overlap;
mod timeline;

use std::ffi::c_void;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

pub use event::Event;
pub use graph::Graph;
use graph::Uses;
use overlap::Tail;
use timeline::Timeline;
pub(crate) use timeline::{Access, Users};

use crate::runtime::backend::{Launcher, RawStream};
use crate::runtime::memory::{Allocation, Place};
use crate::{Buffer, Device, Error, Result, ViewMut, lock};

/// A queue of device work. Calls return once their work is queued. Clones name the same queue.
///
/// A [`Buffer`] may be used on any of its device's streams: the library orders conflicting uses.
///
/// ```
/// use ferrofuse::{Buffer, Device, SimulatorOptions};
///
/// let device = Device::simulator(SimulatorOptions::new());
/// let (first, second) = (device.stream()?, device.stream()?);
/// let zeros = Buffer::<f32>::zeros(&first, &[2])?;
/// assert_eq!(zeros.to_vec(&second)?, [0.0, 0.0]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Clone)]
pub struct Stream(Arc<Queue>);

struct Queue {
    device: Device,
    raw: RawStream,
    owned: bool,
    timeline: Arc<Timeline>,
    /// Set during [`Stream::capture`], which notes in `captured` the memory that the graph uses.
    capturing: AtomicBool,
    captured: Mutex<Uses>,
    /// See [`Stream::set_overlapping`].
    overlapping: AtomicBool,
    /// Shared by every `Stream` on this handle, and locked while work is queued.
    tail: Arc<Mutex<Option<Tail>>>,
    /// The workspace of calls that bring none.
    scratch: Mutex<Option<Buffer<u8>>>,
    /// The owner of `raw`, if that is `cust`. Its type is hidden, or else every executable would link its `Drop`, and so
    /// need a driver to start.
    #[cfg(feature = "cuda")]
    lender: Option<Arc<dyn Send + Sync>>,
}

impl Stream {
    pub(crate) fn create(device: &Device) -> Result<Self> {
        Ok(Self::wrap(device, device.backend.create_stream()?, true))
    }

    /// Borrows another library's `CUstream`. Null, `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD` are accepted.
    ///
    /// Make one `Stream` for the handle and keep it, rather than one for each call. It holds the workspace of
    /// `run` calls, and buffers treat two of them as two streams, which they order with events.
    ///
    /// ```
    /// use ferrofuse::{Device, SimulatorOptions, Stream};
    ///
    /// let device = Device::simulator(SimulatorOptions::new());
    /// // SAFETY: null names the default stream, which always exists, and nothing captures it.
    /// let stream = unsafe { Stream::from_raw(&device, std::ptr::null_mut()) };
    /// stream.synchronize()?;
    /// # Ok::<(), ferrofuse::Error>(())
    /// ```
    ///
    /// # Safety
    /// - `handle` is a stream of `device`'s primary context, and is not destroyed before the result and all its
    ///   clones are dropped.
    /// - If other code captures the stream into a graph, the library cannot see that graph's launches. The
    ///   caller keeps every [`Buffer`] and [`Status`](crate::Status) that the graph uses alive, and orders other
    ///   work on them against the graph. Neither the result nor a buffer used on it is dropped during the capture.
    pub unsafe fn from_raw(device: &Device, handle: *mut c_void) -> Self {
        Self::wrap(device, RawStream(handle.expose_provenance()), false)
    }

    fn wrap(device: &Device, raw: RawStream, owned: bool) -> Self {
        Self(Arc::new(Queue {
            device: device.clone(),
            raw,
            owned,
            timeline: Timeline::new(device.backend.clone(), raw),
            capturing: AtomicBool::new(false),
            captured: Mutex::default(),
            overlapping: AtomicBool::new(false),
            tail: Tail::shared(device, raw),
            scratch: Mutex::default(),
            #[cfg(feature = "cuda")]
            lender: None,
        }))
    }

    /// The `CUstream`, for queueing other libraries' work. It lives as long as this stream. Code that captures
    /// it into a graph must keep the terms of [`from_raw`](Self::from_raw).
    pub fn as_raw(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.0.raw.0)
    }

    /// The device that runs this stream's work.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Blocks until all work queued so far is done.
    pub fn synchronize(&self) -> Result<()> {
        self.refuse_in_capture("wait for a stream")?;
        self.device().backend.synchronize(self.0.raw)
    }

    /// Refuses what would fail a capture, this library's or another's, and leaves the capture intact.
    pub(crate) fn refuse_in_capture(&self, action: &'static str) -> Result<()> {
        if self.device().backend.is_capturing(self.0.raw)? { Err(Error::Capture { action }) } else { Ok(()) }
    }

    fn is_capturing_here(&self) -> bool {
        self.0.capturing.load(Ordering::Acquire)
    }

    /// As [`refuse_in_capture`](Self::refuse_in_capture), for what only [`Stream::capture`] can record.
    pub(crate) fn refuse_in_foreign_capture(&self, action: &'static str) -> Result<()> {
        if self.is_capturing_here() { Ok(()) } else { self.refuse_in_capture(action) }
    }

    /// A way to queue on this stream that orders nothing, and lets nothing overlap.
    pub(crate) fn launcher(&self) -> Launcher<'_> {
        Launcher { backend: &*self.device().backend, stream: self.0.raw, overlap: None }
    }

    /// Orders this stream after all work that conflicts with `uses`, and lets `work` queue on it. The next call
    /// does not overlap that work. An operation's kernels go through [`enqueue_call`](Self::enqueue_call).
    pub(crate) fn enqueue<'a, R>(
        &self,
        uses: impl Iterator<Item = (&'a Arc<Allocation>, Access)> + Clone,
        work: impl FnOnce(&Launcher<'_>) -> Result<R>,
    ) -> Result<R> {
        self.ordered(uses, |tail| {
            *tail = None;
            work(&self.launcher())
        })
    }

    /// Orders this stream after all work that conflicts with `uses`, and calls `work` with its tail. No other
    /// thread queues on the stream meanwhile, and the tail is forgotten wherever the stream waits for another.
    fn ordered<'a, R>(
        &self,
        uses: impl Iterator<Item = (&'a Arc<Allocation>, Access)> + Clone,
        work: impl FnOnce(&mut Option<Tail>) -> Result<R>,
    ) -> Result<R> {
        let Queue { device, raw, timeline, captured, tail, .. } = &*self.0;
        let tail = &mut *lock(tail);
        if self.is_capturing_here() {
            // Captured work does not run now. It is ordered each time its graph is replayed.
            lock(captured).extend(uses);
            return work(tail);
        }
        // No other thread can name this thread's stream later, so each call there is a timeline of its own.
        let one_call = (*raw == RawStream::PER_THREAD).then(|| Timeline::new(device.backend.clone(), *raw));
        let timeline = one_call.as_ref().unwrap_or(timeline);
        let admit = |memory: &Allocation, access, tail: &mut Option<Tail>| {
            let users = &mut *lock(&memory.users);
            let waited = users.admit(timeline, access);
            if waited.is_ok() && one_call.is_some() && memory.was_split() {
                // A thread with the other half would mark an open timeline on its own stream of that name.
                users.end_use(timeline, access);
            }
            if !matches!(waited, Ok(false)) {
                *tail = None;
            }
            waited.map(drop)
        };
        let admitted = uses.clone().try_for_each(|(memory, access)| admit(memory, access, tail));
        let result = admitted.and_then(|()| {
            let result = work(tail);
            for (memory, access) in uses {
                if memory.place != Place::Device {
                    lock(&memory.users).end_use(timeline, access);
                } else if memory.was_split() && admit(memory, access, tail).is_err() {
                    // The buffer may not know of this work, so it must end now. If that fails too, the context
                    // has failed and runs nothing more, or another library is capturing the work.
                    let _ = self.synchronize();
                }
            }
            result
        });
        if let Some(timeline) = &one_call {
            timeline.close();
        }
        result
    }

    /// Lends `work` at least `bytes` of this stream's own workspace, which grows on demand.
    pub(crate) fn with_scratch(
        &self,
        bytes: usize,
        work: impl FnOnce(ViewMut<'_, u8>) -> Result<()>,
    ) -> Result<()> {
        // Another library's graph would keep the address after the workspace had moved.
        self.refuse_in_foreign_capture("use a stream's own workspace (pass one to `run_with`)")?;
        let mut scratch = lock(&self.0.scratch);
        let buffer = match scratch.take().filter(|buffer| buffer.len() >= bytes) {
            Some(buffer) => buffer,
            // Headroom keeps a size that creeps up from reallocating on every call.
            None => Buffer::uninit(self.device(), &[bytes.saturating_add(bytes / 4)])
                .or_else(|_| Buffer::uninit(self.device(), &[bytes]))?,
        };
        work(scratch.insert(buffer).view_mut())
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        drop(lock(&self.scratch).take());
        self.timeline.close();
        if self.owned {
            // SAFETY: `create` made the stream. This was its last handle, and its timeline is closed.
            unsafe { self.device.backend.destroy_stream(self.raw) };
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("device", self.device()).field("handle", &self.as_raw()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SimulatorOptions;
    use crate::runtime::memory::Arguments;

    /// An open timeline is never over, however idle its stream is. An event that this thread recorded is.
    #[test]
    fn split_memory_never_holds_an_open_per_thread_timeline() -> Result<()> {
        let device = Device::simulator(SimulatorOptions::new());
        // SAFETY: this is `CU_STREAM_PER_THREAD`, and nothing captures it.
        let stream = unsafe { Stream::from_raw(&device, std::ptr::without_provenance_mut(2)) };
        let mut buffer = Buffer::<f32>::zeros(&stream, &[8])?;
        let (half, _) = buffer.view_mut().split_at(0, 4)?;
        for argument in [half.region.output("half"), half.region.input("half")] {
            let arguments = Arguments::of(&[argument]);
            let (memory, _) = arguments.uses().next().expect("a buffer owns its memory");
            stream.enqueue(arguments.uses(), |_| {
                stream.synchronize()?;
                assert!(lock(&memory.users).are_over());
                Ok(())
            })?;
        }
        Ok(())
    }
}
