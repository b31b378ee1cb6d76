//! The tiles of the FP8 GEMM. A last wave that would leave half of the SMs idle has its tiles cut in two.

use crate::abi::gemm::fp8::{Fp8Params, Fp8Tile};
use crate::gemm::schedule::{Tile, Tiles};
use crate::ptx::thread;

/// A warp's walk through its CTA's tiles. From [`Fp8Params::whole_tiles`] on, two CTAs take a panel each of a tile.
pub struct HalvedTiles<'a> {
    pub tiles: Tiles<'a>,
    shape: Fp8Tile,
    whole_tiles: u32,
    next: u32,
}

impl<'a> HalvedTiles<'a> {
    #[inline(always)]
    pub fn new(shape: Fp8Tile, p: &Fp8Params, tiles: Tiles<'a>) -> Self {
        let whole_tiles = if shape.panels() == 2 { p.whole_tiles } else { u32::MAX };
        Self { tiles, shape, whole_tiles, next: thread::block_idx_x() }
    }
}

impl Iterator for HalvedTiles<'_> {
    /// A tile, and how many panels it has.
    type Item = (Tile, u32);

    /// A half may lie past the last column.
    #[inline(always)]
    fn next(&mut self) -> Option<(Tile, u32)> {
        let (is_half, halves) = (self.next >= self.whole_tiles, self.next.saturating_sub(self.whole_tiles));
        let tile = self.tiles.numbered(self.next - halves + halves / 2)?;
        self.next += thread::grid_dim_x();
        let column = tile.column + halves % 2 * self.shape.panel_columns();
        Some((Tile { column, ..tile }, if is_half { 1 } else { self.shape.panels() }))
    }
}
