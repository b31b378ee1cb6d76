//! The 16-bit dual GEMM on Hopper. Blocks are persistent. One warp loads by TMA, and each consumer
//! warpgroup multiplies 64 rows of A by gate and up together, which lie one after the other in a stage.
//! Consumers either divide a tile's rows, or take whole tiles in turn.

use core::mem::offset_of;

use super::epilogue::{self, Gate};
use super::schedule::{self, Tile, Tiles};
use crate::abi::gemm::{STEP, WgmmaParams, WgmmaTile};
use crate::abi::swizzle::{self, PANEL_ROW_BYTES};
use crate::old_tile::{Element, Ring, SharedTile, Stage, Sums, producer_first, warp, warpgroup};
use crate::ptx::param::ParamAddress;
use crate::ptx::warp::{elect, lane_id, sync_warp};
use crate::ptx::wgmma::Width as Accumulator;
use crate::ptx::{math, shared, thread, tma};

/// What producer and consumers both know.
struct Block<'a> {
    shape: WgmmaTile,
    p: &'a WgmmaParams,
    maps: ParamAddress,
    ring: Ring,
    tiles: Tiles<'a>,
    next_tile: u32,
}

/// The first of the two named barriers at which consumers wait for their turn.
const TURNS: u32 = 1;

/// The kernel. A consumer has `M` times 64 rows. `N` is the tile's columns in blocks of 16, and `BOTH` is twice that.
///
/// # Safety
/// Launched as planned. Both roles walk the same tiles and steps, so they agree on the ring's stages.
#[inline(always)]
pub unsafe fn run<T: Element, const M: usize, const N: usize, const BOTH: usize>(
    shape: WgmmaTile,
    p: &WgmmaParams,
    maps: ParamAddress,
) where
    [[f32; 8]; BOTH]: Accumulator,
{
    let ring = Ring::new(shared::base() + shape.barrier_offset(), shape.stages(), false);
    let warp = warp::index();
    if warp == 0 && elect() {
        tma::prefetch_map(maps.generic(offset_of!(WgmmaParams, a)));
        tma::prefetch_map(maps.generic(offset_of!(WgmmaParams, gate)));
        tma::prefetch_map(maps.generic(offset_of!(WgmmaParams, up)));
        ring.init(4 * shape.consumers() / shape.products());
    }
    ring.publish();
    thread::griddep_launch_dependents();

    let next_tile = thread::block_idx_x();
    let mut block = Block { shape, p, maps, ring, tiles: Tiles::new(&p.schedule), next_tile };
    if warp >= 4 {
        producer_first();
        match shape.consumers() {
            2 => thread::setmaxnreg_inc::<232>(),
            3 => thread::setmaxnreg_inc::<152>(),
            5 => thread::setmaxnreg_inc::<88>(),
            _ => {}
        }
        block.consume::<T, M, N, BOTH>(warp - 4);
    } else {
        if shape.consumers() > 1 {
            thread::setmaxnreg_dec::<40>();
        }
        if warp == 0 {
            block.produce();
            schedule::report_bad_offsets(&p.schedule);
        }
    }
}

