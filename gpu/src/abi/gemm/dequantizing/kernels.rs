//! The table of the dequantising kernels.

use super::*;

// The tiles for 4-bit weights.
const MMA_16: DequantizingTile = DequantizingTile {
    tokens: 16,
    max_warps: 8,
    panels: 4,
    token_stages: 3,
    weight_stages: 3,
    bits: 4,
    has_scales_in_stage: false,
    producer_warps: 0,
};
const MMA_64: DequantizingTile = DequantizingTile { tokens: 64, panels: 2, weight_stages: 2, ..MMA_16 };
const MMA_128: DequantizingTile = DequantizingTile { tokens: 128, panels: 1, ..MMA_64 };
const WGMMA_16: DequantizingTile = DequantizingTile {
    tokens: 16,
    max_warps: 16,
    panels: 4,
    token_stages: 5,
    weight_stages: 3,
    bits: 4,
    has_scales_in_stage: false,
    producer_warps: 4,
};
const WGMMA_32: DequantizingTile =
    DequantizingTile { tokens: 32, max_warps: 16, panels: 4, token_stages: 4, weight_stages: 3, ..WGMMA_16 };
const WGMMA_64: DequantizingTile =
    DequantizingTile { tokens: 64, max_warps: 16, panels: 2, token_stages: 6, weight_stages: 2, ..WGMMA_16 };
const WGMMA_128: DequantizingTile =
    DequantizingTile { tokens: 128, max_warps: 8, panels: 2, token_stages: 4, weight_stages: 3, ..WGMMA_16 };
const WGMMA_128_WIDE: DequantizingTile =
    DequantizingTile { tokens: 128, max_warps: 12, panels: 2, token_stages: 4, weight_stages: 2, ..WGMMA_16 };
const WGMMA_192: DequantizingTile =
    DequantizingTile { tokens: 192, max_warps: 8, panels: 1, token_stages: 7, weight_stages: 3, ..WGMMA_16 };
const WGMMA_256: DequantizingTile =
    DequantizingTile { tokens: 256, max_warps: 8, panels: 1, token_stages: 5, weight_stages: 3, ..WGMMA_16 };

/// The same tile, with room for the scales in each stage of weights.
const fn with_scales(tile: DequantizingTile) -> DequantizingTile {
    DequantizingTile { has_scales_in_stage: true, ..tile }
}

