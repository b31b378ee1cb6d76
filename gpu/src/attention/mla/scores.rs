//! The warpgroup that holds Q, and turns each key tile into probabilities.

use super::queries::Queries;
use super::{N, Pipeline};
use crate::abi::attention::{KeyRange, MlaTile};
use crate::attention::mask::Mask;
use crate::attention::softmax::Softmax;
use crate::attention::tma::UsedRows;
use crate::ptx::tma;
use crate::tile::compiler::as_written;
use crate::tile::{Accumulator, Barrier, Float16, SharedTile, Warp, Warpgroup};

/// # Safety
/// Launched as planned. One warpgroup calls it once the ring is published, with its warps numbered from 0.
#[inline(always)]
pub unsafe fn run<T: Float16, const D: usize>(pipeline: Pipeline<T, D>, warp: Warp) {
    let p = &pipeline.p.common;
    // SAFETY: the four warps go through the same key tiles. They release no stage: the warps for the output do, after
    // they have received that tile's probabilities, which are sent only when the MMA here has ended.
    let (warpgroup, mut keys, handover) =
        unsafe { (Warpgroup::of(warp), pipeline.keys.consumer(warp), pipeline.handover.sender(warp)) };
    let (KeyRange { start, end }, (task, first_row)) = (pipeline.key_range(warp), pipeline.own_rows());
    let mask = Mask::new(p, &task, first_row, 16);

    // SAFETY: the first key tile loads them.
    let mut queries = unsafe { Queries::new(pipeline.query_columns) };
    let (mut softmax, mut first_key) = (Softmax::<T>::EMPTY, start);
    while first_key < end {
        // ptxas can reuse the registers of a left operand that is set ahead of the loop, so Q is loaded within it.
        if as_written(first_key) == start {
            // SAFETY: launched as planned, the launch ahead has ended, and no MMA has begun.
            unsafe { queries.load(pipeline, warp) };
        }
        let tile_mask = mask.of_tile(p, first_key, || pipeline.own_rows());
        let k = keys.wait();
        if (first_key == start) | (first_key + MlaTile::KEYS > end) {
            // SAFETY: the tile has landed, and no MMA reads it yet.
            unsafe { clear_unused_rows(pipeline, warp, *k, first_key) };
        }

        // The last tile's `P V` is held back until this MMA has the tensor cores, so that it runs under this softmax.
        let scores = warpgroup.mma_abt(&queries, *k);
        if first_key != start {
            handover.send();
        }
        let mut scores: Accumulator<N> = scores.wait();
        tile_mask.apply(&p.scoring, &mut scores);
        let rescale = softmax.update(warp, &p.scoring, &mut scores);
        handover.write_tile(*k, &scores.rounded(), rescale);
        first_key += MlaTile::KEYS;
        if first_key >= end {
            handover.send();
        }
    }
    handover.write_statistics(softmax.whole_rows(warp));
    handover.send();
}

/// Clears the rows of a key tile that no query sees, if it has any.
///
/// # Safety
/// Collective over the warpgroup. The tile has landed, and is read only after this.
#[inline(always)]
unsafe fn clear_unused_rows<T: Float16, const D: usize>(
    pipeline: Pipeline<T, D>,
    warp: Warp,
    tile: SharedTile<T, N, D>,
    first_key: u32,
) {
    let used = UsedRows::<N>::new(pipeline.p, &pipeline.task.read(), first_key);
    if warp.any(!used.are_all()) {
        // SAFETY: one warp writes, and the others wait for it. With multicast, the other CTA does not write the stage
        // again until this one has released it.
        unsafe {
            if warp.index() == 0 {
                used.clear_others(warp, tile);
                tma::fence_proxy_async();
            }
            Barrier::Warpgroup(0).sync(128);
        }
    }
}
