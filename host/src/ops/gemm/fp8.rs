//! FP8 activations times FP8 weights on Hopper's FP8 tensor cores: when they can be used, at what cost, and the
//! kernel's parameters. Every other such call is widened to 16 bits by the dequantising kernels.

use bytemuck::Zeroable;
use ferrofuse_gpu::abi::gemm::Output;
use ferrofuse_gpu::abi::gemm::fp8::{Fp8Params, Fp8Tile, K_TILE, ScaleTable, kernels};
use ferrofuse_gpu::abi::{Matrix, TensorMap};

use super::choose::{Choice, MainLoop};
use super::plan::Plan;
use super::problem::{Format, Fp8Scales, Input, Problem};
use crate::ops::cost::{L2_RATE, Load};
use crate::runtime::backend::{L2Promotion, Launcher, Swizzle, TensorMapSpec};
use crate::runtime::kernel::TypedKernel;
use crate::{Arch, Result};

/// The rows of weights in a block that shares a scale.
const BLOCK_ROWS: u32 = 128;

/// The main loops of `arch`, which has none unless it is Hopper.
pub(super) fn main_loops(arch: Arch) -> impl Iterator<Item = MainLoop> {
    TypedKernel::untyped_tiles(kernels::WGMMA, arch).map(|(kernel, tile)| MainLoop::Fp8(kernel, tile))
}

/// The tiles before the last wave, if cutting that one's in two lets it use more of the `ctas`.
fn whole_tiles(tile: Fp8Tile, tiles: u64, ctas: u32) -> Option<u32> {
    let last_wave = tiles % u64::from(ctas);
    let halves = tile.panels() == 2 && tiles > last_wave && (1..=u64::from(ctas / 2)).contains(&last_wave);
    // The halves' numbers must stay below 2^31.
    (halves && tiles < 1 << 30).then_some((tiles - last_wave) as u32)
}

/// How a tile is launched, and what a K tile of it costs. A has `m` rows and `k` columns, and `tiles` is known unless
/// there are groups.
pub(super) fn price(
    kernel: TypedKernel<Fp8Params>,
    tile: Fp8Tile,
    [m, k]: [u32; 2],
    tiles: Option<u64>,
    sm_count: u32,
) -> (Choice, Load) {
    /// The cycles that a warpgroup adds for each promotion, and for each K tile, beyond those of its MMAs.
    const PROMOTION: f32 = 90.0;
    const K_TILE_START: f32 = 110.0;
    /// A warpgroup takes this much longer if no other's MMAs run under its promotions.
    const ALONE: f32 = 1.2;
    /// What half of a tile takes. It loads all of the tile's A.
    const HALF: f32 = 0.6;
    let (weights, width) = (2.0 * tile.columns as f32, tile.mma_columns() as f32);
    let warpgroup = weights / width * ((2.0 * width).max(64.0 + width) + PROMOTION) + K_TILE_START;
    let loads = K_TILE as f32 * (weights + tile.rows.min(m) as f32) / L2_RATE;
    let busy = (warpgroup * (tile.warpgroups() as f32).max(ALONE)).max(loads);
    let is_halved = tiles.and_then(|tiles| whole_tiles(tile, tiles, sm_count)).is_some();
    let saved = if is_halved { (1.0 - HALF) * busy * k.div_ceil(K_TILE) as f32 } else { 0.0 };
    let choice = Choice {
        main_loop: MainLoop::Fp8(kernel, tile),
        tile: [tile.rows, tile.columns],
        threads: tile.bounds().threads,
        shared_bytes: tile.shared_bytes(),
        k_tile: K_TILE,
    };
    let load = Load::per_step(1, busy, 300.0, tile.stages() - 1, tile.rows as f32 * weights / 16.0 + 400.0);
    (choice, Load { once: -saved, ..load })
}

impl Input {
    fn fp8_scales(&self) -> Option<Fp8Scales> {
        if let Format::Fp8(scales) = self.format { Some(scales) } else { None }
    }
}

