//! Overlap of consecutive calls, by programmatic dependent launch.
//!
//! Every Hopper kernel keeps one rule. It touches no global memory before its `griddep_wait`, it lets the next
//! launch start only after that wait, and at least one of its threads waits. So at most two launches run at once,
//! and a launch that has passed its wait knows that all earlier work is complete. That holds whatever the launch
//! ahead is, so shared workspaces and outputs need no more care than they do without overlap.
//!
//! The one exception is a read that [`Launcher::may_read_early`] allows. For that a stream remembers its
//! [`Tail`]: what its last launch can write. Whatever else the library queues, or waits for, forgets the tail.
//! A launch that reads nothing early needs no tail, so the NVFP4 conversions are dependent launches even without one.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Weak};

use crate::runtime::backend::{AddressRanges, Launcher, Overlap, RawStream};
use crate::runtime::memory::Arguments;
use crate::{Device, Result, Stream, lock};

/// The last work that the library queued on a stream, where that is a kernel which the next call may overlap.
pub(super) struct Tail {
    written: AddressRanges,
    /// Whether it went into a graph. Another library may begin or end a capture between any two calls, and then
    /// this launch is not the one ahead.
    captured: bool,
}

impl Tail {
    /// The tail of the stream `raw`, which all its `Stream`s share.
    pub(super) fn shared(device: &Device, raw: RawStream) -> Arc<Mutex<Option<Self>>> {
        type Entry = ((usize, RawStream), Weak<Mutex<Option<Tail>>>);
        static TAILS: Mutex<Vec<Entry>> = Mutex::new(Vec::new());
        if raw == RawStream::PER_THREAD {
            return Arc::default();
        }
        let raw = if raw == RawStream::LEGACY { RawStream::NULL } else { raw };
        let key = (Arc::as_ptr(&device.backend).addr(), raw);
        let mut tails = lock(&TAILS);
        tails.retain(|(_, tail)| tail.strong_count() > 0);
        tails.iter().find(|entry| entry.0 == key).and_then(|entry| entry.1.upgrade()).unwrap_or_else(|| {
            let tail = Arc::default();
            tails.push((key, Arc::downgrade(&tail)));
            tail
        })
    }
}

impl Stream {
    /// Lets each call on this stream and its clones start while the call before it ends. It is off by default.
    ///
    /// On Hopper a call's first kernel then sets itself up under the last kernel of the call before, and a GEMM
    /// begins to load weights that lie in a [`Buffer`](crate::Buffer) which that call does not write. Results
    /// are the same bit for bit, and a graph keeps the overlap that it was captured with. A call that follows a
    /// copy, a fill, an event, a replay or a wait for another stream starts as usual. Nothing overlaps on
    /// `CU_STREAM_PER_THREAD`, or with the kernels for Ampere.
    ///
    /// The Hopper kernels of [`Quantize`](crate::Quantize) and [`Dequantize`](crate::Dequantize) are the exception.
    /// Whatever the stream and this setting, they may start under any kernel ahead, but touch no memory until it ends.
    ///
    /// Other libraries' kernels may be queued on the [raw handle](Self::as_raw) between calls. If one of them
    /// writes a `Buffer` through its [address](crate::View::address), call this method again after queueing it:
    /// the next call then reads nothing early.
    ///
    /// ```
    /// use ferrofuse::{Buffer, Device, DualGemm, SimulatorOptions, bf16};
    ///
    /// let stream = Device::simulator(SimulatorOptions::new()).stream()?;
    /// let weights = Buffer::<bf16>::zeros(&stream, &[64, 64])?;
    /// let (mut x, mut y) = (Buffer::<bf16>::zeros(&stream, &[1, 64])?, Buffer::<bf16>::zeros(&stream, &[1, 64])?);
    /// stream.set_overlapping(true);
    /// DualGemm::new(&x, &weights, &weights, &mut y).run(&stream)?;
    /// DualGemm::new(&y, &weights, &weights, &mut x).run(&stream)?;
    /// # Ok::<(), ferrofuse::Error>(())
    /// ```
    pub fn set_overlapping(&self, overlapping: bool) {
        // One handle names a different stream in each thread there, so its tail says nothing.
        self.0.overlapping.store(overlapping && self.0.raw != RawStream::PER_THREAD, Ordering::Relaxed);
        self.forget_tail();
    }

    /// Keeps the next call from relying on what is ahead of it.
    pub(super) fn forget_tail(&self) {
        *lock(&self.0.tail) = None;
    }

    /// As [`enqueue`](Self::enqueue), for the kernels of one call. They keep the rule for overlap, and write
    /// nothing but the outputs among `arguments` and a status word.
    pub(crate) fn enqueue_call(
        &self,
        arguments: &Arguments<'_>,
        launch: impl FnOnce(&Launcher<'_>) -> Result<()>,
    ) -> Result<()> {
        self.ordered(arguments.uses(), |tail| {
            // Until the call has been queued whole, nothing is known of the last launch.
            let ahead = tail.take();
            let overlapping = self.0.overlapping.load(Ordering::Relaxed);
            let captured = overlapping && self.device().backend.is_capturing(self.0.raw)?;
            // A kernel of another library may have come after the tail, and may write any raw view.
            let ahead = ahead.filter(|ahead| overlapping && ahead.captured == captured);
            let written_ahead = ahead.map(|ahead| ahead.written.with(arguments.raw()));
            let written = AddressRanges::default().with(arguments.written());

            let overlap = Overlap::new(written, written_ahead, overlapping);
            launch(&Launcher { overlap: Some(&overlap), ..self.launcher() })?;
            *tail = (overlapping && overlap.has_launched()).then_some(Tail { written, captured });
            Ok(())
        })
    }
}

#[cfg(test)]
mod tests;
