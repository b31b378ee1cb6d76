//! Calls that feed each other: across streams, and inside one graph.

use anyhow::Result;
use ferrofuse::reference::{self, Pick, Values, nvfp4};
use ferrofuse::{Buffer, DType, DualGemm, Nvfp4, Quantize, Stream, bf16};
use ferrofuse_tests::{Outcome, Random, Suite, Target, check_all, passes, register, same};

pub fn register(suite: &mut Suite) {
    register!(suite.each_path: buffers_order_work_across_streams, quantize_and_multiply_in_one_graph);
}

fn normals(seed: u64, count: usize, spread: f32) -> Vec<bf16> {
    Random::new(seed).normals(count).into_iter().map(|x| bf16::from_f32(x * spread)).collect()
}

/// Layers take turns among streams with no waiting, and each buffer is overwritten or dropped as soon as the
/// borrow on it ends. The result is that of the same layers on one stream.
fn buffers_order_work_across_streams(target: &Target) -> Outcome {
    let (m, k) = target.scaled((4096, 1024), (4, 32));
    let (input, weights) = (normals(0, m * k, 1.0), normals(1, 2 * k * k, 1.0 / (k as f32).sqrt()));
    let layers = |streams: &[Stream]| -> Result<Vec<u16>> {
        let weights = Buffer::from_slice(&streams[0], &weights, &[2, k, k])?;
        let (gate, up) = (weights.view().index(0, 0)?, weights.view().index(0, 1)?);
        let mut x = Buffer::from_slice(&streams[0], &input, &[m, k])?;
        let mut y = Buffer::<bf16>::zeros(&streams[0], &[m, k])?;
        let mut turns = streams.iter().cycle();
        let mut next = || turns.next().unwrap_or(&streams[0]);
        for _ in 0..3 {
            DualGemm::new(&x, gate, up, &mut y).run(next())?;
            x.view_mut().fill(next(), bf16::NAN)?;
            (x, y) = (y, x);
        }
        drop((y, weights));
        Ok(x.to_vec(next())?.into_iter().map(bf16::to_bits).collect())
    };
    let streams = [target.stream()?, target.stream()?, target.stream()?];
    let on_one_stream = layers(&streams[..1])?;
    same("the last layer's output", &layers(&streams)?, &on_one_stream)
}

/// After the warm-up calls, and with no run before the capture. The activations' global scale never leaves
/// the device.
fn quantize_and_multiply_in_one_graph(target: &Target) -> Outcome {
    let (stream, [m, n, k]) = (target.stream()?, [5, 24, 96]);
    Quantize::warm_up(&target.device)?;
    DualGemm::warm_up(&target.device, DType::Nvfp4, DType::Nvfp4)?;
    let gate = nvfp4::quantize(&normals(0, n * k, 0.1), None)?;
    let up = nvfp4::quantize(&normals(1, n * k, 0.3), None)?;
    let upload = |matrix: &nvfp4::Quantized| -> Result<[Buffer<u8>; 2]> {
        let codes = Buffer::from_slice(&stream, &matrix.codes, &[n, k / 2])?;
        Ok([codes, Buffer::from_slice(&stream, &matrix.scales, &[n, k / 16])?])
    };
    let ([gate_codes, gate_scales], [up_codes, up_scales]) = (upload(&gate)?, upload(&up)?);
    let (mut x, mut c) = (Buffer::<bf16>::zeros(&stream, &[m, k])?, Buffer::<bf16>::zeros(&stream, &[m, n])?);
    let (mut codes, mut scales) =
        (Buffer::zeros(&stream, &[m, k / 2])?, Buffer::zeros(&stream, &[m, k / 16])?);
    let mut global = Buffer::zeros(&stream, &[1])?;
    let mut workspace = Buffer::zeros(&stream, &[16 << 20])?;
    let work = || {
        Quantize::new(&x, &mut codes, &mut scales, &mut global).run_with(&stream, &mut workspace)?;
        let a = Nvfp4::new(&codes, &scales).multiplied_by(&global);
        let b1 = Nvfp4::new(&gate_codes, &gate_scales).multiplied_by(gate.global_scale);
        let b2 = Nvfp4::new(&up_codes, &up_scales).multiplied_by(up.global_scale);
        DualGemm::new(a, b1, b2, &mut c).run_with(&stream, &mut workspace)
    };
    // SAFETY: the stream is this thread's alone.
    let graph = unsafe { stream.capture(work) }?;
    check_all([0.5, 3.0], |spread| {
        let data = normals(2, m * k, spread);
        x.copy_from_slice(&stream, &data)?;
        // SAFETY: the graph's buffers are this thread's alone, and there are no raw views.
        unsafe { graph.replay(&stream) }?;
        let a = nvfp4::quantize(&data, None)?;
        let alphas = [&gate, &up].map(|weights| [a.global_scale * weights.global_scale]);
        let [a, b1, b2] = [&a, &gate, &up].map(|x| Values::Nvfp4 { codes: &x.codes, scales: &x.scales });
        let problem = reference::DualGemm::new(a, b1, b2, [m, n, k]).alphas(&alphas[0], &alphas[1]);
        passes("c", &problem.evaluate(Pick::All, Pick::All)?.compare(&c.to_vec(&stream)?)?)
    })
}
