//! Decides which kernels run, over what, and with what workspace.
//!
//! A *static schedule* gives every sequence the same tiles and splits, and CTAs find their tasks by arithmetic. Where
//! lengths on the device may differ too much for that, a first kernel writes a *work list*: see `lists.rs`.

use ferrofuse_gpu::abi::Divisor;
use ferrofuse_gpu::abi::attention::{Multicast, Order, PagePrefetch, Prefetch, Schedule, kernels};

use super::choose::{self, Batch, Choice, MainLoop};
use super::lists::{ListAddresses, Lists, TICKET_BYTES};
use super::mma_tiles::Needs;
use super::problem::{Keys, Problem};
use crate::ops::cost::{self, Workspace};
use crate::ops::tuning;
use crate::runtime::device::DeviceFacts;
use crate::runtime::kernel::TypedKernel;
use crate::{Arch, DType, Kernel, Result};

/// More splits than this, if forced, would be empty or tiny. An item has 16 bits for their number.
const MOST_FORCED_SPLITS: u32 = 4096;
/// With splits no longer than this, CTAs end at about the same time however much the sequences differ.
const SHORT_SPLIT_KEYS: u32 = 512;
/// The same bound for a static schedule of a single launch. A work list would add up to two launches, and could
/// only win them back on a very uneven batch.
const SHORT_SPLIT_KEYS_IN_ONE_LAUNCH: u32 = 2048;
/// The keys of a task that is long enough to win back the start of a cluster.
const LONG_TASK_KEYS: u32 = 2048;

/// One launch of an attention kernel.
#[derive(Clone, Copy)]
pub(super) struct Pass {
    pub choice: Choice,
    /// The addresses of its work list, if it has one, are still to be filled in.
    pub schedule: Schedule,
    /// The room for items in that list.
    pub list_capacity: u32,
    pub multicast: Multicast,
    pub page_prefetch: Option<PagePrefetch>,
    /// CTAs in all, and in a cluster.
    pub ctas: u32,
    pub cluster: u32,
}

/// The launches of the attention kernels, and the partial results that they leave.
pub(super) struct Passes {
    /// With work lists, for short sequences and for long ones. A static schedule has only the second.
    pub passes: [Option<Pass>; 2],
    pub lists: Option<Lists>,
    /// The most splits that a sequence has, and the most queries that a split sequence has.
    pub splits: u32,
    pub split_queries: u32,
    /// The tokens of partial results that go through the workspace.
    pub partial_tokens: u64,
}

pub(crate) struct Plan {
    pub(super) main: Passes,
    pub(super) prefetch: Option<Prefetch>,
    pub(super) arch: Arch,
    /// Offsets in the workspace, and its size. It holds work lists if the call needs some and was given none.
    pub(super) own_lists: Option<ListAddresses>,
    pub(super) partial_outputs: u64,
    pub(super) partial_statistics: u64,
    pub(super) workspace: u64,
}

impl Plan {
    /// Whether a last launch combines partial results.
    pub(super) fn combines(&self) -> bool {
        self.main.partial_tokens > 0
    }
}

/// Every kernel that a plan for these types can name.
pub(super) fn kernels_for(
    dtype: DType,
    head_dim: u32,
    is_extended: bool,
    device: &DeviceFacts,
) -> Result<Vec<&'static Kernel>> {
    let arch = device.arch;
    let mut kernels = vec![
        TypedKernel::plain(kernels::PREPARE, arch).untyped(),
        TypedKernel::plain(kernels::COMBINE, arch).untyped(),
        TypedKernel::plain(kernels::MERGE, arch).untyped(),
    ];
    // V's head size decides only whether the kernels for MLA and for a narrow V serve.
    for (v_head_dim, v_in_k) in [(head_dim, false), (8, false), (head_dim.min(512), true)] {
        let needs = Needs { dtype, head_dim, v_head_dim, v_in_k, is_extended, is_fp8: is_extended };
        for kernel in [arch, Arch::Sm80]
            .into_iter()
            .flat_map(|arch| choose::variants(needs, arch))
            .map(MainLoop::kernel)
        {
            if !kernels.iter().any(|&known| std::ptr::eq(known, kernel)) {
                kernels.push(kernel);
            }
        }
    }
    Ok(kernels)
}

