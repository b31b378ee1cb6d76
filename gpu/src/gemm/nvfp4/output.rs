//! From a warp's sums to its 8 columns of C.
//!
//! A lane has one column, for some of the tokens. So C passes through shared memory, and each four warps then store
//! their 32 columns together, row by row.

use crate::abi::Dtype;
use crate::abi::gemm::{Nvfp4Params, Nvfp4Tile};
use crate::gemm::epilogue::{self, Gate};
use crate::gemm::schedule::Tile;
use crate::old_tile::{Exchange, Sums, pack, quad_column, quad_row};
use crate::ptx::warp::sync_warp;
use crate::ptx::{global, math, shared, thread};

/// A warp's way out. Its methods need a kernel that was launched as planned, this block's tile, and that the
/// warp's copies and products have ended.
pub struct Outlet<'a> {
    pub shape: Nvfp4Tile,
    pub p: &'a Nvfp4Params,
    pub tile: &'a Tile,
    pub warp: u32,
    pub function: Gate,
}

/// Eight columns of C, from one token on.
struct Run {
    token: u32,
    from: u32,
    to: u64,
    /// How many rows and columns exist from there.
    rows: u32,
    columns: u32,
}

/// The token, less [`quad_column`], and the gate and the up of this lane's element `i`.
#[inline(always)]
fn element<const N: usize>(sums: &Sums<N>, i: usize) -> (u32, f32, f32) {
    let (block, at) = (&sums.0[i / 4], i / 2 % 2 * 4 + i % 2);
    ((i / 2 * 8 + i % 2) as u32, block[at], block[at + 2])
}

