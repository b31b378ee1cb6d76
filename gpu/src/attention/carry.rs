//! Keeps the output's accumulator small over a long range of keys.
//!
//! Tensor cores drop whatever part of a product lies below about 2^-25 of the accumulator, always towards zero, so the
//! loss grows with the keys. Every [`SEGMENT_KEYS`] keys a warp therefore sets the accumulator's leading bits aside as
//! bf16, and keeps only the remainder, which is exact and 2^8 times smaller. They wait on a [`Shelf`].

use core::hint::cold_path;

use super::epilogue::PartialRow;
use super::softmax::Rescale;
use super::task::Task;
use crate::abi::Dtype;
use crate::abi::attention::{Common, SEGMENT_KEYS};
use crate::ptx::{global, math, wgmma};
use crate::tile::{Accumulator, Team, Warp, lane_column, lane_row, pack, unpack};

/// Whether a segment ends where `keys_left` keys of a task are still to come, in tiles of `tile_keys`.
#[inline(always)]
pub fn segment_ends(keys_left: u32, tile_keys: u32) -> bool {
    ((keys_left + tile_keys - 1) % SEGMENT_KEYS < tile_keys) & (keys_left > 0)
}

/// Room for a word for each of a lane's pairs in an accumulator.
pub trait Shelf<const D: usize> {
    /// Stores the word that `split` takes from each pair.
    fn put(&mut self, output: &mut Accumulator<D>, split: impl Fn([f32; 2]) -> (u32, [f32; 2]));

    /// Has `join` add the stored word to each pair, whose row (0 or 1) it is told.
    fn get(&self, output: &mut Accumulator<D>, join: impl Fn(usize, u32, [f32; 2]) -> [f32; 2]);
}

/// A shelf for warps that share their rows with others. They have registers to spare.
pub struct InRegisters<const D: usize>([[u32; 4]; D]);

impl<const D: usize> InRegisters<D> {
    pub const EMPTY: Self = Self([[0; 4]; D]);
}

impl<const D: usize> Shelf<D> for InRegisters<D> {
    #[inline(always)]
    fn put(&mut self, output: &mut Accumulator<D>, split: impl Fn([f32; 2]) -> (u32, [f32; 2])) {
        for group in 0..Accumulator::<D>::GROUPS {
            for row in 0..2 {
                let (word, rest) = split(output.pair(row, group));
                self.0[group / 2][group % 2 * 2 + row] = word;
                output.set_pair(row, group, rest);
            }
        }
    }

    #[inline(always)]
    fn get(&self, output: &mut Accumulator<D>, join: impl Fn(usize, u32, [f32; 2]) -> [f32; 2]) {
        for group in 0..Accumulator::<D>::GROUPS {
            for row in 0..2 {
                let word = self.0[group / 2][group % 2 * 2 + row];
                output.set_pair(row, group, join(row, word, output.pair(row, group)));
            }
        }
    }
}

/// A shelf in the memory where the rows' result will go, for warps that have no register or shared memory to spare.
pub struct InResult<'a, L> {
    p: &'a Common,
    locate: L,
    first_column: u32,
}

impl<'a, L: Fn() -> (Task, u32)> InResult<'a, L> {
    /// For 16 rows, and the columns from `first_column` on. `locate` gives the task and the first of those rows.
    ///
    /// # Safety
    /// Launched as planned. Those rows and columns of the task are this warp's to write, and it stores its result there
    /// only when nothing is set aside.
    #[inline(always)]
    pub unsafe fn new(p: &'a Common, locate: L, first_column: u32) -> Self {
        Self { p, locate, first_column }
    }

