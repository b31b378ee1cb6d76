//! Conversions between dense values and NVFP4. A thread converts a run of 16 values, which share a scale.
//!
//! The results match the CPU reference bit for bit, so every step here is correctly rounded f32 arithmetic.

#![deny(unsafe_op_in_unsafe_fn)]

mod codec;
mod rounding;
mod runs;

use codec::{GlobalScale, largest_finite};
use runs::Runs;

use crate::abi::quantize::{CONVERT_SHARED_BYTES, CONVERT_THREADS, ConvertParams, Scaling};
use crate::ptx::{global, shared, thread};
use crate::tile::{Cta, SharedMemory, Team, Vectors, Warp};

/// Writes each CTA's largest finite magnitude, the first step in measuring a global scale.
///
/// # Safety
/// Launched as planned: no run is padding, and each CTA has its own word of `maxima`.
#[inline(always)]
pub unsafe fn amax(p: &ConvertParams) {
    // SAFETY: launched as planned.
    let runs = unsafe { Runs::begin(p) };
    let mut largest = 0;
    runs.for_each(|run| largest = largest_finite(largest, run.load_dense()));
    // SAFETY: every thread arrives here, once.
    let largest = unsafe { cta_max(largest) };
    if thread::thread_idx_x() == 0 {
        // SAFETY: the word is this CTA's.
        unsafe { global::st_u32(p.maxima + 4 * thread::block_idx_x() as u64, largest) };
    }
}

/// Quantises, with a global scale that is given or that follows from what [`amax`] wrote.
///
/// # Safety
/// Launched as planned. Each run, and each byte of padding, belongs to one thread.
#[inline(always)]
pub unsafe fn quantize(p: &ConvertParams) {
    // SAFETY: launched as planned.
    let runs = unsafe { Runs::begin(p) };
    // SAFETY: launched as planned. All threads take the same branch.
    let number = unsafe { if p.maxima == 0 { given_scale(p, &runs) } else { measured_scale(p, &runs) } };
    // Each kind of scaling gets a loop of its own, since one loop for both runs out of registers.
    match p.scaling.get() {
        Scaling::Multiplies => quantize_runs(runs, GlobalScale::new(number, Scaling::Multiplies)),
        Scaling::Divides => quantize_runs(runs, GlobalScale::new(number, Scaling::Divides)),
    }
}

#[inline(always)]
fn quantize_runs(runs: Runs<'_>, global_scale: GlobalScale) {
    runs.for_each(
        #[inline(always)]
        |run| {
            let mut scale = 0;
            if !run.is_padding() {
                let codes;
                (codes, scale) = global_scale.encode(run.load_dense());
                run.store_codes(codes);
            }
            run.store_scale(scale);
        },
    );
}

/// Dequantises.
///
/// # Safety
/// Launched as planned: no run is padding, and each belongs to one thread.
#[inline(always)]
pub unsafe fn dequantize(p: &ConvertParams) {
    // SAFETY: launched as planned.
    let runs = unsafe { Runs::begin(p) };
    // SAFETY: as above.
    let global_scale = GlobalScale::new(unsafe { given_scale(p, &runs) }, p.scaling.get());
    runs.for_each(|run| {
        let scale = run.load_scale();
        run.store_dense(global_scale.decode(run.load_codes(), scale));
    });
}

/// # Safety
/// Launched as planned.
#[inline(always)]
unsafe fn given_scale(p: &ConvertParams, runs: &Runs<'_>) -> f32 {
    if p.global_scales == 0 {
        return p.number;
    }
    // SAFETY: there is one for each group.
    unsafe { global::ld_f32(p.global_scales + 4 * runs.group() as u64) }
}

/// Works out the group's global scale from its maxima. Every CTA does, and the group's first thread writes it.
///
/// # Safety
/// Launched as planned, after [`amax`]. Collective over the CTA, once in a kernel.
#[inline(always)]
unsafe fn measured_scale(p: &ConvertParams, runs: &Runs<'_>) -> f32 {
    let (mut largest, mut index) = (0, thread::thread_idx_x());
    while index < p.maxima_per_group {
        let address = p.maxima + 4 * (runs.group() * p.maxima_per_group + index) as u64;
        // SAFETY: `amax` wrote this word.
        largest = largest.max(unsafe { global::ld_u32(address) });
        index += CONVERT_THREADS;
    }
    // SAFETY: the caller's promise.
    let scale = rounding::global_scale(f32::from_bits(unsafe { cta_max(largest) }));
    if runs.has_first() {
        // SAFETY: there is one for each group, and one thread of the group holds its first run.
        unsafe { global::st_f32(p.global_scales + 4 * runs.group() as u64, scale) };
    }
    scale
}

/// The largest `value` in the CTA.
///
/// # Safety
/// Collective over the CTA, once in a kernel.
#[inline(always)]
unsafe fn cta_max(value: u32) -> u32 {
    // SAFETY: the caller's promise.
    let (cta, warp) = unsafe { (Cta::current(), Warp::current()) };
    let warp_max =
        |value: u32| (0..5).fold(value, |value, step| value.max(warp.shuffle_xor(value, 1 << step)));
    let (value, lane) = (warp_max(value), thread::thread_idx_x() % 32);
    // SAFETY: the launch has these bytes, and they are read only after the barrier.
    let words: Vectors<{ CONVERT_SHARED_BYTES as usize / 16 }> =
        unsafe { SharedMemory::new(CONVERT_SHARED_BYTES).array(1).get(0) };
    if lane == 0 {
        // SAFETY: shared memory has a word for each warp.
        unsafe { shared::st_u32(words.word_address(thread::thread_idx_x() / 32), value) };
    }
    cta.sync();
    // SAFETY: the barrier orders each word's one write before this read.
    warp_max(unsafe { shared::ld_u32(words.word_address(lane % (CONVERT_THREADS / 32))) })
}
