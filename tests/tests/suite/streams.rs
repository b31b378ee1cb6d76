//! Calls that feed each other: across streams, and inside one graph.
//!
//! The simulator reports work that nothing orders, so it needs no bad luck to fail these tests. To show that, each
//! hand-over between streams is also run with events that order nothing, and must then be reported.

use anyhow::{Result, bail, ensure};
use ferrofuse::reference::{self, Pick, Values, nvfp4};
use ferrofuse::{
    Arch, Buffer, DType, DualGemm, Nvfp4, Quantize, SimulatedCard, Stream, View, ViewMut, bf16, testing,
};
use ferrofuse_sim::Fault;
use ferrofuse_tests::{Outcome, Random, Suite, Target, check_all, name, passes, register, same};

pub fn register(suite: &mut Suite) {
    register!(suite.each_path: quantize_and_multiply_in_one_graph);
    let hand_overs: [(String, HandOver); 8] = [
        (name!(layers_on_three_streams), layers_on_three_streams),
        (name!(read_after_write), read_after_write),
        (name!(write_after_read), write_after_read),
        (name!(write_after_write), write_after_write),
        (name!(replay_on_another_stream), replay_on_another_stream),
        (name!(read_after_stream_is_gone), read_after_stream_is_gone),
        (name!(drop_under_a_read), drop_under_a_read),
        (name!(raw_views_with_an_event), raw_views_with_an_event),
    ];
    for (name, hand_over) in hand_overs {
        suite.each_path(&name, move |target| agrees_with_one_stream(target, hand_over));
        suite.once(&format!("{name}::races_without_events"), move || races_without_events(hand_over));
    }
}

/// Work on three streams, which may be one and the same, and the bits of its result.
type HandOver = fn(Layer, [Stream; 3]) -> Result<Vec<bf16>>;

fn agrees_with_one_stream(target: &Target, hand_over: HandOver) -> Outcome {
    let bits = |streams: [Stream; 3]| -> Result<Vec<u16>> {
        Ok(hand_over(Layer::new(target)?, streams)?.into_iter().map(bf16::to_bits).collect())
    };
    let stream = target.stream()?;
    let on_one_stream = bits([stream.clone(), stream.clone(), stream])?;
    same("the result", &bits([target.stream()?, target.stream()?, target.stream()?])?, &on_one_stream)
}

fn races_without_events(hand_over: HandOver) -> Outcome {
    let target = Target::simulated(SimulatedCard::Sm90, Arch::Sm90a)?;
    let layer = Layer::new(&target)?;
    testing::ignore_events(&target.device)?;
    let Err(error) = hand_over(layer, [target.stream()?, target.stream()?, target.stream()?]) else {
        bail!("the simulator found no race");
    };
    let found = error.downcast_ref().and_then(testing::simulator_error);
    let is_race = matches!(found, Some(ferrofuse_sim::Error::Fault(report)) if report.fault == Fault::Race);
    ensure!(is_race && error.to_string().contains("stream"), "expected a race between streams, not {error}");
    Ok(())
}

/// A square MLP layer from `x` to `y`, all uploaded. On a GPU it is slow enough for a later call to overtake it.
struct Layer {
    x: Buffer<bf16>,
    weights: Buffer<bf16>,
    y: Buffer<bf16>,
}

impl Layer {
    fn new(target: &Target) -> Result<Self> {
        let (stream, (m, k)) = (target.stream()?, target.scaled((4096, 1024), (4, 32)));
        Ok(Self {
            x: Buffer::from_slice(&stream, &normals(0, m * k, 1.0), &[m, k])?,
            weights: Buffer::from_slice(
                &stream,
                &normals(1, 2 * k * k, 1.0 / (k as f32).sqrt()),
                &[2, k, k],
            )?,
            y: Buffer::from_slice(&stream, &vec![bf16::NAN; m * k], &[m, k])?,
        })
    }

