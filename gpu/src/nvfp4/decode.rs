//! Exact decoding of NVFP4 into pairs of 16-bit elements, without tables.
//!
//! An e2m1 code whose bits are moved to the sign and the lowest exponent bits of a wider float has the
//! right value times a power of two, subnormals included. One packed multiplication by the block's scale
//! then gives `value * scale / DECODE_DIVISOR`, which both types hold exactly.

use crate::abi::Dtype;
use crate::ptx::math::{fma_bf16x2, fma_f16x2, mul_lo, prmt};

/// A constant for both halves of a pair.
#[inline(always)]
const fn both(half: u32) -> u32 {
    half * 0x0001_0001
}

#[inline(always)]
fn multiply(dtype: Dtype, a: u32, b: u32) -> u32 {
    const MINUS_ZERO: u32 = both(0x8000);
    match dtype {
        Dtype::F16 => fma_f16x2(a, b, MINUS_ZERO),
        Dtype::Bf16 => fma_bf16x2(a, b, MINUS_ZERO),
    }
}

/// The four e4m3 scales of `bytes`, each in both halves of a pair, ready for [`values`].
#[inline(always)]
pub fn scales(dtype: Dtype, bytes: u32) -> [u32; 4] {
    let widen = |high_bytes: u32| {
        let (sign, magnitude) = (high_bytes & both(0x8000), high_bytes & both(0x7f00));
        // Only the magnitude 0x7f, which is NaN, carries into the top bit. It gets a full exponent.
        let nan = (magnitude + both(0x0100)) & both(0x8000);
        match dtype {
            // The bits mean scale / 2^8; times 2^15.
            Dtype::F16 => multiply(dtype, sign | (magnitude | nan) >> 1, both(0x7800)),
            // The bits mean scale / 2^120; times 2^120, then 2^119.
            Dtype::Bf16 => {
                let scale = multiply(dtype, sign | magnitude >> 4 | mul_lo(nan >> 4, 0xf), both(0x7b80));
                multiply(dtype, scale, both(0x7b00))
            }
        }
    };
    let (even, odd) = (widen(bytes << 8), widen(bytes));
    [prmt(even, 0, 0x1010), prmt(odd, 0, 0x1010), prmt(even, 0, 0x3232), prmt(odd, 0, 0x3232)]
}

/// The eight values of `codes`, scaled. Pair `i` holds values `i` and `i + 4`.
#[inline(always)]
pub fn values(dtype: Dtype, codes: u32, scale: u32) -> [u32; 4] {
    let [a, b, c, d] = match dtype {
        Dtype::F16 => {
            // The high byte of each f16, for four codes at once.
            let odd = codes & 0x8080_8080 | (codes >> 3) & 0x0e0e_0e0e;
            let even = (codes << 4) & 0x8080_8080 | (codes << 1) & 0x0e0e_0e0e;
            [prmt(even, 0, 0x2404), prmt(odd, 0, 0x2404), even & both(0xff00), odd & both(0xff00)]
        }
        Dtype::Bf16 => {
            // A multiplication copies a code to both places; the mask keeps the sign of one and the
            // magnitude of the other.
            let low = |codes: u32| mul_lo(codes & both(0x000f), 0x1040) & both(0x81c0);
            let high = |codes: u32| mul_lo(codes & both(0x00f0), 0x0104) & both(0x81c0);
            [low(codes), high(codes), low(codes >> 8), high(codes >> 8)]
        }
    };
    [
        multiply(dtype, a, scale),
        multiply(dtype, b, scale),
        multiply(dtype, c, scale),
        multiply(dtype, d, scale),
    ]
}
