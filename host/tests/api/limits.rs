//! Calls at the limits of what is accepted.
//!
//! Planning never panics, however large or empty the tensors are. With overflow checks on, as they are in tests,
//! that tries the arithmetic of the checks and of the planners.

use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};

use ferrofuse::{
    Arch, Attention, Buffer, CacheAppend, Dequantize, Device, DualGemm, Experts, GateUpLayout, KvScales,
    Linear, Merge, NormWeights, Operand, Plan, QkvProjection, Quantize, QuantizeFp8, Repacked, Result, Route,
    RouterScores, Routing, SimulatedCard, SimulatorOptions, bf16,
};

use crate::draw::{Draw, fp8, fp8_scale_shape, input, output, packed, scale_shape, weights};
use crate::on_each_device;

const CALLS: usize = 20_000;

/// Plans drawn calls on several devices. Many are refused as too large, but a fair share must get a plan.
#[track_caller]
fn never_panics<C: Debug>(draw: impl Fn(&mut Draw) -> Result<C>, plan: impl Fn(&C, &Device) -> Result<Plan>) {
    let device = |card, sms| Device::simulator(SimulatorOptions::new().card(card).sm_count(sms));
    let hopper = device(SimulatedCard::Sm90, 132);
    let forced = hopper.with_arch(Arch::Sm80).unwrap();
    let devices = [
        hopper,
        forced,
        device(SimulatedCard::Sm90, 1),
        device(SimulatedCard::Sm86, 82),
        device(SimulatedCard::Sm100, 148).with_arch(Arch::Sm100a).unwrap(),
        device(SimulatedCard::Sm120, 170).with_arch(Arch::Sm120a).unwrap(),
    ];
    let (mut random, mut planned) = (Draw(1), 0);
    for device in devices.iter().cycle().take(CALLS) {
        let Ok(call) = draw(&mut random) else { continue };
        match catch_unwind(AssertUnwindSafe(|| plan(&call, device))) {
            Ok(Ok(_)) => planned += 1,
            Ok(Err(error)) => assert!(error.is_bad_input(), "{error}"),
            Err(_) => panic!("on {device:?} with {} SMs: {call:?}", device.sm_count()),
        }
    }
    assert!(planned > CALLS / 10, "only {planned} calls got a plan");
}

#[test]
fn dual_gemm() {
    let draw = |draw: &mut Draw| {
        let (count, m, n, grouped) = (draw.size(), draw.size(), draw.size(), draw.flag());
        let (weights, k): (Operand<'_>, _) = match draw.size() {
            k if draw.flag() => (input::<bf16>(&[count, n, k])?.into(), k),
            k => (packed([count, n, k / 16 * 16], draw.layout())?.into(), k / 16 * 16),
        };
        let skipped = usize::from(grouped);
        let (a, c) = (input::<bf16>(&[count, m, k][skipped..])?, output::<bf16>(&[count, m, n][skipped..])?);
        let call = DualGemm::new(a, weights, weights, c);
        Ok(if grouped { call.group_offsets(input(&[count + 1])?) } else { call })
    };
    never_panics(draw, DualGemm::plan);
}

#[test]
fn linear_in_every_format() {
    let draw = |draw: &mut Draw| {
        let (count, m, n, k, form) = (draw.size(), draw.size(), draw.width(), draw.width(), draw.below(4));
        // The plain form with and without leading dimensions, then the batched and the grouped one.
        let (rows, matrices) = (&[count][..usize::from(form == 1 || form == 2)], &[count][..form / 2]);
        let shape = |last: usize| [rows, &[m, last]].concat();
        let c = output::<bf16>(&shape(n))?;
        let call = match draw.below(4) {
            0 => Linear::new(fp8(draw.below(3), rows, [m, k])?, fp8(draw.below(4), matrices, [n, k])?, c),
            1 if form == 2 => {
                let layout = draw.layout();
                Linear::new(packed([count, m, k], layout)?, packed([count, n, k], layout)?, c)
            }
            _ => {
                let call = Linear::new(input::<bf16>(&shape(k))?, weights(draw, matrices, [n, k])?, c);
                if draw.flag() { call.rms_norm(NormWeights::new(input::<bf16>(&[k])?, 1e-5)) } else { call }
            }
        };
        let call = call.batch_invariant(draw.below(4) == 0);
        Ok(if form == 3 { call.group_offsets(input(&[count + 1])?) } else { call })
    };
    never_panics(draw, Linear::plan);
}

