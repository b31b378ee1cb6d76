//! Each format of weights against candle's layer on the values that it stands for.

use anyhow::{Context, Result};
use candle_core::DType::{BF16, F8E4M3, F32};
use candle_core::{Device, Module, Tensor, WithDType};
use ferrofuse_candle::{Experts, GatedLinear, Linear, RouterScores, Weights};

use crate::layers::{gated, mixture, project, top_k};
use crate::{Gpu, close, wide};

const N: usize = 256;
const K: usize = 384;

/// Weights `[N, K]`, and their values.
type Stored = (Weights, Tensor);

fn upload<T: WithDType>(gpu: &Gpu, values: impl Iterator<Item = T>, shape: &[usize]) -> Result<Tensor> {
    Ok(Tensor::from_vec(values.collect(), shape, &gpu.device)?)
}

/// candle decodes FP8 on the CPU whatever the GPU is.
fn decoded(codes: &Tensor) -> Result<Tensor> {
    Ok(codes.to_device(&Device::Cpu)?.to_dtype(F32)?.to_device(codes.device())?)
}

/// A matrix of scales, with each repeated over its block of `[rows, columns]`.
fn spread(scales: &Tensor, [rows, columns]: [usize; 2]) -> Result<Tensor> {
    let (down, across) = scales.dims2()?;
    let blocks = wide(scales)?.reshape((down, 1, across, 1))?.broadcast_as((down, rows, across, columns))?;
    Ok(blocks.reshape((down * rows, across * columns))?)
}

fn fp8(gpu: &Gpu, block: [usize; 2], new: fn(Tensor, Tensor) -> Weights) -> Result<Stored> {
    let codes = gpu.random((N, K), 16.0, F8E4M3)?;
    let scales = gpu.between((N / block[0], K / block[1]), 0.002, 0.02, F32)?;
    let values = (decoded(&codes)? * spread(&scales, block)?)?;
    Ok((new(codes, scales), values))
}

