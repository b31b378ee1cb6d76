//! Parameters and tiles of the NVFP4 GEMM on Blackwell's FP4 tensor cores.

pub mod kernels;

use super::gemm::{Output, Schedule};
use super::nvfp4::Nvfp4Matrix;
use super::{Bounds, TensorMap, ring_bytes};

/// The rows of A in a tile.
pub const TILE_ROWS: u32 = 128;
/// Elements of K in a K tile. Each row then has 128 bytes of values, and 16 scales.
pub const K_TILE: u32 = 256;
pub const ROW_VALUE_BYTES: u32 = K_TILE / 2;
pub const ROW_SCALE_BYTES: u32 = K_TILE / 16;

/// The warps that apply the epilogue, and on `mma.sync` also multiply. The producer comes next, and then on sm_100a the
/// warp that issues the MMAs.
pub const CONSUMER_WARPS: u32 = 8;

params! {
    /// A, or one slot of weights.
    pub struct Fp4Operand {
        /// Its own values, and the scales of the whole tensor that it is part of.
        pub matrix: Nvfp4Matrix,
        /// At least 1.
        pub rows: u32,
        /// Row `r` has the tensor's row of scales `first_scale_row + r * scale_row_step`.
        pub first_scale_row: u32,
        pub scale_row_step: u32,
        /// Whether the values have a tensor map.
        pub has_map: u32,
    }

    /// The operands are A, slot 0 and slot 1.
    pub struct Fp4Params {
        /// Each is `[batches, rows, bytes]`.
        pub maps: [TensorMap; 3],
        pub operands: [Fp4Operand; 3],
        pub output: Output,
        pub schedule: Schedule,
    }
}

/// A tile of [`TILE_ROWS`] rows.
#[derive(Clone, Copy, Debug)]
pub struct Fp4Tile {
    /// The columns of each slot: 64 or 128.
    pub columns: u32,
    pub stages: u32,
    /// How many tiles' accumulators lie in tensor memory. With none, they are in registers.
    pub accumulator_buffers: u32,
}

impl Fp4Tile {
    #[inline(always)]
    pub const fn stage_bytes(self) -> u32 {
        (TILE_ROWS + 2 * self.columns) * (ROW_VALUE_BYTES + ROW_SCALE_BYTES)
    }

    /// The stages, the barriers of both rings, and a vector that receives the address of the tensor memory.
    #[inline(always)]
    pub const fn shared_bytes(self) -> u32 {
        self.stages * self.stage_bytes() + ring_bytes(self.stages + self.accumulator_buffers) + 16
    }

    #[inline(always)]
    pub const fn bounds(self) -> Bounds {
        Bounds { threads: 32 * (CONSUMER_WARPS + 1 + (self.accumulator_buffers > 0) as u32), blocks: 1 }
    }
}
