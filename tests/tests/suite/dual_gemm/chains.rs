//! Calls that overlap on one stream give the bits that they give one after another.
//!
//! A kernel may fetch its weights before the one ahead of it has ended. So each chain has calls whose inputs of
//! every kind were just written, or are about to be overwritten.

use anyhow::{Result, ensure};
use ferrofuse::{Buffer, DualGemm, Linear, NormWeights, Nvfp4, Quantize, Stream, bf16};
use ferrofuse_tests::{Outcome, Random, Suite, Target, check_all, register, same};

pub fn register(suite: &mut Suite) {
    register!(suite.each_path:
        mlp_layers, weights_just_written, weights_about_to_be_overwritten, vectors_just_written,
        weights_just_quantised);
}

/// The tensors of a chain. All are `width` wide.
struct Tensors {
    /// Two of `[M, width]`.
    rows: [Buffer<bf16>; 2],
    /// Three of `[width, width]`.
    weights: [Buffer<bf16>; 3],
    /// `[1, width]`.
    vector: Buffer<bf16>,
    /// The codes and scales of an NVFP4 `[width, width]`, and its global scale.
    nvfp4: (Buffer<u8>, Buffer<u8>, Buffer<f32>),
    workspace: Buffer<u8>,
}

impl Tensors {
    fn new(stream: &Stream, m: usize, width: usize, workspace: usize) -> Result<Self> {
        let mut random = Random::new(1);
        let mut normal = |rows: usize, spread: f32| {
            let data: Vec<bf16> =
                random.normals(rows * width).iter().map(|x| bf16::from_f32(x * spread)).collect();
            Buffer::from_slice(stream, &data, &[rows, width])
        };
        let spread = (width as f32).sqrt().recip();
        let bytes = |per_byte: usize| Buffer::zeros(stream, &[width, width / per_byte]);
        Ok(Self {
            rows: [normal(m, 1.0)?, normal(m, 1.0)?],
            weights: [normal(width, spread)?, normal(width, spread)?, normal(width, spread)?],
            vector: normal(1, 1.0)?,
            nvfp4: (bytes(2)?, bytes(16)?, Buffer::zeros(stream, &[1])?),
            workspace: Buffer::uninit(stream.device(), &[workspace])?,
        })
    }

    fn bits(&self, stream: &Stream) -> Result<Vec<u16>> {
        let mut all = Vec::new();
        for buffer in self.rows.iter().chain(&self.weights).chain([&self.vector]) {
            all.extend(buffer.to_vec(stream)?);
        }
        ensure!(all.iter().all(|x| x.is_finite()), "the chain overflowed, which would hide a difference");
        Ok(all.into_iter().map(bf16::to_bits).collect())
    }
}

/// Runs `link` a few times over, for several row counts: without overlap, with it, and with it in a graph. All
/// its calls share one workspace.
fn overlap_changes_nothing(
    target: &Target,
    link: fn(&Stream, &mut Tensors) -> ferrofuse::Result<()>,
) -> Outcome {
    let (width, links, workspace) = target.scaled((1024, 6, 64 << 20), (64, 2, 1 << 20));
    // The first run loads the kernels that this chain needs, which a capture may not do.
    check_all(target.scaled(&[1, 16, 40, 300, 2000][..], &[1, 40]), |&m| {
        let run = |overlapping: bool, in_graph: bool| -> Result<Vec<u16>> {
            let stream = target.stream()?;
            stream.set_overlapping(overlapping);
            let mut tensors = Tensors::new(&stream, m, width, workspace)?;
            let mut chain = || (0..links).try_for_each(|_| link(&stream, &mut tensors));
            if in_graph {
                // SAFETY: the stream and the buffers are this thread's alone, and there are no raw views.
                unsafe { stream.capture(chain)?.replay(&stream) }?;
            } else {
                chain()?;
            }
            tensors.bits(&stream)
        };
        let in_order = run(false, false)?;
        (0..target.scaled(3, 1)).try_for_each(|_| {
            same(&format!("M {m}, overlapping"), &run(true, false)?, &in_order)?;
            same(&format!("M {m}, overlapping in a graph"), &run(true, true)?, &in_order)
        })
    })
}

fn mlp_layers(target: &Target) -> Outcome {
    overlap_changes_nothing(
        target,
        |stream, Tensors { rows: [x, hidden], weights, vector, workspace, .. }| {
            let ([gate, up, down], norm) = (&*weights, NormWeights::new(vector.view().index(0, 0)?, 1e-5));
            DualGemm::new(&*x, gate, up, &mut *hidden).rms_norm(norm).run_with(stream, &mut *workspace)?;
            Linear::new(&*hidden, down, x).accumulate(true).run_with(stream, workspace)
        },
    )
}

/// Each product of weights becomes the weights of the next call, and of the one after that.
fn weights_just_written(target: &Target) -> Outcome {
    overlap_changes_nothing(target, |stream, Tensors { rows: [x, y], weights: [u, v, w], workspace, .. }| {
        Linear::new(&*u, &*v, &mut *w).run_with(stream, &mut *workspace)?;
        Linear::new(&*x, &*w, &mut *y).run_with(stream, &mut *workspace)?;
        Linear::new(&*y, &*w, &mut *x).alpha(0.5).run_with(stream, &mut *workspace)?;
        Linear::new(&*v, &*u, &mut *w).run_with(stream, &mut *workspace)?;
        DualGemm::new(&*x, &*u, &*w, &mut *y).limit(4.0).run_with(stream, &mut *workspace)?;
        Linear::new(&*y, &*v, x).accumulate(true).run_with(stream, workspace)
    })
}

fn weights_about_to_be_overwritten(target: &Target) -> Outcome {
    overlap_changes_nothing(target, |stream, Tensors { rows: [x, y], weights: [u, v, w], workspace, .. }| {
        Linear::new(&*x, &*w, &mut *y).accumulate(true).run_with(stream, &mut *workspace)?;
        // One row, so that this call is quick to reach its stores.
        let (a, c) = (u.view().slice(0, ..1)?, w.view_mut().slice(0, ..1)?);
        Linear::new(a, &*v, c).accumulate(true).run_with(stream, workspace)
    })
}

/// A bias, a norm's weight and a residual are inputs that a kernel might be tempted to fetch early.
fn vectors_just_written(target: &Target) -> Outcome {
    overlap_changes_nothing(
        target,
        |stream, Tensors { rows: [x, y], weights: [u, v, w], vector, workspace, .. }| {
            Linear::new(x.view().slice(0, ..1)?, &*u, &mut *vector).run_with(stream, &mut *workspace)?;
            let written = vector.view().index(0, 0)?;
            let call = DualGemm::new(&*x, &*v, &*w, &mut *y).rms_norm(NormWeights::new(written, 1e-5));
            call.up_bias(written).limit(2.0).run_with(stream, &mut *workspace)?;
            Linear::new(&*y, &*u, x).residual(&*y).alpha(0.5).run_with(stream, workspace)
        },
    )
}

fn weights_just_quantised(target: &Target) -> Outcome {
    overlap_changes_nothing(target, |stream, Tensors { rows: [x, y], weights, nvfp4, workspace, .. }| {
        let (codes, scales, global) = nvfp4;
        for source in &weights[..2] {
            Quantize::new(source, &mut *codes, &mut *scales, &mut *global)
                .run_with(stream, &mut *workspace)?;
            let quantised = Nvfp4::new(&*codes, &*scales).multiplied_by(&*global);
            Linear::new(&*x, quantised, &mut *y).accumulate(true).run_with(stream, &mut *workspace)?;
        }
        Ok(())
    })
}