    fn run(&mut self, stream: &Stream) -> ferrofuse::Result<()> {
        multiply(stream, self.x.view(), &self.weights, self.y.view_mut())
    }
}

fn multiply(
    stream: &Stream,
    x: View<'_, bf16>,
    weights: &Buffer<bf16>,
    y: ViewMut<'_, bf16>,
) -> ferrofuse::Result<()> {
    DualGemm::new(x, weights.view().index(0, 0)?, weights.view().index(0, 1)?, y).run(stream)
}

fn normals(seed: u64, count: usize, spread: f32) -> Vec<bf16> {
    Random::new(seed).normals(count).into_iter().map(|x| bf16::from_f32(x * spread)).collect()
}

/// The calls go round the streams with no waiting, and each buffer is overwritten or dropped as soon as the borrow
/// on it ends.
fn layers_on_three_streams(mut layer: Layer, streams: [Stream; 3]) -> Result<Vec<bf16>> {
    for call in [0, 2, 4] {
        layer.run(&streams[call % 3])?;
        layer.x.view_mut().fill(&streams[(call + 1) % 3], bf16::NAN)?;
        std::mem::swap(&mut layer.x, &mut layer.y);
    }
    drop((layer.y, layer.weights));
    Ok(layer.x.to_vec(&streams[0])?)
}

fn read_after_write(mut layer: Layer, [first, second, _]: [Stream; 3]) -> Result<Vec<bf16>> {
    layer.run(&first)?;
    multiply(&second, layer.y.view(), &layer.weights, layer.x.view_mut())?;
    Ok(layer.x.to_vec(&second)?)
}

fn write_after_read(mut layer: Layer, [first, second, _]: [Stream; 3]) -> Result<Vec<bf16>> {
    layer.run(&first)?;
    layer.weights.view_mut().fill(&second, bf16::NAN)?;
    Ok(layer.y.to_vec(&first)?)
}

fn write_after_write(mut layer: Layer, [first, second, _]: [Stream; 3]) -> Result<Vec<bf16>> {
    layer.run(&first)?;
    layer.y.view_mut().copy_from(&second, &layer.x)?;
    Ok(layer.y.to_vec(&second)?)
}

/// The graph's work belongs to the stream that replays it, and not to the one that it was captured on.
fn replay_on_another_stream(mut layer: Layer, [captured, replaying, _]: [Stream; 3]) -> Result<Vec<bf16>> {
    DualGemm::warm_up(captured.device(), DType::Bf16, DType::Bf16)?;
    // SAFETY: the streams and the buffers are this thread's alone, and there are no raw views.
    unsafe { captured.capture(|| layer.run(&captured))?.replay(&replaying) }?;
    Ok(layer.y.to_vec(&captured)?)
}

fn read_after_stream_is_gone(mut layer: Layer, [first, second, _]: [Stream; 3]) -> Result<Vec<bf16>> {
    layer.run(&first)?;
    drop(first);
    Ok(layer.y.to_vec(&second)?)
}

fn drop_under_a_read(mut layer: Layer, [stream, ..]: [Stream; 3]) -> Result<Vec<bf16>> {
    layer.run(&stream)?;
    drop(layer.weights);
    Ok(layer.y.to_vec(&stream)?)
}

/// The library knows nothing of the memory behind a raw view, so the caller orders it.
fn raw_views_with_an_event(layer: Layer, [first, second, _]: [Stream; 3]) -> Result<Vec<bf16>> {
    let (address, shape) = (layer.y.view().address(), layer.y.shape());
    // SAFETY: the view is all of `y`, which nothing else uses, and which outlives the copy that follows the event.
    let raw = || unsafe { ViewMut::<bf16>::from_raw(address, shape, &[shape[1], 1]) };
    multiply(&first, layer.x.view(), &layer.weights, raw()?)?;
    second.wait(&first.record()?)?;
    Ok(raw()?.as_view().to_vec(&second)?)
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