kernels! {
    /// NVFP4 weights, decoded in registers for wgmma.
    tiled NVFP4_WGMMA(DequantizingParams, DequantizingTile) => crate::gemm::mainloop::dequantizing::wgmma::run::<
        T, crate::gemm::format::Nvfp4, { fragments(TILE.tokens) }, { fragments(64 * TILE.panels) },
        { TILE.weight_stages as usize - 1 },
    >, {
        dual_gemm_nvfp4_wgmma_16 for Sm90a = with_scales(WGMMA_16);
        dual_gemm_nvfp4_wgmma_32 for Sm90a = with_scales(WGMMA_32);
        dual_gemm_nvfp4_wgmma_64 for Sm90a = with_scales(WGMMA_64);
        dual_gemm_nvfp4_wgmma_128 for Sm90a = with_scales(WGMMA_128);
        dual_gemm_nvfp4_wgmma_128_wide for Sm90a = with_scales(WGMMA_128_WIDE);
        dual_gemm_nvfp4_wgmma_192 for Sm90a = with_scales(WGMMA_192);
        dual_gemm_nvfp4_wgmma_256 for Sm90a = with_scales(WGMMA_256);
    }

    /// NVFP4 weights, decoded in registers for `mma.sync`.
    tiled NVFP4_MMA(DequantizingParams, DequantizingTile) => crate::gemm::mainloop::dequantizing::mma::run::<
        T, crate::gemm::format::Nvfp4, { fragments(TILE.tokens) }, { fragments(64 * TILE.panels) },
    >, {
        dual_gemm_nvfp4_mma_16 for Sm80 = with_scales(MMA_16);
        dual_gemm_nvfp4_mma_64 for Sm80 = with_scales(MMA_64);
        dual_gemm_nvfp4_mma_128 for Sm80 = with_scales(MMA_128);
    }

    /// MXFP4 weights, decoded in registers for wgmma.
    tiled MXFP4_WGMMA(DequantizingParams, DequantizingTile) => crate::gemm::mainloop::dequantizing::wgmma::run::<
        T, crate::gemm::format::Mxfp4, { fragments(TILE.tokens) }, { fragments(64 * TILE.panels) },
        { TILE.weight_stages as usize - 1 },
    >, {
        dual_gemm_mxfp4_wgmma_16 for Sm90a = DequantizingTile { token_stages: 8, ..WGMMA_16 };
        dual_gemm_mxfp4_wgmma_64 for Sm90a = WGMMA_64;
        dual_gemm_mxfp4_wgmma_256 for Sm90a = WGMMA_256;
    }

    /// MXFP4 weights, decoded in registers for `mma.sync`.
    tiled MXFP4_MMA(DequantizingParams, DequantizingTile) => crate::gemm::mainloop::dequantizing::mma::run::<
        T, crate::gemm::format::Mxfp4, { fragments(TILE.tokens) }, { fragments(64 * TILE.panels) },
    >, {
        dual_gemm_mxfp4_mma_16 for Sm80 = MMA_16;
        dual_gemm_mxfp4_mma_64 for Sm80 = MMA_64;
    }

    /// INT4 weights, decoded in registers for wgmma.
    tiled INT4_WGMMA(DequantizingParams, DequantizingTile) => crate::gemm::mainloop::dequantizing::wgmma::run::<
        T, crate::gemm::format::Int4, { fragments(TILE.tokens) }, { fragments(64 * TILE.panels) },
        { TILE.weight_stages as usize - 1 },
    >, {
        dual_gemm_int4_wgmma_16 for Sm90a = DequantizingTile { token_stages: 8, ..WGMMA_16 };
        dual_gemm_int4_wgmma_64 for Sm90a = WGMMA_64;
        dual_gemm_int4_wgmma_256 for Sm90a = WGMMA_256;
    }

    /// INT4 weights, decoded in registers for `mma.sync`.
    tiled INT4_MMA(DequantizingParams, DequantizingTile) => crate::gemm::mainloop::dequantizing::mma::run::<
        T, crate::gemm::format::Int4, { fragments(TILE.tokens) }, { fragments(64 * TILE.panels) },
    >, {
        dual_gemm_int4_mma_16 for Sm80 = MMA_16;
        dual_gemm_int4_mma_64 for Sm80 = MMA_64;
    }

    /// FP8 weights, decoded in registers for wgmma. A second accumulator holds a segment's product, so tiles are smaller.
    tiled FP8_WGMMA(DequantizingParams, DequantizingTile) => crate::gemm::mainloop::dequantizing::wgmma::run::<
        T, crate::gemm::format::Fp8, { fragments(TILE.tokens) }, { fragments(64 * TILE.panels) },
        { TILE.weight_stages as usize - 1 },
    >, {
        dual_gemm_fp8_wgmma_16 for Sm90a = DequantizingTile { bits: 8, weight_stages: 2, ..WGMMA_16 };
        dual_gemm_fp8_wgmma_64 for Sm90a = DequantizingTile { bits: 8, max_warps: 12, ..WGMMA_64 };
        dual_gemm_fp8_wgmma_128 for Sm90a = DequantizingTile { bits: 8, ..WGMMA_128 };
    }

    /// FP8 weights, decoded in registers for `mma.sync`.
    tiled FP8_MMA(DequantizingParams, DequantizingTile) => crate::gemm::mainloop::dequantizing::mma::run::<
        T, crate::gemm::format::Fp8, { fragments(TILE.tokens) }, { fragments(64 * TILE.panels) },
    >, {
        dual_gemm_fp8_mma_16 for Sm80 = DequantizingTile { tokens: 16, bits: 8, ..MMA_64 };
        dual_gemm_fp8_mma_64 for Sm80 = DequantizingTile { bits: 8, max_warps: 4, ..MMA_64 };
    }

    /// Rewrites A in the order in which the dequantising kernels decode their weights.
    plain STAGE(StageParams) => crate::gemm::stage_a::run, {
        dual_gemm_stage for All = Resources::threads(STAGE_THREADS).ctas_per_sm(2);
    }
}
