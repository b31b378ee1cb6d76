//! From a tile's number to its place in the problem: plain, batched or grouped.

use crate::abi::gemm::Schedule;
use crate::abi::status;
use crate::old_tile::warp::{self, prefix_sum};
use crate::ptx::warp::{ballot, lane_id, shuffle_idx};
use crate::ptx::{global, thread};

/// One tile of C, or one part of its sum over K.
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
    pub first_step: u32,
    pub steps: u32,
}

/// Finds tiles by rising number. With groups, it remembers how far it has read the offsets.
pub struct Tiles<'a> {
    schedule: &'a Schedule,
    groups_passed: u32,
    tiles_passed: u32,
}

/// The rows of a group, or `None` if its offsets are bad. Groups past the last are empty.
///
/// # Safety
/// Launched as planned, and the schedule has offsets.
#[inline(always)]
unsafe fn group_rows(schedule: &Schedule, group: u32) -> Option<[u32; 2]> {
    // Without branches, so that ptxas knows the warp to stay converged.
    let offset = |index: u32| global::ld_u32(schedule.offsets + 4 * index.min(schedule.batches) as u64);
    // Unsigned, a negative offset is too large.
    let (start, end) = (offset(group), offset(group + 1));
    ((start <= end) & (end <= schedule.m)).then_some([start, end])
}

/// Has the first warp of the grid report bad offsets. Their groups count as empty.
///
/// # Safety
/// Launched as planned. Collective over the warp.
#[inline(always)]
pub unsafe fn report_bad_offsets(schedule: &Schedule) {
    if schedule.offsets != 0 && schedule.status != 0 && thread::block_idx_x() == 0 && warp::index() == 0 {
        let mut bad = false;
        for first in (0..schedule.batches).step_by(32) {
            bad |= group_rows(schedule, first + lane_id()).is_none();
        }
        global::red_or(schedule.status, status::GROUP_OFFSETS, bad);
    }
}

impl<'a> Tiles<'a> {
    #[inline(always)]
    pub fn new(schedule: &'a Schedule) -> Self {
        Self { schedule, groups_passed: 0, tiles_passed: 0 }
    }

    /// Tile `number`, if there are that many.
    ///
    /// # Safety
    /// Launched as planned. Collective over the warp, and `number` never falls.
    #[inline(always)]
    pub unsafe fn get(&mut self, number: u32) -> Option<Tile> {
        let s = self.schedule;
        let (number, split) = s.splits.split(number);
        let (batch, group, [start, row_end], row_tile, column_tile) = if s.offsets == 0 {
            let (batch, in_batch) = s.batch_tiles.split(number);
            let (band, in_band) = s.band_tiles.split(in_batch);
            let (column_tile, down) =
                if band < s.full_bands { s.band.split(in_band) } else { s.last_band.split(in_band) };
            (batch, batch, [0, s.m], band * s.band.get() + down, column_tile)
        } else {
            let (group, rows, in_group) = self.find_group(number)?;
            let row_tiles = s.tile_rows.quotient_up(rows[1] - rows[0]).max(1);
            (0, group, rows, in_group % row_tiles, in_group / row_tiles)
        };
        let first_step = split * s.split_steps;
        (group < s.batches && column_tile < s.column_tiles).then_some(Tile {
            batch,
            group,
            row: start + row_tile * s.tile_rows.get(),
            row_end,
            column: column_tile * s.tile_columns,
            split,
            first_step,
            steps: s.split_steps.min(s.steps - first_step),
        })
    }

    /// The group that holds tile `number`, its rows, and the tile's number within it. Each lane looks at
    /// one group.
    ///
    /// # Safety
    /// As [`Self::get`], and the schedule has offsets.
    #[inline(always)]
    unsafe fn find_group(&mut self, number: u32) -> Option<(u32, [u32; 2], u32)> {
        let s = self.schedule;
        // Groups can have more tiles than planned only if bad offsets make them overlap.
        while self.groups_passed < s.batches && number < s.batch_tiles.get() {
            let rows = group_rows(s, self.groups_passed + lane_id()).unwrap_or([0, 0]);
            let (before, all) = prefix_sum(s.tile_rows.quotient_up(rows[1] - rows[0]) * s.column_tiles);
            let wanted = number - self.tiles_passed;
            if wanted < all {
                let lane = ballot(before <= wanted).count_ones() - 1;
                let of_group = |value: u32| warp::uniform(shuffle_idx(value, lane));
                let rows = [of_group(rows[0]), of_group(rows[1])];
                return Some((self.groups_passed + lane, rows, wanted - of_group(before)));
            }
            self.groups_passed += 32;
            self.tiles_passed += all;
        }
        None
    }
}
