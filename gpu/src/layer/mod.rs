//! The small kernels of a decoder layer: everything but its GEMMs and attention.

#![deny(unsafe_op_in_unsafe_fn)]

pub mod advance;
pub mod embedding;
pub mod norm;
pub mod quantize;
pub mod rope;
mod rotation;
pub mod routing;
mod row;
pub mod sampling;
mod team;

use crate::ptx::{global, thread};

/// Waits for the launch ahead, and then lets the next one start.
#[inline(always)]
fn wait_for_earlier_launch() {
    thread::griddep_wait();
    thread::griddep_launch_dependents();
}

/// Entry `index` of a vector of positions, slots or token ids if it `exists`, and else zero. A negative `i32` reads
/// as 2^31 or more, so one comparison checks both of its bounds.
///
/// # Safety
/// If it exists, it is readable.
#[inline(always)]
unsafe fn load_index(vector: u64, index: u32, exists: bool) -> u32 {
    // SAFETY: the caller's promise.
    unsafe { global::ld_u32_or(vector + 4 * index as u64, exists, 0) }
}

/// Sets the bits of `faults` in the status word, if there are any and the caller gave one.
///
/// # Safety
/// `status` is zero or the caller's status word.
#[inline(always)]
unsafe fn report(status: u64, faults: u32) {
    // SAFETY: kernels only ever update the word atomically.
    unsafe { global::red_or(status, faults, (status != 0) & (faults != 0)) }
}
