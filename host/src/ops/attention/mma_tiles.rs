//! The tiles of the `mma.sync` kernel that can serve a call, and what a key tile costs with each.

use ferrofuse_gpu::abi::attention::{MmaParams, MmaTile, kernels};

use super::problem::Problem;
use crate::ops::cost::{self, L2_RATE, Load};
use crate::runtime::device::DeviceFacts;
use crate::runtime::kernel::TypedKernel;
use crate::{Arch, DType};

/// What decides the kernels that can serve a call.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Needs {
    pub dtype: DType,
    pub head_dim: u32,
    pub v_head_dim: u32,
    pub v_in_k: bool,
    /// Whether the call has any extension, and whether one is an FP8 cache.
    pub is_extended: bool,
    pub is_fp8: bool,
}

impl Problem {
    pub(super) fn needs(&self) -> Needs {
        let Self { dtype, head_dim, v_head_dim, v_in_k, .. } = *self;
        Needs { dtype, head_dim, v_head_dim, v_in_k, is_extended: self.is_extended(), is_fp8: self.is_fp8() }
    }
}

impl Needs {
    /// The tiles that serve the call on `arch`.
    pub fn mma_tiles(self, arch: Arch) -> impl Iterator<Item = (TypedKernel<MmaParams>, MmaTile)> {
        let all = TypedKernel::tiled(kernels::MMA, arch, self.dtype.computed_as());
        let least = all.clone().map(|(_, tile)| tile.head_dim).filter(|&size| size >= self.head_dim).min();
        all.filter(move |&(_, tile)| Some(tile.head_dim) == least && !self.is_extended)
    }

    /// What one of those tiles costs. Each step is a key tile.
    pub fn mma_load(self, device: &DeviceFacts, tile: MmaTile, paged: bool) -> Load {
        let (scores, threads) = ((tile.rows * tile.keys) as f32, tile.bounds().threads);
        // Each warp reads its keys from shared memory, for however few rows it has.
        let (tensor, shared) = (
            scores * tile.head_dim as f32 / 600.0,
            (tile.rows / tile.warp_rows * tile.stage_bytes()) as f32 / 128.0,
        );
        let busy = (tensor.max(shared) + 0.3 * tensor.min(shared) + scores / 20.0 + 100.0)
            .max(tile.stage_bytes() as f32 / L2_RATE);
        let resident = cost::resident(device, threads, 255, tile.shared_bytes());
        // A warp's work on a key tile is one chain of dependent instructions, which a page table lengthens. More warps
        // take longer to combine their partial results.
        let (warps, lookup) = (threads as f32 / 32.0, if paged { 250.0 } else { 0.0 });
        Load::per_step(resident, busy, busy * 4.0 / warps + 600.0 + lookup, tile.stages - 1, 750.0 * warps)
    }

    /// The bytes of a key and its value in memory.
    pub fn key_bytes(self) -> u32 {
        (self.head_dim + if self.v_in_k { 0 } else { self.v_head_dim }) * if self.is_fp8 { 1 } else { 2 }
    }
}
