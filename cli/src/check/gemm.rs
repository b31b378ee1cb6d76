//! The GEMMs of `check`. They are ragged in every size, and small enough to simulate.

use ferrofuse::reference::nvfp4::scales_to_blocked;
use ferrofuse::{ScaleLayout, bf16, f16};
use ferrofuse_model::checkpoint::{Fp8Scaling, Int4Packing};

use super::cases::{Case, list, normal};
use super::formats;
use crate::failure::Result;
use crate::job::{ActivationName, DualGemm, FloatName, Gemm, Half, Input, Job, Linear, Operand, Tensor};
use crate::random::Random;

/// How an operand is stored.
#[derive(Clone, Copy)]
pub enum Format {
    Dense,
    Nvfp4(ScaleLayout),
    Fp8(Fp8Scaling),
    Mxfp4,
    /// With zero points, unless the packing is compressed-tensors'.
    Int4(Int4Packing),
}

/// The formats of A and of the weights, their shapes without K, K, and any group offsets.
pub struct Shapes<'a>(pub [Format; 2], pub &'a [usize], pub &'a [usize], pub usize, pub &'a [i32]);

impl Shapes<'_> {
    /// A and the form, and `N` tensors of weights that keep the products near 1.
    fn draw<T: Half, const N: usize>(&self) -> Result<(Gemm, [Operand; N])> {
        let &Self([a_format, format], a_rows, rows, k, offsets) = self;
        let random = &mut Random::new(k as u64);
        let a = operand::<T>(random, a_format, a_rows, k, 1.0)?;
        let mut weights = std::array::from_fn(|_| Operand::default());
        for weights in &mut weights {
            *weights = operand::<T>(random, format, rows, k, (k as f32).sqrt().recip())?;
        }
        Ok((
            Gemm { a, group_offsets: (!offsets.is_empty()).then(|| list(offsets)), ..Gemm::default() },
            weights,
        ))
    }
}

fn operand<T: Half>(
    random: &mut Random,
    format: Format,
    rows: &[usize],
    k: usize,
    size: f32,
) -> Result<Operand> {
    let shape = |per_byte: usize| [rows, &[k / per_byte]].concat();
    let layout = match format {
        Format::Dense => return Ok(Input::from(normal::<T>(random, &shape(1), size)).into()),
        Format::Fp8(scaling) => return Ok(formats::fp8(random, shape(1), scaling, size)),
        Format::Mxfp4 => return Ok(formats::mxfp4(random, shape(1), size)),
        Format::Int4(packing) => return Ok(formats::int4::<T>(random, shape(1), packing, size)),
        Format::Nvfp4(layout) => layout,
    };
    let codes = Tensor::from_fn(&shape(2), || random.codes());
    let mut scales = Tensor::from_fn(&shape(16), || random.scale());
    if layout == ScaleLayout::Blocked {
        scales = Tensor::list(scales_to_blocked(&scales.data, [1, rows.iter().product(), k], 0x7F)?);
    }
    let global_scale = list(&[size * (0.1 * random.normal()).exp()]);
    Ok(Operand::nvfp4(codes.into(), scales.into(), layout, global_scale))
}

/// A bias or a residual.
pub fn addend(shape: &[usize], seed: u64) -> Option<Input> {
    let mut random = Random::new(seed);
    Some(Tensor::from_fn(shape, || random.normal()).into())
}

pub fn dual<T: Half>(shapes: Shapes<'_>, options: DualGemm) -> Result<Box<dyn Job>> {
    let (gemm, [gate, up]) = shapes.draw::<T, 2>()?;
    let gemm = Gemm { batch_invariant: options.gemm.batch_invariant, repack: options.gemm.repack, ..gemm };
    Ok(Box::new(DualGemm { gemm, b1: Some(gate), b2: Some(up), ..options }))
}

pub fn gate_up<T: Half>(shapes: Shapes<'_>, options: DualGemm) -> Result<Box<dyn Job>> {
    let (gemm, [both]) = shapes.draw::<T, 1>()?;
    Ok(Box::new(DualGemm { gemm, gate_up: Some(both), ..options }))
}

