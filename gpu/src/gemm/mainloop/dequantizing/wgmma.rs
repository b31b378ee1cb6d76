//! The dequantising kernel for Hopper. One producer warp loads tokens by TMA, for all the warpgroups.

use core::mem::offset_of;

use super::weights::{WeightLoader, last_panel_that_reads};
use super::{Layout, PANELS};
use crate::abi::gemm::{DequantizingParams, DequantizingTile};
use crate::gemm::epilogue::{Epilogue, WarpColumns};
use crate::gemm::format::{WeightFormat, promote};
use crate::gemm::schedule::{Tile, Tiles};
use crate::ptx::param::ParamAddress;
use crate::ptx::{thread, tma};
use crate::tile::compiler::{place_code_after_producers, rolled};
use crate::tile::{
    Accumulator, CopyRing, Cta, Float16, InShared, Ring, SharedTile, Team, Warp, Warpgroup, Width,
};

/// The kernel. A stage of tokens is `N` by `C` fragments. `PENDING` K tiles of weights may still be loading when one is
/// needed.
///
/// # Safety
/// Launched as planned, after the kernel that stages A. That one lets this start only when all earlier launches have
/// ended, and writes only the tokens. So everything else may be read before `griddep_wait`.
#[inline(always)]
pub unsafe fn run<T: Float16, F: WeightFormat, const N: usize, const C: usize, const PENDING: usize>(
    shape: DequantizingTile,
    p: &DequantizingParams,
    params: ParamAddress,
) where
    [[f32; 8]; N]: Width,
{
    // SAFETY: every branch below that holds a collective call depends only on the warp's index and on the CTA's tile.
    let (cta, warp) = unsafe { (Cta::current(), Warp::current()) };
    let (layout, map) =
        (Layout::<T, F, N, C>::new(shape), params.generic(offset_of!(DequantizingParams, tokens_map)));
    if warp.index() == 1 && warp.elect() {
        // SAFETY: that is the parameters' tensor map, and one thread sets the ring up before it is published.
        unsafe {
            tma::prefetch_map(map);
            layout.tokens.init(thread::block_dim_x() / 32 - shape.producer_warps);
        }
    }
    // SAFETY: the caller's promise.
    let mut tiles = unsafe { Tiles::new(&p.schedule, warp) };
    let Some(tile) = tiles.next() else {
        thread::griddep_wait();
        return tiles.report_bad_offsets();
    };

    // SAFETY: launched as planned. Each warpgroup takes one branch, and the producer's gives up the registers that the
    // consumers take. Its warps exit without waiting for those, and a cluster's barrier counts them as having arrived.
    unsafe {
        layout.tokens.publish(cta);
        if warp.index() >= shape.producer_warps {
            place_code_after_producers();
            match shape.max_warps {
                8 => thread::setmaxnreg_inc::<240>(),
                12 => thread::setmaxnreg_inc::<160>(),
                _ => thread::setmaxnreg_inc::<112>(),
            }
            return consume::<T, F, N, C, PENDING>(
                shape,
                p,
                params,
                &layout,
                &tile,
                warp.numbered_after(shape.producer_warps),
            );
        }
        thread::setmaxnreg_dec::<24>();
        if warp.index() == 0 {
            thread::griddep_wait();
            produce(shape, p, layout.tokens, map, &tile, warp);
            tiles.report_bad_offsets();
        }
    }
}

/// The producer: loads the tile's tokens, a few panels to a stage.
///
/// # Safety
/// As [`run`]. One warp calls it, after the ring is published and the tokens are staged.
#[inline(always)]
unsafe fn produce<T: Float16, const N: usize, const C: usize>(
    shape: DequantizingTile,
    p: &DequantizingParams,
    ring: Ring<SharedTile<T, N, C>>,
    map: u64,
    tile: &Tile,
    warp: Warp,
) {
    // SAFETY: each stage that is acquired below is filled by one lane, once all have reached the election.
    let mut ring = unsafe { ring.producer() };
    let mut panel = tile.first_k_tile * PANELS;
    while panel < tile.k_tile_end() * PANELS {
        let stage = ring.acquire();
        if warp.elect() {
            let at = [0, tile.batch * p.schedule.m + tile.row, panel];
            // SAFETY: the map's box is a whole stage, and TMA keeps within the map.
            unsafe {
                stage.expect(SharedTile::<T, N, C>::BYTES);
                tma::load_3d(stage.row_address(0, 0), map, at, stage.full);
            }
        }
        panel += shape.panels;
    }
}

