//! Element types. Those of 16 bits travel in pairs, the first in the low half of a `u32`.

use crate::abi::Dtype;
use crate::ptx::math;

/// What a tile holds.
pub trait Element: Copy {
    const BITS: u32;
}

/// An element type that the MMAs of every architecture take.
pub trait Float16: Element {
    const DTYPE: Dtype;
}

macro_rules! elements {
    ($($name:ident: $bits:literal $(, $dtype:expr)?;)+) => {$(
        #[derive(Clone, Copy)]
        pub struct $name;

        impl Element for $name {
            const BITS: u32 = $bits;
        }

        $(impl Float16 for $name {
            const DTYPE: Dtype = $dtype;
        })?
    )+};
}

elements! {
    F16: 16, Dtype::F16;
    Bf16: 16, Dtype::Bf16;
    E4M3: 8;
    E2M1: 4;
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
