//! The 16-bit GEMM on Hopper: persistent and warp-specialised.
//!
//! It multiplies A by two *slots* of weights at once: the gate and up of a gated MLP, or the two halves of a linear
//! layer. One producer warp loads K tiles of all three by TMA, into a ring of stages, and the consumer warpgroups
//! multiply them. The slots lie one above the other in a stage, so one wgmma covers both, and the two accumulators of a
//! column end up in the same thread.
//!
//! Where the rows of A are gathered by index, the producer's three idle neighbours load them instead.

use core::mem::offset_of;

use super::gather::{GATHERING_WARPS, GatheringWarp};
use super::swapped;
use crate::abi::TensorMap;
use crate::abi::gemm::{Consumers, K_TILE, WgmmaParams, WgmmaTile};
use crate::abi::swizzle::PANEL_ROW_BYTES;
use crate::gemm::epilogue::{Epilogue, WarpRows};
use crate::gemm::schedule::{Tile, Tiles};
use crate::ptx::param::ParamAddress;
use crate::ptx::{cp_async, thread, tma};
use crate::tile::compiler::{place_code_after_producers, rolled};
use crate::tile::{
    Accumulator, Array, Barrier, Consumer, Cta, Float16, PingPong, Ring, SharedMemory, SharedTile, StageRef,
    StoreBuffer, Team, Warp, Warpgroup, Width, shared_struct,
};

const A_MAP: usize = offset_of!(WgmmaParams, a);
const WEIGHT_MAPS: [usize; 2] =
    [offset_of!(WgmmaParams, weights), offset_of!(WgmmaParams, weights) + size_of::<TensorMap>()];
const C_MAP: usize = offset_of!(WgmmaParams, c);

/// The fragments of 16 along K in a stage.
const K_FRAGMENTS: usize = K_TILE as usize / 16;
/// The warps before the consumers. The first is the producer, and the others give up their registers, and may gather A.
const PRODUCER_WARPS: u32 = 1 + GATHERING_WARPS;

shared_struct! {
    /// One K tile of the operands.
    pub(super) struct Stage<T: Float16; const M: usize, const MMA_N: usize> {
        pub a: SharedTile<T, M, K_FRAGMENTS>,
        /// Slot 0's rows, then slot 1's.
        pub weights: SharedTile<T, MMA_N, K_FRAGMENTS>,
    }
}

/// What the producer and the consumers both know.
pub(super) struct Kernel<'a, T: Float16, const M: usize, const N: usize, const MMA_N: usize> {
    pub shape: WgmmaTile,
    pub p: &'a WgmmaParams,
    pub maps: ParamAddress,
    pub ring: Ring<Stage<T, M, MMA_N>>,
    /// One for each consumer warp.
    store_buffers: Array<StoreBuffer<N>>,
}

/// The kernel. A tile is `16 * M` rows by `16 * N` columns, so a wgmma over both slots is `MMA_N = 2 * N` fragments
/// wide. A consumer issues one for each of its `SLABS` slabs of 64 rows.
///
/// # Safety
/// Launched as planned.
#[inline(always)]
pub unsafe fn run<T: Float16, const M: usize, const N: usize, const MMA_N: usize, const SLABS: usize>(
    shape: WgmmaTile,
    p: &WgmmaParams,
    maps: ParamAddress,
) where
    [[f32; 8]; MMA_N]: Width,
{
    // SAFETY: launched as planned, and `run_with` calls the consumers as they need it.
    unsafe {
        run_with::<T, M, N, MMA_N>(
            shape,
            p,
            maps,
            #[inline(always)]
            |kernel, warp, tiles| kernel.consume::<SLABS>(warp, tiles),
        )
    }
}

