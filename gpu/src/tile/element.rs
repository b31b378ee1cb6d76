//! The 16-bit element types. Elements travel in pairs, the first in the low half of a `u32`.

use crate::abi::Dtype;
use crate::ptx::math;

/// An element type, as a type parameter.
pub trait Element: Copy {
    const DTYPE: Dtype;
}

#[derive(Clone, Copy)]
pub struct F16;

#[derive(Clone, Copy)]
pub struct Bf16;

impl Element for F16 {
    const DTYPE: Dtype = Dtype::F16;
}

impl Element for Bf16 {
    const DTYPE: Dtype = Dtype::Bf16;
}

/// Rounds two values to nearest, into a pair.
#[inline(always)]
pub fn pack(dtype: Dtype, first: f32, second: f32) -> u32 {
    match dtype {
        Dtype::F16 => math::cvt_f16x2(second, first),
        Dtype::Bf16 => math::cvt_bf16x2(second, first),
    }
}

/// Widens a pair.
#[inline(always)]
pub fn unpack(dtype: Dtype, pair: u32) -> [f32; 2] {
    match dtype {
        Dtype::F16 => [math::cvt_f32_f16(pair), math::cvt_f32_f16(pair >> 16)],
        Dtype::Bf16 => [f32::from_bits(pair << 16), f32::from_bits(pair & 0xffff_0000)],
    }
}
