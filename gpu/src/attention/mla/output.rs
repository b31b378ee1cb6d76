//! The two warpgroups that each hold half of the output's columns.

use super::loader::Loader;
use super::{FIRST_OUTPUT_WARP, Pipeline, last_panel};
use crate::abi::attention::{KeyRange, MlaTile};
use crate::attention::carry::{Carry, InResult, segment_ends};
use crate::attention::epilogue;
use crate::ptx::thread;
use crate::tile::compiler::rolled;
use crate::tile::{Accumulator, Float16, Warp, Warpgroup, Width};

/// # Safety
/// Launched as planned, and `map` is that of K. Two warpgroups call it once the ring is published, with their warps
/// numbered from 0.
#[inline(always)]
pub unsafe fn run<T: Float16, const D: usize, const H: usize>(pipeline: Pipeline<T, D>, map: u64, warp: Warp)
where
    [[f32; 8]; H]: Width,
{
    const { assert!(2 * H < D && H.is_multiple_of(4), "each warpgroup has whole panels of K") };
    // SAFETY: all eight warps go through the same key tiles, and wait for each tile's MMA before they release its stage.
    // Only the first uses the loader.
    let (warpgroup, mut keys, handover, mut loader) = unsafe {
        let loader = Loader::new(pipeline, map, warp);
        (Warpgroup::of(warp), pipeline.keys.consumer(warp), pipeline.handover.receiver(), loader)
    };
    // Both are asked anew each time, since there is no register to keep an answer in.
    let loads = || warp.any(thread::thread_idx_here() / 32 == FIRST_OUTPUT_WARP);
    let tiles_before = |key: u32| (key - pipeline.task.read().keys.start) / MlaTile::KEYS;
    let first_column = warpgroup.index() * 16 * H as u32;
    if loads() {
        for _ in rolled(0..MlaTile::STAGES) {
            loader.load_next();
        }
    }

    // SAFETY: launched as planned. Each warp has its own rows and columns of the task, and stores them last.
    let mut shelf = unsafe { InResult::new(&pipeline.p.common, || pipeline.own_rows(), first_column) };
    let (mut output, mut carry) = (Accumulator::<H>::ZERO, Carry::NONE);
    let KeyRange { start: mut first_key, end } = pipeline.key_range(warp);
    while first_key < end {
        carry.rescale(handover.wait_for_tile(warp, tiles_before(first_key)), &mut output);
        let k = keys.wait();
        // SAFETY: those columns are whole panels of the tile.
        let (probabilities, values) = (last_panel(*k), unsafe { k.columns::<H>(first_column) });
        output = warpgroup.mma_ab_add_if(warpgroup.hand_over(output), true, &probabilities, values).wait();
        keys.release(k);
        if loads() {
            loader.load_next();
        }
        first_key += MlaTile::KEYS;

        let keys_left = end.saturating_sub(first_key);
        let segment_has_ended = segment_ends(keys_left, MlaTile::KEYS);
        if (keys_left == 0) | segment_has_ended {
            carry.end_segment(warp, &mut shelf, &mut output, segment_has_ended);
        }
    }
    if loads() {
        loader.finish();
    }

    let (p, rows) = (&pipeline.p.common, handover.statistics(tiles_before(first_key)));
    // SAFETY: launched as planned, and each warp has its own rows and columns of the task.
    unsafe { epilogue::store_columns::<T, H>(p, warp, pipeline.own_rows(), first_column, rows, &mut output) };
}
