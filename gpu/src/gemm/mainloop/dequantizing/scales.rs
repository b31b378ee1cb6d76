//! A warp's stream of block scales.
//!
//! If a lane's scales of a K tile are one word, `cp.async` brings them into the stage with their codes. It copies nothing
//! smaller, so other formats' scales go straight to registers, one K tile ahead.

use core::marker::PhantomData;

use super::weights::{MOST_SEGMENTS, PerRun, Stage, first_row, own_row};
use crate::abi::gemm::{DequantizingParams, DequantizingTile, QuantizedSlot};
use crate::gemm::format::{GlobalScaleRow, StoredScales, WeightFormat};
use crate::gemm::schedule::Tile;
use crate::ptx::warp::lane_id;
use crate::ptx::{cp_async, global, shared};
use crate::tile::{Float16, Warp};

const K_TILE: u32 = DequantizingTile::K_TILE;

/// Loads the scales of a warp's K tiles, in order.
pub struct ScaleLoader<'a, F> {
    p: &'a DequantizingParams,
    /// The next K tile to copy or, for scales in registers, the one that is loading into `stored`.
    k_tile: u32,
    /// Where this lane's scales of that K tile lie, in each slot.
    cursors: [u64; 2],
    stored: PerRun<StoredScales>,
    format: PhantomData<F>,
}

impl<'a, F: WeightFormat> ScaleLoader<'a, F> {
    /// # Safety
    /// Launched as planned, and `tile` exists.
    #[inline(always)]
    pub unsafe fn new(p: &'a DequantizingParams, tile: &Tile, warp: Warp) -> Self {
        let k_tile = tile.first_k_tile;
        let cursor = |slot: &QuantizedSlot| {
            let row = slot.scale_row(tile.group, own_row(slot, first_row(tile, warp)));
            global::indexed(row, Self::first_element(k_tile) >> slot.coding.k_shift, slot.coding.step)
        };
        let (cursors, stored) =
            ([cursor(&p.weights[0]), cursor(&p.weights[1])], [[[0; 2]; 2]; MOST_SEGMENTS]);
        let mut loader = Self { p, k_tile, cursors, stored, format: PhantomData };
        if !F::SCALES_ARE_A_WORD {
            loader.load();
        }
        loader
    }

    /// The first element of a K tile whose scale this lane needs. A factor scales a whole segment's product, so it is
    /// needed even by a lane whose run lies past K.
    #[inline(always)]
    fn first_element(k_tile: u32) -> u32 {
        k_tile * K_TILE + if F::SCALES_PRODUCT { 0 } else { lane_id() % 4 * F::RUN }
    }

    /// Starts copying the next K tile's scales into its stage, if the format keeps them there.
    ///
    /// # Safety
    /// The stage is free, and `is_whole` only if that K tile is among the parameters' whole ones.
    #[inline(always)]
    pub unsafe fn copy_next(&mut self, stage: Stage<F>, is_whole: bool) {
        if !F::SCALES_ARE_A_WORD {
            return;
        }
        // SAFETY: the two words are this lane's alone, and a whole K tile's scales exist and are aligned.
        unsafe {
            if is_whole {
                (0..2).for_each(|slot| {
                    cp_async::copy_whole::<4>(stage.own_scales() + 4 * slot as u32, self.cursors[slot])
                });
            } else {
                let [[first, second], _] = self.read(false);
                shared::st_v2(stage.own_scales(), [first[0], second[0]]);
            }
        }
        self.advance();
    }

    /// The scales of the next K tile, whose stage has been loaded.
    #[inline(always)]
    pub fn next<T: Float16>(&mut self, stage: Stage<F>) -> PerRun<F::Scales> {
        if F::SCALES_ARE_A_WORD {
            // SAFETY: the words are within the stage, which its holder may read.
            self.stored[0] = unsafe { shared::ld_v2(stage.own_scales()) }.map(|word| [word, 0]);
        }
        let of = |segment: usize, slot: usize| {
            F::scales::<T>(self.stored[segment][slot], &self.p.weights[0].coding)
        };
        let scales = [[of(0, 0), of(0, 1)], [of(1, 0), of(1, 1)]];
        if !F::SCALES_ARE_A_WORD {
            self.advance();
            self.load();
        }
        scales
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.k_tile += 1;
        (0..2).for_each(|slot| self.cursors[slot] += self.p.weights[0].coding.offset(K_TILE) as u64);
    }

    #[inline(always)]
    fn load(&mut self) {
        self.stored = if self.k_tile < self.p.whole_k_tiles {
            self.read(true)
        } else {
            core::hint::cold_path();
            self.read(false)
        };
    }

    #[inline(always)]
    fn read(&self, is_whole: bool) -> PerRun<StoredScales> {
        let (left, mut stored) =
            (self.p.schedule.k.saturating_sub(Self::first_element(self.k_tile)), self.stored);
        for slot in 0..2 {
            // SAFETY: it is the rest of a row of the weights, and whole K tiles are as `GlobalScaleRow` needs them.
            let row =
                unsafe { GlobalScaleRow::new(self.cursors[slot], &self.p.weights[0].coding, left, is_whole) };
            for segment in 0..Stage::<F>::SEGMENTS {
                stored[segment as usize][slot] = F::read_scales(&row, 4 * segment * F::RUN);
            }
        }
        stored
    }
}
