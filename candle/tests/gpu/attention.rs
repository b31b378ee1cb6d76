//! Every function of candle-flash-attn, and paged decode.

use std::ops::Range;

use anyhow::Result;
use candle_core::DType::{BF16, F8E4M3, F16, F32};
use candle_core::{D, DType, Device, Tensor};
use ferrofuse_candle::*;

use crate::{Gpu, close, refused, wide};

const SCALE: f32 = 0.17;
const HEADS: usize = 4;

/// Attention written out in candle's operations.
#[derive(Clone, Copy, Default)]
pub struct Plain<'a> {
    left: Option<usize>,
    right: Option<usize>,
    slopes: Option<&'a Tensor>,
    softcap: Option<f64>,
    sinks: Option<&'a Tensor>,
    span: Option<&'a Range<usize>>,
}

pub const CAUSAL: Plain =
    Plain { left: None, right: Some(0), slopes: None, softcap: None, sinks: None, span: None };

impl Plain<'_> {
    /// One sequence, as `[tokens, heads, head size]`.
    fn sequence(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let ((queries, heads, _), (keys, kv_heads, _)) = (q.dims3()?, k.dims3()?);
        let by_head = |x: &Tensor| -> Result<Tensor> {
            let own = |head| x.narrow(1, head * x.dim(1)? / heads, 1);
            wide(&Tensor::cat(&(0..heads).map(own).collect::<Result<Vec<_>, _>>()?, 1)?.transpose(0, 1)?)
        };
        assert_eq!(heads % kv_heads, 0);
        let mut scores = (by_head(q)?.matmul(&by_head(k)?.t()?)? * f64::from(SCALE))?;
        if let Some(cap) = self.softcap {
            scores = ((scores / cap)?.tanh()? * cap)?;
        }
        // For each query's position and each key.
        let table = |entry: &dyn Fn(usize, usize) -> f32| {
            let entries = (0..queries * keys).map(|i| entry(i / keys + keys - queries, i % keys));
            Tensor::from_iter(entries, q.device())?.reshape((1, queries, keys))
        };
        if let Some(slopes) = self.slopes {
            let distances = table(&|at, key| at.abs_diff(key) as f32)?;
            scores = (scores - distances.broadcast_mul(&slopes.reshape((heads, 1, 1))?)?)?;
        }
        let sees = |at: usize, key: usize| {
            let reach = if key < at { self.left } else { self.right };
            reach.is_none_or(|reach| at.abs_diff(key) <= reach)
                || self.span.is_some_and(|span| span.contains(&at) && span.contains(&key))
        };
        scores = scores.broadcast_add(&table(&|at, key| if sees(at, key) { 0.0 } else { -1e30 })?)?;
        if let Some(sinks) = self.sinks {
            let sinks = sinks.reshape((heads, 1, 1))?.broadcast_as((heads, queries, 1))?;
            scores = Tensor::cat(&[scores, sinks.contiguous()?], 2)?.contiguous()?;
        }
        let probabilities = candle_nn::ops::softmax_last_dim(&scores)?.narrow(2, 0, keys)?;
        wide(&probabilities.contiguous()?.matmul(&by_head(v)?)?.transpose(0, 1)?)
    }

    pub fn batch(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let one = |b| self.sequence(&q.get(b)?, &k.get(b)?, &v.get(b)?);
        Ok(Tensor::stack(&(0..q.dim(0)?).map(one).collect::<Result<Vec<_>>>()?, 0)?)
    }

    fn ragged(&self, [q, k, v]: [&Tensor; 3], q_offsets: &[usize], k_offsets: &[usize]) -> Result<Tensor> {
        let rows = |x: &Tensor, ends: &[usize]| x.narrow(0, ends[0], ends[1] - ends[0]);
        let one = |(at_q, at_k)| self.sequence(&rows(q, at_q)?, &rows(k, at_k)?, &rows(v, at_k)?);
        let sequences = q_offsets.windows(2).zip(k_offsets.windows(2));
        Ok(Tensor::cat(&sequences.map(one).collect::<Result<Vec<_>>>()?, 0)?)
    }
}

pub fn causal(q: &Tensor, k: &Tensor, v: &Tensor) -> candle_core::Result<Tensor> {
    flash_attn(q, k, v, SCALE, true)
}

