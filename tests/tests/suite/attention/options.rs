//! Each option at its edges, then all of them at random.

use ferrofuse_tests::attention::{AttentionCase, Keys};
use ferrofuse_tests::{Case, HALF_TYPES, Layout, Outcome, Suite, Target, check_cases, name, register};
use itertools::iproduct;

use super::{BOTH_ALGORITHMS, DECODE_AND_PREFILL, UNEVEN_KEYS};

pub fn register(suite: &mut Suite) {
    suite.seeded(&name!(random), 600, 200, random);
    register!(suite.each_path:
        every_head_size, tile_edges, head_ratios, windows, scales, softcaps, softcap_of_zero, sinks,
        page_sizes, empty_tensors);
    register!(suite.gpu_only: model_sizes);
}

fn random(target: &Target, seed: u64) -> Outcome {
    AttentionCase::draw(seed, target.scaled(2_000_000_000, 40_000_000)).check(target).map(drop)
}

fn every_head_size(target: &Target) -> Outcome {
    let cases = iproduct!((8..=256).step_by(8), [2, 70]).map(|(d, sq)| AttentionCase {
        d,
        dtype: HALF_TYPES[d / 8 % 2],
        splits: Some(1 + d / 16 % 2),
        layout: [Layout::Dense, Layout::Strided][d / 32 % 2],
        ..AttentionCase::new(&[(sq, 200)])
    });
    check_cases(target, cases)
}

fn tile_edges(target: &Target) -> Outcome {
    let edges: &[usize] = target
        .scaled(&[1, 16, 17, 63, 64, 65, 127, 128, 129, 176, 177, 192, 193, 385], &[1, 64, 128, 129, 193]);
    let cases = iproduct!(edges, edges, [false, true]).map(|(&sq, &sk, causal)| AttentionCase {
        causal,
        d: [64, 128, 256][(sq + sk) % 3],
        ..AttentionCase::new(&[(sq, sk)])
    });
    check_cases(target, cases)
}

fn head_ratios(target: &Target) -> Outcome {
    let ratios: &[usize] =
        target.scaled(&[2, 3, 4, 5, 7, 8, 12, 16, 17, 32, 64, 71, 128], &[3, 7, 16, 17, 71]);
    let lengths: &[usize] = target.scaled(&[1, 2, 3, 5, 8, 16, 17, 70], &[1, 5, 17]);
    let cases = iproduct!(ratios, lengths).map(|(&ratio, &sq)| AttentionCase {
        heads: (2 * ratio, 2),
        causal: true,
        sinks: true,
        ..AttentionCase::new(&[(sq, 150)])
    });
    check_cases(target, cases)
}

fn windows(target: &Target) -> Outcome {
    let windows = [
        (Some(0), Some(0)),
        (Some(64), None),
        (None, Some(65)),
        (Some(129), Some(7)),
        (Some(usize::MAX), Some(usize::MAX)),
    ];
    let shapes = target.scaled([(3, 1500), (700, 700), (500, 130)], [(3, 300), (200, 200), (140, 30)]);
    let cases = iproduct!(windows.into_iter().enumerate(), shapes, BOTH_ALGORITHMS).map(
        |((index, window), length, splits)| AttentionCase {
            window,
            splits,
            causal: index == 3 && splits == Some(1),
            ..AttentionCase::new(&[length])
        },
    );
    check_cases(target, cases)
}

fn scales(target: &Target) -> Outcome {
    // With a mask, a scale of zero meets -inf, and a negative one would turn it into the maximum.
    let cases = iproduct!([0.0, -0.125, 1e-30, 1.0], DECODE_AND_PREFILL, BOTH_ALGORITHMS).map(
        |(scale, sq, splits)| AttentionCase {
            scale: Some(scale),
            causal: true,
            splits,
            ..AttentionCase::new(&[(sq, 90)])
        },
    );
    check_cases(target, cases)
}

