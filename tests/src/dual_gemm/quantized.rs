//! An FP8, MXFP4 or INT4 tensor as a checkpoint stores it: its random data, its reference, and its copy on the device.

use anyhow::{Context, Result, bail};
use ferrofuse::reference::{self, Values};
use ferrofuse::{DType, Fp8, Int4, Mxfp4, Operand, Stream};

use super::{GemmCase, Int4Packing, Matrix, Scaling};
use crate::{FloatTensor, Floats, Layout, Outcome, Random, Tensor, any_float, typed, view};

/// The description of one such tensor.
#[derive(Clone, Copy, Debug)]
pub struct Quantized {
    dtype: DType,
    leading: Option<usize>,
    rows: usize,
    k: usize,
    scaling: Scaling,
    scale_type: DType,
    packing: Int4Packing,
    /// INT4's groups in a row.
    groups: usize,
    /// A's type, to which MXFP4 and INT4 weights are rounded.
    a_type: DType,
}

impl GemmCase {
    /// A, gate or up, if it has one of these formats. If gate and up are given whole, the gate is both.
    pub fn quantized(&self, index: usize) -> Option<Quantized> {
        let ((dtype, leading, rows), side, k) = (self.operand(index), index.min(1), self.sizes[2]);
        matches!(dtype, DType::Fp8 | DType::Mxfp4 | DType::Int4).then(|| Quantized {
            dtype,
            leading,
            rows: if index > 0 && self.packing.is_whole() { 2 * rows } else { rows },
            k,
            scaling: self.scheme.scalings[side],
            scale_type: self.scheme.scale_types[side],
            packing: self.scheme.int4,
            groups: self.scheme.group.map_or(1, |group| k / group),
            a_type: self.types.0,
        })
    }
}

/// The shapes of the tensors that hold it.
struct Shapes {
    values: Vec<usize>,
    scales: Vec<usize>,
    zero_points: Option<Vec<usize>>,
}

fn len(shape: &[usize]) -> usize {
    shape.iter().product()
}

impl Quantized {
    /// MXFP4's blocks are rows of bytes here.
    fn shapes(&self) -> Shapes {
        let Self { rows, k, groups, .. } = *self;
        let shape = |last: &[usize]| Vec::from_iter(self.leading.iter().chain(last).copied());
        let (values, scales, zero_points) = match (self.dtype, self.packing) {
            (DType::Fp8, _) => {
                let scales = match self.scaling {
                    Scaling::Tensor => vec![1],
                    Scaling::Matrix => vec![self.leading.unwrap_or(1)],
                    // Checkpoints have both shapes.
                    Scaling::Row => shape(&[rows, 1][..1 + rows % 2]),
                    Scaling::RowBlock => shape(&[rows, k.div_ceil(128)]),
                    Scaling::Block => shape(&[rows.div_ceil(128), k.div_ceil(128)]),
                };
                ([rows, k], scales, None)
            }
            (DType::Mxfp4, _) => ([rows, k / 2], shape(&[rows, k / 32]), None),
            (_, Int4Packing::Symmetric) => ([rows, k / 8], shape(&[rows, groups]), None),
            (_, Int4Packing::ZeroPoints) => {
                ([rows, k / 8], shape(&[rows, groups]), Some([rows.div_ceil(8), groups]))
            }
            (_, Int4Packing::Awq) => ([k, rows / 8], shape(&[groups, rows]), Some([groups, rows / 8])),
            (_, Int4Packing::Gptq) => {
                ([k / 8, rows], shape(&[groups, rows]), Some([groups, rows.div_ceil(8)]))
            }
        };
        Shapes { values: shape(&values), scales, zero_points: zero_points.map(|last| shape(&last)) }
    }

