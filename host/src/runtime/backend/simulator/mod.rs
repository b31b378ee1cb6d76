//! The simulator as a backend.

mod command;
mod offsets;
mod options;
mod order;
mod pinned;

use std::any::Any;
use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use command::{Command, Recording};
use ferrofuse_sim::{self as sim, Chip, Module};
pub(crate) use offsets::RowOffsets;
pub use options::{Progress, SimulatedCard, SimulatorOptions};
use pinned::Pinned;

use crate::runtime::backend::{
    Backend, BackendEvent, BackendGraph, ClusterLimits, DeviceFacts, LaunchConfig, Opened, RawStream,
    Recorder, Swizzle, TensorMap, TensorMapSpec, best_arch,
};
use crate::runtime::kernel_cache::KernelCache;
use crate::{Error, Kernel, Memory, Result, SimulatorReport, lock};

pub(crate) struct Simulator {
    chip: Arc<Chip>,
    next_stream: AtomicUsize,
    /// The streams that are being captured, with their work so far.
    captures: Mutex<HashMap<RawStream, Vec<Command>>>,
    /// Edited PTX that stands in for a kernel's own, by the kernel's index.
    replaced: Mutex<HashMap<usize, Module>>,
    /// The indices of the kernels that this device was asked to load.
    pub loaded: Mutex<HashSet<usize>>,
    /// Whether events stand for no work, which shows what a test would miss if the library did not order streams.
    pub ignores_events: AtomicBool,
    /// A race that a free had. A free cannot fail, so the next work or wait reports it.
    deferred: Mutex<Option<Error>>,
}

impl Simulator {
    pub fn open(SimulatorOptions(options): SimulatorOptions) -> Opened {
        let (major, minor) = options.compute_capability;
        let facts = DeviceFacts {
            arch: best_arch((major, minor)),
            blackwell: None,
            compute_capability: (major, minor),
            sm_count: options.sm_count,
            shared_bytes_per_block: options.shared_memory_limit,
            shared_bytes_per_sm: options.shared_memory_limit + 1024,
            // In proportion to an H100's, so that small problems exercise the plans that depend on it.
            l2_bytes: options.sm_count * 384 * 1024,
            // The simulated SMs form no groups, so any of them can make up a cluster.
            clusters: ClusterLimits::from_fn(|size, resident| {
                if major >= 9 && size <= options.largest_cluster {
                    options.sm_count * resident / size
                } else {
                    0
                }
            }),
        };
        let simulator = Self {
            chip: Arc::new(Chip::new(options)),
            // Above the handles of CUDA's default streams.
            next_stream: AtomicUsize::new(16),
            captures: Mutex::default(),
            replaced: Mutex::default(),
            loaded: Mutex::default(),
            ignores_events: AtomicBool::new(false),
            deferred: Mutex::default(),
        };
        Opened { backend: Arc::new(simulator), facts, name: format!("simulated sm_{major}{minor}").into() }
    }

    pub fn of(backend: &dyn Backend) -> Option<&Self> {
        (backend as &dyn Any).downcast_ref()
    }

    /// Runs `ptx` in place of `kernel`'s own from now on.
    pub fn replace(&self, kernel: &Kernel, ptx: &str) -> Result<()> {
        lock(&self.replaced).insert(kernel.index(), Module::parse(ptx).map_err(convert)?);
        Ok(())
    }

    fn module(&self, kernel: &'static Kernel) -> Result<Module> {
        // A decoded module suits every chip.
        static DECODED: KernelCache<Module> = KernelCache::new();
        if let Some(module) = lock(&self.replaced).get(&kernel.index()) {
            return Ok(module.clone());
        }
        DECODED.get_or_load(kernel, || Module::parse(kernel.ptx()).map_err(convert)).cloned()
    }

    fn submit(&self, stream: RawStream, command: Command) -> Result<()> {
        if let Some(captured) = lock(&self.captures).get_mut(&stream) {
            captured.push(command);
            return Ok(());
        }
        self.report_deferred()?;
        command.run(&self.chip, stream)
    }

    fn report_deferred(&self) -> Result<()> {
        lock(&self.deferred).take().map_or(Ok(()), Err)
    }
}

fn convert(error: sim::Error) -> Error {
    match error {
        sim::Error::OutOfMemory { requested, .. } => Error::OutOfMemory { bytes: Some(requested as usize) },
        error => Error::Simulator(SimulatorReport(Arc::new(error))),
    }
}

impl Recorder for Simulator {
    fn record(&self, stream: RawStream, _timed: bool) -> Result<Box<dyn BackendEvent>> {
        let is_ignored = self.ignores_events.load(Ordering::Relaxed);
        let point = if is_ignored { sim::Event::default() } else { self.chip.record(order::number(stream)) };
        Ok(Box::new(order::Event { chip: self.chip.clone(), point, time: Instant::now() }))
    }

    fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        Ok(lock(&self.captures).contains_key(&stream))
    }

    fn synchronize(&self, stream: RawStream) -> Result<()> {
        order::synchronize(&self.chip, stream);
        self.report_deferred()
    }
}

// The chip checks every device address itself, so only pinned memory relies on the callers' promises.
impl Backend for Simulator {
    fn memory(&self) -> Result<Memory> {
        let total = self.chip.options().memory_bytes;
        Ok(Memory { free: total.saturating_sub(self.chip.allocated_bytes()) as usize, total: total as usize })
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        self.chip.allocate(bytes as u64).map_err(convert)
    }

    unsafe fn free(&self, address: u64) {
        if let Err(error) = self.chip.free_unused(address) {
            lock(&self.deferred).get_or_insert(convert(error));
        }
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<*mut u8> {
        pinned::allocate(bytes)
    }

    unsafe fn free_pinned(&self, pointer: *mut u8, bytes: usize) {
        // SAFETY: the caller's promise.
        unsafe { pinned::free(pointer, bytes) }
    }

    fn create_stream(&self) -> Result<RawStream> {
        Ok(RawStream(self.next_stream.fetch_add(1, Ordering::Relaxed)))
    }

    unsafe fn destroy_stream(&self, _: RawStream) {}

    unsafe fn upload(&self, stream: RawStream, to: u64, from: &[u8]) -> Result<()> {
        self.chip.enqueue_write(order::number(stream), to, from).map_err(convert)?;
        self.synchronize(stream)
    }

    unsafe fn download(&self, stream: RawStream, to: &mut [u8], from: u64) -> Result<()> {
        self.chip.enqueue_read(order::number(stream), from, to).map_err(convert)?;
        self.synchronize(stream)
    }

    unsafe fn copy(&self, stream: RawStream, to: u64, from: u64, bytes: usize) -> Result<()> {
        self.submit(stream, Command::Copy { to, from, bytes })
    }

    unsafe fn copy_from_pinned(
        &self,
        stream: RawStream,
        to: u64,
        from: *const u8,
        bytes: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise covers every run of the command.
        self.submit(stream, Command::FromPinned { to, from: unsafe { Pinned::new(from.cast_mut(), bytes) } })
    }

    unsafe fn copy_to_pinned(&self, stream: RawStream, to: *mut u8, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise covers every run of the command.
        self.submit(stream, Command::ToPinned { to: unsafe { Pinned::new(to, bytes) }, from })
    }

    unsafe fn fill(&self, stream: RawStream, to: u64, element: &[u8], count: usize) -> Result<()> {
        self.submit(stream, Command::Fill { to, element: element.to_vec(), count })
    }

    fn load(&self, kernel: &'static Kernel) -> Result<()> {
        self.module(kernel)?;
        lock(&self.loaded).insert(kernel.index());
        Ok(())
    }

    fn encode_tensor_map(&self, spec: &TensorMapSpec<'_>) -> Result<TensorMap> {
        let swizzle = match spec.swizzle {
            Swizzle::None => sim::Swizzle::None,
            Swizzle::B32 => sim::Swizzle::Bytes32,
            Swizzle::B64 => sim::Swizzle::Bytes64,
            Swizzle::B128 => sim::Swizzle::Bytes128,
        };
        let TensorMapSpec { address, element_bytes, sizes, byte_strides, box_sizes, .. } = *spec;
        let map = sim::TensorMap::tiled(address, element_bytes, sizes, byte_strides, box_sizes, swizzle);
        Ok(bytemuck::cast(map.encode().map_err(convert)?))
    }

    unsafe fn launch(
        &self,
        stream: RawStream,
        kernel: &'static Kernel,
        config: &LaunchConfig,
        parameters: &[u8],
    ) -> Result<()> {
        let (module, offsets) = (self.module(kernel)?, offsets::CURRENT.get());
        self.submit(
            stream,
            Command::Launch { module, config: *config, parameters: parameters.to_vec(), offsets },
        )
    }

    fn set_row_offsets(&self, offsets: Option<RowOffsets>) {
        offsets::CURRENT.set(offsets);
    }

    fn begin_capture(&self, stream: RawStream) -> Result<()> {
        lock(&self.captures).insert(stream, Vec::new());
        Ok(())
    }

    fn end_capture(&self, stream: RawStream) -> Result<Box<dyn BackendGraph>> {
        let commands = lock(&self.captures).remove(&stream).unwrap_or_default();
        Ok(Box::new(Recording { chip: self.chip.clone(), commands }))
    }
}
