//! The GEMM on sm_100a, with its accumulators in tensor memory.
//!
//! The producer fills a ring of stages. One thread multiplies each stage: the slots lie one above the other, so one MMA
//! covers both, and A and its scales are read once. A second ring hands the finished accumulators to eight warps, which
//! load them in the layout of `mma.sync` and apply the epilogue.

use super::{Stage, producer};
use crate::abi::blackwell::{CONSUMER_WARPS, Fp4Params, Fp4Tile};
use crate::gemm::epilogue::{Epilogue, WarpRows};
use crate::gemm::schedule::Tiles;
use crate::ptx::param::ParamAddress;
use crate::tile::blackwell::TensorMemory;
use crate::tile::compiler::rolled;
use crate::tile::{BarriersOnly, Cta, Float16, Ring, SharedMemory, Team, Warp};

/// The fragments of each slot that a warp takes through the epilogue at a time.
const EPILOGUE_FRAGMENTS: usize = 2;

/// What all the warps know.
struct Kernel<'a, const MMA_N: usize> {
    shape: Fp4Tile,
    p: &'a Fp4Params,
    stages: Ring<Stage<MMA_N>>,
    /// Stage `i` of this ring stands for accumulator `i` in tensor memory.
    accumulators: Ring<BarriersOnly>,
    memory: TensorMemory,
}

/// The kernel. An MMA over both slots is `MMA_N` fragments wide, and `T` is C's type unless that is f32.
///
/// # Safety
/// Launched as planned.
#[inline(always)]
pub unsafe fn run<T: Float16, const MMA_N: usize>(shape: Fp4Tile, p: &Fp4Params, address: ParamAddress) {
    // SAFETY: every branch below that holds a collective call depends only on the warp's index and on its tiles.
    let (cta, warp) = unsafe { (Cta::current(), Warp::current()) };
    let mut shared = SharedMemory::new(shape.shared_bytes());
    let stages = Ring::new(shared.array(shape.stages), &mut shared);
    let accumulators = Ring::new(shared.array(shape.accumulator_buffers), &mut shared);

    // SAFETY: one thread sets the rings up before they are published, and they have no multicast. The launch overlaps no
    // other. All three roles walk the same tiles. The epilogue has seen the last MMA's commit when the memory is freed.
    unsafe {
        if warp.index() == CONSUMER_WARPS && warp.elect() {
            stages.init(1);
            accumulators.init(CONSUMER_WARPS);
        }
        stages.publish(cta);
        let memory = TensorMemory::allocate(cta, warp, shared.bytes(16, 16));
        let (kernel, tiles) =
            (Kernel::<MMA_N> { shape, p, stages, accumulators, memory }, Tiles::new(&p.schedule, warp));
        tiles.report_bad_offsets();
        if warp.index() == CONSUMER_WARPS {
            producer::produce(shape, (p, address), stages, warp, tiles);
        } else if warp.index() > CONSUMER_WARPS {
            kernel.multiply(warp, tiles);
        } else {
            kernel.store::<T>(warp, tiles);
        }
        memory.free(cta, warp);
    }
}

impl<const MMA_N: usize> Kernel<'_, MMA_N> {
    /// The main loop: `A Wᵀ` for each tile. It never waits for an MMA.
    ///
    /// # Safety
    /// Launched as planned. One warp calls it, after the rings are published.
    #[inline(always)]
    unsafe fn multiply(&self, warp: Warp, tiles: Tiles) {
        // SAFETY: the producer fills every stage that is waited for. The elected lane releases each stage, and publishes
        // each accumulator, once all lanes have reached the election.
        let (mut stages, mut accumulators) =
            unsafe { (self.stages.consumer(warp), self.accumulators.producer()) };
        for tile in tiles {
            let buffer = accumulators.acquire();
            // SAFETY: the ring has handed this accumulator over.
            let accumulator =
                unsafe { self.memory.accumulator(buffer.index, self.shape.accumulator_buffers) };
            for k_tile in 0..tile.k_tiles {
                let stage = stages.wait();
                if warp.elect() {
                    // SAFETY: the election always chooses the same lane.
                    let core = unsafe { self.memory.tensor_core() };
                    core.mma_abt(accumulator, stage.a, stage.weights, k_tile > 0);
                    core.release(&stage);
                    if k_tile + 1 == tile.k_tiles {
                        core.publish(&buffer);
                    }
                }
            }
        }
    }

    /// The epilogue, for 16 rows of each tile.
    ///
    /// # Safety
    /// Launched as planned. Each of the first eight warps calls it, after the rings are published.
    #[inline(always)]
    unsafe fn store<T: Float16>(&self, warp: Warp, tiles: Tiles) {
        const WIDTH: u32 = 16 * EPILOGUE_FRAGMENTS as u32;
        // A warp can reach only one quarter of the lanes, which it shares with one other warp.
        let (row, columns) = (32 * (warp.index() % 4) + 16 * (warp.index() / 4), self.shape.columns);
        // SAFETY: every tile's accumulator is published, and is released after its last load has ended.
        let mut accumulators = unsafe { self.accumulators.consumer(warp) };
        for tile in tiles {
            // SAFETY: launched as planned, and the tile is this CTA's.
            let epilogue = unsafe { Epilogue::new(&self.p.output, &self.p.schedule, &tile) };
            let buffer = accumulators.wait();
            for part in rolled(0..columns / WIDTH) {
                let column = part * WIDTH;
                warp.sync();
                // SAFETY: the ring has handed this accumulator over, and no other warp has these rows of the tile.
                unsafe {
                    let accumulator =
                        self.memory.accumulator::<MMA_N>(buffer.index, self.shape.accumulator_buffers);
                    let slots = accumulator.load::<EPILOGUE_FRAGMENTS>(warp, row, [column, columns + column]);
                    accumulators.release_if(buffer, column + WIDTH == columns);
                    WarpRows::new(epilogue, warp, tile.row + row, column).store::<T>(&slots);
                }
            }
        }
    }
}
