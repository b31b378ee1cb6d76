//! The GEMM for a few rows of A, as in decoding, where the time is that of reading the weights once. Hopper only.
//!
//! It computes the transpose, `W Aᵀ`, on `mma.sync`. So the rows of A, here called *tokens*, come in steps of 8, and so
//! do a tile's columns, which lets even a narrow layer fill every SM. CTAs are persistent. A producer warp loads by TMA.
//! Each consumer warp decodes and multiplies one fragment of one segment of every stage, and at the end of a tile the
//! warps that had the same fragment add up their partial results.
//!
//! Weights do not depend on the launch ahead. So a CTA starts as soon as that one leaves its SM, and fills its ring
//! with them while the rest of that launch ends. Memory then stays busy between the two.

mod reduce;
mod stage;

use core::marker::PhantomData;
use core::mem::offset_of;

use reduce::{Finisher, Partials};
use stage::{PIECES_AT_ONCE, Stages};

use crate::abi::TensorMap;
use crate::abi::gemm::{StreamingLayout, StreamingParams, StreamingTile};
use crate::gemm::epilogue::Factors;
use crate::gemm::format::WeightFormat;
use crate::ptx::param::ParamAddress;
use crate::ptx::{thread, tma};
use crate::tile::compiler::place_code_after_producers;
use crate::tile::{
    Accumulator, Barrier, BarriersOnly, Cta, Float16, Ring, SharedMemory, StageRef, Team, Warp,
};

const TOKEN_MAP: usize = offset_of!(StreamingParams, a);
const NORM_MAP: usize = offset_of!(StreamingParams, norm_weights);
const WEIGHT_MAPS: [usize; 2] = both_maps(offset_of!(StreamingParams, weights));
const SCALE_MAPS: [usize; 2] = both_maps(offset_of!(StreamingParams, scales));

const fn both_maps(first: usize) -> [usize; 2] {
    [first, first + size_of::<TensorMap>()]
}

/// What the producer and the consumers both know.
struct Kernel<'a, F> {
    p: &'a StreamingParams,
    layout: StreamingLayout,
    maps: ParamAddress,
    /// The launch decides what a stage holds, so the ring has only the barriers.
    ring: Ring<BarriersOnly>,
    stages: Stages,
    partials: Partials,
    normalizes: bool,
    format: PhantomData<F>,
}

/// The kernel. There are up to `8 * G` tokens, in an accumulator that is `W` fragments wide.
///
/// # Safety
/// Launched as planned.
#[inline(always)]
pub unsafe fn run<T: Float16, F: WeightFormat, const G: usize, const W: usize>(
    tile: StreamingTile,
    p: &StreamingParams,
    maps: ParamAddress,
) {
    // SAFETY: every branch below that holds a collective call depends only on the warp's index and on the parameters.
    let (cta, warp) = unsafe { (Cta::current(), Warp::current()) };
    // What the format settles is restated as constants.
    let scale_rows = if F::BITS == 16 { 0 } else { p.layout.scale_rows };
    let layout = StreamingLayout { panels: F::PIECES * p.layout.segments, scale_rows, ..p.layout };
    let mut memory = SharedMemory::new(tile.shared_bytes());
    let (stages, partials) = (Stages::new(layout, &mut memory), Partials::new(tile, layout, &mut memory));
    let ring = Ring::new(memory.array(layout.stages), &mut memory);
    let normalizes = StreamingTile::folds_norm(T::DTYPE) && layout.has_norm != 0;
    let kernel = Kernel::<F> { p, layout, maps, ring, stages, partials, normalizes, format: PhantomData };

    let is_producer = warp.index() == layout.consumer_warps();
    // SAFETY: those are the parameters' tensor maps, and one thread sets the ring up before it is published. Each role is
    // then played by the warps that its contract names.
    unsafe {
        if is_producer && warp.elect() {
            tma::prefetch_map(maps.generic(WEIGHT_MAPS[0]));
            tma::prefetch_map(maps.generic(WEIGHT_MAPS[1]));
            tma::prefetch_map(maps.generic(TOKEN_MAP));
            if normalizes {
                tma::prefetch_map(maps.generic(NORM_MAP));
            }
            if scale_rows != 0 {
                tma::prefetch_map(maps.generic(SCALE_MAPS[0]));
                tma::prefetch_map(maps.generic(SCALE_MAPS[1]));
            }
            ring.init(layout.consumer_warps());
        }
        ring.publish(cta);
        if is_producer {
            kernel.produce(warp);
        } else {
            place_code_after_producers();
            kernel.consume::<T, G, W>(warp);
        }
    }
}

