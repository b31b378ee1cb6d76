//! Chunks, ALiBi, tree masks and two-way spans, and the other ways to give lengths and sinks.

use ferrofuse_tests::attention::{AttentionCase, Keys};
use ferrofuse_tests::{HALF_TYPES, Outcome, Suite, Target, check_cases, register};
use itertools::iproduct;

use super::{BOTH_ALGORITHMS, DECODE_AND_PREFILL};

pub fn register(suite: &mut Suite) {
    register!(suite.each_path: chunks, offsets_with_lengths_and_pages, half_sinks, alibi, trees, spans);
    register!(suite.each_path: alibi_under_extreme_softcaps);
}

/// Both algorithms on contiguous and on paged keys, for each batch. Every other case is causal.
fn layouts(batches: &[&[(usize, usize)]]) -> Vec<AttentionCase> {
    let all = iproduct!(batches, [Keys::Cache, Keys::Paged(16)], BOTH_ALGORITHMS).enumerate();
    let case = |(index, (lengths, keys, splits)): (usize, (&&[_], _, _))| AttentionCase {
        seed: index as u64,
        splits,
        heads: (2, 1),
        spare: (0, 5),
        causal: (index + index / 2 + index / 4) % 2 == 0,
        dtype: HALF_TYPES[index / 2 % 2],
        ..AttentionCase::new(lengths).with_keys(keys)
    };
    all.map(case).collect()
}

fn chunks(target: &Target) -> Outcome {
    let cases = layouts(&[&[(1, 300), (1, 128), (1, 129)], &[(140, 270)], &[(70, 30), (3, 200)]]);
    let sizes = [128, 1, 50, 7, usize::MAX].into_iter().cycle();
    check_cases(
        target,
        cases.into_iter().zip(sizes).map(|(case, chunk)| AttentionCase { chunk: Some(chunk), ..case }),
    )
}

fn offsets_with_lengths_and_pages(target: &Target) -> Outcome {
    let kinds = [(Keys::Ragged, true), (Keys::Paged(16), false), (Keys::Paged(5), true)];
    let cases = iproduct!(kinds, DECODE_AND_PREFILL, [None, Some(2)]).map(|((keys, lens), sq, splits)| {
        AttentionCase {
            lens,
            splits,
            more_indices: true,
            causal: true,
            spare: (0, 30),
            bounds: Some((sq, 110)),
            ..AttentionCase::new(&[(sq, 110), (sq, 0), (sq, 17)]).with_keys(keys)
        }
    });
    check_cases(target, cases)
}

fn half_sinks(target: &Target) -> Outcome {
    let cases =
        iproduct!(HALF_TYPES, DECODE_AND_PREFILL, BOTH_ALGORITHMS).map(|(dtype, sq, splits)| AttentionCase {
            sinks: true,
            sink_type: Some(dtype),
            heads: (3, 1),
            splits,
            ..AttentionCase::new(&[(sq, 20)])
        });
    check_cases(target, cases)
}

fn alibi(target: &Target) -> Outcome {
    let cases = layouts(&[&[(1, 300), (1, 40)], &[(70, 150)], &[(40, 20)]]).into_iter().enumerate();
    let case = |(index, case)| AttentionCase {
        alibi: true,
        softcap: (index % 3 == 1).then_some(2.0),
        scale: [None, Some(0.0), Some(-0.1), Some(1e-30), None][index % 5],
        ..case
    };
    check_cases(target, cases.map(case))
}

/// The kernels divide the slopes by the cap, so the ends of the range that is taken must still leave them intact.
fn alibi_under_extreme_softcaps(target: &Target) -> Outcome {
    let case = |(cap, sq)| AttentionCase {
        alibi: true,
        softcap: Some(cap),
        heads: (4, 1),
        ..AttentionCase::new(&[(sq, 150)])
    };
    check_cases(target, iproduct!([0.0, 1e-30, 1e30], DECODE_AND_PREFILL).map(case))
}

fn trees(target: &Target) -> Outcome {
    let cases = layouts(&[&[(5, 200), (5, 66)], &[(64, 150)], &[(33, 20), (1, 70), (17, 17)]]);
    let groups = [1, 2, 5].into_iter().cycle();
    check_cases(
        target,
        cases.into_iter().zip(groups).map(|(case, group)| AttentionCase {
            tree: true,
            heads: (group, 1),
            ..case
        }),
    )
}

fn spans(target: &Target) -> Outcome {
    let cases =
        layouts(&[&[(3, 200), (3, 50)], &[(150, 260)], &[(60, 40), (20, 300)]]).into_iter().enumerate();
    let case = |(index, case)| AttentionCase {
        spans: 3,
        causal: true,
        window: ((index % 3 == 0).then_some(10), None),
        chunk: (index % 3 == 1).then_some(32),
        ..case
    };
    check_cases(target, cases.map(case))
}
