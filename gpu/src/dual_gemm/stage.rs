//! Prepares A for the NVFP4 kernel: 16-bit, padded with zeros, and in the order of decoded weights.
//!
//! A sum over K may take any order that both sides share. Weights decode fastest when lane `t` of each
//! four takes values `64 t..64 t + 64` of a step, and pairs value `i` with `i + 4`. Reordering the small
//! matrix to match spares repacking the large one.

use crate::abi::Dtype;
use crate::abi::dual_gemm::{STAGE_THREADS, STAGE_UNITS, StageParams};
use crate::abi::nvfp4::{BLOCK, STEP};
use crate::nvfp4::decode;
use crate::ptx::math::prmt;
use crate::ptx::warp::lane_id;
use crate::ptx::{global, thread};
use crate::tile::{load, warp};

/// Values `k..k + 8` of a row as they are stored; for NVFP4, their codes and their scale.
///
/// # Safety
/// Launched as planned; the row exists, and `k` is a multiple of 8 below its length, a multiple of 16.
#[inline(always)]
unsafe fn fetch(p: &StageParams, batch: u32, row: u32, k: u32) -> [u32; 4] {
    let (start, alignment) = (p.a.values.row(batch, row), p.a.values.alignment());
    if p.a.scales.address != 0 {
        let from = start + k as u64 / 2;
        let [codes] = if alignment >= 4 { [global::ld_u32(from)] } else { load::words(from, 4, 1) };
        return [codes, global::ld_u8(p.a.scale_row(batch, row) + p.a.scale_offset(k / BLOCK)), 0, 0];
    }
    let from = start + 2 * k as u64;
    if alignment == 16 { global::ld_v4(from) } else { load::words(from, 16, 2) }
}

/// What [`fetch`] gave, as pairs of values `i` and `i + 4`.
#[inline(always)]
fn pairs(p: &StageParams, [a, b, c, d]: [u32; 4]) -> [u32; 4] {
    if p.a.scales.address != 0 {
        return decode::values(Dtype::Bf16, a, decode::scales(Dtype::Bf16, b)[0]);
    }
    [prmt(a, c, 0x5410), prmt(a, c, 0x7632), prmt(b, d, 0x5410), prmt(b, d, 0x7632)]
}

/// The kernel. A unit is a step of a row, and each warp takes several: few blocks leave the other SMs
/// free for the kernel that follows to start on.
///
/// # Safety
/// Launched as planned.
#[inline(always)]
pub unsafe fn run(p: &StageParams) {
    const EACH: usize = (STAGE_UNITS / (STAGE_THREADS / 32)) as usize;
    thread::griddep_launch_dependents();
    let first = thread::block_idx_x() * STAGE_UNITS + warp::index() * EACH as u32;
    let mut fetched = [[0; 4]; EACH];
    for i in 0..EACH {
        let (any_row, step) = p.steps.split(first + i as u32);
        let (batch, row) = p.m.split(any_row);
        let k = step * STEP + lane_id() % 4 * 64 + lane_id() / 4 * 8;
        if first + (i as u32) < p.units && k < p.k {
            fetched[i] = fetch(p, batch, row, k);
        }
    }
    for i in 0..EACH {
        let address = p.staged + (first + i as u32) as u64 * 2 * STEP as u64 + 16 * lane_id() as u64;
        global::st_v4_if(address, warp::transpose_quad(pairs(p, fetched[i])), first + (i as u32) < p.units);
    }
}
