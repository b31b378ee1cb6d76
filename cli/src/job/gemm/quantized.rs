//! The scales of an FP8, MXFP4 or INT4 operand, and that operand as the library and the reference take it.

use ferrofuse::reference::{self, Values};
use ferrofuse::{DType, Fp8, Int4, Mxfp4, Operand, bf16, f16};
use ferrofuse_model::checkpoint::{FP8_BLOCK, Fp8Scaling, Int4Packing, Stored, Weight, WeightFormat};

use crate::failure::Result;
use crate::files::Found;
use crate::job::{Half, HalfName, Input, Target};
use crate::text::say;

/// The e8m0 scales, 2⁻²³ to 2¹³, under which f16 holds every e2m1 code exactly.
const EXACT_IN_F16: std::ops::RangeInclusive<u8> = 104..=140;

#[derive(Clone)]
pub struct Quantized {
    /// `[.., rows, K]`, counted in elements.
    pub shape: Vec<usize>,
    /// Shaped as the library takes them.
    pub scales: Input,
    pub encoding: Encoding,
}

#[derive(Clone)]
pub enum Encoding {
    Fp8(Fp8Scaling),
    Mxfp4,
    /// With its zero points, which only compressed-tensors may leave out.
    Int4(Int4Packing, Option<Box<Input>>),
}

impl Quantized {
    /// The `weight` that was recognised in `found`, unless it has another format. It reshapes `values` for the library.
    pub(super) fn of(found: &Found, weight: Weight, values: &mut Input) -> Option<Self> {
        let Weight { shape, format, .. } = weight;
        let input =
            |label, stored: Stored| Input::new(label, Found { stored, checkpoint: found.checkpoint.clone() });
        let (stack, &[rows, k]) = shape.split_last_chunk()?;
        let (scales, encoding, last_sizes) = match format {
            // One row is both a block of rows and a row, and only the second suits activations.
            WeightFormat::Fp8 { scales, scaling: Fp8Scaling::Block } => {
                let scaling = if rows == 1 { Fp8Scaling::RowBlock } else { Fp8Scaling::Block };
                (scales, Encoding::Fp8(scaling), Some([rows, k].map(|size| size.div_ceil(FP8_BLOCK))))
            }
            WeightFormat::Fp8 { scales, scaling } => (scales, Encoding::Fp8(scaling), None),
            WeightFormat::Mxfp4 { scales } => {
                values.shape = [stack, &[rows, k / 32, 16]].concat();
                (scales, Encoding::Mxfp4, None)
            }
            WeightFormat::Int4 { packing, scales, zeros, .. } => {
                let zeros = zeros.map(|zeros| input("  its zero points", zeros).into());
                (scales, Encoding::Int4(packing, zeros), None)
            }
            WeightFormat::Dense | WeightFormat::Nvfp4 { .. } => return None,
        };
        let mut scales = input("  its scales", scales);
        if let Some(last_sizes) = last_sizes {
            scales.shape = [stack, &last_sizes].concat();
        }
        Some(Self { shape, scales, encoding })
    }

