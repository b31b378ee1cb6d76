//! The linear layers and the expert block, with 16-bit weights.

use anyhow::Result;
use candle_core::DType::{BF16, F16, F32};
use candle_core::{D, Device, Module, Tensor};
use ferrofuse_candle::{Activation, Experts, GateUpLayout, GatedLinear, Linear, RouterScores};

use crate::{Gpu, close, refused, wide};

/// candle's own layer, in f32.
pub fn project(x: &Tensor, weights: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    Ok(candle_nn::Linear::new(wide(weights)?, bias.map(wide).transpose()?).forward(&wide(x)?)?)
}

pub fn gated(x: &Tensor, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    Ok((project(x, gate, None)?.silu()? * project(x, up, None)?)?)
}

pub fn layer(weights: &Tensor) -> Linear {
    Linear::new(weights.clone(), None)
}

#[test]
fn linear() -> Result<()> {
    let gpu = Gpu::new()?;
    for dtype in [F16, BF16] {
        let weights = gpu.random((300, 512), 0.1, dtype)?.narrow(0, 100, 200)?.narrow(1, 256, 256)?;
        let (bias, x) = (gpu.random(200, 1.0, dtype)?, gpu.random((3, 50, 256), 1.0, dtype)?);
        let linear = Linear::new(weights.clone(), Some(bias.clone()));
        let columns = gpu.random((256, 5), 1.0, dtype)?.t()?;
        // The first three are read where they lie, and the others are copied.
        for x in [
            x.clone(),
            x.narrow(1, 49, 1)?,
            x.narrow(0, 2, 1)?,
            x.narrow(1, 0, 7)?,
            x.transpose(0, 1)?,
            columns,
        ] {
            close("linear", &linear.forward(&x)?, &project(&x, &weights, Some(&bias))?)?;
        }
        assert_eq!(linear.forward(&x.narrow(1, 0, 0)?)?.dims(), [3, 0, 200]);
    }
    Ok(())
}

#[test]
fn gated_linear() -> Result<()> {
    let gpu = Gpu::new()?;
    let (both, biases) = (gpu.random((384, 256), 0.2, BF16)?, gpu.random(384, 1.0, F32)?);
    let half = |x: &Tensor, i: usize| x.narrow(0, 192 * i, 192);
    let (gate, up) = (&half(&both, 0)?, &half(&both, 1)?);
    let interleaved = Tensor::stack(&[gate, up], 1)?.reshape(both.shape())?;
    for tokens in [1, 130] {
        let x = &gpu.random((1, tokens, 256), 1.0, BF16)?;
        let expected = gated(x, gate, up)?;
        close("apart", &GatedLinear::new(layer(gate), layer(up)).forward(x)?, &expected)?;
        let layer = GatedLinear::from_gate_up(layer(&interleaved), GateUpLayout::Interleaved);
        close("interleaved", &layer.forward(x)?, &expected)?;

        let (gate_bias, up_bias) = (half(&biases, 0)?, half(&biases, 1)?);
        let g = project(x, gate, Some(&gate_bias))?.minimum(1.5)?;
        let expected = (g.gelu()? * project(x, up, Some(&up_bias))?.clamp(-1.5, 1.5)?)?;
        for layer in [
            GatedLinear::new(
                Linear::new(gate.clone(), Some(gate_bias)),
                Linear::new(up.clone(), Some(up_bias)),
            ),
            GatedLinear::from_gate_up(Linear::new(both.clone(), Some(biases.clone())), GateUpLayout::Halves),
        ] {
            close("with options", &layer.activation(Activation::GeluTanh).limit(1.5).forward(x)?, &expected)?;
        }
    }
    Ok(())
}

/// Every expert on every token, weighted by `shares`, `[tokens, experts]`.
pub fn mixture(
    x: &Tensor,
    shares: &Tensor,
    [gate, up, down]: [&Tensor; 3],
    bias: Option<&Tensor>,
) -> Result<Tensor> {
    let mut sum = wide(x)?.zeros_like()?;
    for e in 0..gate.dim(0)? {
        let (hidden, bias) =
            (gated(x, &gate.get(e)?, &up.get(e)?)?, bias.map(|bias| bias.get(e)).transpose()?);
        sum = (sum
            + project(&hidden, &down.get(e)?, bias.as_ref())?.broadcast_mul(&shares.narrow(1, e, 1)?)?)?;
    }
    Ok(sum)
}

/// The ids and the probabilities of each token's `k` likeliest experts, and those probabilities among zeros.
pub fn top_k(logits: &Tensor, k: usize) -> Result<[Tensor; 3]> {
    let probabilities = candle_nn::ops::softmax_last_dim(&logits.to_device(&Device::Cpu)?)?;
    let ids = probabilities.arg_sort_last_dim(false)?.narrow(1, 0, k)?.contiguous()?;
    let chosen = probabilities.gather(&ids, 1)?;
    let shares = probabilities.zeros_like()?.scatter_add(&ids, &chosen, 1)?;
    let device = logits.device();
    Ok([ids.to_device(device)?, chosen.to_device(device)?, shares.to_device(device)?])
}

#[test]
fn experts() -> Result<()> {
    let gpu = Gpu::new()?;
    let (gate_up, down) = (gpu.random((8, 256, 192), 0.2, BF16)?, gpu.random((8, 192, 128), 0.2, BF16)?);
    let (gate, up, bias) =
        (gate_up.narrow(1, 0, 128)?, gate_up.narrow(1, 128, 128)?, gpu.random((8, 192), 1.0, BF16)?);
    let apart = GatedLinear::new(layer(&gate), layer(&up));
    let together = GatedLinear::from_gate_up(layer(&gate_up), GateUpLayout::Halves);
    for (gated, tokens) in [(apart, 1), (together, 70)] {
        let block = Experts::new(gated, Linear::new(down.clone(), Some(bias.clone())));
        let (x, logits) = (&gpu.random((tokens, 192), 1.0, BF16)?, &gpu.random((tokens, 8), 1.0, F32)?);
        let expected = |shares| mixture(x, shares, [&gate, &up, &down], Some(&bias));
        let [ids, chosen, shares] = &top_k(logits, 2)?;
        close("top 2", &block.forward_top_k(x, logits, 2, RouterScores::Softmax)?, &expected(shares)?)?;
        close("given", &block.forward_routed(x, ids, chosen)?, &expected(shares)?)?;

        let shares = &shares.broadcast_div(&shares.sum_keepdim(D::Minus1)?)?;
        let actual = block.forward_top_k(
            &x.unsqueeze(0)?,
            &logits.unsqueeze(0)?,
            2,
            RouterScores::RenormalizedSoftmax,
        )?;
        close("renormalised", &actual, &expected(shares)?.unsqueeze(0)?)?;
    }
    Ok(())
}

#[test]
fn bad_input_is_an_error() -> Result<()> {
    let gpu = Gpu::new()?;
    let (x, weights) = (&gpu.random((4, 64), 1.0, BF16)?, &gpu.random((32, 64), 1.0, BF16)?);
    refused(layer(weights).forward(&wide(x)?), "`x` is f32")?;
    refused(layer(weights).forward(&x.to_device(&Device::Cpu)?), "`x` is on Cpu")?;
    refused(layer(weights).forward(&x.get(0)?.get(0)?), "scalar")?;
    refused(layer(weights).forward(&x.narrow(1, 0, 32)?), "shape")?;
    refused(layer(&weights.get(0)?).forward(x), "shape")?;
    refused(layer(&weights.to_dtype(F16)?).forward(x), "f16")?;
    refused(GatedLinear::new(layer(weights), layer(x)).forward(x), "`up`")
}
