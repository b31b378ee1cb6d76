//! Blackwell's block-scaled `mma.sync`, and the copies that feed its kernels.
//!
//! The bulk copies name the CTA's own shared memory, which PTX allows from version 8.6 on.

use core::arch::asm;

/// `mma.sync.m16n8k64` of NVFP4: `d += a * b`. For sm_120a only.
///
/// A word of `scales` holds the four scales of a row. Of each four lanes, the first two give those of A's upper and
/// lower row, and the first gives those of B's column.
///
/// # Safety
/// Collective over the warp.
#[inline(always)]
pub unsafe fn m16n8k64_nvfp4(mut d: [f32; 4], a: [u32; 4], b: [u32; 2], scales: [u32; 2]) -> [f32; 4] {
    asm!(
        "mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3 \
         {{{0}, {1}, {2}, {3}}}, {{{4}, {5}, {6}, {7}}}, {{{8}, {9}}}, {{{0}, {1}, {2}, {3}}}, \
         {10}, {{0, 0}}, {11}, {{0, 0}};",
        inout(reg32) d[0], inout(reg32) d[1], inout(reg32) d[2], inout(reg32) d[3],
        in(reg32) a[0], in(reg32) a[1], in(reg32) a[2], in(reg32) a[3], in(reg32) b[0], in(reg32) b[1],
        in(reg32) scales[0], in(reg32) scales[1], options(nostack, nomem),
    );
    d
}

/// `cp.async.bulk.tensor.3d` into this CTA's shared memory.
///
/// # Safety
/// As [`tma::load_3d`](super::tma::load_3d).
#[inline(always)]
pub unsafe fn load_box(to: u32, map: u64, at: [u32; 3], barrier: u32) {
    asm!(
        "cp.async.bulk.tensor.3d.shared::cta.global.mbarrier::complete_tx::bytes [{}], [{}, {{{}, {}, {}}}], [{}];",
        in(reg32) to, in(reg64) map, in(reg32) at[0], in(reg32) at[1], in(reg32) at[2],
        in(reg32) barrier, options(nostack),
    );
}

/// `cp.async.bulk` into this CTA's shared memory; its bytes count on `barrier`.
///
/// # Safety
/// The addresses and `bytes` are multiples of 16, and both ranges are in bounds. Others leave the destination untouched
/// until the barrier's phase, which expects these bytes, completes.
#[inline(always)]
pub unsafe fn load_bytes(to: u32, from: u64, bytes: u32, barrier: u32) {
    asm!("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [{}], [{}], {}, [{}];",
        in(reg32) to, in(reg64) from, in(reg32) bytes, in(reg32) barrier, options(nostack));
}

/// `cp.async.mbarrier.arrive`: makes the current phase of `barrier` also wait for this thread's `cp.async` copies so far.
///
/// # Safety
/// The barrier is initialised, and its current phase still awaits an arrival that is ordered after this.
#[inline(always)]
pub unsafe fn hold_until_copied(barrier: u32) {
    asm!("cp.async.mbarrier.arrive.shared::cta.b64 [{}];", in(reg32) barrier, options(nostack));
}
