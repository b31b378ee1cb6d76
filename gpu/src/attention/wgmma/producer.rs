//! The warps that load: one finds tasks and loads their Q, one loads K, and one loads V.

use core::mem::offset_of;

use super::schedule::{find_task, last_key_tile};
use super::{FIRST_TILES_THREADS, Pipeline};
use crate::abi::attention::WgmmaParams;
use crate::abi::status;
use crate::attention::sequence::{self, Faults};
use crate::attention::task::Task;
use crate::ptx::param::ParamAddress;
use crate::ptx::warp::lane_id;
use crate::ptx::{mbarrier, thread, tma};
use crate::tile::{Barrier, Float16, InShared, SharedTile, Team, Warp};

const Q_MAP: usize = offset_of!(WgmmaParams, q);
const K_MAP: usize = offset_of!(WgmmaParams, k);
const V_MAP: usize = offset_of!(WgmmaParams, v);

#[derive(Clone, Copy, PartialEq)]
pub enum Tensor {
    K,
    V,
}

/// # Safety
/// `maps` is the address of the kernel's [`WgmmaParams`].
#[inline(always)]
pub unsafe fn prefetch_maps(maps: ParamAddress) {
    // SAFETY: the caller's promise.
    unsafe {
        tma::prefetch_map(maps.generic(Q_MAP));
        tma::prefetch_map(maps.generic(K_MAP));
        tma::prefetch_map(maps.generic(V_MAP));
    }
}

/// Loads each task's Q, and then posts the next task. Rows past the end of a sequence may belong to the next one; their
/// results are not stored.
///
/// # Safety
/// Launched as planned, and `maps` is the address of the parameters. The warp that wrote the first task calls it, once
/// the rings are published.
#[inline(always)]
pub unsafe fn post_tasks<T: Float16, const D: usize, const R: usize, const N: usize>(
    pipeline: Pipeline<T, D, R, N>,
    maps: ParamAddress,
    warp: Warp,
) {
    let (tile, p) = (pipeline.tile, pipeline.p);
    // SAFETY: this warp alone fills both rings, and its elected lane fills each stage that it acquires.
    let (mut tasks, mut queries) = unsafe { (pipeline.tasks.producer(), pipeline.queries.producer()) };
    // SAFETY: this is the first lap. The kernel's start has already filled the stage.
    let mut posted = unsafe { tasks.acquire_unchecked() };
    for next_wave in 1.. {
        let task = posted.read();
        if !task.exists() {
            break;
        }
        let q = queries.acquire();
        if warp.elect() {
            let corner = [0, task.item.q_start + task.item.tile * tile.rows, task.head, task.item.batch];
            // SAFETY: the stage is acquired. TMA keeps within the map, and always delivers whole boxes.
            unsafe {
                q.expect(SharedTile::<T, R, D>::BYTES);
                q.load_by_tma(0, maps.generic(Q_MAP), corner, q.full);
            }
        }
        // The later a ticket is drawn, the better the CTAs balance, so wait until the next Q could be loaded. If Q
        // occupies its only stage for the whole task, that would hold up the next K and V.
        if !p.common.schedule.is_static() && (tile.q_in_registers || tile.q_stages() > 1) {
            queries.wait_until_empty();
        }
        posted = tasks.acquire();
        // SAFETY: this is the wave after that of a task that exists.
        let next = unsafe { find_task(tile, p, maps, warp, next_wave) };
        if warp.elect() {
            // SAFETY: the stage is acquired, and the other lanes have finished waiting for it.
            unsafe {
                posted.write(&next);
                posted.mark_full();
            }
        }
        warp.sync();
    }
}

