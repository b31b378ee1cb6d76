//! The table of attention's kernels.

use super::*;

kernels! {
    /// Attention with TMA and `wgmma`.
    tiled WGMMA(WgmmaParams, WgmmaTile) => crate::attention::wgmma::run::<
        T, { fragments(TILE.head_dim) }, { fragments(TILE.rows) }, { fragments(TILE.keys) },
    >, {
        attention_wgmma_d64_192x128 for Sm90a =
            WgmmaTile { head_dim: 64, rows: 192, keys: 128, q_in_registers: false };
        attention_wgmma_d64_128x128 for Sm90a =
            WgmmaTile { head_dim: 64, rows: 128, keys: 128, q_in_registers: true };
        attention_wgmma_d64_64x128 for Sm90a =
            WgmmaTile { head_dim: 64, rows: 64, keys: 128, q_in_registers: true };
        attention_wgmma_d96_192x96 for Sm90a =
            WgmmaTile { head_dim: 96, rows: 192, keys: 96, q_in_registers: false };
        attention_wgmma_d96_128x128 for Sm90a =
            WgmmaTile { head_dim: 96, rows: 128, keys: 128, q_in_registers: true };
        attention_wgmma_d128_128x128 for Sm90a =
            WgmmaTile { head_dim: 128, rows: 128, keys: 128, q_in_registers: true };
        attention_wgmma_d192_128x96 for Sm90a =
            WgmmaTile { head_dim: 192, rows: 128, keys: 96, q_in_registers: false };
        attention_wgmma_d256_128x64 for Sm90a =
            WgmmaTile { head_dim: 256, rows: 128, keys: 64, q_in_registers: false };
    }

    /// Attention with `cp.async` and `mma.sync`.
    tiled MMA(MmaParams, MmaTile) => crate::attention::mma::run::<
        T, { fragments(TILE.head_dim) }, { fragments(TILE.rows) }, { fragments(TILE.keys) },
        { fragments(TILE.warp_rows) }, { fragments(TILE.warp_keys) }, { TILE.stages as usize - 2 },
    >, {
        attention_mma_d64_16x128 for Sm80 | Sm90a =
            MmaTile { head_dim: 64, rows: 16, keys: 128, warp_rows: 16, warp_keys: 32, stages: 3 };
        attention_mma_d64_64x64 for Sm80 | Sm90a =
            MmaTile { head_dim: 64, rows: 64, keys: 64, warp_rows: 16, warp_keys: 64, stages: 4 };
        attention_mma_d128_16x64 for Sm80 | Sm90a =
            MmaTile { head_dim: 128, rows: 16, keys: 64, warp_rows: 16, warp_keys: 16, stages: 3 };
        attention_mma_d128_16x128 for Sm80 | Sm90a =
            MmaTile { head_dim: 128, rows: 16, keys: 128, warp_rows: 16, warp_keys: 16, stages: 3 };
        attention_mma_d128_64x64 for Sm80 | Sm90a =
            MmaTile { head_dim: 128, rows: 64, keys: 64, warp_rows: 16, warp_keys: 64, stages: 3 };
        attention_mma_d256_32x32 for Sm80 | Sm90a =
            MmaTile { head_dim: 256, rows: 32, keys: 32, warp_rows: 16, warp_keys: 16, stages: 3 };
        attention_mma_d256_64x32 for Sm80 | Sm90a =
            MmaTile { head_dim: 256, rows: 64, keys: 32, warp_rows: 16, warp_keys: 32, stages: 2 };
        attention_mma_d64_128x64 for Sm80 =
            MmaTile { head_dim: 64, rows: 128, keys: 64, warp_rows: 32, warp_keys: 64, stages: 3 };
        attention_mma_d128_128x48 for Sm80 =
            MmaTile { head_dim: 128, rows: 128, keys: 48, warp_rows: 32, warp_keys: 48, stages: 2 };
        attention_mma_d256_128x64 for Sm80 =
            MmaTile { head_dim: 256, rows: 128, keys: 64, warp_rows: 16, warp_keys: 64, stages: 2 };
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