/// Sets up the ring, and runs the producers. Every consumer warp, numbered from 0, is handed to `consume`.
///
/// # Safety
/// Launched as planned. `consume` reads and releases every stage that the producer fills.
#[inline(always)]
pub(super) unsafe fn run_with<'a, T: Float16, const M: usize, const N: usize, const MMA_N: usize>(
    shape: WgmmaTile,
    p: &'a WgmmaParams,
    maps: ParamAddress,
    consume: impl Fn(&Kernel<'a, T, M, N, MMA_N>, Warp, Tiles),
) where
    [[f32; 8]; MMA_N]: Width,
{
    // SAFETY: every branch below that holds a collective call depends only on the warp's index and on its tiles.
    let (cta, warp) = unsafe { (Cta::current(), Warp::current()) };
    let mut memory = SharedMemory::new(shape.shared_bytes());
    let stages = memory.array(shape.stages());
    let store_buffers = memory.array(if shape.stores_by_tma() { 4 * shape.warpgroups() } else { 0 });
    let kernel =
        Kernel::<T, M, N, MMA_N> { shape, p, maps, ring: Ring::new(stages, &mut memory), store_buffers };

    if warp.index() == 0 && warp.elect() {
        // SAFETY: those are the parameters' tensor maps and field, and one thread sets the ring up before it is published.
        unsafe {
            tma::prefetch_map(maps.generic(WEIGHT_MAPS[0]));
            tma::prefetch_map(maps.generic(WEIGHT_MAPS[1]));
            // Read apart from `Kernel::gathers`, so that only this thread waits here for a parameter that is not cached.
            let gathers = maps.read::<u64>(offset_of!(WgmmaParams, gather.indices)) != 0;
            if !gathers {
                tma::prefetch_map(maps.generic(A_MAP));
            }
            let producers = if gathers { 1 + GATHERING_WARPS } else { 1 };
            kernel.ring.init_for_producers(producers, shape.warps_per_stage());
        }
    }
    // SAFETY: the ring has no multicast.
    unsafe { kernel.ring.publish(cta) };
    thread::griddep_wait();
    thread::griddep_launch_dependents();

    // SAFETY: launched as planned, and earlier launches have ended. Each warpgroup takes one branch, and the producer's
    // gives up the registers that the consumers take.
    unsafe {
        let tiles = Tiles::new(&p.schedule, warp);
        if warp.index() >= PRODUCER_WARPS {
            place_code_after_producers();
            match shape.warpgroups() {
                2 => thread::setmaxnreg_inc::<232>(),
                3 => thread::setmaxnreg_inc::<152>(),
                5 => thread::setmaxnreg_inc::<88>(),
                _ => {}
            }
            consume(&kernel, warp.numbered_after(PRODUCER_WARPS), tiles);
        } else {
            if shape.warpgroups() > 1 {
                thread::setmaxnreg_dec::<40>();
            }
            if warp.index() == 0 {
                kernel.produce(warp, tiles);
            } else if kernel.gathers() {
                place_code_after_producers();
                kernel.gather(warp.numbered_after(1), tiles);
            }
        }
    }
}

