//! NVFP4 matrices, and the order in which the GEMM walks their values.

use super::Matrix;

/// Values that share a scale.
pub const BLOCK: u32 = 16;
/// Values of a row that the GEMM decodes at a time, its K tile: 128 bytes, and 16 scales.
pub const STEP: u32 = 256;
/// Decoded values are this much too small, which lets one exact multiplication apply the group's scale.
pub const DECODE_DIVISOR: f32 = 128.0;

params! {
    /// Packed e2m1 values and their e4m3 scales.
    pub struct Nvfp4Matrix {
        pub values: Matrix,
        /// If blocked, its row stride is the distance between blocks of 128 rows.
        pub scales: Matrix,
        pub blocked: u32,
        pub unused: u32,
    }
}

impl Nvfp4Matrix {
    /// The address of the first scale of a row.
    #[inline(always)]
    pub const fn scale_row(&self, batch: u32, row: u32) -> u64 {
        if self.blocked == 0 {
            self.scales.row(batch, row)
        } else {
            self.scales.row(batch, row / 128) + (row % 32 * 16 + row % 128 / 32 * 4) as u64
        }
    }

    /// How far scale `column` lies from the first of its row. Each four are adjacent.
    #[inline(always)]
    pub const fn scale_offset(&self, column: u32) -> u64 {
        (column / 4) as u64 * if self.blocked == 0 { 4 } else { 512 } + (column % 4) as u64
    }
}
