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
}

impl StreamingTile {
    /// The most consumer warps. Each thread then still has 128 registers.
    pub const MAX_WARPS: u32 = 15;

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
        Bounds { threads: 32 * (Self::MAX_WARPS + 1), blocks: 1 }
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
        /// The rows of each panel of A in a stage. Padding keeps lanes that read different panels in different banks.
        pub token_rows: u32,
        /// A tile's fragments of weights. Each is 8 rows of both slots.
        pub fragments: u32,
        /// Segments of 128 bytes of each row of weights in a stage, and the panels of 64 along K that they span.
        pub segments: u32,
        pub panels: u32,
        /// The box of a slot's scales. It has no rows unless they change along K.
        pub scale_rows: u32,
        pub scale_row_bytes: u32,
        pub stages: u32,
        /// Whether a stage holds the weights of an RMSNorm.
        pub has_norm: u32,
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
        pub a: TensorMap,
        pub weights: [TensorMap; 2],
        pub norm_weights: TensorMap,
        /// Each is `[1, rows, bytes]`, of all the scales of the tensor that the slot is part of.
        pub scales: [TensorMap; 2],
        /// If quantised, the slots as their maps see them.
        pub slots: [QuantizedSlot; 2],
        /// Whether the weights decode as pairs of elements `i` and `i + 4`.
        pub interleaves: u32,
        /// The most stages that are asked for and have not arrived, early ones aside. At least 1.
        pub in_flight: u32,
        pub layout: StreamingLayout,
        pub norm: FoldedNorm,
        /// `layout.fragments`.
        pub fragments: Divisor,
        /// The segments in a row of weights.
        pub k_segments: u32,
        /// The columns that are computed, each for both slots, and their tiles.
        pub columns: u32,
        pub tiles: u32,
        /// The slots alternate in runs of this many columns of C: column `c` of slot 0 is column `c + c / run * run`.
        pub output_run: Divisor,
        /// The same for the rows of the weights' maps. It is a multiple of a tile's columns.
        pub weight_run: Divisor,
        /// The stages whose weights may load before the launch ahead has ended.
        pub early_stages: u32,
        /// How many stages a CTA fills before it lets the next launch start.
        pub trigger_step: u32,
        pub output: Output,
        pub heads: Heads,
    }
}

impl StreamingLayout {
    #[inline(always)]
    pub const fn columns(self) -> u32 {
        8 * self.fragments
    }

    #[inline(always)]
    pub const fn consumer_warps(self) -> u32 {
        self.fragments * self.segments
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
        self.has_norm * self.panels.next_multiple_of(8) * PANEL_ROW_BYTES
    }

    /// The box of one slot's scales. Two of them end where the swizzle starts again.
    #[inline(always)]
    pub const fn scale_bytes(self) -> u32 {
        (self.scale_rows * self.scale_row_bytes).next_multiple_of(4 * PANEL_ROW_BYTES)
    }

    #[inline(always)]
    pub const fn stage_bytes(self) -> u32 {
        2 * self.slot_bytes() + self.token_bytes() + self.norm_bytes() + 2 * self.scale_bytes()
    }

    /// What TMA delivers to a stage.
    #[inline(always)]
    pub const fn loaded_bytes(self) -> u32 {
        2 * (self.slot_bytes() + self.scale_rows * self.scale_row_bytes)
            + self.panels * (self.token_rows + self.has_norm) * PANEL_ROW_BYTES
    }

    /// A token's partial results from one segment. The padding holds its sum of squares, and spreads rows over the banks.
    #[inline(always)]
    pub const fn partial_row_bytes(self) -> u32 {
        8 * self.columns() + 16
    }

    #[inline(always)]
    pub const fn partial_bytes(self, tile: StreamingTile) -> u32 {
        self.segments * tile.tokens * self.partial_row_bytes()
    }

    pub const fn shared_bytes(self, tile: StreamingTile) -> u32 {
        self.stages * self.stage_bytes() + self.partial_bytes(tile) + ring_bytes(self.stages)
    }
}
