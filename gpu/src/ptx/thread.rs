//! Thread, CTA and cluster indices, their barriers, and ordering between launches.

use core::arch::asm;

/// Whether this is the build for Hopper, as opposed to the one for every GPU from Ampere on.
pub const HOPPER: bool = cfg!(gpu_arch = "sm_90a");
/// Whether a launch can start before the one ahead has ended, as it can from Hopper on.
const LAUNCHES_OVERLAP: bool = !cfg!(gpu_arch = "sm_80");

// SAFETY: the signatures are LLVM's, and reading a special register has no precondition.
intrinsics! {
    #[link_name = "llvm.nvvm.read.ptx.sreg.tid.x"]
    pub safe fn thread_idx_x() -> u32;
    #[link_name = "llvm.nvvm.read.ptx.sreg.ntid.x"]
    pub safe fn block_dim_x() -> u32;
    #[link_name = "llvm.nvvm.read.ptx.sreg.ctaid.x"]
    pub safe fn block_idx_x() -> u32;
    #[link_name = "llvm.nvvm.read.ptx.sreg.nctaid.x"]
    pub safe fn grid_dim_x() -> u32;
    #[link_name = "llvm.nvvm.barrier.cta.sync.aligned.all"]
    fn barrier_sync_all(id: u32);
    #[link_name = "llvm.nvvm.barrier.cta.sync.aligned.count"]
    fn barrier_sync_count(id: u32, threads: u32);
    #[link_name = "llvm.nvvm.barrier.cta.arrive.aligned.count"]
    fn barrier_arrive_count(id: u32, threads: u32);
}

/// [`thread_idx_x`], read anew. What follows from it is computed here, rather than ahead of the enclosing
/// loop and held in registers all through it.
#[inline(always)]
pub fn thread_idx_here() -> u32 {
    let index: u32;
    // SAFETY: it only reads a special register.
    unsafe { asm!("mov.u32 {}, %tid.x;", out(reg32) index, options(nomem, nostack)) };
    index
}

/// `bar.sync 0`: waits for the whole CTA.
///
/// # Safety
/// Collective over the CTA.
#[inline(always)]
pub unsafe fn sync_threads() {
    barrier_sync_all(0);
}

/// `bar.sync`: arrives at barrier `id` and waits until `threads` threads have.
///
/// # Safety
/// Collective over the warp; `id` is below 16 and all who use it give the same multiple of 32.
#[inline(always)]
pub unsafe fn bar_sync(id: u32, threads: u32) {
    barrier_sync_count(id, threads);
}

/// `bar.arrive`: arrives at barrier `id` without waiting.
///
/// # Safety
/// As [`bar_sync`].
#[inline(always)]
pub unsafe fn bar_arrive(id: u32, threads: u32) {
    barrier_arrive_count(id, threads);
}

/// `barrier.cluster.arrive.relaxed`: orders no memory by itself.
///
/// # Safety
/// Collective over the warp, and alternates with [`cluster_wait`].
#[inline(always)]
pub unsafe fn cluster_arrive_relaxed() {
    asm!("barrier.cluster.arrive.relaxed.aligned;", options(nostack));
}

/// `barrier.cluster.wait`: waits until every thread of the cluster has arrived or exited.
///
/// # Safety
/// Collective over the warp, after [`cluster_arrive_relaxed`].
#[inline(always)]
pub unsafe fn cluster_wait() {
    asm!("barrier.cluster.wait.aligned;", options(nostack));
}

/// `setmaxnreg.dec`: gives registers back to the CTA's pool, keeping `N` per thread.
///
/// # Safety
/// Collective over the warpgroup; `N` is a multiple of 8, at most the current count.
#[inline(always)]
pub unsafe fn setmaxnreg_dec<const N: u32>() {
    asm!("setmaxnreg.dec.sync.aligned.u32 {};", const N, options(nostack));
}

/// `setmaxnreg.inc`: waits until the pool can raise each thread to `N` registers.
///
/// # Safety
/// Collective over the warpgroup; other warpgroups give back enough.
#[inline(always)]
pub unsafe fn setmaxnreg_inc<const N: u32>() {
    asm!("setmaxnreg.inc.sync.aligned.u32 {};", const N, options(nostack));
}

/// `griddepcontrol.wait`: waits until the previous launch has ended and its writes are visible.
/// Where launches do not overlap, this is nothing.
#[inline(always)]
pub fn griddep_wait() {
    if LAUNCHES_OVERLAP {
        // SAFETY: it only delays this thread.
        unsafe { asm!("griddepcontrol.wait;", options(nostack)) }
    }
}

/// `griddepcontrol.launch_dependents`: lets the next launch start up, if it asked to overlap.
#[inline(always)]
pub fn griddep_launch_dependents() {
    if LAUNCHES_OVERLAP {
        // SAFETY: an overlapping launch must itself wait before it touches what this one does.
        unsafe { asm!("griddepcontrol.launch_dependents;", options(nostack)) }
    }
}
