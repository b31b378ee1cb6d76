//! Parameters and tiles of the dequantising kernels, and of the kernel that stages A for them.

#[cfg(any(family = "dequantizing", not(target_arch = "nvptx64")))]
pub mod kernels;

use super::{Output, QuantizedSlot, ScaleCoding, Schedule};
use crate::abi::nvfp4::Nvfp4Matrix;
use crate::abi::swizzle::PANEL_ROW_BYTES;
use crate::abi::{Bounds, Code, Divisor, Matrix, TensorMap, inbox_bytes, ring_bytes};

/// The most threads in a CTA of the kernel that stages A, and the K tiles of a row that each warp takes.
pub const STAGE_THREADS: u32 = 512;
pub const STAGE_K_TILES: u32 = 4;

coded! {
    /// How the kernel that stages A finds it.
    pub enum ActivationFormat {
        Float16,
        Nvfp4,
        Fp8,
    }
}

params! {
    pub struct DequantizingParams {
        /// The staged A, for Hopper: `[panels, staged rows, 64]`.
        pub tokens_map: TensorMap,
        pub tokens: Matrix,
        /// The scales of an FP8 A, which only the `mma.sync` kernels apply. The address is zero if there are none.
        pub token_scales: Matrix,
        pub token_coding: ScaleCoding,
        pub weights: [QuantizedSlot; 2],
        pub output: Output,
        pub schedule: Schedule,
        /// The K tiles that lie wholly within K, if values are 16-byte aligned and the scales of a run are aligned to
        /// their size; else 0.
        pub whole_k_tiles: u32,
        pub unused: u32,
    }

    /// Copies A into the order in which the dequantising main loop decodes weights, padding K with zeros.
    pub struct StageParams {
        /// Only NVFP4 has its scales here.
        pub a: Nvfp4Matrix,
        /// `[staged_rows, k_tiles * 256]`, contiguous; bf16 if A is quantised.
        pub staged: u64,
        /// If not zero, an i32 for each of the `rows`: the row of A that it is. Zeros stand for a row that A does not have.
        pub gather: u64,
        pub source_rows: u32,
        /// The elements of a lane's run of weights.
        pub run: Divisor,
        /// Whether the weights decode as pairs of elements `i` and `i + 4`.
        pub interleaves: u32,
        /// The rows that are written. Those from `rows` on are zeros.
        pub staged_rows: u32,
        pub m: Divisor,
        /// Warps for each row.
        pub row_warps: Divisor,
        pub k: u32,
        pub k_tiles: u32,
        /// `batches * m`.
        pub rows: u32,
        pub format: Code<ActivationFormat>,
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
    /// The size of a weight's code.
    pub bits: u32,
    /// Whether a stage of weights holds their scales too.
    pub has_scales_in_stage: bool,
    /// Warps that come before those that compute, and give them their registers. The first also loads the tokens.
    pub producer_warps: u32,
}

impl DequantizingTile {
    pub const WARP_COLUMNS: u32 = 8;
    /// Elements of K in a K tile.
    pub const K_TILE: u32 = 256;
    /// A word for each lane and slot.
    pub const STAGE_SCALE_BYTES: u32 = 32 * 2 * 4;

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
        assert!(
            self.producer_warps > 0 || (self.weight_stages - 1) * (4 / self.panels) >= 2,
            "weights that join the tokens' commit groups are loaded two groups before they are read"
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

    /// One K tile of a warp's weights.
    pub const fn weight_stage_bytes(self) -> u32 {
        let scales = if self.has_scales_in_stage { Self::STAGE_SCALE_BYTES } else { 0 };
        2 * Self::WARP_COLUMNS * Self::K_TILE * self.bits / 8 + scales
    }

    pub const fn weight_ring_bytes(self) -> u32 {
        self.weight_stages * self.weight_stage_bytes()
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
