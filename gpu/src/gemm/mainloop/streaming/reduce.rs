//! The end of a tile in the streaming kernels: the segments' partial results are added up in their order, and go through
//! the epilogue.

use crate::abi::gemm::{StreamingLayout, StreamingParams, StreamingTile};
use crate::gemm::epilogue::{Column, Factors, HeadPair, results};
use crate::ptx::shared;
use crate::tile::compiler::{as_written, select};
use crate::tile::{Accumulator, SharedMemory, Warp, lane_column, lane_row};

/// Segments whose partial results are loaded together, so that the loads do not wait for each other.
const SEGMENTS_AT_ONCE: u32 = 4;

/// For each segment and token, a pair of f32 for each column. In the staged kernel, the token's sum of squares follows.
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
        let row = segment * self.layout.partial_tokens(self.tile) + token;
        self.address + row * self.layout.partial_row_bytes() + 8 * column
    }

    /// Writes a warp's accumulator, which has `G` groups of 8 tokens.
    ///
    /// # Safety
    /// This warp alone has that fragment of the tile and that segment, and barriers order every read before or after this.
    #[inline(always)]
    pub unsafe fn write<const W: usize, const G: usize>(
        &self,
        [fragment, segment]: [u32; 2],
        accumulator: &Accumulator<W>,
    ) {
        for group in 0..G {
            let slots = [accumulator.pair_bits(0, group), accumulator.pair_bits(1, group)];
            for i in 0..2 {
                let token = 8 * group as u32 + lane_column() + i as u32;
                if token < self.layout.partial_tokens(self.tile) {
                    let address = self.address(segment, token, 8 * fragment + lane_row());
                    // SAFETY: each pair is this lane's alone.
                    unsafe { shared::st_v2(address, [slots[0][i], slots[1][i]]) };
                }
            }
        }
    }

    /// Writes a warp's sums of squares, for the groups of tokens whose bits are set.
    ///
    /// # Safety
    /// This warp alone has those groups of that segment, and barriers order every read before or after this.
    #[inline(always)]
    pub unsafe fn write_squares<const G: usize>(
        &self,
        warp: Warp,
        segment: u32,
        sums: [f32; G],
        own_groups: u32,
    ) {
        for group in 0..G {
            let (token, sum) = (8 * group as u32 + lane_row(), warp.sum::<4>(sums[group]));
            if own_groups >> group & 1 != 0 {
                let address = self.address(segment, token, self.layout.tile_columns()) + 2 * lane_column();
                // SAFETY: the four lanes of a token store the same sum in separate words.
                unsafe { shared::st_u32(address, sum.to_bits()) };
            }
        }
    }

    /// [`Self::total`], and the token's sum of squares.
    ///
    /// # Safety
    /// As [`Self::total`], and the barrier follows [`Self::write_squares`] too.
    #[inline(always)]
    pub unsafe fn total_with_squares(&self, token: u32, column: u32) -> ([f32; 2], f32) {
        let mut sums = [0.0; 3];
        for segment in 0..self.layout.segments {
            let address = |column: u32| self.address(segment, token, column);
            // SAFETY: the caller's promise.
            let ([a, b], c) = unsafe {
                (shared::ld_v2(address(column)), shared::ld_u32(address(self.layout.tile_columns())))
            };
            for i in 0..3 {
                sums[i] += f32::from_bits([a, b, c][i]);
            }
        }
        ([sums[0], sums[1]], sums[2])
    }

    /// Both slots' accumulators for a token and a column.
    ///
    /// # Safety
    /// They are in the tile, and a barrier follows every warp's [`Self::write`].
    #[inline(always)]
    pub unsafe fn total(&self, token: u32, column: u32) -> [f32; 2] {
        let (mut sums, mut first) = ([0.0; 2], 0);
        while first < self.layout.segments {
            for i in 0..SEGMENTS_AT_ONCE {
                let exists = first + i < self.layout.segments;
                // SAFETY: the caller's promise.
                let pair =
                    unsafe { shared::ld_v2(self.address(if exists { first + i } else { 0 }, token, column)) };
                for slot in 0..2 {
                    sums[slot] += f32::from_bits(select(exists, pair[slot], 0));
                }
            }
            first += SEGMENTS_AT_ONCE;
        }
        sums
    }
}

