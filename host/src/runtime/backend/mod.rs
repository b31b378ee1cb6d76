//! The interface that the CUDA driver and the simulator both implement.

#[cfg(any(feature = "cuda", feature = "dynamic-loading"))]
pub(crate) mod driver;
mod facts;
mod launch;
mod overlap;
pub(crate) mod simulator;

use std::any::Any;
use std::time::Duration;

pub use facts::Memory;
pub(crate) use facts::{ClusterLimits, DeviceFacts, Opened, best_arch};
pub(crate) use launch::Launcher;
pub use launch::{L2Promotion, LaunchConfig, Swizzle, TensorMap, TensorMapSpec};
pub(crate) use overlap::{AddressRanges, Overlap};
pub(crate) use simulator::RowOffsets;

use crate::{Kernel, Result};

/// A backend's handle to a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RawStream(pub usize);

impl RawStream {
    /// The null stream, and `CU_STREAM_LEGACY`, which names the same one.
    pub const NULL: Self = Self(0);
    pub const LEGACY: Self = Self(1);
    /// `CU_STREAM_PER_THREAD`: one handle that names a different stream in each thread.
    pub const PER_THREAD: Self = Self(2);
}

/// The part of a backend that ordering between streams needs.
pub(crate) trait Recorder: Send + Sync {
    /// Marks the work queued on `stream` so far.
    fn record(&self, stream: RawStream, timed: bool) -> Result<Box<dyn BackendEvent>>;

    /// Whether anyone, this library or another, is capturing `stream`.
    fn is_capturing(&self, stream: RawStream) -> Result<bool>;

    fn synchronize(&self, stream: RawStream) -> Result<()>;
}

/// A device that runs kernels.
///
/// Every [`RawStream`] passed to it must be live: `Stream` and `Timeline`, which alone hold them, see to that.
pub(crate) trait Backend: Any + Recorder {
    fn memory(&self) -> Result<Memory>;

    /// Allocates `bytes`, which is not 0, at a multiple of 256.
    fn allocate(&self, bytes: usize) -> Result<u64>;

    /// # Safety
    /// `address` came from `allocate`, and no work uses it any more.
    unsafe fn free(&self, address: u64);

    /// Allocates `bytes`, which is not 0, of page-locked host memory that is aligned for every element type.
    fn allocate_pinned(&self, bytes: usize) -> Result<*mut u8>;

    /// # Safety
    /// `pointer` came from `allocate_pinned(bytes)`, and no work uses it any more.
    unsafe fn free_pinned(&self, pointer: *mut u8, bytes: usize);

    fn create_stream(&self) -> Result<RawStream>;

    /// # Safety
    /// `stream` came from `create_stream`, and is not used again.
    unsafe fn destroy_stream(&self, stream: RawStream);

    /// Copies to the device after the stream's earlier work, and waits for the copy.
    ///
    /// # Safety
    /// The device range is valid, and work that uses it is ordered before this copy.
    unsafe fn upload(&self, stream: RawStream, to: u64, from: &[u8]) -> Result<()>;

    /// Copies from the device after the stream's earlier work, and waits for the copy.
    ///
    /// # Safety
    /// The device range is valid, and work that writes it is ordered before this copy.
    unsafe fn download(&self, stream: RawStream, to: &mut [u8], from: u64) -> Result<()>;

    /// # Safety
    /// The two ranges are disjoint, and valid and free of conflicting work until the copy has run.
    unsafe fn copy(&self, stream: RawStream, to: u64, from: u64, bytes: usize) -> Result<()>;

    /// Queues a copy from pinned memory to the device.
    ///
    /// # Safety
    /// Both ranges are valid and free of conflicting work, the host's too, until the copy has run.
    unsafe fn copy_from_pinned(
        &self,
        stream: RawStream,
        to: u64,
        from: *const u8,
        bytes: usize,
    ) -> Result<()>;

    /// Queues a copy from the device to pinned memory.
    ///
    /// # Safety
    /// As [`copy_from_pinned`](Self::copy_from_pinned).
    unsafe fn copy_to_pinned(&self, stream: RawStream, to: *mut u8, from: u64, bytes: usize) -> Result<()>;

    /// Writes `count` copies of `element`, which has 1, 2 or 4 bytes.
    ///
    /// # Safety
    /// The range is aligned for the element, and valid and free of conflicting work until it is filled.
    unsafe fn fill(&self, stream: RawStream, to: u64, element: &[u8], count: usize) -> Result<()>;

    /// Compiles and loads `kernel` unless that has been done. Threads may load at the same time.
    fn load(&self, kernel: &'static Kernel) -> Result<()>;

    fn encode_tensor_map(&self, spec: &TensorMapSpec<'_>) -> Result<TensorMap>;

    /// Queues `kernel`, loading it first if need be.
    ///
    /// # Safety
    /// As [`Launcher::launch`].
    unsafe fn launch(
        &self,
        stream: RawStream,
        kernel: &'static Kernel,
        config: &LaunchConfig,
        parameters: &[u8],
    ) -> Result<()>;

    /// Names the offsets that divide the output rows of the launches that this thread queues from now on. Only
    /// the simulator needs them.
    fn set_row_offsets(&self, _offsets: Option<RowOffsets>) {}

    fn begin_capture(&self, stream: RawStream) -> Result<()>;

    /// Ends the capture, also when it fails.
    fn end_capture(&self, stream: RawStream) -> Result<Box<dyn BackendGraph>>;
}

/// A point in a stream's work.
pub(crate) trait BackendEvent: Any + Send + Sync {
    /// Holds `stream`'s later work back until this point is reached.
    fn hold_back(&self, stream: RawStream) -> Result<()>;

    fn synchronize(&self) -> Result<()>;

    fn is_reached(&self) -> bool;

    /// The time from `start`, a timed event of the same backend, to this one. Both have been reached.
    fn elapsed_since(&self, start: &dyn BackendEvent) -> Result<Duration>;
}

/// Captured work.
pub(crate) trait BackendGraph: Send {
    /// # Safety
    /// All memory that the captured work uses is valid and free of conflicting work until it has run.
    unsafe fn replay(&mut self, stream: RawStream) -> Result<()>;
}
