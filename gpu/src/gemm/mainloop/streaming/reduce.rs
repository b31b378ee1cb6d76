//! The end of the streaming kernel: the warps' partial results are added up in their order, and go through the epilogue.

use super::operands::Stage;
use crate::abi::gemm::{StreamingParams, StreamingTile};
use crate::gemm::epilogue::{Column, Factors, HeadPair, results};
use crate::ptx::math::{fma, rsqrt};
use crate::ptx::{shared, thread};
use crate::tile::{Accumulator, Array, Team, Warp, lane_column, lane_row};

/// The warps' partial results. Each warp's take the place of its ring.
pub struct Partials {
    shape: StreamingTile,
    rings: Array<Stage>,
}

impl Partials {
    #[inline(always)]
    pub fn new(shape: StreamingTile, rings: Array<Stage>) -> Self {
        Self { shape, rings }
    }

    /// Where a warp's pair for a token and a column lies. The token's sum of squares follows the last column.
    #[inline(always)]
    fn address(&self, warp: u32, token: u32, column: u32) -> u32 {
        self.rings.chunk(warp, self.shape.stages).address()
            + token * self.shape.partial_row_bytes()
            + 8 * column
    }

    /// # Safety
    /// The copies of all the warp's lanes have ended, and nobody else touches its ring meanwhile.
    #[inline(always)]
    pub unsafe fn write<const F: usize, const W: usize, const G: usize>(
        &self,
        warp: Warp,
        accumulators: &[Accumulator<W>; F],
        sums_of_squares: [f32; G],
    ) {
        warp.sync();
        for group in 0..G {
            let (first, sum_of_squares) = (8 * group as u32, warp.sum::<4>(sums_of_squares[group]));
            // SAFETY: each pair is this lane's alone. The four lanes of a token store the same sum in separate words.
            unsafe {
                for fragment in 0..F {
                    let slots = [0, 1].map(|slot| accumulators[fragment].pair_bits(slot, group));
                    for i in 0..2 {
                        let (token, column) =
                            (first + lane_column() + i as u32, 8 * fragment as u32 + lane_row());
                        shared::st_v2(self.address(warp.index(), token, column), [slots[0][i], slots[1][i]]);
                    }
                }
                let address =
                    self.address(warp.index(), first + lane_row(), self.shape.columns) + 2 * lane_column();
                shared::st_u32(address, sum_of_squares.to_bits());
            }
        }
    }

    /// Both slots' accumulators for a token and a column, and the token's sum of squares.
    ///
    /// # Safety
    /// They are in the tile, and a barrier follows every warp's [`Self::write`].
    #[inline(always)]
    unsafe fn total(&self, token: u32, column: u32) -> ([f32; 2], f32) {
        let (warps, mut sums) = (thread::block_dim_x() / 32, [0.0; 3]);
        for warp in 0..StreamingTile::MAX_WARPS {
            // A warp that the launch does not have is read as its last, so that no load waits behind a branch.
            let address = |column: u32| self.address(warp.min(warps - 1), token, column);
            // SAFETY: the caller's promise.
            let ([a, b], c) =
                unsafe { (shared::ld_v2(address(column)), shared::ld_u32(address(self.shape.columns))) };
            for i in 0..3 {
                sums[i] += if warp < warps { f32::from_bits([a, b, c][i]) } else { 0.0 };
            }
        }
        ([sums[0], sums[1]], sums[2])
    }
}

/// A thread's share of the epilogue: one column of the tile, for tokens that lie evenly apart.
pub struct Finisher<'a> {
    shape: StreamingTile,
    p: &'a StreamingParams,
    column: Column<'a>,
    /// The row of weights that the column is in slot 0, if it `exists`.
    row: u32,
    exists: bool,
    first: Fetched,
}

/// What the epilogue needs from memory for one token.
#[derive(Clone, Copy)]
struct Fetched {
    residuals: [f32; 2],
    head_pair: HeadPair,
}

impl<'a> Finisher<'a> {
    /// Starts fetching what the first token needs, so that it arrives under the main loop.
    ///
    /// # Safety
    /// Launched as planned, earlier launches have ended, and the columns from `first_column` on are this CTA's.
    #[inline(always)]
    pub unsafe fn new(shape: StreamingTile, p: &'a StreamingParams, first_column: u32) -> Self {
        let column = first_column + thread::thread_idx_x() % shape.columns;
        let (row, exists) = (p.row_of(column), column < p.columns);
        // SAFETY: the caller's promise.
        let column = unsafe { Column::new(&p.output, Factors::read(&p.output, 0), [0, 0], row) };
        let first = Fetched { residuals: [0.0; 2], head_pair: HeadPair::NOWHERE };
        let finisher = Self { shape, p, column, row, exists, first };
        Self { first: finisher.fetch(thread::thread_idx_x() / shape.columns), ..finisher }
    }

    #[inline(always)]
    fn fetch(&self, token: u32) -> Fetched {
        let (p, exists) = (self.p, self.exists & (token < self.p.m));
        // SAFETY: this thread alone has this column of the token.
        unsafe {
            if p.heads.q.address != 0 {
                Fetched {
                    residuals: [0.0; 2],
                    head_pair: HeadPair::locate(&p.heads, p.run, token, self.row, exists),
                }
            } else {
                let residuals =
                    [self.column.residual(0, token, exists), self.column.residual(1, token, exists)];
                Fetched { residuals, head_pair: HeadPair::NOWHERE }
            }
        }
    }

    /// # Safety
    /// A barrier follows every warp's [`Partials::write`].
    #[inline(always)]
    pub unsafe fn store(&self, partials: &Partials) {
        let (p, thread, columns) = (self.p, thread::thread_idx_here(), self.shape.columns);
        let (mut token, mut next) = (thread / columns, self.first);
        while token < p.m {
            let (fetched, next_token) = (next, token + thread::block_dim_x() / columns);
            if next_token < p.m {
                next = self.fetch(next_token);
            }
            // SAFETY: the caller's promise, and the planner gives a tile no more tokens than it has.
            let ([first, second], sum_of_squares) = unsafe { partials.total(token, thread % columns) };
            let scale = if p.norm.weights == 0 {
                1.0
            } else {
                rsqrt(fma(sum_of_squares, p.norm.inverse_k, p.norm.eps))
            };
            let values = [0, 1].map(|result| self.column.value(result, [first * scale, second * scale]));
            // SAFETY: this thread alone has this column of the token.
            unsafe {
                if p.heads.q.address != 0 {
                    fetched.head_pair.rotate_and_store(&p.output, values);
                } else {
                    self.column.store(0, token, self.exists, values[0] + fetched.residuals[0]);
                    self.column.store(
                        1,
                        token,
                        self.exists & (results(&p.output) == 2),
                        values[1] + fetched.residuals[1],
                    );
                }
            }
            token = next_token;
        }
    }
}