#[test]
fn repacked_weights() {
    let draw = |draw: &mut Draw| {
        let (m, n, k) = (draw.size(), draw.size().next_multiple_of(8), draw.size().next_multiple_of(32));
        Ok((weights(draw, &[], [n, k])?, [m, n, k]))
    };
    never_panics(draw, |&(weights, [m, n, k]), device| {
        let (repacked, c) = (Repacked::placeholder(weights)?, output::<bf16>(&[m, n / 2])?);
        DualGemm::from_gate_up(input::<bf16>(&[m, k])?, &repacked, GateUpLayout::Interleaved, c).plan(device)
    });
}

#[test]
fn experts() {
    let draw = |draw: &mut Draw| {
        let (tokens, experts, n, k, choices) =
            (draw.size(), draw.size(), draw.width(), draw.width(), 1 << draw.below(6));
        let routing = match draw.flag() {
            true => {
                Routing::top_k(input::<f32>(&[tokens, experts])?, choices.min(experts), RouterScores::Softmax)
            }
            false => Routing::given(input::<i32>(&[tokens, choices])?, input::<f32>(&[tokens, choices])?),
        };
        let (gate, down) = (weights(draw, &[experts], [n, k])?, weights(draw, &[experts], [k, n])?);
        Ok(Experts::new(
            input::<bf16>(&[tokens, k])?,
            routing,
            gate,
            gate,
            down,
            output::<f32>(&[tokens, k])?,
        ))
    };
    never_panics(draw, Experts::plan);
}

#[test]
fn route() {
    let draw = |draw: &mut Draw| {
        let (tokens, experts, k) = (draw.size(), draw.size(), 1 << draw.below(6));
        let logits = input::<f32>(&[tokens, experts])?;
        Ok(Route::new(logits, RouterScores::Softmax, output(&[tokens, k])?, output(&[tokens, k])?))
    };
    never_panics(draw, Route::plan);
}

#[test]
fn qkv_projection_into_fp8() {
    let draw = |draw: &mut Draw| {
        let (tokens, k, head_dim) = (draw.size(), draw.width(), 16 << draw.below(5));
        let (q_heads, kv_heads) = (draw.size() >> draw.below(32), draw.size() >> draw.below(32));
        let (x, slots) = (input::<bf16>(&[tokens, k])?, input::<i32>(&[tokens])?);
        let weights = weights(draw, &[], [(q_heads + 2 * kv_heads) * head_dim, k])?;
        let (q, cache) = (output(&[tokens, q_heads, head_dim])?, [draw.size(), kv_heads, head_dim]);
        Ok(QkvProjection::with_fp8_cache(
            x,
            weights,
            q,
            output(&cache)?,
            output(&cache)?,
            KvScales::new(1.0, 1.0),
            slots,
        ))
    };
    never_panics(draw, QkvProjection::plan);
}

#[test]
fn cache_append_into_fp8() {
    let draw = |draw: &mut Draw| {
        let (tokens, heads, pages, page) = (draw.size(), draw.size(), draw.size(), draw.size());
        let d = 16 + 16 * draw.below(36);
        let (new, cache) = (input::<bf16>(&[tokens, heads, d])?, || output(&[pages, page, heads, d]));
        Ok(CacheAppend::with_fp8_cache(
            new,
            new,
            cache()?,
            cache()?,
            KvScales::new(1.0, 1.0),
            input::<i32>(&[tokens])?,
        ))
    };
    never_panics(draw, CacheAppend::plan);
}

#[test]
fn attention() {
    let draw = |draw: &mut Draw| {
        let (batch, kv_heads, head_dim) = (draw.size(), draw.size(), 8 + 8 * draw.below(72));
        let (ragged, keys) = (draw.flag(), draw.below(4));
        let q = &[batch, draw.size(), kv_heads * draw.size(), head_dim][usize::from(ragged)..];
        let outer = if keys == 3 { draw.size() } else { batch };
        let k = &[outer, draw.size(), kv_heads, head_dim][usize::from(keys == 2)..];
        // V is all of K, or its first columns.
        let v_head_dim = if draw.flag() { head_dim } else { 16 << draw.below(6) }.min(head_dim).min(512);
        let (last, out) = (k.len() - 1, output::<bf16>(&[&q[..q.len() - 1], &[v_head_dim]].concat())?);
        let call = if head_dim.is_multiple_of(16) && draw.flag() {
            let (k, scales) = (input(k)?, KvScales::new(1.0, 1.0));
            Attention::with_fp8_cache(input(q)?, k, k.slice(last, ..v_head_dim)?, scales, out)
        } else {
            Attention::new(input(q)?, input(k)?, input(k)?.slice(last, ..v_head_dim)?, out)
        };
        let mut call = call
            .causal(draw.flag())
            .window(draw.flag().then(|| draw.size()), draw.flag().then(|| draw.size()))
            .batch_invariant(draw.flag());
        if ragged {
            call = call.q_offsets(input(&[batch + 1])?).max_q_len(draw.size());
        }
        call = match keys {
            0 => call,
            1 => call.kv_lens(input(&[batch])?),
            2 => call.kv_offsets(input(&[batch + 1])?),
            _ => call.kv_lens(input(&[batch])?).page_table(input(&[batch, draw.size()])?),
        };
        call = match draw.below(8) {
            0 => call.chunk(draw.size()),
            1 => call.two_way_spans(input(&[batch, draw.size(), 2])?),
            2 => call.tree_mask(input(&[batch, 64, 64])?),
            _ => call,
        };
        Ok(if draw.below(3) == 0 { call.splits(draw.size()) } else { call })
    };
    never_panics(draw, Attention::plan);
}

