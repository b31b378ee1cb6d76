//! Fills in the kernels' parameters, and launches them.

use std::f32::consts::LOG2_E;

use bytemuck::Zeroable;
use ferrofuse_gpu::abi::Divisor;
use ferrofuse_gpu::abi::attention::{
    self as abi, Class, Common, HELPER_THREADS, Lengths, Output, Scoring, kernels,
};
use ferrofuse_gpu::abi::swizzle::PANEL_COLUMNS;

use super::choose::MainLoop;
use super::plan::{self, Pass, Plan, SHORT_QUERIES};
use super::problem::{Heads, Keys, MergeProblem, Problem};
use crate::ops::{cost, operation};
use crate::runtime::backend::{LaunchConfig, Launcher};
use crate::runtime::device::DeviceFacts;
use crate::runtime::kernel::TypedKernel;
use crate::{Kernel, Result};

/// Log2 of how large a weight may get before its row is rescaled. Far below f16's limit.
const SLACK_LOG2: f32 = 8.0;

impl Heads {
    fn to_abi(self, element_bytes: u64) -> abi::Heads {
        abi::Heads {
            address: self.address,
            batch_stride: self.batch_stride * element_bytes,
            token_stride: self.token_stride * element_bytes,
            head_stride: self.head_stride * element_bytes,
        }
    }
}

fn optional_lse(lse: Option<Heads>) -> abi::Heads {
    lse.map_or(abi::Heads::zeroed(), |lse| lse.to_abi(4))
}

