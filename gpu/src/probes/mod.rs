//! Small kernels for each family of instructions, which hold the simulator to the GPU's behaviour.
//!
//! # Safety
//!
//! Each is launched with the grid, buffers and shared memory that `abi::probes` describes, and keeps within them.

pub mod arithmetic;
pub mod matrix;
pub mod movement;

use core::panic::Location;

use crate::abi::probes::{BITS, BLOCKS, ProbeParams, THREADS};
use crate::ptx::{global, thread};

/// This thread's number in the grid.
#[inline(always)]
fn thread_number() -> u32 {
    thread::block_idx_x() * THREADS + thread::thread_idx_x()
}

/// This thread's own four words of the input.
///
/// # Safety
/// Launched as a probe.
#[inline(always)]
unsafe fn inputs(p: &ProbeParams) -> [u32; 4] {
    global::ld_v4(p.input + 16 * thread_number() as u64)
}

/// Writes a thread's records, each with the line of the call.
struct Recorder {
    address: u64,
}

impl Recorder {
    #[inline(always)]
    fn new(p: &ProbeParams) -> Self {
        Self { address: p.records + 16 * thread_number() as u64 }
    }

    /// # Safety
    /// Launched as a probe, and the thread makes no more than `RECORDS` in all.
    #[inline(always)]
    #[track_caller]
    unsafe fn near(&mut self, value: f32, places: u32, absolute: f32) {
        global::st_v4(self.address, [value.to_bits(), Location::caller().line(), places, absolute.to_bits()]);
        self.address += 16 * (BLOCKS * THREADS) as u64;
    }

    /// The same bits, or any two NaNs.
    ///
    /// # Safety
    /// As [`Self::near`].
    #[inline(always)]
    #[track_caller]
    unsafe fn float(&mut self, value: f32) {
        self.near(value, 0, 0.0);
    }

    /// # Safety
    /// As [`Self::near`].
    #[inline(always)]
    #[track_caller]
    unsafe fn bits(&mut self, value: u32) {
        self.near(f32::from_bits(value), BITS, 0.0);
    }

    /// # Safety
    /// As [`Self::near`].
    #[inline(always)]
    #[track_caller]
    unsafe fn long(&mut self, value: u64) {
        self.bits(value as u32);
        self.bits((value >> 32) as u32);
    }

    /// # Safety
    /// As [`Self::near`].
    #[inline(always)]
    #[track_caller]
    unsafe fn four(&mut self, values: [u32; 4]) {
        for i in 0..4 {
            self.bits(values[i]);
        }
    }
}

/// Prints a line from each CTA.
///
/// # Safety
/// The format matches the arguments.
#[inline(always)]
pub unsafe fn print(_: &ProbeParams) {
    let block = thread::block_idx_x();
    if thread::thread_idx_x() == 0 {
        printf!(c"block %u: %5.2f %d %llx\n", block, block as f32 + 0.25, -7i32, 1u64 << 40);
    }
}
