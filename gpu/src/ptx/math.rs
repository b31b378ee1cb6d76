//! Arithmetic and conversions that Rust has no operator for.

use core::arch::asm;

/// Defines a safe function for an instruction from 32-bit registers to a 32-bit register.
macro_rules! pure {
    ($($(#[$doc:meta])* fn $name:ident($($arg:ident: $type:ty),+) -> $result:ty = $text:literal;)+) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub fn $name($($arg: $type),+) -> $result {
            let result: $result;
            // SAFETY: the instruction touches only these registers and is defined for all inputs.
            unsafe { asm!($text, out(reg32) result, $(in(reg32) $arg,)+ options(pure, nomem, nostack)) };
            result
        }
    )+};
}

pure! {
    /// `a * b + c`, rounded once.
    fn fma(a: f32, b: f32, c: f32) -> f32 = "fma.rn.f32 {}, {}, {}, {};";
    /// The larger, or the one that is not NaN.
    fn max(a: f32, b: f32) -> f32 = "max.f32 {}, {}, {};";
    /// The larger, or NaN if either is.
    fn max_nan(a: f32, b: f32) -> f32 = "max.NaN.f32 {}, {}, {};";
    /// The smaller, or NaN if either is.
    fn min_nan(a: f32, b: f32) -> f32 = "min.NaN.f32 {}, {}, {};";
    /// `1 / sqrt(x)`, within 2 units in the last place.
    fn rsqrt(x: f32) -> f32 = "rsqrt.approx.f32 {}, {};";
    /// `2^x`, within 2 units in the last place.
    fn ex2(x: f32) -> f32 = "ex2.approx.ftz.f32 {}, {};";
    /// `log2(x)`, within 2^-22 near 1.
    fn lg2(x: f32) -> f32 = "lg2.approx.ftz.f32 {}, {};";
    /// `1 / x`, within 1 unit in the last place.
    fn rcp(x: f32) -> f32 = "rcp.approx.ftz.f32 {}, {};";
    /// `tanh(x)`, within a relative 2^-11.
    fn tanh(x: f32) -> f32 = "tanh.approx.f32 {}, {};";
    /// Rounds two values into a pair of f16.
    fn cvt_f16x2(high: f32, low: f32) -> u32 = "cvt.rn.f16x2.f32 {}, {}, {};";
    /// Rounds two values into a pair of bf16.
    fn cvt_bf16x2(high: f32, low: f32) -> u32 = "cvt.rn.bf16x2.f32 {}, {}, {};";
    /// Rounds two values into a pair of e4m3 in the low half, saturating at 448. Hopper only.
    fn cvt_e4m3x2(high: f32, low: f32) -> u32 =
        "{{ .reg .b16 pair; cvt.rn.satfinite.e4m3x2.f32 pair, {1}, {2}; cvt.u32.u16 {0}, pair; }}";
    /// Widens the f16 in the low half.
    fn cvt_f32_f16(pair: u32) -> f32 = "{{ .reg .b16 l, h; mov.b32 {{l, h}}, {1}; cvt.f32.f16 {0}, l; }}";
    /// Widens the two e4m3 codes in the low half. Hopper only.
    fn cvt_f16x2_e4m3x2(codes: u32) -> u32 = "{{ .reg .b16 l, h; mov.b32 {{l, h}}, {1}; cvt.rn.f16x2.e4m3x2 {0}, l; }}";
    /// `a * b + c` on pairs of f16, keeping subnormals.
    fn fma_f16x2(a: u32, b: u32, c: u32) -> u32 = "fma.rn.f16x2 {}, {}, {}, {};";
    /// `a * b + c` on pairs of bf16, keeping subnormals.
    fn fma_bf16x2(a: u32, b: u32, c: u32) -> u32 = "fma.rn.bf16x2 {}, {}, {}, {};";
    /// The bits of `ones` where `mask` is set, and of `zeros` elsewhere.
    fn blend(mask: u32, ones: u32, zeros: u32) -> u32 = "lop3.b32 {}, {}, {}, {}, 0xca;";
    /// The low half in both halves. ptxas folds this into the packed instruction that uses it.
    fn low_twice(pair: u32) -> u32 = "{{ .reg .b16 l, h; mov.b32 {{l, h}}, {1}; mov.b32 {0}, {{l, l}}; }}";
    /// The high half in both halves.
    fn high_twice(pair: u32) -> u32 = "{{ .reg .b16 l, h; mov.b32 {{l, h}}, {1}; mov.b32 {0}, {{h, h}}; }}";
    /// Picks four of the eight bytes of `low` and `high`, by the nibbles of `selector`.
    fn prmt(low: u32, high: u32, selector: u32) -> u32 = "prmt.b32 {}, {}, {}, {};";
    /// `x`, hidden from LLVM. `tile::compiler` names its uses.
    fn opaque(x: u32) -> u32 = "mov.u32 {}, {};";
}
