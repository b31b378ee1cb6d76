//! A warp's stream of weights: the same 8 rows of both slots. Each warp has its own ring of codes, and so needs no barrier
//! with the others.

use core::marker::PhantomData;
use core::mem::offset_of;

use super::PANELS;
use super::scales::ScaleLoader;
use crate::abi::gemm::{DequantizingParams, DequantizingTile, QuantizedSlot};
use crate::abi::swizzle::PANEL_ROW_BYTES;
use crate::gemm::format::{Run, WeightFormat, decode_rare, is_rare};
use crate::gemm::schedule::Tile;
use crate::ptx::param::ParamAddress;
use crate::ptx::warp::{lane_id, lane_id_here};
use crate::ptx::{cp_async, shared};
use crate::tile::compiler::{as_written, rolled};
use crate::tile::load::RowLoader;
use crate::tile::{E2M1, Float16, InShared, Operand, SharedTile, Warp};

/// A K tile has two segments of 8-bit codes, or one of 4-bit codes.
pub const MOST_SEGMENTS: usize = 2;

/// A segment of slot 0's 8 rows, and then of slot 1's. Its bytes lie alike for codes of any size.
type Segment = SharedTile<E2M1, 1, 16>;
/// Rows that are 8 apart have the same swizzle.
const SLOT_BYTES: u32 = 8 * PANEL_ROW_BYTES;

/// Something for each segment of a K tile, and for each slot.
pub type PerRun<S> = [[S; 2]; MOST_SEGMENTS];

/// One K tile of a warp's codes in shared memory, and then any of its scales that are kept there.
pub struct Stage<F> {
    address: u32,
    format: PhantomData<F>,
}

impl<F> Clone for Stage<F> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<F> Copy for Stage<F> {}

impl<F: WeightFormat> InShared for Stage<F> {
    const BYTES: u32 = Self::SEGMENTS * Segment::BYTES
        + if F::SCALES_ARE_A_WORD { DequantizingTile::STAGE_SCALE_BYTES } else { 0 };
    const ALIGN: u32 = Segment::ALIGN;

    #[inline(always)]
    unsafe fn at(address: u32) -> Self {
        Self { address, format: PhantomData }
    }
}

impl<F: WeightFormat> Stage<F> {
    pub const SEGMENTS: u32 = PANELS / F::PIECES;

    #[inline(always)]
    fn segment(self, segment: u32) -> Segment {
        // SAFETY: the segment is part of the stage.
        unsafe { Segment::at(self.address + segment * Segment::BYTES) }
    }

    /// Where a 16-byte chunk of this lane's row lies, in slot 0 of segment 0.
    #[inline(always)]
    fn chunk_address(self, chunk: u32) -> u32 {
        self.segment(0).chunk_address(0, lane_id() / 4, chunk)
    }

    /// Where this lane's word of scales of slot 0 lies. That of slot 1 follows it.
    #[inline(always)]
    pub fn own_scales(self) -> u32 {
        self.address + Self::SEGMENTS * Segment::BYTES + 8 * lane_id()
    }
}

/// Once this one of a K tile's panels has been decoded, its stage may be refilled.
#[inline(always)]
pub const fn last_panel_that_reads<F: WeightFormat>() -> u32 {
    PANELS - F::PIECES / 2
}

/// What a lane keeps in registers while it decodes a stage.
pub struct Decoder<F: WeightFormat> {
    stage: Stage<F>,
    runs: [Run; 2],
    scales: PerRun<F::Scales>,
    is_rare: bool,
}

impl<F: WeightFormat> Decoder<F> {
    /// The operand for panel `panel`, with slot 0 in its upper 8 rows and slot 1 in the lower. Panels come in order.
    #[inline(always)]
    pub fn operand<T: Float16>(&mut self, panel: u32) -> Operand<T, 4> {
        let (segment, piece, mut operand) = (panel / F::PIECES, panel % F::PIECES, Operand::ZERO);
        for slot in 0..2 {
            // Each half of a run is read when its first piece is needed.
            if piece.is_multiple_of(F::PIECES / 2) {
                let half = piece / (F::PIECES / 2);
                let place = segment * Segment::BYTES + slot as u32 * SLOT_BYTES;
                // SAFETY: the chunk is within the stage, which its holder may read.
                let codes =
                    unsafe { shared::ld_v4(self.stage.chunk_address(lane_id() % 4 * 2 + half) + place) };
                (0..4).for_each(|i| self.runs[slot][4 * half as usize + i] = codes[i]);
            }
        }
        let scales = &self.scales[segment as usize];
        let pieces = if self.is_rare {
            core::hint::cold_path();
            [
                decode_rare::<T, F>(&self.runs[0], &scales[0], piece),
                decode_rare::<T, F>(&self.runs[1], &scales[1], piece),
            ]
        } else {
            [
                F::decode_common::<T>(&self.runs[0], &scales[0], piece),
                F::decode_common::<T>(&self.runs[1], &scales[1], piece),
            ]
        };
        (0..16).for_each(|i| operand.set_pair(i / 8, i % 8, pieces[i / 8][i % 8]));
        operand
    }

    /// Each slot's [`WeightFormat::factor`] for the segment of `panel`.
    #[inline(always)]
    pub fn factors(&self, panel: u32) -> [f32; 2] {
        let [first, second] = &self.scales[(panel / F::PIECES) as usize];
        [F::factor(first), F::factor(second)]
    }
}

