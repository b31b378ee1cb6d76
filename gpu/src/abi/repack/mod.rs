//! Parameters of the repack of 4-bit weights, and the layout that it writes.
//!
//! Repacked values are rows `[.., N, K/2]` of bytes, with K rounded up to [`PADDED_K`] by zeros. In each 32-bit word,
//! nibble `i` holds element `2i` and nibble `i + 4` holds element `2i + 1`, so a shift and a mask yield two neighbours.
//!
//! Repacked scales are plain rows too. They cover the padded K, and zeros pad them to a multiple of 16 bytes. NVFP4 and
//! MXFP4 keep their bytes. INT4 has a word for each group of at most 128 values, with the scale in its low half and the
//! zero point in its high half.

pub mod kernels;

use super::{Code, Divisor, Matrix};

/// A repacked row has a multiple of this many values.
pub const PADDED_K: u32 = 256;

/// The rows and the values along K that a thread repacks.
pub const THREAD_ROWS: u32 = 8;
pub const THREAD_COLUMNS: u32 = 32;
/// The same for a CTA. Its columns reach the end of every padded row of scales.
pub const CTA_ROWS: u32 = 64;
pub const CTA_COLUMNS: u32 = 512;
pub const THREADS: u32 = (CTA_ROWS / THREAD_ROWS) * (CTA_COLUMNS / THREAD_COLUMNS);

coded! {
    /// How a checkpoint packs the nibbles of `[N, K]`.
    pub enum Packing {
        /// `[N, K/2]` bytes, in order. The scales have a row for each row.
        Rows,
        /// `[K, N/8]` words, with columns in the order of a repacked word. The scales are transposed too.
        Awq,
        /// `[K/8, N]` words, in order. The scales are transposed too, and each zero point is stored one too small.
        Gptq,
    }

    /// What the stored scales are.
    pub enum ScaleKind {
        /// A byte for each 16 values.
        Nvfp4,
        /// The same, in the blocked layout.
        Nvfp4Blocked,
        /// A byte for each 32 values.
        Mxfp4,
        /// 16 bits for each group, and perhaps a zero point.
        Int4,
    }
}

params! {
    pub struct RepackParams {
        pub values: Matrix,
        pub scales: Matrix,
        /// Words that hold the zero points of 8 rows. If the address is zero, every zero point is 8.
        pub zero_points: Matrix,
        /// The result. The row strides are the lengths of the padded rows.
        pub new_values: Matrix,
        pub new_scales: Matrix,
        pub rows: u32,
        /// A multiple of 8, and of NVFP4's or MXFP4's block.
        pub k: u32,
        pub packing: Code<Packing>,
        pub scale_kind: Code<ScaleKind>,
        /// The values that share a stored scale, and the logarithm of those that share a repacked one.
        pub group: Divisor,
        pub new_group_shift: u32,
        /// The CTAs along the rows of a matrix, and along K.
        pub row_ctas: Divisor,
        pub column_ctas: Divisor,
    }
}
