//! The online softmax.
//!
//! Each row keeps a running maximum `m` of its scores. A key's probability is `2^((score - m) * scale_log2)`, and the
//! row's output is divided by the sum of those only at the end. Whenever `m` rises, the sum and the output so far are
//! rescaled to the new `m`.
//!
//! As in FlashAttention-4, `m` is updated lazily: only when a score exceeds it by more than a slack. Probabilities may
//! then exceed 1, and most key tiles need no shuffle and no rescaling.

use core::f32::consts::{LN_2, LOG2_E};
use core::marker::PhantomData;

use crate::abi::Dtype;
use crate::abi::attention::{Scoring, probability_gain_log2};
use crate::ptx::math::{ex2, fma, lg2, max, rcp};
use crate::ptx::thread::HOPPER;
use crate::tile::{Accumulator, Float16, Warp};

/// An exponent is usually computed as `score * scale_log2 + offset`, in one FMA. Beyond this size the offset's rounding
/// error could overflow `ex2`, and the maximum is subtracted from the scores first.
const LARGEST_OFFSET: f32 = 1024.0;

/// The factor that rescales from a running maximum of `from` to one of `to`. It is 1 if they are equal, infinities
/// included.
#[inline(always)]
pub fn rescale_factor(from: f32, to: f32, scale_log2: f32) -> f32 {
    ex2(if from == to { 0.0 } else { (from - to) * scale_log2 })
}

/// `2^-exponent`.
#[inline(always)]
fn power_of_half(exponent: u32) -> f32 {
    f32::from_bits(1f32.to_bits() - (exponent << (f32::MANTISSA_DIGITS - 1)))
}

/// For each of a lane's rows, its largest score or else zero. Hopper takes the maximum of three integers in one
/// instruction, and floats that are not negative are ordered as their bits are.
#[inline(always)]
fn upper_bounds<const N: usize>(scores: &Accumulator<N>) -> [f32; 2] {
    let mut bounds = [i32::MIN; 2];
    for group in 0..Accumulator::<N>::GROUPS {
        for row in 0..2 {
            let [first, second] = scores.pair_bits(row, group);
            bounds[row] = i32::max(i32::max(bounds[row], first as i32), second as i32);
        }
    }
    let bound = |row: usize| max(f32::from_bits(bounds[row] as u32), 0.0);
    [bound(0), bound(1)]
}

/// The statistics of one row, over the keys so far.
#[derive(Clone, Copy)]
pub struct Row {
    /// The running maximum.
    pub max: f32,
    /// The sum of the probabilities: the softmax's denominator.
    pub sum: f32,
}

impl Row {
    pub const EMPTY: Self = Self { max: f32::NEG_INFINITY, sum: 0.0 };

    #[inline(always)]
    pub fn from_bits([max, sum]: [u32; 2]) -> Self {
        Self { max: f32::from_bits(max), sum: f32::from_bits(sum) }
    }

    #[inline(always)]
    pub fn to_bits(self) -> [u32; 2] {
        [self.max.to_bits(), self.sum.to_bits()]
    }

    /// Takes in the same row's statistics over other keys. Returns the factors that rescale the two outputs.
    #[inline(always)]
    pub fn merge(&mut self, other: Self, scale_log2: f32) -> [f32; 2] {
        let max = max(self.max, other.max);
        let factors = [rescale_factor(self.max, max, scale_log2), rescale_factor(other.max, max, scale_log2)];
        *self = Self { max, sum: fma(self.sum, factors[0], other.sum * factors[1]) };
        factors
    }

    /// The factor that normalises the row's output if it has no sink. It is exactly that of [`Self::finish`].
    #[inline(always)]
    pub fn normaliser(self, dtype: Dtype) -> f32 {
        let undo_gain = power_of_half(probability_gain_log2(dtype));
        if self.sum == 0.0 { 0.0 } else { undo_gain * rcp(self.sum * undo_gain) }
    }

    /// The factor that normalises the row's output, and its LSE. With no sink, `sink` is -inf.
    #[inline(always)]
    pub fn finish(self, scoring: &Scoring, dtype: Dtype, sink: f32) -> (f32, f32) {
        // The sum and the output both carry the probabilities' gain.
        let undo_gain = power_of_half(probability_gain_log2(dtype));
        let mut all = Self { max: self.max * scoring.scale, sum: self.sum * undo_gain };
        let [rescale, _] =
            all.merge(Self { max: sink, sum: (sink != f32::NEG_INFINITY) as u32 as f32 }, LOG2_E);
        let factor = if all.sum == 0.0 { 0.0 } else { rescale * undo_gain * rcp(all.sum) };
        (factor, fma(lg2(all.sum), LN_2, all.max))
    }
}

/// What a change of the running maxima means for the output so far.
#[derive(Clone, Copy)]
pub struct Rescale {
    // Not an `Option`: its payload would be undefined on the usual path, and ptxas would then keep registers for it
    // all round the main loop.
    is_needed: bool,
    factors: [f32; 2],
}

impl Rescale {
    pub const NONE: Self = Self { is_needed: false, factors: [1.0; 2] };

    /// For each of this lane's rows' factors.
    #[inline(always)]
    pub fn by(warp: Warp, factors: [f32; 2]) -> Self {
        Self { is_needed: warp.any((factors[0] != 1.0) | (factors[1] != 1.0)), factors }
    }

