//! The linear layer: alpha, bias, residual and f32 output, in every form and format.

use anyhow::ensure;
use ferrofuse::DType::{Bf16, F16, F32, Nvfp4};
use ferrofuse_tests::dual_gemm::{Bias, Epilogue, Factor, GemmCase, KINDS, Residual};
use ferrofuse_tests::{
    Case, FLOAT_TYPES, Layout, Outcome, Random, Suite, Target, check_all, check_cases, register,
};
use itertools::iproduct;

use super::{ONE, first_elements, gives, in_every_form, varied};

pub fn register(suite: &mut Suite) {
    register!(suite.each_path:
        known_value, every_type, every_form, any_n, blocked_scales, few_rows, unaligned, split_k, rounds_once);
}

const RESIDUALS: [Residual; 5] =
    [Residual::Absent, Residual::InPlace, Residual::Of(F16), Residual::Of(Bf16), Residual::Of(F32)];

/// Half of the cases have an f32 result. All have a bias and a residual.
fn with_all_options(cases: impl Iterator<Item = GemmCase>) -> impl Iterator<Item = GemmCase> {
    cases.map(|case| {
        let epilogue = if case.seed.count_ones() % 2 == 0 { Epilogue::Linear } else { Epilogue::LinearF32 };
        case.with_epilogue(epilogue)
    })
}

/// Alpha scales the product alone: 2 * 4 + 16 + 32.
fn known_value(target: &Target) -> Outcome {
    check_all(iproduct!(KINDS, &RESIDUALS[1..]), |(types, &residual)| {
        let (alphas, biases) = (Factor::Host, [Some(Bias::Shared(Bf16)), None]);
        let case = GemmCase { alphas, biases, residual, ..GemmCase::new(types, [1, 1, 16]).linear() };
        let mut inputs = first_elements(&case, [ONE, 6, 0]);
        (inputs.alphas[0], inputs.biases[0], inputs.residual) = (vec![2.0], vec![16.0], vec![32.0]);
        gives(target, &case, &inputs, 56.0)
    })
}

fn every_type(target: &Target) -> Outcome {
    let operands = [(F16, F16), (Bf16, Bf16), (F16, Nvfp4), (Bf16, Nvfp4), (Nvfp4, Nvfp4)];
    let cases =
        iproduct!(operands, FLOAT_TYPES, RESIDUALS).zip(0..).map(|(((a, weights), c, residual), index)| {
            let bias = FLOAT_TYPES.get(index % 4).map(|&dtype| Bias::Shared(dtype));
            let m = [3, target.scaled(130, 40), 20][index % 3];
            GemmCase {
                biases: [bias, None],
                residual,
                ..GemmCase::new((a, weights, c), [m, 40, 48]).linear()
            }
        });
    check_cases(target, varied(cases))
}

fn every_form(target: &Target) -> Outcome {
    let sizes = target.scaled([[5, 263, 272], [150, 520, 80]], [[5, 23, 48], [40, 72, 16]]);
    let cases = iproduct!(KINDS, sizes, [Residual::InPlace, Residual::Of(F32)]).flat_map(
        |(types, sizes, residual)| {
            let biases = [Some(Bias::Each(types.2)), None];
            in_every_form(types, sizes).map(|case| GemmCase { biases, residual, ..case.linear() })
        },
    );
    check_cases(target, varied(cases))
}

/// The kernels take the weights as two halves, which an odd N makes unequal, and N = 1 leaves one of them empty.
fn any_n(target: &Target) -> Outcome {
    let widths: &[usize] = target.scaled(
        &[1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 33, 63, 65, 127, 128, 129, 130, 255, 257, 383, 513, 1001],
        &[1, 2, 3, 9, 17, 65, 129, 257],
    );
    let cases = iproduct!(KINDS, [2, 70], widths).zip(0..);
    let cases = cases.map(|((types, m, &n), seed)| GemmCase { seed, ..GemmCase::new(types, [m, n, 32]) });
    check_cases(target, with_all_options(cases))
}

fn blocked_scales(target: &Target) -> Outcome {
    let cases = iproduct!([Bf16, Nvfp4], [1, 31, 130, 256, 301]).flat_map(|(a, n)| {
        let [plain, _, _, grouped] = in_every_form((a, Nvfp4, Bf16), [target.scaled(70, 3), n, 80]);
        [plain, grouped].map(|case| GemmCase { blocked: true, ..case.linear() })
    });
    check_cases(target, varied(cases))
}

/// The row counts of decoding, on aligned 16-bit operands, with every epilogue.
fn few_rows(target: &Target) -> Outcome {
    let counts: &[usize] = target.scaled(&[1, 2, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33], &[1, 8, 9, 17, 32]);
    let shapes = target.scaled(
        [[1032, 2048], [523, 1088], [20_000, 128], [523, 1096]],
        [[72, 256], [23, 576], [200, 64], [23, 40]],
    );
    let cases =
        iproduct!(counts, Epilogue::ALL, [F16, Bf16]).zip(0..).map(|((&m, epilogue, dtype), seed)| {
            let mut random = Random::new(seed);
            let ([n, k], layout) = (random.pick(&shapes), random.pick(&[Layout::Dense, Layout::Strided]));
            let case = GemmCase::new((dtype, dtype, dtype), [m, n, k]);
            GemmCase { seed, layout, ..case }.with_epilogue(epilogue)
        });
    check_cases(target, cases)
}

/// Everything at odd addresses and strides, or only the weights, or only what has a row for each token.
fn unaligned(target: &Target) -> Outcome {
    let (dense, odd) = (Layout::Dense, Layout::Unaligned);
    let layouts = [(odd, odd), (odd, dense), (dense, odd)];
    let cases = iproduct!(KINDS, [2, 70], layouts, 0..target.scaled(8, 2)).zip(0..);
    let cases = cases.map(|((types, m, (layout, rows), _), seed)| GemmCase {
        seed,
        layout,
        row_layout: Some(rows),
        ..GemmCase::new(types, [m, 40, 64])
    });
    check_cases(target, with_all_options(cases))
}

/// The bias and the residual are added once, and no split reads C after another has written it.
fn split_k(target: &Target) -> Outcome {
    let sizes = target.scaled(
        [[1, 128, 8192], [40, 263, 14_336], [200, 72, 4096]],
        [[1, 16, 2048], [40, 7, 1040], [70, 8, 528]],
    );
    let cases = iproduct!(KINDS, sizes).flat_map(|(types, sizes)| {
        let [plain, _, batched, grouped] = in_every_form(types, sizes);
        [plain, if sizes[0] == 1 { batched } else { grouped }]
    });
    let cases: Vec<GemmCase> = with_all_options(varied(cases)).collect();
    let is_split = |case: &GemmCase| case.plan(&target.device).is_ok_and(|plan| plan.splits() > 1);
    ensure!(cases.iter().any(is_split), "none of these cases splits K");
    check_cases(target, cases)
}

/// The product is 4,097, which neither 16-bit type holds, and the residual takes 4,096 away again.
fn rounds_once(target: &Target) -> Outcome {
    check_all(iproduct!([F16, Bf16], [1, 70], &RESIDUALS[1..]), |(dtype, m, &residual)| {
        let case = GemmCase { residual, ..GemmCase::new((dtype, dtype, dtype), [m, 16, 8]).linear() };
        let mut inputs = case.inputs();
        let row = [64.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0];
        (inputs.operands[0].values, inputs.operands[1].values) = (row.repeat(m), row.repeat(16));
        inputs.residual.fill(-4096.0);
        gives(target, &case, &inputs, 1.0)
    })
}
