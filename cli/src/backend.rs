//! `--backend` and `--arch`: choosing a device, and saying which it is.

use clap::ValueEnum;
use ferrofuse::{Arch, Device, Error, SimulatedCard, SimulatorOptions};

use crate::failure::{Failure, Result};
use crate::progress::Progress;
use crate::text::say;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum ArchName {
    /// The kernels for every GPU from Ampere on
    #[value(alias = "sm_80")]
    Sm80,
    /// The kernels for Hopper
    #[value(alias = "sm_90a")]
    Sm90a,
    /// The NVFP4 GEMM for the B200, and sm80 for the rest; simulated, but never run on a GPU
    #[value(alias = "sm_100a")]
    Sm100a,
    /// The same for the RTX 50 series
    #[value(alias = "sm_120a")]
    Sm120a,
}

impl From<ArchName> for Arch {
    fn from(name: ArchName) -> Self {
        match name {
            ArchName::Sm80 => Self::Sm80,
            ArchName::Sm90a => Self::Sm90a,
            ArchName::Sm100a => Self::Sm100a,
            ArchName::Sm120a => Self::Sm120a,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Backend {
    /// The GPU if there is one, and the simulator otherwise
    Auto,
    /// The GPU
    Cuda,
    /// The simulator, which runs the same PTX on the CPU
    Sim,
}

/// Opens the device, and names it on standard error. `flops` is as for [`simulator_options`].
pub fn open(backend: Backend, arch: Option<ArchName>, flops: Option<f64>) -> Result<Device> {
    open_with(backend, arch, || simulated_for(arch, simulator_options(flops)))
}

/// As [`open`], with the caller's own kind of simulator.
pub fn open_with(backend: Backend, arch: Option<ArchName>, simulator: impl Fn() -> Device) -> Result<Device> {
    let (device, remark) = match backend {
        Backend::Cuda => (Device::cuda(0)?, String::new()),
        Backend::Sim => (simulator(), String::new()),
        Backend::Auto => match Device::cuda(0) {
            Ok(device) => (device, String::new()),
            Err(
                why @ (Error::BuiltWithoutCuda
                | Error::NoDriver { .. }
                | Error::StubDriver
                | Error::NoDevice { .. }),
            ) => (simulator(), format!(", as there is no GPU to use: {why}")),
            // A GPU that is there but unusable is worth mending, and simulating would hide that.
            Err(why) => return Err(Failure::Other(format!("{why}\n`--backend sim` runs without the GPU"))),
        },
    };
    let device = with_arch(&device, arch)?;
    let kind = if device.is_simulator() { "simulator" } else { "cuda" };
    say!("backend: {kind} ({}, {} kernels){remark}", device.name(), device.arch());
    Ok(device)
}

pub fn with_arch(device: &Device, arch: Option<ArchName>) -> Result<Device> {
    Ok(device.with_arch(arch.map_or(device.arch(), Arch::from))?)
}

/// A simulated GPU that can run the kernels of `arch`.
pub fn simulated_for(arch: Option<ArchName>, options: SimulatorOptions) -> Device {
    Device::simulator(options.card(match arch {
        None | Some(ArchName::Sm80 | ArchName::Sm90a) => SimulatedCard::Sm90,
        Some(ArchName::Sm100a) => SimulatedCard::Sm100,
        Some(ArchName::Sm120a) => SimulatedCard::Sm120,
    }))
}

/// A simulated Hopper, with [`simulator_options`].
#[cfg(test)]
pub fn simulator(flops: Option<f64>) -> Device {
    Device::simulator(simulator_options(flops))
}

/// The options of a simulator that shows its progress. The CTAs of a persistent kernel all finish at the end, so a good
/// estimate needs the tensor cores' `flops` in all.
pub fn simulator_options(flops: Option<f64>) -> SimulatorOptions {
    const STEPS: u64 = 10_000;
    let progress = Progress::new("simulating");
    let report = move |launch: ferrofuse::Progress<'_>| {
        let by_blocks = STEPS * launch.blocks_done / launch.blocks.max(1);
        let by_flops = flops.map_or(0, |flops| (STEPS as f64 * launch.tensor_flops as f64 / flops) as u64);
        progress.set(by_blocks.max(by_flops.min(STEPS - 1)), STEPS);
    };
    // The host's memory is the limit, and `run` checks that itself.
    SimulatorOptions::new().memory(1 << 40).progress(report)
}
