//! Tiles in shared memory.

use core::marker::PhantomData;

use crate::abi::swizzle::{self, PANEL_ROW_BYTES};
use crate::ptx::warp::lane_id;
use crate::ptx::{math, shared};

/// `16 * R` rows of `16 * C` elements, as panels of 64 columns with the 128-byte swizzle. TMA, wgmma and
/// `ldmatrix` all use this one layout without bank conflicts.
#[derive(Clone, Copy)]
pub struct SharedTile<T, const R: usize, const C: usize> {
    address: u32,
    panel_bytes: u32,
    element: PhantomData<T>,
}

impl<T: Copy, const R: usize, const C: usize> SharedTile<T, R, C> {
    pub const ROWS: u32 = 16 * R as u32;
    pub const PANELS: u32 = C.div_ceil(4) as u32;
    pub const BYTES: u32 = swizzle::tile_bytes(Self::ROWS, 16 * C as u32);

    /// The tile at `address`, a multiple of 1024.
    #[inline(always)]
    pub fn at(address: u32) -> Self {
        Self::within(address, Self::ROWS, 0)
    }

    /// The rows from `first`, a multiple of 8, of a taller tile at `address` with `rows` rows.
    #[inline(always)]
    pub fn within(address: u32, rows: u32, first: u32) -> Self {
        Self {
            address: address + first * PANEL_ROW_BYTES,
            panel_bytes: rows * PANEL_ROW_BYTES,
            element: PhantomData,
        }
    }

    /// Where row `row` of panel `panel` starts.
    #[inline(always)]
    pub fn panel_row(self, panel: u32, row: u32) -> u32 {
        self.address + panel * self.panel_bytes + row * PANEL_ROW_BYTES
    }

    /// The address that this lane gives `ldmatrix` for the block at (`r`, `c`), naming its `row` and `half`.
    #[inline(always)]
    fn in_block(self, r: usize, c: usize, row: u32, half: u32) -> u32 {
        // The swizzle is an exclusive or, so it can be finished last. One offset then serves all columns.
        let first = self.address + swizzle::offset(PANEL_ROW_BYTES, row, half);
        (first ^ (c as u32 % 4 * 32)) + c as u32 / 4 * self.panel_bytes + 16 * r as u32 * PANEL_ROW_BYTES
    }

    /// The block at (`r`, `c`) as a left operand.
    ///
    /// # Safety
    /// Collective over the warp. The tile is in bounds, and its last writes are ordered before this.
    #[inline(always)]
    pub unsafe fn left_block(self, r: usize, c: usize) -> [u32; 4] {
        shared::ldmatrix(self.in_block(r, c, lane_id() % 16, lane_id() / 16))
    }

    /// The block as a right operand whose K runs along the tile's rows: two registers for each 8 rows.
    ///
    /// # Safety
    /// As [`Self::left_block`].
    #[inline(always)]
    pub unsafe fn right_block(self, r: usize, c: usize) -> [u32; 4] {
        shared::ldmatrix(self.in_block(r, c, lane_id() / 16 * 8 + lane_id() % 8, lane_id() / 8 % 2))
    }

    /// The block as a right operand whose K runs down the tile's columns: two registers for each 8 columns.
    ///
    /// # Safety
    /// As [`Self::left_block`].
    #[inline(always)]
    pub unsafe fn right_block_transposed(self, r: usize, c: usize) -> [u32; 4] {
        shared::ldmatrix_trans(self.in_block(r, c, lane_id() % 16, lane_id() / 16))
    }

    /// wgmma's descriptor of the tile from the block at (`r`, `c`) on. Its fields, in units of 16 bytes,
    /// are the address, the distance between panels and that between groups of 8 rows; then the swizzle.
    #[inline(always)]
    pub fn descriptor(self, r: usize, c: usize) -> u64 {
        let offset = c as u32 / 4 * self.panel_bytes + 16 * r as u32 * PANEL_ROW_BYTES + c as u32 % 4 * 32;
        // Kept apart from the stage, so that only an addition is left in a loop.
        let fixed = (shared::base() & 0x3ffff) / 16 + ((self.panel_bytes / 16) << 16);
        let low = math::opaque(math::opaque(fixed) + (self.address - shared::base()) / 16) + offset / 16;
        low as u64 | (8 * PANEL_ROW_BYTES as u64 / 16) << 32 | 1 << 62
    }
}
