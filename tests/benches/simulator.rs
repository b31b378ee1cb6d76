//! How much CPU time the simulator takes over dual GEMMs and an attention, with its checks on and off.

use std::ffi::c_long;
use std::time::Duration;

use anyhow::Result;
use ferrofuse::DType::Bf16;
use ferrofuse::{Arch, Device, SimulatorOptions};
use ferrofuse_tests::attention::AttentionCase;
use ferrofuse_tests::dual_gemm::GemmCase;
use ferrofuse_tests::{Case, Loaded};

const RUNS: usize = 5;

/// The CPU time of all this process's threads so far. Other work on the machine disturbs it less than the clock.
fn cpu_time() -> Duration {
    unsafe extern "C" {
        /// POSIX has it count microseconds.
        safe fn clock() -> c_long;
    }
    Duration::from_micros(clock() as u64)
}

/// The median CPU time of a call, whose result is checked.
fn time(case: &impl Case, device: &Device) -> Result<Duration> {
    let inputs = case.inputs();
    let (mut loaded, mut times) = (Loaded::on(device.stream()?, case, &inputs)?, [Duration::ZERO; RUNS]);
    for time in &mut times {
        let start = cpu_time();
        loaded.launch()?;
        *time = cpu_time() - start;
    }
    case.verify(&inputs, &loaded.finish()?)?;
    times.sort();
    Ok(times[RUNS / 2])
}

fn row(name: &str, case: &impl Case) -> Result<()> {
    for arch in [Arch::Sm90a, Arch::Sm80] {
        let milliseconds = |checks| -> Result<f64> {
            let device = Device::simulator(SimulatorOptions::new().checks(checks)).with_arch(arch)?;
            Ok(time(case, &device)?.as_secs_f64() * 1e3)
        };
        println!("| {name} | {arch} | {:.0} | {:.0} |", milliseconds(true)?, milliseconds(false)?);
    }
    Ok(())
}

fn main() -> Result<()> {
    println!("| Problem | Kernels | Checks on (ms) | Checks off (ms) |\n|---|---|---|---|");
    row("Dual GEMM, 256 x 512 x 256", &GemmCase::new((Bf16, Bf16, Bf16), [256, 512, 256]))?;
    row("Dual GEMM, 1 x 1536 x 576", &GemmCase::new((Bf16, Bf16, Bf16), [1, 1536, 576]))?;
    let attention = AttentionCase { heads: (4, 4), d: 128, ..AttentionCase::new(&[(512, 512)]) };
    row("Attention, S 512, 4 heads, D 128", &attention)
}
