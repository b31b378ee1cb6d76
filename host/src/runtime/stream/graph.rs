//! Capturing a stream's work once, to replay it many times.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::{fmt, mem};

use super::{Access, Queue};
use crate::runtime::backend::BackendGraph;
use crate::runtime::memory::Allocation;
use crate::{ArgumentKind, Device, Error, Result, Stream, lock};

/// The owned memory that a graph uses, each allocation once, with its strongest access.
#[derive(Default)]
pub(super) struct Uses(BTreeMap<usize, (Arc<Allocation>, Access)>);

impl Uses {
    pub fn extend<'a>(&mut self, uses: impl Iterator<Item = (&'a Arc<Allocation>, Access)>) {
        for (memory, access) in uses {
            let (_, strongest) =
                self.0.entry(Arc::as_ptr(memory).addr()).or_insert_with(|| (memory.clone(), access));
            *strongest = access.max(*strongest);
        }
    }
}

/// Work that was captured from a stream, and that one call replays: a CUDA graph.
///
/// It keeps alive the [`Buffer`](crate::Buffer)s that it uses, and each replay is ordered against other work
/// on them. A replay reads what they hold at that time, lengths and page tables included.
///
/// ```
/// use ferrofuse::{Buffer, Device, SimulatorOptions};
///
/// let stream = Device::simulator(SimulatorOptions::new()).stream()?;
/// let mut buffer = Buffer::<i32>::zeros(&stream, &[2])?;
/// // SAFETY: this thread alone uses the stream and the buffer, and there are no raw views.
/// let graph = unsafe { stream.capture(|| buffer.view_mut().fill(&stream, 7)) }?;
/// assert_eq!(buffer.to_vec(&stream)?, [0, 0]);
/// // SAFETY: as above.
/// unsafe { graph.replay(&stream) }?;
/// assert_eq!(buffer.to_vec(&stream)?, [7, 7]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
pub struct Graph {
    device: Device,
    /// CUDA's graph objects are not thread-safe.
    graph: Mutex<Box<dyn BackendGraph>>,
    uses: Uses,
}

impl Stream {
    /// Captures into a graph, without running it, what `work` queues on this stream.
    ///
    /// Operations, fills, and copies within the device or with pinned memory can be captured. Whatever waits for the stream gets
    /// [`Error::Capture`]. Calls that bring no workspace share one that belongs to the graph. CUDA
    /// cannot capture its null stream.
    ///
    /// # Safety
    /// No other thread uses this stream during the call.
    ///
    /// # Errors
    /// `work`'s own error, after which the stream is usable again.
    pub unsafe fn capture<E: From<Error>>(&self, work: impl FnOnce() -> Result<(), E>) -> Result<Graph, E> {
        let Queue { device, raw, timeline, capturing, captured, scratch, .. } = &*self.0;
        self.refuse_in_capture("begin another capture")?;
        timeline.seal();
        device.backend.begin_capture(*raw).inspect_err(|_| timeline.reopen())?;
        capturing.store(true, Ordering::Release);
        self.forget_tail();
        let stream_scratch = lock(scratch).take();

        let outcome = catch_unwind(AssertUnwindSafe(work));

        let graph = device.backend.end_capture(*raw);
        capturing.store(false, Ordering::Release);
        self.forget_tail();
        timeline.reopen();
        *lock(scratch) = stream_scratch;
        let uses = mem::take(&mut *lock(captured));
        outcome.unwrap_or_else(|panic| resume_unwind(panic))?;
        Ok(Graph { device: device.clone(), graph: Mutex::new(graph?), uses })
    }
}

impl Graph {
    /// Queues the captured work on `stream`, which may be any stream of the same device.
    ///
    /// # Safety
    /// The captured calls' borrows have ended, so the caller stands in for them. During this call no other
    /// thread uses a buffer that the graph writes, or writes one that it reads. Memory that was captured through
    /// raw views meets the terms of [`View::from_raw`](crate::View::from_raw) again, for this replay. No
    /// slice is borrowed from a [`PinnedBuffer`](crate::PinnedBuffer) that the graph writes, and no mutable slice
    /// from one that it reads. A slice that is asked for later waits for the whole replay.
    pub unsafe fn replay(&self, stream: &Stream) -> Result<()> {
        if !stream.device().is(&self.device.backend) {
            let rule = "a graph runs on the device that it was captured on";
            return Err(ArgumentKind::Device.error("stream", "belongs to another device", rule));
        }
        stream.refuse_in_capture("replay a graph")?;
        let mut graph = lock(&self.graph);
        let uses = self.uses.0.values().map(|(memory, access)| (memory, *access));
        // SAFETY: `uses` keeps the owned memory alive and `enqueue` orders it; the rest is the caller's promise.
        stream.enqueue(uses, |launcher| unsafe { graph.replay(launcher.stream) })
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("device", &self.device).finish_non_exhaustive()
    }
}
