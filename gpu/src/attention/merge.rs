//! Merges two finished results for the same queries, by their LSEs.

use core::f32::consts::{LN_2, LOG2_E};

use super::softmax::Row;
use crate::abi::attention::{HELPER_THREADS, MergeParams};
use crate::ptx::{global, math, thread};
use crate::tile::{Team, Warp, pack, unpack};

/// The columns that a warp covers at once.
const WARP_COLUMNS: u32 = 32 * 8;

/// The kernel. A row lies within one warp. A thread has eight columns, and eight more if the row is wider than that allows.
///
/// # Safety
/// Launched as planned.
#[inline(always)]
pub unsafe fn run(p: &MergeParams) {
    // SAFETY: no thread exits before the warp's one barrier.
    let warp = unsafe { Warp::current() };
    let row =
        thread::block_idx_x() * (HELPER_THREADS >> p.lane_bits) + (thread::thread_idx_x() >> p.lane_bits);
    let column = 8 * (thread::thread_idx_x() & ((1 << p.lane_bits) - 1));
    let exists = row < p.rows && column < p.head_dim;
    let (rest, head) = p.heads.split(row);
    let (batch, token) = p.tokens.split(rest);
    thread::griddep_wait();
    thread::griddep_launch_dependents();

    // A finished result is a partial one whose maximum is its LSE, and whose denominator is 1.
    let (mut rows, mut outputs) = ([Row::EMPTY; 2], [[0; 4]; 2]);
    if exists {
        for i in 0..2 {
            let (lse, out) = (p.lses[i].at(batch, token, head), p.outs[i].at(batch, token, head));
            // SAFETY: the row and the columns exist.
            let (lse, pairs) = unsafe { (global::ld_f32(lse), global::ld_v4(out + 2 * column as u64)) };
            // A result over no keys counts for nothing, whatever its output holds.
            if lse != f32::NEG_INFINITY {
                (rows[i], outputs[i]) = (Row { max: lse, sum: 1.0 }, pairs);
            }
        }
    }
    // The merged LSE may replace the first one, which all of a row's lanes must have read by then.
    warp.sync();
    if !exists {
        return;
    }

    let [mut all, other] = rows;
    let factors = all.merge(other, LOG2_E);
    let (dtype, normalise) = (p.dtype.get(), if all.sum == 0.0 { 0.0 } else { math::rcp(all.sum) });
    let store = #[inline(always)]
    |column: u32, outputs: [[u32; 4]; 2]| {
        let mut merged = [0; 4];
        for i in 0..4 {
            let (first, second) = (unpack(dtype, outputs[0][i]), unpack(dtype, outputs[1][i]));
            let mix = |half: usize| {
                math::fma(first[half], factors[0] * normalise, second[half] * (factors[1] * normalise))
            };
            merged[i] = pack(dtype, mix(0), mix(1));
        }
        // SAFETY: these columns are this thread's alone.
        unsafe { global::st_v4(p.out.at(batch, token, head) + 2 * column as u64, merged) };
    };
    store(column, outputs);
    if column + WARP_COLUMNS < p.head_dim {
        let column = column + WARP_COLUMNS;
        // SAFETY: the row and the columns exist.
        let load = |i: usize| unsafe {
            global::ld_v4_or_zero(p.outs[i].at(batch, token, head) + 2 * column as u64, rows[i].sum != 0.0)
        };
        store(column, [load(0), load(1)]);
    }
    if column == 0 && p.lse.address != 0 {
        let lse = math::fma(math::lg2(all.sum), LN_2, all.max);
        // SAFETY: one thread of the row comes here.
        unsafe { global::st_f32(p.lse.at(batch, token, head), lse) };
    }
}
