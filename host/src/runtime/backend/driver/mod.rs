//! The CUDA backend: the only place that calls `libcuda`.

#[cfg_attr(feature = "dynamic-loading", path = "loaded.rs")]
#[cfg_attr(not(feature = "dynamic-loading"), path = "linked.rs")]
mod binding;
mod clusters;
mod context;
mod ffi;
mod kernels;
mod objects;
mod open;

use std::ptr;

use context::{Context, Handle, call};
pub(crate) use open::open;

use crate::runtime::backend::{
    Backend, BackendEvent, BackendGraph, LaunchConfig, RawStream, Recorder, TensorMap, TensorMapSpec,
};
use crate::runtime::kernel_cache::KernelCache;
use crate::{Error, Kernel, Memory, Result};

struct Cuda {
    context: Context,
    shared_bytes_per_block: u32,
    /// Whether the driver takes a shared-memory carve-out as an attribute of a launch.
    takes_carveout: bool,
    functions: KernelCache<Handle<ffi::CUfunction>>,
    launch_kernel_ex: ffi::LaunchKernelEx,
    tensor_map_encode_tiled: ffi::TensorMapEncodeTiled,
}

fn handle(stream: RawStream) -> ffi::CUstream {
    ptr::with_exposed_provenance_mut(stream.0)
}

/// Whether `backend` is a GPU, and `stream` a stream of its primary context.
#[cfg(feature = "cuda")]
pub(crate) fn has_stream(backend: &dyn Backend, stream: &cust::stream::Stream) -> Result<bool> {
    let Some(cuda) = (backend as &dyn std::any::Any).downcast_ref::<Cuda>() else { return Ok(false) };
    // SAFETY: `cust` keeps its stream until it is dropped.
    unsafe { cuda.context.has(stream.as_inner().cast()) }
}

