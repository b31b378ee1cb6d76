//! The table of attention's kernels.

use super::*;

kernels! {
    /// Attention with TMA and `wgmma`.
    tiled WGMMA(WgmmaParams, WgmmaTile) => crate::attention::wgmma::run::<
        T, { fragments(TILE.head_dim) }, { fragments(TILE.keys) },
    >, {
        attention_wgmma_d64_192x128 for Sm90a = WgmmaTile::new(64, 192, 128, false);
        attention_wgmma_d64_128x128 for Sm90a = WgmmaTile::new(64, 128, 128, true);
        attention_wgmma_d64_64x128 for Sm90a = WgmmaTile::new(64, 64, 128, true);
        attention_wgmma_d96_192x96 for Sm90a = WgmmaTile::new(96, 192, 96, false);
        attention_wgmma_d96_128x128 for Sm90a = WgmmaTile::new(96, 128, 128, true);
        attention_wgmma_d128_128x128 for Sm90a = WgmmaTile::new(128, 128, 128, true);
        attention_wgmma_d192_128x96 for Sm90a = WgmmaTile::new(192, 128, 96, false);
        attention_wgmma_d256_128x64 for Sm90a = WgmmaTile::new(256, 128, 64, false);
    }

    /// Attention with `cp.async` and `mma.sync`.
    tiled MMA(MmaParams, MmaTile) => crate::attention::mma::run::<
        T, { fragments(TILE.head_dim) }, { fragments(TILE.warp_rows) }, { fragments(TILE.warp_keys) },
        { TILE.stages as usize - 2 },
    >, {
        attention_mma_d64_16x128 for Sm80 | Sm90a = MmaTile::new(64, [16, 128], [16, 32], 3);
        attention_mma_d64_64x64 for Sm80 | Sm90a = MmaTile::new(64, [64, 64], [16, 64], 4);
        attention_mma_d128_16x64 for Sm80 | Sm90a = MmaTile::new(128, [16, 64], [16, 16], 3);
        attention_mma_d128_16x128 for Sm80 | Sm90a = MmaTile::new(128, [16, 128], [16, 16], 3);
        attention_mma_d128_64x64 for Sm80 | Sm90a = MmaTile::new(128, [64, 64], [16, 64], 3);
        attention_mma_d256_32x32 for Sm80 | Sm90a = MmaTile::new(256, [32, 32], [16, 16], 3);
        attention_mma_d256_64x32 for Sm80 | Sm90a = MmaTile::new(256, [64, 32], [16, 32], 2);
        attention_mma_d64_128x64 for Sm80 = MmaTile::new(64, [128, 64], [32, 64], 3);
        attention_mma_d128_128x48 for Sm80 = MmaTile::new(128, [128, 48], [32, 48], 2);
        attention_mma_d256_128x64 for Sm80 = MmaTile::new(256, [128, 64], [16, 64], 2);
    }

    /// Writes the work list from lengths that are on the device.
    plain PREPARE(PrepareParams) => crate::attention::prepare::run, {
        attention_prepare for All = Resources::threads(HELPER_THREADS).shared_bytes(PREPARE_SHARED_BYTES);
    }

    /// Combines the partial results of split keys.
    plain COMBINE(CombineParams) => crate::attention::combine::run, {
        attention_combine for All = Resources::threads(HELPER_THREADS);
    }

    /// Merges two finished results by their LSEs.
    plain MERGE(MergeParams) => crate::attention::merge::run, {
        attention_merge for All = Resources::threads(HELPER_THREADS);
    }
}
