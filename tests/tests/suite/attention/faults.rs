//! Inputs that have broken other attention kernels, each with its whole kind.

use anyhow::ensure;
use ferrofuse::{Attention, Buffer, bf16};
use ferrofuse_tests::attention::{AttentionCase, Inputs, Keys};
use ferrofuse_tests::{Case, Halves, Layout, Loaded, Outcome, Suite, Target};
use ferrofuse_tests::{check_all, check_cases, register, same};
use itertools::iproduct;

use super::{BOTH_ALGORITHMS, DECODE_AND_PREFILL, UNEVEN_KEYS};

pub fn register(suite: &mut Suite) {
    register!(suite.each_path:
        garbage_in_unused_slots, garbage_before_the_window, garbage_in_the_next_sequence, empty_splits,
        fully_masked_rows, skipped_tiles, ragged_causal_batch, strides_that_differ, cuts_of_a_fused_tensor,
        merge_into_strided_output, window_edge, every_split_count);
}

/// Checks a case whose last query sees only the last key, and that its output is exactly that key's value.
pub fn last_row_is_the_value(target: &Target, case: &AttentionCase) -> Outcome {
    let inputs = case.inputs();
    let out = case.check_with(target, &inputs)?.out.bits;
    let slot = inputs.slots[case.batch() - 1][case.lengths.0[case.batch() - 1].1 - 1];
    let value = Halves::new(case.dtype, &inputs.v[slot * case.d..][..case.d]);
    same(&format!("the only key's value, in {case:?}"), &out[out.len() - case.d..], &value.bits)
}

fn garbage_in_unused_slots(target: &Target) -> Outcome {
    let one_key = UNEVEN_KEYS
        .map(|keys| AttentionCase { spare: (0, 1), ..AttentionCase::new(&[(1, 1)]).with_keys(keys) });
    check_all(one_key, |case| last_row_is_the_value(target, &case))?;
    let tails = iproduct!(UNEVEN_KEYS, DECODE_AND_PREFILL, BOTH_ALGORITHMS).map(|(keys, sq, splits)| {
        AttentionCase { spare: (2, 200), splits, ..AttentionCase::new(&[(sq, 130), (sq, 7)]).with_keys(keys) }
    });
    check_all(tails, |case| {
        // Infinities as well as NaN: a product with zero makes one of either.
        let mut inputs = case.inputs();
        let unused = inputs.k.iter_mut().chain(&mut inputs.v).filter(|x| x.is_nan());
        unused.step_by(3).for_each(|x| *x = f32::INFINITY);
        case.check_with(target, &inputs).map(drop)
    })
}

/// The inputs hold NaN in every key before the first query's window, and bad ids for the pages that lie wholly there.
fn garbage_before_the_window(target: &Target) -> Outcome {
    let one_key = iproduct!(UNEVEN_KEYS, [2, 39], [false, true]).map(|(keys, sk, invariant)| AttentionCase {
        window: (Some(0), Some(0)),
        invariant,
        ..AttentionCase::new(&[(1, sk)]).with_keys(keys)
    });
    check_all(one_key, |case| last_row_is_the_value(target, &case))?;
    // With pages of 16 the windows start at slots 0, 1 and 15 of a page. With pages of 256 they start in the second
    // key tile of the page.
    let kinds = [Keys::Dense, Keys::Ragged, Keys::Cache, Keys::Paged(5), Keys::Paged(16), Keys::Paged(256)];
    let cases = iproduct!(kinds, [(65, 127), (65, 126), (2, 127)], BOTH_ALGORITHMS).map(
        |(keys, (sq, left), splits)| AttentionCase {
            heads: (if sq == 65 && keys != Keys::Paged(16) { 1 } else { 4 }, 1),
            causal: true,
            window: (Some(left), None),
            splits,
            ..AttentionCase::new(&[(sq, 400)]).with_keys(keys)
        },
    );
    check_cases(target, cases)
}

