//! How long the simulator takes over a dual GEMM and an attention, with its checks on and off.

use std::time::{Duration, Instant};

use anyhow::Result;
use ferrofuse::DType::Bf16;
use ferrofuse::{Arch, Device, SimulatorOptions};
use ferrofuse_tests::attention::AttentionCase;
use ferrofuse_tests::dual_gemm::GemmCase;
use ferrofuse_tests::{Case, Loaded};

const RUNS: usize = 5;

/// The median time of a call, whose result is checked.
fn time(case: &impl Case, device: &Device) -> Result<Duration> {
    let inputs = case.inputs();
    let (mut loaded, mut times) = (Loaded::on(device.stream()?, case, &inputs)?, [Duration::ZERO; RUNS]);
    for time in &mut times {
        let start = Instant::now();
        loaded.launch()?;
        *time = start.elapsed();
    }
    case.verify(&inputs, &loaded.finish()?)?;
    times.sort();
    Ok(times[RUNS / 2])
}

fn row(name: &str, case: &impl Case) -> Result<()> {
    for arch in [Arch::Sm90a, Arch::Sm80] {
        let seconds = |checks| -> Result<f64> {
            let device = Device::simulator(SimulatorOptions::new().checks(checks)).with_arch(arch)?;
            Ok(time(case, &device)?.as_secs_f64())
        };
        println!("| {name} | {arch} | {:.3} | {:.3} |", seconds(true)?, seconds(false)?);
    }
    Ok(())
}

fn main() -> Result<()> {
    println!("| Problem | Kernels | Checks on (s) | Checks off (s) |\n|---|---|---|---|");
    row("Dual GEMM, 256 x 512 x 256", &GemmCase::new((Bf16, Bf16, Bf16), [256, 512, 256]))?;
    let attention = AttentionCase { heads: (4, 4), d: 128, ..AttentionCase::new(&[(512, 512)]) };
    row("Attention, S 512, 4 heads, D 128", &attention)
}
