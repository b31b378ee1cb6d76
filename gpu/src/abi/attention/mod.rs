//! Parameters of the attention kernels.

pub mod kernels;
mod order;
mod split;
mod tiles;

pub use order::{Order, Run};
pub use split::Splitting;
pub use tiles::{MmaTile, Turns, WORK_BYTES, WgmmaTile};

use super::{Divisor, TensorMap};

/// Threads in a block of the kernels that plan and merge.
pub const HELPER_THREADS: u32 = 256;
/// Shared memory of the planning kernel: ten 64-bit counters.
pub const PREPARE_SHARED_BYTES: u32 = 80;
/// A side of the window that hides nothing.
pub const UNBOUNDED: u32 = i32::MAX as u32;

/// [`Scoring::transform`]: scores are used as they come.
pub const PLAIN: u32 = 0;
/// Scores are first multiplied by `input_scale`. This serves scales that are not positive.
pub const PRESCALED: u32 = 1;
/// Scores are first multiplied by `input_scale` and put through tanh.
pub const CAPPED: u32 = 2;

/// [`WgmmaParams::pairing`]: every block works alone.
pub const UNPAIRED: u32 = 0;
/// Two blocks take neighbouring query heads of one key head, and each loads half of K and V.
pub const PAIR_HEADS: u32 = 1;
/// Two blocks take neighbouring tiles that see the same keys, and each loads half of K and V.
pub const PAIR_TILES: u32 = 2;

params! {
    /// A tensor indexed by sequence or page, token and head. Strides are in bytes.
    pub struct Heads {
        /// Zero for an optional tensor that is absent.
        pub address: u64,
        pub batch_stride: u64,
        pub token_stride: u64,
        pub head_stride: u64,
    }

    /// Where sequences start and how long they are. An address is zero where the bound is the length.
    pub struct Lengths {
        pub q_offsets: u64,
        pub k_offsets: u64,
        pub k_lens: u64,
        pub status: u64,
        /// Tokens in a ragged tensor.
        pub q_total: u32,
        pub k_total: u32,
        pub max_q: u32,
        pub max_k: u32,
    }

    pub struct Pages {
        /// Zero if keys are not paged.
        pub table: u64,
        pub table_stride: u64,
        pub size: Divisor,
        pub count: u32,
    }

    /// Query `i` sees keys from `c - left` to `c + right`, where `c = i + k_len - q_len`.
    #[derive(PartialEq)]
    pub struct Window {
        pub left: u32,
        pub right: u32,
    }

    /// From a dot product to a logit.
    pub struct Scoring {
        pub transform: u32,
        pub input_scale: f32,
        /// What the transformed score is multiplied by; positive. Then the same times log2(e).
        pub scale: f32,
        pub scale_log2: f32,
        /// How far a score may exceed its row's reference before the row is rescaled.
        pub slack: f32,
        pub unused: u32,
    }

    /// Where results go.
    pub struct Output {
        pub out: Heads,
        pub lse: Heads,
        pub sinks: u64,
        /// For each row of each part, `head_dim` unnormalised f32 sums.
        pub partial_sums: u64,
        /// For each row of each part, its reference score and its sum of weights. One LSE would round
        /// the sum away when scores are huge.
        pub partial_stats: u64,
        pub heads: u32,
        pub head_dim: u32,
    }

    /// One sequence, and one part of one tile of its queries. It serves every head.
    pub struct Item {
        pub batch: u32,
        pub q_start: u32,
        /// Zero marks the end of a list.
        pub q_len: u32,
        pub k_start: u32,
        pub k_len: u32,
        pub tile: u32,
        /// The part in the low half, the sequence's number of parts in the high half.
        pub split_of_splits: u32,
        /// The sequence's first token among the partial results, which are `[split, token, head]`.
        pub first_partial: u32,
    }

    /// How blocks find their work. Units count heads fastest; then the items of the list, or if there is
    /// none, splits and sequences.
    pub struct Schedule {
        /// The list that the planning kernel wrote, or zero.
        pub items: u64,
        /// A counter of the list's work that has been claimed: a word of its last place, which is always empty.
        pub tickets: u64,
        pub order: Order,
        /// Query heads that share the rows of a tile.
        pub packing: Divisor,
        /// Query heads, over `packing`.
        pub heads: Divisor,
        pub splits: Divisor,
        pub unused: u32,
    }

    /// What the first blocks ask L2 for as they start: the same number of slices of Q, K and V.
    pub struct Prefetch {
        pub addresses: [u64; 3],
        /// Bytes from one slice to the next.
        pub strides: [u64; 3],
        /// A block's share of a slice.
        pub bytes: [u32; 3],
        /// Blocks for each slice, and in all.
        pub sharing: Divisor,
        pub blocks: u32,
        pub unused: u32,
    }

    /// What both attention kernels need.
    pub struct Common {
        pub prefetch: Prefetch,
        pub output: Output,
        pub lengths: Lengths,
        pub pages: Pages,
        pub schedule: Schedule,
        pub window: Window,
        pub scoring: Scoring,
    }

    pub struct WgmmaParams {
        /// Each is `[batch or page, head, token, column]`.
        pub q: TensorMap,
        pub k: TensorMap,
        pub v: TensorMap,
        pub common: Common,
        /// Query heads for each key head.
        pub group: Divisor,
        /// Keys in one TMA copy. It divides the tile's keys, and the page size.
        pub piece: Divisor,
        /// What a range of keys starts at a multiple of, so that no copy crosses the end of a page.
        pub alignment: Divisor,
        pub unused: u32,
        pub pairing: u32,
        /// Whether V's map reaches slots past a sequence's end, which may hold NaN.
        pub unused_slots: u32,
    }

    pub struct MmaParams {
        pub q: Heads,
        pub k: Heads,
        pub v: Heads,
        pub common: Common,
        /// Blocks in a cluster. They divide the keys of one work, which is then not split otherwise.
        pub cluster: Divisor,
        pub unused: u32,
    }

    /// The list of one of the two kernels that a batch is divided between.
    pub struct Class {
        pub items: u64,
        pub capacity: u32,
        pub packing: u32,
        pub tile_rows: Divisor,
        pub unused: u32,
        pub splitting: Splitting,
    }

    /// Turns lengths on the device into lists of items.
    pub struct PrepareParams {
        pub lengths: Lengths,
        pub window: Window,
        /// For sequences of at most `short_queries` queries, then for the others.
        pub classes: [Class; 2],
        /// An item for each sequence, for the kernel that combines parts; or zero.
        pub sequences: u64,
        pub batch: u32,
        pub short_queries: u32,
    }

    /// Combines the parts of split sequences.
    pub struct CombineParams {
        pub output: Output,
        pub scoring: Scoring,
        /// As the planning kernel wrote them, or zero if all have `q_len` queries and `splits` parts.
        pub sequences: u64,
        pub q_len: u32,
        pub splits: u32,
        /// Blocks for each sequence.
        pub blocks: Divisor,
        /// Groups of four columns in a row.
        pub chunks: Divisor,
        pub heads: Divisor,
        /// Log2 of the lanes that share a chunk's parts.
        pub lane_bits: u32,
        pub dtype: u32,
        pub unused: u32,
    }

    /// Merges two finished results.
    pub struct MergeParams {
        pub outs: [Heads; 2],
        pub lses: [Heads; 2],
        pub out: Heads,
        pub lse: Heads,
        pub heads: Divisor,
        pub tokens: Divisor,
        pub rows: u32,
        pub head_dim: u32,
        /// Log2 of the lanes that share a row.
        pub lane_bits: u32,
        pub dtype: u32,
    }
}

