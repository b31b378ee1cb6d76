//! Sets memory to work while the CTAs are still finding their tasks.

use super::sequence;
use crate::abi::attention::{MmaParams, Prefetch};
use crate::ptx::warp::lane_id;
use crate::ptx::{global, thread, tma};
use crate::tile::Warp;

/// Prefetches this CTA's share of Q, K and V into L2. Only Hopper can, with one instruction for each tensor.
///
/// # Safety
/// Launched as planned.
#[inline(always)]
pub unsafe fn start(plan: &Prefetch, warp: Warp) {
    if thread::HOPPER && thread::block_idx_x() < plan.ctas && warp.elect() {
        let (slice, within) = plan.ctas_per_slice.split(thread::block_idx_x());
        for tensor in 0..3 {
            let bytes = plan.bytes[tensor];
            if bytes > 0 {
                let offset = slice as u64 * plan.strides[tensor] + (within * bytes) as u64;
                // SAFETY: the planner keeps each share within its tensor, and in multiples of 16 bytes.
                unsafe { tma::prefetch(plan.addresses[tensor] + offset, bytes) };
            }
        }
    }
}

/// Prefetches this CTA's share of the pages that some split is likely to start with, a page in each lane. The page ids and
/// the length load together, so memory is at work one latency after the launch. A bad id is left for its load to report.
///
/// # Safety
/// Launched as planned, and the lengths and the page table may be read.
#[inline(always)]
pub unsafe fn first_pages(p: &MmaParams, _: Warp) {
    let (plan, pages, lengths) = (&p.page_prefetch, &p.common.pages, &p.common.lengths);
    if !(thread::HOPPER && thread::block_idx_x() < plan.ctas) {
        return;
    }
    let (rest, share) = p.common.schedule.heads.split(thread::block_idx_x());
    let (batch, split) = plan.splits.split(rest);
    let key = split * plan.split_keys + lane_id().min(plan.pages - 1) * pages.size.get();
    // SAFETY: the sequence exists, and the table has an entry for every key below the bound.
    let (page, length) = unsafe {
        (
            sequence::page_of(pages, batch, key, (lane_id() < plan.pages) & (key < lengths.max_k)),
            global::ld_u32_or(lengths.k_lens + 4 * batch as u64, lengths.k_lens != 0, lengths.max_k),
        )
    };
    if (page < pages.count) & (key < length) {
        for tensor in 0..2 {
            let (first, bytes) =
                (if tensor == 0 { p.k.at(page, 0, 0) } else { p.v.at(page, 0, 0) }, plan.bytes[tensor]);
            // SAFETY: the page exists, and the planner keeps each share within it, and in multiples of 16 bytes.
            unsafe { tma::prefetch(first + (share * bytes) as u64, bytes) };
        }
    }
}
