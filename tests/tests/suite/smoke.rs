//! Every kernel family in a few small launches: the subset to run under compute-sanitizer.

use ferrofuse::DType;
use ferrofuse_tests::attention::{AttentionCase, Keys};
use ferrofuse_tests::dual_gemm::{Epilogue, GemmCase, KINDS};
use ferrofuse_tests::merge::MergeCase;
use ferrofuse_tests::quantize::QuantizeCase;
use ferrofuse_tests::{Case, Layout, Outcome, Suite, Target, check_cases, register};
use itertools::iproduct;

pub fn register(suite: &mut Suite) {
    register!(suite.each_path: dual_gemm, attention, merge, quantize);
}

fn dual_gemm(target: &Target) -> Outcome {
    let mut cases = iproduct!(KINDS, [[200, 136, 336], [3, 24, 4096]])
        .map(|(types, sizes)| GemmCase::new(types, sizes))
        .collect::<Vec<_>>();
    cases.extend(KINDS.map(|types| GemmCase::grouped(types, &[70, 0, 3], 40, 128)));
    cases.push(GemmCase { layout: Layout::Unaligned, ..GemmCase::new(KINDS[0], [20, 21, 99]) });
    for (types, sizes) in iproduct!(KINDS, [[70, 40, 144], [3, 24, 1024]]) {
        let epilogues = [Epilogue::Gated, Epilogue::LinearF32, Epilogue::Normalised];
        cases.extend(epilogues.map(|epilogue| GemmCase::new(types, sizes).with_epilogue(epilogue)));
    }
    check_cases(target, cases)
}

fn attention(target: &Target) -> Outcome {
    let case = |lengths: &[(usize, usize)]| AttentionCase {
        heads: (2, 1),
        causal: true,
        spare: (0, 3),
        ..AttentionCase::new(lengths)
    };
    let cases = [
        case(&[(200, 450)]),
        AttentionCase { d: 128, splits: Some(2), ..case(&[(70, 300)]) },
        AttentionCase { d: 128, splits: Some(3), ..case(&[(1, 700)]) },
        case(&[(1, 700), (130, 200), (2, 0)]).with_keys(Keys::Paged(16)),
        case(&[(1, 90), (70, 100)]).with_keys(Keys::Paged(5)),
    ];
    check_cases(target, cases)
}

fn merge(target: &Target) -> Outcome {
    MergeCase::new(DType::Bf16, [2, 5, 3, 72]).check(target).map(drop)
}

fn quantize(target: &Target) -> Outcome {
    check_cases(
        target,
        QuantizeCase::DIRECTIONS.map(|direction| QuantizeCase::new(direction, DType::Bf16, [2, 9, 80])),
    )
}