pub fn linear<T: Half>(shapes: Shapes<'_>, options: Linear) -> Result<Box<dyn Job>> {
    let (gemm, [b]) = shapes.draw::<T, 1>()?;
    Ok(Box::new(Linear { gemm: Gemm { repack: options.gemm.repack, ..gemm }, b, ..options }))
}

const DENSE: [Format; 2] = [Format::Dense; 2];
const NVFP4_WEIGHTS: [Format; 2] = [Format::Dense, Format::Nvfp4(ScaleLayout::Rows)];
pub const BLOCKED: [Format; 2] = [Format::Nvfp4(ScaleLayout::Blocked); 2];

const FP8_BLOCKS: [Format; 2] = [Format::Dense, Format::Fp8(Fp8Scaling::Block)];
const FP8_ROWS: [Format; 2] = [Format::Dense, Format::Fp8(Fp8Scaling::Row)];
const FP8_BOTH: [Format; 2] = [Format::Fp8(Fp8Scaling::RowBlock), Format::Fp8(Fp8Scaling::Block)];
const MXFP4: [Format; 2] = [Format::Dense, Format::Mxfp4];

fn int4(packing: Int4Packing) -> [Format; 2] {
    [Format::Dense, Format::Int4(packing)]
}

fn repacking() -> Gemm {
    Gemm { repack: true, ..Gemm::default() }
}

pub fn dual_gemms() -> Result<Vec<Case>> {
    let silu = DualGemm::default;
    let gelu = || DualGemm { activation: ActivationName::GeluTanh, ..silu() };
    let gpt_oss = |weight_rows: &[usize]| DualGemm {
        activation: ActivationName::GptOss,
        limit: Some(1.5),
        interleaved: true,
        gate_up_bias: addend(weight_rows, 1),
        ..silu()
    };
    let biased = DualGemm { limit: Some(1.0), bias1: addend(&[72], 1), bias2: addend(&[72], 2), ..silu() };
    let invariant = DualGemm { gemm: Gemm { batch_invariant: true, ..Gemm::default() }, ..silu() };
    let offsets = [0, 140, 140, 141, 180];
    Ok(vec![
        ("dual GEMM, f16", dual::<f16>(Shapes(DENSE, &[200], &[264], 328, &[]), silu())?),
        ("dual GEMM, bf16, batched", dual::<bf16>(Shapes(DENSE, &[2, 130], &[2, 136], 192, &[]), silu())?),
        ("dual GEMM, bf16, 3 rows", dual::<bf16>(Shapes(DENSE, &[3], &[200], 2048, &[]), silu())?),
        ("dual GEMM, f16, unaligned rows", dual::<f16>(Shapes(DENSE, &[70], &[75], 101, &[]), silu())?),
        ("dual GEMM, bf16, grouped", dual::<bf16>(Shapes(DENSE, &[180], &[4, 72], 128, &offsets), silu())?),
        (
            "dual GEMM, bf16 x NVFP4, 5 rows",
            dual::<bf16>(Shapes(NVFP4_WEIGHTS, &[5], &[200], 1024, &[]), silu())?,
        ),
        ("dual GEMM, f16 x NVFP4", dual::<f16>(Shapes(NVFP4_WEIGHTS, &[150], &[136], 272, &[]), silu())?),
        (
            "dual GEMM, bf16 x NVFP4, grouped",
            dual::<bf16>(Shapes(NVFP4_WEIGHTS, &[40], &[3, 72], 256, &[0, 31, 31, 40]), silu())?,
        ),
        (
            "dual GEMM, NVFP4 x NVFP4, blocked scales",
            dual::<f16>(Shapes(BLOCKED, &[136], &[200], 512, &[]), silu())?,
        ),
        ("dual GEMM, bf16, GELU, halves", gate_up::<bf16>(Shapes(DENSE, &[90], &[208], 136, &[]), gelu())?),
        ("dual GEMM, f16, limit, biases", dual::<f16>(Shapes(DENSE, &[3], &[72], 1024, &[]), biased)?),
        (
            "dual GEMM, bf16, gpt-oss, interleaved, grouped",
            gate_up::<bf16>(Shapes(DENSE, &[180], &[4, 144], 128, &offsets), gpt_oss(&[4, 144]))?,
        ),
        (
            "dual GEMM, bf16 x NVFP4, gpt-oss, interleaved",
            gate_up::<bf16>(Shapes(NVFP4_WEIGHTS, &[20], &[150], 272, &[]), gpt_oss(&[150]))?,
        ),
        ("dual GEMM, bf16, batch-invariant", dual::<bf16>(Shapes(DENSE, &[9], &[136], 520, &[]), invariant)?),
        (
            "dual GEMM, bf16 x FP8, blocks, 4 rows",
            dual::<bf16>(Shapes(FP8_BLOCKS, &[4], &[136], 512, &[]), silu())?,
        ),
        ("dual GEMM, FP8 x FP8, blocks", dual::<bf16>(Shapes(FP8_BOTH, &[70], &[136], 272, &[]), silu())?),
        (
            "dual GEMM, bf16 x MXFP4, gpt-oss, interleaved, grouped",
            gate_up::<bf16>(Shapes(MXFP4, &[40], &[3, 144], 288, &[0, 31, 31, 40]), gpt_oss(&[3, 144]))?,
        ),
        (
            "dual GEMM, f16 x INT4, AWQ",
            dual::<f16>(Shapes(int4(Int4Packing::Awq), &[40], &[72], 320, &[]), silu())?,
        ),
        (
            "dual GEMM, bf16 x NVFP4, repacked, 5 rows",
            dual::<bf16>(
                Shapes(NVFP4_WEIGHTS, &[5], &[72], 512, &[]),
                DualGemm { gemm: repacking(), ..silu() },
            )?,
        ),
    ])
}

