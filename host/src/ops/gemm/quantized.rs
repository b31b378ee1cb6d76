//! Describes quantised operands, and their scales, as the kernels take them.

use bytemuck::Zeroable;
use ferrofuse_gpu::abi::gemm::{QuantizedSlot, ScaleCoding};
use ferrofuse_gpu::abi::nvfp4::Nvfp4Matrix;

use super::plan::Plan;
use super::problem::{Format, Input, Problem};
use crate::DType;
use crate::runtime::memory::Matrices;

impl Input {
    /// The values and scales, `k` to a row, and how to find a value's scale. A 16-bit operand has no scales.
    pub(super) fn with_scales(&self, k: u32) -> (Nvfp4Matrix, ScaleCoding) {
        let plain = Nvfp4Matrix { values: self.matrix(), ..Nvfp4Matrix::zeroed() };
        let with = |scales: Matrices, dtype: DType| Nvfp4Matrix { scales: scales.to_abi(dtype), ..plain };
        let for_64 = |step: u32| ScaleCoding { k_shift: 6, step, ..ScaleCoding::zeroed() };
        match self.format {
            Format::Dense(_) => (plain, ScaleCoding::zeroed()),
            Format::Nvfp4(scales) => {
                let matrix = scales.to_abi(self.values, k);
                (matrix, for_64(matrix.scale_offset(4) as u32))
            }
            Format::Mxfp4(scales) => (with(scales, DType::U8), for_64(2)),
            Format::Fp8(scales) => {
                let (float, rows_shift) = (scales.dtype.float_type(), scales.rows_shift);
                let k_shift = if scales.along_k { 7 } else { ScaleCoding::CONSTANT };
                let coding = ScaleCoding { rows_shift, k_shift, step: float.bytes(), float: float.into() };
                (with(scales.values, scales.dtype), coding)
            }
            Format::Int4(scales) => {
                let stored = if self.repacked { DType::U32 } else { scales.dtype };
                let k_shift = if [32, 64, 128].contains(&scales.group) {
                    scales.group.ilog2()
                } else {
                    ScaleCoding::CONSTANT
                };
                let (step, float) = (stored.bytes() as u32, scales.dtype.float_type().into());
                (with(scales.values, stored), ScaleCoding { rows_shift: 0, k_shift, step, float })
            }
        }
    }

    /// The bits of a value.
    pub(super) fn bits(&self) -> u32 {
        match self.format {
            Format::Dense(_) => 16,
            Format::Fp8(_) => 8,
            Format::Nvfp4(_) | Format::Mxfp4(_) | Format::Int4(_) => 4,
        }
    }

    /// Whether these weights decode as pairs of elements `i` and `i + 4`, so that A must be paired likewise.
    pub(super) fn interleaves(&self) -> bool {
        self.bits() == 4 && !self.repacked
    }
}

impl Problem {
    pub(super) fn quantized_slots(&self, plan: &Plan) -> [QuantizedSlot; 2] {
        let first = self.first_columns(plan);
        [0, 1].map(|i| {
            let slot = &self.slots[i];
            let (tensor, coding) = slot.tensor.with_scales(self.k);
            QuantizedSlot {
                matrix: Nvfp4Matrix { values: slot.values(first[i]), ..tensor },
                coding,
                rows: self.n - first[i],
                first_scale_row: slot.first_row + first[i] * slot.row_step,
                scale_row_step: slot.row_step,
                unused: 0,
            }
        })
    }
}
