//! What an operation's launch code needs from a backend.

use std::ops::Range;

use ferrofuse_gpu::abi;

use super::{Backend, Overlap, RawStream};
use crate::runtime::kernel::TypedKernel;
use crate::{Kernel, Result};

/// The shape of one launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaunchConfig {
    /// CTAs along x, y and z.
    pub grid: [u32; 3],
    /// Threads in a CTA, all along x.
    pub threads: u32,
    /// Dynamic shared memory of a CTA.
    pub shared_bytes: u32,
    /// CTAs in a cluster, along x; 1 for no cluster.
    pub cluster: u32,
    /// Lets the kernel start before the one ahead of it has ended (programmatic dependent launch). The
    /// kernel must run `griddepcontrol.wait` before it touches global memory. Only for `sm_90a` kernels.
    /// An operation need not set it: its launcher does wherever the launch ahead is known.
    pub dependent: bool,
    /// Asks for the largest shared-memory carve-out. An SM keeps its carve-out while any CTA is resident, and by
    /// default gets what that kernel alone needs, which would leave no room for a CTA of the next launch.
    pub shares_sms: bool,
}

impl LaunchConfig {
    /// A one-dimensional grid without clusters.
    pub const fn new(ctas: u32, threads: u32, shared_bytes: u32) -> Self {
        Self { grid: [ctas, 1, 1], threads, shared_bytes, cluster: 1, dependent: false, shares_sms: false }
    }
}

/// The width within which TMA permutes 16-byte chunks. The values are those of `CUtensorMapSwizzle`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Swizzle {
    /// Rows are stored as they are.
    None = 0,
    /// 32 bytes.
    B32 = 1,
    /// 64 bytes.
    B64 = 2,
    /// 128 bytes.
    B128 = 3,
}

/// How much L2 fetches from memory for one request. The values are those of `CUtensorMapL2promotion`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum L2Promotion {
    /// No more than was asked for.
    None = 0,
    /// 64 bytes.
    B64 = 1,
    /// 128 bytes.
    B128 = 2,
    /// 256 bytes.
    B256 = 3,
}

/// A tiled tensor map of rank 1 to 5, innermost dimension first. Out-of-bounds elements load as zero.
#[derive(Clone, Copy, Debug)]
pub struct TensorMapSpec<'a> {
    /// The tensor's first element; a multiple of 16.
    pub address: u64,
    /// 1, 2 or 4.
    pub element_bytes: u32,
    /// Elements along each dimension; none is 0.
    pub sizes: &'a [u64],
    /// Bytes between neighbours along each dimension but the innermost; multiples of 16.
    pub byte_strides: &'a [u64],
    /// Elements that one copy moves along each dimension; at most 256.
    pub box_sizes: &'a [u32],
    /// The box's layout in shared memory.
    pub swizzle: Swizzle,
    /// The size of L2's fetches.
    pub l2_promotion: L2Promotion,
}

/// An encoded tensor map, for a kernel's parameters. Only the backend that made it can read it.
pub type TensorMap = [u64; 16];

/// A stream on which the buffers of one call have been ordered, ready for that call's kernels.
pub(crate) struct Launcher<'a> {
    pub backend: &'a dyn Backend,
    pub stream: RawStream,
    /// Present for the kernels of an operation. Without it, every launch is queued as it is configured.
    pub overlap: Option<&'a Overlap>,
}

impl Launcher<'_> {
    /// Whether the next launch may read all of these address ranges before its `griddep_wait`. It is false
    /// unless the launch ahead is known, and known not to write them.
    pub fn may_read_early(&self, ranges: &[Range<u64>]) -> bool {
        self.overlap.is_some_and(|overlap| {
            overlap.is_allowed() && ranges.iter().all(|range| overlap.may_read_early(range))
        })
    }

    pub fn tensor_map(&self, spec: &TensorMapSpec<'_>) -> Result<TensorMap> {
        self.backend.encode_tensor_map(spec)
    }

    /// The map of a 16-bit tensor whose boxes are swizzled across their whole rows of 16, 32 or 64 elements.
    pub fn tile_map<const RANK: usize>(
        &self,
        address: u64,
        sizes: [u32; RANK],
        byte_strides: &[u64],
        box_sizes: [u32; RANK],
    ) -> Result<abi::TensorMap> {
        let swizzle = match box_sizes[0] {
            16 => Swizzle::B32,
            32 => Swizzle::B64,
            64 => Swizzle::B128,
            other => unreachable!("no swizzle spans a row of {other} elements"),
        };
        let l2_promotion = L2Promotion::B256;
        let (sizes, box_sizes) = (&sizes.map(u64::from), &box_sizes);
        let spec = TensorMapSpec {
            address,
            element_bytes: 2,
            sizes,
            byte_strides,
            box_sizes,
            swizzle,
            l2_promotion,
        };
        self.tensor_map(&spec).map(abi::TensorMap)
    }

    /// Queues `kernel`.
    ///
    /// # Safety
    /// With `params` and `config`, the kernel touches only memory that stays valid, and free of conflicting work,
    /// until it has run.
    pub unsafe fn launch<P: bytemuck::NoUninit>(
        &self,
        kernel: TypedKernel<P>,
        config: &LaunchConfig,
        params: &P,
    ) -> Result<()> {
        // SAFETY: the caller's promise, and `P` is this kernel's parameter struct.
        unsafe { self.launch_raw(kernel.untyped(), config, bytemuck::bytes_of(params)) }
    }

    /// [`Self::launch`] without the check of the parameters' type, for the tests.
    ///
    /// # Safety
    /// As [`Self::launch`], and `parameters` is the kernel's parameter struct.
    pub unsafe fn launch_raw(
        &self,
        kernel: &'static Kernel,
        config: &LaunchConfig,
        parameters: &[u8],
    ) -> Result<()> {
        let config = self.overlap.map_or(*config, |overlap| overlap.next_launch(kernel, config));
        // SAFETY: the caller's promise. A kernel that is made dependent keeps the rule for overlap.
        unsafe { self.backend.launch(self.stream, kernel, &config, parameters) }
    }
}
