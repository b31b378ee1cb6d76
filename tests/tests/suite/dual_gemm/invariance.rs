//! Batch-invariant mode: a row's bits do not depend on M, on its place, or on the other rows.
//!
//! A few probe rows are planted among random ones in calls of many sizes, and each must always give the same bits.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use ferrofuse::DType::{Bf16, F16, F32, Nvfp4};
use ferrofuse_tests::dual_gemm::{Bias, Factor, Form, GemmCase, Inputs, Matrix, Norm, Residual, Types};
use ferrofuse_tests::{Case, Layout, Outcome, Random, Suite, Target, check_all, name, register};

const PROBES: usize = 3;
const OPERANDS: [(&str, Types); 4] = [
    ("bf16", (Bf16, Bf16, Bf16)),
    ("f16", (F16, F16, Bf16)),
    ("nvfp4_weights", (Bf16, Nvfp4, Bf16)),
    ("nvfp4", (Nvfp4, Nvfp4, Bf16)),
];

pub fn register(suite: &mut Suite) {
    for (label, types) in OPERANDS {
        suite.each_path(&format!("{}::{label}", name!(dual_gemm)), move |target| {
            is_invariant(target, dual_gemm(target, types))
        });
        suite.each_path(&format!("{}::{label}", name!(linear)), move |target| {
            is_invariant(target, linear(target, types))
        });
    }
    register!(suite.each_path: after_a_norm, the_probes_show_the_order_of_addition);
}

/// The probe rows alone. K is long and N is small, so that without the mode few rows would split K.
fn dual_gemm(target: &Target, types: Types) -> GemmCase {
    let [n, k] = target.scaled([264, 4160], [8, 1088]);
    GemmCase { alphas: Factor::Host, batch_invariant: true, ..GemmCase::new(types, [PROBES, n, k]) }
}

fn linear(target: &Target, (a, weights, _): Types) -> GemmCase {
    let (biases, residual) = ([Some(Bias::Shared(F32)), None], Residual::InPlace);
    GemmCase { biases, residual, ..dual_gemm(target, (a, weights, F32)).linear() }
}

fn after_a_norm(target: &Target) -> Outcome {
    let norm = Some(Norm { dtype: Bf16, eps: 1e-5, offset: 1.0 });
    let sources =
        [dual_gemm(target, OPERANDS[0].1), linear(target, OPERANDS[1].1), linear(target, OPERANDS[2].1)];
    check_all(sources, |source| same_in_all(target, &GemmCase { norm, ..source }, plain_calls))
}

/// Without the mode the planner adds in other orders. If the probes did not show that, they would test nothing.
fn the_probes_show_the_order_of_addition(target: &Target) -> Outcome {
    check_all([dual_gemm(target, OPERANDS[0].1), linear(target, OPERANDS[0].1)], |source| {
        let source = GemmCase { batch_invariant: false, ..source };
        let difference = first_difference(target, &source, plain_calls(target, &source))?;
        ensure!(difference.is_some(), "every M gave the same bits for {source:?}");
        Ok(())
    })
}

fn is_invariant(target: &Target, source: GemmCase) -> Outcome {
    check_all([plain_calls, batched_calls, grouped_calls], |calls| same_in_all(target, &source, calls))
}

fn same_in_all(
    target: &Target,
    source: &GemmCase,
    calls: fn(&Target, &GemmCase) -> Vec<GemmCase>,
) -> Outcome {
    first_difference(target, source, calls(target, source))?.map_or(Ok(()), |it| Err(anyhow::Error::msg(it)))
}

fn resized(source: &GemmCase, form: Form, m: usize, rows: Layout) -> GemmCase {
    GemmCase { form, sizes: [m, source.sizes[1], source.sizes[2]], row_layout: Some(rows), ..source.clone() }
}

/// The weights stay as they are, but A and C are aligned for some sizes and not for others.
fn plain_calls(target: &Target, source: &GemmCase) -> Vec<GemmCase> {
    let counts: &[usize] =
        target.scaled(&[1, 2, 8, 16, 17, 32, 33, 64, 65, 128, 200, 257, 700, 3000], &[1, 2, 16, 17, 64, 200]);
    let aligned = counts.iter().map(|&m| resized(source, Form::Plain, m, Layout::Dense));
    let others = [
        resized(source, Form::Plain, 1, Layout::Unaligned),
        resized(source, Form::Plain, 5, Layout::Unaligned),
        resized(source, Form::Plain, 70, Layout::Unaligned),
        resized(source, Form::Folded(3), 7, Layout::Strided),
    ];
    aligned.chain(others).collect()
}

fn batched_calls(target: &Target, source: &GemmCase) -> Vec<GemmCase> {
    let sizes = [(1, 3), (3, 1), (2, target.scaled(300, 33)), (target.scaled(20, 4), 4)];
    sizes.map(|(batch, m)| resized(source, Form::Batched(batch), m, Layout::Dense)).into()
}