fn garbage_in_the_next_sequence(target: &Target) -> Outcome {
    let cases = iproduct!(DECODE_AND_PREFILL, BOTH_ALGORITHMS)
        .map(|(sq, splits)| AttentionCase { splits, ..AttentionCase::new(&[(sq, 5), (sq, 37), (sq, 150)]) });
    check_all(cases, |case| {
        let (mut inputs, starts) = (case.inputs(), case.q_starts());
        for neighbour in [0, 2] {
            inputs.q[starts[neighbour] * case.d..starts[neighbour + 1] * case.d].fill(f32::NAN);
            for &slot in &inputs.slots[neighbour] {
                inputs.k[slot * case.d..][..case.d].fill(f32::NAN);
                inputs.v[slot * case.d..][..case.d].fill(f32::NAN);
            }
        }
        let clean: Vec<usize> = (starts[1]..starts[2]).collect();
        case.watched(target, || {
            case.verify_tokens(&inputs, &Loaded::new(&case, target, &inputs)?.run()?, &clean)
        })
    })
}

fn empty_splits(target: &Target) -> Outcome {
    let cases = iproduct!(UNEVEN_KEYS, DECODE_AND_PREFILL, [2, 9]).map(|(keys, sq, splits)| AttentionCase {
        splits: Some(splits),
        ..AttentionCase::new(&[(sq, 0), (sq, 1)]).with_keys(keys)
    });
    check_all(cases, |case| last_row_is_the_value(target, &case))
}

fn fully_masked_rows(target: &Target) -> Outcome {
    let cases = iproduct!([2, 66, 400], BOTH_ALGORITHMS).map(|(sq, splits)| AttentionCase {
        causal: true,
        splits,
        ..AttentionCase::new(&[(sq, 1)])
    });
    check_all(cases, |case| last_row_is_the_value(target, &case))
}

/// More tiles than SMs, so that a persistent CTA meets empty tiles between full ones.
fn skipped_tiles(target: &Target) -> Outcome {
    let batch = 4 * target.device.sm_count() + 1;
    let cases = iproduct!(DECODE_AND_PREFILL, [(Keys::Ragged, 1), (Keys::Cache, 2), (Keys::Paged(16), 1)])
        .map(|(sq, (keys, splits))| {
            let lengths: Vec<_> = (0..batch).map(|index| (sq, [0, 200, 0, 0, 30, 1, 0][index % 7])).collect();
            AttentionCase { splits: Some(splits), ..AttentionCase::new(&lengths).with_keys(keys) }
        });
    let no_keys = AttentionCase::new(&vec![(100, 0); batch]);
    let mostly_masked = AttentionCase { causal: true, ..AttentionCase::new(&vec![(500, 40); batch / 3]) };
    check_cases(target, cases.chain([no_keys, mostly_masked]))
}

fn ragged_causal_batch(target: &Target) -> Outcome {
    let lengths = [(257, 257), (1, 1)];
    let case = |lengths: &[(usize, usize)]| AttentionCase {
        causal: true,
        invariant: true,
        ..AttentionCase::new(lengths).with_keys(Keys::Ragged)
    };
    AttentionCase { invariant: false, ..case(&lengths) }.check(target)?;
    let together = case(&lengths).check(target)?;
    check_all([0, 1], |index| {
        let alone = case(&lengths[index..=index]);
        alone.check(target)?.sequence(&alone, 0).same_as(&together.sequence(&case(&lengths), index))
    })
}

fn strides_that_differ(target: &Target) -> Outcome {
    let cases = iproduct!(DECODE_AND_PREFILL, [(1, Keys::Dense), (2, Keys::Ragged), (3, Keys::Paged(16))])
        .map(|(sq, (seed, keys))| AttentionCase {
            seed,
            heads: (4, 2),
            d: 40,
            ..AttentionCase::new(&[(sq, 50); 2]).with_keys(keys)
        });
    check_all(cases, |case| {
        AttentionCase { layout: Layout::Strided, ..case.clone() }.check(target)?.same_as(&case.check(target)?)
    })
}

