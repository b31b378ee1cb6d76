//! Writes the work lists of an uneven batch on the device, where its lengths are.
//!
//! Each sequence goes to the list for short queries or to the one for long, and is split according to its share of the
//! whole batch's work. Items land in the lists in no fixed order, which affects no result.

use super::sequence::{self, Faults};
use crate::abi::attention::{HELPER_THREADS, Item, PREPARE_SHARED_BYTES, PrepareParams, Split, WorkList};
use crate::abi::status;
use crate::ptx::{global, shared, thread};
use crate::tile::{Cta, InShared, SharedMemory, Team, shared_struct};

/// A 64-bit counter in shared memory. Those that stay below 2^32 use only its low word.
#[derive(Clone, Copy)]
struct Counter {
    address: u32,
}

impl InShared for Counter {
    const BYTES: u32 = 8;
    const ALIGN: u32 = 8;

    #[inline(always)]
    unsafe fn at(address: u32) -> Self {
        Self { address }
    }
}

// Between two barriers, the kernel either updates a counter or reads it. That is why these are safe.
impl Counter {
    /// Adds to the low word, and returns what that held.
    #[inline(always)]
    fn add(self, value: u32) -> u32 {
        // SAFETY: other threads only add to it meanwhile.
        unsafe { shared::atom_add(self.address, value) }
    }

    /// Adds word by word, because the GPU's 64-bit atomic addition is a loop that every thread retries.
    #[inline(always)]
    fn add_wide(self, value: u64) {
        let (_, carry) = self.add(value as u32).overflowing_add(value as u32);
        let high = (value >> 32) as u32 + carry as u32;
        if high != 0 {
            // SAFETY: as in `add`.
            unsafe { shared::atom_add(self.address + 4, high) };
        }
    }

    #[inline(always)]
    fn raise_to(self, value: u32) {
        // SAFETY: other threads only raise it meanwhile.
        unsafe { shared::red_max(self.address, value) }
    }

    #[inline(always)]
    fn get(self) -> u32 {
        // SAFETY: a barrier follows its last update.
        unsafe { shared::ld_u32(self.address) }
    }

    #[inline(always)]
    fn get_wide(self) -> u64 {
        // SAFETY: as in `get`.
        self.get() as u64 | (unsafe { shared::ld_u32(self.address + 4) } as u64) << 32
    }
}

shared_struct! {
    /// Totals over the sequences of one list.
    struct ListTotals {
        /// Query tiles times keys.
        work: Counter,
        tiles: Counter,
        /// The most keys that a query tile sees.
        longest: Counter,
        items: Counter,
    }
}

shared_struct! {
    struct Totals {
        short: ListTotals,
        long: ListTotals,
        queries: Counter,
        partial_tokens: Counter,
    }
}

/// What a sequence adds to its list.
struct Share {
    list: WorkList,
    totals: ListTotals,
    tiles: u32,
    /// The most keys that one of its query tiles sees.
    keys: u32,
}

impl Share {
    #[inline(always)]
    fn of(p: &PrepareParams, totals: Totals, item: &Item) -> Self {
        let (list, totals) =
            if item.q_len > p.short_queries { (p.lists[1], totals.long) } else { (p.lists[0], totals.short) };
        let keys = p.window.span(item.q_len.min(list.tile_rows.get()), item.k_len);
        Self { list, totals, tiles: list.tile_rows.quotient_up(item.q_len * list.packing), keys }
    }
}

/// The kernel, in one CTA.
///
/// # Safety
/// Launched as planned. The lists and the partial results are sized for any batch whose sequences have no more queries
/// between them than the tensor has. A batch with more is treated as empty.
#[inline(always)]
pub unsafe fn run(p: &PrepareParams) {
    // SAFETY: every thread reaches each barrier below.
    let cta = unsafe { Cta::current() };
    let (thread, memory) =
        (thread::thread_idx_x(), SharedMemory::new(PREPARE_SHARED_BYTES).array::<Totals>(1));
    let own_sequences = || (thread..p.batch).step_by(HELPER_THREADS as usize);
    if thread < Totals::BYTES / 4 {
        // SAFETY: each thread clears a word of its own.
        unsafe { shared::st_u32(memory.address() + 4 * thread, 0) };
    }
    thread::griddep_wait();
    thread::griddep_launch_dependents();
    cta.sync();
    // SAFETY: barriers separate the phases that clear, update and read each counter.
    let totals = unsafe { memory.get(0) };

    // Measure the batch.
    for batch in own_sequences() {
        // SAFETY: the sequence exists, and the launch ahead has ended.
        let (item, faults) = unsafe { sequence::read(&p.lengths, batch) };
        // SAFETY: as above.
        unsafe { faults.report(&p.lengths) };
        let share = Share::of(p, totals, &item);
        share.totals.work.add_wide(share.tiles as u64 * share.keys as u64);
        share.totals.tiles.add(share.tiles);
        share.totals.longest.raise_to(if share.tiles > 0 { share.keys } else { 0 });
        totals.queries.add_wide(item.q_len as u64);
    }
    cta.sync();

    // Split each sequence, and write its items. Sequences can overlap only if some offsets are bad.
    let overlapping = p.lengths.q_offsets != 0 && totals.queries.get_wide() > p.lengths.q_total as u64;
    // SAFETY: the launch ahead has ended.
    unsafe { Faults::when(overlapping, status::QUERY_OFFSETS).report(&p.lengths) };
    for batch in own_sequences() {
        // SAFETY: as in the first loop, which reported any faults.
        let (mut item, _) = unsafe { sequence::read(&p.lengths, batch) };
        item.q_len = if overlapping { 0 } else { item.q_len };
        let Share { list, totals: all, tiles, keys } = Share::of(p, totals, &item);
        let split_keys = list.splitting.split_keys(all.work.get_wide(), all.tiles.get(), all.longest.get());
        let splits = list.splitting.for_queries(item.q_len).splits(keys, split_keys);
        item.split = Split::new(0, splits);
        item.first_partial = totals.partial_tokens.add(if splits > 1 { splits * item.q_len } else { 0 });
        if p.sequences != 0 {
            // SAFETY: there is a place for each sequence.
            unsafe { sequence::store_item(p.sequences, batch, item) };
        }
        // Under a causal mask the later tiles see more keys, so they go first.
        let mut index = all.items.add(tiles * splits);
        for tile in (0..tiles).rev() {
            for split in 0..splits {
                let item = Item { tile, split: Split::new(split, splits), ..item };
                // SAFETY: the counter gave these places to this thread, and the list has room for all items.
                unsafe { sequence::store_item(list.items, index, item) };
                index += 1;
            }
        }
    }
    cta.sync();

    // Close the lists.
    for i in 0..2 {
        let (list, items) = (&p.lists[i], [totals.short, totals.long][i].items.get());
        for index in (items + thread..list.capacity).step_by(HELPER_THREADS as usize) {
            // SAFETY: the place is within the list, and after its last item.
            unsafe { sequence::store_item(list.items, index, Item::END) };
        }
        // SAFETY: a list that is in use has its tickets, and one thread writes them.
        unsafe { global::st_v2_if(list.tickets, [0, items], (thread == 0) & (list.capacity > 0)) };
    }
}
