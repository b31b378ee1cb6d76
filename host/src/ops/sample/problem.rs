//! The checked facts of sampling, and its two launches.

use std::f64::consts::LOG2_E;

use ferrofuse_gpu::abi::Divisor;
use ferrofuse_gpu::abi::layer::{kernels, sampling as abi};

use crate::ops::{cost, operation};
use crate::runtime::backend::{DeviceFacts, LaunchConfig, Launcher};
use crate::runtime::kernel::TypedKernel;
use crate::runtime::memory::Matrices;
use crate::{DType, Result};

/// A draw may read the whole row several times, so it has more warps than the tiles alone would need.
const THREADS_PER_TILE_IN_A_DRAW: u32 = 4;

/// The choice of a token from each of at least one row of at least one logit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Problem {
    /// `F16`, `Bf16` or `F32`.
    pub dtype: DType,
    pub logits: Matrices,
    pub batch: u32,
    pub vocabulary: u32,
    /// An index for each row, and so are the counters.
    pub tokens: u64,
    /// Finite and positive. Without it the choice is greedy.
    pub temperature: Option<f32>,
    /// At least 1, and below the size of the vocabulary.
    pub top_k: Option<u32>,
    /// At least 0, and below 1.
    pub top_p: Option<f32>,
    pub seed: u64,
    pub counters: Option<u64>,
    pub status: Option<u64>,
}

pub(crate) struct Plan {
    kernels: [TypedKernel<abi::Params>; 2],
    runs_per_tile: u32,
    tiles_per_row: u32,
    /// Those of all rows.
    tiles: u32,
}

impl Problem {
    pub fn kernels(device: &DeviceFacts) -> [TypedKernel<abi::Params>; 2] {
        [kernels::SAMPLE_MAXIMA, kernels::SAMPLE_CHOOSE].map(|kernel| TypedKernel::plain(kernel, device.arch))
    }

    /// A token that is less likely than `(1 - p) / 2V` of the most likely one cannot pass top-p, since all such tokens
    /// together hold less than `1 - p`. This is that ratio as a difference of logits. The 2 is a margin for rounding.
    fn top_p_reach(&self) -> Option<f32> {
        let ratio = (1.0 - f64::from(self.top_p?)) / (2.0 * f64::from(self.vocabulary));
        Some((-f64::from(self.temperature?) * ratio.ln()) as f32)
    }
}

impl operation::Problem for Problem {
    type Plan = Plan;

    fn plan(&self, device: &DeviceFacts) -> Result<Plan> {
        let runs_per_tile = self.vocabulary.div_ceil(abi::RUN * abi::MAX_TILES);
        let tiles_per_row = self.vocabulary.div_ceil(abi::RUN * runs_per_tile);
        let tiles = cost::index(u128::from(self.batch) * u128::from(tiles_per_row), "tiles of logits")?;
        Ok(Plan { kernels: Self::kernels(device), runs_per_tile, tiles_per_row, tiles })
    }

    fn summary(plan: &Plan) -> crate::Plan {
        let kernels = plan.kernels.map(|kernel| Some(kernel.untyped()));
        crate::Plan {
            main: kernels[0],
            workspace: plan.tiles as usize * abi::MAXIMUM_BYTES as usize,
            ..crate::Plan::launching(kernels)
        }
    }

    unsafe fn launch(&self, plan: &Plan, workspace: u64, launcher: &Launcher<'_>) -> Result<()> {
        let params = abi::Params {
            logits: self.logits.to_abi(self.dtype),
            maxima: workspace,
            tokens: self.tokens,
            counters: self.counters.unwrap_or(0),
            status: self.status.unwrap_or(0),
            seed: self.seed,
            top_p: self.top_p.map_or(u64::MAX, |p| (f64::from(p) * 2f64.powi(64)) as u64),
            tiles: Divisor::new(plan.tiles_per_row),
            runs_per_tile: plan.runs_per_tile,
            batch: self.batch,
            vocabulary: self.vocabulary,
            float: self.dtype.float_type().into(),
            top_k: self.top_k.unwrap_or(0),
            scale_log2: self.temperature.map_or(0.0, |temperature| (LOG2_E / f64::from(temperature)) as f32),
            top_mass: ((1u64 << 62) / u64::from(self.vocabulary.next_power_of_two())) as f32,
            top_p_reach: self.top_p_reach().unwrap_or(f32::INFINITY),
            unused: 0,
        };
        let threads_per_tile = if self.temperature.is_some() { THREADS_PER_TILE_IN_A_DRAW } else { 1 };
        let threads = (plan.tiles_per_row * threads_per_tile).next_power_of_two().clamp(32, abi::MAX_TILES);
        let [maxima, choose] = plan.kernels;
        let first = LaunchConfig::new(plan.tiles.div_ceil(abi::MAXIMA_THREADS / 32), abi::MAXIMA_THREADS, 0);
        let second = LaunchConfig::new(self.batch, threads, abi::SHARED_BYTES);
        // SAFETY: the parameters describe the caller's memory, and the workspace has a maximum for each tile. The second
        // kernel waits for the first before it reads them.
        unsafe {
            launcher.launch(maxima, &first, &params)?;
            launcher.launch(choose, &second, &params)
        }
    }
}