/// A place in a CTA's work: a tile, and the first segment of one of its K tiles.
#[derive(Clone, Copy)]
struct Step {
    tile: u32,
    segment: u32,
}

impl Step {
    #[inline(always)]
    fn first() -> Self {
        Self { tile: thread::block_idx_x(), segment: 0 }
    }

    /// Its first row in the map of either slot.
    #[inline(always)]
    fn first_row(self, p: &StreamingParams) -> u32 {
        let column = self.tile * p.layout.columns();
        column + p.weight_run.quotient(column) * p.weight_run.get()
    }

    /// Where its scales start in a row of them, in bytes.
    #[inline(always)]
    fn scale_offset<F: WeightFormat>(self, p: &StreamingParams) -> u32 {
        p.slots[0].coding.offset(self.segment * 4 * F::RUN)
    }

    #[inline(always)]
    fn next(self, p: &StreamingParams) -> Self {
        match self.segment + p.layout.segments {
            segment if segment < p.k_segments => Self { segment, ..self },
            _ => Self { tile: self.tile + thread::grid_dim_x(), segment: 0 },
        }
    }
}

impl<F: WeightFormat> Kernel<'_, F> {
    /// The producer. The first lap's weights load while the launch ahead still runs, and their tokens follow when it has
    /// ended.
    ///
    /// # Safety
    /// Launched as planned. One warp calls it, after the ring is published.
    #[inline(always)]
    unsafe fn produce(&self, warp: Warp) {
        let p = self.p;
        // SAFETY: one lane fills each stage. The two ends visit the first lap's stages in turn, and only the earlier one
        // tells their barriers what to expect.
        let (mut early_ring, mut ring) = unsafe { (self.ring.producer(), self.ring.producer()) };
        let (mut step, mut early_stages) = (Step::first(), 0);
        while early_stages < p.early_stages && step.tile < p.tiles {
            let stage_ref = early_ring.acquire();
            if warp.elect() {
                // SAFETY: the stage is acquired, and the launch ahead does not write the weights.
                unsafe { self.load_weights(stage_ref, step) };
            }
            (step, early_stages) = (step.next(p), early_stages + 1);
        }

        thread::griddep_wait();
        let (mut step, mut count) = (Step::first(), 0);
        // SAFETY: this end only watches stages arrive, each before it is filled again.
        let (mut arrivals, mut arrived) = (unsafe { self.ring.consumer(warp) }, 0);
        while step.tile < p.tiles {
            // Memory serves a burst of requests in any order. If the whole ring were asked for at once, its first stage
            // would arrive with its last, and decoding could not catch up.
            while p.in_flight < p.layout.stages && count >= early_stages && count - arrived >= p.in_flight {
                arrivals.wait();
                arrived += 1;
            }
            // The next launch starts as this one's last loads are issued, so that its first loads queue right behind.
            if count == p.trigger_step {
                thread::griddep_launch_dependents();
            }
            let stage_ref = ring.acquire();
            if warp.elect() {
                // SAFETY: the stage is acquired, and earlier launches have ended.
                unsafe {
                    if count >= early_stages {
                        self.load_weights(stage_ref, step);
                    }
                    self.load_tokens(stage_ref, step);
                }
            }
            (step, count) = (step.next(p), count + 1);
        }
        thread::griddep_launch_dependents();
    }

    /// Tells a stage's barrier what to expect, and starts loading the weights, their scales, and the norm's weights.
    ///
    /// # Safety
    /// One thread calls it, with a stage that it has acquired, and [`Self::load_tokens`] follows.
    #[inline(always)]
    unsafe fn load_weights(&self, stage_ref: StageRef<BarriersOnly>, step: Step) {
        let (p, stage) = (self.p, self.stages.get(stage_ref.index));
        let row = step.first_row(p);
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
                    tma::load_3d(
                        stage.scales(i as u32),
                        self.maps.generic(SCALE_MAPS[i]),
                        at,
                        stage_ref.full,
                    );
                }
            }
            if self.normalizes {
                tma::load_3d(
                    stage.norm_weights(),
                    self.maps.generic(NORM_MAP),
                    [0, 0, F::PIECES * step.segment],
                    stage_ref.full,
                );
            }
        }
    }

    /// # Safety
    /// After [`Self::load_weights`] for the same stage, in the same thread.
    #[inline(always)]
    unsafe fn load_tokens(&self, stage_ref: StageRef<BarriersOnly>, step: Step) {
        let stage = self.stages.get(stage_ref.index);
        // SAFETY: as in `load_weights`.
        unsafe {
            tma::load_3d(
                stage.tokens(),
                self.maps.generic(TOKEN_MAP),
                [0, 0, F::PIECES * step.segment],
                stage_ref.full,
            )
        };
    }

    /// A consumer: the main loop, and its share of the epilogue.
    ///
    /// # Safety
    /// Launched as planned. Every consumer warp calls it, after the ring is published.
    #[inline(always)]
    unsafe fn consume<T: Float16, const G: usize, const W: usize>(&self, warp: Warp) {
        let (p, threads) = (self.p, 32 * self.p.layout.consumer_warps());
        let (segment, fragment) = p.fragments.split(warp.index());
        // SAFETY: the producer takes the same steps, and a stage is released after a fence that orders its reads before the next TMA load.
        let (mut ring, reader) =
            unsafe { (self.ring.consumer(warp), self.stages.reader::<F, G>(fragment, segment)) };
        // The warps of a segment all have the same tokens, and share the work of finding their RMS.
        let own_groups = (0..G as u32)
            .fold(0, |groups, group| groups | ((p.fragments.split(group).1 == fragment) as u32) << group);
        let mut sums_of_squares = [0.0; G];

        thread::griddep_wait();
        // SAFETY: launched as planned, and earlier launches have ended.
        let factors = unsafe { Factors::read(&p.output, 0) };
        let mut tile = thread::block_idx_x();
        while tile < p.tiles {
            // SAFETY: launched as planned, earlier launches have ended, and the tile is this CTA's.
            let finisher = unsafe { Finisher::new(p, factors, tile) };
            // The tokens' RMS is the same for every tile, so the first one finds it.
            let measured = if self.normalizes && tile == thread::block_idx_x() { own_groups } else { 0 };

            let mut step = Step { tile, segment: 0 };
            // SAFETY: as above.
            let scale_rows = unsafe { reader.scale_rows(p, step.first_row(p)) };

            let mut accumulator = Accumulator::<W>::ZERO;
            while step.segment < p.k_segments {
                let stage_ref = ring.wait();
                let stage = self.stages.get(stage_ref.index);
                let weights = reader.weights::<T>(warp, stage, &scale_rows, step.scale_offset::<F>(p) % 16);
                for first_piece in (0..F::PIECES).step_by(PIECES_AT_ONCE) {
                    let mut tokens = reader.tokens(stage, first_piece);
                    if self.normalizes {
                        tokens.add_squares_to(&mut sums_of_squares, measured);
                        tokens.apply_norm_weights(
                            reader.norm_weights(stage, first_piece),
                            p.norm.adds_one != 0,
                        );
                    }
                    if F::BITS == 4 && p.interleaves != 0 {
                        tokens.interleave();
                    }
                    weights.multiply::<T, G, W>(warp, first_piece, &tokens, &mut accumulator);
                }
                tma::fence_proxy_async();
                warp.sync();
                ring.release(stage_ref);
                step.segment += p.layout.segments;
            }
            scale_rows.finish::<F, W>(&mut accumulator);

            // SAFETY: the first barrier ends the reads of the last tile's partial results, and the second follows every
            // warp's write of this tile's.
            unsafe {
                Barrier::Consumers.sync(threads);
                self.partials.write(warp, [fragment, segment], &accumulator, (sums_of_squares, own_groups));
                Barrier::Consumers.sync(threads);
                finisher.store(&self.partials, self.normalizes);
            }
            tile += thread::grid_dim_x();
        }
    }
}
