//! Turns dot products into scores, and hides the keys that a row may not see.

use super::work::Work;
use crate::abi::attention::{CAPPED, Common, PLAIN};
use crate::ptx::math;
use crate::tile::{Sums, quad_column, quad_row};

/// The keys that 16 rows see.
#[derive(Clone, Copy)]
pub struct Mask {
    first_row: u32,
    /// Where the part ends.
    end: u32,
    /// The keys that all the rows see. A block within them needs no mask.
    clear: [u32; 2],
}

impl Mask {
    /// For the rows from `first_row` on, in a part that ends at key `end`.
    #[inline(always)]
    pub fn new(p: &Common, work: &Work, first_row: u32, end: u32) -> Self {
        let clear = [work.visible(p, first_row + 15)[0], work.visible(p, first_row)[1].min(end)];
        Self { first_row, end, clear }
    }

    /// Applies the transform and the mask to the block of keys from `first_key` on. Hidden scores become
    /// -inf whatever they were, NaN included.
    #[inline(always)]
    pub fn apply<const W: usize>(&self, p: &Common, work: &Work, scores: &mut Sums<W>, first_key: u32) {
        if p.scoring.transform != PLAIN {
            scores.for_each(|_, _, score| *score *= p.scoring.input_scale);
            if p.scoring.transform == CAPPED {
                scores.for_each(|_, _, score| *score = math::tanh(*score));
            }
        }
        // One side of each of this lane's rows, counted from the lane's first column.
        let edges = |side: usize| {
            let edge = |row: u32| work.visible(p, self.first_row + quad_row() + row)[side].min(self.end);
            let relative = |key: u32| key.saturating_sub(first_key + quad_column());
            [relative(edge(0)), relative(edge(8))]
        };
        if first_key + 16 * W as u32 > self.clear[1] {
            let ends = edges(1);
            scores.for_each(|row, column, score| {
                *score = if column < ends[row] { *score } else { f32::NEG_INFINITY }
            });
        }
        if first_key < self.clear[0] {
            let starts = edges(0);
            scores.for_each(|row, column, score| {
                *score = if column >= starts[row] { *score } else { f32::NEG_INFINITY }
            });
        }
    }
}