impl Block<'_> {
    /// This block's next tile.
    ///
    /// # Safety
    /// Launched as planned. Collective over the warp.
    #[inline(always)]
    unsafe fn tile(&mut self) -> Option<Tile> {
        let tile = self.tiles.get(self.next_tile);
        self.next_tile += thread::grid_dim_x();
        tile
    }

    /// The first row that is loaded. The last tile moves up to end with A, and stores only its own rows.
    #[inline(always)]
    fn first_row(&self, tile: &Tile) -> u32 {
        tile.row.min(self.p.schedule.m.saturating_sub(self.p.a_rows))
    }

    /// Zeroes this warp's rows of A in every stage, as far as no load will ever fill them.
    ///
    /// # Safety
    /// Collective over each consumer warpgroup, before its first product.
    #[inline(always)]
    unsafe fn clear_unloaded_rows(&self, warp: u32) {
        for stage in 0..if 16 * warp + 16 > self.p.a_rows { math::opaque(self.shape.stages()) } else { 0 } {
            for four in 0..4 {
                let row = 16 * warp + 4 * four + lane_id() / 8;
                let address = shared::base() + stage * self.shape.stage_bytes() + row * PANEL_ROW_BYTES;
                shared::st_v4_if(address + lane_id() % 8 * 16, [0; 4], row >= self.p.a_rows);
            }
        }
        tma::fence_proxy_async();
        thread::bar_sync(1 + warp / 4, 128);
    }

    #[inline(always)]
    fn address(&self, stage: Stage) -> u32 {
        shared::base() + stage.index * self.shape.stage_bytes()
    }

    /// # Safety
    /// Launched as planned; one whole warp calls it.
    #[inline(always)]
    unsafe fn produce(&mut self) {
        let mut backwards = false;
        while let Some(tile) = self.tile() {
            for step in 0..tile.steps {
                let stage = self.ring.acquire();
                let step = if backwards { tile.steps - 1 - step } else { step };
                if elect() {
                    self.load(stage, &tile, (tile.first_step + step) * STEP);
                }
            }
            // The next tile starts where this one ended, on what is freshest in L2.
            backwards = !backwards;
        }
    }

    /// Fills a stage.
    ///
    /// # Safety
    /// One thread calls it, with a stage it has acquired. TMA keeps within the maps, and always delivers
    /// whole boxes, so the stage gets the bytes it expects.
    #[inline(always)]
    unsafe fn load(&self, stage: Stage, tile: &Tile, k: u32) {
        let (shape, weights) = (self.shape, [k, tile.column, tile.group]);
        let copy = |first_row: u32, map: usize, at: [u32; 3]| {
            let to = self.address(stage) + first_row * PANEL_ROW_BYTES;
            tma::load_3d(to, self.maps.generic(map), at, stage.full);
        };
        stage.expect((self.p.a_rows + 2 * shape.columns) * PANEL_ROW_BYTES);
        copy(shape.rows, offset_of!(WgmmaParams, gate), weights);
        copy(shape.rows + shape.columns, offset_of!(WgmmaParams, up), weights);
        for part in 0..shape.a_boxes() {
            let row = part * (self.p.a_rows / shape.a_boxes());
            copy(row, offset_of!(WgmmaParams, a), [k, self.first_row(tile) + row, tile.batch]);
        }
    }

    /// # Safety
    /// Launched as planned; every consumer warp calls it, with its number among them.
    #[inline(always)]
    unsafe fn consume<T: Element, const M: usize, const N: usize, const BOTH: usize>(&mut self, warp: u32)
    where
        [[f32; 8]; BOTH]: Accumulator,
    {
        let (in_turns, consumer, schedule) = (self.shape.in_turns, warp / 4, &self.p.schedule);
        let (row, mut turn) = (if in_turns { 0 } else { 64 * consumer }, 0);
        let mut sums = [Sums::<BOTH>::ZERO; M];
        if !in_turns {
            self.clear_unloaded_rows(warp);
        } else if consumer == 1 {
            thread::bar_arrive(TURNS, 256);
        }
        while let Some(tile) = self.tile() {
            if in_turns {
                turn ^= 1;
                if turn == consumer {
                    self.ring.pass_over(tile.steps);
                    continue;
                }
            } else if schedule.offsets != 0 && self.first_row(&tile) + row >= tile.row_end {
                // A group's last tile is often half empty. Without groups, blocks that keep in step share their
                // weights in L2, which is worth more.
                for _ in 0..tile.steps {
                    let stage = self.ring.next_full();
                    sync_warp();
                    self.ring.release(stage);
                }
                continue;
            }
            let function = Gate::new(&self.p.output, tile.group);
            self.multiply::<T, M, BOTH>(&mut sums, consumer, row, tile.steps);
            for m in 0..M {
                let row = self.first_row(&tile) + row + 64 * m as u32 + 16 * (warp % 4);
                self.store::<N>(&tile, function, [warp, row], sums[m].columns(0), &sums[m].columns(N));
            }
        }
        if in_turns && turn == consumer {
            thread::bar_sync(TURNS + consumer, 256);
        }
        tma::wait_group_read();
    }

    /// The sum over `steps` stages, for the rows from `row` on. One step's products are always in flight.
    ///
    /// # Safety
    /// Collective over the warpgroup, and `steps` is positive. A stage is released after its products end. A turn
    /// starts when every earlier stage has been full, so a consumer that passed over some cannot mistake a phase.
    #[inline(always)]
    unsafe fn multiply<T: Element, const M: usize, const BOTH: usize>(
        &mut self,
        sums: &mut [Sums<BOTH>; M],
        consumer: u32,
        row: u32,
        steps: u32,
    ) where
        [[f32; 8]; BOTH]: Accumulator,
    {
        let mut start = #[inline(always)]
        |block: &mut Self, add: bool| {
            let stage = block.ring.next_full();
            let weights = SharedTile::at(block.address(stage) + block.shape.rows * PANEL_ROW_BYTES);
            for m in 0..M {
                let a =
                    SharedTile::<T, 4, 4>::at(block.address(stage) + (row + 64 * m as u32) * PANEL_ROW_BYTES);
                warpgroup::mma_abt(&mut sums[m], &a, weights, add);
            }
            stage
        };
        if self.shape.in_turns {
            thread::bar_sync(TURNS + consumer, 256);
        }
        let mut previous = start(self, false);
        for _ in 1..steps {
            let stage = start(self, true);
            warpgroup::wait::<M>();
            self.ring.release(previous);
            previous = stage;
        }
        if self.shape.in_turns {
            thread::bar_arrive(TURNS + (consumer ^ 1), 256);
        }
        warpgroup::wait::<0>();
        self.ring.release(previous);
        for m in 0..M {
            warpgroup::settle(&mut sums[m]);
        }
    }

    /// Stores a warp's 16 rows from `row` on, as C or as a part of a split sum.
    ///
    /// # Safety
    /// Launched as planned. Collective over the warp, whose rows of the tile these are.
    #[inline(always)]
    unsafe fn store<const N: usize>(
        &self,
        tile: &Tile,
        function: Gate,
        [warp, row]: [u32; 2],
        gate: Sums<N>,
        up: &Sums<N>,
    ) {
        let (output, schedule) = (&self.p.output, &self.p.schedule);
        if schedule.splits.get() > 1 {
            epilogue::store_partial(output, schedule, tile, [row, tile.column], &gate, up);
        } else {
            let pairs = function.apply_all(output, gate, up);
            if self.shape.stores_by_tma()
                && self.p.store_by_tma != 0
                && row >= tile.row
                && row + 16 <= tile.row_end
            {
                self.store_by_tma(warp, [tile.column, row, tile.batch], pairs);
            } else {
                epilogue::store(output, schedule.n, tile, row, tile.column, pairs);
            }
        }
        sync_warp();
    }

    /// Sends a warp's 16 rows of C through its own part of shared memory. The store overlaps the next tile.
    ///
    /// # Safety
    /// Collective over the warp, whose rows these are. The last store has read the buffer before it is
    /// written again, and the fence puts those writes before the next store.
    #[inline(always)]
    unsafe fn store_by_tma<const N: usize>(
        &self,
        warp: u32,
        [column, row, batch]: [u32; 3],
        pairs: [[u32; 4]; N],
    ) {
        let width = self.shape.store_columns();
        let buffer = shared::base() + self.shape.output_offset() + warp * 32 * self.shape.columns;
        tma::wait_group_read();
        sync_warp();
        for block in 0..N {
            let (panel, within) = (16 * block as u32 / width, 16 * block as u32 % width);
            let offset = swizzle::offset(2 * width, lane_id() % 16, within / 8 + lane_id() / 16);
            shared::stmatrix(buffer + panel * 32 * width + offset, pairs[block]);
        }
        tma::fence_proxy_async();
        sync_warp();
        if elect() {
            let map = self.maps.generic(offset_of!(WgmmaParams, c));
            for panel in 0..self.shape.columns / width {
                tma::store_3d(map, [column + panel * width, row, batch], buffer + panel * 32 * width);
            }
            tma::commit_group();
        }
    }
}