    /// Each row's factor, unless all of the warp's are 1.
    #[inline(always)]
    pub fn factors(self) -> Option<[f32; 2]> {
        self.is_needed.then_some(self.factors)
    }
}

/// What is added to each row's scaled scores to give the exponents of its probabilities.
#[derive(Clone, Copy)]
pub struct Offsets([f32; 2]);

/// The statistics of a lane's two rows, for probabilities that will be rounded to `T`. The four lanes of a row agree
/// on its maximum, and each holds the sum over its own columns.
#[derive(Clone, Copy)]
pub struct Softmax<T> {
    rows: [Row; 2],
    element: PhantomData<T>,
}

impl<T: Float16> Softmax<T> {
    pub const EMPTY: Self = Self { rows: [Row::EMPTY; 2], element: PhantomData };
    const GAIN_LOG2: f32 = probability_gain_log2(T::DTYPE) as f32;

    /// Takes in a key tile, and turns its scores into probabilities.
    #[inline(always)]
    pub fn update<const N: usize>(
        &mut self,
        warp: Warp,
        scoring: &Scoring,
        scores: &mut Accumulator<N>,
    ) -> Rescale {
        let (rescale, offsets) = self.update_max(warp, scoring, scores);
        self.exponentiate(scoring, scores, offsets);
        rescale
    }

    /// The first half of [`Self::update`]: updates the running maxima where the scores call for it. Each row decides
    /// for itself, so its bits do not depend on the rows that share its warp.
    #[inline(always)]
    pub fn update_max<const N: usize>(
        &mut self,
        warp: Warp,
        scoring: &Scoring,
        scores: &mut Accumulator<N>,
    ) -> (Rescale, Offsets) {
        let (rows, scale) = (&mut self.rows, scoring.scale_log2);
        // The difference of two near scores is exact, whereas `max + slack` could round up to twice the slack.
        let outgrows = |score: f32, row: Row| score - row.max > scoring.slack;
        let offset =
            |max: f32| if Self::GAIN_LOG2 == 0.0 { -max * scale } else { fma(-max, scale, Self::GAIN_LOG2) };

        // In a wide tile, a bound that takes half the instructions usually shows that no maximum has to change.
        let uses_bounds = HOPPER && N > 4;
        let bounds = if uses_bounds { upper_bounds(scores) } else { scores.reduce_rows(max) };
        let (mut offsets, mut factors) = ([offset(rows[0].max), offset(rows[1].max)], [1.0; 2]);
        let stays = |r: usize| !outgrows(bounds[r], rows[r]) & (offsets[r].abs() <= LARGEST_OFFSET);
        let mut is_needed = warp.any(!(stays(0) & stays(1)));
        if is_needed {
            let of_rows = |lanes: [f32; 2]| [warp.max::<4>(lanes[0]), warp.max::<4>(lanes[1])];
            let mut tile_max = of_rows(bounds);
            // A bound above zero is the largest score itself.
            if uses_bounds && warp.any((tile_max[0] == 0.0) | (tile_max[1] == 0.0)) {
                tile_max = of_rows(scores.reduce_rows(max));
            }
            let mut subtracted = [0.0; 2];
            for r in 0..2 {
                let max = if outgrows(tile_max[r], rows[r]) { tile_max[r] } else { rows[r].max };
                factors[r] = rescale_factor(rows[r].max, max, scale);
                rows[r] = Row { max, sum: rows[r].sum * factors[r] };
                let offset_fits = offset(max).abs() <= LARGEST_OFFSET;
                offsets[r] = if offset_fits { offset(max) } else { Self::GAIN_LOG2 };
                subtracted[r] = if offset_fits | (max == f32::NEG_INFINITY) { 0.0 } else { max };
            }
            if warp.any((subtracted[0] != 0.0) | (subtracted[1] != 0.0)) {
                scores.for_each(|r, _, score| *score -= subtracted[r]);
            }
            if uses_bounds {
                is_needed = Rescale::by(warp, factors).is_needed;
            }
        }
        (Rescale { is_needed, factors }, Offsets(offsets))
    }

    /// The second half: turns the scores into probabilities, with one FMA and one `ex2` each, and adds those up.
    #[inline(always)]
    pub fn exponentiate<const N: usize>(
        &mut self,
        scoring: &Scoring,
        scores: &mut Accumulator<N>,
        offsets: Offsets,
    ) {
        scores.for_each(|r, _, score| *score = ex2(fma(*score, scoring.scale_log2, offsets.0[r])));
        let sums = scores.reduce_rows(|a, b| a + b);
        self.rows[0].sum += sums[0];
        self.rows[1].sum += sums[1];
    }

    /// The sum of all of this lane's probabilities so far.
    #[inline(always)]
    pub fn lane_sum(&self) -> f32 {
        self.rows[0].sum + self.rows[1].sum
    }

    /// The statistics of this lane's two rows, with the sums over all their columns.
    #[inline(always)]
    pub fn whole_rows(&self, warp: Warp) -> [Row; 2] {
        let whole = |row: Row| Row { sum: warp.sum::<4>(row.sum), ..row };
        [whole(self.rows[0]), whole(self.rows[1])]
    }
}
