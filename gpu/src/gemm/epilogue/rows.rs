//! The epilogue for a warp whose accumulators' rows are rows of C.

use super::{Epilogue, gated, results, store_elements};
use crate::abi::gemm::EpilogueKind;
use crate::abi::{Dtype, Matrix};
use crate::ptx::global;
use crate::ptx::math::fma;
use crate::ptx::warp::lane_id_here;
use crate::tile::compiler::rolled;
use crate::tile::{Accumulator, Warp, chunk_column, chunk_row, float, lane_column, lane_row, unpack};

/// A warp's 16 rows and `16 * W` columns of a tile.
#[derive(Clone, Copy)]
pub struct WarpRows<'a, const W: usize> {
    epilogue: Epilogue<'a>,
    warp: Warp,
    row: u32,
    column: u32,
}

/// This lane's first pair in one of its two rows of a matrix with C's shape.
#[derive(Clone, Copy)]
struct LaneRow {
    address: u64,
    /// How many columns exist from there. There are none in a row that the tile does not own.
    columns: u32,
}

impl<'a, const W: usize> WarpRows<'a, W> {
    /// The rows from C's row `row` on, and the columns from `offset` within the tile on.
    ///
    /// # Safety
    /// As far as the tile owns them, they are this warp's alone. Earlier launches have ended.
    #[inline(always)]
    pub unsafe fn new(epilogue: Epilogue<'a>, warp: Warp, row: u32, offset: u32) -> Self {
        Self { epilogue, warp, row, column: epilogue.tile.column + offset }
    }

    /// Whether the tile owns all 16 rows.
    #[inline(always)]
    pub fn owns_all(&self) -> bool {
        self.row >= self.epilogue.tile.row && self.row + 16 <= self.epilogue.tile.row_end
    }

    /// Asks L2 for the residual, so that the epilogue does not wait for memory. Half of the warp takes each slot.
    #[inline(always)]
    pub fn prefetch_residual(&self) {
        let (output, tile) = (self.epilogue.output, self.epilogue.tile);
        if output.residual.address != 0 {
            let (lane, bytes) = (lane_id_here(), output.residual_type.get().bytes());
            let (row, first) = (self.row + lane % 16, self.column + lane / 16 * output.slot_distance);
            for line in rolled(0..(16 * W as u32).div_ceil(64)) {
                let column = first + 64 * line;
                if tile.owns_row(row) & (column < output.n) {
                    // SAFETY: the element is in the residual.
                    unsafe {
                        global::prefetch(output.residual.row(tile.batch, row) + column as u64 * bytes as u64)
                    };
                }
            }
        }
    }

    /// Stores both slots' accumulators, as C or as the partial results of a split K.
    #[inline(always)]
    pub fn store(&self, accumulators: [Accumulator<W>; 2]) {
        self.store_with(accumulators, |_, _| false);
    }

    /// [`Self::store`], but packed 16-bit results are first offered to `try_store`, with their corner in C as column,
    /// row and batch. It says whether it has stored them.
    #[inline(always)]
    pub fn store_with(
        &self,
        accumulators: [Accumulator<W>; 2],
        try_store: impl Fn([u32; 3], [[u32; 4]; W]) -> bool,
    ) {
        let output = self.epilogue.output;
        if self.epilogue.schedule.splits.get() > 1 {
            return self.store_partial(&accumulators);
        }
        let [mut values, second] = self.apply(accumulators);
        let (mut column, mut left) = (self.column, results(output));
        loop {
            if output.residual.address != 0 {
                self.add_residual(column, &mut values);
            }
            if let Some(dtype) = output.c_type.get().narrow() {
                let fragments = values.packed(dtype);
                if !try_store([column, self.row, self.epilogue.tile.batch], fragments) {
                    self.store_packed(column, fragments);
                }
            } else {
                self.store_f32(column, &values);
            }
            // A count that the compiler cannot see through keeps this loop rolled, and its code half as long.
            left = crate::tile::compiler::as_written(left - 1);
            if left == 0 {
                break;
            }
            (values, column) = (second, column + output.slot_distance);
        }
    }

    /// The results, before their residual. A gated GEMM has only the first.
    #[inline(always)]
    fn apply(&self, [mut first, mut second]: [Accumulator<W>; 2]) -> [Accumulator<W>; 2] {
        let Epilogue { output, factors, .. } = self.epilogue;
        if output.kind.is(EpilogueKind::Silu) {
            return [first.zip(&second, |gate, up| factors.silu(gate, up)), second];
        }
        self.scale_and_add_bias(0, &mut first);
        self.scale_and_add_bias(1, &mut second);
        if output.kind.is(EpilogueKind::Gated) {
            first = first.zip(&second, |gate, up| gated(&output.activation, gate, up));
        }
        [first, second]
    }

