//! The GEMM references against values worked out on paper, and their accuracy rules against wrong results.

use anyhow::{Result, ensure};
use ferrofuse::Activation::{GeluTanh, GptOss, Silu};
use ferrofuse::DType;
use ferrofuse::reference::{DualGemm, Expected, Linear, Pick, Values};
use ferrofuse_tests::{HALF_TYPES, Halves, Outcome, Random, Suite, check_all, passes, register};
use half::{bf16, f16};
use itertools::iproduct;

use crate::references::holds;

pub fn register(suite: &mut Suite) {
    register!(suite.once:
        dual_gemm_forms, dual_gemm_rule, activations, limits_and_biases, linear_forms, norms, allowed_errors,
        wrong_gates_fail, wrong_norms_fail, a_result_is_rounded_where_it_lies, bad_arguments);
}

const SILU_1: f64 = 0.731_058_578_630_004_9;
const SILU_2: f64 = 1.761_594_155_955_764_7;

fn gated(problem: DualGemm) -> Result<Expected> {
    Ok(problem.evaluate(Pick::All, Pick::All)?)
}

fn linear(problem: Linear) -> Result<Expected> {
    Ok(problem.evaluate(Pick::All, Pick::All)?)
}

fn dual_gemm_forms() -> Outcome {
    let (a, gate, up) = (vec![1.0, 2.0], vec![1.0, 0.5], vec![3.0, 5.0]);
    holds(&gated(DualGemm::new(&a, &gate, &up, [1, 1, 2]))?, &[13.0 * SILU_2])?;
    holds(&gated(DualGemm::new(&a, &gate, &up, [1, 1, 2]).alphas(&[0.5], &[-2.0]))?, &[-26.0 * SILU_1])?;
    holds(&gated(DualGemm::new(&a, &gate, &up, [1, 1, 1]).batched(2))?, &[3.0 * SILU_1, 10.0 * SILU_1])?;
    let grouped = DualGemm::new(&a, &gate, &up, [2, 1, 1]).grouped(&[1, 1, 2]).alphas(&[9.0, 2.0], &[1.0]);
    holds(&gated(grouped)?, &[0.0, 10.0 * SILU_2])
}

fn dual_gemm_rule() -> Outcome {
    let (ones, up) = (vec![1.0; 2], vec![2.0, 1e5]);
    let expected = DualGemm::new(&ones[..1], &ones, &up, [1, 2, 1]).evaluate(Pick::All, Pick::All)?;
    let off_by = |ulps| f16::from_bits(f16::from_f64(2.0 * SILU_1).to_bits() + ulps);
    let right = expected.compare(&vec![off_by(0), f16::INFINITY])?;
    ensure!(right.passed() && right.overflowed() == 1, "73,106 overflows f16: {right}");
    let wide = expected.compare(&vec![bf16::from_f64(2.0 * SILU_1), bf16::from_f64(1e5 * SILU_1)])?;
    ensure!(wide.passed() && wide.overflowed() == 0, "{wide}");
    ensure!(expected.compare(&vec![f16::NAN, f16::NEG_INFINITY])?.wrong() == 2);
    ensure!(expected.compare(&vec![bf16::from_f64(2.0 * SILU_1), bf16::INFINITY])?.wrong() == 1);
    let comparison = expected.compare(&vec![off_by(2), f16::INFINITY])?;
    ensure!(
        comparison.worst().is_some_and(|worst| worst.index == [0, 0] && worst.share > 1.0),
        "{comparison}"
    );
    ensure!(comparison.to_string().starts_with("1 of 2 elements wrong"), "{comparison}");
    ensure!(expected.with_tolerance(0.0, 1e-2).compare(&vec![off_by(2), f16::INFINITY])?.passed());
    Ok(())
}

fn activations() -> Outcome {
    let (one, gate, up) = (vec![1.0], vec![1.0, -1.0, 2.0, 0.0], vec![2.0; 4]);
    let problem = DualGemm::new(&one, &gate, &up, [1, 4, 1]);
    // tanh(0.797885 * 1.044715) is 0.682384, and tanh(0.797885 * 2.35772) is 0.954598.
    holds(&gated(problem.activation(GeluTanh))?, &[1.682_384, -0.317_616, 3.909_195_4, 0.0])?;
    // sigmoid(1.702) is 0.845796, and sigmoid(3.404) is 0.967829.
    holds(&gated(problem.activation(GptOss))?, &[2.537_387_3, -0.462_612_7, 5.806_975_9, 0.0])
}

