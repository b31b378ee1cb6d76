//! The streaming kernel whose stages hold a slice of A beside the weights.
//!
//! CTAs are persistent, and a tile is one strip of weights. Each warp applies the norm's weights to the tokens as it
//! reads them.

use super::reduce::{Finisher, Partials};
use super::slices::{SliceReader, prefetch_maps};
use super::tokens::{PIECES_AT_ONCE, norm_factor};
use super::weight_ring::{Step, WeightRing};
use crate::abi::gemm::{StreamingLayout, StreamingParams, StreamingTile};
use crate::gemm::epilogue::Factors;
use crate::gemm::format::WeightFormat;
use crate::ptx::param::ParamAddress;
use crate::ptx::{thread, tma};
use crate::tile::compiler::place_code_after_producers;
use crate::tile::{Accumulator, Barrier, BarriersOnly, Cta, Float16, SharedMemory, StageRef, Team, Warp};

/// What the producer and the consumers both know.
struct Kernel<'a, F> {
    p: &'a StreamingParams,
    maps: ParamAddress,
    weights: WeightRing<'a, F>,
    partials: Partials,
    normalizes: bool,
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
    let mut memory = SharedMemory::new(tile.shared_bytes());
    let layout = StreamingLayout { strips: 1, staged_slices: 1, ..p.layout };
    let (weights, partials) =
        (WeightRing::new(p, layout, maps, &mut memory), Partials::new(tile, layout, &mut memory));
    let normalizes = StreamingTile::folds_norm(T::DTYPE) && layout.norm_rows != 0;
    let kernel = Kernel::<F> { p, maps, weights, partials, normalizes };

    let is_producer = warp.index() == layout.consumer_warps();
    // SAFETY: those are the parameters' tensor maps, and one thread sets the ring up before it is published. Each role is
    // then played by the warps that its contract names.
    unsafe {
        if is_producer && warp.elect() {
            kernel.weights.init();
            prefetch_maps(maps, normalizes);
        }
        kernel.weights.ring.publish(cta);
        if is_producer {
            kernel.produce(warp);
        } else {
            place_code_after_producers();
            kernel.consume::<T, G, W>(warp);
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
        let (p, stride) = (self.p, thread::grid_dim_x());
        let first = Step { strip: thread::block_idx_x(), segment: 0 };
        // SAFETY: one lane fills each stage. The two ends visit the first lap's stages in turn, and only the earlier one
        // tells their barriers what to expect.
        let (mut early_ring, mut ring) =
            unsafe { (self.weights.ring.producer(), self.weights.ring.producer()) };
        let (mut step, mut early_stages) = (first, 0);
        while early_stages < p.early_stages && step.strip < p.strips {
            let stage_ref = early_ring.acquire();
            if warp.elect() {
                // SAFETY: the stage is acquired, and the launch ahead does not write the weights.
                unsafe { self.load_weights(stage_ref, step) };
            }
            (step, early_stages) = (step.next(p, stride), early_stages + 1);
        }

        thread::griddep_wait();
        let (mut step, mut count) = (first, 0);
        // SAFETY: `arrivals` reads no stage and is not counted as a consumer, so it releases none. It is used only if
        // `in_flight` is less than one lap, so it sees each stage arrive before that is filled again.
        let (mut arrivals, mut arrived) = (unsafe { self.weights.ring.consumer(warp) }, 0);
        while step.strip < p.strips {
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
            (step, count) = (step.next(p, stride), count + 1);
        }
        thread::griddep_launch_dependents();
    }

    /// Starts loading all of a stage but the tokens.
    ///
    /// # Safety
    /// One thread calls it, with a stage that it has acquired, and [`Self::load_tokens`] follows.
    #[inline(always)]
    unsafe fn load_weights(&self, stage_ref: StageRef<BarriersOnly>, step: Step) {
        // SAFETY: the stage expects the bytes of its slice too.
        unsafe {
            self.weights.load(stage_ref, step);
            if self.normalizes {
                let slice = self.weights.stage(stage_ref).slice();
                slice.load_norm_weights(self.maps, F::PIECES * step.segment, stage_ref.full);
            }
        }
    }

    /// # Safety
    /// After [`Self::load_weights`] for the same stage, in the same thread, and earlier launches have ended.
    #[inline(always)]
    unsafe fn load_tokens(&self, stage_ref: StageRef<BarriersOnly>, step: Step) {
        let slice = self.weights.stage(stage_ref).slice();
        // SAFETY: the caller's promise.
        unsafe { slice.load_tokens(self.maps, F::PIECES * step.segment, stage_ref.full) };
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
        let (mut ring, reader, token_reader) = unsafe {
            let WeightRing { ring, stages, layout, .. } = self.weights;
            (
                ring.consumer(warp),
                stages.reader::<F>(fragment, segment),
                SliceReader::<F, G>::new(layout, segment),
            )
        };
        // The warps of a segment all have the same tokens, and share the work of finding their RMS.
        let own_groups = (0..G as u32)
            .fold(0, |groups, group| groups | ((p.fragments.split(group).1 == fragment) as u32) << group);
        let mut sums_of_squares = [0.0; G];

        thread::griddep_wait();
        // SAFETY: launched as planned, and earlier launches have ended.
        let factors = unsafe { Factors::read(&p.output, 0) };
        let mut tile = thread::block_idx_x();
        while tile < p.strips {
            // SAFETY: launched as planned, earlier launches have ended, and the tile is this CTA's.
            let finisher = unsafe { Finisher::new(p, factors, tile, thread::thread_idx_x()) };
            // The tokens' RMS is the same for every tile, so the first one finds it.
            let measured = if self.normalizes && tile == thread::block_idx_x() { own_groups } else { 0 };

            let mut step = Step { strip: tile, segment: 0 };
            // SAFETY: as above.
            let scale_rows = unsafe { reader.scale_rows(p, step.first_row(p)) };

            let mut accumulator = Accumulator::<W>::ZERO;
            while step.segment < p.k_segments {
                let stage_ref = ring.wait();
                let stage = self.weights.stage(stage_ref);
                let weights = reader.weights::<T>(warp, stage, &scale_rows, step.scale_offset::<F>(p) % 16);
                for first_piece in (0..F::PIECES).step_by(PIECES_AT_ONCE) {
                    let mut tokens = token_reader.tokens(stage.slice(), first_piece);
                    if self.normalizes {
                        tokens.add_squares_to(&mut sums_of_squares, measured);
                        tokens.apply_norm_weights(
                            token_reader.norm_weights(stage.slice(), first_piece),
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
                self.partials.write::<W, G>([fragment, segment], &accumulator);
                self.partials.write_squares(warp, segment, sums_of_squares, own_groups);
                finisher.store(
                    #[inline(always)]
                    || Barrier::Consumers.sync(threads),
                    #[inline(always)]
                    |token, column| {
                        let (totals, sum_of_squares) = self.partials.total_with_squares(token, column);
                        (totals, if self.normalizes { norm_factor(sum_of_squares, &p.norm) } else { 1.0 })
                    },
                );
            }
            tile += thread::grid_dim_x();
        }
    }
}
