//! Host slices of any element type, and the precision of each type.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{Fp8, Int4, Invalid, Mxfp4, nvfp4, require, require_len};

/// The elements of a dense row-major tensor on the host. Slices and vectors convert with `into`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Values<'a> {
    /// IEEE half precision.
    F16(&'a [f16]),
    /// bfloat16.
    Bf16(&'a [bf16]),
    /// IEEE single precision.
    F32(&'a [f32]),
    /// NVFP4, without its global scale.
    Nvfp4 {
        /// Two e2m1 codes per byte, the even element in the low nibble.
        codes: &'a [u8],
        /// One e4m3 byte per 16 elements, row-major; see [`nvfp4::scales_from_blocked`].
        scales: &'a [u8],
    },
    /// FP8, with its scales.
    Fp8(Fp8<'a>),
    /// MXFP4.
    Mxfp4(Mxfp4<'a>),
    /// INT4, in any packing.
    Int4(Int4<'a>),
}

macro_rules! values_from {
    ($($element:ty => $variant:ident),*) => {$(
        impl<'a> From<&'a [$element]> for Values<'a> {
            fn from(slice: &'a [$element]) -> Self {
                Self::$variant(slice)
            }
        }

        impl<'a> From<&'a Vec<$element>> for Values<'a> {
            fn from(vector: &'a Vec<$element>) -> Self {
                Self::$variant(vector)
            }
        }
    )*};
}
values_from!(f16 => F16, bf16 => Bf16, f32 => F32);

impl Values<'_> {
    pub(super) fn len(self) -> usize {
        match self {
            Self::F16(slice) => slice.len(),
            Self::Bf16(slice) => slice.len(),
            Self::F32(slice) => slice.len(),
            Self::Nvfp4 { codes, .. } => 2 * codes.len(),
            Self::Fp8(tensor) => tensor.len(),
            Self::Mxfp4(tensor) => tensor.len(),
            Self::Int4(tensor) => tensor.len(),
        }
    }

    pub(super) fn require_shape(self, name: &str, shape: &[usize]) -> Result<(), Invalid> {
        require_len(name, self.len(), shape)?;
        if let Self::Nvfp4 { scales, .. } = self {
            let width = shape.last().copied().unwrap_or(1);
            require!(
                width % nvfp4::BLOCK == 0,
                "{name} is NVFP4, but its rows of {width} are not blocks of 16"
            );
            require_len(&format!("{name}'s scales"), scales.len(), &[self.len() / nvfp4::BLOCK])?;
        }
        Ok(())
    }

    /// One element. It is exact in f32, except that FP8 with an f32 scale is rounded to that.
    pub(super) fn get(self, index: usize) -> f32 {
        match self {
            Self::F16(slice) => slice[index].into(),
            Self::Bf16(slice) => slice[index].into(),
            Self::F32(slice) => slice[index],
            Self::Nvfp4 { codes, scales } => nvfp4::element(codes, scales, index),
            Self::Fp8(_) | Self::Mxfp4(_) | Self::Int4(_) => self.row(index, 1)[0],
        }
    }

    /// Row `index` of the tensor seen as a matrix `width` wide.
    pub(super) fn row(self, index: usize, width: usize) -> Vec<f32> {
        let range = index * width..(index + 1) * width;
        match self {
            Self::F16(slice) => slice[range].to_f32_vec(),
            Self::Bf16(slice) => slice[range].to_f32_vec(),
            Self::Fp8(tensor) => tensor.elements(range),
            Self::Mxfp4(tensor) => tensor.elements(range),
            Self::Int4(tensor) => tensor.elements(range),
            Self::F32(_) | Self::Nvfp4 { .. } => range.map(|index| self.get(index)).collect(),
        }
    }

    pub(super) fn precision(self) -> Precision {
        match self {
            Self::F16(_) => Precision { digits: 11, least_exponent: -14, largest: f16::MAX.into() },
            Self::Bf16(_) => Precision { digits: 8, least_exponent: -126, largest: bf16::MAX.into() },
            Self::F32(_) | Self::Nvfp4 { .. } | Self::Fp8(_) | Self::Mxfp4(_) | Self::Int4(_) => {
                Precision { digits: 24, least_exponent: -126, largest: f32::MAX.into() }
            }
        }
    }
}

/// The grid of numbers that a floating-point type holds.
#[derive(Clone, Copy, Debug)]
pub(super) struct Precision {
    /// Significant bits, the implicit one included.
    pub digits: i64,
    /// The exponent of the smallest normal number.
    pub least_exponent: i64,
    pub largest: f64,
}

impl Precision {
    /// The unit in the last place of a number the size of `x`.
    pub fn ulp(self, x: f64) -> f64 {
        let exponent = (x.abs().to_bits() >> 52) as i64 - 1023;
        f64::from_bits(((exponent.max(self.least_exponent) - self.digits + 1 + 1023) as u64) << 52)
    }

    /// Rounds to nearest, ties to even. The grid goes on past `largest`, so nothing overflows.
    pub fn round(self, x: f64) -> f64 {
        let ulp = self.ulp(x);
        (x / ulp).round_ties_even() * ulp
    }
}
