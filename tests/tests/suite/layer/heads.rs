//! Rotary position embedding, and the append to a KV cache.

use ferrofuse::DType::{Bf16, F16};
use ferrofuse::Fault;
use ferrofuse_tests::layer::{Angles, AppendCase, Cache, RopeCase, Table};
use ferrofuse_tests::{Case, Layout, Outcome, Suite, Target, check_all, check_cases, name, register};

use super::{bad_indices, skips_and_reports};
use crate::determinism::replays;

pub fn register(suite: &mut Suite) {
    suite.seeded(&name!(random_rope), 400, 40, |target, seed| RopeCase::draw(seed).check(target).map(drop));
    suite.seeded(&name!(random_append), 200, 20, |target, seed| {
        AppendCase::draw(seed).check(target).map(drop)
    });
    register!(suite.each_path: spans_of_real_models, several_heads_for_each_thread, values_keep_to_their_pairs);
    register!(suite.each_path: bad_positions, bad_slots, empty, graph);
    register!(suite.alone: far_strides);
}

/// Llama, Phi-2, Pythia, GPT-J, and DeepSeek's query, whose last 64 values turn, in either pairing.
fn spans_of_real_models(target: &Target) -> Outcome {
    let spans = [
        (128, 64, 0, false),
        (80, 16, 0, false),
        (80, 10, 0, false),
        (256, 32, 0, true),
        (192, 32, 128, true),
        (192, 32, 128, false),
    ];
    let case = |(head_dim, pairs, start, interleaved)| RopeCase {
        table: Table { rows: 9, pairs, start, interleaved },
        ..RopeCase::new(Bf16, [3, 2, head_dim])
    };
    check_cases(target, spans.map(case))
}

/// Enough tokens for two, three and four heads in each thread, which do not divide the seven heads.
fn several_heads_for_each_thread(target: &Target) -> Outcome {
    let shapes = [2, 3, 5].map(|heads| [heads * target.scaled(1000, 30), 7, 128]);
    check_cases(target, shapes.map(|shape| RopeCase::new(F16, shape)))?;
    check_cases(target, shapes.map(|shape| AppendCase::new(Bf16, shape)))
}

/// A NaN or an infinity reaches its partner and no other value, and stays as it is outside the rotated columns.
fn values_keep_to_their_pairs(target: &Target) -> Outcome {
    let case = RopeCase { table: Table { start: 3, ..Table::new(20) }, ..RopeCase::new(F16, [1, 2, 32]) };
    let mut inputs = case.inputs();
    (inputs.0[2], inputs.0[4], inputs.0[22], inputs.0[23]) =
        (f32::INFINITY, f32::NAN, f32::INFINITY, f32::NAN);
    case.check_with(target, &inputs).map(drop)
}

fn bad_positions(target: &Target) -> Outcome {
    let case = RopeCase::new(Bf16, [5, 3, 64]);
    check_all(bad_indices(case.table.rows).into_iter().chain([-1]), |position| {
        let mut inputs = case.inputs();
        inputs.1.positions[3] = position;
        skips_and_reports(target, &case, &inputs, &[Fault::Position])
    })?;
    let no_table = RopeCase { table: Table { rows: 0, ..case.table }, ..case.clone() };
    let angles = Angles { cos: Vec::new(), sin: Vec::new(), positions: vec![0; 5] };
    skips_and_reports(target, &no_table, &(case.inputs().0, angles), &[Fault::Position])
}

fn bad_slots(target: &Target) -> Outcome {
    let caches =
        [Cache::Flat(9), Cache::Paged { pages: 3, page_size: 5 }, Cache::Paged { pages: 0, page_size: 16 }];
    check_all(
        caches.into_iter().flat_map(|it| bad_indices(it.slots()).map(|slot| (it, slot))),
        |(cache, slot)| {
            let case = AppendCase { cache, ..AppendCase::new(F16, [5, 2, 64]) };
            let mut inputs = case.inputs();
            inputs.slots[2] = slot;
            skips_and_reports(target, &case, &inputs, &[Fault::Slot])
        },
    )
}

fn empty(target: &Target) -> Outcome {
    check_cases(target, [[0, 2, 8], [2, 0, 8]].map(|shape| RopeCase::new(F16, shape)))?;
    check_cases(target, [[0, 2, 8], [2, 0, 8]].map(|shape| AppendCase::new(F16, shape)))
}

/// A replay takes its positions and slots from the device.
fn graph(target: &Target) -> Outcome {
    replays(target, &[0, 1].map(|seed| RopeCase { seed, ..RopeCase::new(Bf16, [4, 3, 64]) }))?;
    replays(target, &[0, 1].map(|seed| AppendCase { seed, ..AppendCase::new(Bf16, [4, 3, 64]) }))
}

fn far_strides(target: &Target) -> Outcome {
    target.require_memory(17)?;
    check_cases(
        target,
        [0, 1].map(|dim| RopeCase { layout: Layout::Far(dim), ..RopeCase::new(F16, [3, 3, 64]) }),
    )?;
    let cache = Cache::Paged { pages: 3, page_size: 3 };
    let case = |dim| AppendCase { cache, layout: Layout::Far(dim), ..AppendCase::new(F16, [9, 3, 64]) };
    check_cases(target, [0, 1, 2].map(case))
}
