//! The 16-bit dual GEMM on `mma.sync`: for every card from Ampere on, and for layouts that TMA cannot take.

use super::epilogue::{self, Gate};
use super::schedule::{self, Tiles};
use crate::abi::gemm::{MmaParams, MmaTile, STEP};
use crate::abi::swizzle::PANEL_ROW_BYTES;
use crate::old_tile::load::RowLoader;
use crate::old_tile::{Element, SharedTile, Sums, warp};
use crate::ptx::param::ParamAddress;
use crate::ptx::{cp_async, math, shared, thread};

/// A warp's operands for 16 elements of K.
#[derive(Clone, Copy)]
struct Blocks<const M: usize, const N: usize> {
    a: [[u32; 4]; M],
    weights: [[[u32; 4]; N]; 2],
}

impl<const M: usize, const N: usize> Blocks<M, N> {
    /// Block `k` of the stage at `stage`, for the warp at (`row`, `column`) of the tile.
    ///
    /// # Safety
    /// Collective over the warp, and the stage is loaded.
    #[inline(always)]
    unsafe fn load<T: Element>(shape: MmaTile, stage: u32, [row, column]: [u32; 2], k: usize) -> Self {
        let mut blocks = Self { a: [[0; 4]; M], weights: [[[0; 4]; N]; 2] };
        for m in 0..M {
            blocks.a[m] = SharedTile::<T, M, 4>::at(stage + row * PANEL_ROW_BYTES).left_block(m, k);
        }
        for half in 0..2 {
            let first = shape.rows + half as u32 * shape.columns + column;
            for n in 0..N {
                blocks.weights[half][n] =
                    SharedTile::<T, N, 4>::at(stage + first * PANEL_ROW_BYTES).right_block(n, k);
            }
        }
        blocks
    }
}

/// The kernel: a tile for each block, and `M` x `N` blocks of it for each warp. `AHEAD` stages may still be
/// loading when one is needed.
///
/// # Safety
/// Launched as planned. A stage is refilled only after the barrier that follows its last read, and is read
/// only after the barrier that follows the wait for its copies.
#[inline(always)]
pub unsafe fn run<T: Element, const M: usize, const N: usize, const AHEAD: usize>(
    shape: MmaTile,
    p: &MmaParams,
    _: ParamAddress,
) {
    schedule::report_bad_offsets(&p.schedule);
    let Some(tile) = Tiles::new(&p.schedule).get(thread::block_idx_x()) else { return };
    let (thread, threads) = (thread::thread_idx_x(), shape.bounds().threads);
    let bytes = [2 * STEP * tile.first_step, 2 * p.schedule.k.min(STEP * (tile.first_step + tile.steps))];
    let mut a = RowLoader::new(&p.a, tile.batch, [tile.row, tile.row_end], bytes, thread);
    let mut gate = RowLoader::new(&p.gate, tile.group, [tile.column, p.schedule.n], bytes, thread);
    let mut up = RowLoader::new(&p.up, tile.group, [tile.column, p.schedule.n], bytes, thread);
    let mut loaded = 0;
    let mut refill = #[inline(always)]
    |stage: u32| {
        a.step(loaded, stage, shape.rows, threads, false);
        gate.step(loaded, stage + shape.rows * PANEL_ROW_BYTES, shape.columns, threads, false);
        up.step(
            loaded,
            stage + (shape.rows + shape.columns) * PANEL_ROW_BYTES,
            shape.columns,
            threads,
            false,
        );
        cp_async::commit_group();
        loaded += 1;
    };
    let address = |stage: u32| shared::base() + stage * shape.stage_bytes();
    for stage in 0..math::opaque(shape.stages - 1) {
        refill(address(stage));
    }

    let (warp, across) = (warp::index(), shape.columns / shape.warp_columns);
    let place = [warp / across * shape.warp_rows, warp % across * shape.warp_columns];
    let mut sums = [[Sums::<N>::ZERO; 2]; M];
    let (mut reading, mut free) = (0, shape.stages - 1);
    cp_async::wait_group::<AHEAD>();
    thread::sync_threads();
    let mut next = Blocks::<M, N>::load::<T>(shape, address(reading), place, 0);
    for _ in 0..tile.steps {
        // Operands are loaded one block ahead of their use, across stages too.
        for k in 0..4 {
            let blocks = next;
            if k == 3 {
                cp_async::wait_group::<AHEAD>();
                thread::sync_threads();
                (reading, free) = (if reading + 1 == shape.stages { 0 } else { reading + 1 }, reading);
            }
            next = Blocks::load::<T>(shape, address(reading), place, (k + 1) % 4);
            for m in 0..M {
                for half in 0..2 {
                    for n in 0..N {
                        warp::mma::<T>(&mut sums[m][half].0[n], blocks.a[m], blocks.weights[half][n]);
                    }
                }
            }
            if k == 0 {
                refill(address(free));
            }
        }
    }
    cp_async::wait_group::<0>();

    let function = Gate::new(&p.output, tile.group);
    for m in 0..M {
        let (row, column, [gate, up]) =
            (tile.row + place[0] + 16 * m as u32, tile.column + place[1], sums[m]);
        if p.schedule.splits.get() > 1 {
            epilogue::store_partial(&p.output, &p.schedule, &tile, [row, column], &gate, &up);
        } else {
            epilogue::store(
                &p.output,
                p.schedule.n,
                &tile,
                row,
                column,
                function.apply_all(&p.output, gate, &up),
            );
        }
    }
}
