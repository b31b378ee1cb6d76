//! The tiles of the attention kernels, and the shared memory that each needs.

use crate::abi::swizzle::tile_bytes;
use crate::abi::{Bounds, HOPPER_SHARED_BYTES, inbox_bytes, ring_bytes};

/// The size of a task's description in shared memory.
pub const TASK_BYTES: u32 = 48;

/// What a CTA of the Hopper kernel works on at a time: `rows` queries against `keys` keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WgmmaTile {
    /// The largest head sizes of K and of V; smaller ones are padded with zeros.
    pub head_dim: u32,
    pub value_dim: u32,
    pub rows: u32,
    pub keys: u32,
    /// Whether Q is kept in registers, which saves a third of the reads of shared memory in `Q Kᵀ`.
    pub q_in_registers: bool,
    /// Whether it takes an FP8 cache, ALiBi and spans. No tile of this kernel takes a tree mask.
    pub is_extended: bool,
}

/// The two phases of a consumer's work on a key tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Mma,
    Softmax,
}

impl WgmmaTile {
    /// Consumers hold two tasks while one ends and the next begins, and the producer runs ahead of them.
    pub const TASK_STAGES: u32 = 4;
    /// Room for the tasks and for all the mbarriers.
    const CONTROL_BYTES: u32 = 512;

    pub const fn consumers(self) -> u32 {
        self.rows / 64
    }

    /// A CTA with one consumer warpgroup shares its SM with another.
    pub const fn bounds(self) -> Bounds {
        Bounds { threads: 128 * (self.consumers() + 1), blocks: if self.consumers() == 1 { 2 } else { 1 } }
    }

    /// Whether two CTAs may form a cluster with multicast. Those that share their SM with another do not, nor those
    /// that rewrite their key tiles.
    pub const fn may_multicast(self) -> bool {
        self.bounds().blocks == 1 && !self.is_extended
    }

    /// The phase that the consumers go through in ping-pong order. It is the one that takes longer, so that one
    /// consumer's other phase is hidden under it.
    pub const fn ping_pong(self) -> Phase {
        if self.consumers() == 2 && self.head_dim <= 64 { Phase::Softmax } else { Phase::Mma }
    }

    /// Shared memory that is left for Q, K and V. The driver keeps 1 KiB for each further CTA on an SM.
    const fn room(self) -> u32 {
        (HOPPER_SHARED_BYTES + 1024) / self.bounds().blocks - 1024 - Self::CONTROL_BYTES
    }

    const fn q_bytes(self) -> u32 {
        tile_bytes(self.rows, self.head_dim)
    }

    /// The size of a tile of K and a tile of V.
    const fn stage_bytes(self) -> u32 {
        tile_bytes(self.keys, self.head_dim) + tile_bytes(self.keys, self.value_dim)
    }

    /// A second stage lets the next task's Q load early. If Q moves on to registers, one stage does that. An
    /// extended kernel has more need of another key tile.
    pub const fn q_stages(self) -> u32 {
        let two_fit = 2 * self.q_bytes() + 2 * self.stage_bytes() <= self.room();
        if two_fit && !self.q_in_registers && !self.is_extended { 2 } else { 1 }
    }

    /// Stages of K, and as many of V.
    pub const fn stages(self) -> u32 {
        let fit = (self.room() - self.q_stages() * self.q_bytes()) / self.stage_bytes();
        if fit < 4 { fit } else { 4 }
    }

    /// For K and for V, the barriers on which copies land that a producer warp goes over before the consumers get them.
    pub const fn landing_stages(self) -> [u32; 2] {
        if self.is_extended { [self.stages(); 2] } else { [0, 1] }
    }

