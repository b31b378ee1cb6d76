//! Head sizes of V that differ from K's, wide heads, and MLA.

use ferrofuse_tests::attention::{AttentionCase, Keys};
use ferrofuse_tests::{HALF_TYPES, Layout, Outcome, Suite, Target, check_cases, register};
use itertools::iproduct;

use super::BOTH_ALGORITHMS;

pub fn register(suite: &mut Suite) {
    register!(suite.each_path: narrower_values, wide_heads, mla, mla_with_many_heads);
    register!(suite.gpu_only: model_sizes);
}

/// Each pair of head sizes for decode and prefill, with both algorithms, on contiguous and paged keys.
fn sized(sizes: &[(usize, usize)], v_in_k: bool) -> impl Iterator<Item = AttentionCase> {
    iproduct!(sizes, [1, 70], BOTH_ALGORITHMS).enumerate().map(move |(index, (&(d, dv), sq, splits))| {
        let turn = index + index / 2 + index / 4;
        AttentionCase {
            d,
            dv: Some(dv),
            v_in_k,
            splits,
            heads: (2, 1),
            causal: true,
            sinks: index % 3 == 0,
            dtype: HALF_TYPES[index / 4 % 2],
            layout: [Layout::Dense, Layout::Strided][index / 2 % 2],
            ..AttentionCase::new(&[(sq, 100)]).with_keys([Keys::Dense, Keys::Paged(16)][turn % 2])
        }
    })
}

fn narrower_values(target: &Target) -> Outcome {
    check_cases(target, sized(&[(192, 128), (64, 8), (128, 72)], false).chain(sized(&[(96, 64)], true)))
}

fn wide_heads(target: &Target) -> Outcome {
    check_cases(target, sized(&[(512, 512), (328, 264), (264, 40)], false))
}

fn mla(target: &Target) -> Outcome {
    check_cases(target, sized(&[(576, 512), (320, 256)], true))
}

fn latent(heads: usize, lengths: &[(usize, usize)]) -> AttentionCase {
    AttentionCase {
        d: 576,
        dv: Some(512),
        v_in_k: true,
        heads: (heads, 1),
        causal: true,
        scale: Some(0.07),
        ..AttentionCase::new(lengths).with_keys(Keys::Paged(64))
    }
}

fn mla_with_many_heads(target: &Target) -> Outcome {
    check_cases(target, [latent(16, &[(2, 300), (2, 0), (2, 65)]), latent(128, &[(1, 70)])])
}

fn model_sizes(target: &Target) -> Outcome {
    let gemma =
        |lengths| AttentionCase { d: 512, heads: (16, 2), causal: true, ..AttentionCase::new(lengths) };
    let deepseek = AttentionCase { d: 192, dv: Some(128), heads: (8, 8), ..gemma(&[(1500, 1500)]) };
    let decode =
        [latent(16, &[(1, 4096); 8]), latent(128, &[(2, 3000), (1, 17), (4, 900)]), gemma(&[(1, 5000); 3])];
    check_cases(target, decode.into_iter().chain([gemma(&[(700, 700)]), deepseek]))
}
