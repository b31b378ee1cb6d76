//! What a backend tells about its device.

use std::sync::Arc;

use super::Backend;
use crate::Arch;

/// A backend that is ready for work, with the description of its device.
#[derive(Clone)]
pub(crate) struct Opened {
    pub backend: Arc<dyn Backend>,
    pub facts: DeviceFacts,
    pub name: Arc<str>,
}

/// All that a planner may know about a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DeviceFacts {
    /// The kernels to use. A device that takes `Sm90a` also takes `Sm80`.
    pub arch: Arch,
    pub compute_capability: (u32, u32),
    pub sm_count: u32,
    /// The most shared memory that one CTA can opt in to.
    pub shared_bytes_per_block: u32,
    /// An SM's shared memory, of which the driver keeps 1 KiB for each resident CTA.
    pub shared_bytes_per_sm: u32,
    pub l2_bytes: u32,
}

/// The fastest kernels that a device of this compute capability runs.
pub(crate) fn best_arch(compute_capability: (u32, u32)) -> Arch {
    if compute_capability == (9, 0) { Arch::Sm90a } else { Arch::Sm80 }
}

/// A device's memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Memory {
    /// What is not allocated, by this process or any other.
    pub free: usize,
    /// All of it.
    pub total: usize,
}
