//! Instructions that compute within one thread, as the compiler chooses them for Rust's operators.

use super::{Recorder, inputs};
use crate::abi::probes::ProbeParams;
use crate::ptx::math;

/// # Safety
/// Launched as a probe.
#[inline(always)]
pub unsafe fn integer(p: &ProbeParams) {
    let ([a, b, c, d], mut out) = (inputs(p), Recorder::new(p));
    let (sa, sb) = (a as i32, b as i32);
    out.bits(a.wrapping_add(b) ^ c.wrapping_sub(d));
    out.bits(a.wrapping_mul(b).wrapping_add(c));
    out.bits(a & b | !c & d);
    out.bits(a.checked_div(b).unwrap_or(1));
    out.bits(a.checked_rem(b).unwrap_or(1));
    out.bits(sa.checked_div(sb).unwrap_or(1) as u32);
    out.bits(sa.checked_rem(sb).unwrap_or(1) as u32);
    out.bits(a / 7);
    out.bits((sa / 7) as u32);
    out.bits(a.min(b) ^ c.max(d));
    out.bits((sa.min(sb) ^ (c as i32).max(d as i32)) as u32);
    out.bits(sa.wrapping_abs() as u32);
    out.bits(a.saturating_sub(b));
    out.bits(a.unbounded_shl(b % 64));
    out.bits(a.unbounded_shr(b % 64));
    out.bits(sa.wrapping_shr(b) as u32);
    out.bits(a.rotate_left(b));
    out.bits(a.rotate_right(b));
    out.bits(a >> 7 & 0x3ff);
    out.bits((sa << 5 >> 20) as u32);
    out.bits(a.count_ones());
    out.bits(a.leading_zeros());
    out.bits(a.trailing_zeros());
    out.bits(a.reverse_bits());
    out.bits(math::prmt(a, b, c));
    out.bits(if a < b { c } else { d });
    out.bits(if sa <= sb && c != d { a } else { b });
    out.bits(a as i8 as u32 ^ b as i16 as u32);

    let (short, other) = (a as u16, b as u16);
    out.bits(short.wrapping_mul(other).wrapping_add(c as u16).into());
    out.bits((short / 10).into());
    out.bits((short as i16).wrapping_shr(c).max(other as i16) as u32);
    out.bits(((short as i16) < other as i16).into());

    let (long, other) = ((a as u64) << 32 | b as u64, (c as u64) << 32 | d as u64);
    out.long(a as u64 * b as u64 + (other >> 32));
    out.long((sa as i64 * sb as i64) as u64);
    out.long(long.wrapping_add(other));
    out.long(long.wrapping_mul(other));
    out.long(long / 1000);
    out.long(long.checked_div(other >> 20).unwrap_or(1));
    out.long(long.wrapping_shl(c) ^ other.wrapping_shr(a));
    out.long((long as i64).wrapping_shr(c) as u64);
    out.long(long.min(other) ^ (long as i64).max(other as i64) as u64);
    out.bits(long.leading_zeros() + other.count_ones());
}

/// # Safety
/// Launched as a probe.
#[inline(always)]
pub unsafe fn float(p: &ProbeParams) {
    let (bits, mut out) = (inputs(p), Recorder::new(p));
    let (a, b, c) = (f32::from_bits(bits[0]), f32::from_bits(bits[1]), f32::from_bits(bits[2]));
    out.float(a + b);
    out.float(a - b);
    out.float(a * b);
    out.float(a / b);
    out.float(math::fma(a, b, c));
    out.float(math::max(a, b));
    out.float(-a.abs());
    out.float(a.copysign(b));
    out.bits((a < b) as u32 | ((a >= c) as u32) << 1 | ((b != c) as u32) << 2 | (a.is_nan() as u32) << 3);
    out.float(bits[0] as f32);
    out.float(bits[0] as i32 as f32);
    out.bits(a as i32 as u32);
    out.bits(a as u32);

    // The bounds are the ISA's, plus the simulator's own last place. Flushing may separate the two at 2^-126.
    out.near(math::ex2(a), 3, f32::MIN_POSITIVE * 1.001);
    out.near(math::rcp(a), 2, f32::MIN_POSITIVE * 1.001);
    out.near(math::lg2(a), 5, 2.0 * f32::EPSILON);
    out.near(math::tanh(a), (1 << 13) + 1, 0.0);

    out.bits(math::cvt_f16x2(a, b));
    out.bits(math::cvt_bf16x2(a, b));
    out.float(math::cvt_f32_f16(bits[0]));
    out.bits(math::fma_f16x2(bits[0], bits[1], bits[2]));
    out.bits(math::fma_bf16x2(bits[0], bits[1], bits[2]));
    // Subnormal factors, as in decoding NVFP4.
    out.bits(math::fma_f16x2(bits[0] & 0x8e00_8e00, bits[1], 0x8000_8000));
    out.bits(math::fma_bf16x2(bits[0] & 0x81c0_81c0, bits[1], 0x8000_8000));
}
