//! A stage of the streaming kernel, and a lane's share of it.
//!
//! A stage holds a TMA box of each slot of weights, then a slice of A unless that is resident, and then a box of each
//! slot's scales. The weights are one segment after another, each with a swizzled row of 128 bytes for each of its rows.
//!
//! A lane takes its run of each of its rows of weights, and the same elements of its tokens.

use core::marker::PhantomData;

use super::slices::Slice;
use super::tokens::Tokens;
use crate::abi::FloatType;
use crate::abi::gemm::{ScaleCoding, StreamingLayout, StreamingParams};
use crate::abi::swizzle::{self, PANEL_ROW_BYTES};
use crate::gemm::format::{GlobalScaleRow, Run, SharedScaleRow, WeightFormat, decode_rare, is_rare, promote};
use crate::ptx::shared;
use crate::ptx::warp::lane_id;
use crate::tile::{Accumulator, Float16, SharedMemory, Warp};

/// The stages, one after another.
#[derive(Clone, Copy)]
pub struct Stages {
    layout: StreamingLayout,
    address: u32,
}

#[derive(Clone, Copy)]
pub struct Stage {
    layout: StreamingLayout,
    address: u32,
}

impl Stages {
    #[inline(always)]
    pub fn new(layout: StreamingLayout, memory: &mut SharedMemory) -> Self {
        Self { layout, address: memory.bytes(layout.stages * layout.stage_bytes(), 1024) }
    }

    #[inline(always)]
    pub fn get(self, index: u32) -> Stage {
        Stage { layout: self.layout, address: self.address + index * self.layout.stage_bytes() }
    }

    /// This lane's reader of one fragment and one segment of weights.
    ///
    /// # Safety
    /// Both are within the layout. The result is given only stages that are full, and not yet released.
    #[inline(always)]
    pub unsafe fn reader<F: WeightFormat>(self, fragment: u32, segment: u32) -> Reader<F> {
        let row = 8 * fragment + lane_id() / 4;
        let weights =
            swizzle::offset(PANEL_ROW_BYTES, segment * self.layout.columns() + row, lane_id() % 4 * 2);
        Reader { row, k: first_element::<F>(segment), weights, format: PhantomData }
    }
}

/// Where this lane's run of a segment starts in a stage.
#[inline(always)]
pub fn first_element<F: WeightFormat>(segment: u32) -> u32 {
    (4 * segment + lane_id() % 4) * F::RUN
}

/// A chunk of the run whose first chunk lies at `address`. The swizzle keeps a run's chunks together.
///
/// # Safety
/// The run is in a box that has arrived.
#[inline(always)]
pub unsafe fn chunk_of_run(address: u32, chunk: u32) -> [u32; 4] {
    // SAFETY: the caller's promise.
    unsafe { shared::ld_v4(address ^ (16 * chunk)) }
}

impl Stage {
    #[inline(always)]
    pub fn weights(self, slot: u32) -> u32 {
        self.address + slot * self.layout.slot_bytes()
    }

    /// Only if A is staged.
    #[inline(always)]
    pub fn slice(self) -> Slice {
        Slice { layout: self.layout, address: self.weights(2) }
    }

    #[inline(always)]
    pub fn scales(self, slot: u32) -> u32 {
        self.weights(2)
            + self.layout.staged_slices * self.layout.slice_bytes()
            + slot * self.layout.scale_bytes()
    }
}

/// Where a lane's rows of weights lie.
pub struct Reader<F> {
    /// Its row in a strip, and the first element of its run in a stage.
    row: u32,
    k: u32,
    weights: u32,
    format: PhantomData<F>,
}

/// The scales of a lane's rows of one strip.
pub struct ScaleRows<'a> {
    /// Both slots have the same.
    coding: &'a ScaleCoding,
    /// Where each row lies in its box, if the scales change along K.
    offsets: [u32; 2],
    /// Each row's one scale, if they do not.
    constants: [f32; 2],
}

/// A lane's run of each slot.
pub struct Weights<F: WeightFormat> {
    runs: [Run; 2],
    scales: [F::Scales; 2],
    is_rare: bool,
}

