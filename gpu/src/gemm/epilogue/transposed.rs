//! The epilogue for the dequantising main loop, whose accumulators are transposed.
//!
//! A warp has 8 columns. Each lane has one of them, for some of the tokens: slot 0 in its upper row, and slot 1 in its
//! lower. So a 16-bit C passes through shared memory, and each four warps then store their 32 columns row by row.

use core::ops::Range;

use super::{Column, Epilogue, results, store_elements};
use crate::abi::gemm::{DequantizingTile, EpilogueKind};
use crate::abi::{Dtype, FloatType};
use crate::ptx::{global, shared, thread};
use crate::tile::compiler::{as_written, keep_polarity, rolled};
use crate::tile::{
    Accumulator, Array, Barrier, Exchange, InShared, Inbox, SharedMemory, Team, Warp, lane_column, lane_row,
    pack,
};

/// A warp's 8 columns of a tile.
pub struct WarpColumns<'a> {
    shape: DequantizingTile,
    epilogue: Epilogue<'a>,
    warp: Warp,
    /// Where the warps' rings of weights start. Each warp's results wait in its own.
    rings: u32,
}

/// A thread's share of the stores: one warp's 8 columns, for every 32nd token from `token` on.
struct Run {
    token: u32,
    from: u32,
    to: u64,
    /// How many rows and columns exist from there.
    rows: u32,
    columns: u32,
}

/// How a lane's accumulators for a token become an element of C.
trait Finish: Copy {
    /// Which of the column's results this is.
    fn result(self) -> u32;

    /// The element. One that is f32 is stored too, since it need not pass through shared memory.
    fn element(self, token: u32, accumulators: [f32; 2]) -> f32;
}

/// The gated SiLU, which needs nothing from memory.
impl Finish for Epilogue<'_> {
    #[inline(always)]
    fn result(self) -> u32 {
        0
    }

    #[inline(always)]
    fn element(self, _: u32, [gate, up]: [f32; 2]) -> f32 {
        self.factors.silu(gate, up)
    }
}

/// One result of any other epilogue.
#[derive(Clone, Copy)]
struct General<'a> {
    epilogue: Epilogue<'a>,
    column: Column<'a>,
    result: u32,
}

impl Finish for General<'_> {
    #[inline(always)]
    fn result(self) -> u32 {
        self.result
    }

    #[inline(always)]
    fn element(self, token: u32, accumulators: [f32; 2]) -> f32 {
        let Epilogue { output, tile, .. } = self.epilogue;
        let (row, result) = (tile.row + token, self.result);
        let (mut value, exists) = (self.column.value(result, accumulators), row < tile.row_end);
        // SAFETY: this lane alone has this element.
        unsafe {
            value += self.column.residual(result, row, exists);
            self.column.store(result, row, exists & output.c_type.is(FloatType::F32), value);
        }
        value
    }
}

impl<'a> WarpColumns<'a> {
    /// # Safety
    /// Every warp that computes makes one, numbered from 0, and all then make the same one call on it. `rings` are their
    /// rings of weights. The warp's copies and MMAs have ended, and so have earlier launches.
    #[inline(always)]
    pub unsafe fn new<S: InShared>(
        shape: DequantizingTile,
        epilogue: Epilogue<'a>,
        warp: Warp,
        rings: Array<S>,
    ) -> Self {
        assert!(S::BYTES == shape.weight_stage_bytes());
        Self { shape, epilogue, warp, rings: rings.address() }
    }

    /// Stores C.
    #[inline(always)]
    pub fn store<const N: usize>(&self, accumulator: &Accumulator<N>) {
        if keep_polarity(self.epilogue.output.kind.is(EpilogueKind::Silu)) {
            self.store_result(self.epilogue, accumulator);
        } else {
            self.for_each_result(
                #[inline(always)]
                |finish| self.store_result(finish, accumulator),
            );
        }
    }

