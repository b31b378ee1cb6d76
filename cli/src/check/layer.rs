//! The cases of `check` for the small operations of a decoder layer.

use ferrofuse::reference::{self, Expected, Pick};
use ferrofuse::{
    Advance, Buffer, CacheAppend, Embedding, NormWeights, Operation, Plan, QkvProjection, RmsNorm, Rope,
    RopeTable, Sample, Stream, bf16,
};

use super::cases::normal;
use super::helpers::{Check, same_bytes, upload};
use crate::failure::Result;
use crate::job::{Tensor, Verdict};
use crate::random::Random;

pub const CHECKS: [(&str, Check); 9] = [
    ("RMSNorm with a residual", rms_norm),
    ("RoPE on part of each head", rope),
    ("append to a paged cache, with padding", cache_append),
    ("QKV projection with a norm and RoPE", |stream| qkv_projection(stream, false)),
    ("QKV projection with norms of Q and K", |stream| qkv_projection(stream, true)),
    ("embedding", embedding),
    ("greedy sampling", |stream| sample(stream, 0.0)),
    ("sampling with top-k and top-p", |stream| sample(stream, 0.8)),
    ("advance to the next token", advance),
];

const TOKENS: usize = 5;
const HEAD_DIM: usize = 80;
const POSITIONS: [i32; TOKENS] = [8, 0, 3, 4, 3];
/// Of cosines, and of sines.
const TABLE: [usize; 2] = [9, 32];
const SLOTS: [i32; TOKENS] = [47, 0, -1, 16, 15];
const CACHE: [usize; 4] = [3, 16, 2, HEAD_DIM];

fn run(mut call: impl Operation, stream: &Stream) -> Result<Plan> {
    let plan = call.plan(stream.device())?;
    call.run(stream)?;
    Ok(plan)
}

/// Compares each named result with what it should hold.
fn judge(stream: &Stream, results: &[(&str, &Expected, &Buffer<bf16>)]) -> Result<Verdict> {
    let mut verdict = Verdict::default();
    for (name, expected, actual) in results {
        verdict.add(name, &expected.compare(&actual.to_vec(stream)?)?);
    }
    Ok(verdict)
}

fn floats(random: &mut Random, shape: &[usize]) -> Tensor<f32> {
    Tensor::from_fn(shape, || random.normal())
}

fn widen(tensor: &Tensor<bf16>) -> Vec<f32> {
    tensor.data.iter().map(|element| element.to_f32()).collect()
}

fn list(stream: &Stream, indices: &[i32]) -> Result<Buffer<i32>> {
    Ok(Buffer::from_slice(stream, indices, &[indices.len()])?)
}

fn rms_norm(stream: &Stream) -> Result<(Plan, Verdict)> {
    let (shape, random) = ([TOKENS, 2312], &mut Random::new(0));
    let [x, residual] = [(); 2].map(|()| normal::<bf16>(random, &shape, 3.0));
    let weight = normal::<bf16>(random, &shape[1..], 1.0);
    let widened = widen(&weight);
    let norm = reference::RmsNorm::new(&x.data, reference::NormWeights::new(&widened, 1e-5), shape);
    let expected = norm.residual(&residual.data).evaluate(Pick::All)?;

    let (x, weight, mut residual) =
        (upload(stream, &x)?, upload(stream, &weight)?, upload(stream, &residual)?);
    let mut out = Buffer::zeros(stream, &shape)?;
    let plan =
        run(RmsNorm::new(&x, NormWeights::new(&weight, 1e-5), &mut out).residual(&mut residual), stream)?;
    let mut results = vec![("out", &expected.out, &out)];
    results.extend(expected.residual.as_ref().map(|expected| ("residual", expected, &residual)));
    Ok((plan, judge(stream, &results)?))
}

fn rope(stream: &Stream) -> Result<(Plan, Verdict)> {
    let (shape, random) = ([TOKENS, 3, HEAD_DIM], &mut Random::new(0));
    let (x, cos, sin) = (normal::<bf16>(random, &shape, 1.0), floats(random, &TABLE), floats(random, &TABLE));
    let table = reference::RopeTable::new(&cos.data, &sin.data, TABLE);
    let expected = reference::rope(&x.data, shape, table, &POSITIONS)?;

    let (mut x, cos, sin) = (upload(stream, &x)?, upload(stream, &cos)?, upload(stream, &sin)?);
    let plan = run(Rope::new(&mut x, RopeTable::new(&cos, &sin), &list(stream, &POSITIONS)?), stream)?;
    Ok((plan, judge(stream, &[("x", &expected, &x)])?))
}

fn cache_append(stream: &Stream) -> Result<(Plan, Verdict)> {
    let ([pages, page_size, heads, _], random) = (CACHE, &mut Random::new(0));
    let [k, v] = [(); 2].map(|()| normal::<bf16>(random, &[TOKENS, heads, HEAD_DIM], 1.0));
    let cache = normal::<bf16>(random, &CACHE, 1.0);
    let [k_expected, v_expected] = [&k, &v].map(|new| {
        reference::cache_append(&new.data, &cache.data, [pages * page_size, heads * HEAD_DIM], &SLOTS)
    });

    let (k, v) = (upload(stream, &k)?, upload(stream, &v)?);
    let (mut k_cache, mut v_cache) = (upload(stream, &cache)?, upload(stream, &cache)?);
    let plan = run(CacheAppend::new(&k, &v, &mut k_cache, &mut v_cache, &list(stream, &SLOTS)?), stream)?;
    Ok((plan, judge(stream, &[("k_cache", &k_expected?, &k_cache), ("v_cache", &v_expected?, &v_cache)])?))
}

