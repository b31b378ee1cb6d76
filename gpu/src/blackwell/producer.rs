//! The warp that fills the stages.
//!
//! Values come by TMA, and so do whole blocks of blocked scales. The warp's lanes copy the rest: values whose rows are
//! not 16-byte aligned, and scales that are row-major, start within a block, or reach the end of K. The lanes write
//! zeros past that end, because the padding of blocked scales may hold NaN.

use core::mem::offset_of;
use core::ops::Range;

use super::Stage;
use crate::abi::TensorMap;
use crate::abi::blackwell::{
    Fp4Operand, Fp4Params, Fp4Tile, K_TILE, ROW_SCALE_BYTES, ROW_VALUE_BYTES, TILE_ROWS,
};
use crate::gemm::schedule::Tiles;
use crate::ptx::param::ParamAddress;
use crate::ptx::warp::{lane_id, lane_id_here};
use crate::ptx::{blackwell, cp_async, shared};
use crate::tile::blackwell::{MMA_STEPS, Nvfp4Tile, SCALE_BLOCK_ROWS};
use crate::tile::compiler::rolled;
use crate::tile::load::{self, RowLoader};
use crate::tile::{Ring, Team, Warp};

/// Fills a stage for each K tile of each tile, and then waits until every stage has been given back.
///
/// # Safety
/// Launched as planned. One warp calls it, after the ring is published.
#[inline(always)]
pub unsafe fn produce<const MMA_N: usize>(
    shape: Fp4Tile,
    (p, address): (&Fp4Params, ParamAddress),
    ring: Ring<Stage<MMA_N>>,
    warp: Warp,
    tiles: Tiles,
) {
    // SAFETY: each stage that is acquired below gets one arrival, from one lane, once all have reached the election.
    let mut ring = unsafe { ring.producer() };
    for tile in tiles {
        let share = #[inline(always)]
        |index: usize, batch: u32, row: u32, place: Range<u32>| {
            let map = address.generic(offset_of!(Fp4Params, maps) + index * size_of::<TensorMap>());
            Share::new(&p.operands[index], map, [batch, row, p.schedule.k], place)
        };
        let a = share(0, tile.batch, tile.row, 0..TILE_ROWS);
        let slot_0 = share(1, tile.group, tile.column, 0..shape.columns);
        let slot_1 = share(2, tile.group, tile.column, shape.columns..2 * shape.columns);

        for k_tile in 0..tile.k_tiles {
            let stage = ring.acquire();
            // SAFETY: the stage is acquired, and the three shares are disjoint. It is full once the lanes' copies and the
            // bytes that come by TMA have all arrived, and the warp's barrier orders the lanes' stores before that.
            unsafe {
                let by_tma = a.copy_by_lanes(stage.a, k_tile)
                    + slot_0.copy_by_lanes(stage.weights, k_tile)
                    + slot_1.copy_by_lanes(stage.weights, k_tile);
                if by_tma < shape.stage_bytes() {
                    blackwell::hold_until_copied(stage.full);
                }
                warp.sync();
                if warp.elect() {
                    stage.expect(by_tma);
                    a.load_by_tma(stage.a, k_tile, stage.full);
                    slot_0.load_by_tma(stage.weights, k_tile, stage.full);
                    slot_1.load_by_tma(stage.weights, k_tile, stage.full);
                }
            }
        }
    }
    // A `tcgen05.commit` arrives some time after it is issued, and the CTA must still be there.
    for _ in rolled(0..shape.stages) {
        ring.acquire();
    }
}

/// One operand's rows of a tile.
struct Share<'a> {
    operand: &'a Fp4Operand,
    map: u64,
    batch: u32,
    /// Its first row, in the operand.
    row: u32,
    k: u32,
    /// Its 64 or 128 rows in a stage.
    place: Range<u32>,
    /// Where the scales of this lane's rows start. Lane `l` has rows `l`, `l + 32` and so on.
    scale_rows: [u64; 4],
    /// How many K tiles have scales that TMA can copy as they lie, and where those start.
    block_k_tiles: u32,
    block: u64,
}

