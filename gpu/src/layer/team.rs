//! Reductions over the *team* of threads that share a row or a group: a few adjacent lanes, or a whole CTA.

use crate::abi::layer::norm::SHARED_BYTES;
use crate::ptx::shared;
use crate::ptx::warp::lane_id;
use crate::tile::compiler::as_written;
use crate::tile::{Cta, SharedMemory, Team, Vectors, Warp};

/// Combines the values of each `lanes` adjacent lanes, which is a power of two, or else of the whole warp. Combining a
/// value with zero must leave it as it is.
#[inline(always)]
pub fn reduce_over_lanes(warp: Warp, mut value: f32, lanes: u32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    for step in 0..5 {
        let other = f32::from_bits(warp.shuffle_xor(value.to_bits(), 1 << step));
        value = combine(value, if 1 << step < lanes { other } else { 0.0 });
    }
    value
}

/// [`reduce_over_lanes`] for a team of `threads`. If those are more than a warp, they are the CTA.
///
/// # Safety
/// Collective over the CTA, once. It has a word of shared memory for each warp.
#[inline(always)]
pub unsafe fn reduce_over_team(value: f32, threads: u32, combine: impl Fn(f32, f32) -> f32 + Copy) -> f32 {
    // SAFETY: the CTA acts together.
    let (warp, cta) = unsafe { (Warp::current(), Cta::current()) };
    let of_warp = reduce_over_lanes(warp, value, as_written(threads), combine);
    if threads <= 32 {
        return of_warp;
    }
    // SAFETY: the launch has these bytes, and they are read only after the barrier.
    let words: Vectors<{ SHARED_BYTES as usize / 16 }> =
        unsafe { SharedMemory::new(SHARED_BYTES).array(1).get(0) };
    if lane_id() == 0 {
        // SAFETY: the word is this warp's, and nobody reads it before the barrier.
        unsafe { shared::st_u32(words.word_address(warp.index()), of_warp.to_bits()) };
    }
    cta.sync();
    // SAFETY: every warp has written its word.
    let of_each = unsafe { shared::ld_u32(words.word_address(lane_id().min(threads / 32 - 1))) };
    warp.reduce::<32>(if lane_id() < threads / 32 { f32::from_bits(of_each) } else { 0.0 }, combine)
}
