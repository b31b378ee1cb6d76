//! Exchanges between the 32 lanes of a warp.

use core::arch::asm;

const ALL_LANES: u32 = u32::MAX;

// SAFETY: the signatures are LLVM's.
intrinsics! {
    #[link_name = "llvm.nvvm.bar.warp.sync"]
    fn bar_warp_sync(mask: u32);
    #[link_name = "llvm.nvvm.shfl.sync.bfly.i32"]
    fn shfl_bfly(mask: u32, value: u32, lanes: u32, clamp: u32) -> u32;
    #[link_name = "llvm.nvvm.shfl.sync.idx.i32"]
    fn shfl_idx(mask: u32, value: u32, lane: u32, clamp: u32) -> u32;
    #[link_name = "llvm.nvvm.shfl.sync.up.i32"]
    fn shfl_up(mask: u32, value: u32, delta: u32, clamp: u32) -> u32;
    #[link_name = "llvm.nvvm.redux.sync.umax"]
    fn redux_max(value: u32, mask: u32) -> u32;
    #[link_name = "llvm.nvvm.redux.sync.add"]
    fn redux_add(value: u32, mask: u32) -> u32;
    #[link_name = "llvm.nvvm.vote.any.sync"]
    fn vote_any(mask: u32, predicate: bool) -> bool;
    #[link_name = "llvm.nvvm.vote.ballot.sync"]
    fn vote_ballot(mask: u32, predicate: bool) -> u32;
}

/// This thread's place in its warp. CTAs are one-dimensional.
#[inline(always)]
pub fn lane_id() -> u32 {
    super::thread::thread_idx_x() % 32
}

/// [`lane_id`], from [`thread_idx_here`](super::thread::thread_idx_here).
#[inline(always)]
pub fn lane_id_here() -> u32 {
    super::thread::thread_idx_here() % 32
}

/// `bar.warp.sync`: also orders the lanes' memory accesses.
///
/// # Safety
/// Collective over the warp.
#[inline(always)]
pub unsafe fn sync_warp() {
    bar_warp_sync(ALL_LANES);
}

/// `shfl.sync.bfly`: the value of lane `lane_id() ^ lanes`.
///
/// # Safety
/// Collective over the warp.
#[inline(always)]
pub unsafe fn shuffle_xor(value: u32, lanes: u32) -> u32 {
    shfl_bfly(ALL_LANES, value, lanes, 31)
}

/// `shfl.sync.idx`: the value of `lane`.
///
/// # Safety
/// Collective over the warp.
#[inline(always)]
pub unsafe fn shuffle_idx(value: u32, lane: u32) -> u32 {
    shfl_idx(ALL_LANES, value, lane, 31)
}

/// `shfl.sync.up`: the value of the lane `delta` below, or this lane's own if there is none.
///
/// # Safety
/// Collective over the warp.
#[inline(always)]
pub unsafe fn shuffle_up(value: u32, delta: u32) -> u32 {
    shfl_up(ALL_LANES, value, delta, 0)
}

/// `redux.sync.max.u32`: the largest of all lanes' values.
///
/// # Safety
/// Collective over the warp.
#[inline(always)]
pub unsafe fn reduce_max(value: u32) -> u32 {
    redux_max(value, ALL_LANES)
}

/// `redux.sync.add`: the wrapping sum of all lanes' values.
///
/// # Safety
/// Collective over the warp.
#[inline(always)]
pub unsafe fn reduce_add(value: u32) -> u32 {
    redux_add(value, ALL_LANES)
}

/// `vote.sync.any`.
///
/// # Safety
/// Collective over the warp.
#[inline(always)]
pub unsafe fn any(predicate: bool) -> bool {
    vote_any(ALL_LANES, predicate)
}

/// `vote.sync.ballot`: a bit per lane.
///
/// # Safety
/// Collective over the warp.
#[inline(always)]
pub unsafe fn ballot(predicate: bool) -> u32 {
    vote_ballot(ALL_LANES, predicate)
}

/// `elect.sync`: true in one lane, always the same. Hopper only.
///
/// # Safety
/// Collective over the warp.
#[inline(always)]
pub unsafe fn elect() -> bool {
    let elected: u32;
    asm!(
        "{{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 {}, 1, 0, p; }}",
        out(reg32) elected,
        options(nostack),
    );
    elected != 0
}
