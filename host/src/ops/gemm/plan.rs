//! Turns the chosen main loop into launches, a schedule and a workspace.

use ferrofuse_gpu::abi::gemm::dequantizing::kernels::STAGE;
use ferrofuse_gpu::abi::gemm::{
    DequantizingTile, FinishParams, STAGE_K_TILES, STAGE_THREADS, Schedule, StageParams, kernels,
};
use ferrofuse_gpu::abi::{Divisor, Matrix};

use super::choose::{self, Choice, MainLoop, WeightFormat};
use super::problem::{Epilogue, Input, Problem};
use super::streaming;
use crate::ops::cost::{self, Workspace};
use crate::ops::{norm, operation, tuning};
use crate::runtime::backend::DeviceFacts;
use crate::runtime::kernel::TypedKernel;
use crate::runtime::memory::{Extent, Matrices};
use crate::{Arch, DType, Kernel, Result};

/// The launch that stages A.
#[derive(Clone, Copy)]
pub(super) struct Staging {
    pub kernel: TypedKernel<StageParams>,
    /// Its result's place in the workspace.
    pub offset: u64,
    /// Its result's rows, with any padding.
    pub rows: u32,
    pub ctas: u32,
    pub threads: u32,
}

pub(super) struct Plan {
    /// The norm's launch, unless the main loop applies the norm itself. Its result starts the workspace.
    pub(super) norm: Option<<norm::Problem as operation::Problem>::Plan>,
    pub(super) stage: Option<Staging>,
    pub(super) choice: Choice,
    pub(super) schedule: Schedule,
    pub(super) ctas: u32,
    /// How many columns of C slot 1 lies after slot 0.
    pub(super) slot_distance: u32,
    /// The kernel that finishes a split K, with the partial results at their offset in the workspace.
    pub(super) finish: Option<(TypedKernel<FinishParams>, Matrix)>,
    pub(super) workspace: u64,
}

/// Every kernel that a plan for these types can name. On Hopper, K = 0 and unaligned operands use the sm80 kernels.
pub(super) fn kernels_for(a: DType, weights: DType, device: &DeviceFacts) -> Result<Vec<&'static Kernel>> {
    let (arch, format) = (device.arch, WeightFormat::of(weights));
    let mut all = Vec::from_iter(MainLoop::all(arch, a.computed_as(), format).map(MainLoop::kernel));
    if arch != Arch::Sm80 {
        all.extend(MainLoop::all(Arch::Sm80, a.computed_as(), format).map(MainLoop::kernel));
    }
    let finish = |arch: Arch| TypedKernel::plain(kernels::FINISH, arch).untyped();
    all.push(finish(Arch::Sm80));
    if a == DType::Fp8 {
        all.extend(super::fp8::main_loops(arch).map(MainLoop::kernel).chain([finish(arch)]));
    }
    if format != WeightFormat::Dense {
        all.push(TypedKernel::plain(STAGE, arch).untyped());
    }
    if arch != Arch::Sm80 {
        all.push(if format == WeightFormat::Dense {
            finish(arch)
        } else {
            TypedKernel::plain(STAGE, Arch::Sm80).untyped()
        });
    }
    if matches!(a, DType::F16 | DType::Bf16) {
        for kernels in format.streaming() {
            all.extend(
                TypedKernel::tiled(kernels, arch, a.computed_as()).map(|(kernel, _)| kernel.untyped()),
            );
        }
        all.push(norm::Problem::kernel(device).untyped());
    }
    Ok(all)
}

impl Problem {
    /// The problem's norm as a launch of its own that writes to `address`, and the problem that is then left.
    pub(super) fn with_norm_apart(&self, address: u64) -> Option<(norm::Problem, Self)> {
        let row_stride = u64::from(self.k).next_multiple_of(8);
        let matrix_stride = if self.batch > 1 { u64::from(self.m) * row_stride } else { 0 };
        let out = Matrices { address, row_stride, matrix_stride };
        let norm = norm::Problem {
            dtype: self.a.dtype(),
            extent: Extent { matrices: self.batch, rows: self.m, columns: self.k },
            x: self.a.values,
            weights: self.norm?,
            out,
            residual: None,
        };
        Some((norm, Self { a: Input { values: out, ..self.a }, norm: None, ..*self }))
    }
}

pub(super) fn plan(p: &Problem, device: &DeviceFacts) -> Result<Plan> {
    let mut workspace = Workspace::default();
    let Some((norm, rest)) = p.with_norm_apart(0).filter(|_| !p.streams(device)) else {
        return complete(p, device, main_loop(p, device)?, workspace);
    };
    workspace.reserve(2 * u64::from(p.batch * p.m) * norm.out.row_stride);
    let plan = complete(&rest, device, main_loop(&rest, device)?, workspace)?;
    Ok(Plan { norm: Some(operation::Problem::plan(&norm, device)?), ..plan })
}

/// The main loop and its splits, for a problem that has no norm or that streams.
fn main_loop(p: &Problem, device: &DeviceFacts) -> Result<(Choice, u32)> {
    // With more rows than this, a tiled kernel ends a little sooner than the streaming kernel, unless it needs more launches.
    let most_rows_on_mma = if p.is_gated() || p.slots[0].tensor.bits() < 16 { 8 } else { 16 };
    let Some(streaming) = streaming::choose(p, device) else { return choose::choose(p, device) };
    let saves_a_launch = p.norm.is_some() || matches!(p.epilogue, Epilogue::Heads { .. });
    if p.m > most_rows_on_mma
        && !saves_a_launch
        && let Ok(tiled @ (_, 1)) = choose::choose(p, device)
    {
        return Ok(tiled);
    }
    Ok((streaming, 1))
}

