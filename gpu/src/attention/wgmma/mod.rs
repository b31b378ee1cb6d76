//! Attention on Hopper, with TMA and wgmma.
//!
//! CTAs are persistent, and their warps are specialised. The first warpgroup is the [`producer`]: one warp finds the
//! CTA's tasks and loads their Q, one loads K, and one loads V. Each further warpgroup is a [`consumer`], and computes
//! 64 rows of the query tile. The two sides meet only in four rings of shared memory: tasks, Q, K and V.
//!
//! The extended tiles add FP8 caches, ALiBi and spans. They load K and V by [`staging`].

mod consumer;
mod producer;
mod schedule;
mod staging;

use core::mem::offset_of;

use self::producer::Tensor;
use super::prefetch;
use super::task::SharedTask;
use crate::abi::attention::{WgmmaParams, WgmmaTile};
use crate::ptx::param::ParamAddress;
use crate::ptx::thread;
use crate::tile::compiler::place_code_after_producers;
use crate::tile::{BarriersOnly, Cta, Float16, Ring, SharedMemory, SharedTile, Team, Warp, Width};

const PRODUCER_WARPS: u32 = 4;
/// The threads that meet at `Barrier::FirstTiles`: the first consumer warpgroup, and the warp that loads V. That warp
/// waits there, so that the first V does not compete for memory with the first Q and K, which are needed sooner.
const FIRST_TILES_THREADS: u32 = 128 + 32;

/// What all warps of a CTA know. `D`, `V`, `R` and `N` are the head sizes of K and of V, the rows of a query tile and the
/// keys of a key tile, in fragments of 16.
#[derive(Clone, Copy)]
struct Pipeline<'a, T, const D: usize, const V: usize, const R: usize, const N: usize> {
    tile: WgmmaTile,
    p: &'a WgmmaParams,
    queries: Ring<SharedTile<T, R, D>>,
    keys: Ring<SharedTile<T, N, D>>,
    values: Ring<SharedTile<T, N, V>>,
    tasks: Ring<SharedTask>,
    /// For K and for V, where a producer warp waits for a tile that it must go over before the consumers see it.
    landed: [Ring<BarriersOnly>; 2],
}

impl<'a, T: Float16, const D: usize, const V: usize, const R: usize, const N: usize>
    Pipeline<'a, T, D, V, R, N>
{
    /// Lays out shared memory.
    #[inline(always)]
    fn new(tile: WgmmaTile, p: &'a WgmmaParams) -> Self {
        let memory = &mut SharedMemory::new(tile.shared_bytes());
        let (queries, keys, values) =
            (memory.array(tile.q_stages()), memory.array(tile.stages()), memory.array(tile.stages()));
        let tasks = memory.array(WgmmaTile::TASK_STAGES);
        Self {
            tile,
            p,
            landed: [
                Ring::new(memory.array(tile.landing_stages()[0]), memory),
                Ring::new(memory.array(tile.landing_stages()[1]), memory),
            ],
            tasks: Ring::new(tasks, memory),
            queries: Ring::new(queries, memory),
            keys: Ring::new(keys, memory).with_multicast(p.multicasts(tile)),
            values: Ring::new(values, memory).with_multicast(p.multicasts(tile)),
        }
    }

    /// Sets up the rings' barriers, and marks the first task's stage as full. That task is written before the rings are published.
    ///
    /// # Safety
    /// One warp calls it. The rings are published after it, and after the first task has been written.
    #[inline(always)]
    unsafe fn init(&self, warp: Warp) {
        let consumer_warps = 4 * self.tile.consumers();
        if warp.elect() {
            // SAFETY: one thread comes here, before the rings are published.
            unsafe {
                self.landed[0].init(1);
                self.landed[1].init(1);
                // The warps that load K and V read the tasks too.
                self.tasks.init(consumer_warps + 2 + self.tile.is_extended as u32);
                self.queries.init(consumer_warps);
                self.keys.init(consumer_warps);
                self.values.init(consumer_warps);
            }
        }
        warp.sync();
        if warp.elect() {
            // SAFETY: nobody waits for the first task before the rings are published.
            unsafe { self.tasks.producer().acquire_unchecked().mark_full() };
        }
    }
}

