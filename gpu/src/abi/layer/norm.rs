//! Parameters of RMSNorm.

use super::CHUNK;
use crate::abi::{Code, Divisor, Dtype, FloatType, Matrix};

/// The most threads that share a row.
pub const MAX_THREADS: u32 = 512;
/// The chunks that a thread holds in registers.
pub const HELD_CHUNKS: u32 = 4;
/// The longest row that fits in registers.
pub const MAX_HELD_COLUMNS: u32 = MAX_THREADS * HELD_CHUNKS * CHUNK;
/// A word for each warp, through which a row's sum of squares is reduced.
pub const SHARED_BYTES: u32 = MAX_THREADS / 32 * 4;

params! {
    /// What scales a normalised row: `offset + weight`.
    pub struct Weights {
        /// Zero if there is no norm.
        pub address: u64,
        pub float: Code<FloatType>,
        pub eps: f32,
        pub offset: f32,
        /// One over the length of a row.
        pub inverse_len: f32,
    }

    /// Rows are numbered through all the matrices.
    pub struct Params {
        pub x: Matrix,
        pub out: Matrix,
        /// Its address is zero if there is none.
        pub residual: Matrix,
        pub weights: Weights,
        pub rows_per_matrix: Divisor,
        /// A power of two up to 32, of which a CTA has several. Or else a multiple of 32, and the CTA's size.
        pub threads_per_row: Divisor,
        pub rows: u32,
        pub columns: u32,
        pub dtype: Code<Dtype>,
        /// Whether rows are held in registers. They are then whole chunks, aligned in every tensor, and no longer than
        /// [`MAX_HELD_COLUMNS`], and the weights have their type.
        pub held: u32,
    }
}
