//! Sets memory to work while the CTAs are still finding their tasks.

use core::mem::offset_of;

use super::sequence;
use crate::abi::attention::{MmaParams, Prefetch};
use crate::ptx::param::ParamAddress;
use crate::ptx::warp::lane_id;
use crate::ptx::{global, thread, tma};
use crate::tile::Warp;

/// Prefetches this CTA's share of Q, K and V into L2, which only Hopper can. Warps 0 to 2 take a tensor each, since one
/// warp that took all three would hold up the others.
///
/// # Safety
/// Launched as planned, and `plan` lies `offset` bytes into the parameters.
#[inline(always)]
pub unsafe fn start(plan: &Prefetch, (params, offset): (ParamAddress, usize), warp: Warp) {
    let (cta, tensor) = (thread::block_idx_x(), warp.index() as usize);
    if !thread::HOPPER || (cta >= plan.ctas) | (tensor >= 3) {
        return;
    }
    // SAFETY: each of the three arrays has an element for each tensor.
    let (address, stride, bytes): (u64, u64, u32) = unsafe {
        (
            params.read(offset + offset_of!(Prefetch, addresses) + 8 * tensor),
            params.read(offset + offset_of!(Prefetch, strides) + 8 * tensor),
            params.read(offset + offset_of!(Prefetch, bytes) + 4 * tensor),
        )
    };
    let (slice, within) = plan.ctas_per_slice.split(cta);
    let share = address + slice as u64 * stride + (within * bytes) as u64;
    if (bytes > 0) & warp.elect() {
        // SAFETY: the planner keeps each share within its tensor, and in multiples of 16 bytes.
        unsafe { tma::prefetch(share, bytes) };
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
