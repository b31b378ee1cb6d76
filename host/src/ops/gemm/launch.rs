//! Fills in the kernels' parameters, and launches them.

use bytemuck::Zeroable;
use ferrofuse_gpu::abi::gemm::{
    self as abi, FinishParams, MmaParams, Nvfp4Params, Output, StageParams, WgmmaParams,
};
use ferrofuse_gpu::abi::nvfp4::{self, Nvfp4Matrix};
use ferrofuse_gpu::abi::swizzle::PANEL_COLUMNS;
use ferrofuse_gpu::abi::{Divisor, Matrix, TensorMap};

use super::choose::MainLoop;
use super::plan::{self, Plan};
use super::problem::{Alpha, Input, Problem};
use crate::ops::operation;
use crate::runtime::backend::{LaunchConfig, Launcher};
use crate::runtime::device::DeviceFacts;
use crate::runtime::kernel::TypedKernel;
use crate::{DType, Result};

impl Problem {
    fn factor(&self, alpha: &Alpha) -> abi::Factor {
        let terms = alpha.device.map(|term| match term {
            Some(term) => abi::Term {
                address: term.values.address,
                stride: 4 * u64::from(term.values.stride),
                divides: term.divide.into(),
            },
            None => abi::Term::zeroed(),
        });
        let undo = |dtype: DType| if dtype == DType::Nvfp4 { nvfp4::DECODE_DIVISOR } else { 1.0 };
        let number = alpha.host * undo(self.a_dtype) * undo(self.weight_dtype);
        abi::Factor { terms, number, on_device: alpha.device.iter().any(Option::is_some).into() }
    }

    fn output(&self, plan: &Plan, workspace: u64) -> Output {
        Output {
            c: self.c.to_abi(self.c_dtype),
            gate: self.factor(&self.alphas[0]),
            up: self.factor(&self.alphas[1]),
            partials: plan
                .finish
                .map_or(Matrix::zeroed(), |(_, at)| Matrix { address: workspace + at.address, ..at }),
            dtype: self.c_dtype.computed_as() as u32,
            unused: 0,
        }
    }

    /// An operand, with no scales if it is 16-bit.
    fn operand(&self, input: &Input) -> Nvfp4Matrix {
        match input.scales {
            Some(scales) => scales.to_abi(input.values, self.k),
            None => Nvfp4Matrix { values: input.values.to_abi(self.a_dtype), ..Nvfp4Matrix::zeroed() },
        }
    }

    fn wgmma_params(
        &self,
        plan: &Plan,
        tile: abi::WgmmaTile,
        output: Output,
        launcher: &Launcher<'_>,
    ) -> Result<WgmmaParams> {
        let map = |matrix: Matrix, sizes: [u32; 3], [columns, rows]: [u32; 2]| {
            launcher.tile_map(
                matrix.address,
                sizes,
                &[matrix.row_stride, matrix.batch_stride],
                [columns, rows, 1],
            )
        };
        // A second box must start where the swizzle does.
        let (schedule, granule) = (plan.schedule, if tile.a_boxes() > 1 { 8 * tile.a_boxes() } else { 1 });
        let a_rows = tile.rows.min(self.m).next_multiple_of(granule);
        let weights = |input: &Input| {
            map(self.operand(input).values, [self.k, self.n, schedule.batches], [abi::STEP, tile.columns])
        };
        // TMA writes whole groups of 16 bytes.
        let store_by_tma =
            tile.stores_by_tma() && output.c.suits_tma() && self.n.is_multiple_of(8) && plan.finish.is_none();
        Ok(WgmmaParams {
            a: map(
                self.operand(&self.a).values,
                [self.k, self.m, self.batch],
                [abi::STEP, a_rows / tile.a_boxes()],
            )?,
            gate: weights(&self.weights[0])?,
            up: weights(&self.weights[1])?,
            c: if store_by_tma {
                map(output.c, [self.n, self.m, self.batch], [tile.store_columns(), 16])?
            } else {
                TensorMap::zeroed()
            },
            output,
            schedule,
            store_by_tma: store_by_tma.into(),
            a_rows,
        })
    }

