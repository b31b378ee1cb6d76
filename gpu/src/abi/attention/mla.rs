//! The tile of the MLA kernel, and the shared memory that it needs.

use super::TASK_BYTES;
use crate::abi::swizzle::{PANEL_COLUMNS, tile_bytes};
use crate::abi::{Bounds, ring_bytes};

/// What a CTA of the MLA kernel works on at a time. A key is a latent vector, which is also its value, and then one panel
/// of further columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MlaTile {
    /// The largest head size of V. Smaller ones are padded.
    pub value_dim: u32,
}

impl MlaTile {
    pub const ROWS: u32 = 64;
    pub const KEYS: u32 = PANEL_COLUMNS;
    pub const STAGES: u32 = 3;
    /// The columns of Q for which the registers have no room. ptxas lets wgmma use all but 26 of a thread's 184, and the
    /// scores take 32.
    pub const SHARED_QUERY_COLUMNS: u32 = 80;

    /// The largest head size of Q and K. Smaller ones are padded with zeros.
    pub const fn head_dim(self) -> u32 {
        self.value_dim + PANEL_COLUMNS
    }

    /// A warpgroup for the scores, and one for each half of the output.
    pub const fn bounds(self) -> Bounds {
        Bounds { threads: 3 * 128, blocks: 1 }
    }

    /// The stages, the end of Q, a note of 8 bytes for each row, the task, and the barriers of the notes and the ring.
    pub const fn shared_bytes(self) -> u32 {
        let (stages, row) =
            (Self::STAGES * tile_bytes(Self::KEYS, self.head_dim()), 2 * Self::SHARED_QUERY_COLUMNS + 8);
        stages + Self::ROWS * row + TASK_BYTES + 16 + ring_bytes(Self::STAGES)
    }
}
