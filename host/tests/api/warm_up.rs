//! An operation's `warm_up` loads every kernel that a call of it can launch.

use std::collections::HashSet;

use ferrofuse::{
    Advance, Arch, Attention, CacheAppend, DType, Dequantize, Device, DualGemm, Element, Embedding, Experts,
    Float16, Fp8, Int4, Linear, Merge, Mxfp4, NormWeights, Nvfp4, Operand, Operation, QkvProjection,
    Quantize, QuantizeFp8, Result, RmsNorm, Rope, RopeTable, Route, RouterScores, Routing, Sample,
    SimulatedCard, SimulatorOptions, View, bf16, f16, testing,
};

use crate::draw::{Draw, input, output, packed, scale_shape};

const CALLS: usize = 2000;

/// Warms up each kind of device, and plans drawn calls on it. They must reach at least `least` kernels in all.
#[track_caller]
fn loads_all<O: Operation>(
    least: usize,
    warm_up: impl Fn(&Device) -> Result<()>,
    call: impl Fn(&mut Draw) -> Result<O>,
) {
    let device = |card, sms| Device::simulator(SimulatorOptions::new().card(card).sm_count(sms));
    let forced = device(SimulatedCard::Sm90, 132).with_arch(Arch::Sm80).unwrap();
    let without_clusters = Device::simulator(SimulatorOptions::new().sm_count(16).largest_cluster(1));
    let (mut draw, mut reached) = (Draw(2), HashSet::new());
    for device in
        [device(SimulatedCard::Sm90, 132), without_clusters, forced, device(SimulatedCard::Sm86, 82)]
    {
        warm_up(&device).unwrap();
        for call in (0..CALLS).filter_map(|_| call(&mut draw).ok()) {
            for kernel in call.plan(&device).iter().flat_map(|plan| plan.kernels()) {
                assert!(
                    testing::is_loaded(&device, kernel).unwrap(),
                    "{kernel:?} on {device:?}, for {call:?}"
                );
                reached.insert((kernel.name(), kernel.arch()));
            }
        }
    }
    assert!(reached.len() >= least, "the calls reached only {reached:?}");
}

impl Draw {
    /// 0 now and then, and else up to 2^`bits`, with every magnitude as likely.
    fn up_to(&mut self, bits: usize) -> usize {
        let limit = 1 << self.below(bits + 1);
        if self.below(16) == 0 { 0 } else { 1 + self.below(limit) }
    }

    /// A placeholder of this shape. Now and then its rows are not aligned.
    fn loose<T: Element>(&mut self, shape: &[usize]) -> Result<View<'static, T>> {
        let (skipped, last) = (usize::from(self.below(4) == 0), shape.len() - 1);
        input(&[&shape[..last], &[shape[last] + skipped]].concat())?.slice(last, skipped..)
    }

    fn operand(&mut self, dtype: DType, shape: &[usize]) -> Result<Operand<'static>> {
        let (leading, k) = (&shape[..shape.len() - 1], shape[shape.len() - 1]);
        let row_of = |last: usize| [leading, &[last]].concat();
        Ok(match dtype {
            DType::F16 => self.loose::<f16>(shape)?.into(),
            DType::Bf16 => self.loose::<bf16>(shape)?.into(),
            DType::Fp8 => {
                Fp8::per_row_block(self.loose(shape)?, self.loose::<f32>(&row_of(k.div_ceil(128)))?).into()
            }
            DType::Mxfp4 => {
                Mxfp4::new(input(&[leading, &[k / 32, 16]].concat())?, self.loose(&row_of(k / 32))?).into()
            }
            // Zero points make the call repack the weights.
            DType::Int4 => {
                let mut zero_points = row_of(1);
                zero_points[leading.len() - 1] = leading[leading.len() - 1].div_ceil(8);
                let weights =
                    Int4::compressed_tensors(self.loose(&row_of(k / 8))?, input::<f16>(&row_of(1))?);
                if self.flag() { weights.zero_points(input(&zero_points)?) } else { weights }.into()
            }
            _ => Nvfp4::new(self.loose(&row_of(k / 2))?, self.loose(&row_of(k / 16))?).into(),
        })
    }
}

