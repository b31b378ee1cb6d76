//! Bad arguments get a typed error that names them. The checks need no memory, so these calls are only planned.

use anyhow::{Result, ensure};
use ferrofuse::ArgumentKind::{Layout, Overlap, Shape, Type, Value};
use ferrofuse::{Advance, CacheAppend, Element, Embedding, NormWeights, RmsNorm, Rope, RopeTable, Sample};
use ferrofuse::{Operand, QkvProjection, View, ViewMut, bf16, f16};
use ferrofuse_tests::{Outcome, Suite, Target, register};

use crate::refusals::misjudged;

pub fn register(suite: &mut Suite) {
    register!(suite.each_path: rms_norm, rope, cache_append, qkv_projection, embedding, sample, advance);
}

/// Plans each call, and fails with all those that are not refused as stated.
macro_rules! refused {
    ($target:ident: $($call:expr => $name:literal, $kind:expr;)+) => {{
        let problems = [$(
            misjudged($call.plan(&$target.device).map(drop), $name, $kind)
                .map(|problem| format!("{} {problem}", stringify!($call)))
        ),+];
        let problems: Vec<String> = problems.into_iter().flatten().collect();
        ensure!(problems.is_empty(), "{}", problems.join("\n"));
        Ok(())
    }};
}

/// Defines the makers of contiguous placeholders of one element type.
macro_rules! placeholders {
    ($type:ty: $input:ident, $output:ident) => {
        fn $input(shape: &[usize]) -> Result<View<'static, $type>> {
            Ok(View::placeholder(shape)?)
        }

        fn $output(shape: &[usize]) -> Result<ViewMut<'static, $type>> {
            Ok(ViewMut::placeholder(shape)?)
        }
    };
}
placeholders!(bf16: x, out);
placeholders!(i32: indices, indices_out);

fn floats(shape: &[usize]) -> Result<View<'static, f32>> {
    Ok(View::placeholder(shape)?)
}

fn strided<T: Element>(offset: usize, shape: &[usize], strides: &[usize]) -> Result<ViewMut<'static, T>> {
    Ok(ViewMut::placeholder(&[1 << 20])?.strided(offset, shape, strides)?)
}

fn norm(len: usize) -> Result<NormWeights<'static>> {
    Ok(NormWeights::new(floats(&[len])?, 1e-6))
}

fn table(shape: &[usize]) -> Result<RopeTable<'static>> {
    Ok(RopeTable::new(floats(shape)?, floats(shape)?))
}

fn rms_norm(target: &Target) -> Outcome {
    let (rows, weight) = (x(&[4, 32])?, floats(&[32])?);
    let call = |weights| anyhow::Ok(RmsNorm::new(rows, weights, out(&[4, 32])?));
    // SAFETY: the call is only planned, so nothing is read or written through these.
    let (raw, raw_out) =
        unsafe { (View::<bf16>::from_raw(4096, &[32], &[1])?, ViewMut::from_raw(4112, &[32], &[1])?) };
    refused! { target:
        RmsNorm::new(x(&[])?, norm(1)?, out(&[])?) => "x", Shape;
        RmsNorm::new(x(&[1 << 16, 1 << 15, 32])?, norm(32)?, out(&[1 << 16, 1 << 15, 32])?) => "x", Shape;
        RmsNorm::new(x(&[32, 4])?.permute(&[1, 0])?, norm(32)?, out(&[4, 32])?) => "x", Layout;
        RmsNorm::new(rows, norm(32)?, out(&[2, 2, 32])?) => "out", Shape;
        RmsNorm::new(rows, norm(32)?, strided(0, &[4, 32], &[16, 1])?) => "out", Overlap;
        RmsNorm::new(raw, norm(32)?, raw_out) => "out", Overlap;
        call(norm(31)?)? => "weights", Shape;
        call(NormWeights::new(floats(&[32, 2])?.index(1, 0)?, 1e-6))? => "weights", Layout;
        call(NormWeights::new(weight, -1e-6))? => "weights", Value;
        call(NormWeights::new(weight, f32::NAN))? => "weights", Value;
        call(norm(32)?.offset(f32::INFINITY))? => "weights", Value;
        call(norm(32)?)?.residual(out(&[3, 32])?) => "residual", Shape;
        call(norm(32)?)?.residual(ViewMut::<f16>::placeholder(&[4, 32])?) => "residual", Type;
    }
}

