//! Parameters and shared-memory layout of the streaming kernel.

pub mod kernels;

use super::{Heads, Output, QuantizedSlot};
use crate::abi::swizzle::PANEL_ROW_BYTES;
use crate::abi::{Bounds, Divisor, Dtype, HOPPER_SHARED_BYTES, TensorMap, ring_bytes};

/// What is compiled into a streaming kernel: its limits. The launch chooses all else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamingTile {
    /// The most rows of A.
    pub tokens: u32,
    /// The size of a weight's code.
    pub bits: u32,
    /// Whether all of A stays in shared memory. Otherwise each stage has a slice of it.
    pub resident: bool,
}

impl StreamingTile {
    /// The most consumer warps if A is staged. Each thread then still has 128 registers.
    pub const MAX_STAGED_WARPS: u32 = 15;
    /// The most if A is resident: four for each of an SM's schedulers.
    pub const MAX_RESIDENT_WARPS: u32 = 16;
    /// The most warps that then only do the epilogue. Each thread is left with 80 registers.
    pub const MAX_FINISHER_WARPS: u32 = 7;
    /// Each consumer warp's sums of squares of 8 tokens.
    pub const RESIDENT_SUM_BYTES: u32 = 4 * 8 * Self::MAX_RESIDENT_WARPS;

    pub const fn max_warps(self) -> u32 {
        if self.resident { Self::MAX_RESIDENT_WARPS } else { Self::MAX_STAGED_WARPS }
    }

    /// The panels of A that a segment of weights spans.
    pub const fn segment_panels(self) -> u32 {
        16 / self.bits
    }

    /// Whether the kernel can apply an RMSNorm to an A of this type. In f16, an element times its weight could overflow
    /// before its row is divided by the RMS.
    pub const fn folds_norm(dtype: Dtype) -> bool {
        matches!(dtype, Dtype::Bf16)
    }

    pub const fn bounds(self) -> Bounds {
        let finishers = if self.resident { Self::MAX_FINISHER_WARPS } else { 0 };
        Bounds { threads: 32 * (self.max_warps() + 1 + finishers), blocks: 1 }
    }

    pub const fn shared_bytes(self) -> u32 {
        HOPPER_SHARED_BYTES
    }
}

params! {
    /// What a stage holds, and how many there are. There is a consumer warp for each fragment of each segment.
    pub struct StreamingLayout {
        /// The rows of A.
        pub tokens: u32,
        /// The rows of each panel of A in a slice. Padding keeps lanes that read different panels in different banks.
        pub token_rows: u32,
        /// The fragments of weights in a stage, which is a *strip* of a tile. Each is 8 rows of both slots.
        pub fragments: u32,
        /// The strips in a tile.
        pub strips: u32,
        /// Segments of 128 bytes of each row of weights in a stage, and the panels of 64 along K that they span.
        pub segments: u32,
        pub panels: u32,
        /// The box of a slot's scales. It has no rows unless they change along K.
        pub scale_rows: u32,
        pub scale_row_bytes: u32,
        pub stages: u32,
        /// 1 if a slice holds the weights of an RMSNorm, and else 0.
        pub norm_rows: u32,
        /// A *slice* of A is the panels that a stage's weights span. Either each stage has 1, or all are resident.
        pub staged_slices: u32,
        pub resident_slices: u32,
    }

    /// An RMSNorm of A that the kernel applies itself.
    pub struct FoldedNorm {
        pub eps: f32,
        pub inverse_k: f32,
        /// Whether the weights have an offset of 1, rather than 0.
        pub adds_one: u32,
    }

    /// K is a positive multiple of 64.
    pub struct StreamingParams {
        /// Each is `[panels or segments, rows, 128 bytes]`.
        pub tokens: TensorMap,
        pub weights: [TensorMap; 2],
        pub norm_weights: TensorMap,
        /// Each is `[1, rows, bytes]`, of all the scales of the tensor that the slot is part of.
        pub scales: [TensorMap; 2],
        /// If quantised, the slots as their maps see them.
        pub slots: [QuantizedSlot; 2],
        pub norm: FoldedNorm,
        /// Whether the weights decode as pairs of elements `i` and `i + 4`.
        pub interleaves: u32,
        /// The most stages that are asked for and have not arrived. From 1 to all of them.
        pub in_flight: u32,
        pub layout: StreamingLayout,
        /// As in the layout.
        pub fragments: Divisor,
        pub tile_columns: Divisor,
        /// A tile's columns are finished for this many tokens at a time.
        pub token_step: u32,
        /// The segments in a row of weights.
        pub k_segments: u32,
        /// The columns that are computed, each for both slots, and their strips.
        pub columns: u32,
        pub strips: u32,
        /// The slots alternate in runs of this many columns of C: column `c` of slot 0 is column `c + c / run * run`.
        pub output_run: Divisor,
        /// The same for the rows of the weights' maps. It is a multiple of a strip's columns.
        pub weight_run: Divisor,
        /// The stages whose weights may load before the launch ahead has ended.
        pub early_stages: u32,
        /// How many stages a CTA fills before it lets the next launch start.
        pub trigger_step: u32,
        pub unused: u32,
        pub output: Output,
        pub heads: Heads,
    }
}