impl Fp8Scales {
    /// For an operand of `rows` rows, which are every `row_step`th of the tensor's from `first_row` on.
    fn table(self, rows: u32, first_row: u32, row_step: u32) -> ScaleTable {
        let float = self.dtype.float_type();
        ScaleTable {
            matrix: self.values.to_abi(self.dtype),
            k_tile_stride: if self.along_k { float.bytes() } else { 0 },
            float: float.into(),
            first_row,
            row_step,
            rows_shift: self.rows_shift,
            last_row: rows - 1,
        }
    }
}

impl Problem {
    /// If the FP8 tensor cores of `arch` can take the problem: how long the aligned runs of columns are, up to a block,
    /// whose weights have one scale in the main loop.
    pub(super) fn fp8_scale_columns(&self, arch: Arch) -> Option<u32> {
        let (_, scales) = (self.a.fp8_scales()?, self.slots[0].tensor.fp8_scales()?);
        // An A that does not suit TMA is copied first.
        let suits_tma = self.k > 0 && self.slots.iter().all(|slot| slot.values(0).suits_tma());
        let columns = match (scales.rows_shift, scales.along_k) {
            (_, false) => BLOCK_ROWS,
            (0, true) => 1,
            (_, true) => {
                let edges = self.slots.iter().map(|slot| (BLOCK_ROWS | slot.first_row) / slot.row_step);
                1 << edges.fold(0, |all, edges| all | edges).trailing_zeros()
            }
        };
        let has_tile =
            main_loops(arch).any(|it| matches!(it, MainLoop::Fp8(_, tile) if tile.scale_columns <= columns));
        (suits_tma && self.gather.is_none() && has_tile).then_some(columns)
    }

    pub(super) fn fp8_params(
        &self,
        plan: &Plan,
        tile: Fp8Tile,
        output: Output,
        launcher: &Launcher<'_>,
    ) -> Result<Fp8Params> {
        let map = |matrix: Matrix, [rows, batches]: [u32; 2], box_rows: u32| {
            let spec = TensorMapSpec {
                address: matrix.address,
                element_bytes: 1,
                sizes: &[self.k, rows, batches].map(u64::from),
                byte_strides: &[matrix.row_stride, matrix.batch_stride],
                box_sizes: &[K_TILE, box_rows, 1],
                swizzle: Swizzle::B128,
                l2_promotion: L2Promotion::B256,
            };
            launcher.tensor_map(&spec).map(TensorMap)
        };
        let scales = |input: &Input| input.fp8_scales().expect("the planner has checked the formats");
        let (slots, a_rows) = (self.dense_slots(plan), tile.rows.min(self.m));
        let [first, second] =
            slots.map(|slot| map(slot.matrix, [slot.rows, plan.schedule.batches], tile.panel_columns()));
        let c = self.store_map(plan, &output, launcher)?;
        let is_plain = self.groups.is_none() && plan.finish.is_none();
        let tiles = is_plain.then(|| u64::from(self.batch) * u64::from(plan.schedule.batch_tiles.get()));
        Ok(Fp8Params {
            a: map(self.a.matrix(), [self.m, self.batch], a_rows)?,
            weights: [first?, second?],
            c: c.unwrap_or(TensorMap::zeroed()),
            output,
            schedule: plan.schedule,
            a_scales: scales(&self.a).table(self.m, 0, 1),
            weight_scales: [0, 1].map(|i| {
                let (slot, rows) = (&self.slots[i], slots[i].rows);
                scales(&slot.tensor).table(
                    rows,
                    slot.first_row + (self.n - rows) * slot.row_step,
                    slot.row_step,
                )
            }),
            scales_by_column: (scales(&self.slots[0].tensor).rows_shift == 0).into(),
            store_by_tma: c.is_some().into(),
            a_rows,
            whole_tiles: tiles.and_then(|tiles| whole_tiles(tile, tiles, plan.ctas)).unwrap_or(u32::MAX),
        })
    }
}
