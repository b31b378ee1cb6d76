//! Attention cases.

mod draw;
mod inputs;
mod masks;
mod run;

use std::fmt;

use ferrofuse::DType;
pub use inputs::Inputs;
pub use run::{Outputs, Tensors};

use crate::Layout;

/// Where the keys are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keys {
    /// `[B, Sk, Hkv, D]`, all in use.
    Dense,
    /// End to end, with offsets.
    Ragged,
    /// `[B, capacity, Hkv, D]`.
    Cache,
    /// In shuffled pages of this size, with a table.
    Paged(usize),
}

/// How the scales of an FP8 cache are given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scales {
    Numbers,
    /// On the device, one for all heads.
    Single,
    PerHead,
}

/// The numbers of queries and of keys in each sequence.
#[derive(Clone, PartialEq, Eq)]
pub struct Lengths(pub Vec<(usize, usize)>);

impl fmt::Debug for Lengths {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut list = f.debug_list();
        for run in self.0.chunk_by(|a, b| a == b) {
            match run {
                [only] => list.entry(only),
                _ => list.entry(&format_args!("{:?} x {}", run[0], run.len())),
            };
        }
        list.finish()
    }
}

/// One attention call.
#[derive(Clone, Debug)]
pub struct AttentionCase {
    pub seed: u64,
    pub dtype: DType,
    pub lengths: Lengths,
    /// Query heads and key heads.
    pub heads: (usize, usize),
    pub d: usize,
    /// V's head size, if it is less.
    pub dv: Option<usize>,
    /// V is a view of K's first `dv` columns.
    pub v_in_k: bool,
    /// Present if K and V hold FP8.
    pub fp8: Option<Scales>,
    /// Q is end to end, with offsets.
    pub ragged: bool,
    pub keys: Keys,
    /// A cache comes with lengths. Without them or offsets, every sequence must fill it.
    pub lens: bool,
    /// Paged keys come with offsets too, and ragged keys with lengths. With both, each sequence has unused slots.
    pub more_indices: bool,
    /// Unused tokens after a ragged Q's last sequence, and unused slots after the longest sequence's keys.
    pub spare: (usize, usize),
    /// The upper bounds on Sq and Sk that the call is told.
    pub bounds: Option<(usize, usize)>,
    pub causal: bool,
    pub window: (Option<usize>, Option<usize>),
    pub chunk: Option<usize>,
    /// The number of two-way spans in each sequence.
    pub spans: usize,
    pub tree: bool,
    pub alibi: bool,
    pub scale: Option<f32>,
    pub softcap: Option<f32>,
    pub sinks: bool,
    /// The type of the sinks, if it is not f32.
    pub sink_type: Option<DType>,
    pub splits: Option<usize>,
    pub invariant: bool,
    pub lse: bool,
    pub layout: Layout,
}

impl AttentionCase {
    /// Unmasked bf16 attention with one head of 64. Q and the keys are ragged if their lengths differ.
    pub fn new(lengths: &[(usize, usize)]) -> Self {
        let ragged = lengths.iter().any(|length| length.0 != lengths[0].0);
        let uneven = lengths.iter().any(|length| length.1 != lengths[0].1);
        Self {
            seed: 0,
            dtype: DType::Bf16,
            lengths: Lengths(lengths.to_vec()),
            heads: (1, 1),
            d: 64,
            dv: None,
            v_in_k: false,
            fp8: None,
            ragged: ragged || uneven,
            keys: if ragged || uneven { Keys::Ragged } else { Keys::Dense },
            lens: true,
            more_indices: false,
            spare: (0, 0),
            bounds: None,
            causal: false,
            window: (None, None),
            chunk: None,
            spans: 0,
            tree: false,
            alibi: false,
            scale: None,
            softcap: None,
            sinks: false,
            sink_type: None,
            splits: None,
            invariant: false,
            lse: true,
            layout: Layout::Dense,
        }
    }