fn qkv_projection(stream: &Stream, has_qk_norm: bool) -> Result<(Plan, Verdict)> {
    let (k, heads @ [q_heads, kv_heads, _], random) = (320, [4, 2, HEAD_DIM], &mut Random::new(0));
    let (n, table) = ((q_heads + 2 * kv_heads) * HEAD_DIM, [TABLE[0], HEAD_DIM / 2]);
    let (x, weights) = (normal::<bf16>(random, &[TOKENS, k], 3.0), normal::<bf16>(random, &[n, k], 0.06));
    let (norms, bias) = ([k, HEAD_DIM].map(|len| normal::<bf16>(random, &[len], 1.0)), floats(random, &[n]));
    let (cos, sin, widened) = (floats(random, &table), floats(random, &table), norms.each_ref().map(widen));
    let [norm, head_norm] = widened.each_ref().map(|weight| reference::NormWeights::new(weight, 1e-5));
    let projection = reference::QkvProjection::new(&x.data, &weights.data, [TOKENS, k], heads)
        .rms_norm(norm)
        .bias(&bias.data)
        .rope(reference::RopeTable::new(&cos.data, &sin.data, table), &POSITIONS);
    let expected = if has_qk_norm { projection.qk_norm(head_norm, head_norm) } else { projection }
        .evaluate(Pick::All)?;

    let (x, weights, bias) = (upload(stream, &x)?, upload(stream, &weights)?, upload(stream, &bias)?);
    let (norms, cos, sin) = (
        [upload(stream, &norms[0])?, upload(stream, &norms[1])?],
        upload(stream, &cos)?,
        upload(stream, &sin)?,
    );
    let [norm, head_norm] = norms.each_ref().map(|weight| NormWeights::new(weight, 1e-5));
    // Each token has the slot of its own number, so the caches end up as the reference's K and V.
    let (positions, slots) = (list(stream, &POSITIONS)?, list(stream, &[0, 1, 2, 3, 4])?);
    let zeros = |heads: usize| Buffer::zeros(stream, &[TOKENS, heads, HEAD_DIM]);
    let (mut q, mut k_cache, mut v_cache) = (zeros(q_heads)?, zeros(kv_heads)?, zeros(kv_heads)?);
    let call = QkvProjection::new(&x, &weights, &mut q, &mut k_cache, &mut v_cache, &slots)
        .rms_norm(norm)
        .bias(&bias)
        .rope(RopeTable::new(&cos, &sin), &positions);
    let plan = run(if has_qk_norm { call.qk_norm(head_norm, head_norm) } else { call }, stream)?;
    let results =
        [("q", &expected.q, &q), ("k_cache", &expected.k, &k_cache), ("v_cache", &expected.v, &v_cache)];
    Ok((plan, judge(stream, &results)?))
}

fn embedding(stream: &Stream) -> Result<(Plan, Verdict)> {
    let (shape, tokens, scale) = ([37, 328], [36, 0, 7, 7], 18.11);
    let table = normal::<bf16>(&mut Random::new(0), &shape, 1.0);
    let expected = reference::embedding(&table.data, shape, &tokens, scale)?;

    let (table, mut out) = (upload(stream, &table)?, Buffer::zeros(stream, &[tokens.len(), shape[1]])?);
    let plan = run(Embedding::new(&table, &list(stream, &tokens)?, &mut out).scale(scale), stream)?;
    Ok((plan, judge(stream, &[("out", &expected, &out)])?))
}

fn sample(stream: &Stream, temperature: f32) -> Result<(Plan, Verdict)> {
    let (shape, top_k, top_p, seed) = ([TOKENS, 5004], 40, 0.9, 7);
    let logits = floats(&mut Random::new(0), &shape);
    let (on_device, counters) = (upload(stream, &logits)?, list(stream, &POSITIONS)?);
    let mut tokens = list(stream, &[-1; TOKENS])?;
    let call = Sample::new(&on_device, &mut tokens).temperature(temperature).top_k(top_k).top_p(top_p);
    let plan = run(call.seed(seed).counters(&counters), stream)?;

    let sample =
        reference::Sample::new(&logits.data, shape).temperature(temperature).top_k(top_k).top_p(top_p);
    let mut verdict = Verdict::default();
    verdict.add("tokens", &sample.seed(seed).counters(&POSITIONS).compare(&tokens.to_vec(stream)?)?);
    Ok((plan, verdict))
}

fn advance(stream: &Stream) -> Result<(Plan, Verdict)> {
    let (pages, page_size) = (3, 4);
    let table = Random::new(0).permutation(TOKENS * pages);
    let mut expected = [const { Vec::new() }; 3];
    for (position, pages) in POSITIONS.into_iter().zip(table.chunks(pages)) {
        let next = reference::advance(position, pages, page_size)?;
        expected.iter_mut().zip([next.position, next.kv_len, next.slot]).for_each(|(all, one)| all.push(one));
    }

    let (table, mut positions) =
        (Buffer::from_slice(stream, &table, &[TOKENS, pages])?, list(stream, &POSITIONS)?);
    let (mut kv_lens, mut slots) = (list(stream, &[0; TOKENS])?, list(stream, &[0; TOKENS])?);
    let plan =
        run(Advance::new(&mut positions).kv_lens(&mut kv_lens).slots(&mut slots, &table, page_size), stream)?;
    let actual = [positions.to_vec(stream)?, kv_lens.to_vec(stream)?, slots.to_vec(stream)?];
    Ok((plan, same_bytes(bytemuck::cast_slice(&actual.concat()), bytemuck::cast_slice(&expected.concat()))))
}
