//! Parameters of the attention kernels.

use super::{Order, WgmmaTile, Window, WorkList};
use crate::abi::{Code, Divisor, Dtype, HeadScales, Matrix, TensorMap};

coded! {
    /// What is done to a dot product before it is masked.
    pub enum Transform {
        None,
        /// It is multiplied by `input_scale`. This serves scales that are zero, negative or extreme.
        Scale,
        /// It is multiplied by `input_scale`, and put through tanh.
        Softcap,
    }

    /// Whether two CTAs form a cluster, in which each loads half of K and V and multicasts it to both.
    pub enum Multicast {
        Off,
        /// They take neighbouring query heads of one key head.
        Heads,
        /// They take neighbouring query tiles, and both go through all the keys that either sees.
        Tiles,
    }

    /// When a kernel may read its lengths, work list and page table, relative to its wait for the launch ahead.
    pub enum ReadIndices {
        AfterWait,
        /// The launch ahead may still be running, and writes only the work list among them.
        PagesBeforeWait,
        /// The launch ahead may still be running, but does not write them.
        BeforeWait,
    }
}

params! {
    /// A tensor indexed by sequence or page, token and head. Strides are in bytes.
    pub struct Heads {
        /// Zero for an optional tensor that is absent.
        pub address: u64,
        pub batch_stride: u64,
        pub token_stride: u64,
        pub head_stride: u64,
    }

    /// Where sequences start and how long they are. Where an address is zero, every length equals its bound.
    /// Key lengths may come with key offsets, and then say how much of each sequence's room is in use.
    pub struct Lengths {
        pub q_offsets: u64,
        pub k_offsets: u64,
        pub k_lens: u64,
        pub status: u64,
        /// Tokens in a ragged tensor.
        pub q_total: u32,
        pub k_total: u32,
        /// The bounds on a sequence's lengths.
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

    /// How a dot product becomes a logit: `scale * transform(q · k)`.
    pub struct Scoring {
        pub transform: Code<Transform>,
        pub input_scale: f32,
        /// Positive, so that scores can be compared before they are scaled.
        pub scale: f32,
        /// `scale * log2(e)`.
        pub scale_log2: f32,
        /// How far a score may exceed its row's running maximum before that is updated.
        pub slack: f32,
        pub padding: u32,
    }

    /// Where results go.
    pub struct Output {
        pub out: Heads,
        pub lse: Heads,
        /// A logit for each head: in f32 at the first address, or as `sink_type` at the second. One at least is zero.
        pub sinks: u64,
        pub half_sinks: u64,
        /// For each row of each split, `head_dim` f32 values that are not yet divided by the denominator.
        pub partial_outputs: u64,
        /// For each row of each split, its running maximum and its denominator. A single LSE would round the
        /// denominator away when scores are huge.
        pub partial_statistics: u64,
        pub heads: u32,
        /// V's head size.
        pub head_dim: u32,
        pub sink_type: Code<Dtype>,
        pub padding: u32,
    }

    /// The options that only the extended kernels serve. An address is zero where its option is not used.
    pub struct Extensions {
        /// These count only if `is_fp8`.
        pub k_scales: HeadScales,
        pub v_scales: HeadScales,
        /// ALiBi's f32 slope for each query head.
        pub slopes: u64,
        /// For each sequence, a row for each query, with a byte for each of the last keys.
        pub tree: Matrix,
        /// For each sequence, `span_count` rows of a start and an end, as i32.
        pub spans: Matrix,
        pub span_count: u32,
        /// Whether K and V hold e4m3 codes.
        pub is_fp8: u32,
    }

    /// How CTAs find their tasks. The units of `order` count heads fastest. Next come the items of the work list, or
    /// in a static schedule the splits and then the sequences.
    pub struct Schedule {
        /// The work list's items and tickets. Zero in a static schedule.
        pub items: u64,
        pub tickets: u64,
        pub order: Order,
        /// Query heads that share the rows of a tile.
        pub packing: Divisor,
        /// Query heads, divided by `packing`.
        pub heads: Divisor,
        pub splits: Divisor,
        pub padding: u32,
    }

    /// What the first CTAs prefetch into L2 as they start. Q, K and V are each cut into the same number of slices.
    pub struct Prefetch {
        pub addresses: [u64; 3],
        /// Bytes from one slice to the next.
        pub strides: [u64; 3],
        /// A CTA's share of a slice.
        pub bytes: [u32; 3],
        pub ctas_per_slice: Divisor,
        pub ctas: u32,
        pub padding: u32,
    }

    /// What the first CTAs prefetch of a paged cache, where a page has no gaps. They guess that every sequence is as long
    /// as its bound, and so where each of its splits starts. A split has a CTA for each key head, and those divide the bytes
    /// of its first pages evenly.
    pub struct PagePrefetch {
        /// Zero if there is no prefetch.
        pub ctas: u32,
        pub splits: Divisor,
        pub split_keys: u32,
        /// At most 32.
        pub pages: u32,
        /// A CTA's share of a page of K, and of V.
        pub bytes: [u32; 2],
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
        /// Q again, for tiles into whose rows query heads are packed. TMA cannot load those.
        pub q_rows: Heads,
        /// Query heads for each key head, divided by the packing.
        pub group: Divisor,
        /// Keys in the box of one TMA copy. It divides a key tile, and the page size.
        pub box_keys: Divisor,
        /// A task's keys start at a multiple of this, so that no box crosses the end of a page.
        pub key_alignment: Divisor,
        /// The head size of Q and K.
        pub q_columns: u32,
        pub multicast: Code<Multicast>,
        /// Non-zero if a box of V can hold slots that no query sees. Those may be NaN.
        pub has_unused_slots: u32,
        /// Only an extended tile reads these.
        pub extensions: Extensions,
    }

    pub struct MmaParams {
        pub q: Heads,
        pub k: Heads,
        pub v: Heads,
        pub common: Common,
        /// CTAs in a cluster. Each takes a split of one task's keys, which are then not split in any other way.
        pub cluster: Divisor,
        pub read_indices: Code<ReadIndices>,
        /// The head size of Q and K.
        pub head_dim: u32,
        pub padding: u32,
        /// What most launches never read comes last, since each cache line of parameters costs a miss.
        pub page_prefetch: PagePrefetch,
        pub extensions: Extensions,
    }

    /// Turns lengths on the device into work lists.
    pub struct PrepareParams {
        pub lengths: Lengths,
        pub window: Window,
        /// For sequences of at most `short_queries` queries, then for the others.
        pub lists: [WorkList; 2],
        /// Room for an item for each sequence, which tells `attention_combine` of its splits; or zero.
        pub sequences: u64,
        pub batch: u32,
        pub short_queries: u32,
    }

    /// Combines the partial results of split sequences.
    pub struct CombineParams {
        pub output: Output,
        pub scoring: Scoring,
        /// As `attention_prepare` wrote them, or zero if every sequence has `q_len` queries and `splits` splits.
        pub sequences: u64,
        pub q_len: u32,
        pub splits: u32,
        pub ctas_per_sequence: Divisor,
        /// Chunks of four columns in a row.
        pub chunks: Divisor,
        pub heads: Divisor,
        /// Log2 of the lanes that share the splits of a chunk.
        pub lane_bits: u32,
        pub dtype: Code<Dtype>,
        pub padding: u32,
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
        pub dtype: Code<Dtype>,
    }
}

impl WgmmaParams {
    /// Whether the kernel for `tile` multicasts in this way. For some tiles that is known when it is compiled.
    #[inline(always)]
    pub fn multicast_is(&self, tile: WgmmaTile, multicast: Multicast) -> bool {
        if tile.may_multicast() { self.multicast.is(multicast) } else { multicast == Multicast::Off }
    }

    #[inline(always)]
    pub fn multicasts(&self, tile: WgmmaTile) -> bool {
        !self.multicast_is(tile, Multicast::Off)
    }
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

impl Output {
    /// Whether a row needs more than its normaliser.
    #[inline(always)]
    pub const fn has_sinks_or_lse(&self) -> bool {
        self.sinks | self.half_sinks | self.lse.address != 0
    }
}

impl Pages {
    #[inline(always)]
    pub const fn are_used(&self) -> bool {
        self.table != 0
    }

    /// The address of an entry of the page table.
    #[inline(always)]
    pub const fn entry(&self, batch: u32, column: u32) -> u64 {
        self.table + batch as u64 * self.table_stride + 4 * column as u64
    }
}

impl Schedule {
    #[inline(always)]
    pub const fn is_static(&self) -> bool {
        self.items == 0
    }
}
