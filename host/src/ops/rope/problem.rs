//! The checked facts of a pass over heads, which normalises, rotates and appends them, and its launch.

use std::ops::Range;

use bytemuck::Zeroable;
use ferrofuse_gpu::abi::layer::{CHUNK, kernels, rope as abi};
use ferrofuse_gpu::abi::{Divisor, HeadScales, Matrix};

use crate::ops::{cost, norm, operation};
use crate::runtime::backend::{DeviceFacts, LaunchConfig, Launcher};
use crate::runtime::kernel::TypedKernel;
use crate::runtime::memory::Matrices;
use crate::{DType, Result};

/// A thread takes more than one head only while that leaves each SM this many threads.
const THREADS_PER_SM: u64 = 768;

/// A pass over at least one token. Every head starts at a multiple of 16 bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Problem {
    /// `F16` or `Bf16`.
    pub dtype: DType,
    pub tokens: u32,
    /// Q's and K's: a multiple of 8. It is at most 256 if any section is normalised or rotated, and else 576.
    pub head_dim: u32,
    /// V's, which is no larger.
    pub v_head_dim: u32,
    /// Q, K and V. At least one has heads.
    pub sections: [Option<Section>; 3],
    /// Present if a section rotates.
    pub angles: Option<Angles>,
    /// Present if a section goes to a cache.
    pub slots: Option<Slots>,
    pub status: Option<u64>,
}

/// The heads of Q, of K or of V, and what is done to them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Section {
    /// A matrix for each token, with a row for each head.
    pub source: Matrices,
    pub heads: u32,
    pub norm: Option<norm::Weights>,
    pub rotates: bool,
    pub destination: Destination,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Destination {
    /// A matrix for each token. It may be the source itself.
    Rows(Matrices),
    /// A matrix for each slot: those of the first page, and the elements between pages. With scales, it holds FP8.
    Cache { page: Matrices, page_stride: u64, scales: Option<HeadScales> },
}

/// The table of a rotary position embedding. Columns `start..start + 2 * pairs` lie within a head.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Angles {
    /// The cosines and the sines: `rows` rows of `pairs` f32s each.
    pub tables: [Matrices; 2],
    pub rows: u32,
    pub pairs: u32,
    pub start: u32,
    pub interleaved: bool,
    /// An index for each token.
    pub positions: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Slots {
    /// An index for each token.
    pub address: u64,
    /// The slots that the caches have, which may be none.
    pub count: u32,
    pub page_size: u32,
}

pub(crate) struct Plan {
    kernel: TypedKernel<abi::Params>,
    heads_per_thread: u32,
    /// Those of each section.
    ctas: [u32; 3],
}

impl Section {
    /// Heads that are only copied.
    pub fn copy(source: Matrices, heads: u32, destination: Destination) -> Self {
        Self { source, heads, norm: None, rotates: false, destination }
    }
}

impl Destination {
    /// As kernels take it: the first page, and the bytes between pages.
    pub fn to_abi(self, dtype: DType) -> (Matrix, u64) {
        match self {
            Self::Rows(rows) => (rows.to_abi(dtype), 0),
            Self::Cache { page, page_stride, scales } => {
                let dtype = if scales.is_some() { DType::U8 } else { dtype };
                (page.to_abi(dtype), page_stride * dtype.bytes() as u64)
            }
        }
    }

    /// Those of an FP8 cache.
    pub fn scales(self) -> Option<HeadScales> {
        match self {
            Self::Rows(_) => None,
            Self::Cache { scales, .. } => scales,
        }
    }
}

impl Angles {
    fn to_abi(self) -> abi::Angles {
        let Self { tables, rows, pairs, start, interleaved, positions } = self;
        let [cos, sin] = tables.map(|table| table.to_abi(DType::F32));
        let by_chunks = !interleaved
            && (start | pairs).is_multiple_of(CHUNK)
            && [cos, sin].iter().all(|table| table.alignment() == 16);
        let (interleaved, by_chunks) = (interleaved.into(), by_chunks.into());
        abi::Angles { cos, sin, positions, rows, pairs, start, interleaved, by_chunks, unused: 0 }
    }

    /// The memory of one of the two tables.
    fn addresses(self, table: usize) -> Range<u64> {
        let Matrices { address, row_stride, .. } = self.tables[table];
        let span =
            self.rows.checked_sub(1).map_or(0, |last| u64::from(last) * row_stride + u64::from(self.pairs));
        address..address + 4 * span
    }
}

