//! Stores a warp's rows: normalised, or as the partial result of a split.

use core::hint::cold_path;

use super::softmax::{Row, Softmax};
use super::task::Task;
use crate::abi::Dtype;
use crate::abi::attention::{Common, Item, Output, Scoring};
use crate::ptx::global;
use crate::tile::{Accumulator, Float16, Warp, chunk_column, chunk_row, lane_column, lane_row, unpack};

/// The addresses of one row of a partial result.
#[derive(Clone, Copy)]
pub struct PartialRow {
    pub statistics: u64,
    pub output: u64,
}

impl PartialRow {
    /// The row of a token and a head in split `split` of the item's sequence, from `column` on.
    #[inline(always)]
    pub fn new(to: &Output, item: &Item, split: u32, (token, head): (u32, u32), column: u32) -> Self {
        let row = (item.first_partial + split * item.q_len + token) as u64 * to.heads as u64 + head as u64;
        Self {
            statistics: to.partial_statistics + 8 * row,
            output: to.partial_outputs + 4 * (row * to.head_dim as u64 + column as u64),
        }
    }
}

/// Adds a row's sink, stores its LSE if `stores_lse`, and returns the factor that normalises its output.
///
/// # Safety
/// Launched as planned. The head exists, and if `stores_lse`, the token does and its LSE is this thread's to write.
#[inline(always)]
pub unsafe fn finish_row(
    (to, scoring, dtype): (&Output, &Scoring, Dtype),
    item: &Item,
    (token, head): (u32, u32),
    row: Row,
    stores_lse: bool,
) -> f32 {
    // SAFETY: if there are sinks, each head has one.
    let sink =
        unsafe { global::ld_u32_or(to.sinks + 4 * head as u64, to.sinks != 0, f32::NEG_INFINITY.to_bits()) };
    let mut sink = f32::from_bits(sink);
    if to.half_sinks != 0 {
        cold_path();
        // SAFETY: as above.
        sink = unpack(to.sink_type.get(), unsafe {
            global::ld_u16_or(to.half_sinks + 2 * head as u64, true, 0)
        })[0];
    }
    let (factor, lse) = row.finish(scoring, dtype, sink);
    if stores_lse & (to.lse.address != 0) {
        // SAFETY: the caller's promise.
        unsafe { global::st_f32(to.lse.at(item.batch, item.q_start + token, head), lse) };
    }
    factor
}

/// Stores the 16 rows of the sequence from `first_row` on, as far as they exist. `output` is normalised in place,
/// since there are no registers for a copy.
///
/// # Safety
/// Launched as planned, and those rows of the task are this warp's to write.
#[inline(always)]
pub unsafe fn store<T: Float16, const D: usize>(
    p: &Common,
    warp: Warp,
    (task, first_row): (Task, u32),
    softmax: &Softmax<T>,
    output: &mut Accumulator<D>,
) {
    // SAFETY: the caller's promise.
    unsafe { store_columns::<T, D>(p, warp, (task, first_row), 0, softmax.whole_rows(warp), output) }
}

/// [`store`] for the columns from `first_column` on. Whoever has column 0 also stores the LSEs or the statistics.
///
/// # Safety
/// Launched as planned, and those rows and columns of the task are this warp's to write.
#[inline(always)]
pub unsafe fn store_columns<T: Float16, const D: usize>(
    p: &Common,
    warp: Warp,
    (task, first_row): (Task, u32),
    first_column: u32,
    rows: [Row; 2],
    output: &mut Accumulator<D>,
) {
    // SAFETY: the caller's promise.
    unsafe {
        if task.item.split.count() > 1 {
            store_partial(p, &task, (first_row, first_column), rows, output);
        } else {
            store_normalised::<T, D>(p, warp, &task, (first_row, first_column), rows, output);
        }
    }
}

/// # Safety
/// As [`store_columns`].
#[inline(always)]
unsafe fn store_partial<const D: usize>(
    p: &Common,
    task: &Task,
    (first_row, first_column): (u32, u32),
    rows: [Row; 2],
    output: &Accumulator<D>,
) {
    let (item, row, column) = (&task.item, first_row + lane_row(), first_column + lane_column());
    for r in 0..2 {
        let (token, head) = task.token_and_head(p, row + 8 * r as u32);
        let to = PartialRow::new(&p.output, item, item.split.index(), (token, head), column);
        let (address, columns) = (
            global::base(to.output),
            if token < item.q_len { p.output.head_dim.saturating_sub(first_column) } else { 0 },
        );
        for group in 0..Accumulator::<D>::GROUPS {
            if (8 * group as u32) < columns {
                // SAFETY: the row and these columns exist, and the workspace has room for every split's rows.
                unsafe { global::st_v2(address + 32 * group as u64, output.pair_bits(r, group)) };
            }
        }
        if (column == 0) & (token < item.q_len) {
            // SAFETY: as above, and only the first of the row's four lanes comes here.
            unsafe { global::st_v2(to.statistics, rows[r].to_bits()) };
        }
    }
}

/// # Safety
/// As [`store_columns`].
#[inline(always)]
unsafe fn store_normalised<T: Float16, const D: usize>(
    p: &Common,
    warp: Warp,
    task: &Task,
    (first_row, first_column): (u32, u32),
    rows: [Row; 2],
    output: &mut Accumulator<D>,
) {
    let (item, row, is_first_lane) = (&task.item, first_row + lane_row(), first_column + lane_column() == 0);
    let finish = |r: usize| {
        let (token, head) = task.token_and_head(p, row + 8 * r as u32);
        let stores_lse = is_first_lane & (token < item.q_len);
        // SAFETY: every row's head exists, and one lane stores the LSE of a token that does.
        unsafe { finish_row((&p.output, &p.scoring, T::DTYPE), item, (token, head), rows[r], stores_lse) }
    };
    // A persistent kernel's tensor cores wait for this, so the usual call takes the shortest way.
    let mut factors = [rows[0].normaliser(T::DTYPE), rows[1].normaliser(T::DTYPE)];
    if p.output.has_sinks_or_lse() {
        factors = [finish(0), finish(1)];
    }
    output.scale_rows(factors);
    let fragments = output.packed(T::DTYPE);

    // Shuffles give each lane 16 contiguous bytes of one row, for each fragment.
    let ((token, head), column) =
        (task.token_and_head(p, first_row + chunk_row()), first_column + chunk_column());
    let address = global::base(p.output.out.at(item.batch, item.q_start + token, head) + 2 * column as u64);
    let columns = if token < item.q_len { p.output.head_dim.saturating_sub(column) } else { 0 };
    for fragment in 0..D {
        let (chunk, exists) = (warp.row_chunk(fragments[fragment]), (16 * fragment as u32) < columns);
        // SAFETY: the head size is a multiple of 8, so a chunk that starts within a row ends there too.
        unsafe { global::st_v4_if(address + 32 * fragment as u64, chunk, exists) };
    }
}
