//! Integer, bit and predicate arithmetic.

use super::formula::{narrow, wide};
use super::reader::{Decoded, Int, Reader, UNKNOWN};
use crate::program::Op;

/// Decodes an operation that is written alike for 32 and 64 bits, and ignores the bits above its type.
macro_rules! either_width {
    ($reader:expr, $bits:expr, |[$($value:ident),+]| $body:expr) => {
        if $bits <= 32 {
            narrow($reader, |[$($value),+]| $body)
        } else {
            wide($reader, |[$($value),+]| $body)
        }
    };
}

/// `selp`.
pub fn select(reader: &mut Reader<'_>) -> Decoded<Op> {
    let bits = reader.ty()?.bits();
    either_width!(reader, bits, |[a, b, c]| if c & 1 == 1 { a } else { b })
}

pub fn arithmetic(reader: &mut Reader<'_>) -> Decoded<Op> {
    let int = reader.int()?;
    let bits = int.bits;
    match reader.name {
        "add" => either_width!(reader, bits, |[a, b]| a.wrapping_add(b)),
        "sub" => either_width!(reader, bits, |[a, b]| a.wrapping_sub(b)),
        "neg" => either_width!(reader, bits, |[a]| a.wrapping_neg()),
        "and" => either_width!(reader, bits, |[a, b]| a & b),
        "or" => either_width!(reader, bits, |[a, b]| a | b),
        "xor" => either_width!(reader, bits, |[a, b]| a ^ b),
        "not" => either_width!(reader, bits, |[a]| !a),
        "mul" | "mad" => multiply(reader, int),
        "abs" => wide(reader, move |[a]| (int.extend(a) as i64).unsigned_abs()),
        "min" => wide(reader, move |[a, b]| if int.rank(a) < int.rank(b) { a } else { b }),
        "max" => wide(reader, move |[a, b]| if int.rank(a) > int.rank(b) { a } else { b }),
        // The ISA leaves division by zero open. All ones is what GPUs give.
        "div" => wide(reader, move |[a, b]| int.exact(a).checked_div(int.exact(b)).unwrap_or(-1) as u64),
        "rem" => wide(reader, move |[a, b]| int.exact(a).checked_rem(int.exact(b)).unwrap_or(-1) as u64),
        "shl" | "shr" | "shf" => shift(reader, int),
        _ => bit_fields(reader, int),
    }
}

fn multiply(reader: &mut Reader<'_>, int: Int) -> Decoded<Op> {
    let full = move |a, b| int.extend(a).wrapping_mul(int.extend(b));
    let high = move |a, b| (int.exact(a).wrapping_mul(int.exact(b)) >> int.bits) as u64;
    match (reader.name, reader.one_of(&["lo", "hi", "wide"]).ok_or(UNKNOWN)?) {
        ("mul", "lo") => either_width!(reader, int.bits, |[a, b]| a.wrapping_mul(b)),
        ("mul", "wide") => wide(reader, move |[a, b]| full(a, b)),
        ("mul", _) => wide(reader, move |[a, b]| high(a, b)),
        (_, "lo") => either_width!(reader, int.bits, |[a, b, c]| a.wrapping_mul(b).wrapping_add(c)),
        (_, "wide") => wide(reader, move |[a, b, c]| full(a, b).wrapping_add(c)),
        _ => wide(reader, move |[a, b, c]| high(a, b).wrapping_add(c)),
    }
}

/// Counts are 32 bits, and shifting by the width or more shifts everything out.
fn shift(reader: &mut Reader<'_>, int: Int) -> Decoded<Op> {
    match (reader.name, int.bits, int.signed) {
        ("shl", ..=32, _) => narrow(reader, |[a, count]| a.unbounded_shl(count)),
        ("shl", ..) => wide(reader, |[a, count]| a.unbounded_shl(count as u32)),
        ("shr", 32, false) => narrow(reader, |[a, count]| a.unbounded_shr(count)),
        ("shr", _, false) => wide(reader, move |[a, count]| int.extend(a).unbounded_shr(count as u32)),
        ("shr", ..) => {
            wide(reader, move |[a, count]| (int.extend(a) as i64).unbounded_shr(count as u32) as u64)
        }
        _ => {
            let left = reader.choice(&[("l", true), ("r", false)]).ok_or(UNKNOWN)?;
            let count_mask = reader.choice(&[("wrap", 31), ("clamp", u32::MAX)]).ok_or(UNKNOWN)?;
            narrow(reader, move |[low, high, count]| {
                let count = (count & count_mask).min(32);
                let right = if left { 32 - count } else { count };
                low.unbounded_shr(right) | high.unbounded_shl(32 - right)
            })
        }
    }
}

fn bit_fields(reader: &mut Reader<'_>, int: Int) -> Decoded<Op> {
    let unsigned = Int { signed: false, ..int };
    let ones = |count: u32| !u64::MAX.unbounded_shl(count);
    match reader.name {
        "popc" => wide(reader, move |[a]| unsigned.extend(a).count_ones().into()),
        "clz" => wide(reader, move |[a]| (unsigned.extend(a).leading_zeros() + int.bits - 64).into()),
        "brev" => wide(reader, move |[a]| a.reverse_bits() >> (64 - int.bits)),
        "bfind" if !int.signed => {
            let as_shift = reader.has("shiftamt");
            wide(reader, move |[a]| match int.extend(a).checked_ilog2() {
                Some(top) => if as_shift { int.bits - 1 - top } else { top }.into(),
                None => u64::MAX,
            })
        }
        "bfe" => wide(reader, move |[a, start, len]| {
            let (a, start, len) = (int.extend(a), start as u32 & 0xff, len as u32 & 0xff);
            let shifted =
                if int.signed { (a as i64).unbounded_shr(start) as u64 } else { a.unbounded_shr(start) };
            if len == 0 { 0 } else { Int { bits: len.min(64), ..int }.extend(shifted) }
        }),
        "bfi" if int.bits == 32 => narrow(reader, move |[field, base, start, len]| {
            let mask = (ones(len & 0xff) as u32).unbounded_shl(start & 0xff);
            base & !mask | field.unbounded_shl(start & 0xff) & mask
        }),
        "prmt" => narrow(reader, |[a, b, selectors]| {
            let pick = |place: u32| {
                let selector = selectors >> (4 * place);
                let byte = if selector & 4 == 0 { a } else { b } >> (8 * (selector & 3)) & 0xff;
                (if selector & 8 == 0 { byte } else { (byte >> 7) * 0xff }) << (8 * place)
            };
            pick(0) | pick(1) | pick(2) | pick(3)
        }),
        "lop3" => narrow(reader, |[a, b, c, table]| {
            let entry = |index: u32| (table >> index & 1).wrapping_neg();
            let mux = |select: u32, set: u32, clear: u32| select & set | !select & clear;
            let by_c = |index: u32| mux(c, entry(index + 1), entry(index));
            mux(a, mux(b, by_c(6), by_c(4)), mux(b, by_c(2), by_c(0)))
        }),
        _ => Err(UNKNOWN.into()),
    }
}
