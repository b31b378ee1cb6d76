//! The checked facts of a GEMM, from which it is planned and launched.

use ferrofuse_gpu::abi::gemm::Heads;

use crate::ops::formats::repack;
use crate::ops::norm;
use crate::ops::nvfp4::Scales;
use crate::ops::scalar::DeviceScalars;
use crate::runtime::memory::Matrices;
use crate::{Activation, DType};

/// A GEMM with at least one output element. K may be 0. Every size, and `batch * m`, is below 2^31.
///
/// A stride is 0 along a dimension with one index, and where the caller repeats a row or a matrix. That includes
/// the weights of a plain call whose leading dimensions do not fold into M, which arrives as a batch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Problem {
    /// 1 unless batched.
    pub batch: u32,
    pub m: u32,
    /// The columns of C.
    pub n: u32,
    pub k: u32,
    pub a: Input,
    /// The rows of `a` that the product takes, where they are not simply its first `m`. The call is then not batched.
    pub gather: Option<Gather>,
    /// The RMSNorm that A passes through first. A is then 16-bit, and K is not 0.
    pub norm: Option<norm::Weights>,
    /// The gate and up. For a linear layer both are the whole layer, which the plan divides between them.
    pub slots: [Slot; 2],
    /// Whether both slots are rows of one tensor.
    pub shares_tensor: bool,
    /// Each slot's tensor that must first be repacked into the workspace, with a shared one only as the first. `route`
    /// does that, so planners see none.
    pub repacks: [Option<repack::Source>; 2],
    pub epilogue: Epilogue,
    pub c: Matrices,
    /// `F16`, `Bf16`, or for a linear layer `F32`.
    pub c_dtype: DType,
    pub groups: Option<Groups>,
    pub status: Option<u64>,
    pub batch_invariant: bool,
}

/// Row `r` of A is row `indices[r]` of the operand.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gather {
    /// `m` i32s.
    pub indices: u64,
    /// The rows that the operand has.
    pub source_rows: u32,
}

/// Strides are in elements, and for the quantised formats in bytes. Nothing is aligned beyond that.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Input {
    pub values: Matrices,
    pub format: Format,
    /// Whether 4-bit weights have the layout that `abi::repack` describes, rather than a checkpoint's.
    pub repacked: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Format {
    /// `F16` or `Bf16`.
    Dense(DType),
    Nvfp4(Scales),
    /// The scales, which are bytes.
    Mxfp4(Matrices),
    Fp8(Fp8Scales),
    Int4(Int4Scales),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Fp8Scales {
    /// Strides are in elements. Scales along K are adjacent.
    pub values: Matrices,
    /// `F16`, `Bf16` or `F32`.
    pub dtype: DType,
    /// Row `r` has row `r >> rows_shift` of the scales. It is 0, 7 or 31.
    pub rows_shift: u32,
    /// Whether there is a scale for each 128 values along K, rather than one for all.
    pub along_k: bool,
}

/// Unless the weights are repacked, every zero point is 8.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Int4Scales {
    /// Strides are in elements, or if repacked in words.
    pub values: Matrices,
    /// `F16` or `Bf16`, whatever A is.
    pub dtype: DType,
    /// The values that share a scale: 32, 64, 128, or unless repacked K. K is a multiple of 8.
    pub group: u32,
}

/// One of the two products. Both have weights of one format, whose scales have one type and one layout, and both are
/// repacked or neither is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot {
    /// If grouped, `matrix_stride` steps between groups.
    pub tensor: Input,
    /// Column `c` of C has row `first_row + c * row_step` of the tensor.
    pub first_row: u32,
    pub row_step: u32,
    pub alpha: Alpha,
    pub bias: Option<Bias>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Epilogue {
    Gated {
        activation: Activation,
        limit: Option<f32>,
    },
    /// The residual has C's shape, and is either C itself or apart from it.
    Linear {
        residual: Option<(Matrices, DType)>,
    },
    /// A linear layer whose columns are the heads of Q, K and V, and go to `heads` rather than to C. The two elements
    /// that rotate into each other lie `distance` apart. Only a problem that [streams](Problem::streams) may have it.
    Heads {
        heads: Heads,
        distance: u32,
    },
}

/// A value for each column of C. Strides are in elements.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bias {
    pub address: u64,
    pub dtype: DType,
    pub group_stride: u64,
    pub column_stride: u32,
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

impl Fp8Scales {
    /// Which values share a scale, for errors.
    pub fn granularity(&self) -> &'static str {
        match (self.rows_shift, self.along_k) {
            (0, false) => "per row",
            (0, true) => "per 128 values of a row",
            (_, false) => "per tensor",
            (_, true) => "per block",
        }
    }
}

impl Input {
    pub fn dtype(&self) -> DType {
        match self.format {
            Format::Dense(dtype) => dtype,
            Format::Nvfp4(_) => DType::Nvfp4,
            Format::Mxfp4(_) => DType::Mxfp4,
            Format::Fp8(_) => DType::Fp8,
            Format::Int4(_) => DType::Int4,
        }
    }

    /// The values as kernels take them.
    pub fn matrix(&self) -> ferrofuse_gpu::abi::Matrix {
        self.values.to_abi(self.dtype())
    }
}

impl Problem {
    pub fn is_gated(&self) -> bool {
        matches!(self.epilogue, Epilogue::Gated { .. })
    }

    /// The fewest columns, each for both slots, that cover C.
    pub fn least_columns(&self) -> u32 {
        if self.is_gated() { self.n } else { self.n.div_ceil(2) }
    }

    /// A batch that shares its weights as one tall product, if the strides allow.
    pub(super) fn folded(&self) -> Option<Self> {
        let Self { batch, m, k, a, c, .. } = *self;
        let format = match a.format {
            Format::Dense(_) => a.format,
            Format::Nvfp4(scales) => Format::Nvfp4(scales.folded(m, k)?),
            Format::Fp8(scales) if scales.rows_shift == 0 => {
                Format::Fp8(Fp8Scales { values: scales.values.folded(m)?, ..scales })
            }
            Format::Fp8(scales) if scales.values.matrix_stride == 0 => a.format,
            Format::Fp8(_) | Format::Mxfp4(_) | Format::Int4(_) => return None,
        };
        let epilogue = match self.epilogue {
            Epilogue::Linear { residual: Some((rows, dtype)) } => {
                Epilogue::Linear { residual: Some((rows.folded(m)?, dtype)) }
            }
            other => other,
        };
        let a = Input { values: a.values.folded(m)?, format, ..a };
        Some(Self { batch: 1, m: batch * m, a, epilogue, c: c.folded(m)?, ..*self })
    }
}
