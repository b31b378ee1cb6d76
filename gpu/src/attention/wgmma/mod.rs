//! Attention on Hopper. Blocks are persistent: two warps find tasks and load them by TMA, and each
//! consumer warpgroup has 64 rows of a tile.
//!
//! A block's tiles form one stream of key blocks, each tile's from its last to its first. K and V share a
//! ring, in the order K0, K1, V0, K2, V1, ..., because each turn multiplies by one block's K and by the V
//! of the block before. That also holds from one tile to the next, so the tensor cores stay busy there.

mod consumer;
mod producer;
mod task;

use core::marker::PhantomData;

use crate::abi::attention::{UNPAIRED, WgmmaParams, WgmmaTile};
use crate::abi::ring_bytes;
use crate::ptx::param::ParamAddress;
use crate::ptx::warp::elect;
use crate::ptx::wgmma::Accumulator;
use crate::ptx::{shared, thread};
use crate::tile::{Element, Ring, SharedTile, Stage, warp};

/// What producer and consumers both know. `D` and `N` are the head size and the keys, in blocks of 16.
struct Block<'a, T, const D: usize, const N: usize> {
    shape: WgmmaTile,
    p: &'a WgmmaParams,
    tasks: Ring,
    queries: Ring,
    ring: Ring,
    element: PhantomData<T>,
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
    let mut barriers = shared::base() + shape.barrier_offset();
    let mut new_ring = |stages: u32, paired: bool| {
        barriers += ring_bytes(stages);
        Ring::new(barriers - ring_bytes(stages), stages, paired)
    };
    let (tail, tasks) = (new_ring(1, false), new_ring(WgmmaTile::TASK_SLOTS, false));
    let (queries, ring) =
        (new_ring(shape.q_stages(), false), new_ring(shape.stages(), p.pairing != UNPAIRED));
    let warp = warp::index();
    if warp == 0 && elect() {
        producer::prefetch_maps(maps);
        tail.init(1);
        tasks.init(4 * shape.consumers() + 1);
        queries.init(4 * shape.consumers());
        ring.init(4 * shape.consumers());
    }
    ring.publish();
    thread::griddep_wait();
    thread::griddep_launch_dependents();

    let block = Block::<T, D, N> { shape, p, tasks, queries, ring, element: PhantomData };
    if warp < 4 {
        if shape.consumers() == 2 {
            thread::setmaxnreg_dec::<40>()
        } else {
            thread::setmaxnreg_dec::<32>()
        }
        if warp == 0 {
            producer::post_tasks(block, maps);
        } else if warp == 1 {
            producer::load_keys(block, maps, tail);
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
    /// The address of a task.
    #[inline(always)]
    fn slot(&self, stage: Stage) -> u32 {
        shared::base() + self.shape.task_offset() + stage.index * WgmmaTile::TASK_BYTES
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