fn limits_and_biases() -> Outcome {
    // The limit holds the gate from above only, and up from both sides. gpt-oss adds its 1 after that.
    let (one, gate, up) = (vec![1.0], vec![9.0, -2.0, f32::INFINITY], vec![9.0, -9.0, 0.5]);
    let problem = DualGemm::new(&one, &gate, &up, [1, 3, 1]).limit(1.0);
    holds(&gated(problem)?, &[SILU_1, 2.0 - SILU_2, SILU_1 / 2.0])?;
    holds(&gated(problem.activation(GptOss))?, &[1.691_591_5, 0.0, 1.268_693_6])?;
    let (gate, up) = (vec![f32::NAN, 1.0], vec![1.0, f32::NAN]);
    let spoilt = gated(DualGemm::new(&one, &gate, &up, [1, 2, 1]).limit(7.0))?.to_vec();
    ensure!(spoilt.iter().all(|x| x.is_nan()), "a limit hid a NaN: {spoilt:?}");

    // A bias comes after the alpha and before the limit. The gate's is shared, and up has one for each batch.
    let ones = vec![1.0; 2];
    let problem = DualGemm::new(&ones, &ones, &ones, [1, 1, 1]).batched(2).alphas(&[3.0], &[2.0]);
    let biased = problem.biases(Some(&[-1.0]), Some(&[1.0, -7.0]));
    holds(&gated(biased)?, &[3.0 * SILU_2, -5.0 * SILU_2])?;
    holds(&gated(biased.limit(2.5))?, &[2.5 * SILU_2, -2.5 * SILU_2])
}

fn linear_forms() -> Outcome {
    let (a, b, residual) = (vec![1.0, 2.0], vec![3.0, 5.0, 7.0, 11.0], vec![100.0, 200.0, 300.0, 400.0]);
    let plain = Linear::new(&a, &b, [1, 2, 2]);
    holds(&linear(plain)?, &[13.0, 29.0])?;
    holds(&linear(plain.alpha(&[-2.0]).bias(&[0.5, 1.5]).residual(&residual[..2]))?, &[74.5, 143.5])?;
    let batched = Linear::new(&a, &b, [1, 2, 1]).batched(2).residual(&residual);
    holds(&linear(batched.bias(&[1.0, 2.0]))?, &[104.0, 207.0, 315.0, 424.0])?;
    let grouped = Linear::new(&a, &b, [2, 2, 1]).grouped(&[1, 1, 2]).alpha(&[9.0, 2.0]);
    holds(&linear(grouped.bias(&[1.0, 2.0, 3.0, 4.0]))?, &[0.0, 0.0, 31.0, 48.0])?;
    let no_terms = Linear::new(&a[..0], &b[..0], [1, 2, 0]).bias(&[1.0, 2.0]).residual(&residual[..2]);
    holds(&linear(no_terms)?, &[101.0, 202.0])
}

fn norms() -> Outcome {
    // The mean square is 12.5, so with eps the row is divided by 4, and then weighted by 2 and by 0.5.
    let (a, b, weight) = (vec![3.0, 4.0], vec![1.0, 1.0], [1.0, -0.5]);
    holds(&linear(Linear::new(&a, &b, [1, 1, 2]).rms_norm(&weight, 3.5, 1.0))?, &[2.0])?;
    holds(&gated(DualGemm::new(&a, &b, &b, [1, 1, 2]).rms_norm(&weight, 3.5, 1.0))?, &[2.0 * SILU_2])
}

/// The tolerances themselves. The sums cancel, so that the last place of an f32 result adds next to nothing.
fn allowed_errors() -> Outcome {
    let (a, gate, up, residual) = (vec![1.0, 1.0], vec![101.0, -100.0], vec![51.0, -49.0], vec![-30.0]);
    let dual = DualGemm::new(&a, &gate, &up, [1, 1, 2]);
    let silu_slope_at_1 = 0.927_670_5;
    let rules = [
        (gated(dual)?, 201.0 * 2.0 + 100.0 * SILU_1),
        (gated(dual.limit(7.0))?, 201.0 * silu_slope_at_1 * 2.0 + 100.0 * SILU_1),
        // Up is well past this limit, so its error does not reach the result.
        (gated(dual.limit(1.5))?, 201.0 * silu_slope_at_1 * 1.5),
        (linear(Linear::new(&a, &gate, [1, 1, 2]).alpha(&[-2.0]).bias(&[33.0]).residual(&residual))?, 465.0),
    ];
    check_all(rules, |(expected, magnitude)| {
        let allowed = expected.compare(&vec![0.0])?.worst().map_or(0.0, |worst| worst.allowed);
        ensure!((allowed / (4e-6 * magnitude) - 1.0).abs() < 1e-3, "{allowed} is not 4e-6 of {magnitude}");
        Ok(())
    })
}

fn rounded(dtype: DType, expected: &Expected) -> Halves {
    Halves::new(dtype, &expected.to_vec().into_iter().map(|x| x as f32).collect::<Vec<_>>())
}

/// Fails unless `expected` rejects `result` in at least a tenth of its elements.
fn rejects(expected: &Expected, result: Values, fault: &str) -> Outcome {
    let comparison = expected.compare(result)?;
    ensure!(10 * comparison.wrong() >= comparison.checked(), "{fault} is hardly seen: {comparison}");
    Ok(())
}

