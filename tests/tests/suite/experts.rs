//! Mixtures of experts: the router's top-k, and the whole block.

use anyhow::{Result, ensure};
use ferrofuse::ArgumentKind::{Shape, Type, Value};
use ferrofuse::DType::{Bf16, F16, F32};
use ferrofuse::reference::{self, Pick, Values};
use ferrofuse::{Experts, Fault, Route, RouterScores, Routing, View, ViewMut, bf16, f16};
use ferrofuse_tests::dual_gemm::{Bias, ExpertsCase, Format, Residual};
use ferrofuse_tests::route::RouteCase;
use ferrofuse_tests::{
    Case, Layout, Loaded, Outcome, Suite, Target, check_all, check_cases, name, register, same,
};

use crate::bad_index::is_reported;
use crate::determinism::replays;
use crate::layer::{bad_indices, skips_and_reports};
use crate::refusals::misjudged;

pub fn register(suite: &mut Suite) {
    register!(suite.once: the_references_give_worked_examples);
    suite
        .seeded(&name!(random_routes), 200, 24, |target, seed| RouteCase::draw(seed).check(target).map(drop));
    suite.seeded(&name!(random), 80, 16, |target, seed| drawn(target, seed).check(target).map(drop));
    register!(suite.each_path: quantized, many_choices, one_expert_takes_all, empty, bad_ids, bad_logits);
    register!(suite.each_path: wide_and_busy_experts, graph, batch_invariant, refusals);
    register!(suite.gpu_only: published_sizes, same_bits_every_time);
    register!(suite.alone: far_strides);
}

fn drawn(target: &Target, seed: u64) -> ExpertsCase {
    ExpertsCase::draw(seed, target.scaled([600, 24, 300, 500], [50, 6, 70, 200]))
}

fn given(case: ExpertsCase) -> ExpertsCase {
    ExpertsCase { scores: None, ..case }
}

fn the_references_give_worked_examples() -> Outcome {
    let logits = vec![0.0, 2f32.ln(), 5f32.ln(), 2f32.ln()];
    for (scores, total) in [(RouterScores::Softmax, 10.0), (RouterScores::RenormalizedSoftmax, 7.0)] {
        let routed = reference::route(&logits, [1, 4], 2, scores)?;
        same("ids", &routed.ids, &[2, 1])?;
        ensure!(routed.weights.compare(&vec![5.0 / total, 2.0 / total])?.passed(), "{routed:?}");
    }

    // Two experts of width 1. SiLU is the identity at these gates, so they give 32 * 2 * 3 and 64 * 4 * 5.
    let (x, projections) = (vec![bf16::from_f32(2.0)], [[16.0, 32.0], [1.0, 2.0], [3.0, 5.0]]);
    let projections = projections.each_ref().map(|weights| Values::F32(weights));
    let block = reference::Experts::new(&x, (&[1, 7, 0], &[0.25, 9.0, 0.5]), projections, [1, 2, 1, 1]);
    let expected = block.biases([None, None, Some(&[8.0, 0.0])]).evaluate(Pick::All, Pick::All)?;
    same("out", &expected.to_vec(), &[0.25 * 1280.0 + 0.5 * 200.0])?;
    ensure!(!expected.compare(&vec![424.0])?.passed(), "a result that is 1% off passes");
    Ok(())
}

fn quantized(target: &Target) -> Outcome {
    let formats = Format::ALL.into_iter().filter(|&format| format != Format::Fp8Both).map(Some).chain([None]);
    let each = target.scaled(4, 1);
    let cases = formats.zip(0..).flat_map(|(format, index)| {
        (each * index..each * (index + 1)).map(move |seed| drawn(target, seed).quantized(format))
    });
    check_cases(target, cases)
}

/// The sort routes up to 32 tokens itself. Beyond 4,096 choices, each of its warps loads more than once.
fn many_choices(target: &Target) -> Outcome {
    let case = |tokens, experts, k| ExpertsCase::new(Bf16, [tokens, experts, 8, 8], k);
    check_cases(target, [case(32, 9, 2), case(33, 9, 2), case(2, 140, 32), given(case(140, 3, 31))])
}

