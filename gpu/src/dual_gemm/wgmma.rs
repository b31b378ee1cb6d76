//! The 16-bit dual GEMM on Hopper. Blocks are persistent. One warp loads by TMA, and each consumer
//! warpgroup multiplies 64 rows of A by gate and up together, which lie one after the other in a stage.

use core::mem::offset_of;

use super::epilogue::{self, Gate};
use super::schedule::{self, Tile, Tiles};
use crate::abi::dual_gemm::{STEP, WgmmaParams, WgmmaTile};
use crate::abi::swizzle::{self, PANEL_ROW_BYTES};
use crate::ptx::param::ParamAddress;
use crate::ptx::warp::{elect, lane_id, sync_warp};
use crate::ptx::wgmma::Accumulator;
use crate::ptx::{math, shared, thread, tma};
use crate::tile::{Element, Ring, SharedTile, Stage, Sums, producer_first, warp, warpgroup};

/// What producer and consumers both know.
struct Block<'a> {
    shape: WgmmaTile,
    p: &'a WgmmaParams,
    maps: ParamAddress,
    ring: Ring,
    tiles: Tiles<'a>,
    next_tile: u32,
}

/// The kernel. `N` is the tile's columns in blocks of 16, and `BOTH` is twice that.
///
/// # Safety
/// Launched as planned. Both roles walk the same tiles and steps, so they agree on the ring's stages.
#[inline(always)]
pub unsafe fn run<T: Element, const N: usize, const BOTH: usize>(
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
        ring.init(4 * shape.consumers());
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
            _ => {}
        }
        block.consume::<T, N, BOTH>(warp - 4);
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
        tile.row.min(self.p.schedule.m - self.p.a_rows)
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
        copy(0, offset_of!(WgmmaParams, a), [k, self.first_row(tile), tile.batch]);
    }

    /// # Safety
    /// Launched as planned; every consumer warp calls it, with its number among them.
    #[inline(always)]
    unsafe fn consume<T: Element, const N: usize, const BOTH: usize>(&mut self, warp: u32)
    where
        [[f32; 8]; BOTH]: Accumulator,
    {
        let (output, schedule) = (&self.p.output, &self.p.schedule);
        let mut sums = Sums::<BOTH>::ZERO;
        self.clear_unloaded_rows(warp);
        while let Some(tile) = self.tile() {
            // A group's last tile is often half empty. Without groups, blocks that keep in step share their
            // weights in L2, which is worth more.
            if schedule.offsets != 0 && self.first_row(&tile) + warp / 4 * 64 >= tile.row_end {
                for _ in 0..tile.steps {
                    let stage = self.ring.next_full();
                    sync_warp();
                    self.ring.release(stage);
                }
                continue;
            }
            let function = Gate::new(output, tile.group);
            self.multiply::<T, BOTH>(&mut sums, warp / 4 * 64, tile.steps);

            let (row, gate, up) =
                (self.first_row(&tile) + 16 * warp, sums.columns::<N>(0), sums.columns::<N>(N));
            if schedule.splits.get() > 1 {
                epilogue::store_partial(output, schedule, &tile, [row, tile.column], &gate, &up);
            } else {
                let pairs = function.apply_all(output, gate, &up);
                if self.p.store_by_tma != 0 && row >= tile.row && row + 16 <= tile.row_end {
                    self.store_by_tma(warp, [tile.column, row, tile.batch], pairs);
                } else {
                    epilogue::store(output, schedule.n, &tile, row, tile.column, pairs);
                }
            }
            sync_warp();
        }
        tma::wait_group_read();
    }

    /// The sum over `steps` stages, for the 64 rows from `row`. One product is always in flight.
    ///
    /// # Safety
    /// Collective over the warpgroup, and `steps` is positive. A stage is released after its product ends.
    #[inline(always)]
    unsafe fn multiply<T: Element, const BOTH: usize>(&mut self, sums: &mut Sums<BOTH>, row: u32, steps: u32)
    where
        [[f32; 8]; BOTH]: Accumulator,
    {
        let mut start = #[inline(always)]
        |block: &mut Self, add: bool| {
            let stage = block.ring.next_full();
            let a = SharedTile::<T, 4, 4>::at(block.address(stage) + row * PANEL_ROW_BYTES);
            let weights = SharedTile::at(block.address(stage) + block.shape.rows * PANEL_ROW_BYTES);
            warpgroup::mma_abt(sums, &a, weights, add);
            stage
        };
        let mut previous = start(self, false);
        for _ in 1..steps {
            let stage = start(self, true);
            warpgroup::wait::<1>();
            self.ring.release(previous);
            previous = stage;
        }
        warpgroup::wait::<0>();
        self.ring.release(previous);
        warpgroup::settle(sums);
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
