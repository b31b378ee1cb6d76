//! Every code under every scale. Each row of A picks one column of the weights, so a result is one decoded value.

use ferrofuse::DType::{self, Bf16, F16, F32, Fp8, Int4, Mxfp4, Nvfp4};
use ferrofuse::{bf16, f16};
use ferrofuse_tests::dual_gemm::{Format, GemmCase, Inputs, Int4Packing, Scaling, Scheme};
use ferrofuse_tests::{Case, HALF_TYPES, Loaded, Outcome, Target, check_all, every, passes};
use itertools::iproduct;

const K: usize = 256;
/// The e4m3 code of 1.
const FP8_ONE: u8 = 0x38;

/// Few rows and many take different kernels.
fn row_counts(target: &Target) -> [usize; 2] {
    [16, target.scaled(K, 48)]
}

/// The case's inputs, with row `r` of A picking column `17 r` modulo K. Any 16 neighbouring rows then meet every place in
/// a word.
fn picking(case: &GemmCase) -> Inputs {
    let mut inputs = case.inputs();
    let (a, is_picked) = (&mut inputs.operands[0], |index: usize| index % K == index / K * 17 % K);
    a.values.iter_mut().enumerate().for_each(|(index, value)| *value = is_picked(index).into());
    a.codes.iter_mut().enumerate().for_each(|(index, code)| *code = FP8_ONE * u8::from(is_picked(index)));
    inputs
}

fn linear(a: DType, m: usize, n: usize, format: Format) -> GemmCase {
    GemmCase::new((a, a, F32), [m, n, K]).linear().in_format(format)
}

/// Compares every element, NaNs included.
fn check(target: &Target, case: &GemmCase, inputs: &Inputs) -> Outcome {
    case.watched(target, || {
        let c = Loaded::new(case, target, inputs)?.run()?;
        passes("decoded values", &case.expected(inputs, usize::MAX)?.compare(c.values())?)
    })
}

pub fn every_code_with_every_scale(target: &Target, format: Format) -> Outcome {
    check_all(iproduct!(HALF_TYPES, row_counts(target)), |(a, m)| {
        let case = linear(a, m, 256, format);
        match case.types.1 {
            Fp8 => fp8(target, case),
            Int4 => int4(target, case, format),
            _ => e2m1(target, &case),
        }
    })
}

/// Down each column, the weights hold every code but the two NaNs.
fn fp8(target: &Target, case: GemmCase) -> Outcome {
    check_all(Scaling::ALL.into_iter().zip([F32, Bf16, F16].into_iter().cycle()), |(scaling, dtype)| {
        let scheme =
            Scheme { scalings: [case.scheme.scalings[0], scaling], scale_types: [F32, dtype], ..case.scheme };
        let case = GemmCase { scheme, ..case.clone() };
        let mut inputs = picking(&case);
        for (index, code) in inputs.operands[1].codes.iter_mut().enumerate() {
            *code = Some((index / K + index % K) as u8).filter(|code| code & 0x7F != 0x7F).unwrap_or(0);
        }
        check(target, &case, &inputs)
    })
}

/// Row `r` of the weights repeats the 16 codes under the scale byte `r`. If one of them is not finite in A's type, the
/// zeros of A make the whole column of results NaN.
fn e2m1(target: &Target, case: &GemmCase) -> Outcome {
    let mut inputs = picking(case);
    let (weights, block) = (&mut inputs.operands[1], if case.types.1 == Mxfp4 { 32 } else { 16 });
    weights.codes = [0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE].repeat(256 * K / 16);
    weights.scales = (0..=255).flat_map(|byte| [byte].repeat(K / block)).collect();
    check(target, case, &inputs)
}

/// Random codes and zero points, under the 16-bit scales that leave every weight finite: on a GPU all of them.
fn int4(target: &Target, case: GemmCase, format: Format) -> Outcome {
    let (a, m) = (case.types.0, case.sizes[0]);
    let packings = if format == Format::Int4 { &Int4Packing::ALL[..1] } else { &Int4Packing::ALL[..] };
    let n = target.scaled(if m == K { 8192 } else { 1024 }, 128);
    check_all(
        packings.iter().zip(HALF_TYPES.into_iter().cycle()).chain([(&packings[0], Bf16)]),
        |(&int4, dtype)| {
            let scheme = Scheme { int4, group: Some(32), scale_types: [F32, dtype], ..case.scheme };
            let scheme = Scheme { repacked: format != Format::Int4, ..scheme };
            let case = GemmCase { scheme, sizes: [m, n, K], ..case.clone() };
            let mut inputs = picking(&case);
            let largest = if a == F16 { f16::MAX.to_f32() } else { bf16::MAX.to_f32() } / 16.0;
            for (index, scale) in inputs.operands[1].factors.iter_mut().enumerate() {
                // An odd step visits every pattern once.
                let bits = (index * 40_503) as u16;
                let value =
                    if dtype == F16 { f16::from_bits(bits).to_f32() } else { bf16::from_bits(bits).to_f32() };
                *scale = if value.abs() <= largest { value } else { 1.0 };
            }
            check(target, &case, &inputs)
        },
    )
}

/// One NaN code or scale in the last row of the weights, whose neighbours in memory are padding or poison.
pub fn nan_stays_in_its_column(target: &Target, format: Format) -> Outcome {
    const N: usize = 24;
    check_all(iproduct!(HALF_TYPES, [3, 40]), |(a, m)| {
        let case = GemmCase { seed: m as u64, ..GemmCase::new((a, a, a), [m, N, 160]) }.in_format(format);
        let mut inputs = case.inputs();
        let gate = &mut inputs.operands[1];
        match case.types.1 {
            Fp8 => {
                gate.codes.iter_mut().rev().take(1).for_each(|code| *code = if m == 3 { 0x7F } else { 0xFF })
            }
            Nvfp4 | Mxfp4 => gate.scales.iter_mut().rev().take(1).for_each(|scale| *scale = 0xFF),
            _ => gate.factors.iter_mut().rev().take(1).for_each(|scale| *scale = f32::NAN),
        }
        case.watched(target, || {
            let c = Loaded::new(&case, target, &inputs)?.run()?;
            every(m * N, "elements are NaN outside the last column, or not inside it", |index| {
                c.get(index).is_nan() == (index % N == N - 1)
            })
        })
    })
}
