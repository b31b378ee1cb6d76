//! Barriers in shared memory that count arrivals and bytes. Hopper only.

use core::arch::asm;

/// `mbarrier.init`: each phase will take `arrivals` arrivals.
///
/// # Safety
/// The 8 bytes are aligned, in bounds and used for nothing else; a barrier orders this before any use.
#[inline(always)]
pub unsafe fn init(barrier: u32, arrivals: u32) {
    asm!("mbarrier.init.shared::cta.b64 [{}], {};", in(reg32) barrier, in(reg32) arrivals, options(nostack));
}

/// `fence.mbarrier_init`: publishes this thread's [`init`]s to the cluster.
#[inline(always)]
pub fn fence_init() {
    // SAFETY: a fence only orders.
    unsafe { asm!("fence.mbarrier_init.release.cluster;", options(nostack)) }
}

/// `mbarrier.arrive`, if `arrives`. A predicate, unlike a branch, leaves the warp known to be converged.
///
/// # Safety
/// The barrier is initialised, and its current phase awaits this arrival.
#[inline(always)]
pub unsafe fn arrive(barrier: u32, arrives: bool) {
    asm!("{{ .reg .pred p; setp.ne.u32 p, {1}, 0; @p mbarrier.arrive.shared::cta.b64 _, [{0}]; }}",
        in(reg32) barrier, in(reg32) arrives as u32, options(nostack));
}

/// `mapa` and [`arrive`]: arrives at the same barrier in CTA `rank` of the cluster.
///
/// # Safety
/// As [`arrive`], and that CTA has not exited.
#[inline(always)]
pub unsafe fn arrive_in_block(barrier: u32, rank: u32, arrives: bool) {
    asm!(
        "{{ .reg .pred p; .reg .b32 remote; setp.ne.u32 p, {2}, 0; mapa.shared::cluster.u32 remote, {0}, {1};",
        "@p mbarrier.arrive.shared::cluster.b64 _, [remote]; }}",
        in(reg32) barrier, in(reg32) rank, in(reg32) arrives as u32, options(nostack),
    );
}

/// `mbarrier.arrive.expect_tx`: arrives, and makes the phase wait for `bytes` more of copies.
///
/// # Safety
/// As [`arrive`].
#[inline(always)]
pub unsafe fn arrive_expect_tx(barrier: u32, bytes: u32) {
    asm!("mbarrier.arrive.expect_tx.shared::cta.b64 _, [{}], {};",
        in(reg32) barrier, in(reg32) bytes, options(nostack));
}

/// `mbarrier.try_wait.parity`: whether the phase of this parity has completed, after a bounded wait.
///
/// # Safety
/// The barrier is initialised.
#[inline(always)]
pub unsafe fn try_wait_parity(barrier: u32, parity: u32) -> bool {
    let done: u32;
    asm!(
        "{{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [{1}], {2}; selp.u32 {0}, 1, 0, p; }}",
        out(reg32) done, in(reg32) barrier, in(reg32) parity, options(nostack),
    );
    done != 0
}

/// [`try_wait_parity`] for a phase that also hands over what other CTAs' threads stored.
///
/// # Safety
/// The barrier is initialised.
#[inline(always)]
pub unsafe fn try_wait_parity_in_cluster(barrier: u32, parity: u32) -> bool {
    let done: u32;
    asm!(
        "{{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [{1}], {2};",
        "selp.u32 {0}, 1, 0, p; }}",
        out(reg32) done, in(reg32) barrier, in(reg32) parity, options(nostack),
    );
    done != 0
}
