//! Decides which kernels run, over what, and with what workspace.
//!
//! An *even* plan gives every sequence the same tiles and splits, and blocks find their work by arithmetic.
//! When lengths that matter are on the device, a *listed* plan has a first kernel write the work down.

use ferrofuse_gpu::abi::Divisor;
use ferrofuse_gpu::abi::attention::{
    self as abi, Class, Item, Order, Prefetch, Schedule, Splitting, kernels,
};

use super::choose::{self, Batch, Choice, MOST_SPLITS, MainLoop};
use super::problem::{Keys, Problem};
use crate::ops::cost::{self, Workspace};
use crate::ops::tuning;
use crate::runtime::device::DeviceFacts;
use crate::runtime::kernel::TypedKernel;
use crate::{Arch, DType, Kernel, Result};

/// In a listed plan, sequences with at most this many queries go to a kernel of their own.
pub(super) const SHORT_QUERIES: u32 = 16;
/// More parts than this, if forced, would be empty or tiny. An item has 16 bits for their number.
const MOST_FORCED_SPLITS: u32 = 4096;
/// Parts this short end about together however uneven the sequences, and need no list.
const HARMLESS_KEYS: u32 = 512;
/// Short sequences' parts when they may depend on nothing but their own length.
const INVARIANT: Splitting =
    Splitting { least_keys: 512, most_splits: 32, most_partials: 32, ..Splitting::fixed(1) };

/// One launch of an attention kernel.
#[derive(Clone, Copy)]
pub(super) struct Pass {
    pub choice: Choice,
    /// In a listed plan, its addresses are offsets in the workspace, as in `class`.
    pub schedule: Schedule,
    pub class: Option<Class>,
    pub pairing: u32,
    /// Blocks in all, and in a cluster.
    pub blocks: u32,
    pub cluster: u32,
}

pub(crate) struct Plan {
    pub(super) prepare: Option<TypedKernel<abi::PrepareParams>>,
    /// In a listed plan, for short sequences and for long ones. An even plan has only the second.
    pub(super) passes: [Option<Pass>; 2],
    pub(super) prefetch: Option<Prefetch>,
    pub(super) combine: Option<TypedKernel<abi::CombineParams>>,
    /// The most parts that a sequence has, and the most queries that a split one has.
    pub(super) splits: u32,
    pub(super) split_queries: u32,
    /// Offsets in the workspace.
    pub(super) sequences: u64,
    pub(super) partial_sums: u64,
    pub(super) partial_stats: u64,
    pub(super) workspace: u64,
}

/// Every kernel that a plan for these types can name.
pub(super) fn kernels_for(dtype: DType, head_dim: u32, device: &DeviceFacts) -> Result<Vec<&'static Kernel>> {
    let arch = device.arch;
    let mut kernels = vec![
        TypedKernel::plain(kernels::PREPARE, arch).untyped(),
        TypedKernel::plain(kernels::COMBINE, arch).untyped(),
        TypedKernel::plain(kernels::MERGE, arch).untyped(),
    ];
    kernels.extend(choose::variants(dtype, head_dim, arch).map(MainLoop::kernel));
    if arch != Arch::Sm80 {
        kernels.extend(choose::variants(dtype, head_dim, Arch::Sm80).map(MainLoop::kernel));
    }
    Ok(kernels)
}

impl Problem {
    /// Whether key lengths are on the device.
    pub(super) fn has_key_lengths(&self) -> bool {
        !matches!(self.keys, Keys::Dense { lens: None } | Keys::Paged { lens: None, .. })
    }

    /// Whether K and V may hold slots that are not in use.
    pub(super) fn has_unused_slots(&self) -> bool {
        !matches!(self.keys, Keys::Dense { lens: None })
    }

    fn total_queries(&self) -> u32 {
        self.q_offsets.map_or_else(|| self.batch * self.max_q_len, |offsets| offsets.total)
    }

    fn forced_splits(&self) -> Option<u32> {
        self.splits.or(tuning::number("splits")).map(|splits| splits.min(MOST_FORCED_SPLITS))
    }

