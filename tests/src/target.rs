//! The devices under test: one for each path, as the environment chooses.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ferrofuse::{Arch, Device, SimulatedCard, SimulatorOptions, Stream};

use crate::{Outcome, skip, watch};

/// One path through the library: a device, and the architecture whose kernels it runs.
pub struct Target {
    pub device: Device,
    pub arch: Arch,
    /// The model that is simulated, unless this is a real GPU.
    pub card: Option<SimulatedCard>,
}

impl Target {
    /// A simulated GPU that runs the kernels of `arch`.
    pub fn simulated(card: SimulatedCard, arch: Arch) -> Result<Self> {
        // The simulator only pays for memory that is touched.
        let options = SimulatorOptions::new().card(card).sm_count(SIMULATED_SMS).memory(80 << 30);
        let device = Device::simulator(options).with_arch(arch)?;
        Ok(Self { device, arch, card: Some(card) })
    }

    pub fn stream(&self) -> Result<Stream> {
        Ok(self.device.stream()?)
    }

    /// A size or a count: the real one on a GPU, and a smaller one on the simulator.
    pub fn scaled<T>(&self, on_gpu: T, simulated: T) -> T {
        if self.card.is_none() { on_gpu } else { simulated }
    }

    /// Skips the test on the simulator.
    pub fn require_gpu(&self) -> Outcome {
        self.scaled(Ok(()), Err(skip("needs a GPU")))
    }

    /// Skips the test unless the device has `gib` GiB free.
    pub fn require_memory(&self, gib: usize) -> Outcome {
        let enough = self.device.memory()?.free >= gib << 30;
        if enough { Ok(()) } else { Err(skip(format!("needs {gib} GiB of free device memory"))) }
    }
}

/// The simulator's paths: Hopper, the Ampere kernels forced on Hopper, and a GPU with 99 KiB of shared
/// memory.
pub const SIMULATED_PATHS: [(&str, SimulatedCard, Arch); 3] = [
    ("sm90a", SimulatedCard::Sm90, Arch::Sm90a),
    ("sm80", SimulatedCard::Sm90, Arch::Sm80),
    ("sm86", SimulatedCard::Sm86, Arch::Sm80),
];

/// Few enough that small problems make persistent kernels loop.
const SIMULATED_SMS: usize = 4;

pub(crate) struct Targets {
    /// Each path's name, and its device or the reason that it has none.
    pub paths: Vec<(&'static str, Result<Arc<Target>, String>)>,
    pub summary: String,
    pub first_seed: u64,
    /// Whether to leave out the tests that do not use the GPU.
    pub only_gpu: bool,
}

impl Targets {
    pub fn from_env() -> Result<Self> {
        let (gpu, summary) = match variable("FERROFUSE_BACKEND").as_deref() {
            Some("sim") => (None, "testing on the simulator".to_owned()),
            backend @ (None | Some("auto" | "cuda")) => match Device::cuda(0) {
                Ok(gpu) => (Some(gpu.clone()), format!("testing on {}", gpu.name())),
                Err(error) if backend == Some("cuda") => bail!("FERROFUSE_BACKEND is cuda, but {error}"),
                Err(error) => (None, format!("testing on the simulator; GPU tests are skipped: {error}")),
            },
            Some(other) => bail!("FERROFUSE_BACKEND is {other:?}, but must be auto, cuda or sim"),
        };
        let only_gpu = number("FERROFUSE_ONLY_GPU", 0)? != 0;
        ensure!(gpu.is_some() || !only_gpu, "FERROFUSE_ONLY_GPU is set, but no GPU is in use");
        let mut paths = Vec::new();
        if let Some(gpu) = gpu {
            for (name, arch) in [("sm90a", Arch::Sm90a), ("sm80", Arch::Sm80)] {
                let target = gpu.with_arch(arch).map(|device| Target { device, arch, card: None });
                paths.push((name, target.map(Arc::new).map_err(|error| error.to_string())));
            }
            watch::abort_hangs(Duration::from_secs(number("FERROFUSE_TIMEOUT", 120)?));
        } else {
            for (name, card, arch) in SIMULATED_PATHS {
                paths.push((name, Ok(Arc::new(Target::simulated(card, arch)?))));
            }
        }
        if let Some(wanted) = variable("FERROFUSE_ARCH") {
            let names: Vec<&str> = paths.iter().map(|&(name, _)| name).collect();
            paths.retain(|&(name, _)| name == wanted);
            ensure!(!paths.is_empty(), "FERROFUSE_ARCH is {wanted:?}, but must be one of {names:?}");
        }
        if let Some((_, Err(reason))) = paths.last() {
            bail!("no path can run here: {reason}");
        }
        Ok(Self { paths, summary, first_seed: number("FERROFUSE_SEED", 0)?, only_gpu })
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn number(name: &str, default: u64) -> Result<u64> {
    variable(name).map_or(Ok(default), |text| text.parse().with_context(|| format!("{name} is {text:?}")))
}