fn softcaps(target: &Target) -> Outcome {
    let cases = iproduct!(
        [(0.5, 0.125), (50.0, 0.125), (30.0, 4.0), (5.0, -0.5), (5.0, 0.0)],
        DECODE_AND_PREFILL,
        HALF_TYPES
    )
    .map(|((cap, scale), sq, dtype)| AttentionCase {
        softcap: Some(cap),
        scale: Some(scale),
        causal: true,
        dtype,
        ..AttentionCase::new(&[(sq, 90)])
    });
    check_cases(target, cases)
}

fn softcap_of_zero(target: &Target) -> Outcome {
    ferrofuse_tests::check_all(DECODE_AND_PREFILL, |sq| {
        let uncapped = AttentionCase::new(&[(sq, 90)]);
        AttentionCase { softcap: Some(0.0), ..uncapped.clone() }
            .check(target)?
            .same_as(&uncapped.check(target)?)
    })
}

fn sinks(target: &Target) -> Outcome {
    let cases = iproduct!(DECODE_AND_PREFILL, BOTH_ALGORITHMS).map(|(sq, splits)| AttentionCase {
        sinks: true,
        causal: true,
        heads: (4, 2),
        splits,
        ..AttentionCase::new(&[(sq, 0), (sq, 70)]).with_keys(Keys::Cache)
    });
    ferrofuse_tests::check_all(cases, |case| {
        let mut inputs = case.inputs();
        inputs.sinks = Some(vec![4.0, 200.0, -200.0, f32::NEG_INFINITY]);
        case.check_with(target, &inputs).map(drop)
    })
}

fn page_sizes(target: &Target) -> Outcome {
    let sizes: &[usize] =
        target.scaled(&[1, 2, 3, 7, 8, 16, 24, 32, 48, 64, 100, 128, 176, 256, 1024], &[1, 8, 24, 100, 256]);
    let cases = iproduct!(sizes, DECODE_AND_PREFILL).map(|(&size, sq)| AttentionCase {
        causal: true,
        heads: (2, target.scaled(2, 1)),
        d: [64, 128][size / 8 % 2],
        spare: (0, 20),
        ..AttentionCase::new(&[(sq, target.scaled(1100, 270)), (sq, size)]).with_keys(Keys::Paged(size))
    });
    let without_lengths = DECODE_AND_PREFILL.map(|sq| AttentionCase {
        lens: false,
        ..AttentionCase::new(&[(sq, 48); 2]).with_keys(Keys::Paged(16))
    });
    check_cases(target, cases.chain(without_lengths))
}

fn empty_tensors(target: &Target) -> Outcome {
    let mut cases = iproduct!(
        [&[][..], &[(0, 5)], &[(0, 0)], &[(3, 0), (3, 0)], &[(100, 0)]],
        [Keys::Dense].into_iter().chain(UNEVEN_KEYS),
        [None, Some(2)]
    )
    .map(|(lengths, keys, splits)| AttentionCase { splits, ..AttentionCase::new(lengths).with_keys(keys) })
    .collect::<Vec<_>>();
    cases.push(AttentionCase { heads: (0, 1), ..AttentionCase::new(&[(3, 3)]) });
    check_cases(target, cases)
}

fn model_sizes(target: &Target) -> Outcome {
    let shapes = [
        (vec![(4096, 4096)], (8, 2), 128, true),
        (vec![(1024, 1024); 4], (16, 16), 128, false),
        (vec![(2049, 2049); 2], (12, 12), 64, false),
        (vec![(3000, 3000)], (14, 2), 64, true),
        (vec![(2048, 2048)], (10, 5), 256, true),
        (vec![(1, 131_072)], (4, 1), 128, false),
        (vec![(1, 2048); 16], (32, 8), 128, false),
    ];
    let case = |(lengths, heads, d, causal): (Vec<_>, _, _, _)| AttentionCase {
        heads,
        d,
        causal,
        ..AttentionCase::new(&lengths)
    };
    check_cases(target, shapes.map(case))
}
