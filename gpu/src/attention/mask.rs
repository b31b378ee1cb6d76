//! Turns dot products into scores, and hides the keys that a row may not see.

use super::task::Task;
use crate::abi::attention::{Common, KeyRange, Scoring, Transform};
use crate::ptx::math;
use crate::tile::compiler::as_written;
use crate::tile::{Accumulator, lane_column, lane_row};

/// The mask of some of a warp's rows, over a whole task.
#[derive(Clone, Copy)]
pub struct Mask {
    /// The keys that all those rows see. Most key tiles lie within them, and need no masking.
    seen_by_all: KeyRange,
}

impl Mask {
    /// For `rows` rows of the sequence, from `first_row` on.
    #[inline(always)]
    pub fn new(p: &Common, task: &Task, first_row: u32, rows: u32) -> Self {
        let (first, last) = (task.visible(p, first_row), task.visible(p, first_row + rows - 1));
        Self { seen_by_all: KeyRange { start: last.start, end: first.end.min(task.keys.end) } }
    }

    /// The mask of 16 of the rows, for the `16 * N` keys from `first_key` on. `locate` gives the task and the first of
    /// those rows, and is called only if some key is hidden.
    #[inline(always)]
    pub fn of_tile<const N: usize>(
        &self,
        p: &Common,
        first_key: u32,
        locate: impl FnOnce() -> (Task, u32),
    ) -> TileMask<N> {
        const { assert!(N <= 8, "a lane's columns of a row are the bits of a word") };
        if (first_key >= self.seen_by_all.start) & (first_key + 16 * N as u32 <= self.seen_by_all.end) {
            return TileMask::ALL;
        }
        let (task, first_row) = locate();
        let (row, lane_key) = (first_row + lane_row(), first_key + lane_column());
        let visible = |row: u32| {
            let (keys, clamp) = (task.visible(p, row), |key: u32| key.min(task.keys.end));
            as_written(columns_in(KeyRange { start: clamp(keys.start), end: clamp(keys.end) }, lane_key))
        };
        TileMask::showing([visible(row), visible(row + 8)])
    }
}

/// A bit for each of a lane's columns that lies in `keys`. The lane has two columns in every eight, from `lane_key` on.
#[inline(always)]
pub fn columns_in(keys: KeyRange, lane_key: u32) -> u32 {
    let before = |key: u32| {
        let distance = key.saturating_sub(lane_key);
        !u32::MAX.unbounded_shl(distance / 8 * 2 + (distance % 8).min(2))
    };
    before(keys.end) & !before(keys.start)
}

/// What a lane's two rows see of one key tile.
#[derive(Clone, Copy)]
pub struct TileMask<const N: usize> {
    hides_any: bool,
    /// For each row, a bit for each of the lane's columns. They count only if `hides_any`.
    visible: [u32; 2],
}

impl<const N: usize> TileMask<N> {
    pub const ALL: Self = Self { hides_any: false, visible: [0; 2] };

    /// Each row sees the lane's columns whose bits are set.
    #[inline(always)]
    pub fn showing(visible: [u32; 2]) -> Self {
        Self { hides_any: true, visible }
    }

    /// Applies any softcap or extreme scale, and then the mask. A hidden score becomes -inf whatever it was, so NaN in a
    /// hidden key does no harm.
    #[inline(always)]
    pub fn apply(self, scoring: &Scoring, scores: &mut Accumulator<N>) {
        let transforms = !scoring.transform.is(Transform::None);
        // The usual key tile needs neither, and gets past both with one branch.
        if !(self.hides_any | transforms) {
            return;
        }
        if transforms {
            scores.for_each(|_, _, score| *score *= scoring.input_scale);
            if scoring.transform.is(Transform::Softcap) {
                scores.for_each(|_, _, score| *score = math::tanh(*score));
            }
        }
        if self.hides_any {
            scores.for_each(|row, column, score| {
                let is_visible = self.visible[row] >> (column / 8 * 2 + column % 2) & 1 != 0;
                *score = if is_visible { *score } else { f32::NEG_INFINITY }
            });
        }
    }
}
