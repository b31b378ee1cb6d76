//! Runs a layer's gate and up projections on NVFP4 weights, with the bytes as a checkpoint stores them.
//!
//! `nvfp4_checkpoint FILE.safetensors model.layers.0.mlp` reads a ModelOpt or compressed-tensors checkpoint.
//! With no arguments, it makes a small one up.

mod common;

use std::fs::File;

use ferrofuse::reference::{self, Pick, Values};
use ferrofuse::{Buffer, DualGemm, Nvfp4Buffer, Stream, bf16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

/// One projection, in the file and on the device.
struct Projection<'a> {
    on_host: Values<'a>,
    weights: Nvfp4Buffer,
    /// `[N, K/2]`.
    shape: Vec<usize>,
    /// The global scale, as a factor.
    factor: f32,
}

impl<'a> Projection<'a> {
    fn load(file: &SafeTensors<'a>, name: &str, stream: &Stream) -> common::Result<Self> {
        let tensor = |suffix: &str| file.tensor(&format!("{name}.{suffix}"));
        if let Some(suffix) = ["pre_quant_scale", "bias"].into_iter().find(|suffix| tensor(suffix).is_ok()) {
            return Err(
                format!("{name}.{suffix} changes the result, and this example does not apply it").into()
            );
        }
        let number =
            |suffix| -> common::Result<f32> { Ok(f32::from_le_bytes(tensor(suffix)?.data().try_into()?)) };
        let (values, factor) = match tensor("weight_packed") {
            Ok(values) => (values, number("weight_global_scale")?.recip()), // compressed-tensors
            Err(_) => (tensor("weight")?, number("weight_scale_2")?),       // ModelOpt
        };
        let scales = tensor("weight_scale")?;
        let upload = |tensor: &TensorView<'_>| Buffer::from_slice(stream, tensor.data(), tensor.shape());
        Ok(Self {
            on_host: Values::Nvfp4 { codes: values.data(), scales: scales.data() },
            weights: Nvfp4Buffer::new(upload(&values)?, upload(&scales)?).multiplied_by(factor),
            shape: values.shape().to_vec(),
            factor,
        })
    }
}

fn run(checkpoint: &[u8], layer: &str) -> common::Result {
    let stream = common::device()?.stream()?;
    let file = SafeTensors::deserialize(checkpoint)?;
    let gate = Projection::load(&file, &format!("{layer}.gate_proj"), &stream)?;
    let up = Projection::load(&file, &format!("{layer}.up_proj"), &stream)?;
    let [n, half_k] = gate.shape[..] else { return Err("the weights must be [N, K/2]".into()) };
    let (m, k) = (4, 2 * half_k);

    let x = common::random(1, m * k, 1.0);
    let x_gpu = Buffer::from_slice(&stream, &x, &[m, k])?;
    let mut hidden = Buffer::<bf16>::uninit(stream.device(), &[m, n])?;
    DualGemm::new(&x_gpu, &gate.weights, &up.weights, &mut hidden).run(&stream)?;

    let expected = reference::DualGemm::new(&x, gate.on_host, up.on_host, [m, n, k])
        .alphas(&[gate.factor], &[up.factor])
        .evaluate(Pick::All, Pick::All)?;
    common::check("dual GEMM on NVFP4 weights", &expected, &hidden.to_vec(&stream)?)
}

/// A checkpoint of one layer, `mlp`, under ModelOpt's names.
fn made_up_checkpoint() -> common::Result<Vec<u8>> {
    let (n, k) = (128, 256);
    let mut tensors = Vec::new();
    for (name, seed, limit) in [("mlp.gate_proj", 2, 0.1), ("mlp.up_proj", 3, 0.3)] {
        let weights = reference::nvfp4::quantize(&common::random(seed, n * k, limit), None)?;
        tensors.extend([
            (format!("{name}.weight"), Dtype::U8, vec![n, k / 2], weights.codes),
            (format!("{name}.weight_scale"), Dtype::F8_E4M3, vec![n, k / 16], weights.scales),
            (format!("{name}.weight_scale_2"), Dtype::F32, vec![], weights.global_scale.to_le_bytes().into()),
        ]);
    }
    let views = tensors
        .iter()
        .map(|(name, dtype, shape, bytes)| Ok((name, TensorView::new(*dtype, shape.clone(), bytes)?)));
    Ok(safetensors::serialize(views.collect::<common::Result<Vec<_>>>()?, None)?)
}

fn main() -> common::Result {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => run(&made_up_checkpoint()?, "mlp"),
        // SAFETY: the file must not change while this runs, as for any program that maps its input.
        [path, layer] => run(&unsafe { memmap2::Mmap::map(&File::open(path)?) }?, layer),
        _ => Err("usage: nvfp4_checkpoint [FILE.safetensors LAYER]".into()),
    }
}
