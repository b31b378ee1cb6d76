//! Gathers rows of Q, K and V by `cp.async`.
//!
//! A tile is copied in passes of a few rows. Eight threads take each row, wherever it is, so packed heads and pages of
//! any size cost nothing extra. What does not exist, or is outside the task's keys, loads as zero.

use core::ops::Range;

use super::cache::Codes;
use crate::abi::attention::{Heads, MmaParams, MmaTile};
use crate::abi::status;
use crate::abi::swizzle::PANEL_ROW_BYTES;
use crate::attention::extensions::HiddenKeys;
use crate::attention::sequence::{self, Faults};
use crate::attention::task::Task;
use crate::ptx::{cp_async, global, thread};
use crate::tile::compiler::{as_written, zero_varying_with};
use crate::tile::{Element, Float16, SharedTile, Warp};

/// One thread's share of one row: a chunk of 16 bytes in each panel.
#[derive(Clone, Copy)]
struct RowShare {
    /// The row's place in its tile.
    row: u32,
    chunk: u32,
    exists: bool,
}

impl RowShare {
    #[inline(always)]
    fn new(row: u32, thread: u32, exists: bool) -> Self {
        Self { row, chunk: thread % 8, exists }
    }

    /// Copies a row of `columns` elements into `panels` of a tile, which may hold more.
    ///
    /// # Safety
    /// If the row exists, this thread's first chunk of it is at `from`. The row lies within the tile, which is free.
    #[inline(always)]
    unsafe fn copy<C: Element, const R: usize, const W: usize>(
        self,
        from: u64,
        columns: u32,
        to: SharedTile<C, R, W>,
        panels: Range<u32>,
    ) {
        let panel_columns = SharedTile::<C, R, W>::PANEL_COLUMNS;
        for panel in 0..panels.end - panels.start {
            let from = global::base(from) + (panel * PANEL_ROW_BYTES) as u64;
            let exists = self.exists & (panel * panel_columns + panel_columns / 8 * self.chunk < columns);
            // SAFETY: the caller's promise, and rows are made of whole, aligned chunks.
            unsafe {
                cp_async::copy_or_zero(
                    to.chunk_address(panels.start + panel, self.row, self.chunk),
                    from,
                    exists,
                )
            };
        }
    }

    /// Copies a key and its value into a stage. FP8 goes into a 16-bit stage as [`Codes`].
    ///
    /// # Safety
    /// As [`Self::copy`], for both.
    #[inline(always)]
    unsafe fn copy_key<C: Element, const R: usize, const W: usize>(
        self,
        (shape, p): (MmaTile, &MmaParams),
        (k, v): (u64, u64),
        stage: SharedTile<C, R, W>,
    ) {
        let (k_panels, panels) =
            (shape.head_dim / SharedTile::<C, R, W>::PANEL_COLUMNS, SharedTile::<C, R, W>::PANELS);
        let v_head_dim = p.common.output.head_dim;
        if !widens_in_place(shape, p) {
            // SAFETY: the caller's promise.
            unsafe {
                self.copy(k, p.head_dim, stage, 0..k_panels);
                self.copy(v, v_head_dim, stage, k_panels..panels);
            }
            return;
        }
        assert!(k_panels.is_multiple_of(2) || k_panels == panels);
        for step in 0..panels / 2 {
            let (row, first, columns) = if 2 * step < k_panels {
                (k, 128 * step, p.head_dim)
            } else {
                (v, 128 * step - shape.head_dim, v_head_dim)
            };
            let Codes { panel, chunk } = Codes::of(step, self.chunk);
            let (to, exists) = (
                stage.chunk_address(panel, self.row, chunk),
                self.exists & (first + 16 * self.chunk < columns),
            );
            // SAFETY: the caller's promise, and rows are made of whole, aligned chunks.
            unsafe { cp_async::copy_or_zero(to, global::base(row) + first as u64, exists) };
        }
        if panels % 2 == 1 {
            let column = 64 * (panels - 1) + 8 * self.chunk;
            let (from, bytes) = (
                k + (column - 16 * self.chunk) as u64,
                if self.exists & (column < p.head_dim) { 8 } else { 0 },
            );
            // SAFETY: as above.
            unsafe {
                cp_async::copy::<8>(stage.chunk_address(panels - 1, self.row, self.chunk), from, bytes)
            };
        }
    }
}

/// Whether the cache holds FP8 and the stages 16-bit values.
#[inline(always)]
pub fn widens_in_place(shape: MmaTile, p: &MmaParams) -> bool {
    shape.is_extended() && !shape.keeps_codes() && p.extensions.is_fp8 != 0
}