    /// The kernel table evaluates this for each tile, so a tile that the kernel cannot run fails the build.
    pub const fn shared_bytes(self) -> u32 {
        assert!(!self.is_extended || self.head_dim == self.value_dim && self.head_dim.is_multiple_of(128));
        assert!(matches!(self.rows, 64 | 128 | 192), "one to three warpgroups have 64 rows each");
        assert!(self.keys <= 256, "each lane of the producer looks up one box of at least 8 keys");
        assert!(self.stages() >= 2, "one K and one V are read while the next ones load");
        let [landing_keys, landing_values] = self.landing_stages();
        let barriers = ring_bytes(
            landing_keys + landing_values + Self::TASK_STAGES + self.q_stages() + 2 * self.stages(),
        );
        assert!(Self::TASK_STAGES * TASK_BYTES + barriers <= Self::CONTROL_BYTES);
        self.q_stages() * self.q_bytes() + self.stages() * self.stage_bytes() + Self::CONTROL_BYTES
    }
}

/// The calls that a tile of the `mma.sync` kernel serves. All but `Plain` take the extensions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MmaKind {
    Plain,
    /// Any cache. It widens FP8 in shared memory.
    Extended,
    /// The same, where V is the first columns of K, and is not loaded again.
    Latent,
    /// Only an FP8 cache, which it widens in registers.
    Fp8,
}

/// What a CTA of the `mma.sync` kernel works on at a time, and each warp's share of it. Warps that have the same rows
/// divide the keys, and combine their partial results at the end. If V is wide, they divide its columns instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MmaTile {
    pub kind: MmaKind,
    /// The largest head size; smaller ones are padded with zeros.
    pub head_dim: u32,
    pub rows: u32,
    pub keys: u32,
    pub warp_rows: u32,
    pub warp_keys: u32,
    pub stages: u32,
}

impl MmaTile {
    /// The most columns of the output that a warp has registers for.
    const MOST_WARP_COLUMNS: u32 = 256;

    pub const fn is_extended(self) -> bool {
        !matches!(self.kind, MmaKind::Plain)
    }

    /// Whether its stages hold FP8 codes as they are.
    pub const fn keeps_codes(self) -> bool {
        matches!(self.kind, MmaKind::Fp8)
    }

    /// The largest head size of V.
    pub const fn v_head_dim(self) -> u32 {
        if self.head_dim > 512 { 512 } else { self.head_dim }
    }

    /// Where V starts in a row of a stage.
    pub const fn v_column(self) -> u32 {
        if matches!(self.kind, MmaKind::Latent) { 0 } else { self.head_dim }
    }

    /// A row of a stage holds a key, and then its value unless that is part of the key.
    pub const fn stage_columns(self) -> u32 {
        if matches!(self.kind, MmaKind::Latent) { self.head_dim } else { 2 * self.head_dim }
    }

    /// The warps that divide V's columns among them. Each computes the same scores.
    pub const fn column_warps(self) -> u32 {
        self.v_head_dim().div_ceil(Self::MOST_WARP_COLUMNS)
    }

    pub const fn warp_columns(self) -> u32 {
        self.v_head_dim() / self.column_warps()
    }

    /// The warps that divide a key tile among them.
    pub const fn key_warps(self) -> u32 {
        self.keys / self.warp_keys
    }

    pub const fn warps(self) -> u32 {
        self.rows / self.warp_rows * self.key_warps() * self.column_warps()
    }

    pub const fn bounds(self) -> Bounds {
        Bounds { threads: 32 * self.warps(), blocks: 1 }
    }

    /// The rows that the CTA copies at once, with eight threads for each.
    pub const fn rows_per_pass(self) -> u32 {
        self.bounds().threads / 8
    }

    /// The passes that a key tile takes.
    pub const fn passes(self) -> u32 {
        self.keys / self.rows_per_pass()
    }

    /// The row of the query tile that a thread copies in a pass.
    pub const fn query_row_of(self, pass: u32, thread: u32) -> u32 {
        pass * self.rows_per_pass() + thread / 8
    }