/// The first of a warp's rows in each slot.
#[inline(always)]
pub fn first_row(tile: &Tile, warp: Warp) -> u32 {
    tile.column + warp.index() * DequantizingTile::WARP_COLUMNS
}

/// This lane's row. Rows past the slot's last repeat it, and their results are not stored.
#[inline(always)]
pub fn own_row(slot: &QuantizedSlot, first_row: u32) -> u32 {
    (first_row + lane_id() / 4).min(slot.rows - 1)
}

/// Loads the codes and the scales of a warp's K tiles, in order.
pub struct WeightLoader<'a, F> {
    p: &'a DequantizingParams,
    params: ParamAddress,
    group: u32,
    first_row: u32,
    /// The K tile to load next, and this lane's first chunk of it in each slot.
    k_tile: u32,
    cursors: [u64; 2],
    /// Where the tile's K tiles end, and where those end that are aligned and lie wholly within K.
    end: u32,
    whole_end: u32,
    scales: ScaleLoader<'a, F>,
}

impl<'a, F: WeightFormat> WeightLoader<'a, F> {
    const K_TILE_BYTES: u32 = Stage::<F>::SEGMENTS * PANEL_ROW_BYTES;

    /// # Safety
    /// Launched as planned, `params` is the address of `p`, and `tile` exists. The result is given only free stages of
    /// the warp's ring.
    #[inline(always)]
    pub unsafe fn new(p: &'a DequantizingParams, params: ParamAddress, tile: &Tile, warp: Warp) -> Self {
        let (first_row, byte) =
            (first_row(tile, warp), tile.first_k_tile * Self::K_TILE_BYTES + lane_id() % 4 * 16);
        let cursor =
            |slot: &QuantizedSlot| slot.matrix.values.row(tile.group, own_row(slot, first_row)) + byte as u64;
        Self {
            p,
            params,
            group: tile.group,
            first_row,
            k_tile: tile.first_k_tile,
            cursors: [cursor(&p.weights[0]), cursor(&p.weights[1])],
            end: tile.k_tile_end(),
            whole_end: tile.k_tile_end().min(p.whole_k_tiles),
            // SAFETY: the caller's promise.
            scales: unsafe { ScaleLoader::new(p, tile, warp) },
        }
    }

    /// Starts loading the next K tile, if there is one.
    #[inline(always)]
    pub fn load_next(&mut self, stage: Stage<F>) {
        if self.k_tile < self.whole_end {
            self.load_whole(stage);
            // SAFETY: the stage is free, and the K tile is whole.
            unsafe { self.scales.copy_next(stage, true) };
        } else if self.k_tile < self.end {
            core::hint::cold_path();
            self.load_edge(stage);
            // SAFETY: the stage is free.
            unsafe { self.scales.copy_next(stage, false) };
        }
        (0..2).for_each(|slot| self.cursors[slot] += Self::K_TILE_BYTES as u64);
        self.k_tile += 1;
    }

    /// Starts on the next stage, which has been loaded.
    #[inline(always)]
    pub fn decoder<T: Float16>(&mut self, warp: Warp, stage: Stage<F>) -> Decoder<F> {
        const { assert!(!(F::HAS_COMMON_CASE || F::SCALES_ARE_A_WORD) || Stage::<F>::SEGMENTS == 1) };
        let scales = self.scales.next::<T>(stage);
        Decoder { stage, runs: [[0; 8]; 2], scales, is_rare: is_rare::<T, F>(warp, &scales[0]) }
    }

    /// Each lane copies two chunks of each segment of its rows.
    #[inline(always)]
    fn load_whole(&self, stage: Stage<F>) {
        let chunks = [0, 4].map(|chunk| as_written(stage.chunk_address(lane_id() % 4 + chunk)));
        for slot in 0..2 {
            for half in 0..2 * Stage::<F>::SEGMENTS {
                let to = chunks[half as usize % 2] + half / 2 * Segment::BYTES + slot * SLOT_BYTES;
                // SAFETY: the K tile is whole and aligned, the stage is free, and this place is this lane's alone.
                unsafe { cp_async::copy_whole::<16>(to, self.cursors[slot as usize] + 64 * half as u64) };
            }
        }
    }

    /// For any alignment. What lies past K or past the last row is zero. This is rare, so it reads its parameters anew
    /// rather than keep them in registers.
    #[inline(always)]
    fn load_edge(&self, stage: Stage<F>) {
        let bytes = self.k_tile * Self::K_TILE_BYTES..self.p.schedule.k / (8 / F::BITS);
        for slot in rolled(0..2) {
            let offset = offset_of!(DequantizingParams, weights) + slot as usize * size_of::<QuantizedSlot>();
            // SAFETY: a slot's parameters lie at that offset.
            let weights: QuantizedSlot = unsafe { self.params.read(offset) };
            let rows = self.first_row..weights.rows;
            let mut codes =
                RowLoader::new(&weights.matrix.values, self.group, rows, bytes.clone(), lane_id_here());
            for segment in rolled(0..Stage::<F>::SEGMENTS) {
                // SAFETY: only bytes within the weights are read, and the stage is free.
                unsafe { codes.load_next(stage.segment(segment), 8 * slot..8 * slot + 8, 32) };
            }
        }
    }
}
