//! Parameters, tiles and shared-memory layouts of the dual GEMM kernels.

pub mod kernels;

use super::nvfp4::Nvfp4Matrix;
use super::swizzle::{PANEL_COLUMNS, PANEL_ROW_BYTES};
use super::{Bounds, Divisor, HOPPER_SHARED_BYTES, Matrix, TensorMap, inbox_bytes, ring_bytes};

/// Elements of K in one stage of the 16-bit kernels.
pub const STEP: u32 = PANEL_COLUMNS;
/// Threads in a block of the kernel that finishes a split sum.
pub const FINISH_THREADS: u32 = 256;
/// The most threads in a block of the kernel that stages activations, and the steps of a row that each warp takes.
pub const STAGE_THREADS: u32 = 512;
pub const STAGE_STEPS: u32 = 4;

params! {
    /// An f32 on the device that multiplies or divides a product.
    pub struct Term {
        /// Zero if there is none.
        pub address: u64,
        /// Bytes from one group's value to the next.
        pub stride: u64,
        pub divides: u64,
    }

    /// All that scales one product: alpha and the global scales.
    pub struct Factor {
        pub terms: [Term; 3],
        pub number: f32,
        /// Whether any term is present.
        pub on_device: u32,
    }

    /// Where sums go.
    pub struct Output {
        pub c: Matrix,
        pub gate: Factor,
        pub up: Factor,
        /// With K split: f32 pairs of gate and up, `[splits, batches * m, n]`, its rows 16-byte aligned.
        pub partials: Matrix,
        /// C's `Dtype`.
        pub dtype: u32,
        pub unused: u32,
    }

    /// How the problem is cut into tiles. Tiles run down bands of rows, so that those in flight share
    /// their operands in L2.
    pub struct Schedule {
        /// The groups' row offsets, or zero.
        pub offsets: u64,
        pub status: u64,
        pub m: u32,
        pub n: u32,
        pub k: u32,
        /// Batches, or groups.
        pub batches: u32,
        pub tile_rows: Divisor,
        pub tile_columns: u32,
        pub column_tiles: u32,
        /// Steps of K in all, and in each part.
        pub steps: u32,
        pub split_steps: u32,
        pub splits: Divisor,
        pub batch_tiles: Divisor,
        pub band_tiles: Divisor,
        /// Row tiles in a band, in the last band, and the number of bands before that.
        pub band: Divisor,
        pub last_band: Divisor,
        pub full_bands: u32,
        pub unused: u32,
    }

    pub struct WgmmaParams {
        /// Each is `[batches, rows, columns]`.
        pub a: TensorMap,
        pub gate: TensorMap,
        pub up: TensorMap,
        pub c: TensorMap,
        pub output: Output,
        pub schedule: Schedule,
        /// Whether `c` is set.
        pub store_by_tma: u32,
        /// Rows of A that a tile loads: the tile's, or about all there are. TMA is three times slower to fill a
        /// row with zeros than to load it.
        pub a_rows: u32,
    }

    pub struct MmaParams {
        pub a: Matrix,
        pub gate: Matrix,
        pub up: Matrix,
        pub output: Output,
        pub schedule: Schedule,
    }

    pub struct Nvfp4Params {
        /// The staged activations, for Hopper: `[panels, batches * m, 64]`.
        pub tokens_map: TensorMap,
        pub tokens: Matrix,
        pub gate: Nvfp4Matrix,
        pub up: Nvfp4Matrix,
        pub output: Output,
        pub schedule: Schedule,
        /// The steps that lie within K, if values are 16-byte aligned and scales 4-byte aligned; else 0.
        pub whole_steps: u32,
        pub unused: u32,
    }

    /// Copies A into the order in which the NVFP4 kernel decodes weights, padding K with zeros.
    pub struct StageParams {
        /// With no scales, its values are 16-bit.
        pub a: Nvfp4Matrix,
        /// `[batches * m, steps * 256]`, contiguous; bf16 if A is NVFP4.
        pub staged: u64,
        pub m: Divisor,
        /// Warps for each row.
        pub row_warps: Divisor,
        pub k: u32,
        pub steps: u32,
        /// `batches * m`.
        pub rows: u32,
        pub unused: u32,
    }

    /// Adds up the parts of a split sum and applies the gate.
    pub struct FinishParams {
        pub output: Output,
        pub m: Divisor,
        pub n: Divisor,
        pub splits: u32,
        /// `batches * m * n`.
        pub elements: u32,
    }
}

