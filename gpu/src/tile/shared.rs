//! Tiles in shared memory.

use core::marker::PhantomData;
use core::ops::Range;

use super::compiler::{as_written, rolled};
use super::{Element, Float16, InShared, LeftFragment, Operand, RightFragment, Warp};
use crate::abi::swizzle::{self, PANEL_ROW_BYTES};
use crate::ptx::warp::lane_id;
use crate::ptx::{shared, tma};

/// `16 * R` rows of `16 * C` elements. It is stored as *panels* side by side, each 128 bytes wide and with the
/// 128-byte swizzle. TMA, wgmma and `ldmatrix` all use this one layout without bank conflicts.
#[derive(Clone, Copy)]
pub struct SharedTile<T, const R: usize, const C: usize> {
    address: u32,
    panel_bytes: u32,
    element: PhantomData<T>,
}

impl<T: Element, const R: usize, const C: usize> InShared for SharedTile<T, R, C> {
    const BYTES: u32 = Self::PANELS * Self::ROWS * PANEL_ROW_BYTES;
    /// TMA and wgmma swizzle by address, in a pattern of 1,024 bytes. 4-bit types are copied and read by threads.
    const ALIGN: u32 = if T::BITS >= 8 { 1024 } else { PANEL_ROW_BYTES };

    #[inline(always)]
    unsafe fn at(address: u32) -> Self {
        Self { address, panel_bytes: Self::ROWS * PANEL_ROW_BYTES, element: PhantomData }
    }
}

impl<T: Element, const R: usize, const C: usize> SharedTile<T, R, C> {
    pub const ROWS: u32 = 16 * R as u32;
    pub const PANEL_COLUMNS: u32 = 8 * PANEL_ROW_BYTES / T::BITS;
    pub const PANELS: u32 = (16 * C as u32).div_ceil(Self::PANEL_COLUMNS);

    /// The `16 * S` rows from `first` on.
    ///
    /// # Safety
    /// `first` is a multiple of 8, and those rows lie within the tile.
    #[inline(always)]
    pub unsafe fn rows<const S: usize>(self, first: u32) -> SharedTile<T, S, C> {
        SharedTile {
            address: self.row_address(0, first),
            panel_bytes: self.panel_bytes,
            element: PhantomData,
        }
    }

    /// The `M` slabs of 64 rows from row `first` on: a warpgroup's share of a left operand.
    ///
    /// # Safety
    /// As [`Self::rows`].
    #[inline(always)]
    pub unsafe fn slabs<const M: usize>(self, first: u32) -> [SharedTile<T, 4, C>; M] {
        // SAFETY: the caller's promise.
        core::array::from_fn(|slab| unsafe { self.rows(first + 64 * slab as u32) })
    }

    /// Panel `panel`, as a tile that is `D` fragments wide. The index must be a constant.
    #[inline(always)]
    pub fn panel<const D: usize>(self, panel: u32) -> SharedTile<T, R, D> {
        assert!(panel < Self::PANELS && 16 * D as u32 == Self::PANEL_COLUMNS);
        SharedTile {
            address: self.row_address(panel, 0),
            panel_bytes: self.panel_bytes,
            element: PhantomData,
        }
    }

    /// The `16 * D` columns from column `first` on.
    ///
    /// # Safety
    /// `first` is where a panel starts, and those columns lie within the tile.
    #[inline(always)]
    pub unsafe fn columns<const D: usize>(self, first: u32) -> SharedTile<T, R, D> {
        SharedTile {
            address: self.row_address(first / Self::PANEL_COLUMNS, 0),
            panel_bytes: self.panel_bytes,
            element: PhantomData,
        }
    }

    /// Where row `row` of panel `panel` starts.
    #[inline(always)]
    pub fn row_address(self, panel: u32, row: u32) -> u32 {
        self.address + panel * self.panel_bytes + row * PANEL_ROW_BYTES
    }

    /// Where the 16-byte chunk `chunk` of that row lies.
    #[inline(always)]
    pub fn chunk_address(self, panel: u32, row: u32, chunk: u32) -> u32 {
        self.address + panel * self.panel_bytes + swizzle::offset(PANEL_ROW_BYTES, row, chunk)
    }

    /// Starts a TMA load of a box for each panel, into the rows from `row` on. `at` is the first box's corner, and
    /// the bytes count on the mbarrier `full`.
    ///
    /// # Safety
    /// As [`tma::load`], for each panel. One thread calls it.
    #[inline(always)]
    pub unsafe fn load_by_tma<const RANK: usize>(self, row: u32, map: u64, at: [u32; RANK], full: u32) {
        for panel in 0..Self::PANELS {
            // SAFETY: the caller's promise.
            unsafe { tma::load(self.row_address(panel, row), map, Self::corner(at, panel), full) };
        }
    }

    /// [`Self::load_by_tma`] into both CTAs of a cluster of two.
    ///
    /// # Safety
    /// As [`Self::load_by_tma`], in both CTAs.
    #[inline(always)]
    pub unsafe fn multicast_by_tma(self, row: u32, map: u64, at: [u32; 4], full: u32) {
        for panel in 0..Self::PANELS {
            // SAFETY: the caller's promise.
            unsafe {
                tma::load_4d_multicast(self.row_address(panel, row), map, Self::corner(at, panel), full)
            };
        }
    }

