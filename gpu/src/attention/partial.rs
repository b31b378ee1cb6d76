//! Partial results, in the chunks of four columns in which threads add them up.

use super::epilogue::{self, PartialRow};
use super::softmax::{Row, rescale_factor};
use crate::abi::Dtype;
use crate::abi::attention::{Item, Output, Scoring};
use crate::ptx::{global, math};
use crate::tile::pack;

/// Four columns of one row's output over some of its keys, not yet normalised, with the row's statistics.
#[derive(Clone, Copy)]
pub struct Partial {
    row: Row,
    output: [f32; 4],
}

/// Where a [`Partial`] belongs in its sequence.
#[derive(Clone, Copy)]
pub struct Place {
    pub token: u32,
    pub head: u32,
    /// Which four columns.
    pub chunk: u32,
}

impl Place {
    /// Where split `split` keeps it in the workspace.
    #[inline(always)]
    pub fn in_split(self, to: &Output, item: &Item, split: u32) -> PartialRow {
        PartialRow::new(to, item, split, (self.token, self.head), 4 * self.chunk)
    }
}

impl Partial {
    /// Over no keys.
    pub const EMPTY: Self = Self { row: Row::EMPTY, output: [0.0; 4] };

    #[inline(always)]
    pub fn from_bits(statistics: [u32; 2], [a, b, c, d]: [u32; 4]) -> Self {
        let float = f32::from_bits;
        Self { row: Row::from_bits(statistics), output: [float(a), float(b), float(c), float(d)] }
    }

    /// The statistics, then the output.
    #[inline(always)]
    pub fn to_bits(self) -> ([u32; 2], [u32; 4]) {
        let ([a, b, c, d], bits) = (self.output, f32::to_bits);
        (self.row.to_bits(), [bits(a), bits(b), bits(c), bits(d)])
    }

    /// Adds up `count` partial results in order; `count` is a constant of at most `MOST`. All are rescaled to their
    /// common maximum, so that no factor waits for another.
    #[inline(always)]
    pub fn sum<const MOST: usize>(count: u32, scale_log2: f32, partial: impl Fn(u32) -> Self) -> Self {
        let (mut partials, mut all) = ([Self::EMPTY; MOST], Self::EMPTY);
        for i in 0..count as usize {
            partials[i] = partial(i as u32);
            all.row.max = math::max(all.row.max, partials[i].row.max);
        }
        for i in 0..count as usize {
            let factor = rescale_factor(partials[i].row.max, all.row.max, scale_log2);
            all.row.sum = math::fma(partials[i].row.sum, factor, all.row.sum);
            for column in 0..4 {
                all.output[column] = math::fma(partials[i].output[column], factor, all.output[column]);
            }
        }
        all
    }

    /// Normalises and stores a result that covers all keys. The row's first chunk also stores its LSE.
    ///
    /// # Safety
    /// Launched as planned. The place exists, and is this thread's to write.
    #[inline(always)]
    pub unsafe fn finish(self, to: &Output, scoring: &Scoring, dtype: Dtype, item: &Item, at: Place) {
        let mut factor = self.row.normaliser(dtype);
        if to.has_sinks_or_lse() {
            // SAFETY: the caller's promise.
            factor = unsafe {
                epilogue::finish_row((to, scoring, dtype), item, (at.token, at.head), self.row, at.chunk == 0)
            };
        }
        let pair = |i: usize| pack(dtype, self.output[i] * factor, self.output[i + 1] * factor);
        let row = to.out.at(item.batch, item.q_start + at.token, at.head);
        // SAFETY: the caller's promise.
        unsafe { global::st_v2(row + 8 * at.chunk as u64, [pair(0), pair(2)]) };
    }
}
