//! The GEMM on sm_120a, with block-scaled `mma.sync`.
//!
//! The producer fills a ring of stages. Each of eight consumer warps multiplies 32 rows by 32 columns of both slots.

use super::{Stage, producer};
use crate::abi::blackwell::{CONSUMER_WARPS, Fp4Params, Fp4Tile};
use crate::gemm::epilogue::{Epilogue, WarpRows};
use crate::gemm::schedule::Tiles;
use crate::ptx::param::ParamAddress;
use crate::tile::blackwell::MMA_STEPS;
use crate::tile::{Accumulator, Cta, Float16, Ring, SharedMemory, Team, Warp};

/// A warp's accumulators: for each 16 of its rows, one for each slot.
type Accumulators = [[Accumulator<2>; 2]; 2];

/// The kernel. Both slots together are `MMA_N` fragments wide, and `T` is C's type unless that is f32.
///
/// # Safety
/// Launched as planned.
#[inline(always)]
pub unsafe fn run<T: Float16, const MMA_N: usize>(shape: Fp4Tile, p: &Fp4Params, address: ParamAddress) {
    const { assert!(MMA_N == 8, "the warps lie four down and two across") };
    // SAFETY: every branch below that holds a collective call depends only on the warp's index and on its tiles.
    let (cta, warp) = unsafe { (Cta::current(), Warp::current()) };
    let mut shared = SharedMemory::new(shape.shared_bytes());
    let ring = Ring::<Stage<MMA_N>>::new(shared.array(shape.stages), &mut shared);

    // SAFETY: one thread sets the ring up before it is published, and it has no multicast. The launch overlaps no other.
    // Both roles walk the same tiles.
    unsafe {
        if warp.index() == CONSUMER_WARPS && warp.elect() {
            ring.init(CONSUMER_WARPS);
        }
        ring.publish(cta);
        let tiles = Tiles::new(&p.schedule, warp);
        tiles.report_bad_offsets();
        if warp.index() == CONSUMER_WARPS {
            producer::produce(shape, (p, address), ring, warp, tiles);
        } else {
            consume::<T, MMA_N>(p, ring, warp, tiles);
        }
    }
}

/// Multiplies and stores a warp's share of each tile.
///
/// # Safety
/// Launched as planned. Each of the first eight warps calls it, after the ring is published.
#[inline(always)]
unsafe fn consume<T: Float16, const MMA_N: usize>(
    p: &Fp4Params,
    ring: Ring<Stage<MMA_N>>,
    warp: Warp,
    tiles: Tiles,
) {
    let (row, column) = (32 * (warp.index() / 2), 32 * (warp.index() % 2));
    // SAFETY: the producer fills every stage that is waited for, and each is released when all lanes have read it.
    let mut ring = unsafe { ring.consumer(warp) };
    for tile in tiles {
        let mut accumulators: Accumulators = [[Accumulator::ZERO; 2]; 2];
        for _ in 0..tile.k_tiles {
            let stage = ring.wait();
            // With few rows, as in decoding, most warps have none.
            if tile.owns_row(tile.row + row) {
                // SAFETY: the warp's share lies within the tile.
                unsafe { multiply(warp, *stage, [row, column], &mut accumulators) };
            }
            warp.sync();
            ring.release(stage);
        }
        // SAFETY: launched as planned, the tile is this CTA's, and no other warp has these rows and columns of it.
        unsafe {
            let epilogue = Epilogue::new(&p.output, &p.schedule, &tile);
            for m in 0..2 {
                WarpRows::new(epilogue, warp, tile.row + row + 16 * m as u32, column)
                    .store::<T>(&accumulators[m]);
            }
        }
    }
}

/// Adds one K tile to the accumulators of the 32 rows and columns from `[row, column]` on.
///
/// # Safety
/// Both are multiples of 32 within the tile.
#[inline(always)]
unsafe fn multiply<const MMA_N: usize>(
    warp: Warp,
    stage: Stage<MMA_N>,
    [row, column]: [u32; 2],
    accumulators: &mut Accumulators,
) {
    for step in 0..MMA_STEPS {
        // SAFETY: the caller's promise.
        let a = unsafe { [stage.a.left(warp, row, step), stage.a.left(warp, row + 16, step)] };
        for slot in 0..2 {
            for n in 0..2 {
                let first = (8 * MMA_N * slot + 16 * n) as u32 + column;
                // SAFETY: the caller's promise.
                let weights = unsafe { stage.weights.right(warp, first, step) };
                for m in 0..2 {
                    warp.scaled_mma(&mut accumulators[m][slot], n, a[m], weights);
                }
            }
        }
    }
}