/// A consumer: computes and stores a warp's columns. Each panel is decoded while the one before it is multiplied.
///
/// # Safety
/// As [`run`]. Every consumer warp calls it, numbered from 0, after the ring is published.
#[inline(always)]
unsafe fn consume<T: Float16, F: WeightFormat, const N: usize, const C: usize, const PENDING: usize>(
    shape: DequantizingTile,
    p: &DequantizingParams,
    params: ParamAddress,
    layout: &Layout<T, F, N, C>,
    tile: &Tile,
    warp: Warp,
) where
    [[f32; 8]; N]: Width,
{
    // SAFETY: the producer walks the same K tiles. A stage of tokens is released after the wait for its last MMA, and a
    // stage of weights is refilled after the warp barrier that follows its last read.
    let (warpgroup, mut token_ring, mut weight_ring, mut loader) = unsafe {
        (
            Warpgroup::of(warp),
            layout.tokens.consumer(warp),
            CopyRing::new(layout.weights.chunk(warp.index(), shape.weight_stages), warp),
            WeightLoader::<F>::new(p, params, tile, warp),
        )
    };
    for stage in rolled(0..shape.weight_stages) {
        // Only one stage loads early. More would compete for memory with the staging of the tokens.
        if stage == 1 {
            thread::griddep_wait();
        }
        weight_ring.fill(
            #[inline(always)]
            |stage| loader.load_next(stage),
        );
    }
    // SAFETY: launched as planned, and the tile is this CTA's.
    let epilogue = unsafe { Epilogue::new(&p.output, &p.schedule, tile) };

    let mut accumulator = warpgroup.hand_over(Accumulator::<N>::ZERO);
    // If the format scales each segment's product, the accumulator holds only the latest, whose factors these are.
    let (mut total, mut factors) = (Accumulator::<N>::ZERO, [0.0; 2]);
    // SAFETY: this first value is replaced before it is read, and is not released.
    let mut tokens = unsafe { token_ring.peek() };
    for k_tile in 0..tile.k_tiles {
        let mut decoder = loader.decoder::<T>(warp, weight_ring.wait::<PENDING>());
        for panel in 0..PANELS {
            let (previous, starts_stage) = (tokens, panel % shape.panels == 0);
            if starts_stage {
                tokens = token_ring.wait();
            }
            let (weights, right) = (decoder.operand::<T>(panel).fenced(), tokens.panel(panel % shape.panels));
            if F::SCALES_PRODUCT && panel % F::PIECES == 0 {
                let last_segment = accumulator.wait();
                promote(&mut total, &last_segment, factors);
                (accumulator, factors) =
                    (warpgroup.mma_abt_over(last_segment, &weights, right), decoder.factors(panel));
            } else {
                accumulator = warpgroup.mma_abt_add(accumulator, &weights, right);
            }
            warpgroup.wait_for_all_but_latest();
            if starts_stage {
                token_ring.release_if(previous, panel > 0 || k_tile > 0);
            }
            if panel == last_panel_that_reads::<F>() {
                warp.sync();
                weight_ring.fill(
                    #[inline(always)]
                    |stage| loader.load_next(stage),
                );
            }
        }
    }
    let mut accumulator = accumulator.wait();
    if F::SCALES_PRODUCT {
        promote(&mut total, &accumulator, factors);
        accumulator = total;
    }
    weight_ring.drain();

    // SAFETY: every consumer warp comes here, with its copies and MMAs ended. The splits of K are the CTAs of a cluster.
    unsafe {
        let columns = WarpColumns::new(shape, epilogue, warp, layout.weights);
        if p.schedule.splits.get() > 1 {
            columns.reduce_and_store(&accumulator)
        } else {
            columns.store(&accumulator)
        }
    }
}
