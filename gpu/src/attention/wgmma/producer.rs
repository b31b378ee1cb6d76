//! The warp that loads Q, K and V.

use core::mem::offset_of;

use super::{Block, Task};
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

/// Loads every task's blocks in the consumers' order.
///
/// # Safety
/// Launched as planned; one whole warp calls it. `tail` is a ring of one stage that nobody else uses.
#[inline(always)]
pub unsafe fn run<T: Element, const D: usize, const N: usize>(
    mut block: Block<T, D, N>,
    maps: ParamAddress,
    mut tail: Ring,
) {
    let mut owed = None;
    while let Some(task) = block.task() {
        block.load_q(maps, &task);
        let mut first_key = task.last_block;
        loop {
            let source = block.locate(&task, first_key);
            let stage = block.ring.acquire();
            block.copy(maps.0 + K_MAP, source, block.kv_tile(stage), stage);
            if let Some(previous) = owed.replace(source) {
                block.load_v(maps, previous, &mut tail);
            }
            if first_key == task.keys[0] {
                break;
            }
            first_key -= block.shape.keys;
        }
    }
    if let Some(last) = owed {
        block.load_v(maps, last, &mut tail);
    }
    block.ring.drain();
}

impl<T: Element, const D: usize, const N: usize> Block<'_, T, D, N> {
    /// # Safety
    /// As [`run`]. Rows past the sequence's end may belong to the next one; their results are not stored.
    #[inline(always)]
    unsafe fn load_q(&mut self, maps: ParamAddress, task: &Task) {
        let (stage, item) = (self.queries.acquire(), &task.work.item);
        if elect() {
            stage.expect(self.shape.q_bytes());
            for panel in 0..SharedTile::<T, 4, D>::PANELS {
                let at = [
                    panel * PANEL_COLUMNS,
                    item.q_start + item.tile * self.shape.rows,
                    task.work.head,
                    item.batch,
                ];
                tma::load_4d(self.q_tile(stage, 0).panel_row(panel, 0), maps.0 + Q_MAP, at, stage.full);
            }
        }
    }

    /// # Safety
    /// As [`run`]. Only pieces that start within the task's keys are looked up.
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
    /// As [`run`], and the tile and the stage are acquired. TMA keeps within the map, and always delivers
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
    /// As [`run`]. Blocks with unused slots are never paired. The clearing follows the copy by `tail`, and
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