fn gcd(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl Problem {
    fn scoring(&self) -> Scoring {
        // The kernels compare scores before they scale them, which needs a positive, ordinary scale.
        let (transform, input_scale, scale) = match self.softcap {
            Some(cap) => (abi::CAPPED, (self.scale / cap.min(1e38)).clamp(f32::MIN, f32::MAX), cap.min(1e38)),
            None if (1e-30..1e30).contains(&self.scale) => (abi::PLAIN, 1.0, self.scale),
            None => (abi::PRESCALED, self.scale, 1.0),
        };
        let scale_log2 = scale * LOG2_E;
        Scoring {
            transform,
            input_scale,
            scale,
            scale_log2,
            slack: (SLACK_LOG2 / scale_log2).min(1e30),
            unused: 0,
        }
    }

    fn lengths(&self) -> Lengths {
        let (k_offsets, k_total, k_lens) = match self.keys {
            Keys::Ragged(offsets) => (offsets.address, offsets.total, None),
            Keys::Dense { lens, .. } | Keys::Paged { lens, .. } => (0, 0, lens),
        };
        Lengths {
            q_offsets: self.q_offsets.map_or(0, |offsets| offsets.address),
            k_offsets,
            k_lens: k_lens.unwrap_or(0),
            status: self.status.unwrap_or(0),
            q_total: self.q_offsets.map_or(0, |offsets| offsets.total),
            k_total,
            max_q: self.max_q_len,
            max_k: self.max_kv_len,
        }
    }

    fn output(&self, plan: &Plan, workspace: u64) -> Output {
        Output {
            out: self.out.to_abi(2),
            lse: optional_lse(self.lse),
            sinks: self.sinks.unwrap_or(0),
            partial_sums: workspace + plan.partial_sums,
            partial_stats: workspace + plan.partial_stats,
            heads: self.q_heads,
            head_dim: self.head_dim,
        }
    }

    fn common(&self, plan: &Plan, pass: &Pass, workspace: u64) -> Common {
        let pages = match self.keys {
            Keys::Paged { pages, .. } => abi::Pages {
                table: pages.table,
                table_stride: 4 * pages.table_stride,
                size: Divisor::new(pages.size),
                count: pages.count,
            },
            _ => abi::Pages::zeroed(),
        };
        let (items, tickets) =
            (pass.class.map_or(0, |class| workspace + class.items), workspace + pass.schedule.tickets);
        let schedule = abi::Schedule { items, tickets, ..pass.schedule };
        Common {
            prefetch: plan.prefetch.unwrap_or(abi::Prefetch::zeroed()),
            output: self.output(plan, workspace),
            lengths: self.lengths(),
            pages,
            schedule,
            window: self.window(),
            scoring: self.scoring(),
        }
    }

    fn wgmma_params(&self, pass: &Pass, common: Common, launcher: &Launcher<'_>) -> Result<abi::WgmmaParams> {
        let map = |heads: Heads, sizes: [u32; 3], rows: u32| {
            let (heads, [tokens, head_count, outer]) = (heads.to_abi(2), sizes);
            let strides = [heads.token_stride, heads.head_stride, heads.batch_stride];
            launcher.tile_map(
                heads.address,
                [self.head_dim, tokens, head_count, outer],
                &strides,
                [PANEL_COLUMNS, rows, 1, 1],
            )
        };
        let whole = pass.choice.keys >> u32::from(pass.pairing != abi::UNPAIRED);
        let (tokens, outer, piece) = match self.keys {
            Keys::Dense { .. } => (self.max_kv_len, self.batch, whole),
            Keys::Ragged(offsets) => (offsets.total, self.batch, whole),
            Keys::Paged { pages, .. } => (pages.size, pages.count, gcd(pages.size, whole)),
        };
        let queries = self.q_offsets.map_or(self.max_q_len, |offsets| offsets.total);
        Ok(abi::WgmmaParams {
            q: map(self.q, [queries, self.q_heads, self.batch], pass.choice.rows)?,
            k: map(self.k, [tokens, self.kv_heads, outer], piece)?,
            v: map(self.v, [tokens, self.kv_heads, outer], piece)?,
            common,
            group: Divisor::new(self.group()),
            piece: Divisor::new(piece),
            alignment: Divisor::new(if common.pages.table == 0 { 1 } else { piece }),
            unused: 0,
            pairing: pass.pairing,
            unused_slots: self.has_unused_slots().into(),
        })
    }

    fn prepare_params(&self, plan: &Plan, workspace: u64) -> abi::PrepareParams {
        let class = |pass: Option<Pass>| {
            pass.and_then(|pass| pass.class)
                .map_or(Class::NONE, |class| Class { items: workspace + class.items, ..class })
        };
        abi::PrepareParams {
            lengths: self.lengths(),
            window: self.window(),
            classes: plan.passes.map(class),
            sequences: plan.combine.map_or(0, |_| workspace + plan.sequences),
            batch: self.batch,
            short_queries: SHORT_QUERIES,
        }
    }

    /// The parameters of the kernel that combines parts, and its blocks.
    fn combine_params(&self, plan: &Plan, workspace: u64) -> (abi::CombineParams, u32) {
        /// Blocks that fill any card; beyond that, threads loop.
        const ENOUGH_BLOCKS: u32 = 1024;
        let chunks = plan.split_queries * self.q_heads * (self.head_dim / 4);
        // A lane loads four parts at once. More lanes shorten the wait while threads are to spare.
        let spare = (ENOUGH_BLOCKS * HELPER_THREADS / chunks / self.batch).max(if plan.prepare.is_some() {
            4
        } else {
            1
        });
        let lanes = if self.batch_invariant {
            4
        } else {
            plan.splits.div_ceil(4).next_power_of_two().min(spare).min(32)
        };
        let blocks = chunks.div_ceil(HELPER_THREADS >> lanes.ilog2()).min(ENOUGH_BLOCKS.div_ceil(self.batch));
        let params = abi::CombineParams {
            output: self.output(plan, workspace),
            scoring: self.scoring(),
            sequences: plan.prepare.map_or(0, |_| workspace + plan.sequences),
            q_len: self.max_q_len,
            splits: plan.splits,
            blocks: Divisor::new(blocks),
            chunks: Divisor::new(self.head_dim / 4),
            heads: Divisor::new(self.q_heads),
            lane_bits: lanes.ilog2(),
            dtype: self.dtype.computed_as() as u32,
            unused: 0,
        };
        (params, blocks * self.batch)
    }
}

impl operation::Problem for Problem {
    type Plan = Plan;

    fn plan(&self, device: &DeviceFacts) -> Result<Plan> {
        plan::plan(self, device)
    }

    fn summary(plan: &Plan) -> crate::Plan {
        let [short, long] = plan.passes.map(|pass| pass.map(|pass| pass.choice));
        crate::Plan {
            main: long.or(short).map(|choice| choice.main_loop.kernel()),
            tile: long.or(short).map_or([0, 0], |choice| [choice.rows, choice.keys]),
            splits: plan.splits,
            workspace: plan.workspace as usize,
            ..crate::Plan::launching([
                plan.prepare.map(TypedKernel::untyped),
                short.map(|choice| choice.main_loop.kernel()),
                long.map(|choice| choice.main_loop.kernel()),
                plan.combine.map(TypedKernel::untyped),
            ])
        }
    }

    unsafe fn launch(&self, plan: &Plan, workspace: u64, launcher: &Launcher<'_>) -> Result<()> {
        // Encoding a map can fail, so it comes before any launch.
        let mut ready = [None, None];
        for (ready, pass) in ready.iter_mut().zip(&plan.passes) {
            let Some(pass) = pass else { continue };
            let common = self.common(plan, pass, workspace);
            let launch = match pass.choice.main_loop {
                MainLoop::Wgmma(kernel, _) => {
                    Ready::Wgmma(kernel, self.wgmma_params(pass, common, launcher)?)
                }
                MainLoop::Mma(kernel, _) => {
                    let [q, k, v] = [self.q, self.k, self.v].map(|heads| heads.to_abi(2));
                    let cluster = Divisor::new(pass.cluster);
                    Ready::Mma(kernel, abi::MmaParams { q, k, v, common, cluster, unused: 0 })
                }
            };
            *ready = Some((pass, launch));
        }
        let mut first = true;
        let mut in_order = |kernel: &Kernel, config: LaunchConfig| {
            if std::mem::take(&mut first) { config } else { config.after_own(kernel) }
        };
        // SAFETY: the parameters describe the caller's views, and the parts of the workspace that the
        // plan sized for them. The kernels check every index that they read from the device.
        unsafe {
            if let Some(kernel) = plan.prepare {
                let config = LaunchConfig::new(1, HELPER_THREADS, abi::PREPARE_SHARED_BYTES);
                launcher.launch(kernel, &in_order(&kernel, config), &self.prepare_params(plan, workspace))?;
            }
            for (pass, launch) in ready.iter().flatten() {
                let kernel = pass.choice.main_loop.kernel();
                let threads = kernel.variant().resources.bounds.threads;
                let config = LaunchConfig::new(pass.blocks, threads, pass.choice.shared_bytes);
                let config = in_order(kernel, LaunchConfig { cluster: pass.cluster, ..config });
                match launch {
                    Ready::Wgmma(kernel, params) => launcher.launch(*kernel, &config, params)?,
                    Ready::Mma(kernel, params) => launcher.launch(*kernel, &config, params)?,
                }
            }
            let Some(kernel) = plan.combine else { return Ok(()) };
            let (params, blocks) = self.combine_params(plan, workspace);
            launcher.launch(kernel, &in_order(&kernel, LaunchConfig::new(blocks, HELPER_THREADS, 0)), &params)
        }
    }
}

/// An attention kernel with its parameters.
#[allow(clippy::large_enum_variant, reason = "a call must not allocate")]
enum Ready {
    Wgmma(TypedKernel<abi::WgmmaParams>, abi::WgmmaParams),
    Mma(TypedKernel<abi::MmaParams>, abi::MmaParams),
}

impl operation::Problem for MergeProblem {
    /// The kernel, and the rows.
    type Plan = (TypedKernel<abi::MergeParams>, u32);

    fn plan(&self, device: &DeviceFacts) -> Result<Self::Plan> {
        let rows = cost::index(u128::from(self.batch * self.tokens) * u128::from(self.heads), "rows")?;
        Ok((TypedKernel::plain(kernels::MERGE, device.arch), rows))
    }

    fn summary(&(kernel, _): &Self::Plan) -> crate::Plan {
        crate::Plan::launching([Some(kernel.untyped())])
    }

    unsafe fn launch(&self, &(kernel, rows): &Self::Plan, _: u64, launcher: &Launcher<'_>) -> Result<()> {
        let lane_bits = (self.head_dim / 8).next_power_of_two().ilog2();
        let params = abi::MergeParams {
            outs: self.parts.map(|(out, _)| out.to_abi(2)),
            lses: self.parts.map(|(_, lse)| lse.to_abi(4)),
            out: self.out.to_abi(2),
            lse: optional_lse(self.lse),
            heads: Divisor::new(self.heads),
            tokens: Divisor::new(self.tokens),
            rows,
            head_dim: self.head_dim,
            lane_bits,
            dtype: self.dtype.computed_as() as u32,
        };
        let config = LaunchConfig::new(rows.div_ceil(HELPER_THREADS >> lane_bits), HELPER_THREADS, 0);
        // SAFETY: the parameters describe the caller's views, and the kernel keeps within `rows` of them.
        unsafe { launcher.launch(kernel, &config, &params) }
    }
}
