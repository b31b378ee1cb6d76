//! Blackwell's kernels, on the simulator, and on a GPU if it is one of those. `simulator::planted` has their faults.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use ferrofuse::DType::{Bf16, F16, Nvfp4};
use ferrofuse::reference::nvfp4::dequantize;
use ferrofuse::{Arch, Device, SimulatedCard, SimulatorOptions};
use ferrofuse_tests::attention::AttentionCase;
use ferrofuse_tests::dual_gemm::{Epilogue, Factor, Form, GemmCase, Packing, Scheme};
use ferrofuse_tests::{Case, Layout, Loaded, Outcome, Suite, Target, check_all, every, name, skip};
use itertools::iproduct;

const PATHS: [(SimulatedCard, Arch); 2] =
    [(SimulatedCard::Sm100, Arch::Sm100a), (SimulatedCard::Sm120, Arch::Sm120a)];
/// M, N and K of GPU MODE's NVFP4 dual GEMM contest.
const CONTEST: [[usize; 3]; 4] = [[256, 4096, 7168], [512, 4096, 7168], [256, 3072, 4096], [512, 3072, 7168]];

pub fn register(suite: &mut Suite) {
    type Test = fn(&Target) -> Outcome;
    let tests: [(String, Test); 6] = [
        (name!(sizes_beside_the_tiles), sizes_beside_the_tiles),
        (name!(every_form_and_packing), every_form_and_packing),
        (name!(every_kernel_meets_every_epilogue), every_kernel_meets_every_epilogue),
        (name!(every_code_with_every_scale), every_code_with_every_scale),
        (name!(nan_stays_in_its_column), nan_stays_in_its_column),
        (name!(other_calls_keep_the_sm80_kernels), other_calls_keep_the_sm80_kernels),
    ];
    for path @ (_, arch) in PATHS {
        for (name, test) in tests.clone() {
            suite.once(&format!("{name}::{arch}"), move || test(&simulated(path, 2, Some(1))?));
            suite.gpu_only(&format!("{name}::gpu::{arch}"), move |target| {
                let device = target.device.with_arch(arch).map_err(|why| skip(why.to_string()))?;
                test(&Target { device, arch, card: None })
            });
        }
        suite.once(&format!("{}::{arch}", name!(is_opt_in)), move || is_opt_in(path));
        suite.once(&format!("{}::{arch}", name!(random_schedules)), move || random_schedules(path));
    }
    for (seed, sizes @ [m, n, k]) in (1..).zip(CONTEST) {
        suite.once(&format!("{}::{m}x{n}x{k}", name!(contest)), move || contest(sizes, seed));
    }
}

fn simulated((card, arch): (SimulatedCard, Arch), sms: usize, seed: Option<u64>) -> Result<Target> {
    let options =
        seed.into_iter().fold(SimulatorOptions::new().card(card).sm_count(sms), SimulatorOptions::seed);
    Ok(Target { device: Device::simulator(options).with_arch(arch)?, arch, card: Some(card) })
}

fn fp4(sizes: [usize; 3]) -> GemmCase {
    GemmCase::new((Nvfp4, Nvfp4, Bf16), sizes)
}

/// The one kernel that a case launches, which must be Blackwell's.
fn kernel_of(case: &GemmCase, target: &Target) -> Result<&'static str> {
    let plan = case.plan(&target.device)?;
    ensure!(plan.kernels().all(|kernel| kernel.arch() == target.arch), "{case:?} has the plan {plan:?}");
    Ok(plan.kernel().context("nothing is launched")?.name())
}

fn check(case: &GemmCase, target: &Target) -> Outcome {
    kernel_of(case, target).and_then(|_| case.check(target).map(drop))
}

/// Each K has rows of values and of scales with another alignment.
fn sizes_beside_the_tiles(target: &Target) -> Outcome {
    let sizes = [[1, 1, 16], [127, 63, 48], [128, 64, 256], [129, 65, 272], [17, 129, 288], [130, 250, 576]];
    check_all(iproduct!(sizes, [false, true], [false, true]), |(sizes, blocked, is_linear)| {
        let case = GemmCase { blocked, ..fp4(sizes) };
        check(&if is_linear { case.linear() } else { case }, target)
    })
}

/// Groups and packed weights start within a block of scales.
fn every_form_and_packing(target: &Target) -> Outcome {
    let plain = fp4([70, 200, 512]);
    let cases = [
        GemmCase { form: Form::Batched(2), ..plain.clone() },
        GemmCase { form: Form::Folded(2), ..plain.clone() },
        GemmCase::grouped(plain.types, &[126, 0, 131, 1], 72, 512),
        GemmCase { packing: Packing::Sliced, ..plain.clone() },
        GemmCase { packing: Packing::Halves, ..plain.clone() },
        GemmCase { packing: Packing::Halves, ..fp4([70, 256, 512]) },
        GemmCase { packing: Packing::Interleaved, ..plain.clone() },
        GemmCase { layout: Layout::Strided, ..plain.clone() },
        GemmCase { layout: Layout::Unaligned, ..plain.clone() },
        GemmCase { layout: Layout::Far(0), ..fp4([3, 20, 512]) },
    ];
    check_all(iproduct!(cases, [false, true]), |(case, blocked)| {
        check(&GemmCase { blocked, globals: Factor::Device, ..case }, target)
    })
}

