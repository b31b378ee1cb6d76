//! Sets memory to work while the CTAs are still finding their tasks.

use crate::abi::attention::Prefetch;
use crate::ptx::{thread, tma};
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