    pub(super) fn view<'t>(
        &self,
        values: &Input,
        target: &'t Target<'_>,
        half: HalfName,
    ) -> Result<Operand<'t>> {
        Ok(match (&self.encoding, half) {
            (Encoding::Fp8(scaling), _) => {
                let (codes, scales) = (target.view::<u8>(values)?, target.view::<f32>(&self.scales)?);
                match scaling {
                    Fp8Scaling::Tensor => Fp8::per_tensor(codes, scales),
                    Fp8Scaling::Row => Fp8::per_row(codes, scales),
                    Fp8Scaling::Block => Fp8::per_block(codes, scales),
                    Fp8Scaling::RowBlock => Fp8::per_row_block(codes, scales),
                }
                .into()
            }
            (Encoding::Mxfp4, _) => {
                Mxfp4::new(target.view::<u8>(values)?, target.view::<u8>(&self.scales)?).into()
            }
            (Encoding::Int4(packing, zeros), HalfName::F16) => {
                self.int4::<f16>(values, (*packing, zeros), target)?
            }
            (Encoding::Int4(packing, zeros), HalfName::Bf16) => {
                self.int4::<bf16>(values, (*packing, zeros), target)?
            }
        })
    }

    /// The scales are read as `T`, which is A's type. The library would round them to that anyway.
    fn int4<'t, T: Half>(
        &self,
        values: &Input,
        (packing, zeros): (Int4Packing, &Option<Box<Input>>),
        target: &'t Target<'_>,
    ) -> Result<Operand<'t>> {
        let words = |input: &Input| -> Result<_> { Ok(target.view::<u32>(input)?.cast::<i32>()?) };
        let (packed, scales) = (words(values)?, target.view::<T>(&self.scales)?);
        Ok(match (packing, zeros.as_deref().map(words).transpose()?) {
            (_, None) => Int4::compressed_tensors(packed, scales),
            (Int4Packing::CompressedTensors, Some(zeros)) => {
                Int4::compressed_tensors(packed, scales).zero_points(zeros)
            }
            (Int4Packing::Awq, Some(zeros)) => Int4::awq(packed, zeros, scales),
            (Int4Packing::Gptq, Some(zeros)) => Int4::gptq(packed, zeros, scales),
        }
        .into())
    }

    /// MXFP4 weights are rounded to A's type. The reference does the same, so `--verify` passes what f16 loses.
    pub(super) fn warn_if_beyond_f16(&self, values: &Input) {
        let Encoding::Mxfp4 = self.encoding else { return };
        let is_beyond = |&(&scale, codes): &(&u8, &[u8])| {
            let is_zero = scale < *EXACT_IN_F16.start() && codes.iter().all(|pair| pair & 0x77 == 0);
            // 255 is NaN in any type.
            !EXACT_IN_F16.contains(&scale) && scale != u8::MAX && !is_zero
        };
        let groups = self.scales.elements::<u8>().iter().zip(values.elements::<u8>().chunks(16));
        if let count @ 1.. = groups.filter(is_beyond).count() {
            say!(
                "warning: {values} is rounded to f16, which is too narrow for {count} of its scales; try --dtype bf16"
            );
        }
    }

    /// INT4's scales in f32, for [`values`](Self::values). The other formats have none to convert.
    pub(super) fn widened_scales(&self, half: HalfName) -> Vec<f32> {
        match (&self.encoding, half) {
            (Encoding::Int4(..), HalfName::F16) => {
                self.scales.elements::<f16>().iter().map(|&it| it.into()).collect()
            }
            (Encoding::Int4(..), HalfName::Bf16) => {
                self.scales.elements::<bf16>().iter().map(|&it| it.into()).collect()
            }
            (Encoding::Fp8(_) | Encoding::Mxfp4, _) => Vec::new(),
        }
    }

    /// The elements as the reference takes them.
    pub(super) fn values<'a>(
        &'a self,
        values: &'a Input,
        widened: &'a [f32],
        half: HalfName,
    ) -> Result<Values<'a>> {
        let (stack, &[rows, k]) = self.shape.split_last_chunk().unwrap_or((&[], &[0, 0]));
        let shape = [stack.iter().product(), rows, k];
        let dtype = if half == HalfName::F16 { DType::F16 } else { DType::Bf16 };
        Ok(match &self.encoding {
            Encoding::Fp8(scaling) => {
                let (codes, scales) = (values.elements(), self.scales.elements());
                Values::Fp8(match scaling {
                    Fp8Scaling::Tensor => reference::Fp8::per_tensor(codes, scales, shape)?,
                    Fp8Scaling::Row => reference::Fp8::per_row(codes, scales, shape)?,
                    Fp8Scaling::Block => reference::Fp8::per_block(codes, scales, shape)?,
                    Fp8Scaling::RowBlock => reference::Fp8::per_row_block(codes, scales, shape)?,
                })
            }
            Encoding::Mxfp4 => {
                reference::Mxfp4::new(values.elements(), self.scales.elements(), shape, dtype)?.into()
            }
            Encoding::Int4(packing, zeros) => {
                let words = |input: &'a Input| bytemuck::cast_slice(input.elements::<u32>());
                let (packed, zeros) = (words(values), zeros.as_deref().map(words));
                Values::Int4(match (packing, zeros) {
                    (Int4Packing::Awq, Some(zeros)) => {
                        reference::Int4::awq(packed, zeros, widened, shape, dtype)?
                    }
                    (Int4Packing::Gptq, Some(zeros)) => {
                        reference::Int4::gptq(packed, zeros, widened, shape, dtype)?
                    }
                    _ => reference::Int4::compressed_tensors(packed, zeros, widened, shape, dtype)?,
                })
            }
        })
    }
}
