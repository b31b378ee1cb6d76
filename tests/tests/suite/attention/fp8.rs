//! Attention on an FP8 cache.

use ferrofuse::reference::e4m3;
use ferrofuse_tests::attention::{AttentionCase, Keys, Scales};
use ferrofuse_tests::{
    Case, HALF_TYPES, Layout, Outcome, Suite, Target, check_all, check_cases, every, register,
};
use itertools::iproduct;

use super::DECODE_AND_PREFILL;

pub fn register(suite: &mut Suite) {
    register!(suite.each_path: head_sizes, every_code_is_widened_exactly, with_the_masks, queries_of_any_size);
    register!(suite.gpu_only: model_sizes);
}

fn head_sizes(target: &Target) -> Outcome {
    let sizes = [(128, 128), (64, 64), (80, 16), (256, 256), (192, 128), (512, 512), (576, 512)];
    let cases =
        iproduct!(sizes, [(1, 300), (35, 70)]).enumerate().map(|(index, ((d, dv), length))| AttentionCase {
            seed: index as u64,
            d,
            dv: Some(dv),
            v_in_k: d == 576,
            fp8: Some([Scales::PerHead, Scales::Numbers, Scales::Single][index % 3]),
            heads: (4, 2),
            causal: true,
            dtype: HALF_TYPES[index / 4 % 2],
            splits: [None, Some(1), Some(3)][index / 2 % 3],
            layout: [Layout::Dense, Layout::Strided][index / 3 % 2],
            spare: (0, 9),
            ..AttentionCase::new(&[length]).with_keys([Keys::Paged(16), Keys::Cache][(index + index / 2) % 2])
        });
    check_cases(target, cases)
}

/// With one key, the output is its value.
fn every_code_is_widened_exactly(target: &Target) -> Outcome {
    check_all(iproduct!(HALF_TYPES, DECODE_AND_PREFILL), |(dtype, sq)| {
        let case = AttentionCase {
            dtype,
            d: 128,
            heads: (2, 2),
            fp8: Some(Scales::Numbers),
            ..AttentionCase::new(&[(sq, 1)])
        };
        let mut inputs = case.inputs();
        (inputs.v, inputs.scales) = ((0..=255).map(e4m3::value).collect(), Some([vec![1.0], vec![1.0]]));
        let out = ferrofuse_tests::Loaded::new(&case, target, &inputs)?.run()?.out;
        every(sq * 256, "values are wrong", |index| {
            let (found, wanted) = (out.get(index), inputs.v[index % 256]);
            found == wanted || found.is_nan() && wanted.is_nan()
        })
    })
}

/// Decode multiplies in f16, whose range a bf16 query may be far outside of.
fn queries_of_any_size(target: &Target) -> Outcome {
    check_all([1e-25f32, 1e25], |size| {
        let case = AttentionCase {
            d: 128,
            heads: (3, 1),
            fp8: Some(Scales::Single),
            scale: Some(0.1 / size),
            ..AttentionCase::new(&[(1, 90)])
        };
        let mut inputs = case.inputs();
        let sizes = [size, 0.0, size / 1e9].into_iter();
        inputs.q.chunks_mut(128).zip(sizes).for_each(|(head, size)| head.iter_mut().for_each(|x| *x *= size));
        case.check_with(target, &inputs).map(drop)
    })
}

fn with_the_masks(target: &Target) -> Outcome {
    let cases = iproduct!([3, 40], [None, Some(2)]).map(|(sq, splits)| AttentionCase {
        fp8: Some(Scales::PerHead),
        d: 128,
        heads: (4, 2),
        causal: true,
        tree: true,
        alibi: true,
        spans: 2,
        sinks: true,
        softcap: Some(20.0),
        window: (Some(150), None),
        splits,
        ..AttentionCase::new(&[(sq, 280), (sq, 45)]).with_keys(Keys::Paged(5))
    });
    check_cases(target, cases)
}

fn model_sizes(target: &Target) -> Outcome {
    let batches: [&[_]; 4] = [&[(1, 4096); 16], &[(1, 20_000)], &[(1, 1000); 40], &[(1000, 2500), (1, 3000)]];
    let case = |lengths| AttentionCase {
        fp8: Some(Scales::PerHead),
        d: 128,
        heads: (8, 2),
        causal: true,
        ..AttentionCase::new(lengths).with_keys(Keys::Paged(16))
    };
    check_cases(target, batches.map(case))
}