    /// Random codes and scales, whose elements have a standard deviation near `spread`.
    pub fn random(&self, spread: f32, random: &mut Random) -> Matrix {
        let Shapes { values, scales, zero_points } = self.shapes();
        // Neighbouring scales differ by up to eight times, and a few are negative.
        let mut factors = |codes_spread: f32| {
            let factor = |_| {
                spread / codes_spread
                    * (3.0 * random.unit() - 2.0).exp2()
                    * random.pick(&[1.0, 1.0, 1.0, -1.0])
            };
            Floats::new(self.scale_type, &Vec::from_iter((0..len(&scales)).map(factor))).to_f32()
        };
        match self.dtype {
            DType::Fp8 => {
                let factors = factors(100.0);
                let codes = if self.a_type == DType::Fp8 {
                    // The accuracy rule for FP8 tensor cores is meant for values as a quantiser makes them.
                    let bell =
                        Vec::from_iter(random.normals(256).iter().map(|x| reference::e4m3::code(100.0 * x)));
                    random.bytes(len(&values)).iter().map(|&byte| bell[usize::from(byte)]).collect()
                } else {
                    let not_nan = |code: &u8| if code & 0x7F == 0x7F { code ^ 0x10 } else { *code };
                    random.bytes(len(&values)).iter().map(not_nan).collect()
                };
                Matrix { factors, codes, ..Matrix::default() }
            }
            DType::Mxfp4 => {
                let largest = (128.0 + (spread / 3.0).log2()).clamp(4.0, 250.0) as u8;
                let scales = random.bytes(len(&scales)).iter().map(|byte| largest - byte % 3).collect();
                Matrix { scales, codes: random.bytes(len(&values)), ..Matrix::default() }
            }
            _ => {
                let factors = factors(5.0);
                let mut words = |count: usize| {
                    Vec::from_iter(
                        random.bytes(4 * count).as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes)),
                    )
                };
                let zero_points = words(zero_points.map_or(0, |shape| len(&shape)));
                Matrix { factors, zero_points, words: words(len(&values)), ..Matrix::default() }
            }
        }
    }

    /// `data` as the references take it.
    pub fn values<'a>(&self, data: &'a Matrix) -> Result<Values<'a>> {
        let Matrix { codes, scales, factors, words, zero_points, .. } = data;
        let (shape, dtype) = ([self.leading.unwrap_or(1), self.rows, self.k], self.a_type);
        Ok(match (self.dtype, self.packing) {
            (DType::Fp8, _) => Values::Fp8(match self.scaling {
                Scaling::Tensor | Scaling::Matrix => reference::Fp8::per_tensor(codes, factors, shape)?,
                Scaling::Row => reference::Fp8::per_row(codes, factors, shape)?,
                Scaling::RowBlock => reference::Fp8::per_row_block(codes, factors, shape)?,
                Scaling::Block => reference::Fp8::per_block(codes, factors, shape)?,
            }),
            (DType::Mxfp4, _) => reference::Mxfp4::new(codes, scales, shape, dtype)?.into(),
            (_, Int4Packing::Symmetric | Int4Packing::ZeroPoints) => {
                let zero_points = (self.packing == Int4Packing::ZeroPoints).then_some(&zero_points[..]);
                reference::Int4::compressed_tensors(words, zero_points, factors, shape, dtype)?.into()
            }
            (_, Int4Packing::Awq) => reference::Int4::awq(words, zero_points, factors, shape, dtype)?.into(),
            (_, Int4Packing::Gptq) => {
                reference::Int4::gptq(words, zero_points, factors, shape, dtype)?.into()
            }
        })
    }

    /// Its tensors, with no memory yet.
    pub fn tensors(self, layout: Layout, random: &mut Random) -> QuantizedTensors {
        let Shapes { values, scales, zero_points } = self.shapes();
        // A vector has no outer dimension to put far apart.
        let scale_layout = if matches!(layout, Layout::Far(_)) { Layout::Strided } else { layout };
        let (is_int4, is_mxfp4) = (self.dtype == DType::Int4, self.dtype == DType::Mxfp4);
        QuantizedTensors {
            of: self,
            codes: (!is_int4).then(|| Tensor::input(&values, layout, random)),
            words: is_int4.then(|| Tensor::input(&values, layout, random)),
            scales: is_mxfp4.then(|| Tensor::input(&scales, layout, random)),
            factors: (!is_mxfp4).then(|| FloatTensor::input(self.scale_type, &scales, scale_layout, random)),
            zero_points: zero_points.map(|shape| Tensor::input(&shape, scale_layout, random)),
        }
    }
}

/// Those that the format does not have are absent.
pub struct QuantizedTensors {
    of: Quantized,
    codes: Option<Tensor<u8>>,
    words: Option<Tensor<i32>>,
    scales: Option<Tensor<u8>>,
    factors: Option<FloatTensor>,
    zero_points: Option<Tensor<i32>>,
}

impl QuantizedTensors {
    pub fn write(&mut self, stream: &Stream, data: &Matrix) -> Outcome {
        for (tensor, bytes) in [(&mut self.codes, &data.codes), (&mut self.scales, &data.scales)] {
            tensor.iter_mut().try_for_each(|tensor| tensor.write(stream, bytes))?;
        }
        for (tensor, words) in [(&mut self.words, &data.words), (&mut self.zero_points, &data.zero_points)] {
            tensor.iter_mut().try_for_each(|tensor| tensor.write(stream, words))?;
        }
        self.factors.iter_mut().try_for_each(|tensor| tensor.write(stream, &data.factors))
    }

    pub fn operand(&self) -> Result<Operand<'_>> {
        Ok(match (view(&self.codes)?, view(&self.words)?, &self.factors) {
            (Some(codes), _, Some(factors)) => any_float!(factors, it => match self.of.scaling {
                Scaling::Tensor | Scaling::Matrix => Fp8::per_tensor(codes, it.view()?),
                Scaling::Row => Fp8::per_row(codes, it.view()?),
                Scaling::RowBlock => Fp8::per_row_block(codes, it.view()?),
                Scaling::Block => Fp8::per_block(codes, it.view()?),
            })
            .into(),
            (Some(rows), _, None) => {
                let scales = view(&self.scales)?.context("MXFP4 has scales")?;
                Mxfp4::new(rows.reshape(&[scales.shape(), &[16]].concat())?, scales).into()
            }
            (_, Some(words), Some(FloatTensor::Halves(scales))) => {
                typed!(scales, it => match (self.of.packing, view(&self.zero_points)?) {
                    (_, None) => Int4::compressed_tensors(words, it.view()?),
                    (Int4Packing::Awq, Some(zeros)) => Int4::awq(words, zeros, it.view()?),
                    (Int4Packing::Gptq, Some(zeros)) => Int4::gptq(words, zeros, it.view()?),
                    (_, Some(zeros)) => Int4::compressed_tensors(words, it.view()?).zero_points(zeros),
                })
                .into()
            }
            _ => bail!("INT4's scales have 16 bits"),
        })
    }
}
