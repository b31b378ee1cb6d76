//! Copies an FP8 A to rows that start on 16-byte boundaries, as TMA needs them.

use crate::abi::gemm::fp8::{ALIGN_THREADS, AlignParams};
use crate::ptx::{global, thread};
use crate::tile::load;

/// The kernel: a thread for each chunk of 16 codes.
///
/// # Safety
/// Launched as planned.
#[inline(always)]
pub unsafe fn run(p: &AlignParams) {
    let chunk = thread::block_idx_x() * ALIGN_THREADS + thread::thread_idx_x();
    if chunk >= p.chunks {
        return;
    }
    let (any_row, chunk_in_row) = p.row_chunks.split(chunk);
    let ((batch, row), k) = (p.m.split(any_row), 16 * chunk_in_row);
    thread::griddep_wait();
    thread::griddep_launch_dependents();
    // SAFETY: only codes of the row are read, and the chunk of the copy is aligned and this thread's.
    unsafe {
        global::st_v4(p.to + 16 * chunk as u64, load::words(p.from.row(batch, row) + k as u64, p.k - k, 1))
    };
}