    /// Stores the partial results of a split K, for another launch to finish.
    #[inline(always)]
    pub fn store_partial<const N: usize>(&self, accumulator: &Accumulator<N>) {
        let (epilogue, column) = (self.epilogue, self.lane_column());
        let row = epilogue.tile.row + lane_column();
        let rows =
            if column < epilogue.schedule.columns { epilogue.tile.row_end.saturating_sub(row) } else { 0 };
        let address = epilogue.partial_address(row, column);
        for group in 0..Accumulator::<N>::GROUPS {
            let slots = [accumulator.pair_bits(0, group), accumulator.pair_bits(1, group)];
            for i in 0..2 {
                let token = (8 * group + i) as u32;
                if token < rows {
                    let address = address + token as u64 * epilogue.output.partials.row_stride;
                    // SAFETY: the token and the column exist, and this lane alone has them.
                    unsafe { global::st_v2(address, [slots[0][i], slots[1][i]]) };
                }
            }
        }
    }

    /// Adds up a K that is split among the CTAs of a cluster, in their order, and stores C. Each CTA finishes some of
    /// the fragments of 16 tokens.
    ///
    /// # Safety
    /// The splits are the CTAs of this cluster, and every warp of it that computes calls this.
    #[inline(always)]
    pub unsafe fn reduce_and_store<const N: usize>(&self, accumulator: &Accumulator<N>) {
        let inbox =
            Inbox::new(&mut SharedMemory::new(self.shape.token_ring_bytes()), self.shape.pieces(), 128, 2);
        let exchange = Exchange::new(inbox, self.epilogue.schedule.splits);
        let threads = thread::block_dim_x() - 32 * self.shape.producer_warps;
        // SAFETY: the barrier ends all reads of the tokens, whose memory the inbox takes over. Each warpgroup sends its
        // own pieces, and then waits for those that its CTA owns.
        unsafe {
            Barrier::Consumers.sync(threads);
            exchange.open(self.warp, threads / 128 * N as u32);
            exchange.wait_for_cluster();
            for n in 0..N {
                exchange
                    .send(self.first_piece::<N>() + n as u32, |group| accumulator.group_bits(2 * n + group));
            }
            exchange.wait_for_partials();
        }
        if self.epilogue.output.kind.is(EpilogueKind::Silu) {
            self.store_owned_pieces::<N>(self.epilogue, &exchange);
        } else {
            self.for_each_result(
                #[inline(always)]
                |finish| self.store_owned_pieces::<N>(finish, &exchange),
            );
        }
    }

