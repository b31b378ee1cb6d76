//! Sampling, in two launches.
//!
//! The first spreads a row over many CTAs, and finds the largest logit of each tile. The second has a CTA for each row.
//! The best of those maxima is the greedy choice. A draw finds the thresholds of top-k and top-p by radix selection,
//! and then inverts the cumulative distribution of what is kept. It reads only the tiles whose maxima can matter.
//!
//! Probabilities are added up as 64-bit integers, so neither the order of the atomics nor the size of the CTA can
//! change a result.

mod draw;
mod histogram;
mod logits;
mod philox;

use draw::Distribution;
use histogram::Histogram;
use logits::{Logits, Maximum};
pub(super) use logits::{key, logit_of};

use super::{load_index, report, wait_for_earlier_launch};
use crate::abi::layer::sampling::{BAD_LOGITS, MAXIMA_THREADS, MAXIMUM_BYTES, Params};
use crate::ptx::warp::lane_id;
use crate::ptx::{global, math, thread};
use crate::tile::Warp;

#[inline(always)]
fn maximum_address(p: &Params, row: u32, tile: u32) -> u64 {
    p.maxima + (row * p.tiles.get() + tile) as u64 * MAXIMUM_BYTES as u64
}

/// The first kernel, with a warp for each tile of each row.
///
/// # Safety
/// Launched as planned.
#[inline(always)]
pub unsafe fn find_maxima(p: &Params) {
    // SAFETY: the lanes of a warp share their tile, and so all take the same path.
    let warp = unsafe { Warp::current() };
    let (row, tile) = p.tiles.split(thread::block_idx_x() * (MAXIMA_THREADS / 32) + warp.index());
    wait_for_earlier_launch();
    if row >= p.batch {
        return;
    }

    // SAFETY: the row exists.
    let logits = unsafe { Logits::of_row(p, row) };
    let (mut largest, mut token) = (f32::NEG_INFINITY, logits.first_token(tile));
    let mut largest_or_nan = f32::NEG_INFINITY;
    logits.for_each_raw_chunk(tile, |first, chunk| {
        for i in 0..chunk.len() {
            largest_or_nan = math::max_nan(largest_or_nan, chunk[i]);
            // A NaN fails the comparison, and so counts as -inf.
            (largest, token) =
                if chunk[i] > largest { (chunk[i], first + i as u32) } else { (largest, token) };
        }
    });
    let maximum = Maximum::new(largest, token).over(warp);
    // SAFETY: the workspace has a place for each tile, which is its warp's.
    unsafe { global::st_v2_if(maximum_address(p, row, tile), maximum.to_words(), lane_id() == 0) };
    // SAFETY: it is the caller's status word.
    unsafe { report(p.status, if largest_or_nan < f32::INFINITY { 0 } else { BAD_LOGITS }) };
}

/// The second kernel, with a CTA for each row. Its size is a power of two, and no less than the number of tiles.
///
/// # Safety
/// Launched as planned, after [`find_maxima`].
#[inline(always)]
pub unsafe fn choose(p: &Params) {
    // SAFETY: every branch and loop around a collective call is decided by values that the CTA shares, or for a call
    // within a warp, that the warp shares. The shared memory is the histogram's alone.
    let (warp, histogram) = unsafe { (Warp::current(), Histogram::new()) };
    let (row, tile) = (thread::block_idx_x(), draw::tile_of_lane(warp, lane_id()));
    wait_for_earlier_launch();

    let mut own = Maximum::NONE;
    if tile < p.tiles.get() {
        // SAFETY: the first kernel wrote it.
        own = Maximum::from_words(unsafe { global::ld_v2(maximum_address(p, row, tile)) });
    }
    let top = histogram.maximum(own);

    let all_are_masked = top.logit() == f32::NEG_INFINITY;
    let (token, is_chosen) = if (p.scale_log2 == 0.0) | all_are_masked {
        (top.token(), thread::thread_idx_x() == 0)
    } else {
        // SAFETY: the row exists.
        let logits = unsafe { Logits::of_row(p, row) };
        let distribution = Distribution { p, warp, histogram, logits, own, top };
        let floor = distribution.floor();
        // SAFETY: there is a counter for each row.
        let counter = unsafe { load_index(p.counters, row, p.counters != 0) };
        distribution.draw(floor, philox::random_bits(p.seed, counter, row))
    };
    // SAFETY: one thread of the row's CTA holds the chosen token.
    unsafe { global::st_u32_if(p.tokens + 4 * row as u64, token, is_chosen) };
    // SAFETY: it is the caller's status word.
    unsafe { report(p.status, if all_are_masked & is_chosen { BAD_LOGITS } else { 0 }) };
}

/// Exchanges 64 bits between lanes, as two words.
#[inline(always)]
fn exchange(value: u64, shuffle: impl Fn(u32) -> u32) -> u64 {
    join([shuffle(value as u32), shuffle((value >> 32) as u32)])
}

#[inline(always)]
fn join([low, high]: [u32; 2]) -> u64 {
    (high as u64) << 32 | low as u64
}

#[inline(always)]
fn split(value: u64) -> [u32; 2] {
    [value as u32, (value >> 32) as u32]
}