    fn pass(
        &self,
        device: &DeviceFacts,
        choice: Choice,
        pairing: u32,
        splits: u32,
        [units, tiles]: [u128; 2],
    ) -> Result<Pass> {
        let cluster = 1 + u32::from(pairing != abi::UNPAIRED);
        let count = cost::index(units * tiles, "tiles")?;
        let (units, tiles) = (units as u32, tiles as u32);
        let blocks = if choice.persistent { count.min(device.sm_count / cluster) } else { count };
        let heads = self.q_heads / choice.packing / if pairing == abi::PAIR_HEADS { 2 } else { 1 };
        let sharing = (heads / self.kv_heads).max(1);
        let order = if tiles == 1 || self.window_right.is_none() {
            Order::in_sections(units, tiles, sharing)
        } else if choice.persistent {
            Order::folded(units, tiles, blocks)
        } else {
            let key_bytes = 4 * u64::from(self.head_dim) * u64::from(self.max_kv_len.max(1));
            let fitting = (u64::from(device.l2_bytes) / 2 / key_bytes).clamp(1, units.into()) as u32;
            Order::in_sections(units, tiles, fitting.saturating_mul(sharing))
        };
        let (packing, heads, splits) =
            (Divisor::new(choice.packing), Divisor::new(heads), Divisor::new(splits));
        let schedule = Schedule { items: 0, tickets: 0, order, packing, heads, splits, unused: 0 };
        let together = if choice.persistent { cluster * choice.load.resident } else { 1 };
        Ok(Pass { choice, schedule, class: None, pairing, blocks: blocks * together, cluster })
    }

    fn even_pass(&self, device: &DeviceFacts, choice: Choice, splits: u32) -> Result<Pass> {
        let tiles = (self.max_q_len * choice.packing).div_ceil(choice.rows);
        let heads = u128::from(self.batch) * u128::from(self.q_heads / choice.packing);
        if choice.clustered {
            let whole = self.pass(device, choice, abi::UNPAIRED, 1, [heads, tiles.into()])?;
            return Ok(Pass { blocks: whole.blocks * splits, cluster: splits, ..whole });
        }
        let units = heads * u128::from(splits);
        // A pair shares its loads of K and V, which pays once the chip is full.
        let full = units * u128::from(tiles) > device.sm_count.into() && cost::clusters_fill(device, 2);
        let may_pair = choice.may_pair && full && !self.has_unused_slots() && tuning::allows("pair", 1);
        let unmasked = self.window_left.is_none() && self.window_right.is_none();
        match () {
            _ if may_pair && self.group().is_multiple_of(2) => {
                self.pass(device, choice, abi::PAIR_HEADS, splits, [units / 2, tiles.into()])
            }
            _ if may_pair && unmasked && tiles.is_multiple_of(2) => {
                self.pass(device, choice, abi::PAIR_TILES, splits, [units, (tiles / 2).into()])
            }
            _ => self.pass(device, choice, abi::UNPAIRED, splits, [units, tiles.into()]),
        }
    }

    /// The pass for the short or the long sequences of a listed plan, and its tokens of partial results.
    fn listed_pass(
        &self,
        device: &DeviceFacts,
        long: bool,
        workspace: &mut Workspace,
    ) -> Result<(Pass, u64)> {
        let max_q = if long { self.max_q_len } else { self.max_q_len.min(SHORT_QUERIES) };
        // The kernel is chosen for a typical batch. Beside long sequences, short ones are mostly decoding.
        let typical = match (self.batch_invariant, long) {
            (true, _) => Batch { sequences: 1024, q_len: if long { 4096 } else { 1 }, k_len: 4096 },
            (false, false) if self.max_q_len > max_q => {
                Batch { sequences: self.batch, q_len: 1, k_len: self.max_kv_len }
            }
            (false, _) => Batch {
                sequences: (self.total_queries() / max_q).clamp(1, self.batch),
                q_len: max_q,
                k_len: self.max_kv_len,
            },
        };
        let (choice, _) = self.choose(device, typical, self.batch_invariant.then_some(1))?;
        let heads = self.q_heads / choice.packing;
        let mut splitting = match self.forced_splits() {
            Some(splits) => Splitting::fixed(splits),
            None if self.batch_invariant => {
                if long {
                    Splitting::fixed(1)
                } else {
                    INVARIANT
                }
            }
            None => Splitting {
                slots: (device.sm_count * choice.load.resident / heads).max(1),
                waves: if long { 1 } else { 2 },
                enough_tiles: (device.sm_count * if long { 7 } else { 6 } / 8).div_ceil(heads),
                ample_keys: 2048,
                least_keys: if long { 1024 } else { 256 },
                least_splits: 1,
                most_splits: MOST_SPLITS,
                most_partials: u32::MAX,
            },
        };
        splitting.most_splits = splitting
            .splits(self.window().span(max_q.min(choice.rows), self.max_kv_len), splitting.least_keys);

        let sequences =
            u64::from(self.batch.min(self.total_queries() / if long { SHORT_QUERIES + 1 } else { 1 }));
        let queries = u64::from(self.total_queries()).min(sequences * u64::from(max_q));
        let (packing, rows, most) =
            (u64::from(choice.packing), u64::from(choice.rows), u64::from(splitting.most_splits));
        let tiles = (queries * packing / rows + sequences)
            .min(sequences * (u64::from(max_q) * packing).div_ceil(rows));
        let (mut items, mut partials) =
            (tiles.saturating_mul(most), if most > 1 { queries * most } else { 0 });
        if splitting.most_partials < u32::MAX {
            let own = sequences * u64::from(splitting.most_partials);
            (items, partials) = (items.min(tiles + own * packing.div_ceil(rows)), partials.min(own));
        }
        if splitting.slots > 0 {
            let split_items = u64::from(splitting.most_split_items());
            items = items.min(tiles + split_items);
            partials = partials.min(split_items * rows.div_ceil(packing).min(max_q.into()));
        }
        let mut pass =
            self.pass(device, choice, abi::UNPAIRED, 1, [u128::from(items) * u128::from(heads), 1])?;
        pass.schedule.items = workspace.reserve((items + 1) * size_of::<Item>() as u64);
        pass.schedule.tickets = pass.schedule.items + items * size_of::<Item>() as u64;
        let (capacity, tile_rows) = (items as u32 + 1, Divisor::new(choice.rows));
        pass.class = Some(Class {
            items: pass.schedule.items,
            capacity,
            packing: choice.packing,
            tile_rows,
            unused: 0,
            splitting,
        });
        Ok((pass, partials))
    }