/// Q has `HEADS` heads, and K and V half as many.
pub fn qkv(gpu: &Gpu, queries: &[usize], keys: &[usize], size: usize, dtype: DType) -> Result<[Tensor; 3]> {
    let random = |rows: &[usize], heads, limit| gpu.random([rows, &[heads, size]].concat(), limit, dtype);
    Ok([random(queries, HEADS, 3.0)?, random(keys, HEADS / 2, 1.0)?, random(keys, HEADS / 2, 1.0)?])
}

fn slopes(gpu: &Gpu) -> Result<Tensor> {
    Ok(Tensor::new(&[9f32, 0.5, 0.25, 0.06, 0.01], &gpu.device)?.narrow(0, 1, HEADS)?)
}

#[test]
fn dense() -> Result<()> {
    let gpu = Gpu::new()?;
    for (dtype, queries, keys, size) in
        [(F16, 70, 70, 64), (BF16, 33, 200, 128), (BF16, 1, 3000, 64), (BF16, 9, 9, 8)]
    {
        let [q, k, v] = &qkv(&gpu, &[2, queries], &[2, keys], size, dtype)?;
        close("full", &flash_attn(q, k, v, SCALE, false)?, &Plain::default().batch(q, k, v)?)?;
        close("causal", &flash_attn(q, k, v, SCALE, true)?, &CAUSAL.batch(q, k, v)?)?;
        for (left, right) in [(Some(5), Some(2)), (Some(3), None), (Some(usize::MAX), Some(usize::MAX))] {
            let expected = Plain { left, right, ..CAUSAL }.batch(q, k, v)?;
            close("windowed", &flash_attn_windowed(q, k, v, SCALE, left, right)?, &expected)?;
        }
    }
    Ok(())
}

#[test]
fn the_largest_head() -> Result<()> {
    let [q, k, v] = &qkv(&Gpu::new()?, &[1, 20], &[1, 50], 512, BF16)?;
    close("causal", &causal(q, k, v)?, &CAUSAL.batch(q, k, v)?)
}

#[test]
fn dense_with_alibi_and_softcap() -> Result<()> {
    let gpu = Gpu::new()?;
    let ([q, k, v], slopes) = (&qkv(&gpu, &[2, 40], &[2, 90], 64, BF16)?, &slopes(&gpu)?);
    let alibi = Plain { slopes: Some(slopes), ..CAUSAL };
    close("causal", &flash_attn_alibi(q, k, v, slopes, SCALE, true)?, &alibi.batch(q, k, v)?)?;
    let expected = Plain { right: None, ..alibi }.batch(q, k, v)?;
    close("full", &flash_attn_alibi(q, k, v, slopes, SCALE, false)?, &expected)?;

    let (left, right) = (Some(20), Some(3));
    let expected = Plain { left, right, ..alibi }.batch(q, k, v)?;
    close("windowed", &flash_attn_alibi_windowed(q, k, v, slopes, SCALE, left, right)?, &expected)?;
    for slopes in [None, Some(slopes)] {
        let expected = Plain { left, right, slopes, softcap: Some(2.0), ..CAUSAL }.batch(q, k, v)?;
        close(
            "capped",
            &flash_attn_alibi_windowed_softcap(q, k, v, slopes, SCALE, left, right, 2.0)?,
            &expected,
        )?;
        let op = FlashAttn {
            softmax_scale: SCALE,
            alibi_slopes: slopes.cloned(),
            window_size_left: left,
            window_size_right: right,
            softcap: Some(2.0),
        };
        close("as an operation", &q.apply_op3(k, v, op)?, &expected)?;
    }
    Ok(())
}

