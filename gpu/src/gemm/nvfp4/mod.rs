//! The dual GEMM on NVFP4 weights, which these cards' tensor cores cannot read.
//!
//! The product is transposed: weights are decoded in registers as its left side, and the rows of A, here
//! called tokens, are its right side. So each weight is decoded once for a whole tile of tokens, and few
//! tokens waste little. The two architectures differ only in how tokens arrive and are multiplied.

mod output;
mod weights;

use core::mem::offset_of;

use super::epilogue::Gate;
use super::schedule::{self, Tile, Tiles};
use crate::abi::gemm::{Nvfp4Params, Nvfp4Tile};
use crate::abi::swizzle::{self, PANEL_ROW_BYTES};
use crate::old_tile::{Element, Ring, SharedTile, Stage, Sums, producer_first, warp, warpgroup};
use crate::ptx::param::ParamAddress;
use crate::ptx::warp::{elect, sync_warp};
use crate::ptx::wgmma::Width as Accumulator;
use crate::ptx::{cp_async, math, shared, thread, tma};
use output::Outlet;
use weights::Weights;

/// Panels of tokens for each step of weights.
const PANELS: u32 = 4;

#[inline(always)]
fn token_panel<T: Element, const N: usize>(shape: Nvfp4Tile, stage: u32, panel: u32) -> SharedTile<T, N, 4> {
    SharedTile::at(
        shared::base() + stage * shape.token_stage_bytes() + panel * shape.tokens * PANEL_ROW_BYTES,
    )
}

/// The kernel for Hopper. One warp loads tokens by TMA. `AHEAD` steps of weights may still be loading when one is
/// needed.
///
/// # Safety
/// Launched as planned. Both roles take the same steps, so they agree on the ring's stages. Weights are read
/// before `griddep_wait`, which is sound because the launch that this one overlaps only stages tokens, and itself
/// overlaps nothing.
#[inline(always)]
pub unsafe fn on_wgmma<T: Element, const N: usize, const AHEAD: usize>(
    shape: Nvfp4Tile,
    p: &Nvfp4Params,
    params: ParamAddress,
) where
    [[f32; 8]; N]: Accumulator,
{
    let (warp, map) = (warp::index(), params.generic(offset_of!(Nvfp4Params, tokens_map)));
    let ring = Ring::new(shared::base() + shape.barrier_offset(), shape.token_stages, false);
    if warp == 1 && elect() {
        tma::prefetch_map(map);
        ring.init(thread::block_dim_x() / 32 - shape.producers);
    }
    let Some(tile) = Tiles::new(&p.schedule).get(thread::block_idx_x()) else {
        schedule::report_bad_offsets(&p.schedule);
        return thread::griddep_wait();
    };
    ring.publish();
    if warp >= shape.producers {
        producer_first();
        match shape.max_warps {
            8 => thread::setmaxnreg_inc::<240>(),
            12 => thread::setmaxnreg_inc::<160>(),
            _ => thread::setmaxnreg_inc::<112>(),
        }
        return multiply::<T, N, AHEAD>(shape, p, params, &tile, warp - shape.producers, ring);
    }
    // These warps end without waiting for the others, and a cluster's barrier counts them as having arrived.
    thread::setmaxnreg_dec::<24>();
    if warp == 0 {
        thread::griddep_wait();
        load_tokens::<T, N>(shape, p, &tile, map, ring);
        schedule::report_bad_offsets(&p.schedule);
    }
}

/// # Safety
/// As [`on_wgmma`]; one whole warp calls it. TMA keeps within the map, and delivers whole boxes.
#[inline(always)]
unsafe fn load_tokens<T: Element, const N: usize>(
    shape: Nvfp4Tile,
    p: &Nvfp4Params,
    tile: &Tile,
    map: u64,
    mut ring: Ring,
) {
    let mut panel = tile.first_step * PANELS;
    while panel < (tile.first_step + tile.steps) * PANELS {
        let stage = ring.acquire();
        if elect() {
            let to = token_panel::<T, N>(shape, stage.index, 0).panel_row(0, 0);
            stage.expect(shape.token_stage_bytes());
            tma::load_3d(to, map, [0, tile.batch * p.schedule.m + tile.row, panel], stage.full);
        }
        panel += shape.panels;
    }
}

