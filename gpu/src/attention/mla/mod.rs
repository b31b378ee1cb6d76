//! Multi-head latent attention on Hopper: wide keys whose first columns are also the values, so that one tile in shared
//! memory serves as both K and V.
//!
//! A CTA has one task, of 64 rows into which a key head's query heads are packed. An output of 64 x 512 in f32 takes half
//! of an SM's registers, and Q takes over a quarter, so the warpgroups divide the steps rather than the rows:
//!
//! | Warpgroup | Holds | For each key tile |
//! |---|---|---|
//! | 0, [`scores`] | Q | `S = Q Kᵀ` and its softmax, then hands P over |
//! | 1 and 2, [`output`] | Half of O each | `O += P V`, under the next tile's `S`. One warp then refills the stage. |
//!
//! With Q in registers, shared memory has room for three key tiles, and `Q Kᵀ` reads little but K from it. K's last panel
//! is no part of V, so P takes its place once the scores are known.
//!
//! Two CTAs can form a cluster that takes 128 rows, in which each loads half of every key tile and multicasts it to both.

mod handover;
mod loader;
mod output;
mod queries;
mod scores;

use core::mem::offset_of;

use self::handover::Handover;
use super::task::{SharedTask, Task};
use crate::abi::attention::{KeyRange, MlaTile, Multicast, WgmmaParams};
use crate::ptx::param::ParamAddress;
use crate::ptx::{thread, tma};
use crate::tile::{Cta, Float16, Ring, SharedMemory, SharedTile, Warp, Width};

/// The keys of a key tile, and the columns of a panel, in fragments of 16.
const N: usize = MlaTile::KEYS as usize / 16;
/// The warps that compute the output, which are the last to read a key tile.
const OUTPUT_WARPS: u32 = 8;
const FIRST_OUTPUT_WARP: u32 = 4;

/// The last panel of a key tile, which first holds K and then P.
#[inline(always)]
fn last_panel<T: Float16, const D: usize>(keys: SharedTile<T, N, D>) -> SharedTile<T, 4, N> {
    keys.panel(SharedTile::<T, N, D>::PANELS - 1)
}

/// What all warps of a CTA know. `D` is K's head size, in fragments of 16.
#[derive(Clone, Copy)]
struct Pipeline<'a, T: Float16, const D: usize> {
    p: &'a WgmmaParams,
    keys: Ring<SharedTile<T, N, D>>,
    query_columns: queries::SharedColumns,
    handover: Handover,
    task: SharedTask,
}

impl<'a, T: Float16, const D: usize> Pipeline<'a, T, D> {
    /// Lays out shared memory.
    ///
    /// # Safety
    /// The task is read only once the ring is published, Q only once it is written, and the handover is used by its
    /// protocol.
    #[inline(always)]
    unsafe fn new(tile: MlaTile, p: &'a WgmmaParams) -> Self {
        let memory = &mut SharedMemory::new(tile.shared_bytes());
        let keys = memory.array(MlaTile::STAGES);
        // SAFETY: each array has one value, and the caller's promise.
        let (query_columns, handover, task) =
            unsafe { (memory.array(1).get(0), memory.array(1).get(0), memory.array(1).get(0)) };
        let keys = Ring::new(keys, memory).with_multicast(multicasts(p));
        Self { p, keys, query_columns, handover, task }
    }

    /// The task, and the first row of it that is this warp's.
    #[inline(always)]
    fn own_rows(&self) -> (Task, u32) {
        let (task, cluster_bits) = (self.task.read(), multicasts(self.p) as u32);
        let slab = (task.item.tile << cluster_bits) + (thread::block_idx_x() & cluster_bits);
        (task, slab * MlaTile::ROWS + 16 * (thread::thread_idx_here() / 32 % 4))
    }

    /// The task's keys, which may be none.
    #[inline(always)]
    fn key_range(&self, warp: Warp) -> KeyRange {
        let keys = self.task.read().keys;
        KeyRange { start: warp.uniform(keys.start), end: warp.uniform(keys.end) }
    }
}

#[inline(always)]
fn multicasts(p: &WgmmaParams) -> bool {
    !p.multicast.is(Multicast::Off)
}

/// The kernel. `H` is half of V's head size, in fragments of 16.
///
/// # Safety
/// Launched as planned, and `params` is the address of `p`.
#[inline(always)]
pub unsafe fn run<T: Float16, const D: usize, const H: usize>(
    tile: MlaTile,
    p: &WgmmaParams,
    params: ParamAddress,
) where
    [[f32; 8]; H]: Width,
{
    // SAFETY: every branch in this kernel is taken by whole warps, or holds no collective call. The CTA has one
    // barrier, which follows the write of the task and comes before its warps part ways.
    let (pipeline, warp, cta) = unsafe { (Pipeline::<T, D>::new(tile, p), Warp::current(), Cta::current()) };
    let map = params.generic(offset_of!(WgmmaParams, k));

    // SAFETY: launched as planned. Global memory is read only after the wait, and every thread of the cluster takes part
    // in publishing the ring.
    unsafe {
        if warp.index() == 1 && warp.elect() {
            tma::prefetch_map(map);
            pipeline.keys.init(OUTPUT_WARPS);
            pipeline.handover.init();
        }
        thread::griddep_wait();
        thread::griddep_launch_dependents();
        if warp.index() == 0 {
            let task = find_task(p);
            if warp.elect() {
                pipeline.task.write(&task);
            }
        }
        pipeline.keys.publish(cta);
    }
    if warp.uniform(pipeline.task.read().exists() as u32) == 0 {
        return;
    }

    // SAFETY: the output's warps give up the registers that the others take. Each role is played by the warps that its contract names, and both CTAs
    // of a cluster have the same keys.
    unsafe {
        if warp.index() < FIRST_OUTPUT_WARP {
            thread::setmaxnreg_inc::<184>();
            scores::run::<T, D>(pipeline, warp);
        } else {
            thread::setmaxnreg_dec::<160>();
            output::run::<T, D, H>(pipeline, map, warp.numbered_after(FIRST_OUTPUT_WARP));
        }
    }
}

/// The task of this CTA, or of its cluster.
///
/// # Safety
/// Launched as planned, after the wait for the launch ahead.
#[inline(always)]
unsafe fn find_task(p: &WgmmaParams) -> Task {
    // The grid has a cluster for each place in the order, which is not folded and has at most two runs.
    let (order, cluster_bits) = (&p.common.schedule.order, multicasts(p) as u32);
    let run = |run: usize| if run == 0 { order.runs[0] } else { order.runs[1] };
    // SAFETY: the place is in the order, and the launch ahead has ended.
    let mut task = unsafe {
        let (task, faults) =
            Task::find(&p.common, order.unfolded(thread::block_idx_x() >> cluster_bits, run));
        faults.report(&p.common.lengths);
        task
    };
    let align = |key: u32| key - p.key_alignment.split(key).1;
    task.keys = task.split_keys(&p.common, MlaTile::ROWS << cluster_bits, MlaTile::KEYS, align);
    task
}
