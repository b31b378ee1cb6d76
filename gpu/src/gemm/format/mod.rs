//! Weight formats for the dequantising main loop. Each is one file, which says how it loads and how it decodes.

pub mod nvfp4;

pub use nvfp4::Nvfp4;

use crate::abi::gemm::QuantizedSlot;
use crate::tile::{Float16, InShared, Operand};

/// Which weights a warp loads: 8 rows of each slot, and 256 elements of each row.
#[derive(Clone, Copy)]
pub struct Place {
    pub group: u32,
    pub first_row: u32,
    pub k_tile: u32,
}

/// The way from a checkpoint's bytes to the left operand of an MMA.
///
/// Lane `t` of each four decodes elements `64 t..64 t + 64` of its row's K tile. `stage_a` reorders A to match.
pub trait WeightFormat {
    /// One K tile of a warp's weights in shared memory.
    type Stage: InShared;
    /// A lane's addresses in one slot.
    type Cursor;
    /// What a lane keeps in registers while it decodes a stage.
    type Decoder;

    /// Once this one of the four panels has been decoded, the stage may be refilled.
    const LAST_PANEL_THAT_READS: u32;

    /// Rows past the slot's last repeat it. Their results are not stored.
    fn cursor(weights: &QuantizedSlot, place: Place) -> Self::Cursor;

    /// Moves on to the next K tile.
    fn advance(cursor: &mut Self::Cursor);

    /// Starts this lane's copies of a K tile, for both slots.
    ///
    /// # Safety
    /// The K tile lies wholly within the weights, which are aligned as `whole_k_tiles` asks. The stage is free.
    unsafe fn load(cursors: &[Self::Cursor; 2], stage: Self::Stage);

    /// [`Self::load`] for one slot, at any alignment. What lies past `k` or past the last row is zero.
    ///
    /// # Safety
    /// `weights` describes live memory with `k` elements in a row. The stage is free.
    unsafe fn load_edge(weights: &QuantizedSlot, k: u32, place: Place, slot: u32, stage: Self::Stage);

    /// Starts on a stage that has been loaded.
    fn decoder<T: Float16>(stage: Self::Stage) -> Self::Decoder;

    /// The operand for panel `panel`, with slot 0 in its upper 8 rows and slot 1 in the lower. Panels come in order.
    fn decode<T: Float16>(decoder: &mut Self::Decoder, panel: u32) -> Operand<T, 4>;
}
