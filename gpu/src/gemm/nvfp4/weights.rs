//! A warp's stream of NVFP4 weights: 8 gate rows and the same 8 up rows, from checkpoint bytes to the left
//! operand of a product. Each warp has its own ring, so it needs no barrier with the others.

use core::mem::offset_of;

use crate::abi::gemm::{Nvfp4Params, Nvfp4Tile};
use crate::abi::nvfp4::{BLOCK, Nvfp4Matrix, STEP};
use crate::abi::swizzle::{self, PANEL_ROW_BYTES};
use crate::gemm::schedule::Tile;
use crate::nvfp4::decode;
use crate::old_tile::load::{self, RowLoader};
use crate::old_tile::{Element, Operand};
use crate::ptx::param::ParamAddress;
use crate::ptx::warp::{lane_id, lane_id_here};
use crate::ptx::{cp_async, math, shared};

/// A lane's share of one matrix at the next step: two chunks of a row, and the four scales that it will use
/// itself. Rows past the last repeat it; their sums are not stored.
struct Source {
    values: u64,
    scales: u64,
    scale_stride: u32,
}

impl Source {
    #[inline(always)]
    fn new(matrix: &Nvfp4Matrix, tile: &Tile, [first, end]: [u32; 2]) -> Self {
        let (row, part) = ((first + lane_id() / 4).min(end - 1), lane_id() % 4);
        let (byte, scale) =
            (tile.first_step * STEP / 2 + 16 * part, tile.first_step * STEP / BLOCK + 4 * part);
        Self {
            values: matrix.values.row(tile.group, row) + byte as u64,
            scales: matrix.scale_row(tile.group, row) + matrix.scale_offset(scale),
            scale_stride: matrix.scale_offset(STEP / BLOCK) as u32,
        }
    }
}

/// The ring of one warp.
pub struct Weights<'a> {
    p: &'a Nvfp4Params,
    params: ParamAddress,
    group: u32,
    first_row: u32,
    sources: [Source; 2],
    /// The step to load next, where steps end, and where those end that are aligned and lie within K.
    next: u32,
    end: u32,
    whole_end: u32,
    /// The ring's address, the offset of its last stage, and those of the stages to read and to fill.
    ring: u32,
    last: u32,
    reading: u32,
    writing: u32,
}

/// This lane's 64 values of one step, for gate and up.
pub struct Step {
    stage: u32,
    /// The half of them that is in registers.
    codes: [[u32; 4]; 2],
    scales: [[u32; 4]; 2],
}

impl<'a> Weights<'a> {
    /// The stream of warp `warp` in `tile`. `params` is the address of `p`.
    #[inline(always)]
    pub fn new(shape: Nvfp4Tile, p: &'a Nvfp4Params, params: ParamAddress, tile: &Tile, warp: u32) -> Self {
        let (first_row, end) = (tile.column + warp * Nvfp4Tile::WARP_COLUMNS, tile.first_step + tile.steps);
        let source = |matrix: &Nvfp4Matrix| Source::new(matrix, tile, [first_row, p.schedule.n]);
        Self {
            p,
            params,
            group: tile.group,
            first_row,
            sources: [source(&p.gate), source(&p.up)],
            next: tile.first_step,
            end,
            whole_end: end.min(p.whole_steps),
            ring: shared::base() + shape.weight_offset(warp),
            last: (shape.weight_stages - 1) * Nvfp4Tile::WEIGHT_STAGE_BYTES,
            reading: 0,
            writing: 0,
        }
    }

    #[inline(always)]
    fn after(&self, stage: u32) -> u32 {
        if stage == self.last { 0 } else { stage + Nvfp4Tile::WEIGHT_STAGE_BYTES }
    }

    #[inline(always)]
    fn values_in(stage: u32, matrix: u32) -> u32 {
        stage + matrix * 8 * PANEL_ROW_BYTES
    }

    #[inline(always)]
    fn scales_in(stage: u32, matrix: u32) -> u32 {
        stage + Nvfp4Tile::WEIGHT_VALUE_BYTES + 128 * matrix + 4 * lane_id()
    }

    /// Starts loading the next step, if there is one.
    ///
    /// # Safety
    /// Launched as planned. A warp barrier lies between this and the last read of the stage it fills.
    #[inline(always)]
    pub unsafe fn load(&mut self) {
        if self.next < self.whole_end {
            self.load_whole();
        } else if self.next < self.end {
            core::hint::cold_path();
            for matrix in 0..math::opaque(2) {
                self.load_checked(matrix);
            }
        }
        for matrix in 0..2 {
            self.sources[matrix].values += PANEL_ROW_BYTES as u64;
            self.sources[matrix].scales += self.sources[matrix].scale_stride as u64;
        }
        self.next += 1;
        self.writing = self.after(self.writing);
    }

