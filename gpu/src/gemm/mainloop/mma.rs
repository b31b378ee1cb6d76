//! The 16-bit GEMM on `mma.sync`: for every GPU from Ampere on, and for layouts that TMA cannot take.
//!
//! A CTA computes one tile. All its threads load K tiles by `cp.async` into a ring of stages, and each warp multiplies
//! its own rows and columns of them.

use core::hint::cold_path;

use super::gather;
use crate::abi::gemm::{K_TILE, MmaParams, MmaTile};
use crate::gemm::epilogue::{Epilogue, WarpRows};
use crate::gemm::schedule::{Tile, Tiles};
use crate::ptx::param::ParamAddress;
use crate::ptx::thread;
use crate::tile::compiler::rolled;
use crate::tile::load::RowLoader;
use crate::tile::{
    Accumulator, CopyRing, Cta, Float16, LeftFragment, RightFragment, SharedMemory, SharedTile, Warp,
    shared_struct,
};

/// The fragments along K in a stage.
const K_FRAGMENTS: usize = K_TILE as usize / 16;

shared_struct! {
    /// One K tile of the operands.
    struct Stage<T: Float16; const M: usize, const N: usize> {
        a: SharedTile<T, M, K_FRAGMENTS>,
        slot_0: SharedTile<T, N, K_FRAGMENTS>,
        slot_1: SharedTile<T, N, K_FRAGMENTS>,
    }
}

/// The kernel. A tile is `M` by `N` fragments, of which a warp has `WM` by `WN`. `PENDING` stages may still be loading
/// when one is needed.
///
/// # Safety
/// Launched as planned.
#[inline(always)]
pub unsafe fn run<
    T: Float16,
    const M: usize,
    const N: usize,
    const WM: usize,
    const WN: usize,
    const PENDING: usize,
>(
    shape: MmaTile,
    p: &MmaParams,
    _: ParamAddress,
) {
    // SAFETY: all threads have the same tile, and so take the same path. This kernel overlaps no other.
    let (cta, warp) = unsafe { (Cta::current(), Warp::current()) };
    // SAFETY: as above.
    let mut tiles = unsafe { Tiles::new(&p.schedule, warp) };
    tiles.report_bad_offsets();
    let Some(tile) = tiles.next() else { return };

    let stages = SharedMemory::new(shape.shared_bytes()).array::<Stage<T, M, N>>(shape.stages);
    // SAFETY: each fill in the loop follows the wait whose barrier ended the reads of that stage. The tile is this CTA's.
    let (mut ring, mut loader) = unsafe { (CopyRing::new(stages, cta), Loader::new(shape, p, &tile)) };
    for _ in rolled(0..shape.stages - 1) {
        ring.fill(
            #[inline(always)]
            |stage| loader.load_next(stage),
        );
    }

    let warps_across = shape.columns / shape.warp_columns;
    let corner =
        [warp.index() / warps_across * shape.warp_rows, warp.index() % warps_across * shape.warp_columns];
    let mut accumulators = [[Accumulator::<WN>::ZERO; 2]; WM];
    let mut stage = ring.wait::<PENDING>();
    let mut next = Fragments::<T, WM, WN>::load(warp, stage, corner, 0);
    for _ in 0..tile.k_tiles {
        for k in 0..K_FRAGMENTS {
            // Fragments are loaded one step before they are multiplied, from one stage to the next too.
            let fragments = next;
            if k == K_FRAGMENTS - 1 {
                stage = ring.wait::<PENDING>();
            }
            next = Fragments::load(warp, stage, corner, (k + 1) % K_FRAGMENTS);
            fragments.multiply_into(warp, &mut accumulators);
            if k == 0 {
                ring.fill(
                    #[inline(always)]
                    |stage| loader.load_next(stage),
                );
            }
        }
    }
    ring.drain();

    // SAFETY: launched as planned, the tile is this CTA's, and no other warp has these rows and columns of it.
    unsafe {
        let epilogue = Epilogue::new(&p.output, &p.schedule, &tile);
        for m in 0..WM {
            WarpRows::new(epilogue, warp, tile.row + corner[0] + 16 * m as u32, corner[1])
                .store::<T>(&accumulators[m]);
        }
    }
}

