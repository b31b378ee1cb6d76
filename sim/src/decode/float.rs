//! Float arithmetic, rounded to nearest. Approximate instructions are computed more exactly than a GPU does.

use super::formula::{PerLane, narrow, wide};
use super::reader::{Decoded, Reader, Type, UNKNOWN};
use crate::numeric::{Half, Single, exp2, extremum, fma_to_odd};
use crate::program::Op;

pub fn arithmetic(reader: &mut Reader<'_>) -> Decoded<Op> {
    reader.ignore(&["rn", "approx", "full"]);
    match reader.ty()? {
        Type::F32 => single(reader),
        Type::F64 => double(reader),
        Type::Half(Half::F16) | Type::HalfPair(Half::F16) => halves::<false>(reader),
        Type::Half(Half::Bf16) | Type::HalfPair(Half::Bf16) => halves::<true>(reader),
        _ => Err(UNKNOWN.into()),
    }
}

fn on_singles<const N: usize>(reader: &mut Reader<'_>, function: impl PerLane<[f32; N], f32>) -> Decoded<Op> {
    let mode = Single { flush: reader.has("ftz"), saturate: reader.has("sat") };
    narrow(
        reader,
        #[inline(always)]
        move |bits: [u32; N]| mode.write(function(std::array::from_fn(|i| mode.read(bits[i])))),
    )
}

fn single(reader: &mut Reader<'_>) -> Decoded<Op> {
    let scalar: fn(f32) -> f32 = match reader.name {
        "add" => return on_singles(reader, |[a, b]| a + b),
        "sub" => return on_singles(reader, |[a, b]| a - b),
        "mul" => return on_singles(reader, |[a, b]| a * b),
        "div" => return on_singles(reader, |[a, b]| a / b),
        "fma" | "mad" => return on_singles(reader, |[a, b, c]| a.mul_add(b, c)),
        "neg" => return on_singles(reader, |[a]| -a),
        "abs" => return on_singles(reader, |[a]| a.abs()),
        "rcp" => return on_singles(reader, |[a]| a.recip()),
        "copysign" => return narrow(reader, |[sign, value]| sign & 1 << 31 | value & !(1 << 31)),
        "ex2" => {
            return on_singles(
                reader,
                #[inline(always)]
                |[a]| exp2(a),
            );
        }
        "min" | "max" => {
            let (largest, keep_nan) = (reader.name == "max", reader.has("NaN"));
            return on_singles(reader, move |[a, b]| extremum(a, b, largest, keep_nan));
        }
        "sqrt" => f32::sqrt,
        "rsqrt" => |a| f64::from(a).sqrt().recip() as f32,
        "lg2" => f32::log2,
        "tanh" => f32::tanh,
        "sin" => f32::sin,
        "cos" => f32::cos,
        _ => return Err(UNKNOWN.into()),
    };
    on_singles(reader, move |[a]| scalar(a))
}

fn double(reader: &mut Reader<'_>) -> Decoded<Op> {
    let value = f64::from_bits;
    let binary: fn(f64, f64) -> f64 = match reader.name {
        "fma" => return wide(reader, move |[a, b, c]| value(a).mul_add(value(b), value(c)).to_bits()),
        "add" => |a, b| a + b,
        "sub" => |a, b| a - b,
        "mul" => |a, b| a * b,
        "div" => |a, b| a / b,
        _ => return Err(UNKNOWN.into()),
    };
    wide(reader, move |[a, b]| binary(value(a), value(b)).to_bits())
}

/// Applies `function` to the low halves and to the high halves. A lone half's upper bits may hold anything.
fn on_halves<const BF16: bool, const N: usize>(
    reader: &mut Reader<'_>,
    function: impl PerLane<[f32; N], f32>,
) -> Decoded<Op> {
    narrow(
        reader,
        #[inline(always)]
        move |bits: [u32; N]| {
            let half = if BF16 { Half::Bf16 } else { Half::F16 };
            let (mut low, mut high) = ([0.0; N], [0.0; N]);
            for i in 0..N {
                (low[i], high[i]) = (half.widen(bits[i]), half.widen(bits[i] >> 16));
            }
            half.narrow(function(low)) | half.narrow(function(high)) << 16
        },
    )
}

/// An f32 has over twice a half's precision, so rounding a sum or a product to it first changes nothing.
fn halves<const BF16: bool>(reader: &mut Reader<'_>) -> Decoded<Op> {
    match reader.name {
        "add" => on_halves::<BF16, 2>(reader, |[a, b]| a + b),
        "sub" => on_halves::<BF16, 2>(reader, |[a, b]| a - b),
        "mul" => on_halves::<BF16, 2>(reader, |[a, b]| a * b),
        "fma" => on_halves::<BF16, 3>(
            reader,
            #[inline(always)]
            |[a, b, c]| fma_to_odd(a, b, c),
        ),
        "neg" => narrow(reader, |[a]| a ^ 0x8000_8000),
        "abs" => narrow(reader, |[a]| a & 0x7fff_7fff),
        "min" | "max" => {
            let (largest, keep_nan) = (reader.name == "max", reader.has("NaN"));
            on_halves::<BF16, 2>(reader, move |[a, b]| extremum(a, b, largest, keep_nan))
        }
        _ => Err(UNKNOWN.into()),
    }
}
