//! Products, reductions and transposition within one warp.

use super::Element;
use crate::ptx::warp::{lane_id, lane_id_here, shuffle_idx, shuffle_up, shuffle_xor};
use crate::ptx::{math, mma, thread};

/// `value`, which is the same in all lanes, in a form that ptxas knows to be so. Only then does it keep
/// what follows from it in uniform registers, where wgmma and TMA take their operands.
///
/// # Safety
/// Collective over the warp.
#[inline(always)]
pub unsafe fn uniform(value: u32) -> u32 {
    shuffle_idx(value, 0)
}

/// This warp's place in its block.
///
/// # Safety
/// Collective over the warp.
#[inline(always)]
pub unsafe fn index() -> u32 {
    uniform(thread::thread_idx_x() / 32)
}

/// `sums += left * right`, for blocks of 16 x 16.
///
/// # Safety
/// Collective over the warp.
#[inline(always)]
pub unsafe fn mma<T: Element>(sums: &mut [f32; 8], left: [u32; 4], right: [u32; 4]) {
    let [a, b, c, d, e, f, g, h] = *sums;
    let [a, b, c, d] = mma::m16n8k16(T::DTYPE, [a, b, c, d], left, [right[0], right[1]]);
    let [e, f, g, h] = mma::m16n8k16(T::DTYPE, [e, f, g, h], left, [right[2], right[3]]);
    *sums = [a, b, c, d, e, f, g, h];
}

/// Combines the values of each `LANES` adjacent lanes; all of them get the result.
///
/// # Safety
/// Collective over the warp.
#[inline(always)]
unsafe fn reduce<const LANES: u32>(mut value: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    for step in 0..const { LANES.ilog2() } {
        value = combine(value, f32::from_bits(shuffle_xor(value.to_bits(), 1 << step)));
    }
    value
}

/// The largest value of each `LANES` adjacent lanes. Four hold a row of a tile.
///
/// # Safety
/// Collective over the warp.
#[inline(always)]
pub unsafe fn max<const LANES: u32>(value: f32) -> f32 {
    reduce::<LANES>(value, math::max)
}

/// The sum over each `LANES` adjacent lanes.
///
/// # Safety
/// Collective over the warp.
#[inline(always)]
pub unsafe fn sum<const LANES: u32>(value: f32) -> f32 {
    reduce::<LANES>(value, |a, b| a + b)
}

/// The sum of `value` over the lanes below this one, and over all. The sums saturate.
///
/// # Safety
/// Collective over the warp.
#[inline(always)]
pub unsafe fn prefix_sum(value: u32) -> (u32, u32) {
    let mut through = value;
    for step in 0..5 {
        let below = shuffle_up(through, 1 << step);
        through = through.saturating_add(if lane_id() >= 1 << step { below } else { 0 });
    }
    (through - value, uniform(shuffle_idx(through, 31)))
}

/// Transposes words within each four lanes: lane `i` gets word `i` of all four. Of a block of pairs,
/// that is 16 contiguous bytes of row [`chunk_row`], from column [`chunk_column`] on.
///
/// # Safety
/// Collective over the warp.
#[inline(always)]
pub unsafe fn transpose_quad([a, b, c, d]: [u32; 4]) -> [u32; 4] {
    let exchange = |low: u32, high: u32, lanes: u32| {
        let upper = lane_id() & lanes != 0;
        let received = shuffle_xor(if upper { low } else { high }, lanes);
        if upper { (received, high) } else { (low, received) }
    };
    let ((a, b), (c, d)) = (exchange(a, b, 1), exchange(c, d, 1));
    let ((a, c), (b, d)) = (exchange(a, c, 2), exchange(b, d, 2));
    [a, b, c, d]
}

#[inline(always)]
pub fn chunk_row() -> u32 {
    let lane = lane_id_here();
    lane / 4 + lane % 2 * 8
}

#[inline(always)]
pub fn chunk_column() -> u32 {
    lane_id_here() / 2 % 2 * 8
}