impl<T: Float16, const M: usize, const N: usize, const MMA_N: usize> Kernel<'_, T, M, N, MMA_N>
where
    [[f32; 8]; MMA_N]: Width,
{
    /// Whether the rows of A come by index. That needs groups, which the ping-pong tile does not serve.
    #[inline(always)]
    fn gathers(&self) -> bool {
        self.shape.consumers == Consumers::Cooperative && self.p.gather.indices != 0
    }

    /// Loads this warp's share of A into every stage. A copy can be fenced for wgmma only when it is complete, so the warp
    /// marks a stage `lag` stages after it has started it. So `lag` must be small enough that acquiring a stage never waits
    /// for one that this warp has yet to mark.
    ///
    /// # Safety
    /// Launched as planned. The warps after the producer call it, numbered from 0, after the ring is published.
    #[inline(always)]
    unsafe fn gather(&self, warp: Warp, tiles: Tiles) {
        let lag = match self.shape.stages() {
            ..4 => 1,
            4..8 => 2,
            8.. => 4,
        };
        // SAFETY: the warp walks the producer's stages in its order, and marks each that it has acquired once.
        let (mut started, mut complete) = unsafe { (self.ring.producer(), self.ring.producer()) };
        let mut backwards = false;
        for tile in tiles {
            // SAFETY: launched as planned.
            let rows = unsafe { GatheringWarp::<M>::new(warp, &self.p.gather, &tile) };
            for i in 0..tile.k_tiles + lag {
                if i < tile.k_tiles {
                    let k = K_TILE * (tile.first_k_tile + if backwards { tile.k_tiles - 1 - i } else { i });
                    // SAFETY: the stage is acquired.
                    unsafe { rows.load(started.acquire().a, k..self.p.schedule.k) };
                }
                cp_async::commit_group();
                if i >= lag {
                    match lag {
                        1 => cp_async::wait_group::<1>(),
                        2 => cp_async::wait_group::<2>(),
                        _ => cp_async::wait_group::<4>(),
                    }
                    tma::fence_proxy_async();
                    warp.sync();
                    // SAFETY: the stage was acquired above, and all lanes' copies into it are complete and fenced.
                    unsafe {
                        let stage = complete.acquire_unchecked();
                        if warp.elect() {
                            stage.mark_full();
                        }
                    }
                }
            }
            backwards ^= self.p.schedule.serpentine_k != 0;
        }
    }

    /// The producer: fills a stage for each K tile of each tile.
    ///
    /// # Safety
    /// Launched as planned. One warp calls it, after the ring is published.
    #[inline(always)]
    unsafe fn produce(&self, warp: Warp, mut tiles: Tiles) {
        // SAFETY: each stage that is acquired below is filled by one lane, once all have reached the election.
        let mut ring = unsafe { self.ring.producer() };
        let (mut backwards, mut wave) = (false, 0);
        for mut tile in &mut tiles {
            if self.shape.consumers == Consumers::Swapped {
                tile = swapped::evened(&self.p.schedule, tile, &mut wave);
            }
            for i in 0..tile.k_tiles {
                let stage = ring.acquire();
                let k_tile = tile.first_k_tile + if backwards { tile.k_tiles - 1 - i } else { i };
                if warp.elect() {
                    // SAFETY: this thread alone fills the stage, which is acquired.
                    unsafe { self.load(stage, &tile, k_tile * K_TILE) };
                }
            }
            if self.stages_residual(&tile) {
                // SAFETY: this warp is the ring's producer.
                unsafe { self.load_residual(warp, &mut ring, &tile) };
            }
            // The next tile then starts at the end of K where this one stopped, which is the freshest in L2.
            backwards ^= self.p.schedule.serpentine_k != 0;
        }
        tiles.report_bad_offsets();
    }

    /// Starts loading the operands from column `k` on.
    ///
    /// # Safety
    /// One thread calls it, with a stage that it has acquired.
    #[inline(always)]
    unsafe fn load(&self, stage: StageRef<Stage<T, M, MMA_N>>, tile: &Tile, k: u32) {
        let (shape, a_rows) = (self.shape, self.p.a_rows);
        // SAFETY: TMA keeps within the maps, and always delivers whole boxes, so the stage gets the bytes it expects.
        unsafe {
            stage.expect((a_rows + 2 * shape.columns) * PANEL_ROW_BYTES);
            for slot in 0..2 {
                let (row, map) = (slot as u32 * shape.columns, self.maps.generic(WEIGHT_MAPS[slot]));
                stage.weights.load_by_tma(row, map, [k, tile.column, tile.group], stage.full);
            }
            if self.gathers() {
                return;
            }
            for a_box in 0..shape.a_boxes() {
                let (row, map) = (a_box * (a_rows / shape.a_boxes()), self.maps.generic(A_MAP));
                stage.a.load_by_tma(row, map, [k, self.first_loaded_row(tile) + row, tile.batch], stage.full);
            }
        }
    }

    /// A consumer: multiplies and stores its share of the tiles.
    ///
    /// # Safety
    /// Launched as planned. Every consumer warp calls it, numbered from 0, after the ring is published.
    #[inline(always)]
    unsafe fn consume<const SLABS: usize>(&self, warp: Warp, tiles: Tiles) {
        let is_ping_pong = self.shape.consumers == Consumers::PingPong;
        // SAFETY: the producer walks the same tiles, so it fills every stage that is waited for, and `multiply` releases
        // a stage only after its MMA has ended. The ping-pong lets a warpgroup start only when every earlier stage has
        // been full, so one that skipped some cannot mistake a barrier's phase.
        let (warpgroup, mut ring) = unsafe { (Warpgroup::of(warp), self.ring.consumer(warp)) };
        // SAFETY: the two warpgroups take the tiles alternately, and `multiply` waits and passes once.
        let ping_pong = unsafe { PingPong::new(warpgroup, if is_ping_pong { 2 } else { 1 }) };
        let row_offset = if is_ping_pong { 0 } else { 64 * warpgroup.index() };
        let mut next_warpgroup = 0;

        ping_pong.start();
        if !is_ping_pong && !self.gathers() {
            self.clear_unloaded_rows(warp, warpgroup);
        }
        for tile in tiles {
            let first_row = self.first_loaded_row(&tile) + row_offset;
            if is_ping_pong {
                let owner = next_warpgroup;
                next_warpgroup ^= 1;
                if owner != warpgroup.index() {
                    ring.skip(tile.k_tiles);
                    continue;
                }
            } else if self.p.skips_empty_rows != 0 && first_row >= tile.row_end {
                // A small group's last tile is often half empty, and then this warpgroup only frees the stages.
                for _ in 0..tile.k_tiles {
                    let stage = ring.wait();
                    warp.sync();
                    ring.release(stage);
                }
                continue;
            }

            // SAFETY: launched as planned, and the tile is this CTA's.
            let epilogue = unsafe { Epilogue::new(&self.p.output, &self.p.schedule, &tile) };
            let rows = |slab: usize| {
                // SAFETY: no other warp has these 16 rows of the tile.
                unsafe {
                    WarpRows::<N>::new(
                        epilogue,
                        warp,
                        first_row + 64 * slab as u32 + 16 * (warp.index() % 4),
                        0,
                    )
                }
            };
            if self.shape.has_linear_epilogue() {
                rows(0).prefetch_residual();
            }
            let accumulators =
                Self::multiply::<SLABS>(warpgroup, &mut ring, ping_pong, row_offset, tile.k_tiles);
            for slab in 0..SLABS {
                let residual = #[inline(always)]
                || Self::take_residual(warp, &mut ring);
                self.store(warp, rows(slab), &accumulators[slab], (self.stages_residual(&tile), residual));
            }
        }
        ping_pong.finish(next_warpgroup);
        tma::wait_group_read();
    }

    /// The main loop: `A Wᵀ` for a warpgroup's rows of one tile. One K tile's MMA is always in flight.
    #[inline(always)]
    fn multiply<const SLABS: usize>(
        warpgroup: Warpgroup,
        ring: &mut Consumer<Stage<T, M, MMA_N>>,
        ping_pong: PingPong,
        row_offset: u32,
        k_tiles: u32,
    ) -> [Accumulator<MMA_N>; SLABS] {
        // SAFETY: the warpgroup's rows lie within the tile.
        let a = |stage: StageRef<Stage<T, M, MMA_N>>| unsafe { stage.a.slabs::<SLABS>(row_offset) };

        ping_pong.wait();
        let mut previous = ring.wait();
        let mut accumulators = warpgroup.mma_abt(&a(previous), previous.weights);
        for _ in 1..k_tiles {
            let stage = ring.wait();
            accumulators = warpgroup.mma_abt_add(accumulators, &a(stage), stage.weights);
            warpgroup.wait_for_all_but_latest();
            ring.release(previous);
            previous = stage;
        }
        ping_pong.pass();
        let accumulators = accumulators.wait();
        ring.release(previous);
        accumulators
    }

    /// Applies the epilogue to a warp's rows.
    #[inline(always)]
    fn store(
        &self,
        warp: Warp,
        rows: WarpRows<N>,
        accumulator: &Accumulator<MMA_N>,
        staged_residual: (bool, impl FnMut() -> [[u32; 4]; N]),
    ) {
        let (by_tma, is_linear) =
            (self.shape.stores_by_tma() && self.p.store_by_tma != 0, self.shape.has_linear_epilogue());
        let slots = [accumulator.columns(0), accumulator.columns(N)];
        // SAFETY: if it is used, the buffer is this warp's and the map is C's. `consume` waits for the store at its end.
        unsafe {
            let to = (self.store_buffers.get(warp.index()), self.maps.generic(C_MAP));
            rows.store_by_tma_if(by_tma, to, T::DTYPE, is_linear, &slots, staged_residual);
        }
    }

    /// The row of A at the top of a stage. The last tile is shifted up until its last row is A's last, because TMA is
    /// slow to fill rows with zeros. It stores only the rows that are its own.
    #[inline(always)]
    pub fn first_loaded_row(&self, tile: &Tile) -> u32 {
        tile.row.min(self.p.schedule.m.saturating_sub(self.p.a_rows))
    }

    /// Where A has fewer rows than a tile, zeroes this warp's share of the others in every stage.
    #[inline(always)]
    fn clear_unloaded_rows(&self, warp: Warp, warpgroup: Warpgroup) {
        let rows = self.p.a_rows.max(16 * warp.index())..16 * warp.index() + 16;
        // SAFETY: no load ever fills these rows, and the fence and the barrier come before the MMAs that read them.
        unsafe {
            for stage in rolled(0..if rows.is_empty() { 0 } else { self.shape.stages() }) {
                self.ring.stages().get(stage).a.clear_rows(warp, rows.clone());
            }
            tma::fence_proxy_async();
            Barrier::Warpgroup(warpgroup.index()).sync(128);
        }
    }
}
