//! What a backend tells about its device.

use std::array::from_fn;
use std::sync::Arc;

use ferrofuse_gpu::abi::MOST_CLUSTER_BLOCKS;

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
    /// The kernels to use: `Sm80` or `Sm90a`. A device that takes `Sm90a` also takes `Sm80`.
    pub arch: Arch,
    /// The Blackwell kernels that the user has opted in to, for the GEMMs that they serve.
    pub blackwell: Option<Arch>,
    pub compute_capability: (u32, u32),
    pub sm_count: u32,
    /// The most shared memory that one CTA can opt in to.
    pub shared_bytes_per_block: u32,
    /// An SM's shared memory, of which the driver keeps 1 KiB for each resident CTA.
    pub shared_bytes_per_sm: u32,
    pub l2_bytes: u32,
    pub clusters: ClusterLimits,
}

impl DeviceFacts {
    /// The same device with the kernels of `arch`, if it runs them.
    pub fn with_arch(self, arch: Arch) -> Option<Self> {
        match (arch, self.compute_capability) {
            (Arch::Sm80, _) | (Arch::Sm90a, (9, 0)) => Some(Self { arch, blackwell: None, ..self }),
            (Arch::Sm100a, (10, 0)) | (Arch::Sm120a, (12, 0)) => {
                Some(Self { arch: Arch::Sm80, blackwell: Some(arch), ..self })
            }
            _ => None,
        }
    }
}

/// How many clusters of each size a device runs at once. A cluster lies within one group of SMs, and groups differ
/// between products, between single GPUs, and under MIG, so only the driver knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ClusterLimits([[u16; Self::SIZES]; Self::MOST_RESIDENT]);

impl ClusterLimits {
    /// Sizes begin at 2.
    const SIZES: usize = MOST_CLUSTER_BLOCKS as usize - 1;
    /// More CTAs than this on an SM are counted as this many.
    const MOST_RESIDENT: usize = 8;

    /// A device without clusters.
    #[cfg(any(feature = "cuda", feature = "dynamic-loading"))]
    pub const NONE: Self = Self([[0; Self::SIZES]; Self::MOST_RESIDENT]);

    /// Asks `count(size, resident)` for each entry of [`at_once`](Self::at_once).
    pub fn from_fn(count: impl Fn(u32, u32) -> u32) -> Self {
        let entry = |size: usize, resident: usize| {
            u16::try_from(count(size as u32, resident as u32)).unwrap_or(u16::MAX)
        };
        Self(from_fn(|resident| from_fn(|size| entry(size + 2, resident + 1))))
    }

    /// The clusters of `size` CTAs, 2 or more, that run at once if `resident` CTAs fit on an SM.
    pub fn at_once(&self, size: u32, resident: u32) -> u32 {
        let count = |resident: usize| self.0[resident - 1].get(size as usize - 2).copied().unwrap_or(0);
        // A launch fails if not even one cluster fits, so that must not depend on an estimate of `resident`.
        if resident == 0 || count(1) == 0 {
            0
        } else {
            count(Self::MOST_RESIDENT.min(resident as usize)).into()
        }
    }
}

/// The kernels that a device of this compute capability uses by default.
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