/// The plan for a main loop and its splits.
fn complete(
    p: &Problem,
    device: &DeviceFacts,
    (choice, splits): (Choice, u32),
    mut workspace: Workspace,
) -> Result<Plan> {
    // A linear layer's second half starts with a tile, so that no tile of slot 0 reaches into it.
    let half = p.least_columns().next_multiple_of(choice.tile[1]);
    let (columns, slot_distance) = match p.epilogue {
        Epilogue::Gated { .. } => (p.n, 0),
        Epilogue::Linear { .. } => (half.min(p.n), half),
        Epilogue::Heads { distance, .. } => (p.n / 2, distance),
    };
    let (schedule, tiles) =
        schedule(p, device, [choice.tile[0], choice.tile[1], choice.k_tile], columns, splits)?;
    let (arch, rows) = (choice.main_loop.kernel().arch(), u64::from(p.batch * p.m));
    let ctas = match choice.main_loop {
        _ if choice.is_swapped() => {
            tiles.min(super::swapped::most_ctas(p.m, choice.tile[0], device.sm_count))
        }
        MainLoop::Wgmma(..) | MainLoop::Fp8(..) => tiles.min(device.sm_count),
        // Memory is the limit, so fewer CTAs with equal shares end sooner than more with unequal ones.
        MainLoop::Streaming(..) => tiles.div_ceil(tiles.div_ceil(device.sm_count)),
        MainLoop::Mma(..) | MainLoop::Dequantizing(..) => tiles,
    };

    let mut stage = None;
    if matches!(choice.main_loop, MainLoop::Dequantizing(..)) && p.k > 0 {
        // TMA fills an absent row with zeros several times more slowly than it loads one, so the last tile's rows are all staged.
        let padding = match p.groups {
            _ if arch != Arch::Sm90a => 0,
            Some(_) => choice.tile[0] - 1,
            None => p.m.next_multiple_of(choice.tile[0]) - p.m,
        };
        let rows = rows + u64::from(padding);
        let units = cost::index(u128::from(rows) * u128::from(schedule.k_tiles), "runs of 256 activations")?;
        // CTAs of nearly the full size, as many on each SM.
        let (warps, full) = (rows as u32 * schedule.k_tiles.div_ceil(STAGE_K_TILES), STAGE_THREADS / 32);
        let rounds = warps.div_ceil(full * device.sm_count);
        let each = if rounds > 1 { warps.div_ceil(rounds * device.sm_count) } else { full };
        stage = Some(Staging {
            kernel: TypedKernel::plain(STAGE, arch),
            offset: workspace.reserve(u64::from(units) * u64::from(2 * DequantizingTile::K_TILE)),
            rows: rows as u32,
            ctas: warps.div_ceil(each),
            threads: 32 * each,
        });
    }
    let mut finish = None;
    if schedule.splits.get() > 1 && !choice.clustered() {
        cost::index(u128::from(rows) * u128::from(columns), "elements to split")?;
        let row_stride = 8 * u64::from(columns.next_multiple_of(2));
        let address = workspace.reserve(u64::from(schedule.splits.get()) * rows * row_stride);
        let partials = Matrix { address, row_stride, batch_stride: rows * row_stride };
        finish = Some((TypedKernel::plain(kernels::FINISH, arch), partials));
    }
    Ok(Plan { norm: None, stage, choice, schedule, ctas, slot_distance, finish, workspace: workspace.bytes })
}

/// The schedule, and how many tiles it can have.
pub(super) fn schedule(
    p: &Problem,
    device: &DeviceFacts,
    [tile_rows, tile_columns, k_tile]: [u32; 3],
    columns: u32,
    splits: u32,
) -> Result<(Schedule, u32)> {
    let k_tiles = p.k.div_ceil(k_tile);
    let split_k_tiles = k_tiles.div_ceil(splits).max(1);
    let splits = k_tiles.div_ceil(split_k_tiles).max(1);
    let row_tiles =
        p.groups.map_or(p.m.div_ceil(tile_rows), |groups| p.m / tile_rows + groups.count.min(p.m));
    let column_tiles = columns.div_ceil(tile_columns);
    let batch_tiles = u128::from(row_tiles) * u128::from(column_tiles);
    let tiles = cost::index(batch_tiles * u128::from(p.batch) * u128::from(splits), "tiles")?;
    // The tiles in flight read least when they cover as many rows of A as of weights.
    let square = (device.sm_count * tile_rows * 2 * tile_columns).isqrt().div_ceil(tile_rows);
    let band = row_tiles.div_ceil(row_tiles.div_ceil(tuning::number("band").unwrap_or(square)));
    let schedule = Schedule {
        offsets: p.groups.map_or(0, |groups| groups.offsets),
        status: p.status.unwrap_or(0),
        m: p.m,
        columns,
        k: p.k,
        batches: p.groups.map_or(p.batch, |groups| groups.count),
        tile_rows: Divisor::new(tile_rows),
        tile_columns,
        column_tiles,
        k_tiles,
        split_k_tiles,
        splits: Divisor::new(splits),
        batch_tiles: Divisor::new(batch_tiles as u32),
        band_tiles: Divisor::new(band * column_tiles),
        band: Divisor::new(band),
        last_band: Divisor::new(row_tiles % band),
        full_bands: row_tiles / band,
        serpentine_k: (!p.batch_invariant).into(),
    };
    Ok((schedule, tiles))
}
