//! The tensor memory accelerator: copies of a box of a tensor, described by a tensor map. Hopper only.
//!
//! Coordinates run from the innermost dimension out. What lies outside the tensor loads as zero and is
//! not stored.

use core::arch::asm;

/// `prefetch.tensormap`.
///
/// # Safety
/// `map` is the generic address of a tensor map.
#[inline(always)]
pub unsafe fn prefetch_map(map: u64) {
    asm!("prefetch.tensormap [{}];", in(reg64) map, options(nostack));
}

/// `cp.async.bulk.prefetch.L2`.
///
/// # Safety
/// The bytes are readable, and their address and number are multiples of 16.
#[inline(always)]
pub unsafe fn prefetch(address: u64, bytes: u32) {
    asm!("cp.async.bulk.prefetch.L2.global [{}], {};", in(reg64) address, in(reg32) bytes, options(nostack));
}

/// `cp.async.bulk.tensor.3d` into shared memory; its bytes count on `barrier`.
///
/// # Safety
/// `map` describes live memory. The box at `to` is in bounds, 128-byte aligned, and untouched by others
/// until the barrier's phase, which expects these bytes, completes.
#[inline(always)]
pub unsafe fn load_3d(to: u32, map: u64, at: [u32; 3], barrier: u32) {
    asm!(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes \
         [{}], [{}, {{{}, {}, {}}}], [{}];",
        in(reg32) to, in(reg64) map, in(reg32) at[0], in(reg32) at[1], in(reg32) at[2],
        in(reg32) barrier, options(nostack),
    );
}

/// `cp.async.bulk.tensor.4d` into shared memory.
///
/// # Safety
/// As [`load_3d`].
#[inline(always)]
pub unsafe fn load_4d(to: u32, map: u64, at: [u32; 4], barrier: u32) {
    asm!(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes \
         [{}], [{}, {{{}, {}, {}, {}}}], [{}];",
        in(reg32) to, in(reg64) map, in(reg32) at[0], in(reg32) at[1], in(reg32) at[2], in(reg32) at[3],
        in(reg32) barrier, options(nostack),
    );
}

/// [`load_3d`] or [`load_4d`], by the number of coordinates.
///
/// # Safety
/// As [`load_3d`].
#[inline(always)]
pub unsafe fn load<const RANK: usize>(to: u32, map: u64, at: [u32; RANK], barrier: u32) {
    const { assert!(RANK == 3 || RANK == 4) };
    if RANK == 3 {
        load_3d(to, map, [at[0], at[1], at[2]], barrier);
    } else {
        load_4d(to, map, [at[0], at[1], at[2], at[RANK - 1]], barrier);
    }
}

/// [`load_4d`] into both CTAs of a cluster of two.
///
/// # Safety
/// As [`load_3d`], in both CTAs.
#[inline(always)]
pub unsafe fn load_4d_multicast(to: u32, map: u64, at: [u32; 4], barrier: u32) {
    asm!(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster \
         [{}], [{}, {{{}, {}, {}, {}}}], [{}], {};",
        in(reg32) to, in(reg64) map, in(reg32) at[0], in(reg32) at[1], in(reg32) at[2], in(reg32) at[3],
        in(reg32) barrier, in(reg16) 0b11u16, options(nostack),
    );
}

/// `cp.async.bulk.tensor.3d` out of shared memory.
///
/// # Safety
/// The box of the tensor is this thread's to write. The source was written before a
/// [`fence_proxy_async`], and stays as it is until [`wait_group_read`].
#[inline(always)]
pub unsafe fn store_3d(map: u64, at: [u32; 3], from: u32) {
    asm!(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [{}, {{{}, {}, {}}}], [{}];",
        in(reg64) map, in(reg32) at[0], in(reg32) at[1], in(reg32) at[2], in(reg32) from,
        options(nostack),
    );
}

/// `cp.async.bulk.commit_group`: closes a group of this thread's stores.
#[inline(always)]
pub fn commit_group() {
    // SAFETY: it only marks a point in this thread's stores.
    unsafe { asm!("cp.async.bulk.commit_group;", options(nostack)) }
}

/// `cp.async.bulk.wait_group.read 0`: waits until this thread's stores have read their sources.
#[inline(always)]
pub fn wait_group_read() {
    // SAFETY: it only delays this thread.
    unsafe { asm!("cp.async.bulk.wait_group.read 0;", options(nostack)) }
}

/// `fence.proxy.async`: orders this thread's shared-memory accesses before later ones by TMA or wgmma.
#[inline(always)]
pub fn fence_proxy_async() {
    // SAFETY: a fence only orders.
    unsafe { asm!("fence.proxy.async.shared::cta;", options(nostack)) }
}