impl WgmmaParams {
    /// [`Self::pairing`], in the kernel for `tile`.
    #[inline(always)]
    pub const fn pairing_for(&self, tile: WgmmaTile) -> u32 {
        if tile.may_pair() { self.pairing } else { UNPAIRED }
    }
}

impl Item {
    /// The end of a list.
    pub const END: Self = Self::from_words([[0; 4]; 2]);

    #[inline(always)]
    pub const fn from_words(
        [[batch, q_start, q_len, k_start], [k_len, tile, split_of_splits, first_partial]]: [[u32; 4]; 2],
    ) -> Self {
        Self { batch, q_start, q_len, k_start, k_len, tile, split_of_splits, first_partial }
    }

    #[inline(always)]
    pub const fn to_words(self) -> [[u32; 4]; 2] {
        [
            [self.batch, self.q_start, self.q_len, self.k_start],
            [self.k_len, self.tile, self.split_of_splits, self.first_partial],
        ]
    }
}

impl Class {
    /// For a class that no sequence with queries can fall in.
    pub const NONE: Self = Self {
        items: 0,
        capacity: 0,
        packing: 1,
        tile_rows: Divisor::new(1),
        unused: 0,
        splitting: Splitting::fixed(1),
    };
}

impl Heads {
    #[inline(always)]
    pub const fn at(&self, batch: u32, token: u32, head: u32) -> u64 {
        self.address
            + batch as u64 * self.batch_stride
            + token as u64 * self.token_stride
            + head as u64 * self.head_stride
    }
}

impl Window {
    /// The keys that query `token` sees, as a start and an end. The end may be before the start.
    #[inline(always)]
    pub const fn keys(self, token: u32, q_len: u32, k_len: u32) -> [u32; 2] {
        // Counting from the end keeps every term below 2^32. Rows past the last see what it sees.
        let after = q_len.saturating_sub(token + 1);
        [k_len.saturating_sub(after + 1 + self.left), k_len.saturating_sub(after.saturating_sub(self.right))]
    }

    /// The most keys that `tokens` successive queries see between them.
    #[inline(always)]
    pub const fn span(self, tokens: u32, k_len: u32) -> u32 {
        let span = (self.left + self.right).saturating_add(tokens);
        if span < k_len { span } else { k_len }
    }
}

#[cfg(test)]
mod tests {
    use super::{UNBOUNDED, Window};

    #[test]
    fn window_ranges_follow_the_definition() {
        let sides = [0, 1, 2, 5, UNBOUNDED];
        for (left, right) in sides.into_iter().flat_map(|left| sides.map(|right| (left, right))) {
            for (q_len, k_len) in (1..8).flat_map(|q| (0..8).map(move |k| (q, k))) {
                for (token, key) in (0..q_len).flat_map(|i| (0..9).map(move |j| (i, j))) {
                    let distance = i64::from(key) - (i64::from(token) + i64::from(k_len) - i64::from(q_len));
                    let visible = key < k_len && (-i64::from(left)..=i64::from(right)).contains(&distance);
                    let [start, end] = Window { left, right }.keys(token, q_len, k_len);
                    assert_eq!((start..end).contains(&key), visible);
                }
            }
        }
    }
}
