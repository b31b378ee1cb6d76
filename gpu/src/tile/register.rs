//! Tiles of 16 rows in the registers of a warp.
//!
//! Each lane holds two rows, [`lane_row`] and the one 8 below it. Of every *group* of 8 columns it holds a pair,
//! from [`lane_column`] on. Accumulators and left operands share this layout, under `mma.sync` and wgmma alike, so
//! the result of one MMA can feed the next without leaving the registers.

use core::marker::PhantomData;

use super::{Float16, pack};
use crate::abi::Dtype;
use crate::ptx::warp::lane_id_here;
use crate::ptx::wgmma;

/// The upper of this lane's two rows.
#[inline(always)]
pub fn lane_row() -> u32 {
    lane_id_here() / 4
}

/// The first of this lane's two columns in each group of 8.
#[inline(always)]
pub fn lane_column() -> u32 {
    lane_id_here() % 4 * 2
}

/// The row of the 16 bytes that [`Warp::row_chunk`](super::Warp::row_chunk) gives this lane.
#[inline(always)]
pub fn chunk_row() -> u32 {
    let lane = lane_id_here();
    lane / 4 + lane % 2 * 8
}

/// The first column of those 16 bytes.
#[inline(always)]
pub fn chunk_column() -> u32 {
    lane_id_here() / 2 % 2 * 8
}

/// Which of a fragment's four pairs lies in a lane's row `row` (0 or 1) and in column group `group`.
#[inline(always)]
const fn pair_index(row: usize, group: usize) -> usize {
    group % 2 * 2 + row
}

/// 16 rows by `16 * W` columns of f32: the result of MMAs.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Accumulator<const W: usize>(pub [[f32; 8]; W]);

/// 16 x 16 elements, as the left operand of an MMA.
#[derive(Clone, Copy)]
pub struct LeftFragment<T>(pub(super) [u32; 4], pub(super) PhantomData<T>);

/// 16 elements of K for 8 columns of the result: the right operand of `mma.sync`. A lane has column [`lane_row`].
#[derive(Clone, Copy)]
pub struct RightFragment<T>(pub(super) [u32; 2], pub(super) PhantomData<T>);

/// 16 rows by `16 * W` elements, as the left operand of MMAs.
#[derive(Clone, Copy)]
pub struct Operand<T, const W: usize>(pub [LeftFragment<T>; W]);

impl<T> LeftFragment<T> {
    pub const ZERO: Self = Self([0; 4], PhantomData);

    /// From this lane's two pairs of each of its rows.
    #[inline(always)]
    pub fn from_rows(upper: [u32; 2], lower: [u32; 2]) -> Self {
        Self([upper[0], lower[0], upper[1], lower[1]], PhantomData)
    }
}

impl<T> RightFragment<T> {
    pub const ZERO: Self = Self([0; 2], PhantomData);

    /// From this lane's two pairs of its column.
    #[inline(always)]
    pub fn from_pairs(pairs: [u32; 2]) -> Self {
        Self(pairs, PhantomData)
    }
}

impl<T: Copy, const W: usize> Operand<T, W> {
    pub const ZERO: Self = Self([LeftFragment::ZERO; W]);

    /// Sets this lane's pair in its row `row` (0 or 1) and column group `group`.
    #[inline(always)]
    pub fn set_pair(&mut self, row: usize, group: usize, pair: u32) {
        self.0[group / 2].0[pair_index(row, group)] = pair;
    }

    /// The operand, complete at this point. Without the fence, its arithmetic could sink in among the wgmma that read
    /// it, and ptxas would then serialise them.
    #[inline(always)]
    pub fn fenced(mut self) -> Self {
        for fragment in 0..W {
            for i in 0..4 {
                wgmma::fence_operand(&mut self.0[fragment].0[i]);
            }
        }
        self
    }
}

impl<const W: usize> Accumulator<W> {
    pub const ZERO: Self = Self([[0.0; 8]; W]);
    /// The number of groups of 8 columns.
    pub const GROUPS: usize = 2 * W;

    /// This lane's two values in its row `row` (0 or 1) and column group `group`.
    #[inline(always)]
    pub fn pair(&self, row: usize, group: usize) -> [f32; 2] {
        let (fragment, i) = (&self.0[group / 2], 2 * pair_index(row, group));
        [fragment[i], fragment[i + 1]]
    }