/// A thread's share of a tile's epilogue: one column, for tokens that lie evenly apart.
pub struct Finisher<'a> {
    p: &'a StreamingParams,
    epilogue: Column<'a>,
    /// The column within the tile, and where in C its first result goes.
    column: u32,
    c_column: u32,
    /// Past the last token if the thread has no share.
    first_token: u32,
    first: Fetched,
}

/// What the epilogue needs from memory for one token.
#[derive(Clone, Copy)]
struct Fetched {
    residuals: [u32; 2],
    head_pair: HeadPair,
}

impl<'a> Finisher<'a> {
    /// Starts fetching what the first token needs, so that it arrives under the main loop.
    ///
    /// # Safety
    /// Launched as planned, earlier launches have ended, and `tile` is this CTA's. The threads that finish it each have
    /// their own `index`, counted from 0.
    #[inline(always)]
    pub unsafe fn new(p: &'a StreamingParams, factors: Factors, tile: u32, index: u32) -> Self {
        let (first_token, column) = p.tile_columns.split(index);
        let in_layer = tile * p.tile_columns.get() + column;
        let has_share = (in_layer < p.columns) & (first_token < p.token_step);
        let first_token = if has_share { first_token } else { p.layout.tokens };
        let c_column = in_layer + p.output_run.quotient(in_layer) * p.output_run.get();
        // SAFETY: the caller's promise.
        let epilogue = unsafe { Column::new(&p.output, factors, [0, 0], c_column) };
        let first = Fetched { residuals: [0; 2], head_pair: HeadPair::NOWHERE };
        let finisher = Self { p, epilogue, column, c_column, first_token, first };
        Self { first: finisher.fetch(first_token), ..finisher }
    }

    #[inline(always)]
    fn fetch(&self, token: u32) -> Fetched {
        let (p, exists) = (self.p, token < self.p.layout.tokens);
        // SAFETY: this thread alone has this column of the token.
        unsafe {
            if p.heads.q.address != 0 {
                let head_pair = HeadPair::locate(&p.heads, p.output_run, token, self.c_column, exists);
                Fetched { residuals: [0; 2], head_pair }
            } else {
                let residuals = [
                    self.epilogue.stored_residual(0, token, exists),
                    self.epilogue.stored_residual(1, token, exists),
                ];
                Fetched { residuals, head_pair: HeadPair::NOWHERE }
            }
        }
    }

    /// Stores the results. It calls `wait` once, and then `totals(token, column)` for tokens and columns of the tile. That
    /// gives both slots' accumulators, and the norm's factor for them.
    ///
    /// # Safety
    /// The whole warp calls it.
    #[inline(always)]
    pub unsafe fn store(&self, wait: impl Fn(), totals: impl Fn(u32, u32) -> ([f32; 2], f32)) {
        let (p, mut next, mut done) = (self.p, self.first, 0);
        while done < p.layout.tokens {
            let (fetched, token) = (next, self.first_token + done);
            if done + p.token_step < p.layout.tokens {
                next = self.fetch(token + p.token_step);
            }
            // The wait is inside the loop so that whatever the compilers hoist out of the loop runs before it.
            if as_written(done) == 0 {
                wait();
            }
            if token < p.layout.tokens {
                let ([first, second], factor) = totals(token, self.column);
                // SAFETY: the token is in this thread's share.
                unsafe { self.store_token(token, [first * factor, second * factor], fetched) };
            }
            done += p.token_step;
        }
    }

    /// # Safety
    /// The token is in this thread's share, and `fetched` is its own.
    #[inline(always)]
    unsafe fn store_token(&self, token: u32, accumulators: [f32; 2], fetched: Fetched) {
        let (p, epilogue) = (self.p, &self.epilogue);
        let values = [epilogue.value(0, accumulators), epilogue.value(1, accumulators)];
        // SAFETY: this thread alone has this column of the token.
        unsafe {
            if p.heads.q.address != 0 {
                fetched.head_pair.rotate_and_store(&p.output, values);
            } else {
                epilogue.store(0, token, true, values[0] + epilogue.widen_residual(fetched.residuals[0]));
                epilogue.store(
                    1,
                    token,
                    results(&p.output) == 2,
                    values[1] + epilogue.widen_residual(fetched.residuals[1]),
                );
            }
        }
    }
}
