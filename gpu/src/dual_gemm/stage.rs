//! Prepares A for the NVFP4 kernel: 16-bit, padded with zeros, and in the order of decoded weights.
//!
//! A sum over K may take any order that both sides share. Weights decode fastest when lane `t` of each
//! four takes values `64 t..64 t + 64` of a step, and pairs value `i` with `i + 4`. Reordering the small
//! matrix to match spares repacking the large one.

use crate::abi::Dtype;
use crate::abi::dual_gemm::{HELPER_THREADS, StageParams};
use crate::abi::nvfp4::{BLOCK, STEP};
use crate::nvfp4::decode;
use crate::ptx::math::prmt;
use crate::ptx::warp::lane_id;
use crate::ptx::{global, thread};
use crate::tile::{load, warp};

/// Values `k..k + 8` of a row, as pairs of values `i` and `i + 4`.
///
/// # Safety
/// Launched as planned; the row exists, and `k` is a multiple of 8 below its length, a multiple of 16.
#[inline(always)]
unsafe fn eight(p: &StageParams, batch: u32, row: u32, k: u32) -> [u32; 4] {
    let (start, alignment) = (p.a.values.row(batch, row), p.a.values.alignment());
    if p.a.scales.address != 0 {
        let from = start + k as u64 / 2;
        let scale = global::ld_u8(p.a.scale_row(batch, row) + p.a.scale_offset(k / BLOCK));
        let [codes] = if alignment >= 4 { [global::ld_u32(from)] } else { load::words(from, 4, 1) };
        return decode::values(Dtype::Bf16, codes, decode::scales(Dtype::Bf16, scale)[0]);
    }
    let from = start + 2 * k as u64;
    let [a, b, c, d] = if alignment == 16 { global::ld_v4(from) } else { load::words(from, 16, 2) };
    [prmt(a, c, 0x5410), prmt(a, c, 0x7632), prmt(b, d, 0x5410), prmt(b, d, 0x7632)]
}

/// The kernel: a warp for each step of each row.
///
/// # Safety
/// Launched as planned.
#[inline(always)]
pub unsafe fn run(p: &StageParams) {
    thread::griddep_launch_dependents();
    let unit = thread::block_idx_x() * (HELPER_THREADS / 32) + warp::index();
    if unit >= p.units {
        return;
    }
    let (any_row, step) = p.steps.split(unit);
    let (batch, row) = p.m.split(any_row);
    let k = step * STEP + lane_id() % 4 * 64 + lane_id() / 4 * 8;
    let pairs = if k < p.k { eight(p, batch, row, k) } else { [0; 4] };
    global::st_v4(
        p.staged + unit as u64 * 2 * STEP as u64 + 16 * lane_id() as u64,
        warp::transpose_quad(pairs),
    );
}