const GEMM_TYPES: [(DType, DType); 9] = [
    (DType::F16, DType::F16),
    (DType::Bf16, DType::Bf16),
    (DType::F16, DType::Nvfp4),
    (DType::Bf16, DType::Nvfp4),
    (DType::Nvfp4, DType::Nvfp4),
    (DType::F16, DType::Fp8),
    (DType::Fp8, DType::Fp8),
    (DType::Bf16, DType::Mxfp4),
    (DType::F16, DType::Int4),
];

/// The kernels that drawn calls must reach. Some formats have few tiles.
fn least_kernels(weights: DType) -> usize {
    if matches!(weights, DType::Fp8 | DType::Mxfp4 | DType::Int4) { 4 } else { 10 }
}

/// The tensors of a plain, a batched or a grouped GEMM.
struct Gemm {
    a: Operand<'static>,
    weights: Operand<'static>,
    c_shape: Vec<usize>,
    group_offsets: Option<View<'static, i32>>,
    norm: Option<NormWeights<'static>>,
    batch_invariant: bool,
}

impl Gemm {
    fn draw(draw: &mut Draw, (a, weights): (DType, DType)) -> Result<Self> {
        let (count, m, n, k) = (1 + draw.below(8), draw.up_to(14), draw.up_to(15), 16 * draw.up_to(10));
        let (is_plain, is_grouped) =
            [(true, false), (true, false), (false, false), (false, true)][draw.below(4)];
        let rows = usize::from(is_plain || is_grouped);
        Ok(Self {
            a: draw.operand(a, &[count, m, k][rows..])?,
            weights: draw.operand(weights, &[count, n, k][usize::from(is_plain)..])?,
            c_shape: [count, m, n][rows..].to_vec(),
            group_offsets: is_grouped.then(|| input(&[count + 1])).transpose()?,
            norm: draw
                .flag()
                .then_some(NormWeights::new(input::<bf16>(&[k])?, 1e-5))
                .filter(|_| matches!(a, DType::F16 | DType::Bf16)),
            batch_invariant: draw.below(4) == 0,
        })
    }
}

/// The call `$new`, with the options that were drawn for `$gemm`.
macro_rules! with_options {
    ($gemm:ident, $new:expr) => {{
        let call = $gemm.group_offsets.into_iter().fold($new, |call, offsets| call.group_offsets(offsets));
        $gemm
            .norm
            .into_iter()
            .fold(call, |call, norm| call.rms_norm(norm))
            .batch_invariant($gemm.batch_invariant)
    }};
}

#[test]
fn dual_gemm() {
    for types in GEMM_TYPES {
        let warm_up = |device: &Device| DualGemm::warm_up(device, types.0, types.1);
        loads_all(least_kernels(types.1), warm_up, |draw| {
            let gemm = Gemm::draw(draw, types)?;
            Ok(with_options!(
                gemm,
                DualGemm::new(gemm.a, gemm.weights, gemm.weights, output::<bf16>(&gemm.c_shape)?)
            ))
        });
    }
}

#[test]
fn linear() {
    for types in GEMM_TYPES {
        let warm_up = |device: &Device| Linear::warm_up(device, types.0, types.1);
        loads_all(least_kernels(types.1), warm_up, |draw| {
            let gemm = Gemm::draw(draw, types)?;
            Ok(with_options!(
                gemm,
                Linear::new(gemm.a, gemm.weights, output::<f32>(&gemm.c_shape)?).accumulate(draw.flag())
            ))
        });
    }
}

#[test]
fn qkv_projection() {
    for weights in [DType::Bf16, DType::Nvfp4, DType::Fp8, DType::Mxfp4, DType::Int4] {
        let warm_up = |device: &Device| QkvProjection::warm_up(device, DType::Bf16, weights);
        loads_all(least_kernels(weights), warm_up, |draw| {
            let (tokens, k, head_dim) = (draw.up_to(12), 16 * draw.up_to(9), 32 << draw.below(3));
            let (q_heads, kv_heads) = (1 + draw.below(32), 1 + draw.below(8));
            let (x, indices) = (draw.loose::<bf16>(&[tokens, k])?, input::<u32>(&[tokens])?);
            let weights = draw.operand(weights, &[(q_heads + 2 * kv_heads) * head_dim, k])?;
            let (q, cache) =
                (output(&[tokens, q_heads, head_dim])?, || output(&[64, 16, kv_heads, head_dim]));
            let norm = |len| input::<bf16>(&[len]).map(|weights| NormWeights::new(weights, 1e-5));
            let angles = input(&[4096, head_dim / 2])?;
            let call = QkvProjection::new(x, weights, q, cache()?, cache()?, indices)
                .rope(RopeTable::new(angles, angles), indices);
            let call = if draw.flag() { call.rms_norm(norm(k)?) } else { call };
            Ok(if draw.flag() { call.qk_norm(norm(head_dim)?, norm(head_dim)?) } else { call })
        });
    }
}