/// The kernel. `H` is half of `D`.
///
/// # Safety
/// Launched as planned, and `maps` is the address of `p`.
#[inline(always)]
pub unsafe fn run<
    T: Float16,
    const D: usize,
    const V: usize,
    const R: usize,
    const N: usize,
    const H: usize,
>(
    tile: WgmmaTile,
    p: &WgmmaParams,
    maps: ParamAddress,
) where
    [[f32; 8]; V]: Width,
    [[f32; 8]; N]: Width,
{
    let pipeline = Pipeline::<T, D, V, R, N>::new(tile, p);
    // SAFETY: every branch in this kernel is taken by whole warps, or holds no collective call. The CTA has one
    // barrier, which comes before its warps part ways.
    let (warp, cta) = unsafe { (Warp::current(), Cta::current()) };

    // Start up, with the jobs shared out among the warps.
    // SAFETY: launched as planned. Only the first task is found from global memory, and that follows the wait. Nobody
    // reads that task before the rings are published, which every thread of the cluster takes part in.
    unsafe {
        if warp.index() >= PRODUCER_WARPS {
            let offset = offset_of!(WgmmaParams, common.prefetch);
            prefetch::start(&p.common.prefetch, (maps, offset), warp.numbered_after(PRODUCER_WARPS));
        }
        if warp.index() == 2 && warp.elect() {
            producer::prefetch_maps(maps);
        }
        if warp.index() == 3 {
            pipeline.init(warp);
        }
        thread::griddep_wait();
        thread::griddep_launch_dependents();
        if warp.index() == 0 {
            let first_task = schedule::find_task(tile, p, maps, warp, 0);
            if warp.elect() {
                pipeline.tasks.stages().get(0).write(&first_task);
            }
        }
        pipeline.keys.publish(cta);
    }

    // SAFETY: the producer gives up the registers that the consumers take. Each role is played by the warps that its
    // contract names, and all of them go through the same tasks and key tiles in the same order.
    unsafe {
        if warp.index() >= PRODUCER_WARPS {
            place_code_after_producers();
            match tile.consumers() {
                1 => thread::setmaxnreg_inc::<216>(),
                2 if tile.is_extended => thread::setmaxnreg_inc::<224>(),
                2 => thread::setmaxnreg_inc::<232>(),
                _ => thread::setmaxnreg_inc::<160>(),
            }
            consumer::run(pipeline, warp.numbered_after(PRODUCER_WARPS));
        } else {
            match tile.consumers() {
                2 if tile.is_extended => thread::setmaxnreg_dec::<56>(),
                1 | 2 => thread::setmaxnreg_dec::<40>(),
                _ => thread::setmaxnreg_dec::<32>(),
            }
            if warp.index() == 0 {
                producer::post_tasks(pipeline, maps, warp);
            } else if tile.is_extended {
                match warp.index() {
                    1 => staging::copy::<T, D, V, R, N, H>(pipeline, maps, warp),
                    index => {
                        staging::make_ready(pipeline, warp, if index == 2 { Tensor::K } else { Tensor::V })
                    }
                }
            } else if warp.index() == 2 && D != V {
                producer::load_key_tiles(pipeline, pipeline.values, maps, warp, Tensor::V);
            } else if warp.index() < 3 {
                // Where K and V have tiles of one type, their warps share the code, which spares the instruction cache.
                let (ring, tensor) = if D == V && warp.index() == 2 {
                    (core::mem::transmute_copy(&pipeline.values), Tensor::V)
                } else {
                    (pipeline.keys, Tensor::K)
                };
                producer::load_key_tiles(pipeline, ring, maps, warp, tensor);
            }
        }
    }
}