/// Its group then has several row tiles, and K is long enough for the ring of stages to go round.
fn one_expert_takes_all(target: &Target) -> Outcome {
    let case = given(ExpertsCase::new(F16, [target.scaled(3000, 210), 3, 32, 600], 1));
    let mut inputs = case.inputs();
    inputs.ids.fill(2);
    case.check_with(target, &inputs).map(drop)
}

/// Their rows are copied into order, and not gathered.
fn wide_and_busy_experts(target: &Target) -> Outcome {
    let case = given(ExpertsCase::new(Bf16, target.scaled([700, 4, 2048, 136], [128, 1, 2048, 8]), 2));
    let copies = case.plan(&target.device)?.kernels().any(|kernel| kernel.name() == "layer_embedding");
    ensure!(copies, "the plan has no copy");
    case.check(target).map(drop)
}

fn empty(target: &Target) -> Outcome {
    let mut no_width = ExpertsCase { residual: Residual::Of(F32), ..ExpertsCase::new(F16, [3, 2, 0, 24], 2) };
    no_width.down.biases[0] = Some(Bias::Each(F32));
    let others = [[0, 2, 8, 8], [3, 2, 8, 0]].map(|sizes| ExpertsCase::new(Bf16, sizes, 1));
    check_cases(target, others.into_iter().chain([no_width]))?;
    check_cases(target, [RouteCase::new([0, 4], 2)])
}

/// A bad choice adds nothing even if its weight is NaN, and a token may have no good one.
fn bad_ids(target: &Target) -> Outcome {
    let dense = given(ExpertsCase::new(Bf16, [5, 3, 16, 32], 2));
    let cases = [dense.clone(), dense.quantized(None)];
    check_all(bad_indices(3).into_iter().chain([-1]).zip(cases.iter().cycle()), |(id, case)| {
        let mut inputs = case.inputs();
        for choice in [0, 1, 7] {
            (inputs.ids[choice], inputs.routing[choice]) = (id, f32::NAN);
        }
        skips_and_reports(target, case, &inputs, &[Fault::ExpertId])
    })
}

fn bad_logits(target: &Target) -> Outcome {
    check_all([(f32::NAN, 1), (f32::NAN, 5), (f32::INFINITY, 1), (f32::NEG_INFINITY, 5)], |(logit, count)| {
        let route = RouteCase::new([2, 5], 3);
        let mut logits = route.inputs();
        logits[5..][..count].fill(logit);
        let mut loaded = Loaded::new(&route, target, &logits)?;
        loaded.launch()?;
        let ((ids, _), faults) = loaded.finish_with_faults()?;
        ensure!(faults.iter().eq([Fault::Logits]), "the status word holds {faults:?}");
        ensure!(ids.iter().all(|id| (0..5).contains(id)), "the ids are {ids:?}");

        let block = ExpertsCase::new(F16, [2, 5, 8, 8], 3);
        let mut inputs = block.inputs();
        inputs.routing = logits;
        is_reported(target, &block, &inputs, Fault::Logits)
    })
}

/// Each replay has another routing.
fn graph(target: &Target) -> Outcome {
    check_all([3, 40], |tokens| {
        replays(target, &[0, 1].map(|seed| ExpertsCase::new(Bf16, [tokens, 4, 24, 64], 2).seeded(seed)))
    })
}

fn batch_invariant(target: &Target) -> Outcome {
    let mut case = ExpertsCase::new(Bf16, target.scaled([500, 8, 512, 2048], [70, 3, 24, 200]), 2);
    case.gated.batch_invariant = true;
    let (mut inputs, width, last) = (case.inputs(), case.width(), case.tokens - 1);
    let among_all = case.check_with(target, &inputs)?.bits().split_off(last * width);
    inputs.x.drain(..last * width);
    inputs.routing.drain(..last * case.experts());
    let alone = ExpertsCase { tokens: 1, ..case }.check_with(target, &inputs)?;
    same("the last token", &alone.bits(), &among_all)
}

/// Qwen3-30B-A3B's widths with a quarter of its experts, in decode and in prefill.
fn published_sizes(target: &Target) -> Outcome {
    check_cases(target, [1, 700].map(|tokens| ExpertsCase::new(Bf16, [tokens, 32, 768, 2048], 8)))
}

