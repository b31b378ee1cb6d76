//! The grouped form, for mixtures of experts.

use ferrofuse::Fault;
use ferrofuse_tests::dual_gemm::{Epilogue, Factor, Form, GemmCase, KINDS, Packing};
use ferrofuse_tests::{Case, Outcome, Random, Suite, Target, check_all, check_cases, register};
use itertools::iproduct;

use crate::bad_index::is_reported;

pub fn register(suite: &mut Suite) {
    register!(suite.each_path: uneven_groups, many_experts, bad_offsets, graph_replay);
}

fn uneven_groups(target: &Target) -> Outcome {
    let groups: [&[usize]; 3] = [&[1], &[0, 3, 0, 0, 1, 9, 0], &[129, 1, 0, 64, target.scaled(700, 17)]];
    let [n, k] = target.scaled([776, 1040], [40, 80]);
    let cases = iproduct!(KINDS, groups, [false, true]).map(|(types, groups, blocked)| GemmCase {
        alphas: if blocked { Factor::Host } else { Factor::Device },
        globals: Factor::Device,
        blocked,
        packing: if blocked { Packing::Sliced } else { Packing::Apart },
        ..GemmCase::grouped(types, groups, n, k)
    });
    check_cases(target, cases)
}

fn many_experts(target: &Target) -> Outcome {
    let mut random = Random::new(3);
    let cases = iproduct!(KINDS, [128, 1100]).map(|(types, experts)| {
        let routed = |_| {
            if random.one_in(target.scaled(2, experts / 8)) { random.size(target.scaled(150, 20)) } else { 0 }
        };
        GemmCase::grouped(types, &(0..experts).map(routed).collect::<Vec<_>>(), target.scaled(72, 8), 64)
    });
    check_cases(target, cases)
}

fn bad_offsets(target: &Target) -> Outcome {
    let edits = [(0, -1), (3, 81), (2, 0), (1, i32::MAX), (1, i32::MIN), (0, 80)];
    let epilogues = [Epilogue::Silu, Epilogue::Linear, Epilogue::Normalised];
    check_all(iproduct!(KINDS, epilogues, edits), |(types, epilogue, (index, value))| {
        let mut offsets = vec![0, 5, 70, 80];
        offsets[index] = value;
        let case = GemmCase { form: Form::Grouped(offsets), ..GemmCase::new(types, [80, 24, 64]) };
        let case = GemmCase { seed: index as u64, ..case }.with_epilogue(epilogue);
        is_reported(target, &case, &case.inputs(), Fault::GroupOffsets)
    })
}

/// One capture, replayed after the routing, the alphas and the global scales have changed on the device.
fn graph_replay(target: &Target) -> Outcome {
    check_all(iproduct!(KINDS, [Epilogue::Silu, Epilogue::Linear]), |(types, epilogue)| {
        let routings = [(0, [30, 30, 30]), (1, [0, 90, 0]), (2, [1, 0, 89])];
        let case = |(seed, groups): (u64, [usize; 3])| GemmCase {
            seed,
            alphas: Factor::Device,
            globals: Factor::Device,
            ..GemmCase::grouped(types, &groups, 24, 64).with_epilogue(epilogue)
        };
        crate::determinism::replays(target, &routings.map(case))
    })
}