/// Q, K and V side by side in one tensor; and then K at twice the row stride of V.
fn cuts_of_a_fused_tensor(target: &Target) -> Outcome {
    check_all([3, 100], |length| {
        let case = AttentionCase { heads: (2, 1), ..AttentionCase::new(&[(length, length)]) };
        let Inputs { q, k, v, .. } = &case.inputs();
        let (contiguous, stream) = (case.check(target)?.out.bits, target.stream()?);
        let upload = |data: Vec<f32>, heads: usize| {
            Buffer::from_slice(
                &stream,
                &data.into_iter().map(bf16::from_f32).collect::<Vec<_>>(),
                &[1, length, heads, 64],
            )
        };
        let token = |index: usize| {
            [&q[index * 128..][..128], &k[index * 64..][..64], &v[index * 64..][..64]].concat()
        };
        let (fused, narrow_v) = (upload((0..length).flat_map(token).collect(), 4)?, upload(v.clone(), 1)?);
        let wide_k = upload(k.chunks(64).flat_map(|row| [row, &[f32::NAN; 64]].concat()).collect(), 2)?;
        let cut = |heads| fused.view().slice(2, heads);
        for (k, v) in [(cut(2..3)?, cut(3..4)?), (wide_k.view().slice(2, 0..1)?, narrow_v.view())] {
            let mut out = upload(vec![f32::NAN; q.len()], 2)?;
            Attention::new(cut(0..2)?, k, v, &mut out).run(&stream)?;
            let bits: Vec<u16> = out.to_vec(&stream)?.into_iter().map(bf16::to_bits).collect();
            same(&format!("out for K {k:?} and V {v:?}"), &bits, &contiguous)?;
        }
        Ok(())
    })
}

fn merge_into_strided_output(target: &Target) -> Outcome {
    let cases = iproduct!([(2, 2), (2, 300), (40, 200)], 0..3).map(|((sq, sk), seed)| AttentionCase {
        seed,
        heads: (4, 2),
        splits: Some(2),
        layout: Layout::Strided,
        ..AttentionCase::new(&[(sq, sk); 2])
    });
    check_cases(target, cases)
}

/// With Q zero and V the identity, a row's output shows exactly which keys it saw.
fn window_edge(target: &Target) -> Outcome {
    check_all([(3, 1), (16, 4), (256, 63), (256, 128)], |(length, left)| {
        let d = usize::max(length, 64);
        let case = AttentionCase {
            causal: true,
            window: (Some(left), None),
            d,
            ..AttentionCase::new(&[(length, length)])
        };
        let mut inputs = case.inputs();
        inputs.q.fill(0.0);
        inputs.v = (0..length * d).map(|index| f32::from(index / d == index % d)).collect();
        let out = case.check_with(target, &inputs)?.out.to_f32();
        for (row, probabilities) in out.chunks(d).enumerate() {
            let seen: Vec<usize> = (0..d).filter(|&key| probabilities[key] != 0.0).collect();
            ensure!(
                seen.iter().copied().eq(row.saturating_sub(left)..=row),
                "row {row} of {case:?} saw {seen:?}"
            );
        }
        Ok(())
    })
}

fn every_split_count(target: &Target) -> Outcome {
    let mut cases = iproduct!([1, 31, 32, 33, 64, 65, 128, 512], 1..=9)
        .map(|(length, splits)| AttentionCase {
            splits: Some(splits),
            causal: splits % 2 == 0,
            ..AttentionCase::new(&[(length, length)])
        })
        .collect::<Vec<_>>();
    cases.extend([2, 5, 9, 33, 200].map(|splits| AttentionCase {
        splits: Some(splits),
        heads: (4, 1),
        ..AttentionCase::new(&[(1, target.scaled(30_000, 2300))])
    }));
    check_cases(target, cases)
}
