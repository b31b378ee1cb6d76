//! Tiles and shared-memory layouts of the attention kernels.

use crate::abi::swizzle::tile_bytes;
use crate::abi::{Bounds, HOPPER_SHARED_BYTES, inbox_bytes, ring_bytes};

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

/// Consumers take turns at the longer half of their work, so that one's falls under another's other half.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turns {
    None,
    Products,
    Softmax,
}

impl WgmmaTile {
    /// Consumers hold two tasks at the seam between tiles, and the producer runs ahead.
    pub const TASK_SLOTS: u32 = 4;
    /// The tasks, then the barriers.
    const CONTROL_BYTES: u32 = 512;

    pub const fn new(head_dim: u32, rows: u32, keys: u32, q_in_registers: bool) -> Self {
        assert!(matches!(rows, 64 | 128 | 192), "one to three warpgroups have 64 rows each");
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

    /// A block with one consumer shares its SM with another.
    pub const fn bounds(self) -> Bounds {
        Bounds { threads: 128 * (self.consumers() + 1), blocks: if self.consumers() == 1 { 2 } else { 1 } }
    }

    /// Whether two blocks may share their loads. Not if they share an SM with others.
    pub const fn may_pair(self) -> bool {
        self.bounds().blocks == 1
    }

    /// What the consumers take turns at.
    pub const fn turns(self) -> Turns {
        match self.consumers() {
            1 => Turns::None,
            2 if self.head_dim <= 64 => Turns::Softmax,
            _ => Turns::Products,
        }
    }

    /// Shared memory for tiles. The driver keeps 1 KiB for each further block.
    const fn room(self) -> u32 {
        (HOPPER_SHARED_BYTES + 1024) / self.bounds().blocks - 1024 - Self::CONTROL_BYTES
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
        let room = 2 * self.q_bytes() + 4 * self.stage_bytes() <= self.room();
        if room && !self.q_in_registers { 2 } else { 1 }
    }

    pub const fn stage_offset(self) -> u32 {
        self.q_stages() * self.q_bytes()
    }

    /// Stages of K, and as many of V.
    pub const fn stages(self) -> u32 {
        let fit = (self.room() - self.stage_offset()) / self.stage_bytes();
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
        assert!(tile.key_warps() == 1 || tile.inbox_offset() <= tile.work_offset());
        tile
    }

    pub const fn key_warps(self) -> u32 {
        self.keys / self.warp_keys
    }

    pub const fn warps(self) -> u32 {
        self.rows / self.warp_rows * self.key_warps()
    }

    pub const fn bounds(self) -> Bounds {
        Bounds { threads: 32 * self.warps(), blocks: 1 }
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

    /// A row's sums and each of its four lanes' copy of its statistics, when a warp hands them on.
    pub const fn result_row_bytes(self) -> u32 {
        4 * self.head_dim + 32
    }

    /// Other blocks' results arrive behind the warps'.
    pub const fn inbox_offset(self) -> u32 {
        self.key_warps() * self.rows * self.result_row_bytes()
    }

    /// Whether the blocks of a Hopper cluster can divide the keys too.
    pub const fn clusters(self) -> bool {
        let inbox = inbox_bytes(self.rows * self.head_dim / 128, 1024);
        self.key_warps() > 1 && self.inbox_offset() + inbox <= self.work_offset()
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
