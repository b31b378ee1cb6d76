//! The dual GEMM on `cust`'s own buffers and stream, with no copy.

mod common;

use std::sync::Arc;

use cust::memory::DeviceBuffer;
use cust::stream::StreamFlags;
use ferrofuse::reference::{self, Pick};
use ferrofuse::{DualGemm, Stream, View, ViewMut, bf16};

fn main() -> common::Result {
    let device = common::device()?;
    if device.is_simulator() {
        println!("skipped: cust needs a GPU");
        return Ok(());
    }
    // This is the GPU's primary context, which ferrofuse works in too.
    let _context = cust::quick_init()?;
    // cust copies on the null stream, and a stream with these flags waits for that one.
    let theirs = Arc::new(cust::stream::Stream::new(StreamFlags::DEFAULT, None)?);
    let stream = Stream::from_cust(&device, theirs.clone())?;

    let (m, n, k) = (48, 256, 128);
    let x = common::random(1, m * k, 1.0);
    let (gate, up) = (common::random(2, n * k, 0.2), common::random(3, n * k, 0.2));
    // cust has no bf16, so its buffers hold the bits.
    let upload = |values: &[bf16]| DeviceBuffer::<u16>::from_slice(bytemuck::cast_slice(values));
    let (x_gpu, gate_gpu, up_gpu) = (upload(&x)?, upload(&gate)?, upload(&up)?);
    let mut hidden = upload(&vec![bf16::ZERO; m * n])?;

    // SAFETY: the buffers are on the stream's GPU, and nothing touches or frees them before the wait below.
    let mut call = unsafe {
        DualGemm::new(
            View::<bf16>::from_cust(&x_gpu, &[m, k])?,
            View::<bf16>::from_cust(&gate_gpu, &[n, k])?,
            View::<bf16>::from_cust(&up_gpu, &[n, k])?,
            ViewMut::<bf16>::from_cust(&mut hidden, &[m, n])?,
        )
    };
    call.run(&stream)?;
    theirs.synchronize()?;

    let expected = reference::DualGemm::new(&x, &gate, &up, [m, n, k]).evaluate(Pick::All, Pick::All)?;
    common::check("dual GEMM", &expected, bytemuck::cast_slice::<u16, bf16>(&hidden.as_host_vec()?))
}
