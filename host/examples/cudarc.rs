//! Both operations on `cudarc`'s own buffers and stream, with no copy: how candle or mistral.rs would call.

mod common;

use cudarc::driver::{CudaContext, DevicePtr, DevicePtrMut};
use ferrofuse::reference::{self, Pick};
use ferrofuse::{Attention, DualGemm, Stream, View, ViewMut, bf16};

fn main() -> common::Result {
    let device = common::device()?;
    if device.is_simulator() {
        println!("skipped: cudarc needs a GPU");
        return Ok(());
    }
    // Both libraries work in the GPU's primary context, so addresses and streams pass freely between them.
    let cuda = CudaContext::new(0)?.new_stream()?;
    // SAFETY: the stream is of that context, outlives `stream`, and is never captured.
    let stream = unsafe { Stream::from_raw(&device, cuda.cu_stream().cast()) };

    let (tokens, heads, head_dim) = (96, 4, 64);
    let width = heads * head_dim;
    let x = common::random(1, tokens * width, 1.0);
    let weights = common::random(2, 2 * width * width, 0.1);
    let (x_gpu, weights_gpu) = (cuda.clone_htod(&x)?, cuda.clone_htod(&weights)?);
    let (mut attended, mut hidden) = (cuda.alloc_zeros::<bf16>(x.len())?, cuda.alloc_zeros::<bf16>(x.len())?);
    {
        // Each guard tells cudarc, when it is dropped, that the stream has work on its buffer.
        let (x, _guard) = x_gpu.device_ptr(&cuda);
        let (weights, _guard) = weights_gpu.device_ptr(&cuda);
        let (attended, _guard) = attended.device_ptr_mut(&cuda);
        let (hidden, _guard) = hidden.device_ptr_mut(&cuda);
        // SAFETY: each view covers exactly its buffer, and cudarc orders the buffer's later uses and its freeing
        // after this stream's work.
        let (x, weights, attended, hidden) = unsafe {
            (
                View::<bf16>::from_raw(x, &[tokens, width], &[width, 1])?,
                View::<bf16>::from_raw(weights, &[2 * width, width], &[width, 1])?,
                ViewMut::<bf16>::from_raw(attended, &[tokens, width], &[width, 1])?,
                ViewMut::<bf16>::from_raw(hidden, &[tokens, width], &[width, 1])?,
            )
        };
        let qkv = x.reshape(&[1, tokens, heads, head_dim])?;
        Attention::new(qkv, qkv, qkv, attended.reshape(qkv.shape())?).causal(true).run(&stream)?;
        DualGemm::new(x, weights.slice(0, ..width)?, weights.slice(0, width..)?, hidden).run(&stream)?;
    }

    let shape = [1, tokens, heads, head_dim];
    let mut attention = reference::Attention::new(&x, &x, &x, shape, shape);
    attention.causal = true;
    common::check("attention", &attention.evaluate(Pick::All, Pick::All)?.out, &cuda.clone_dtoh(&attended)?)?;
    let (gate, up) = weights.split_at(width * width);
    let expected =
        reference::DualGemm::new(&x, gate, up, [tokens, width, width]).evaluate(Pick::All, Pick::All)?;
    common::check("dual GEMM", &expected, &cuda.clone_dtoh(&hidden)?)
}
