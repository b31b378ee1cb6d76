//! Turns dot products into scores, and hides the keys that a row may not see.

use super::work::Work;
use crate::abi::attention::{CAPPED, Common, PLAIN};
use crate::old_tile::{Sums, quad_column, quad_row};
use crate::ptx::math;

/// The keys that all of a warp's rows see. A block within them needs no mask.
#[derive(Clone, Copy)]
pub struct Mask {
    clear: [u32; 2],
}

impl Mask {
    /// For the rows from `first` to `last`, in a part that ends at key `end`.
    #[inline(always)]
    pub fn new(p: &Common, work: &Work, [first, last]: [u32; 2], end: u32) -> Self {
        Self { clear: [work.visible(p, last)[0], work.visible(p, first)[1].min(end)] }
    }

    /// Which of this lane's columns its two rows see, in the block of `16 * W` keys from `first_key` on. `rows`
    /// gives the work, the first of the 16 rows and the end of the part; most blocks do not need them.
    #[inline(always)]
    pub fn seen<const W: usize>(
        &self,
        p: &Common,
        first_key: u32,
        rows: impl FnOnce() -> (Work, u32, u32),
    ) -> Seen {
        const { assert!(W <= 8, "a lane's columns of a row are the bits of a word") };
        if (first_key >= self.clear[0]) & (first_key + 16 * W as u32 <= self.clear[1]) {
            return Seen { cut: false, bits: [0; 2] };
        }
        let (work, first_row, end) = rows();
        let (row, key) = (first_row + quad_row(), first_key + quad_column());
        // The columns before one side of a row's keys. A lane has two of every eight.
        let before = |row: u32, side: usize| {
            let columns = work.visible(p, row)[side].min(end).saturating_sub(key);
            !u32::MAX.unbounded_shl(columns / 8 * 2 + (columns % 8).min(2))
        };
        let bits = |row: u32| math::opaque(before(row, 1) & !before(row, 0));
        Seen { cut: true, bits: [bits(row), bits(row + 8)] }
    }
}

/// What a lane sees of one block of keys: all, unless it is `cut`.
#[derive(Clone, Copy)]
pub struct Seen {
    cut: bool,
    bits: [u32; 2],
}

impl Seen {
    /// Applies the transform and the mask. Hidden scores become -inf whatever they were, NaN included.
    #[inline(always)]
    pub fn apply<const W: usize>(self, p: &Common, scores: &mut Sums<W>) {
        if !(self.cut | (p.scoring.transform != PLAIN)) {
            return;
        }
        if p.scoring.transform != PLAIN {
            scores.for_each(|_, _, score| *score *= p.scoring.input_scale);
            if p.scoring.transform == CAPPED {
                scores.for_each(|_, _, score| *score = math::tanh(*score));
            }
        }
        if self.cut {
            scores.for_each(|r, column, score| {
                let seen = self.bits[r] >> (column / 8 * 2 + column % 2) & 1 != 0;
                *score = if seen { *score } else { f32::NEG_INFINITY }
            });
        }
    }
}
