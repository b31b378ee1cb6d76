//! The cases of `check` for a mixture of experts.

use ferrofuse::reference::{self, Pick};
use ferrofuse::{Buffer, Experts, Plan, RouterScores, Routing, Stream, bf16};

use super::cases::normal;
use super::helpers::{Check, upload};
use crate::failure::Result;
use crate::job::Verdict;
use crate::random::Random;

pub const CHECKS: [(&str, Check); 2] = [
    ("mixture of experts, decode", |stream| block(stream, 2)),
    ("mixture of experts, prefill", |stream| block(stream, 70)),
];

fn block(stream: &Stream, tokens: usize) -> Result<(Plan, Verdict)> {
    let (random, [experts, n, width], k) = (&mut Random::new(0), [5, 40, 136], 2);
    let (scores, sizes) = (RouterScores::RenormalizedSoftmax, [tokens, experts, n, width]);
    let [x, logits] = [width, experts].map(|columns| normal::<bf16>(random, &[tokens, columns], 1.0));
    let weights =
        [[n, width], [n, width], [width, n]].map(|[n, k]| normal::<bf16>(random, &[experts, n, k], 0.15));
    let routed = reference::route(&logits.data, [tokens, experts], k, scores)?;
    let shares = Vec::from_iter(routed.weights.to_vec().into_iter().map(|share| share as f32));
    let projections = weights.each_ref().map(|weights| (&weights.data).into());
    let expected = reference::Experts::new(&x.data, (&routed.ids, &shares), projections, sizes)
        .evaluate(Pick::All, Pick::All)?;

    let (x, logits) = (upload(stream, &x)?, upload(stream, &logits)?);
    let [gate, up, down] = weights.each_ref().map(|weights| upload(stream, weights));
    let (gate, up, down, mut out) = (gate?, up?, down?, Buffer::<bf16>::zeros(stream, x.shape())?);
    let mut call = Experts::new(&x, Routing::top_k(&logits, k, scores), &gate, &up, &down, &mut out);
    let plan = call.plan(stream.device())?;
    call.run(stream)?;
    let mut verdict = Verdict::default();
    verdict.add("out", &expected.compare(&out.to_vec(stream)?)?);
    Ok((plan, verdict))
}
