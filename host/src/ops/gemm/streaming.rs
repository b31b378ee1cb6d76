//! When the streaming main loop is used, and how it is launched.

use bytemuck::Zeroable;
use ferrofuse_gpu::abi::gemm::{
    FoldedNorm, Output, StreamingLayout, StreamingParams, StreamingTile, streaming::kernels,
};
use ferrofuse_gpu::abi::swizzle::{PANEL_COLUMNS, PANEL_ROW_BYTES};
use ferrofuse_gpu::abi::{Divisor, Matrix, TensorMap, ring_bytes};

use super::choose::{Choice, MainLoop};
use super::plan::Plan;
use super::problem::{Epilogue, Format, Problem};
use crate::Result;
use crate::ops::tuning;
use crate::runtime::backend::{DeviceFacts, Launcher};
use crate::runtime::kernel::TypedKernel;

/// A run of columns that never ends.
const ENDLESS: u32 = 1 << 31;
/// A stage is made smaller until the ring has this many.
const LEAST_STAGES: u32 = 5;
/// The most fragments in a tile. A stage can then have two panels, so that TMA reads 256 bytes of each row.
const MOST_FRAGMENTS: u32 = StreamingTile::MAX_WARPS / 2;
/// A CTA lets the next launch start when it has this many bytes of weights left to ask for. Any sooner, and that
/// launch's prefetches on idle SMs would compete with them.
const TRIGGER_BYTES: u32 = 64 * 1024;

impl Problem {
    /// Whether the streaming kernel can take the problem, norm and all, in one launch.
    pub fn streams(&self, device: &DeviceFacts) -> bool {
        choose(self, device).is_some()
    }

    /// The runs in which the slots alternate among the columns of C, and among the rows of the weights' maps. Where
    /// single rows alternate, each map steps over the other slot's.
    fn runs(&self) -> [u32; 2] {
        match self.epilogue {
            Epilogue::Heads { distance: 1, .. } => [1, ENDLESS],
            Epilogue::Heads { distance, .. } => [distance; 2],
            Epilogue::Gated { .. } | Epilogue::Linear { .. } => [ENDLESS; 2],
        }
    }

    pub(super) fn streaming_params(
        &self,
        plan: &Plan,
        layout: StreamingLayout,
        output: Output,
        launcher: &Launcher<'_>,
    ) -> Result<StreamingParams> {
        let (k_panels, [output_run, weight_run]) = (self.k / PANEL_COLUMNS, self.runs());
        let map = |address: u64, row_stride: u64, [rows, box_rows]: [u32; 2]| {
            let (sizes, strides) = ([PANEL_COLUMNS, rows, k_panels], [row_stride, PANEL_ROW_BYTES.into()]);
            launcher.tile_map(address, sizes, &strides, [PANEL_COLUMNS, box_rows, layout.panels])
        };
        let (a, slots, step) = (self.a.matrix(), self.dense_slots(plan), if output_run == 1 { 2 } else { 1 });
        let [first, second] = slots.map(|slot| {
            let rows = [slot.rows.div_ceil(step), layout.columns()];
            map(slot.matrix.address, slot.matrix.row_stride * u64::from(step), rows)
        });
        let addresses =
            slots.map(|slot| slot.matrix.address..slot.matrix.row(0, slot.rows - 1) + 2 * u64::from(self.k));
        let tiles = plan.schedule.column_tiles;
        let steps = tiles.div_ceil(plan.ctas).saturating_mul(plan.schedule.k_tiles);
        let norm_addresses = self.norm.map_or(0..0, |norm| norm.addresses(self.k));
        let [gate, up] = addresses;
        let is_early = tuning::allows("early", 1) && launcher.may_read_early(&[gate, up, norm_addresses]);
        Ok(StreamingParams {
            a: map(a.address, a.row_stride, [self.m; 2])?,
            weights: [first?, second?],
            norm_weights: self.norm.map_or(Ok(TensorMap::zeroed()), |norm| map(norm.address, 0, [1; 2]))?,
            layout,
            norm: self.norm.map_or(FoldedNorm::zeroed(), |norm| FoldedNorm {
                eps: norm.eps,
                inverse_k: (self.k as f32).recip(),
                adds_one: (norm.offset == 1.0).into(),
            }),
            fragments: Divisor::new(layout.fragments),
            k_panels,
            columns: plan.schedule.columns,
            tiles,
            output_run: Divisor::new(output_run),
            weight_run: Divisor::new(weight_run),
            early_stages: if is_early { layout.stages } else { 0 },
            trigger_step: steps.saturating_sub(TRIGGER_BYTES / (2 * layout.slot_bytes())),
            output,
            heads: if let Epilogue::Heads { heads, .. } = self.epilogue { heads } else { Zeroable::zeroed() },
        })
    }
}

