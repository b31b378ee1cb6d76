//! The scales of an FP8 A, which multiply each segment's product in f32.

use crate::abi::gemm::DequantizingParams;
use crate::gemm::format::GlobalScaleRow;
use crate::gemm::schedule::Tile;
use crate::tile::{Accumulator, lane_column};

/// If A is FP8, multiplies each token's product by its scale for the segment that starts at element `k`.
///
/// # Safety
/// Launched as planned, and `tile` exists.
#[inline(always)]
pub unsafe fn apply<const N: usize>(
    product: &mut Accumulator<N>,
    p: &DequantizingParams,
    tile: &Tile,
    k: u32,
) {
    if p.token_scales.address == 0 {
        return;
    }
    for group in 0..Accumulator::<N>::GROUPS {
        let scale = |i: u32| {
            let row = (tile.row + 8 * group as u32 + lane_column() + i).min(tile.row_end - 1);
            let address = p.token_scales.row(tile.batch, row >> p.token_coding.rows_shift);
            // SAFETY: the row is one of A's.
            unsafe { GlobalScaleRow::new(address, &p.token_coding, p.schedule.k, false) }.value(k)
        };
        let scales = [scale(0), scale(1)];
        for slot in 0..2 {
            let [first, second] = product.pair(slot, group);
            product.set_pair(slot, group, [first * scales[0], second * scales[1]]);
        }
    }
}
