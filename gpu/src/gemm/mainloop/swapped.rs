//! The 16-bit gated GEMM on Hopper with its operands swapped, for row counts that lie between the other tiles'.
//!
//! It computes `W Aᵀ`, so the rows of A, here called *tokens*, lie along wgmma's N. That goes in steps of 16 rather
//! than 64. The producer and the ring are those of [`wgmma`](super::wgmma). Each consumer warpgroup has 64 columns of
//! both slots, and there is a main loop for each number of tokens that a tile can have.

use super::wgmma::{Kernel, Stage, run_with};
use crate::abi::gemm::{Schedule, WgmmaParams, WgmmaTile};
use crate::gemm::epilogue::{Epilogue, SwappedColumns};
use crate::gemm::schedule::{Tile, Tiles};
use crate::ptx::param::ParamAddress;
use crate::tile::compiler::keep_polarity;
use crate::tile::{Accumulator, Consumer, Float16, Team, Warp, Warpgroup, Width};

/// The fragments of tokens that a stage has room for, of a tile's columns, and of both slots.
const M: usize = 12;
const N: usize = 8;
const BOTH: usize = 2 * N;

/// The kernel.
///
/// # Safety
/// Launched as planned: A has at least a tile's rows, and a wave holds whole columns of tiles.
#[inline(always)]
pub unsafe fn run<T: Float16>(shape: WgmmaTile, p: &WgmmaParams, maps: ParamAddress) {
    assert!(shape.rows == 16 * M as u32 && shape.columns == 16 * N as u32);
    let consume = #[inline(always)]
    |kernel: &Kernel<T, M, N, BOTH>, warp: Warp, tiles: Tiles| {
        // SAFETY: the producer walks the same tiles, so it fills every stage that is waited for, and `multiply` releases
        // a stage only after its MMA has ended.
        let (warpgroup, mut ring) = unsafe { (Warpgroup::of(warp), kernel.ring.consumer(warp)) };
        let mut wave = 0;
        for tile in tiles {
            let tile = evened(&p.schedule, tile, &mut wave);
            let (ring, columns) = (&mut ring, columns_of(kernel, &tile, warp));
            // Comparisons that LLVM could see through would become a jump table, which ptxas takes to be divergent.
            let has_rows = |rows: u32| keep_polarity((tile.row_end - tile.row).next_multiple_of(16) == rows);
            match () {
                _ if has_rows(80) => columns.store::<T, 5>(&multiply(warpgroup, ring, tile.k_tiles)),
                _ if has_rows(96) => columns.store::<T, 6>(&multiply(warpgroup, ring, tile.k_tiles)),
                _ if has_rows(112) => columns.store::<T, 7>(&multiply(warpgroup, ring, tile.k_tiles)),
                _ if has_rows(128) => columns.store::<T, 8>(&multiply(warpgroup, ring, tile.k_tiles)),
                _ if has_rows(144) => columns.store::<T, 9>(&multiply(warpgroup, ring, tile.k_tiles)),
                _ if has_rows(160) => columns.store::<T, 10>(&multiply(warpgroup, ring, tile.k_tiles)),
                _ if has_rows(176) => columns.store::<T, 11>(&multiply(warpgroup, ring, tile.k_tiles)),
                _ if has_rows(192) => columns.store::<T, 12>(&multiply(warpgroup, ring, tile.k_tiles)),
                _ => unreachable!(),
            }
            warp.sync();
        }
    };
    // SAFETY: the caller's promise.
    unsafe { run_with(shape, p, maps, consume) }
}

/// The tile that a CTA takes in place of the schedule's, in its wave number `wave`. That is then counted on.
///
/// The rows are divided evenly, in fragments of 16, so some tiles are a fragment shorter than the schedule's. The last is
/// not. Each wave rotates the tiles of a column by one, which gives every CTA its share of the short ones.
#[inline(always)]
pub(super) fn evened(schedule: &Schedule, tile: Tile, wave: &mut u32) -> Tile {
    // There is one band.
    let (row_tiles, fragments) = (schedule.band, schedule.m.div_ceil(16));
    let index = row_tiles.split(schedule.tile_rows.quotient(tile.row) + *wave).1;
    *wave += 1;
    let first_row = |index: u32| 16 * row_tiles.quotient(index * fragments);
    Tile { row: first_row(index), row_end: first_row(index + 1).min(schedule.m), ..tile }
}

#[inline(always)]
fn columns_of<'a, T: Float16>(
    kernel: &Kernel<'a, T, M, N, BOTH>,
    tile: &'a Tile,
    warp: Warp,
) -> SwappedColumns<'a> {
    // SAFETY: launched as planned, the tile is this CTA's, and no other warp has these 16 columns of it.
    unsafe {
        let epilogue = Epilogue::new(&kernel.p.output, &kernel.p.schedule, tile);
        SwappedColumns::new(epilogue, warp, kernel.first_loaded_row(tile), 16 * warp.index())
    }
}

/// The main loop: `W Aᵀ` for a warpgroup's columns of each slot, and `16 * TOKENS` tokens. There is at least one K tile.
#[inline(always)]
fn multiply<T: Float16, const TOKENS: usize>(
    warpgroup: Warpgroup,
    ring: &mut Consumer<Stage<T, M, BOTH>>,
    k_tiles: u32,
) -> [Accumulator<TOKENS>; 2]
where
    [[f32; 8]; TOKENS]: Width,
{
    let (mut accumulators, first) = (warpgroup.hand_over([Accumulator::ZERO; 2]), 64 * warpgroup.index());
    // SAFETY: this first value is replaced before it is read, and is not released.
    let (mut stage, mut done) = (unsafe { ring.peek() }, 0);
    // The first K tile is not taken out of the loop, because LLVM would then copy accumulators that are in flight.
    loop {
        let previous = core::mem::replace(&mut stage, ring.wait());
        // SAFETY: the warpgroup's rows of each slot, and the tokens, lie within the stage.
        let (slots, tokens) = unsafe {
            (
                [stage.weights.rows::<4>(first), stage.weights.rows(16 * N as u32 + first)],
                stage.a.rows::<TOKENS>(0),
            )
        };
        accumulators = warpgroup.mma_abt_add(accumulators, &slots, tokens);
        warpgroup.wait_for_all_but_latest();
        ring.release_if(previous, done > 0);
        done += 1;
        if done == k_tiles {
            break;
        }
    }
    let accumulators = accumulators.wait();
    ring.release(stage);
    accumulators
}