    /// Visits each pair of `output`, with its row (0 or 1), its address, and whether it exists.
    #[inline(always)]
    fn update<const D: usize>(
        &self,
        output: &mut Accumulator<D>,
        visit: impl Fn(usize, u64, bool, [f32; 2]) -> [f32; 2],
    ) {
        for row in 0..2 {
            let ((task, first_row), column) = ((self.locate)(), self.first_column + lane_column());
            let (to, item) = (&self.p.output, &task.item);
            let (token, head) = task.token_and_head(self.p, first_row + lane_row() + 8 * row as u32);
            let start = if item.split.count() > 1 {
                PartialRow::new(to, item, item.split.index(), (token, head), self.first_column).output
            } else {
                to.out.at(item.batch, item.q_start + token, head) + 2 * self.first_column as u64
            };
            let start = global::base(start + 2 * lane_column() as u64);
            let columns = if token < item.q_len { to.head_dim.saturating_sub(column) } else { 0 };
            for group in 0..Accumulator::<D>::GROUPS {
                let exists = (8 * group as u32) < columns;
                output.set_pair(
                    row,
                    group,
                    visit(row, start + 16 * group as u64, exists, output.pair(row, group)),
                );
            }
        }
    }
}

impl<L: Fn() -> (Task, u32), const D: usize> Shelf<D> for InResult<'_, L> {
    #[inline(always)]
    fn put(&mut self, output: &mut Accumulator<D>, split: impl Fn([f32; 2]) -> (u32, [f32; 2])) {
        self.update(output, |_, address, exists, pair| {
            let (word, rest) = split(pair);
            // SAFETY: the memory is this warp's, and the word this lane's.
            unsafe { global::st_u32_if(address, word, exists) };
            rest
        });
    }

    #[inline(always)]
    fn get(&self, output: &mut Accumulator<D>, join: impl Fn(usize, u32, [f32; 2]) -> [f32; 2]) {
        self.update(output, |row, address, exists, pair| {
            // SAFETY: as in `put`.
            join(row, unsafe { global::ld_u32_or(address, exists, 0) }, pair)
        });
    }
}

/// For each of a lane's rows, the factor by which what was set aside counts: zero if nothing was.
#[derive(Clone, Copy)]
pub struct Carry([f32; 2]);

impl Carry {
    pub const NONE: Self = Self([0.0; 2]);

    /// Whether anything is set aside, for any of the warp's rows.
    #[inline(always)]
    pub fn holds_any(&self, warp: Warp) -> bool {
        warp.any((self.0[0] != 0.0) | (self.0[1] != 0.0))
    }

    /// Rescales the whole output: what is set aside, and the accumulator.
    #[inline(always)]
    pub fn rescale<const D: usize>(&mut self, rescale: Rescale, output: &mut Accumulator<D>) {
        if let Some(factors) = rescale.factors() {
            output.scale_rows(factors);
            self.0 = [self.0[0] * factors[0], self.0[1] * factors[1]];
        }
    }

    /// Adds what was set aside, if anything was, to `output`. If `more_follow`, its leading bits are set aside again.
    #[inline(always)]
    pub fn end_segment<const D: usize>(
        &mut self,
        warp: Warp,
        shelf: &mut impl Shelf<D>,
        output: &mut Accumulator<D>,
        more_follow: bool,
    ) {
        if self.holds_any(warp) {
            cold_path();
            shelf.get(output, |row, word, [first, second]| {
                let leading = unpack(Dtype::Bf16, word);
                [math::fma(leading[0], self.0[row], first), math::fma(leading[1], self.0[row], second)]
            });
            // Other lanes may store a result where this one has just read.
            warp.sync();
            *self = Self::NONE;
        }
        if more_follow {
            cold_path();
            shelf.put(output, split_leading_bits);
            self.0 = [1.0; 2];
        }
    }
}

/// A pair rounded to bf16, and what that leaves of it.
#[inline(always)]
fn split_leading_bits([first, second]: [f32; 2]) -> (u32, [f32; 2]) {
    let word = pack(Dtype::Bf16, first, second);
    let leading = unpack(Dtype::Bf16, word);
    let mut rest = [first - leading[0], second - leading[1]];
    // LLVM would otherwise put off all the subtractions, and hold every word until then.
    wgmma::fence_accumulator(&mut rest[0]);
    wgmma::fence_accumulator(&mut rest[1]);
    (word, rest)
}
