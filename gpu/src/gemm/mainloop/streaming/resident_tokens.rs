//! All the slices of A in shared memory, multiplied once and in place by the norm's weights.

use core::marker::PhantomData;

use super::slices::{Slice, prefetch_maps};
use super::tokens::{add_squares, norm_factor, with_norm_weights};
use crate::abi::gemm::{StreamingLayout, StreamingParams, StreamingTile};
use crate::gemm::format::{WeightFormat, interleave};
use crate::ptx::param::ParamAddress;
use crate::ptx::warp::lane_id;
use crate::ptx::{shared, thread};
use crate::tile::{Barrier, BarriersOnly, Ring, SharedMemory, Warp};

/// The words of a token's sums of squares: one for each consumer warp, and zeros if the launch has fewer warps.
const SUMS: u32 = StreamingTile::MAX_RESIDENT_WARPS;

pub struct ResidentTokens<'a, F> {
    p: &'a StreamingParams,
    layout: StreamingLayout,
    maps: ParamAddress,
    normalizes: bool,
    slices: u32,
    sums_of_squares: u32,
    /// Its one stage stands for all the slices, and is filled once.
    arrival: Ring<BarriersOnly>,
    format: PhantomData<F>,
}

impl<'a, F: WeightFormat> ResidentTokens<'a, F> {
    #[inline(always)]
    pub fn new(
        p: &'a StreamingParams,
        layout: StreamingLayout,
        (maps, may_normalize): (ParamAddress, bool),
        memory: &mut SharedMemory,
    ) -> Self {
        let slices = memory.bytes(layout.resident_slices * layout.slice_bytes(), 1024);
        let sums_of_squares = memory.bytes(StreamingTile::RESIDENT_SUM_BYTES, 16);
        let (arrival, normalizes) =
            (Ring::new(memory.array(1), memory), may_normalize && layout.norm_rows != 0);
        Self { p, layout, maps, normalizes, slices, sums_of_squares, arrival, format: PhantomData }
    }

    /// # Safety
    /// Launched as planned. One thread calls it, before the CTA's rings are published.
    #[inline(always)]
    pub unsafe fn init(&self) {
        // SAFETY: the caller's promise.
        unsafe {
            prefetch_maps(self.maps, self.normalizes);
            self.arrival.init(1);
        }
    }

    #[inline(always)]
    pub fn slice(&self, index: u32) -> Slice {
        Slice { layout: self.layout, address: self.slices + index * self.layout.slice_bytes() }
    }

    /// Waits for the launch ahead, and starts loading every slice.
    ///
    /// # Safety
    /// Launched as planned. One thread calls it, after the rings are published.
    #[inline(always)]
    pub unsafe fn load(&self) {
        let layout = self.layout;
        // SAFETY: the stage has not been filled yet, and gets the bytes that it expects. The norm's weights are read early
        // only if the launch ahead does not write them.
        unsafe {
            let stage = self.arrival.producer().acquire_unchecked();
            stage.expect(layout.resident_slices * layout.loaded_slice_bytes());
            if self.p.early_stages == 0 {
                thread::griddep_wait();
            }
            for index in 0..if self.normalizes { layout.resident_slices } else { 0 } {
                self.slice(index).load_norm_weights(self.maps, index * layout.panels, stage.full);
            }
            thread::griddep_wait();
            for index in 0..layout.resident_slices {
                self.slice(index).load_tokens(self.maps, index * layout.panels, stage.full);
            }
        }
    }

    /// Waits until the slices are ready to be multiplied by.
    ///
    /// # Safety
    /// Every consumer warp calls it once, with its own fragment and segment, after the rings are published.
    #[inline(always)]
    pub unsafe fn wait(&self, warp: Warp, share: [u32; 2]) {
        let interleaves = F::BITS == 4 && self.p.interleaves != 0;
        // SAFETY: `load` fills the stage, and every consumer takes the same branch.
        unsafe {
            self.arrival.consumer(warp).wait();
            if self.normalizes || interleaves {
                for token in 0..self.layout.tokens {
                    let sum = self.prepare(token, share, interleaves);
                    self.write_sum(warp, token, sum);
                }
                Barrier::Consumers.sync(32 * self.layout.consumer_warps());
            }
        }
    }

    /// Rewrites a warp's share of a token in place. If there is a norm, it applies the norm's weights and returns this
    /// lane's sum of squares. If `interleaves`, it pairs the elements as the weights decode.
    ///
    /// The share is the warp's segment of every `fragments`-th slice, from slice `fragment` on. A lane has one chunk of each.
    ///
    /// # Safety
    /// The slices have arrived, no other warp has this share, and a barrier comes before any other warp reads it.
    #[inline(always)]
    unsafe fn prepare(&self, token: u32, [fragment, segment]: [u32; 2], interleaves: bool) -> f32 {
        let (panel, mut index, mut sum) = (F::PIECES * segment + lane_id() / 8, fragment, 0.0);
        while index < self.layout.resident_slices && lane_id() / 8 < F::PIECES {
            let [address, weights] = self.slice(index).chunks(token, panel, lane_id() % 8);
            // SAFETY: the caller's promise.
            unsafe {
                let mut chunk = shared::ld_v4(address);
                if self.normalizes {
                    sum = add_squares(sum, chunk);
                    chunk = with_norm_weights(chunk, shared::ld_v4(weights), self.p.norm.adds_one != 0);
                }
                shared::st_v4(address, if interleaves { interleave(chunk) } else { chunk });
            }
            index += self.layout.fragments;
        }
        sum
    }

    /// Lane `i` has word `i` of a token's sums. The first warp also clears those of the warps that are missing.
    ///
    /// # Safety
    /// Each consumer warp calls it once for the token, and a barrier comes before any read.
    #[inline(always)]
    unsafe fn write_sum(&self, warp: Warp, token: u32, lanes_sum: f32) {
        let (sum, word) = (warp.sum::<32>(lanes_sum), lane_id());
        let clears = (warp.index() == 0) & (word >= self.layout.consumer_warps()) & (word < SUMS);
        if (word == warp.index()) | clears {
            let bits = if clears { 0 } else { sum.to_bits() };
            // SAFETY: the word is this lane's alone.
            unsafe { shared::st_u32(self.sums_of_squares + 4 * (SUMS * token + word), bits) };
        }
    }

    /// What the norm multiplies a token's results by.
    ///
    /// # Safety
    /// The token exists, and a barrier follows every consumer's [`Self::wait`].
    #[inline(always)]
    pub unsafe fn norm_factor(&self, token: u32) -> f32 {
        if !self.normalizes {
            return 1.0;
        }
        let mut sum = 0.0;
        for four in 0..SUMS / 4 {
            // SAFETY: every word has been written.
            let [a, b, c, d] = unsafe { shared::ld_v4(self.sums_of_squares + 4 * (SUMS * token + 4 * four)) };
            sum += (f32::from_bits(a) + f32::from_bits(b)) + (f32::from_bits(c) + f32::from_bits(d));
        }
        norm_factor(sum, &self.p.norm)
    }
}
