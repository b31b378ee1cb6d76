//! Parameters of the conversions to and from NVFP4.

pub mod kernels;

use super::nvfp4::Nvfp4Matrix;
use super::{Code, Divisor, FloatType, Matrix};

/// Threads in a CTA. Each converts 16 values at a time.
pub const CONVERT_THREADS: u32 = 256;
/// A word for each warp, in which a CTA finds its maximum.
pub const CONVERT_SHARED_BYTES: u32 = CONVERT_THREADS / 32 * 4;

coded! {
    /// How a global scale applies to the values that it belongs to.
    pub enum Scaling {
        Multiplies,
        Divides,
    }
}

params! {
    /// One conversion. Its runs, which are the scale groups of 16 values, are numbered along rows, then down them, then through the batch. They
    /// fall into equal groups with a global scale each: one group, or one for each matrix.
    pub struct ConvertParams {
        pub dense: Matrix,
        pub packed: Nvfp4Matrix,
        /// f32 global scales, one for each group, or zero to use `number`.
        pub global_scales: u64,
        /// If the global scales are being measured: `[groups, maxima_per_group]` largest magnitudes. Else zero.
        pub maxima: u64,
        pub maxima_per_group: u32,
        pub number: f32,
        /// A global scale that is measured multiplies.
        pub scaling: Code<Scaling>,
        /// The type of the dense values.
        pub dtype: Code<FloatType>,
        /// The rows of a matrix, and the runs of a row.
        pub rows: u32,
        pub columns: u32,
        /// The same as they are numbered, which takes in the padding of blocked scales that are written.
        pub numbered_rows: Divisor,
        pub numbered_columns: Divisor,
        pub runs_per_group: u32,
        /// The CTAs that share a group.
        pub ctas_per_group: Divisor,
    }
}
