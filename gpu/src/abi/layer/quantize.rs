//! Parameters of the quantiser to FP8.

use crate::abi::{Code, Divisor, FloatType, Matrix};

/// The most threads that share a scale group.
pub const MAX_THREADS: u32 = super::norm::MAX_THREADS;
/// A word for each warp, through which a group's largest magnitude is found.
pub const SHARED_BYTES: u32 = super::norm::SHARED_BYTES;

coded! {
    /// What a launch does with each group. One scale for a whole tensor takes the last three, in order.
    pub enum Step {
        /// Writes its scale and its codes.
        Whole,
        /// Writes its largest magnitude, in the place of its scale.
        Maximum,
        /// Writes only its scale.
        Scale,
        /// Reads its scale, and writes its codes.
        Codes,
    }
}

params! {
    /// Each matrix is cut into rectangles, the *groups*, which are numbered across, then down, then through the batch.
    pub struct Params {
        pub x: Matrix,
        pub codes: Matrix,
        /// An f32 for each group.
        pub scales: Matrix,
        /// Bytes from one group's scale to the next across.
        pub scale_stride: u32,
        pub float: Code<FloatType>,
        pub step: Code<Step>,
        pub rows: u32,
        pub columns: u32,
        pub group_rows: u32,
        /// The chunks in a row of a group.
        pub group_chunks: Divisor,
        pub groups_across: Divisor,
        pub groups_down: Divisor,
        pub groups: u32,
        /// A power of two up to 32, of which a CTA has several. Or else a multiple of 32, and the CTA's size.
        pub threads_per_group: Divisor,
        pub unused: u32,
    }
}
