//! The end of a split K: adds the partial results in a fixed order, then applies the epilogue.

use super::epilogue::{Column, Factors, results};
use crate::abi::gemm::{FINISH_THREADS, FinishParams};
use crate::ptx::{global, thread};

/// Partial results that a thread loads at once.
const IN_FLIGHT: usize = 8;

/// The kernel: a thread for each row and column.
///
/// # Safety
/// Launched as planned, after the kernel that wrote every partial result.
#[inline(always)]
pub unsafe fn run(p: &FinishParams) {
    let element = thread::block_idx_x() * FINISH_THREADS + thread::thread_idx_x();
    if element >= p.elements {
        return;
    }
    let (any_row, column) = p.columns.split(element);
    let (batch, row) = p.m.split(any_row);
    thread::griddep_wait();
    thread::griddep_launch_dependents();
    // SAFETY: launched as planned. K is split only without groups, so the batch is also the group.
    let epilogue = unsafe { Column::new(&p.output, Factors::read(&p.output, batch), [batch, batch], column) };

    let mut sums = [0.0; 2];
    for first in (0..p.splits).step_by(IN_FLIGHT) {
        let mut partials = [[0; 2]; IN_FLIGHT];
        for i in 0..IN_FLIGHT {
            let split = first + i as u32;
            if split < p.splits {
                // SAFETY: the launch before this one wrote it.
                partials[i] =
                    unsafe { global::ld_v2(p.output.partials.row(split, any_row) + 8 * column as u64) };
            }
        }
        for i in 0..IN_FLIGHT {
            sums = [sums[0] + f32::from_bits(partials[i][0]), sums[1] + f32::from_bits(partials[i][1])];
        }
    }
    for result in 0..results(&p.output) {
        // SAFETY: the row exists, and this thread alone has this column of it.
        unsafe {
            epilogue.store(
                result,
                row,
                true,
                epilogue.value(result, sums) + epilogue.residual(result, row, true),
            )
        };
    }
}
