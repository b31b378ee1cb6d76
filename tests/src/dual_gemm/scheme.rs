//! How a GEMM case's FP8, MXFP4 and INT4 operands are scaled and packed.

use ferrofuse::DType::{self, Fp8, Int4, Mxfp4, Nvfp4};

use super::GemmCase;
use crate::{FLOAT_TYPES, HALF_TYPES, Random};

/// The formats that have kernels of their own, apart from 16-bit weights and published NVFP4.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// With 16-bit A.
    Fp8Weights,
    /// With FP8 A.
    Fp8Both,
    Mxfp4,
    /// compressed-tensors' packing, with no zero points.
    Int4,
    RepackedNvfp4,
    RepackedMxfp4,
    /// Any packing. Those that need it are at times left for the call to repack.
    RepackedInt4,
}

impl Format {
    pub const ALL: [Self; 7] = [
        Self::Fp8Weights,
        Self::Fp8Both,
        Self::Mxfp4,
        Self::Int4,
        Self::RepackedNvfp4,
        Self::RepackedMxfp4,
        Self::RepackedInt4,
    ];
}

/// Which FP8 codes share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scaling {
    Tensor,
    /// One scale for each matrix.
    Matrix,
    Row,
    RowBlock,
    Block,
}

impl Scaling {
    pub const ALL: [Self; 5] = [Self::Tensor, Self::Matrix, Self::Row, Self::RowBlock, Self::Block];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Int4Packing {
    /// compressed-tensors', without and with zero points.
    Symmetric,
    ZeroPoints,
    Awq,
    Gptq,
}

impl Int4Packing {
    pub const ALL: [Self; 4] = [Self::Symmetric, Self::ZeroPoints, Self::Awq, Self::Gptq];
}

/// Each field counts only for the types that it applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scheme {
    /// Those of FP8 A, and of FP8 weights.
    pub scalings: [Scaling; 2],
    /// The types of A's scales and of the weights', for FP8 and INT4.
    pub scale_types: [DType; 2],
    pub int4: Int4Packing,
    /// INT4's group, or else K.
    pub group: Option<usize>,
    /// 4-bit weights are given as `Repacked`.
    pub repacked: bool,
}

impl Scheme {
    pub const DEFAULT: Self = Self {
        scalings: [Scaling::RowBlock, Scaling::Block],
        scale_types: [DType::F32, DType::Bf16],
        int4: Int4Packing::Symmetric,
        group: Some(32),
        repacked: false,
    };
}

impl GemmCase {
    /// The case with operands in `format`. The seed decides the scheme, and sizes grow to what that allows. A keeps its
    /// type if that has 16 bits and the format takes it.
    #[must_use]
    pub fn in_format(self, format: Format) -> Self {
        let mut random = Random::new(self.seed ^ 0xF0F0);
        let half = Some(self.types.0).filter(|a| HALF_TYPES.contains(a)).unwrap_or(random.pick(&HALF_TYPES));
        let (a, weights) = match format {
            Format::Fp8Weights => (half, Fp8),
            Format::Fp8Both => (Fp8, Fp8),
            Format::Mxfp4 | Format::RepackedMxfp4 => (half, Mxfp4),
            Format::Int4 | Format::RepackedInt4 => (half, Int4),
            Format::RepackedNvfp4 => (if self.types.0 == Nvfp4 { Nvfp4 } else { half }, Nvfp4),
        };
        let int4 = if format == Format::RepackedInt4 {
            random.pick(&Int4Packing::ALL)
        } else {
            Int4Packing::Symmetric
        };
        let weight_scales = match weights {
            Int4 => random.maybe(3, &HALF_TYPES).unwrap_or(half),
            _ => random.maybe(2, &FLOAT_TYPES).unwrap_or(DType::F32),
        };
        let scheme = Scheme {
            scalings: match random.one_in(3) {
                true => Scheme::DEFAULT.scalings,
                false => [random.pick(&Scaling::ALL[..4]), random.pick(&Scaling::ALL)],
            },
            scale_types: [random.maybe(3, &FLOAT_TYPES).unwrap_or(DType::F32), weight_scales],
            int4,
            group: random.pick(&[Some(32), Some(64), Some(128), Some(128), None]),
            repacked: match format {
                Format::RepackedNvfp4 | Format::RepackedMxfp4 => true,
                Format::RepackedInt4 => int4 == Int4Packing::Symmetric || !random.one_in(3),
                Format::Fp8Weights | Format::Fp8Both | Format::Mxfp4 | Format::Int4 => false,
            },
        };
        let norm = self.norm.filter(|_| a == half);
        Self { types: (a, weights, self.types.2), scheme, norm, ..self }.with_valid_sizes()
    }

    /// The case with N and K rounded up to what its weights' format and scheme allow.
    #[must_use]
    pub fn with_valid_sizes(self) -> Self {
        let [m, n, k] = self.sizes;
        let [n_step, k_step] = match self.types.1 {
            Nvfp4 => [1, 16],
            Mxfp4 => [1, 32],
            Int4 => {
                [if self.scheme.int4 == Int4Packing::Awq { 8 } else { 1 }, self.scheme.group.unwrap_or(8)]
            }
            _ => [1, 1],
        };
        Self { sizes: [m, n.next_multiple_of(n_step), k.next_multiple_of(k_step)], ..self }
    }
}
