//! Plans a batch whose lengths are on the device and may differ widely.
//!
//! `attention_prepare` writes one work list for the short sequences and one for the long, and each list has a kernel
//! of its own. The host sizes the lists and the partial results for the worst batch within the caller's bounds.

use ferrofuse_gpu::abi::Divisor;
use ferrofuse_gpu::abi::attention::{self as abi, Item, Multicast, Splitting, Tickets};

use super::choose::{Batch, Choice, MOST_SPLITS};
use super::plan::{Pass, Passes};
use super::problem::Problem;
use crate::Result;
use crate::ops::cost::Workspace;
use crate::runtime::device::DeviceFacts;

/// A sequence is short if it has at most this many queries.
pub(super) const SHORT_QUERIES: u32 = 16;

/// How short sequences are split when that may depend on nothing but their own length.
const INVARIANT: Splitting =
    Splitting { least_keys: 512, most_splits: 32, most_partials: 32, ..Splitting::fixed(1) };

/// The size of both lists' tickets.
pub(super) const TICKET_BYTES: u64 = 2 * size_of::<Tickets>() as u64;

/// Where the work lists are. The tickets lie apart, because they are all that an attention kernel writes.
#[derive(Clone, Copy, Debug)]
pub(super) struct ListAddresses {
    pub items: u64,
    pub tickets: u64,
}

/// The layout of all that `attention_prepare` writes. Its addresses are offsets from those of a [`ListAddresses`].
#[derive(Clone, Copy, Debug)]
pub(super) struct Lists {
    /// For the short sequences, then for the long ones.
    pub lists: [abi::WorkList; 2],
    /// An item for each sequence, if any may be split.
    pub sequences: Option<u64>,
    pub item_bytes: u64,
}

