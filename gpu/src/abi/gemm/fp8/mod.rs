//! Parameters and tiles of the GEMM whose A and weights are both FP8.

pub mod kernels;

use super::{Output, Schedule};
use crate::abi::swizzle::PANEL_ROW_BYTES;
use crate::abi::{Bounds, Code, Divisor, FloatType, HOPPER_SHARED_BYTES, Matrix, TensorMap, ring_bytes};

/// Elements of K in a K tile. It is also the length of a scale group.
pub const K_TILE: u32 = PANEL_ROW_BYTES;
/// Threads in a CTA of the kernel that aligns the rows of A.
pub const ALIGN_THREADS: u32 = 256;

params! {
    /// The scales of A, or of one slot of weights. Strides are in bytes.
    pub struct ScaleTable {
        pub matrix: Matrix,
        /// Zero if one scale serves all of K.
        pub k_tile_stride: u32,
        pub float: Code<FloatType>,
        /// Row `r` of the operand has row `(first_row + r * row_step) >> rows_shift` of the matrix.
        pub first_row: u32,
        pub row_step: u32,
        pub rows_shift: u32,
        /// The operand's last row.
        pub last_row: u32,
    }

    pub struct Fp8Params {
        /// Each is `[batches, rows, columns]`.
        pub a: TensorMap,
        pub weights: [TensorMap; 2],
        pub c: TensorMap,
        pub output: Output,
        pub schedule: Schedule,
        pub a_scales: ScaleTable,
        pub weight_scales: [ScaleTable; 2],
        /// Whether the weights have a scale for each row. It then serves all of K, and is applied after the main loop.
        pub scales_by_column: u32,
        /// Whether `c` is set.
        pub store_by_tma: u32,
        /// Rows of A that a tile loads: the tile's, or all there are.
        pub a_rows: u32,
        /// The tiles before the last wave, if that one's are cut into their two panels. Else `u32::MAX`.
        pub whole_tiles: u32,
    }

    /// Copies rows of codes, so that each starts on a 16-byte boundary.
    pub struct AlignParams {
        pub from: Matrix,
        /// Where the rows go, each padded to whole chunks of 16 bytes, with no other gaps.
        pub to: u64,
        pub m: Divisor,
        pub row_chunks: Divisor,
        pub k: u32,
        /// `batches * m * row_chunks`.
        pub chunks: u32,
    }
}

impl ScaleTable {
    /// The address of a row's scale for a K tile. Rows past the last have the last one's.
    #[inline(always)]
    pub fn at(&self, batch: u32, row: u32, k_tile: u32) -> u64 {
        let row = (self.first_row + row.min(self.last_row) * self.row_step) >> self.rows_shift;
        self.matrix.row(batch, row) + (k_tile * self.k_tile_stride) as u64
    }
}

/// The tile of C that a CTA computes. Its columns count once for both slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fp8Tile {
    pub rows: u32,
    pub columns: u32,
    /// Runs of this many columns must have one weight scale in a K tile. Longer runs take fewer instructions.
    pub scale_columns: u32,
}

impl Fp8Tile {
    /// What a stage holds for each warpgroup: an f32 for each of its rows, and for each 16 columns of each slot.
    pub const SCALE_BYTES: u32 = 4 * (64 + 16);

    /// The consumer warpgroups, each of which has 64 rows.
    pub const fn warpgroups(self) -> u32 {
        self.rows / 64
    }

    /// The widest tile is two *panels* side by side, each with its columns of both slots. Any other is one.
    pub const fn panels(self) -> u32 {
        if self.columns == 128 { 2 } else { 1 }
    }

    pub const fn panel_columns(self) -> u32 {
        self.columns / self.panels()
    }

    /// The width of one MMA: both slots of a panel if they fit in 64 registers, and else one.
    pub const fn mma_columns(self) -> u32 {
        if self.panel_columns() <= 64 { 2 * self.panel_columns() } else { self.panel_columns() }
    }

    pub const fn bounds(self) -> Bounds {
        let Self { rows, columns, scale_columns, .. } = self;
        assert!(rows == 64 || rows == 128, "one or two warpgroups compute 64 rows each");
        assert!(columns <= 128, "a consumer holds its accumulators and one product");
        assert!(
            scale_columns.is_multiple_of(16) && columns.is_multiple_of(scale_columns),
            "runs are whole fragments"
        );
        Bounds { threads: 128 * (self.warpgroups() + 1), blocks: 1 }
    }

    const fn store_bytes(self) -> u32 {
        self.rows * self.panel_columns() * 2
    }

    const fn stage_bytes(self) -> u32 {
        (self.rows + 2 * self.columns) * K_TILE + self.warpgroups() * Self::SCALE_BYTES + ring_bytes(1)
    }

    /// As many as fit.
    pub const fn stages(self) -> u32 {
        (HOPPER_SHARED_BYTES - self.store_bytes()) / self.stage_bytes()
    }

    pub const fn shared_bytes(self) -> u32 {
        self.stages() * self.stage_bytes() + self.store_bytes()
    }
}
