//! Fills in the main loops' parameters, and launches a plan's kernels.

use bytemuck::Zeroable;
use ferrofuse_gpu::abi::gemm::{self as abi, DenseSlot, FinishParams, MmaParams, Output, WgmmaParams};
use ferrofuse_gpu::abi::swizzle;
use ferrofuse_gpu::abi::{Divisor, Matrix, TensorMap};

use super::choose::MainLoop;
use super::plan::Plan;
use super::problem::{Epilogue, Problem, Slot};
use crate::ops::norm;
use crate::ops::operation::Problem as _;
use crate::runtime::backend::{LaunchConfig, Launcher};
use crate::{DType, Result};

impl Slot {
    /// The slot's rows of values, from its row `first` on.
    pub(super) fn values(&self, first: u32) -> Matrix {
        let tensor = self.tensor.matrix();
        let address = tensor.row(0, self.first_row + first * self.row_step);
        Matrix { address, row_stride: tensor.row_stride * u64::from(self.row_step), ..tensor }
    }
}

impl Problem {
    /// The first column of C that each slot has. If a linear layer is too narrow to reach slot 1, that repeats slot 0,
    /// and none of its results is stored.
    pub(super) fn first_columns(&self, plan: &Plan) -> [u32; 2] {
        [0, if plan.slot_distance < self.n { plan.slot_distance } else { 0 }]
    }

    fn gathered_a(&self) -> abi::Gather {
        abi::Gather { a: self.a.matrix(), indices: self.gather.map_or(0, |gather| gather.indices) }
    }

    pub(super) fn dense_slots(&self, plan: &Plan) -> [DenseSlot; 2] {
        let first = self.first_columns(plan);
        [0, 1].map(|i| DenseSlot {
            matrix: self.slots[i].values(first[i]),
            rows: self.n - first[i],
            unused: 0,
        })
    }

    /// The tensor map through which warps store C, unless they cannot.
    pub(super) fn store_map(
        &self,
        plan: &Plan,
        output: &Output,
        launcher: &Launcher<'_>,
    ) -> Result<Option<TensorMap>> {
        // TMA writes whole groups of 16 bytes, and its coordinates are signed.
        let suits_tma = self.c_dtype != DType::F32
            && output.c.suits_tma()
            && self.n.is_multiple_of(8)
            && plan.slot_distance <= 1 << 30
            && plan.finish.is_none();
        let (c, box_sizes) = (output.c, [swizzle::box_columns(plan.choice.tile[1]), 16, 1]);
        let map = || {
            launcher.tile_map(
                c.address,
                [self.n, self.m, self.batch],
                &[c.row_stride, c.batch_stride],
                box_sizes,
            )
        };
        suits_tma.then(map).transpose()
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
        let a_rows = plan.choice.tile[0].min(self.m).next_multiple_of(granule);
        let [first, second] = self
            .dense_slots(plan)
            .map(|slot| map(slot.matrix, [self.k, slot.rows, schedule.batches], [abi::K_TILE, tile.columns]));
        let c = if tile.stores_by_tma() { self.store_map(plan, &output, launcher)? } else { None };
        let gather = self.gathered_a();
        let residual = match self.epilogue {
            Epilogue::Linear { residual: Some((_, dtype)) } if c.is_some() && gather.indices == 0 => {
                let is_usual =
                    dtype == self.a.dtype() && dtype == self.c_dtype && output.residual.suits_tma();
                let box_sizes = [swizzle::box_columns(tile.columns), tile.rows];
                (is_usual && tile.stages_residual() && tile.rows <= self.m)
                    .then(|| map(output.residual, [self.n, self.m, self.batch], box_sizes))
                    .transpose()?
            }
            _ => None,
        };
        Ok(WgmmaParams {
            residual: residual.unwrap_or(TensorMap::zeroed()),
            skips_empty_rows: self.groups.is_some_and(|groups| self.m / groups.count < 2 * tile.rows).into(),
            residual_by_tma: residual.is_some().into(),
            a: if gather.indices == 0 {
                map(self.a.matrix(), [self.k, self.m, self.batch], [abi::K_TILE, a_rows / tile.a_boxes()])?
            } else {
                TensorMap::zeroed()
            },
            weights: [first?, second?],
            c: c.unwrap_or(TensorMap::zeroed()),
            output,
            schedule,
            store_by_tma: c.is_some().into(),
            a_rows: if gather.indices == 0 { a_rows } else { 0 },
            gather,
        })
    }

