//! The warps that load: one finds tasks and loads their Q, one loads K, and one loads V.

use core::mem::offset_of;

use super::schedule::{find_task, last_key_tile};
use super::{FIRST_TILES_THREADS, Pipeline};
use crate::abi::attention::WgmmaParams;
use crate::abi::swizzle::PANEL_COLUMNS;
use crate::attention::task::{SharedTask, Task};
use crate::attention::tma::{Source, UsedRows};
use crate::ptx::param::ParamAddress;
use crate::ptx::warp::lane_id_here;
use crate::ptx::{cp_async, tma};
use crate::tile::compiler::rolled;
use crate::tile::{Barrier, Float16, InShared, Ring, SharedTile, StageRef, Team, Warp};

const Q_MAP: usize = offset_of!(WgmmaParams, q);
pub const K_MAP: usize = offset_of!(WgmmaParams, k);
pub const V_MAP: usize = offset_of!(WgmmaParams, v);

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
pub unsafe fn post_tasks<T: Float16, const D: usize, const V: usize, const R: usize, const N: usize>(
    pipeline: Pipeline<T, D, V, R, N>,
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
        if p.common.schedule.packing.get() > 1 {
            // SAFETY: the stage is acquired.
            unsafe { gather_queries(p, warp, posted, q) };
        } else if warp.elect() {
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

/// Fills a stage with a tile of Q whose rows go through a key head's query heads, and then through the tokens. For most
/// numbers of heads that is no box for TMA, so it is copied four rows at a time. What does not exist is zero.
///
/// # Safety
/// Launched as planned, and the stage is acquired.
#[inline(always)]
unsafe fn gather_queries<T: Float16, const R: usize, const D: usize>(
    p: &WgmmaParams,
    warp: Warp,
    task: StageRef<SharedTask>,
    q: StageRef<SharedTile<T, R, D>>,
) {
    let (task, rows, chunk) = (task.read(), SharedTile::<T, R, D>::ROWS, lane_id_here() % 8);
    for four in rolled(0..rows / 4) {
        let row = 4 * four + lane_id_here() / 8;
        let (token, head) = task.token_and_head(&p.common, task.item.tile * rows + row);
        let from = p.q_rows.at(task.item.batch, task.item.q_start + token, head) + 16 * chunk as u64;
        for panel in 0..SharedTile::<T, R, D>::PANELS {
            let column = panel * PANEL_COLUMNS;
            let exists = (token < task.item.q_len) & (column + 8 * chunk < p.q_columns);
            // SAFETY: the chunk is this lane's, and is read only if it is in Q.
            unsafe {
                cp_async::copy_or_zero(q.chunk_address(panel, row, chunk), from + 2 * column as u64, exists)
            };
        }
    }
    cp_async::commit_group();
    cp_async::wait_group::<0>();
    tma::fence_proxy_async();
    warp.sync();
    if warp.elect() {
        // SAFETY: this takes the place of the stage's `expect`, after all writes to it.
        unsafe { q.mark_full() };
    }
}

/// Visits the key tiles of all the CTA's tasks, in the consumers' order, with the first key of each.
///
/// # Safety
/// The rings are published, and the warp is one of those that the ring of tasks counts on. It calls this once.
#[inline(always)]
pub unsafe fn for_each_key_tile<
    T: Float16,
    const D: usize,
    const V: usize,
    const R: usize,
    const N: usize,
>(
    pipeline: Pipeline<T, D, V, R, N>,
    warp: Warp,
    mut visit: impl FnMut(&Task, u32),
) {
    // SAFETY: each task is released after its last tile.
    let mut tasks = unsafe { pipeline.tasks.consumer(warp) };
    let (mut posted, mut keys_done) = (tasks.wait(), 0);
    loop {
        let task = posted.read();
        if !task.exists() {
            break;
        }
        let first_key = last_key_tile(pipeline.tile, task.keys) - keys_done;
        visit(&task, first_key);
        keys_done += pipeline.tile.keys;
        if first_key == task.keys.start {
            warp.sync();
            tasks.release(posted);
            (posted, keys_done) = (tasks.wait(), 0);
        }
    }
}

/// Loads every task's tiles of K, or of V, into that tensor's `ring`.
///
/// # Safety
/// Launched as planned, and `maps` is the address of the parameters. One warp calls it for each tensor, once the rings
/// are published. If there is a task, the first consumer arrives at [`Barrier::FirstTiles`] once.
#[inline(always)]
pub unsafe fn load_key_tiles<
    T: Float16,
    const D: usize,
    const V: usize,
    const R: usize,
    const N: usize,
    const W: usize,
>(
    pipeline: Pipeline<T, D, V, R, N>,
    ring: Ring<SharedTile<T, N, W>>,
    maps: ParamAddress,
    warp: Warp,
    tensor: Tensor,
) {
    let (tile, p, is_v) = (pipeline.tile, pipeline.p, tensor == Tensor::V);
    let map = maps.generic(if is_v { V_MAP } else { K_MAP });
    // SAFETY: this warp alone fills its ring. Only the warp for V uses `landed`, where it waits for its own copy before
    // it starts another, so no release is needed. The first task is there from the start, and is released below.
    let (mut ring, mut untidy, first_task) =
        unsafe { (ring.producer(), pipeline.landed[1].consumer(warp), pipeline.tasks.stages().get(0)) };

    // The first V is not needed yet, and across the whole GPU it would compete with the first K for memory.
    if is_v && first_task.read().exists() {
        // SAFETY: the caller's promise.
        unsafe { Barrier::FirstTiles.sync(FIRST_TILES_THREADS) };
    }
    let load = #[inline(always)]
    |task: &Task, first_key: u32| {
        // SAFETY: the tile is one of the task's.
        let source = unsafe { Source::locate(p, task, first_key) };
        let stage = ring.acquire();

        // Rows of V that are not in use are cleared before the consumers hear of the tile.
        let used = || UsedRows::new(p, task, first_key);
        let is_untidy = (is_v & (p.has_unused_slots != 0)) && !used().are_all();
        // SAFETY: the stage is acquired. The copy's bytes count on one barrier, which expects them. The CTAs of a cluster
        // have the same keys, so they agree on which tiles each loads for itself.
        unsafe {
            let full = if is_untidy { untidy.peek().full } else { stage.full };
            source.copy((p, map, p.multicasts(tile) & !is_untidy), warp, task, *stage, full);
        }
        if is_untidy {
            untidy.wait();
            // SAFETY: the copy has landed, and the consumers are still waiting. It was not multicast.
            unsafe { used().clear_others(warp, *stage) };
            tma::fence_proxy_async();
            warp.sync();
            if warp.elect() {
                // SAFETY: this takes the place of the stage's `expect`, after all writes to it.
                unsafe { stage.mark_full() };
            }
        }
    };
    // SAFETY: the caller's promise.
    unsafe { for_each_key_tile(pipeline, warp, load) };
    ring.drain();
}
