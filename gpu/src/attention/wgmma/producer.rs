//! The two warps that load: one finds tasks and loads their Q, the other loads K and V.

use core::mem::offset_of;

use super::Block;
use super::task::Task;
use crate::abi::attention::{UNPAIRED, WgmmaParams};
use crate::abi::swizzle::PANEL_COLUMNS;
use crate::attention::sequence;
use crate::ptx::param::ParamAddress;
use crate::ptx::warp::{elect, lane_id, shuffle_idx, sync_warp};
use crate::ptx::{math, shared, thread, tma};
use crate::tile::{Element, Ring, SharedTile, Stage, warp};

const Q_MAP: u64 = offset_of!(WgmmaParams, q) as u64;
const K_MAP: u64 = offset_of!(WgmmaParams, k) as u64;
const V_MAP: u64 = offset_of!(WgmmaParams, v) as u64;

/// Where a block of keys is. It is copied in pieces, and lane `i` knows the place of piece `i`.
#[derive(Clone, Copy)]
struct Source {
    token: u32,
    /// The sequence or the page. One past the last page loads zeros.
    outer: u32,
    head: u32,
    /// Rows from this one on are past the sequence's end.
    used_rows: u32,
}

/// # Safety
/// `maps` is the address of [`WgmmaParams`].
#[inline(always)]
pub unsafe fn prefetch_maps(maps: ParamAddress) {
    tma::prefetch_map(maps.0 + Q_MAP);
    tma::prefetch_map(maps.0 + K_MAP);
    tma::prefetch_map(maps.0 + V_MAP);
}

/// Posts the block's tasks, and loads their Q. Rows past a sequence's end may belong to the next one; their
/// results are not stored.
///
/// # Safety
/// Launched as planned; one whole warp calls it. TMA keeps within the map, and delivers whole boxes.
#[inline(always)]
pub unsafe fn post_tasks<T: Element, const D: usize, const N: usize>(
    mut block: Block<T, D, N>,
    maps: ParamAddress,
) {
    for wave in 0.. {
        let task = Task::find(block.shape, block.p, wave).unwrap_or(Task::END);
        let slot = block.tasks.acquire();
        if elect() {
            task.write(block.slot(slot));
            slot.fill();
        }
        if !task.exists() {
            break;
        }
        let (stage, item) = (block.queries.acquire(), &task.work.item);
        if elect() {
            stage.expect(block.shape.q_bytes());
            for panel in 0..SharedTile::<T, 4, D>::PANELS {
                let at = [
                    panel * PANEL_COLUMNS,
                    item.q_start + item.tile * block.shape.rows,
                    task.work.head,
                    item.batch,
                ];
                tma::load_4d(block.q_tile(stage, 0).panel_row(panel, 0), maps.0 + Q_MAP, at, stage.full);
            }
        }
    }
}

/// Loads every task's blocks of K and V, in the consumers' order.
///
/// # Safety
/// Launched as planned; one whole warp calls it. `tail` is a ring of one stage that nobody else uses.
#[inline(always)]
pub unsafe fn load_keys<T: Element, const D: usize, const N: usize>(
    mut block: Block<T, D, N>,
    maps: ParamAddress,
    mut tail: Ring,
) {
    let (mut slot, mut passed, mut owed) = (block.tasks.next_full(), 0, None);
    loop {
        let task = Task::read(block.slot(slot));
        let first_key = task.last_block - passed;
        let source = block.locate(&task, first_key);
        if task.exists() {
            let stage = block.ring.acquire();
            block.copy(maps.0 + K_MAP, source, block.kv_tile(stage), stage);
        }
        if let Some(previous) = owed.replace(source) {
            block.load_v(maps, previous, &mut tail);
        }
        if !task.exists() {
            break;
        }
        passed += block.shape.keys;
        if first_key == task.keys[0] {
            sync_warp();
            block.tasks.release(slot);
            (slot, passed) = (block.tasks.next_full(), 0);
        }
    }
    block.ring.drain();
}

impl<T: Element, const D: usize, const N: usize> Block<'_, T, D, N> {
    /// # Safety
    /// As [`load_keys`]. Only pieces that start within the task's keys are looked up.
    #[inline(always)]
    unsafe fn locate(&self, task: &Task, first_key: u32) -> Source {
        let (p, item, row) = (self.p, &task.work.item, lane_id() * self.p.piece.get());
        let (mut outer, mut token) = (item.batch, item.k_start + first_key + row);
        if p.common.pages.table != 0 {
            let (wanted, mut faults) = ((row < self.shape.keys) & (first_key + row < task.keys[1]), 0);
            (outer, token) =
                sequence::locate(&p.common.pages, item.batch, first_key + row, wanted, &mut faults);
            sequence::report(&p.common.lengths, faults);
        }
        let used_rows =
            if p.unused_slots != 0 { item.k_len.saturating_sub(first_key) } else { self.shape.keys };
        Source { token, outer, head: p.group.quotient(task.work.head), used_rows }
    }

    /// Copies a block to `tile`, counting its bytes on `stage`. A pair's blocks each copy every other
    /// piece, into both.
    ///
    /// # Safety
    /// As [`load_keys`], and the tile and the stage are acquired. TMA keeps within the map, and always delivers
    /// whole boxes, so the stage gets the bytes it expects.
    #[inline(always)]
    unsafe fn copy(&self, map: u64, source: Source, tile: SharedTile<T, N, D>, stage: Stage) {
        let (rows, paired) = (self.p.piece.get(), self.p.pairing != UNPAIRED);
        if elect() {
            stage.expect(self.shape.stage_bytes());
        }
        let mut piece = if paired { thread::block_idx_x() % 2 } else { 0 };
        while piece * rows < self.shape.keys {
            let of_piece = |value: u32| warp::uniform(shuffle_idx(value, piece));
            let (token, outer) = (of_piece(source.token), of_piece(source.outer));
            if elect() {
                for panel in 0..SharedTile::<T, N, D>::PANELS {
                    let (to, at) = (
                        tile.panel_row(panel, piece * rows),
                        [panel * PANEL_COLUMNS, token, source.head, outer],
                    );
                    if paired {
                        tma::load_4d_multicast(to, map, at, stage.full)
                    } else {
                        tma::load_4d(to, map, at, stage.full)
                    }
                }
            }
            piece += 1 + paired as u32;
        }
    }

    /// Loads a block of V. A weight of zero does not cancel NaN, so rows past the end are cleared before
    /// the consumers hear of the block.
    ///
    /// # Safety
    /// As [`load_keys`]. Blocks with unused slots are never paired. The clearing follows the copy by `tail`, and
    /// precedes the products by the fence.
    #[inline(always)]
    unsafe fn load_v(&mut self, maps: ParamAddress, source: Source, tail: &mut Ring) {
        let stage = self.ring.acquire();
        let (tile, whole) = (self.kv_tile(stage), source.used_rows >= self.shape.keys);
        self.copy(maps.0 + V_MAP, source, tile, if whole { stage } else { tail.current() });
        if whole {
            return;
        }
        tail.next_full();
        for four in source.used_rows / 4..math::opaque(self.shape.keys / 4) {
            let row = 4 * four + lane_id() / 8;
            for panel in 0..SharedTile::<T, N, D>::PANELS {
                shared::st_v4_if(
                    tile.panel_row(panel, row) + lane_id() % 8 * 16,
                    [0; 4],
                    row >= source.used_rows,
                );
            }
        }
        tma::fence_proxy_async();
        sync_warp();
        if elect() {
            stage.fill();
        }
    }
}