/// `tensor`, moved to this thread's first chunk of `head`. Its rows are then indexed with head 0.
#[inline(always)]
fn own_chunks(tensor: &Heads, head: u32, thread: u32) -> Heads {
    Heads { address: global::base(tensor.at(0, 0, head) + (thread % 8 * 16) as u64), ..*tensor }
}

/// Starts loading the task's query tile.
///
/// # Safety
/// Launched as planned, and the launch ahead has ended. Every thread of the CTA calls it, and `to` is free.
#[inline(always)]
pub unsafe fn queries<T: Float16, const ROWS: usize, const D: usize>(
    shape: MmaTile,
    p: &MmaParams,
    task: &Task,
    to: SharedTile<T, ROWS, D>,
) {
    let (item, thread) = (&task.item, thread::thread_idx_x());
    if shape.query_row_of(0, thread) >= shape.rows {
        return;
    }
    for pass in 0..shape.rows.div_ceil(shape.rows_per_pass()) {
        let row = shape.query_row_of(pass, thread);
        let (token, head) = task.token_and_head(&p.common, item.tile * shape.rows + row);
        let share = RowShare::new(row, thread, token < item.q_len);
        // SAFETY: the sequence's queries lie within Q, and the caller's promise.
        unsafe {
            share.copy(
                own_chunks(&p.q, 0, thread).at(item.batch, item.q_start + token, head),
                p.head_dim,
                to,
                0..SharedTile::<T, ROWS, D>::PANELS,
            )
        };
    }
}

/// One thread's share in loading a task's keys, tile by tile. Its methods take the tile and the task that it was made for.
///
/// Finding a row of a paged cache takes many instructions. So each of a row's eight threads *locates* the row of a different
/// pass, and they pass the addresses round. If all of a warp's keys lie in one page, it steps through that as it would through
/// contiguous keys.
pub struct KeyLoader<'a> {
    p: &'a MmaParams,
    /// The first key of the next tile.
    next_key: u32,
    /// The page of the row that this thread locates in that tile.
    page: u32,
    /// Whether a warp's keys in each tile lie in one page.
    has_page_per_warp: bool,
    /// Keys that load as zeros, because a tree mask hides them from the whole query tile.
    pub unseen: HiddenKeys,
}

impl<'a> KeyLoader<'a> {
    /// # Safety
    /// Launched as planned. The task's keys are within its sequence, and the page table may be read from now on.
    #[inline(always)]
    pub unsafe fn new(shape: MmaTile, p: &'a MmaParams, warp: Warp, task: &Task) -> Self {
        let has_page_per_warp = shape.warps_own_keys()
            && warp.any((p.common.pages.size.get() | task.keys.start).is_multiple_of(shape.warp_keys));
        let mut loader =
            Self { p, next_key: task.keys.start, page: 0, has_page_per_warp, unseen: HiddenKeys::NONE };
        if p.common.pages.are_used() && shape.looks_ahead() {
            loader.look_up_page(shape, task, thread::thread_idx_x(), true);
        }
        loader
    }

    /// The key that this thread locates in the next tile, and whether that is one of the task's.
    #[inline(always)]
    fn own_key(&self, shape: MmaTile, task: &Task, thread: u32) -> (u32, bool) {
        let pass = if self.has_page_per_warp { 0 } else { thread % 8 };
        let key = self.next_key + shape.key_row_of(pass, thread);
        (key, (pass < shape.passes()) & (key < task.keys.end))
    }

    /// Starts loading the id of this thread's page in the next tile. `pool_is_nonempty` is there only to order
    /// this load after what it is computed from. In a pool of no pages, every id is bad anyway.
    #[inline(always)]
    fn look_up_page(&mut self, shape: MmaTile, task: &Task, thread: u32, pool_is_nonempty: bool) {
        let (key, is_wanted) = self.own_key(shape, task, thread);
        // SAFETY: the contract of `new`; this is called only for a paged cache.
        self.page = unsafe {
            sequence::page_of(&self.p.common.pages, task.item.batch, key, is_wanted & pool_is_nonempty)
        };
    }

