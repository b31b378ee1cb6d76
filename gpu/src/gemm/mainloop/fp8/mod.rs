//! The GEMM of FP8 activations and FP8 weights on Hopper: persistent and warp-specialised, as the 16-bit one is.
//!
//! The FP8 tensor cores add with fewer bits than f32 has, and the scales can change every 128 along K. So each K tile's
//! product starts from zero, and is then *promoted*: multiplied by its scales and added to an f32 accumulator, by
//! ordinary instructions. Where a tile has two warpgroups, the tensor cores serve one while the other promotes. Nothing
//! enforces that order.

pub mod align_rows;
mod scales;
mod tiles;

use core::mem::offset_of;

use scales::{LaneScales, ScaleBatch, Scales, scale_columns};
use tiles::HalvedTiles;

use crate::abi::gemm::fp8::{Fp8Params, Fp8Tile, K_TILE};
use crate::abi::{Dtype, FloatType, TensorMap};
use crate::gemm::epilogue::{Epilogue, WarpRows};
use crate::gemm::schedule::{Tile, Tiles};
use crate::ptx::math::fma;
use crate::ptx::param::ParamAddress;
use crate::ptx::{thread, tma};
use crate::tile::compiler::{as_written, place_code_after_producers, rolled, zero_varying_with};
use crate::tile::{
    Accumulator, Array, Consumer, Cta, E4M3, InFlight, Ring, SharedMemory, SharedTile, StageRef, StoreBuffer,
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
    struct Stage<; const M: usize, const WEIGHTS: usize> {
        a: SharedTile<E4M3, M, K_FRAGMENTS>,
        /// For each panel, slot 0's rows and then slot 1's.
        weights: SharedTile<E4M3, WEIGHTS, K_FRAGMENTS>,
    }
}

/// What the producer and the consumers both know.
struct Kernel<
    'a,
    const M: usize,
    const N: usize,
    const PANELS: usize,
    const WEIGHTS: usize,
    const MMA_N: usize,
> {
    shape: Fp8Tile,
    p: &'a Fp8Params,
    maps: ParamAddress,
    ring: Ring<Stage<M, WEIGHTS>>,
    /// For each stage, one for each consumer warpgroup.
    scales: Array<Scales>,
    /// One for each consumer warp.
    store_buffers: Array<StoreBuffer<N>>,
}

/// The kernel. A tile is `PANELS` *panels* side by side, each of `M` by `N` fragments of C. So a stage has
/// `WEIGHTS = 2 * N * PANELS` fragments of weights, and an MMA covers `MMA_N` of those. For example, 128 x 128 is two panels
/// of 64 columns with one MMA each, and 64 x 112 is one panel with an MMA for each slot.
///
/// # Safety
/// Launched as planned.
#[inline(always)]
pub unsafe fn run<
    const M: usize,
    const N: usize,
    const PANELS: usize,
    const WEIGHTS: usize,
    const MMA_N: usize,
