//! The tiles of the FP8 GEMM. A last wave that would leave half of the SMs idle has its tiles cut in two.

use crate::abi::gemm::fp8::Fp8Params;
use crate::gemm::schedule::{Tile, Tiles};
use crate::ptx::thread;

/// A warp's walk through its CTA's tiles. From [`Fp8Params::whole_tiles`] on, two CTAs take 64 rows each of a tile.
pub struct HalvedTiles<'a> {
    pub tiles: Tiles<'a>,
    whole_tiles: u32,
    next: u32,
}

impl<'a> HalvedTiles<'a> {
    #[inline(always)]
    pub fn new(p: &Fp8Params, tiles: Tiles<'a>) -> Self {
        Self { tiles, whole_tiles: p.whole_tiles, next: thread::block_idx_x() }
    }
}

impl Iterator for HalvedTiles<'_> {
    type Item = Tile;

    /// A half may have no rows.
    #[inline(always)]
    fn next(&mut self) -> Option<Tile> {
        let (is_half, halves) = (self.next >= self.whole_tiles, self.next.saturating_sub(self.whole_tiles));
        let tile = self.tiles.numbered(self.next - halves + halves / 2)?;
        self.next += thread::grid_dim_x();
        let row = tile.row + halves % 2 * 64;
        Some(Tile { row, row_end: if is_half { tile.row_end.min(row + 64) } else { tile.row_end }, ..tile })
    }
}
