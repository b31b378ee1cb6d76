//! A new user's first use: both operations, on a GPU if there is one and on the simulator otherwise.

use ferrofuse::{Attention, Buffer, Device, DualGemm, Error, SimulatorOptions, f16};

fn main() -> ferrofuse::Result<()> {
    let device = match Device::cuda(0) {
        Err(Error::NoDriver { .. } | Error::NoDevice { .. }) => Device::simulator(SimulatorOptions::new()),
        gpu => gpu?,
    };
    let stream = device.stream()?;
    let full = |value: f32, shape: &[usize]| {
        Buffer::from_slice(&stream, &vec![f16::from_f32(value); shape.iter().product()], shape)
    };

    let (a, gate, up) = (full(1.0, &[4, 64])?, full(0.25, &[32, 64])?, full(0.5, &[32, 64])?);
    let mut c = full(0.0, &[4, 32])?;
    DualGemm::new(&a, &gate, &up, &mut c).run(&stream)?;
    assert_eq!(c.to_vec(&stream)?, [f16::from_f32(512.0); 4 * 32], "silu(16) * 32");

    let shape = [1, 8, 2, 64];
    let (qk, v, mut out) = (full(0.5, &shape)?, full(3.0, &shape)?, full(0.0, &shape)?);
    Attention::new(&qk, &qk, &v, &mut out).causal(true).run(&stream)?;
    assert_eq!(out.to_vec(&stream)?, v.to_vec(&stream)?, "a mean of equal values");

    println!("both operations ran");
    Ok(())
}
