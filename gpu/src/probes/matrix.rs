//! The tensor cores' instructions, and the layouts of their operands.

use super::{Recorder, inputs};
use crate::abi::Dtype;
use crate::abi::probes::{BYTES, ProbeParams, THREADS};
use crate::ptx::thread::{self, HOPPER};
use crate::ptx::wgmma::{self, A, Width};
use crate::ptx::{global, mma, shared, tma, warp};

/// `ldmatrix`, `stmatrix` and `mma.sync`.
///
/// # Safety
/// Launched as a probe. A warp keeps to its own 512 bytes of shared memory, and syncs between uses.
#[inline(always)]
pub unsafe fn warp_product(p: &ProbeParams) {
    let (a, mut out) = (inputs(p), Recorder::new(p));
    let own = shared::base() + 16 * thread::thread_idx_x();
    let shuffled = own - 16 * warp::lane_id() + 16 * (warp::lane_id() * 5 % 32);
    shared::st_v4(own, a);
    warp::sync_warp();
    let (b, transposed) = (shared::ldmatrix(shuffled), shared::ldmatrix_trans(shuffled));
    out.four(b);
    out.four(transposed);

    let dtype = Dtype::from_code(p.dtype);
    let accumulator = mma::m16n8k16(dtype, [0.0; 4], a, [b[0], b[1]]);
    let accumulator = mma::m16n8k16(dtype, accumulator, transposed, [b[2], b[3]]);
    for i in 0..4 {
        out.near(accumulator[i], 0, p.tolerance);
    }
    if HOPPER {
        warp::sync_warp();
        shared::stmatrix(shuffled, a);
        warp::sync_warp();
        out.four(shared::ld_v4(own));
    }
}

/// `wgmma` of 96 columns, which end within a swizzle atom, on the input as it lies in shared memory.
///
/// # Safety
/// Launched as a probe, with descriptors that keep within `BYTES`.
#[inline(always)]
pub unsafe fn warpgroup_product(p: &ProbeParams) {
    for first in (0..BYTES).step_by(16 * THREADS as usize) {
        let offset = first + 16 * thread::thread_idx_x();
        shared::st_v4(shared::base() + offset, global::ld_v4(p.input + offset as u64));
    }
    tma::fence_proxy_async();
    thread::sync_threads();
    let start = ((shared::base() & 0x3ffff) >> 4) as u64;
    let (a, b) = (p.descriptors[0] + start, p.descriptors[1] + start);
    match (p.a_in_registers != 0, p.b_transposed != 0) {
        (false, false) => in_either_type::<false>(p, A::Shared(a), b),
        (false, true) => in_either_type::<true>(p, A::Shared(a), b),
        (true, false) => in_either_type::<false>(p, A::Registers(inputs(p)), b),
        (true, true) => in_either_type::<true>(p, A::Registers(inputs(p)), b),
    }
}

/// # Safety
/// As [`twice`].
#[inline(always)]
unsafe fn in_either_type<const TRANSPOSED: bool>(p: &ProbeParams, a: A, b: u64) {
    match Dtype::from_code(p.dtype) {
        Dtype::F16 => twice::<TRANSPOSED>(p, Dtype::F16, a, b),
        Dtype::Bf16 => twice::<TRANSPOSED>(p, Dtype::Bf16, a, b),
    }
}

/// Records the sum of two equal MMAs. The first overwrites what the accumulators held.
///
/// # Safety
/// Collective over the warpgroup, with the operands ready.
#[inline(always)]
unsafe fn twice<const TRANSPOSED: bool>(p: &ProbeParams, dtype: Dtype, a: A, b: u64) {
    let (mut accumulator, mut out) = ([[f32::NAN; 8]; 6], Recorder::new(p));
    accumulator.as_flattened_mut().iter_mut().for_each(wgmma::fence_accumulator);
    wgmma::fence();
    Width::mma_async::<TRANSPOSED>(&raw mut accumulator, dtype, a, b, false);
    Width::mma_async::<TRANSPOSED>(&raw mut accumulator, dtype, a, b, true);
    wgmma::commit_group();
    wgmma::wait_group::<0>();
    for i in 0..48 {
        wgmma::fence_accumulator(&mut accumulator[i / 8][i % 8]);
        out.near(accumulator[i / 8][i % 8], 0, p.tolerance);
    }
}
