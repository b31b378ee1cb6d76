//! The GEMM kernels' tiles, and the resources that follow from them. A tile's columns count once for both slots.

use crate::abi::swizzle::PANEL_ROW_BYTES;
use crate::abi::{Bounds, HOPPER_SHARED_BYTES, ring_bytes};

/// How the consumer warpgroups of the wgmma kernel share its tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Consumers {
    /// Each has 64 rows of every tile.
    Cooperative,
    /// Two take whole tiles alternately, so that one's epilogue runs under the other's MMAs. A must have at least a
    /// tile's rows.
    PingPong,
    /// Each has 64 columns of every tile, and the operands are swapped. A launch's tiles may have fewer rows than the
    /// kernel's, in steps of 16, and A must have at least as many. It serves only gated GEMMs.
    Swapped,
}

/// The tile of C that a CTA of the wgmma kernel computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WgmmaTile {
    pub rows: u32,
    pub columns: u32,
    pub consumers: Consumers,
}

impl WgmmaTile {
    /// The fewest rows that a tile of a swapped launch can have.
    pub const LEAST_SWAPPED_ROWS: u32 = 80;

    const fn is_swapped(self) -> bool {
        matches!(self.consumers, Consumers::Swapped)
    }

    /// The consumer warpgroups.
    pub const fn warpgroups(self) -> u32 {
        (if self.is_swapped() { self.columns } else { self.rows }) / 64
    }

    /// The slabs of 64 rows that a warpgroup multiplies.
    pub const fn slabs(self) -> u32 {
        match self.consumers {
            Consumers::Cooperative | Consumers::Swapped => 1,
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
        assert!(self.warpgroups() <= 2 || columns <= 96, "three consumers have 152 registers each");
        assert!(rows <= 192 || (rows == 320 && columns <= 48), "five consumers have 88 registers each");
        assert!(
            self.slabs() == 1 || (rows == 128 && columns <= 96),
            "a consumer holds a whole tile's accumulators"
        );
        Bounds { threads: 128 * (self.warpgroups() + 1), blocks: 1 }
    }

    /// Whether it has the registers for a linear layer's epilogue. A ping-pong consumer does not,
    /// nor does one of five, nor a swapped one.
    pub const fn has_linear_epilogue(self) -> bool {
        self.slabs() == 1 && self.warpgroups() <= 3 && !self.is_swapped()
    }

    /// Whether a residual can come through the ring. Three consumers of a wide tile have no registers left for that.
    pub const fn stages_residual(self) -> bool {
        self.has_linear_epilogue() && (self.rows <= 128 || self.columns <= 64)
    }

    /// The TMA boxes in which A's rows are loaded. One has at most 256 rows.
    pub const fn a_boxes(self) -> u32 {
        self.rows.div_ceil(256)
    }

    /// Whether C can leave by TMA. The largest tiles need the room for a fourth stage.
    pub const fn stores_by_tma(self) -> bool {
        self.rows <= 192 && !self.is_swapped()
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
