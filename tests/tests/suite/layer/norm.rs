//! RMSNorm.

use ferrofuse::DType::{Bf16, F16, F32};
use ferrofuse_tests::layer::{Norm, NormCase, NormInputs};
use ferrofuse_tests::{Case, HALF_TYPES, Layout, Outcome, Suite, Target};
use ferrofuse_tests::{check_all, check_cases, name, register, same};

use crate::determinism::replays;

pub fn register(suite: &mut Suite) {
    suite.seeded(&name!(random), 400, 48, |target, seed| NormCase::draw(seed).check(target).map(drop));
    register!(suite.each_path: edges_of_the_row_length, a_row_depends_on_nothing_else, extreme_rows, empty, graph);
    register!(suite.gpu_only: prefill);
    register!(suite.alone: far_strides);
}

/// Where a row outgrows a lane, a warp, and the registers of a CTA.
fn edges_of_the_row_length(target: &Target) -> Outcome {
    let widths = [1, 7, 32, 40, 1024, 1032, 4096, 16_384, 16_392, 40_001];
    check_cases(target, widths.map(|width| NormCase { residual: true, ..NormCase::new(Bf16, &[2, width]) }))
}

/// Neither the other rows, nor the layout, nor the weights' type changes a bit, though the last two change the path.
fn a_row_depends_on_nothing_else(target: &Target) -> Outcome {
    check_all([64, 576, 4096], |width| {
        let case = NormCase { residual: true, ..NormCase::new(F16, &[5, width]) };
        let inputs = case.inputs();
        let all = case.check_with(target, &inputs)?;
        for other in [
            NormCase { layout: Layout::Unaligned, seed: 1, ..case.clone() },
            NormCase { norm: Norm::new(F32), ..case.clone() },
        ] {
            NormCase::same_bits(&other.check_with(target, &inputs)?, &all)?;
        }
        let last = |data: &[f32]| data[4 * width..].to_vec();
        let alone = NormInputs { x: last(&inputs.x), residual: last(&inputs.residual), ..inputs };
        let [out, _] = NormCase { shape: vec![width], ..case }.check_with(target, &alone)?;
        same("the last row alone", &out.bits, &all[0].bits[4 * width..])
    })
}

/// Rows of zeros, of f16's largest values and of its subnormals, and rows with a NaN or an infinity, which must not
/// reach the rows that share their warp.
fn extreme_rows(target: &Target) -> Outcome {
    check_all(
        HALF_TYPES.into_iter().flat_map(|dtype| [(dtype, false), (dtype, true)]),
        |(dtype, residual)| {
            let case = NormCase { residual, ..NormCase::new(dtype, &[7, 64]) };
            let mut inputs = case.inputs();
            for (row, value) in [0.0, 65_504.0, 1e-7].into_iter().enumerate() {
                inputs.x[64 * row..][..64].fill(value);
                inputs.residual[64 * row..][..64].fill(value);
            }
            (inputs.x[3 * 64 + 9], inputs.x[5 * 64 + 63]) = (f32::NAN, f32::NEG_INFINITY);
            case.check_with(target, &inputs).map(drop)
        },
    )
}

fn empty(target: &Target) -> Outcome {
    check_cases(target, [[0, 8], [3, 0]].map(|shape| NormCase::new(F16, &shape)))
}

fn graph(target: &Target) -> Outcome {
    replays(target, &[0, 1].map(|seed| NormCase { seed, residual: true, ..NormCase::new(Bf16, &[3, 2048]) }))
}

fn prefill(target: &Target) -> Outcome {
    check_cases(target, [NormCase::new(Bf16, &[2048, 4096]), NormCase::new(F16, &[2100, 32, 128])])
}

fn far_strides(target: &Target) -> Outcome {
    target.require_memory(25)?;
    let case =
        |dim| NormCase { layout: Layout::Far(dim), residual: true, ..NormCase::new(Bf16, &[3, 3, 64]) };
    check_cases(target, [0, 1].map(case))
}
