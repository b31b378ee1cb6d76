//! Quantised weights on the device. FP8 stays as it is published, and the 4-bit formats are repacked.

use ferrofuse::{
    Buffer, DType, Float16, Fp8, Int4, Mxfp4, Nvfp4, Nvfp4Buffer, Operand, QuantizeFp8, Repacked, Stream,
    View, bf16, f16,
};

use super::catalogue::Entry;
use super::upload::Uploader;
use crate::checkpoint::{FP8_BLOCK, Fp8Scaling, Int4Packing, Stored, WeightFormat, transpose};
use crate::config::Format;
use crate::error::{Result, refuse};

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "each stands for megabytes of weights")]
pub(super) enum Quantized {
    Fp8 { codes: Buffer<u8>, shape: Vec<usize>, scales: Buffer<f32>, scaling: Fp8Scaling },
    Repacked(Repacked),
}

impl Quantized {
    pub fn operand(&self) -> ferrofuse::Result<Operand<'_>> {
        match self {
            Self::Repacked(weights) => Ok(weights.into()),
            Self::Fp8 { codes, shape, scales, scaling } => {
                let codes = codes.view().reshape(shape)?;
                Ok(Operand::from(match scaling {
                    Fp8Scaling::Tensor => Fp8::per_tensor(codes, scales),
                    Fp8Scaling::Row => Fp8::per_row(codes, scales),
                    Fp8Scaling::Block => Fp8::per_block(codes, scales),
                    Fp8Scaling::RowBlock => Fp8::per_row_block(codes, scales),
                }))
            }
        }
    }

    pub fn dtype(&self) -> DType {
        match self {
            Self::Fp8 { .. } => DType::Fp8,
            Self::Repacked(weights) => weights.dtype(),
        }
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Fp8 { codes, scales, .. } => codes.len() + 4 * scales.len(),
            Self::Repacked(weights) => weights.bytes(),
        }
    }

    /// Loads weights of one format as a stack of this shape.
    pub fn load(uploader: &mut Uploader<'_>, members: &[&Entry], shape: &[usize]) -> Result<Self> {
        let (stream, first) = (uploader.stream, members[0]);
        // The values, the scales or the zero points of all members.
        let tensors = |which| Vec::from_iter(members.iter().filter_map(|it| it.weight.operands().nth(which)));
        let mut upload = |which| uploader.one_after_another(&tensors(which), first.transposed);
        let (&k, rows) = shape.split_last().expect("it is a matrix");
        let each_row = |row: &[usize]| [rows, row].concat();
        let repacked = match first.weight.format {
            WeightFormat::Dense => unreachable!("the layout keeps such weights apart"),
            WeightFormat::Fp8 { scaling: own, .. } => {
                let scaling = common_scaling(own, members, shape);
                let scales = fp8_scales(members, &tensors(1), own, scaling)?;
                let scales = Buffer::from_slice(stream, &scales, &scales_shape(scaling, shape))?;
                return Ok(Self::Fp8 { codes: upload(0)?, shape: shape.to_vec(), scales, scaling });
            }
            WeightFormat::Nvfp4 { .. } => {
                let (codes, scales) = (upload(0)?, upload(1)?);
                let (codes, scales) = (codes.view(), scales.view());
                let weights =
                    Nvfp4::new(codes.reshape(&each_row(&[k / 2]))?, scales.reshape(&each_row(&[k / 16]))?);
                let globals = Vec::from_iter(members.iter().flat_map(|it| &it.global_scales).copied());
                if globals.iter().all(|&scale| scale == globals[0]) {
                    Repacked::new(stream, weights.multiplied_by(globals[0]))
                } else {
                    let each_expert = Buffer::from_slice(stream, &globals, &[globals.len()])?;
                    Repacked::new(stream, weights.multiplied_by(&each_expert))
                }
            }
            WeightFormat::Mxfp4 { .. } => {
                let (blocks, scales) = (upload(0)?, upload(1)?);
                let blocks = blocks.view().reshape(&each_row(&[k / 32, 16]))?;
                Repacked::new(stream, Mxfp4::new(blocks, scales.view().reshape(&each_row(&[k / 32]))?))
            }
            WeightFormat::Int4 { packing, .. } => {
                let int4 = if uploader.dtype == DType::F16 { int4::<f16> } else { int4::<bf16> };
                Ok(int4(uploader, packing, [0, 1, 2].map(tensors), shape)?)
            }
        };
        Ok(Self::Repacked(repacked?))
    }

    /// Quantises weights that are on the device.
    pub fn of(stream: &Stream, weights: &Buffer<bf16>, format: Format) -> Result<Self> {
        let (device, shape) = (stream.device(), weights.shape());
        match format {
            Format::Nvfp4 => {
                Ok(Self::Repacked(Repacked::new(stream, Nvfp4Buffer::quantize(stream, weights)?.view())?))
            }
            Format::Fp8(scaling) => {
                let mut codes = Buffer::uninit(device, &[weights.len()])?;
                let mut scales = Buffer::uninit(device, &scales_shape(scaling, shape))?;
                let to = codes.view_mut().reshape(shape)?;
                let mut call = match scaling {
                    Fp8Scaling::Tensor => QuantizeFp8::per_tensor(weights, to, &mut scales),
                    Fp8Scaling::Row => QuantizeFp8::per_row(weights, to, &mut scales),
                    Fp8Scaling::Block => QuantizeFp8::per_block(weights, to, &mut scales),
                    Fp8Scaling::RowBlock => QuantizeFp8::per_row_block(weights, to, &mut scales),
                };
                call.run(stream)?;
                Ok(Self::Fp8 { codes, shape: shape.to_vec(), scales, scaling })
            }
            Format::Mxfp4 | Format::Int4(_) => {
                refuse!(
                    "weights can be quantised to FP8 and NVFP4; MXFP4 and INT4 come only from checkpoints"
                )
            }
        }
    }
}

