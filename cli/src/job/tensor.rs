//! Tensors on the host, and their stand-ins on a device.

use ferrofuse::reference::Values;
use ferrofuse::{Buffer, Element, Float16, View, ViewMut, bf16, f16};
use safetensors::Dtype;

use super::{Product, Target};
use crate::failure::Result;

/// `f16` or `bf16`.
pub trait Half: Float16 + Into<f32> {
    const STORED: Dtype;
    fn round(value: f32) -> Self;
    fn values(elements: &[Self]) -> Values<'_>;
    fn erase(elements: Vec<Self>) -> Elements;
}

macro_rules! halves {
    ($($type:ty: $variant:ident, $stored:ident;)*) => {$(
        impl Half for $type {
            const STORED: Dtype = Dtype::$stored;

            fn round(value: f32) -> Self {
                Self::from_f32(value)
            }

            fn values(elements: &[Self]) -> Values<'_> {
                elements.into()
            }

            fn erase(elements: Vec<Self>) -> Elements {
                Elements::$variant(elements)
            }
        }
    )*};
}
halves! {
    f16: F16, F16;
    bf16: Bf16, BF16;
}

/// A result's elements.
pub enum Elements {
    F16(Vec<f16>),
    Bf16(Vec<bf16>),
    F32(Vec<f32>),
}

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

/// A dense row-major tensor. In a job that will only be planned, `data` may be left empty.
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

    /// The size of the dimension that is `index` from the last. Missing ones count as 1.
    pub fn back(&self, index: usize) -> usize {
        self.shape.iter().rev().nth(index).copied().unwrap_or(1)
    }

    /// The product of all but the last `dimensions` sizes.
    pub fn leading(&self, dimensions: usize) -> usize {
        self.shape.iter().rev().skip(dimensions).product()
    }
}

/// A tensor on the target's device, or only its shape if the job is only planned.
pub(super) enum Placed<T> {
    Shape(Vec<usize>),
    Memory(Buffer<T>),
}

impl Target<'_> {
    pub(super) fn place<T: Element>(self, tensor: &Tensor<T>) -> Result<Placed<T>> {
        Ok(match self {
            Self::Plan(_) => Placed::Shape(tensor.shape.clone()),
            Self::Run(stream) => Placed::Memory(Buffer::from_slice(stream, &tensor.data, &tensor.shape)?),
        })
    }

    pub(super) fn place_any<T: Element>(self, tensor: Option<&Tensor<T>>) -> Result<Option<Placed<T>>> {
        tensor.map(|tensor| self.place(tensor)).transpose()
    }

    /// Room for a result. Rows that the operation leaves alone stay zero.
    pub(super) fn zeros<T: Element>(self, shape: &[usize]) -> Result<Placed<T>> {
        Ok(match self {
            Self::Plan(_) => Placed::Shape(shape.to_vec()),
            Self::Run(stream) => Placed::Memory(Buffer::zeros(stream, shape)?),
        })
    }
}

impl<T: Element> Placed<T> {
    pub fn view(&self) -> Result<View<'_, T>> {
        Ok(match self {
            Self::Shape(shape) => View::placeholder(shape)?,
            Self::Memory(buffer) => buffer.view(),
        })
    }

    pub fn view_mut(&mut self) -> Result<ViewMut<'_, T>> {
        Ok(match self {
            Self::Shape(shape) => ViewMut::placeholder(shape)?,
            Self::Memory(buffer) => buffer.view_mut(),
        })
    }
}
