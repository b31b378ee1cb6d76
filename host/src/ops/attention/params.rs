//! Fills in the kernels' parameters.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use bytemuck::Zeroable;
use ferrofuse_gpu::abi::Divisor;
use ferrofuse_gpu::abi::attention::{
    self as abi, Common, HELPER_THREADS, Lengths, Multicast, Output, RESCALE_SLACK_LOG2, ReadIndices,
    Scoring, Transform,
};
use ferrofuse_gpu::abi::swizzle::PANEL_COLUMNS;

use super::lists::{ListAddresses, Lists, SHORT_QUERIES};
use super::plan::{Pass, Plan};
use super::problem::{Heads, Keys, Problem};
use crate::runtime::backend::Launcher;
use crate::{DType, Result};

/// Where a call's temporary data lies.
#[derive(Clone, Copy)]
pub(super) struct Addresses {
    pub workspace: u64,
    /// The caller's work lists, or those in the workspace.
    pub lists: ListAddresses,
}

impl Heads {
    pub(super) fn to_abi(self, element_bytes: u64) -> abi::Heads {
        abi::Heads {
            address: self.address,
            batch_stride: self.batch_stride * element_bytes,
            token_stride: self.token_stride * element_bytes,
            head_stride: self.head_stride * element_bytes,
        }
    }
}

pub(super) fn optional_lse(lse: Option<Heads>) -> abi::Heads {
    lse.map_or(abi::Heads::zeroed(), |lse| lse.to_abi(4))
}

