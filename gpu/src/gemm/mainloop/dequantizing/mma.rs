//! The dequantising kernel for other GPUs. Tokens come by `cp.async`, and the weights' copies join their groups.

use super::token_scales;
use super::weights::WeightLoader;
use super::{Layout, PANELS};
use crate::abi::gemm::{DequantizingParams, DequantizingTile};
use crate::abi::swizzle::PANEL_ROW_BYTES;
use crate::gemm::epilogue::{Epilogue, WarpColumns};
use crate::gemm::format::{WeightFormat, promote};
use crate::gemm::schedule::{Tile, Tiles};
use crate::ptx::param::ParamAddress;
use crate::ptx::{cp_async, thread};
use crate::tile::compiler::rolled;
use crate::tile::{Accumulator, CopyRing, Cta, Float16, SharedTile, Warp};

/// The kernel. A stage of tokens is `N` by `C` fragments.
///
/// # Safety
/// Launched as planned.
#[inline(always)]
pub unsafe fn run<T: Float16, F: WeightFormat, const N: usize, const C: usize>(
    shape: DequantizingTile,
    p: &DequantizingParams,
    params: ParamAddress,
) {
    // SAFETY: all threads have the same tile, and so take the same path. This kernel overlaps no other.
    let (cta, warp) = unsafe { (Cta::current(), Warp::current()) };
    // SAFETY: as above.
    let mut tiles = unsafe { Tiles::new(&p.schedule, warp) };
    tiles.report_bad_offsets();
    let Some(tile) = tiles.next() else { return };

    let layout = Layout::<T, F, N, C>::new(shape);
    // SAFETY: every fill follows a wait for tokens, whose barrier ended the reads of the stages that it refills. A K tile
    // of weights is loaded at least two groups before it is read, so those waits cover it too.
    let (mut token_ring, mut token_loader, mut weight_ring, mut weight_loader) = unsafe {
        (
            CopyRing::new(layout.tokens.stages(), cta),
            TokenLoader::new(p, &tile),
            CopyRing::new(layout.weights.chunk(warp.index(), shape.weight_stages), warp),
            WeightLoader::<F>::new(p, params, &tile, warp),
        )
    };
    for group in rolled(0..2) {
        if group < shape.weight_stages - 1 {
            weight_loader.load_next(weight_ring.next_free());
        }
        token_ring.fill(
            #[inline(always)]
            |stage| token_loader.load_next(stage),
        );
    }

    let (mut accumulator, mut total) = ([Accumulator::<N>::ZERO], Accumulator::<N>::ZERO);
    for k_tile in tile.first_k_tile..tile.k_tile_end() {
        let mut tokens = token_ring.wait::<1>();
        let mut decoder = weight_loader.decoder::<T>(warp, weight_ring.next_full());
        weight_loader.load_next(weight_ring.next_free());
        for panel in 0..PANELS {
            if panel % shape.panels == 0 {
                if panel > 0 {
                    tokens = token_ring.wait::<1>();
                }
                token_ring.fill(
                    #[inline(always)]
                    |stage| token_loader.load_next(stage),
                );
            }
            let weights = decoder.operand::<T>(panel);
            warp.mma_abt_add(&mut accumulator, |_, k| weights.0[k], tokens.panel::<4>(panel % shape.panels));
            if F::SCALES_PRODUCT && panel % F::PIECES == F::PIECES - 1 {
                let k = (k_tile * PANELS + panel / F::PIECES * F::PIECES) * 64;
                // SAFETY: launched as planned, and the tile exists.
                unsafe { token_scales::apply(&mut accumulator[0], p, &tile, k) };
                promote(&mut total, &accumulator[0], decoder.factors(panel));
                accumulator = [Accumulator::ZERO];
            }
        }
    }
    let accumulator = if F::SCALES_PRODUCT { total } else { accumulator[0] };
    token_ring.drain();

    // SAFETY: launched as planned, the tile is this CTA's, and every warp comes here with its copies ended.
    unsafe {
        let columns =
            WarpColumns::new(shape, Epilogue::new(&p.output, &p.schedule, &tile), warp, layout.weights);
        if p.schedule.splits.get() > 1 {
            columns.store_partial(&accumulator)
        } else {
            columns.store(&accumulator)
        }
    }
}

/// A thread's share of loading a tile's tokens, in order. Past the last it loads zeros.
struct TokenLoader<'a> {
    p: &'a DequantizingParams,
    tile: &'a Tile,
    next_panel: u32,
}

impl<'a> TokenLoader<'a> {
    /// # Safety
    /// Launched as planned, and `tile` exists. The result is given only free stages of a ring.
    #[inline(always)]
    unsafe fn new(p: &'a DequantizingParams, tile: &'a Tile) -> Self {
        Self { p, tile, next_panel: tile.first_k_tile * PANELS }
    }

    /// Eight threads take a row.
    #[inline(always)]
    fn load_next<T: Float16, const N: usize, const C: usize>(&mut self, stage: SharedTile<T, N, C>) {
        let (tile, panels) = (self.tile, SharedTile::<T, N, C>::PANELS);
        let exists = self.next_panel < tile.k_tile_end() * PANELS;
        let (mut row, chunk) = (thread::thread_idx_x() / 8, thread::thread_idx_x() % 8);
        while row < 16 * N as u32 {
            let from = self.p.tokens.row(tile.batch, tile.row + row)
                + self.next_panel as u64 * PANEL_ROW_BYTES as u64
                + 16 * chunk as u64;
            let valid = if exists && tile.row + row < tile.row_end { 16 } else { 0 };
            for panel in 0..panels {
                let from = from + (panel * PANEL_ROW_BYTES) as u64;
                // SAFETY: staged rows are aligned and padded to whole K tiles, and the stage is free.
                unsafe { cp_async::copy::<16>(stage.chunk_address(panel, row, chunk), from, valid) };
            }
            row += thread::block_dim_x() / 8;
        }
        self.next_panel += panels;
    }
}