fn grouped_calls(target: &Target, source: &GemmCase) -> Vec<GemmCase> {
    let routings = [[1, 0, 0], [0, 2, 1], [17, 0, 5], [3, target.scaled(700, 70), 1]];
    let call = |groups: [usize; 3]| {
        let GemmCase { form, sizes, .. } = GemmCase::grouped(source.types, &groups, 0, 0);
        resized(source, form, sizes[0], Layout::Dense)
    };
    routings.map(call).into()
}

/// Checks each call against the reference, and describes the first probe row whose bits are not as before.
fn first_difference(target: &Target, source: &GemmCase, calls: Vec<GemmCase>) -> Result<Option<String>> {
    let (probes, n) = (probe_inputs(source), source.sizes[1]);
    let mut seen: BTreeMap<usize, (Vec<u32>, String)> = BTreeMap::new();
    for (call, seed) in calls.into_iter().zip(1..) {
        let (call, mut random) = (GemmCase { seed, ..call }, Random::new(seed));
        let mut inputs = with_weights_of(&probes, &call);
        let rows = call.written_rows(&inputs);
        // The first row always holds the first probe, so that every call has something to compare.
        let mut planted = vec![(rows.start, 0)];
        for row in rows.skip(1) {
            planted.extend(random.one_in(2).then(|| (row, random.range(0..=PROBES - 1))));
        }
        planted.iter().for_each(|&(row, probe)| plant(&probes, probe, &mut inputs, row));

        let bits = call.check_with(target, &inputs)?.bits();
        let plan = call.plan(&target.device)?;
        for (row, probe) in planted {
            let (found, place) = (&bits[row * n..][..n], || format!("row {row} of {call:?}, by {plan:?}"));
            let (first, first_place) = seen.entry(probe).or_insert_with(|| (found.to_vec(), place()));
            if first != found {
                return Ok(Some(format!("probe {probe} differs between\n{first_place}, and\n{}", place())));
            }
        }
    }
    Ok(None)
}

/// A 16-bit result hides nearly every change in the order of f32 additions. So the second half of K cancels the
/// first in up's sum, which leaves only its rounding errors, and the result is in proportion to those.
fn probe_inputs(source: &GemmCase) -> Inputs {
    fn mirror<T: Copy>(data: &mut [T], rows: usize, change: impl Fn(T) -> T) {
        let width = data.len() / rows;
        for row in data.chunks_mut(width.max(1)) {
            let (first, second) = row.split_at_mut(width / 2);
            first.iter().zip(second).for_each(|(&first, second)| *second = change(first));
        }
    }
    let (mut inputs, n) = (source.inputs(), source.sizes[1]);
    let [a, _, up] = &mut inputs.operands;
    // Products of codes have few bits, so their sum is exact in f32 unless the scales are far apart.
    a.scales.iter_mut().step_by(3).for_each(|scale| *scale += 0x40);
    mirror(&mut a.values, PROBES, |x| x);
    mirror(&mut a.codes, PROBES, |pair| pair);
    mirror(&mut a.scales, PROBES, |scale| scale);
    mirror(&mut inputs.norm_weight, 1, |x| x);
    mirror(&mut up.values, n, |x| -x);
    mirror(&mut up.codes, n, |pair| pair ^ 0x88);
    mirror(&mut up.scales, n, |scale| scale);
    inputs
}

/// Random rows for `call`, with the probes' weights for each of its groups or batches.
fn with_weights_of(probes: &Inputs, call: &GemmCase) -> Inputs {
    let Inputs { operands: [a, ..], offsets, residual, .. } = call.inputs();
    let repeated = |matrix: &Matrix| Matrix {
        values: matrix.values.repeat(call.pairs()),
        codes: matrix.codes.repeat(call.pairs()),
        scales: matrix.scales.repeat(call.pairs()),
        globals: matrix.globals.clone(),
        ..Matrix::default()
    };
    let operands = [a, repeated(&probes.operands[1]), repeated(&probes.operands[2])];
    Inputs { operands, offsets, residual, ..probes.clone() }
}

/// Copies a probe's row of A, and of the residual, to `row`.
fn plant(probes: &Inputs, probe: usize, inputs: &mut Inputs, row: usize) {
    fn copy<T: Copy>(from: &[T], probe: usize, to: &mut [T], row: usize) {
        let width = from.len() / PROBES;
        to[row * width..][..width].copy_from_slice(&from[probe * width..][..width]);
    }
    let (from, to) = (&probes.operands[0], &mut inputs.operands[0]);
    copy(&from.values, probe, &mut to.values, row);
    copy(&from.codes, probe, &mut to.codes, row);
    copy(&from.scales, probe, &mut to.scales, row);
    copy(&probes.residual, probe, &mut inputs.residual, row);
}