fn rope(target: &Target) -> Outcome {
    let (positions, full) = (indices(&[3])?, table(&[9, 32])?);
    let call = |table| anyhow::Ok(Rope::new(out(&[3, 2, 64])?, table, positions));
    refused! { target:
        Rope::new(out(&[3, 128])?, full, positions) => "x", Shape;
        Rope::new(out(&[3, 2, 68])?, full, positions) => "x", Shape;
        Rope::new(out(&[3, 2, 264])?, full, positions) => "x", Shape;
        Rope::new(strided::<f16>(0, &[3, 2, 64], &[136, 68, 1])?, full, positions) => "x", Layout;
        Rope::new(strided::<f16>(4, &[3, 2, 64], &[128, 64, 1])?, full, positions) => "x", Layout;
        Rope::new(strided::<f16>(0, &[3, 2, 64], &[0, 64, 1])?, full, positions) => "x", Overlap;
        Rope::new(out(&[3, 2, 64])?, full, indices(&[4])?) => "positions", Shape;
        Rope::new(out(&[3, 2, 64])?, full, indices(&[3, 2])?.index(1, 0)?) => "positions", Layout;
        call(table(&[32])?)? => "cos", Shape;
        call(table(&[9, 64])?)? => "cos", Shape;
        call(table(&[9, 0])?)? => "cos", Shape;
        call(RopeTable::new(floats(&[9, 32])?, floats(&[8, 32])?))? => "sin", Shape;
        call(RopeTable::new(floats(&[9, 32])?, floats(&[32, 9])?.permute(&[1, 0])?))? => "sin", Layout;
        call(full.start(1))? => "start", Value;
        call(table(&[9, 4])?.start(usize::MAX))? => "start", Value;
    }
}

fn cache_append(target: &Target) -> Outcome {
    let (new, slots, cache) = (x(&[3, 2, 64])?, indices(&[3])?, [4, 16, 2, 64]);
    let into = |shape: &[usize]| anyhow::Ok(CacheAppend::new(new, new, out(shape)?, out(shape)?, slots));
    refused! { target:
        CacheAppend::new(x(&[3, 128])?, new, out(&cache)?, out(&cache)?, slots) => "k", Shape;
        CacheAppend::new(new, x(&[3, 1, 64])?, out(&cache)?, out(&cache)?, slots) => "v", Shape;
        CacheAppend::new(new, new, out(&cache)?, out(&[5, 16, 2, 64])?, slots) => "v_cache", Shape;
        CacheAppend::new(new, new, out(&cache)?, strided(0, &cache, &[2052, 128, 64, 1])?, slots) => "v_cache", Layout;
        CacheAppend::new(new, new, strided(0, &cache, &[0, 128, 64, 1])?, out(&cache)?, slots) => "k_cache", Overlap;
        CacheAppend::new(new, new, out(&cache)?, out(&cache)?, indices(&[2])?) => "slots", Shape;
        into(&[64, 128])? => "k_cache", Shape;
        into(&[4, 16, 1, 64])? => "k_cache", Shape;
        into(&[4, 16, 2, 32])? => "k_cache", Shape;
        into(&[1 << 27, 16, 2, 64])? => "k_cache", Shape;
    }
}

