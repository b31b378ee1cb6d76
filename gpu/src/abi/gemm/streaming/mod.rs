//! Parameters and shared-memory layout of the streaming kernel.

pub mod kernels;

use super::{Heads, Output};
use crate::abi::swizzle::PANEL_ROW_BYTES;
use crate::abi::{Bounds, Divisor, Dtype, HOPPER_SHARED_BYTES, TensorMap, ring_bytes};

/// What is compiled into a streaming kernel: its limits. The launch chooses all else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamingTile {
    /// The most rows of A.
    pub tokens: u32,
}

impl StreamingTile {
    /// The most consumer warps. Each thread then still has 128 registers.
    pub const MAX_WARPS: u32 = 15;
    /// The most panels in a stage. The norm's weights for them fill one span of the swizzle.
    pub const MAX_PANELS: u32 = 8;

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
    /// What a stage holds, and how many there are. There is a consumer warp for each fragment of each panel.
    pub struct StreamingLayout {
        /// The rows of A.
        pub tokens: u32,
        /// A tile's fragments of weights. Each is 8 rows of both slots.
        pub fragments: u32,
        /// Panels of 64 along K in a stage.
        pub panels: u32,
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
        /// Each is `[panels, rows, 64]`.
        pub a: TensorMap,
        pub weights: [TensorMap; 2],
        pub norm_weights: TensorMap,
        pub layout: StreamingLayout,
        pub norm: FoldedNorm,
        /// `layout.fragments`.
        pub fragments: Divisor,
        pub k_panels: u32,
        /// The columns that are computed, each for both slots, and their tiles.
        pub columns: u32,
        pub tiles: u32,
        /// The slots alternate in runs of this many columns of C: column `c` of slot 0 is column `c + c / run * run`.
        pub output_run: Divisor,
        /// The same for the rows of the weights' maps. It is a multiple of a tile's columns.
        pub weight_run: Divisor,
        /// The stages whose weights may load before the launch ahead has ended: all of them, or none.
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
        self.fragments * self.panels
    }

    /// The box of one slot of weights.
    #[inline(always)]
    pub const fn slot_bytes(self) -> u32 {
        self.panels * self.columns() * PANEL_ROW_BYTES
    }

    /// The box of tokens, padded to where the swizzle starts again.
    #[inline(always)]
    pub const fn token_bytes(self) -> u32 {
        (self.panels * self.tokens).next_multiple_of(8) * PANEL_ROW_BYTES
    }

    #[inline(always)]
    pub const fn stage_bytes(self) -> u32 {
        2 * self.slot_bytes() + self.token_bytes() + self.has_norm * 8 * PANEL_ROW_BYTES
    }

    /// What TMA delivers to a stage.
    #[inline(always)]
    pub const fn loaded_bytes(self) -> u32 {
        2 * self.slot_bytes() + self.panels * (self.tokens + self.has_norm) * PANEL_ROW_BYTES
    }

    /// A token's partial results from one panel. The padding holds its sum of squares, and spreads rows over the banks.
    #[inline(always)]
    pub const fn partial_row_bytes(self) -> u32 {
        8 * self.columns() + 16
    }

    #[inline(always)]
    pub const fn partial_bytes(self, tile: StreamingTile) -> u32 {
        self.panels * tile.tokens * self.partial_row_bytes()
    }

    pub const fn shared_bytes(self, tile: StreamingTile) -> u32 {
        self.stages * self.stage_bytes() + self.partial_bytes(tile) + ring_bytes(self.stages)
    }
}
