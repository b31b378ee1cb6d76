//! The checked facts of attention and of a merge, from which they are planned and launched.
//!
//! Every size and bound is below 2^31. Strides are in elements. A stride is 0 along a dimension with one index,
//! in an empty tensor, and where the caller repeats an input.

use ferrofuse_gpu::abi::attention::Extensions;

use super::work_list::GivenList;
use crate::DType;

/// Attention with at least one output element. There may be no keys; K's and V's addresses then mean nothing.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Problem {
    /// `F16` or `Bf16`.
    pub dtype: DType,
    pub batch: u32,
    /// A multiple of `kv_heads`.
    pub q_heads: u32,
    pub kv_heads: u32,
    /// That of Q and K: a multiple of 8, up to 512, or to 576 if `v_in_k`.
    pub head_dim: u32,
    /// That of V and the output: a multiple of 8, up to 512 and to `head_dim`.
    pub v_head_dim: u32,
    /// Whether V is the first columns of K, and not all of them.
    pub v_in_k: bool,
    pub q: Heads,
    pub k: Heads,
    pub v: Heads,
    pub out: Heads,
    /// Its token stride is 1, or 0 for a single token.
    pub lse: Option<Heads>,
    /// Present if the queries are ragged.
    pub q_offsets: Option<Offsets>,
    pub keys: Keys,
    /// Sq, or for ragged queries a bound on it, from 1 to their total. Dense, `batch * max_q_len` is below 2^31.
    pub max_q_len: u32,
    /// Sk, or a bound on it that is no more than the cache's capacity.
    pub max_kv_len: u32,
    /// Finite.
    pub scale: f32,
    /// Finite and positive.
    pub softcap: Option<f32>,
    pub window_left: Option<u32>,
    /// 0 if causal.
    pub window_right: Option<u32>,
    /// The keys in a chunk. Both sides of the window are then less.
    pub chunk: Option<u32>,
    /// The address and the float type of `q_heads` logits.
    pub sinks: Option<(u64, DType)>,
    /// Present if any is used. A tree mask has rows for `max_q_len` queries.
    pub extensions: Option<Extensions>,
    /// At least 1, if forced.
    pub splits: Option<u32>,
    pub batch_invariant: bool,
    pub status: Option<u64>,
    pub work_list: Option<GivenList>,
}

impl Problem {
    /// Whether only an extended kernel can serve it.
    pub fn is_extended(&self) -> bool {
        self.extensions.is_some()
    }

    /// Whether K and V hold e4m3 codes.
    pub fn is_fp8(&self) -> bool {
        self.extensions.is_some_and(|extensions| extensions.is_fp8 != 0)
    }
}

/// A tensor indexed by sequence (or page), token and head. A ragged one has a `batch_stride` of 0.
/// For Q, K, V and the output, the address and the strides are multiples of 16 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Heads {
    pub address: u64,
    pub batch_stride: u64,
    pub token_stride: u64,
    pub head_stride: u64,
}

/// `batch + 1` i32s that cut up `total` tokens.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Offsets {
    pub address: u64,
    pub total: u32,
}

/// Where each sequence's keys are. `lens` is `batch` i32s. Without it or offsets, every sequence has `max_kv_len` keys.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Keys {
    Dense {
        lens: Option<u64>,
    },
    Ragged {
        offsets: Offsets,
        lens: Option<u64>,
    },
    /// `offsets` is `batch + 1` cumulative lengths.
    Paged {
        pages: Pages,
        lens: Option<u64>,
        offsets: Option<u64>,
    },
}

impl Keys {
    /// The addresses of the offsets and of the lengths.
    pub fn length_addresses(self) -> [Option<u64>; 2] {
        match self {
            Self::Dense { lens } => [None, lens],
            Self::Ragged { offsets, lens } => [Some(offsets.address), lens],
            Self::Paged { lens, offsets, .. } => [offsets, lens],
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Pages {
    /// May be 0, which makes every page id bad.
    pub count: u32,
    /// Keys in a page; at least 1.
    pub size: u32,
    /// `batch` rows of i32s, with enough in each for `max_kv_len` keys.
    pub table: u64,
    pub table_stride: u64,
}

/// The merge of two partial results, with at least one output element. `batch * tokens` is below 2^31.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MergeProblem {
    /// `F16` or `Bf16`.
    pub dtype: DType,
    pub batch: u32,
    pub tokens: u32,
    pub heads: u32,
    /// A multiple of 8, up to 512.
    pub head_dim: u32,
    /// Each an output and its LSE, which has any strides.
    pub partials: [(Heads, Heads); 2],
    /// This, and `lse`, each either overlap no input or are exactly that of `partials[0]`.
    pub out: Heads,
    pub lse: Option<Heads>,
}
