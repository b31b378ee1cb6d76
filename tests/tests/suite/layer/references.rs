//! The references give answers that were worked out by hand, and their accuracy rules refuse wrong results.

use anyhow::ensure;
use ferrofuse::f16;
use ferrofuse::reference::{self, NormWeights, Pick, QkvProjection, RmsNorm, RopeTable, Sample};
use ferrofuse_tests::{Outcome, Suite, passes, register, same};

pub fn register(suite: &mut Suite) {
    register!(suite.once: rms_norm, rope, lookups, qkv_projection, sample, invalid_problems);
}

fn halves<const N: usize>(values: [f32; N]) -> Vec<f16> {
    values.map(f16::from_f32).to_vec()
}

fn rms_norm() -> Outcome {
    // The first sum, 2049, is stored as 2048.
    let (x, residual) = (halves([1.0, -2048.0]), halves([2048.0, 0.0]));
    let norm = RmsNorm::new(&x, NormWeights::new(&[1.0, 3.0], 3.0 * 2048.0 * 2048.0).offset(1.0), [1, 2]);
    let expected = norm.residual(&residual).evaluate(Pick::All)?;
    same("out", &expected.out.to_vec(), &[1.0, -2.0])?;
    same("residual", &expected.residual.map_or(Vec::new(), |it| it.to_vec()), &[2048.0, -2048.0])?;
    passes("one unit off", &expected.out.compare(&halves([1.001, -2.0]))?)?;
    ensure!(!expected.out.compare(&halves([1.002, -2.0]))?.passed(), "two units off passed");
    Ok(())
}

fn rope() -> Outcome {
    let x = vec![1.0, 2.0, 3.0, 4.0, 5.0, 6.0];
    // At position 1, the first pair turns by a right angle, and the second is doubled.
    let table = RopeTable::new(&[1.0, 1.0, 0.0, 2.0], &[0.0, 0.0, 1.0, 0.0], [2, 2]).start(1);
    let rotated = |table| reference::rope(&x, [1, 1, 6], table, &[1]).map(|expected| expected.to_vec());
    same("halves", &rotated(table)?, &[1.0, -4.0, 6.0, 2.0, 10.0, 6.0])?;
    same("interleaved", &rotated(table.interleaved(true))?, &[1.0, -3.0, 2.0, 8.0, 10.0, 6.0])
}

fn lookups() -> Outcome {
    let (table, new) = (vec![1.0, 2.0, 3.0], vec![7.0, 8.0]);
    same("embedding", &reference::embedding(&table, [3, 1], &[2, 0], 2.0)?.to_vec(), &[6.0, 2.0])?;
    same("append", &reference::cache_append(&new, &table, [3, 1], &[-1, 1])?.to_vec(), &[1.0, 8.0, 3.0])?;
    let next = reference::advance(4, &[9, 2], 4)?;
    same("advance", &[next.position, next.kv_len, next.slot], &[5, 6, 9])
}

fn qkv_projection() -> Outcome {
    let (x, weights) = (halves([1.0]), halves([1.0, 7.0, 2.0, -2.0, 3.0, 4.0]));
    let expected = QkvProjection::new(&x, &weights, [1, 1], [1, 1, 2])
        .qk_norm(NormWeights::new(&[5.0, 10.0], 0.0), NormWeights::new(&[1.0, 3.0], 0.0))
        .rope(RopeTable::new(&[0.0], &[1.0], [1, 1]), &[0])
        .evaluate(Pick::All)?;
    let values = [&expected.q, &expected.k, &expected.v].map(|expected| expected.to_vec());
    same("q, k and v", &values.concat(), &[-14.0, 1.0, 3.0, 1.0, 3.0, 4.0])?;
    ensure!(!expected.q.compare(&halves([-14.0, 1.004]))?.passed(), "four units off passed");
    Ok(())
}

fn sample() -> Outcome {
    let logits = [1.0f32, 4.0, 2.0, 3.0].map(f32::ln).to_vec();
    let sample = Sample::new(&logits, [1, 4]).temperature(0.5).top_k(3).top_p(0.8);
    let hundredths = sample.probabilities(0)?.into_iter().map(|share| (share * 100.0).round());
    same("probabilities", &Vec::from_iter(hundredths), &[0.0, 64.0, 0.0, 36.0])?;
    // Philox gives 0x6627e8d5 first, so u is 0.399. That is below 0.64, and without filters it is from 0.1 to 0.5.
    for sample in [sample, Sample::new(&logits, [1, 4]).temperature(1.0), Sample::new(&logits, [1, 4])] {
        let passed = (-1..5).filter(|&token| sample.compare(&[token]).is_ok_and(|it| it.passed()));
        same("the tokens that pass", &Vec::from_iter(passed), &[1])?;
    }
    Ok(())
}

fn invalid_problems() -> Outcome {
    let (x, table) = (vec![1.0; 4], RopeTable::new(&[1.0], &[0.0], [1, 1]));
    let errors = [
        ("weight", RmsNorm::new(&x, NormWeights::new(&[1.0], 0.0), [2, 2]).evaluate(Pick::All).err()),
        ("positions[1] is 1", reference::rope(&x, [2, 1, 2], table, &[0, 1]).err()),
        ("from column 1", reference::rope(&x, [2, 1, 2], table.start(1), &[0, 0]).err()),
        ("tokens[0] is -1", reference::embedding(&x, [2, 2], &[-1], 1.0).err()),
        ("names 1 twice", reference::cache_append(&x, &x, [2, 2], &[1, 1]).err()),
        ("position 8", reference::advance(7, &[0, 1], 4).err()),
        ("top_p", Sample::new(&x, [1, 4]).top_p(1.5).compare(&[0]).err()),
    ];
    for (text, error) in errors {
        ensure!(
            error.as_ref().is_some_and(|it| it.to_string().contains(text)),
            "{error:?} does not say {text:?}"
        );
    }
    Ok(())
}
