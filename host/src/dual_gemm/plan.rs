//! Chooses kernel, tile and splits: every variant is priced by the cost model, and the cheapest wins.

use ferrofuse_gpu::abi::dual_gemm::{self as abi, MmaTile, Nvfp4Tile, Schedule, WgmmaTile};
use ferrofuse_gpu::abi::variants::Family;
use ferrofuse_gpu::abi::{Divisor, Dtype, Matrix, nvfp4};

use super::problem::Problem;
use crate::cost::{self, Cheapest, L2_RATE, Load, Workspace};
use crate::device::DeviceFacts;
use crate::kernel::named_kernel;
use crate::{Arch, DType, Kernel, Result, tuning};

/// Parts of K are at least this long, and at most this many.
const LEAST_SPLIT_K: u32 = 512;
const MOST_SPLITS: u32 = 16;

/// A kernel, and one way to launch it.
#[derive(Clone, Copy)]
pub(super) struct Choice {
    pub kernel: &'static Kernel,
    /// A block's rows and columns of C.
    pub tile: [u32; 2],
    pub threads: u32,
    pub shared_bytes: u32,
    /// Elements of K in a step.
    step: u32,
}

pub(crate) struct Plan {
    pub(super) choice: Choice,
    pub(super) schedule: Schedule,
    pub(super) blocks: u32,
    /// The kernel that stages A, with its result's offset in the workspace.
    pub(super) stage: Option<(&'static Kernel, u64)>,
    /// The kernel that finishes a split sum, with the partial sums at their offset in the workspace.
    pub(super) finish: Option<(&'static Kernel, Matrix)>,
    pub(super) workspace: u64,
}

/// The type that the tensor cores multiply.
fn compute_type(a: DType) -> Dtype {
    if a == DType::F16 { Dtype::F16 } else { Dtype::Bf16 }
}

/// Every kernel that a plan for these types can name.
pub(super) fn kernels_for(a: DType, weights: DType, device: &DeviceFacts) -> Result<Vec<&'static Kernel>> {
    let (arch, packed) = (device.arch, weights == DType::Nvfp4);
    let mut kernels = vec![named_kernel!("dual_gemm_finish", arch)];
    let of = |arch: Arch| Kernel::tiled(arch, compute_type(a));
    let pick = |(kernel, family): (&'static Kernel, Family)| match family {
        Family::GemmWgmma(_) | Family::GemmMma(_) if !packed => Some(kernel),
        Family::GemmNvfp4(_) if packed => Some(kernel),
        _ => None,
    };
    kernels.extend(of(arch).filter_map(pick));
    if packed {
        kernels.push(named_kernel!("dual_gemm_stage", arch));
    } else if arch != Arch::Sm80 {
        kernels.push(named_kernel!("dual_gemm_finish", Arch::Sm80));
        kernels.extend(of(Arch::Sm80).filter_map(pick));
    }
    Ok(kernels)
}

struct Search<'a> {
    problem: &'a Problem,
    device: &'a DeviceFacts,
    /// What any launch must move.
    bytes: f32,
    best: Cheapest<(Choice, u32)>,
}