    /// [`Self::pair`], for a store.
    #[inline(always)]
    pub fn pair_bits(&self, row: usize, group: usize) -> [u32; 2] {
        let [first, second] = self.pair(row, group);
        [first.to_bits(), second.to_bits()]
    }

    #[inline(always)]
    pub fn set_pair(&mut self, row: usize, group: usize, pair: [f32; 2]) {
        let (fragment, i) = (&mut self.0[group / 2], 2 * pair_index(row, group));
        [fragment[i], fragment[i + 1]] = pair;
    }

    /// Visits this lane's values, with the row of each (0 or 1), and its column less [`lane_column`].
    #[inline(always)]
    pub fn for_each(&mut self, mut visit: impl FnMut(usize, u32, &mut f32)) {
        for group in 0..Self::GROUPS {
            for row in 0..2 {
                // Not through `pair` and `set_pair`: LLVM would then carry each pair round a loop as one 64-bit value.
                for i in 0..2 {
                    visit(
                        row,
                        (8 * group + i) as u32,
                        &mut self.0[group / 2][2 * pair_index(row, group) + i],
                    );
                }
            }
        }
    }

    /// `combine` of the values at each place in `self` and `other`.
    #[inline(always)]
    pub fn zip(mut self, other: &Self, combine: impl Fn(f32, f32) -> f32) -> Self {
        for fragment in 0..W {
            for i in 0..8 {
                self.0[fragment][i] = combine(self.0[fragment][i], other.0[fragment][i]);
            }
        }
        self
    }

    /// Combines this lane's values of each of its rows, in two independent chains a row.
    #[inline(always)]
    pub fn reduce_rows(&self, combine: impl Fn(f32, f32) -> f32) -> [f32; 2] {
        let mut chains = [self.pair(0, 0), self.pair(1, 0)];
        for group in 1..Self::GROUPS {
            for row in 0..2 {
                let pair = self.pair(row, group);
                chains[row] = [combine(chains[row][0], pair[0]), combine(chains[row][1], pair[1])];
            }
        }
        [combine(chains[0][0], chains[0][1]), combine(chains[1][0], chains[1][1])]
    }

    /// Multiplies each of this lane's rows by its factor.
    #[inline(always)]
    pub fn scale_rows(&mut self, factors: [f32; 2]) {
        self.for_each(|row, _, value| *value *= factors[row]);
    }

    /// Each fragment, rounded to four pairs of `dtype`.
    #[inline(always)]
    pub fn packed(&self, dtype: Dtype) -> [[u32; 4]; W] {
        let mut pairs = [[0; 4]; W];
        for fragment in 0..W {
            for i in 0..4 {
                pairs[fragment][i] = pack(dtype, self.0[fragment][2 * i], self.0[fragment][2 * i + 1]);
            }
        }
        pairs
    }

    /// The values rounded to `T`, as the operand of the next MMA.
    #[inline(always)]
    pub fn rounded<T: Float16>(&self) -> Operand<T, W> {
        let (pairs, mut operand) = (self.packed(T::DTYPE), Operand::ZERO);
        for fragment in 0..W {
            operand.0[fragment].0 = pairs[fragment];
        }
        operand
    }

    /// The bits of both of this lane's pairs in column group `group`.
    #[inline(always)]
    pub fn group_bits(&self, group: usize) -> [u32; 4] {
        let ([a, b], [c, d]) = (self.pair_bits(0, group), self.pair_bits(1, group));
        [a, b, c, d]
    }

    /// Adds another accumulator's [`Self::group_bits`].
    #[inline(always)]
    pub fn add_group_bits(&mut self, group: usize, bits: [u32; 4]) {
        for row in 0..2 {
            let [a, b] = self.pair(row, group);
            self.set_pair(
                row,
                group,
                [a + f32::from_bits(bits[2 * row]), b + f32::from_bits(bits[2 * row + 1])],
            );
        }
    }

    /// The `V` fragments from fragment `first` on.
    #[inline(always)]
    pub fn columns<const V: usize>(&self, first: usize) -> Accumulator<V> {
        let mut columns = Accumulator::ZERO;
        for fragment in 0..V {
            columns.0[fragment] = self.0[first + fragment];
        }
        columns
    }

    /// Keeps the compiler from moving work on these registers across this point.
    #[inline(always)]
    pub fn fence(&mut self) {
        self.for_each(|_, _, value| wgmma::fence_accumulator(value));
    }
}
