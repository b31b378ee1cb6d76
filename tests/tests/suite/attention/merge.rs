//! The public merge of (output, LSE) pairs.

use ferrofuse::DType;
use ferrofuse_tests::attention::{AttentionCase, Inputs};
use ferrofuse_tests::merge::MergeCase;
use ferrofuse_tests::{Case, Layout, Outcome, Suite, Target, check_all, check_cases, name, register};

pub fn register(suite: &mut Suite) {
    suite.seeded(&name!(random), 60, 24, random);
    register!(suite.each_path: shared_prefix, empty_tensors);
    register!(suite.gpu_only: many_rows);
    register!(suite.alone: far_strides);
}

fn random(target: &Target, seed: u64) -> Outcome {
    MergeCase { in_place: seed.is_multiple_of(3), ..MergeCase::draw(seed) }.check(target).map(drop)
}

/// Attention over a prefix and over the rest, merged, is attention over all the keys.
fn shared_prefix(target: &Target) -> Outcome {
    check_all([0, 1, 100], |prefix| {
        let case = |keys: usize| AttentionCase { heads: (2, 1), ..AttentionCase::new(&[(5, keys)]) };
        let (whole, inputs) = (case(150), case(150).inputs());
        let part = |keys: std::ops::Range<usize>| {
            let cut = |data: &[f32]| data[keys.start * whole.d..keys.end * whole.d].to_vec();
            let part = case(keys.len())
                .check_with(target, &Inputs { k: cut(&inputs.k), v: cut(&inputs.v), ..inputs.clone() })?;
            anyhow::Ok((part.out.to_f32(), part.lse))
        };
        let merged = MergeCase::new(whole.dtype, whole.q_shape())
            .check_with(target, &[part(0..prefix)?, part(prefix..150)?])?;
        whole.verify(&inputs, &merged)
    })
}

fn empty_tensors(target: &Target) -> Outcome {
    check_cases(
        target,
        [[0, 1, 1, 8], [1, 0, 1, 8], [1, 1, 0, 8]].map(|shape| MergeCase::new(DType::F16, shape)),
    )
}

fn many_rows(target: &Target) -> Outcome {
    check_cases(
        target,
        [[70_000, 1, 1, 8], [1, 70_000, 1, 8], [1, 1, 70_000, 8]]
            .map(|shape| MergeCase::new(DType::F16, shape)),
    )
}

fn far_strides(target: &Target) -> Outcome {
    target.require_memory(25)?;
    check_cases(
        target,
        (0..3)
            .map(|dim| MergeCase { layout: Layout::Far(dim), ..MergeCase::new(DType::Bf16, [3, 3, 3, 64]) }),
    )
}