impl<F: WeightFormat> Reader<F> {
    /// # Safety
    /// Launched as planned, earlier launches have ended, and a strip starts at `first_row`.
    #[inline(always)]
    pub unsafe fn scale_rows<'a>(&self, p: &'a StreamingParams, first_row: u32) -> ScaleRows<'a> {
        let mut rows = ScaleRows { coding: &p.slots[0].coding, offsets: [0; 2], constants: [1.0; 2] };
        for i in 0..2 {
            let (slot, row) = (&p.slots[i], first_row + self.row);
            // Only FP8 has scales for blocks of rows. Those of the other formats lie alike in every strip.
            let in_box = match F::SCALES_PRODUCT {
                true => slot.scale_index(row) - slot.scale_index(first_row),
                false => self.row * slot.scale_row_step,
            };
            rows.offsets[i] = in_box * p.layout.scale_row_bytes;
            if F::SCALES_PRODUCT && p.layout.scale_rows == 0 {
                let address = slot.scale_row(0, row.min(slot.rows - 1));
                // SAFETY: it is a row of the weights, which has one scale.
                rows.constants[i] = unsafe { GlobalScaleRow::new(address, rows.coding, 1, true) }.value(0);
            }
        }
        rows
    }

    /// The stage's scales start `skipped` bytes into the rows of their boxes.
    #[inline(always)]
    pub fn weights<T: Float16>(
        &self,
        warp: Warp,
        stage: Stage,
        rows: &ScaleRows<'_>,
        skipped: u32,
    ) -> Weights<F> {
        let scales = #[inline(always)]
        |slot: u32| {
            if F::SCALES_PRODUCT && stage.layout.scale_rows == 0 {
                return F::scales::<T>(
                    [1f32.to_bits(), 0],
                    &ScaleCoding { float: FloatType::F32.into(), ..*rows.coding },
                );
            }
            // SAFETY: the box has this lane's row, and the scales of the whole stage, which is full.
            let row = unsafe {
                SharedScaleRow::new(stage.scales(slot) + rows.offsets[slot as usize] + skipped, rows.coding)
            };
            F::scales::<T>(F::read_scales(&row, self.k), rows.coding)
        };
        let run = #[inline(always)]
        |slot: u32| {
            // SAFETY: the contract of `Stages::reader`.
            let chunk = |chunk: u32| unsafe { chunk_of_run(stage.weights(slot) + self.weights, chunk) };
            let ([a, b, c, d], [e, f, g, h]) = (chunk(0), chunk(1));
            [a, b, c, d, e, f, g, h]
        };
        let (runs, scales) = ([run(0), run(1)], [scales(0), scales(1)]);
        let is_rare = is_rare::<T, F>(warp, &scales);
        Weights { runs, scales, is_rare }
    }
}

impl ScaleRows<'_> {
    /// Applies the scales that do not change along K.
    #[inline(always)]
    pub fn finish<F: WeightFormat, const W: usize>(&self, accumulator: &mut Accumulator<W>) {
        if F::SCALES_PRODUCT {
            accumulator.scale_rows(self.constants);
        }
    }
}

impl<F: WeightFormat> Weights<F> {
    /// `accumulator += weights tokensᵀ`, for the pieces that `tokens` holds. Slot 0 is the accumulator's upper 8 rows, and
    /// slot 1 its lower.
    #[inline(always)]
    pub fn multiply<T: Float16, const G: usize, const W: usize>(
        &self,
        warp: Warp,
        first_piece: u32,
        tokens: &Tokens<F, G>,
        accumulator: &mut Accumulator<W>,
    ) {
        let mut product = if F::SCALES_PRODUCT { Accumulator::ZERO } else { *accumulator };
        if self.is_rare {
            core::hint::cold_path();
            tokens.multiply::<T, W>(
                warp,
                &mut product,
                #[inline(always)]
                |slot, piece| decode_rare::<T, F>(&self.runs[slot], &self.scales[slot], first_piece + piece),
            );
        } else {
            tokens.multiply::<T, W>(
                warp,
                &mut product,
                #[inline(always)]
                |slot, piece| {
                    F::decode_common::<T>(&self.runs[slot], &self.scales[slot], first_piece + piece)
                },
            );
        }
        if F::SCALES_PRODUCT {
            promote(accumulator, &product, [F::factor(&self.scales[0]), F::factor(&self.scales[1])]);
        } else {
            *accumulator = product;
        }
    }
}
