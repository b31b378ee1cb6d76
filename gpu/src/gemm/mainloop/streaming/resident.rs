//! The streaming kernel that keeps all of A in shared memory.
//!
//! A is normalised once, so the main loop only decodes and multiplies. The ring holds no tokens, so every stage can be
//! filled before the launch ahead has ended.
//!
//! A CTA has one tile, and walks it strip by strip, which lets up to 16 consumer warps share a tile of any width. They
//! leave each strip's partial results in shared memory. Other warps, the *finishers*, meanwhile fetch what the epilogue
//! needs, and after the last strip they add up the partial results and store them.

use super::reduce::{Finisher, Partials};
use super::resident_tokens::ResidentTokens;
use super::slices::SliceReader;
use super::tokens::PIECES_AT_ONCE;
use super::weight_ring::{Step, WeightRing};
use crate::abi::gemm::{StreamingLayout, StreamingParams, StreamingTile};
use crate::gemm::epilogue::Factors;
use crate::gemm::format::WeightFormat;
use crate::ptx::param::ParamAddress;
use crate::ptx::{thread, tma};
use crate::tile::compiler::{as_written, place_code_after_producers};
use crate::tile::{Accumulator, BarriersOnly, Cta, Float16, Ring, SharedMemory, Team, Warp};

/// What all the warps know.
struct Kernel<'a, F> {
    p: &'a StreamingParams,
    weights: WeightRing<'a, F>,
    tokens: ResidentTokens<'a, F>,
    partials: Partials,
    /// Its one stage stands for the partial results, and is full once every consumer thread has written its own. A named
    /// barrier would do too, but compute-sanitizer reports one that two roles reach at different instructions.
    partials_written: Ring<BarriersOnly>,
    /// This CTA's strips.
    first_strip: u32,
    strip_end: u32,
}

/// The kernel. There are up to 8 tokens.
///
/// # Safety
/// Launched as planned.
#[inline(always)]
pub unsafe fn run<T: Float16, F: WeightFormat>(tile: StreamingTile, p: &StreamingParams, maps: ParamAddress) {
    // SAFETY: every branch below that holds a collective call depends only on the warp's index and on the parameters.
    let (cta, warp) = unsafe { (Cta::current(), Warp::current()) };
    let mut memory = SharedMemory::new(tile.shared_bytes());
    let layout = StreamingLayout { staged_slices: 0, panels: F::PIECES * p.layout.segments, ..p.layout };
    let weights = WeightRing::<F>::new(p, layout, maps, &mut memory);
    let tokens = ResidentTokens::new(p, layout, (maps, StreamingTile::folds_norm(T::DTYPE)), &mut memory);
    let partials_written = Ring::new(memory.array(1), &mut memory);
    let partials = Partials::new(tile, layout, &mut memory);
    let first_strip = thread::block_idx_x() * layout.strips;
    let strip_end = p.strips.min(first_strip + layout.strips);
    let kernel = Kernel { p, weights, tokens, partials, partials_written, first_strip, strip_end };

    // The consumers come first, then the producer, and then the finishers, the first of which also loads A.
    let is_producer = warp.index() == layout.consumer_warps();
    let loads_tokens = warp.index() == layout.consumer_warps() + 1;
    // SAFETY: one thread sets each ring up before they are published. Each role is then played by the warps that its
    // contract names.
    unsafe {
        if is_producer && warp.elect() {
            kernel.weights.init();
        }
        if loads_tokens && warp.elect() {
            kernel.tokens.init();
            partials_written.init_for_producers(32 * layout.consumer_warps(), 1);
        }
        kernel.weights.ring.publish(cta);
        if loads_tokens && warp.elect() {
            kernel.tokens.load();
        }
        if is_producer {
            kernel.produce(warp);
        } else if warp.index() < layout.consumer_warps() {
            place_code_after_producers();
            kernel.consume::<T>(warp);
        } else {
            place_code_after_producers();
            kernel.finish(warp);
        }
    }
}

