//! Chooses main loop, tile and splits: every variant is priced by the cost model, and the cheapest wins.

use std::cell::RefCell;

use ferrofuse_gpu::abi::gemm::fp8::{Fp8Params, Fp8Tile};
use ferrofuse_gpu::abi::gemm::{
    self as abi, Consumers, DequantizingParams, DequantizingTile, MmaParams, MmaTile, StreamingLayout,
    StreamingParams, StreamingTile, WgmmaParams, WgmmaTile, kernels,
};
use ferrofuse_gpu::abi::table::Tiled;
use ferrofuse_gpu::abi::{Dtype, MOST_CLUSTER_BLOCKS};

use super::problem::Problem;
use super::{fp8, swapped};
use crate::ops::cost::{self, Cheapest, L2_RATE, Load};
use crate::ops::memo::Memo;
use crate::ops::tuning;
use crate::runtime::device::DeviceFacts;
use crate::runtime::kernel::TypedKernel;
use crate::{Arch, DType, Kernel, Result};

/// Splits of K are at least this long, and at most this many.
const LEAST_SPLIT_K: u32 = 512;
const MOST_SPLITS: u32 = 16;

/// What decides which main loops can take the weights.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum WeightFormat {
    Dense,
    Fp8,
    Nvfp4,
    Mxfp4,
    Int4,
}

impl WeightFormat {
    /// The format of weights whose type has been checked.
    pub fn of(dtype: DType) -> Self {
        match dtype {
            DType::F16 | DType::Bf16 => Self::Dense,
            DType::Fp8 => Self::Fp8,
            DType::Nvfp4 => Self::Nvfp4,
            DType::Mxfp4 => Self::Mxfp4,
            DType::Int4 => Self::Int4,
            DType::F32 | DType::I32 | DType::U32 | DType::U8 => unreachable!("no weights are {dtype}"),
        }
    }

    fn bytes_per_weight(self) -> f32 {
        match self {
            Self::Dense => 2.0,
            Self::Fp8 => 1.0,
            Self::Nvfp4 | Self::Mxfp4 | Self::Int4 => 0.5625,
        }
    }

    /// Its dequantising kernels, on wgmma and on `mma.sync`.
    fn dequantizing(self) -> Option<[Tiled<DequantizingParams, DequantizingTile>; 2]> {
        use abi::dequantizing::kernels::*;
        match self {
            Self::Dense => None,
            Self::Fp8 => Some([FP8_WGMMA, FP8_MMA]),
            Self::Nvfp4 => Some([NVFP4_WGMMA, NVFP4_MMA]),
            Self::Mxfp4 => Some([MXFP4_WGMMA, MXFP4_MMA]),
            Self::Int4 => Some([INT4_WGMMA, INT4_MMA]),
        }
    }

    /// Its streaming kernels: with A resident, and with A staged.
    pub fn streaming(self) -> [Tiled<StreamingParams, StreamingTile>; 2] {
        use abi::streaming::kernels::*;
        match self {
            Self::Dense => [DENSE_RESIDENT, DENSE],
            Self::Fp8 => [FP8_RESIDENT, FP8],
            Self::Nvfp4 => [NVFP4_RESIDENT, NVFP4],
            Self::Mxfp4 => [MXFP4_RESIDENT, MXFP4],
            Self::Int4 => [INT4_RESIDENT, INT4],
        }
    }
}

/// A kernel that multiplies, with its tile.
#[derive(Clone, Copy)]
pub(super) enum MainLoop {
    Wgmma(TypedKernel<WgmmaParams>, WgmmaTile),
    Fp8(TypedKernel<Fp8Params>, Fp8Tile),
    Mma(TypedKernel<MmaParams>, MmaTile),
    Streaming(TypedKernel<StreamingParams>, StreamingLayout),
    Dequantizing(TypedKernel<DequantizingParams>, DequantizingTile),
}

impl MainLoop {
    /// The tiled ones of `arch` that multiply by weights of `format`, in `dtype`.
    pub fn all(arch: Arch, dtype: Dtype, format: WeightFormat) -> impl Iterator<Item = Self> {
        let wgmma = TypedKernel::tiled(kernels::WGMMA, arch, dtype)
            .chain(TypedKernel::tiled(kernels::SWAPPED, arch, dtype))
            .map(|(kernel, tile)| Self::Wgmma(kernel, tile));
        let mma = TypedKernel::tiled(kernels::MMA, arch, dtype).map(|(kernel, tile)| Self::Mma(kernel, tile));
        let dequantizing = format
            .dequantizing()
            .into_iter()
            .flatten()
            .flat_map(move |tiled| TypedKernel::tiled(tiled, arch, dtype))
            .map(|(kernel, tile)| Self::Dequantizing(kernel, tile));
        let dense = wgmma.chain(mma).filter(move |_| format == WeightFormat::Dense);
        dense.chain(dequantizing)
    }