    /// The lanes load the biases of 32 columns at a time, and each then fetches its own by shuffles.
    #[inline(always)]
    fn scale_and_add_bias(&self, slot: usize, values: &mut Accumulator<W>) {
        let Epilogue { output, tile, factors, .. } = self.epilogue;
        let (bias, factor) = (&output.biases[slot], factors.0[slot]);
        if bias.address == 0 {
            return values.for_each(|_, _, value| *value *= factor);
        }
        let (first, mut loaded) = (self.column + slot as u32 * output.slot_distance + lane_id_here(), 0.0);
        for group in 0..Accumulator::<W>::GROUPS {
            if group.is_multiple_of(4) {
                let column = first + 8 * group as u32;
                // SAFETY: the bias has a value for each column of C.
                loaded =
                    unsafe { float::load(bias.float.get(), bias.at(tile.group, column), column < output.n) };
            }
            let lane = group as u32 % 4 * 8 + lane_column();
            let biases = [0, 1].map(|i| f32::from_bits(self.warp.shuffle(loaded.to_bits(), lane + i)));
            for row in 0..2 {
                let [a, b] = values.pair(row, group);
                values.set_pair(row, group, [fma(a, factor, biases[0]), fma(b, factor, biases[1])]);
            }
        }
    }

    #[inline(always)]
    fn lane_row(&self, matrix: &Matrix, element_bytes: u32, lower: usize, column: u32) -> LaneRow {
        let (tile, row, column) =
            (self.epilogue.tile, self.row + lane_row() + 8 * lower as u32, column + lane_column());
        LaneRow {
            address: global::base(matrix.row(tile.batch, row) + column as u64 * element_bytes as u64),
            columns: if tile.owns_row(row) { self.epilogue.output.n.saturating_sub(column) } else { 0 },
        }
    }

    #[inline(always)]
    fn add_residual(&self, column: u32, values: &mut Accumulator<W>) {
        let output = self.epilogue.output;
        let float = output.residual_type.get();
        let rows = [0, 1].map(|row| self.lane_row(&output.residual, float.bytes(), row, column));
        if float.narrow().is_some() & (output.residual.alignment() >= 4) & output.n.is_multiple_of(2) {
            for group in 0..Accumulator::<W>::GROUPS {
                for row in 0..2 {
                    let (address, exists) =
                        (rows[row].address + 16 * group as u64, 8 * (group as u32) < rows[row].columns);
                    // SAFETY: the pair is aligned and in the residual, and only this warp may write it.
                    let pair = unsafe { global::ld_u32_or(address, exists, 0) };
                    let (f16, bf16) = (unpack(Dtype::F16, pair), unpack(Dtype::Bf16, pair));
                    let ([a, b], [c, d]) = (
                        values.pair(row, group),
                        if float.narrow() == Some(Dtype::F16) { f16 } else { bf16 },
                    );
                    values.set_pair(row, group, [a + c, b + d]);
                }
            }
        } else {
            values.for_each(|row, offset, value| {
                let address = rows[row].address + (offset * float.bytes()) as u64;
                // SAFETY: the element is in the residual, and only this warp may write it.
                *value += unsafe { float::load(float, address, offset < rows[row].columns) };
            });
        }
    }

    /// Stores 16-bit results at any alignment.
    #[inline(always)]
    fn store_packed(&self, column: u32, fragments: [[u32; 4]; W]) {
        let Epilogue { output, tile, .. } = self.epilogue;
        let (row, column) = (self.row + chunk_row(), column + chunk_column());
        let address = global::base(output.c.row(tile.batch, row) + 2 * column as u64);
        let columns = if tile.owns_row(row) { output.n.saturating_sub(column) } else { 0 };
        for fragment in 0..W {
            let (address, columns) =
                (address + 32 * fragment as u64, columns.saturating_sub(16 * fragment as u32));
            let chunk = self.warp.row_chunk(fragments[fragment]);
            // SAFETY: those columns of the row are in C, and are this lane's after the transposition.
            unsafe {
                if columns >= 8 && output.c.alignment() == 16 {
                    global::st_v4(address, chunk);
                } else {
                    store_elements(address, columns, chunk);
                }
            }
        }
    }

    #[inline(always)]
    fn store_f32(&self, column: u32, values: &Accumulator<W>) {
        let output = self.epilogue.output;
        let in_pairs = (output.c.alignment() >= 8) & output.n.is_multiple_of(2);
        for row in 0..2 {
            let LaneRow { address, columns } = self.lane_row(&output.c, 4, row, column);
            for group in 0..Accumulator::<W>::GROUPS {
                let (address, first, bits) =
                    (address + 32 * group as u64, 8 * group as u32, values.pair_bits(row, group));
                // SAFETY: each element that is stored is in C, and is this lane's.
                unsafe {
                    global::st_v2_if(address, bits, in_pairs & (first < columns));
                    global::st_u32_if(address, bits[0], !in_pairs & (first < columns));
                    global::st_u32_if(address + 4, bits[1], !in_pairs & (first + 1 < columns));
                }
            }
        }
    }

    #[inline(always)]
    fn store_partial(&self, accumulators: &[Accumulator<W>; 2]) {
        let epilogue = self.epilogue;
        for lower in 0..2 {
            let (row, column) = (self.row + lane_row() + 8 * lower as u32, self.column + lane_column());
            let address = global::base(epilogue.partial_address(row, column));
            let columns = if epilogue.tile.owns_row(row) {
                epilogue.schedule.columns.saturating_sub(column)
            } else {
                0
            };
            for group in 0..Accumulator::<W>::GROUPS {
                let ([a, c], [b, d]) =
                    (accumulators[0].pair_bits(lower, group), accumulators[1].pair_bits(lower, group));
                if (8 * group as u32) < columns {
                    // SAFETY: the two columns are this lane's, and rows of partial results have an even length.
                    unsafe { global::st_v4(address + 64 * group as u64, [a, b, c, d]) };
                }
            }
        }
    }
}