impl Outlet<'_> {
    /// Puts the 16 tokens from `first_token` on in shared memory.
    ///
    /// # Safety
    /// As [`Outlet`], after a warp barrier that ended the reads of its weights.
    #[inline(always)]
    unsafe fn put(&self, first_token: u32, sums: &Sums<1>) {
        let corner = 16 * (first_token + quad_column()) + 2 * quad_row();
        let address = shared::base() + self.shape.output_offset(self.warp) + corner;
        for i in 0..2 {
            let [(token, gate, up), (_, next_gate, next_up)] =
                [element(sums, 2 * i), element(sums, 2 * i + 1)];
            let values = [self.function.apply(gate, up), self.function.apply(next_gate, next_up)];
            let pair = pack(Dtype::from_code(self.p.output.dtype), values[0], values[1]);
            shared::st_u16(address + 16 * token, pair);
            shared::st_u16(address + 16 * token + 16, pair >> 16);
        }
    }

    /// This thread's share of its four warps' columns: one warp's, for every 32nd token.
    #[inline(always)]
    fn run(&self) -> Run {
        let (tile, thread) = (self.tile, thread::thread_idx_here() % 128);
        let (writer, token) = (self.warp / 4 * 4 + thread % 4, thread / 4);
        let column = tile.column + writer * Nvfp4Tile::WARP_COLUMNS;
        Run {
            token,
            from: shared::base() + self.shape.output_offset(writer) + 16 * token,
            to: global::base(self.p.output.c.row(tile.batch, tile.row + token) + 2 * column as u64),
            rows: (tile.row_end - tile.row).min(self.shape.tokens).saturating_sub(token),
            columns: self.p.schedule.n.saturating_sub(column),
        }
    }

    /// Whether the run can be stored 16 bytes at a time.
    #[inline(always)]
    fn is_whole(&self, run: &Run) -> bool {
        (run.columns >= 8) & (self.p.output.c.alignment() == 16)
    }

    /// Stores tokens `32 * first..32 * end` of a whole run, as far as their block of 16 `was_put`.
    ///
    /// # Safety
    /// As [`Outlet`]. Collective over four warps.
    #[inline(always)]
    unsafe fn flush(&self, run: &Run, [first, end]: [u32; 2], was_put: impl Fn(u32) -> bool) {
        thread::bar_sync(2 + self.warp / 4, 128);
        for i in first..end {
            let stores = self.is_whole(run) & (32 * i < run.rows) & was_put(2 * i + run.token / 16);
            let chunk = shared::ld_v4(run.from + 512 * i);
            global::st_v4_if(run.to + 32 * i as u64 * self.p.output.c.row_stride, chunk, stores);
        }
    }

    /// Stores any other run.
    ///
    /// # Safety
    /// As [`Outlet`], after the last [`Self::flush`].
    #[inline(always)]
    unsafe fn flush_edge(&self, run: &Run, was_put: impl Fn(u32) -> bool) {
        let mut down = 0;
        while !self.is_whole(run) & (down < run.rows) {
            if was_put((run.token + down) / 16) {
                let (to, chunk) =
                    (run.to + down as u64 * self.p.output.c.row_stride, shared::ld_v4(run.from + 16 * down));
                epilogue::store_elements(to, run.columns, chunk);
            }
            down += 32;
        }
    }

    /// Stores C, 64 tokens at a time, so that the stores of some overlap the gate of the next.
    ///
    /// # Safety
    /// As [`Outlet`]. Collective over four warps.
    #[inline(always)]
    pub unsafe fn store<const N: usize>(&self, sums: &Sums<N>) {
        let run = self.run();
        sync_warp();
        for block in 0..N as u32 {
            self.put(16 * block, &sums.columns::<1>(block as usize));
            if block % 4 == 3 || block == N as u32 - 1 {
                self.flush(&run, [block / 4 * 2, block / 2 + 1], |_| true);
            }
        }
        self.flush_edge(&run, |_| true);
    }

    /// Stores a part of a split sum, for another launch to finish.
    ///
    /// # Safety
    /// As [`Outlet`], with K split.
    #[inline(always)]
    pub unsafe fn store_partial<const N: usize>(&self, sums: &Sums<N>) {
        let (p, tile) = (self.p, self.tile);
        let row = tile.row + quad_column();
        let column = tile.column + self.warp * Nvfp4Tile::WARP_COLUMNS + quad_row();
        let rows = if column < p.schedule.n { tile.row_end.saturating_sub(row) } else { 0 };
        let address = epilogue::partial_address(&p.output, &p.schedule, tile, row, column);
        for i in 0..4 * N {
            let (token, gate, up) = element(sums, i);
            if token < rows {
                let address = address + token as u64 * p.output.partials.row_stride;
                global::st_v2(address, [gate.to_bits(), up.to_bits()]);
            }
        }
    }

    /// Adds up a sum that is split among the blocks of a cluster, in order, and stores C.
    ///
    /// # Safety
    /// As [`Outlet`], with K split. Collective over the cluster's warps that compute.
    #[inline(always)]
    pub unsafe fn add_parts<const N: usize>(&self, sums: &Sums<N>) {
        let (splits, first) = (self.p.schedule.splits, self.warp / 4 * N as u32);
        let exchange = Exchange::new(shared::base(), splits, 128, 2);
        let threads = thread::block_dim_x() - 32 * self.shape.producers;
        thread::bar_sync(1, threads);
        exchange.open(threads / 128 * N as u32, self.warp);
        exchange.await_blocks();
        for n in 0..N {
            exchange.send(first + n as u32, |index| sums.vector(2 * n + index));
        }
        let run = self.run();
        exchange.await_parts();
        let mut piece = exchange.next_owned(first);
        while piece < first + math::opaque(N as u32) {
            let mut whole = Sums::<1>::ZERO;
            for block in 0..splits.get() {
                let parts = [exchange.part(piece, block, 0), exchange.part(piece, block, 1)];
                for i in 0..8 {
                    whole.0[0][i] += f32::from_bits(parts[i / 4][i % 4]);
                }
            }
            self.put(16 * (piece - first), &whole);
            piece += splits.get();
        }
        self.flush(&run, [0, N.div_ceil(2) as u32], |block| exchange.owns(first + block));
        self.flush_edge(&run, |block| exchange.owns(first + block));
    }
}