    /// The even plan's pass, unless the lengths on the device call for a list.
    fn try_even(&self, device: &DeviceFacts) -> Result<Option<Pass>> {
        if self.q_offsets.is_some() || self.batch_invariant {
            return Ok(None);
        }
        let batch = Batch { sequences: self.batch, q_len: self.max_q_len, k_len: self.max_kv_len };
        let (choice, splits) = self.choose(device, batch, self.forced_splits())?;
        let short_parts = self.window().span(self.max_q_len, self.max_kv_len) / splits <= HARMLESS_KEYS;
        // With many long tiles for each block, uneven lengths average out.
        let tiles =
            u64::from(self.batch) * u64::from(self.q_heads) * u64::from(self.max_q_len.div_ceil(choice.rows));
        let averaged = choice.persistent && tiles >= 8 * u64::from(device.sm_count);
        let alike = averaged
            || !self.has_key_lengths()
            || self.batch == 1
            || self.forced_splits().is_some()
            || short_parts;
        (alike && tuning::allows("list", 0)).then(|| self.even_pass(device, choice, splits)).transpose()
    }
}

pub(super) fn plan(p: &Problem, device: &DeviceFacts) -> Result<Plan> {
    cost::index(u128::from(p.max_q_len) * u128::from(p.group()), "queries for one key head")?;
    let mut workspace = Workspace::default();
    let (mut passes, mut partials, mut splits, mut split_queries) = ([None, p.try_even(device)?], 0, 1, 0);
    let listed = passes[1].is_none();
    if let Some(even) = passes[1] {
        (splits, split_queries) = (even.schedule.splits.get(), p.max_q_len);
        partials = if splits > 1 { u64::from(p.total_queries()) * u64::from(splits) } else { 0 };
        splits = if even.choice.clustered { even.cluster } else { splits };
    }
    let needed = [p.q_offsets.is_some() || p.max_q_len <= SHORT_QUERIES, p.max_q_len > SHORT_QUERIES];
    for long in [false, true].into_iter().filter(|&long| listed && needed[usize::from(long)]) {
        let (pass, tokens) = p.listed_pass(device, long, &mut workspace)?;
        passes[usize::from(long)] = Some(pass);
        partials += tokens;
        if let Some(class) = pass.class.filter(|_| tokens > 0) {
            splits = splits.max(class.splitting.most_splits);
            split_queries = if long { p.max_q_len } else { p.max_q_len.min(SHORT_QUERIES) };
        }
    }
    let partial_rows = u64::from(cost::index(partials.into(), "partial results")?) * u64::from(p.q_heads);
    if partials > 0 {
        cost::index(
            u128::from(split_queries) * u128::from(p.q_heads) * u128::from(p.head_dim / 4),
            "outputs to combine",
        )?;
    }
    Ok(Plan {
        prepare: listed.then(|| TypedKernel::plain(kernels::PREPARE, device.arch)),
        passes,
        prefetch: passes[1].filter(|_| !listed).and_then(|even| p.prefetch(device, &even, splits)),
        combine: (partials > 0).then(|| TypedKernel::plain(kernels::COMBINE, device.arch)),
        splits,
        split_queries,
        sequences: workspace.reserve(if listed && partials > 0 {
            u64::from(p.batch) * size_of::<Item>() as u64
        } else {
            0
        }),
        partial_sums: workspace.reserve(partial_rows.saturating_mul(4 * u64::from(p.head_dim))),
        partial_stats: workspace.reserve(partial_rows.saturating_mul(8)),
        workspace: workspace.bytes,
    })
}
