//! When the streaming main loop is used, and how it is launched.

mod layout;

use std::ops::Range;

use bytemuck::Zeroable;
use ferrofuse_gpu::abi::gemm::{
    FoldedNorm, Output, QuantizedSlot, StreamingLayout, StreamingParams, StreamingTile,
};
use ferrofuse_gpu::abi::swizzle::{PANEL_COLUMNS, PANEL_ROW_BYTES};
use ferrofuse_gpu::abi::{Divisor, Matrix, TensorMap};

use super::choose::{Choice, MainLoop, WeightFormat};
use super::plan::Plan;
use super::problem::{Epilogue, Format, Problem};
use crate::Result;
use crate::ops::tuning;
use crate::runtime::backend::{DeviceFacts, L2Promotion, Launcher, Swizzle, TensorMapSpec};
use crate::runtime::kernel::TypedKernel;

/// A run of columns that never ends.
const ENDLESS: u32 = 1 << 31;
/// The most weights that a CTA has asked for and not received. It has two stages in flight even if they are more.
const DENSE_KIB_IN_FLIGHT: u32 = 64;
const QUANTIZED_KIB_IN_FLIGHT: u32 = 40;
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

    /// The segments in a row of weights. Repacked rows are padded to a whole one.
    fn k_segments(&self) -> u32 {
        self.k.div_ceil(8 * PANEL_ROW_BYTES / self.slots[0].tensor.bits())
    }

    /// The slots as their maps see them.
    fn mapped_slots(&self, plan: &Plan) -> [QuantizedSlot; 2] {
        let step = self.row_step();
        self.quantized_slots(plan).map(|mut slot| {
            slot.matrix.values.row_stride *= u64::from(step);
            QuantizedSlot {
                rows: slot.rows.div_ceil(step),
                scale_row_step: slot.scale_row_step * step,
                ..slot
            }
        })
    }

    fn row_step(&self) -> u32 {
        if self.runs()[0] == 1 { 2 } else { 1 }
    }

    /// The map of a slot's scales, and the addresses that it spans. There is none unless they change along K.
    fn scale_map(
        &self,
        slot: &QuantizedSlot,
        layout: StreamingLayout,
        launcher: &Launcher<'_>,
    ) -> Result<(TensorMap, Range<u64>)> {
        if layout.scale_rows == 0 {
            return Ok((TensorMap::zeroed(), 0..0));
        }
        let (scales, rows) = (slot.matrix.scales, slot.scale_index(slot.rows - 1) + 1);
        let bytes = u64::from(slot.coding.offset(self.k - 1) + slot.coding.step);
        let map = launcher.tensor_map(&TensorMapSpec {
            address: scales.address,
            element_bytes: 2,
            sizes: &[bytes / 2, rows.into(), 1],
            byte_strides: &[scales.row_stride, 0],
            box_sizes: &[layout.scale_row_bytes / 2, layout.scale_rows, 1],
            swizzle: Swizzle::None,
            l2_promotion: L2Promotion::B256,
        })?;
        Ok((TensorMap(map), scales.address..scales.row(0, rows - 1) + bytes))
    }

    pub(super) fn streaming_params(
        &self,
        plan: &Plan,
        layout: StreamingLayout,
        output: Output,
        launcher: &Launcher<'_>,
    ) -> Result<StreamingParams> {
        let (k_panels, k_segments, [output_run, weight_run]) =
            (self.k / PANEL_COLUMNS, self.k_segments(), self.runs());
        // Each pair is a size of the tensor, and that of its box.
        let map = |address: u64, row_stride: u64, rows: [u32; 2], segments: [u32; 2]| {
            let [sizes, box_sizes] = [0, 1].map(|i| [PANEL_COLUMNS, rows[i], segments[i]]);
            launcher.tile_map(address, sizes, &[row_stride, PANEL_ROW_BYTES.into()], box_sizes)
        };
        let (a, slots, panels) = (self.a.matrix(), self.mapped_slots(plan), [k_panels, layout.panels]);
        let [first, second] = slots.map(|slot| {
            let values = slot.matrix.values;
            map(
                values.address,
                values.row_stride,
                [slot.rows, layout.columns()],
                [k_segments, layout.segments],
            )
        });
        let [gate, up] = slots.map(|QuantizedSlot { matrix, rows, .. }| {
            matrix.values.address
                ..matrix.values.row(0, rows - 1) + u64::from(k_segments) * u64::from(PANEL_ROW_BYTES)
        });
        let (gate_scales, up_scales) =
            (self.scale_map(&slots[0], layout, launcher)?, self.scale_map(&slots[1], layout, launcher)?);
        let (tiles, is_resident) = (plan.schedule.column_tiles, layout.resident_slices != 0);
        let steps = (tiles.div_ceil(plan.ctas) * layout.strips).saturating_mul(plan.schedule.k_tiles);
        let norm_addresses = self.norm.map_or(0..0, |norm| norm.addresses(self.k));
        let is_early = tuning::allows("early", 1)
            && launcher.may_read_early(&[gate, up, gate_scales.1, up_scales.1, norm_addresses]);
        let kib =
            if self.slots[0].tensor.bits() == 16 { DENSE_KIB_IN_FLIGHT } else { QUANTIZED_KIB_IN_FLIGHT };
        let in_flight = (1024 * tuning::number("flight").unwrap_or(kib) / (2 * layout.slot_bytes()))
            .max(2)
            .min(layout.stages);
        // A stage that also holds tokens is not complete until they come, so the staged kernel cannot pace early ones.
        let early_stages = if is_resident { layout.stages } else { in_flight };
        let finishing_warps = if is_resident { layout.finisher_warps() } else { layout.consumer_warps() };
        Ok(StreamingParams {
            tokens: map(a.address, a.row_stride, [self.m, layout.token_rows], panels)?,
            weights: [first?, second?],
            norm_weights: self
                .norm
                .map_or(Ok(TensorMap::zeroed()), |norm| map(norm.address, 0, [1; 2], panels))?,
            scales: [gate_scales.0, up_scales.0],
            slots,
            interleaves: self.slots[0].tensor.interleaves().into(),
            in_flight,
            layout,
            norm: self.norm.map_or(FoldedNorm::zeroed(), |norm| FoldedNorm {
                eps: norm.eps,
                inverse_k: (self.k as f32).recip(),
                adds_one: (norm.offset == 1.0).into(),
            }),
            fragments: Divisor::new(layout.fragments),
            tile_columns: Divisor::new(layout.tile_columns()),
            token_step: 32 * finishing_warps / layout.tile_columns(),
            k_segments,
            columns: plan.schedule.columns,
            strips: plan.schedule.columns.div_ceil(layout.columns()),
            output_run: Divisor::new(output_run),
            weight_run: Divisor::new(weight_run),
            early_stages: if is_early { early_stages } else { 0 },
            trigger_step: steps.saturating_sub(TRIGGER_BYTES / (2 * layout.slot_bytes())),
            unused: 0,
            output,
            heads: if let Epilogue::Heads { heads, .. } = self.epilogue { heads } else { Zeroable::zeroed() },
        })
    }
}

