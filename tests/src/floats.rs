//! Data that may be f32 as well as 16-bit, on the host and on the device.

use anyhow::Result;
use ferrofuse::reference::Values;
use ferrofuse::{DType, Stream};

use crate::{HalfTensor, Halves, Layout, Outcome, Random, Tensor, is_poison};

pub const FLOAT_TYPES: [DType; 3] = [DType::F16, DType::Bf16, DType::F32];

/// f16, bf16 or f32 elements on the host.
#[derive(Clone, Debug)]
pub enum Floats {
    Halves(Halves),
    F32(Vec<f32>),
}

impl Floats {
    /// Rounds `data` to `dtype`.
    pub fn new(dtype: DType, data: &[f32]) -> Self {
        if dtype == DType::F32 { Self::F32(data.to_vec()) } else { Self::Halves(Halves::new(dtype, data)) }
    }

    pub fn values(&self) -> Values<'_> {
        match self {
            Self::Halves(halves) => halves.values(),
            Self::F32(data) => data.into(),
        }
    }

    pub fn get(&self, index: usize) -> f32 {
        match self {
            Self::Halves(halves) => halves.get(index),
            Self::F32(data) => data[index],
        }
    }

    pub fn to_f32(&self) -> Vec<f32> {
        match self {
            Self::Halves(halves) => halves.to_f32(),
            Self::F32(data) => data.clone(),
        }
    }

    /// Each element's bits, in its own type.
    pub fn bits(&self) -> Vec<u32> {
        match self {
            Self::Halves(halves) => halves.bits.iter().map(|&bits| bits.into()).collect(),
            Self::F32(data) => data.iter().map(|element| element.to_bits()).collect(),
        }
    }

    /// Whether this element still holds what an output starts with.
    pub fn is_poison(&self, index: usize) -> bool {
        match self {
            Self::Halves(halves) => halves.bits[index] == u16::MAX,
            Self::F32(data) => is_poison(&data[index]),
        }
    }
}

/// A [`Tensor`] of f16, bf16 or f32.
pub enum FloatTensor {
    Halves(HalfTensor),
    F32(Tensor<f32>),
}

/// Evaluates an expression on the typed tensor inside a [`FloatTensor`].
#[macro_export]
macro_rules! any_float {
    ($float_tensor:expr, $tensor:ident => $expression:expr) => {
        match $float_tensor {
            $crate::FloatTensor::Halves(halves) => $crate::typed!(halves, $tensor => $expression),
            $crate::FloatTensor::F32($tensor) => $expression,
        }
    };
}

impl FloatTensor {
    pub fn input(dtype: DType, shape: &[usize], layout: Layout, random: &mut Random) -> Self {
        match dtype {
            DType::F32 => Self::F32(Tensor::input(shape, layout, random)),
            _ => Self::Halves(HalfTensor::input(dtype, shape, layout, random)),
        }
    }

    pub fn output(dtype: DType, shape: &[usize], layout: Layout, random: &mut Random) -> Self {
        match dtype {
            DType::F32 => Self::F32(Tensor::output(shape, layout, random)),
            _ => Self::Halves(HalfTensor::output(dtype, shape, layout, random)),
        }
    }

    /// Rounds `data`, and stores it.
    pub fn write(&mut self, stream: &Stream, data: &[f32]) -> Outcome {
        match self {
            Self::Halves(tensor) => tensor.write(stream, data),
            Self::F32(tensor) => tensor.write(stream, data),
        }
    }

    pub fn poison(&mut self, stream: &Stream) -> Outcome {
        any_float!(self, tensor => tensor.poison(stream))
    }

    pub fn read(&self, stream: &Stream) -> Result<Floats> {
        Ok(match self {
            Self::Halves(tensor) => Floats::Halves(tensor.read(stream)?),
            Self::F32(tensor) => Floats::F32(tensor.read(stream)?),
        })
    }
}
