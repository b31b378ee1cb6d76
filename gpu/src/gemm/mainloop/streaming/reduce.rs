//! The end of a tile in the streaming kernel: the segments' partial results are added up in their order, and go through
//! the epilogue.

use crate::abi::gemm::{StreamingLayout, StreamingParams, StreamingTile};
use crate::gemm::epilogue::{Column, Factors, HeadPair, results};
use crate::ptx::math::{fma, rsqrt};
use crate::ptx::{shared, thread};
use crate::tile::{Accumulator, SharedMemory, Warp, lane_column, lane_row};

/// For each segment and token, a pair of f32 for each column, and then the token's sum of squares.
pub struct Partials {
    tile: StreamingTile,
    layout: StreamingLayout,
    address: u32,
}

impl Partials {
    #[inline(always)]
    pub fn new(tile: StreamingTile, layout: StreamingLayout, memory: &mut SharedMemory) -> Self {
        Self { tile, layout, address: memory.bytes(layout.partial_bytes(tile), 16) }
    }

    #[inline(always)]
    fn address(&self, segment: u32, token: u32, column: u32) -> u32 {
        self.address + (segment * self.tile.tokens + token) * self.layout.partial_row_bytes() + 8 * column
    }

    /// Writes a warp's accumulator, and its sums of squares for the groups of tokens whose bits are set.
    ///
    /// # Safety
    /// This warp alone has that fragment and segment, and barriers order every read before or after this.
    #[inline(always)]
    pub unsafe fn write<const W: usize, const G: usize>(
        &self,
        warp: Warp,
        [fragment, segment]: [u32; 2],
        accumulator: &Accumulator<W>,
        (sums_of_squares, own_groups): ([f32; G], u32),
    ) {
        for group in 0..G {
            let (first, sum_of_squares) = (8 * group as u32, warp.sum::<4>(sums_of_squares[group]));
            let slots = [accumulator.pair_bits(0, group), accumulator.pair_bits(1, group)];
            // SAFETY: each pair is this lane's alone. The four lanes of a token store the same sum in separate words.
            unsafe {
                for i in 0..2 {
                    let address =
                        self.address(segment, first + lane_column() + i as u32, 8 * fragment + lane_row());
                    shared::st_v2(address, [slots[0][i], slots[1][i]]);
                }
                if own_groups >> group & 1 != 0 {
                    let address =
                        self.address(segment, first + lane_row(), self.layout.columns()) + 2 * lane_column();
                    shared::st_u32(address, sum_of_squares.to_bits());
                }
            }
        }
    }

    /// Both slots' accumulators for a token and a column, and the token's sum of squares.
    ///
    /// # Safety
    /// They are in the tile, and a barrier follows every warp's [`Self::write`].
    #[inline(always)]
    unsafe fn total(&self, token: u32, column: u32) -> ([f32; 2], f32) {
        let mut sums = [0.0; 3];
        for segment in 0..self.layout.segments {
            let address = |column: u32| self.address(segment, token, column);
            // SAFETY: the caller's promise.
            let ([a, b], c) =
                unsafe { (shared::ld_v2(address(column)), shared::ld_u32(address(self.layout.columns()))) };
            for i in 0..3 {
                sums[i] += f32::from_bits([a, b, c][i]);
            }
        }
        ([sums[0], sums[1]], sums[2])
    }
}

/// A consumer thread's share of a tile's epilogue: one column, for tokens that lie evenly apart.
pub struct Finisher<'a> {
    p: &'a StreamingParams,
    epilogue: Column<'a>,
    /// The column within the tile, and where in C its first result goes, if it `exists`.
    column: u32,
    c_column: u32,
    exists: bool,
    first_token: u32,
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
    /// Launched as planned, earlier launches have ended, and `tile` is this CTA's.
    #[inline(always)]
    pub unsafe fn new(p: &'a StreamingParams, factors: Factors, tile: u32) -> Self {
        let (first_token, _) = p.fragments.split(thread::thread_idx_x() / 8);
        let column = thread::thread_idx_x() - first_token * p.layout.columns();
        let in_layer = tile * p.layout.columns() + column;
        let c_column = in_layer + p.output_run.quotient(in_layer) * p.output_run.get();
        // SAFETY: the caller's promise.
        let epilogue = unsafe { Column::new(&p.output, factors, [0, 0], c_column) };
        let first = Fetched { residuals: [0.0; 2], head_pair: HeadPair::NOWHERE };
        let finisher =
            Self { p, epilogue, column, c_column, exists: in_layer < p.columns, first_token, first };
        Self { first: finisher.fetch(first_token), ..finisher }
    }

    #[inline(always)]
    fn fetch(&self, token: u32) -> Fetched {
        let (p, exists) = (self.p, self.exists & (token < self.p.layout.tokens));
        // SAFETY: this thread alone has this column of the token.
        unsafe {
            if p.heads.q.address != 0 {
                let head_pair = HeadPair::locate(&p.heads, p.output_run, token, self.c_column, exists);
                Fetched { residuals: [0.0; 2], head_pair }
            } else {
                let residuals =
                    [self.epilogue.residual(0, token, exists), self.epilogue.residual(1, token, exists)];
                Fetched { residuals, head_pair: HeadPair::NOWHERE }
            }
        }
    }

    /// Stores the results. If the kernel `normalizes`, each token's are first divided by its RMS.
    ///
    /// # Safety
    /// A barrier follows every warp's [`Partials::write`].
    #[inline(always)]
    pub unsafe fn store(&self, partials: &Partials, normalizes: bool) {
        let (p, epilogue) = (self.p, &self.epilogue);
        let (mut token, mut next) = (self.first_token, self.first);
        while token < p.layout.tokens {
            let (fetched, next_token) = (next, token + 4 * p.layout.segments);
            if next_token < p.layout.tokens {
                next = self.fetch(next_token);
            }
            // SAFETY: the caller's promise.
            let ([first, second], sum_of_squares) = unsafe { partials.total(token, self.column) };
            let scale =
                if normalizes { rsqrt(fma(sum_of_squares, p.norm.inverse_k, p.norm.eps)) } else { 1.0 };
            let accumulators = [first * scale, second * scale];
            let values = [epilogue.value(0, accumulators), epilogue.value(1, accumulators)];
            // SAFETY: this thread alone has this column of the token.
            unsafe {
                if p.heads.q.address != 0 {
                    fetched.head_pair.rotate_and_store(&p.output, values);
                } else {
                    epilogue.store(0, token, self.exists, values[0] + fetched.residuals[0]);
                    epilogue.store(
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
