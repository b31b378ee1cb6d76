//! The first half of a gated MLP, `silu(x gateᵀ) * (x upᵀ)`, in one kernel.

mod common;

use ferrofuse::reference::{self, Pick};
use ferrofuse::{Buffer, DualGemm, bf16};

fn main() -> common::Result {
    let (m, n, k) = (48, 256, 128);
    let x = common::random(1, m * k, 1.0);
    let (gate, up) = (common::random(2, n * k, 0.2), common::random(3, n * k, 0.2));

    let stream = common::device()?.stream()?;
    let x_gpu = Buffer::from_slice(&stream, &x, &[m, k])?;
    let gate_gpu = Buffer::from_slice(&stream, &gate, &[n, k])?;
    let up_gpu = Buffer::from_slice(&stream, &up, &[n, k])?;
    let mut hidden = Buffer::<bf16>::uninit(stream.device(), &[m, n])?;

    let mut call = DualGemm::new(&x_gpu, &gate_gpu, &up_gpu, &mut hidden);
    println!("{:?}", call.plan(stream.device())?);
    call.run(&stream)?;

    let expected = reference::DualGemm::new(&x, &gate, &up, [m, n, k]).evaluate(Pick::All, Pick::All)?;
    common::check("dual GEMM", &expected, &hidden.to_vec(&stream)?)
}
