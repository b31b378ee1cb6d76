//! From a tile's number to its place in the problem: plain, batched or grouped.

use core::ops::Range;

use crate::abi::gemm::Schedule;
use crate::abi::status;
use crate::ptx::warp::lane_id;
use crate::ptx::{global, thread};
use crate::tile::Warp;

/// One tile of C, or one split of its K.
#[derive(Clone, Copy)]
pub struct Tile {
    /// Which matrix of A and C.
    pub batch: u32,
    /// Which matrix of weights.
    pub group: u32,
    pub row: u32,
    /// Where the rows of the matrix, or of the group, end.
    pub row_end: u32,
    pub column: u32,
    pub split: u32,
    pub first_k_tile: u32,
    pub k_tiles: u32,
}

impl Tile {
    /// Whether `row`, which is not past the tile's last, is one that this tile stores.
    #[inline(always)]
    pub fn owns_row(&self, row: u32) -> bool {
        (self.row..self.row_end).contains(&row)
    }

    #[inline(always)]
    pub fn k_tile_end(&self) -> u32 {
        self.first_k_tile + self.k_tiles
    }
}

/// A warp's walk through its CTA's tiles: the one with the CTA's number, and then one in each further wave.
///
/// No two tiles share an element of C, which is what "this CTA's" means in the kernels' contracts. The one exception is
/// offsets that fall: they are reported, and the groups around them may then write the same rows, within C's bounds.
pub struct Tiles<'a> {
    schedule: &'a Schedule,
    warp: Warp,
    next: u32,
    /// How far the groups' offsets have been scanned, and how many tiles those groups have.
    groups_passed: u32,
    tiles_passed: u32,
}

impl Iterator for Tiles<'_> {
    type Item = Tile;

    #[inline(always)]
    fn next(&mut self) -> Option<Tile> {
        let s = self.schedule;
        let (number, split) = s.splits.split(self.next);
        self.next += thread::grid_dim_x();
        let (batch, group, rows, row_tile, column_tile) = if !s.is_grouped() {
            let (batch, in_batch) = s.batch_tiles.split(number);
            let (band, in_band) = s.band_tiles.split(in_batch);
            let (column_tile, down) =
                if band < s.full_bands { s.band.split(in_band) } else { s.last_band.split(in_band) };
            (batch, batch, 0..s.m, band * s.band.get() + down, column_tile)
        } else {
            let (group, rows, in_group) = self.find_group(number)?;
            let row_tiles = s.tile_rows.quotient_up(rows.end - rows.start).max(1);
            (0, group, rows, in_group % row_tiles, in_group / row_tiles)
        };
        let first_k_tile = split * s.split_k_tiles;
        (group < s.batches && column_tile < s.column_tiles).then_some(Tile {
            batch,
            group,
            row: rows.start + row_tile * s.tile_rows.get(),
            row_end: rows.end,
            column: column_tile * s.tile_columns,
            split,
            first_k_tile,
            k_tiles: s.split_k_tiles.min(s.k_tiles - first_k_tile),
        })
    }
}

impl<'a> Tiles<'a> {
    /// # Safety
    /// Launched as planned, and whatever wrote the groups' offsets has ended.
    #[inline(always)]
    pub unsafe fn new(schedule: &'a Schedule, warp: Warp) -> Self {
        Self { schedule, warp, next: thread::block_idx_x(), groups_passed: 0, tiles_passed: 0 }
    }

    /// The tile with this number, in place of the CTA's next one. The numbers that are asked for must not fall.
    #[inline(always)]
    pub fn numbered(&mut self, number: u32) -> Option<Tile> {
        self.next = number;
        self.next()
    }

    /// Has the first warp of the grid report bad offsets. Their groups count as empty.
    #[inline(always)]
    pub fn report_bad_offsets(&self) {
        let s = self.schedule;
        if s.is_grouped() && s.status != 0 && thread::block_idx_x() == 0 && self.warp.index() == 0 {
            let mut bad = false;
            for first in (0..s.batches).step_by(32) {
                bad |= self.group_rows(first + lane_id()).is_none();
            }
            // SAFETY: it is the caller's status word.
            unsafe { global::red_or(s.status, status::GROUP_OFFSETS, bad) };
        }
    }

    /// The rows of a group, or `None` if its offsets are bad. Groups past the last are empty.
    #[inline(always)]
    fn group_rows(&self, group: u32) -> Option<Range<u32>> {
        let s = self.schedule;
        // SAFETY: only a grouped schedule comes here, and it has `batches + 1` offsets. The index is clamped rather
        // than tested, because after a branch ptxas would no longer know the warp to be converged.
        let offset = |index: u32| unsafe { global::ld_u32(s.offsets + 4 * index.min(s.batches) as u64) };
        // Unsigned, a negative offset is too large.
        let (start, end) = (offset(group), offset(group + 1));
        ((start <= end) & (end <= s.m)).then_some(start..end)
    }

    /// The group that holds tile `number`, its rows, and the tile's number within it. Each lane looks at one group.
    #[inline(always)]
    fn find_group(&mut self, number: u32) -> Option<(u32, Range<u32>, u32)> {
        let (s, warp) = (self.schedule, self.warp);
        // Groups can have more tiles than planned only if bad offsets make them overlap.
        while self.groups_passed < s.batches && number < s.batch_tiles.get() {
            let rows = self.group_rows(self.groups_passed + lane_id()).unwrap_or(0..0);
            let (before, all) =
                warp.prefix_sum(s.tile_rows.quotient_up(rows.end - rows.start) * s.column_tiles);
            let wanted = number - self.tiles_passed;
            if wanted < all {
                let lane = warp.ballot(before <= wanted).count_ones() - 1;
                let of_group = |value: u32| warp.uniform(warp.shuffle(value, lane));
                let rows = of_group(rows.start)..of_group(rows.end);
                return Some((self.groups_passed + lane, rows, wanted - of_group(before)));
            }
            self.groups_passed += 32;
            self.tiles_passed += all;
        }
        None
    }
}
