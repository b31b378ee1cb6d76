//! The references against values worked out on paper, and the comparisons against results that are wrong.

use anyhow::ensure;
use ferrofuse::reference::{Attention, DualGemm, Expected, Pick, Values, merge, nvfp4};
use ferrofuse_tests::{Outcome, Random, Suite, register};
use half::f16;

pub fn register(suite: &mut Suite) {
    register!(suite.once:
        attention_masks, attention_options, attention_caches, attention_rule,
        merge_weights, samples_agree, bad_arguments, nvfp4_decoding, nvfp4_rounding, blocked_scales);
}

pub fn holds(expected: &Expected, values: &[f64]) -> Outcome {
    let found = expected.to_vec();
    let close = |(x, y): (&f64, &f64)| x == y || (x - y).abs() < 1e-6;
    ensure!(found.len() == values.len() && found.iter().zip(values).all(close), "{found:?}, not {values:?}");
    Ok(())
}

/// With D 1 and Q zero, a row's output is the mean of the values that it sees.
fn means(sq: usize, v: &[f32]) -> Attention<'_> {
    Attention::new(&[0.0; 4][..sq], v, v, [1, sq, 1, 1], [1, v.len(), 1, 1])
}

fn attention_masks() -> Outcome {
    let masks = [
        (2, false, None, None, vec![7.0, 7.0]),
        (2, true, None, None, vec![2.5, 7.0]),
        (4, true, None, None, vec![0.0, 1.0, 2.5, 7.0]),
        (3, true, Some(1), Some(5), vec![1.0, 2.5, 10.0]),
        (3, false, Some(0), Some(1), vec![2.5, 10.0, 16.0]),
    ];
    for (sq, causal, left, right, out) in masks {
        let mut problem = means(sq, &[1.0, 4.0, 16.0]);
        (problem.causal, problem.window_left, problem.window_right) = (causal, left, right);
        holds(&problem.evaluate(Pick::All, Pick::All)?.out, &out)?;
    }
    holds(&means(1, &[]).evaluate(Pick::All, Pick::All)?.lse, &[f64::NEG_INFINITY])
}

fn attention_options() -> Outcome {
    // Four query heads on two key heads, one key: the LSE is the score, and the output is that head's value.
    let (q, k, v) = (vec![1.0, 2.0, 3.0, 4.0], vec![1.0, -1.0], vec![10.0, 20.0]);
    let mut problem = Attention::new(&q, &k, &v, [1, 1, 4, 1], [1, 1, 2, 1]);
    problem.scale = Some(2.0);
    let expected = problem.evaluate(Pick::All, Pick::All)?;
    holds(&expected.out, &[10.0, 10.0, 20.0, 20.0])?;
    holds(&expected.lse, &[2.0, 4.0, -6.0, -8.0])?;
    problem.sinks = Some(&[2.0, 4.0, -6.0, f32::NEG_INFINITY]);
    holds(&problem.evaluate(Pick::All, Pick::All)?.out, &[5.0, 5.0, 10.0, 20.0])?;
    (problem.sinks, problem.softcap) = (None, Some(2.0));
    holds(
        &problem.evaluate(Pick::All, Pick::All)?.lse,
        &[1.523_188_3, 1.928_055_2, -1.990_109_5, -1.998_658_6],
    )?;
    let ones = vec![1.0; 4];
    let default_scale = Attention::new(&ones, &ones, &ones, [1, 1, 1, 4], [1, 1, 1, 4]);
    holds(&default_scale.evaluate(Pick::All, Pick::All)?.lse, &[2.0])
}

fn attention_caches() -> Outcome {
    let (q, v) = (vec![0.0; 3], vec![1.0, 4.0, 16.0, f32::NAN]);
    let mut problem = Attention::new(&q, &v, &v, [1, 3, 1, 1], [2, 2, 1, 1]);
    (problem.q_offsets, problem.kv_lens) = (Some(&[0, 1, 3][..]), Some(&[2, 1][..]));
    holds(&problem.evaluate(Pick::All, Pick::All)?.out, &[2.5, 16.0, 16.0])?;
    (problem.kv_lens, problem.page_table) = (Some(&[1, 3][..]), Some(&[1, -1, 0, 1][..]));
    holds(&problem.evaluate(Pick::All, Pick::All)?.out, &[16.0, 7.0, 7.0])?;
    (problem.kv_lens, problem.page_table, problem.kv_offsets) = (None, None, Some(&[0, 1, 3][..]));
    holds(&problem.evaluate(Pick::All, Pick::All)?.out, &[1.0, 10.0, 10.0])
}

fn attention_rule() -> Outcome {
    let mut random = Random::new(1);
    let [q, k, v] =
        [(); 3].map(|()| random.normals(32 * 64).into_iter().map(f16::from_f32).collect::<Vec<_>>());
    let mut problem = Attention::new(&q, &k, &v, [1, 32, 1, 64], [1, 32, 1, 64]);
    let expected = problem.evaluate(Pick::All, Pick::All)?.out;
    let rounded = |expected: &Expected| expected.to_vec().into_iter().map(f16::from_f64).collect::<Vec<_>>();
    ensure!(expected.compare(&rounded(&expected))?.passed());
    problem.window_left = Some(30);
    let one_key_lost = expected.compare(&rounded(&problem.evaluate(Pick::All, Pick::All)?.out))?;
    ensure!(!one_key_lost.passed() && one_key_lost.to_string().contains("queries 31;"), "{one_key_lost}");
    Ok(())
}

