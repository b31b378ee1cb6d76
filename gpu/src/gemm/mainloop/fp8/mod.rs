//! The GEMM of FP8 activations and FP8 weights on Hopper: persistent and warp-specialised, as the 16-bit one is.
//!
//! The FP8 tensor cores add with fewer bits than f32 has, and the scales can change every 128 along K. So each K tile's
//! product starts from zero, and is then *promoted*: multiplied by its scales and added to an f32 accumulator, by
//! ordinary instructions. One warpgroup promotes while the other's MMAs run.

pub mod align_rows;
mod scales;
mod tiles;

use core::mem::offset_of;

use scales::{ScaleBatch, Scales, scale_columns};
use tiles::HalvedTiles;

use crate::abi::gemm::fp8::{Fp8Params, Fp8Tile, K_TILE};
use crate::abi::{Dtype, FloatType, TensorMap};
use crate::gemm::epilogue::{Epilogue, WarpRows};
use crate::gemm::schedule::{Tile, Tiles};
use crate::ptx::math::fma;
use crate::ptx::param::ParamAddress;
use crate::ptx::{thread, tma};
use crate::tile::compiler::place_code_after_producers;
use crate::tile::{
    Accumulator, Array, Barrier, Consumer, Cta, E4M3, Ring, SharedMemory, SharedTile, StageRef, StoreBuffer,
    Team, Warp, Warpgroup, Width, shared_struct,
};

const A_MAP: usize = offset_of!(Fp8Params, a);
const WEIGHT_MAPS: [usize; 2] =
    [offset_of!(Fp8Params, weights), offset_of!(Fp8Params, weights) + size_of::<TensorMap>()];
const C_MAP: usize = offset_of!(Fp8Params, c);

/// The fragments of 16 along K in a stage.
const K_FRAGMENTS: usize = K_TILE as usize / 16;
/// The warps before the consumers. The first is the producer, and each of the next loads one consumer's scales.
const PRODUCER_WARPS: u32 = 4;

shared_struct! {
    /// One K tile of the operands.
    struct Stage<; const M: usize, const BOTH: usize> {
        a: SharedTile<E4M3, M, K_FRAGMENTS>,
        /// Slot 0's rows, then slot 1's.
        weights: SharedTile<E4M3, BOTH, K_FRAGMENTS>,
    }
}

/// What the producer and the consumers both know.
struct Kernel<'a, const M: usize, const N: usize, const BOTH: usize, const MMA_N: usize> {
    shape: Fp8Tile,
    p: &'a Fp8Params,
    maps: ParamAddress,
    ring: Ring<Stage<M, BOTH>>,
    /// For each stage, one for each consumer warpgroup.
    scales: Array<Scales>,
    /// One for each consumer warp.
    store_buffers: Array<StoreBuffer<N>>,
}

/// The kernel. A tile is `M` by `N` fragments, so the two slots are `BOTH = 2 * N` wide. An MMA covers `MMA_N` of those.
///
/// # Safety
/// Launched as planned.
#[inline(always)]
pub unsafe fn run<const M: usize, const N: usize, const BOTH: usize, const MMA_N: usize>(
    shape: Fp8Tile,
    p: &Fp8Params,
    maps: ParamAddress,
) where
    [[f32; 8]; MMA_N]: Width,
{
    // SAFETY: every branch below that holds a collective call depends only on the warp's index and on its tiles.
    let (cta, warp) = unsafe { (Cta::current(), Warp::current()) };
    let mut memory = SharedMemory::new(shape.shared_bytes());
    let (stages, store_buffers) = (memory.array(shape.stages()), memory.array(4 * shape.warpgroups()));
    let (scales, ring) = (memory.array(shape.stages() * shape.warpgroups()), Ring::new(stages, &mut memory));
    let kernel = Kernel::<M, N, BOTH, MMA_N> { shape, p, maps, ring, scales, store_buffers };

    if warp.index() == 0 && warp.elect() {
        // SAFETY: those are the parameters' tensor maps, and one thread sets the ring up before it is published.
        unsafe {
            for map in [A_MAP, WEIGHT_MAPS[0], WEIGHT_MAPS[1]] {
                tma::prefetch_map(maps.generic(map));
            }
            kernel.ring.init_for_producers(1 + shape.warpgroups(), 4 * shape.warpgroups());
        }
    }
    // SAFETY: the ring has no multicast.
    unsafe { kernel.ring.publish(cta) };
    thread::griddep_wait();
    thread::griddep_launch_dependents();

    // SAFETY: launched as planned, and earlier launches have ended. Each warpgroup takes one branch, and the producer's
    // gives up the registers that the consumers take.
    unsafe {
        let tiles = HalvedTiles::new(p, Tiles::new(&p.schedule, warp));
        if warp.index() >= PRODUCER_WARPS {
            place_code_after_producers();
            if shape.warpgroups() > 1 {
                thread::setmaxnreg_inc::<232>();
            }
            kernel.consume(warp.numbered_after(PRODUCER_WARPS), tiles);
        } else {
            if shape.warpgroups() > 1 {
                thread::setmaxnreg_dec::<40>();
            }
            if warp.index() == 0 {
                kernel.produce(warp, tiles);
            } else if warp.index() <= shape.warpgroups() {
                kernel.load_scales(warp.numbered_after(1), tiles);
            }
        }
    }
}