    /// Whether each key is copied by the one warp that reads it, so that the warps need not keep in step. That pays in a CTA
    /// that has its SM to itself. Two CTAs of four warps already overlap each other's copies and MMAs.
    pub const fn warps_own_keys(self) -> bool {
        self.key_warps() == self.warps() && self.warps() > 4
    }

    /// How far apart a thread's rows of a key tile are.
    pub const fn key_row_step(self) -> u32 {
        if self.warps_own_keys() { 32 / 8 } else { self.rows_per_pass() }
    }

    /// The row of a key tile that a thread copies in a pass.
    pub const fn key_row_of(self, pass: u32, thread: u32) -> u32 {
        let first =
            if self.warps_own_keys() { thread / 32 * self.warp_keys + thread % 32 / 8 } else { thread / 8 };
        first + pass * self.key_row_step()
    }

    pub const fn stage_bytes(self) -> u32 {
        tile_bytes(self.keys, self.stage_columns()) / if self.keeps_codes() { 2 } else { 1 }
    }

    /// Whether a warp has registers for its rows of Q beside its accumulators. Q then needs no shared memory of its
    /// own: it passes through the stage that is filled last.
    pub const fn q_in_registers(self) -> bool {
        self.warp_rows * (3 * self.head_dim / 2 + self.warp_keys) / 32 <= 176
    }

    /// Whether page ids are looked up one key tile early. Tall tiles have no registers for that, and no need of it.
    pub const fn looks_ahead(self) -> bool {
        self.rows <= 32
    }

    /// Shared memory for Q, K and V. Partial results reuse it after the main loop.
    pub const fn operand_bytes(self) -> u32 {
        let q_bytes = if self.q_in_registers() { 0 } else { tile_bytes(self.rows, self.head_dim) };
        self.stages * self.stage_bytes() + q_bytes
    }

    /// One row of a warp's partial result: the f32 output, then each of four lanes' copy of the softmax's statistics.
    pub const fn partial_row_bytes(head_dim: u32) -> u32 {
        4 * head_dim + 32
    }

    const fn warp_partial_bytes(self) -> u32 {
        self.key_warps() * self.rows * Self::partial_row_bytes(self.head_dim)
    }

    /// The pieces in which a whole tile's output is exchanged: four columns for each lane of a warp.
    pub const fn pieces(self) -> u32 {
        self.rows * self.head_dim / 128
    }

    /// Whether the CTAs of a Hopper cluster can divide the keys too, which takes room for each other's partial results.
    pub const fn may_split_in_cluster(self) -> bool {
        self.key_warps() > 1
            && self.warp_partial_bytes() + inbox_bytes(self.pieces(), 1024) <= self.operand_bytes()
    }

    /// The kernel table evaluates this for each tile, so a tile that the kernel cannot run fails the build.
    pub const fn shared_bytes(self) -> u32 {
        let pass = self.rows_per_pass();
        assert!(self.passes() <= 8, "each of a row's threads locates one pass");
        assert!(pass.is_multiple_of(8), "a pass covers whole repeats of the swizzle");
        assert!((self.rows < pass || self.rows.is_multiple_of(pass)) && self.keys.is_multiple_of(pass));
        assert!(
            !self.q_in_registers() || tile_bytes(self.rows, self.head_dim) <= self.stage_bytes(),
            "Q must fit a stage"
        );
        assert!(self.key_warps() == 1 || self.column_warps() == 1);
        assert!(
            self.warp_rows == 16 || self.bounds().threads <= 256,
            "the key loader gives its thread index to `zero_varying_with`"
        );
        assert!(!self.is_extended() || self.warp_rows == 16, "a lane keeps the masks of two rows");
        assert!(
            !self.keeps_codes() || (self.q_in_registers() && self.key_warps() > 1),
            "both undo an order of columns"
        );
        assert!(self.key_warps() == 1 || self.warp_rows == 16, "warps combine one fragment of rows");
        assert!(self.key_warps() == 1 || self.warp_partial_bytes() <= self.operand_bytes());
        self.operand_bytes() + TASK_BYTES
    }
}
