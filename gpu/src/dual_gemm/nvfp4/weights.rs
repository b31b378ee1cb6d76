//! A warp's stream of NVFP4 weights: 8 gate rows and the same 8 up rows, from checkpoint bytes to the left
//! operand of a product. Each warp has its own ring, so it needs no barrier with the others.

use crate::abi::dual_gemm::{Nvfp4Params, Nvfp4Tile};
use crate::abi::nvfp4::{BLOCK, Nvfp4Matrix, STEP};
use crate::abi::swizzle::{self, PANEL_ROW_BYTES};
use crate::dual_gemm::schedule::Tile;
use crate::nvfp4::decode;
use crate::ptx::warp::lane_id;
use crate::ptx::{cp_async, shared};
use crate::tile::load::{self, RowLoader};
use crate::tile::{Element, Operand, quad_row};

/// Loads one of the two matrices. Each lane loads the four scales that it will use itself.
struct Loader {
    values: RowLoader,
    scales: u64,
    scale_stride: u32,
    scales_left: i32,
    scales_aligned: bool,
}

impl Loader {
    #[inline(always)]
    fn new(matrix: &Nvfp4Matrix, tile: &Tile, rows: [u32; 2], k: [u32; 2]) -> Self {
        let (row, column) = (rows[0] + quad_row(), k[0] / BLOCK + lane_id() % 4 * 4);
        Self {
            values: RowLoader::new(&matrix.values, tile.group, rows, [k[0] / 2, k[1] / 2], lane_id()),
            scales: matrix.scale_row(tile.group, row) + matrix.scale_offset(column),
            scale_stride: matrix.scale_offset(STEP / BLOCK) as u32,
            scales_left: if row < rows[1] { (k[1] / BLOCK) as i32 - column as i32 } else { 0 },
            scales_aligned: matrix.scales.alignment() >= 4,
        }
    }

    /// # Safety
    /// As [`RowLoader::step`]. Scales past the end of K, which may be NaN padding, are not read.
    #[inline(always)]
    unsafe fn step(&mut self, step: u32, values: u32, scales: u32, whole: bool) {
        self.values.step(step, values, 8, 32, whole);
        let valid = (self.scales_left - (step * (STEP / BLOCK)) as i32).clamp(0, 4) as u32;
        if whole {
            cp_async::copy_whole::<4>(scales, self.scales);
        } else if self.scales_aligned {
            cp_async::copy::<4>(scales, self.scales, valid);
        } else {
            shared::st_u32(scales, load::words::<1>(self.scales, valid, 1)[0]);
        }
        self.scales += self.scale_stride as u64;
    }
}

/// The ring of one warp.
pub struct Weights {
    loaders: [Loader; 2],
    /// Steps loaded, steps in all, and how many of the first need no checks.
    loaded: u32,
    steps: u32,
    whole_steps: u32,
    first: u32,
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

impl Weights {
    /// The stream of warp `warp` in `tile`.
    #[inline(always)]
    pub fn new(shape: Nvfp4Tile, p: &Nvfp4Params, tile: &Tile, warp: u32) -> Self {
        let rows = [tile.column + warp * Nvfp4Tile::WARP_COLUMNS, p.schedule.n];
        let k = [tile.first_step * STEP, p.schedule.k.min((tile.first_step + tile.steps) * STEP)];
        let first = shared::base() + shape.weight_offset(warp);
        let aligned =
            |matrix: &Nvfp4Matrix| (matrix.values.alignment() == 16) & (matrix.scales.alignment() >= 4);
        let plain = aligned(&p.gate) & aligned(&p.up) & (rows[0] + Nvfp4Tile::WARP_COLUMNS <= rows[1]);
        Self {
            loaded: 0,
            steps: tile.steps,
            whole_steps: if plain { (k[1] - k[0]) / STEP } else { 0 },
            loaders: [Loader::new(&p.gate, tile, rows, k), Loader::new(&p.up, tile, rows, k)],
            first,
            last: first + (shape.weight_stages - 1) * Nvfp4Tile::WEIGHT_STAGE_BYTES,
            reading: first,
            writing: first,
        }
    }

    #[inline(always)]
    fn after(&self, stage: u32) -> u32 {
        if stage == self.last { self.first } else { stage + Nvfp4Tile::WEIGHT_STAGE_BYTES }
    }

    #[inline(always)]
    fn values_in(stage: u32, matrix: usize) -> u32 {
        stage + matrix as u32 * 8 * PANEL_ROW_BYTES
    }

    #[inline(always)]
    fn scales_in(stage: u32, matrix: usize) -> u32 {
        stage + Nvfp4Tile::WEIGHT_VALUE_BYTES + 128 * matrix as u32 + 4 * lane_id()
    }

    /// Starts loading the next step, if there is one.
    ///
    /// # Safety
    /// Launched as planned. A warp barrier lies between this and the last read of the stage it fills.
    #[inline(always)]
    pub unsafe fn load(&mut self) {
        let mut step = #[inline(always)]
        |whole: bool| {
            for matrix in 0..2 {
                let (values, scales) =
                    (Self::values_in(self.writing, matrix), Self::scales_in(self.writing, matrix));
                self.loaders[matrix].step(self.loaded, values, scales, whole);
            }
        };
        if self.loaded < self.whole_steps {
            step(true);
        } else if self.loaded < self.steps {
            step(false);
        }
        self.loaded += 1;
        self.writing = self.after(self.writing);
    }

    /// Starts on the oldest step.
    ///
    /// # Safety
    /// Its copies were waited for, before a warp barrier.
    #[inline(always)]
    pub unsafe fn read<T: Element>(&mut self) -> Step {
        let mut step = Step { stage: self.reading, codes: [[0; 4]; 2], scales: [[0; 4]; 2] };
        for matrix in 0..2 {
            step.scales[matrix] =
                decode::scales(T::DTYPE, shared::ld_u32(Self::scales_in(self.reading, matrix)));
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
                self.codes[matrix] = shared::ld_v4(Weights::values_in(self.stage, matrix) + offset);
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
