//! Hopper's two kernels for a few rows, on either side of the size at which A stops fitting in shared memory.

use std::collections::BTreeSet;

use anyhow::ensure;
use ferrofuse::DType::{Bf16, Nvfp4};
use ferrofuse::{Arch, Device, SimulatedCard, SimulatorOptions};
use ferrofuse_tests::dual_gemm::{Epilogue, Format, GemmCase, Norm};
use ferrofuse_tests::{Case, Outcome, Suite, Target, check_all, check_cases, register, skip};
use itertools::iproduct;

pub fn register(suite: &mut Suite) {
    register!(suite.each_path: strips_and_slices, a_outgrows_shared_memory, a_is_staged_if_few_warps_would_fit);
}

/// A case of each format of weights, as published and repacked, and of each epilogue in turn.
fn in_every_format(sizes: impl Iterator<Item = [usize; 3]>) -> Vec<GemmCase> {
    let formats = || Format::ALL.into_iter().filter(|&format| format != Format::Fp8Both);
    let of_size = |sizes| {
        let [dense, nvfp4] = [Bf16, Nvfp4].map(|weights| GemmCase::new((Bf16, weights, Bf16), sizes));
        [(dense.clone(), None), (nvfp4, None)]
            .into_iter()
            .chain(formats().map(move |it| (dense.clone(), Some(it))))
    };
    let case = |((case, format), seed): ((GemmCase, Option<Format>), usize)| {
        let epilogue = Epilogue::ALL[(seed + seed / 8) % Epilogue::ALL.len()];
        let case = GemmCase { seed: seed as u64, ..case }.with_epilogue(epilogue);
        format.into_iter().fold(case, GemmCase::in_format)
    };
    sizes.flat_map(of_size).zip(0..).map(case).collect()
}

/// Checks the cases, which must between them reach the streaming kernels whose names end in each of `endings`.
fn check_reaching(target: &Target, cases: Vec<GemmCase>, endings: &[&str]) -> Outcome {
    if target.arch != Arch::Sm90a {
        return Err(skip("only Hopper has the streaming kernels"));
    }
    let mut reached = BTreeSet::new();
    for case in &cases {
        reached.extend(case.plan(&target.device)?.kernels().map(|kernel| kernel.name()));
    }
    for (format, ending) in iproduct!(["", "_fp8", "_nvfp4", "_mxfp4", "_int4"], endings) {
        let kernel = format!("gemm_stream{format}_{ending}_bf16");
        ensure!(reached.contains(kernel.as_str()), "no case reaches {kernel}; they reach {reached:?}");
    }
    check_cases(target, cases)
}

/// Tiles of one strip and of many, a last tile that lacks some, and a K that ends within a slice or laps the ring.
fn strips_and_slices(target: &Target) -> Outcome {
    let sizes: &[[usize; 3]] = target.scaled(
        &[
            [1, 14_328, 4096],
            [2, 1000, 14_336],
            [3, 29_560, 512],
            [7, 5640, 1280],
            [8, 8, 256],
            [5, 11_000, 2816],
        ],
        &[[1, 424, 2048], [2, 24, 4608], [3, 880, 256], [7, 136, 1280], [8, 8, 256]],
    );
    check_reaching(target, in_every_format(sizes.iter().copied()), &["resident"])
}

fn a_outgrows_shared_memory(target: &Target) -> Outcome {
    let n = target.scaled(1032, 16);
    let sizes = [[8, n, 5120], [8, n, 6144], [8, n, 8192], [6, n, 14_336], [4, n, 16_384]];
    check_reaching(target, in_every_format(sizes.into_iter()), &["resident", "8"])
}

/// On 132 SMs, each A here fits in shared memory, but only beside stages for 2 to 6 warps. A single row leaves more room.
fn a_is_staged_if_few_warps_would_fit(target: &Target) -> Outcome {
    if target.arch != Arch::Sm90a {
        return Err(skip("only Hopper has the streaming kernels"));
    }
    let device = Device::simulator(SimulatorOptions::new().card(SimulatedCard::Sm90).sm_count(132));
    let norm = Some(Norm { dtype: Bf16, eps: 1e-6, offset: 0.0 });
    let cases = [
        (Bf16, None, [4, 20_064, 14_336]),
        (Bf16, norm, [6, 25_600, 5120]),
        (Nvfp4, norm, [3, 1056, 9216]),
        (Nvfp4, norm, [8, 7680, 5120]),
    ];
    check_all(cases, |(weights, norm, [m, n, k])| {
        for (m, ending) in [(1, "_resident_bf16"), (m, "_8_bf16")] {
            let plan = GemmCase { norm, ..GemmCase::new((Bf16, weights, Bf16), [m, n, k]) }.plan(&device)?;
            let is_expected = plan.kernel().is_some_and(|kernel| kernel.name().ends_with(ending));
            ensure!(is_expected, "the plan for {m} x {n} x {k} is {plan:?}");
        }
        Ok(())
    })
}
