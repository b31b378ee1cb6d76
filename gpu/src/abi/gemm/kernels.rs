//! The table of the GEMM's kernels.

use super::Consumers::{Cooperative, PingPong};
use super::*;

/// Every row sets the fields that are zero here. A stage has 128 bytes of values and 16 scales for each of 16 rows.
const NVFP4: DequantizingTile = DequantizingTile {
    tokens: 0,
    max_warps: 0,
    panels: 0,
    token_stages: 0,
    weight_stages: 0,
    weight_stage_bytes: 16 * (128 + 16),
    producer_warps: 0,
};
const NVFP4_TMA: DequantizingTile = DequantizingTile { producer_warps: 4, ..NVFP4 };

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

    /// 16-bit weights, with `cp.async` and `mma.sync`.
    tiled MMA(MmaParams, MmaTile) => crate::gemm::mainloop::mma::run::<
        T, { fragments(TILE.rows) }, { fragments(TILE.columns) },
        { fragments(TILE.warp_rows) }, { fragments(TILE.warp_columns) }, { TILE.stages as usize - 2 },
    >, {
        dual_gemm_mma_128x64 for Sm80 = MmaTile { rows: 128, columns: 64, warp_rows: 64, warp_columns: 32, stages: 3 };
        dual_gemm_mma_64x64 for Sm80 = MmaTile { rows: 64, columns: 64, warp_rows: 64, warp_columns: 16, stages: 4 };
        dual_gemm_mma_16x64 for Sm80 = MmaTile { rows: 16, columns: 64, warp_rows: 16, warp_columns: 16, stages: 4 };
    }

    /// 16-bit weights and a few rows of A, as in decoding.
    tiled STREAMING(StreamingParams, StreamingTile) => crate::gemm::mainloop::streaming::run::<
        T, { TILE.tokens as usize / 8 }, { TILE.tokens.div_ceil(16) as usize },
    >, {
        gemm_stream_8 for Sm90a = StreamingTile { tokens: 8 };
        gemm_stream_16 for Sm90a = StreamingTile { tokens: 16 };
        gemm_stream_32 for Sm90a = StreamingTile { tokens: 32 };
    }

    /// NVFP4 weights, decoded in registers for wgmma.
    tiled NVFP4_WGMMA(DequantizingParams, DequantizingTile) => crate::gemm::mainloop::dequantizing::wgmma::run::<
        T, crate::gemm::format::Nvfp4, { fragments(TILE.tokens) }, { fragments(64 * TILE.panels) },
        { TILE.weight_stages as usize - 1 },
    >, {
        dual_gemm_nvfp4_wgmma_16 for Sm90a =
            DequantizingTile { tokens: 16, max_warps: 16, panels: 4, token_stages: 5, weight_stages: 3, ..NVFP4_TMA };
        dual_gemm_nvfp4_wgmma_32 for Sm90a =
            DequantizingTile { tokens: 32, max_warps: 16, panels: 4, token_stages: 4, weight_stages: 3, ..NVFP4_TMA };
        dual_gemm_nvfp4_wgmma_64 for Sm90a =
            DequantizingTile { tokens: 64, max_warps: 16, panels: 2, token_stages: 6, weight_stages: 2, ..NVFP4_TMA };
        dual_gemm_nvfp4_wgmma_128 for Sm90a =
            DequantizingTile { tokens: 128, max_warps: 8, panels: 2, token_stages: 4, weight_stages: 3, ..NVFP4_TMA };
        dual_gemm_nvfp4_wgmma_128_wide for Sm90a =
            DequantizingTile { tokens: 128, max_warps: 12, panels: 2, token_stages: 4, weight_stages: 2, ..NVFP4_TMA };
        dual_gemm_nvfp4_wgmma_192 for Sm90a =
            DequantizingTile { tokens: 192, max_warps: 8, panels: 1, token_stages: 7, weight_stages: 3, ..NVFP4_TMA };
        dual_gemm_nvfp4_wgmma_256 for Sm90a =
            DequantizingTile { tokens: 256, max_warps: 8, panels: 1, token_stages: 5, weight_stages: 3, ..NVFP4_TMA };
    }

    /// NVFP4 weights, decoded in registers for `mma.sync`.
    tiled NVFP4_MMA(DequantizingParams, DequantizingTile) => crate::gemm::mainloop::dequantizing::mma::run::<
        T, crate::gemm::format::Nvfp4, { fragments(TILE.tokens) }, { fragments(64 * TILE.panels) },
    >, {
        dual_gemm_nvfp4_mma_16 for Sm80 =
            DequantizingTile { tokens: 16, max_warps: 8, panels: 4, token_stages: 3, weight_stages: 3, ..NVFP4 };
        dual_gemm_nvfp4_mma_64 for Sm80 =
            DequantizingTile { tokens: 64, max_warps: 8, panels: 2, token_stages: 3, weight_stages: 2, ..NVFP4 };
        dual_gemm_nvfp4_mma_128 for Sm80 =
            DequantizingTile { tokens: 128, max_warps: 8, panels: 1, token_stages: 3, weight_stages: 2, ..NVFP4 };
    }

    /// Rewrites A in the order in which the dequantising kernels decode their weights.
    plain STAGE(StageParams) => crate::gemm::stage_a::run, {
        dual_gemm_stage for All = Resources::threads(STAGE_THREADS).ctas_per_sm(2);
    }

    /// Adds up the partial results of a split K, and applies the epilogue.
    plain FINISH(FinishParams) => crate::gemm::finish::run, {
        dual_gemm_finish for All = Resources::threads(FINISH_THREADS);
    }
}
