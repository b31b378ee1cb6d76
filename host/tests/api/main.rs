//! The library's own behaviour: checks, handles and rounding. The operations' results are the suite's to test.

mod handles;
mod limits;
mod refusals;
mod rounding;

use ferrofuse::{Device, SimulatorOptions};

type Result = ferrofuse::Result<()>;

/// Runs `test` on the simulator, and on the GPU too if `FERROFUSE_BACKEND=cuda`.
fn on_each_device(test: impl Fn(&Device) -> Result) -> Result {
    test(&Device::simulator(SimulatorOptions::new()))?;
    match std::env::var("FERROFUSE_BACKEND").as_deref() {
        Ok("cuda") => test(&Device::cuda(0)?),
        _ => Ok(()),
    }
}
