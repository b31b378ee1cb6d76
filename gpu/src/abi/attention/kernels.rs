//! The table of attention's kernels.

use super::MmaKind::*;
use super::*;

kernels! {
    /// Attention with TMA and `wgmma`.
    tiled WGMMA(WgmmaParams, WgmmaTile) => crate::attention::wgmma::run::<
        T, { fragments(TILE.head_dim) }, { fragments(TILE.value_dim) }, { fragments(TILE.rows) },
        { fragments(TILE.keys) }, { fragments(TILE.head_dim / 2) },
    >, {
        attention_wgmma_d64_192x128 for Sm90a = WgmmaTile {
            head_dim: 64, value_dim: 64, rows: 192, keys: 128, q_in_registers: false, is_extended: false,
        };
        attention_wgmma_d64_128x128 for Sm90a = WgmmaTile {
            head_dim: 64, value_dim: 64, rows: 128, keys: 128, q_in_registers: true, is_extended: false,
        };
        attention_wgmma_d64_64x128 for Sm90a = WgmmaTile {
            head_dim: 64, value_dim: 64, rows: 64, keys: 128, q_in_registers: true, is_extended: false,
        };
        attention_wgmma_d96_192x96 for Sm90a = WgmmaTile {
            head_dim: 96, value_dim: 96, rows: 192, keys: 96, q_in_registers: false, is_extended: false,
        };
        attention_wgmma_d96_128x128 for Sm90a = WgmmaTile {
            head_dim: 96, value_dim: 96, rows: 128, keys: 128, q_in_registers: true, is_extended: false,
        };
        attention_wgmma_d128_128x128 for Sm90a = WgmmaTile {
            head_dim: 128, value_dim: 128, rows: 128, keys: 128, q_in_registers: true, is_extended: false,
        };
        attention_wgmma_d192_v128_128x128 for Sm90a = WgmmaTile {
            head_dim: 192, value_dim: 128, rows: 128, keys: 128, q_in_registers: false, is_extended: false,
        };
        attention_wgmma_d192_128x96 for Sm90a = WgmmaTile {
            head_dim: 192, value_dim: 192, rows: 128, keys: 96, q_in_registers: false, is_extended: false,
        };
        attention_wgmma_d256_128x64 for Sm90a = WgmmaTile {
            head_dim: 256, value_dim: 256, rows: 128, keys: 64, q_in_registers: false, is_extended: false,
        };
        attention_wgmma_extended_d128_128x128 for Sm90a = WgmmaTile {
            head_dim: 128, value_dim: 128, rows: 128, keys: 128, q_in_registers: false, is_extended: true,
        };
        attention_wgmma_extended_d256_128x64 for Sm90a = WgmmaTile {
            head_dim: 256, value_dim: 256, rows: 128, keys: 64, q_in_registers: false, is_extended: true,
        };
    }

    /// Attention whose values are the first columns of its keys, with TMA and `wgmma`.
    tiled MLA(WgmmaParams, MlaTile) => crate::attention::mla::run::<
        T, { fragments(TILE.head_dim()) }, { fragments(TILE.value_dim / 2) },
    >, {
        attention_mla_d576_64x64 for Sm90a = MlaTile { value_dim: 512 };
    }

    /// Attention with `cp.async` and `mma.sync`.
    tiled MMA(MmaParams, MmaTile) => crate::attention::mma::run::<
        T, T, { fragments(TILE.head_dim) }, { fragments(TILE.stage_columns()) },
        { fragments(TILE.rows) }, { fragments(TILE.keys) },
        { fragments(TILE.warp_rows) }, { fragments(TILE.warp_keys) }, { fragments(TILE.warp_columns()) },
        { TILE.stages as usize - 2 },
    >, {
        attention_mma_d64_16x128 for Sm80 | Sm90a =
            MmaTile { kind: Plain, head_dim: 64, rows: 16, keys: 128, warp_rows: 16, warp_keys: 32, stages: 3 };
        attention_mma_d64_64x64 for Sm80 | Sm90a =
            MmaTile { kind: Plain, head_dim: 64, rows: 64, keys: 64, warp_rows: 16, warp_keys: 64, stages: 4 };
        attention_mma_d128_16x64 for Sm80 | Sm90a =
            MmaTile { kind: Plain, head_dim: 128, rows: 16, keys: 64, warp_rows: 16, warp_keys: 16, stages: 3 };
        attention_mma_d128_16x128 for Sm80 | Sm90a =
            MmaTile { kind: Plain, head_dim: 128, rows: 16, keys: 128, warp_rows: 16, warp_keys: 16, stages: 3 };
        attention_mma_d128_64x64 for Sm80 | Sm90a =
            MmaTile { kind: Plain, head_dim: 128, rows: 64, keys: 64, warp_rows: 16, warp_keys: 64, stages: 3 };
        attention_mma_d256_32x32 for Sm80 | Sm90a =
            MmaTile { kind: Plain, head_dim: 256, rows: 32, keys: 32, warp_rows: 16, warp_keys: 16, stages: 3 };
        attention_mma_d256_64x32 for Sm80 | Sm90a =
            MmaTile { kind: Plain, head_dim: 256, rows: 64, keys: 32, warp_rows: 16, warp_keys: 32, stages: 2 };
        attention_mma_d64_128x64 for Sm80 =
            MmaTile { kind: Plain, head_dim: 64, rows: 128, keys: 64, warp_rows: 32, warp_keys: 64, stages: 3 };
        attention_mma_d128_128x48 for Sm80 =
            MmaTile { kind: Plain, head_dim: 128, rows: 128, keys: 48, warp_rows: 32, warp_keys: 48, stages: 2 };
        attention_mma_d256_128x64 for Sm80 =
            MmaTile { kind: Plain, head_dim: 256, rows: 128, keys: 64, warp_rows: 16, warp_keys: 64, stages: 2 };
        attention_mma_extended_d128_16x64 for Sm80 =
            MmaTile { kind: Extended, head_dim: 128, rows: 16, keys: 64, warp_rows: 16, warp_keys: 16, stages: 3 };
        attention_mma_extended_d128_128x64 for Sm80 =
            MmaTile { kind: Extended, head_dim: 128, rows: 128, keys: 64, warp_rows: 16, warp_keys: 64, stages: 3 };
        attention_mma_extended_d256_32x32 for Sm80 =
            MmaTile { kind: Extended, head_dim: 256, rows: 32, keys: 32, warp_rows: 16, warp_keys: 16, stages: 3 };
        attention_mma_extended_d256_64x32 for Sm80 =
            MmaTile { kind: Extended, head_dim: 256, rows: 64, keys: 32, warp_rows: 16, warp_keys: 32, stages: 2 };
        attention_mma_extended_d512_32x16 for Sm80 =
            MmaTile { kind: Extended, head_dim: 512, rows: 32, keys: 16, warp_rows: 16, warp_keys: 16, stages: 2 };
        attention_mma_extended_d512_64x32 for Sm80 =
            MmaTile { kind: Extended, head_dim: 512, rows: 64, keys: 32, warp_rows: 16, warp_keys: 32, stages: 2 };
        attention_mma_latent_d576_32x16 for Sm80 =
            MmaTile { kind: Latent, head_dim: 576, rows: 32, keys: 16, warp_rows: 16, warp_keys: 16, stages: 3 };
        attention_mma_latent_d576_64x32 for Sm80 =
            MmaTile { kind: Latent, head_dim: 576, rows: 64, keys: 32, warp_rows: 16, warp_keys: 32, stages: 2 };
    }

    /// The same for decode on an FP8 cache.
    tiled MMA_FP8(MmaParams, MmaTile) => crate::attention::mma::run::<
        T, crate::tile::E4M3, { fragments(TILE.head_dim) }, { fragments(TILE.stage_columns()) },
        { fragments(TILE.rows) }, { fragments(TILE.keys) },
        { fragments(TILE.warp_rows) }, { fragments(TILE.warp_keys) }, { fragments(TILE.warp_columns()) },
        { TILE.stages as usize - 2 },
    >, {
        attention_mma_fp8_d128_16x128 for Sm80 | Sm90a =
            MmaTile { kind: Fp8, head_dim: 128, rows: 16, keys: 128, warp_rows: 16, warp_keys: 32, stages: 3 };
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
