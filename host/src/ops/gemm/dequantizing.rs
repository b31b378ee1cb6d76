//! The parameters of the dequantising main loop, and the launch that stages A for it.

use bytemuck::Zeroable;
use ferrofuse_gpu::abi::gemm::{
    ActivationFormat, DequantizingParams, DequantizingTile, Output, QuantizedSlot, STAGE_K_TILES, StageParams,
};
use ferrofuse_gpu::abi::swizzle::{PANEL_COLUMNS, PANEL_ROW_BYTES};
use ferrofuse_gpu::abi::{Divisor, Matrix, TensorMap};

use super::plan::{Plan, Staging};
use super::problem::{Format, Problem};
use crate::runtime::backend::{LaunchConfig, Launcher};
use crate::{Arch, DType, Result};

const K_TILE: u32 = DequantizingTile::K_TILE;

impl Problem {
    /// For tokens that are staged at `address`.
    pub(super) fn dequantizing_params(
        &self,
        plan: &Plan,
        tile: DequantizingTile,
        (output, address): (Output, u64),
        launcher: &Launcher<'_>,
    ) -> Result<DequantizingParams> {
        let (schedule, weights) = (plan.schedule, self.quantized_slots(plan));
        let row_stride = u64::from(schedule.k_tiles) * u64::from(2 * K_TILE);
        let tokens_map = if plan.choice.main_loop.kernel().arch() == Arch::Sm90a {
            let rows = plan.stage.map_or(0, |staging| staging.rows);
            let sizes = [PANEL_COLUMNS, rows, schedule.k_tiles * (K_TILE / PANEL_COLUMNS)];
            let strides = [row_stride, PANEL_ROW_BYTES.into()];
            launcher.tile_map(address, sizes, &strides, [PANEL_COLUMNS, tile.tokens, tile.panels])?
        } else {
            TensorMap::zeroed()
        };
        let is_aligned = |slot: &QuantizedSlot| {
            slot.matrix.values.alignment() == 16 && slot.matrix.scales.alignment() >= slot.coding.step.min(4)
        };
        let (a, token_coding) = self.a.with_scales(self.k);
        Ok(DequantizingParams {
            tokens_map,
            tokens: Matrix { address, row_stride, batch_stride: u64::from(self.m) * row_stride },
            token_scales: if self.a.dtype() == DType::Fp8 { a.scales } else { Matrix::zeroed() },
            token_coding,
            weights,
            output,
            schedule,
            whole_k_tiles: if weights.iter().all(is_aligned) { self.k / K_TILE } else { 0 },
            unused: 0,
        })
    }

    /// # Safety
    /// As [`Problem::launch_plan`].
    pub(super) unsafe fn stage_a(
        &self,
        plan: &Plan,
        staging: Staging,
        workspace: u64,
        launcher: &Launcher<'_>,
    ) -> Result<()> {
        let format = match self.a.format {
            Format::Dense(_) => ActivationFormat::Float16,
            Format::Nvfp4(_) => ActivationFormat::Nvfp4,
            Format::Fp8(_) => ActivationFormat::Fp8,
            Format::Mxfp4(_) | Format::Int4(_) => unreachable!("the check refuses such an A"),
        };
        let weights = &self.slots[0].tensor;
        let params = StageParams {
            a: self.a.with_scales(self.k).0,
            staged: workspace + staging.offset,
            gather: self.gather.map_or(0, |gather| gather.indices),
            source_rows: self.gather.map_or(self.m, |gather| gather.source_rows),
            run: Divisor::new(256 / weights.bits()),
            interleaves: weights.interleaves().into(),
            staged_rows: staging.rows,
            m: Divisor::new(self.m),
            row_warps: Divisor::new(plan.schedule.k_tiles.div_ceil(STAGE_K_TILES)),
            k: self.k,
            k_tiles: plan.schedule.k_tiles,
            rows: self.batch * self.m,
            format: format.into(),
        };
        // SAFETY: it reads A and the gather's indices, and writes the K tiles that the plan reserved.
        unsafe {
            launcher.launch(staging.kernel, &LaunchConfig::new(staging.ctas, staging.threads, 0), &params)
        }
    }
}
