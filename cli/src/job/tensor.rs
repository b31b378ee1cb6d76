//! Tensors on the host, and their element types.

use clap::ValueEnum;
use ferrofuse::reference::Values;
use ferrofuse::{Float16, bf16, f16};
use safetensors::Dtype;

use super::input::Readable;
use super::{Input, Product};
use crate::failure::{Result, refuse};

/// `f16` or `bf16`.
pub trait Half: Float16 + Readable + Into<f32> {
    fn round(value: f32) -> Self;
}

impl Half for f16 {
    fn round(value: f32) -> Self {
        Self::from_f32(value)
    }
}

impl Half for bf16 {
    fn round(value: f32) -> Self {
        Self::from_f32(value)
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum HalfName {
    F16,
    #[default]
    Bf16,
}

impl HalfName {
    pub(super) fn stored(self) -> Dtype {
        match self {
            Self::F16 => Dtype::F16,
            Self::Bf16 => Dtype::BF16,
        }
    }

    /// The type in which these floating-point tensors are used.
    pub(super) fn choose(asked: Option<Self>, inputs: &[&Input]) -> Result<Self> {
        let first = |name: Self| inputs.iter().find(|input| input.dtype == name.stored());
        match (asked, first(Self::F16), first(Self::Bf16)) {
            (Some(asked), ..) => Ok(asked),
            (None, Some(one), Some(other)) => {
                refuse!("{one} and {other} differ in type; choose one with --dtype")
            }
            (None, Some(_), None) => Ok(Self::F16),
            (None, None, _) => Ok(Self::Bf16),
        }
    }

    /// The elements of an input that was read as this type.
    pub(super) fn values(self, input: &Input) -> Values<'_> {
        match self {
            Self::F16 => input.elements::<f16>().into(),
            Self::Bf16 => input.elements::<bf16>().into(),
        }
    }
}

/// A result's elements.
pub enum Elements {
    F16(Vec<f16>),
    Bf16(Vec<bf16>),
    F32(Vec<f32>),
}

macro_rules! elements_from {
    ($($type:ty => $variant:ident),*) => {$(
        impl From<Vec<$type>> for Elements {
            fn from(elements: Vec<$type>) -> Self {
                Self::$variant(elements)
            }
        }
    )*};
}
elements_from!(f16 => F16, bf16 => Bf16, f32 => F32);

impl Elements {
    pub(super) fn zeros(product: &Product) -> Self {
        let len = product.shape.iter().product();
        match product.dtype {
            Dtype::F16 => Self::F16(vec![f16::ZERO; len]),
            Dtype::BF16 => Self::Bf16(vec![bf16::ZERO; len]),
            _ => Self::F32(vec![0.0; len]),
        }
    }

    pub(super) fn set(&mut self, place: usize, value: f64) {
        match self {
            Self::F16(elements) => elements[place] = f16::from_f64(value),
            Self::Bf16(elements) => elements[place] = bf16::from_f64(value),
            Self::F32(elements) => elements[place] = value as f32,
        }
    }

    /// How many of the elements pass `test`.
    pub fn count(&self, test: impl Fn(f32) -> bool) -> usize {
        match self {
            Self::F16(elements) => elements.iter().filter(|&&it| test(it.into())).count(),
            Self::Bf16(elements) => elements.iter().filter(|&&it| test(it.into())).count(),
            Self::F32(elements) => elements.iter().filter(|&&it| test(it)).count(),
        }
    }

    pub fn values(&self) -> Values<'_> {
        match self {
            Self::F16(elements) => elements.into(),
            Self::Bf16(elements) => elements.into(),
            Self::F32(elements) => elements.into(),
        }
    }

    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::F16(elements) => bytemuck::cast_slice(elements),
            Self::Bf16(elements) => bytemuck::cast_slice(elements),
            Self::F32(elements) => bytemuck::cast_slice(elements),
        }
    }
}

/// A dense row-major tensor.
#[derive(Clone)]
pub struct Tensor<T> {
    pub shape: Vec<usize>,
    pub data: Vec<T>,
}

impl<T> Tensor<T> {
    pub fn list(data: Vec<T>) -> Self {
        Self { shape: vec![data.len()], data }
    }

    pub fn from_fn(shape: &[usize], draw: impl FnMut() -> T) -> Self {
        Self {
            shape: shape.to_vec(),
            data: std::iter::repeat_with(draw).take(shape.iter().product()).collect(),
        }
    }
}

/// Turns `[.., H, S, D]` into `[.., S, H, D]`, or back. `data` holds the elements, their bytes, or nothing.
pub fn swap_heads<T: Copy>(shape: &[usize], data: &[T]) -> Tensor<T> {
    let [ref leading @ .., outer, inner, width] = *shape else {
        return Tensor { shape: shape.to_vec(), data: data.to_vec() };
    };
    let mut swapped = Vec::with_capacity(data.len());
    if !data.is_empty() {
        let row_len = data.len() / (leading.iter().product::<usize>() * outer * inner);
        for matrix in data.chunks(outer * inner * row_len) {
            for first in 0..inner {
                matrix.chunks(row_len).skip(first).step_by(inner).for_each(|row| swapped.extend(row));
            }
        }
    }
    Tensor { shape: [leading, &[inner, outer, width]].concat(), data: swapped }
}