>(
    shape: Fp8Tile,
    p: &Fp8Params,
    maps: ParamAddress,
) where
    [[f32; 8]; MMA_N]: Width,
{
    const { assert!(WEIGHTS == 2 * N * PANELS && (WEIGHTS == MMA_N || WEIGHTS == 2 * MMA_N)) };
    // SAFETY: every branch below that holds a collective call depends only on the warp's index and on its tiles.
    let (cta, warp) = unsafe { (Cta::current(), Warp::current()) };
    let mut memory = SharedMemory::new(shape.shared_bytes());
    let (stages, store_buffers) = (memory.array(shape.stages()), memory.array(4 * shape.warpgroups()));
    let (scales, ring) = (memory.array(shape.stages() * shape.warpgroups()), Ring::new(stages, &mut memory));
    let kernel = Kernel::<M, N, PANELS, WEIGHTS, MMA_N> { shape, p, maps, ring, scales, store_buffers };

    if warp.index() == 0 && warp.elect() {
        // SAFETY: those are the parameters' tensor maps, and one thread sets the ring up before it is published.
        unsafe {
            for map in [A_MAP, WEIGHT_MAPS[0], WEIGHT_MAPS[1]] {
                tma::prefetch_map(maps.generic(map));
            }
            // Every lane that stores or loads scales arrives for itself. compute-sanitizer's racecheck does not take one
            // lane's arrival after a warp barrier to order the others' accesses.
            let scale_lanes = ScaleBatch::LANES_PER_K_TILE * shape.warpgroups();
            kernel.ring.init_for_producers(1 + scale_lanes, 128 * shape.warpgroups());
        }
    }
    // SAFETY: the ring has no multicast.
    unsafe { kernel.ring.publish(cta) };
    thread::griddep_wait();
    thread::griddep_launch_dependents();

    // SAFETY: launched as planned, and earlier launches have ended. Each warpgroup takes one branch, and the producer's
    // gives up the registers that the consumers take.
    unsafe {
        let tiles = HalvedTiles::new(shape, p, Tiles::new(&p.schedule, warp));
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

impl<const M: usize, const N: usize, const PANELS: usize, const WEIGHTS: usize, const MMA_N: usize>
    Kernel<'_, M, N, PANELS, WEIGHTS, MMA_N>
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
        let (mut ring, width) = (unsafe { self.ring.producer() }, self.shape.panel_columns());
        for (tile, panels) in &mut tiles {
            for k_tile in tile.first_k_tile..tile.k_tile_end() {
                let (stage, k) = (ring.acquire(), k_tile * K_TILE);
                if warp.elect() {
                    // SAFETY: this thread alone fills the stage. TMA keeps within the maps, and delivers whole boxes.
                    unsafe {
                        stage.expect((self.p.a_rows + 2 * panels * width) * K_TILE);
                        for part in 0..2 * PANELS as u32 {
                            let (panel, map) = (part / 2, self.maps.generic(WEIGHT_MAPS[part as usize % 2]));
                            if panel < panels {
                                let at = [k, tile.column + panel * width, tile.group];
                                stage.weights.load_by_tma(part * width, map, at, stage.full);
                            }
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
        // SAFETY: it walks the producer's stages, and each lane that writes to one then marks it full.
        let mut ring = unsafe { self.ring.producer() };
        for (tile, _) in tiles {
            let (first_row, mut k_tile) =
                (self.first_loaded_row(&tile) + 64 * warp.index(), tile.first_k_tile);
            while k_tile < tile.k_tile_end() {
                // SAFETY: launched as planned.
                let batch = unsafe { ScaleBatch::load(self.p, &tile, first_row, k_tile) };
                for index in 0..ScaleBatch::K_TILES.min(tile.k_tile_end() - k_tile) {
                    let stage = ring.acquire();
                    warp.sync();
                    if ScaleBatch::is_held_by_this_lane(index) {
                        // SAFETY: all lanes have acquired the stage, and these scales of it are this warp's.
                        unsafe {
                            batch.store(self.scales_of(stage, warp.index()));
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
        for (tile, panels) in tiles {
            let first_row = self.first_loaded_row(&tile);
            let top = first_row + 64 * warpgroup.index();
            // A warpgroup that has no rows of its group only releases the stages. Without groups it multiplies anyway,
            // because CTAs that keep in step share their weights in L2.
            if self.p.schedule.is_grouped() & (top.max(tile.row) >= tile.row_end.min(top + 64)) {
                for _ in 0..tile.k_tiles {
                    let stage = ring.wait();
                    // SAFETY: the ring awaits every lane.
                    unsafe { ring.release_by_every_lane(stage) };
                }
                continue;
            }

            let row = first_row + 16 * warp.index();
            for panel in 0..panels {
                // SAFETY: the tile is this CTA's, and no other warp has these 16 rows of it.
                unsafe { self.rows_of(&tile, panel, warp, row) }.prefetch_residual();
            }
            let mut accumulators = self.multiply(warp, warpgroup, &mut ring, tile.k_tiles, panels);

            // One copy of the epilogue serves each panel in turn. Its addresses are computed anew for each, since there
            // are no registers to hold them.
            for panel in if PANELS == 1 { 0..1 } else { rolled(0..panels) } {
                let anew = zero_varying_with(panel);
                let tile = Tile { batch: tile.batch + anew, group: tile.group + anew, ..tile };
                let column = tile.column + panel * self.shape.panel_columns();
                // SAFETY: launched as planned, and the rows are this warp's, as above.
                unsafe {
                    scale_columns((self.p, self.maps), [tile.group, column], warp, &mut accumulators[0]);
                    self.store(warp, self.rows_of(&tile, panel, warp, row + anew), &accumulators[0]);
                }
                // The next panel moves to the front.
                accumulators[0] = accumulators[PANELS - 1];
            }
        }
        tma::wait_group_read();
    }

    /// The main loop: `A Wᵀ` for a warpgroup's rows of one tile, with all the scales that vary along K or down A. There is
    /// at least one K tile.
    ///
    /// A warpgroup's MMAs and promotions form one chain, whose length is what limits the kernel. So the wait for the next
    /// stage, and the loads of its scales, come while an MMA is in flight.
    #[inline(always)]
    fn multiply(
        &self,
        warp: Warp,
        warpgroup: Warpgroup,
        ring: &mut Consumer<Stage<M, WEIGHTS>>,
        k_tiles: u32,
        panels: u32,
    ) -> [[Accumulator<N>; 2]; PANELS] {
        let mut accumulators = [[Accumulator::<N>::ZERO; 2]; PANELS];
        let next_stage = #[inline(always)]
        |ring: &mut Consumer<Stage<M, WEIGHTS>>| {
            let stage = ring.wait();
            (stage, self.scales_of(stage, warpgroup.index()).read(warp, self.shape))
        };
        // Starts the MMA over a stage's weights from fragment `first` on.
        let mma = #[inline(always)]
        |stage: StageRef<Stage<M, WEIGHTS>>, first: usize| {
            // SAFETY: the warpgroup's rows of A, and the MMA's rows of weights, lie within the tiles.
            let (a, weights) = unsafe {
                (stage.a.rows(64 * warpgroup.index()), stage.weights.rows::<MMA_N>(16 * first as u32))
            };
            warpgroup.mma_abt_e4m3(a, weights)
        };

        let ((mut stage, mut scales), mut k_tiles_left) = (next_stage(ring), k_tiles);
        loop {
            k_tiles_left -= 1;
            // A tile of one panel is never halved. It gets a test that always holds, since without a branch here ptxas
            // would keep both products at once, and spill.
            let has_two_mmas =
                WEIGHTS > MMA_N && if PANELS > 1 { panels > 1 } else { as_written(k_tiles) > 0 };
            // The upper MMA runs first, so that a halved tile, which has only the lower one, shares the rest of the loop.
            if has_two_mmas {
                promote(&mut accumulators, MMA_N, &mma(stage, MMA_N).wait(), &scales);
            }
            let product = mma(stage, 0);
            let mut finish = #[inline(always)]
            |ring: &Consumer<_>, product: InFlight<_, MMA_N>| {
                let product = product.wait();
                // SAFETY: the ring awaits every lane.
                unsafe { ring.release_by_every_lane(stage) };
                promote(&mut accumulators, 0, &product, &scales);
            };
            // The last promotion lies outside the loop. If the loop's own results went on to the epilogue, ptxas would
            // copy them in every iteration.
            if k_tiles_left == 0 {
                finish(ring, product);
                return accumulators;
            }
            let next = next_stage(ring);
            finish(ring, product);
            (stage, scales) = next;
        }
    }

    /// The epilogue for 16 rows of one of a tile's panels, from `row` on.
    ///
    /// # Safety
    /// Launched as planned, the tile is this CTA's, and no other warp has those rows of it.
    #[inline(always)]
    unsafe fn rows_of<'t>(&'t self, tile: &'t Tile, panel: u32, warp: Warp, row: u32) -> WarpRows<'t, N> {
        let offset = panel * self.shape.panel_columns();
        // SAFETY: the caller's promise.
        unsafe { WarpRows::new(Epilogue::new(&self.p.output, &self.p.schedule, tile), warp, row, offset) }
    }

    /// Applies the epilogue to a warp's rows of a panel.
    #[inline(always)]
    fn store(&self, warp: Warp, rows: WarpRows<N>, accumulators: &[Accumulator<N>; 2]) {
        let dtype = if self.p.output.c_type.is(FloatType::F16) { Dtype::F16 } else { Dtype::Bf16 };
        let (by_tma, no_staged_residual) = (self.p.store_by_tma != 0, (false, || [[0; 4]; N]));
        // SAFETY: the buffer is this warp's, and the map is C's if it is used. `consume` waits for the store at its end.
        unsafe {
            let to = (self.store_buffers.get(warp.index()), self.maps.generic(C_MAP));
            rows.store_by_tma_if(by_tma, to, dtype, true, accumulators, no_staged_residual);
        }
    }

    #[inline(always)]
    fn scales_of(&self, stage: StageRef<Stage<M, WEIGHTS>>, warpgroup: u32) -> Scales {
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

/// Scales a product with the weights from fragment `first` on, and adds it to the accumulators of those columns.
#[inline(always)]
fn promote<const N: usize, const PANELS: usize, const MMA_N: usize>(
    accumulators: &mut [[Accumulator<N>; 2]; PANELS],
    first: usize,
    product: &Accumulator<MMA_N>,
    scales: &LaneScales,
) {
    for i in 0..MMA_N {
        let (panel, slot, fragment) = ((first + i) / (2 * N), (first + i) / N % 2, (first + i) % N);
        let (factors, sums) =
            (scales.factors(slot, panel * N + fragment), &mut accumulators[panel][slot].0[fragment]);
        for j in 0..8 {
            sums[j] = fma(product.0[i][j], factors[j / 2 % 2], sums[j]);
        }
    }
}
