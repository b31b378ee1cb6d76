//! Plans an uneven batch on the device, where its lengths are.
//!
//! Each sequence goes to the kernel for short queries or to the one for long, and is cut into parts by its
//! share of the whole batch's work. Items land in the lists in no fixed order, which affects no result.

use super::sequence;
use crate::abi::attention::{Class, HELPER_THREADS, Item, PREPARE_SHARED_BYTES, PrepareParams};
use crate::abi::status;
use crate::ptx::{shared, thread};

/// The counters in shared memory. The first four come in twos, one for each class.
const WORK: u32 = 0;
const TILES: u32 = 2;
const LONGEST: u32 = 4;
const ITEMS: u32 = 6;
const QUERIES: u32 = 8;
const PARTIALS: u32 = 9;

#[inline(always)]
fn counter(index: u32) -> u32 {
    shared::base() + 8 * index
}

/// Adds to a 64-bit counter, by halves: the card's 64-bit addition is a loop that every thread retries.
///
/// # Safety
/// Others only add to the counter meanwhile.
#[inline(always)]
unsafe fn add(counter: u32, value: u64) {
    let (_, carry) = shared::atom_add(counter, value as u32).overflowing_add(value as u32);
    let high = (value >> 32) as u32 + carry as u32;
    if high != 0 {
        shared::atom_add(counter + 4, high);
    }
}

/// # Safety
/// A barrier follows the last [`add`] to the counter.
#[inline(always)]
unsafe fn total(counter: u32) -> u64 {
    shared::ld_u32(counter) as u64 | (shared::ld_u32(counter + 4) as u64) << 32
}

/// A sequence's class, its tiles, and the keys that one of them may see.
#[inline(always)]
fn measure(p: &PrepareParams, item: &Item) -> (u32, Class, u32, u32) {
    let long = item.q_len > p.short_queries;
    let class = if long { p.classes[1] } else { p.classes[0] };
    let keys = p.window.span(item.q_len.min(class.tile_rows.get()), item.k_len);
    (long as u32, class, class.tile_rows.quotient_up(item.q_len * class.packing), keys)
}

/// The kernel, in one block.
///
/// # Safety
/// Launched as planned. The lists and the partial results are sized for any batch whose sequences have no
/// more queries between them than the tensor, and one that has more is treated as empty.
#[inline(always)]
pub unsafe fn run(p: &PrepareParams) {
    thread::griddep_launch_dependents();
    let thread = thread::thread_idx_x();
    let own = || (thread..p.batch).step_by(HELPER_THREADS as usize);
    if thread < PREPARE_SHARED_BYTES / 4 {
        shared::st_u32(shared::base() + 4 * thread, 0);
    }
    thread::sync_threads();
    for batch in own() {
        let item = sequence::read(&p.lengths, batch);
        let (long, _, tiles, keys) = measure(p, &item);
        add(counter(WORK + long), tiles as u64 * keys as u64);
        shared::atom_add(counter(TILES + long), tiles);
        shared::red_max(counter(LONGEST + long), if tiles > 0 { keys } else { 0 });
        add(counter(QUERIES), item.q_len as u64);
    }
    thread::sync_threads();

    let overlapping = p.lengths.q_offsets != 0 && total(counter(QUERIES)) > p.lengths.q_total as u64;
    sequence::report(&p.lengths, if overlapping { status::QUERY_OFFSETS } else { 0 });
    for batch in own() {
        let mut item = sequence::read(&p.lengths, batch);
        item.q_len = if overlapping { 0 } else { item.q_len };
        let (long, class, tiles, keys) = measure(p, &item);
        let [all_tiles, longest] =
            [shared::ld_u32(counter(TILES + long)), shared::ld_u32(counter(LONGEST + long))];
        let splits = class
            .splitting
            .for_queries(item.q_len)
            .splits(keys, class.splitting.part_keys(total(counter(WORK + long)), all_tiles, longest));
        item.split_of_splits = splits << 16;
        item.first_partial =
            shared::atom_add(counter(PARTIALS), if splits > 1 { splits * item.q_len } else { 0 });
        if p.sequences != 0 {
            sequence::store_item(p.sequences, batch, item);
        }
        let mut index = shared::atom_add(counter(ITEMS + long), tiles * splits);
        for tile in (0..tiles).rev() {
            for split in 0..splits {
                sequence::store_item(
                    class.items,
                    index,
                    Item { tile, split_of_splits: split | splits << 16, ..item },
                );
                index += 1;
            }
        }
    }
    thread::sync_threads();

    for long in 0..2 {
        let (class, used) = (&p.classes[long], shared::ld_u32(counter(ITEMS + long as u32)));
        for index in (used + thread..class.capacity).step_by(HELPER_THREADS as usize) {
            sequence::store_item(class.items, index, Item::END);
        }
    }
}
