//! Planning and launching the repack of 4-bit weights. `abi::repack` describes the layout that it writes.

use bytemuck::Zeroable;
use ferrofuse_gpu::abi::repack::{
    CTA_COLUMNS, CTA_ROWS, PADDED_K, Packing, RepackParams, ScaleKind, THREADS, kernels,
};
use ferrofuse_gpu::abi::{Divisor, Matrix};

use crate::ops::gemm::{Format, Input, Int4Scales};
use crate::ops::nvfp4::Scales;
use crate::ops::{cost, operation};
use crate::runtime::backend::{DeviceFacts, LaunchConfig, Launcher};
use crate::runtime::kernel::TypedKernel;
use crate::runtime::memory::{Extent, Matrices};
use crate::{DType, Plan, Result, ScaleLayout};

/// Checked 4-bit weights, as a checkpoint stores them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Source {
    /// NVFP4, MXFP4 or INT4, and not repacked. Its matrices are transposed if the packing is.
    pub input: Input,
    pub extent: Extent,
    pub packing: Packing,
    /// Words of INT4's zero points.
    pub zero_points: Option<Matrices>,
}

impl Source {
    /// The values that share a repacked scale, and that scale's bytes.
    fn scale_group(&self) -> (u32, u32) {
        match self.input.format {
            Format::Nvfp4(_) => (16, 1),
            Format::Mxfp4(_) => (32, 1),
            Format::Int4(Int4Scales { group: group @ (32 | 64), .. }) => (group, 4),
            Format::Int4(_) => (128, 4),
            Format::Dense(_) | Format::Fp8(_) => unreachable!("only 4-bit weights are repacked"),
        }
    }

    /// The result's values and scales, with strides in bytes, if it begins at `address`.
    fn places(&self, address: u64) -> [Matrices; 2] {
        let Extent { matrices, rows, columns } = self.extent;
        let (padded, (group, bytes)) =
            (u64::from(columns).next_multiple_of(PADDED_K.into()), self.scale_group());
        let place = |address, row_bytes: u64| Matrices {
            address,
            matrix_stride: if matrices > 1 { u64::from(rows) * row_bytes } else { 0 },
            row_stride: row_bytes,
        };
        let scale_bytes = (padded / u64::from(group) * u64::from(bytes)).next_multiple_of(16);
        [place(address, padded / 2), place(address + self.rows() * padded / 2, scale_bytes)]
    }

    fn rows(&self) -> u64 {
        u64::from(self.extent.matrices) * u64::from(self.extent.rows)
    }

    /// The bytes of the result.
    pub fn result_bytes(&self) -> usize {
        let [_, scales] = self.places(0);
        (scales.address + self.rows() * scales.row_stride) as usize
    }

    /// The result as a GEMM reads it, if it begins at `address`, which is a multiple of 128.
    pub fn result(&self, address: u64) -> Input {
        let [values, bytes] = self.places(address);
        let format = match self.input.format {
            Format::Nvfp4(_) => Format::Nvfp4(Scales { bytes, layout: ScaleLayout::Rows }),
            Format::Mxfp4(_) => Format::Mxfp4(bytes),
            Format::Int4(scales) => {
                let words = Matrices {
                    matrix_stride: bytes.matrix_stride / 4,
                    row_stride: bytes.row_stride / 4,
                    ..bytes
                };
                Format::Int4(Int4Scales { values: words, group: self.scale_group().0, ..scales })
            }
            Format::Dense(_) | Format::Fp8(_) => unreachable!("only 4-bit weights are repacked"),
        };
        Input { values, format, repacked: true }
    }

    /// What the kernel needs to know of the scales: their kind, their place, and the values that share a stored one.
    fn stored_scales(&self) -> (ScaleKind, Matrix, u32) {
        match self.input.format {
            Format::Nvfp4(scales) => {
                let is_blocked = scales.layout == ScaleLayout::Blocked;
                let kind = if is_blocked { ScaleKind::Nvfp4Blocked } else { ScaleKind::Nvfp4 };
                (kind, scales.to_abi(self.input.values, self.extent.columns).scales, 16)
            }
            Format::Mxfp4(bytes) => (ScaleKind::Mxfp4, bytes.to_abi(DType::U8), 32),
            Format::Int4(scales) => (ScaleKind::Int4, scales.values.to_abi(scales.dtype), scales.group),
            Format::Dense(_) | Format::Fp8(_) => unreachable!("only 4-bit weights are repacked"),
        }
    }

    /// The CTAs along a matrix's rows, and along its K.
    fn ctas(&self) -> [u32; 2] {
        [self.extent.rows.div_ceil(CTA_ROWS), self.extent.columns.div_ceil(CTA_COLUMNS)]
    }
}

/// A repack of at least one value.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Problem {
    pub source: Source,
    /// Where the result goes: a multiple of 128.
    pub address: u64,
}

impl Problem {
    /// There is nothing to do if the weights are empty.
    pub fn new(source: Source, address: u64) -> Option<Self> {
        (source.extent.len() > 0).then_some(Self { source, address })
    }

    pub fn kernel(device: &DeviceFacts) -> TypedKernel<RepackParams> {
        TypedKernel::plain(kernels::REPACK, device.arch)
    }
}

impl operation::Problem for Problem {
    type Plan = (TypedKernel<RepackParams>, u32);

    fn plan(&self, device: &DeviceFacts) -> Result<Self::Plan> {
        let [down, across] = self.source.ctas().map(u128::from);
        Ok((
            Self::kernel(device),
            cost::index(u128::from(self.source.extent.matrices) * down * across, "CTAs")?,
        ))
    }

    fn summary((kernel, _): &Self::Plan) -> Plan {
        Plan { tile: [CTA_ROWS, CTA_COLUMNS], ..Plan::launching([Some(kernel.untyped())]) }
    }

    unsafe fn launch(&self, &(kernel, ctas): &Self::Plan, _: u64, launcher: &Launcher<'_>) -> Result<()> {
        let source = &self.source;
        let [new_values, new_scales] = source.places(self.address).map(|place| place.to_abi(DType::U8));
        let ((scale_kind, scales, group), [down, across]) = (source.stored_scales(), source.ctas());
        let params = RepackParams {
            values: source.input.values.to_abi(DType::U8),
            scales,
            zero_points: source.zero_points.map_or(Matrix::zeroed(), |words| words.to_abi(DType::I32)),
            new_values,
            new_scales,
            rows: source.extent.rows,
            k: source.extent.columns,
            packing: source.packing.into(),
            scale_kind: scale_kind.into(),
            group: Divisor::new(group),
            new_group_shift: source.scale_group().0.ilog2(),
            row_ctas: Divisor::new(down),
            column_ctas: Divisor::new(across),
        };
        // SAFETY: the parameters describe the caller's weights, and the result's bytes at `address`.
        unsafe { launcher.launch(kernel, &LaunchConfig::new(ctas, THREADS, 0), &params) }
    }
}