impl<'a> Share<'a> {
    #[inline(always)]
    fn new(operand: &'a Fp4Operand, map: u64, [batch, row, k]: [u32; 3], place: Range<u32>) -> Self {
        let (matrix, mut scale_rows) = (&operand.matrix, [0; 4]);
        let in_tensor = |row: u32| operand.first_scale_row + row * operand.scale_row_step;
        for index in 0..4 {
            scale_rows[index] = matrix.scale_row(batch, in_tensor(row + 32 * index as u32 + lane_id()));
        }
        let is_block = (place.end - place.start == SCALE_BLOCK_ROWS)
            & (matrix.blocked != 0)
            & (matrix.scales.alignment() == 16)
            & (operand.scale_row_step == 1)
            & in_tensor(row).is_multiple_of(SCALE_BLOCK_ROWS)
            & (row < operand.rows);
        let (block_k_tiles, block) =
            (if is_block { k / K_TILE } else { 0 }, matrix.scale_row(batch, in_tensor(row)));
        Self { operand, map, batch, row, k, place, scale_rows, block_k_tiles, block }
    }

    #[inline(always)]
    fn rows(&self) -> u32 {
        self.place.end - self.place.start
    }

    /// Starts copying all of a K tile that TMA cannot, and returns the bytes that are left to TMA.
    ///
    /// # Safety
    /// Launched as planned. The whole warp calls it, with a tile of a stage that it has acquired.
    #[inline(always)]
    unsafe fn copy_by_lanes<const R: usize>(&self, to: Nvfp4Tile<R>, k_tile: u32) -> u32 {
        let (operand, mut by_tma) = (self.operand, 0);
        if operand.has_map != 0 {
            by_tma += self.rows() * ROW_VALUE_BYTES;
        } else {
            let (rows, bytes) = (self.row..operand.rows, k_tile * ROW_VALUE_BYTES..self.k / 2);
            let mut loader = RowLoader::new(&operand.matrix.values, self.batch, rows, bytes, lane_id_here());
            // SAFETY: the ranges lie within the operand, and the caller's promise.
            unsafe { loader.load_next(to.values(), self.place.clone(), 32) };
        }
        if k_tile < self.block_k_tiles {
            by_tma += self.rows() * ROW_SCALE_BYTES;
        } else {
            // SAFETY: the caller's promise.
            unsafe { self.copy_scales(to, k_tile) };
        }
        by_tma
    }

    /// # Safety
    /// As [`Self::copy_by_lanes`].
    #[inline(always)]
    unsafe fn copy_scales<const R: usize>(&self, to: Nvfp4Tile<R>, k_tile: u32) {
        let (matrix, lane) = (&self.operand.matrix, lane_id_here());
        // The shared address of this lane's word, its global address, and how many of its scales exist.
        let word = #[inline(always)]
        |index: usize, step: u32| {
            let (row, first) = (32 * index as u32 + lane, k_tile * ROW_SCALE_BYTES + 4 * step);
            let exists = self.row + row < self.operand.rows;
            let valid = if exists { (self.k / 16).saturating_sub(first).min(4) } else { 0 };
            (
                to.scale_address(self.place.start + row, step),
                self.scale_rows[index] + matrix.scale_offset(first),
                valid,
            )
        };
        for index in 0..self.rows() as usize / 32 {
            if matrix.scales.alignment() >= 4 {
                for step in 0..MMA_STEPS as u32 {
                    let (to, from, valid) = word(index, step);
                    // SAFETY: the word is aligned and this lane's, and only scales that exist are read.
                    unsafe { cp_async::copy::<4>(to, from, valid) };
                }
            } else {
                for step in rolled(0..MMA_STEPS as u32) {
                    let (to, from, valid) = word(index, step);
                    // SAFETY: as above, a byte at a time.
                    unsafe { shared::st_u32(to, load::words::<1>(from, valid, 1)[0]) };
                }
            }
        }
    }

    /// Starts loading what [`Self::copy_by_lanes`] has left.
    ///
    /// # Safety
    /// Launched as planned. One lane calls it, and the barrier `full` expects those bytes.
    #[inline(always)]
    unsafe fn load_by_tma<const R: usize>(&self, to: Nvfp4Tile<R>, k_tile: u32, full: u32) {
        if self.operand.has_map != 0 {
            let corner = [k_tile * ROW_VALUE_BYTES, self.row, self.batch];
            // SAFETY: TMA keeps within the map, whose box is this share's rows of one K tile.
            unsafe {
                blackwell::load_box(to.values().row_address(0, self.place.start), self.map, corner, full)
            };
        }
        if k_tile < self.block_k_tiles {
            let bytes = SCALE_BLOCK_ROWS * ROW_SCALE_BYTES;
            let from = self.block + k_tile as u64 * bytes as u64;
            // SAFETY: the block's first row exists, so its padding does too. A stage has the same layout.
            unsafe { blackwell::load_bytes(to.scale_address(self.place.start, 0), from, bytes, full) };
        }
    }
}