#[test]
fn merge() {
    let draw = |draw: &mut Draw| {
        let shape @ [batch, tokens, heads, _] =
            [draw.size(), draw.size(), draw.size(), 8 + 8 * draw.below(32)];
        let part = (input::<bf16>(&shape)?, input(&[batch, heads, tokens])?);
        Ok(Merge::new(part, part, output(&shape)?))
    };
    never_panics(draw, Merge::plan);
}

#[test]
fn quantize() {
    let draw = |draw: &mut Draw| {
        let (sizes @ [count, rows, k], layout) =
            ([draw.size(), draw.size(), draw.size() / 16 * 16], draw.layout());
        let (values, scales) = (output(&[count, rows, k / 2])?, output(&scale_shape(sizes, layout))?);
        let global_scale = output(&[if draw.flag() { count } else { 1 }])?;
        Ok(Quantize::new(input::<f32>(&sizes)?, values, scales, global_scale).layout(layout))
    };
    never_panics(draw, Quantize::plan);
}

#[test]
fn quantize_fp8() {
    let draw = |draw: &mut Draw| {
        let (sizes @ [count, rows, k], scaling) = ([draw.size(), draw.size(), draw.size()], draw.below(4));
        let calls = [
            QuantizeFp8::per_tensor,
            QuantizeFp8::per_row,
            QuantizeFp8::per_row_block,
            QuantizeFp8::per_block,
        ];
        let scales = output::<f32>(&fp8_scale_shape(scaling, &[count], [rows, k]))?;
        Ok(calls[scaling](input::<f32>(&sizes)?, output::<u8>(&sizes)?, scales))
    };
    never_panics(draw, QuantizeFp8::plan);
}

#[test]
fn dequantize() {
    let draw = |draw: &mut Draw| {
        let sizes = [draw.size(), draw.size(), draw.size() / 16 * 16];
        Ok(Dequantize::new(packed(sizes, draw.layout())?, output::<f32>(&sizes)?))
    };
    never_panics(draw, Dequantize::plan);
}

#[test]
fn the_largest_softcap_changes_nothing() -> Result<()> {
    on_each_device(|device| {
        let stream = &device.stream()?;
        let q = Buffer::from_slice(stream, &[bf16::ONE; 8], &[1, 1, 1, 8])?;
        let kv = Buffer::from_slice(stream, [[bf16::ZERO; 8], [bf16::ONE; 8]].as_flattened(), &[1, 2, 1, 8])?;
        let mut out = Buffer::zeros(stream, q.shape())?;
        Attention::new(&q, &kv, &kv, &mut out).scale(0.25).softcap(f32::MAX).run(stream)?;
        // The scores are 0 and 2.
        let (found, expected) = (out.to_vec(stream)?[0].to_f32(), 1.0 / (1.0 + (-2.0f32).exp()));
        assert!((found - expected).abs() < 0.01, "{found}, not {expected}");
        Ok(())
    })
}

#[test]
fn prefill_in_an_invariant_batch_adds_little_workspace() -> Result<()> {
    let device = Device::simulator(SimulatorOptions::new().sm_count(132));
    let workspace = |total: usize, max_q_len| {
        let (q, pages) = (input::<bf16>(&[total, 64, 128])?, input(&[100_000, 16, 8, 128])?);
        let call = Attention::new(q, pages, pages, output(q.shape())?)
            .q_offsets(input(&[257])?)
            .max_q_len(max_q_len)
            .kv_lens(input(&[256])?)
            .page_table(input(&[256, 2048])?)
            .causal(true)
            .batch_invariant(true);
        call.plan(&device).map(|plan| plan.workspace_bytes())
    };
    let (decode, mixed) = (workspace(256, 1)?, workspace(8192, 8192)?);
    assert!(mixed < 2 * decode, "{mixed} bytes, against {decode} for decoding alone");
    Ok(())
}
