//! Plans what the first CTAs of a launch prefetch into L2, before they know their tasks.
//!
//! A CTA takes over a microsecond to reach its first load, and memory would be idle until then. Any CTA can
//! prefetch any bytes, so tensors that have no gaps are shared out by address alone, and so are pages that have none.

use std::array::from_fn;

use ferrofuse_gpu::abi::Divisor;
use ferrofuse_gpu::abi::attention::{PagePrefetch, Prefetch};

use super::choose::MainLoop;
use super::plan::Pass;
use super::problem::{Heads, Keys, Problem};
use crate::Arch;
use crate::ops::tuning;
use crate::runtime::device::DeviceFacts;

/// For each SM, about what memory delivers before the first loads are made. More would delay those.
const BYTES_PER_SM: u64 = 32 << 10;
/// The same while the first loads also wait for a launch that writes their work list.
const BYTES_PER_SM_BEFORE_LIST: u64 = 96 << 10;
/// The most of one tensor that a CTA prefetches.
const BYTES_PER_CTA: u64 = 128 << 10;

impl Problem {
    /// The bytes of a tensor's first `batch` sequences or pages, if they have no gaps and repeat nothing.
    fn packed_bytes(
        tensor: Heads,
        [batch, tokens, heads, columns]: [u32; 4],
        element_bytes: u64,
    ) -> Option<u64> {
        let mut sides =
            [(tensor.batch_stride, batch), (tensor.token_stride, tokens), (tensor.head_stride, heads)];
        sides.sort_unstable();
        let mut sides = sides.into_iter().filter(|&(_, count)| count > 1);
        sides.try_fold(element_bytes * u64::from(columns), |bytes, (stride, count)| {
            (element_bytes * stride == bytes).then(|| bytes * u64::from(count))
        })
    }

    /// For the first launch on a paged cache. Without `static_splits` it has a work list, and only the start of each
    /// sequence is known to start a split.
    pub(super) fn page_prefetch(
        &self,
        device: &DeviceFacts,
        pass: &Pass,
        static_splits: Option<u32>,
    ) -> Option<PagePrefetch> {
        let (Keys::Paged { pages, .. }, MainLoop::Mma(kernel, _)) = (self.keys, pass.choice.main_loop) else {
            return None;
        };
        if kernel.arch() != Arch::Sm90a || self.window_left.is_some() || self.max_kv_len == 0 {
            return None;
        }
        let share = |tensor: Heads, columns: u32| {
            let page = Self::packed_bytes(
                tensor,
                [1, pages.size, self.kv_heads, columns],
                if self.is_fp8() { 1 } else { 2 },
            )?;
            Some(page / u64::from(self.kv_heads))
        };
        let shares = [share(self.k, self.head_dim)?, share(self.v, self.v_head_dim)?];
        let splits = static_splits.unwrap_or(1);
        let ctas = (u64::from(self.batch) * u64::from(self.kv_heads) * u64::from(splits))
            .min(pass.ctas.min(device.sm_count * pass.choice.load.resident).into());
        let builds_list = static_splits.is_none() && self.work_list.is_none();
        let per_sm = if builds_list { BYTES_PER_SM_BEFORE_LIST } else { BYTES_PER_SM };
        let per_cta = (per_sm * u64::from(device.sm_count) / ctas).min(2 * BYTES_PER_CTA);
        let split_keys = self.max_kv_len.div_ceil(splits).next_multiple_of(16);
        let count = (per_cta / (shares[0] + shares[1])).min(split_keys.div_ceil(pages.size).min(32).into());
        (count > 0).then(|| PagePrefetch {
            ctas: ctas as u32,
            splits: Divisor::new(splits),
            split_keys,
            pages: count as u32,
            bytes: shares.map(|bytes| bytes as u32),
        })
    }

    /// For a static schedule with `splits` splits: Q, if it is small, and the keys that each split reads first.
    pub(super) fn prefetch(&self, device: &DeviceFacts, pass: &Pass, splits: u32) -> Option<Prefetch> {
        // Behind a window, only a whole sequence's slice has its first keys at a known place.
        let first_key = self
            .window_left
            .map_or(0, |left| self.max_kv_len.saturating_sub(self.max_q_len).saturating_sub(left));
        let knows_keys = !self.has_unused_slots()
            && self.max_kv_len > 0
            && (self.window_left.is_none() || (splits * pass.cluster == 1 && !pass.choice.persistent));
        if pass.choice.main_loop.kernel().arch() != Arch::Sm90a
            || !knows_keys
            || self.is_extended()
            || self.v_in_k
            || !tuning::allows("prefetch", 1)
        {
            return None;
        }
        let keys = |tensor: Heads, columns: u32| {
            Self::packed_bytes(tensor, [self.batch, self.max_kv_len, self.kv_heads, columns], 2)
        };
        let queries =
            Self::packed_bytes(self.q, [self.batch, self.max_q_len, self.q_heads, self.head_dim], 2)?;
        let sizes = [queries, keys(self.k, self.head_dim)?, keys(self.v, self.v_head_dim)?];
        let heads_apart = if self.k.head_stride > self.k.token_stride { self.kv_heads } else { 1 };
        let slices = u64::from(self.batch) * u64::from(heads_apart) * u64::from(splits);
        let sharing = Some(u64::from(pass.ctas.min(device.sm_count)) / slices).filter(|&ctas| ctas > 0)?;
        let spare = (BYTES_PER_SM * u64::from(device.sm_count)).checked_sub(sizes[0])? / slices;

        // The persistent kernel starts from the last key tile, and loads V only once it has K.
        let (strides, backwards) = (sizes.map(|size| size / slices / 16 * 16), pass.choice.persistent);
        let last_tile = sizes[1] / u64::from(self.max_kv_len) * u64::from(pass.choice.keys * splits) / slices;
        let wanted = if backwards {
            [strides[0], last_tile.min(spare), 0]
        } else {
            [strides[0], spare / 2, spare / 2]
        };
        let unseen = |i: usize| {
            if i == 0 { 0 } else { strides[i] / u64::from(self.max_kv_len) * u64::from(first_key) }
        };
        let bytes: [u64; 3] =
            from_fn(|i| (wanted[i].min(strides[i] - unseen(i)) / sharing).min(BYTES_PER_CTA) / 16 * 16);
        let skipped = |i: usize| if backwards { strides[i] - bytes[i] * sharing } else { unseen(i) };
        Some(Prefetch {
            addresses: from_fn(|i| [self.q, self.k, self.v][i].address + skipped(i)),
            strides,
            bytes: bytes.map(|bytes| bytes as u32),
            ctas_per_slice: Divisor::new(sharing as u32),
            ctas: (sharing * slices) as u32,
            padding: 0,
        })
    }
}
