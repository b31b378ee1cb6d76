//! The table of the tiled kernels for 16-bit weights.

use super::Consumers::{Cooperative, PingPong, Swapped};
use super::*;

kernels! {
    /// 16-bit weights, with TMA and wgmma.
    tiled WGMMA(WgmmaParams, WgmmaTile) => crate::gemm::mainloop::wgmma::run::<
        T, { fragments(TILE.rows) }, { fragments(TILE.columns) }, { fragments(2 * TILE.columns) },
        { TILE.slabs() as usize },
    >, {
        dual_gemm_wgmma_320x48 for Sm90a = WgmmaTile { rows: 320, columns: 48, consumers: Cooperative };
        dual_gemm_wgmma_192x96 for Sm90a = WgmmaTile { rows: 192, columns: 96, consumers: Cooperative };
        dual_gemm_wgmma_192x64 for Sm90a = WgmmaTile { rows: 192, columns: 64, consumers: Cooperative };
        dual_gemm_wgmma_192x32 for Sm90a = WgmmaTile { rows: 192, columns: 32, consumers: Cooperative };
        dual_gemm_wgmma_128x128 for Sm90a = WgmmaTile { rows: 128, columns: 128, consumers: Cooperative };
        dual_gemm_wgmma_128x112 for Sm90a = WgmmaTile { rows: 128, columns: 112, consumers: Cooperative };
        dual_gemm_wgmma_128x96 for Sm90a = WgmmaTile { rows: 128, columns: 96, consumers: Cooperative };
        dual_gemm_wgmma_128x96_turns for Sm90a = WgmmaTile { rows: 128, columns: 96, consumers: PingPong };
        dual_gemm_wgmma_128x80 for Sm90a = WgmmaTile { rows: 128, columns: 80, consumers: Cooperative };
        dual_gemm_wgmma_128x64 for Sm90a = WgmmaTile { rows: 128, columns: 64, consumers: Cooperative };
        dual_gemm_wgmma_128x48 for Sm90a = WgmmaTile { rows: 128, columns: 48, consumers: Cooperative };
        dual_gemm_wgmma_128x32 for Sm90a = WgmmaTile { rows: 128, columns: 32, consumers: Cooperative };
        dual_gemm_wgmma_64x128 for Sm90a = WgmmaTile { rows: 64, columns: 128, consumers: Cooperative };
        dual_gemm_wgmma_64x112 for Sm90a = WgmmaTile { rows: 64, columns: 112, consumers: Cooperative };
        dual_gemm_wgmma_64x64 for Sm90a = WgmmaTile { rows: 64, columns: 64, consumers: Cooperative };
        dual_gemm_wgmma_64x32 for Sm90a = WgmmaTile { rows: 64, columns: 32, consumers: Cooperative };
        dual_gemm_wgmma_64x16 for Sm90a = WgmmaTile { rows: 64, columns: 16, consumers: Cooperative };
    }

    /// The same with the operands swapped, so that a tile's rows go in steps of 16.
    tiled SWAPPED(WgmmaParams, WgmmaTile) => crate::gemm::mainloop::swapped::run::<T>, {
        dual_gemm_wgmma_swapped for Sm90a = WgmmaTile { rows: 192, columns: 128, consumers: Swapped };
    }

    /// 16-bit weights, with `cp.async` and `mma.sync`.
    tiled MMA(MmaParams, MmaTile) => crate::gemm::mainloop::mma::run::<
        T, { fragments(TILE.rows) }, { fragments(TILE.columns) },
        { fragments(TILE.warp_rows) }, { fragments(TILE.warp_columns) }, { TILE.stages as usize - 2 },
    >, {
        dual_gemm_mma_128x64 for Sm80 = MmaTile { rows: 128, columns: 64, warp_rows: 64, warp_columns: 32, stages: 3 };
        dual_gemm_mma_64x64 for Sm80 = MmaTile { rows: 64, columns: 64, warp_rows: 64, warp_columns: 16, stages: 4 };
        dual_gemm_mma_16x64 for Sm80 = MmaTile { rows: 16, columns: 64, warp_rows: 16, warp_columns: 16, stages: 4 };
    }

    /// Adds up the partial results of a split K, and applies the epilogue.
    plain FINISH(FinishParams) => crate::gemm::finish::run, {
        dual_gemm_finish for All = Resources::threads(FINISH_THREADS);
    }
}