    pub fn kernel(self) -> &'static Kernel {
        match self {
            Self::Wgmma(kernel, _) => kernel.untyped(),
            Self::Fp8(kernel, _) => kernel.untyped(),
            Self::Mma(kernel, _) => kernel.untyped(),
            Self::Streaming(kernel, _) => kernel.untyped(),
            Self::Dequantizing(kernel, _) => kernel.untyped(),
        }
    }
}

/// A kernel, and one way to launch it.
#[derive(Clone, Copy)]
pub(super) struct Choice {
    pub main_loop: MainLoop,
    /// A CTA's rows, and its columns, each for both slots.
    pub tile: [u32; 2],
    pub threads: u32,
    pub shared_bytes: u32,
    /// Elements of K in a K tile.
    pub k_tile: u32,
}

impl Choice {
    pub fn is_swapped(&self) -> bool {
        matches!(self.main_loop, MainLoop::Wgmma(_, tile) if tile.consumers == Consumers::Swapped)
    }

    /// Whether the splits of K are the CTAs of a cluster, which add them up without another launch.
    pub fn clustered(&self) -> bool {
        matches!(self.main_loop, MainLoop::Dequantizing(kernel, _) if kernel.arch() == Arch::Sm90a)
    }
}

/// All that the choice depends on.
#[derive(Clone, Copy, PartialEq)]
struct Shape {
    m: u32,
    /// Each for both slots.
    columns: u32,
    k: u32,
    batch: u32,
    groups: Option<u32>,
    dtype: Dtype,
    format: WeightFormat,
    /// Present if the FP8 tensor cores can take the operands.
    fp8_scale_columns: Option<u32>,
    /// Whether the kernel with swapped operands can take the call.
    may_swap: bool,
    is_gated: bool,
    /// Whether A is gathered, with enough rows in a group that the single warpgroup of a 64-row tile is measurably slower.
    gathers_many_rows: bool,
    batch_invariant: bool,
    /// The newest kernels that can take the operands.
    arch: Arch,
    device: DeviceFacts,
}

/// The tiled main loop for a problem whose A needs no norm, and its splits.
pub(super) fn choose(p: &Problem, device: &DeviceFacts) -> Result<(Choice, u32)> {
    thread_local!(static CHOSEN: RefCell<Memo<Shape, (Choice, u32)>> = const { Memo::new() });
    let format = WeightFormat::of(p.slots[0].tensor.dtype());
    let suits_tma = || p.a.matrix().suits_tma() && p.slots.iter().all(|slot| slot.values(0).suits_tma());
    // With no K there is nothing for TMA to describe, and the other kernels only run the epilogue. They also apply the
    // scales of an FP8 A.
    let suits_hopper = p.k > 0 && p.a.dtype() != DType::Fp8 && (format != WeightFormat::Dense || suits_tma());
    let arch = if suits_hopper { device.arch } else { Arch::Sm80 };
    let shape = Shape {
        m: p.m,
        columns: p.least_columns(),
        k: p.k,
        batch: p.batch,
        groups: p.groups.map(|groups| groups.count),
        dtype: p.a.dtype().computed_as(),
        format,
        fp8_scale_columns: p.fp8_scale_columns(device.arch),
        may_swap: p.may_swap(),
        is_gated: p.is_gated(),
        gathers_many_rows: p.gather.is_some() && p.groups.is_some_and(|groups| p.m / groups.count >= 48),
        batch_invariant: p.batch_invariant,
        arch,
        device: *device,
    };
    Memo::recall(&CHOSEN, shape, cheapest)
}