/// The tile of C that a block of the Hopper kernel computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WgmmaTile {
    pub rows: u32,
    pub columns: u32,
    /// Whether two consumers take whole tiles in turn, so that one's epilogue runs under the other's products.
    pub in_turns: bool,
}

impl WgmmaTile {
    pub const fn new(rows: u32, columns: u32) -> Self {
        assert!(rows.is_multiple_of(64), "a warpgroup computes 64 rows");
        assert!(
            columns.is_multiple_of(16) && columns <= 128,
            "gate and up share a wgmma of at most 256 columns"
        );
        assert!(rows <= 128 || columns <= 96, "three consumers have 152 registers each");
        assert!(rows <= 192 || (rows == 320 && columns <= 48), "five consumers have 88 registers each");
        Self { rows, columns, in_turns: false }
    }

    /// For an A that has at least a tile's rows.
    pub const fn in_turns(self) -> Self {
        assert!(self.rows == 128 && self.columns <= 96, "a consumer holds all of a tile's sums");
        Self { in_turns: true, ..self }
    }

    /// A consumer's products of 64 rows in each step.
    pub const fn products(self) -> u32 {
        if self.in_turns { self.rows / 64 } else { 1 }
    }

    pub const fn consumers(self) -> u32 {
        self.rows / 64
    }

    pub const fn bounds(self) -> Bounds {
        Bounds { threads: 128 * (self.consumers() + 1), blocks: 1 }
    }

    /// A's rows, then the gate's, then up's.
    pub const fn stage_bytes(self) -> u32 {
        (self.rows + 2 * self.columns) * PANEL_ROW_BYTES
    }

    /// The boxes in which A's rows are loaded. One has at most 256.
    pub const fn a_boxes(self) -> u32 {
        self.rows.div_ceil(256)
    }

    /// Whether C can leave by TMA. The tallest tile needs the room for a fourth stage.
    pub const fn stores_by_tma(self) -> bool {
        self.rows <= 192
    }

    /// C waits here for its TMA store.
    pub const fn output_bytes(self) -> u32 {
        if self.stores_by_tma() { self.rows * self.columns * 2 } else { 0 }
    }

    /// Columns in one TMA store: the widest swizzle that divides the tile.
    pub const fn store_columns(self) -> u32 {
        1 << (self.columns | PANEL_COLUMNS).trailing_zeros()
    }

    /// As many as fit.
    pub const fn stages(self) -> u32 {
        (HOPPER_SHARED_BYTES - self.output_bytes()) / (self.stage_bytes() + ring_bytes(1))
    }

    pub const fn output_offset(self) -> u32 {
        self.stages() * self.stage_bytes()
    }

    pub const fn barrier_offset(self) -> u32 {
        self.output_offset() + self.output_bytes()
    }

    pub const fn shared_bytes(self) -> u32 {
        self.barrier_offset() + ring_bytes(self.stages())
    }
}

/// The tile of C that a block of the `mma.sync` kernel computes, and each warp's part of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MmaTile {
    pub rows: u32,
    pub columns: u32,
    pub warp_rows: u32,
    pub warp_columns: u32,
    pub stages: u32,
}

