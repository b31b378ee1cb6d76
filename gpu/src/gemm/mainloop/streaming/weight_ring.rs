//! The ring of a streaming kernel, and the loads of weights that fill it.

use core::marker::PhantomData;
use core::mem::offset_of;

use super::stage::{Stage, Stages};
use crate::abi::TensorMap;
use crate::abi::gemm::{StreamingLayout, StreamingParams};
use crate::gemm::format::WeightFormat;
use crate::ptx::param::ParamAddress;
use crate::ptx::tma;
use crate::tile::{BarriersOnly, Ring, SharedMemory, StageRef};

const WEIGHT_MAPS: [usize; 2] = both_maps(offset_of!(StreamingParams, weights));
const SCALE_MAPS: [usize; 2] = both_maps(offset_of!(StreamingParams, scales));

const fn both_maps(first: usize) -> [usize; 2] {
    [first, first + size_of::<TensorMap>()]
}

/// Which weights a stage holds: a strip of `layout.columns()` columns, and the first of its segments.
#[derive(Clone, Copy)]
pub struct Step {
    pub strip: u32,
    pub segment: u32,
}

impl Step {
    /// Its first row in the map of either slot.
    #[inline(always)]
    pub fn first_row(self, p: &StreamingParams) -> u32 {
        let column = self.strip * p.layout.columns();
        column + p.weight_run.quotient(column) * p.weight_run.get()
    }

    /// Where its scales start in a row of them, in bytes.
    #[inline(always)]
    pub fn scale_offset<F: WeightFormat>(self, p: &StreamingParams) -> u32 {
        p.slots[0].coding.offset(self.segment * 4 * F::RUN)
    }

    /// The next step along K, or at its end the first of the strip that is `stride` further on.
    #[inline(always)]
    pub fn next(self, p: &StreamingParams, stride: u32) -> Self {
        match self.segment + p.layout.segments {
            segment if segment < p.k_segments => Self { segment, ..self },
            _ => Self { strip: self.strip + stride, segment: 0 },
        }
    }
}

pub struct WeightRing<'a, F> {
    p: &'a StreamingParams,
    pub layout: StreamingLayout,
    maps: ParamAddress,
    /// The launch decides what a stage holds, so this has only the barriers.
    pub ring: Ring<BarriersOnly>,
    pub stages: Stages,
    format: PhantomData<F>,
}

impl<'a, F: WeightFormat> WeightRing<'a, F> {
    #[inline(always)]
    pub fn new(
        p: &'a StreamingParams,
        layout: StreamingLayout,
        maps: ParamAddress,
        memory: &mut SharedMemory,
    ) -> Self {
        // What the format settles is restated as constants.
        let scale_rows = if F::BITS == 16 { 0 } else { layout.scale_rows };
        let layout = StreamingLayout { panels: F::PIECES * layout.segments, scale_rows, ..layout };
        let stages = Stages::new(layout, memory);
        let ring = Ring::new(memory.array(layout.stages), memory);
        Self { p, layout, maps, ring, stages, format: PhantomData }
    }

    /// Sets up the barriers, and has TMA fetch the maps meanwhile.
    ///
    /// # Safety
    /// Launched as planned. One thread calls it, before the ring is published.
    #[inline(always)]
    pub unsafe fn init(&self) {
        // SAFETY: those are the parameters' tensor maps, and no other thread uses the ring yet.
        unsafe {
            tma::prefetch_map(self.maps.generic(WEIGHT_MAPS[0]));
            tma::prefetch_map(self.maps.generic(WEIGHT_MAPS[1]));
            if self.layout.scale_rows != 0 {
                tma::prefetch_map(self.maps.generic(SCALE_MAPS[0]));
                tma::prefetch_map(self.maps.generic(SCALE_MAPS[1]));
            }
            self.ring.init(self.layout.consumer_warps());
        }
    }

    #[inline(always)]
    pub fn stage(&self, stage_ref: StageRef<BarriersOnly>) -> Stage {
        self.stages.get(stage_ref.index)
    }

    /// Tells a stage's barrier what to expect, and starts loading the weights and their scales.
    ///
    /// # Safety
    /// Launched as planned. One thread calls it, with a stage that it has acquired, and also loads whatever else the
    /// layout has in a stage.
    #[inline(always)]
    pub unsafe fn load(&self, stage_ref: StageRef<BarriersOnly>, step: Step) {
        let (p, stage, row) = (self.p, self.stage(stage_ref), step.first_row(self.p));
        // SAFETY: TMA keeps within the maps, and always delivers whole boxes, so the stage gets the bytes it expects.
        unsafe {
            stage_ref.expect(self.layout.loaded_bytes());
            for i in 0..2 {
                let (to, map) = (stage.weights(i as u32), self.maps.generic(WEIGHT_MAPS[i]));
                tma::load_3d(to, map, [0, row, step.segment], stage_ref.full);
            }
            if self.layout.scale_rows != 0 {
                for i in 0..2 {
                    // A box starts at a multiple of 16 bytes, and the map counts in twos.
                    let at = [step.scale_offset::<F>(p) / 16 * 8, p.slots[i].scale_index(row), 0];
                    let (to, map) = (stage.scales(i as u32), self.maps.generic(SCALE_MAPS[i]));
                    tma::load_3d(to, map, at, stage_ref.full);
                }
            }
        }
    }
}
