//! Accumulations that are split among the CTAs of a cluster, for every size of cluster.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use ferrofuse::DType::{Bf16, F16, Nvfp4};
use ferrofuse::{Arch, Device, Plan, SimulatorOptions};
use ferrofuse_tests::attention::{AttentionCase, Keys};
use ferrofuse_tests::dual_gemm::{Epilogue, Form, GemmCase};
use ferrofuse_tests::{Case, Layout, Outcome, Suite, Target, check_cases, register, skip};
use itertools::iproduct;

pub fn register(suite: &mut Suite) {
    register!(suite.each_path: attention, nvfp4);
}

/// The target's GPU, or a simulated one with room for the largest clusters.
fn roomy(target: &Target) -> Result<Target> {
    if target.arch != Arch::Sm90a {
        return Err(skip("only Hopper's kernels use clusters"));
    }
    let device =
        target.scaled(target.device.clone(), Device::simulator(SimulatorOptions::new().sm_count(40)));
    Ok(Target { device, ..*target })
}

/// Checks the cases, and that clusters of every size are among those whose plans end in the main kernel.
fn check_sizes(target: &Target, cases: Vec<impl Case>) -> Outcome {
    let plans: Vec<Plan> = cases.iter().map(|case| case.plan(&target.device)).collect::<Result<_>>()?;
    let clustered =
        |plan: &&Plan| plan.kernels().last().map(|it| it.name()) == plan.kernel().map(|it| it.name());
    let sizes: BTreeSet<usize> = plans.iter().filter(clustered).map(Plan::splits).collect();
    ensure!((2..=8).all(|size| sizes.contains(&size)), "only clusters of {sizes:?} were planned");
    check_cases(target, cases)
}

fn attention(target: &Target) -> Outcome {
    // Queries, keys, heads and head size: one row, part of a tile, a whole one, two tiles, and empty splits.
    let shapes = [
        (1, 700, (1, 1), 64),
        (1, 900, (14, 2), 128),
        (4, 300, (4, 1), 96),
        (5, 260, (4, 1), 40),
        (2, 20, (2, 1), 128),
    ];
    let case = |(splits, (index, (sq, sk, heads, d))): (usize, (usize, _))| AttentionCase {
        splits: Some(splits),
        heads,
        d,
        dtype: [Bf16, F16][splits % 2],
        causal: index % 2 == 1,
        sinks: splits % 3 == 0,
        ..AttentionCase::new(&[(sq, sk)])
            .with_keys([Keys::Dense, Keys::Cache, Keys::Paged(16)][(splits + index) % 3])
    };
    check_sizes(&roomy(target)?, iproduct!(2..=8, shapes.into_iter().enumerate()).map(case).collect())
}

fn nvfp4(target: &Target) -> Outcome {
    let case = |(splits, (m, n)): (usize, (usize, usize))| GemmCase {
        form: if (splits, m) == (2, 3) { Form::Batched(2) } else { Form::Plain },
        layout: [Layout::Dense, Layout::Strided, Layout::Unaligned][(splits + m) % 3],
        blocked: splits % 2 == 0,
        ..GemmCase::new([(F16, Nvfp4, F16), (Nvfp4, Nvfp4, Bf16)][m % 2], [m, n, 512 * splits + 16 * (m % 3)])
    };
    let cases = iproduct!(2..=8, [(3, 20), (24, 72), (50, 37), (130, 40)]).map(case).zip(0..);
    let with_epilogue = |(case, seed): (GemmCase, u64)| {
        GemmCase { seed, ..case }.with_epilogue(Epilogue::ALL[seed as usize % Epilogue::ALL.len()])
    };
    check_sizes(&roomy(target)?, cases.map(with_epilogue).collect())
}
