//! The warps that load: one finds tasks and loads their Q, one loads K and one V.

use core::mem::offset_of;

use super::task::Task;
use super::{Block, STARTED};
use crate::abi::attention::{UNPAIRED, WgmmaParams};
use crate::abi::status;
use crate::abi::swizzle::PANEL_COLUMNS;
use crate::attention::sequence;
use crate::old_tile::{Element, Ring, SharedTile, Stage, warp};
use crate::ptx::param::ParamAddress;
use crate::ptx::warp::{elect, lane_id, shuffle_idx, sync_warp};
use crate::ptx::{math, shared, thread, tma};

const Q_MAP: usize = offset_of!(WgmmaParams, q);
const K_MAP: usize = offset_of!(WgmmaParams, k);
const V_MAP: usize = offset_of!(WgmmaParams, v);

/// # Safety
/// `maps` is the address of [`WgmmaParams`].
#[inline(always)]
pub unsafe fn prefetch_maps(maps: ParamAddress) {
    tma::prefetch_map(maps.generic(Q_MAP));
    tma::prefetch_map(maps.generic(K_MAP));
    tma::prefetch_map(maps.generic(V_MAP));
}

/// Loads each task's Q, and posts the next task. Rows past a sequence's end may belong to the next one; their
/// results are not stored.
///
/// # Safety
/// Launched as planned; one whole warp calls it. TMA keeps within the map, and delivers whole boxes.
#[inline(always)]
pub unsafe fn post_tasks<T: Element, const D: usize, const N: usize>(
    mut block: Block<T, D, N>,
    maps: ParamAddress,
) {
    let mut slot = block.tasks.pass();
    for next_wave in 1.. {
        let task = Task::read(block.slot(slot));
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
                tma::load_4d(block.q_tile(stage, 0).panel_row(panel, 0), maps.generic(Q_MAP), at, stage.full);
            }
        }
        // The later a task is claimed from a list, the better blocks balance. Where Q has one stage and
        // stays there, waiting for it would hold up K and V.
        if block.p.common.schedule.items != 0 && (block.shape.q_in_registers || block.shape.q_stages() > 1) {
            block.queries.await_empty();
        }
        slot = block.tasks.acquire();
        let next = Task::find(block.shape, block.p, maps, next_wave);
        if elect() {
            next.write(block.slot(slot));
            slot.fill();
        }
        sync_warp();
    }
}

/// Loads every task's blocks of V, or of K.
///
/// # Safety
/// Launched as planned; one whole warp calls it for K and one for V. `tail` is a ring of one stage that
/// only the second uses. If there is a task, the second meets the first consumer at [`STARTED`].
#[inline(always)]
pub unsafe fn load_blocks<T: Element, const D: usize, const N: usize>(
    mut block: Block<T, D, N>,
    maps: ParamAddress,
    of_values: bool,
    mut tail: Ring,
) {
    let (mut ring, map) =
        if of_values { (block.values, maps.generic(V_MAP)) } else { (block.keys, maps.generic(K_MAP)) };
    let (mut slot, mut passed) = (block.tasks.next_full(), 0);
    // The first V is not needed yet, and would hold up the first K of the whole chip.
    if of_values && Task::read(block.slot(slot)).exists() {
        thread::bar_sync(STARTED[0], STARTED[1]);
    }
    loop {
        let task = Task::read(block.slot(slot));
        if !task.exists() {
            break;
        }
        let first_key = task.last_block - passed;
        let outer = block.locate(&task, first_key);
        let stage = ring.acquire();
        // A weight of zero does not cancel NaN, so rows of V past the end are cleared before the
        // consumers hear of the block.
        let used_rows = task.work.item.k_len.saturating_sub(first_key);
        let clear = of_values & (block.p.unused_slots != 0) & (used_rows < block.shape.keys);
        let tile = block.kv_tile(of_values, stage);
        block.copy(map, &task, first_key, outer, tile, if clear { tail.current() } else { stage });
        if clear {
            tail.next_full();
            clear_rows(tile, used_rows);
            if elect() {
                stage.fill();
            }
        }
        passed += block.shape.keys;
        if first_key == task.keys[0] {
            sync_warp();
            block.tasks.release(slot);
            (slot, passed) = (block.tasks.next_full(), 0);
        }
    }
    ring.drain();
}

