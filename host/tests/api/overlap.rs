//! Calls that overlap give the bits of calls that do not. On the simulator, a race between them is an error too.

use ferrofuse::{
    Arch, Attention, Buffer, Dequantize, Device, DualGemm, Linear, Merge, NormWeights, Nvfp4, Quantize,
    RmsNorm, Stream, bf16,
};

use crate::draw::Draw;
use crate::{Result, on_each_device};

const HEAD_DIM: usize = 64;

/// Calls in which each reads what the one before it wrote, as activations or as weights, or overwrites what that
/// one read. All share the stream's workspace.
struct Chain {
    x: Buffer<bf16>,
    hidden: [Buffer<bf16>; 2],
    weights: [Buffer<bf16>; 2],
    codes: Buffer<u8>,
    scales: Buffer<u8>,
    global_scale: Buffer<f32>,
    partial_results: [(Buffer<bf16>, Buffer<f32>); 2],
    lens: Buffer<i32>,
}

impl Chain {
    fn new(stream: &Stream, rows: usize, seed: u64) -> ferrofuse::Result<Self> {
        let (width, mut draw) = (if stream.device().is_simulator() { 64 } else { 2048 }, Draw(seed));
        let mut tensor = |rows: usize, spread: f32| {
            let values =
                (0..rows * width).map(|_| bf16::from_f32((draw.below(201) as f32 / 100.0 - 1.0) * spread));
            Buffer::from_slice(stream, &Vec::from_iter(values), &[rows, width])
        };
        let (spread, heads) = (2.0 / (width as f32).sqrt(), width / HEAD_DIM);
        let partial_result = || {
            let out = Buffer::zeros(stream, &[1, rows, heads, HEAD_DIM])?;
            Buffer::zeros(stream, &[1, heads, rows]).map(|lse| (out, lse))
        };
        Ok(Self {
            x: tensor(rows, 2.0)?,
            hidden: [tensor(rows, 1.0)?, tensor(rows, 1.0)?],
            weights: [tensor(width, spread)?, tensor(width, spread)?],
            codes: Buffer::zeros(stream, &[width, width / 2])?,
            scales: Buffer::zeros(stream, &[width, width / 16])?,
            global_scale: Buffer::zeros(stream, &[1])?,
            partial_results: [partial_result()?, partial_result()?],
            lens: Buffer::from_slice(stream, &[rows as i32], &[1])?,
        })
    }

    /// Queues the chain. Its dense GEMMs go to `gemms`, and all else to `stream`.
    fn run(&mut self, stream: &Stream, gemms: &Stream) -> Result {
        let Self { x, hidden: [y, z], weights: [weights, expanded], codes, scales, global_scale, .. } = self;
        let [(first, first_lse), (second, second_lse)] = &mut self.partial_results;

        Quantize::new(&*weights, &mut *codes, &mut *scales, &mut *global_scale).run(stream)?;
        let packed = Nvfp4::new(&*codes, &*scales).multiplied_by(&*global_scale);
        DualGemm::new(&*x, packed, packed, &mut *y).run(stream)?;
        Dequantize::new(packed, &mut *expanded).run(stream)?;
        DualGemm::new(&*y, &*expanded, &*expanded, &mut *z).run(gemms)?;
        DualGemm::new(&*z, &*weights, &*weights, &mut *y).run(gemms)?;

        let norm = NormWeights::new(expanded.view().index(0, 0)?, 1e-5).offset(1.0);
        Linear::new(&*y, &*weights, &mut *z).rms_norm(norm).accumulate(true).run(gemms)?;
        RmsNorm::new(&*z, norm, &mut *y).run(stream)?;

        let shape = first.shape().to_vec();
        let (q, kv) = (y.view().reshape(&shape)?, x.view().reshape(&shape)?);
        Attention::new(q, kv, kv, &mut *first).lse(&mut *first_lse).causal(true).splits(9).run(stream)?;
        let listed = Attention::new(&*first, q, q, &mut *second).kv_lens(&self.lens).batch_invariant(true);
        listed.lse(&mut *second_lse).run(stream)?;
        Merge::new((&*first, &*first_lse), (&*second, &*second_lse), x.view_mut().reshape(&shape)?)
            .run(stream)
    }

    fn bits(&self, stream: &Stream) -> ferrofuse::Result<Vec<u16>> {
        let values = [self.x.to_vec(stream)?, self.hidden[0].to_vec(stream)?].concat();
        assert!(values.iter().all(|x| x.is_finite()) && values.iter().any(|&x| x != values[0]));
        Ok(values.into_iter().map(bf16::to_bits).collect())
    }
}

/// Compares `overlapped`, which runs a chain twice on an overlapping stream, with the same on a stream without.
fn agrees(
    device: &Device,
    gemms: Arch,
    overlapped: impl Fn(&mut Chain, &Stream, &Stream) -> Result,
) -> Result {
    for rows in [1, if device.is_simulator() { 72 } else { 1000 }] {
        let bits = |overlapping: bool| {
            let stream = &device.stream()?;
            // SAFETY: `stream` outlives it, and a capture of `stream` gets no work through it.
            let twin = &unsafe { Stream::from_raw(&device.with_arch(gemms)?, stream.as_raw()) };
            let gemms = if gemms == device.arch() { stream } else { twin };
            let mut chain = Chain::new(stream, rows, 1)?;
            if overlapping {
                [stream, gemms].iter().for_each(|stream| stream.set_overlapping(true));
                overlapped(&mut chain, stream, gemms)?;
            } else {
                twice(&mut chain, stream, gemms)?;
            }
            chain.bits(stream)
        };
        assert!(bits(true)? == bits(false)?, "{rows} rows differ on {device:?}");
    }
    Ok(())
}

fn twice(chain: &mut Chain, stream: &Stream, gemms: &Stream) -> Result {
    (0..2).try_for_each(|_| chain.run(stream, gemms))
}

#[test]
fn consecutive_calls() -> Result {
    on_each_device(|device| agrees(device, device.arch(), twice))
}

#[test]
fn with_ampere_kernels_through_a_second_stream_on_the_handle() -> Result {
    on_each_device(|device| agrees(device, Arch::Sm80, twice))
}

#[test]
fn a_graph_that_is_replayed_after_a_call() -> Result {
    on_each_device(|device| {
        agrees(device, device.arch(), |chain, stream, _| {
            // SAFETY: one thread, and no raw views.
            let graph = unsafe { stream.capture(|| chain.run(stream, stream)) }?;
            chain.run(stream, stream)?;
            // SAFETY: as above.
            unsafe { graph.replay(stream) }
        })
    })
}

#[test]
fn with_another_threads_calls_in_between() -> Result {
    on_each_device(|device| {
        agrees(device, device.arch(), |chain, stream, _| {
            let mut other = Chain::new(stream, 3, 2)?;
            std::thread::scope(|scope| {
                let other = scope.spawn(|| twice(&mut other, stream, stream));
                twice(chain, stream, stream).and(other.join().unwrap())
            })
        })
    })
}
