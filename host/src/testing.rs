//! Ways in for this project's own tests and benchmarks. They are not part of the API, and may change at any time.

use std::sync::atomic::Ordering;

use crate::runtime::backend::simulator::Simulator;
pub use crate::runtime::backend::{L2Promotion, LaunchConfig, Swizzle, TensorMap, TensorMapSpec};
use crate::{Arch, Device, Error, Kernel, Repacked, Result, Stream, View, lock};

/// The kernel with this name, even if [`kernels`](crate::kernels) leaves it out.
pub fn kernel(name: &str, arch: Arch) -> Option<&'static Kernel> {
    crate::runtime::kernel::built().find(|kernel| kernel.name() == name && kernel.arch() == arch)
}

/// Makes a simulated device, and its clones, run `ptx` whenever `kernel` is launched.
pub fn replace_ptx(device: &Device, kernel: &Kernel, ptx: &str) -> Result<()> {
    simulator(device)?.replace(kernel, ptx)
}

/// Makes the events of a simulated device order nothing from now on, and with them the library's buffers.
pub fn ignore_events(device: &Device) -> Result<()> {
    simulator(device).map(|simulator| simulator.ignores_events.store(true, Ordering::Relaxed))
}

/// The values of repacked weights, followed by their scales.
pub fn repacked_memory(weights: &Repacked) -> Result<View<'_, u8>> {
    weights.memory().ok_or_else(|| Error::Unsupported { reason: "a placeholder has no memory".into() })
}

fn simulator(device: &Device) -> Result<&Simulator> {
    let not_simulated = || Error::Unsupported { reason: "this takes a simulated device".into() };
    Simulator::of(&*device.backend).ok_or_else(not_simulated)
}

/// The simulator's own error behind an [`Error::Simulator`].
pub fn simulator_error(error: &Error) -> Option<&ferrofuse_sim::Error> {
    match error {
        Error::Simulator(report) => report.0.downcast_ref(),
        _ => None,
    }
}

/// Compiles and loads one kernel, as its first launch would.
pub fn load(device: &Device, kernel: &'static Kernel) -> Result<()> {
    device.backend.load(kernel)
}

/// Whether a simulated device has loaded `kernel`.
pub fn is_loaded(device: &Device, kernel: &Kernel) -> Result<bool> {
    Ok(lock(&simulator(device)?.loaded).contains(&kernel.index()))
}

/// The clusters of `size` CTAs, 2 or more, that the device runs at once with `resident` CTAs on each SM.
pub fn clusters_at_once(device: &Device, size: u32, resident: u32) -> u32 {
    device.facts.clusters.at_once(size, resident)
}

/// Encodes a tensor map for `device`.
pub fn tensor_map(device: &Device, spec: &TensorMapSpec<'_>) -> Result<TensorMap> {
    device.backend.encode_tensor_map(spec)
}

/// Queues `kernel` with raw parameter bytes. Buffers do not know of the launch.
///
/// # Safety
/// `parameters` is the kernel's parameter struct. The memory that the kernel touches stays valid, and free of
/// conflicting work, until it has run.
pub unsafe fn launch(
    stream: &Stream,
    kernel: &'static Kernel,
    config: &LaunchConfig,
    parameters: &[u8],
) -> Result<()> {
    // SAFETY: the caller's promise.
    stream.enqueue(std::iter::empty(), |launcher| unsafe { launcher.launch_raw(kernel, config, parameters) })
}

/// Queues a kernel that reads all of `data` and writes next to nothing, which flushes L2 if `data` is large.
/// `data` is contiguous, and its length a multiple of 16.
pub fn read_through(stream: &Stream, data: View<'_, f32>) -> Result<()> {
    crate::ops::nvfp4::read_through(stream, data)
}
