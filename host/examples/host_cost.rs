//! Measures what a call costs the CPU: the first one, which compiles its kernels, and a warm one.
//!
//! A warm call is timed from building it to its return, in batches short enough that the driver's queue never
//! fills. "Beyond launches" takes off, for each kernel that it launches, the time of a bare launch. On the
//! simulator the calls are captured instead of run, so that the library's own share is all that is timed.

mod common;

use std::time::Instant;

use ferrofuse::testing::{self, LaunchConfig};
use ferrofuse::{Attention, Buffer, DualGemm, Element, Nvfp4, Plan, Quantize, Status, Stream, bf16};
use ferrofuse_gpu::abi::quantize::ConvertParams;

const BATCHES: usize = 21;
const CALLS: usize = 50;

/// The seconds that one of `calls` calls takes to queue.
fn time(
    stream: &Stream,
    calls: usize,
    call: &mut dyn FnMut() -> ferrofuse::Result<()>,
) -> common::Result<f64> {
    let mut seconds = 0.0;
    let mut batch = || {
        let start = Instant::now();
        (0..calls).try_for_each(|_| call())?;
        seconds = start.elapsed().as_secs_f64();
        Ok::<_, ferrofuse::Error>(())
    };
    if stream.device().is_simulator() {
        // SAFETY: there is only this thread.
        unsafe { stream.capture(batch) }?;
    } else {
        batch()?;
        stream.synchronize()?;
    }
    Ok(seconds / calls as f64)
}

/// The median microseconds of a warm call.
fn warm(stream: &Stream, call: &mut dyn FnMut() -> ferrofuse::Result<()>) -> common::Result<f64> {
    let mut times = (0..BATCHES).map(|_| time(stream, CALLS, call)).collect::<common::Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[BATCHES / 2] * 1e6)
}

/// The microseconds of launching a kernel that has nothing to do.
fn bare_launch(stream: &Stream) -> common::Result<f64> {
    let kernel = ferrofuse::kernels()
        .find(|kernel| kernel.name() == "nvfp4_dequantize" && kernel.arch() == stream.device().arch())
        .ok_or("this build has no nvfp4_dequantize")?;
    let (config, parameters) = (LaunchConfig::new(1, 32, 0), [0; size_of::<ConvertParams>()]);
    // SAFETY: with all its parameters zero, the kernel touches no memory.
    warm(stream, &mut || unsafe { testing::launch(stream, kernel, &config, &parameters) })
}

fn zeros<T: Element>(stream: &Stream, shape: &[usize]) -> ferrofuse::Result<Buffer<T>> {
    Buffer::zeros(stream, shape)
}

fn main() -> common::Result {
    // SAFETY: no other thread exists yet. Without its cache, the driver compiles as on a fresh machine.
    unsafe { std::env::set_var("CUDA_CACHE_DISABLE", "1") };
    let device = common::device()?;
    let stream = &device.stream()?;
    let bare = bare_launch(stream)?;
    println!("a bare launch takes {bare:.2} us");
    println!(
        "{:<24}{:>9}{:>16}{:>16}{:>22}",
        "call", "kernels", "first call, s", "warm call, us", "beyond launches, us"
    );
    let report =
        |name: &str, plan: Plan, call: &mut dyn FnMut() -> ferrofuse::Result<()>| -> common::Result {
            let (kernels, first, warm) =
                (plan.kernels().count(), time(stream, 1, call)?, warm(stream, call)?);
            println!("{name:<24}{kernels:>9}{first:>16.3}{warm:>16.2}{:>22.2}", warm - bare * kernels as f64);
            Ok(())
        };
    // The call is written once, and built afresh each time it runs.
    macro_rules! measure {
        ($name:literal, $call:expr) => {{
            let plan = $call.plan(&device)?;
            let mut workspace = zeros(stream, &[plan.workspace_bytes()])?;
            report($name, plan, &mut || $call.run_with(stream, &mut workspace))?;
        }};
    }

    let (m, n, k) = (512, 4096, 2048);
    let (x, weights) = (zeros::<bf16>(stream, &[m, k])?, zeros::<bf16>(stream, &[n, k])?);
    let (mut values, mut scales) = (zeros(stream, &[n, k / 2])?, zeros(stream, &[n, k / 16])?);
    let mut global_scale = zeros(stream, &[1])?;
    let (mut c, mut row) = (zeros::<bf16>(stream, &[m, n])?, zeros::<bf16>(stream, &[n])?);
    let token = x.view().index(0, 0)?;
    measure!("quantise", Quantize::new(&weights, &mut values, &mut scales, &mut global_scale));
    let packed = Nvfp4::new(&values, &scales).multiplied_by(&global_scale);
    measure!("dual GEMM, prefill", DualGemm::new(&x, &weights, &weights, &mut c));
    measure!("dual GEMM, decode", DualGemm::new(token, &weights, &weights, &mut row));
    measure!("dual GEMM, NVFP4", DualGemm::new(token, packed, packed, &mut row));

    let (q, mut out) = (zeros::<bf16>(stream, &[1, 1024, 32, 128])?, zeros(stream, &[1, 1024, 32, 128])?);
    let kv = zeros(stream, &[1, 1024, 8, 128])?;
    measure!("attention, prefill", Attention::new(&q, &kv, &kv, &mut out).causal(true));
    let (q, mut out) = (zeros::<bf16>(stream, &[4, 1, 32, 128])?, zeros(stream, &[4, 1, 32, 128])?);
    let (pages, table) = (kv.view().reshape(&[64, 16, 8, 128])?, zeros(stream, &[4, 256])?);
    let (lens, status) = (Buffer::from_slice(stream, &[4000; 4], &[4])?, Status::new(stream)?);
    measure!(
        "attention, paged decode",
        Attention::new(&q, pages, pages, &mut out).page_table(&table).kv_lens(&lens).status(&status)
    );
    Ok(())
}