/// The first N gives each SM a narrow tile, and the second a wide one.
fn every_kernel_meets_every_epilogue(target: &Target) -> Outcome {
    let epilogues = [Epilogue::Silu, Epilogue::Gated, Epilogue::Linear, Epilogue::LinearF32];
    let mut reached = BTreeSet::new();
    check_all(iproduct!([64, 128], [F16, Bf16], epilogues), |(columns, c, epilogue)| {
        let slots = if matches!(epilogue, Epilogue::Silu | Epilogue::Gated) { 1 } else { 2 };
        let sizes = [40, slots * columns * target.device.sm_count() - 8, 256];
        let case = GemmCase::new((Nvfp4, Nvfp4, c), sizes).with_epilogue(epilogue);
        reached.insert(kernel_of(&case, target)?);
        check(&case, target)
    })?;
    let built = ferrofuse::kernels().filter(|kernel| kernel.arch() == target.arch);
    ensure!(reached == built.map(|kernel| kernel.name()).collect(), "only {reached:?} are reached");
    Ok(())
}

/// Each of 127 rows of A holds all 16 codes, with a scale of its own. The weights are the identity, so C is A.
fn every_code_with_every_scale(target: &Target) -> Outcome {
    const CODES: [u8; 8] = [0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE];
    const ONE: u8 = 2;
    let case = fp4([127, 16, 16]).linear();
    let mut inputs = case.inputs();
    (inputs.operands[0].codes, inputs.operands[0].scales) = (CODES.repeat(127), (0..127).collect());
    inputs.operands[1].clear();
    inputs.operands[1].set_every(17, ONE);
    let expected = dequantize(&inputs.operands[0].codes, &inputs.operands[0].scales, 1.0)?;
    let c = case.check_with(target, &inputs)?;
    every(expected.len(), "elements are not the decoded value", |index| c.get(index) == expected[index])
}

fn nan_stays_in_its_column(target: &Target) -> Outcome {
    check_all([false, true], |blocked| {
        let case = GemmCase { blocked, ..fp4([3, 20, 48]) };
        let mut inputs = case.inputs();
        inputs.operands[1].scales[5 * 3] = 0x7F;
        let c = Loaded::new(&case, target, &inputs)?.run()?;
        every(3 * 20, "elements are NaN outside column 5, or not inside it", |i| {
            c.get(i).is_nan() == (i % 20 == 5)
        })
    })
}

fn other_calls_keep_the_sm80_kernels(target: &Target) -> Outcome {
    fn on_sm80(case: &impl Case, target: &Target) -> Outcome {
        let plan = case.plan(&target.device)?;
        ensure!(plan.kernels().all(|kernel| kernel.arch() == Arch::Sm80), "{case:?} has the plan {plan:?}");
        case.check(target).map(drop)
    }
    on_sm80(&GemmCase::new((Bf16, Bf16, Bf16), [5, 24, 64]), target)?;
    on_sm80(&GemmCase::new((Bf16, Nvfp4, Bf16), [5, 24, 64]), target)?;
    on_sm80(&fp4([5, 24, 0]), target)?;
    on_sm80(&GemmCase { scheme: Scheme { repacked: true, ..Scheme::DEFAULT }, ..fp4([5, 24, 64]) }, target)?;
    on_sm80(&AttentionCase::new(&[(3, 20)]), target)
}

/// Only `with_arch` selects the kernels, and only on their own GPU.
fn is_opt_in((card, arch): (SimulatedCard, Arch)) -> Outcome {
    let (device, case) = (Device::simulator(SimulatorOptions::new().card(card)), fp4([128, 128, 256]));
    for device in [&device, &device.with_arch(arch)?.with_arch(Arch::Sm80)?] {
        ensure!(device.arch() == Arch::Sm80, "{device:?}");
        ensure!(case.plan(device)?.kernels().all(|kernel| kernel.arch() == Arch::Sm80));
    }
    ensure!(device.with_arch(arch)?.arch() == arch);
    for other in [SimulatedCard::Sm90, SimulatedCard::Sm100, SimulatedCard::Sm120] {
        let opted = Device::simulator(SimulatorOptions::new().card(other)).with_arch(arch);
        ensure!(opted.is_ok() == (other == card), "{other:?} gives {opted:?}");
    }
    Ok(())
}

/// Random calls are right, and have the same bits however warps interleave and whenever their copies and MMAs end.
fn random_schedules(path: (SimulatedCard, Arch)) -> Outcome {
    let cases = (0..).map(|seed| GemmCase::draw(seed, 16_000_000));
    let served = cases.filter(|case| (case.types.0, case.types.1) == (Nvfp4, Nvfp4) && case.sizes[2] > 0);
    check_all(served.take(24), |case| {
        let sms = 1 + case.seed as usize % 4;
        let [latest, random] = [simulated(path, sms, None)?, simulated(path, sms, Some(case.seed))?];
        let is_empty = case.plan(&latest.device)?.kernel().is_none();
        ensure!(is_empty || kernel_of(&case, &latest).is_ok(), "{case:?} is not served");
        GemmCase::same_bits(&case.check(&latest)?, &case.check(&random)?)
    })
}

/// Every CTA of both architectures runs, with 148 SMs and under a random schedule. A sample of C is compared with the
/// reference. The simulator adds in one order for both MMAs, so the two must also agree in every bit of C.
fn contest(sizes: [usize; 3], seed: u64) -> Outcome {
    let case = GemmCase { seed, blocked: true, ..GemmCase::new((Nvfp4, Nvfp4, F16), sizes) };
    let inputs = case.inputs();
    let [on_sm100, on_sm120] = PATHS.map(|path| {
        let target = simulated(path, 148, Some(seed))?;
        kernel_of(&case, &target).and_then(|_| case.check_with(&target, &inputs))
    });
    GemmCase::same_bits(&on_sm100?, &on_sm120?)
}
