//! Attention on Hopper. Blocks are persistent. Three warps load by TMA, one each for Q, K and V, and each
//! consumer warpgroup has 64 rows of a tile.
//!
//! A block's tiles form one stream of key blocks, each tile's from its last to its first. Each turn
//! multiplies by one block's K and by the V of the block before. That also holds from one tile to the
//! next, so the tensor cores stay busy there.

mod consumer;
mod producer;
mod task;

use core::marker::PhantomData;

use super::prefetch;
use crate::abi::attention::{UNPAIRED, WORK_BYTES, WgmmaParams, WgmmaTile};
use crate::abi::ring_bytes;
use crate::old_tile::{Element, Ring, SharedTile, Stage, producer_first, warp};
use crate::ptx::param::ParamAddress;
use crate::ptx::warp::{elect, sync_warp};
use crate::ptx::wgmma::Width as Accumulator;
use crate::ptx::{shared, thread};
use task::Task;

/// The named barrier at which the first consumer tells the producer that the first Q and K have come, and its threads.
const STARTED: [u32; 2] = [4, 128 + 32];

/// What producer and consumers both know. `D` and `N` are the head size and the keys, in blocks of 16.
struct Block<'a, T, const D: usize, const N: usize> {
    shape: WgmmaTile,
    p: &'a WgmmaParams,
    tasks: Ring,
    queries: Ring,
    keys: Ring,
    values: Ring,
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
    let (queries, paired) = (new_ring(shape.q_stages(), false), p.pairing_for(shape) != UNPAIRED);
    let (keys, values) = (new_ring(shape.stages(), paired), new_ring(shape.stages(), paired));
    let warp = warp::index();
    if warp == 1 {
        prefetch::start(&p.common.prefetch);
    }
    if warp == 2 && elect() {
        producer::prefetch_maps(maps);
    }
    if warp == 3 {
        if elect() {
            tail.init(1);
            tasks.init(4 * shape.consumers() + 2);
            queries.init(4 * shape.consumers());
            keys.init(4 * shape.consumers());
            values.init(4 * shape.consumers());
        }
        sync_warp();
        // The first task is written before the barriers are published, which posts it.
        if elect() {
            tasks.current().fill();
        }
    }
    thread::griddep_wait();
    thread::griddep_launch_dependents();
    let block = Block::<T, D, N> { shape, p, tasks, queries, keys, values, element: PhantomData };
    if warp == 0 {
        let task = Task::find(shape, p, maps, 0);
        if elect() {
            task.write(block.slot(tasks.current()));
        }
    }
    keys.publish();

    if warp >= 4 {
        producer_first();
        match shape.consumers() {
            1 => thread::setmaxnreg_inc::<216>(),
            2 => thread::setmaxnreg_inc::<232>(),
            _ => thread::setmaxnreg_inc::<160>(),
        }
        consumer::run(block, warp - 4);
    } else {
        if shape.consumers() < 3 {
            thread::setmaxnreg_dec::<40>()
        } else {
            thread::setmaxnreg_dec::<32>()
        }
        if warp == 0 {
            producer::post_tasks(block, maps);
        } else if warp < 3 {
            producer::load_blocks(block, maps, warp == 2, tail);
        }
    }
}

impl<T: Element, const D: usize, const N: usize> Block<'_, T, D, N> {
    /// The address of a task.
    #[inline(always)]
    fn slot(&self, stage: Stage) -> u32 {
        shared::base() + self.shape.task_offset() + stage.index * WORK_BYTES
    }

    /// The 64 rows of Q from `row` on.
    #[inline(always)]
    fn q_tile(&self, stage: Stage, row: u32) -> SharedTile<T, 4, D> {
        SharedTile::within(shared::base() + stage.index * self.shape.q_bytes(), self.shape.rows, row)
    }

    /// A block of V, or of K.
    #[inline(always)]
    fn kv_tile(&self, of_values: bool, stage: Stage) -> SharedTile<T, N, D> {
        let index = stage.index + if of_values { self.shape.stages() } else { 0 };
        SharedTile::at(shared::base() + self.shape.stage_offset() + index * self.shape.stage_bytes())
    }
}