impl Problem {
    /// Whether key lengths are on the device.
    fn has_key_lengths(&self) -> bool {
        self.keys.length_addresses() != [None; 2]
    }

    /// Whether K and V may hold slots that are not in use.
    pub(super) fn has_unused_slots(&self) -> bool {
        !matches!(self.keys, Keys::Dense { lens: None })
    }

    pub(super) fn total_queries(&self) -> u32 {
        self.q_offsets.map_or_else(|| self.batch * self.max_q_len, |offsets| offsets.total)
    }

    pub(super) fn forced_splits(&self) -> Option<u32> {
        self.splits.or(tuning::number("splits")).map(|splits| splits.min(MOST_FORCED_SPLITS))
    }

    /// The launch of `choice` over `units` of an [`Order`], each with `tiles` query tiles.
    pub(super) fn pass(
        &self,
        device: &DeviceFacts,
        choice: Choice,
        multicast: Multicast,
        splits: u32,
        [units, tiles]: [u128; 2],
    ) -> Result<Pass> {
        let multicast = if choice.ctas_per_tile > 1 { Multicast::Tiles } else { multicast };
        let cluster = if multicast == Multicast::Off { 1 } else { 2 };
        let tasks = cost::index(units * tiles, "tiles")?;
        let (units, tiles) = (units as u32, tiles as u32);
        let at_once = if choice.persistent { tasks.min(device.sm_count / cluster) } else { tasks };
        let heads = self.q_heads / choice.packing / if multicast == Multicast::Heads { 2 } else { 1 };
        let units_sharing_keys = (heads / self.kv_heads).max(1);
        let order = if tiles == 1 || self.window_right.is_none() {
            Order::in_sections(units, tiles, units_sharing_keys)
        } else if choice.persistent {
            Order::folded(units, tiles, at_once)
        } else {
            let key_bytes = u64::from(self.needs().key_bytes()) * u64::from(self.max_kv_len.max(1));
            let key_heads_in_l2 = (u64::from(device.l2_bytes) / 2 / key_bytes).clamp(1, units.into()) as u32;
            Order::in_sections(units, tiles, key_heads_in_l2.saturating_mul(units_sharing_keys))
        };
        let [packing, heads, splits] = [choice.packing, heads, splits].map(Divisor::new);
        let schedule = Schedule { items: 0, tickets: 0, order, packing, heads, splits, padding: 0 };
        let ctas_each = cluster * if choice.persistent { choice.load.resident } else { 1 };
        let ctas = cost::index(u128::from(at_once) * u128::from(ctas_each), "tiles")?;
        Ok(Pass { choice, schedule, list_capacity: 0, page_prefetch: None, multicast, ctas, cluster })
    }

    fn static_pass(&self, device: &DeviceFacts, choice: Choice, splits: u32) -> Result<Pass> {
        let tiles = (self.max_q_len * choice.packing).div_ceil(choice.rows);
        let heads = u128::from(self.batch) * u128::from(self.q_heads / choice.packing);
        if choice.splits_in_cluster {
            let whole = self.pass(device, choice, Multicast::Off, 1, [heads, tiles.into()])?;
            return Ok(Pass { ctas: whole.ctas * splits, cluster: splits, ..whole });
        }
        let units = heads * u128::from(splits);
        // Multicast halves the reads of K and V from L2, which pays once the GPU is full or the tasks are long.
        let tokens = choice.rows.div_ceil(choice.packing);
        let keys = self.window().span(tokens, self.max_kv_len);
        let is_busy = units * u128::from(tiles) > device.sm_count.into() || keys / splits >= LONG_TASK_KEYS;
        let pays =
            choice.may_multicast && is_busy && cost::clusters_fill(device, 2) && tuning::allows("pair", 1);
        // Under a mask, each of two query tiles also goes through the keys that only the other sees.
        let is_unmasked = self.window_left.is_none() && self.window_right.is_none();
        let see_the_same = is_unmasked || keys / tokens >= 64;
        if pays && (self.group() / choice.packing).is_multiple_of(2) {
            self.pass(device, choice, Multicast::Heads, splits, [units / 2, tiles.into()])
        } else if pays && see_the_same && tiles.is_multiple_of(2) {
            self.pass(device, choice, Multicast::Tiles, splits, [units, (tiles / 2).into()])
        } else {
            self.pass(device, choice, Multicast::Off, splits, [units, tiles.into()])
        }
    }

