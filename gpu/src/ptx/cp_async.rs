//! Asynchronous copies from global to shared memory, thread by thread.

use core::arch::asm;

/// `cp.async`: copies `valid` bytes and zeroes the rest of `BYTES`, which is 4, 8 or 16.
///
/// # Safety
/// Both addresses are aligned to `BYTES`, and `valid <= BYTES` bytes are readable. Nothing else touches
/// the destination until [`wait_group`] has covered this copy.
#[inline(always)]
pub unsafe fn copy<const BYTES: u32>(to: u32, from: u64, valid: u32) {
    if BYTES == 16 {
        asm!("cp.async.cg.shared.global.L2::256B [{}], [{}], 16, {};",
            in(reg32) to, in(reg64) from, in(reg32) valid, options(nostack));
    } else {
        asm!("cp.async.ca.shared.global.L2::128B [{}], [{}], {}, {};",
            in(reg32) to, in(reg64) from, const BYTES, in(reg32) valid, options(nostack));
    }
}

/// [`copy`] of all `BYTES`, which is 4 or 16.
///
/// # Safety
/// As [`copy`].
#[inline(always)]
pub unsafe fn copy_whole<const BYTES: u32>(to: u32, from: u64) {
    if BYTES == 16 {
        asm!("cp.async.cg.shared.global.L2::256B [{}], [{}], 16;", in(reg32) to, in(reg64) from, options(nostack));
    } else {
        asm!("cp.async.ca.shared.global.L2::128B [{}], [{}], {};", in(reg32) to, in(reg64) from, const BYTES, options(nostack));
    }
}

/// [`copy`] of 16 bytes if `wanted`, and else of none. A predicate costs less than a count.
///
/// # Safety
/// As [`copy`].
#[inline(always)]
pub unsafe fn copy_or_zero(to: u32, from: u64, wanted: bool) {
    asm!("{{ .reg .pred p; setp.eq.u32 p, {2}, 0; cp.async.cg.shared.global.L2::128B [{0}], [{1}], 16, p; }}",
        in(reg32) to, in(reg64) from, in(reg32) wanted as u32, options(nostack));
}

/// [`copy`] of 16 bytes if `copies`, without a branch. Otherwise the destination is left as it is.
///
/// # Safety
/// As [`copy`], if `copies`.
#[inline(always)]
pub unsafe fn copy_if(to: u32, from: u64, valid: u32, copies: bool) {
    asm!("{{ .reg .pred p; setp.ne.u32 p, {3}, 0; @p cp.async.cg.shared.global.L2::256B [{0}], [{1}], 16, {2}; }}",
        in(reg32) to, in(reg64) from, in(reg32) valid, in(reg32) copies as u32, options(nostack));
}

/// `cp.async.commit_group`: closes a group of this thread's copies.
#[inline(always)]
pub fn commit_group() {
    // SAFETY: it only marks a point in this thread's copies.
    unsafe { asm!("cp.async.commit_group;", options(nostack)) }
}

/// `cp.async.wait_group`: waits until at most `PENDING` of this thread's groups are unfinished.
#[inline(always)]
pub fn wait_group<const PENDING: usize>() {
    // SAFETY: it only delays this thread.
    unsafe { asm!("cp.async.wait_group {};", const PENDING, options(nostack)) }
}