#[test]
fn strides_and_offsets() -> Result<()> {
    let gpu = Gpu::new()?;
    // Three slices of one projection, without its first tokens.
    let fused = gpu.random((2, 50, 2 * HEADS, 64), 2.0, BF16)?.narrow(1, 5, 45)?;
    let [q, k, v] = &[fused.narrow(2, 0, 4)?, fused.narrow(2, 4, 2)?, fused.narrow(2, 6, 2)?];
    close("slices", &causal(q, k, v)?, &CAUSAL.batch(q, k, v)?)?;

    // The filled front of a heads-first cache, as candle's `KvCache` gives it.
    let cache = gpu.random((2, 2, 2, 128, 64), 1.0, BF16)?.narrow(3, 0, 77)?.transpose(2, 3)?;
    let (k, v) = (&cache.get(0)?, &cache.get(1)?);
    close("heads first", &causal(q, k, v)?, &CAUSAL.batch(q, k, v)?)?;

    let shared = &k.narrow(0, 1, 1)?.broadcast_as(k.shape())?;
    close("one K for the batch", &causal(q, shared, v)?, &CAUSAL.batch(q, shared, v)?)?;
    assert_eq!(causal(&q.narrow(1, 45, 0)?, k, v)?.dims(), [2, 0, HEADS, 64]);
    Ok(())
}

#[test]
fn varlen() -> Result<()> {
    let gpu = Gpu::new()?;
    let (at_q, at_k) = (&[0, 30, 31, 100], &[0, 30, 180, 260]);
    let ([q, k, v], slopes) = (&qkv(&gpu, &[100], &[260], 64, BF16)?, &slopes(&gpu)?);
    let (sq, sk) = (&gpu.indices(at_q)?, &gpu.indices(&[7, 0, 30, 180, 260])?.narrow(0, 1, 4)?);
    let check =
        |what, actual: Tensor, plain: Plain| close(what, &actual, &plain.ragged([q, k, v], at_q, at_k)?);

    check("causal", flash_attn_varlen(q, k, v, sq, sk, 69, 150, SCALE, true)?, CAUSAL)?;
    check("a low bound on keys", flash_attn_varlen(q, k, v, sq, sk, 69, 100, SCALE, true)?, CAUSAL)?;
    check("loose bounds", flash_attn_varlen(q, k, v, sq, sk, 4096, 4096, SCALE, false)?, Plain::default())?;
    let (left, right) = (Some(11), Some(4));
    let windowed = Plain { left, right, ..CAUSAL };
    check("windowed", flash_attn_varlen_windowed(q, k, v, sq, sk, 69, 150, SCALE, left, right)?, windowed)?;
    let actual = flash_attn_varlen_alibi(q, k, v, slopes, sq, sk, 69, 150, SCALE, true)?;
    check("alibi", actual, Plain { slopes: Some(slopes), ..CAUSAL })?;
    let actual = flash_attn_varlen_alibi_windowed(q, k, v, slopes, sq, sk, 69, 150, SCALE, left, right)?;
    check("alibi, windowed", actual, Plain { slopes: Some(slopes), ..windowed })?;
    let actual = flash_attn_varlen_alibi_windowed_softcap(
        q,
        k,
        v,
        Some(slopes),
        sq,
        sk,
        69,
        150,
        SCALE,
        left,
        right,
        2.0,
    )?;
    check("capped", actual, Plain { slopes: Some(slopes), softcap: Some(2.0), ..windowed })
}

const PAGE: usize = 32;
const TABLE: [[u32; 4]; 2] = [[5, 0, 7, 2], [3, 6, 1, 4]];

/// The first `len` rows of sequence `b` in a paged cache.
fn unpaged(cache: &Tensor, b: usize, len: usize) -> Result<Tensor> {
    let pages = TABLE[b].iter().map(|&page| cache.get(page as usize));
    Ok(Tensor::cat(&pages.collect::<Result<Vec<_>, _>>()?, 0)?.narrow(0, 0, len)?)
}

#[test]
fn varlen_paged() -> Result<()> {
    let gpu = Gpu::new()?;
    let [q, k, v] = &qkv(&gpu, &[90], &[8, PAGE], 64, BF16)?;
    let (sq, sk) = (&gpu.indices(&[0, 70, 90])?, &gpu.indices(&[0, 70, 195])?);
    let table = &Tensor::new(&TABLE, &gpu.device)?;
    let ranges = Tensor::new(&[[[10i32, 50], [0, 0]], [[0, 0], [100, 120]]], &gpu.device)?;
    let spans = [10..50, 100..120];
    for (ranges, left, softcap) in
        [(None, None, None), (None, Some(9), Some(2.0)), (Some(&ranges), Some(9), None)]
    {
        let one = |b: usize, first, queries, keys| {
            let plain =
                Plain { left, softcap: softcap.map(f64::from), span: ranges.map(|_| &spans[b]), ..CAUSAL };
            plain.sequence(&q.narrow(0, first, queries)?, &unpaged(k, b, keys)?, &unpaged(v, b, keys)?)
        };
        let expected = Tensor::cat(&[one(0, 0, 70, 70)?, one(1, 70, 20, 125)?], 0)?;
        let actual = flash_attn_varlen_paged_windowed(
            q,
            k,
            v,
            sq,
            sk,
            table,
            ranges,
            70,
            125,
            SCALE,
            left,
            Some(0),
            PAGE,
            softcap,
        )?;
        close("paged", &actual, &expected)?;
    }
    let wrong =
        flash_attn_varlen_paged_windowed(q, k, v, sq, sk, table, None, 70, 125, SCALE, None, None, 16, None);
    refused(wrong, "`page_block_size` is 16")
}

