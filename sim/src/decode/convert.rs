//! Moves, and conversions between types and between address spaces.

use super::formula::{lanewise, narrow, wide};
use super::reader::{Decoded, Int, Reader, Type, UNKNOWN};
use crate::numeric::{Half, Single, narrow_e4m3, round_to_odd, widen_e4m3};
use crate::program::{Op, RANK_SHIFT, Space, window};

/// `mov`, which also packs and unpacks vectors.
pub fn mov(reader: &mut Reader<'_>) -> Decoded<Op> {
    let bits = reader.ty()?.bits();
    let pack = |low: u32, high: u32| low & 0xffff | high << 16;
    Ok(match (bits, &reader.results()?[..], &reader.sources()?[..]) {
        (_, &[to], &[from]) => Op::Move { to, from },
        (64, &[to], &[[low, _], [high, _]]) => Op::Move { to, from: [low, high] },
        (64, &[[low, _], [high, _]], &[from]) => Op::Move { to: [low, high], from },
        (32, &[to], &[[low, _], [high, _]]) => lanewise(to, [low, high], move |[a, b]| [pack(a, b)]),
        (32, &[[low, _], [high, _]], &[[from, _]]) => {
            lanewise([low, high], [from], |[a]| [a & 0xffff, a >> 16])
        }
        (64, &[to], &[[a, _], [b, _], [c, _], [d, _]]) => {
            lanewise(to, [a, b, c, d], move |[a, b, c, d]| [pack(a, b), pack(c, d)])
        }
        _ => return Err("it cannot pack or unpack this vector".into()),
    })
}

/// `cvta` and `mapa`.
pub fn address(reader: &mut Reader<'_>) -> Decoded<Op> {
    let (from_generic, is_parameter, space) = (reader.has("to"), reader.has("param"), reader.space());
    reader.int()?;
    match space {
        _ if reader.name == "mapa" => {
            wide(reader, |[address, rank]| address & !(0xff << RANK_SHIFT) | (rank & 0xff) << RANK_SHIFT)
        }
        Space::Shared | Space::ClusterShared if from_generic => {
            wide(reader, |[a]| a.wrapping_sub(window::SHARED))
        }
        Space::Shared | Space::ClusterShared => wide(reader, |[a]| a.wrapping_add(window::SHARED)),
        // A parameter's address is generic from the start, unless it has passed through 32 bits.
        _ if is_parameter => wide(reader, |[a]| a | window::PARAMETER),
        _ => Ok(Op::Move { to: reader.result()?, from: reader.source()? }),
    }
}

pub fn cvt(reader: &mut Reader<'_>) -> Decoded<Op> {
    match (reader.ty()?, reader.ty()?) {
        (Type::Int(to), Type::Int(from)) if reader.has("sat") => {
            wide(reader, move |[a]| clamp(from.exact(a), to))
        }
        (Type::Int(to), Type::Int(from)) => wide(reader, move |[a]| to.extend(from.extend(a))),
        (Type::HalfPair(half), Type::F32) if reader.has("rn") => {
            let limit = if reader.has("satfinite") { half.max_finite() } else { f32::INFINITY };
            let round = move |half: Half, bits: u32| {
                let value = f32::from_bits(bits);
                half.narrow(if value.abs() > limit { limit.copysign(value) } else { value })
            };
            match half {
                Half::F16 => narrow(reader, move |[a, b]| round(Half::F16, a) << 16 | round(Half::F16, b)),
                Half::Bf16 => narrow(reader, move |[a, b]| round(Half::Bf16, a) << 16 | round(Half::Bf16, b)),
            }
        }
        (Type::HalfPair(Half::F16), Type::E4m3Pair) if reader.has("rn") => {
            narrow(reader, |[a]| Half::F16.narrow(widen_e4m3(a >> 8)) << 16 | Half::F16.narrow(widen_e4m3(a)))
        }
        (Type::E4m3Pair, Type::F32) if reader.has("rn") && reader.has("satfinite") => {
            narrow(reader, |[a, b]| narrow_e4m3(f32::from_bits(a)) << 8 | narrow_e4m3(f32::from_bits(b)))
        }
        // This one is a shift, even of a NaN.
        (Type::F32, Type::Half(Half::Bf16)) if !reader.has("ftz") => narrow(reader, |[a]| a << 16),
        (Type::HalfPair(_) | Type::E4m3Pair, _) | (_, Type::HalfPair(_) | Type::E4m3Pair) => {
            Err(UNKNOWN.into())
        }
        (to, from) => scalar(reader, to, from),
    }
}

fn clamp(value: i128, to: Int) -> u64 {
    let bound = 1i128 << (to.bits - u32::from(to.signed));
    value.clamp(if to.signed { -bound } else { 0 }, bound - 1) as u64
}

/// A conversion with a float on at least one side, by way of f64.
fn scalar(reader: &mut Reader<'_>, to: Type, from: Type) -> Decoded<Op> {
    type Rounding = fn(f64) -> f64;
    let whole: [(_, Rounding); 4] =
        [("rni", f64::round_ties_even), ("rzi", f64::trunc), ("rmi", f64::floor), ("rpi", f64::ceil)];
    let round = reader.choice(&whole).unwrap_or(|value| value);
    reader.ignore(&["rn"]);
    let saturate = matches!(to, Type::F32 | Type::Int(_)) && reader.has("sat");
    let mode = Single { flush: reader.has("ftz"), saturate };
    wide(reader, move |[a]| {
        let value = round(match from {
            // Rounding twice could go wrong for an integer of more than 53 bits.
            Type::Int(int) if to == Type::F32 => (int.exact(a) as f32).into(),
            Type::Int(int) => int.exact(a) as f64,
            Type::Half(half) => half.widen(a as u32).into(),
            Type::F32 => mode.read(a as u32).into(),
            _ => f64::from_bits(a),
        });
        match to {
            Type::Int(int) if value.is_nan() && (int.bits == 64 || from == Type::F64) => 1 << (int.bits - 1),
            Type::Int(int) => clamp(value as i128, int),
            Type::Half(half) => half.narrow(round_to_odd(value)).into(),
            Type::F32 => mode.write(value as f32).into(),
            _ => value.to_bits(),
        }
    })
}
