//! Attention on Hopper. Blocks are persistent: one warp loads by TMA, and each consumer warpgroup has 64
//! rows of a tile.
//!
//! A block's tiles form one stream of key blocks, each tile's from its last to its first. K and V share a
//! ring, in the order K0, K1, V0, K2, V1, ..., because each turn multiplies by one block's K and by the V
//! of the block before. That also holds from one tile to the next, so the tensor cores stay busy there.

mod consumer;
mod producer;

use super::work::Work;
use crate::abi::attention::{PAIR_HEADS, PAIR_TILES, UNPAIRED, WgmmaParams, WgmmaTile};
use crate::abi::ring_bytes;
use crate::ptx::param::ParamAddress;
use crate::ptx::warp::elect;
use crate::ptx::wgmma::Accumulator;
use crate::ptx::{shared, thread};
use crate::tile::{Element, Ring, SharedTile, Stage, warp};

/// A tile and its keys. It has at least one block, which is all hidden if there are no keys.
#[derive(Clone, Copy)]
struct Task {
    work: Work,
    keys: [u32; 2],
    /// The first key of its last block.
    last_block: u32,
}

/// What producer and consumers both know. `D` and `N` are the head size and the keys, in blocks of 16.
struct Block<'a, T, const D: usize, const N: usize> {
    shape: WgmmaTile,
    p: &'a WgmmaParams,
    queries: Ring,
    ring: Ring,
    wave: u32,
    element: core::marker::PhantomData<T>,
}

/// The kernel.
///
/// # Safety
/// Launched as planned. Both roles walk the same tasks and blocks, so they agree on the rings' stages.
#[inline(always)]
pub unsafe fn run<T: Element, const D: usize, const N: usize>(
    shape: WgmmaTile,
    p: &WgmmaParams,
    maps: ParamAddress,
) where
    [[f32; 8]; D]: Accumulator,
    [[f32; 8]; N]: Accumulator,
{
    let barriers = shared::base() + shape.barrier_offset();
    let tail = Ring::new(barriers, 1, false);
    let queries = Ring::new(barriers + ring_bytes(1), shape.q_stages(), false);
    let ring = Ring::new(barriers + ring_bytes(1 + shape.q_stages()), shape.stages(), p.pairing != UNPAIRED);
    let warp = warp::index();
    if warp == 0 && elect() {
        producer::prefetch_maps(maps);
        tail.init(1);
        queries.init(4 * shape.consumers());
        ring.init(4 * shape.consumers());
    }
    ring.publish();
    thread::griddep_wait();
    thread::griddep_launch_dependents();

    let block = Block::<T, D, N> { shape, p, queries, ring, wave: 0, element: core::marker::PhantomData };
    if warp < 4 {
        if shape.consumers() == 2 {
            thread::setmaxnreg_dec::<40>()
        } else {
            thread::setmaxnreg_dec::<32>()
        }
        if warp == 0 {
            producer::run(block, maps, tail);
        }
    } else {
        if shape.consumers() == 2 {
            thread::setmaxnreg_inc::<232>()
        } else {
            thread::setmaxnreg_inc::<160>()
        }
        consumer::run(block, warp - 4);
    }
}

impl<T: Element, const D: usize, const N: usize> Block<'_, T, D, N> {
    /// This block's next task.
    ///
    /// # Safety
    /// Launched as planned, and any planning kernel has ended.
    #[inline(always)]
    unsafe fn task(&mut self) -> Option<Task> {
        let (p, shape, paired) = (self.p, self.shape, (self.p.pairing != UNPAIRED) as u32);
        let (blocks, index, rank) =
            (thread::grid_dim_x() >> paired, thread::block_idx_x() >> paired, thread::block_idx_x() % 2);
        let mut work = Work::find(&p.common, p.common.schedule.order.place(self.wave, index, blocks)?)?;
        self.wave += 1;
        work.head = if p.pairing == PAIR_HEADS { 2 * work.head + rank } else { work.head };
        work.item.tile = if p.pairing == PAIR_TILES { 2 * work.item.tile + rank } else { work.item.tile };
        // A copy must not cross the end of a page.
        let align = |key: u32| if p.common.pages.table != 0 { key - p.piece.split(key).1 } else { key };
        let keys = work.keys(&p.common, shape.rows, shape.keys, align);
        Some(Task {
            work,
            keys,
            last_block: keys[0] + (keys[1] - keys[0]).saturating_sub(1) / shape.keys * shape.keys,
        })
    }

    /// The 64 rows of Q from `row` on.
    #[inline(always)]
    fn q_tile(&self, stage: Stage, row: u32) -> SharedTile<T, 4, D> {
        SharedTile::within(shared::base() + stage.index * self.shape.q_bytes(), self.shape.rows, row)
    }

    /// A block of K or of V.
    #[inline(always)]
    fn kv_tile(&self, stage: Stage) -> SharedTile<T, N, D> {
        SharedTile::at(shared::base() + self.shape.stage_offset() + stage.index * self.shape.stage_bytes())
    }
}
