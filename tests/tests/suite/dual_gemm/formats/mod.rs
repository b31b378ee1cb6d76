//! FP8, MXFP4, INT4 and repacked weights. A test of a GEMM is named `dual_gemm::formats::FORMAT::TEST`.

mod decoding;
mod references;
mod refusals;
mod repack;

use anyhow::ensure;
use ferrofuse::DType::{Bf16, F16, Fp8};
use ferrofuse::QkvProjection;
use ferrofuse_tests::dual_gemm::{Epilogue, Format, GemmCase, Packing, Types};
use ferrofuse_tests::layer::QkvCase;
use ferrofuse_tests::{Case, Layout, Outcome, Suite, Target, check_all, check_cases, same};
use itertools::iproduct;

use super::{in_every_form, varied};

type Test = fn(&Target, Format) -> Outcome;

const TESTS: [(&str, Test); 10] = [
    ("every_code_with_every_scale", decoding::every_code_with_every_scale),
    ("nan_stays_in_its_column", decoding::nan_stays_in_its_column),
    ("few_rows", few_rows),
    ("many_rows", many_rows),
    ("sizes_beside_the_blocks", sizes_beside_the_blocks),
    ("every_form", every_form),
    ("gate_and_up_in_one_tensor", gate_and_up_in_one_tensor),
    ("batch_invariance", batch_invariance),
    ("qkv_projection", qkv_projection),
    ("random", random),
];

pub fn register(suite: &mut Suite) {
    references::register(suite);
    refusals::register(suite);
    repack::register(suite);
    for (format, (name, test)) in iproduct!(Format::ALL, TESTS) {
        suite.each_path(&format!("dual_gemm::formats::{format:?}::{name}"), move |target| {
            test(target, format)
        });
    }
}

/// The types of case number `index`, before its format replaces the weights'.
fn types(index: usize) -> Types {
    [(Bf16, Bf16, Bf16), (F16, F16, F16), (Bf16, Bf16, F16)][index % 3]
}

/// Each case with a seed, a layout, an epilogue and a scheme of its own.
fn in_format(format: Format, cases: impl IntoIterator<Item = GemmCase>) -> impl Iterator<Item = GemmCase> {
    let epilogues = Epilogue::ALL.into_iter().cycle();
    varied(cases).zip(epilogues).map(move |(case, epilogue)| case.with_epilogue(epilogue).in_format(format))
}

fn plain(sizes: impl IntoIterator<Item = [usize; 3]>) -> impl Iterator<Item = GemmCase> {
    sizes.into_iter().enumerate().map(|(index, sizes)| GemmCase::new(types(index), sizes))
}

/// Aligned operands, as in a decoding step.
fn few_rows(target: &Target, format: Format) -> Outcome {
    let layers = target.scaled([[2200, 768], [520, 2880], [136, 7168]], [[72, 512], [136, 256], [24, 1152]]);
    let sizes = iproduct!([1, 7, 16, 17, 32], layers).map(|(m, [n, k])| [m, n, k]);
    check_cases(
        target,
        in_format(format, plain(sizes)).map(|case| GemmCase { layout: Layout::Dense, ..case }),
    )
}

fn many_rows(target: &Target, format: Format) -> Outcome {
    let sizes = target.scaled(
        [[64, 1024, 2048], [129, 520, 2880], [300, 1000, 1024], [1025, 384, 512], [2048, 2048, 768]],
        [[33, 136, 256], [64, 40, 1024], [129, 72, 384], [260, 24, 256], [130, 130, 128]],
    );
    check_cases(target, in_format(format, plain(sizes)))
}

/// K and N just beside 32, 128 and 256, where the format allows that, and no K at all.
fn sizes_beside_the_blocks(target: &Target, format: Format) -> Outcome {
    let sizes = [0, 1, 8, 31, 33, 96, 127, 129, 160, 255, 257, 400, 2880]
        .into_iter()
        .zip([3, 1, 129, 8, 127, 17, 130, 9, 257, 2, 65, 24, 5])
        .zip([2, 5, 19].into_iter().cycle())
        .map(|((k, n), m)| [m, n, k]);
    check_cases(target, in_format(format, plain(sizes)))
}

fn every_form(target: &Target, format: Format) -> Outcome {
    let sizes = target.scaled(
        [[3, 520, 1024], [150, 300, 640], [40, 136, 2880]],
        [[3, 136, 256], [40, 20, 136], [1, 9, 384]],
    );
    let cases = sizes.into_iter().enumerate().flat_map(|(index, sizes)| in_every_form(types(index), sizes));
    check_cases(target, in_format(format, cases))
}

/// With N 72, up's rows start within a block of FP8's scales, and with N 12 within a word of zero points.
fn gate_and_up_in_one_tensor(target: &Target, format: Format) -> Outcome {
    let cases =
        iproduct!([Packing::Halves, Packing::Interleaved], [[2, 72, 256], [40, 12, 136], [5, 136, 128]])
            .flat_map(|(packing, sizes @ [m, n, k])| {
                let both = [GemmCase::new(types(m), sizes), GemmCase::grouped(types(n), &[m, 0, 1], n, k)];
                both.map(|case| GemmCase { packing, ..case })
            });
    check_cases(target, varied(cases).map(|case| case.in_format(format)))
}

/// The first rows of a tall product have the bits that they have alone.
fn batch_invariance(target: &Target, format: Format) -> Outcome {
    let [m, n, k] = target.scaled([300, 520, 4096], [70, 24, 1024]);
    check_all([0, 1], |seed| {
        let tall = GemmCase { seed, batch_invariant: true, ..GemmCase::new(types(seed as usize), [m, n, k]) };
        let tall = if seed == 0 { tall } else { tall.linear() }.in_format(format);
        let short = GemmCase { sizes: [3, tall.sizes[1], tall.sizes[2]], ..tall.clone() };
        let (inputs, sized) = (tall.inputs(), short.inputs());
        let mut first = inputs.clone();
        first.operands[0].values.truncate(sized.operands[0].values.len());
        first.operands[0].codes.truncate(sized.operands[0].codes.len());
        first.operands[0].factors.truncate(sized.operands[0].factors.len());
        let (all, alone) =
            (tall.check_with(target, &inputs)?.bits(), short.check_with(target, &first)?.bits());
        same("the first rows", &all[..alone.len()], &alone)
    })
}

/// Few tokens, whose heads the GEMM's own epilogue may rotate and store, and many.
fn qkv_projection(target: &Target, format: Format) -> Outcome {
    if format == Format::Fp8Both {
        // `x` has 16 bits by its type, so there is only a refusal to check.
        let refused = QkvProjection::warm_up(&target.device, Fp8, Fp8).is_err();
        ensure!(refused, "a projection of FP8 activations is taken");
        return Ok(());
    }
    let (k, heads) = target.scaled((1024, [8, 2, 128]), (256, [2, 1, 64]));
    let cases = iproduct!([Bf16, F16], [1, 13, 40]).zip(0..).map(|((dtype, tokens), seed)| QkvCase {
        seed,
        format: Some(format),
        bias: (seed % 2 == 1).then_some(dtype),
        ..QkvCase::new(dtype, [tokens, k], heads)
    });
    check_cases(target, cases)
}

fn random(target: &Target, format: Format) -> Outcome {
    let (count, work) = target.scaled((24, 100_000_000), (16, 1_500_000));
    let first = 1000 * format as u64;
    check_cases(target, (first..first + count).map(|seed| GemmCase::draw(seed, work).in_format(format)))
}
