//! Parameters of the GEMM kernels.
//!
//! Every kernel multiplies A by two *slots* of weights at once, and so has two accumulators for each of its columns.
//! A gated GEMM puts the gate in slot 0 and up in slot 1. A linear layer puts the first half of its weights in slot 0
//! and the second half in slot 1. Only the epilogue knows which it is.

pub mod dequantizing;
#[cfg(any(family = "fp8", not(target_arch = "nvptx64")))]
pub mod fp8;
#[cfg(any(family = "gemm", not(target_arch = "nvptx64")))]
pub mod kernels;
mod output;
#[cfg(any(family = "streaming", not(target_arch = "nvptx64")))]
pub mod streaming;
mod tiles;

pub use dequantizing::{
    ActivationFormat, DequantizingParams, DequantizingTile, STAGE_K_TILES, STAGE_THREADS, StageParams,
};
pub use output::{Activation, Bias, EpilogueKind, Factor, Heads, Output, Term};
#[cfg(any(family = "streaming", not(target_arch = "nvptx64")))]
pub use streaming::{FoldedNorm, StreamingLayout, StreamingParams, StreamingTile};
pub use tiles::{Consumers, MmaTile, WgmmaTile};

use super::nvfp4::Nvfp4Matrix;
use super::swizzle::PANEL_COLUMNS;
use super::{Code, Divisor, FloatType, Matrix, TensorMap};

/// Elements of K in a K tile of the 16-bit kernels.
pub const K_TILE: u32 = PANEL_COLUMNS;
/// Threads in a CTA of the kernel that finishes a split K.
pub const FINISH_THREADS: u32 = 256;
params! {
    /// How the problem is cut into tiles. Tiles run down bands of rows, so that those in flight share their operands
    /// in L2.
    pub struct Schedule {
        /// The groups' row offsets, or zero.
        pub offsets: u64,
        pub status: u64,
        pub m: u32,
        /// The columns that are computed, each for both slots.
        pub columns: u32,
        pub k: u32,
        /// Batches, or groups.
        pub batches: u32,
        pub tile_rows: Divisor,
        pub tile_columns: u32,
        pub column_tiles: u32,
        /// K tiles in all, and in each split.
        pub k_tiles: u32,
        pub split_k_tiles: u32,
        pub splits: Divisor,
        pub batch_tiles: Divisor,
        pub band_tiles: Divisor,
        /// Row tiles in a band, in the last band, and the number of bands before that.
        pub band: Divisor,
        pub last_band: Divisor,
        pub full_bands: u32,
        /// 1 if a persistent CTA walks K backwards on every other tile, and else 0.
        pub serpentine_k: u32,
    }

    /// One slot of 16-bit weights.
    pub struct DenseSlot {
        pub matrix: Matrix,
        /// At least 1.
        pub rows: u32,
        pub unused: u32,
    }

    /// How the scales of a quantised matrix follow its rows and its elements.
    pub struct ScaleCoding {
        /// Row `r` has the row of scales `r >> rows_shift`.
        pub rows_shift: u32,
        /// Element `k` has the scale that lies `(k >> k_shift) * step` bytes into that row. Scales of one byte are
        /// counted together, for 64 elements.
        pub k_shift: u32,
        pub step: u32,
        /// The type of scales that have more than a byte.
        pub float: Code<FloatType>,
    }

    /// One slot of quantised weights.
    pub struct QuantizedSlot {
        /// The slot's own values, and the scales of the whole tensor that it is part of.
        pub matrix: Nvfp4Matrix,
        pub coding: ScaleCoding,
        /// At least 1.
        pub rows: u32,
        /// Row `r` is the tensor's row `first_scale_row + r * scale_row_step`.
        pub first_scale_row: u32,
        pub scale_row_step: u32,
        pub unused: u32,
    }

    /// A 16-bit A whose row `r` is row `indices[r]` of another matrix.
    pub struct Gather {
        pub a: Matrix,
        /// A valid u32 for each row, or zero if the rows are not gathered.
        pub indices: u64,
    }

    pub struct WgmmaParams {
        /// Each is `[batches, rows, columns]`.
        pub a: TensorMap,
        pub weights: [TensorMap; 2],
        pub c: TensorMap,
        pub residual: TensorMap,
        pub output: Output,
        pub schedule: Schedule,
        /// Whether `c` is set.
        pub store_by_tma: u32,
        /// Rows of A that a tile loads: the tile's, or about all there are. TMA is three times slower to fill a row
        /// with zeros than to load it. It loads none if they are gathered.
        pub a_rows: u32,
        pub gather: Gather,
        /// Whether `residual` is set. The residual and C then have the operands' type, and K is not split.
        pub residual_by_tma: u32,
        /// Whether a warpgroup with no rows in a tile leaves it out. Otherwise it multiplies anyway, because CTAs that
        /// keep in step share their operands in L2.
        pub skips_empty_rows: u32,
    }

    pub struct MmaParams {
        pub a: Gather,
        pub weights: [DenseSlot; 2],
        pub output: Output,
        pub schedule: Schedule,
    }

    /// Adds up the partial results of a split K, and applies the epilogue.
    pub struct FinishParams {
        pub output: Output,
        pub m: Divisor,
        pub columns: Divisor,
        pub splits: u32,
        /// `batches * m * columns`.
        pub elements: u32,
    }
}

impl Schedule {
    #[inline(always)]
    pub const fn is_grouped(&self) -> bool {
        self.offsets != 0
    }
}

impl ScaleCoding {
    /// The shift for a dimension along which the scale does not change.
    pub const CONSTANT: u32 = 31;

    #[inline(always)]
    pub const fn offset(&self, k: u32) -> u32 {
        (k >> self.k_shift) * self.step
    }

    /// Whether a scale has 32 bits.
    #[inline(always)]
    pub const fn is_wide(&self) -> bool {
        self.step == 4
    }
}

impl QuantizedSlot {
    /// Which row of scales a row has.
    #[inline(always)]
    pub const fn scale_index(&self, row: u32) -> u32 {
        (self.first_scale_row + row * self.scale_row_step) >> self.coding.rows_shift
    }

    /// The address of the first scale of a row.
    #[inline(always)]
    pub const fn scale_row(&self, group: u32, row: u32) -> u64 {
        self.matrix.scale_row(group, self.scale_index(row))
    }
}
