//! Exact decoding of NVFP4 into pairs of 16-bit elements, without tables.
//!
//! An e2m1 code whose bits are moved to the sign and the lowest exponent bits of a wider float has the
//! right value times a power of two, subnormals included. One packed multiplication by the block's scale
//! then gives `value * scale / DECODE_DIVISOR`, which both types hold exactly.

use crate::abi::Dtype;
use crate::ptx::math::{blend, fma_bf16x2, fma_f16x2, high_twice, low_twice};

/// A constant for both halves of a pair.
#[inline(always)]
const fn both(half: u32) -> u32 {
    half * 0x0001_0001
}

#[inline(always)]
fn multiply_add(dtype: Dtype, a: u32, b: u32, c: u32) -> u32 {
    match dtype {
        Dtype::F16 => fma_f16x2(a, b, c),
        Dtype::Bf16 => fma_bf16x2(a, b, c),
    }
}

/// Ampere has no packed multiplication of bf16. Adding -0 changes nothing.
#[inline(always)]
fn multiply(dtype: Dtype, a: u32, b: u32) -> u32 {
    multiply_add(dtype, a, b, both(0x8000))
}

/// The four e4m3 scales of `bytes`, each in both halves of a pair, ready for [`values`].
#[inline(always)]
pub fn scales(dtype: Dtype, bytes: u32) -> [u32; 4] {
    let widen = |high_bytes: u32| {
        let (scale, target, probe) = match dtype {
            // The bits mean scale / 2^8, and 2^15 more is wanted.
            Dtype::F16 => (blend(both(0x8000), high_bytes, high_bytes >> 1) & both(0xbf80), 0x7800, 0x7880),
            // The bits mean scale / 2^120, and 2^119 times the scale is wanted.
            Dtype::Bf16 => {
                let bits = blend(both(0x8000), high_bytes, high_bytes >> 4) & both(0x87f0);
                (multiply(dtype, bits, both(0x7b80)), 0x7b00, 0x7b10)
            }
        };
        // The byte that means NaN reads as 480. With an eighth more, it alone overflows, and 0 * inf is NaN.
        multiply_add(dtype, multiply(dtype, scale, both(probe)), 0, multiply(dtype, scale, both(target)))
    };
    let (even, odd) = (widen(bytes << 8), widen(bytes));
    [low_twice(even), low_twice(odd), high_twice(even), high_twice(odd)]
}

/// The eight values of `codes`, scaled. Pair `i` holds values `i` and `i + 4`.
#[inline(always)]
pub fn values(dtype: Dtype, codes: u32, scale: u32) -> [u32; 4] {
    // Each blend sets the signs of four codes at the right distance from their magnitudes. A shift and a
    // mask then pick two.
    let ([a, b, c, d], mask) = match dtype {
        Dtype::F16 => {
            let (even, odd) =
                (blend(0x8080_8080, codes << 4, codes << 1), blend(0x8080_8080, codes, codes >> 3));
            ([even << 8, odd << 8, even, odd], both(0x8e00))
        }
        Dtype::Bf16 => {
            let (low, high) =
                (blend(both(0xfe00), codes << 8, codes << 2), blend(both(0xfe00), codes, codes >> 6));
            ([low << 4, low, high << 4, high], both(0x81c0))
        }
    };
    let scaled = |bits: u32| multiply(dtype, bits & mask, scale);
    [scaled(a), scaled(b), scaled(c), scaled(d)]
}
