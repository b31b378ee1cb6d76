//! Asking the driver how many clusters fit on a GPU.

use std::ptr;

use super::{ffi, kernels};
use crate::Result;
use crate::runtime::backend::{ClusterLimits, DeviceFacts};

/// The driver answers only about a loaded kernel. This one is never launched, and its shared memory alone decides
/// how many of its CTAs fit on an SM.
const EMPTY_KERNEL: &str =
    ".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n";

/// The limits of the current context's GPU, which has compute capability 9.0.
pub(super) fn limits(
    device: &DeviceFacts,
    max_active_clusters: ffi::OccupancyMaxActiveClusters,
) -> Result<ClusterLimits> {
    let (module, function) = kernels::load(EMPTY_KERNEL, "empty", device.shared_bytes_per_block)?;
    let limits = ClusterLimits::from_fn(|size, resident| {
        // The driver keeps 1 KiB for each CTA, and rounds its shared memory up to 128 bytes.
        let shared_bytes = (device.shared_bytes_per_sm / resident / 128 * 128).saturating_sub(1024);
        let mut attribute = ffi::LaunchAttribute::new(ffi::LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &[size, 1, 1]);
        let config = ffi::LaunchConfig {
            grid: [size * device.sm_count * resident, 1, 1],
            block: [128, 1, 1],
            shared_bytes: shared_bytes.min(device.shared_bytes_per_block),
            stream: ptr::null_mut(),
            attributes: &mut attribute,
            attribute_count: 1,
        };
        let mut clusters = 0;
        // SAFETY: the function is loaded, and the configuration and its one attribute outlive the call.
        let code = unsafe { max_active_clusters(&mut clusters, function, &config) };
        // A size that the GPU cannot run at all is refused with an error.
        if code == ffi::SUCCESS { u32::try_from(clusters).unwrap_or(0) } else { 0 }
    });
    // SAFETY: nothing of the module has been launched or handed out.
    unsafe { ffi::cuModuleUnload(module) };
    Ok(limits)
}