impl PartialEq for Lists {
    fn eq(&self, other: &Self) -> bool {
        bytemuck::bytes_of(&self.lists) == bytemuck::bytes_of(&other.lists)
            && (self.sequences, self.item_bytes) == (other.sequences, other.item_bytes)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Length {
    Short,
    Long,
}

impl Problem {
    pub(super) fn listed_passes(&self, device: &DeviceFacts) -> Result<Passes> {
        let mut all =
            Passes { passes: [None; 2], lists: None, splits: 1, split_queries: 0, partial_tokens: 0 };
        let (mut memory, mut lists) = (Workspace::default(), [abi::WorkList::UNUSED; 2]);
        for length in [Length::Short, Length::Long].into_iter().filter(|&length| self.may_have(length)) {
            let (pass, list, partial_tokens) = self.listed_pass(device, length, &mut memory)?;
            (all.passes[length as usize], lists[length as usize]) = (Some(pass), list);
            if partial_tokens > 0 {
                all.partial_tokens += partial_tokens;
                all.splits = all.splits.max(list.splitting.most_splits);
                all.split_queries = self.most_queries(length);
            }
        }
        let sequences = (all.partial_tokens > 0)
            .then(|| memory.reserve(u64::from(self.batch) * size_of::<Item>() as u64));
        Ok(Passes { lists: Some(Lists { lists, sequences, item_bytes: memory.bytes }), ..all })
    }

    fn may_have(&self, length: Length) -> bool {
        match length {
            Length::Short => self.q_offsets.is_some() || self.max_q_len <= SHORT_QUERIES,
            Length::Long => self.max_q_len > SHORT_QUERIES,
        }
    }

    fn most_queries(&self, length: Length) -> u32 {
        match length {
            Length::Short => self.max_q_len.min(SHORT_QUERIES),
            Length::Long => self.max_q_len,
        }
    }

    /// The launch for the sequences of one length, its list, and the tokens of its partial results.
    fn listed_pass(
        &self,
        device: &DeviceFacts,
        length: Length,
        memory: &mut Workspace,
    ) -> Result<(Pass, abi::WorkList, u64)> {
        let (choice, _) =
            self.choose(device, self.typical_batch(length), self.batch_invariant.then_some(1))?;
        let mut splitting = self.splitting(device, length, &choice);
        let most_keys = self.window().span(self.most_queries(length).min(choice.rows), self.max_kv_len);
        splitting.most_splits = splitting.splits(most_keys, splitting.least_keys);

        let (items, partial_tokens) = self.worst_case(length, &choice, &splitting);
        let units = u128::from(items) * u128::from(self.q_heads / choice.packing);
        let pass = self.pass(device, choice, Multicast::Off, 1, [units, 1])?;
        let list = abi::WorkList {
            items: memory.reserve(items * size_of::<Item>() as u64),
            tickets: length as u64 * size_of::<Tickets>() as u64,
            capacity: items as u32,
            packing: choice.packing,
            tile_rows: Divisor::new(choice.rows),
            padding: 0,
            splitting,
        };
        Ok((Pass { list_capacity: list.capacity, ..pass }, list, partial_tokens))
    }

    /// The batch that the kernel is chosen for. In batch-invariant mode it must not depend on the real one.
    fn typical_batch(&self, length: Length) -> Batch {
        let q_len = self.most_queries(length);
        if self.batch_invariant {
            Batch { sequences: 1024, q_len: if length == Length::Long { 4096 } else { 1 }, k_len: 4096 }
        } else if q_len < self.max_q_len {
            // Beside long sequences, the short ones are mostly decoding.
            Batch { sequences: self.batch, q_len: 1, k_len: self.max_kv_len }
        } else {
            Batch {
                sequences: (self.total_queries() / q_len).clamp(1, self.batch),
                q_len,
                k_len: self.max_kv_len,
            }
        }
    }

    fn splitting(&self, device: &DeviceFacts, length: Length, choice: &Choice) -> Splitting {
        // The CTAs that an item keeps busy.
        let (ctas, is_long) = (self.q_heads / choice.packing * choice.ctas_per_tile, length == Length::Long);
        match self.forced_splits() {
            Some(splits) => Splitting::fixed(splits),
            None if self.batch_invariant && is_long => Splitting::fixed(1),
            None if self.batch_invariant => INVARIANT,
            None => Splitting {
                slots: (device.sm_count * choice.load.resident / ctas).max(1),
                waves: if is_long { 1 } else { 2 },
                enough_tiles: (device.sm_count * if is_long { 7 } else { 6 } / 8).div_ceil(ctas),
                ample_keys: 2048,
                least_keys: if is_long { 1024 } else { 256 },
                least_splits: 1,
                most_splits: MOST_SPLITS,
                most_partials: u32::MAX,
            },
        }
    }

    /// The most items, and the most tokens of partial results, that the sequences of one length can need.
    fn worst_case(&self, length: Length, choice: &Choice, splitting: &Splitting) -> (u64, u64) {
        let least_queries = if length == Length::Long { SHORT_QUERIES + 1 } else { 1 };
        let sequences = u64::from(self.batch.min(self.total_queries() / least_queries));
        let [max_q, packing, rows, splits] =
            [self.most_queries(length), choice.packing, choice.rows, splitting.most_splits].map(u64::from);
        let queries = u64::from(self.total_queries()).min(sequences * max_q);
        let tiles = (queries * packing / rows + sequences).min(sequences * (max_q * packing).div_ceil(rows));

        let (mut items, mut partials) =
            (tiles.saturating_mul(splits), if splits > 1 { queries * splits } else { 0 });
        if splitting.most_partials < u32::MAX {
            let most = sequences * u64::from(splitting.most_partials);
            (items, partials) = (items.min(tiles + most * packing.div_ceil(rows)), partials.min(most));
        }
        if splitting.slots > 0 {
            let split_items = u64::from(splitting.most_split_items());
            items = items.min(tiles + split_items);
            partials = partials.min(split_items * rows.div_ceil(packing).min(max_q));
        }
        (items, partials)
    }
}
