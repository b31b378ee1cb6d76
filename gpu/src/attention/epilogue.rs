//! Stores a warp's rows: finished, or as a partial result.

use super::softmax::{Row, Softmax};
use super::work::Work;
use crate::abi::attention::{Common, Item, Output, Scoring};
use crate::old_tile::warp::{self, chunk_column, chunk_row, transpose_quad};
use crate::old_tile::{Element, Sums, quad_column, quad_row};
use crate::ptx::global;

/// The number of a row among the partial results.
#[inline(always)]
pub fn partial_row(output: &Output, item: &Item, split: u32, token: u32, head: u32) -> u64 {
    (item.first_partial + split * item.q_len + token) as u64 * output.heads as u64 + head as u64
}

/// Finishes a row: adds its sink, stores its LSE if `stores`, and returns what its output is multiplied by.
///
/// # Safety
/// Launched as planned. The head exists, and if `stores`, the token does and is this thread's to write.
#[inline(always)]
pub unsafe fn finish_row(
    output: &Output,
    scoring: &Scoring,
    item: &Item,
    (token, head): (u32, u32),
    row: Row,
    stores: bool,
) -> f32 {
    let sink =
        global::ld_u32_or(output.sinks + 4 * head as u64, output.sinks != 0, f32::NEG_INFINITY.to_bits());
    let (factor, lse) = row.finish(scoring, f32::from_bits(sink));
    if stores & (output.lse.address != 0) {
        global::st_f32(output.lse.at(item.batch, item.q_start + token, head), lse);
    }
    factor
}

/// Stores the rows of `sums` from `first_row` on, as far as they exist.
///
/// # Safety
/// Launched as planned. Collective over the warp, whose rows these are.
#[inline(always)]
pub unsafe fn store<T: Element, const D: usize>(
    p: &Common,
    work: &Work,
    first_row: u32,
    softmax: Softmax,
    sums: &Sums<D>,
) {
    let (output, item) = (&p.output, &work.item);
    let whole = |row: Row| Row { sum: warp::sum::<4>(row.sum), ..row };
    let rows = [whole(softmax.0[0]), whole(softmax.0[1])];
    let (row, column) = (first_row + quad_row(), quad_column());
    let place = |r: usize| work.row(p, row + 8 * r as u32);
    let leads = column == 0;
    if work.splits() > 1 {
        for r in 0..2 {
            let (token, head) = place(r);
            let number = partial_row(output, item, work.split(), token, head);
            let address =
                global::base(output.partial_sums + 4 * (number * output.head_dim as u64 + column as u64));
            let columns = if token < item.q_len { output.head_dim } else { 0 };
            for eight in 0..2 * D {
                let (block, i) = (&sums.0[eight / 2], eight % 2 * 4 + 2 * r);
                if (8 * eight as u32) < columns {
                    global::st_v2(address + 32 * eight as u64, [block[i].to_bits(), block[i + 1].to_bits()]);
                }
            }
            if leads & (token < item.q_len) {
                global::st_v2(
                    output.partial_stats + 8 * number,
                    [rows[r].reference.to_bits(), rows[r].sum.to_bits()],
                );
            }
        }
        return;
    }
    let finish =
        |r: usize| finish_row(output, &p.scoring, item, place(r), rows[r], leads & (place(r).0 < item.q_len));
    let mut normalised = *sums;
    normalised.scale_rows([finish(0), finish(1)]);
    let pairs = normalised.packed(T::DTYPE);
    let ((token, head), column) = (work.row(p, first_row + chunk_row()), chunk_column());
    let address = global::base(output.out.at(item.batch, item.q_start + token, head) + 2 * column as u64);
    let columns = if token < item.q_len { output.head_dim.saturating_sub(column) } else { 0 };
    for block in 0..D {
        global::st_v4_if(
            address + 32 * block as u64,
            transpose_quad(pairs[block]),
            (16 * block as u32) < columns,
        );
    }
}