impl<F: WeightFormat> Kernel<'_, F> {
    /// The producer. It waits for the launch ahead only when it has loaded the early stages.
    ///
    /// # Safety
    /// Launched as planned. One warp calls it, after the ring is published.
    #[inline(always)]
    unsafe fn produce(&self, warp: Warp) {
        let p = self.p;
        // SAFETY: one lane fills each stage. `arrivals` reads no stage and is not counted as a consumer, so it releases
        // none. It lags by `in_flight`, which is at most one lap, so it sees each stage arrive before that is filled again.
        let (mut ring, mut arrivals) =
            unsafe { (self.weights.ring.producer(), self.weights.ring.consumer(warp)) };
        let (mut step, mut count) = (Step { strip: self.first_strip, segment: 0 }, 0);
        while step.strip < self.strip_end {
            if count == p.early_stages {
                thread::griddep_wait();
            }
            // Few stages are in flight at once, because the tokens and all other loads queue behind them.
            if count >= p.in_flight {
                arrivals.wait();
            }
            // The next launch starts as this one's last loads are issued, so that its first loads queue right behind.
            if count == p.trigger_step.max(p.early_stages) {
                thread::griddep_wait();
                thread::griddep_launch_dependents();
            }
            let stage = ring.acquire();
            if warp.elect() {
                // SAFETY: the stage is acquired. Earlier launches have ended, or else do not write the weights.
                unsafe { self.weights.load(stage, step) };
            }
            (step, count) = (step.next(p, 1), count + 1);
        }
        thread::griddep_wait();
        thread::griddep_launch_dependents();
    }

    /// A consumer: its share of preparing A, and the main loop.
    ///
    /// # Safety
    /// Launched as planned. Every consumer warp calls it, after the ring is published.
    #[inline(always)]
    unsafe fn consume<T: Float16>(&self, warp: Warp) {
        let (p, (segment, fragment)) = (self.p, self.p.fragments.split(warp.index()));
        // SAFETY: the producer takes the same steps, and a stage is released after a fence that orders its reads before
        // the next TMA load. No token is read before all have been loaded.
        let (mut ring, reader, token_reader) = unsafe {
            let WeightRing { ring, stages, layout, .. } = self.weights;
            (
                ring.consumer(warp),
                stages.reader::<F>(fragment, segment),
                SliceReader::<F, 1>::new(layout, segment),
            )
        };

        for strip in self.first_strip..self.strip_end {
            // The waits are inside the loop so that whatever the compilers hoist out of the loop runs before them.
            if as_written(strip) == self.first_strip {
                thread::griddep_wait();
                // SAFETY: every consumer warp comes here once, since a CTA has a strip.
                unsafe { self.tokens.wait(warp, [fragment, segment]) };
            }
            let mut step = Step { strip, segment: 0 };
            // SAFETY: launched as planned, earlier launches have ended, and the strip exists.
            let scale_rows = unsafe { reader.scale_rows(p, step.first_row(p)) };

            let mut accumulator = Accumulator::<1>::ZERO;
            for slice in 0..p.layout.resident_slices {
                let stage_ref = ring.wait();
                let stage = self.weights.stage(stage_ref);
                let weights = reader.weights::<T>(warp, stage, &scale_rows, step.scale_offset::<F>(p) % 16);
                for first_piece in (0..F::PIECES).step_by(PIECES_AT_ONCE) {
                    let tokens = token_reader.tokens(self.tokens.slice(slice), first_piece);
                    weights.multiply::<T, 1, 1>(warp, first_piece, &tokens, &mut accumulator);
                }
                tma::fence_proxy_async();
                warp.sync();
                ring.release(stage_ref);
                step.segment += p.layout.segments;
            }
            scale_rows.finish::<F, 1>(&mut accumulator);

            let in_tile = (strip - self.first_strip) * p.layout.fragments + fragment;
            // SAFETY: this warp alone has that fragment and segment, and nobody reads them until it has arrived below.
            unsafe { self.partials.write::<1, 1>([in_tile, segment], &accumulator) };
        }
        // SAFETY: every consumer thread comes here once, after its writes, and is one of the stage's producers.
        unsafe { self.partials_written.producer().acquire_unchecked().mark_full() };
    }

    /// A finisher: the epilogue.
    ///
    /// # Safety
    /// Launched as planned. Every finisher warp calls it, after the rings are published.
    #[inline(always)]
    unsafe fn finish(&self, warp: Warp) {
        let (p, thread) = (self.p, thread::thread_idx_x() - 32 * (self.p.layout.consumer_warps() + 1));
        warp.sync();
        thread::griddep_wait();
        // SAFETY: earlier launches have ended, the tile is this CTA's, and the wait ends after every consumer's writes.
        unsafe {
            Finisher::new(p, Factors::read(&p.output, 0), thread::block_idx_x(), thread).store(
                #[inline(always)]
                || _ = self.partials_written.consumer(warp).wait(),
                #[inline(always)]
                |token, column| (self.partials.total(token, column), self.tokens.norm_factor(token)),
            );
        }
    }
}
