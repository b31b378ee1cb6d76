//! Conversions of FP8 (e4m3fn) codes, four to a word with the first in the low byte. Hopper has instructions for them,
//! and code for Ampere gives the same values without.

use super::unpack;
use crate::abi::{Dtype, HeadScales};
use crate::ptx::{global, math, thread};

/// The largest finite value.
pub const MAX: f32 = 448.0;
const NAN: u32 = 0x7f;

/// The values of four codes, as two pairs of `dtype`. Every one is exact, and NaN stays NaN.
#[inline(always)]
pub fn widen(dtype: Dtype, codes: u32) -> [u32; 2] {
    if !thread::HOPPER {
        // Each half gets one code, with its sign extended.
        return [
            widen_halves(dtype, math::prmt(codes, 0, 0x9180)),
            widen_halves(dtype, math::prmt(codes, 0, 0xb3a2)),
        ];
    }
    let pair = |codes: u32| {
        let halves = math::cvt_f16x2_e4m3x2(codes);
        let [first, second] = unpack(Dtype::F16, halves);
        match dtype {
            Dtype::F16 => halves,
            Dtype::Bf16 => math::prmt(first.to_bits(), second.to_bits(), 0x7632),
        }
    };
    [pair(codes), pair(codes >> 16)]
}

/// Moves each half's exponent and fraction to where `dtype` has them, and multiplies by the difference of the biases.
///
/// That makes 480 of the NaN code. So a second product is chosen to overflow for 480 alone, and is added times zero.
#[inline(always)]
fn widen_halves(dtype: Dtype, codes: u32) -> u32 {
    const MINUS_ZERO: u32 = 0x8000_8000;
    let (shift, mask, rebias, overflowing) = match dtype {
        // 2^8, and 1.125 * 2^7.
        Dtype::F16 => (7, 0xbf80_bf80, 0x5c00_5c00, 0x5880_5880),
        // 2^120, and 1.125 * 2^119.
        Dtype::Bf16 => (4, 0x87f0_87f0, 0x7b80_7b80, 0x7b10_7b10),
    };
    let fma = |a, b, c| match dtype {
        Dtype::F16 => math::fma_f16x2(a, b, c),
        Dtype::Bf16 => math::fma_bf16x2(a, b, c),
    };
    let values = fma(codes << shift & mask, rebias, MINUS_ZERO);
    fma(fma(values, overflowing, MINUS_ZERO), 0, values)
}

/// The codes nearest to four values, ties to even. They saturate at ±448, and NaN becomes NaN.
#[inline(always)]
pub fn narrow([a, b, c, d]: [f32; 4]) -> u32 {
    if thread::HOPPER {
        return math::prmt(math::cvt_e4m3x2(b, a), math::cvt_e4m3x2(d, c), 0x5410);
    }
    code(a) | code(b) << 8 | code(c) << 16 | code(d) << 24
}

#[inline(always)]
fn code(x: f32) -> u32 {
    /// Adding this rounds a small number to an integer, and leaves that in the low bits.
    const ROUNDER: f32 = (1 << 23) as f32;
    let magnitude = x.abs().min(MAX);
    let bits = magnitude.to_bits();
    // A normal one loses 20 of its 23 fraction bits, and its exponent's bias moves from 127 to 7.
    let normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20).wrapping_sub(120 << 3);
    let subnormal = math::fma(magnitude, 512.0, ROUNDER).to_bits() & 0xf;
    let finite = if magnitude < 1.0 / 64.0 { subnormal } else { normal } | (x.to_bits() >> 24 & 0x80);
    if x.is_nan() { NAN } else { finite }
}

/// The scale of one head of a cache.
///
/// # Safety
/// The head exists, and the scales may be read.
#[inline(always)]
pub unsafe fn head_scale(scales: &HeadScales, head: u32) -> f32 {
    let address = global::indexed(scales.address, head, scales.stride);
    // SAFETY: the caller's promise.
    f32::from_bits(unsafe { global::ld_u32_or(address, scales.address != 0, scales.number.to_bits()) })
}
