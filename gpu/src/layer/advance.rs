//! Moves each sequence's position, key length and slot on by one token, with a thread for each sequence.

use super::{load_index, report, wait_for_earlier_launch};
use crate::abi::layer::PADDING_SLOT;
use crate::abi::layer::lookup::AdvanceParams;
use crate::abi::status;
use crate::ptx::{global, thread};

/// The kernel.
///
/// # Safety
/// Launched as planned.
#[inline(always)]
pub unsafe fn run(p: &AdvanceParams) {
    let sequence = thread::block_idx_x() * thread::block_dim_x() + thread::thread_idx_x();
    wait_for_earlier_launch();
    if sequence >= p.batch {
        return;
    }

    let paged = p.slots != 0;
    // SAFETY: each vector has an entry for each sequence.
    let (last, last_slot) =
        unsafe { (load_index(p.positions, sequence, true), load_index(p.slots, sequence, paged)) };
    if last_slot == PADDING_SLOT {
        return;
    }
    let position = last.wrapping_add(1);
    if position >= p.capacity {
        // SAFETY: it is the caller's status word.
        return unsafe { report(p.status, status::POSITION) };
    }
    let (page_index, place) = p.page_size.split(position);
    // SAFETY: a position below the capacity has an entry in the page table.
    let page = unsafe { load_index(p.page_table.row(0, sequence), page_index, paged) };
    let slot = page as u64 * p.page_size.get() as u64 + place as u64;
    if slot > i32::MAX as u64 {
        // SAFETY: it is the caller's status word.
        return unsafe { report(p.status, status::PAGE_ID) };
    }

    let offset = 4 * sequence as u64;
    // SAFETY: the entries are this thread's.
    unsafe {
        global::st_u32(p.positions + offset, position);
        global::st_u32_if(p.kv_lens + offset, position + 1, p.kv_lens != 0);
        global::st_u32_if(p.slots + offset, slot as u32, paged);
    }
}
