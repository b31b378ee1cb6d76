//! The table of the dequantising kernels.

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
}
