//! Turns the chosen kernel into launches, a schedule and a workspace.

use ferrofuse_gpu::abi::gemm::{FinishParams, STAGE_STEPS, STAGE_THREADS, Schedule, StageParams, kernels};
use ferrofuse_gpu::abi::{Divisor, Matrix, nvfp4};

use super::choose::{Choice, MainLoop, choose};
use super::problem::Problem;
use crate::ops::cost::{self, Workspace};
use crate::ops::tuning;
use crate::runtime::device::DeviceFacts;
use crate::runtime::kernel::TypedKernel;
use crate::{Arch, DType, Kernel, Result};

/// The launch that stages A.
#[derive(Clone, Copy)]
pub(super) struct Staging {
    pub kernel: TypedKernel<StageParams>,
    /// Its result's place in the workspace.
    pub offset: u64,
    pub blocks: u32,
    pub threads: u32,
}

pub(crate) struct Plan {
    pub(super) choice: Choice,
    pub(super) schedule: Schedule,
    pub(super) blocks: u32,
    pub(super) stage: Option<Staging>,
    /// The kernel that finishes a split sum, with the partial sums at their offset in the workspace.
    pub(super) finish: Option<(TypedKernel<FinishParams>, Matrix)>,
    pub(super) workspace: u64,
}

/// Every kernel that a plan for these types can name.
pub(super) fn kernels_for(a: DType, weights: DType, device: &DeviceFacts) -> Result<Vec<&'static Kernel>> {
    let (arch, packed) = (device.arch, weights == DType::Nvfp4);
    let mut all = vec![TypedKernel::plain(kernels::FINISH, arch).untyped()];
    let of = |arch: Arch| MainLoop::all(arch, a.computed_as(), packed).map(MainLoop::kernel);
    all.extend(of(arch));
    if packed {
        all.push(TypedKernel::plain(kernels::STAGE, arch).untyped());
    } else if arch != Arch::Sm80 {
        all.push(TypedKernel::plain(kernels::FINISH, Arch::Sm80).untyped());
        all.extend(of(Arch::Sm80));
    }
    Ok(all)
}

/// The schedule, and how many tiles it can have.
fn schedule(p: &Problem, device: &DeviceFacts, choice: &Choice, splits: u32) -> Result<(Schedule, u32)> {
    let ([rows, columns], steps) = (choice.tile, p.k.div_ceil(choice.step));
    let split_steps = steps.div_ceil(splits).max(1);
    let splits = steps.div_ceil(split_steps).max(1);
    let row_tiles = p.groups.map_or(p.m.div_ceil(rows), |groups| p.m / rows + groups.count.min(p.m));
    let column_tiles = p.n.div_ceil(columns);
    let batch_tiles = u128::from(row_tiles) * u128::from(column_tiles);
    let tiles = cost::index(batch_tiles * u128::from(p.batch) * u128::from(splits), "tiles")?;
    // The tiles in flight read least when they cover as many rows of A as of weights.
    let square = (device.sm_count * choice.tile[0] * 2 * choice.tile[1]).isqrt().div_ceil(rows);
    let band = row_tiles.div_ceil(row_tiles.div_ceil(tuning::number("band").unwrap_or(square)));
    let schedule = Schedule {
        offsets: p.groups.map_or(0, |groups| groups.offsets),
        status: p.status.unwrap_or(0),
        m: p.m,
        n: p.n,
        k: p.k,
        batches: p.groups.map_or(p.batch, |groups| groups.count),
        tile_rows: Divisor::new(rows),
        tile_columns: columns,
        column_tiles,
        steps,
        split_steps,
        splits: Divisor::new(splits),
        batch_tiles: Divisor::new(batch_tiles as u32),
        band_tiles: Divisor::new(band * column_tiles),
        band: Divisor::new(band),
        last_band: Divisor::new(row_tiles % band),
        full_bands: row_tiles / band,
        unused: 0,
    };
    Ok((schedule, tiles))
}

pub(super) fn plan(p: &Problem, device: &DeviceFacts) -> Result<Plan> {
    let (choice, splits) = choose(p, device)?;
    let (schedule, tiles) = schedule(p, device, &choice, splits)?;
    let (arch, rows) = (choice.main_loop.kernel().arch(), u64::from(p.batch * p.m));
    let persistent = matches!(choice.main_loop, MainLoop::Wgmma(..));
    let blocks = if persistent { tiles.min(device.sm_count) } else { tiles };

    let mut workspace = Workspace::default();
    let mut stage = None;
    if matches!(choice.main_loop, MainLoop::Nvfp4(..)) && p.k > 0 {
        let units = cost::index(u128::from(rows) * u128::from(schedule.steps), "runs of 256 activations")?;
        // Blocks of nearly the full size, as many on each SM.
        let (warps, full) = (rows as u32 * schedule.steps.div_ceil(STAGE_STEPS), STAGE_THREADS / 32);
        let rounds = warps.div_ceil(full * device.sm_count);
        let each = if rounds > 1 { warps.div_ceil(rounds * device.sm_count) } else { full };
        stage = Some(Staging {
            kernel: TypedKernel::plain(kernels::STAGE, arch),
            offset: workspace.reserve(u64::from(units) * u64::from(2 * nvfp4::STEP)),
            blocks: warps.div_ceil(each),
            threads: 32 * each,
        });
    }
    let mut finish = None;
    if schedule.splits.get() > 1 && !choice.clustered() {
        cost::index(u128::from(rows) * u128::from(p.n), "elements to split")?;
        let row_stride = 8 * u64::from(p.n.next_multiple_of(2));
        let address = workspace.reserve(u64::from(schedule.splits.get()) * rows * row_stride);
        finish = Some((
            TypedKernel::plain(kernels::FINISH, arch),
            Matrix { address, row_stride, batch_stride: rows * row_stride },
        ));
    }
    Ok(Plan { choice, schedule, blocks, stage, finish, workspace: workspace.bytes })
}