/// How the streaming kernel would take the problem, if it can.
pub(super) fn choose(p: &Problem, device: &DeviceFacts) -> Option<Choice> {
    let Format::Dense(dtype) = p.slots[0].tensor.format else { return None };
    let (kernel, tile) = TypedKernel::tiled(kernels::STREAMING, device.arch, dtype.computed_as())
        .find(|(kernel, tile)| tile.tokens >= p.m && tuning::allows_kernel(kernel))?;
    let is_plain = p.batch == 1 && p.groups.is_none() && !p.batch_invariant;
    // The map of interleaved heads has twice the stride.
    let suits = |matrix: Matrix| Matrix { batch_stride: 2 * matrix.row_stride, ..matrix }.suits_tma();
    let operands_suit = suits(p.a.matrix()) && p.slots.iter().all(|slot| suits(slot.values(0)));
    let norm_suits = p.norm.is_none_or(|norm| {
        let is_foldable = StreamingTile::folds_norm(dtype.computed_as()) && [0.0, 1.0].contains(&norm.offset);
        is_foldable && norm.dtype == dtype && norm.address.is_multiple_of(16)
    });
    if !(is_plain && operands_suit && norm_suits && p.k > 0 && p.k.is_multiple_of(PANEL_COLUMNS)) {
        return None;
    }
    let layout = layout(p, tile, fragments(p, device)?);
    Some(Choice {
        main_loop: MainLoop::Streaming(kernel, layout),
        tile: [tile.tokens, layout.columns()],
        threads: 32 * (layout.consumer_warps() + 1),
        shared_bytes: layout.shared_bytes(tile),
        k_tile: layout.panels * PANEL_COLUMNS,
    })
}

/// The fragments in a tile. Each tile reads all of A, so the best width is the one for which an SM loads the fewest rows.
fn fragments(p: &Problem, device: &DeviceFacts) -> Option<u32> {
    /// What the end of a tile costs, in rows.
    const EPILOGUE: u32 = 2;
    let rows_per_sm = |fragments: u32| {
        let waves = p.least_columns().div_ceil(8 * fragments).div_ceil(device.sm_count);
        u64::from(waves) * u64::from(16 * fragments + p.m + EPILOGUE)
    };
    let weight_run = p.runs()[1];
    (1..=MOST_FRAGMENTS)
        .filter(|&fragments| tuning::allows("fragments", fragments))
        .filter(|fragments| weight_run == ENDLESS || weight_run.is_multiple_of(8 * fragments))
        .min_by_key(|&fragments| rows_per_sm(fragments))
}

/// The layout with the most panels, and so the most warps, that still leaves a deep ring and pads K only a little.
fn layout(p: &Problem, tile: StreamingTile, fragments: u32) -> StreamingLayout {
    let with_panels = |panels: u32| {
        let layout =
            StreamingLayout { tokens: p.m, fragments, panels, stages: 0, has_norm: p.norm.is_some().into() };
        let room = tile.shared_bytes() - layout.partial_bytes(tile);
        StreamingLayout { stages: room / (layout.stage_bytes() + ring_bytes(1)), ..layout }
    };
    let k_panels = p.k / PANEL_COLUMNS;
    (2..=(StreamingTile::MAX_WARPS / fragments).min(StreamingTile::MAX_PANELS))
        .rev()
        .filter(|&panels| k_panels.next_multiple_of(panels) - k_panels <= k_panels / 16)
        .map(with_panels)
        .find(|layout| layout.stages >= tuning::number("stages").unwrap_or(LEAST_STAGES))
        .unwrap_or(with_panels(1))
}
