//! The tiles of Hopper's two TMA kernels that can serve a call, and what a key tile costs with each.

use ferrofuse_gpu::abi::attention::{MlaTile, WgmmaParams, WgmmaTile, kernels};
use ferrofuse_gpu::abi::swizzle::tile_bytes;

use super::choose::{Choice, MainLoop};
use super::mma_tiles::Needs;
use crate::Arch;
use crate::ops::cost::{L2_RATE, Load};
use crate::runtime::kernel::TypedKernel;

impl Needs {
    /// The variants on `arch` that pad the head sizes least.
    pub fn tma_variants(self, arch: Arch) -> impl Iterator<Item = MainLoop> {
        let (dtype, sizes) = (self.dtype.computed_as(), |tile: WgmmaTile| (tile.head_dim, tile.value_dim));
        let fits = move |&(k, v): &(u32, u32)| k >= self.head_dim && v >= self.v_head_dim;
        let all = TypedKernel::tiled(kernels::WGMMA, arch, dtype)
            .filter(move |(_, tile)| tile.is_extended == self.is_extended);
        let least = all.clone().map(|(_, tile)| sizes(tile)).filter(fits).min();
        let wgmma = all.filter(move |&(_, tile)| Some(sizes(tile)) == least);
        let mla = TypedKernel::tiled(kernels::MLA, arch, dtype).filter(move |(_, tile)| {
            self.v_in_k && !self.is_extended && least.is_none() && fits(&(tile.head_dim(), tile.value_dim))
        });
        let wgmma = wgmma.map(|(kernel, tile)| MainLoop::Wgmma(kernel, tile));
        wgmma.chain(mla.map(|(kernel, tile)| MainLoop::Mla(kernel, tile)))
    }
}

/// The persistent kernel, with `packing` query heads in the rows of a tile.
pub(super) fn wgmma(kernel: TypedKernel<WgmmaParams>, tile: WgmmaTile, packing: u32) -> Choice {
    let (scores, columns) = ((tile.rows * tile.keys) as f32, (tile.head_dim + tile.value_dim) as f32 / 2.0);
    // Cycles on the tensor cores, and for the exponentials at 16 a cycle. Most of the softmax is hidden under the
    // MMAs, and more of it with a third warpgroup.
    let (tensor, softmax) = (scores * columns / 1024.0, scores / 16.0);
    let exposed = if tile.consumers() > 2 { 0.45 } else { 0.9 } * (softmax / tensor).powi(2);
    // An extended tile does more for each score, and one warp goes over each tile of K or V.
    let busy = (tensor + exposed * softmax + 80.0) * if tile.is_extended { 1.3 } else { 1.0 };
    let (resident, overhead) = (tile.bounds().blocks, tile.rows as f32 * columns / 10.0);
    // CTAs that share an SM have no ping-pong. With one, the consumers end one after another.
    let load = if resident > 1 {
        Load::per_step(resident, 1.04 * busy, 1.5 * busy, tile.stages(), overhead)
    } else {
        Load { once: 0.4 * busy, ..Load::per_step(1, busy, busy, tile.stages(), overhead) }
    };
    // Packed queries are gathered row by row, which only the first task has to wait for.
    let gather = if packing > 1 { 10.0 * tile.rows as f32 } else { 0.0 };
    Choice {
        main_loop: MainLoop::Wgmma(kernel, tile),
        rows: tile.rows,
        keys: tile.keys,
        ctas_per_tile: 1,
        packing,
        persistent: true,
        may_multicast: tile.may_multicast(),
        splits_in_cluster: false,
        load: Load { once: load.once + gather, ..load },
    }
}

/// The MLA kernel, with a cluster of one or two CTAs for each query tile.
pub(super) fn mla(kernel: TypedKernel<WgmmaParams>, tile: MlaTile, packing: u32, ctas: u32) -> Choice {
    let scores = (MlaTile::ROWS * MlaTile::KEYS) as f32;
    // Part of the softmax is not hidden, and reading from L2 hinders the MMAs.
    let on_chip = scores * (tile.head_dim() + tile.value_dim) as f32 / 2048.0 + scores / 10.0;
    let busy = on_chip + 0.25 * (tile_bytes(MlaTile::KEYS, tile.head_dim()) / ctas) as f32 / L2_RATE;
    Choice {
        main_loop: MainLoop::Mla(kernel, tile),
        rows: ctas * MlaTile::ROWS,
        keys: MlaTile::KEYS,
        ctas_per_tile: ctas,
        packing,
        persistent: false,
        may_multicast: false,
        splits_in_cluster: false,
        load: Load::per_step(1, busy, busy, MlaTile::STAGES - 1, 3.0 * busy),
    }
}
