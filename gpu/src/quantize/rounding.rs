//! Correctly rounded division, and rounding to e2m1 and e4m3, which Hopper and Ampere have no instructions for.

use crate::ptx::math::{fma, max};
pub use crate::tile::Reciprocal;

pub const E4M3_ONE: u32 = 0x38;
pub const E4M3_NAN: u32 = 0x7f;

/// Adding this rounds a small number to an integer, ties to even, and leaves it in the low bits.
const ROUNDER: f32 = power_of_two(23);

#[inline(always)]
const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((127 + exponent) as u32) << 23)
}

/// Divides finite magnitudes by any finite or infinite one. Quotients from 2^-10 to 448 are correctly rounded.
/// Smaller ones stay small, and 0 / 0 is 0; larger ones stay large or become NaN.
#[inline(always)]
pub fn divide_all<const N: usize>(mut x: [f32; N], mut divisor: f32) -> [f32; N] {
    if !(power_of_two(-60)..=power_of_two(60)).contains(&divisor) {
        // Scale both sides to where no remainder that matters underflows.
        let shift = if divisor > 1.0 { power_of_two(-80) } else { power_of_two(100) };
        divisor = (divisor * shift).max(power_of_two(-60)).min(power_of_two(60));
        for i in 0..N {
            x[i] *= shift;
        }
    }
    let divisor = Reciprocal::of(divisor);
    for i in 0..N {
        x[i] = divisor.divide(x[i]);
    }
    x
}

/// `amax / (6 * 448)`, correctly rounded for every finite `amax`, or 1 if that is 0.
#[inline(always)]
pub fn global_scale(amax: f32) -> f32 {
    const RANGE: f32 = 6.0 * 448.0;
    // The divisor is an integer, so the remainder never underflows.
    let mut scale = const { Reciprocal::of_constant(RANGE) }.divide(amax);
    // Only a subnormal quotient can be a tie, which the correction may round to the odd side.
    let remainder = fma(scale, -RANGE, amax);
    if remainder.abs() == f32::from_bits(RANGE as u32 / 2) && scale.to_bits() % 2 == 1 {
        scale += f32::from_bits(1).copysign(remainder);
    }
    if scale == 0.0 { 1.0 } else { scale }
}

/// The codes nearest to eight magnitudes, ties to even, the first in the low bits. They saturate, for NaN too.
#[inline(always)]
pub fn e2m1_round(x: [f32; 8]) -> u32 {
    let mut codes = 0u32;
    for i in (0..8).rev() {
        // A code grows by 2 per unit up to 2, by 1 up to 4, and by 1/2 up to 6: it is the least of these lines.
        let lines =
            [fma(x[i], 2.0, ROUNDER), x[i] + (ROUNDER + 2.0), fma(x[i], 0.5, ROUNDER + 4.0), ROUNDER + 7.0];
        let least =
            lines[0].to_bits().min(lines[1].to_bits()).min(lines[2].to_bits()).min(lines[3].to_bits());
        codes = (codes << 4).wrapping_add(least);
    }
    codes.wrapping_sub(ROUNDER.to_bits().wrapping_mul(0x1111_1111))
}

/// The value of the code in the low four bits.
#[inline(always)]
pub fn e2m1_value(code: u32) -> f32 {
    f32::from_bits((code & 8) << 28 | (code & 7) << 22) * power_of_two(126)
}

/// The scale byte nearest to `x`, ties to even, within 2^-9 to 448. It saturates, for NaN too.
#[inline(always)]
pub fn e4m3_round(x: f32) -> u32 {
    let x = max(x.min(448.0), power_of_two(-9));
    // A normal one loses 20 of its 23 fraction bits, and its exponent's bias moves from 127 to 7.
    let normal = ((x.to_bits() + 0x7ffff + (x.to_bits() >> 20 & 1)) >> 20).wrapping_sub(120 << 3);
    if x < power_of_two(-6) { fma(x, 512.0, ROUNDER).to_bits() & 0xf } else { normal }
}

/// The value of a scale byte.
#[inline(always)]
pub fn e4m3_value(byte: u32) -> f32 {
    let value = f32::from_bits((byte & 0x80) << 24 | (byte & 0x7f) << 20) * power_of_two(120);
    if byte & 0x7f == E4M3_NAN { f32::NAN } else { value }
}
