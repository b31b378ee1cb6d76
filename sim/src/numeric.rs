//! Float formats and functions as the GPU has them. None branches, so that loops over lanes vectorise.

/// The NaN that every f32 instruction gives.
const NAN: u32 = 0x7fff_ffff;
const SIGN: u32 = 1 << 31;

/// A 16-bit float format.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Half {
    F16,
    Bf16,
}

impl Half {
    /// The value of the low 16 bits.
    #[inline(always)]
    pub fn widen(self, bits: u32) -> f32 {
        if self == Self::Bf16 {
            return f32::from_bits(bits << 16);
        }
        let shifted = (bits & 0x7fff) << 13;
        let magnitude = match bits & 0x7c00 {
            0 => ((bits & 0x3ff) as i32 as f32 * power_of_two(-24)).to_bits(),
            0x7c00 => shifted | 0x7f80_0000,
            _ => shifted + (112 << 23),
        };
        f32::from_bits(magnitude | (bits << 16 & SIGN))
    }

    /// Rounds to nearest, ties to even.
    #[inline(always)]
    pub fn narrow(self, value: f32) -> u32 {
        let (sign, magnitude) = (value.to_bits() >> 16 & 0x8000, value.abs());
        let rounded = match self {
            Self::Bf16 => drop_bits(magnitude.to_bits(), 16),
            Self::F16 => narrow_magnitude(magnitude, 10, 15).min(0x7c00),
        };
        if value.is_nan() { 0x7fff } else { sign | rounded }
    }

    pub fn max_finite(self) -> f32 {
        self.widen(if self == Self::F16 { 0x7bff } else { 0x7f7f })
    }
}

/// How an MMA reads 16 bits of an operand. A sum over K may take any order, so an MMA on 32 e4m3 values is two on 16:
/// one takes the low byte of every 16 bits, and the other the high byte.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Multiplicand {
    Half(Half),
    E4m3 { shift: u32 },
}

impl Multiplicand {
    /// The value that it takes from the low 16 bits.
    #[inline(always)]
    pub fn widen(self, bits: u32) -> f32 {
        match self {
            Self::Half(half) => half.widen(bits),
            Self::E4m3 { shift } => widen_e4m3(bits >> shift),
        }
    }
}

#[inline(always)]
fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((exponent + 127) as u32) << 23)
}

/// Shifts right, rounding to nearest even.
#[inline(always)]
fn drop_bits(bits: u32, count: u32) -> u32 {
    bits.wrapping_add((1 << (count - 1)) - 1 + (bits >> count & 1)) >> count
}

/// Encodes a magnitude in a format with this many mantissa bits and this bias. It does not saturate.
#[inline(always)]
fn narrow_magnitude(magnitude: f32, mantissa: u32, bias: i32) -> u32 {
    // The last place of `anchor` is the format's smallest subnormal, so the addition does the rounding.
    let anchor = power_of_two(24 - bias - mantissa as i32);
    let subnormal = (magnitude + anchor).to_bits().wrapping_sub(anchor.to_bits());
    let normal = drop_bits(magnitude.to_bits().wrapping_sub(((127 - bias) as u32) << 23), 23 - mantissa);
    if magnitude < power_of_two(1 - bias) { subnormal } else { normal }
}

