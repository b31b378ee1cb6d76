//! What an inference server relies on: mixed batches, batch invariance, graphs, and a bounded workspace.

use anyhow::{Context, ensure};
use ferrofuse::{Device, SimulatorOptions};
use ferrofuse_tests::attention::{AttentionCase, Keys, Lengths};
use ferrofuse_tests::{Case, Loaded, Outcome, Random, Suite, Target};
use ferrofuse_tests::{check_all, check_cases, name, register};
use itertools::iproduct;

use super::UNEVEN_KEYS;

pub fn register(suite: &mut Suite) {
    register!(suite.each_path:
        prefill_and_decode_together, one_long_sequence_among_short_ones, many_sequences, graph_replay,
        workspace_does_not_grow_with_keys);
    register!(suite.once: paged_decode_is_one_small_launch);
    suite.seeded(&name!(overlapping_calls), 80, 16, overlapping_calls);
    suite.seeded(&name!(batch_invariance), 80, 24, batch_invariance);
}

fn prefill_and_decode_together(target: &Target) -> Outcome {
    let long = target.scaled(6000, 2500);
    let lengths = [(1, long), (target.scaled(700, 90), long / 2), (0, 9), (4, 130), (1, 0), (17, 17), (1, 1)];
    let cases = iproduct!(UNEVEN_KEYS, [None, Some(2)]).map(|(keys, splits)| AttentionCase {
        heads: target.scaled((8, 2), (2, 1)),
        causal: true,
        splits,
        spare: (5, 3),
        ..AttentionCase::new(&lengths).with_keys(keys)
    });
    check_cases(target, cases)
}

fn one_long_sequence_among_short_ones(target: &Target) -> Outcome {
    let mut lengths = target.scaled(vec![(1, 512); 64], vec![(1, 40); 6]);
    lengths[3].1 = target.scaled(65_536, 4000);
    // Ragged keys only: a cache with this capacity for every sequence would be mostly unused.
    check_cases(target, [AttentionCase { heads: (4, 1), d: 128, ..AttentionCase::new(&lengths) }])
}

/// More sequences than `attention_prepare` has threads.
fn many_sequences(target: &Target) -> Outcome {
    let cases = [Keys::Ragged, Keys::Paged(8)].map(|keys| {
        let mut random = Random::new(5);
        let mut length =
            |_| if random.one_in(target.scaled(2, 60)) { (random.size(40), random.size(24)) } else { (0, 3) };
        let lengths: Vec<_> = (0..target.scaled(2500, 1100)).map(&mut length).collect();
        AttentionCase { causal: true, ..AttentionCase::new(&lengths).with_keys(keys) }
    });
    check_cases(target, cases)
}

/// A sequence has the same bits in its batch, alone, and in a much larger batch in another order.
fn batch_invariance(target: &Target, seed: u64) -> Outcome {
    let mut case = AttentionCase::draw(seed, target.scaled(500_000_000, 10_000_000));
    (case.invariant, case.bounds) = (true, None);
    let (sq, sk) = case.lengths.0[0];
    let first = case.check(target)?.sequence(&case, 0);
    let length = |index: usize| {
        let keys = if case.keys == Keys::Dense { sk } else { [2 * sk + 300, 0, 5][index % 3] };
        (if case.ragged { [1, 3, if case.tree { 64 } else { 70 }][index % 3] } else { sq }, keys)
    };
    let mut crowd: Vec<_> = (0..target.scaled(12, 3)).map(length).collect();
    crowd.push((sq, sk));
    check_all([vec![(sq, sk)], crowd], |lengths| {
        // The first sequence with these lengths has the same data.
        let place = lengths.iter().position(|&length| length == (sq, sk)).context("it is there")?;
        let other = AttentionCase { lengths: Lengths(lengths), ..case.clone() };
        let again = other.check(target)?.sequence(&other, place);
        other.watched(target, || again.same_as(&first)).with_context(|| format!("sequence 0 of {case:?}"))
    })
}

/// One capture, replayed after the lengths, the offsets and the page table have changed on the device.
fn graph_replay(target: &Target) -> Outcome {
    let (most_queries, capacity) = (100, target.scaled(3000, 300));
    let steps = [
        [(1, 1), (1, 20), (1, 3)],
        [(2, capacity), (90, 130), (0, 0)],
        [(70, 70), (1, 0), (29, capacity - 1)],
    ];
    check_all(iproduct!(UNEVEN_KEYS, [false, true]), |(keys, ragged)| {
        let ragged = ragged || keys == Keys::Ragged;
        let cases = [0, 1, 2].map(|step| {
            let lengths = steps[step].map(|(sq, sk)| (if ragged { sq } else { 1 }, sk));
            let case = AttentionCase {
                seed: step as u64,
                ragged,
                keys,
                heads: (2, 1),
                causal: true,
                ..AttentionCase::new(&lengths)
            };
            // Spare room keeps every shape the same from step to step.
            let slots = if keys == Keys::Ragged {
                2 * capacity - case.kv_shape()[1]
            } else {
                capacity - case.longest().1
            };
            AttentionCase {
                spare: (most_queries - case.q_starts()[3], slots),
                bounds: Some((most_queries, capacity)),
                ..case
            }
        });
        crate::determinism::replays(target, &cases)
    })
}

/// A call that starts under another reads its indices early, and prefetches. On the simulator any race is reported.
fn overlapping_calls(target: &Target, seed: u64) -> Outcome {
    let case = AttentionCase::draw(seed, target.scaled(500_000_000, 6_000_000));
    let (inputs, stream) = (case.inputs(), target.stream()?);
    stream.set_overlapping(true);
    case.watched(target, || {
        let mut loaded = Loaded::on(stream, &case, &inputs)?;
        loaded.launch()?;
        case.verify(&inputs, &loaded.run()?)
    })
}

/// On an H100, a layer's attention is a single launch, whose CTAs take under half of an SM's shared memory.
fn paged_decode_is_one_small_launch() -> Outcome {
    let device = Device::simulator(SimulatorOptions::new().sm_count(132));
    check_all(iproduct!([64, 128], [1, 32], [1024, 1280, 2048]), |(d, batch, keys)| {
        let case = AttentionCase { heads: (32, 8), d, ..AttentionCase::new(&vec![(1, keys); batch]) };
        let plan = case.with_keys(Keys::Paged(16)).plan(&device)?;
        let [rows, tile_keys] = plan.tile();
        let is_small = rows == 16 && tile_keys * d <= 64 * 128;
        ensure!(plan.kernels().count() == 1 && is_small, "D {d}, batch {batch}, {keys} keys: {plan:?}");
        Ok(())
    })
}

fn workspace_does_not_grow_with_keys(target: &Target) -> Outcome {
    let cases = iproduct!([1, 16, 1000], [1, 8], [Keys::Dense, Keys::Cache, Keys::Paged(16)], [false, true])
        .map(|(sq, batch, keys, invariant)| {
            move |sk: usize| AttentionCase {
                heads: (32, 8),
                d: 128,
                invariant,
                ..AttentionCase::new(&vec![(sq, sk); batch]).with_keys(keys)
            }
        });
    check_all(cases, |case| {
        let bytes = |sk| anyhow::Ok(case(sk).plan(&target.device)?.workspace_bytes());
        let (long, longer) = (bytes(1 << 18)?, bytes(1 << 24)?);
        ensure!(longer <= long, "{long} bytes for 2^18 keys, and {longer} for {:?}", case(1 << 24));
        Ok(())
    })
}