fn cheapest(p: &Shape) -> Result<(Choice, u32)> {
    let matrices = p.groups.map_or(p.batch, |groups| groups.min(p.m)) as f32;
    let (rows, n, k) = ((p.batch * p.m) as f32, p.columns as f32, p.k as f32);
    let bytes = 2.0 * matrices * n * k * p.format.bytes_per_weight() + 2.0 * rows * (n + k);
    let mut search = Search { shape: p, bytes, best: Cheapest::new() };
    let of = |arch: Arch| {
        let widening = MainLoop::all(arch, p.dtype, p.format).filter(|_| p.fp8_scale_columns.is_none());
        widening.chain(fp8::main_loops(p.device.arch).filter(|_| p.fp8_scale_columns.is_some()))
    };
    // With few rows the time is that of reading the weights, and the kernel without TMA starts sooner.
    let few_rows = !p.batch_invariant && p.m <= p.groups.map_or(16, |groups| groups.saturating_mul(4));
    let without_tma = few_rows
        .then(|| of(Arch::Sm80))
        .into_iter()
        .flatten()
        .filter(|main_loop| matches!(main_loop, MainLoop::Mma(_, tile) if tile.rows == 16));
    for main_loop in
        of(p.arch).chain(without_tma).filter(|main_loop| tuning::allows_kernel(main_loop.kernel()))
    {
        match main_loop {
            MainLoop::Wgmma(_, tile) if p.gathers_many_rows && tile.rows == 64 => {}
            MainLoop::Wgmma(_, tile) if !(p.is_gated || tile.has_linear_epilogue()) => {}
            MainLoop::Wgmma(kernel, tile) if tile.consumers == Consumers::Swapped => {
                search.swapped(kernel, tile)
            }
            MainLoop::Wgmma(kernel, tile) => search.wgmma(kernel, tile),
            MainLoop::Fp8(_, tile) if Some(tile.scale_columns) > p.fp8_scale_columns => {}
            MainLoop::Fp8(kernel, tile) => {
                let row_tiles = u64::from(p.batch * p.m.div_ceil(tile.rows));
                let tiles =
                    p.groups.is_none().then(|| row_tiles * u64::from(p.columns.div_ceil(tile.columns)));
                let (choice, load) = fp8::price(kernel, tile, [p.m, p.k], tiles, p.device.sm_count);
                search.offer(choice, load);
            }
            MainLoop::Mma(kernel, tile) => search.mma(kernel, tile),
            MainLoop::Dequantizing(kernel, tile) => search.dequantizing(kernel, tile),
            // It is not among them, and has a rule of its own.
            MainLoop::Streaming(..) => {}
        }
    }
    search.best.take()
}

struct Search<'a> {
    shape: &'a Shape,
    /// What any launch must move.
    bytes: f32,
    best: Cheapest<(Choice, u32)>,
}