/// Computes and stores a warp's columns. A panel is decoded while the one before is multiplied.
///
/// # Safety
/// As [`on_wgmma`]; every warp after the producers calls it, with its number among them. A stage of tokens is
/// released when its last product has ended.
#[inline(always)]
unsafe fn multiply<T: Element, const N: usize, const AHEAD: usize>(
    shape: Nvfp4Tile,
    p: &Nvfp4Params,
    params: ParamAddress,
    tile: &Tile,
    warp: u32,
    mut ring: Ring,
) where
    [[f32; 8]; N]: Accumulator,
{
    let mut weights = Weights::new(shape, p, params, tile, warp);
    for stage in 0..math::opaque(shape.weight_stages) {
        // The staging of tokens must not queue behind more weights than it takes to begin.
        if stage == 1 {
            thread::griddep_wait();
        }
        weights.load();
        cp_async::commit_group();
    }
    let function = Gate::new(&p.output, tile.group);
    let mut sums = Sums::<N>::ZERO;
    let mut stage = Stage { index: 0, full: 0 };
    warpgroup::settle(&mut sums);
    for step_number in 0..tile.steps {
        cp_async::wait_group::<AHEAD>();
        sync_warp();
        let mut step = weights.read::<T>();
        for panel in 0..PANELS {
            let (previous, opens_stage) = (stage, panel % shape.panels == 0);
            if opens_stage {
                stage = ring.next_full();
            }
            let tokens = token_panel::<T, N>(shape, stage.index, panel % shape.panels);
            let mut operand = step.decode::<T>(panel as usize);
            warpgroup::settle_operand(&mut operand);
            warpgroup::mma_abt(&mut sums, &operand, tokens, true);
            warpgroup::wait::<1>();
            if opens_stage {
                ring.release_if(previous, panel > 0 || step_number > 0);
            }
            if panel == 2 {
                sync_warp();
                weights.load();
                cp_async::commit_group();
            }
        }
    }
    warpgroup::wait::<0>();
    warpgroup::settle(&mut sums);
    cp_async::wait_group::<0>();
    let outlet = Outlet { shape, p, tile, warp, function };
    if p.schedule.splits.get() > 1 { outlet.add_parts(&sums) } else { outlet.store(&sums) }
}

/// The kernel for other cards. Tokens come by `cp.async`, in the same groups as the weights.
///
/// # Safety
/// Launched as planned. Each barrier follows the wait for the stage about to be read, and the last reads
/// of the stage about to be refilled. A step of weights is loaded at least two groups before its use.
#[inline(always)]
pub unsafe fn on_mma<T: Element, const N: usize>(shape: Nvfp4Tile, p: &Nvfp4Params, params: ParamAddress) {
    schedule::report_bad_offsets(&p.schedule);
    let Some(tile) = Tiles::new(&p.schedule).get(thread::block_idx_x()) else { return };
    let warp = warp::index();
    let mut weights = Weights::new(shape, p, params, &tile, warp);
    let (mut writing, mut next_panel) = (0, tile.first_step * PANELS);
    let after = |stage: u32| if stage + 1 == shape.token_stages { 0 } else { stage + 1 };
    let mut load_tokens = #[inline(always)]
    || {
        let exists = next_panel < (tile.first_step + tile.steps) * PANELS;
        let (mut row, chunk) = (thread::thread_idx_x() / 8, thread::thread_idx_x() % 8);
        while row < shape.tokens {
            let from = p.tokens.row(tile.batch, tile.row + row) + next_panel as u64 * 128 + 16 * chunk as u64;
            let valid = if exists && tile.row + row < tile.row_end { 16 } else { 0 };
            for panel in 0..shape.panels {
                let to = token_panel::<T, N>(shape, writing, panel).panel_row(0, 0);
                let offset = swizzle::offset(PANEL_ROW_BYTES, row, chunk);
                cp_async::copy::<16>(to + offset, from + (panel * PANEL_ROW_BYTES) as u64, valid);
            }
            row += thread::block_dim_x() / 8;
        }
        cp_async::commit_group();
        (writing, next_panel) = (after(writing), next_panel + shape.panels);
    };
    for group in 0..math::opaque(2) {
        if group < shape.weight_stages - 1 {
            weights.load();
        }
        load_tokens();
    }

    let mut sums = Sums::<N>::ZERO;
    let mut reading = shape.token_stages - 1;
    for _ in 0..tile.steps {
        cp_async::wait_group::<1>();
        thread::sync_threads();
        let mut step = weights.read::<T>();
        weights.load();
        for panel in 0..PANELS {
            if panel % shape.panels == 0 {
                if panel > 0 {
                    cp_async::wait_group::<1>();
                    thread::sync_threads();
                }
                load_tokens();
                reading = after(reading);
            }
            let tokens = token_panel::<T, N>(shape, reading, panel % shape.panels);
            let operand = step.decode::<T>(panel as usize);
            for k in 0..4 {
                for n in 0..N {
                    warp::mma::<T>(&mut sums.0[n], operand.0[k], tokens.right_block(n, k));
                }
            }
        }
    }
    cp_async::wait_group::<0>();
    let outlet = Outlet { shape, p, tile: &tile, warp, function: Gate::new(&p.output, tile.group) };
    if p.schedule.splits.get() > 1 { outlet.store_partial(&sums) } else { outlet.store(&sums) }
}
