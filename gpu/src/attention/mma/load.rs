//! Gathers rows of Q, K and V by `cp.async`. Eight threads take a row, wherever it is, so packed heads and
//! pages of any size cost nothing extra. What does not exist loads as zero.

use crate::abi::attention::{MmaParams, MmaTile};
use crate::abi::status;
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
            global::base(from + (16 * chunk) as u64) + (panel * PANEL_ROW_BYTES) as u64,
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
/// Launched as planned with pages, and the sequence exists.
#[inline(always)]
pub unsafe fn prefetch_table(p: &MmaParams, batch: u32) {
    let (pages, column) = (&p.common.pages, 32 * thread::thread_idx_x());
    if column < pages.size.quotient_up(p.common.lengths.max_k) {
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
    if thread::thread_idx_x() / 8 >= shape.rows {
        return;
    }
    for pass in 0..shape.rows.div_ceil(rows_at_once(shape)) {
        let row = item.tile * shape.rows + pass * rows_at_once(shape) + thread::thread_idx_x() / 8;
        let (token, head) = work.row(&p.common, row);
        let tile = [shared::base() + shape.q_offset(), shape.rows, pass, thread::thread_idx_x()];
        copy_row(shape, p, tile, p.q.at(item.batch, item.q_start + token, head), token < item.q_len);
    }
}

/// The most rows of a block of keys that a thread has.
const MOST_PASSES: usize = 8;

/// Loads a part's keys, block by block.
pub struct Keys {
    /// The next block's first key.
    next: u32,
    end: u32,
    /// The table's entries for this thread's rows of that block.
    pages: [u32; MOST_PASSES],
}

impl Keys {
    /// # Safety
    /// As [`queries`], and the range is within the sequence.
    #[inline(always)]
    pub unsafe fn new(shape: MmaTile, p: &MmaParams, work: &Work, [start, end]: [u32; 2]) -> Self {
        let mut keys = Self { next: start, end, pages: [0; MOST_PASSES] };
        if p.common.pages.table != 0 && shape.looks_ahead() {
            keys.look_up(shape, p, work, thread::thread_idx_x());
        }
        keys
    }

    #[inline(always)]
    fn key(&self, shape: MmaTile, pass: u32, thread: u32) -> u32 {
        self.next + pass * rows_at_once(shape) + thread / 8
    }

    /// # Safety
    /// As [`Self::new`], with pages.
    #[inline(always)]
    unsafe fn look_up(&mut self, shape: MmaTile, p: &MmaParams, work: &Work, thread: u32) {
        for pass in 0..shape.keys / rows_at_once(shape) {
            let key = self.key(shape, pass, thread);
            self.pages[pass as usize] =
                sequence::table_entry(&p.common.pages, work.item.batch, key, key < self.end);
        }
    }

    /// Starts loading the next block of K and V, if there is one, into the stage at `stage`.
    ///
    /// # Safety
    /// As [`Self::new`], and the stage is free.
    #[inline(always)]
    pub unsafe fn load(&mut self, shape: MmaTile, p: &MmaParams, work: &Work, stage: u32) {
        if self.next >= self.end {
            return;
        }
        let (item, pages, thread) = (&work.item, &p.common.pages, thread::thread_idx_here());
        let copy = #[inline(always)]
        |pass: u32, k: u64, v: u64, exists: bool| {
            copy_row(shape, p, [stage, shape.keys, pass, thread], k, exists);
            copy_row(shape, p, [stage + shape.stage_bytes() / 2, shape.keys, pass, thread], v, exists);
        };
        if pages.table == 0 {
            let token = item.k_start + self.key(shape, 0, thread);
            let (mut k, mut v) = (p.k.at(item.batch, token, work.head), p.v.at(item.batch, token, work.head));
            for pass in 0..shape.keys / rows_at_once(shape) {
                copy(pass, k, v, self.key(shape, pass, thread) < self.end);
                let down = rows_at_once(shape) as u64;
                (k, v) =
                    (global::base(k + down * p.k.token_stride), global::base(v + down * p.v.token_stride));
            }
            self.next += shape.keys;
            return;
        }
        if !shape.looks_ahead() {
            self.look_up(shape, p, work, thread);
        }
        let mut bad = false;
        for pass in 0..shape.keys / rows_at_once(shape) {
            let (key, page) = (self.key(shape, pass, thread), self.pages[pass as usize]);
            let token = pages.size.split(key).1;
            copy(pass, p.k.at(page, token, work.head), p.v.at(page, token, work.head), page < pages.count);
            bad |= (key < self.end) & (page >= pages.count);
        }
        sequence::report(&p.common.lengths, if bad { status::PAGE_ID } else { 0 });
        self.next += shape.keys;
        if shape.looks_ahead() {
            self.look_up(shape, p, work, thread);
        }
    }
}
