//! The epilogue for a warp whose accumulators' rows are rows of C.
//!
//! The accumulators are only ever read here, a pair at a time. If a branch or a loop changed them, ptxas would copy
//! them out of the registers that wgmma needs, and the larger tiles would spill.

mod linear;

use super::{Epilogue, gated, store_elements};
use crate::abi::gemm::EpilogueKind;
use crate::abi::{Dtype, FloatType};
use crate::ptx::global;
use crate::ptx::math::fma;
use crate::ptx::warp::lane_id_here;
use crate::tile::compiler::{keep_polarity, pick, rolled};
use crate::tile::{
    Accumulator, Float16, StoreBuffer, Team, Warp, chunk_column, chunk_row, float, lane_column, lane_row,
};

/// A warp's 16 rows and `16 * W` columns of a tile.
#[derive(Clone, Copy)]
pub struct WarpRows<'a, const W: usize> {
    epilogue: Epilogue<'a>,
    warp: Warp,
    row: u32,
    column: u32,
}

/// The biases of a warp's columns. Lane `l` holds those of columns `l`, `l + 32` and so on.
struct Biases<const W: usize> {
    warp: Warp,
    loaded: [f32; W],
}

/// Adding this changes nothing, not even the sign of a zero, so the compiler drops it.
const NO_BIAS: f32 = -0.0;

impl<const W: usize> Biases<W> {
    /// Those of this lane's pair in column group `group`.
    #[inline(always)]
    fn pair(&self, group: usize) -> [f32; 2] {
        let (bits, lane) = (self.loaded[group / 4].to_bits(), group as u32 % 4 * 8 + lane_column());
        [f32::from_bits(self.warp.shuffle(bits, lane)), f32::from_bits(self.warp.shuffle(bits, lane + 1))]
    }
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

    /// Stores both slots' accumulators, as C or as the partial results of a split K. `T` is the operands' type.
    #[inline(always)]
    pub fn store<T: Float16>(&self, accumulators: &[Accumulator<W>; 2]) {
        self.store_as(T::DTYPE, true, accumulators, (false, || [[0; 4]; W]), |_, _| false);
    }

    /// [`Self::store`] for Hopper. If `by_tma`, 16-bit results leave through `buffer`, by a TMA store that overlaps the
    /// next tile. A linear layer is fastest if C and any residual have the type `usual`. Only then may
    /// `staged_residual` hold true, and a function that gives each slot's residual in turn. A kernel that is only ever
    /// given gated GEMMs says so, and leaves the rest out.
    ///
    /// # Safety
    /// If `by_tma`, the buffer is this warp's and `map` is C's, as [`StoreBuffer::store`] needs them.
    #[inline(always)]
    pub unsafe fn store_by_tma_if(
        &self,
        by_tma: bool,
        (buffer, map): (StoreBuffer<W>, u64),
        usual: Dtype,
        may_be_linear: bool,
        accumulators: &[Accumulator<W>; 2],
        staged_residual: (bool, impl FnMut() -> [[u32; 4]; W]),
    ) {
        let by_tma = by_tma && self.owns_all();
        self.store_as(
            usual,
            may_be_linear,
            accumulators,
            staged_residual,
            #[inline(always)]
            |coordinates, fragments| {
                if by_tma {
                    // SAFETY: the caller's promise, and all 16 rows are this warp's.
                    unsafe { buffer.store(self.warp, fragments, map, coordinates) };
                }
                by_tma
            },
        );
        self.warp.sync();
    }

