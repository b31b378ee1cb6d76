//! Plans what the first CTAs of a launch prefetch into L2, before they know their tasks.
//!
//! A CTA takes over a microsecond to reach its first load, and memory would be idle until then. Any CTA can
//! prefetch any bytes, so tensors that have no gaps are shared out by address alone.

use std::array::from_fn;

use ferrofuse_gpu::abi::Divisor;
use ferrofuse_gpu::abi::attention::Prefetch;

use super::plan::Pass;
use super::problem::{Heads, Problem};
use crate::Arch;
use crate::ops::tuning;
use crate::runtime::device::DeviceFacts;

/// For each SM, about what memory delivers before the first loads are made. More would delay those.
const BYTES_PER_SM: u64 = 32 << 10;
/// The most of one tensor that a CTA prefetches.
const BYTES_PER_CTA: u64 = 128 << 10;

impl Problem {
    /// The bytes of a tensor, if it has no gaps and repeats nothing.
    fn packed_bytes(&self, tensor: Heads, tokens: u32, heads: u32, row_bytes: u32) -> Option<u64> {
        let mut sides =
            [(tensor.batch_stride, self.batch), (tensor.token_stride, tokens), (tensor.head_stride, heads)];
        sides.sort_unstable();
        let mut sides = sides.into_iter().filter(|&(_, count)| count > 1);
        sides.try_fold(u64::from(row_bytes), |bytes, (stride, count)| {
            (2 * stride == bytes).then(|| bytes * u64::from(count))
        })
    }

    /// For a static schedule with `splits` splits: Q, if it is small, and the keys that each split reads first.
    pub(super) fn prefetch(&self, device: &DeviceFacts, pass: &Pass, splits: u32) -> Option<Prefetch> {
        let reads_all = !self.has_unused_slots() && self.window_left.is_none() && self.max_kv_len > 0;
        if pass.choice.main_loop.kernel().arch() != Arch::Sm90a
            || !reads_all
            || self.is_extended()
            || self.v_in_k
            || !tuning::allows("prefetch", 1)
        {
            return None;
        }
        let keys = |tensor: Heads, columns: u32| {
            self.packed_bytes(tensor, self.max_kv_len, self.kv_heads, 2 * columns)
        };
        let queries = self.packed_bytes(self.q, self.max_q_len, self.q_heads, 2 * self.head_dim)?;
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
        let bytes: [u64; 3] = from_fn(|i| (wanted[i].min(strides[i]) / sharing).min(BYTES_PER_CTA) / 16 * 16);
        let skipped = |i: usize| if backwards { strides[i] - bytes[i] * sharing } else { 0 };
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
