//! A layer's weights, in any of the formats that the GEMMs read.

use std::sync::Arc;

use candle_core::{Error, Result, Tensor};
use ferrofuse::{Fp8, Int4, Mxfp4, Nvfp4, Operand, Repacked};

use crate::launch::{Launch, with_type};

/// The weights of a projection from K to N values: `[N, K]`, or `[experts, N, K]`. A [`Tensor`] of the activations' type
/// converts to this, and the constructors take a quantised checkpoint's tensors as they are stored.
///
/// Codes may be `U8` or the 8-bit float type that they hold, and packed words `I32` or `U32`. Shapes and types are
/// checked when the weights are used. Clones share their memory.
#[derive(Clone, Debug)]
#[must_use]
pub struct Weights(Format);

#[derive(Clone, Debug)]
enum Format {
    Dense(Tensor),
    Fp8 { codes: Tensor, scales: Tensor, scaling: Scaling },
    Nvfp4 { codes: Tensor, scales: Tensor, global_scale: Tensor },
    Mxfp4 { blocks: Tensor, scales: Tensor },
    Int4 { words: Tensor, scales: Tensor, packing: Packing },
    Repacked(Arc<Repacked>),
}

#[derive(Clone, Copy, Debug)]
enum Scaling {
    Tensor,
    Row,
    Block,
}

/// With the zero points.
#[derive(Clone, Debug)]
enum Packing {
    CompressedTensors(Option<Tensor>),
    Awq(Tensor),
    Gptq(Tensor),
}

impl From<Tensor> for Weights {
    fn from(tensor: Tensor) -> Self {
        Self(Format::Dense(tensor))
    }
}

impl Weights {
    /// FP8 codes `[.., N, K]`, times one scale for each matrix.
    pub fn fp8_per_tensor(codes: Tensor, scale: Tensor) -> Self {
        Self(Format::Fp8 { codes, scales: scale, scaling: Scaling::Tensor })
    }

    /// FP8 codes `[.., N, K]`, times scales `[.., N]` or `[.., N, 1]`.
    pub fn fp8_per_row(codes: Tensor, scales: Tensor) -> Self {
        Self(Format::Fp8 { codes, scales, scaling: Scaling::Row })
    }

    /// FP8 codes `[.., N, K]`, times a scale for each block of 128 by 128: DeepSeek's and Qwen's `weight_scale_inv`.
    pub fn fp8_per_block(codes: Tensor, scales: Tensor) -> Self {
        Self(Format::Fp8 { codes, scales, scaling: Scaling::Block })
    }

    /// NVFP4 codes `[.., N, K/2]`, times e4m3 scales `[.., N, K/16]`, times an f32 for each matrix. That is ModelOpt's
    /// `weight_scale_2`, or the reciprocal of compressed-tensors' `weight_global_scale`.
    pub fn nvfp4(codes: Tensor, scales: Tensor, global_scale: Tensor) -> Self {
        Self(Format::Nvfp4 { codes, scales, global_scale })
    }

    /// MXFP4 blocks `[.., N, K/32, 16]` and their e8m0 scales `[.., N, K/32]`, as gpt-oss stores them.
    pub fn mxfp4(blocks: Tensor, scales: Tensor) -> Self {
        Self(Format::Mxfp4 { blocks, scales })
    }

    /// INT4 as compressed-tensors stores it: `weight_packed`, `weight_scale`, and `weight_zero_point` if there is one.
    /// With zero points, call [`repack`](Self::repack).
    pub fn int4(packed: Tensor, scales: Tensor, zero_points: Option<Tensor>) -> Self {
        Self(Format::Int4 { words: packed, scales, packing: Packing::CompressedTensors(zero_points) })
    }

    /// INT4 as AWQ stores it. Call [`repack`](Self::repack).
    pub fn awq(qweight: Tensor, qzeros: Tensor, scales: Tensor) -> Self {
        Self(Format::Int4 { words: qweight, scales, packing: Packing::Awq(qzeros) })
    }