/// The text that the driver wrote into a zeroed buffer.
fn until_nul(buffer: &[u8]) -> String {
    String::from_utf8_lossy(buffer.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

/// Adds the size of the allocation to an error that says that memory ran out.
fn with_size(bytes: usize) -> impl FnOnce(Error) -> Error {
    move |error| match error {
        Error::OutOfMemory { .. } => Error::OutOfMemory { bytes: Some(bytes) },
        other => other,
    }
}

impl Recorder for Cuda {
    fn record(&self, stream: RawStream, timed: bool) -> Result<Box<dyn BackendEvent>> {
        Ok(Box::new(objects::Event::record(self.context, stream, timed)?))
    }

    fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        let mut status = ffi::CAPTURE_STATUS_NONE;
        // SAFETY: the stream is live.
        self.context.enter(|| unsafe { call!(cuStreamIsCapturing(handle(stream), &mut status)) })?;
        Ok(status != ffi::CAPTURE_STATUS_NONE)
    }

    fn synchronize(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the stream is live.
        self.context.enter_relaxed(|| unsafe { call!(cuStreamSynchronize(handle(stream))) })
    }
}

impl Backend for Cuda {
    fn memory(&self) -> Result<Memory> {
        let (mut free, mut total) = (0, 0);
        self.context.enter_relaxed(|| call!(cuMemGetInfo_v2(&mut free, &mut total)))?;
        Ok(Memory { free, total })
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        let mut address = 0;
        self.context.enter_relaxed(|| call!(cuMemAlloc_v2(&mut address, bytes))).map_err(with_size(bytes))?;
        Ok(address)
    }

    unsafe fn free(&self, address: u64) {
        // SAFETY: the caller's promise. A failure only leaks.
        let _ = self.context.enter_relaxed(|| unsafe { call!(cuMemFree_v2(address)) });
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<*mut u8> {
        let mut pointer = ptr::null_mut();
        self.context
            .enter_relaxed(|| call!(cuMemHostAlloc(&mut pointer, bytes, 0)))
            .map_err(with_size(bytes))?;
        Ok(pointer.cast())
    }

    unsafe fn free_pinned(&self, pointer: *mut u8, _bytes: usize) {
        // SAFETY: the caller's promise. A failure only leaks.
        let _ = self.context.enter_relaxed(|| unsafe { call!(cuMemFreeHost(pointer.cast())) });
    }

    fn create_stream(&self) -> Result<RawStream> {
        let mut stream = ptr::null_mut();
        self.context.enter_relaxed(|| call!(cuStreamCreate(&mut stream, ffi::STREAM_NON_BLOCKING)))?;
        Ok(RawStream(stream.expose_provenance()))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) {
        // SAFETY: the caller's promise. The driver keeps the stream until its work is done.
        let _ = self.context.enter_relaxed(|| unsafe { call!(cuStreamDestroy_v2(handle(stream))) });
    }

    unsafe fn upload(&self, stream: RawStream, to: u64, from: &[u8]) -> Result<()> {
        // SAFETY: the caller answers for the device's side, and `from` stays borrowed until the copy is done.
        self.context.enter_relaxed(|| unsafe {
            call!(cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), handle(stream)))?;
            call!(cuStreamSynchronize(handle(stream)))
        })
    }

    unsafe fn download(&self, stream: RawStream, to: &mut [u8], from: u64) -> Result<()> {
        // SAFETY: the caller answers for the device's side, and `to` stays borrowed until the copy is done.
        self.context.enter_relaxed(|| unsafe {
            call!(cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, to.len(), handle(stream)))?;
            call!(cuStreamSynchronize(handle(stream)))
        })
    }

    unsafe fn copy(&self, stream: RawStream, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.context.enter(|| unsafe { call!(cuMemcpyDtoDAsync_v2(to, from, bytes, handle(stream))) })
    }

    unsafe fn copy_from_pinned(
        &self,
        stream: RawStream,
        to: u64,
        from: *const u8,
        bytes: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        self.context.enter(|| unsafe { call!(cuMemcpyHtoDAsync_v2(to, from.cast(), bytes, handle(stream))) })
    }

    unsafe fn copy_to_pinned(&self, stream: RawStream, to: *mut u8, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.context.enter(|| unsafe { call!(cuMemcpyDtoHAsync_v2(to.cast(), from, bytes, handle(stream))) })
    }

    unsafe fn fill(&self, stream: RawStream, to: u64, element: &[u8], count: usize) -> Result<()> {
        let stream = handle(stream);
        // SAFETY: the caller's promise.
        self.context.enter(|| unsafe {
            match *element {
                [a] => call!(cuMemsetD8Async(to, a, count, stream)),
                [a, b] => call!(cuMemsetD16Async(to, u16::from_le_bytes([a, b]), count, stream)),
                [a, b, c, d] => call!(cuMemsetD32Async(to, u32::from_le_bytes([a, b, c, d]), count, stream)),
                _ => unreachable!("every element has 1, 2 or 4 bytes"),
            }
        })
    }

    fn load(&self, kernel: &'static Kernel) -> Result<()> {
        self.function(kernel).map(drop)
    }

    fn encode_tensor_map(&self, spec: &TensorMapSpec<'_>) -> Result<TensorMap> {
        self.tensor_map(spec)
    }

    unsafe fn launch(
        &self,
        stream: RawStream,
        kernel: &'static Kernel,
        config: &LaunchConfig,
        parameters: &[u8],
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launch_kernel(stream, kernel, config, parameters) }
    }

    fn begin_capture(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the stream is live. Relaxed, the capture puts no limits on other threads, or on loading kernels.
        self.context
            .enter(|| unsafe { call!(cuStreamBeginCapture_v2(handle(stream), ffi::CAPTURE_MODE_RELAXED)) })
    }

    fn end_capture(&self, stream: RawStream) -> Result<Box<dyn BackendGraph>> {
        Ok(Box::new(objects::Graph::end_capture(self.context, stream)?))
    }
}