impl Search<'_> {
    /// Prices `choice` with each useful number of splits. `load` lacks what depends on the problem.
    fn offer(&mut self, choice: Choice, load: Load) {
        let (p, device, [rows, columns]) = (self.shape, &self.shape.device, choice.tile);
        // Groups are unknown here: on average each leaves half a tile unused.
        let row_tiles = match p.groups {
            Some(groups) => (p.m / rows + groups / 2).clamp(groups.min(p.m), p.m),
            None => p.batch * p.m.div_ceil(rows),
        };
        let tiles = row_tiles as f32 * p.columns.div_ceil(columns) as f32;
        let (k_tiles, slots) = (p.k.div_ceil(choice.k_tile), (device.sm_count * load.resident) as f32);
        let most = if p.groups.is_some() || p.batch_invariant || choice.is_swapped() {
            1
        } else {
            (p.k / LEAST_SPLIT_K).clamp(1, MOST_SPLITS)
        };
        let (fitting, most) = if choice.clustered() {
            (cost::cluster_blocks(device, load.resident, tiles), most.min(MOST_CLUSTER_BLOCKS))
        } else {
            ((slots / tiles) as u32, most)
        };
        let filling = tuning::number("splits").unwrap_or(fitting).clamp(1, most);
        for splits in
            [1, filling].into_iter().skip(usize::from(filling == 1 || tuning::number("splits").is_some()))
        {
            let finish = match splits {
                1 => 0.0,
                _ if choice.clustered() => cost::EXCHANGE + (rows * columns) as f32 / 2.5,
                _ => {
                    let partials = 8.0 * (splits * p.columns) as f32 * (p.batch * p.m) as f32;
                    cost::LAUNCH + 2.0 * cost::memory_cycles(partials, device)
                }
            };
            let load = Load {
                tiles: tiles * splits as f32,
                steps: k_tiles.div_ceil(splits) as f32,
                bytes: self.bytes,
                ..load
            };
            if load.resident > 0 {
                let start =
                    if choice.main_loop.kernel().arch() == Arch::Sm90a { cost::TMA_START } else { 0.0 };
                self.best.offer(start + load.cycles(device) + finish, (choice, splits));
            }
        }
    }

    /// The rows of a tile that are loaded.
    fn loaded(&self, rows: u32) -> f32 {
        rows.min(self.shape.m) as f32
    }

    fn wgmma(&mut self, kernel: TypedKernel<WgmmaParams>, tile: WgmmaTile) {
        let (rows, weights) = (tile.rows as f32, 2.0 * tile.columns as f32);
        // Each warpgroup reads its A and all the weights from shared memory, at 128 bytes a cycle.
        let (tensor, shared) = (rows * weights / 32.0, rows / 64.0 * (64.0 + weights));
        let loads = 128.0 * (weights + self.loaded(tile.rows)) / L2_RATE;
        let busy = tensor.max(0.9 * shared).max(loads) + 0.25 * loads;
        let (threads, shared_bytes) = (tile.bounds().threads, tile.shared_bytes());
        let choice = Choice {
            main_loop: MainLoop::Wgmma(kernel, tile),
            tile: [tile.rows, tile.columns],
            threads,
            shared_bytes,
            k_tile: abi::K_TILE,
        };
        let epilogue = rows * weights / 16.0 + 400.0;
        let load = Load::per_step(1, busy, 300.0, tile.stages() - 1, epilogue);
        if tile.consumers == Consumers::Cooperative {
            self.offer(choice, load);
        } else if self.shape.m >= tile.rows && self.shape.groups.is_none() {
            // One consumer's epilogue takes nearly twice as long. It shows after the last tile, and where K is short.
            let exposed = (1.8 * epilogue - busy * self.shape.k.div_ceil(abi::K_TILE) as f32).max(0.0) / 2.0;
            self.offer(choice, Load { overhead: exposed, once: 1.3 * epilogue, ..load });
        }
    }

    fn swapped(&mut self, kernel: TypedKernel<WgmmaParams>, tile: WgmmaTile) {
        let p = self.shape;
        let column_tiles = p.batch as f32 * p.columns.div_ceil(tile.columns) as f32;
        for (rows, load) in
            swapped::heights(tile, p.m, column_tiles, p.device.sm_count).filter(|_| p.may_swap)
        {
            let choice = Choice {
                main_loop: MainLoop::Wgmma(kernel, tile),
                tile: [rows, tile.columns],
                threads: tile.bounds().threads,
                shared_bytes: tile.shared_bytes(),
                k_tile: abi::K_TILE,
            };
            self.offer(choice, load);
        }
    }

    fn mma(&mut self, kernel: TypedKernel<MmaParams>, tile: MmaTile) {
        let (threads, shared_bytes) = (tile.bounds().threads, tile.shared_bytes());
        let tensor = (tile.rows * tile.columns) as f32 / 10.0;
        let shared = (threads / 32 * (tile.warp_rows + 2 * tile.warp_columns)) as f32;
        let l2 = 128.0 * (self.loaded(tile.rows) + 2.0 * tile.columns as f32) / L2_RATE;
        let busy = tensor.max(shared).max(l2) + 0.1 * (shared + l2);
        let choice = Choice {
            main_loop: MainLoop::Mma(kernel, tile),
            tile: [tile.rows, tile.columns],
            threads,
            shared_bytes,
            k_tile: abi::K_TILE,
        };
        let resident = cost::resident(&self.shape.device, threads, 255, shared_bytes);
        self.offer(choice, Load::per_step(resident, busy, busy + 150.0, tile.stages - 1, 3000.0));
    }

    fn dequantizing(&mut self, kernel: TypedKernel<DequantizingParams>, tile: DequantizingTile) {
        /// Cycles that four warps take to load and decode a K tile.
        const DECODE: f32 = 560.0;
        // On Hopper the staged A is padded to whole tiles.
        let (tensor, tokens) = match kernel.arch() {
            Arch::Sm90a => (8.0 * tile.tokens as f32, tile.tokens as f32),
            _ => (16.0 * tile.tokens as f32, self.loaded(tile.tokens)),
        };
        for warps in (4..=tile.max_warps).step_by(4).filter(|&warps| tuning::allows("warps", warps)) {
            let (threads, shared_bytes, columns) =
                (tile.threads(warps), tile.shared_bytes_for(warps), warps * DequantizingTile::WARP_COLUMNS);
            let l2 = (512.0 * tokens + (warps * tile.weight_stage_bytes()) as f32) / L2_RATE;
            let busy = ((warps / 4) as f32
                * (tensor.max(DECODE) + 0.5 * tensor.min(DECODE) * (DECODE / tensor).min(1.0)))
            .max(l2)
                + 0.1 * l2;
            let choice = Choice {
                main_loop: MainLoop::Dequantizing(kernel, tile),
                tile: [tile.tokens, columns],
                threads,
                shared_bytes,
                k_tile: DequantizingTile::K_TILE,
            };
            let resident = cost::resident(
                &self.shape.device,
                threads,
                (65_536 / tile.bounds().threads).min(255),
                shared_bytes,
            );
            let overhead = 2500.0 + (tile.tokens * columns) as f32 / 4.0;
            self.offer(
                choice,
                Load::per_step(resident, busy, tensor + DECODE, tile.weight_stages - 1, overhead),
            );
        }
    }
}