/// The coarsest scaling that can express every member's `own` in a stack of this shape.
fn common_scaling(own: Fp8Scaling, members: &[&Entry], shape: &[usize]) -> Fp8Scaling {
    let above_the_last = if shape.len() == 2 { &members[..members.len() - 1] } else { &[] };
    match own {
        Fp8Scaling::Tensor if members.len() > 1 || shape.len() > 2 => Fp8Scaling::Row,
        Fp8Scaling::Block
            if above_the_last.iter().any(|it| !it.weight.shape[0].is_multiple_of(FP8_BLOCK)) =>
        {
            Fp8Scaling::RowBlock
        }
        _ => own,
    }
}

fn scales_shape(scaling: Fp8Scaling, codes: &[usize]) -> Vec<usize> {
    let (stack, &[n, k]) = codes.split_last_chunk().expect("it is a matrix");
    match scaling {
        Fp8Scaling::Tensor => vec![1],
        Fp8Scaling::Row => [stack, &[n]].concat(),
        Fp8Scaling::Block => [stack, &[n.div_ceil(FP8_BLOCK), k.div_ceil(FP8_BLOCK)]].concat(),
        Fp8Scaling::RowBlock => [stack, &[n, k.div_ceil(FP8_BLOCK)]].concat(),
    }
}

/// The members' scales, one after the other. Where `common` is finer than their `own`, each row gets a copy of its own.
fn fp8_scales(
    members: &[&Entry],
    stored: &[&Stored],
    own: Fp8Scaling,
    common: Fp8Scaling,
) -> Result<Vec<f32>> {
    let mut all = Vec::new();
    for (member, stored) in members.iter().zip(stored) {
        let mut scales = stored.floats()?;
        if let (true, &[_, rows, columns]) = (member.transposed, &stored.shape[..]) {
            scales =
                scales.chunks(rows * columns).flat_map(|matrix| transpose(matrix, [columns, rows])).collect();
        }
        let (k, rows) = member.weight.shape.split_last().expect("it is a matrix");
        let rows: usize = rows.iter().product();
        let (rows_that_share, width) = match own {
            _ if own == common => (1, scales.len()),
            Fp8Scaling::Block => (FP8_BLOCK, k.div_ceil(FP8_BLOCK)),
            _ => (rows / scales.len(), 1),
        };
        let copies = scales.chunks(width).flat_map(|row| std::iter::repeat_n(row, rows_that_share));
        all.extend(copies.take(rows).flatten());
    }
    Ok(all)
}

/// Repacks INT4 weights, given as all members' values, scales and zero points.
fn int4<T: Float16>(
    uploader: &mut Uploader<'_>,
    packing: Int4Packing,
    tensors: [Vec<&Stored>; 3],
    shape: &[usize],
) -> Result<Repacked> {
    let mut upload = |tensors: &[&Stored]| -> Result<(Buffer<u8>, Vec<usize>)> {
        let mut stacked = tensors[0].shape.clone();
        // AWQ and GPTQ have a column for each output, so Q, K and V go side by side.
        let along = usize::from(packing != Int4Packing::CompressedTensors && shape.len() == 2);
        match stacked.len() < shape.len() {
            true => stacked.insert(0, tensors.len()),
            false => stacked[along] = tensors.iter().map(|stored| stored.shape[along]).sum(),
        }
        let bytes = match along == 1 && tensors.len() > 1 {
            true => uploader.side_by_side(tensors),
            false => uploader.one_after_another(tensors, false),
        };
        Ok((bytes?, stacked))
    };
    fn view<E: ferrofuse::Element>(
        (bytes, shape): &(Buffer<u8>, Vec<usize>),
    ) -> ferrofuse::Result<View<'_, E>> {
        bytes.view().cast()?.reshape(shape)
    }
    let (values, scales) = (upload(&tensors[0])?, upload(&tensors[1])?);
    let zeros = (!tensors[2].is_empty()).then(|| upload(&tensors[2])).transpose()?;
    let (values, scales) = (view::<i32>(&values)?, view::<T>(&scales)?);
    let weights = match (packing, zeros.as_ref().map(view::<i32>).transpose()?) {
        (Int4Packing::Awq, Some(zeros)) => Int4::awq(values, zeros, scales),
        (Int4Packing::Gptq, Some(zeros)) => Int4::gptq(values, zeros, scales),
        (_, Some(zeros)) => Int4::compressed_tensors(values, scales).zero_points(zeros),
        (_, None) => Int4::compressed_tensors(values, scales),
    };
    Ok(Repacked::new(uploader.stream, weights)?)
}
