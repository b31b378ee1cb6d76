//! Sets memory to work while the blocks are still finding theirs.

use crate::abi::attention::Prefetch;
use crate::ptx::warp::elect;
use crate::ptx::{thread, tma};

/// Asks L2 for this block's share. Only Hopper can, with one instruction for each tensor.
///
/// # Safety
/// Launched as planned; one whole warp calls it.
#[inline(always)]
pub unsafe fn start(plan: &Prefetch) {
    if thread::HOPPER && thread::block_idx_x() < plan.blocks && elect() {
        let (slice, within) = plan.sharing.split(thread::block_idx_x());
        for tensor in 0..3 {
            let bytes = plan.bytes[tensor];
            if bytes > 0 {
                let offset = slice as u64 * plan.strides[tensor] + (within * bytes) as u64;
                tma::prefetch(plan.addresses[tensor] + offset, bytes);
            }
        }
    }
}