    /// Stages A, then multiplies.
    ///
    /// # Safety
    /// As [`operation::Problem::launch`].
    unsafe fn launch_nvfp4(
        &self,
        plan: &Plan,
        (kernel, tile): (TypedKernel<Nvfp4Params>, abi::Nvfp4Tile),
        config: LaunchConfig,
        output: Output,
        workspace: u64,
        launcher: &Launcher<'_>,
    ) -> Result<()> {
        let (schedule, choice, rows) = (plan.schedule, &plan.choice, self.batch * self.m);
        let address = workspace + plan.stage.map_or(0, |stage| stage.offset);
        let row_stride = u64::from(schedule.steps) * u64::from(2 * nvfp4::STEP);
        let [gate, up] = self.weights.each_ref().map(|input| self.operand(input));
        let aligned = |it: &Nvfp4Matrix| it.values.alignment() == 16 && it.scales.alignment() >= 4;
        let mut params = Nvfp4Params {
            tokens_map: TensorMap::zeroed(),
            tokens: Matrix { address, row_stride, batch_stride: u64::from(self.m) * row_stride },
            gate,
            up,
            output,
            schedule,
            whole_steps: if aligned(&gate) && aligned(&up) { self.k / nvfp4::STEP } else { 0 },
            unused: 0,
        };
        if kernel.overlaps() {
            let sizes = [PANEL_COLUMNS, rows, schedule.steps * (nvfp4::STEP / PANEL_COLUMNS)];
            params.tokens_map = launcher.tile_map(
                address,
                sizes,
                &[row_stride, 128],
                [PANEL_COLUMNS, choice.tile[0], tile.panels],
            )?;
        }
        if let Some(staging) = plan.stage {
            let stage = StageParams {
                a: self.operand(&self.a),
                staged: address,
                m: Divisor::new(self.m),
                row_warps: Divisor::new(schedule.steps.div_ceil(abi::STAGE_STEPS)),
                k: self.k,
                steps: schedule.steps,
                rows,
                unused: 0,
            };
            let config = LaunchConfig::new(staging.blocks, staging.threads, 0);
            // SAFETY: it reads A, and writes the steps that the plan reserved.
            unsafe { launcher.launch(staging.kernel, &config, &stage)? };
        }
        // SAFETY: the schedule keeps it within the weights, the staged rows and the output.
        unsafe { launcher.launch(kernel, &config.after_own(&kernel), &params) }
    }
}

impl operation::Problem for Problem {
    type Plan = Plan;

    fn plan(&self, device: &DeviceFacts) -> Result<Plan> {
        plan::plan(self, device)
    }

    fn summary(plan: &Plan) -> crate::Plan {
        let main = Some(plan.choice.main_loop.kernel());
        crate::Plan {
            main,
            tile: plan.choice.tile,
            splits: plan.schedule.splits.get(),
            workspace: plan.workspace as usize,
            ..crate::Plan::launching([
                plan.stage.map(|stage| stage.kernel.untyped()),
                main,
                plan.finish.map(|(kernel, _)| kernel.untyped()),
            ])
        }
    }

    unsafe fn launch(&self, plan: &Plan, workspace: u64, launcher: &Launcher<'_>) -> Result<()> {
        let (choice, output) = (&plan.choice, self.output(plan, workspace));
        let cluster = if choice.clustered() { plan.schedule.splits.get() } else { 1 };
        let config =
            LaunchConfig { cluster, ..LaunchConfig::new(plan.blocks, choice.threads, choice.shared_bytes) };
        match choice.main_loop {
            MainLoop::Wgmma(kernel, tile) => {
                let params = self.wgmma_params(plan, tile, output, launcher)?;
                // SAFETY: the maps describe the views, and the schedule keeps plain stores within C.
                unsafe { launcher.launch(kernel, &config, &params)? }
            }
            // SAFETY: the caller's promise.
            MainLoop::Nvfp4(kernel, tile) => unsafe {
                self.launch_nvfp4(plan, (kernel, tile), config, output, workspace, launcher)?
            },
            MainLoop::Mma(kernel, _) => {
                let [a, gate, up] =
                    [&self.a, &self.weights[0], &self.weights[1]].map(|input| self.operand(input).values);
                let params = MmaParams { a, gate, up, output, schedule: plan.schedule };
                // SAFETY: the schedule has the views' sizes, and the kernel keeps within them.
                unsafe { launcher.launch(kernel, &config, &params)? }
            }
        }
        let Some((kernel, _)) = plan.finish else { return Ok(()) };
        let (m, n, elements) = (Divisor::new(self.m), Divisor::new(self.n), self.batch * self.m * self.n);
        let params = FinishParams { output, m, n, splits: plan.schedule.splits.get(), elements };
        let config = LaunchConfig::new(elements.div_ceil(abi::FINISH_THREADS), abi::FINISH_THREADS, 0);
        // SAFETY: it reads the partial sums that were just written, and writes C.
        unsafe { launcher.launch(kernel, &config.after_own(&kernel), &params) }
    }
}
