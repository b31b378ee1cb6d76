//! What the examples share: a device, made-up data, and a check against the CPU reference.
#![allow(dead_code, reason = "each example uses a part")]

use ferrofuse::reference::{Expected, Values};
use ferrofuse::{Device, SimulatorOptions, bf16};

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The first GPU, or the simulator if there is none. `FERROFUSE_BACKEND=cuda` or `sim` insists on one.
pub fn device() -> Result<Device> {
    let simulator = || Device::simulator(SimulatorOptions::new());
    let device = match std::env::var("FERROFUSE_BACKEND").as_deref() {
        Ok("cuda") => Device::cuda(0)?,
        Ok("sim") => simulator(),
        _ => {
            Device::cuda(0).inspect_err(|error| eprintln!("no GPU: {error}")).unwrap_or_else(|_| simulator())
        }
    };
    eprintln!("running on: {}", device.name());
    Ok(device)
}

/// `len` repeatable values between `-limit` and `limit`.
pub fn random(seed: u64, len: usize, limit: f32) -> Vec<bf16> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        bf16::from_f32(((state >> 40) as f32 / (1 << 23) as f32 - 1.0) * limit)
    };
    std::iter::repeat_with(next).take(len).collect()
}

/// Prints how `actual` compares with the reference, and fails if it is outside the tolerance.
pub fn check<'a>(what: &str, expected: &Expected, actual: impl Into<Values<'a>>) -> Result {
    let comparison = expected.compare(actual)?;
    println!("{what}: {comparison}");
    if comparison.passed() { Ok(()) } else { Err(format!("{what} is wrong").into()) }
}
