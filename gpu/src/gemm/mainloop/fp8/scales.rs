//! Brings the scales to the consumers. They may have any float type and any strides, which TMA could not take, so a
//! spare warp of the producer's warpgroup loads and widens them for each consumer warpgroup.

use core::mem::offset_of;

use crate::abi::gemm::fp8::{Fp8Params, Fp8Tile, ScaleTable};
use crate::gemm::schedule::Tile;
use crate::ptx::param::ParamAddress;
use crate::ptx::shared;
use crate::ptx::warp::{lane_id, lane_id_here};
use crate::tile::compiler::zero_varying_with;
use crate::tile::{Accumulator, Vectors, Warp, float, lane_column, shared_struct};

shared_struct! {
    /// The f32 scales of one K tile, for one warpgroup.
    pub struct Scales {
        /// Word `i` of vector `8 * half + r` is that of row `32 * half + 8 * i + r`, so a lane's two are adjacent.
        rows: Vectors<16>,
        /// Word `8 * slot + fragment` is that of those 16 columns. It is 1 where the weights are scaled by column.
        weights: Vectors<4>,
    }
}

const _: () = assert!(<Scales as crate::tile::InShared>::BYTES == Fp8Tile::SCALE_BYTES);

/// The scales of one K tile that a consumer's lane needs.
#[derive(Clone, Copy)]
pub struct LaneScales {
    /// Those of its two rows.
    rows: [f32; 2],
    /// For each slot, those of the tile's fragments.
    weights: [[f32; 8]; 2],
}

impl LaneScales {
    /// What the products of a slot's `fragment` are multiplied by, in each of the lane's rows.
    #[inline(always)]
    pub fn factors(&self, slot: usize, fragment: usize) -> [f32; 2] {
        [self.rows[0] * self.weights[slot][fragment], self.rows[1] * self.weights[slot][fragment]]
    }
}

impl Scales {
    /// This lane's. A run of columns that has one scale takes one load and one register.
    #[inline(always)]
    pub fn read(self, warp: Warp, shape: Fp8Tile) -> LaneScales {
        let vector = warp.index() / 2 % 2 * 8 + lane_id() / 4;
        // SAFETY: the words are in the vector, and the holder may read them.
        let [upper, lower] =
            unsafe { shared::ld_v2(self.rows.vector_address(vector) + warp.index() % 2 * 8) };
        let mut weights = [[0.0; 8]; 2];
        for word in 0..16 {
            let (slot, fragment) = (word as usize / 8, word as usize % 8);
            let column = 16 * fragment as u32;
            weights[slot][fragment] = if column < shape.columns && column.is_multiple_of(shape.scale_columns)
            {
                // SAFETY: the word is in bounds, and the holder may read it.
                f32::from_bits(unsafe { shared::ld_u32(self.weights.word_address(word)) })
            } else {
                weights[slot][fragment - 1]
            };
        }
        LaneScales { rows: [f32::from_bits(upper), f32::from_bits(lower)], weights }
    }
}

/// A warpgroup's scales for a few K tiles, in the registers of a warp. Adjacent lanes have adjacent K tiles, as memory
/// has, so that a load touches few lines.
pub struct ScaleBatch {
    /// Those of rows `lane / 4`, that plus 8, and so on.
    rows: [[u32; 4]; 2],
    /// For each slot, that of the fragment `lane / 4`.
    weights: [u32; 2],
}

impl ScaleBatch {
    pub const K_TILES: u32 = 4;
    pub const LANES_PER_K_TILE: u32 = 32 / Self::K_TILES;

    /// Loads those of the 64 rows of A from `first_row` on, from `k_tile` on.
    ///
    /// # Safety
    /// Launched as planned, `tile` exists, and earlier launches have ended.
    #[inline(always)]
    pub unsafe fn load(p: &Fp8Params, tile: &Tile, first_row: u32, k_tile: u32) -> Self {
        let lane = lane_id_here();
        let (line, k_tile) = (lane / Self::K_TILES, k_tile + lane % Self::K_TILES);
        let (exists, mut batch) = (k_tile < tile.k_tile_end(), Self { rows: [[0; 4]; 2], weights: [0; 2] });
        // SAFETY: only the tile's K tiles are loaded.
        unsafe {
            for i in 0..8 {
                let row = first_row + line + 8 * i as u32;
                batch.rows[i / 4][i % 4] = load(&p.a_scales, [tile.batch, row, k_tile], exists).to_bits();
            }
            for slot in 0..2 {
                let scale =
                    load(&p.weight_scales[slot], [tile.group, tile.column + 16 * line, k_tile], exists);
                batch.weights[slot] = if p.scales_by_column == 0 { scale } else { 1.0 }.to_bits();
            }
        }
        batch
    }

    /// Whether this lane has a share of the batch's K tile `index`.
    #[inline(always)]
    pub fn is_held_by_this_lane(index: u32) -> bool {
        lane_id() % Self::K_TILES == index
    }

    /// Writes this lane's share of its K tile's scales.
    ///
    /// # Safety
    /// `to` is for the lanes of that K tile to write.
    #[inline(always)]
    pub unsafe fn store(&self, to: Scales) {
        let line = lane_id() / Self::K_TILES;
        for i in 0..2 {
            // SAFETY: each of those lanes has its own places.
            unsafe {
                to.rows.write(8 * i + line, self.rows[i as usize]);
                shared::st_u32(to.weights.word_address(8 * i + line), self.weights[i as usize]);
            }
        }
    }
}

/// Where the weights are scaled by column, applies the scales of a group's columns from `column` on.
///
/// # Safety
/// As [`ScaleBatch::load`], and `params` is the address of `p`.
#[inline(always)]
pub unsafe fn scale_columns<const N: usize>(
    (p, params): (&Fp8Params, ParamAddress),
    [group, column]: [u32; 2],
    warp: Warp,
    accumulators: &mut [Accumulator<N>; 2],
) {
    if p.scales_by_column == 0 {
        return;
    }
    // Lane `l` loads those of columns `l`, `l + 32` and so on.
    let (mut loaded, first) = ([[0.0; N]; 2], column + lane_id_here());
    for slot in 0..2 {
        // Read anew for each tile. What follows from these parameters would otherwise be held through the main loop.
        let offset = offset_of!(Fp8Params, weight_scales) + slot * size_of::<ScaleTable>();
        // SAFETY: the slot's parameters lie at that offset.
        let scales: ScaleTable = unsafe { params.read(offset + zero_varying_with(column % 256) as usize) };
        for i in 0..N.div_ceil(2) {
            // SAFETY: K has a first tile.
            loaded[slot][i] = unsafe { load(&scales, [group, first + 32 * i as u32, 0], true) };
        }
    }
    let lane_column = lane_column();
    for slot in 0..2 {
        let mut scale = [0.0; 2];
        accumulators[slot].for_each(
            #[inline(always)]
            |row, column, value| {
                if row == 0 {
                    let bits = loaded[slot][column as usize / 32].to_bits();
                    scale[column as usize % 2] =
                        f32::from_bits(warp.shuffle(bits, column % 32 + lane_column));
                }
                *value *= scale[column as usize % 2];
            },
        );
    }
}

/// The scale of any row for a K tile, if that `exists`.
///
/// # Safety
/// Launched as planned, the batch exists, and earlier launches have ended.
#[inline(always)]
unsafe fn load(table: &ScaleTable, [batch, row, k_tile]: [u32; 3], exists: bool) -> f32 {
    // SAFETY: `at` keeps within the table's rows.
    unsafe { float::load(table.float.get(), table.at(batch, row, k_tile), exists) }
}