    /// INT4 as GPTQ stores it, with its groups in order. Call [`repack`](Self::repack).
    pub fn gptq(qweight: Tensor, qzeros: Tensor, scales: Tensor) -> Self {
        Self(Format::Int4 { words: qweight, scales, packing: Packing::Gptq(qzeros) })
    }

    /// A copy of 4-bit weights in the layout that the kernels decode fastest. The original can then be dropped.
    ///
    /// No kernel reads INT4 with zero points as it is stored, so without this every call repacks them again.
    pub fn repack(&self) -> Result<Self> {
        let Some(values) = self.values() else { return Ok(self.clone()) };
        let mut launch = Launch::beside("weights", values)?;
        let operand = self.operand(&mut launch, "weights")?;
        let repacked = Repacked::new(launch.stream(), operand).map_err(Error::wrap)?;
        Ok(Self(Format::Repacked(Arc::new(repacked))))
    }

    fn values(&self) -> Option<&Tensor> {
        match &self.0 {
            Format::Dense(values)
            | Format::Fp8 { codes: values, .. }
            | Format::Nvfp4 { codes: values, .. }
            | Format::Mxfp4 { blocks: values, .. }
            | Format::Int4 { words: values, .. } => Some(values),
            Format::Repacked(_) => None,
        }
    }

    /// N, or 0 if there are too few dimensions, which the call then refuses.
    pub(crate) fn rows(&self) -> usize {
        let from_end = |dims: &[usize], skip| dims.iter().rev().nth(skip).copied().unwrap_or(0);
        match &self.0 {
            Format::Dense(values)
            | Format::Fp8 { codes: values, .. }
            | Format::Nvfp4 { codes: values, .. }
            | Format::Int4 { words: values, packing: Packing::CompressedTensors(_), .. } => {
                from_end(values.dims(), 1)
            }
            Format::Int4 { scales, .. } => from_end(scales.dims(), 0),
            Format::Mxfp4 { blocks, .. } => from_end(blocks.dims(), 2),
            Format::Repacked(repacked) => from_end(repacked.shape(), 1),
        }
    }

    pub(crate) fn operand<'a>(&'a self, launch: &mut Launch<'a>, name: &str) -> Result<Operand<'a>> {
        Ok(match &self.0 {
            Format::Dense(values) => {
                with_type!("weights" = values, Float16 T => launch.view::<T>(name, values)?.into())
            }
            Format::Fp8 { codes, scales, scaling } => with_type!("scales" = scales, Float T => {
                let (codes, scales) = (launch.view::<u8>(name, codes)?, launch.view::<T>("scales", scales)?);
                match scaling {
                    Scaling::Tensor => Fp8::per_tensor(codes, scales).into(),
                    Scaling::Row => Fp8::per_row(codes, scales).into(),
                    Scaling::Block => Fp8::per_block(codes, scales).into(),
                }
            }),
            Format::Nvfp4 { codes, scales, global_scale } => {
                Nvfp4::new(launch.view::<u8>(name, codes)?, launch.view::<u8>("scales", scales)?)
                    .multiplied_by(launch.view::<f32>("global_scale", global_scale)?)
                    .into()
            }
            Format::Mxfp4 { blocks, scales } => {
                Mxfp4::new(launch.view::<u8>(name, blocks)?, launch.view::<u8>("scales", scales)?).into()
            }
            Format::Int4 { words, scales, packing } => with_type!("scales" = scales, Float16 T => {
                let (words, scales) = (launch.view::<i32>(name, words)?, launch.view::<T>("scales", scales)?);
                let mut zeros = |zeros| launch.view::<i32>("zero points", zeros);
                match packing {
                    Packing::CompressedTensors(None) => Int4::compressed_tensors(words, scales),
                    Packing::CompressedTensors(Some(points)) => {
                        Int4::compressed_tensors(words, scales).zero_points(zeros(points)?)
                    }
                    Packing::Awq(points) => Int4::awq(words, zeros(points)?, scales),
                    Packing::Gptq(points) => Int4::gptq(words, zeros(points)?, scales),
                }
                .into()
            }),
            Format::Repacked(repacked) => (&**repacked).into(),
        })
    }
}
