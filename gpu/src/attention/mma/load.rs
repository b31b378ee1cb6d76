//! Gathers rows of Q, K and V by `cp.async`. Eight threads take a row, wherever it is, so packed heads and
//! pages of any size cost nothing extra. What does not exist loads as zero.

use crate::abi::attention::{MmaParams, MmaTile};
use crate::abi::swizzle::{self, PANEL_COLUMNS, PANEL_ROW_BYTES};
use crate::attention::sequence;
use crate::attention::work::Work;
use crate::ptx::{cp_async, global, shared, thread};

/// Starts the copies of thread `thread` for one row of a tile of `rows` rows: its row of pass `pass`.
///
/// # Safety
/// If the row `exists`, it is at `from`. The tile is free.
#[inline(always)]
unsafe fn copy_row(
    shape: MmaTile,
    p: &MmaParams,
    [tile, rows, pass, thread]: [u32; 4],
    from: u64,
    exists: bool,
) {
    let (row, chunk) = (thread / 8, thread % 8);
    let to =
        tile + swizzle::offset(PANEL_ROW_BYTES, row, chunk) + pass * rows_at_once(shape) * PANEL_ROW_BYTES;
    for panel in 0..shape.head_dim.div_ceil(PANEL_COLUMNS) {
        let wanted = exists & (panel * PANEL_COLUMNS + 8 * chunk < p.common.output.head_dim);
        cp_async::copy_or_zero(
            to + panel * rows * PANEL_ROW_BYTES,
            from + (16 * chunk) as u64 + (panel * PANEL_ROW_BYTES) as u64,
            wanted,
        );
    }
}

#[inline(always)]
fn rows_at_once(shape: MmaTile) -> u32 {
    shape.bounds().threads / 8
}

/// Asks for the start of a sequence's page table, which would otherwise wait for its length.
///
/// # Safety
/// Launched as planned, and the sequence exists.
#[inline(always)]
pub unsafe fn prefetch_table(p: &MmaParams, batch: u32) {
    let (pages, column) = (&p.common.pages, 32 * thread::thread_idx_x());
    if (pages.table != 0) & (column < pages.size.quotient_up(p.common.lengths.max_k)) {
        global::prefetch(pages.table + batch as u64 * pages.table_stride + 4 * column as u64);
    }
}

/// Starts loading the tile of Q.
///
/// # Safety
/// Launched as planned; every thread of the block calls it.
#[inline(always)]
pub unsafe fn queries(shape: MmaTile, p: &MmaParams, work: &Work) {
    let item = &work.item;
    for pass in 0..shape.rows / rows_at_once(shape) {
        let row = item.tile * shape.rows + pass * rows_at_once(shape) + thread::thread_idx_x() / 8;
        let (token, head) = work.row(&p.common, row);
        let tile = [shared::base() + shape.q_offset(), shape.rows, pass, thread::thread_idx_x()];
        copy_row(shape, p, tile, p.q.at(item.batch, item.q_start + token, head), token < item.q_len);
    }
}

/// Starts loading K and V from `keys[0]` on into the stage at `stage`; from `keys[1]` on, zeros.
///
/// # Safety
/// As [`queries`]. The stage is free, and `keys[1]` is within the sequence.
#[inline(always)]
pub unsafe fn keys(shape: MmaTile, p: &MmaParams, work: &Work, stage: u32, keys: [u32; 2]) {
    const MOST_PASSES: usize = 8;
    let (item, pages, passes) = (&work.item, &p.common.pages, shape.keys / rows_at_once(shape));
    let thread = thread::thread_idx_here();
    let key = |pass: u32| keys[0] + pass * rows_at_once(shape) + thread / 8;
    let copy = #[inline(always)]
    |pass: u32, k: u64, v: u64, exists: bool| {
        copy_row(shape, p, [stage, shape.keys, pass, thread], k, exists);
        copy_row(shape, p, [stage + shape.stage_bytes() / 2, shape.keys, pass, thread], v, exists);
    };
    if pages.table == 0 {
        let (k, v) = (
            p.k.at(item.batch, item.k_start + key(0), work.head),
            p.v.at(item.batch, item.k_start + key(0), work.head),
        );
        for pass in 0..passes {
            let down = (pass * rows_at_once(shape)) as u64;
            copy(pass, k + down * p.k.token_stride, v + down * p.v.token_stride, key(pass) < keys[1]);
        }
        return;
    }
    let (mut places, mut faults) = ([(0, 0); MOST_PASSES], 0);
    for pass in 0..passes {
        places[pass as usize] =
            sequence::locate(pages, item.batch, key(pass), key(pass) < keys[1], &mut faults);
    }
    for pass in 0..passes {
        let (page, token) = places[pass as usize];
        copy(pass, p.k.at(page, token, work.head), p.v.at(page, token, work.head), page < pages.count);
    }
    sequence::report(&p.common.lengths, faults);
}
