//! Tensor memory, and the MMA that accumulates in it. For sm_100a only.
//!
//! Tensor memory has 128 lanes of 512 columns of 32 bits. An address holds the lane in its upper half, and the column
//! in its lower half. One thread's copies and MMAs execute in the order in which it issues them.

use core::arch::asm;

/// `tcgen05.alloc`, then `tcgen05.relinquish_alloc_permit`: the CTA's only allocation. Its address goes to the shared
/// word at `to`.
///
/// # Safety
/// Collective over one warp of the CTA. `columns` is a power of two from 32 to 512, and the word is the warp's to write.
#[inline(always)]
pub unsafe fn alloc(to: u32, columns: u32) {
    asm!("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [{}], {};",
        in(reg32) to, in(reg32) columns, options(nostack));
    asm!("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;", options(nostack));
}

/// `tcgen05.dealloc`.
///
/// # Safety
/// Collective over one warp. It names an allocation, and is ordered after every access to it.
#[inline(always)]
pub unsafe fn dealloc(address: u32, columns: u32) {
    asm!("tcgen05.dealloc.cta_group::1.sync.aligned.b32 {}, {};",
        in(reg32) address, in(reg32) columns, options(nostack));
}

/// `tcgen05.fence::before_thread_sync`: orders this thread's `tcgen05` operations before its next barrier.
#[inline(always)]
pub fn fence_before_sync() {
    // SAFETY: a fence only orders.
    unsafe { asm!("tcgen05.fence::before_thread_sync;", options(nostack)) }
}

/// `tcgen05.fence::after_thread_sync`: orders this thread's next `tcgen05` operations after its last barrier.
#[inline(always)]
pub fn fence_after_sync() {
    // SAFETY: a fence only orders.
    unsafe { asm!("tcgen05.fence::after_thread_sync;", options(nostack)) }
}

/// `tcgen05.cp.32x128b.warpx4`: copies 32 rows of 16 bytes to four columns, in each quarter of the lanes.
///
/// # Safety
/// The columns are allocated, and no other thread uses them. The source stays as it is until a [`commit`] has arrived.
#[inline(always)]
pub unsafe fn copy_32x128b(to: u32, descriptor: u64) {
    asm!("tcgen05.cp.cta_group::1.32x128b.warpx4 [{}], {};", in(reg32) to, in(reg64) descriptor, options(nostack));
}

/// `tcgen05.mma.kind::mxf4nvf4`: `d = a bᵀ` over 64 elements of K, plus `d` if it `accumulates`. `operands` are the
/// descriptors of A and B, and `scales` their scales in tensor memory.
///
/// # Safety
/// The operands and the scales stay as they are, and no other thread uses `d`, until a [`commit`] has arrived.
#[inline(always)]
pub unsafe fn mma_nvfp4(d: u32, operands: [u64; 2], scales: [u32; 2], instruction: u32, accumulates: bool) {
    asm!(
        "{{ .reg .pred p; setp.ne.u32 p, {6}, 0;",
        "tcgen05.mma.cta_group::1.kind::mxf4nvf4.block_scale.block16 [{0}], {1}, {2}, {3}, [{4}], [{5}], p; }}",
        in(reg32) d, in(reg64) operands[0], in(reg64) operands[1], in(reg32) instruction,
        in(reg32) scales[0], in(reg32) scales[1], in(reg32) accumulates as u32, options(nostack),
    );
}

/// `tcgen05.commit`: arrives at `barrier` when all of this thread's earlier copies and MMAs have ended.
///
/// # Safety
/// The barrier is initialised, its phase awaits this arrival, and the CTA does not exit before it.
#[inline(always)]
pub unsafe fn commit(barrier: u32) {
    asm!("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [{}];",
        in(reg32) barrier, options(nostack));
}

/// `tcgen05.ld.16x256b.x2`: 16 lanes by 16 columns, laid out as an accumulator fragment of `mma.sync`.
///
/// # Safety
/// Collective over the warp, to which the lanes belong. Their last write is ordered before this, and their next after
/// a [`wait_for_loads`].
#[inline(always)]
pub unsafe fn ld_16x16(address: u32) -> [f32; 8] {
    let mut v = [0.0; 8];
    asm!("tcgen05.ld.sync.aligned.16x256b.x2.b32 {{{}, {}, {}, {}, {}, {}, {}, {}}}, [{}];",
        out(reg32) v[0], out(reg32) v[1], out(reg32) v[2], out(reg32) v[3],
        out(reg32) v[4], out(reg32) v[5], out(reg32) v[6], out(reg32) v[7],
        in(reg32) address, options(nostack));
    v
}

/// `tcgen05.wait::ld`: waits until this warp's loads from tensor memory have ended.
///
/// # Safety
/// Collective over the warp.
#[inline(always)]
pub unsafe fn wait_for_loads() {
    asm!("tcgen05.wait::ld.sync.aligned;", options(nostack));
}