#[test]
fn paged_decode() -> Result<()> {
    let gpu = Gpu::new()?;
    let [q, k, v] = &qkv(&gpu, &[2, 2], &[8, PAGE], 64, BF16)?;
    let (table, lens) = (&Tensor::new(&TABLE, &gpu.device)?, [128, 37]);
    let decode =
        |layer: PagedAttention, k, v| anyhow::Ok(layer.forward(q, k, v, table, &gpu.indices(&lens)?, 128)?);
    let expected = |plain: Plain, k: &Tensor, v: &Tensor| {
        let one = |b| plain.sequence(&q.get(b)?, &unpaged(k, b, lens[b])?, &unpaged(v, b, lens[b])?);
        anyhow::Ok(Tensor::stack(&[one(0)?, one(1)?], 0)?)
    };
    close("plain", &decode(PagedAttention::new(SCALE), k, v)?, &expected(CAUSAL, k, v)?)?;

    let sinks = gpu.between(HEADS, 1.0, 3.0, F32)?;
    let plain = Plain { left: Some(20), softcap: Some(2.0), sinks: Some(&sinks), ..CAUSAL };
    let layer = PagedAttention::new(SCALE).window(20).softcap(2.0).sinks(sinks.clone());
    close("with options", &decode(layer, k, v)?, &expected(plain, k, v)?)?;

    let (k, v) = (&gpu.random(k.shape(), 4.0, F8E4M3)?, &gpu.random(v.shape(), 4.0, F8E4M3)?);
    let values = |codes: &Tensor, scale| {
        codes.to_device(&Device::Cpu)?.to_dtype(F32)?.affine(scale, 0.0)?.to_device(&gpu.device)
    };
    let scale = |scale: f32| Tensor::new(&[scale], &gpu.device);
    let layer = PagedAttention::new(SCALE).fp8_cache(scale(0.25)?, scale(3.0)?);
    close("FP8", &decode(layer, k, v)?, &expected(CAUSAL, &values(k, 0.25)?, &values(v, 3.0)?)?)
}

#[test]
fn bad_input_is_an_error() -> Result<()> {
    let gpu = Gpu::new()?;
    let [q, k, v] = &qkv(&gpu, &[1, 64], &[1, 64], 64, BF16)?;
    refused(causal(&wide(q)?, k, v), "`q` is f32")?;
    refused(
        flash_attn_alibi(q, k, v, &gpu.random(HEADS, 1.0, BF16)?, SCALE, true),
        "`alibi_slopes` is bf16",
    )?;
    refused(flash_attn_alibi(q, k, v, &Tensor::ones(HEADS, F32, &Device::Cpu)?, SCALE, true), "is on Cpu")?;
    refused(flash_attn_alibi(q, k, v, &slopes(&Gpu::new()?)?, SCALE, true), "but the call is on")?;
    refused(causal(q, &k.transpose(1, 3)?, v), "last stride")?;
    refused(causal(&q.narrow(2, 0, 3)?, k, v), "shape")?;
    refused(causal(&q.get(0)?, k, v), "shape")?;
    refused(causal(q, &k.narrow(D::Minus1, 0, 32)?, v), "shape")?;
    let on_cpu = q.to_device(&Device::Cpu)?;
    refused(causal(&on_cpu, &on_cpu, &on_cpu), "is on Cpu")?;
    close("afterwards", &causal(q, k, v)?, &CAUSAL.batch(q, k, v)?)
}