impl Search<'_> {
    /// Prices `choice` with each useful number of splits. `load` lacks what depends on the problem.
    fn offer(&mut self, choice: Choice, load: Load) {
        let (p, device, [rows, columns]) = (self.problem, self.device, choice.tile);
        // Groups are unknown here: on average each leaves half a tile unused.
        let row_tiles = match p.groups {
            Some(groups) => (p.m / rows + groups.count / 2).clamp(groups.count.min(p.m), p.m),
            None => p.batch * p.m.div_ceil(rows),
        };
        let tiles = row_tiles as f32 * p.n.div_ceil(columns) as f32;
        let (steps, slots) = (p.k.div_ceil(choice.step), (device.sm_count * load.resident) as f32);
        let most = if p.groups.is_some() { 1 } else { (p.k / LEAST_SPLIT_K).clamp(1, MOST_SPLITS) };
        let filling = tuning::number("splits").unwrap_or((slots / tiles) as u32).clamp(1, most);
        for splits in
            [1, filling].into_iter().skip(usize::from(filling == 1 || tuning::number("splits").is_some()))
        {
            let partials =
                if splits > 1 { 8.0 * (splits * p.n) as f32 * (p.batch * p.m) as f32 } else { 0.0 };
            let finish =
                if splits > 1 { cost::LAUNCH + 2.0 * cost::memory_cycles(partials, device) } else { 0.0 };
            let load = Load {
                tiles: tiles * splits as f32,
                steps: steps.div_ceil(splits) as f32,
                bytes: self.bytes,
                ..load
            };
            if load.resident > 0 {
                let start = if choice.kernel.arch() == Arch::Sm90a { cost::TMA_START } else { 0.0 };
                self.best.offer(start + load.cycles(device) + finish, (choice, splits));
            }
        }
    }

    /// The rows of a tile that are loaded.
    fn loaded(&self, rows: u32) -> f32 {
        rows.min(self.problem.m) as f32
    }

    fn wgmma(&mut self, kernel: &'static Kernel, tile: WgmmaTile) {
        let (rows, weights) = (tile.rows as f32, 2.0 * tile.columns as f32);
        // Each warpgroup reads its A and all the weights from shared memory, at 128 bytes a cycle.
        let (tensor, shared) = (rows * weights / 32.0, rows / 64.0 * (64.0 + weights));
        let loads = 128.0 * (weights + self.loaded(tile.rows)) / L2_RATE;
        let busy = tensor.max(0.9 * shared).max(loads) + 0.25 * loads;
        let (threads, shared_bytes) = (tile.bounds().threads, tile.shared_bytes());
        let choice =
            Choice { kernel, tile: [tile.rows, tile.columns], threads, shared_bytes, step: abi::STEP };
        self.offer(choice, Load::per_step(1, busy, 300.0, tile.stages() - 1, rows * weights / 16.0 + 400.0));
    }

    fn mma(&mut self, kernel: &'static Kernel, tile: MmaTile) {
        let (threads, shared_bytes) = (tile.bounds().threads, tile.shared_bytes());
        let tensor = (tile.rows * tile.columns) as f32 / 10.0;
        let shared = (threads / 32 * (tile.warp_rows + 2 * tile.warp_columns)) as f32;
        let l2 = 128.0 * (self.loaded(tile.rows) + 2.0 * tile.columns as f32) / L2_RATE;
        let busy = tensor.max(shared).max(l2) + 0.1 * (shared + l2);
        let choice =
            Choice { kernel, tile: [tile.rows, tile.columns], threads, shared_bytes, step: abi::STEP };
        let resident = cost::resident(self.device, threads, 255, shared_bytes);
        self.offer(choice, Load::per_step(resident, busy, busy + 150.0, tile.stages - 1, 3000.0));
    }

    fn nvfp4(&mut self, kernel: &'static Kernel, tile: Nvfp4Tile) {
        /// Cycles that four warps take to load and decode a step.
        const DECODE: f32 = 560.0;
        let tensor = tile.tokens as f32 * if kernel.arch() == Arch::Sm90a { 8.0 } else { 16.0 };
        for warps in (4..=tile.max_warps)
            .step_by(4)
            .filter(|&warps| tuning::allows("warps", warps.min(tile.max_warps)))
        {
            let (threads, shared_bytes, columns) =
                (32 * warps, tile.shared_bytes(warps), warps * Nvfp4Tile::WARP_COLUMNS);
            let l2 =
                (512.0 * self.loaded(tile.tokens) + (warps * Nvfp4Tile::WEIGHT_STAGE_BYTES) as f32) / L2_RATE;
            let busy = ((warps / 4) as f32
                * (tensor.max(DECODE) + 0.5 * tensor.min(DECODE) * (DECODE / tensor).min(1.0)))
            .max(l2)
                + 0.1 * l2;
            let choice =
                Choice { kernel, tile: [tile.tokens, columns], threads, shared_bytes, step: nvfp4::STEP };
            let resident =
                cost::resident(self.device, threads, (2048 / tile.max_warps).min(255), shared_bytes);
            let overhead = 2500.0 + (tile.tokens * columns) as f32 / 4.0;
            self.offer(
                choice,
                Load::per_step(resident, busy, tensor + DECODE, tile.weight_stages - 1, overhead),
            );
        }
    }
}