    /// Reports this tile's page if it is bad, and moves on to the next tile. The look-up should be issued before this tile's
    /// copies, because an SM's loads return in order: behind them, the page would be known only when they had all arrived.
    ///
    /// # Safety
    /// The keys are paged, and the launch ahead has ended.
    #[inline(always)]
    unsafe fn turn_page(&mut self, shape: MmaTile, task: &Task, thread: u32) {
        let (common, (_, is_wanted)) = (&self.p.common, self.own_key(shape, task, thread));
        let exists = self.page < common.pages.count;
        self.next_key += shape.keys;
        if shape.looks_ahead() {
            // Two loads of a page id share a scoreboard. Unless the second depends on the first, ptxas can issue it before it
            // waits for the first, and then waits for both. So it is given a false dependency on this page.
            let pool_is_nonempty = exists | (as_written(common.pages.count) != 0);
            self.look_up_page(shape, task, thread, pool_is_nonempty);
        }
        // ptxas makes this a branch, which keeps it from moving the look-up in among any copies that follow.
        // SAFETY: the caller's promise.
        unsafe { Faults::when(is_wanted & !exists, status::PAGE_ID).report(&common.lengths) };
    }

    /// Starts loading the next tile of K and V, if there is one.
    ///
    /// # Safety
    /// The launch ahead has ended, and the stage is free.
    #[inline(always)]
    pub unsafe fn load_next<C: Element, const KEYS: usize, const W: usize>(
        &mut self,
        (shape, warp): (MmaTile, Warp),
        task: &Task,
        stage: SharedTile<C, KEYS, W>,
    ) {
        if self.next_key >= task.keys.end {
            return;
        }
        let (p, thread) = (self.p, thread::thread_idx_here());
        let (item, pages) = (&task.item, &p.common.pages);
        let copy = #[inline(always)]
        |pass: u32, exists: bool, rows: (u64, u64)| {
            // SAFETY: a row exists only if its key is the task's and its page is good, and the caller's promise.
            unsafe {
                RowShare::new(shape.key_row_of(pass, thread), thread, exists).copy_key(
                    (shape, p),
                    rows,
                    stage,
                )
            };
        };
        // Rows that are evenly spaced: this thread's first of K and of V, and the copies of those below key `end`.
        let (first_key, unseen) = (self.next_key + shape.key_row_of(0, thread), self.unseen);
        let first_rows = |outer: u32, token: u32| {
            let row =
                |tensor: &Heads| global::base(own_chunks(tensor, task.head, thread).at(outer, token, 0));
            (row(&p.k), row(&p.v))
        };
        let copy_from = #[inline(always)]
        |(mut k, mut v): (u64, u64), end: u32| {
            for pass in 0..shape.passes() {
                let (key, rows) = (first_key + pass * shape.key_row_step(), shape.key_row_step() as u64);
                copy(pass, (key < end) & !unseen.contains(key), (k, v));
                (k, v) =
                    (global::base(k + rows * p.k.token_stride), global::base(v + rows * p.v.token_stride));
            }
        };
        if !pages.are_used() {
            // A warp with two row fragments has no registers to keep the sequence's addresses in.
            let anew = if shape.warp_rows > 16 { zero_varying_with(thread) } else { 0 };
            self.next_key += shape.keys;
            return copy_from(first_rows(item.batch + anew, item.k_start + first_key), task.keys.end);
        }
        if self.has_page_per_warp {
            let rows = first_rows(self.page, pages.size.split(first_key).1);
            let end = if self.page < pages.count { task.keys.end } else { 0 };
            // SAFETY: the launch ahead has ended.
            unsafe { self.turn_page(shape, task, thread) };
            return copy_from(rows, end);
        }

        if !shape.looks_ahead() {
            self.look_up_page(shape, task, thread, true);
        }
        let ((key, _), page) = (self.own_key(shape, task, thread), self.page);
        let (slot, first_lane) = (pages.size.split(key).1, thread % 32 / 8 * 8);
        let (k, v) = (p.k.at(page, slot, task.head), p.v.at(page, slot, task.head));
        let existing = warp.ballot((page < pages.count) & !self.unseen.contains(key)) >> first_lane;
        if !shape.looks_ahead() {
            // A tall tile has no register to keep the page in during the copies.
            // SAFETY: the launch ahead has ended.
            unsafe { self.turn_page(shape, task, thread) };
        }
        for pass in 0..shape.passes() {
            let own_chunk = |row: u64| {
                let word = |word: u64| warp.shuffle(word as u32, first_lane + pass) as u64;
                (word(row) | word(row >> 32) << 32) + (thread % 8 * 16) as u64
            };
            let k = own_chunk(k);
            copy(pass, existing >> pass & 1 != 0, (k, if shape.v_column() == 0 { k } else { own_chunk(v) }));
        }
        if shape.looks_ahead() {
            // A branch ahead of the shuffles would hold them up, and in most main loops ptxas starts this look-up early.
            // SAFETY: the launch ahead has ended.
            unsafe { self.turn_page(shape, task, thread) };
        }
    }
}
