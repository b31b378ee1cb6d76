//! The GEMM kernels' tiles, and the resources that follow from them. A tile's columns count once for both slots.

use crate::abi::swizzle::PANEL_ROW_BYTES;
use crate::abi::{Bounds, HOPPER_SHARED_BYTES, inbox_bytes, ring_bytes};

/// How the consumer warpgroups of the wgmma kernel share its tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Consumers {
    /// Each has 64 rows of every tile.
    Cooperative,
    /// Two take whole tiles alternately, so that one's epilogue runs under the other's MMAs. A must have at least a
    /// tile's rows.
    PingPong,
}

/// The tile of C that a CTA of the wgmma kernel computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WgmmaTile {
    pub rows: u32,
    pub columns: u32,
    pub consumers: Consumers,
}

impl WgmmaTile {
    /// The consumer warpgroups.
    pub const fn warpgroups(self) -> u32 {
        self.rows / 64
    }

    /// The slabs of 64 rows that a warpgroup multiplies.
    pub const fn slabs(self) -> u32 {
        match self.consumers {
            Consumers::Cooperative => 1,
            Consumers::PingPong => self.rows / 64,
        }
    }

    /// The consumer warps that read each stage, and so must release it.
    pub const fn warps_per_stage(self) -> u32 {
        4 * self.warpgroups() / self.slabs()
    }

    pub const fn bounds(self) -> Bounds {
        let Self { rows, columns, .. } = self;
        assert!(rows.is_multiple_of(64), "a warpgroup computes 64 rows");
        assert!(
            columns.is_multiple_of(16) && columns <= 128,
            "the slots share a wgmma of at most 256 columns"
        );
        assert!(rows <= 128 || columns <= 96, "three consumers have 152 registers each");
        assert!(rows <= 192 || (rows == 320 && columns <= 48), "five consumers have 88 registers each");
        assert!(
            self.slabs() == 1 || (rows == 128 && columns <= 96),
            "a consumer holds a whole tile's accumulators"
        );
        Bounds { threads: 128 * (self.warpgroups() + 1), blocks: 1 }
    }

    /// Whether it has the registers for a linear layer's epilogue. A ping-pong consumer does not,
    /// nor does one of five.
    pub const fn has_linear_epilogue(self) -> bool {
        self.slabs() == 1 && self.warpgroups() <= 3
    }

    /// The TMA boxes in which A's rows are loaded. One has at most 256 rows.
    pub const fn a_boxes(self) -> u32 {
        self.rows.div_ceil(256)
    }

    /// Whether C can leave by TMA. The tallest tile needs the room for a fourth stage.
    pub const fn stores_by_tma(self) -> bool {
        self.rows <= 192
    }

    const fn store_bytes(self) -> u32 {
        if self.stores_by_tma() { self.rows * self.columns * 2 } else { 0 }
    }

    const fn stage_bytes(self) -> u32 {
        (self.rows + 2 * self.columns) * PANEL_ROW_BYTES + ring_bytes(1)
    }

    /// As many as fit.
    pub const fn stages(self) -> u32 {
        (HOPPER_SHARED_BYTES - self.store_bytes()) / self.stage_bytes()
    }

    pub const fn shared_bytes(self) -> u32 {
        self.stages() * self.stage_bytes() + self.store_bytes()
    }
}

/// The tile of C that a CTA of the `mma.sync` kernel computes, and each warp's share of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MmaTile {
    pub rows: u32,
    pub columns: u32,
    pub warp_rows: u32,
    pub warp_columns: u32,
    pub stages: u32,
}

impl MmaTile {
    pub const fn bounds(self) -> Bounds {
        assert!(
            self.warp_rows.is_multiple_of(16) && self.warp_columns.is_multiple_of(16),
            "fragments are 16 x 16"
        );
        assert!(self.stages >= 3, "one stage is read, one is awaited and one is refilled");
        Bounds { threads: 32 * (self.rows / self.warp_rows) * (self.columns / self.warp_columns), blocks: 1 }
    }

    pub const fn shared_bytes(self) -> u32 {
        self.stages * (self.rows + 2 * self.columns) * PANEL_ROW_BYTES
    }
}

/// The tile of the dequantising kernels. Each warp computes [`Self::WARP_COLUMNS`] columns for `tokens` rows of A, and
/// the launch chooses how many warps there are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DequantizingTile {
    pub tokens: u32,
    pub max_warps: u32,
    /// Panels of 64 along K in a stage of tokens.
    pub panels: u32,
    pub token_stages: u32,
    /// Few. Deeper rings are slower, and take their memory from L1, which caches the scales.
    pub weight_stages: u32,
    /// One K tile of a warp's weights, in the kernel's format.
    pub weight_stage_bytes: u32,
    /// Warps that come before those that compute, and give them their registers. The first also loads the tokens.
    pub producer_warps: u32,
}

impl DequantizingTile {
    pub const WARP_COLUMNS: u32 = 8;

    /// The threads of a CTA in which `warps` compute.
    pub const fn threads(self, warps: u32) -> u32 {
        32 * (warps + self.producer_warps)
    }

    pub const fn bounds(self) -> Bounds {
        assert!(4u32.is_multiple_of(self.panels), "a K tile of weights spans four panels");
        assert!(
            self.token_stages >= 3 && self.weight_stages >= 2,
            "loads run ahead of the stages being read"
        );
        assert!(16 * self.tokens + 96 <= self.weight_ring_bytes(), "C leaves through the ring of weights");
        assert!(
            self.producer_warps == 0 || inbox_bytes(self.pieces(), 4096) <= self.token_ring_bytes(),
            "a cluster's partial results arrive in the ring of tokens"
        );
        Bounds { threads: self.threads(self.max_warps), blocks: 1 }
    }

    /// The most pieces that a cluster exchanges. A piece is one warpgroup's columns of 16 tokens.
    pub const fn pieces(self) -> u32 {
        self.max_warps / 4 * self.tokens / 16
    }

    pub const fn token_ring_bytes(self) -> u32 {
        self.token_stages * self.tokens * self.panels * PANEL_ROW_BYTES
    }

    pub const fn weight_ring_bytes(self) -> u32 {
        self.weight_stages * self.weight_stage_bytes
    }

    /// For a CTA in which `warps` compute.
    pub const fn shared_bytes_for(self, warps: u32) -> u32 {
        self.token_ring_bytes()
            + ring_bytes(self.token_stages).next_multiple_of(128)
            + warps * self.weight_ring_bytes()
    }

    pub const fn shared_bytes(self) -> u32 {
        self.shared_bytes_for(self.max_warps)
    }
}
