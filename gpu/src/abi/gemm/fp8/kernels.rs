//! The table of the FP8 GEMM's kernels.

use super::*;

kernels! {
    /// FP8 activations and weights, on Hopper's FP8 tensor cores.
    untyped WGMMA(Fp8Params, Fp8Tile) => crate::gemm::mainloop::fp8::run::<
        { fragments(TILE.rows) }, { fragments(TILE.panel_columns()) }, { TILE.panels() as usize },
        { fragments(2 * TILE.columns) }, { fragments(TILE.mma_columns()) },
    >, {
        gemm_fp8_128x128 for Sm90a = Fp8Tile { rows: 128, columns: 128, scale_columns: 128 };
        gemm_fp8_128x64 for Sm90a = Fp8Tile { rows: 128, columns: 64, scale_columns: 64 };
        gemm_fp8_64x112 for Sm90a = Fp8Tile { rows: 64, columns: 112, scale_columns: 16 };
        gemm_fp8_64x64 for Sm90a = Fp8Tile { rows: 64, columns: 64, scale_columns: 64 };
        gemm_fp8_64x16 for Sm90a = Fp8Tile { rows: 64, columns: 16, scale_columns: 16 };
    }

    /// Copies an A whose rows TMA cannot load.
    plain ALIGN_ROWS(AlignParams) => crate::gemm::mainloop::fp8::align_rows::run, {
        fp8_align_rows for Sm90a = Resources::threads(ALIGN_THREADS);
    }
}
