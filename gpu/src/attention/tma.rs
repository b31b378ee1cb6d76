//! Copies key tiles by TMA, from a contiguous or a paged cache. Both of Hopper's kernels load their keys this way.

use core::ops::Range;

use super::sequence::{self, Faults};
use super::task::Task;
use crate::abi::attention::WgmmaParams;
use crate::abi::status;
use crate::ptx::warp::lane_id;
use crate::ptx::{mbarrier, thread};
use crate::tile::{Float16, InShared, SharedTile, Warp};

/// Where a tile of `16 * N` keys is in K or V. It is copied as one or more TMA boxes.
#[derive(Clone, Copy)]
pub struct Source<const N: usize> {
    first_key: u32,
    /// In lane `i`, the outermost coordinate of box `i`: the sequence, or the page. For a bad page, or for a box beyond
    /// the task's keys, it is one past the last page, which loads zeros.
    outer: u32,
}

impl<const N: usize> Source<N> {
    const KEYS: u32 = 16 * N as u32;

    /// Looks up where the key tile at `first_key` is.
    ///
    /// # Safety
    /// Launched as planned, and the launch ahead has ended. `first_key` starts a key tile of the task, or follows its last.
    #[inline(always)]
    pub unsafe fn locate(p: &WgmmaParams, task: &Task, first_key: u32) -> Self {
        let (p, row) = (&p.common, lane_id() * p.box_keys.get());
        if !p.pages.are_used() {
            return Self { first_key, outer: task.item.batch };
        }
        let wanted = (row < Self::KEYS) & (first_key + row < task.keys.end);
        // SAFETY: a task's keys are within its sequence, and the launch ahead has ended.
        unsafe {
            let page = sequence::page_of(&p.pages, task.item.batch, first_key + row, wanted);
            Faults::when(wanted & (page >= p.pages.count), status::PAGE_ID).report(&p.lengths);
            Self { first_key, outer: page.min(p.pages.count) }
        }
    }

    #[inline(always)]
    pub fn first_key(self) -> u32 {
        self.first_key
    }

    /// Copies the key tile to `to`, and has the mbarrier `full` expect its bytes. If it `multicasts`, each CTA of the
    /// cluster copies every other box, into both.
    ///
    /// # Safety
    /// `map` is that of K or of V. `to` is acquired, with multicast in both CTAs, and `full` awaits one arrival.
    #[inline(always)]
    pub unsafe fn copy<T: Float16, const D: usize>(
        self,
        (p, map, multicasts): (&WgmmaParams, u64, bool),
        warp: Warp,
        task: &Task,
        to: SharedTile<T, N, D>,
        full: u32,
    ) {
        let (Self { first_key, outer }, box_keys) = (self, p.box_keys.get());
        let key_head = p.group.quotient(task.head);
        if warp.elect() {
            // SAFETY: TMA always delivers whole boxes, so exactly these bytes arrive.
            unsafe { mbarrier::arrive_expect_tx(full, SharedTile::<T, N, D>::BYTES) };
        }
        let copy_box = #[inline(always)]
        |row: u32, token: u32, outer: u32| {
            let corner = [0, token, key_head, outer];
            // SAFETY: the box lies within the tile, and TMA keeps within the map.
            unsafe {
                match warp.elect() {
                    true if multicasts => to.multicast_by_tma(row, map, corner, full),
                    true => to.load_by_tma(row, map, corner, full),
                    false => {}
                }
            }
        };
        let mut index = if multicasts { thread::block_idx_x() % 2 } else { 0 };
        if !p.common.pages.are_used() {
            // Contiguous keys take one box for each CTA of the cluster.
            loop {
                copy_box(index * box_keys, task.item.k_start + first_key + index * box_keys, outer);
                index += 1 + multicasts as u32;
                if index * box_keys >= Self::KEYS {
                    return;
                }
            }
        }
        let token = p.common.pages.size.split(first_key + lane_id() * box_keys).1;
        while index * box_keys < Self::KEYS {
            let of_box = |value: u32| warp.uniform(warp.shuffle(value, index));
            copy_box(index * box_keys, of_box(token), of_box(outer));
            index += 1 + multicasts as u32;
        }
    }
}

/// The rows of a tile of `16 * N` keys that are in use. The others, before the first query's window or past the
/// sequence's end, may hold NaN, which a probability of zero would not cancel. So they are cleared before `P V`.
pub struct UsedRows<const N: usize>(Range<u32>);

impl<const N: usize> UsedRows<N> {
    const KEYS: u32 = 16 * N as u32;

    /// For the task's key tile at `first_key`.
    #[inline(always)]
    pub fn new(p: &WgmmaParams, task: &Task, first_key: u32) -> Self {
        Self::starting_at(p.common.window.keys(0, task.item.q_len, task.item.k_len).start, task, first_key)
    }

    /// The same, if the first key that any query sees is `first_used`.
    #[inline(always)]
    pub fn starting_at(first_used: u32, task: &Task, first_key: u32) -> Self {
        Self(first_used.saturating_sub(first_key)..task.item.k_len.saturating_sub(first_key))
    }

    #[inline(always)]
    pub fn are_all(&self) -> bool {
        (self.0.start == 0) & (self.0.end >= Self::KEYS)
    }

    /// Zeroes the other rows. A proxy fence must follow before wgmma reads them.
    ///
    /// # Safety
    /// The tile's copy has landed, and it is this warp's to write.
    #[inline(always)]
    pub unsafe fn clear_others<T: Float16, const D: usize>(&self, warp: Warp, tile: SharedTile<T, N, D>) {
        // SAFETY: the rows lie within the tile, since a task starts less than one box before its first visible key.
        unsafe {
            tile.clear_rows(warp, 0..self.0.start);
            tile.clear_rows(warp, self.0.end.min(Self::KEYS)..Self::KEYS);
        }
    }
}
