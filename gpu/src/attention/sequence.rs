//! Reads the indices that live on the device. A bad one is reported, and counts as nothing.

use crate::abi::attention::{Item, Lengths, Pages, Split};
use crate::abi::status;
use crate::ptx::global;

/// Bits of the status word that are yet to be reported.
#[derive(Clone, Copy)]
#[must_use]
pub struct Faults(u32);

impl Faults {
    pub const NONE: Self = Self(0);

    /// `bit` of the status word, if something `is_bad`.
    #[inline(always)]
    pub fn when(is_bad: bool, bit: u32) -> Self {
        Self(if is_bad { bit } else { 0 })
    }

    /// Sets the bits, if there are any, in the caller's status word, if there is one.
    ///
    /// # Safety
    /// Launched as planned, and the launch ahead has been waited for.
    #[inline(always)]
    pub unsafe fn report(self, lengths: &Lengths) {
        // SAFETY: kernels access the status word only atomically.
        unsafe { global::red_or(lengths.status, self.0, (self.0 != 0) & (lengths.status != 0)) }
    }
}

/// The start and length of sequence `batch` in a ragged tensor, if its offsets are good.
///
/// # Safety
/// The two offsets are readable.
#[inline(always)]
unsafe fn span(offsets: u64, batch: u32, total: u32, bound: u32) -> Option<(u32, u32)> {
    let address = offsets + 4 * batch as u64;
    // SAFETY: the caller's promise.
    let (start, end) = unsafe { (global::ld_u32(address), global::ld_u32(address + 4)) };
    // Read as unsigned, a negative offset is too large.
    let length = end.wrapping_sub(start);
    ((start <= end) & (end <= total) & (length <= bound)).then_some((start, length))
}

/// Sequence `batch`, unsplit. Its ranges lie within the tensors, whatever the device holds.
///
/// # Safety
/// Launched as planned, the sequence exists, and the lengths may be read.
#[inline(always)]
pub unsafe fn read(lengths: &Lengths, batch: u32) -> (Item, Faults) {
    let longest =
        Item { batch, q_len: lengths.max_q, k_len: lengths.max_k, split: Split::WHOLE, ..Item::END };
    if lengths.q_offsets | lengths.k_offsets | lengths.k_lens == 0 {
        return (longest, Faults::NONE);
    }
    let (mut queries, mut keys) = (Some((0, lengths.max_q)), Some((0, lengths.max_k)));
    let mut key_bit = status::KEY_LENGTH;
    if lengths.q_offsets != 0 {
        // SAFETY: there is one more offset than there are sequences.
        queries = unsafe { span(lengths.q_offsets, batch, lengths.q_total, lengths.max_q) };
    }
    if lengths.k_offsets != 0 {
        // With lengths too, the offsets only give the room, which may be above the bound.
        let bound = if lengths.k_lens != 0 { u32::MAX } else { lengths.max_k };
        // SAFETY: as above.
        keys = unsafe { span(lengths.k_offsets, batch, lengths.k_total, bound) };
        key_bit = if keys.is_none() { status::KEY_OFFSETS } else { key_bit };
    }
    if lengths.k_lens != 0 {
        // SAFETY: there is a length for each sequence.
        let length = unsafe { global::ld_u32(lengths.k_lens + 4 * batch as u64) };
        keys = keys.and_then(|(start, room)| (length <= room.min(lengths.max_k)).then_some((start, length)));
    }
    let faults =
        Faults::when(queries.is_none(), status::QUERY_OFFSETS).0 | Faults::when(keys.is_none(), key_bit).0;
    let ((q_start, q_len), (k_start, k_len)) = (queries.unwrap_or((0, 0)), keys.unwrap_or((0, 0)));
    (Item { q_start, q_len, k_start, k_len, ..longest }, Faults(faults))
}

/// The page that the table names for `key`, unchecked. If the key is not `wanted`, it is one past the last page.
///
/// # Safety
/// Launched as planned with pages, the table may be read, and a wanted key is below its sequence's length.
#[inline(always)]
pub unsafe fn page_of(pages: &Pages, batch: u32, key: u32, wanted: bool) -> u32 {
    // SAFETY: a row of the table has an entry for every key below the bound on lengths.
    unsafe { global::ld_u32_or(pages.entry(batch, pages.size.quotient(key)), wanted, pages.count) }
}

/// # Safety
/// Item `index` of the list at `items` was written by an earlier launch, and may be read.
#[inline(always)]
pub unsafe fn load_item(items: u64, index: u32) -> Item {
    let address = items + size_of::<Item>() as u64 * index as u64;
    // SAFETY: the caller's promise.
    Item::from_words(unsafe { [global::ld_v4(address), global::ld_v4(address + 16)] })
}

/// # Safety
/// Item `index` of the list at `items` is this thread's to write.
#[inline(always)]
pub unsafe fn store_item(items: u64, index: u32, item: Item) {
    let address = items + size_of::<Item>() as u64 * index as u64;
    let [first, second] = item.to_words();
    // SAFETY: the caller's promise.
    unsafe {
        global::st_v4(address, first);
        global::st_v4(address + 16, second);
    }
}