    /// The same case with its keys kept in another way. Q is ragged only if it has to be.
    #[must_use]
    pub fn with_keys(self, keys: Keys) -> Self {
        let uneven = self.lengths.0.iter().any(|length| length.0 != self.lengths.0[0].0);
        Self { ragged: uneven || keys == Keys::Ragged, keys, ..self }
    }

    pub fn batch(&self) -> usize {
        self.lengths.0.len()
    }

    /// The most queries, and the most keys, in any sequence.
    pub fn longest(&self) -> (usize, usize) {
        self.lengths.0.iter().fold((0, 0), |most, length| (most.0.max(length.0), most.1.max(length.1)))
    }

    /// The first query token of each sequence, and the end of the last.
    pub fn q_starts(&self) -> Vec<usize> {
        starts(self.lengths.0.iter().map(|length| length.0))
    }

    /// Where each sequence's room for keys starts, if they are laid end to end, and the end of the last.
    fn kv_starts(&self) -> Vec<usize> {
        let unused = if self.has_lens() { self.spare.1 } else { 0 };
        starts(self.lengths.0.iter().map(|length| length.1 + unused))
    }

    fn has_lens(&self) -> bool {
        match self.keys {
            Keys::Dense => false,
            Keys::Ragged => self.more_indices,
            Keys::Cache | Keys::Paged(_) => self.lens,
        }
    }

    fn has_kv_offsets(&self) -> bool {
        self.keys == Keys::Ragged || self.more_indices && matches!(self.keys, Keys::Paged(_))
    }

    /// The rows of each sequence's tree mask, or 0 if there is none.
    fn tree_size(&self) -> usize {
        if self.tree { self.longest().0.max(self.ragged.into()) } else { 0 }
    }

    pub fn v_head_dim(&self) -> usize {
        self.dv.unwrap_or(self.d)
    }

    /// `shape`, with V's head size.
    fn with_v_head_dim(&self, [outer, inner, heads, _]: [usize; 4]) -> [usize; 4] {
        [outer, inner, heads, self.v_head_dim()]
    }

    /// `[B, Sq, Hq, D]`; a ragged Q has a B of 1.
    pub fn q_shape(&self) -> [usize; 4] {
        let total = self.q_starts()[self.batch()] + self.spare.0;
        let (batch, length) = if self.ragged { (1, total) } else { (self.batch(), self.longest().0) };
        [batch, length, self.heads.0, self.d]
    }

    /// `[B, Sk, Hkv, D]` or `[pages, page size, Hkv, D]`; ragged keys have a B of 1.
    pub fn kv_shape(&self) -> [usize; 4] {
        let (outer, inner) = match self.keys {
            Keys::Dense => (self.batch(), self.longest().1),
            Keys::Ragged => (1, self.kv_starts()[self.batch()] + self.spare.1),
            Keys::Cache => (self.batch(), self.longest().1 + self.spare.1),
            Keys::Paged(size) => (self.batch() * self.table_width() + 1, size),
        };
        [outer, inner, self.heads.1, self.d]
    }

    /// The page table's columns.
    pub fn table_width(&self) -> usize {
        let Keys::Paged(size) = self.keys else { return 0 };
        (self.longest().1 + self.spare.1).div_ceil(size)
    }

    /// Multiply-adds in `Q K^T` without a mask, with few rows or keys counted as a small tile.
    pub fn work(&self) -> usize {
        let (hq, hkv) = self.heads;
        let one = |&(sq, sk): &(usize, usize)| (sq * hq / hkv).next_multiple_of(16) * sk.next_multiple_of(64);
        self.lengths.0.iter().map(one).sum::<usize>() * hkv * self.d.next_multiple_of(64)
    }
}

/// Running totals of `lengths`, from zero.
fn starts(lengths: impl Iterator<Item = usize>) -> Vec<usize> {
    let mut total = 0;
    let ends = lengths.map(|length| {
        total += length;
        total
    });
    [0].into_iter().chain(ends).collect()
}
