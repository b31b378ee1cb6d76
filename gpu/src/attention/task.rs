//! A task: one tile of queries, and the range of keys that it is to see.

use super::sequence::{self, Faults};
use crate::abi::attention::{Common, Item, KeyRange, Split, TASK_BYTES};
use crate::tile::{InShared, Vectors, shared_struct};

/// One split of one query tile, for one head or for the heads that are packed into its rows.
#[derive(Clone, Copy)]
pub struct Task {
    pub item: Item,
    /// The query head, divided by the packing.
    pub head: u32,
    /// It may be empty.
    pub keys: KeyRange,
}

impl Task {
    /// The task for a unit and a tile of the schedule's order, as yet with no keys. Past the end of a work list it does
    /// not [exist](Self::exists).
    ///
    /// # Safety
    /// Launched as planned, the unit is in the order, and the lengths and any work list may be read.
    #[inline(always)]
    pub unsafe fn find(p: &Common, (unit, tile): (u32, u32)) -> (Self, Faults) {
        let schedule = &p.schedule;
        let (number, head) = schedule.heads.split(unit);
        let task = |item: Item| Self { item, head, keys: KeyRange { start: 0, end: 0 } };
        if !schedule.is_static() {
            // SAFETY: the order has a unit for each head and each place in the list.
            return (task(unsafe { sequence::load_item(schedule.items, number) }), Faults::NONE);
        }
        let ((batch, split), splits) = (schedule.splits.split(number), schedule.splits.get());
        // SAFETY: the order has a unit for each head, split and sequence.
        let (whole, faults) = unsafe { sequence::read(&p.lengths, batch) };
        let first_partial = batch * splits * p.lengths.max_q;
        (task(Item { tile, split: Split::new(split, splits), first_partial, ..whole }), faults)
    }

    /// False for the task that says that there are no more.
    #[inline(always)]
    pub fn exists(&self) -> bool {
        self.item.q_len != 0
    }

    /// The token and the query head of one of the sequence's rows. The token may be past the sequence's last.
    #[inline(always)]
    pub fn token_and_head(&self, p: &Common, row: u32) -> (u32, u32) {
        let (token, packed) = p.schedule.packing.split(row);
        (token, self.head * p.schedule.packing.get() + packed)
    }

    /// The keys that one of the sequence's rows sees, in all splits together.
    #[inline(always)]
    pub fn visible(&self, p: &Common, row: u32) -> KeyRange {
        p.window.keys(p.schedule.packing.quotient(row), self.item.q_len, self.item.k_len)
    }

    /// This split's share of the keys that the query tile, of `rows` rows, sees. `align` may move the start of the
    /// whole range down, and splits are multiples of `granule` keys.
    #[inline(always)]
    pub fn split_keys(&self, p: &Common, rows: u32, granule: u32, align: impl Fn(u32) -> u32) -> KeyRange {
        let first_row = self.item.tile * rows;
        let start = align(self.visible(p, first_row).start);
        self.split_of(KeyRange { start, end: self.visible(p, first_row + rows - 1).end.max(start) }, granule)
    }

    /// This split's share of `all`.
    #[inline(always)]
    pub fn split_of(&self, all: KeyRange, granule: u32) -> KeyRange {
        let split = self.item.split;
        if split.count() <= 1 {
            return all;
        }
        all.share(split.index(), all.count().div_ceil(split.count()).next_multiple_of(granule))
    }
}

shared_struct! {
    /// A task in shared memory. A main loop needs its task only now and then, and has no registers to keep it in.
    pub struct SharedTask {
        words: Vectors<3>,
    }
}

const _: () = assert!(SharedTask::BYTES == TASK_BYTES);

impl SharedTask {
    /// # Safety
    /// One thread calls it, and barriers order every read before or after it.
    #[inline(always)]
    pub unsafe fn write(self, task: &Task) {
        let [first, second] = task.item.to_words();
        // SAFETY: there are three vectors, and the caller's promise.
        unsafe {
            self.words.write(0, first);
            self.words.write(1, second);
            self.words.write(2, [task.head, task.keys.start, task.keys.end, 0]);
        }
    }

    #[inline(always)]
    pub fn read(self) -> Task {
        // SAFETY: there are three vectors.
        let (item, [head, start, end, _]) =
            unsafe { ([self.words.read(0), self.words.read(1)], self.words.read(2)) };
        Task { item: Item::from_words(item), head, keys: KeyRange { start, end } }
    }
}
