//! The online softmax.

use core::f32::consts::{LN_2, LOG2_E};

use crate::abi::attention::Scoring;
use crate::old_tile::{Sums, warp};
use crate::ptx::math::{ex2, fma, lg2, max, rcp};
use crate::ptx::warp::any;

/// The largest exponent offset whose rounding error is harmless. Beyond it, the reference is subtracted
/// from the scores first, or that error could overflow `ex2`.
const MODERATE: f32 = 1024.0;

/// `2^((score - reference) * scale_log2)`, and 1 where the two are equal, infinities included.
#[inline(always)]
pub fn weight(score: f32, reference: f32, scale_log2: f32) -> f32 {
    ex2(if score == reference { 0.0 } else { (score - reference) * scale_log2 })
}

/// The state of one row: its weights so far are relative to `reference`, and add up to `sum`.
#[derive(Clone, Copy)]
pub struct Row {
    pub reference: f32,
    pub sum: f32,
}

impl Row {
    pub const EMPTY: Self = Self { reference: f32::NEG_INFINITY, sum: 0.0 };

    /// Takes in the state for other keys. Returns the factors for this one's output and for the other's.
    #[inline(always)]
    pub fn absorb(&mut self, other: Self, scale_log2: f32) -> [f32; 2] {
        let reference = max(self.reference, other.reference);
        let factors =
            [weight(self.reference, reference, scale_log2), weight(other.reference, reference, scale_log2)];
        *self = Self { reference, sum: fma(self.sum, factors[0], other.sum * factors[1]) };
        factors
    }

    /// What the row's output is multiplied by, and its LSE. With no sink, `sink` is -inf.
    #[inline(always)]
    pub fn finish(self, scoring: &Scoring, sink: f32) -> (f32, f32) {
        let mut all = Self { reference: self.reference * scoring.scale, sum: self.sum };
        let [kept, _] =
            all.absorb(Self { reference: sink, sum: (sink != f32::NEG_INFINITY) as u32 as f32 }, LOG2_E);
        (if all.sum == 0.0 { 0.0 } else { kept * rcp(all.sum) }, fma(lg2(all.sum), LN_2, all.reference))
    }
}

/// What [`Softmax::raise`] found.
#[derive(Clone, Copy)]
pub struct Raised {
    /// For [`Softmax::exponentiate`].
    pub offsets: [f32; 2],
    /// Whether the output so far must be multiplied by `factors`. An `Option` would leave them undefined on
    /// the usual path, and ptxas would then keep their registers all round the loop.
    pub rescale: bool,
    pub factors: [f32; 2],
}

impl Raised {
    pub const NOTHING: Self = Self { offsets: [0.0; 2], rescale: false, factors: [1.0; 2] };
}

/// A lane's two rows. The four lanes of a row agree on its reference, and each has a part of its sum.
#[derive(Clone, Copy)]
pub struct Softmax(pub [Row; 2]);

impl Softmax {
    pub const EMPTY: Self = Self([Row::EMPTY; 2]);

    /// Readies the rows for a block of scores.
    ///
    /// A row's reference follows its maximum only when that has outgrown it by the slack. Most blocks
    /// then need no shuffle and no rescaling. Each row decides alone, so its bits do not depend on the others.
    ///
    /// # Safety
    /// Collective over the warp.
    #[inline(always)]
    pub unsafe fn raise<const W: usize>(&mut self, scoring: &Scoring, scores: &mut Sums<W>) -> Raised {
        let (rows, scale) = (&mut self.0, scoring.scale_log2);
        let largest = scores.reduce_rows(max);
        let outgrows = |score: f32, row: &Row| score > row.reference + scoring.slack;
        let mut offsets = [-rows[0].reference * scale, -rows[1].reference * scale];
        let usual = |r: usize| !outgrows(largest[r], &rows[r]) & (offsets[r].abs() <= MODERATE);
        let (rescale, mut factors) = (any(!(usual(0) & usual(1))), [1.0; 2]);
        if rescale {
            let mut shifts = [0.0; 2];
            for r in 0..2 {
                let (largest, old) = (warp::max::<4>(largest[r]), rows[r].reference);
                let reference = if outgrows(largest, &rows[r]) { largest } else { old };
                factors[r] = weight(old, reference, scale);
                rows[r] = Row { reference, sum: rows[r].sum * factors[r] };
                let moderate = (reference * scale).abs() <= MODERATE;
                offsets[r] = if moderate { -reference * scale } else { 0.0 };
                shifts[r] = if moderate | (reference == f32::NEG_INFINITY) { 0.0 } else { reference };
            }
            if any((shifts[0] != 0.0) | (shifts[1] != 0.0)) {
                scores.for_each(|r, _, score| *score -= shifts[r]);
            }
        }
        Raised { offsets, rescale, factors }
    }

    /// Turns the scores into weights, with one FMA and one `ex2` each, and adds them to the sums.
    #[inline(always)]
    pub fn exponentiate<const W: usize>(
        &mut self,
        scoring: &Scoring,
        scores: &mut Sums<W>,
        offsets: [f32; 2],
    ) {
        scores.for_each(|r, _, score| *score = ex2(fma(*score, scoring.scale_log2, offsets[r])));
        let sums = scores.reduce_rows(|a, b| a + b);
        self.0[0].sum += sums[0];
        self.0[1].sum += sums[1];
    }
}
