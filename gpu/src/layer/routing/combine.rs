//! The weighted sum of each token's experts, with a thread for each chunk. It adds in the order of the choices.

use core::array::from_fn;

use crate::abi::layer::CHUNK;
use crate::abi::layer::routing::{CombineParams, NO_ROW};
use crate::abi::{Dtype, FloatType};
use crate::layer::row::{Chunk, Packed, Row, widen};
use crate::layer::wait_for_earlier_launch;
use crate::ptx::warp::lane_id;
use crate::ptx::{global, math, thread};
use crate::tile::{Warp, float};

/// The rows that a thread loads at a time.
const IN_FLIGHT: usize = 8;

/// The kernel.
///
/// # Safety
/// Launched as planned, after the sort and the GEMMs.
#[inline(always)]
pub unsafe fn run(p: &CombineParams) {
    // SAFETY: a CTA has one token, and all lanes stay until the last shuffle.
    let warp = unsafe { Warp::current() };
    let (token, cta_in_token) = p.ctas_per_token.split(thread::block_idx_x());
    let column = (cta_in_token * thread::block_dim_x() + thread::thread_idx_x()) * CHUNK;
    wait_for_earlier_launch();

    // Lane `j` holds choice `j`. One with a bad id adds nothing, whatever its weight.
    let (is_choice, weights_type) = (lane_id() < p.k, p.weights_type.get());
    // SAFETY: the token has `k` choices, each with a row and a weight.
    let (row, weight) = unsafe {
        let weight = p.weights.row(0, token) + (lane_id() * weights_type.bytes()) as u64;
        (
            global::ld_u32_or(p.choice_rows + 4 * (token * p.k + lane_id()) as u64, is_choice, NO_ROW),
            float::load(weights_type, weight, is_choice),
        )
    };
    let mut sum: Chunk = [0.0; CHUNK as usize];
    if p.residual.address != 0 {
        // SAFETY: it has the shape of `out`. If it is `out`, only this thread writes the chunk.
        sum =
            unsafe { Row::new(p.residual.row(0, token), p.columns, p.residual_type.get()) }.load(column, 0.0);
    }
    let weight = if row == NO_ROW { 0.0 } else { weight };

    for first in (0..p.k).step_by(IN_FLIGHT) {
        let chunks: [Packed; IN_FLIGHT] = from_fn(|i| {
            let row = warp.shuffle(row, first + i as u32);
            // SAFETY: the sort gave a row that exists, and rows are whole aligned chunks.
            unsafe {
                global::ld_v4_or_zero(
                    p.rows.row(0, row) + 2 * column as u64,
                    (row != NO_ROW) & (column < p.columns),
                )
            }
        });
        let weights: [f32; IN_FLIGHT] =
            from_fn(|i| f32::from_bits(warp.shuffle(weight.to_bits(), first + i as u32)));
        let add = #[inline(always)]
        |dtype: Dtype, mut sum: Chunk| {
            for i in 0..IN_FLIGHT {
                let values = widen(dtype, chunks[i]);
                sum = from_fn(|j| math::fma(weights[i], values[j], sum[j]));
            }
            sum
        };
        sum = if p.rows_type.get() == FloatType::F16 { add(Dtype::F16, sum) } else { add(Dtype::Bf16, sum) };
    }
    // SAFETY: the chunk is this thread's, and nothing is stored beyond the row.
    unsafe { Row::new(p.out.row(0, token), p.columns, p.out_type.get()).store(column, sum) };
}
