//! Parameters of sampling, and how it cuts up the vocabulary.

use super::CHUNK;
use crate::abi::{Code, Divisor, FloatType, Matrix};

/// The logits that a warp loads at once. A *tile* is one or more such runs.
pub const RUN: u32 = 32 * CHUNK;
/// The most tiles in a row. The CTA that chooses its token has a thread for each.
pub const MAX_TILES: u32 = 1024;
/// The threads of a CTA that finds maxima, which has a warp for each tile.
pub const MAXIMA_THREADS: u32 = 256;
/// The bytes of a tile's maximum in the workspace.
pub const MAXIMUM_BYTES: u32 = 8;
/// A 64-bit bucket for each thread, a 64-bit word for each warp, and 16 bytes for the result of a search.
pub const SHARED_BYTES: u32 = 8 * MAX_TILES + 8 * 32 + 16;
/// The bit of the status word for a row that holds NaN or +inf, or has no finite logit. It follows the bits of
/// [`status`](crate::abi::status).
pub const BAD_LOGITS: u32 = 256;

params! {
    /// A token's *mass* is its probability over the most likely token's, as an integer in units of `1 / top_mass`.
    pub struct Params {
        pub logits: Matrix,
        /// The workspace: `[batch, tiles]` maxima.
        pub maxima: u64,
        pub tokens: u64,
        /// Zero if every counter is 0.
        pub counters: u64,
        /// Zero if there is no status word.
        pub status: u64,
        pub seed: u64,
        /// Top-p times 2^64, or `u64::MAX` to keep all.
        pub top_p: u64,
        pub tiles: Divisor,
        pub runs_per_tile: u32,
        pub batch: u32,
        pub vocabulary: u32,
        pub float: Code<FloatType>,
        /// Zero to keep all.
        pub top_k: u32,
        /// `log2(e) / temperature`, or zero for the greedy choice.
        pub scale_log2: f32,
        /// A power of two, small enough that a row's masses add up to less than 2^63.
        pub top_mass: f32,
        /// No logit that is further than this below the largest can pass top-p.
        pub top_p_reach: f32,
        pub unused: u32,
    }
}