/// Random e2m1 codes, two to a byte, and their values.
fn e2m1(gpu: &Gpu, rows: usize, columns: usize) -> Result<(Tensor, Tensor)> {
    let codes = Vec::from_iter((0..rows * columns).map(|_| gpu.below(16) as u8));
    let magnitudes = [0f32, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
    let value = |&code: &u8| magnitudes[usize::from(code % 8)] * if code < 8 { 1.0 } else { -1.0 };
    let bytes = upload(gpu, codes.chunks(2).map(|pair| pair[0] | pair[1] << 4), &[rows, columns / 2])?;
    Ok((bytes, upload(gpu, codes.iter().map(value), &[rows, columns])?))
}

fn nvfp4(gpu: &Gpu) -> Result<Stored> {
    let ((codes, values), scales) = (e2m1(gpu, N, K)?, gpu.between((N, K / 16), 0.5, 4.0, F8E4M3)?);
    let values = ((values * spread(&decoded(&scales)?, [1, 16])?)? * 0.01)?;
    Ok((Weights::nvfp4(codes, scales, Tensor::new(0.01f32, &gpu.device)?), values))
}

/// `shape` is `[.., rows, columns]`.
fn mxfp4(gpu: &Gpu, shape: &[usize]) -> Result<Stored> {
    let (&columns, leading) = shape.split_last().context("a matrix")?;
    let (rows, blocks) = (leading.iter().product(), columns / 32);
    let (codes, values) = e2m1(gpu, rows, columns)?;
    let exponents = Vec::from_iter((0..rows * blocks).map(|_| 120 + gpu.below(4) as u8));
    let scales =
        upload(gpu, exponents.iter().map(|&byte| 2f32.powi(i32::from(byte) - 127)), &[rows, blocks])?;
    let exponents = upload(gpu, exponents.into_iter(), &[leading, &[blocks]].concat())?;
    let weights = Weights::mxfp4(codes.reshape([leading, &[blocks, 16]].concat())?, exponents);
    Ok((weights, (values * spread(&scales, [1, 32])?)?.reshape(shape)?))
}

#[derive(Clone, Copy, PartialEq)]
enum Packing {
    Symmetric,
    WithZeroPoints,
    Awq,
    Gptq,
}

fn int4(gpu: &Gpu, packing: Packing) -> Result<Stored> {
    const GROUP: usize = 128;
    const GROUPS: usize = K / GROUP;
    const AWQ_ORDER: [usize; 8] = [0, 2, 4, 6, 1, 3, 5, 7];
    let nibbles = Vec::from_iter((0..N * K).map(|_| gpu.below(16)));
    let zero = |_| if packing == Packing::Symmetric { 8 } else { 1 + gpu.below(15) };
    let zeros = Vec::from_iter((0..N * GROUPS).map(zero));
    let (q, z) =
        (|n: usize, k: usize| nibbles[n * K + k], |n: usize, group: usize| zeros[n * GROUPS + group]);
    let scales = gpu.between((N, GROUPS), 0.005, 0.02, BF16)?;
    let centred = (0..N * K).map(|i| nibbles[i] as f32 - zeros[i / GROUP] as f32);
    let values = (upload(gpu, centred, &[N, K])? * spread(&scales, [1, GROUP])?)?.to_dtype(BF16)?;

    // A matrix of words, from nibble `i` of the word in each row and column.
    let words = |[rows, columns]: [usize; 2], nibble: &dyn Fn(usize, usize, usize) -> u32| {
        let word =
            |at| (0..8).fold(0, |word, i| word | nibble(at / columns, at % columns, i) << (4 * i)) as i32;
        upload(gpu, (0..rows * columns).map(word), &[rows, columns])
    };
    let by_rows = || words([N, K / 8], &|n, word, i| q(n, 8 * word + i));
    let weights = match packing {
        Packing::Symmetric => Weights::int4(by_rows()?, scales, None),
        Packing::WithZeroPoints => {
            let zeros = words([N / 8, GROUPS], &|word, group, i| z(8 * word + i, group))?;
            Weights::int4(by_rows()?, scales, Some(zeros))
        }
        Packing::Awq => Weights::awq(
            words([K, N / 8], &|k, word, i| q(8 * word + AWQ_ORDER[i], k))?,
            words([GROUPS, N / 8], &|group, word, i| z(8 * word + AWQ_ORDER[i], group))?,
            scales.t()?.contiguous()?,
        ),
        Packing::Gptq => Weights::gptq(
            words([K / 8, N], &|word, n, i| q(n, 8 * word + i))?,
            words([GROUPS, N / 8], &|group, word, i| z(8 * word + i, group) - 1)?,
            scales.t()?.contiguous()?,
        ),
    };
    Ok((weights, values))
}

/// Both layers, for decode and for a prompt, with the weights as stored and, if they have 4 bits, repacked.
fn check(has_4_bits: bool, make: impl Fn(&Gpu) -> Result<Stored>) -> Result<()> {
    let gpu = Gpu::new()?;
    let ((gate, gate_values), (up, up_values)) = (make(&gpu)?, make(&gpu)?);
    assert_eq!(gate.repack().is_ok(), has_4_bits);
    let repacked = if has_4_bits { Some([gate.repack()?, up.repack()?]) } else { None };
    for weights in [Some([gate, up]), repacked].into_iter().flatten() {
        let [gate, up] = weights.map(|weights| Linear::new(weights, None));
        for tokens in [2, 70] {
            let x = &gpu.random((tokens, K), 1.0, BF16)?;
            close("linear", &gate.forward(x)?, &project(x, &gate_values, None)?)?;
            let actual = GatedLinear::new(gate.clone(), up.clone()).forward(x)?;
            close("gated", &actual, &gated(x, &gate_values, &up_values)?)?;
        }
    }
    Ok(())
}

macro_rules! tests {
    ($($name:ident: $has_4_bits:literal, $make:expr;)*) => {$(
        #[test]
        fn $name() -> Result<()> {
            check($has_4_bits, $make)
        }
    )*};
}

tests! {
    in_fp8_per_tensor: false, |gpu| fp8(gpu, [N, K], Weights::fp8_per_tensor);
    in_fp8_per_row: false, |gpu| fp8(gpu, [1, K], Weights::fp8_per_row);
    in_fp8_per_block: false, |gpu| fp8(gpu, [128, 128], Weights::fp8_per_block);
    in_nvfp4: true, nvfp4;
    in_mxfp4: true, |gpu| mxfp4(gpu, &[N, K]);
    in_int4: true, |gpu| int4(gpu, Packing::Symmetric);
    in_int4_with_zero_points: true, |gpu| int4(gpu, Packing::WithZeroPoints);
    in_awq: true, |gpu| int4(gpu, Packing::Awq);
    in_gptq: true, |gpu| int4(gpu, Packing::Gptq);
}

#[test]
fn experts_in_mxfp4() -> Result<()> {
    let gpu = Gpu::new()?;
    let (gate, up, down) = (mxfp4(&gpu, &[4, N, K])?, mxfp4(&gpu, &[4, N, K])?, mxfp4(&gpu, &[4, K, N])?);
    let layer = |stored: &Stored| anyhow::Ok(Linear::new(stored.0.repack()?, None));
    let block = Experts::new(GatedLinear::new(layer(&gate)?, layer(&up)?), layer(&down)?);
    let (x, logits) = (&gpu.random((9, K), 1.0, BF16)?, &gpu.random((9, 4), 1.0, F32)?);
    let expected = mixture(x, &top_k(logits, 2)?[2], [&gate.1, &up.1, &down.1], None)?;
    close("experts", &block.forward_top_k(x, logits, 2, RouterScores::Softmax)?, &expected)
}
