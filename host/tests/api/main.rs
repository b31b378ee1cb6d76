//! The library's own behaviour: checks, handles and rounding. `ferrofuse-tests` checks the operations' results.

mod clusters;
#[path = "../../examples/common/mod.rs"]
mod common;
mod draw;
mod handles;
mod limits;
mod memory;
mod overlap;
mod overlap_rule;
mod refusals;
mod rounding;
mod several_devices;
mod warm_up;

use std::io::Write;
use std::sync::LazyLock;

use ferrofuse::{Device, SimulatorOptions};

type Result = ferrofuse::Result<()>;

/// The GPU, if there is one. `FERROFUSE_BACKEND` can demand it (`cuda`) or leave it out (`sim`).
static GPU: LazyLock<Option<Device>> = LazyLock::new(|| {
    let gpu = match std::env::var("FERROFUSE_BACKEND").unwrap_or_default().as_str() {
        "" | "auto" => Device::cuda(0).map_err(|error| error.to_string()),
        "cuda" => Ok(Device::cuda(0).expect("FERROFUSE_BACKEND is cuda")),
        "sim" => Err("FERROFUSE_BACKEND is sim".into()),
        other => panic!("FERROFUSE_BACKEND is {other:?}, but must be auto, cuda or sim"),
    };
    // The test harness would capture `eprintln!`, and a missing GPU must not go unnoticed.
    let _ = match &gpu {
        Ok(gpu) => writeln!(std::io::stderr(), "testing on the simulator and on {}", gpu.name()),
        Err(reason) => writeln!(std::io::stderr(), "testing on the simulator alone: {reason}"),
    };
    gpu.ok()
});

/// Runs `test` on the simulator, and on the GPU too if there is one.
fn on_each_device(test: impl Fn(&Device) -> Result) -> Result {
    test(&Device::simulator(SimulatorOptions::new()))?;
    GPU.iter().try_for_each(test)
}