/// Zeroes a tile from row `first` on, for the tensor cores to read.
///
/// # Safety
/// Collective over the warp, which holds the tile; its copy has landed. Blocks with unused slots are never
/// paired, so no other block writes here.
#[inline(always)]
unsafe fn clear_rows<T: Element, const D: usize, const N: usize>(tile: SharedTile<T, N, D>, first: u32) {
    for four in first / 4..math::opaque(4 * N as u32) {
        let row = 4 * four + lane_id() / 8;
        for panel in 0..SharedTile::<T, N, D>::PANELS {
            shared::st_v4_if(tile.panel_row(panel, row) + lane_id() % 8 * 16, [0; 4], row >= first);
        }
    }
    tma::fence_proxy_async();
    sync_warp();
}

impl<T: Element, const D: usize, const N: usize> Block<'_, T, D, N> {
    /// A block is copied in pieces. This gives lane `i` the sequence or the page of piece `i`. One past the
    /// last page loads zeros.
    ///
    /// # Safety
    /// As [`load_blocks`]. Only pieces that start within the task's keys are looked up.
    #[inline(always)]
    unsafe fn locate(&self, task: &Task, first_key: u32) -> u32 {
        let (p, batch, row) = (&self.p.common, task.work.item.batch, lane_id() * self.p.piece.get());
        if p.pages.table == 0 {
            return batch;
        }
        let wanted = (row < self.shape.keys) & (first_key + row < task.keys[1]);
        let page = sequence::table_entry(&p.pages, batch, first_key + row, wanted);
        sequence::report(&p.lengths, if wanted & (page >= p.pages.count) { status::PAGE_ID } else { 0 });
        page.min(p.pages.count)
    }

    /// Copies the block at `first_key` to `tile`, counting its bytes on `stage`. A pair's blocks each copy
    /// every other piece, into both.
    ///
    /// # Safety
    /// As [`load_blocks`], and the tile and the stage are acquired. TMA keeps within the map, and always
    /// delivers whole boxes, so the stage gets the bytes it expects.
    #[inline(always)]
    unsafe fn copy(
        &self,
        map: u64,
        task: &Task,
        first_key: u32,
        outer: u32,
        tile: SharedTile<T, N, D>,
        stage: Stage,
    ) {
        let (p, rows, paired) = (self.p, self.p.piece.get(), self.p.pairing_for(self.shape) != UNPAIRED);
        let head = p.group.quotient(task.work.head);
        if elect() {
            stage.expect(self.shape.stage_bytes());
        }
        let send = #[inline(always)]
        |row: u32, token: u32, outer: u32| {
            let to = |panel: u32| tile.panel_row(panel, row);
            let (panels, at) =
                (0..SharedTile::<T, N, D>::PANELS, |panel: u32| [panel * PANEL_COLUMNS, token, head, outer]);
            match elect() {
                true if paired => {
                    panels.for_each(|panel| tma::load_4d_multicast(to(panel), map, at(panel), stage.full))
                }
                true => panels.for_each(|panel| tma::load_4d(to(panel), map, at(panel), stage.full)),
                false => {}
            }
        };
        let mut piece = if paired { thread::block_idx_x() % 2 } else { 0 };
        if p.common.pages.table == 0 {
            // Each block has one piece.
            return send(piece * rows, task.work.item.k_start + first_key + piece * rows, outer);
        }
        let token = p.common.pages.size.split(first_key + lane_id() * rows).1;
        while piece * rows < self.shape.keys {
            let of_piece = |value: u32| warp::uniform(shuffle_idx(value, piece));
            send(piece * rows, of_piece(token), of_piece(outer));
            piece += 1 + paired as u32;
        }
    }
}