fn wrong_gates_fail() -> Outcome {
    let (mut random, sizes @ [m, n, k]) = (Random::new(4), [8, 64, 256]);
    let [a, gate, up, bias1, bias2] = [m * k, n * k, n * k, n, n].map(|count| random.normals(count));
    let plain = DualGemm::new(&a, &gate, &up, sizes).alphas(&[0.125], &[0.125]);
    let right = plain.activation(GeluTanh).limit(2.0).biases(Some(&bias1), Some(&bias2));
    let expected = gated(right)?;
    passes("the rounded reference", &expected.compare(rounded(DType::Bf16, &expected).values())?)?;
    let faults = [
        ("SiLU for GELU", right.activation(Silu)),
        ("gpt-oss's gate for GELU", right.activation(GptOss)),
        ("a limit that is 2% off", right.limit(2.04)),
        ("swapping the biases", right.biases(Some(&bias2), Some(&bias1))),
        ("losing a bias", right.biases(Some(&bias1), None)),
    ];
    check_all(faults, |(fault, wrong)| {
        rejects(&expected, rounded(DType::Bf16, &gated(wrong)?).values(), fault)
    })
}

/// Both of the roundings that a kernel may do pass, and small faults in the norm do not.
fn wrong_norms_fail() -> Outcome {
    let (eps, offset) = (0.02, 1.0);
    check_all(iproduct!(HALF_TYPES, [24, 4096]), |(dtype, k)| {
        let (mut random, [m, n]) = (Random::new(5), [4, 32]);
        let [a, b, weight] = [m * k, n * k, k].map(|count| random.normals(count));
        let a = Halves::new(dtype, &a);
        let expected = linear(Linear::new(a.values(), &b, [m, n, k]).rms_norm(&weight, eps, offset))?;

        // As a kernel does it, in f32. A folded norm divides by the root mean square last.
        let kernel = |weight: &[f32], eps: f32, offset: f32, is_folded: bool| {
            let mut c = Vec::new();
            for x in a.to_f32().chunks(k) {
                let inverse_rms = (x.iter().map(|x| x * x).sum::<f32>() / k as f32 + eps).sqrt().recip();
                let (before, after) = if is_folded { (1.0, inverse_rms) } else { (inverse_rms, 1.0) };
                let row: Vec<f32> = x.iter().zip(weight).map(|(x, w)| x * before * (offset + w)).collect();
                let row = Halves::new(dtype, &row).to_f32();
                c.extend(b.chunks(k).map(|b| after * row.iter().zip(b).map(|(x, b)| x * b).sum::<f32>()));
            }
            c
        };
        let mut one_wrong = weight.clone();
        one_wrong[k - 1] -= 2.0;
        for is_folded in [false, true] {
            passes("a right result", &expected.compare(&kernel(&weight, eps, offset, is_folded))?)?;
            rejects(&expected, (&kernel(&weight, 0.0, offset, is_folded)).into(), "losing eps")?;
            rejects(&expected, (&kernel(&weight, eps, 0.99, is_folded)).into(), "an offset that is 1% off")?;
            rejects(&expected, (&kernel(&one_wrong, eps, offset, is_folded)).into(), "one wrong weight")?;
        }
        Ok(())
    })
}

/// The row becomes [1, 1 + 2⁻⁸ + 2⁻¹⁴], whose second element bf16 rounds up to 1 + 2⁻⁷. The exact result is nearly
/// zero, but a right one is an eighth of 2⁻⁸ from it, and rounds outwards by 0.45 of the far larger unit there.
fn a_result_is_rounded_where_it_lies() -> Outcome {
    let [coarse, fine] = [-8, -14].map(|exponent| 2f32.powi(exponent));
    let size = 0.125 * (1.0 + 0.55 / 128.0);
    let (a, b, weight) = (vec![bf16::ONE; 2], vec![-size, size], [1.0, 1.0 + coarse + fine]);
    let bias = [-size * coarse];
    let expected = linear(Linear::new(&a, &b, [1, 1, 2]).bias(&bias).rms_norm(&weight, 0.0, 0.0))?;
    let right = bf16::from_f32(size * coarse);
    passes("the right result", &expected.compare(&vec![right])?)?;
    ensure!(!expected.compare(&vec![bf16::from_bits(right.to_bits() + 2)])?.passed());
    Ok(())
}

fn bad_arguments() -> Outcome {
    let (one, two) = (vec![1.0], vec![1.0; 2]);
    let (dual, single) = (DualGemm::new(&one, &one, &one, [1, 1, 1]), Linear::new(&one, &one, [1, 1, 1]));
    let refusals = [
        (gated(dual.limit(0.0)), "limit is 0"),
        (gated(dual.limit(f32::NAN)), "limit is NaN"),
        (gated(dual.biases(None, Some(&two))), "bias2 has 2 values"),
        (gated(dual.rms_norm(&two, 0.0, 0.0)), "weight has 2 elements"),
        (linear(single.alpha(&two)), "alpha has 2 values"),
        (linear(single.bias(&[])), "bias has 0 values"),
        (linear(single.residual(&two)), "residual has 2 elements"),
        (linear(single.rms_norm(&one, -1.0, 0.0)), "eps is -1"),
    ];
    check_all(refusals, |(result, words)| {
        ensure!(result.as_ref().is_err_and(|error| error.to_string().contains(words)), "{result:?}: {words}");
        Ok(())
    })
}
