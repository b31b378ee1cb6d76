//! RMSNorm: `out = x * rsqrt(mean(x²) + eps) * (offset + weight)`, after an optional `residual += x`.
//!
//! The threads of a row take its chunks in turn. The usual row stays in their registers, so memory is read once. Any
//! other is streamed twice, the second time from the cache. Both add up in the same order, and give the same bits.

use core::array::from_fn;
use core::hint::cold_path;

use super::row::{Chunk, Packed, Row, round, widen};
use super::team::{reduce_over_lanes, reduce_over_team};
use super::wait_for_earlier_launch;
use crate::abi::layer::CHUNK;
use crate::abi::layer::norm::{HELD_CHUNKS, Params, Weights};
use crate::abi::{Dtype, FloatType};
use crate::ptx::{global, math, thread};
use crate::tile::Warp;

/// The kernel.
///
/// # Safety
/// Launched as planned.
#[inline(always)]
pub unsafe fn run(p: &Params) {
    let (row_in_cta, member) = p.threads_per_row.split(thread::thread_idx_x());
    let row = thread::block_idx_x() * p.threads_per_row.quotient(thread::block_dim_x()) + row_in_cta;
    let (matrix, row_in_matrix) = p.rows_per_matrix.split(row.min(p.rows - 1));
    let share = Share {
        x: p.x.row(matrix, row_in_matrix),
        residual: p.residual.row(matrix, row_in_matrix),
        out: p.out.row(matrix, row_in_matrix),
        columns: if row < p.rows { p.columns } else { 0 },
        first: member * CHUNK,
        step: p.threads_per_row.get() * CHUNK,
    };

    // In a decode step x is in L2, but the weights have long been evicted.
    if thread::block_idx_x() == 0 {
        let mut column = share.first;
        while column < share.columns {
            // SAFETY: the weight exists.
            unsafe {
                global::prefetch(p.weights.address + column as u64 * p.weights.float.get().bytes() as u64)
            };
            column += share.step;
        }
    }
    wait_for_earlier_launch();

    // SAFETY: `share` is this thread's own, and the whole CTA takes the same arm.
    unsafe {
        match (p.held != 0, p.dtype.get()) {
            (true, Dtype::F16) => normalise_held(p, share, Dtype::F16),
            (true, Dtype::Bf16) => normalise_held(p, share, Dtype::Bf16),
            (false, dtype) => normalise_streamed(p, share, dtype),
        }
    }
}

/// A thread's chunks of one row: those at `first`, `first + step` and so on.
#[derive(Clone, Copy)]
struct Share {
    x: u64,
    residual: u64,
    out: u64,
    /// Zero for the rows that only fill up the last CTA.
    columns: u32,
    first: u32,
    step: u32,
}

/// # Safety
/// `share` is this thread's, and the row is as `p.held` says. Collective over the CTA, once.
#[inline(always)]
unsafe fn normalise_held(p: &Params, share: Share, dtype: Dtype) {
    const HELD: usize = HELD_CHUNKS as usize;
    let column = |i: usize| share.first + i as u32 * share.step;
    let load = #[inline(always)]
    |row: u64| -> [Packed; HELD] {
        // SAFETY: the chunks that exist are aligned, and lie within the row.
        from_fn(|i| unsafe { global::ld_v4_or_zero(row + 2 * column(i) as u64, column(i) < share.columns) })
    };
    let store = |row: u64, i: usize, chunk: Packed| {
        // SAFETY: as for `load`, and they are this thread's.
        unsafe { global::st_v4_if(row + 2 * column(i) as u64, chunk, column(i) < share.columns) }
    };

    let mut x = load(share.x);
    if p.residual.address != 0 {
        let residual = load(share.residual);
        for i in 0..HELD {
            x[i] = round(dtype, add(widen(dtype, x[i]), widen(dtype, residual[i])));
            store(share.residual, i, x[i]);
        }
    }
    // They take the residual's registers, and arrive during the reduction.
    let weights = load(p.weights.address);
    let mut squares = 0.0;
    for i in 0..HELD {
        squares += sum_of_squares(widen(dtype, x[i]));
    }
    // SAFETY: the caller's promise.
    let inverse_rms = p.weights.inverse_rms(unsafe { sum_over_row(squares, p.threads_per_row.get()) });
    for i in 0..HELD {
        let out = p.weights.apply(widen(dtype, x[i]), inverse_rms, widen(dtype, weights[i]));
        store(share.out, i, round(dtype, out));
    }
}

/// # Safety
/// `share` is this thread's. Collective over the CTA, once.
#[inline(always)]
unsafe fn normalise_streamed(p: &Params, share: Share, dtype: Dtype) {
    cold_path();
    let float = match dtype {
        Dtype::F16 => FloatType::F16,
        Dtype::Bf16 => FloatType::Bf16,
    };
    let adds = p.residual.address != 0;
    // SAFETY: each is a row of the call, and a thread loads only its own chunks of those that are written.
    let (x, input, out, weights) = unsafe {
        (
            Row::new(share.x, share.columns, float),
            Row::new(if adds { share.residual } else { share.x }, share.columns, float),
            Row::new(share.out, share.columns, float),
            Row::new(p.weights.address, share.columns, p.weights.float.get()),
        )
    };

    let (mut squares, mut column) = (0.0, share.first);
    while column < share.columns {
        let mut values = input.load(column, 0.0);
        if adds {
            values = widen(dtype, round(dtype, add(x.load(column, 0.0), values)));
            // SAFETY: the input is the residual, and the chunk is this thread's.
            unsafe { input.store(column, values) };
        }
        squares += sum_of_squares(values);
        column += share.step;
    }
    // SAFETY: the caller's promise.
    let inverse_rms = p.weights.inverse_rms(unsafe { sum_over_row(squares, p.threads_per_row.get()) });
    let mut column = share.first;
    while column < share.columns {
        let values = p.weights.apply(input.load(column, 0.0), inverse_rms, weights.load(column, 0.0));
        // SAFETY: the chunk is this thread's.
        unsafe { out.store(column, values) };
        column += share.step;
    }
}

impl Weights {
    #[inline(always)]
    pub(super) fn inverse_rms(self, sum_of_squares: f32) -> f32 {
        math::rsqrt(math::fma(sum_of_squares, self.inverse_len, self.eps))
    }

    #[inline(always)]
    pub(super) fn apply(self, values: Chunk, inverse_rms: f32, weights: Chunk) -> Chunk {
        from_fn(|i| values[i] * inverse_rms * (self.offset + weights[i]))
    }
}

#[inline(always)]
fn add(a: Chunk, b: Chunk) -> Chunk {
    from_fn(|i| a[i] + b[i])
}

#[inline(always)]
pub(super) fn sum_of_squares(values: Chunk) -> f32 {
    let mut sum = 0.0;
    for i in 0..values.len() {
        sum = math::fma(values[i], values[i], sum);
    }
    sum
}

/// The sum over each `lanes` adjacent lanes, which is a power of two, or else over the whole warp.
#[inline(always)]
pub(super) fn sum_over_lanes(warp: Warp, value: f32, lanes: u32) -> f32 {
    reduce_over_lanes(warp, value, lanes, |a, b| a + b)
}

/// The sum over the `threads` threads of a row.
///
/// # Safety
/// As [`reduce_over_team`].
#[inline(always)]
unsafe fn sum_over_row(value: f32, threads: u32) -> f32 {
    // SAFETY: the caller's promise.
    unsafe { reduce_over_team(value, threads, |a, b| a + b) }
}
