//! From the two accumulators of a column to C.
//!
//! Each slot's product is scaled, and gets its bias. A gated GEMM then combines the two into one element, while a linear
//! one keeps both, and adds the residual. All of that is arithmetic in f32, and C is rounded once.
//!
//! The arithmetic is here. Each submodule applies it to one layout of the accumulators: [`WarpRows`] to fragments whose
//! rows are C's, [`WarpColumns`] and [`SwappedColumns`] to transposed ones, and [`Column`] to single values.
//! [`HeadPair`] takes a linear layer's results on to a query or a cache.

mod column;
mod heads;
mod rows;
mod swapped;
mod transposed;

use core::f32::consts::LOG2_E;

pub use column::Column;
pub use heads::HeadPair;
pub use rows::WarpRows;
pub use swapped::SwappedColumns;
pub use transposed::WarpColumns;

use super::schedule::Tile;
use crate::abi::gemm::{Activation, EpilogueKind, Factor, Output, Schedule};
use crate::ptx::global;
use crate::ptx::math::{ex2, fma, max_nan, min_nan, rcp};

/// The epilogue of one tile.
#[derive(Clone, Copy)]
pub struct Epilogue<'a> {
    output: &'a Output,
    schedule: &'a Schedule,
    tile: &'a Tile,
    factors: Factors,
}

impl<'a> Epilogue<'a> {
    /// # Safety
    /// Launched as planned, `tile` exists, and earlier launches that write the factors have ended.
    #[inline(always)]
    pub unsafe fn new(output: &'a Output, schedule: &'a Schedule, tile: &'a Tile) -> Self {
        // SAFETY: the caller's promise.
        Self { output, schedule, tile, factors: unsafe { Factors::read(output, tile.group) } }
    }

    /// Where the two partial results of a split K go, for one row and column.
    #[inline(always)]
    fn partial_address(&self, row: u32, column: u32) -> u64 {
        self.output.partials.row(self.tile.split, self.tile.batch * self.schedule.m + row) + 8 * column as u64
    }
}

/// What each slot's product is multiplied by.
#[derive(Clone, Copy)]
pub struct Factors([f32; 2]);

impl Factors {
    /// # Safety
    /// Launched as planned, the group exists, and earlier launches that write the factors have ended.
    #[inline(always)]
    pub unsafe fn read(output: &Output, group: u32) -> Self {
        let evaluate = #[inline(always)]
        |factor: &Factor| {
            let mut value = factor.number;
            if factor.on_device != 0 {
                for i in 0..factor.terms.len() {
                    let term = factor.terms[i];
                    let address = term.address + group as u64 * term.stride;
                    // SAFETY: a term that is present has a value for each group, or a stride of zero.
                    let number = if term.address == 0 { 1.0 } else { unsafe { global::ld_f32(address) } };
                    value *= if term.divides == 0 { number } else { rcp(number) };
                }
            }
            value
        };
        Self([evaluate(&output.factors[0]), evaluate(&output.factors[1])])
    }

    /// `silu(gate) * up`, from the accumulators. `tanh.approx` would save an instruction, but is too coarse for negative
    /// gates.
    #[inline(always)]
    fn silu(self, gate: f32, up: f32) -> f32 {
        let [gate_factor, up_factor] = self.0;
        gate * gate_factor * rcp(1.0 + ex2(gate * (-LOG2_E * gate_factor))) * (up * up_factor)
    }
}

/// Any gate's function of the two products, which already have their factors and biases.
#[inline(always)]
fn gated(activation: &Activation, gate: f32, up: f32) -> f32 {
    let gate = min_nan(gate, activation.limit);
    let up = max_nan(min_nan(up, activation.limit), -activation.limit);
    let sigmoid = rcp(1.0 + ex2(gate * fma(activation.cubic * gate, gate, activation.linear)));
    gate * sigmoid * (up + activation.up_offset)
}

/// How many elements of C the two accumulators of a column become.
#[inline(always)]
pub fn results(output: &Output) -> u32 {
    if output.kind.is(EpilogueKind::Linear) { 2 } else { 1 }
}

/// Stores eight 16-bit elements of a row one by one, as far as `columns` exist.
///
/// # Safety
/// Those are this thread's to write.
#[inline(always)]
unsafe fn store_elements(address: u64, columns: u32, mut chunk: [u32; 4]) {
    for i in 0..columns.min(8) {
        // SAFETY: the caller's promise.
        unsafe { global::st_u16(address + 2 * i as u64, chunk[0]) };
        let [a, b, c, d] = chunk;
        chunk = [a >> 16 | b << 16, b >> 16 | c << 16, c >> 16 | d << 16, d >> 16];
    }
}
