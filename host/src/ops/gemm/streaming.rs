//! When the streaming main loop is used, and how it is launched.

use bytemuck::Zeroable;
use ferrofuse_gpu::abi::gemm::{FoldedNorm, Output, StreamingParams, StreamingTile, kernels};
use ferrofuse_gpu::abi::{Divisor, Matrix};

use super::choose::{Choice, MainLoop};
use super::plan::Plan;
use super::problem::{Epilogue, Format, Problem};
use crate::ops::tuning;
use crate::runtime::backend::{DeviceFacts, Launcher};
use crate::runtime::kernel::TypedKernel;

/// The longest K whose positions the kernel can count past its end.
const MOST_K: u32 = 1 << 30;

impl Problem {
    /// Whether the streaming kernel takes the problem, norm and all, in one launch.
    pub fn streams(&self, device: &DeviceFacts) -> bool {
        choose(self, device).is_some()
    }

    pub(super) fn streaming_params(
        &self,
        plan: &Plan,
        output: Output,
        launcher: &Launcher<'_>,
    ) -> StreamingParams {
        let (choice, weights) = (&plan.choice, self.dense_slots(plan));
        let addresses =
            |matrix: Matrix, rows: u32| matrix.address..matrix.row(0, rows - 1) + 2 * u64::from(self.k);
        let norm = self.norm.map_or(FoldedNorm::zeroed(), |norm| FoldedNorm {
            weights: norm.address,
            eps: norm.eps,
            inverse_k: (self.k as f32).recip(),
            adds_one: (norm.offset == 1.0).into(),
            unused: 0,
        });
        let (heads, run) = match self.epilogue {
            Epilogue::Heads { heads, distance } => (heads, distance),
            Epilogue::Gated { .. } | Epilogue::Linear { .. } => (Zeroable::zeroed(), 1 << 31),
        };
        // The next launch starts as this one's last loads are issued, so that its first loads queue right behind them.
        let lead = tuning::number("lead").unwrap_or(4) * choice.threads / 32 * choice.k_tile;
        StreamingParams {
            a: self.a.matrix(),
            weights,
            output,
            norm,
            heads,
            m: self.m,
            k: self.k,
            columns: plan.schedule.columns,
            run: Divisor::new(run),
            reads_weights_early: (tuning::allows("early", 1)
                && launcher.may_read_early(&weights.map(|slot| addresses(slot.matrix, slot.rows))))
            .into(),
            trigger_k: self.k.saturating_sub(lead),
        }
    }
}

/// How the streaming kernel would take the problem, if it can.
pub(super) fn choose(p: &Problem, device: &DeviceFacts) -> Option<Choice> {
    let Format::Dense(dtype) = p.slots[0].tensor.format else { return None };
    let is_plain = p.batch == 1 && p.groups.is_none() && !p.batch_invariant;
    let suits = |matrix: Matrix| matrix.alignment() == 16 && matrix.row_stride <= u32::MAX.into();
    let operands_suit = suits(p.a.matrix()) && p.slots.iter().all(|slot| suits(slot.values(0)));
    let norm_suits = p.norm.is_none_or(|norm| {
        norm.dtype == dtype && norm.address.is_multiple_of(16) && [0.0, 1.0].contains(&norm.offset)
    });
    if !(is_plain && operands_suit && norm_suits && p.k.is_multiple_of(8) && (1..=MOST_K).contains(&p.k)) {
        return None;
    }
    let ctas = |tile: StreamingTile| p.least_columns().div_ceil(tile.columns);
    if tuning::number("most_stream_columns").is_some_and(|most| p.least_columns() > most) {
        return None;
    }
    // Every CTA reads all of A from L2, so the widest tile is best, as long as it leaves few SMs idle.
    let idle_sms = |tile: StreamingTile| (device.sm_count * 5 / 7).saturating_sub(ctas(tile));
    let (kernel, tile) = TypedKernel::tiled(kernels::STREAMING, device.arch, dtype.computed_as())
        .filter(|(kernel, tile)| tile.tokens >= p.m && tuning::allows_kernel(kernel))
        .filter(|(_, tile)| p.norm.is_none() || tile.folds_norm(dtype.computed_as()))
        .min_by_key(|&(_, tile)| (idle_sms(tile), tile.tokens, u32::MAX - tile.columns))?;
    let many = tuning::number("many_warps").unwrap_or(4);
    let warps = if ctas(tile) <= device.sm_count { StreamingTile::MAX_WARPS } else { many };
    let warps = tuning::number("warps").unwrap_or(warps).min(p.k.div_ceil(tile.k_tile()));
    Some(Choice {
        main_loop: MainLoop::Streaming(kernel),
        tile: [tile.tokens, tile.columns],
        threads: 32 * warps,
        shared_bytes: tile.shared_bytes_for(warps),
        k_tile: tile.k_tile(),
    })
}