fn attention_call<T: Float16>(draw: &mut Draw, head_dim: usize) -> Result<Attention<'static>> {
    let (batch, kv_heads, ragged, keys) = (draw.up_to(7), 1 + draw.below(8), draw.flag(), draw.below(4));
    let q = &[batch, draw.up_to(13), kv_heads << draw.below(5), head_dim][usize::from(ragged)..];
    let (outer, tokens) = if keys == 3 { (draw.up_to(12), draw.up_to(6)) } else { (batch, draw.up_to(17)) };
    let k = input::<T>(&[outer, tokens, kv_heads, head_dim][usize::from(keys == 2)..])?;
    let mut call = Attention::new(input(q)?, k, k, output(q)?)
        .causal(draw.flag())
        .window(draw.flag().then(|| draw.up_to(12)), None)
        .batch_invariant(draw.below(4) == 0);
    if ragged {
        call = call.q_offsets(input(&[batch + 1])?).max_q_len(draw.up_to(13));
    }
    call = match keys {
        0 => call,
        1 => call.kv_lens(input(&[batch])?),
        2 => call.kv_offsets(input(&[batch + 1])?),
        _ => call.kv_lens(input(&[batch])?).page_table(input(&[batch, draw.up_to(10)])?),
    };
    Ok(if draw.below(4) == 0 { call.splits(1 + draw.below(20)) } else { call })
}

fn attention_and_merge<T: Float16>(head_dim: usize) {
    let warm_up = |device: &Device| Attention::warm_up(device, T::DTYPE, head_dim);
    loads_all(if head_dim > 256 { 4 } else { 8 }, warm_up, |draw| attention_call::<T>(draw, head_dim));
    loads_all(2, warm_up, |draw| {
        let shape @ [tokens, heads, _] = [draw.up_to(12), draw.up_to(6), head_dim];
        let partial_result = (input::<T>(&shape)?, input(&[heads, tokens])?);
        Ok(Merge::new(partial_result, partial_result, output(&shape)?))
    });
}

#[test]
fn extended_attention() {
    for (head_dim, has_alibi) in [(64, true), (256, true), (320, true), (576, true), (576, false)] {
        let warm_up = if has_alibi { Attention::warm_up_extended } else { Attention::warm_up };
        loads_all(
            2,
            |device| warm_up(device, bf16::DTYPE, head_dim),
            |draw| {
                let (batch, heads, dv) = (draw.up_to(7), 1 << draw.below(8), head_dim.min(512));
                let (q, k) = ([batch, draw.up_to(10), heads, head_dim], [batch, draw.up_to(14), 1, head_dim]);
                let (q, out) = (input::<bf16>(&q)?, output(&[q[0], q[1], heads, dv])?);
                let call = if has_alibi && draw.flag() {
                    Attention::with_fp8_cache(
                        q,
                        input(&k)?,
                        input(&k)?.slice(3, ..dv)?,
                        ferrofuse::KvScales::new(1.0, 1.0),
                        out,
                    )
                } else {
                    Attention::new(q, input(&k)?, input(&k)?.slice(3, ..dv)?, out)
                };
                Ok(if has_alibi { call.alibi(input(&[heads])?) } else { call })
            },
        );
    }
}

#[test]
fn attention() {
    [8, 64, 96, 128, 192, 256, 512].into_iter().for_each(attention_and_merge::<bf16>);
    [32, 72, 136, 200].into_iter().for_each(attention_and_merge::<f16>);
}

#[test]
fn quantize_fp8() {
    loads_all(2, QuantizeFp8::warm_up, |draw| {
        let sizes = [draw.up_to(3), draw.up_to(9), draw.up_to(9)];
        Ok(QuantizeFp8::per_tensor(draw.loose::<f32>(&sizes)?, output(&sizes)?, output(&[1])?))
    });
}