    /// Packed 16-bit results are first offered to `try_store`, with their corner in C as column, row and batch. It says
    /// whether it has stored them.
    #[inline(always)]
    fn store_as(
        &self,
        usual: Dtype,
        may_be_linear: bool,
        accumulators: &[Accumulator<W>; 2],
        (is_staged, mut take_staged): (bool, impl FnMut() -> [[u32; 4]; W]),
        try_store: impl Fn([u32; 3], [[u32; 4]; W]) -> bool,
    ) {
        let Epilogue { output, schedule, tile, .. } = self.epilogue;
        let store = #[inline(always)]
        |column: u32, fragments: [[u32; 4]; W]| {
            if !try_store([column, self.row, tile.batch], fragments) {
                self.store_packed(column, fragments);
            }
        };
        let is_split = schedule.splits.get() > 1;
        if keep_polarity(!(is_split | may_be_linear & output.kind.is(EpilogueKind::Linear))) {
            return store(self.column, self.apply_gate(accumulators));
        }
        if is_split {
            self.store_partial(accumulators);
        } else if self.is_usual_linear(usual) {
            for slot in 0..2 {
                let column = self.column + slot as u32 * output.slot_distance;
                let residual = if is_staged { take_staged() } else { self.load_residual(column) };
                store(column, self.usual_linear(usual, column, &accumulators[slot], residual));
            }
        } else if self.is_plain_f32() {
            for slot in 0..2 {
                self.store_plain_f32(self.column + slot as u32 * output.slot_distance, &accumulators[slot]);
            }
        } else {
            self.store_linear_by_element(accumulators);
        }
    }

    /// A gated GEMM's results, rounded to C's type.
    #[inline(always)]
    fn apply_gate(&self, [gate, up]: &[Accumulator<W>; 2]) -> [[u32; 4]; W] {
        let Epilogue { output, factors, .. } = self.epilogue;
        let dtype = if output.c_type.is(FloatType::F16) { Dtype::F16 } else { Dtype::Bf16 };
        if !keep_polarity(!output.kind.is(EpilogueKind::Silu)) {
            return gate.zip(up, |gate, up| factors.silu(gate, up)).packed(dtype);
        }
        let (biases, mut fragments) =
            ([self.biases(0, self.column), self.biases(1, self.column)], [[0; 4]; W]);
        for fragment in 0..W {
            let mut results = Accumulator::<1>::ZERO;
            for group in 2 * fragment..2 * fragment + 2 {
                let (gate_bias, up_bias) = (biases[0].pair(group), biases[1].pair(group));
                for row in 0..2 {
                    let (gate, up) = (gate.pair(row, group), up.pair(row, group));
                    let result = #[inline(always)]
                    |i: usize| {
                        let products =
                            [fma(gate[i], factors.0[0], gate_bias[i]), fma(up[i], factors.0[1], up_bias[i])];
                        gated(&output.activation, products[0], products[1])
                    };
                    results.set_pair(row, group % 2, [result(0), result(1)]);
                }
            }
            [fragments[fragment]] = results.packed(dtype);
        }
        fragments
    }

    /// Starts loading a slot's biases from `column` on.
    #[inline(always)]
    fn biases(&self, slot: usize, column: u32) -> Biases<W> {
        let Epilogue { output, tile, .. } = self.epilogue;
        let (bias, mut loaded) = (&output.biases[slot], [0.0; W]);
        for i in 0..W.div_ceil(2) {
            let column = column + 32 * i as u32 + lane_id_here();
            // SAFETY: a bias that is present has a value for each column of C.
            let value = unsafe {
                float::load(
                    bias.float.get(),
                    bias.at(tile.group, column),
                    (bias.address != 0) & (column < output.n),
                )
            };
            loaded[i] = if bias.address != 0 { value } else { NO_BIAS };
        }
        Biases { warp: self.warp, loaded }
    }

    /// Stores 16-bit results at any alignment.
    #[inline(always)]
    fn store_packed(&self, first_column: u32, fragments: [[u32; 4]; W]) {
        let Epilogue { output, tile, .. } = self.epilogue;
        let (row, column) = (self.row + chunk_row(), first_column + chunk_column());
        let address = global::base(output.c.row(tile.batch, row) + 2 * column as u64);
        let columns = if tile.owns_row(row) { output.n.saturating_sub(column) } else { 0 };
        if (output.c.alignment() == 16) & output.n.is_multiple_of(8) {
            for fragment in 0..W {
                let (address, exists) = (address + 32 * fragment as u64, 16 * (fragment as u32) < columns);
                // SAFETY: those columns of the row are aligned and in C, and are this lane's after the transposition.
                unsafe { global::st_v4_if(address, self.warp.row_chunk(fragments[fragment]), exists) };
            }
            return;
        }
        for index in rolled(0..W as u32) {
            let chunk = self.warp.row_chunk(pick::<W, _, _>(index, |fragment| fragments[fragment]));
            let (address, columns) = (address + 32 * index as u64, columns.saturating_sub(16 * index));
            // SAFETY: as above, at the alignment that each store needs.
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
