//! The tiles of the `mma.sync` kernel that can serve a call, and what a key tile costs with each.

use ferrofuse_gpu::abi::attention::{MmaKind, MmaParams, MmaTile, kernels};

use super::problem::Problem;
use crate::ops::cost::{self, L2_RATE, Load};
use crate::runtime::device::DeviceFacts;
use crate::runtime::kernel::TypedKernel;
use crate::{Arch, DType};

/// Wider heads have only extended tiles.
const MOST_PLAIN_HEAD_DIM: u32 = 256;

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
    /// The tiles that serve the call on `arch`, and pad its head size least.
    pub fn mma_tiles(self, arch: Arch) -> impl Iterator<Item = (TypedKernel<MmaParams>, MmaTile)> {
        let built_for = move |arch: Arch| {
            let dtype = self.dtype.computed_as();
            TypedKernel::tiled(kernels::MMA, arch, dtype).chain(TypedKernel::tiled(
                kernels::MMA_FP8,
                arch,
                dtype,
            ))
        };
        // Most extended tiles are built only for sm80, whose code every GPU can run.
        let borrowed = built_for(Arch::Sm80)
            .filter(move |&(_, tile)| tile.is_extended() && built_for(arch).all(|(_, own)| own != tile));
        let all = built_for(arch).chain(borrowed).filter(move |&(_, tile)| self.suits(tile));
        let least = all.clone().map(|(_, tile)| tile.head_dim).min();
        all.filter(move |&(_, tile)| Some(tile.head_dim) == least)
    }

    fn suits(self, tile: MmaTile) -> bool {
        let is_wide = self.head_dim > MOST_PLAIN_HEAD_DIM;
        tile.head_dim >= self.head_dim
            && match tile.kind {
                MmaKind::Plain => !self.is_extended,
                MmaKind::Extended if is_wide => !self.v_in_k,
                MmaKind::Extended => self.is_extended,
                MmaKind::Latent => is_wide && self.v_in_k,
                MmaKind::Fp8 => self.is_fp8,
            }
    }

    /// What one of those tiles costs. Each step is a key tile.
    pub fn mma_load(self, device: &DeviceFacts, tile: MmaTile, paged: bool) -> Load {
        let (scores, threads) = ((tile.rows * tile.keys) as f32, tile.bounds().threads);
        // Each warp reads its keys from shared memory, for however few rows it has. Warps that divide V's columns each
        // compute all the scores.
        let columns = tile.column_warps() * tile.head_dim + tile.v_head_dim();
        let element_bytes = if tile.keeps_codes() { 1 } else { 2 };
        let (tensor, shared) = (
            scores * columns as f32 / 1200.0,
            (tile.rows / tile.warp_rows * tile.keys * columns * element_bytes) as f32 / 128.0,
        );
        let codes = if self.is_fp8 { (tile.keys * tile.stage_columns()) as f32 } else { 0.0 };
        let widening = codes / if tile.keeps_codes() { 64.0 } else { 16.0 };
        let busy = (tensor.max(shared) + 0.3 * tensor.min(shared) + scores / 20.0 + 100.0 + widening)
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