/// The value of the low 8 bits, as e4m3.
#[inline(always)]
pub fn widen_e4m3(bits: u32) -> f32 {
    let value = Half::F16.widen((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256.0;
    if bits & 0x7f == 0x7f { f32::NAN } else { value }
}

/// Rounds to the nearest e4m3, saturating at 448.
#[inline(always)]
pub fn narrow_e4m3(value: f32) -> u32 {
    let rounded = value.to_bits() >> 24 & 0x80 | narrow_magnitude(value.abs(), 3, 7).min(0x7e);
    if value.is_nan() { 0x7f } else { rounded }
}

/// Rounds to odd, after which rounding again to a shorter format gives what rounding once would.
#[inline(always)]
pub fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    let toward_zero = nearest.to_bits().wrapping_sub(u32::from(f64::from(nearest).abs() > value.abs()));
    f32::from_bits(toward_zero | u32::from(f64::from(nearest) != value))
}

/// `a * b + c`, rounded to odd. The product is exact in an f64, but a small addend can vanish from the sum.
#[inline(always)]
pub fn fma_to_odd(a: f32, b: f32, c: f32) -> f32 {
    let (product, addend) = (f64::from(a) * f64::from(b), f64::from(c));
    let sum = product + addend;
    // Knuth's two-sum gives what the addition lost, or NaN if the sum is not finite.
    let kept = sum - product;
    let lost = (product - (sum - kept)) + (addend - kept);
    let inexact = lost.abs() > 0.0;
    let toward_zero = sum.to_bits().wrapping_sub(u64::from(inexact & ((lost < 0.0) != (sum < 0.0))));
    round_to_odd(f64::from_bits(toward_zero | u64::from(inexact)))
}

/// How an f32 instruction treats what it reads and writes.
#[derive(Clone, Copy)]
pub struct Single {
    /// `.ftz`: subnormals become zero.
    pub flush: bool,
    /// `.sat`: results are clamped to 0..=1, and NaN becomes 0.
    pub saturate: bool,
}

impl Single {
    #[inline(always)]
    pub fn read(self, bits: u32) -> f32 {
        f32::from_bits(if self.flush & (bits & 0x7f80_0000 == 0) { bits & SIGN } else { bits })
    }

    #[inline(always)]
    pub fn write(self, value: f32) -> u32 {
        let clamped = if value > 0.0 { value.min(1.0) } else { 0.0 };
        let value = if self.saturate { clamped } else { value };
        if value.is_nan() { NAN } else { self.read(value.to_bits()).to_bits() }
    }
}

/// `min` or `max`: -0 is below +0, and a NaN loses unless `keep_nan` is set.
#[inline(always)]
pub fn extremum(a: f32, b: f32, largest: bool, keep_nan: bool) -> f32 {
    let key = |x: f32| x.to_bits() as i32 ^ (x.to_bits() as i32 >> 31 & i32::MAX);
    let ordered = if (key(a) > key(b)) == largest { a } else { b };
    let with_nan = if a.is_nan() == keep_nan { a } else { b };
    if a.is_nan() | b.is_nan() { with_nan } else { ordered }
}

/// 2^x within one unit in the last place, and exact at integers.
#[inline(always)]
pub fn exp2(x: f32) -> f32 {
    const ROUNDER: f32 = 12_582_912.0;
    let x = x.clamp(-160.0, 130.0);
    let whole = (x + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32 % 256;
    let y = (x - whole as f32) * std::f32::consts::LN_2;
    let mut series = 1.0 / 5040.0;
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = y.mul_add(series, 1.0 / factorial);
    }
    series * power_of_two(whole / 2) * power_of_two(whole - whole / 2)
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;

    #[test]
    fn halves_convert_as_the_half_crate_does() {
        for bits in 0..=u16::MAX {
            let (ours, theirs) = (Half::F16.widen(bits.into()), f16::from_bits(bits).to_f32());
            assert!(ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan(), "{bits:#x}");
        }
        let near_ties = (0..1u32 << 20).flat_map(|top| [0, 1, 0xfff].map(|low| top << 12 | low));
        for value in near_ties.map(f32::from_bits).filter(|value| !value.is_nan()) {
            assert_eq!(Half::F16.narrow(value), f16::from_f32(value).to_bits().into(), "{value}");
            assert_eq!(Half::Bf16.narrow(value), bf16::from_f32(value).to_bits().into(), "{value}");
        }
    }

    #[test]
    fn e4m3_round_trips_and_saturates() {
        assert_eq!([0x38, 0x7e, 0x01].map(widen_e4m3), [1.0, 448.0, 1.0 / 512.0]);
        assert!((0..0xff).all(|code| narrow_e4m3(widen_e4m3(code)) == code));
        assert_eq!([1e9, f32::NEG_INFINITY, 1.0625, 1.1875].map(narrow_e4m3), [0x7e, 0xfe, 0x38, 0x3a]);
    }

    #[test]
    fn exp2_is_within_one_place() {
        for step in -150_000..129_000 {
            let x = step as f32 / 1000.0;
            assert!(exp2(x).to_bits().abs_diff((f64::from(x).exp2() as f32).to_bits()) <= 1, "{x}");
        }
        assert_eq!([f32::NEG_INFINITY, 0.0, f32::INFINITY].map(exp2), [0.0, 1.0, f32::INFINITY]);
        assert!(exp2(f32::NAN).is_nan());
    }
}