    /// A static schedule, unless the lengths on the device call for a work list.
    fn static_schedule(&self, device: &DeviceFacts) -> Result<Option<Passes>> {
        if self.q_offsets.is_some() || self.batch_invariant || !tuning::allows("list", 0) {
            return Ok(None);
        }
        let batch = Batch { sequences: self.batch, q_len: self.max_q_len, k_len: self.max_kv_len };
        let (choice, splits) = self.choose(device, batch, self.forced_splits())?;
        let is_one_launch = splits == 1 || choice.splits_in_cluster;
        let has_short_splits = self.window().span(self.max_q_len, self.max_kv_len) / splits
            <= if is_one_launch { SHORT_SPLIT_KEYS_IN_ONE_LAUNCH } else { SHORT_SPLIT_KEYS };
        // With many tasks for each persistent CTA, uneven lengths average out.
        let tasks = u64::from(self.batch)
            * u64::from(self.q_heads / choice.packing)
            * u64::from((self.max_q_len * choice.packing).div_ceil(choice.rows));
        let averages_out = choice.persistent && tasks >= 8 * u64::from(device.sm_count);
        let may_be_uneven = self.has_key_lengths() && self.batch > 1;
        if may_be_uneven && !has_short_splits && !averages_out && self.forced_splits().is_none() {
            return Ok(None);
        }
        Ok(Some(Passes {
            passes: [None, Some(self.static_pass(device, choice, splits)?)],
            lists: None,
            splits,
            split_queries: self.max_q_len,
            partial_tokens: if is_one_launch {
                0
            } else {
                u64::from(self.total_queries()) * u64::from(splits)
            },
        }))
    }
}

pub(super) fn plan(p: &Problem, device: &DeviceFacts) -> Result<Plan> {
    cost::index(u128::from(p.max_q_len) * u128::from(p.group()), "queries for one key head")?;
    let mut main = p.static_schedule(device)?.map_or_else(|| p.listed_passes(device), Ok)?;
    let static_splits = main.lists.is_none().then_some(main.splits);
    if let Some(first) = main.passes.iter_mut().flatten().next() {
        first.page_prefetch = p.page_prefetch(device, first, static_splits);
    }
    if let Some(given) = &p.work_list {
        given.check_layout(main.lists.as_ref())?;
    }
    let partial_tokens = cost::index(main.partial_tokens.into(), "partial results")?;
    let partial_rows = u64::from(partial_tokens) * u64::from(p.q_heads);
    if partial_rows > 0 {
        let chunks = u128::from(main.split_queries) * u128::from(p.q_heads) * u128::from(p.v_head_dim / 4);
        cost::index(chunks, "outputs to combine")?;
    }
    let mut workspace = Workspace::default();
    let own_lists = main.lists.as_ref().filter(|_| p.work_list.is_none()).map(|lists| ListAddresses {
        items: workspace.reserve(lists.item_bytes),
        tickets: workspace.reserve(TICKET_BYTES),
    });
    let static_pass = main.passes[1].as_ref().filter(|_| main.lists.is_none());
    Ok(Plan {
        prefetch: static_pass.and_then(|pass| p.prefetch(device, pass, main.splits)),
        arch: device.arch,
        own_lists,
        partial_outputs: workspace.reserve(partial_rows.saturating_mul(4 * u64::from(p.v_head_dim))),
        partial_statistics: workspace.reserve(partial_rows.saturating_mul(8)),
        workspace: workspace.bytes,
        main,
    })
}