#[test]
fn quantize_and_dequantize() {
    let sizes = |draw: &mut Draw| [draw.up_to(3), draw.up_to(12), 16 * draw.up_to(8)];
    loads_all(4, Quantize::warm_up, |draw| {
        let (sizes @ [count, rows, k], layout) = (sizes(draw), draw.layout());
        let (values, scales) = (output(&[count, rows, k / 2])?, output(&scale_shape(sizes, layout))?);
        let x = draw.loose::<f32>(&sizes)?;
        let call = match draw.below(3) {
            0 => Quantize::new(x, values, scales, output(&[1])?),
            1 => Quantize::with_global_scale(x, values, scales, 2.0),
            _ => Quantize::with_global_divisor(x, values, scales, 2.0),
        };
        Ok(call.layout(layout))
    });
    loads_all(2, Quantize::warm_up, |draw| {
        let sizes = sizes(draw);
        Ok(Dequantize::new(packed(sizes, draw.layout())?, output::<f16>(&sizes)?))
    });
}

#[test]
fn the_rest_of_a_layer() {
    let heads = |draw: &mut Draw| [draw.up_to(12), draw.up_to(6), 16 * draw.up_to(4)];
    loads_all(2, RmsNorm::warm_up, |draw| {
        let shape = [draw.up_to(12), 8 * draw.up_to(12)];
        let call = RmsNorm::new(
            input::<bf16>(&shape)?,
            NormWeights::new(input::<f32>(&shape[1..])?, 1e-5),
            output(&shape)?,
        );
        Ok(if draw.flag() { call.residual(output::<bf16>(&shape)?) } else { call })
    });
    loads_all(2, Rope::warm_up, |draw| {
        let shape @ [tokens, _, head_dim] = heads(draw);
        let angles = input(&[4096, head_dim / 2])?;
        let table = RopeTable::new(angles, angles).interleaved(draw.flag());
        Ok(Rope::new(output::<f16>(&shape)?, table, input::<u32>(&[tokens])?))
    });
    loads_all(2, CacheAppend::warm_up, |draw| {
        let shape @ [tokens, heads, head_dim] = heads(draw);
        let (new, cache) = (input::<bf16>(&shape)?, [draw.up_to(10), 16, heads, head_dim]);
        Ok(CacheAppend::new(new, new, output(&cache)?, output(&cache)?, input::<i32>(&[tokens])?))
    });
    loads_all(2, Embedding::warm_up, |draw| {
        let (tokens, width) = (draw.up_to(12), 8 * draw.up_to(10));
        Ok(Embedding::new(
            input::<bf16>(&[draw.up_to(18), width])?,
            input::<u32>(&[tokens])?,
            output(&[tokens, width])?,
        ))
    });
    loads_all(4, Sample::warm_up, |draw| {
        let batch = draw.up_to(8);
        let call = Sample::new(input::<f32>(&[batch, draw.up_to(18)])?, output::<u32>(&[batch])?);
        Ok(call.temperature(draw.below(2) as f32).top_k(draw.up_to(8)).top_p([1.0, 0.9][draw.below(2)]))
    });
    loads_all(2, Advance::warm_up, |draw| Ok(Advance::new(output::<i32>(&[draw.up_to(12)])?)));
}

#[test]
fn a_mixture_of_experts_loads_all_of_its_kernels() {
    for weights in [DType::Bf16, DType::Mxfp4] {
        let warm_up = |device: &Device| Experts::warm_up(device, DType::Bf16, weights);
        loads_all(10, warm_up, |draw| {
            let (tokens, experts, [n, k]) =
                (draw.up_to(12), draw.up_to(7), [(); 2].map(|()| 32 * draw.up_to(7)));
            let routing =
                Routing::top_k(input::<f32>(&[tokens, experts])?, draw.up_to(3), RouterScores::Softmax);
            let (gate, down) =
                (draw.operand(weights, &[experts, n, k])?, draw.operand(weights, &[experts, k, n])?);
            Ok(Experts::new(
                draw.loose::<bf16>(&[tokens, k])?,
                routing,
                gate,
                gate,
                down,
                output::<f32>(&[tokens, k])?,
            ))
        });
    }
    loads_all(2, Route::warm_up, |draw| {
        let chosen @ [tokens, _] = [draw.up_to(12), draw.up_to(3)];
        let logits = input::<f32>(&[tokens, draw.up_to(8)])?;
        Ok(Route::new(logits, RouterScores::Softmax, output(&chosen)?, output(&chosen)?))
    });
}
