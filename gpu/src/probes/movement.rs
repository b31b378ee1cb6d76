//! Instructions that move data between lanes, warps, memories and CTAs.

use super::{Recorder, inputs, thread_number};
use crate::abi::probes::{BYTES, ProbeParams, THREADS};
use crate::ptx::thread::{self, HOPPER};
use crate::ptx::{cp_async, global, mbarrier, shared, tma, warp};

/// Shuffles, votes and named barriers.
///
/// # Safety
/// Launched as a probe. Barrier 1 puts the first two warps' stores before the other two's loads.
#[inline(always)]
pub unsafe fn exchange(p: &ProbeParams) {
    let ([a, b, ..], mut out) = (inputs(p), Recorder::new(p));
    out.bits(warp::shuffle_xor(a, 1));
    out.bits(warp::shuffle_xor(a, b % 32));
    out.bits(warp::shuffle_idx(a, b));
    out.bits(warp::shuffle_up(a, 3));
    out.bits(warp::any(a % 32 == 0).into());
    out.bits(warp::ballot(a < b));
    if HOPPER {
        out.bits(warp::ballot(warp::elect()));
    }
    let place = shared::base() + 4 * (thread::thread_idx_x() % 64);
    if thread::thread_idx_x() < 64 {
        shared::st_u32(place, a);
        thread::bar_arrive(1, THREADS);
    } else {
        thread::bar_sync(1, THREADS);
        out.bits(shared::ld_u32(place));
    }
}

/// Narrow loads and stores, reductions, and `cp.async` with zero fill.
///
/// # Safety
/// Launched as a probe. Each thread has 16 bytes of the input and of the scratch, and 64 of shared memory.
#[inline(always)]
pub unsafe fn memory(p: &ProbeParams) {
    let ([a, b, c, d], mut out) = (inputs(p), Recorder::new(p));
    let (input, scratch) = (p.input + 16 * thread_number() as u64, p.scratch + 16 * thread_number() as u64);
    out.bits(global::ld_u8(input + (a % 16) as u64));
    out.bits(global::ld_u16(input + (b % 8 * 2) as u64));
    global::st_u8(scratch + (c % 4) as u64, a);
    global::st_u16(scratch + 4 + (c & 2) as u64, b);
    global::st_v2(scratch + 8, [c, d]);
    global::red_or(p.scratch + (BYTES / 2 + a % 64 * 4) as u64, 1 << (b % 32), true);

    let place = shared::base() + 64 * thread::thread_idx_x();
    shared::st_v4(place + 16, [a, b, c, d]);
    cp_async::copy::<16>(place, input, a % 17);
    cp_async::commit_group();
    cp_async::copy::<8>(place + 32, input + 8, b % 9);
    cp_async::copy::<4>(place + 40, input, c % 5);
    cp_async::copy::<4>(place + 44, input + 4, 0);
    cp_async::copy_or_zero(place + 48, input, d % 2 == 0);
    cp_async::commit_group();
    cp_async::wait_group::<1>();
    out.four(shared::ld_v4(place));
    out.four(shared::ld_v4(place + 16));
    cp_async::wait_group::<0>();
    out.four(shared::ld_v4(place + 32));
    out.four(shared::ld_v4(place + 48));
    out.bits(shared::atom_add(place + 16, d));
    shared::red_max(place + 20, c);
    shared::st_u16(place + 24 + (a & 2), b);
    out.four(shared::ld_v4(place + 16));
    shared::st_v2(place, [d, a]);
    let [first, second] = shared::ld_v2(place);
    out.long(first as u64 | (second as u64) << 32);
    out.bits(global::atom_add(scratch + 8, a, b % 2 == 0));
}

/// Tensor copies and mbarriers in a cluster of two. Each CTA loads one box for itself and one for both,
/// records all three as they lie in shared memory, and stores the first. Its threads also send the other a vector.
///
/// # Safety
/// Launched as a probe, in a cluster. A CTA exits only when its peer's copy and arrival have come.
#[inline(always)]
pub unsafe fn tensor_copies(p: &ProbeParams) {
    const SLOT: u32 = BYTES / 4;
    let (maps, mut out) = (param_address!("probe_tensor_copies").generic(0), Recorder::new(p));
    let (rank, leads) = (thread::block_idx_x(), thread::thread_idx_x() == 0);
    let (boxes, full, done) = (shared::base(), shared::base() + 3 * SLOT, shared::base() + 3 * SLOT + 8);
    let [[x, y], [to_x, to_y]] = p.corners;
    if leads {
        mbarrier::init(full, 1);
        mbarrier::init(done, 3);
        mbarrier::arrive_expect_tx(done, 16 * THREADS);
    }
    mbarrier::fence_init();
    thread::sync_threads();
    thread::cluster_arrive_relaxed();
    thread::cluster_wait();
    if leads {
        mbarrier::arrive_expect_tx(full, 3 * p.box_bytes);
        if rank == 0 {
            tma::load_3d(boxes, maps, [x, y, 1], full);
        } else {
            tma::load_4d(boxes, maps + 128, [x, y, 0, 1], full);
        }
        tma::load_4d_multicast(boxes + (1 + rank) * SLOT, maps + 128, [x, y, rank, 0], full);
    }
    while !mbarrier::try_wait_parity(full, 0) {}
    for slot in 0..3 {
        for first in (0..SLOT).step_by(4 * THREADS as usize) {
            let offset = first + 4 * thread::thread_idx_x();
            out.bits(if offset < p.box_bytes { shared::ld_u32(boxes + slot * SLOT + offset) } else { 0 });
        }
    }
    if leads {
        tma::store_3d(maps + 256, [to_x, to_y, rank], boxes);
        tma::commit_group();
        tma::wait_group_read();
        mbarrier::arrive_in_block(done, 0, true);
        mbarrier::arrive_in_block(done, 1, true);
    }
    let inbox = done + 8 + 16 * thread::thread_idx_x();
    shared::st_async_v4(shared::in_block(inbox, rank ^ 1), inputs(p), shared::in_block(done, rank ^ 1));
    while !mbarrier::try_wait_parity_in_cluster(done, 0) {}
    out.four(shared::ld_v4(inbox));
}
