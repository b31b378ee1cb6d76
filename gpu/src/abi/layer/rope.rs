//! Parameters of the kernel that normalises and rotates heads, and appends them to a cache.

use super::CHUNK;
use super::norm::Weights;
use crate::abi::{Code, Divisor, Dtype, HeadScales, Matrix};

pub const THREADS: u32 = 128;
/// A head that is normalised or rotated lies within one warp, with a chunk in each lane. Others lie within a CTA.
pub const MAX_HEAD_DIM: u32 = 32 * CHUNK;
/// The most heads of one token that a thread takes. They share its cosines, sines and norm weights.
pub const MAX_HEADS_PER_THREAD: u32 = 4;
/// A chunk of f32 values for each thread, from which the lanes of a head fetch their partners in the rotation.
pub const SHARED_BYTES: u32 = THREADS * CHUNK * 4;

params! {
    /// The heads of Q, of K or of V. Each tensor is a matrix for each token, with a row for each head.
    pub struct Section {
        pub source: Matrix,
        /// For a cache, its first page. It is the source itself, or else overlaps no source.
        pub destination: Matrix,
        pub page_stride: u64,
        pub norm: Weights,
        /// These count only if it `quantizes`.
        pub scales: HeadScales,
        /// The groups of `heads_per_thread` heads in a token.
        pub groups: Divisor,
        pub heads: u32,
        /// Sections have consecutive CTAs, and this is the first of this one's.
        pub first_cta: u32,
        pub rotates: u32,
        /// Whether a token goes to its slot of the destination, rather than to its own index.
        pub cached: u32,
        /// Whether the destination holds e4m3 codes.
        pub quantizes: u32,
        /// The head size. V's may be less than that of Q and K.
        pub head_dim: u32,
        pub unused: u32,
    }

    /// The cosines and sines, as f32 rows of `pairs`, and the columns that they rotate.
    pub struct Angles {
        pub cos: Matrix,
        pub sin: Matrix,
        /// A row for each token, or zero if nothing rotates.
        pub positions: u64,
        pub rows: u32,
        pub pairs: u32,
        pub start: u32,
        pub interleaved: u32,
        /// Whether a chunk's partners are one whole chunk, and its cosines and sines are aligned to 16 bytes.
        pub by_chunks: u32,
        pub unused: u32,
    }

    pub struct Params {
        pub q: Section,
        pub k: Section,
        pub v: Section,
        pub angles: Angles,
        /// A slot for each token, or zero if there is no cache.
        pub slots: u64,
        pub status: u64,
        pub page_size: Divisor,
        pub slot_count: u32,
        pub tokens: u32,
        pub head_dim: u32,
        /// A head has `1 << lane_bits` lanes, of which the last may be idle.
        pub lane_bits: u32,
        pub heads_per_thread: u32,
        pub dtype: Code<Dtype>,
        /// Whether positions, slots, angles and norm weights may be read before the launch ahead has ended.
        pub reads_early: u32,
    }
}
