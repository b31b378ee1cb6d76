//! A warp's stream of weights: the same 8 rows of both slots. Each warp has its own ring, and so needs no barrier with
//! the others.

use core::mem::offset_of;

use crate::abi::gemm::{DequantizingParams, DequantizingTile, QuantizedSlot};
use crate::gemm::format::{Place, WeightFormat};
use crate::gemm::schedule::Tile;
use crate::ptx::param::ParamAddress;
use crate::tile::Warp;
use crate::tile::compiler::rolled;

/// Loads a warp's K tiles, in order.
pub struct WeightLoader<'a, F: WeightFormat> {
    p: &'a DequantizingParams,
    params: ParamAddress,
    /// The K tile to load next.
    next: Place,
    cursors: [F::Cursor; 2],
    /// Where the tile's K tiles end, and where those end that are aligned and lie wholly within K.
    end: u32,
    whole_end: u32,
}

impl<'a, F: WeightFormat> WeightLoader<'a, F> {
    /// # Safety
    /// Launched as planned, `params` is the address of `p`, and `tile` exists. The result is given only free stages of
    /// the warp's ring.
    #[inline(always)]
    pub unsafe fn new(p: &'a DequantizingParams, params: ParamAddress, tile: &Tile, warp: Warp) -> Self {
        let first_row = tile.column + warp.index() * DequantizingTile::WARP_COLUMNS;
        let next = Place { group: tile.group, first_row, k_tile: tile.first_k_tile };
        let cursors = [F::cursor(&p.weights[0], next), F::cursor(&p.weights[1], next)];
        Self {
            p,
            params,
            next,
            cursors,
            end: tile.k_tile_end(),
            whole_end: tile.k_tile_end().min(p.whole_k_tiles),
        }
    }

    /// Starts loading the next K tile, if there is one.
    #[inline(always)]
    pub fn load_next(&mut self, stage: F::Stage) {
        if self.next.k_tile < self.whole_end {
            // SAFETY: the K tile is whole and aligned, and the stage is free.
            unsafe { F::load(&self.cursors, stage) };
        } else if self.next.k_tile < self.end {
            // This is rare, so it reads its parameters anew rather than keep them in registers.
            core::hint::cold_path();
            for slot in rolled(0..2) {
                let offset =
                    offset_of!(DequantizingParams, weights) + slot as usize * size_of::<QuantizedSlot>();
                // SAFETY: a slot's parameters lie at that offset, and the stage is free.
                unsafe { F::load_edge(&self.params.read(offset), self.p.schedule.k, self.next, slot, stage) };
            }
        }
        F::advance(&mut self.cursors[0]);
        F::advance(&mut self.cursors[1]);
        self.next.k_tile += 1;
    }
}