pub fn linears() -> Result<Vec<Case>> {
    let logits = Linear { out_dtype: Some(FloatName::F32), ..Linear::default() };
    let added = |bias: &[usize], residual: &[usize]| Linear {
        bias: addend(bias, 1),
        residual: addend(residual, 2),
        ..Linear::default()
    };
    Ok(vec![
        (
            "linear, bf16, bias, residual",
            linear::<bf16>(Shapes(DENSE, &[150], &[264], 200, &[]), added(&[264], &[150, 264]))?,
        ),
        ("linear, f16, 12 rows, f32 output", linear::<f16>(Shapes(DENSE, &[12], &[333], 1024, &[]), logits)?),
        (
            "linear, bf16, batched",
            linear::<bf16>(Shapes(DENSE, &[2, 70], &[2, 136], 72, &[]), Linear::default())?,
        ),
        (
            "linear, bf16 x NVFP4, grouped, bias, residual",
            linear::<bf16>(
                Shapes(NVFP4_WEIGHTS, &[40], &[3, 75], 256, &[0, 31, 31, 40]),
                added(&[3, 75], &[40, 75]),
            )?,
        ),
        (
            "linear, NVFP4 x NVFP4, blocked scales",
            linear::<f16>(Shapes(BLOCKED, &[72], &[200], 272, &[]), Linear::default())?,
        ),
        (
            "linear, f16 x FP8, a scale for each row",
            linear::<f16>(Shapes(FP8_ROWS, &[50], &[75], 201, &[]), Linear::default())?,
        ),
        (
            "linear, bf16 x INT4, compressed-tensors",
            linear::<bf16>(
                Shapes(int4(Int4Packing::CompressedTensors), &[20], &[75], 320, &[]),
                Linear::default(),
            )?,
        ),
        (
            "linear, f16 x INT4, GPTQ, repacked, 2 rows",
            linear::<f16>(
                Shapes(int4(Int4Packing::Gptq), &[2], &[136], 512, &[]),
                Linear { gemm: repacking(), ..Linear::default() },
            )?,
        ),
    ])
}
