//! The launches that quantise to FP8.

use ferrofuse_gpu::abi::layer::quantize::{MAX_THREADS, Params, SHARED_BYTES, Step};
use ferrofuse_gpu::abi::layer::{CHUNK, kernels};
use ferrofuse_gpu::abi::{Divisor, FloatType, Matrix};

use crate::ops::gemm::Fp8Scales;
use crate::ops::{cost, operation};
use crate::runtime::backend::{DeviceFacts, LaunchConfig, Launcher};
use crate::runtime::kernel::TypedKernel;
use crate::runtime::memory::{Extent, Matrices};
use crate::{DType, Plan, Result};

/// The side of a scale group along K.
const BLOCK: u32 = 128;
/// The size of a CTA whose groups each fit in a warp.
const SMALL_GROUP_THREADS: u32 = 256;
/// A tensor with one scale is cut into pieces of at most this many values, each for one CTA.
const PIECE: u32 = 4 * MAX_THREADS * CHUNK;

/// A quantisation with at least one scale.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Problem {
    /// Unless `pieces_per_scale` is present, the one launch. Otherwise the last of three.
    params: Params,
    /// Present if a scale serves more values than one CTA should read.
    pieces_per_scale: Option<u32>,
}

/// The parameters that cut `extent` into groups of at most `[rows, columns]`. Even an empty side has one group.
fn grouped(extent: Extent, [rows, columns]: [u32; 2]) -> Result<Params> {
    // An empty batch may still have a scale to write, and counts as one matrix with no rows.
    let extent = if extent.matrices == 0 { Extent { matrices: 1, rows: 0, ..extent } } else { extent };
    let (rows, chunks) = (rows.min(extent.rows).max(1), columns.min(extent.columns).div_ceil(CHUNK).max(1));
    let (down, across) = (extent.rows.div_ceil(rows).max(1), extent.columns.div_ceil(chunks * CHUNK).max(1));
    let threads = match rows * chunks {
        lanes @ ..=32 => lanes.next_power_of_two(),
        threads => threads.min(MAX_THREADS).next_multiple_of(32),
    };
    let groups = u128::from(extent.matrices) * u128::from(down) * u128::from(across);
    Ok(Params {
        rows: extent.rows,
        columns: extent.columns,
        group_rows: rows,
        group_chunks: Divisor::new(chunks),
        groups_across: Divisor::new(across),
        groups_down: Divisor::new(down),
        groups: cost::index(groups, "scale groups")?,
        threads_per_group: Divisor::new(threads),
        ..bytemuck::Zeroable::zeroed()
    })
}

impl Problem {
    pub fn new(
        (x, dtype): (Matrices, DType),
        extent: Extent,
        codes: Matrices,
        scales: Fp8Scales,
    ) -> Result<Self> {
        let is_per_tensor = scales.rows_shift > 0 && !scales.along_k;
        let group = if is_per_tensor {
            [PIECE / extent.columns.next_multiple_of(CHUNK).clamp(1, PIECE), PIECE]
        } else {
            [1 << scales.rows_shift, if scales.along_k { BLOCK } else { u32::MAX }]
        };
        let params = Params {
            x: x.to_abi(dtype),
            codes: codes.to_abi(DType::U8),
            scales: scales.values.to_abi(DType::F32),
            scale_stride: if scales.along_k { 4 } else { 0 },
            float: dtype.float_type().into(),
            ..grouped(extent, group)?
        };
        let scale_count = if scales.values.matrix_stride == 0 { 1 } else { extent.matrices.max(1) };
        let pieces_per_scale =
            Some(params.groups / scale_count).filter(|&pieces| is_per_tensor && pieces > 1);
        let step = if pieces_per_scale.is_some() { Step::Codes } else { Step::Whole };
        Ok(Self { params: Params { step: step.into(), ..params }, pieces_per_scale })
    }

    pub fn kernel(device: &DeviceFacts) -> TypedKernel<Params> {
        TypedKernel::plain(kernels::QUANTIZE_FP8, device.arch)
    }

    /// The launches that find a tensor's scales: each piece's maximum goes to `workspace`, and then each row of those
    /// gives a scale.
    fn measuring(&self, pieces: u32, workspace: u64) -> Result<[Params; 2]> {
        let last = self.params;
        let row_stride = 4 * u64::from(last.groups_across.get());
        let maxima = Matrix {
            address: workspace,
            row_stride,
            batch_stride: row_stride * u64::from(last.groups_down.get()),
        };
        let scales = Params {
            x: Matrix { address: workspace, row_stride: 0, batch_stride: 4 * u64::from(pieces) },
            scales: last.scales,
            float: FloatType::F32.into(),
            step: Step::Scale.into(),
            ..grouped(Extent { matrices: last.groups / pieces, rows: 1, columns: pieces }, [1, pieces])?
        };
        Ok([Params { scales: maxima, scale_stride: 4, step: Step::Maximum.into(), ..last }, scales])
    }
}

impl operation::Problem for Problem {
    /// The kernel, and the bytes of the pieces' maxima.
    type Plan = (TypedKernel<Params>, usize);

    fn plan(&self, device: &DeviceFacts) -> Result<Self::Plan> {
        Ok((Self::kernel(device), self.pieces_per_scale.map_or(0, |_| 4 * self.params.groups as usize)))
    }

    fn summary(&(kernel, workspace): &Self::Plan) -> Plan {
        let (last, measuring) = (Some(kernel.untyped()), (workspace > 0).then_some(kernel.untyped()));
        Plan { workspace, ..Plan::launching([measuring, measuring, last]) }
    }

    unsafe fn launch(
        &self,
        &(kernel, _): &Self::Plan,
        workspace: u64,
        launcher: &Launcher<'_>,
    ) -> Result<()> {
        let measuring = self.pieces_per_scale.map(|pieces| self.measuring(pieces, workspace)).transpose()?;
        for params in measuring.iter().flatten().chain([&self.params]) {
            let team = params.threads_per_group.get();
            let threads = if team <= 32 { SMALL_GROUP_THREADS } else { team };
            let config = LaunchConfig::new(params.groups.div_ceil(threads / team), threads, SHARED_BYTES);
            // SAFETY: the parameters describe the caller's memory and the workspace, and the kernel keeps within their
            // rows, columns and groups.
            unsafe { launcher.launch(kernel, &config, params)? };
        }
        Ok(())
    }
}
