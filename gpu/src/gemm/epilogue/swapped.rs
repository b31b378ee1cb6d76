//! The gated epilogue for a warp that has 16 columns of C as the rows of its accumulators, one for each slot.
//!
//! A lane has two columns, 8 apart, for pairs of tokens. It trades one column with its neighbour's other, and then has
//! two adjacent ones, which it stores as a word for each token.

use super::{Column, Epilogue};
use crate::abi::gemm::EpilogueKind;
use crate::ptx::global;
use crate::ptx::math::prmt;
use crate::tile::compiler::keep_polarity;
use crate::tile::{Accumulator, Float16, Warp, lane_column, lane_row, pack};

/// A warp's 16 columns of a tile.
#[derive(Clone, Copy)]
pub struct SwappedColumns<'a> {
    epilogue: Epilogue<'a>,
    warp: Warp,
    /// The row of C that the first token is. It may come before the tile's own rows.
    row: u32,
    column: u32,
}

impl<'a> SwappedColumns<'a> {
    /// The tokens from C's row `row` on, and the columns from `offset` within the tile on.
    ///
    /// # Safety
    /// As far as the tile owns them, they are this warp's alone, and no token comes after the tile's last row. The GEMM is
    /// gated. C has the operands' type, its pairs of columns are aligned words, and its row stride is below 2^32.
    #[inline(always)]
    pub unsafe fn new(epilogue: Epilogue<'a>, warp: Warp, row: u32, offset: u32) -> Self {
        Self { epilogue, warp, row, column: epilogue.tile.column + offset }
    }

    /// Applies the gate, and stores C.
    #[inline(always)]
    pub fn store<T: Float16, const W: usize>(&self, accumulators: &[Accumulator<W>; 2]) {
        let Epilogue { output, tile, factors, .. } = self.epilogue;
        if !keep_polarity(!output.kind.is(EpilogueKind::Silu)) {
            return self.store_results::<T, W>(
                accumulators,
                #[inline(always)]
                |_, [gate, up]| factors.silu(gate, up),
            );
        }
        let column = #[inline(always)]
        |lower: u32| {
            // SAFETY: launched as planned, and the tile exists.
            unsafe {
                Column::new(output, factors, [tile.batch, tile.group], self.column + lane_row() + 8 * lower)
            }
        };
        let columns = [column(0), column(1)];
        self.store_results::<T, W>(
            accumulators,
            #[inline(always)]
            |lower, products| columns[lower].gated(products),
        );
    }

    /// `result` is given which of this lane's two columns it is for.
    #[inline(always)]
    fn store_results<T: Float16, const W: usize>(
        &self,
        [gate, up]: &[Accumulator<W>; 2],
        result: impl Fn(usize, [f32; 2]) -> f32,
    ) {
        let Epilogue { output, tile, .. } = self.epilogue;
        let (keeps_lower, row) = (lane_row() % 2 == 1, self.row + lane_column());
        let column = self.column + lane_row() + if keeps_lower { 7 } else { 0 };
        let address = global::base(output.c.row(tile.batch, row) + 2 * column as u64);
        let first_stored = if column < output.n { tile.row.saturating_sub(row) } else { u32::MAX };
        let selectors = if keeps_lower { [0x1054, 0x3276] } else { [0x5410, 0x7632] };
        for group in 0..Accumulator::<W>::GROUPS {
            let pair = #[inline(always)]
            |lower: usize| {
                let (gate, up) = (gate.pair(lower, group), up.pair(lower, group));
                pack(T::DTYPE, result(lower, [gate[0], up[0]]), result(lower, [gate[1], up[1]]))
            };
            let (upper, lower) = (pair(0), pair(1));
            let (kept, sent) = if keeps_lower { (lower, upper) } else { (upper, lower) };
            let received = self.warp.shuffle_xor(sent, 4);
            for i in 0..2 {
                let down = (8 * group + i) as u32;
                let address = global::indexed(address, down, output.c.row_stride as u32);
                // SAFETY: the pair is aligned and in C, and is this lane's alone.
                unsafe {
                    global::st_u32_if(address, prmt(kept, received, selectors[i]), down >= first_stored)
                };
            }
        }
    }
}
