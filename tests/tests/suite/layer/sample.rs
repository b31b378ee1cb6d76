//! Sampling: the greedy choice, what the filters keep, and the distribution of the draws.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use ferrofuse::{Buffer, DType, Fault, Float, Sample, Status, bf16, f16};
use ferrofuse_tests::layer::SampleCase;
use ferrofuse_tests::{Case, FLOAT_TYPES, Floats, Layout, Loaded, Outcome, Suite, Target};
use ferrofuse_tests::{check_all, check_cases, name, register, same};

use crate::determinism::replays;

const INF: f32 = f32::INFINITY;

pub fn register(suite: &mut Suite) {
    suite.seeded(&name!(random), 1000, 80, |target, seed| SampleCase::draw(seed).check(target).map(drop));
    register!(suite.each_path: the_lowest_index_wins, large_vocabularies, support, extreme_temperatures);
    register!(suite.each_path: distribution, each_part_of_the_key_matters, empty, graph, bad_rows_are_reported);
    register!(suite.alone: far_strides);
}

fn with_filters(shape: [usize; 2], (temperature, top_k, top_p): (f32, usize, f32)) -> SampleCase {
    SampleCase { temperature, top_k, top_p, ..SampleCase::new(shape) }
}

/// Equal maxima within a lane, a warp, a CTA and a row; zeros of both signs; and rows with nothing to choose.
fn the_lowest_index_wins(target: &Target) -> Outcome {
    const VOCABULARY: usize = 9001;
    /// What fills a row, the tokens that differ from that, and the choice.
    type Row = (f32, &'static [(usize, f32)], i32);
    let rows: [Row; 8] = [
        (-1.0, &[(9, 2.0), (14, 2.0)], 9),
        (-1.0, &[(300, 2.0), (500, 2.0)], 300),
        (-1.0, &[(700, 2.0), (8200, 2.0), (9000, 2.0)], 700),
        (-1.0, &[(4000, -0.0), (5000, 0.0)], 4000),
        (f32::NAN, &[(9000, -60_000.0)], 9000),
        (1.0, &[(0, f32::NAN), (77, INF), (6000, INF)], 77),
        (f32::NAN, &[], 0),
        (-INF, &[], 0),
    ];
    let mut logits = Vec::new();
    for (fill, entries, _) in rows {
        let mut row = vec![fill; VOCABULARY];
        entries.iter().for_each(|&(token, logit)| row[token] = logit);
        logits.append(&mut row);
    }
    check_all(FLOAT_TYPES, |dtype| {
        let case = SampleCase { dtype, ..SampleCase::new([rows.len(), VOCABULARY]) };
        let tokens = case.check_with(target, &(logits.clone(), vec![0; rows.len()]))?;
        same("tokens", &tokens, &rows.map(|(.., token)| token))
    })
}

/// One bad row among good ones is reported wherever its bad logit lies, and the report changes no token.
fn bad_rows_are_reported(target: &Target) -> Outcome {
    fn check<T: Float>(target: &Target, convert: fn(f32) -> T) -> Outcome {
        const VOCABULARY: usize = 515;
        // What fills the middle row, the token that differs from that, and whether the row is bad.
        let rows = [
            (1.0, (7, -INF), false),
            (-INF, (514, -60_000.0), false),
            (1.0, (0, f32::NAN), true),
            (1.0, (514, f32::NAN), true),
            (1.0, (300, INF), true),
            (f32::NAN, (0, f32::NAN), true),
            (-INF, (0, -INF), true),
        ];
        let stream = &target.stream()?;
        check_all(itertools::iproduct!(rows, [0.0, 1.0]), |((fill, (token, logit), is_bad), temperature)| {
            let mut values = [0.5, fill, 0.5].map(|value| [convert(value); VOCABULARY]);
            values[1][token] = convert(logit);
            let logits = Buffer::from_slice(stream, values.as_flattened(), &[3, VOCABULARY])?;
            let (mut tokens, mut status) = (Buffer::<i32>::zeros(stream, &[3])?, Status::new(stream)?);
            Sample::new(&logits, &mut tokens).temperature(temperature).run(stream)?;
            let bare = tokens.to_vec(stream)?;
            Sample::new(&logits, &mut tokens).temperature(temperature).status(&status).run(stream)?;
            let faults = status.take(stream)?;
            ensure!(
                faults.iter().eq(is_bad.then_some(Fault::Logits)),
                "{logit} among {fill} gave {faults:?}"
            );
            same("tokens", &tokens.to_vec(stream)?, &bare)
        })
    }
    check(target, f16::from_f32)?;
    check(target, bf16::from_f32)?;
    check(target, |value| value)
}

/// Llama 3's vocabulary, and Gemma 3's, whose tiles have two runs.
fn large_vocabularies(target: &Target) -> Outcome {
    let filters = [(0.0, 0, 1.0), (0.7, 50, 0.9), (1.0, 0, 0.95), (1.0, 0, 1.0), (1.0, 5000, 1.0)];
    let cases = filters[..target.scaled(5, 3)].iter().zip(0..).flat_map(|(&filters, seed)| {
        [128_256, 262_208]
            .map(|size| SampleCase { seed, ..with_filters([target.scaled(32, 1), size], filters) })
    });
    check_cases(target, cases)
}

/// Draws `count` times from one row of logits.
fn draws(target: &Target, case: &SampleCase, row: &[f32]) -> Result<Vec<i32>> {
    case.check_with(target, &(row.repeat(case.shape[0]), vec![3; case.shape[0]]))
}

/// The tokens that turn up are exactly those that were worked out by hand.
fn support(target: &Target) -> Outcome {
    let tenths = [1.0f32, 4.0, 2.0, 3.0].map(f32::ln);
    let cases: [(&[f32], _, &[i32]); 10] = [
        (&tenths, (1.0, 0, 1.0), &[0, 1, 2, 3]),
        (&tenths, (1.0, 2, 1.0), &[1, 3]),
        (&tenths, (1.0, 0, 0.75), &[1, 2, 3]),
        (&tenths, (1.0, 0, 0.0), &[1]),
        // Top-p sees what top-k kept: the best two hold 7/9 of it.
        (&tenths, (1.0, 3, 0.75), &[1, 3]),
        // It also sees the temperature: the best two hold 25/30.
        (&tenths, (0.5, 0, 0.75), &[1, 3]),
        (&[1.0, 2.0, 1.0, 0.9], (5.0, 2, 1.0), &[0, 1, 2]),
        (&[f32::NAN, 0.0, -INF, -0.0], (1.0, 3, 1.0), &[1, 3]),
        (&[1e30, INF, 0.0, INF], (1.0, 0, 0.9), &[1, 3]),
        (&[-INF, f32::NAN, -INF, -INF], (1.0, 2, 0.5), &[0]),
    ];
    check_all(cases, |(row, filters, kept)| {
        let seen = BTreeSet::from_iter(draws(target, &with_filters([96, 4], filters), row)?);
        ensure!(seen.iter().eq(kept), "{row:?} with {filters:?} gave {seen:?}, not {kept:?}");
        Ok(())
    })
}

fn extreme_temperatures(target: &Target) -> Outcome {
    let temperatures = [1e-45, 1e-20, 1e20, f32::MAX];
    check_cases(target, temperatures.map(|temperature| with_filters([6, 300], (temperature, 0, 0.9))))
}

/// Pearson's test of the counts against the reference's probabilities. It knows nothing of the generator.
fn distribution(target: &Target) -> Outcome {
    const VOCABULARY: usize = 520;
    let count = target.scaled(20_000, 600);
    // Sixteen likely tokens, spread over the tiles, above a tail that holds about a tenth of the probability.
    let logit =
        |token: usize| if token % 33 == 20 { (token % 7) as f32 * 0.3 } else { -4.5 - token as f32 * 1e-3 };
    let row: Vec<f32> = (0..VOCABULARY).map(logit).collect();
    check_all([(1.0, 0, 1.0), (0.8, 12, 0.9)], |filters| {
        let case = SampleCase { key: 11, ..with_filters([count, VOCABULARY], filters) };
        let logits = Floats::new(DType::F32, &row);
        let probabilities = with_filters([1, VOCABULARY], filters).reference(&logits).probabilities(0)?;
        // The whole tail is one class, so that every class that can occur expects enough draws.
        let class = |token: usize| if token % 33 == 20 { token / 33 } else { 16 };
        let (mut expected, mut seen) = ([0.0; 17], [0.0; 17]);
        probabilities
            .iter()
            .enumerate()
            .for_each(|(token, share)| expected[class(token)] += share * count as f64);
        draws(target, &case, &row)?.into_iter().for_each(|token| seen[class(token as usize)] += 1.0);
        let misfit = |(seen, expected): (f64, f64)| {
            if seen == expected { 0.0 } else { (seen - expected).powi(2) / expected }
        };
        let chi_squared: f64 = seen.into_iter().zip(expected).map(misfit).sum();
        // With at most 16 degrees of freedom, a fair draw exceeds 46 once in 10,000 times.
        ensure!(chi_squared < 46.0, "chi squared is {chi_squared:.1}: saw {seen:?}, expected {expected:.1?}");
        Ok(())
    })
}

/// A repeat gives the same tokens, and another row, counter or half of the seed gives others.
fn each_part_of_the_key_matters(target: &Target) -> Outcome {
    let case = with_filters([8, 256], (1.0, 0, 1.0));
    let draw = |key: u64, counter: i32| {
        Loaded::new(&SampleCase { key, ..case.clone() }, target, &(vec![0.0; 8 * 256], vec![counter; 8]))?
            .run()
    };
    let first = draw(0, 0)?;
    same("a repeat", &draw(0, 0)?, &first)?;
    ensure!(BTreeSet::from_iter(&first).len() > 5, "equal rows drew {first:?}");
    for other in [draw(1, 0)?, draw(1 << 32, 0)?, draw(0, 1)?] {
        let kept = first.iter().zip(&other).filter(|(first, other)| first == other).count();
        ensure!(kept < 3, "{other:?} is too like {first:?}");
    }
    Ok(())
}

fn empty(target: &Target) -> Outcome {
    check_cases(target, [SampleCase::new([0, 5])])
}

/// A replay takes its counters from the device.
fn graph(target: &Target) -> Outcome {
    replays(target, &[0, 1, 2].map(|seed| SampleCase { seed, ..with_filters([4, 700], (1.5, 100, 0.95)) }))
}

fn far_strides(target: &Target) -> Outcome {
    target.require_memory(17)?;
    check_cases(target, [SampleCase { layout: Layout::Far(0), ..with_filters([3, 300], (1.0, 9, 1.0)) }])
}
