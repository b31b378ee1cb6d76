//! Prepares A for the NVFP4 kernel: 16-bit, padded with zeros, and in the order of decoded weights.
//!
//! A sum over K may take any order that both sides share. Weights decode fastest when lane `t` of each
//! four takes values `64 t..64 t + 64` of a step, and pairs value `i` with `i + 4`. Reordering the small
//! matrix to match spares repacking the large one.

use crate::abi::Dtype;
use crate::abi::gemm::{STAGE_STEPS, StageParams};
use crate::abi::nvfp4::{BLOCK, STEP};
use crate::nvfp4::decode;
use crate::old_tile::{load, warp};
use crate::ptx::math::prmt;
use crate::ptx::warp::lane_id;
use crate::ptx::{global, thread};

const STEPS: usize = STAGE_STEPS as usize;

/// Where a lane's eight values start in its step `i`, and whether they exist. Those that do not are read from the
/// row's start, so that no load waits behind a branch for the one before it.
#[inline(always)]
fn place(p: &StageParams, first: u32, i: usize) -> (u32, bool) {
    let k = first + STEP * i as u32;
    (if k < p.k { k } else { 0 }, k < p.k)
}

/// Eight values from `first` on in each of a warp's steps, as pairs of values `i` and `i + 4`. Past the row's end
/// they are zero.
///
/// # Safety
/// Launched as planned; the row exists, `first` is a multiple of 8, and the row's length a positive one of 16.
#[inline(always)]
unsafe fn from_16_bits(p: &StageParams, [batch, row, first]: [u32; 3]) -> [[u32; 4]; STEPS] {
    let from = |i: usize| p.a.values.row(batch, row) + 2 * place(p, first, i).0 as u64;
    let mut pairs = [[0; 4]; STEPS];
    if p.a.values.alignment() == 16 {
        (0..STEPS).for_each(|i| pairs[i] = global::ld_v4(from(i)));
    } else {
        core::hint::cold_path();
        (0..STEPS).for_each(|i| pairs[i] = load::words(from(i), 16, 2));
    }
    for i in 0..STEPS {
        let [a, b, c, d] = if place(p, first, i).1 { pairs[i] } else { [0; 4] };
        pairs[i] = [prmt(a, c, 0x5410), prmt(a, c, 0x7632), prmt(b, d, 0x5410), prmt(b, d, 0x7632)];
    }
    pairs
}

/// [`from_16_bits`] for NVFP4, decoded to bf16.
///
/// # Safety
/// As [`from_16_bits`].
#[inline(always)]
unsafe fn from_nvfp4(p: &StageParams, [batch, row, first]: [u32; 3]) -> [[u32; 4]; STEPS] {
    let (values, scales) =
        (global::base(p.a.values.row(batch, row)), global::base(p.a.scale_row(batch, row)));
    let from = |i: usize| values + place(p, first, i).0 as u64 / 2;
    let (mut codes, mut bytes, mut pairs) = ([0; STEPS], 0, [[0; 4]; STEPS]);
    if p.a.values.alignment() >= 4 {
        (0..STEPS).for_each(|i| codes[i] = global::ld_u32(from(i)));
    } else {
        core::hint::cold_path();
        (0..STEPS).for_each(|i| [codes[i]] = load::words(from(i), 4, 1));
    }
    for i in 0..STEPS {
        let (k, exists) = place(p, first, i);
        bytes |=
            (global::ld_u8(scales + p.a.scale_offset(k / BLOCK)) & if exists { 0xff } else { 0 }) << (8 * i);
    }
    let scales = decode::scales(Dtype::Bf16, bytes);
    for i in 0..STEPS {
        pairs[i] = decode::values(Dtype::Bf16, codes[i], scales[i]);
    }
    pairs
}

/// The kernel. Each warp takes several steps of a row: few blocks leave the other SMs free for the kernel that
/// follows to start on.
///
/// # Safety
/// Launched as planned.
#[inline(always)]
pub unsafe fn run(p: &StageParams) {
    thread::griddep_launch_dependents();
    let number = thread::block_idx_x() * (thread::block_dim_x() / 32) + warp::index();
    let (any_row, within) = p.row_warps.split(number);
    if any_row >= p.rows {
        return;
    }
    let ((batch, row), first) = (p.m.split(any_row), within * STAGE_STEPS);
    let at = [batch, row, first * STEP + lane_id() % 4 * 64 + lane_id() / 4 * 8];
    let pairs = if p.a.scales.address == 0 { from_16_bits(p, at) } else { from_nvfp4(p, at) };
    let to = p.staged + (any_row * p.steps + first) as u64 * 2 * STEP as u64 + 16 * lane_id() as u64;
    for i in 0..STEPS {
        let address = global::base(to) + 2 * STEP as u64 * i as u64;
        global::st_v4_if(address, warp::transpose_quad(pairs[i]), first + (i as u32) < p.steps);
    }
}