/// Whether TMA can load the 16-bit operands.
fn suits_tma(p: &Problem) -> bool {
    p.k > 0
        && [p.a, p.weights[0], p.weights[1]].iter().all(|input| input.values.to_abi(p.a_dtype).suits_tma())
}

fn choose(p: &Problem, device: &DeviceFacts) -> Result<(Choice, u32)> {
    let packed = p.weight_dtype == DType::Nvfp4;
    let matrices = p.groups.map_or(p.batch, |groups| groups.count.min(p.m)) as f32;
    let (rows, n, k) = ((p.batch * p.m) as f32, p.n as f32, p.k as f32);
    let bytes = 2.0 * matrices * n * k * if packed { 0.5625 } else { 2.0 } + 2.0 * rows * (n + k);
    let mut search = Search { problem: p, device, bytes, best: Cheapest::new() };
    // With no K there is nothing for TMA to describe, and the other path stores the zeros.
    let arch = if packed && p.k > 0 || !packed && suits_tma(p) { device.arch } else { Arch::Sm80 };
    let of = |arch: Arch| Kernel::tiled(arch, compute_type(p.a_dtype));
    // A few rows only stream the weights, and the kernel without TMA starts sooner.
    let few_rows = p.m <= p.groups.map_or(16, |groups| groups.count.saturating_mul(4));
    let streaming = few_rows
        .then(|| of(Arch::Sm80))
        .into_iter()
        .flatten()
        .filter(|(_, family)| matches!(family, Family::GemmMma(tile) if tile.rows == 16));
    for (kernel, family) in of(arch).chain(streaming).filter(|(kernel, _)| tuning::allows_kernel(kernel)) {
        match family {
            Family::GemmWgmma(tile) if !packed => search.wgmma(kernel, tile),
            Family::GemmMma(tile) if !packed => search.mma(kernel, tile),
            Family::GemmNvfp4(tile) if packed => search.nvfp4(kernel, tile),
            _ => {}
        }
    }
    search.best.take()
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
    let (arch, family, rows) =
        (choice.kernel.arch(), choice.kernel.variant().family, u64::from(p.batch * p.m));
    let persistent = matches!(family, Family::GemmWgmma(_));
    let blocks = if persistent { tiles.min(device.sm_count) } else { tiles };

    let mut workspace = Workspace::default();
    let mut stage = None;
    if matches!(family, Family::GemmNvfp4(_)) && p.k > 0 {
        let units = cost::index(u128::from(rows) * u128::from(schedule.steps), "runs of 256 activations")?;
        stage = Some((
            named_kernel!("dual_gemm_stage", arch),
            workspace.reserve(u64::from(units) * u64::from(2 * nvfp4::STEP)),
        ));
    }
    let mut finish = None;
    if schedule.splits.get() > 1 {
        cost::index(u128::from(rows) * u128::from(p.n), "elements to split")?;
        let row_stride = 8 * u64::from(p.n.next_multiple_of(2));
        let address = workspace.reserve(u64::from(schedule.splits.get()) * rows * row_stride);
        finish = Some((
            named_kernel!("dual_gemm_finish", arch),
            Matrix { address, row_stride, batch_stride: rows * row_stride },
        ));
    }
    Ok(Plan { choice, schedule, blocks, stage, finish, workspace: workspace.bytes })
}
