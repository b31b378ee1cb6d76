//! The embedding lookup: `out[t] = scale * table[tokens[t]]`, with a thread for each chunk.

use core::array::from_fn;

use super::row::Row;
use super::{load_index, report, wait_for_earlier_launch};
use crate::abi::layer::CHUNK;
use crate::abi::layer::lookup::EmbeddingParams;
use crate::abi::status;
use crate::ptx::thread;

/// The kernel.
///
/// # Safety
/// Launched as planned.
#[inline(always)]
pub unsafe fn run(p: &EmbeddingParams) {
    let (token, cta_in_token) = p.ctas_per_token.split(thread::block_idx_x());
    let column = (cta_in_token * thread::block_dim_x() + thread::thread_idx_x()) * CHUNK;
    wait_for_earlier_launch();

    // SAFETY: every CTA has a token.
    let id = unsafe { load_index(p.tokens, token, true) };
    if id >= p.vocabulary {
        // SAFETY: it is the caller's status word.
        unsafe { report(p.status, if column == 0 { status::TOKEN_ID } else { 0 }) };
    } else if column < p.columns {
        // SAFETY: the id is a row of the table, and the chunk of `out` is this thread's.
        unsafe {
            let values = Row::new(p.table.row(0, id), p.columns, p.float.get()).load(column, 0.0);
            Row::new(p.out.row(0, token), p.columns, p.float.get())
                .store(column, from_fn(|i| p.scale * values[i]));
        }
    }
}