impl StreamingLayout {
    /// Those of a strip.
    #[inline(always)]
    pub const fn columns(self) -> u32 {
        8 * self.fragments
    }

    #[inline(always)]
    pub const fn tile_columns(self) -> u32 {
        self.strips * self.columns()
    }

    #[inline(always)]
    pub const fn consumer_warps(self) -> u32 {
        self.fragments * self.segments
    }

    /// The warps that only do the epilogue. Where there are none, the consumers do it.
    pub fn finisher_warps(self) -> u32 {
        let wanted = (self.tokens * self.tile_columns()).div_ceil(32);
        if self.resident_slices == 0 { 0 } else { wanted.min(StreamingTile::MAX_FINISHER_WARPS) }
    }

    /// The box of one slot of weights.
    #[inline(always)]
    pub const fn slot_bytes(self) -> u32 {
        self.segments * self.columns() * PANEL_ROW_BYTES
    }

    /// The box of tokens, padded to where the swizzle starts again.
    #[inline(always)]
    pub const fn token_bytes(self) -> u32 {
        (self.panels * self.token_rows).next_multiple_of(8) * PANEL_ROW_BYTES
    }

    /// The box of the norm's weights, padded likewise.
    #[inline(always)]
    pub const fn norm_bytes(self) -> u32 {
        self.norm_rows * self.panels.next_multiple_of(8) * PANEL_ROW_BYTES
    }

    /// The box of one slot's scales. Two of them end where the swizzle starts again.
    #[inline(always)]
    pub const fn scale_bytes(self) -> u32 {
        (self.scale_rows * self.scale_row_bytes).next_multiple_of(4 * PANEL_ROW_BYTES)
    }

    #[inline(always)]
    pub const fn slice_bytes(self) -> u32 {
        self.token_bytes() + self.norm_bytes()
    }

    /// What TMA delivers to a slice.
    #[inline(always)]
    pub const fn loaded_slice_bytes(self) -> u32 {
        self.panels * (self.token_rows + self.norm_rows) * PANEL_ROW_BYTES
    }

    #[inline(always)]
    pub const fn stage_bytes(self) -> u32 {
        2 * self.slot_bytes() + self.staged_slices * self.slice_bytes() + 2 * self.scale_bytes()
    }

    /// What TMA delivers to a stage.
    #[inline(always)]
    pub const fn loaded_bytes(self) -> u32 {
        2 * (self.slot_bytes() + self.scale_rows * self.scale_row_bytes)
            + self.staged_slices * self.loaded_slice_bytes()
    }

    /// A token's partial results from one segment. The padding holds its sum of squares, and spreads rows over the banks.
    #[inline(always)]
    pub const fn partial_row_bytes(self) -> u32 {
        8 * self.tile_columns() + 16
    }

    /// The tokens that have partial results.
    #[inline(always)]
    pub const fn partial_tokens(self, tile: StreamingTile) -> u32 {
        if tile.resident { self.tokens } else { tile.tokens }
    }

    #[inline(always)]
    pub const fn partial_bytes(self, tile: StreamingTile) -> u32 {
        self.segments * self.partial_tokens(tile) * self.partial_row_bytes()
    }

    pub const fn shared_bytes(self, tile: StreamingTile) -> u32 {
        // The slices start where the swizzle does.
        let beside =
            if tile.resident { 1024 + StreamingTile::RESIDENT_SUM_BYTES + 2 * ring_bytes(1) } else { 0 };
        let resident = self.resident_slices * self.slice_bytes() + beside;
        self.stages * self.stage_bytes() + ring_bytes(self.stages) + resident + self.partial_bytes(tile)
    }
}