impl MmaTile {
    pub const fn new(block: [u32; 2], warp: [u32; 2], stages: u32) -> Self {
        assert!(warp[0].is_multiple_of(16) && warp[1].is_multiple_of(16), "ldmatrix loads 16 x 16");
        assert!(stages >= 3, "one stage is read, one is awaited and one is refilled");
        Self { rows: block[0], columns: block[1], warp_rows: warp[0], warp_columns: warp[1], stages }
    }

    pub const fn bounds(self) -> Bounds {
        Bounds { threads: 32 * (self.rows / self.warp_rows) * (self.columns / self.warp_columns), blocks: 1 }
    }

    pub const fn stage_bytes(self) -> u32 {
        (self.rows + 2 * self.columns) * PANEL_ROW_BYTES
    }

    pub const fn shared_bytes(self) -> u32 {
        self.stages * self.stage_bytes()
    }
}

/// The NVFP4 kernel's tile. Each warp computes [`Self::WARP_COLUMNS`] columns of C for `tokens` rows;
/// the launch chooses how many warps there are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Nvfp4Tile {
    pub tokens: u32,
    pub max_warps: u32,
    /// Panels of 64 along K in a stage of tokens.
    pub panels: u32,
    pub token_stages: u32,
    /// Few. Deeper rings are slower, and take their memory from L1, which caches the scales.
    pub weight_stages: u32,
    /// Warps that come before those, to give them their registers. The first also loads the tokens.
    pub producers: u32,
}

impl Nvfp4Tile {
    pub const WARP_COLUMNS: u32 = 8;
    /// One step of a warp's weights: the values of 8 gate and 8 up rows, then their scales.
    pub const WEIGHT_VALUE_BYTES: u32 = 16 * PANEL_ROW_BYTES;
    pub const WEIGHT_STAGE_BYTES: u32 = Self::WEIGHT_VALUE_BYTES + 16 * 16;

    pub const fn new(
        tokens: u32,
        max_warps: u32,
        panels: u32,
        token_stages: u32,
        weight_stages: u32,
    ) -> Self {
        assert!(4u32.is_multiple_of(panels), "a step of weights spans four panels");
        assert!(token_stages >= 3 && weight_stages >= 2, "loads run ahead of the stages still being read");
        assert!(16 * tokens + 96 <= weight_stages * Self::WEIGHT_STAGE_BYTES, "C leaves through the ring");
        Self { tokens, max_warps, panels, token_stages, weight_stages, producers: 0 }
    }

    /// For Hopper. The parts of a split sum arrive in the stages of tokens, a warpgroup's 16 tokens to a piece.
    pub const fn with_producer(self) -> Self {
        assert!(inbox_bytes(self.max_warps / 4 * self.tokens / 16, 4096) <= self.barrier_offset());
        Self { producers: 4, ..self }
    }

    /// The threads of a block in which `warps` compute.
    pub const fn threads(self, warps: u32) -> u32 {
        32 * (warps + self.producers)
    }

    pub const fn bounds(self) -> Bounds {
        Bounds { threads: self.threads(self.max_warps), blocks: 1 }
    }

    pub const fn token_stage_bytes(self) -> u32 {
        self.tokens * self.panels * PANEL_ROW_BYTES
    }

    pub const fn barrier_offset(self) -> u32 {
        self.token_stages * self.token_stage_bytes()
    }

    /// Where a warp's columns of C wait for their store: in its ring, clear of its neighbours' banks.
    pub const fn output_offset(self, warp: u32) -> u32 {
        self.weight_offset(warp) + warp % 4 * 32
    }

    /// Where the weights of warp `warp` start.
    pub const fn weight_offset(self, warp: u32) -> u32 {
        self.barrier_offset()
            + ring_bytes(self.token_stages).next_multiple_of(128)
            + warp * self.weight_stages * Self::WEIGHT_STAGE_BYTES
    }

    pub const fn shared_bytes_for(self, warps: u32) -> u32 {
        self.weight_offset(warps)
    }

    pub const fn shared_bytes(self) -> u32 {
        self.shared_bytes_for(self.max_warps)
    }
}