fn merge_weights() -> Outcome {
    let (first, second) = (vec![4.0, f32::NAN, f32::NAN], vec![8.0, 5.0, f32::NAN]);
    let none = f32::NEG_INFINITY;
    let parts: [(Values, &[f32]); 2] =
        [((&first).into(), &[0.0, none, none]), ((&second).into(), &[3f32.ln(), 1.0, none])];
    let expected = merge(&parts, [1, 3, 1, 1])?;
    holds(&expected.out, &[7.0, 5.0, 0.0])?;
    holds(&expected.lse, &[4f64.ln(), 1.0, f64::NEG_INFINITY])
}

fn samples_agree() -> Outcome {
    let mut random = Random::new(2);
    let [a, gate, up] = [(); 3].map(|()| random.normals(100 * 24));
    let problem = DualGemm::new(&a, &gate, &up, [100, 100, 24]);
    let mut whole: Vec<f32> =
        problem.evaluate(Pick::All, Pick::All)?.to_vec().iter().map(|&x| x as f32).collect();
    let sample = problem.evaluate(Pick::Sample(8), Pick::Only(&[99, 3]))?;
    let comparison = sample.compare(&whole)?;
    ensure!(comparison.passed() && (16..=20).contains(&comparison.checked()), "{comparison}");
    whole[100 * 100 - 1] += 1.0;
    ensure!(sample.compare(&whole)?.wrong() == 1, "a sample includes the last row");
    Ok(())
}

fn bad_arguments() -> Outcome {
    let one = vec![1.0];
    let gemm = DualGemm::new(&one, &one, &one, [1, 1, 1]);
    let mut paged = means(1, &one);
    paged.page_table = Some(&[1]);
    let mut cached = means(1, &one);
    cached.kv_lens = Some(&[-1]);
    let refusals = [
        (gemm.batched(2).evaluate(Pick::All, Pick::All).err(), "a has 1 elements"),
        (gemm.grouped(&[0, 2]).evaluate(Pick::All, Pick::All).err(), "offsets[1] is 2"),
        (gemm.evaluate(Pick::Only(&[1]), Pick::All).err(), "row 1"),
        (paged.evaluate(Pick::All, Pick::All).err(), "page_table[0, 0] is 1"),
        (cached.evaluate(Pick::All, Pick::All).err(), "kv_lens[0] is -1"),
        (nvfp4::quantize(&one, None).err(), "multiple of 16"),
    ];
    for (error, words) in refusals {
        ensure!(error.as_ref().is_some_and(|error| error.to_string().contains(words)), "{error:?}: {words}");
    }
    Ok(())
}

fn nvfp4_decoding() -> Outcome {
    let codes = [0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE];
    let magnitudes = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
    for (byte, scale) in
        [(0x38, 1.0), (0x7E, 448.0), (0x01, 1.0 / 512.0), (0x08, 1.0 / 64.0), (0xBC, -1.5), (0, 0.0)]
    {
        let expected = [magnitudes.map(|x| x * scale * 3.0), magnitudes.map(|x| -x * scale * 3.0)].concat();
        ensure!(nvfp4::dequantize(&codes, &[byte], 3.0)? == expected, "scale {byte:#x}");
    }
    ensure!(nvfp4::dequantize(&codes, &[0x7F], 1.0)?.iter().all(|x| x.is_nan()));
    Ok(())
}

fn nvfp4_rounding() -> Outcome {
    let ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0, -0.26, -0.74, -1.3, -1.7, -2.6, -3.4, -5.1, -0.0];
    let x = [ties, [0.0; 16], [2688.0; 16], [1e-9; 16], [6.375; 16], [f32::INFINITY; 16]].concat();
    let quantized = nvfp4::quantize(&x, None)?;
    ensure!(
        quantized.global_scale == 1.0 && quantized.scales == [0x38, 0x38, 0x7E, 0x01, 0x38, 0x7F],
        "{quantized:x?}"
    );
    let codes =
        [[0x20, 0x42, 0x64, 0x76, 0x99, 0xBB, 0xDD, 0x8F], [0; 8], [0x77; 8], [0; 8], [0x77; 8], [0; 8]];
    ensure!(quantized.codes == codes.concat(), "{quantized:x?}");
    ensure!(nvfp4::quantize(&[0f32; 16][..], None)?.global_scale == 1.0);
    Ok(())
}

fn blocked_scales() -> Outcome {
    let shape = [2, 200, 96];
    let scales = Random::new(3).bytes(2 * 200 * 6);
    let blocked = nvfp4::scales_to_blocked(&scales, shape, 0x7F)?;
    ensure!(blocked.len() == 2 * 256 * 8 && blocked[512 + 2] == 0x7F);
    // The second matrix, row 161, column 5: its fourth tile, line 1 of 32, quarter 1 of 4, byte 1.
    ensure!(blocked[2048 + 3 * 512 + 16 + 4 + 1] == scales[(200 + 161) * 6 + 5]);
    ensure!(nvfp4::scales_from_blocked(&blocked, shape)? == scales);
    Ok(())
}
