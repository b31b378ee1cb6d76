//! Builds warp-wide computations out of functions of one lane, and decodes comparisons.

use super::reader::{Decoded, Reader, Type};
use crate::lanes::{Lanes, vectorized};
use crate::numeric::Single;
use crate::program::{Compute, Op, Pair, Predicate, Slot, ZERO};

/// A function of one lane's values.
pub trait PerLane<In, Out>: Fn(In) -> Out + Send + Sync + 'static {}
impl<In, Out, F: Fn(In) -> Out + Send + Sync + 'static> PerLane<In, Out> for F {}

/// Computes `M` slots from `N`.
pub fn lanewise<const N: usize, const M: usize>(
    results: Pair,
    sources: [Slot; N],
    function: impl PerLane<[u32; N], [u32; M]>,
) -> Op {
    let formula = move |file: &mut [Lanes], sources: &[Slot; 6], to: Pair| {
        vectorized(
            #[inline(always)]
            || {
                let inputs: [&Lanes; N] = std::array::from_fn(|i| &file[sources[i] as usize]);
                // Results gather in a local, which the compiler knows no input can overlap.
                let mut results = [[0; 32]; M];
                for lane in 0..32 {
                    let mut values = [0; N];
                    for (value, input) in values.iter_mut().zip(inputs) {
                        *value = input[lane];
                    }
                    for (result, value) in results.iter_mut().zip(function(values)) {
                        result[lane] = value;
                    }
                }
                for (slot, result) in to.into_iter().zip(&results) {
                    file[slot as usize] = *result;
                }
            },
        );
    };
    let sources = std::array::from_fn(|i| sources.get(i).copied().unwrap_or(ZERO));
    let results = if M == 1 { [results[0], crate::program::SINK] } else { results };
    Op::Compute(Compute { formula: Box::new(formula), sources, results, strict: false })
}

#[inline(always)]
fn join(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

/// Decodes a result and `N` sources, all of at most 32 bits.
pub fn narrow<const N: usize>(reader: &mut Reader<'_>, function: impl PerLane<[u32; N], u32>) -> Decoded<Op> {
    let (result, mut sources) = (reader.result()?, [ZERO; N]);
    for source in &mut sources {
        *source = reader.word()?;
    }
    Ok(lanewise(
        result,
        sources,
        #[inline(always)]
        move |values| [function(values)],
    ))
}

/// Decodes a result and up to three sources, of any width.
pub fn wide<const N: usize>(reader: &mut Reader<'_>, function: impl PerLane<[u64; N], u64>) -> Decoded<Op> {
    let (result, mut sources) = (reader.result()?, [ZERO; 6]);
    for source in &mut sources.as_chunks_mut().0[..N] {
        *source = reader.source()?;
    }
    Ok(lanewise(
        result,
        sources,
        #[inline(always)]
        move |words| {
            let value = function(std::array::from_fn(|i| join(words[2 * i], words[2 * i + 1])));
            [value as u32, (value >> 32) as u32]
        },
    ))
}

/// The outcomes of comparing two numbers, a bit each. A comparison is the set that makes it true.
const LESS: u32 = 1;
const EQUAL: u32 = 2;
const GREATER: u32 = 4;
const UNORDERED: u32 = 8;

fn outcomes(name: &str) -> Option<u32> {
    Some(match name {
        "eq" => EQUAL,
        "ne" => LESS | GREATER,
        "lt" | "lo" => LESS,
        "le" | "ls" => LESS | EQUAL,
        "gt" | "hi" => GREATER,
        "ge" | "hs" => GREATER | EQUAL,
        "num" => LESS | EQUAL | GREATER,
        "nan" => UNORDERED,
        _ => outcomes(name.strip_suffix('u').filter(|ordered| ordered.len() == 2)?)? | UNORDERED,
    })
}

#[inline(always)]
fn outcome<T: PartialOrd>(a: T, b: T) -> u32 {
    let ordered = (u32::from(a < b) * LESS) | (u32::from(a == b) * EQUAL) | (u32::from(a > b) * GREATER);
    if ordered == 0 { UNORDERED } else { ordered }
}

/// `setp`.
pub fn comparison(reader: &mut Reader<'_>) -> Decoded<Op> {
    let wanted = reader.modifier(outcomes).ok_or("unknown comparison")?;
    // The truth table of the operation with the third operand.
    let logic = reader.choice(&[("and", 0b1000u32), ("or", 0b1110), ("xor", 0b0110)]);
    let mode = Single { flush: reader.has("ftz"), saturate: false };
    let (ty, results) = (reader.ty()?, reader.two_results()?);
    let ([a, a_high], [b, b_high]) = (reader.source()?, reader.source()?);
    let third = if logic.is_some() { reader.predicate()? } else { Predicate { slot: ZERO, negated: false } };
    let table = logic.unwrap_or(0b0110);
    let holds = move |outcome: u32| u32::from(outcome & wanted != 0);
    let combine = move |truth: u32, c: u32| table >> (truth * 2 + ((c & 1) ^ u32::from(third.negated))) & 1;
    let both = move |outcome: u32, c: u32| [combine(holds(outcome), c), combine(holds(outcome) ^ 1, c)];

    let (short, long) = ([a, b, third.slot], [a, a_high, b, b_high, third.slot]);
    let mut op = match ty {
        Type::Int(int) if int.bits <= 32 => {
            let rank = move |x: u32| (x << (32 - int.bits) ^ u32::from(!int.signed) << 31) as i32;
            lanewise(results, short, move |[a, b, c]| both(outcome(rank(a), rank(b)), c))
        }
        Type::Int(int) => lanewise(results, long, move |[a, ah, b, bh, c]| {
            both(outcome(int.rank(join(a, ah)), int.rank(join(b, bh))), c)
        }),
        Type::F32 => lanewise(results, short, move |[a, b, c]| both(outcome(mode.read(a), mode.read(b)), c)),
        Type::F64 => lanewise(results, long, move |[a, ah, b, bh, c]| {
            both(outcome(f64::from_bits(join(a, ah)), f64::from_bits(join(b, bh))), c)
        }),
        Type::Half(half) if !mode.flush => {
            lanewise(results, short, move |[a, b, c]| both(outcome(half.widen(a), half.widen(b)), c))
        }
        _ => return Err("it cannot compare this type".into()),
    };
    if let Op::Compute(compute) = &mut op {
        compute.strict = true;
    }
    Ok(op)
}
