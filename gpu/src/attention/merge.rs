//! Merges two finished results for the same queries, by their LSEs.

use core::f32::consts::{LN_2, LOG2_E};

use super::softmax::Row;
use crate::abi::Dtype;
use crate::abi::attention::{HELPER_THREADS, MergeParams};
use crate::old_tile::{pack, unpack};
use crate::ptx::warp::sync_warp;
use crate::ptx::{global, math, thread};

/// The kernel: a thread for each eight columns, and a row within one warp.
///
/// # Safety
/// Launched as planned. The result may replace the first input, so a row's lanes all read before any writes.
#[inline(always)]
pub unsafe fn run(p: &MergeParams) {
    let row =
        thread::block_idx_x() * (HELPER_THREADS >> p.lane_bits) + (thread::thread_idx_x() >> p.lane_bits);
    let column = 8 * (thread::thread_idx_x() & ((1 << p.lane_bits) - 1));
    let exists = row < p.rows && column < p.head_dim;
    let (rest, head) = p.heads.split(row);
    let (batch, token) = p.tokens.split(rest);
    let (mut rows, mut values) = ([Row::EMPTY; 2], [[0; 4]; 2]);
    if exists {
        for part in 0..2 {
            let (lse, pairs) = (
                global::ld_f32(p.lses[part].at(batch, token, head)),
                global::ld_v4(p.outs[part].at(batch, token, head) + 2 * column as u64),
            );
            // A part with no keys counts for nothing, whatever its output holds.
            if lse != f32::NEG_INFINITY {
                (rows[part], values[part]) = (Row { reference: lse, sum: 1.0 }, pairs);
            }
        }
    }
    sync_warp();
    if !exists {
        return;
    }
    let [mut all, other] = rows;
    let factors = all.absorb(other, LOG2_E);
    let (dtype, share) = (Dtype::from_code(p.dtype), if all.sum == 0.0 { 0.0 } else { math::rcp(all.sum) });
    let mut merged = [0; 4];
    for i in 0..4 {
        let (first, second) = (unpack(dtype, values[0][i]), unpack(dtype, values[1][i]));
        let mix =
            |half: usize| math::fma(first[half], factors[0] * share, second[half] * (factors[1] * share));
        merged[i] = pack(dtype, mix(0), mix(1));
    }
    global::st_v4(p.out.at(batch, token, head) + 2 * column as u64, merged);
    if column == 0 && p.lse.address != 0 {
        global::st_f32(p.lse.at(batch, token, head), math::fma(math::lg2(all.sum), LN_2, all.reference));
    }
}
