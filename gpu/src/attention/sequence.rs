//! Reads the indices that live on the device. A bad one is reported, and counts as nothing.

use crate::abi::attention::{Item, Lengths, Pages};
use crate::abi::status;
use crate::ptx::global;

/// The start and length of sequence `batch` in a ragged tensor, if its offsets are good.
///
/// # Safety
/// The two offsets are readable.
#[inline(always)]
unsafe fn span(offsets: u64, batch: u32, total: u32, bound: u32) -> Option<(u32, u32)> {
    // Unsigned, a negative offset is too large.
    let (start, end) =
        (global::ld_u32(offsets + 4 * batch as u64), global::ld_u32(offsets + 4 * batch as u64 + 4));
    ((start <= end) & (end <= total) & (end.wrapping_sub(start) <= bound))
        .then_some((start, end.wrapping_sub(start)))
}

/// Sequence `batch`, whole and unsplit. Its ranges lie within the tensors, whatever the device holds.
///
/// # Safety
/// Launched as planned, and the sequence exists.
#[inline(always)]
pub unsafe fn read(lengths: &Lengths, batch: u32) -> Item {
    let (q_len, k_len) = (lengths.max_q, lengths.max_k);
    let longest = Item { batch, q_len, k_len, split_of_splits: 1 << 16, ..Item::END };
    if lengths.q_offsets | lengths.k_offsets | lengths.k_lens == 0 {
        return longest;
    }
    let (mut queries, mut keys, mut key_fault) =
        (Some((0, lengths.max_q)), Some((0, lengths.max_k)), status::KEY_LENGTH);
    if lengths.q_offsets != 0 {
        queries = span(lengths.q_offsets, batch, lengths.q_total, lengths.max_q);
    }
    if lengths.k_offsets != 0 {
        (keys, key_fault) =
            (span(lengths.k_offsets, batch, lengths.k_total, lengths.max_k), status::KEY_OFFSETS);
    } else if lengths.k_lens != 0 {
        let length = global::ld_u32(lengths.k_lens + 4 * batch as u64);
        keys = (length <= lengths.max_k).then_some((0, length));
    }
    let faults = if queries.is_none() { status::QUERY_OFFSETS } else { 0 }
        | if keys.is_none() { key_fault } else { 0 };
    report(lengths, faults);
    let ((q_start, q_len), (k_start, k_len)) = (queries.unwrap_or((0, 0)), keys.unwrap_or((0, 0)));
    Item { q_start, q_len, k_start, k_len, ..longest }
}

/// Sets `faults`, if there are any, in the caller's status word, if there is one.
///
/// # Safety
/// Launched as planned.
#[inline(always)]
pub unsafe fn report(lengths: &Lengths, faults: u32) {
    global::red_or(lengths.status, faults, (faults != 0) & (lengths.status != 0));
}

/// The table's entry for `key`, unchecked; `pages.count` if the key is not `wanted`.
///
/// # Safety
/// Launched as planned with pages, and a wanted key is below its sequence's length.
#[inline(always)]
pub unsafe fn table_entry(pages: &Pages, batch: u32, key: u32, wanted: bool) -> u32 {
    let address = pages.table + batch as u64 * pages.table_stride + 4 * pages.size.quotient(key) as u64;
    global::ld_u32_or(address, wanted, pages.count)
}

/// # Safety
/// The item at `index` of the list was written by an earlier launch.
#[inline(always)]
pub unsafe fn load_item(list: u64, index: u32) -> Item {
    let address = list + size_of::<Item>() as u64 * index as u64;
    Item::from_words([global::ld_v4(address), global::ld_v4(address + 16)])
}

/// # Safety
/// Place `index` of the list is this thread's to write.
#[inline(always)]
pub unsafe fn store_item(list: u64, index: u32, item: Item) {
    let address = list + size_of::<Item>() as u64 * index as u64;
    let [first, second] = item.to_words();
    global::st_v4(address, first);
    global::st_v4(address + 16, second);
}