    #[inline(always)]
    fn corner<const RANK: usize>(mut at: [u32; RANK], panel: u32) -> [u32; RANK] {
        at[0] += panel * Self::PANEL_COLUMNS;
        at
    }

    /// Zeroes `rows`, four at a time. A proxy fence must follow before wgmma reads them.
    ///
    /// # Safety
    /// The rows lie within the tile, and are this warp's to write.
    #[inline(always)]
    pub unsafe fn clear_rows(self, _: Warp, rows: Range<u32>) {
        for four in rolled(rows.start / 4..rows.end.div_ceil(4)) {
            let row = 4 * four + lane_id() / 8;
            for panel in 0..Self::PANELS {
                let address = self.row_address(panel, row) + lane_id() % 8 * 16;
                // SAFETY: the caller's promise.
                unsafe { shared::st_v4_if(address, [0; 4], rows.contains(&row)) };
            }
        }
    }
}

/// Fragment indices must be constants, so that their checks fold away.
impl<T: Float16, const R: usize, const C: usize> SharedTile<T, R, C> {
    /// The address that this lane gives `ldmatrix` for fragment (`r`, `c`), naming its `row` and `half`.
    #[inline(always)]
    fn fragment_address(self, r: usize, c: usize, row: u32, half: u32) -> u32 {
        assert!(r < R && c < C);
        // The swizzle is an exclusive or, so it can be finished last. One offset then serves all columns.
        let first = self.chunk_address(0, row, half);
        (first ^ (c as u32 % 4 * 32)) + c as u32 / 4 * self.panel_bytes + 16 * r as u32 * PANEL_ROW_BYTES
    }

    /// Fragment (`r`, `c`) as a left operand.
    #[inline(always)]
    pub fn left_fragment(self, _: Warp, r: usize, c: usize) -> LeftFragment<T> {
        let address = self.fragment_address(r, c, lane_id() % 16, lane_id() / 16);
        // SAFETY: the warp is converged, the fragment is in bounds, and the tile's holder may read it.
        LeftFragment(unsafe { shared::ldmatrix(address) }, PhantomData)
    }

    /// The 16 rows of fragment row `r`, as a left operand.
    #[inline(always)]
    pub fn operand(self, warp: Warp, r: usize) -> Operand<T, C> {
        let mut operand = Operand::ZERO;
        for c in 0..C {
            operand.0[c] = self.left_fragment(warp, r, c);
        }
        operand
    }

    /// Writes `operand` to fragment row `r`. A proxy fence must follow before wgmma reads it. Hopper only.
    ///
    /// # Safety
    /// Those 16 rows are this warp's to write.
    #[inline(always)]
    pub unsafe fn write_operand(self, _: Warp, r: usize, operand: &Operand<T, C>) {
        for c in 0..C {
            let address = self.fragment_address(r, c, lane_id() % 16, lane_id() / 16);
            // SAFETY: the warp is converged, the fragment is in bounds, and the caller's promise.
            unsafe { shared::stmatrix(address, operand.0[c].0) };
        }
    }

    /// Fragment (`r`, `c`) as the B of `A Bᵀ`: a right operand for each 8 of its rows.
    #[inline(always)]
    pub fn right_fragments(self, _: Warp, r: usize, c: usize) -> [RightFragment<T>; 2] {
        let address = self.fragment_address(r, c, lane_id() / 16 * 8 + lane_id() % 8, lane_id() / 8 % 2);
        // SAFETY: as in `left_fragment`.
        let [a, b, c, d] = unsafe { shared::ldmatrix(address) };
        [RightFragment::from_pairs([a, b]), RightFragment::from_pairs([c, d])]
    }

    /// Fragment (`r`, `c`) as the B of `A B`: a right operand for each 8 of its columns.
    #[inline(always)]
    pub fn right_fragments_transposed(self, _: Warp, r: usize, c: usize) -> [RightFragment<T>; 2] {
        let address = self.fragment_address(r, c, lane_id() % 16, lane_id() / 16);
        // SAFETY: as in `left_fragment`.
        let [a, b, c, d] = unsafe { shared::ldmatrix_trans(address) };
        [RightFragment::from_pairs([a, b]), RightFragment::from_pairs([c, d])]
    }
}

impl<T: Element, const R: usize, const C: usize> SharedTile<T, R, C> {
    /// wgmma's descriptor of the tile from fragment (`r`, `c`) on. Its fields, in units of 16 bytes, are the address,
    /// the distance between panels and that between groups of 8 rows; then comes the swizzle.
    #[inline(always)]
    pub(super) fn descriptor(self, r: usize, c: usize) -> u64 {
        let byte = 2 * c as u32 * T::BITS;
        let offset = byte / PANEL_ROW_BYTES * self.panel_bytes
            + 16 * r as u32 * PANEL_ROW_BYTES
            + byte % PANEL_ROW_BYTES;
        // What does not depend on the stage is kept apart, so that only an addition is left in a loop.
        let fixed = (shared::base() & 0x3ffff) / 16 + ((self.panel_bytes / 16) << 16);
        let low = as_written(as_written(fixed) + (self.address - shared::base()) / 16) + offset / 16;
        low as u64 | (8 * PANEL_ROW_BYTES as u64 / 16) << 32 | 1 << 62
    }
}
