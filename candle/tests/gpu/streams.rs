//! Calls between candle's own kernels, on each kind of stream that it has, and in a CUDA graph.

use anyhow::{Context, Result};
use candle_core::DType::BF16;
use candle_core::cuda::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use candle_core::{Device, Module, Tensor};

use crate::attention::{CAUSAL, causal, qkv};
use crate::layers::{layer, project};
use crate::{Gpu, close};

/// candle's slow GEMM feeds a call that feeds candle, with no wait, and each tensor is freed as soon as it is read.
fn chain(gpu: &Gpu) -> Result<()> {
    let (x, weights) = (gpu.random((2048, 1024), 1.0, BF16)?, gpu.random((1024, 1024), 0.05, BF16)?);
    let step = |x: &Tensor| x.matmul(&weights)?.affine(1.0, 0.125);
    let mut last = (x.clone(), x);
    for _ in 0..8 {
        let input = step(&last.1)?;
        let output = layer(&weights).forward(&input.affine(1.0, 0.0)?)?.affine(1.0, 0.0)?;
        last = (input, output);
    }
    close("the last step", &last.1, &project(&last.0, &weights, None)?)
}

#[test]
fn on_the_per_thread_stream() -> Result<()> {
    chain(&Gpu::new()?)
}

#[test]
fn on_a_stream_of_its_own() -> Result<()> {
    // The second device's stream may get the address of the first's.
    (0..2).try_for_each(|_| chain(&Gpu::on(Device::new_cuda_with_stream(0)?)))
}

/// Decoding on a long cache is split, and so takes a workspace inside the capture. Capture and a device-wide wait in
/// another thread, as another test's may be, exclude each other, so this runs in a process of its own.
#[test]
fn in_a_graph() -> Result<()> {
    const ALONE: &str = "FERROFUSE_TEST_IS_ALONE";
    if std::env::var_os(ALONE).is_none() {
        let mut alone = std::process::Command::new(std::env::current_exe()?);
        let output = alone.args(["--exact", "streams::in_a_graph"]).env(ALONE, "1").output()?;
        let report = String::from_utf8_lossy(&output.stdout);
        anyhow::ensure!(output.status.success() && report.contains("1 passed"), "{report}");
        return Ok(());
    }
    let gpu = Gpu::on(Device::new_cuda_with_stream(0)?);
    let device = gpu.device.as_cuda_device()?;
    // SAFETY: this device has one stream. cudarc's events, which a capture cannot wait for, order nothing on it.
    unsafe { device.disable_event_tracking() };
    let [q, k, v] = &qkv(&gpu, &[1, 1], &[1, 20_000], 64, BF16)?;
    let out = q.zeros_like()?;
    // The first call loads the kernels.
    let step = || out.slice_set(&causal(q, k, v)?, 0, 0);
    step()?;

    let stream = device.cuda_stream();
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    step()?;
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags)?.context("the graph is empty")?;
    for _ in 0..2 {
        q.slice_set(&gpu.random(q.shape(), 3.0, BF16)?, 0, 0)?;
        graph.launch()?;
        close("a replay", &out, &CAUSAL.batch(q, k, v)?)?;
    }
    Ok(())
}
