//! Conversions between dense values and NVFP4. A thread converts a run of 16 values, which share a scale.
//!
//! The results match the CPU reference bit for bit, so every step here is correctly rounded f32 arithmetic.

mod rounding;
mod runs;

use core::array::from_fn;

use rounding::{E4M3_NAN, E4M3_ONE, Reciprocal, divide_all, e2m1_round, e2m1_value, e4m3_round, e4m3_value};
use runs::Runs;

use crate::abi::quantize::{CONVERT_THREADS, ConvertParams};
use crate::ptx::{global, shared, thread, warp};

/// Magnitudes are compared as bits, where infinity and NaN are this or more.
const INFINITY: u32 = f32::INFINITY.to_bits();

#[inline(always)]
fn magnitude(x: f32) -> u32 {
    x.to_bits() & u32::MAX >> 1
}

/// Writes each block's largest finite magnitude, the first step in measuring a global scale.
///
/// # Safety
/// Launched as planned: no run is padding, and each block has its own word of `maxima`.
#[inline(always)]
pub unsafe fn amax(p: &ConvertParams) {
    let mut runs = Runs::begin(p);
    let mut largest = 0;
    while let Some(run) = runs.take(p) {
        let x = run.load_dense(p);
        for i in 0..16 {
            largest = largest.max(if magnitude(x[i]) < INFINITY { magnitude(x[i]) } else { 0 });
        }
    }
    let largest = block_max(largest);
    if thread::thread_idx_x() == 0 {
        global::st_u32(p.maxima + 4 * thread::block_idx_x() as u64, largest);
    }
}

/// Quantises, with a global scale that is given or that follows from what [`amax`] wrote.
///
/// # Safety
/// Launched as planned. Each run, and each byte of padding, belongs to one thread.
#[inline(always)]
pub unsafe fn quantize(p: &ConvertParams) {
    let mut runs = Runs::begin(p);
    let global_scale = if p.maxima == 0 { given_scale(p, &runs) } else { measured_scale(p, &runs) };
    while let Some(run) = runs.take(p) {
        let mut scale = 0;
        if !run.is_padding(p) {
            let codes;
            (codes, scale) = encode(run.load_dense(p), global_scale);
            run.store_codes(p, codes);
        }
        global::st_u8(run.scale_address(p), scale);
    }
}

/// Dequantises.
///
/// # Safety
/// Launched as planned: no run is padding, and each belongs to one thread.
#[inline(always)]
pub unsafe fn dequantize(p: &ConvertParams) {
    let mut runs = Runs::begin(p);
    let global_scale = given_scale(p, &runs);
    let divisor = Reciprocal::of(global_scale);
    while let Some(run) = runs.take(p) {
        let byte = global::ld_u8(run.scale_address(p));
        let codes = run.load_codes(p);
        let x: [f32; 16] = from_fn(|i| e2m1_value(codes[i / 8] >> (i % 8 * 4)) * e4m3_value(byte));
        let x =
            if p.divide == 0 { from_fn(|i| x[i] * global_scale) } else { from_fn(|i| divisor.divide(x[i])) };
        run.store_dense(p, x);
    }
}

/// The codes and the scale byte of a run.
#[inline(always)]
fn encode(x: [f32; 16], global_scale: f32) -> ([u32; 2], u32) {
    let mut largest = 0;
    for i in 0..16 {
        largest = largest.max(magnitude(x[i]));
    }
    if largest >= INFINITY {
        return ([0; 2], E4M3_NAN);
    }
    let [ideal] = divide_all([f32::from_bits(largest)], 6.0 * global_scale);
    let scale = if largest == 0 { E4M3_ONE } else { e4m3_round(ideal) };
    let quotients: [f32; 16] = divide_all(from_fn(|i| x[i].abs()), e4m3_value(scale) * global_scale);
    let codes = from_fn(|word| {
        let tops = (0..8).rev().fold(0, |tops, i| tops << 4 | x[8 * word + i].to_bits() >> 28);
        e2m1_round(from_fn(|i| quotients[8 * word + i])) | tops & 0x8888_8888
    });
    (codes, scale)
}

/// # Safety
/// Launched as planned.
#[inline(always)]
unsafe fn given_scale(p: &ConvertParams, runs: &Runs) -> f32 {
    if p.global_scales == 0 { p.number } else { global::ld_f32(p.global_scales + 4 * runs.group as u64) }
}

/// Works out the group's global scale from its maxima. Every block does, and the group's first thread writes it.
///
/// # Safety
/// Launched as planned, after [`amax`]. Collective over the block, before the first run is taken.
#[inline(always)]
unsafe fn measured_scale(p: &ConvertParams, runs: &Runs) -> f32 {
    let (mut largest, mut part) = (0, thread::thread_idx_x());
    while part < p.maxima_per_group {
        largest = largest.max(global::ld_u32(p.maxima + 4 * (runs.group * p.maxima_per_group + part) as u64));
        part += CONVERT_THREADS;
    }
    let scale = rounding::global_scale(f32::from_bits(block_max(largest)));
    if runs.index == 0 {
        global::st_f32(p.global_scales + 4 * runs.group as u64, scale);
    }
    scale
}

/// The largest `value` in the block.
///
/// # Safety
/// Collective over the block, once in a kernel: the barrier orders each word's one write before its reads.
#[inline(always)]
unsafe fn block_max(value: u32) -> u32 {
    let warp_max =
        |value: u32| (0..5).fold(value, |value, step| value.max(warp::shuffle_xor(value, 1 << step)));
    let value = warp_max(value);
    if warp::lane_id() == 0 {
        shared::st_u32(shared::base() + thread::thread_idx_x() / 32 * 4, value);
    }
    thread::sync_threads();
    warp_max(shared::ld_u32(shared::base() + warp::lane_id() % (CONVERT_THREADS / 32) * 4))
}
