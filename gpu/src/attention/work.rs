//! From a number to a tile of queries and its range of keys.

use super::sequence;
use crate::abi::attention::{Common, Item};
use crate::ptx::shared;

/// One part of one tile, for one head or for the heads packed into its rows.
#[derive(Clone, Copy)]
pub struct Work {
    pub item: Item,
    /// The query head, over the packing.
    pub head: u32,
}

impl Work {
    /// The work for a place in the order. Past the end of the list, it has no queries.
    ///
    /// # Safety
    /// Launched as planned, and any planning kernel has ended.
    #[inline(always)]
    pub unsafe fn find(p: &Common, (unit, tile): (u32, u32)) -> Self {
        let schedule = &p.schedule;
        let (rest, head) = schedule.heads.split(unit);
        if schedule.items != 0 {
            let item = sequence::load_item(schedule.items, rest);
            return Self { item, head };
        }
        let (batch, split) = schedule.splits.split(rest);
        let item = Item {
            tile,
            split_of_splits: split | schedule.splits.get() << 16,
            first_partial: batch * schedule.splits.get() * p.lengths.max_q,
            ..sequence::read(&p.lengths, batch)
        };
        Self { item, head }
    }

    /// Puts it in shared memory with three words of the caller's, where it costs no registers.
    ///
    /// # Safety
    /// `WORK_BYTES` at `address` are this thread's to write.
    #[inline(always)]
    pub unsafe fn write(&self, address: u32, [a, b, c]: [u32; 3]) {
        let [first, second] = self.item.to_words();
        shared::st_v4(address, first);
        shared::st_v4(address + 16, second);
        shared::st_v4(address + 32, [self.head, a, b, c]);
    }

    /// # Safety
    /// A [`Self::write`] to `address` is ordered before this.
    #[inline(always)]
    pub unsafe fn read(address: u32) -> (Self, [u32; 3]) {
        let item = Item::from_words([shared::ld_v4(address), shared::ld_v4(address + 16)]);
        let [head, a, b, c] = shared::ld_v4(address + 32);
        (Self { item, head }, [a, b, c])
    }

    #[inline(always)]
    pub fn split(&self) -> u32 {
        self.item.split_of_splits & 0xffff
    }

    #[inline(always)]
    pub fn splits(&self) -> u32 {
        self.item.split_of_splits >> 16
    }

    /// The token and the query head of a row. The token may be past the sequence's last.
    #[inline(always)]
    pub fn row(&self, p: &Common, row: u32) -> (u32, u32) {
        let (token, packed) = p.schedule.packing.split(row);
        (token, self.head * p.schedule.packing.get() + packed)
    }

    /// The keys that a row sees, in all parts together.
    #[inline(always)]
    pub fn visible(&self, p: &Common, row: u32) -> [u32; 2] {
        p.window.keys(p.schedule.packing.quotient(row), self.item.q_len, self.item.k_len)
    }

    /// This part's share of the keys that a tile of `rows` rows sees. `align` may move the start of the
    /// whole range down, and parts are multiples of `granule` keys. The range may be empty.
    #[inline(always)]
    pub fn keys(&self, p: &Common, rows: u32, granule: u32, align: impl Fn(u32) -> u32) -> [u32; 2] {
        let first = self.item.tile * rows;
        let start = align(self.visible(p, first)[0]);
        let end = self.visible(p, first + rows - 1)[1].max(start);
        if self.splits() <= 1 {
            return [start, end];
        }
        share([start, end], self.split(), (end - start).div_ceil(self.splits()).next_multiple_of(granule))
    }
}

/// Part `index` of a range that is cut into parts of `length`.
#[inline(always)]
pub fn share([start, end]: [u32; 2], index: u32, length: u32) -> [u32; 2] {
    let edge = |index: u32| (start + index * length).min(end);
    [edge(index), edge(index + 1)]
}