fn gcd(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl Lists {
    /// List `index`, with its real addresses.
    fn placed(&self, index: usize, at: ListAddresses) -> abi::WorkList {
        let list = self.lists[index];
        abi::WorkList { items: at.items + list.items, tickets: at.tickets + list.tickets, ..list }
    }
}

impl Problem {
    fn scoring(&self) -> Scoring {
        // The kernels compare scores before they scale them, which needs a positive scale of ordinary size.
        // ALiBi's slopes are divided by it, and a small one could make them overflow.
        let has_alibi = self.extensions.is_some_and(|extensions| extensions.slopes != 0);
        let (transform, input_scale, scale) = match self.softcap.map(|cap| cap.min(1e38)) {
            Some(cap) => (Transform::Softcap, (self.scale / cap).clamp(f32::MIN, f32::MAX), cap),
            None if (1e-30..1e30).contains(&self.scale) && !has_alibi => (Transform::None, 1.0, self.scale),
            None => (Transform::Scale, self.scale, 1.0),
        };
        let scale_log2 = scale * LOG2_E;
        let slack = (RESCALE_SLACK_LOG2 as f32 / scale_log2).min(1e30);
        Scoring { transform: transform.into(), input_scale, scale, scale_log2, slack, padding: 0 }
    }

    fn lengths(&self) -> Lengths {
        let [k_offsets, k_lens] = self.keys.length_addresses().map(|address| address.unwrap_or(0));
        // The cumulative lengths of paged keys index nothing, and may be of any size.
        let k_total =
            if let Keys::Ragged { offsets, .. } = self.keys { offsets.total } else { i32::MAX as u32 };
        Lengths {
            q_offsets: self.q_offsets.map_or(0, |offsets| offsets.address),
            k_offsets,
            k_lens,
            status: self.status.unwrap_or(0),
            q_total: self.q_offsets.map_or(0, |offsets| offsets.total),
            k_total,
            max_q: self.max_q_len,
            max_k: self.max_kv_len,
        }
    }

    fn output(&self, plan: &Plan, at: Addresses) -> Output {
        let half_sinks = self.sinks.filter(|&(_, dtype)| dtype != DType::F32);
        Output {
            out: self.out.to_abi(2),
            lse: optional_lse(self.lse),
            sinks: self.sinks.filter(|_| half_sinks.is_none()).map_or(0, |(address, _)| address),
            half_sinks: half_sinks.map_or(0, |(address, _)| address),
            partial_outputs: at.workspace + plan.partial_outputs,
            partial_statistics: at.workspace + plan.partial_statistics,
            heads: self.q_heads,
            head_dim: self.v_head_dim,
            sink_type: half_sinks.map_or(self.dtype, |(_, dtype)| dtype).computed_as().into(),
            padding: 0,
        }
    }

    /// For `pass`, which is the plan's pass `index`.
    pub(super) fn common(&self, plan: &Plan, index: usize, pass: &Pass, at: Addresses) -> Common {
        let pages = match self.keys {
            Keys::Paged { pages, .. } => abi::Pages {
                table: pages.table,
                table_stride: 4 * pages.table_stride,
                size: Divisor::new(pages.size),
                count: pages.count,
            },
            _ => abi::Pages::zeroed(),
        };
        let list = plan.main.lists.map_or(abi::WorkList::UNUSED, |lists| lists.placed(index, at.lists));
        Common {
            prefetch: plan.prefetch.unwrap_or(abi::Prefetch::zeroed()),
            output: self.output(plan, at),
            lengths: self.lengths(),
            pages,
            schedule: abi::Schedule { items: list.items, tickets: list.tickets, ..pass.schedule },
            window: self.window(),
            scoring: self.scoring(),
        }
    }

    pub(super) fn wgmma_params(
        &self,
        pass: &Pass,
        common: Common,
        launcher: &Launcher<'_>,
    ) -> Result<abi::WgmmaParams> {
        // TMA takes FP8 codes as pairs.
        let cache_bytes = if self.is_fp8() { 1 } else { 2 };
        let map = |heads: Heads, element_bytes: u32, mut sizes: [u32; 4], box_rows: u32| {
            let heads = heads.to_abi(element_bytes.into());
            sizes[0] = sizes[0] * element_bytes / 2;
            launcher.tile_map(
                heads.address,
                sizes,
                &[heads.token_stride, heads.head_stride, heads.batch_stride],
                [PANEL_COLUMNS, box_rows, 1, 1],
            )
        };
        let keys_per_cta = pass.choice.keys / if pass.multicast == Multicast::Off { 1 } else { 2 };
        let (tokens, outer, box_keys) = match self.keys {
            Keys::Dense { .. } => (self.max_kv_len, self.batch, keys_per_cta),
            Keys::Ragged { offsets, .. } => (offsets.total, self.batch, keys_per_cta),
            Keys::Paged { pages, .. } => (pages.size, pages.count, gcd(pages.size, keys_per_cta)),
        };
        let queries = self.q_offsets.map_or(self.max_q_len, |offsets| offsets.total);
        Ok(abi::WgmmaParams {
            q: map(self.q, 2, [self.head_dim, queries, self.q_heads, self.batch], pass.choice.rows)?,
            k: map(self.k, cache_bytes, [self.head_dim, tokens, self.kv_heads, outer], box_keys)?,
            v: map(self.v, cache_bytes, [self.v_head_dim, tokens, self.kv_heads, outer], box_keys)?,
            common,
            q_rows: self.q.to_abi(2),
            group: Divisor::new(self.group() / pass.choice.packing),
            box_keys: Divisor::new(box_keys),
            key_alignment: Divisor::new(if common.pages.are_used() { box_keys } else { 1 }),
            q_columns: self.head_dim,
            multicast: pass.multicast.into(),
            has_unused_slots: self.has_unused_slots().into(),
            extensions: self.extensions.unwrap_or(Zeroable::zeroed()),
        })
    }

    /// These hold only for the launcher's very next launch.
    pub(super) fn mma_params(&self, pass: &Pass, common: Common, launcher: &Launcher<'_>) -> abi::MmaParams {
        let (q, [k, v]) =
            (self.q.to_abi(2), [self.k, self.v].map(|heads| heads.to_abi(if self.is_fp8() { 1 } else { 2 })));
        let extensions = self.extensions.unwrap_or(Zeroable::zeroed());
        let [indices @ .., list] = self.index_memory(pass, &common);
        let read_indices = if extensions.span_count > 0 || !launcher.may_read_early(&indices) {
            ReadIndices::AfterWait
        } else if launcher.may_read_early(&[list]) {
            ReadIndices::BeforeWait
        } else {
            ReadIndices::PagesBeforeWait
        };
        // The plan can only guess where a work list's splits start. If the kernel may read the list early, it prefetches
        // its own task's keys instead.
        let page_prefetch = pass
            .page_prefetch
            .filter(|_| common.schedule.is_static() || read_indices != ReadIndices::BeforeWait);
        abi::MmaParams {
            q,
            k,
            v,
            common,
            extensions,
            page_prefetch: page_prefetch.unwrap_or(Zeroable::zeroed()),
            cluster: Divisor::new(pass.cluster),
            read_indices: read_indices.into(),
            head_dim: self.head_dim,
            padding: 0,
        }
    }

    /// All that a kernel reads to find its task and the addresses of its keys.
    fn index_memory(&self, pass: &Pass, common: &Common) -> [Range<u64>; 5] {
        let Common { lengths, pages, schedule, .. } = common;
        let words =
            |address: u64, count: u32| address..address + if address == 0 { 0 } else { 4 * u64::from(count) };
        let list_bytes = u64::from(pass.list_capacity) * size_of::<abi::Item>() as u64;
        let table_end = || pages.entry(self.batch - 1, self.max_kv_len.div_ceil(pages.size.get()));
        [
            words(lengths.q_offsets, self.batch + 1),
            words(lengths.k_offsets, self.batch + 1),
            words(lengths.k_lens, self.batch),
            if pages.are_used() { pages.table..table_end() } else { 0..0 },
            schedule.items..schedule.items + list_bytes,
        ]
    }

    pub(super) fn prepare_params(&self, lists: &Lists, at: ListAddresses) -> abi::PrepareParams {
        abi::PrepareParams {
            lengths: self.lengths(),
            window: self.window(),
            lists: [0, 1].map(|index| lists.placed(index, at)),
            sequences: lists.sequences.map_or(0, |offset| at.items + offset),
            batch: self.batch,
            short_queries: SHORT_QUERIES,
        }
    }

    /// The parameters of the kernel that combines partial results, and its CTAs.
    pub(super) fn combine_params(&self, plan: &Plan, at: Addresses) -> (abi::CombineParams, u32) {
        /// CTAs that fill any GPU; beyond that, threads loop.
        const ENOUGH_CTAS: u32 = 1024;
        let sequences = plan.main.lists.and_then(|lists| lists.sequences);
        let chunks = plan.main.split_queries * self.q_heads * (self.v_head_dim / 4);
        // A lane loads four partial results at once. More lanes for each chunk shorten the wait, while the GPU has
        // threads to spare. With a work list it usually has, since few sequences are split.
        let spare_lanes =
            (ENOUGH_CTAS * HELPER_THREADS / chunks / self.batch).max(if sequences.is_some() { 4 } else { 1 });
        let useful_lanes = plan.main.splits.div_ceil(4).next_power_of_two().min(32);
        let lane_bits = if self.batch_invariant { 2 } else { useful_lanes.min(spare_lanes).ilog2() };
        let ctas = chunks.div_ceil(HELPER_THREADS >> lane_bits).min(ENOUGH_CTAS.div_ceil(self.batch));
        let params = abi::CombineParams {
            output: self.output(plan, at),
            scoring: self.scoring(),
            sequences: sequences.map_or(0, |offset| at.lists.items + offset),
            q_len: self.max_q_len,
            splits: plan.main.splits,
            ctas_per_sequence: Divisor::new(ctas),
            chunks: Divisor::new(self.v_head_dim / 4),
            heads: Divisor::new(self.q_heads),
            lane_bits,
            dtype: self.dtype.computed_as().into(),
            padding: 0,
        };
        (params, ctas * self.batch)
    }
}
