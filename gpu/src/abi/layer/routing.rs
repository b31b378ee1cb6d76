//! Parameters of the kernels around the two GEMMs of a mixture of experts.
//!
//! A *choice* is one of a token's `k` experts, and choice `j` of token `t` has the number `t * k + j`. Sorted by expert,
//! the choices are the *rows* of the grouped GEMMs.

use crate::abi::{Code, Divisor, FloatType, Matrix};

/// The most choices of a token: one for each lane of a warp.
pub const MAX_CHOICES: u32 = 32;
/// The threads of a CTA that routes, with a warp for each token, or that combines.
pub const THREADS: u32 = 128;
/// The most warps in a CTA that sorts.
pub const SORT_WARPS: u32 = 32;
/// Two counts for each of those warps.
pub const SORT_SHARED_BYTES: u32 = 8 * SORT_WARPS;
/// The row of a choice whose expert does not exist.
pub const NO_ROW: u32 = u32::MAX;

params! {
    pub struct RouteParams {
        /// `[tokens, experts]`.
        pub logits: Matrix,
        /// Each is `[tokens, k]`. The weights are f32.
        pub ids: Matrix,
        pub weights: Matrix,
        pub status: u64,
        pub tokens: u32,
        pub experts: u32,
        pub k: Divisor,
        pub float: Code<FloatType>,
        /// 1 if the softmax is over the chosen experts alone, and 0 if it is over all.
        pub renormalizes: u32,
        pub unused: u32,
    }

    pub struct SortParams {
        /// With logits, the kernel has a warp for each token, and routes too: it writes the weights, and has no use for
        /// the ids. Otherwise their address is zero, and it reads the ids.
        pub route: RouteParams,
        /// The `experts + 1` offsets of the groups. Choices with bad ids end the last group.
        pub offsets: u64,
        /// The token of each row.
        pub row_tokens: u64,
        /// The row of each choice, or [`NO_ROW`].
        pub choice_rows: u64,
        /// The consecutive choices that each warp takes.
        pub warp_choices: u32,
        pub unused: u32,
    }

    pub struct CombineParams {
        /// The experts' results, in rows that are padded to whole chunks and aligned.
        pub rows: Matrix,
        pub choice_rows: u64,
        /// `[tokens, k]`.
        pub weights: Matrix,
        /// Its address is zero if there is none. It may be `out` itself.
        pub residual: Matrix,
        pub out: Matrix,
        pub ctas_per_token: Divisor,
        pub k: u32,
        pub columns: u32,
        /// A 16-bit type.
        pub rows_type: Code<FloatType>,
        pub weights_type: Code<FloatType>,
        pub residual_type: Code<FloatType>,
        pub out_type: Code<FloatType>,
        pub unused: u32,
    }
}