    /// # Safety
    /// As [`Self::load`], for a step that is aligned and lies within K.
    #[inline(always)]
    unsafe fn load_whole(&self) {
        let chunk = |half: u32| swizzle::offset(PANEL_ROW_BYTES, lane_id() / 4, lane_id() % 4 + 4 * half);
        let at = |first: u32| math::opaque(math::opaque(first) + self.writing);
        let to = [at(self.ring + chunk(0)), at(self.ring + chunk(1))];
        let scales_to = at(Self::scales_in(self.ring, 0));
        for matrix in 0..2 {
            let source = &self.sources[matrix as usize];
            for half in 0..2 {
                let (to, from) = (Self::values_in(to[half], matrix), source.values + 64 * half as u64);
                cp_async::copy_whole::<16>(to, from);
            }
            cp_async::copy_whole::<4>(scales_to + 128 * matrix, source.scales);
        }
    }

    /// Loads the gate's share of any step, or up's. This is rare, so it keeps nothing in registers between steps.
    ///
    /// # Safety
    /// As [`Self::load`]. Scales past the end of K, which may be NaN padding, are not read.
    #[inline(always)]
    unsafe fn load_checked(&self, matrix: u32) {
        const { assert!(offset_of!(Nvfp4Params, up) == offset_of!(Nvfp4Params, gate) + size_of::<Nvfp4Matrix>()) };
        let weights: Nvfp4Matrix =
            self.params.read(offset_of!(Nvfp4Params, gate) + matrix as usize * size_of::<Nvfp4Matrix>());
        let (lane, [n, k], start) =
            (lane_id_here(), [self.p.schedule.n, self.p.schedule.k], self.next * STEP);
        let mut values =
            RowLoader::new(&weights.values, self.group, [self.first_row, n], [start / 2, k / 2], lane);
        values.step(0, Self::values_in(self.ring + self.writing, matrix), 8, 32, false);

        let (row, column) = (self.first_row + lane / 4, start / BLOCK + lane % 4 * 4);
        let valid = if row < n { (k / BLOCK).saturating_sub(column).min(4) } else { 0 };
        let from = weights.scale_row(self.group, row) + weights.scale_offset(column);
        let to = Self::scales_in(self.ring + self.writing, matrix);
        if weights.scales.alignment() >= 4 {
            cp_async::copy::<4>(to, from, valid);
        } else {
            shared::st_u32(to, load::words::<1>(from, valid, 1)[0]);
        }
    }

    /// Starts on the oldest step.
    ///
    /// # Safety
    /// Its copies were waited for, before a warp barrier.
    #[inline(always)]
    pub unsafe fn read<T: Element>(&mut self) -> Step {
        let mut step = Step { stage: self.ring + self.reading, codes: [[0; 4]; 2], scales: [[0; 4]; 2] };
        for matrix in 0..2 {
            step.scales[matrix] =
                decode::scales(T::DTYPE, shared::ld_u32(Self::scales_in(step.stage, matrix as u32)));
        }
        self.reading = self.after(self.reading);
        step
    }
}

impl Step {
    /// The operand for panel `panel` of the step's four: each lane's scale block of that number. Gate
    /// rows are the upper 8 and up rows the lower, so that each pair of sums meets in one lane.
    ///
    /// # Safety
    /// Panels come in order, and the stage is not refilled until the third has been decoded.
    #[inline(always)]
    pub unsafe fn decode<T: Element>(&mut self, panel: usize) -> Operand<T, 4> {
        let mut operand = Operand::ZERO;
        for matrix in 0..2 {
            if panel.is_multiple_of(2) {
                let offset =
                    swizzle::offset(PANEL_ROW_BYTES, lane_id() / 4, lane_id() % 4 * 2 + panel as u32 / 2);
                self.codes[matrix] = shared::ld_v4(Weights::values_in(self.stage, matrix as u32) + offset);
            }
            for word in 0..2 {
                let codes = self.codes[matrix][panel % 2 * 2 + word];
                let pairs = decode::values(T::DTYPE, codes, self.scales[matrix][panel]);
                for i in 0..4 {
                    operand.0[2 * word + i / 2][i % 2 * 2 + matrix] = pairs[i];
                }
            }
        }
        operand
    }
}