fn same_bits_every_time(target: &Target) -> Outcome {
    let case = ExpertsCase::new(Bf16, [900, 16, 256, 1024], 4);
    let mut loaded = Loaded::new(&case, target, &case.inputs())?;
    let first = loaded.run()?;
    (0..100).try_for_each(|_| ExpertsCase::same_bits(&loaded.run()?, &first))
}

/// The gather then reaches rows that lie more than 4 GiB apart.
fn far_strides(target: &Target) -> Outcome {
    target.require_memory(17)?;
    check_all([false, true], |batch_invariant| {
        let mut case = ExpertsCase::new(F16, [3, 2, 16, 64], 2);
        (case.gated.row_layout, case.gated.batch_invariant) = (Some(Layout::Far(0)), batch_invariant);
        case.check(target).map(drop)
    })
}

fn refusals(target: &Target) -> Outcome {
    let input = View::<bf16>::placeholder;
    let (x, gate, down) = (input(&[3, 64])?, input(&[4, 32, 64])?, input(&[4, 64, 32])?);
    let top_k = |shape: &[usize], k| Ok(Routing::top_k(input(shape)?, k, RouterScores::Softmax));
    let given = |ids: &[usize], weights: &[usize]| {
        Ok(Routing::given(View::<u32>::placeholder(ids)?, input(weights)?))
    };
    let (good, out) = (top_k(&[3, 4], 2)?, || ViewMut::<f32>::placeholder(&[3, 64]));
    let routed =
        |routing: Result<Routing<'static>>| anyhow::Ok(Experts::new(x, routing?, gate, gate, down, out()?));
    let block = || routed(Ok(good));
    let (flat, none, other) =
        (input(&[32, 64])?, input(&[0, 32, 64])?, View::<f16>::placeholder(&[4, 64, 32])?);
    let calls = [
        (Experts::new(input(&[1, 3, 64])?, good, gate, gate, down, out()?), "x", Shape),
        (Experts::new(x, good, flat, flat, down, out()?), "gate", Shape),
        (Experts::new(x, good, none, none, down, out()?), "gate", Shape),
        (Experts::new(x, good, gate, down, down, out()?), "up", Shape),
        (Experts::new(x, good, gate, gate, gate, out()?), "down", Shape),
        (Experts::new(x, good, gate, gate, other, out()?), "down", Type),
        (Experts::new(x, good, gate, gate, down, ViewMut::<f32>::placeholder(&[3, 32])?), "out", Shape),
        (routed(top_k(&[3, 5], 2))?, "logits", Shape),
        (routed(top_k(&[3, 4], 0))?, "k", Value),
        (routed(top_k(&[3, 4], 5))?, "k", Value),
        (routed(given(&[2, 2], &[2, 2]))?, "ids", Shape),
        (routed(given(&[3, 33], &[3, 33]))?, "ids", Shape),
        (routed(given(&[3, 2], &[3, 1]))?, "weights", Shape),
        (block()?.gate_bias(input(&[4, 64])?), "gate_bias", Shape),
        (block()?.down_bias(input(&[4, 32])?), "down_bias", Shape),
        (block()?.limit(0.0), "limit", Value),
        (block()?.residual(flat), "residual", Shape),
        (block()?.residual(x).accumulate(true), "residual", Value),
    ];
    let route = |logits: &[usize], k| {
        let (ids, weights) = (ViewMut::placeholder(&[3, k])?, ViewMut::placeholder(&[3, k])?);
        Route::new(input(logits)?, RouterScores::Softmax, ids, weights).plan(&target.device)
    };
    let plans = calls.iter().map(|(call, name, kind)| (call.plan(&target.device), *name, *kind));
    let plans = plans.chain([(route(&[3, 0], 1), "logits", Shape), (route(&[3, 4], 5), "ids", Shape)]);
    let problems =
        Vec::from_iter(plans.filter_map(|(plan, name, kind)| misjudged(plan.map(drop), name, kind)));
    ensure!(problems.is_empty(), "{}", problems.join("\n"));
    Ok(())
}
