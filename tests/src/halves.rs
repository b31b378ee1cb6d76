//! 16-bit data whose type is chosen at run time, on the host and on the device.

use anyhow::Result;
use ferrofuse::reference::Values;
use ferrofuse::{DType, Stream};
use half::slice::HalfBitsSliceExt;
use half::vec::HalfFloatVecExt;
use half::{bf16, f16};

use crate::{Layout, Outcome, Random, Tensor};

/// The two types that kernels compute in.
pub const HALF_TYPES: [DType; 2] = [DType::F16, DType::Bf16];

/// f16 or bf16 elements on the host. Equal means equal bits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Halves {
    pub dtype: DType,
    pub bits: Vec<u16>,
}

impl Halves {
    /// Rounds `data` to `dtype`.
    pub fn new(dtype: DType, data: &[f32]) -> Self {
        let bits = match dtype {
            DType::F16 => Vec::<f16>::from_f32_slice(data).reinterpret_into(),
            _ => Vec::<bf16>::from_f32_slice(data).reinterpret_into(),
        };
        Self { dtype, bits }
    }

    pub fn values(&self) -> Values<'_> {
        match self.dtype {
            DType::F16 => Values::F16(self.bits.reinterpret_cast()),
            _ => Values::Bf16(self.bits.reinterpret_cast()),
        }
    }

    pub fn get(&self, index: usize) -> f32 {
        match self.dtype {
            DType::F16 => f16::from_bits(self.bits[index]).into(),
            _ => bf16::from_bits(self.bits[index]).into(),
        }
    }

    pub fn to_f32(&self) -> Vec<f32> {
        (0..self.bits.len()).map(|index| self.get(index)).collect()
    }
}

/// A [`Tensor`] of f16 or bf16.
pub enum HalfTensor {
    F16(Tensor<f16>),
    Bf16(Tensor<bf16>),
}

/// Evaluates an expression on the typed tensor inside a [`HalfTensor`], or inside several of one type.
#[macro_export]
macro_rules! typed {
    (($($tensor:ident),+) => $expression:expr) => {
        match ($($tensor),+) {
            ($($crate::HalfTensor::F16($tensor)),+) => $expression,
            ($($crate::HalfTensor::Bf16($tensor)),+) => $expression,
            _ => unreachable!("these tensors are made with one type"),
        }
    };
    ($half_tensor:expr, $tensor:ident => $expression:expr) => {
        match $half_tensor {
            $crate::HalfTensor::F16($tensor) => $expression,
            $crate::HalfTensor::Bf16($tensor) => $expression,
        }
    };
}

impl HalfTensor {
    pub fn input(dtype: DType, shape: &[usize], layout: Layout, random: &mut Random) -> Self {
        match dtype {
            DType::F16 => Self::F16(Tensor::input(shape, layout, random)),
            _ => Self::Bf16(Tensor::input(shape, layout, random)),
        }
    }

    pub fn output(dtype: DType, shape: &[usize], layout: Layout, random: &mut Random) -> Self {
        match dtype {
            DType::F16 => Self::F16(Tensor::output(shape, layout, random)),
            _ => Self::Bf16(Tensor::output(shape, layout, random)),
        }
    }

    fn dtype(&self) -> DType {
        if matches!(self, Self::F16(_)) { DType::F16 } else { DType::Bf16 }
    }

    /// Rounds `data`, and stores it.
    pub fn write(&mut self, stream: &Stream, data: &[f32]) -> Outcome {
        let halves = Halves::new(self.dtype(), data);
        typed!(self, tensor => tensor.write(stream, halves.bits.reinterpret_cast()))
    }

    pub fn poison(&mut self, stream: &Stream) -> Outcome {
        typed!(self, tensor => tensor.poison(stream))
    }

    pub fn read(&self, stream: &Stream) -> Result<Halves> {
        Ok(Halves {
            dtype: self.dtype(),
            bits: typed!(self, tensor => tensor.read(stream)?.reinterpret_into()),
        })
    }
}
