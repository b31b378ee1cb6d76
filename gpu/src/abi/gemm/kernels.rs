//! The table of the GEMM's kernels.

use super::*;

kernels! {
    /// 16-bit weights, with TMA and `wgmma`.
    tiled WGMMA(WgmmaParams, WgmmaTile) => crate::gemm::wgmma::run::<
        T, { TILE.products() as usize }, { fragments(TILE.columns) }, { fragments(2 * TILE.columns) },
    >, {
        dual_gemm_wgmma_320x48 for Sm90a = WgmmaTile::new(320, 48);
        dual_gemm_wgmma_192x96 for Sm90a = WgmmaTile::new(192, 96);
        dual_gemm_wgmma_192x64 for Sm90a = WgmmaTile::new(192, 64);
        dual_gemm_wgmma_192x32 for Sm90a = WgmmaTile::new(192, 32);
        dual_gemm_wgmma_128x128 for Sm90a = WgmmaTile::new(128, 128);
        dual_gemm_wgmma_128x112 for Sm90a = WgmmaTile::new(128, 112);
        dual_gemm_wgmma_128x96 for Sm90a = WgmmaTile::new(128, 96);
        dual_gemm_wgmma_128x96_turns for Sm90a = WgmmaTile::new(128, 96).in_turns();
        dual_gemm_wgmma_128x80 for Sm90a = WgmmaTile::new(128, 80);
        dual_gemm_wgmma_128x64 for Sm90a = WgmmaTile::new(128, 64);
        dual_gemm_wgmma_128x48 for Sm90a = WgmmaTile::new(128, 48);
        dual_gemm_wgmma_128x32 for Sm90a = WgmmaTile::new(128, 32);
        dual_gemm_wgmma_64x128 for Sm90a = WgmmaTile::new(64, 128);
        dual_gemm_wgmma_64x112 for Sm90a = WgmmaTile::new(64, 112);
        dual_gemm_wgmma_64x64 for Sm90a = WgmmaTile::new(64, 64);
        dual_gemm_wgmma_64x32 for Sm90a = WgmmaTile::new(64, 32);
        dual_gemm_wgmma_64x16 for Sm90a = WgmmaTile::new(64, 16);
    }

    /// 16-bit weights, with `cp.async` and `mma.sync`.
    tiled MMA(MmaParams, MmaTile) => crate::gemm::mma::run::<
        T, { fragments(TILE.warp_rows) }, { fragments(TILE.warp_columns) }, { TILE.stages as usize - 2 },
    >, {
        dual_gemm_mma_128x64 for Sm80 = MmaTile::new([128, 64], [64, 32], 3);
        dual_gemm_mma_64x64 for Sm80 = MmaTile::new([64, 64], [64, 16], 4);
        dual_gemm_mma_16x64 for Sm80 = MmaTile::new([16, 64], [16, 16], 4);
    }

    /// NVFP4 weights, decoded in registers for `wgmma`.
    tiled NVFP4_WGMMA(Nvfp4Params, Nvfp4Tile) => crate::gemm::nvfp4::on_wgmma::<
        T, { fragments(TILE.tokens) }, { TILE.weight_stages as usize - 1 },
    >, {
        dual_gemm_nvfp4_wgmma_16 for Sm90a = Nvfp4Tile::new(16, 16, 4, 5, 3).with_producer();
        dual_gemm_nvfp4_wgmma_32 for Sm90a = Nvfp4Tile::new(32, 16, 4, 4, 3).with_producer();
        dual_gemm_nvfp4_wgmma_64 for Sm90a = Nvfp4Tile::new(64, 16, 2, 6, 2).with_producer();
        dual_gemm_nvfp4_wgmma_128 for Sm90a = Nvfp4Tile::new(128, 8, 2, 4, 3).with_producer();
        dual_gemm_nvfp4_wgmma_128_wide for Sm90a = Nvfp4Tile::new(128, 12, 2, 4, 2).with_producer();
        dual_gemm_nvfp4_wgmma_192 for Sm90a = Nvfp4Tile::new(192, 8, 1, 7, 3).with_producer();
        dual_gemm_nvfp4_wgmma_256 for Sm90a = Nvfp4Tile::new(256, 8, 1, 5, 3).with_producer();
    }

    /// NVFP4 weights, decoded in registers for `mma.sync`.
    tiled NVFP4_MMA(Nvfp4Params, Nvfp4Tile) => crate::gemm::nvfp4::on_mma::<T, { fragments(TILE.tokens) }>, {
        dual_gemm_nvfp4_mma_16 for Sm80 = Nvfp4Tile::new(16, 8, 4, 3, 3);
        dual_gemm_nvfp4_mma_64 for Sm80 = Nvfp4Tile::new(64, 8, 2, 3, 2);
        dual_gemm_nvfp4_mma_128 for Sm80 = Nvfp4Tile::new(128, 8, 1, 3, 2);
    }

    /// Rewrites A in the order in which the NVFP4 kernels decode their weights.
    plain STAGE(StageParams) => crate::gemm::stage::run, {
        dual_gemm_stage for All = Resources::threads(STAGE_THREADS).ctas_per_sm(2);
    }

    /// Adds up the partial results of a split K, and applies the epilogue.
    plain FINISH(FinishParams) => crate::gemm::finish::run, {
        dual_gemm_finish for All = Resources::threads(FINISH_THREADS);
    }
}
