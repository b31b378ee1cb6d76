//! Tiles and shared-memory layouts of the attention kernels.

use crate::abi::swizzle::tile_bytes;
use crate::abi::{Bounds, HOPPER_SHARED_BYTES, ring_bytes};

/// A piece of work in shared memory.
pub const WORK_BYTES: u32 = 48;

/// What a block of the Hopper kernel works on at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WgmmaTile {
    /// The largest head size; smaller ones are padded with zeros.
    pub head_dim: u32,
    pub rows: u32,
    pub keys: u32,
    /// Whether Q is kept in registers, which spares shared memory a third of the first product's reads.
    pub q_in_registers: bool,
}

impl WgmmaTile {
    /// Consumers hold two tasks at the seam between tiles, and the producer runs ahead.
    pub const TASK_SLOTS: u32 = 4;
    /// The tasks, then the barriers.
    const CONTROL_BYTES: u32 = 512;

    pub const fn new(head_dim: u32, rows: u32, keys: u32, q_in_registers: bool) -> Self {
        assert!(rows == 128 || rows == 192, "two or three warpgroups of 64 rows take turns");
        assert!(keys <= 256, "each lane of the producer finds one piece of at least 8 keys");
        let tile = Self { head_dim, rows, keys, q_in_registers };
        assert!(tile.stages() >= 2, "one K and one V are read while the next ones load");
        let barriers = ring_bytes(1 + Self::TASK_SLOTS + tile.q_stages() + 2 * tile.stages());
        assert!(tile.barrier_offset() + barriers <= tile.shared_bytes());
        tile
    }

    pub const fn consumers(self) -> u32 {
        self.rows / 64
    }

    pub const fn bounds(self) -> Bounds {
        Bounds { threads: 128 * (self.consumers() + 1), blocks: 1 }
    }

    pub const fn q_bytes(self) -> u32 {
        tile_bytes(self.rows, self.head_dim)
    }

    /// A stage holds a block of K or a block of V.
    pub const fn stage_bytes(self) -> u32 {
        tile_bytes(self.keys, self.head_dim)
    }

    /// The next tile's Q loads early if this one's has left for registers, or if there is room for two.
    pub const fn q_stages(self) -> u32 {
        let room = 2 * self.q_bytes() + 4 * self.stage_bytes() + Self::CONTROL_BYTES <= HOPPER_SHARED_BYTES;
        if room && !self.q_in_registers { 2 } else { 1 }
    }

    pub const fn stage_offset(self) -> u32 {
        self.q_stages() * self.q_bytes()
    }

    /// Stages of K, and as many of V.
    pub const fn stages(self) -> u32 {
        let fit = (HOPPER_SHARED_BYTES - Self::CONTROL_BYTES - self.stage_offset()) / self.stage_bytes();
        if fit < 8 { fit / 2 } else { 4 }
    }

    pub const fn task_offset(self) -> u32 {
        self.stage_offset() + 2 * self.stages() * self.stage_bytes()
    }

    pub const fn barrier_offset(self) -> u32 {
        self.task_offset() + Self::TASK_SLOTS * WORK_BYTES
    }

    pub const fn shared_bytes(self) -> u32 {
        self.task_offset() + Self::CONTROL_BYTES
    }
}

/// What a block of the `mma.sync` kernel works on at a time, and each warp's part of it. Warps that have
/// the same rows divide the keys, and combine their results at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MmaTile {
    pub head_dim: u32,
    pub rows: u32,
    pub keys: u32,
    pub warp_rows: u32,
    pub warp_keys: u32,
    pub stages: u32,
}

impl MmaTile {
    pub const fn new(head_dim: u32, block: [u32; 2], warp: [u32; 2], stages: u32) -> Self {
        let tile =
            Self { head_dim, rows: block[0], keys: block[1], warp_rows: warp[0], warp_keys: warp[1], stages };
        let rows_at_once = tile.bounds().threads / 8;
        assert!(rows_at_once.is_multiple_of(8), "a thread's rows must share their swizzle");
        assert!(
            (tile.rows < rows_at_once || tile.rows.is_multiple_of(rows_at_once))
                && tile.keys.is_multiple_of(rows_at_once)
        );
        assert!(tile.key_warps() == 1 || tile.warp_rows == 16, "warps combine one block of rows");
        assert!(
            tile.key_warps() == 1 || tile.bounds().threads / 32 * tile.result_bytes() <= tile.work_offset()
        );
        tile
    }

    pub const fn key_warps(self) -> u32 {
        self.keys / self.warp_keys
    }

    pub const fn bounds(self) -> Bounds {
        Bounds { threads: 32 * self.rows / self.warp_rows * self.key_warps(), blocks: 1 }
    }

    /// A stage holds a block of K, then one of V.
    pub const fn stage_bytes(self) -> u32 {
        2 * tile_bytes(self.keys, self.head_dim)
    }

    /// Whether a warp has room for its rows of Q beside its sums.
    pub const fn q_in_registers(self) -> bool {
        self.warp_rows * (3 * self.head_dim / 2 + self.warp_keys) / 32 <= 176
    }

    /// Whether pages are looked up a block early. Tall tiles have no registers for it, and no need.
    pub const fn looks_ahead(self) -> bool {
        self.rows <= 32
    }

    /// On its way to registers, Q borrows the stage that is filled last.
    pub const fn q_offset(self) -> u32 {
        (self.stages - self.q_in_registers() as u32) * self.stage_bytes()
    }

    /// A warp's sums and row statistics, when it hands them to another.
    pub const fn result_bytes(self) -> u32 {
        16 * self.head_dim * 4 + 32 * 16
    }

    pub const fn shared_bytes(self) -> u32 {
        self.work_offset() + WORK_BYTES
    }

    pub const fn work_offset(self) -> u32 {
        let (ring, q) =
            (self.stages * self.stage_bytes(), self.q_offset() + tile_bytes(self.rows, self.head_dim));
        if q > ring { q } else { ring }
    }
}
