//! The element types of device memory.

use std::fmt;

use ferrofuse_gpu::abi::{Dtype, FloatType};
use half::{bf16, f16};

/// An element type, as a value.
///
/// ```
/// use ferrofuse::{DType, Element, bf16};
///
/// assert_eq!(bf16::DTYPE, DType::Bf16);
/// assert_eq!(DType::Bf16.to_string(), "bf16");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE half precision.
    F16,
    /// bfloat16.
    Bf16,
    /// IEEE single precision.
    F32,
    /// Lengths, offsets and page ids.
    I32,
    /// Unsigned words.
    U32,
    /// Bytes.
    U8,
    /// Block-scaled 4-bit values. See [`Nvfp4`](crate::Nvfp4).
    Nvfp4,
    /// Scaled e4m3fn values. See [`Fp8`](crate::Fp8).
    Fp8,
    /// 4-bit values with a power of two for each 32. See [`Mxfp4`](crate::Mxfp4).
    Mxfp4,
    /// 4-bit integers in scaled groups. See [`Int4`](crate::Int4).
    Int4,
}

impl DType {
    /// The bytes in one unit of a stride. The quantised types are addressed by the byte.
    pub(crate) const fn bytes(self) -> usize {
        match self {
            Self::U8 | Self::Nvfp4 | Self::Fp8 | Self::Mxfp4 | Self::Int4 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
        }
    }

    /// The 16-bit type in which kernels multiply or store this type. Quantised activations are decoded to bf16.
    ///
    /// # Panics
    /// For a type that has none. Every operation refuses those before it plans.
    pub(crate) fn computed_as(self) -> Dtype {
        match self {
            Self::F16 => Dtype::F16,
            Self::Bf16 | Self::Nvfp4 | Self::Fp8 => Dtype::Bf16,
            Self::F32 | Self::I32 | Self::U32 | Self::U8 | Self::Mxfp4 | Self::Int4 => {
                unreachable!("no 16-bit kernel takes {self}")
            }
        }
    }

    /// The kernels' name for a [`Float`] type.
    ///
    /// # Panics
    /// For any other type.
    pub(crate) fn float_type(self) -> FloatType {
        match self {
            Self::F16 => FloatType::F16,
            Self::Bf16 => FloatType::Bf16,
            Self::F32 => FloatType::F32,
            Self::I32 | Self::U32 | Self::U8 | Self::Nvfp4 | Self::Fp8 | Self::Mxfp4 | Self::Int4 => {
                unreachable!("{self} is not a float type")
            }
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::F32 => "f32",
            Self::I32 => "i32",
            Self::U32 => "u32",
            Self::U8 => "u8",
            Self::Nvfp4 => "NVFP4",
            Self::Fp8 => "FP8",
            Self::Mxfp4 => "MXFP4",
            Self::Int4 => "INT4",
        })
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A type that buffers and views can hold: `f16`, `bf16`, `f32`, `i32`, `u32` or `u8`.
pub trait Element: sealed::Sealed + bytemuck::Pod + fmt::Debug + Send + Sync {
    /// This type, as a value.
    const DTYPE: DType;
}

/// `f16`, `bf16` or `f32`.
pub trait Float: Element {}

/// `f16` or `bf16`.
pub trait Float16: Float {}

/// `i32` or `u32`: the types of positions, slots and token ids on the device.
///
/// Kernels read both as `i32`. So a `u32` of 2^31 or more is out of range, and `u32::MAX` means what -1 does.
pub trait Index: Element {}

macro_rules! elements {
    ($($type:ty => $dtype:ident $(, $class:ident)*;)*) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
        $(impl $class for $type {})*
    )*};
}

elements! {
    f16 => F16, Float, Float16;
    bf16 => Bf16, Float, Float16;
    f32 => F32, Float;
    i32 => I32, Index;
    u32 => U32, Index;
    u8 => U8;
}
