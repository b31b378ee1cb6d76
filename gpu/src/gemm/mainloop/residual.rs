//! A linear layer's residual, on its way through the ring. It follows a tile's last K tile, a stage for each slot, so it
//! arrives while the MMAs still run.

use core::mem::offset_of;

use super::wgmma::{Kernel, Stage};
use crate::abi::gemm::WgmmaParams;
use crate::abi::swizzle;
use crate::gemm::schedule::Tile;
use crate::ptx::warp::lane_id_here;
use crate::ptx::{shared, tma};
use crate::tile::{Consumer, Float16, InShared, Producer, StageRef, Team, Warp};

impl<T: Float16, const M: usize, const N: usize, const MMA_N: usize> Kernel<'_, T, M, N, MMA_N> {
    /// Whether the tile's residual follows its K tiles through the ring. C may be its own residual, so a tile loads only
    /// rows that are its own.
    #[inline(always)]
    pub fn stages_residual(&self, tile: &Tile) -> bool {
        self.shape.stages_residual()
            && (self.p.residual_by_tma != 0) & (tile.row + self.shape.rows <= tile.row_end)
    }

    #[inline(always)]
    fn residual_in(stage: StageRef<Stage<T, M, MMA_N>>) -> ResidualTile<M, N> {
        assert!(ResidualTile::<M, N>::BYTES <= Stage::<T, M, MMA_N>::BYTES);
        // SAFETY: A starts the stage.
        unsafe { ResidualTile::at(stage.a.row_address(0, 0)) }
    }

    /// Fills the next two stages with the tile's residual.
    ///
    /// # Safety
    /// Launched as planned, and the tile [stages its residual](Self::stages_residual).
    #[inline(always)]
    pub unsafe fn load_residual(&self, warp: Warp, ring: &mut Producer<Stage<T, M, MMA_N>>, tile: &Tile) {
        for slot in 0..2 {
            let (stage, map) = (ring.acquire(), self.maps.generic(offset_of!(WgmmaParams, residual)));
            let at = [tile.column + slot * self.p.output.slot_distance, tile.row, tile.batch];
            if warp.elect() {
                // SAFETY: this thread alone fills the stage, and only this CTA writes those elements of C.
                unsafe {
                    stage.expect(ResidualTile::<M, N>::BYTES);
                    Self::residual_in(stage).load(map, at, stage.full);
                }
            }
        }
    }

    /// A warp's rows of the residual that is next in the ring.
    #[inline(always)]
    pub fn take_residual(warp: Warp, ring: &mut Consumer<Stage<T, M, MMA_N>>) -> [[u32; 4]; N] {
        let stage = ring.wait();
        let fragments = Self::residual_in(stage).read(warp);
        warp.sync();
        ring.release(stage);
        fragments
    }
}

/// One slot's `16 * M` rows by `16 * N` columns of a 16-bit residual, as TMA boxes side by side.
#[derive(Clone, Copy)]
struct ResidualTile<const M: usize, const N: usize> {
    address: u32,
}

impl<const M: usize, const N: usize> ResidualTile<M, N> {
    const BYTES: u32 = 512 * (M * N) as u32;
    const BOX_COLUMNS: u32 = swizzle::box_columns(16 * N as u32);
    const BOX_BYTES: u32 = 32 * M as u32 * Self::BOX_COLUMNS;

    /// # Safety
    /// A stage of at least [`Self::BYTES`] starts at `address`, and its barriers order all accesses.
    #[inline(always)]
    unsafe fn at(address: u32) -> Self {
        Self { address }
    }

    /// Starts loading it, with its corner at `at`. The bytes count on the mbarrier `full`.
    ///
    /// # Safety
    /// As [`tma::load_3d`], for a map whose box is all the rows by `swizzle::box_columns`. One thread calls it.
    #[inline(always)]
    unsafe fn load(self, map: u64, [column, row, batch]: [u32; 3], full: u32) {
        for index in 0..Self::BYTES / Self::BOX_BYTES {
            let at = [column + index * Self::BOX_COLUMNS, row, batch];
            // SAFETY: the caller's promise.
            unsafe { tma::load_3d(self.address + index * Self::BOX_BYTES, map, at, full) };
        }
    }

    /// The 16 rows that have the warp's number, as packed fragments.
    #[inline(always)]
    fn read(self, warp: Warp) -> [[u32; 4]; N] {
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
}