fn qkv_projection(target: &Target) -> Outcome {
    let (rows, weights, slots, q, cache) =
        (x(&[3, 32])?, x(&[512, 32])?, indices(&[3])?, [3, 4, 64], [4, 16, 2, 64]);
    let with = |x: View<'static, bf16>, weights: Operand<'static>, q: &[usize], cache: &[usize]| {
        anyhow::Ok(QkvProjection::new(x, weights, out(q)?, out(cache)?, out(cache)?, slots))
    };
    let call = || with(rows, weights.into(), &q, &cache);
    refused! { target:
        with(x(&[1, 3, 32])?, weights.into(), &q, &cache)? => "x", Shape;
        with(x(&[2, 32])?, weights.into(), &q, &cache)? => "x", Shape;
        with(x(&[32, 3])?.permute(&[1, 0])?, weights.into(), &q, &cache)? => "x", Layout;
        with(rows, x(&[384, 32])?.into(), &q, &cache)? => "weights", Shape;
        with(rows, x(&[512, 40])?.into(), &q, &cache)? => "weights", Shape;
        with(rows, x(&[1, 512, 32])?.into(), &q, &cache)? => "weights", Shape;
        with(rows, View::<f16>::placeholder(&[512, 32])?.into(), &q, &cache)? => "weights", Type;
        with(rows, weights.into(), &[3, 256], &cache)? => "q", Shape;
        with(rows, weights.into(), &q, &[4, 16, 4, 32])? => "k_cache", Shape;
        with(x(&[2, 32])?, weights.into(), &[2, 4, 64], &cache)? => "slots", Shape;
        call()?.rms_norm(norm(64)?) => "rms_norm", Shape;
        call()?.bias(floats(&[256])?) => "bias", Shape;
        call()?.qk_norm(norm(256)?, norm(64)?) => "qk_norm.0", Shape;
        call()?.qk_norm(norm(64)?, norm(64)?.offset(f32::NAN)) => "qk_norm.1", Value;
        call()?.rope(table(&[9, 33])?, slots) => "cos", Shape;
        call()?.rope(table(&[9, 32])?, indices(&[1])?) => "positions", Shape;
    }
}

fn embedding(target: &Target) -> Outcome {
    let (rows, tokens) = (x(&[50, 32])?, indices(&[3])?);
    refused! { target:
        Embedding::new(x(&[50])?, tokens, out(&[3, 32])?) => "table", Shape;
        Embedding::new(x(&[32, 50])?.permute(&[1, 0])?, tokens, out(&[3, 32])?) => "table", Layout;
        Embedding::new(rows, indices(&[1, 3])?, out(&[3, 32])?) => "tokens", Shape;
        Embedding::new(rows, tokens, out(&[3, 31])?) => "out", Shape;
        Embedding::new(rows, tokens, strided(0, &[3, 32], &[0, 1])?) => "out", Overlap;
        Embedding::new(rows, tokens, out(&[3, 32])?).scale(f32::NAN) => "scale", Value;
    }
}

fn sample(target: &Target) -> Outcome {
    let call = || anyhow::Ok(Sample::new(floats(&[2, 50])?, indices_out(&[2])?));
    refused! { target:
        Sample::new(floats(&[50])?, indices_out(&[1])?) => "logits", Shape;
        Sample::new(floats(&[2, 0])?, indices_out(&[2])?) => "logits", Shape;
        Sample::new(floats(&[1, 1 << 31])?, indices_out(&[1])?) => "logits", Shape;
        Sample::new(floats(&[50, 2])?.permute(&[1, 0])?, indices_out(&[2])?) => "logits", Layout;
        Sample::new(floats(&[2, 50])?, indices_out(&[3])?) => "tokens", Shape;
        call()?.counters(indices(&[1])?) => "counters", Shape;
        call()?.temperature(-1.0) => "temperature", Value;
        call()?.temperature(f32::INFINITY) => "temperature", Value;
        call()?.top_p(1.01) => "top_p", Value;
        call()?.top_p(f32::NAN) => "top_p", Value;
    }
}

fn advance(target: &Target) -> Outcome {
    let (call, pages) = (|| anyhow::Ok(Advance::new(indices_out(&[2])?)), indices(&[2, 5])?);
    refused! { target:
        Advance::new(indices_out(&[2, 1])?) => "positions", Shape;
        Advance::new(strided::<u32>(0, &[2], &[2])?) => "positions", Layout;
        call()?.kv_lens(indices_out(&[3])?) => "kv_lens", Shape;
        call()?.slots(indices_out(&[3])?, pages, 16) => "slots", Shape;
        call()?.slots(indices_out(&[2])?, indices(&[3, 5])?, 16) => "page_table", Shape;
        call()?.slots(indices_out(&[2])?, pages, 0) => "page_size", Value;
        call()?.slots(indices_out(&[2])?, pages, 1 << 31) => "page_size", Value;
    }
}