impl Problem {
    pub fn kernel(device: &DeviceFacts) -> TypedKernel<abi::Params> {
        TypedKernel::plain(kernels::ROPE_APPEND, device.arch)
    }

    /// The lanes of a head.
    fn lanes(&self) -> u32 {
        (self.head_dim / CHUNK).next_power_of_two()
    }

    /// What the kernel reads before the heads themselves. Whatever is absent is an empty range.
    fn early_reads(&self) -> [Range<u64>; 7] {
        let indices = |address: u64| address..address + 4 * u64::from(self.tokens);
        let weights = |section: usize| Some(self.sections[section]?.norm?.addresses(self.head_dim));
        [
            self.slots.map(|slots| indices(slots.address)),
            self.angles.map(|angles| indices(angles.positions)),
            self.angles.map(|angles| angles.addresses(0)),
            self.angles.map(|angles| angles.addresses(1)),
            weights(0),
            weights(1),
            weights(2),
        ]
        .map(Option::unwrap_or_default)
    }

    fn section_to_abi(&self, plan: &Plan, index: usize) -> abi::Section {
        let first_cta = plan.ctas[..index].iter().sum();
        let Some(section) = self.sections[index] else {
            return abi::Section { first_cta, ..Zeroable::zeroed() };
        };
        let (destination, page_stride) = section.destination.to_abi(self.dtype);
        abi::Section {
            source: section.source.to_abi(self.dtype),
            destination,
            page_stride,
            norm: section.norm.map_or(Zeroable::zeroed(), |weights| weights.to_abi(self.head_dim)),
            scales: section.destination.scales().unwrap_or(Zeroable::zeroed()),
            groups: Divisor::new(section.heads.div_ceil(plan.heads_per_thread)),
            heads: section.heads,
            first_cta,
            rotates: section.rotates.into(),
            cached: matches!(section.destination, Destination::Cache { .. }).into(),
            quantizes: section.destination.scales().is_some().into(),
            head_dim: [self.head_dim, self.head_dim, self.v_head_dim][index],
            unused: 0,
        }
    }
}

impl operation::Problem for Problem {
    type Plan = Plan;

    fn plan(&self, device: &DeviceFacts) -> Result<Plan> {
        let heads = self.sections.map(|section| section.map_or(0, |section| section.heads));
        let per_token: u128 = heads.into_iter().map(u128::from).sum();
        // The margin is for the groups that only fill up each section's last CTA.
        let all_heads =
            cost::index(u128::from(self.tokens) * per_token + 3 * u128::from(abi::THREADS), "heads")?;
        let threads = u64::from(all_heads) * u64::from(self.lanes());
        let heads_per_thread = (threads / (u64::from(device.sm_count) * THREADS_PER_SM))
            .clamp(1, abi::MAX_HEADS_PER_THREAD.into()) as u32;
        let ctas = |heads: u32| {
            (self.tokens * heads.div_ceil(heads_per_thread)).div_ceil(abi::THREADS / self.lanes())
        };
        Ok(Plan { kernel: Self::kernel(device), heads_per_thread, ctas: heads.map(ctas) })
    }

    fn summary(plan: &Plan) -> crate::Plan {
        crate::Plan::launching([Some(plan.kernel.untyped())])
    }

    unsafe fn launch(&self, plan: &Plan, _: u64, launcher: &Launcher<'_>) -> Result<()> {
        let [q, k, v] = [0, 1, 2].map(|index| self.section_to_abi(plan, index));
        let slots = self.slots.unwrap_or(Slots { address: 0, count: 0, page_size: 1 });
        // Only the first wave of CTAs can start early. In a larger grid it is better to ask for the heads first.
        let reads_early = plan.heads_per_thread == 1 && launcher.may_read_early(&self.early_reads());
        let params = abi::Params {
            q,
            k,
            v,
            angles: self.angles.map_or(Zeroable::zeroed(), Angles::to_abi),
            slots: slots.address,
            status: self.status.unwrap_or(0),
            page_size: Divisor::new(slots.page_size),
            slot_count: slots.count,
            tokens: self.tokens,
            head_dim: self.head_dim,
            lane_bits: self.lanes().ilog2(),
            heads_per_thread: plan.heads_per_thread,
            dtype: self.dtype.computed_as().into(),
            reads_early: reads_early.into(),
        };
        let config = LaunchConfig::new(plan.ctas.iter().sum(), abi::THREADS, abi::SHARED_BYTES);
        // SAFETY: the parameters describe the caller's memory, and the kernel checks each position and slot.
        unsafe { launcher.launch(plan.kernel, &config, &params) }
    }
}
