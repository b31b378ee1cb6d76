//! A linear layer's residual, on its way through the ring. It follows a tile's last K tile, a stage for each slot, so it
//! arrives while the MMAs still run.

use crate::abi::gemm::Output;
use crate::abi::swizzle;
use crate::gemm::schedule::Tile;
use crate::ptx::warp::lane_id_here;
use crate::ptx::{global, shared, tma};
use crate::tile::Warp;

/// One slot's `16 * M` rows by `16 * N` columns of a 16-bit residual, as TMA boxes side by side.
#[derive(Clone, Copy)]
pub struct ResidualTile<const M: usize, const N: usize> {
    address: u32,
}

impl<const M: usize, const N: usize> ResidualTile<M, N> {
    pub const BYTES: u32 = 512 * (M * N) as u32;
    const BOX_COLUMNS: u32 = swizzle::box_columns(16 * N as u32);
    const BOX_BYTES: u32 = 32 * M as u32 * Self::BOX_COLUMNS;

    /// # Safety
    /// A stage of at least [`Self::BYTES`] starts at `address`, and its barriers order all accesses.
    #[inline(always)]
    pub unsafe fn at(address: u32) -> Self {
        Self { address }
    }

    /// Starts loading it, with its corner at `at`. The bytes count on the mbarrier `full`.
    ///
    /// # Safety
    /// As [`tma::load_3d`], for a map whose box is all the rows by `swizzle::box_columns`. One thread calls it.
    #[inline(always)]
    pub unsafe fn load(self, map: u64, [column, row, batch]: [u32; 3], full: u32) {
        for index in 0..Self::BYTES / Self::BOX_BYTES {
            let at = [column + index * Self::BOX_COLUMNS, row, batch];
            // SAFETY: the caller's promise.
            unsafe { tma::load_3d(self.address + index * Self::BOX_BYTES, map, at, full) };
        }
    }

    /// The 16 rows that have the warp's number, as packed fragments.
    #[inline(always)]
    pub fn read(self, warp: Warp) -> [[u32; 4]; N] {
        let (mut fragments, lane) = ([[0; 4]; N], lane_id_here());
        for fragment in 0..N {
            let first = 16 * fragment as u32;
            let (row, chunk) = (16 * warp.index() + lane % 16, first % Self::BOX_COLUMNS / 8 + lane / 16);
            let offset = first / Self::BOX_COLUMNS * Self::BOX_BYTES
                + swizzle::offset(2 * Self::BOX_COLUMNS, row, chunk);
            // SAFETY: the warp is converged, a consumer warp's rows are in the tile, and the holder may read it.
            fragments[fragment] = unsafe { shared::ldmatrix(self.address + offset) };
        }
        fragments
    }

    /// Asks L2 for a few rows of both slots; for the first ones at `step` 0. All CTAs reach the end of a tile together,
    /// so without this they would all wait for memory then.
    ///
    /// # Safety
    /// The call has a 16-bit residual, and the tile owns all its rows.
    #[inline(always)]
    pub unsafe fn prefetch(output: &Output, tile: &Tile, step: u32) {
        let lane = lane_id_here();
        let (down, across) = (4 * step + lane / 8, lane % 4 * 32);
        let column = tile.column + lane / 4 % 2 * output.slot_distance + across;
        if (down < 16 * M as u32) & (across < 16 * N as u32) & (column < output.n) {
            // SAFETY: the element is in the residual.
            unsafe { global::prefetch(output.residual.row(tile.batch, tile.row + down) + 2 * column as u64) };
        }
    }
}
