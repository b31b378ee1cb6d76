//! The QKV projection, as one launch and as several.

use anyhow::ensure;
use ferrofuse::DType::{Bf16, F16, F32};
use ferrofuse::{Arch, Fault};
use ferrofuse_tests::layer::{Cache, Norm, QkvCase, Table};
use ferrofuse_tests::{Case, Outcome, Suite, Target, check_all, check_cases, name, register};
use itertools::iproduct;

use super::{bad_indices, skips_and_reports};
use crate::determinism::replays;

pub fn register(suite: &mut Suite) {
    suite.seeded(&name!(random), 600, 64, |target, seed| QkvCase::draw(seed).check(target).map(drop));
    register!(suite.each_path: model_families, launches_of_a_decode_step, bad_positions_and_slots, empty, graph);
    register!(suite.gpu_only: llama_8b);
}

/// The options of Llama, Qwen2, Qwen3 and GPT-J, and a rotation by neighbours of the whole head.
fn families(shape: [usize; 2], heads: [usize; 3]) -> [QkvCase; 5] {
    let llama = QkvCase::new(Bf16, shape, heads);
    let neighbours = |columns| Some(Table { interleaved: true, ..Table::new(columns) });
    [
        llama.clone(),
        QkvCase { bias: Some(Bf16), ..llama.clone() },
        QkvCase { norms: [Some(Norm::new(Bf16)); 3], ..llama.clone() },
        QkvCase { table: neighbours(heads[2] / 4), ..llama.clone() },
        QkvCase { table: neighbours(heads[2]), bias: Some(F32), ..llama },
    ]
}

fn model_families(target: &Target) -> Outcome {
    let shapes = [[1, 192], [19, 192], [1, 136], [19, 136], [150, 136]];
    check_cases(target, shapes.into_iter().flat_map(|shape| families(shape, [3, 1, 64])))
}

/// Only Hopper has the kernel whose epilogue stores heads.
fn is_one_launch_on_hopper(target: &Target, case: &QkvCase) -> Outcome {
    let plan = case.plan(&target.device)?;
    let is_one_launch = plan.kernels().count() == 1 && plan.workspace_bytes() == 0;
    ensure!(is_one_launch == (target.arch == Arch::Sm90a), "the plan is {plan:?}");
    Ok(())
}

fn launches_of_a_decode_step(target: &Target) -> Outcome {
    is_one_launch_on_hopper(target, &QkvCase::new(Bf16, [1, 2048], [32, 8, 64]))
}

/// The first token is bad, the third is padding, and the others must get their results.
fn bad_positions_and_slots(target: &Target) -> Outcome {
    let [one_launch, _, several, ..] = families([4, 64], [2, 1, 16]);
    is_one_launch_on_hopper(target, &one_launch)?;
    let (rows, slots) = (Table::new(16).rows, one_launch.cache.slots());
    check_all(iproduct!([one_launch, several], 0..4), |(case, index)| {
        let with_indices = |position: i32, slot: i32| {
            let mut inputs = case.inputs();
            inputs.slots = vec![slot, 5, -1, 17];
            inputs.angles.iter_mut().for_each(|angles| angles.positions[0] = position);
            inputs
        };
        let (position, slot) = (bad_indices(rows)[index], bad_indices(slots)[index]);
        skips_and_reports(target, &case, &with_indices(position, 3), &[Fault::Position])?;
        skips_and_reports(target, &case, &with_indices(-1, -1), &[Fault::Position])?;
        skips_and_reports(target, &case, &with_indices(0, slot), &[Fault::Slot])?;
        skips_and_reports(target, &case, &with_indices(position, slot), &[Fault::Position, Fault::Slot])
    })
}

/// No tokens, no heads of one kind or of both, no K, and no slots.
fn empty(target: &Target) -> Outcome {
    let sizes = [
        ([0, 16], [2, 1, 8]),
        ([3, 16], [0, 1, 8]),
        ([3, 16], [2, 0, 8]),
        ([3, 16], [0, 0, 8]),
        ([3, 0], [2, 1, 8]),
    ];
    let case = |(dtype, (shape, heads))| QkvCase { bias: Some(F32), ..QkvCase::new(dtype, shape, heads) };
    check_cases(target, iproduct!([F16, Bf16], sizes).map(case))?;
    let no_slots = Cache::Paged { pages: 4, page_size: 0 };
    check_cases(target, families([3, 16], [2, 1, 8]).map(|case| QkvCase { cache: no_slots, ..case }))
}

/// A replay takes its positions and slots from the device.
fn graph(target: &Target) -> Outcome {
    check_all(families([4, 64], [2, 1, 32]), |case| {
        replays(target, &[0, 1].map(|seed| QkvCase { seed, ..case.clone() }))
    })
}

fn llama_8b(target: &Target) -> Outcome {
    check_cases(
        target,
        [1, 32, 2048]
            .into_iter()
            .flat_map(|tokens| families([tokens, 4096], [32, 8, 128]).into_iter().take(3)),
    )
}
