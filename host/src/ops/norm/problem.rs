//! The checked facts of an RMSNorm, and its launch.

use std::ops::Range;

use bytemuck::Zeroable;
use ferrofuse_gpu::abi::layer::{CHUNK, kernels, norm as abi};
use ferrofuse_gpu::abi::{Divisor, Matrix};

use crate::ops::operation;
use crate::runtime::backend::{DeviceFacts, LaunchConfig, Launcher};
use crate::runtime::kernel::TypedKernel;
use crate::runtime::memory::{Extent, Matrices};
use crate::{DType, Plan, Result};

/// The size of a CTA whose rows each fit in a warp.
const SHORT_ROW_THREADS: u32 = 128;

/// Checked [`NormWeights`](super::NormWeights).
#[derive(Clone, Copy, Debug)]
pub(crate) struct Weights {
    /// A contiguous weight for each value of a row.
    pub address: u64,
    /// `F16`, `Bf16` or `F32`.
    pub dtype: DType,
    /// Finite and not negative.
    pub eps: f32,
    /// Finite.
    pub offset: f32,
}

impl Weights {
    /// As kernels take them, for rows of `len` values.
    pub fn to_abi(self, len: u32) -> abi::Weights {
        let Self { address, dtype, eps, offset } = self;
        abi::Weights {
            address,
            float: dtype.float_type().into(),
            eps,
            offset,
            inverse_len: (len as f32).recip(),
        }
    }

    /// The memory of `len` weights.
    pub fn addresses(self, len: u32) -> Range<u64> {
        self.address..self.address + u64::from(len) * self.dtype.bytes() as u64
    }
}

/// An RMSNorm with at least one output element, and fewer than 2^31 rows. Nothing is aligned beyond its type.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Problem {
    /// `F16` or `Bf16`.
    pub dtype: DType,
    pub extent: Extent,
    pub x: Matrices,
    pub weights: Weights,
    pub out: Matrices,
    pub residual: Option<Matrices>,
}

impl Problem {
    pub fn kernel(device: &DeviceFacts) -> TypedKernel<abi::Params> {
        TypedKernel::plain(kernels::RMS_NORM, device.arch)
    }

    /// It follows from the row's length alone, and so does the order in which a row is added up.
    fn threads_per_row(&self) -> u32 {
        match self.extent.columns.div_ceil(abi::HELD_CHUNKS * CHUNK) {
            lanes @ ..=32 => lanes.next_power_of_two(),
            threads => threads.next_multiple_of(32).min(abi::MAX_THREADS),
        }
    }
}

impl operation::Problem for Problem {
    type Plan = TypedKernel<abi::Params>;

    fn plan(&self, device: &DeviceFacts) -> Result<Self::Plan> {
        Ok(Self::kernel(device))
    }

    fn summary(kernel: &Self::Plan) -> Plan {
        Plan::launching([Some(kernel.untyped())])
    }

    unsafe fn launch(&self, &kernel: &Self::Plan, _: u64, launcher: &Launcher<'_>) -> Result<()> {
        let Extent { matrices, rows, columns } = self.extent;
        let [x, out] = [self.x, self.out].map(|rows| rows.to_abi(self.dtype));
        let residual = self.residual.map_or(Matrix::zeroed(), |rows| rows.to_abi(self.dtype));
        let held = [x, out, residual].iter().all(|rows| rows.alignment() == 16)
            && self.weights.address.is_multiple_of(16)
            && self.weights.dtype == self.dtype
            && columns.is_multiple_of(CHUNK)
            && columns <= abi::MAX_HELD_COLUMNS;
        let threads_per_row = self.threads_per_row();
        let params = abi::Params {
            x,
            out,
            residual,
            weights: self.weights.to_abi(columns),
            rows_per_matrix: Divisor::new(rows),
            threads_per_row: Divisor::new(threads_per_row),
            rows: matrices * rows,
            columns,
            dtype: self.dtype.computed_as().into(),
            held: held.into(),
        };
        let threads = if threads_per_row <= 32 { SHORT_ROW_THREADS } else { threads_per_row };
        let config =
            LaunchConfig::new(params.rows.div_ceil(threads / threads_per_row), threads, abi::SHARED_BYTES);
        // SAFETY: the parameters describe the caller's memory, and the kernel keeps within its rows and columns.
        unsafe { launcher.launch(kernel, &config, &params) }
    }
}
