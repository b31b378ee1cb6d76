//! A linear layer's share of the epilogue by rows: the bias, the residual, and each type of C.

use super::{NO_BIAS, WarpRows};
use crate::abi::{Dtype, FloatType, Matrix};
use crate::gemm::epilogue::Epilogue;
use crate::ptx::global;
use crate::ptx::math::fma;
use crate::ptx::warp::lane_id_here;
use crate::tile::compiler::{pick, rolled, zero_varying_with};
use crate::tile::{Accumulator, chunk_column, chunk_row, float, lane_column, lane_row, unpack};

/// This lane's first pair in one of its two rows of a matrix with C's shape.
#[derive(Clone, Copy)]
struct LaneRow {
    address: u64,
    /// How many columns exist from there. There are none in a row that the tile does not own.
    columns: u32,
}

/// A pair of a linear layer's results.
#[inline(always)]
fn linear(product: [f32; 2], factor: f32, bias: [f32; 2], residual: [f32; 2]) -> [f32; 2] {
    [fma(product[0], factor, bias[0] + residual[0]), fma(product[1], factor, bias[1] + residual[1])]
}

impl<const W: usize> WarpRows<'_, W> {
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

    /// Whether C and any residual have the type `dtype`, and the residual can be read 16 bytes at a time.
    #[inline(always)]
    pub(super) fn is_usual_linear(&self, dtype: Dtype) -> bool {
        let output = self.epilogue.output;
        let residual_is_aligned = (output.residual_type.get().narrow() == Some(dtype))
            & (output.residual.alignment() == 16)
            & output.n.is_multiple_of(8);
        (output.c_type.get().narrow() == Some(dtype)) & ((output.residual.address == 0) | residual_is_aligned)
    }

    /// The usual residual of the slot that starts at `column`, as packed fragments. It is zero if there is none.
    #[inline(always)]
    pub(super) fn load_residual(&self, column: u32) -> [[u32; 4]; W] {
        let (Epilogue { output, tile, .. }, mut fragments) = (self.epilogue, [[0; 4]; W]);
        let (row, column) = (self.row + chunk_row(), column + chunk_column());
        let address = global::base(output.residual.row(tile.batch, row) + 2 * column as u64);
        let exists = (output.residual.address != 0) & tile.owns_row(row);
        let columns = if exists { output.n.saturating_sub(column) } else { 0 };
        for fragment in 0..W {
            // SAFETY: the chunk is aligned and in the residual, and only this warp may write it.
            fragments[fragment] = unsafe {
                global::ld_v4_or_zero(address + 32 * fragment as u64, 16 * (fragment as u32) < columns)
            };
        }
        for fragment in 0..W {
            // The transposition is its own inverse.
            fragments[fragment] = self.warp.row_chunk(fragments[fragment]);
        }
        fragments
    }

    /// A linear layer's results for the slot that starts at `column`, rounded to `dtype`.
    #[inline(always)]
    pub(super) fn usual_linear(
        &self,
        dtype: Dtype,
        column: u32,
        products: &Accumulator<W>,
        residual: [[u32; 4]; W],
    ) -> [[u32; 4]; W] {
        if self.epilogue.output.biases[0].address == 0 {
            self.linear_with_bias(dtype, products, residual, |_| [NO_BIAS; 2])
        } else {
            let biases = self.biases(0, column);
            self.linear_with_bias(
                dtype,
                products,
                residual,
                #[inline(always)]
                |group| biases.pair(group),
            )
        }
    }

    #[inline(always)]
    fn linear_with_bias(
        &self,
        dtype: Dtype,
        products: &Accumulator<W>,
        residual: [[u32; 4]; W],
        bias: impl Fn(usize) -> [f32; 2],
    ) -> [[u32; 4]; W] {
        let (factor, mut results) = (self.epilogue.factors.0[0], Accumulator::<W>::ZERO);
        for group in 0..Accumulator::<W>::GROUPS {
            let bias = bias(group);
            for row in 0..2 {
                let residual = unpack(dtype, residual[group / 2][group % 2 * 2 + row]);
                results.set_pair(row, group, linear(products.pair(row, group), factor, bias, residual));
            }
        }
        results.packed(dtype)
    }

    /// Whether C is f32 that can be written a pair at a time, with nothing to add, as logits are.
    #[inline(always)]
    pub(super) fn is_plain_f32(&self) -> bool {
        let output = self.epilogue.output;
        let in_pairs = (output.c.alignment() >= 8) & output.n.is_multiple_of(2);
        output.c_type.is(FloatType::F32)
            & in_pairs
            & (output.residual.address == 0)
            & (output.biases[0].address == 0)
    }

    #[inline(always)]
    pub(super) fn store_plain_f32(&self, column: u32, products: &Accumulator<W>) {
        let Epilogue { output, factors, .. } = self.epilogue;
        for row in 0..2 {
            let LaneRow { address, columns } = self.lane_row(&output.c, 4, row, column);
            for group in 0..Accumulator::<W>::GROUPS {
                let [a, b] = linear(products.pair(row, group), factors.0[0], [NO_BIAS; 2], [0.0; 2]);
                // SAFETY: the pair is aligned and in C, and is this lane's alone.
                unsafe {
                    global::st_v2_if(
                        address + 32 * group as u64,
                        [a.to_bits(), b.to_bits()],
                        8 * (group as u32) < columns,
                    )
                };
            }
        }
    }

    /// Stores a linear layer's results with any types and at any alignment. This is rare, so it is a loop, which picks
    /// out one fragment of the accumulators at a time.
    #[inline(always)]
    pub(super) fn store_linear_by_element(&self, accumulators: &[Accumulator<W>; 2]) {
        let Epilogue { output, tile, factors, .. } = self.epilogue;
        let (bias, c_type, residual_type) =
            (&output.biases[0], output.c_type.get(), output.residual_type.get());
        for index in rolled(0..2 * W as u32) {
            let (slot, fragment) = if index < W as u32 { (0, index) } else { (1, index - W as u32) };
            let of_slot = #[inline(always)]
            |slot: usize| pick::<W, _, _>(fragment, |fragment| accumulators[slot].0[fragment]);
            let mut products = Accumulator([pick::<2, _, _>(slot, of_slot)]);
            let [batch, group] = [tile.batch, tile.group].map(|it| it + zero_varying_with(index));
            let first = self.column + slot * output.slot_distance + 16 * fragment + lane_column();
            products.for_each(
                #[inline(always)]
                |lower, offset, product| {
                    let (row, column) = (self.row + lane_row() + 8 * lower as u32, first + offset);
                    let exists = tile.owns_row(row) & (column < output.n);
                    let at = |matrix: &Matrix, float: FloatType| {
                        matrix.row(batch, row) + column as u64 * float.bytes() as u64
                    };
                    // SAFETY: an element that exists has its bias and its residual, if the call does, and is this lane's alone.
                    unsafe {
                        let loaded = float::load(
                            bias.float.get(),
                            bias.at(group, column),
                            exists & (bias.address != 0),
                        );
                        let residual = float::load(
                            residual_type,
                            at(&output.residual, residual_type),
                            exists & (output.residual.address != 0),
                        );
                        let addend = residual + if bias.address != 0 { loaded } else { NO_BIAS };
                        float::store(
                            c_type,
                            at(&output.c, c_type),
                            fma(*product, factors.0[0], addend),
                            exists,
                        );
                    }
                },
            );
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
}