    /// Launches the main loop, after the kernel that stages A if it has one.
    ///
    /// # Safety
    /// As [`Problem::launch`].
    unsafe fn multiply(
        &self,
        plan: &Plan,
        output: Output,
        workspace: u64,
        launcher: &Launcher<'_>,
    ) -> Result<()> {
        let (choice, schedule) = (&plan.choice, plan.schedule);
        let cluster = if choice.clustered() { schedule.splits.get() } else { 1 };
        let config =
            &LaunchConfig { cluster, ..LaunchConfig::new(plan.ctas, choice.threads, choice.shared_bytes) };
        // SAFETY: the parameters and tensor maps describe the views, and the schedule keeps each kernel within them.
        unsafe {
            match choice.main_loop {
                MainLoop::Wgmma(kernel, tile) => {
                    launcher.launch(kernel, config, &self.wgmma_params(plan, tile, output, launcher)?)
                }
                MainLoop::Fp8(kernel, tile) => {
                    launcher.launch(kernel, config, &self.fp8_params(plan, tile, output, launcher)?)
                }
                MainLoop::Mma(kernel, _) => {
                    let params =
                        MmaParams { a: self.gathered_a(), weights: self.dense_slots(plan), output, schedule };
                    launcher.launch(kernel, config, &params)
                }
                MainLoop::Streaming(kernel, layout) => {
                    launcher.launch(kernel, config, &self.streaming_params(plan, layout, output, launcher)?)
                }
                MainLoop::Dequantizing(kernel, tile) => {
                    let staged = workspace + plan.stage.map_or(0, |stage| stage.offset);
                    let params = self.dequantizing_params(plan, tile, (output, staged), launcher)?;
                    if let Some(staging) = plan.stage {
                        self.stage_a(plan, staging, workspace, launcher)?;
                    }
                    launcher.launch(kernel, config, &params)
                }
            }
        }
    }

    /// Launches all but the norm.
    ///
    /// # Safety
    /// As [`Problem::launch`].
    unsafe fn launch_gemm(&self, plan: &Plan, workspace: u64, launcher: &Launcher<'_>) -> Result<()> {
        let output = self.output(plan, workspace);
        // SAFETY: the caller's promise.
        unsafe { self.multiply(plan, output, workspace, launcher)? };
        let Some((kernel, _)) = plan.finish else { return Ok(()) };
        let (columns, splits) = (plan.schedule.columns, plan.schedule.splits.get());
        let elements = self.batch * self.m * columns;
        let params = FinishParams {
            output,
            m: Divisor::new(self.m),
            columns: Divisor::new(columns),
            splits,
            elements,
        };
        let config = LaunchConfig::new(elements.div_ceil(abi::FINISH_THREADS), abi::FINISH_THREADS, 0);
        // SAFETY: it reads the partial results that were just written, and writes C.
        unsafe { launcher.launch(kernel, &config, &params) }
    }
}

impl Plan {
    pub(super) fn summary(&self) -> crate::Plan {
        let (main, [rows, columns]) = (Some(self.choice.main_loop.kernel()), self.choice.tile);
        crate::Plan {
            main,
            tile: [rows, if self.slot_distance == 0 { columns } else { 2 * columns }],
            splits: self.schedule.splits.get(),
            workspace: self.workspace as usize,
            ..crate::Plan::launching([
                self.norm.as_ref().and_then(|norm| norm::Problem::summary(norm).kernel()),
                self.stage.map(|stage| stage.kernel.untyped()),
                main,
                self.finish.map(|(kernel, _)| kernel.untyped()),
            ])
        }
    }
}

impl Problem {
    /// # Safety
    /// As [`Problem::launch`].
    pub(super) unsafe fn launch_plan(
        &self,
        plan: &Plan,
        workspace: u64,
        launcher: &Launcher<'_>,
    ) -> Result<()> {
        // SAFETY: the caller's promise, and the plan has reserved the start of the workspace for a norm's result.
        unsafe {
            match plan.norm.as_ref().and_then(|norm| Some((norm, self.with_norm_apart(workspace)?))) {
                Some((norm_plan, (norm, rest))) => {
                    norm.launch(norm_plan, 0, launcher)?;
                    rest.launch_gemm(plan, workspace, launcher)
                }
                None => self.launch_gemm(plan, workspace, launcher),
            }
        }
    }
}