/// A thread's share of loading a tile's K tiles, in order. Past the last it loads zeros.
struct Loader<'a> {
    p: &'a MmaParams,
    tile: Tile,
    threads: u32,
    /// The K tile that comes next.
    k_tile: u32,
    a: RowLoader,
    slots: [RowLoader; 2],
}

impl<'a> Loader<'a> {
    /// # Safety
    /// Launched as planned, and `tile` exists. The result is given only free stages of a ring.
    #[inline(always)]
    unsafe fn new(shape: MmaTile, p: &'a MmaParams, tile: &Tile) -> Self {
        let bytes = || 2 * K_TILE * tile.first_k_tile..2 * p.schedule.k.min(K_TILE * tile.k_tile_end());
        let thread = thread::thread_idx_x();
        let slot = |slot: usize| {
            RowLoader::new(
                &p.weights[slot].matrix,
                tile.group,
                tile.column..p.weights[slot].rows,
                bytes(),
                thread,
            )
        };
        let a = RowLoader::new(&p.a.a, tile.batch, tile.row..tile.row_end, bytes(), thread);
        Self {
            p,
            tile: *tile,
            threads: shape.bounds().threads,
            k_tile: tile.first_k_tile,
            a,
            slots: [slot(0), slot(1)],
        }
    }

    #[inline(always)]
    fn load_next<T: Float16, const M: usize, const N: usize>(&mut self, stage: Stage<T, M, N>) {
        // SAFETY: the ranges lie within the operands, and the stage is free.
        unsafe {
            self.slots[0].load_next(stage.slot_0, 0..16 * N as u32, self.threads);
            self.slots[1].load_next(stage.slot_1, 0..16 * N as u32, self.threads);
            if self.p.a.indices == 0 {
                self.a.load_next(stage.a, 0..16 * M as u32, self.threads);
            } else {
                // Rows are gathered only for groups, whose K is never split.
                cold_path();
                let bytes = 2 * K_TILE * self.k_tile..2 * self.p.schedule.k;
                gather::load_with_cta(stage.a, &self.p.a, &self.tile, bytes, self.threads);
                self.k_tile += 1;
            }
        }
    }
}

/// A warp's operands for 16 elements of K.
#[derive(Clone, Copy)]
struct Fragments<T, const WM: usize, const WN: usize> {
    a: [LeftFragment<T>; WM],
    slots: [[[RightFragment<T>; 2]; WN]; 2],
}

impl<T: Float16, const WM: usize, const WN: usize> Fragments<T, WM, WN> {
    /// Step `k` of a stage, for the warp whose share of the tile starts at `[row, column]`.
    #[inline(always)]
    fn load<const M: usize, const N: usize>(
        warp: Warp,
        stage: Stage<T, M, N>,
        [row, column]: [u32; 2],
        k: usize,
    ) -> Self {
        // SAFETY: a warp's share is whole fragments within the tile.
        let (a, slots) = unsafe {
            (stage.a.rows::<WM>(row), [stage.slot_0.rows::<WN>(column), stage.slot_1.rows(column)])
        };
        let mut fragments = Self { a: [LeftFragment::ZERO; WM], slots: [[[RightFragment::ZERO; 2]; WN]; 2] };
        for m in 0..WM {
            fragments.a[m] = a.left_fragment(warp, m, k);
        }
        for slot in 0..2 {
            for n in 0..WN {
                fragments.slots[slot][n] = slots[slot].right_fragments(warp, n, k);
            }
        }
        fragments
    }

    #[inline(always)]
    fn multiply_into(&self, warp: Warp, accumulators: &mut [[Accumulator<WN>; 2]; WM]) {
        for m in 0..WM {
            for slot in 0..2 {
                for n in 0..WN {
                    warp.mma(&mut accumulators[m][slot], n, self.a[m], self.slots[slot][n]);
                }
            }
        }
    }
}
