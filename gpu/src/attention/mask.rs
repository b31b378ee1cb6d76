//! Turns dot products into scores, and hides the keys that a row may not see.

use super::work::Work;
use crate::abi::attention::{CAPPED, Common, PLAIN};
use crate::ptx::math;
use crate::tile::{Sums, quad_column, quad_row};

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

    /// Applies the transform and the mask to the block of keys from `first_key` on. Hidden scores become
    /// -inf whatever they were, NaN included. `rows` gives the work, the first of the 16 rows and the end
    /// of the part; most blocks do not need them.
    #[inline(always)]
    pub fn apply<const W: usize>(
        &self,
        p: &Common,
        scores: &mut Sums<W>,
        first_key: u32,
        rows: impl FnOnce() -> (Work, u32, u32),
    ) {
        let (cut_left, cut_right) = (first_key < self.clear[0], first_key + 16 * W as u32 > self.clear[1]);
        if !(cut_left | cut_right | (p.scoring.transform != PLAIN)) {
            return;
        }
        if p.scoring.transform != PLAIN {
            scores.for_each(|_, _, score| *score *= p.scoring.input_scale);
            if p.scoring.transform == CAPPED {
                scores.for_each(|_, _, score| *score = math::tanh(*score));
            }
        }
        if cut_left | cut_right {
            let (work, first_row, end) = rows();
            let (row, key) = (first_row + quad_row(), first_key + quad_column());
            // One side of each of this lane's rows, counted from the lane's first column.
            let edge = |row: u32, side: usize| work.visible(p, row)[side].min(end).saturating_sub(key);
            let ends = [edge(row, 1), edge(row + 8, 1)];
            scores.for_each(|r, column, score| {
                *score = if column < ends[r] { *score } else { f32::NEG_INFINITY }
            });
            if cut_left {
                let starts = [edge(row, 0), edge(row + 8, 0)];
                scores.for_each(|r, column, score| {
                    *score = if column >= starts[r] { *score } else { f32::NEG_INFINITY }
                });
            }
        }
    }
}