impl<const M: usize, const N: usize, const BOTH: usize, const MMA_N: usize> Kernel<'_, M, N, BOTH, MMA_N>
where
    [[f32; 8]; MMA_N]: Width,
{
    /// The producer: fills a stage for each K tile of each tile.
    ///
    /// # Safety
    /// Launched as planned. One warp calls it, after the ring is published.
    #[inline(always)]
    unsafe fn produce(&self, warp: Warp, mut tiles: HalvedTiles) {
        // SAFETY: each stage that is acquired below is filled by one lane, once all have reached the election.
        let (mut ring, columns) = (unsafe { self.ring.producer() }, self.shape.columns);
        for tile in &mut tiles {
            for k_tile in tile.first_k_tile..tile.k_tile_end() {
                let (stage, k) = (ring.acquire(), k_tile * K_TILE);
                if warp.elect() {
                    // SAFETY: this thread alone fills the stage. TMA keeps within the maps, and delivers whole boxes.
                    unsafe {
                        stage.expect((self.p.a_rows + 2 * columns) * K_TILE);
                        for slot in 0..2 {
                            let (row, map) = (slot as u32 * columns, self.maps.generic(WEIGHT_MAPS[slot]));
                            stage.weights.load_by_tma(row, map, [k, tile.column, tile.group], stage.full);
                        }
                        let at = [k, self.first_loaded_row(&tile), tile.batch];
                        stage.a.load_by_tma(0, self.maps.generic(A_MAP), at, stage.full);
                    }
                }
            }
        }
        tiles.tiles.report_bad_offsets();
    }

    /// Fills in each stage's scales for the consumer warpgroup that has this warp's number.
    ///
    /// # Safety
    /// Launched as planned. A warp for each consumer calls it, numbered from 0, after the ring is published.
    #[inline(always)]
    unsafe fn load_scales(&self, warp: Warp, tiles: HalvedTiles) {
        // SAFETY: it walks the producer's stages, and marks each one full once, after all lanes have written.
        let mut ring = unsafe { self.ring.producer() };
        for tile in tiles {
            let (first_row, mut k_tile) =
                (self.first_loaded_row(&tile) + 64 * warp.index(), tile.first_k_tile);
            while k_tile < tile.k_tile_end() {
                // SAFETY: launched as planned.
                let batch = unsafe { ScaleBatch::load(self.p, &tile, first_row, k_tile) };
                for index in 0..ScaleBatch::K_TILES.min(tile.k_tile_end() - k_tile) {
                    let stage = ring.acquire();
                    // SAFETY: the stage is acquired, and these scales of it are this warp's.
                    unsafe {
                        batch.store(index, self.scales_of(stage, warp.index()));
                        warp.sync();
                        if warp.elect() {
                            stage.mark_full();
                        }
                    }
                }
                k_tile += ScaleBatch::K_TILES;
            }
        }
    }

    /// A consumer: multiplies and stores its rows of each tile. Rows of a stage that are never loaded give results that
    /// are never stored.
    ///
    /// # Safety
    /// Launched as planned. Every consumer warp calls it, numbered from 0, after the ring is published.
    #[inline(always)]
    unsafe fn consume(&self, warp: Warp, tiles: HalvedTiles) {
        // SAFETY: the producer walks the same tiles, so it fills every stage that is waited for, and `multiply` releases
        // a stage only after its MMAs have ended.
        let (warpgroup, mut ring) = unsafe { (Warpgroup::of(warp), self.ring.consumer(warp)) };
        for tile in tiles {
            let first_row = self.first_loaded_row(&tile);
            // Without groups or halves every warpgroup multiplies, because CTAs that keep in step share their weights in L2.
            let may_idle = self.p.schedule.is_grouped() | (self.p.whole_tiles != u32::MAX);
            let is_idle = |warpgroup: u32| {
                let top = first_row + 64 * warpgroup;
                may_idle & (top.max(tile.row) >= tile.row_end.min(top + 64))
            };
            if is_idle(warpgroup.index()) {
                for _ in 0..tile.k_tiles {
                    let stage = ring.wait();
                    warp.sync();
                    ring.release(stage);
                }
                continue;
            }

            let row = first_row + 16 * warp.index();
            // SAFETY: launched as planned, the tile is this CTA's, and no other warp has these 16 rows of it.
            let rows = unsafe {
                WarpRows::<N>::new(Epilogue::new(&self.p.output, &self.p.schedule, &tile), warp, row, 0)
            };
            rows.prefetch_residual();
            let staggers = self.shape.warpgroups() == 2
                && !is_idle(0) & !is_idle(1) & (tile.k_tiles >= self.shape.stages());
            let mut accumulators = self.multiply(warp, warpgroup, &mut ring, tile.k_tiles, staggers);
            // SAFETY: launched as planned.
            unsafe { scale_columns((self.p, self.maps), &tile, warp, &mut accumulators) };

            let dtype = if self.p.output.c_type.is(FloatType::F16) { Dtype::F16 } else { Dtype::Bf16 };
            // SAFETY: the buffer is this warp's, the map is C's if it is used, and the store is waited for below.
            unsafe {
                let (buffer, map) = (self.store_buffers.get(warp.index()), self.maps.generic(C_MAP));
                rows.store_by_tma_if(
                    self.p.store_by_tma != 0,
                    (buffer, map),
                    dtype,
                    true,
                    &accumulators,
                    (false, || [[0; 4]; N]),
                );
            }
        }
        tma::wait_group_read();
    }

    /// The main loop: `A Wᵀ` for a warpgroup's rows of one tile, with all the scales that vary along K or down A.
    ///
    /// If it `staggers`, the second warpgroup starts a K tile late, so that each one's epilogue runs under the other's
    /// MMAs. Both then multiply this tile, and it has at least as many K tiles as the ring has stages.
    #[inline(always)]
    fn multiply(
        &self,
        warp: Warp,
        warpgroup: Warpgroup,
        ring: &mut Consumer<Stage<M, BOTH>>,
        k_tiles: u32,
        staggers: bool,
    ) -> [Accumulator<N>; 2] {
        let (mut accumulators, run) = ([Accumulator::<N>::ZERO; 2], self.shape.scale_columns as usize / 16);
        let (second_may_start, is_first) = (Barrier::PingPong(1), warpgroup.index() == 0);
        if staggers & !is_first {
            // SAFETY: the first warpgroup arrives once for this tile. It cannot do so for another before this one has
            // released a stage of this tile.
            unsafe { second_may_start.sync(256) };
        }
        for k_tile in 0..k_tiles {
            if staggers & is_first & (k_tile == 1) {
                // SAFETY: as above.
                unsafe { second_may_start.arrive(256) };
            }
            let stage = ring.wait();
            let scales = self.scales_of(stage, warpgroup.index());
            let row_scales = scales.of_rows(warp);
            for first in (0..BOTH).step_by(MMA_N) {
                // SAFETY: the warpgroup's rows of A, and the MMA's rows of weights, lie within the tiles.
                let (a, weights) = unsafe {
                    (stage.a.rows(64 * warpgroup.index()), stage.weights.rows::<MMA_N>(16 * first as u32))
                };
                let mut factors = [[0.0; 2]; MMA_N];
                for i in (0..MMA_N).step_by(run) {
                    let scale = scales.of_weights((first + i) / N, (first + i) % N);
                    factors[i] = [scale * row_scales[0], scale * row_scales[1]];
                }

                let product = warpgroup.mma_abt_e4m3(a, weights);
                let product = product.wait();
                if first + MMA_N == BOTH {
                    warp.sync();
                    ring.release(stage);
                }
                for i in 0..MMA_N {
                    promote(
                        &mut accumulators[(first + i) / N].0[(first + i) % N],
                        product.0[i],
                        factors[i - i % run],
                    );
                }
            }
        }
        accumulators
    }

    #[inline(always)]
    fn scales_of(&self, stage: StageRef<Stage<M, BOTH>>, warpgroup: u32) -> Scales {
        // SAFETY: they are a part of the stage, whose barriers order their accesses too.
        unsafe { self.scales.get(stage.index * self.shape.warpgroups() + warpgroup) }
    }

    /// The row of A at the top of a stage. The last tile is shifted up until its last row is A's last, because TMA is
    /// slow to fill rows with zeros.
    #[inline(always)]
    fn first_loaded_row(&self, tile: &Tile) -> u32 {
        tile.row.min(self.p.schedule.m - self.p.a_rows)
    }
}

/// Adds a fragment of a product to one of an accumulator, with a factor for each of this lane's two rows.
#[inline(always)]
fn promote(accumulator: &mut [f32; 8], product: [f32; 8], factors: [f32; 2]) {
    for i in 0..8 {
        accumulator[i] = fma(product[i], factors[i / 2 % 2], accumulator[i]);
    }
}
