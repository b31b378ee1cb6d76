//! The checked facts of a dual GEMM, from which it is planned and launched.

use crate::DType;
use crate::ops::nvfp4::Scales;
use crate::ops::scalar::DeviceScalars;
use crate::runtime::memory::Matrices;

/// A dual GEMM with at least one output element. K may be 0. Every size, and `batch * m`, is below 2^31.
///
/// A stride is 0 along a dimension with one index, and where the caller repeats a row or a matrix. That includes
/// the weights of a plain call whose leading dimensions do not fold into M, which arrives as a batch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Problem {
    /// 1 unless batched.
    pub batch: u32,
    pub m: u32,
    pub n: u32,
    pub k: u32,
    /// `F16`, `Bf16`, or `Nvfp4` if the weights are too.
    pub a_dtype: DType,
    /// `a_dtype` or `Nvfp4`.
    pub weight_dtype: DType,
    /// `F16` or `Bf16`.
    pub c_dtype: DType,
    pub a: Input,
    /// Gate, then up. Their scales have the same layout. If grouped, `matrix_stride` steps between groups.
    pub weights: [Input; 2],
    pub c: Matrices,
    /// For the gate's product, then for the up product.
    pub alphas: [Alpha; 2],
    pub groups: Option<Groups>,
    pub status: Option<u64>,
}

/// Strides are in elements, and for NVFP4 in bytes. Nothing is aligned beyond that.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Input {
    pub values: Matrices,
    /// Present for NVFP4.
    pub scales: Option<Scales>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Groups {
    /// At least 1.
    pub count: u32,
    /// `count + 1` i32s.
    pub offsets: u64,
}

/// What one product is multiplied by: `host`, and each term that is read from the device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Alpha {
    pub host: f32,
    /// The caller's alpha, A's global scale, and the weights' global scale.
    pub device: [Option<Term>; 3],
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Term {
    /// Indexed by group; the stride is 0 unless the call is grouped.
    pub values: DeviceScalars,
    pub divide: bool,
}
