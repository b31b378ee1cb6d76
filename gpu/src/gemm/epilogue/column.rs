//! The epilogue for a thread that has one column's two accumulators, for any rows.

use super::{Factors, gated};
use crate::abi::gemm::{EpilogueKind, Output};
use crate::ptx::math::fma;
use crate::tile::float;

/// One column. Its *results* are the one element of C that it becomes in each row if gated, or the two if linear.
#[derive(Clone, Copy)]
pub struct Column<'a> {
    output: &'a Output,
    factors: Factors,
    biases: [f32; 2],
    batch: u32,
    column: u32,
}

impl<'a> Column<'a> {
    /// # Safety
    /// Launched as planned, the batch and the group exist, and earlier launches have ended.
    #[inline(always)]
    pub unsafe fn new(output: &'a Output, factors: Factors, [batch, group]: [u32; 2], column: u32) -> Self {
        let bias = #[inline(always)]
        |slot: usize| {
            let (bias, column) = (&output.biases[slot], column + slot as u32 * output.slot_distance);
            // SAFETY: a bias that is present has a value for each column of C.
            unsafe {
                float::load(
                    bias.float.get(),
                    bias.at(group, column),
                    (bias.address != 0) & (column < output.n),
                )
            }
        };
        Self { output, factors, biases: [bias(0), bias(1)], batch, column }
    }

    /// Result `result`, before its residual.
    #[inline(always)]
    pub fn value(&self, result: u32, accumulators: [f32; 2]) -> f32 {
        match self.output.kind.get() {
            EpilogueKind::Silu => self.factors.silu(accumulators[0], accumulators[1]),
            EpilogueKind::Gated => self.gated(accumulators),
            EpilogueKind::Linear if result == 0 => self.product(0, accumulators),
            EpilogueKind::Linear => self.product(1, accumulators),
        }
    }

    /// The result of a GEMM of the kind `Gated`.
    #[inline(always)]
    pub fn gated(&self, accumulators: [f32; 2]) -> f32 {
        gated(&self.output.activation, self.product(0, accumulators), self.product(1, accumulators))
    }

    #[inline(always)]
    fn product(&self, slot: usize, accumulators: [f32; 2]) -> f32 {
        fma(accumulators[slot], self.factors.0[slot], self.biases[slot])
    }

    /// A result's residual in `row`; zero if there is none, or unless the row `exists`.
    ///
    /// # Safety
    /// If the row exists, it is in C, and this thread is the one that stores this result of it.
    #[inline(always)]
    pub unsafe fn residual(&self, result: u32, row: u32, exists: bool) -> f32 {
        // SAFETY: the caller's promise.
        self.widen_residual(unsafe { self.stored_residual(result, row, exists) })
    }

    #[inline(always)]
    pub fn widen_residual(&self, stored: u32) -> f32 {
        float::to_f32(stored, self.output.residual_type.get())
    }

    /// [`Self::residual`], as memory holds it. The thread does not wait for it before [`Self::widen_residual`].
    ///
    /// # Safety
    /// As [`Self::residual`].
    #[inline(always)]
    pub unsafe fn stored_residual(&self, result: u32, row: u32, exists: bool) -> u32 {
        let (output, column) = (self.output, self.column_of(result));
        let float = output.residual_type.get();
        let address = output.residual.row(self.batch, row) + column as u64 * float.bytes() as u64;
        // SAFETY: a residual has C's shape, and nobody else writes this element of it.
        unsafe {
            float::load_bits(float, address, exists & (output.residual.address != 0) & (column < output.n))
        }
    }

    /// Stores a result in `row`, if that `exists`.
    ///
    /// # Safety
    /// As [`Self::residual`].
    #[inline(always)]
    pub unsafe fn store(&self, result: u32, row: u32, exists: bool, value: f32) {
        let (output, column) = (self.output, self.column_of(result));
        let float = output.c_type.get();
        let address = output.c.row(self.batch, row) + column as u64 * float.bytes() as u64;
        // SAFETY: the element is in C, and is this thread's to write.
        unsafe { float::store(float, address, value, exists & (column < output.n)) }
    }

    #[inline(always)]
    fn column_of(&self, result: u32) -> u32 {
        self.column + result * self.output.slot_distance
    }
}