/// How the streaming kernel would take the problem, if it can.
pub(super) fn choose(p: &Problem, device: &DeviceFacts) -> Option<Choice> {
    let (Format::Dense(dtype), weights) = (p.a.format, p.slots[0].tensor) else { return None };
    let is_plain = p.batch == 1 && p.groups.is_none() && p.gather.is_none() && !p.batch_invariant;
    // The map of interleaved heads has twice the stride.
    let suits = |matrix: Matrix| Matrix { batch_stride: 2 * matrix.row_stride, ..matrix }.suits_tma();
    let operands_suit = suits(p.a.matrix()) && p.slots.iter().all(|slot| suits(slot.values(0)));
    let norm_suits = p.norm.is_none_or(|norm| {
        let is_foldable = StreamingTile::folds_norm(dtype.computed_as()) && [0.0, 1.0].contains(&norm.offset);
        is_foldable && norm.dtype == dtype && norm.address.is_multiple_of(16)
    });
    let k_step = if weights.repacked { 1 } else { 16 / weights.bits() } * PANEL_COLUMNS;
    if !(is_plain && operands_suit && scales_suit(p) && norm_suits && p.k > 0 && p.k.is_multiple_of(k_step)) {
        return None;
    }
    let (kernel, tile, layout) = (WeightFormat::of(weights.dtype()).streaming().into_iter())
        .flat_map(|kernels| TypedKernel::tiled(kernels, device.arch, dtype.computed_as()))
        .filter(|(kernel, tile)| tile.tokens >= p.m && tuning::allows_kernel(kernel))
        .find_map(|(kernel, tile)| Some((kernel, tile, layout::choose(p, tile, device)?)))?;
    Some(Choice {
        main_loop: MainLoop::Streaming(kernel, layout),
        tile: [tile.tokens, layout.tile_columns()],
        threads: 32 * (layout.consumer_warps() + 1 + layout.finisher_warps()),
        shared_bytes: layout.shared_bytes(tile),
        k_tile: layout.panels * PANEL_COLUMNS,
    })
}

/// Whether the kernel can fetch the weights' scales. Those that change along K come by TMA, and only FP8 has others.
fn scales_suit(p: &Problem) -> bool {
    p.slots.iter().all(|slot| {
        let (matrix, coding) = slot.tensor.with_scales(p.k);
        match slot.tensor.format {
            Format::Dense(_) => true,
            Format::Fp8(scales) if !scales.along_k => true,
            _ => matrix.blocked == 0 && matrix.scales.suits_tma() && coding.k_shift <= 7,
        }
    })
}