    #[inline(always)]
    fn for_each_result(&self, store: impl Fn(General<'a>)) {
        let Epilogue { output, tile, factors, .. } = self.epilogue;
        // SAFETY: launched as planned, and the tile exists.
        let column = unsafe { Column::new(output, factors, [tile.batch, tile.group], self.lane_column()) };
        for result in rolled(0..results(output)) {
            store(General { epilogue: self.epilogue, column, result });
            self.sync_warpgroup();
        }
    }

    /// Works through 64 tokens at a time, so that the stores of some overlap the arithmetic of the next.
    #[inline(always)]
    fn store_result<const N: usize>(&self, finish: impl Finish, accumulator: &Accumulator<N>) {
        let run = self.run(finish.result());
        self.warp.sync();
        for n in 0..N as u32 {
            self.stage(finish, 16 * n, &accumulator.columns::<1>(n as usize));
            if n % 4 == 3 || n == N as u32 - 1 {
                self.flush(&run, n / 4 * 2..n / 2 + 1, |_| true);
            }
        }
        self.flush_edge(&run, |_| true);
    }

    #[inline(always)]
    fn store_owned_pieces<const N: usize>(&self, finish: impl Finish, exchange: &Exchange) {
        let (first, splits, run) =
            (self.first_piece::<N>(), self.epilogue.schedule.splits.get(), self.run(finish.result()));
        let mut piece = exchange.next_owned(first);
        while piece < first + as_written(N as u32) {
            let mut sum = Accumulator::<1>::ZERO;
            for split in 0..splits {
                for group in 0..2 {
                    // SAFETY: this thread sent the piece, this CTA owns it, and the partial results have arrived.
                    sum.add_group_bits(group, unsafe { exchange.partial(piece, split, group as u32) });
                }
            }
            self.stage(finish, 16 * (piece - first), &sum);
            piece += splits;
        }
        self.flush(&run, 0..N.div_ceil(2) as u32, |n| exchange.owns(first + n));
        self.flush_edge(&run, |n| exchange.owns(first + n));
    }

    /// Puts the results for the 16 tokens from `first_token` on in shared memory.
    #[inline(always)]
    fn stage(&self, finish: impl Finish, first_token: u32, accumulator: &Accumulator<1>) {
        let (first_token, c_type) = (first_token + lane_column(), self.epilogue.output.c_type);
        let address = self.staged(self.warp.index(), first_token) + 2 * lane_row();
        for group in 0..2 {
            let (slots, down) = ([accumulator.pair(0, group), accumulator.pair(1, group)], 8 * group as u32);
            let element =
                #[inline(always)]
                |i: usize| finish.element(first_token + down + i as u32, [slots[0][i], slots[1][i]]);
            let pair = pack(
                if c_type.is(FloatType::F16) { Dtype::F16 } else { Dtype::Bf16 },
                element(0),
                element(1),
            );
            // SAFETY: the places are this lane's, and a barrier has ended the reads of what was there.
            unsafe {
                shared::st_u16(address + 16 * down, pair);
                shared::st_u16(address + 16 * down + 16, pair >> 16);
            }
        }
    }

    /// Stores the tokens `32 * i` of an aligned and whole run, for each `i` of `steps`, as far as their fragment
    /// `was_staged`.
    #[inline(always)]
    fn flush(&self, run: &Run, steps: Range<u32>, was_staged: impl Fn(u32) -> bool) {
        self.sync_warpgroup();
        for i in steps {
            let stores = self.is_whole(run) & (32 * i < run.rows) & was_staged(2 * i + run.token / 16);
            let to = run.to + 32 * i as u64 * self.epilogue.output.c.row_stride;
            // SAFETY: the barrier follows the staging, and the 8 columns of that row are this thread's.
            unsafe { global::st_v4_if(to, shared::ld_v4(run.from + 512 * i), stores) };
        }
    }

    /// Stores any other run, after the last [`Self::flush`].
    #[inline(always)]
    fn flush_edge(&self, run: &Run, was_staged: impl Fn(u32) -> bool) {
        let mut down = 0;
        while !self.is_whole(run) & (down < run.rows) {
            if was_staged((run.token + down) / 16) {
                let to = run.to + down as u64 * self.epilogue.output.c.row_stride;
                // SAFETY: as in `flush`.
                unsafe { store_elements(to, run.columns, shared::ld_v4(run.from + 16 * down)) };
            }
            down += 32;
        }
    }

    /// This thread's run. It has no rows if C is f32.
    #[inline(always)]
    fn run(&self, result: u32) -> Run {
        let (Epilogue { output, tile, .. }, thread) = (self.epilogue, thread::thread_idx_here() % 128);
        let (writer, token) = (self.warp.index() / 4 * 4 + thread % 4, thread / 4);
        let column = tile.column + result * output.slot_distance + writer * DequantizingTile::WARP_COLUMNS;
        let rows = if output.c_type.is(FloatType::F32) {
            0
        } else {
            (tile.row_end - tile.row).min(self.shape.tokens)
        };
        Run {
            token,
            from: self.staged(writer, token),
            to: global::base(output.c.row(tile.batch, tile.row + token) + 2 * column as u64),
            rows: rows.saturating_sub(token),
            columns: output.n.saturating_sub(column),
        }
    }

    /// Whether the run can be stored 16 bytes at a time.
    #[inline(always)]
    fn is_whole(&self, run: &Run) -> bool {
        (run.columns >= 8) & (self.epilogue.output.c.alignment() == 16)
    }

    /// Where a warp's 8 results for a token wait. Neighbouring warps are offset, to keep them in different banks.
    #[inline(always)]
    fn staged(&self, warp: u32, token: u32) -> u32 {
        self.rings + warp * self.shape.weight_ring_bytes() + warp % 4 * 32 + 16 * token
    }

    /// The column that this lane has.
    #[inline(always)]
    fn lane_column(&self) -> u32 {
        self.epilogue.tile.column + self.warp.index() * DequantizingTile::WARP_COLUMNS + lane_row()
    }

    #[inline(always)]
    fn first_piece<const N: usize>(&self) -> u32 {
        self.warp.index() / 4 * N as u32
    }

    #[inline(always)]
    fn sync_warpgroup(&self) {
        // SAFETY: all four warps make the same calls.
        unsafe { Barrier::Warpgroup(self.warp.index() / 4).sync(128) }
    }
}