/// Loads every task's tiles of K, or of V.
///
/// # Safety
/// Launched as planned, and `maps` is the address of the parameters. One warp calls it for each tensor, once the rings
/// are published. If there is a task, the first consumer arrives at [`Barrier::FirstTiles`] once.
#[inline(always)]
pub unsafe fn load_key_tiles<T: Float16, const D: usize, const R: usize, const N: usize>(
    pipeline: Pipeline<T, D, R, N>,
    maps: ParamAddress,
    warp: Warp,
    tensor: Tensor,
) {
    let (tile, p, is_v) = (pipeline.tile, pipeline.p, tensor == Tensor::V);
    let (ring, map) =
        if is_v { (pipeline.values, maps.generic(V_MAP)) } else { (pipeline.keys, maps.generic(K_MAP)) };
    // SAFETY: this warp alone fills its ring, and releases each task after the task's last tile. Only the warp for V
    // uses `value_fixup`, where it waits for its own copy before it starts another, so no release is needed.
    let (mut ring, mut tasks, mut untidy) =
        unsafe { (ring.producer(), pipeline.tasks.consumer(warp), pipeline.value_fixup.consumer(warp)) };

    let (mut posted, mut keys_done) = (tasks.wait(), 0);
    // The first V is not needed yet, and across the whole GPU it would compete with the first K for memory.
    if is_v && posted.read().exists() {
        // SAFETY: the caller's promise.
        unsafe { Barrier::FirstTiles.sync(FIRST_TILES_THREADS) };
    }
    loop {
        let task = posted.read();
        if !task.exists() {
            break;
        }
        let first_key = last_key_tile(tile, task.keys) - keys_done;
        // SAFETY: the tile is one of the task's.
        let source = unsafe { pipeline.locate(&task, first_key) };
        let stage = ring.acquire();

        // A probability of zero does not cancel NaN in V. So where a tile holds slots that no query sees, before the
        // first query's window or past the sequence's end, those rows are cleared before the consumers hear of it.
        let first_used =
            p.common.window.keys(0, task.item.q_len, task.item.k_len).start.saturating_sub(first_key);
        let used_end = task.item.k_len.saturating_sub(first_key);
        let is_untidy = is_v & (p.has_unused_slots != 0) & ((first_used > 0) | (used_end < tile.keys));
        // SAFETY: the stage is acquired. The copy's bytes count on one barrier, which expects them.
        unsafe {
            let full = if is_untidy { untidy.peek().full } else { stage.full };
            pipeline.copy(warp, map, &task, source, *stage, full);
        }
        if is_untidy {
            untidy.wait();
            // SAFETY: the copy has landed, and the consumers are still waiting. A launch with unused slots has no
            // multicast, so no other CTA writes here. A task starts less than one box before its first visible key.
            unsafe {
                stage.clear_rows(warp, 0..first_used);
                stage.clear_rows(warp, used_end.min(tile.keys)..tile.keys);
            }
            tma::fence_proxy_async();
            warp.sync();
            if warp.elect() {
                // SAFETY: this takes the place of the stage's `expect`, after all writes to it.
                unsafe { stage.mark_full() };
            }
        }

        keys_done += tile.keys;
        if first_key == task.keys.start {
            warp.sync();
            tasks.release(posted);
            (posted, keys_done) = (tasks.wait(), 0);
        }
    }
    ring.drain();
}

/// Where a key tile is in K or V. It is copied as one or more TMA boxes.
#[derive(Clone, Copy)]
struct Source {
    first_key: u32,
    /// In lane `i`, the outermost coordinate of box `i`: the sequence, or the page. For a bad page, or for a box beyond
    /// the task's keys, it is one past the last page, which loads zeros.
    outer: u32,
}

impl<T: Float16, const D: usize, const R: usize, const N: usize> Pipeline<'_, T, D, R, N> {
    /// Looks up where the key tile at `first_key` is.
    ///
    /// # Safety
    /// Launched as planned, and the task has a key tile at `first_key`.
    #[inline(always)]
    unsafe fn locate(&self, task: &Task, first_key: u32) -> Source {
        let (p, row) = (&self.p.common, lane_id() * self.p.box_keys.get());
        if !p.pages.are_used() {
            return Source { first_key, outer: task.item.batch };
        }
        let wanted = (row < self.tile.keys) & (first_key + row < task.keys.end);
        // SAFETY: a task's keys are within its sequence, and the launch ahead has ended.
        unsafe {
            let page = sequence::page_of(&p.pages, task.item.batch, first_key + row, wanted);
            Faults::when(wanted & (page >= p.pages.count), status::PAGE_ID).report(&p.lengths);
            Source { first_key, outer: page.min(p.pages.count) }
        }
    }

    /// Copies a key tile to `to`, and has the mbarrier `full` expect its bytes. With multicast, each CTA of the cluster
    /// copies every other box, into both.
    ///
    /// # Safety
    /// `map` is that of K or of V. `to` is acquired, with multicast in both CTAs, and `full` awaits one arrival.
    #[inline(always)]
    unsafe fn copy(
        &self,
        warp: Warp,
        map: u64,
        task: &Task,
        Source { first_key, outer }: Source,
        to: SharedTile<T, N, D>,
        full: u32,
    ) {
        let (p, box_keys, multicasts) = (self.p, self.p.box_keys.get(), self.p.multicasts(self.tile));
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
            // Contiguous keys take one box in each CTA.
            return copy_box(index * box_keys, task.item.k_start + first_key + index * box_keys, outer);
        }
        let token = p.common.pages.size.split(first_key + lane_id() * box_keys).1;
        while index * box_keys < self.tile.keys {
            let of_box = |value: u32| warp.uniform(warp.shuffle(value, index));
            copy_box(index * box_keys, of_box(token), of_box(outer));
            index += 1 + multicasts as u32;
        }
    }
}
