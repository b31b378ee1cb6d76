//! From stored tensors to a job's: choosing the 16-bit type, and rounding to it.

use clap::ValueEnum;
use safetensors::Dtype;

use crate::failure::{Result, refuse};
use crate::files::Stored;
use crate::job::{Half, Tensor};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum HalfName {
    F16,
    Bf16,
}

impl HalfName {
    fn of(stored: &Stored) -> Option<Self> {
        match stored.dtype {
            Dtype::F16 => Some(Self::F16),
            Dtype::BF16 => Some(Self::Bf16),
            _ => None,
        }
    }

    /// The type in which these floating-point tensors are used.
    pub fn choose<'a>(
        asked: Option<Self>,
        tensors: impl Iterator<Item = &'a Stored> + Clone,
    ) -> Result<Self> {
        let is_float = |it: &&Stored| matches!(it.dtype, Dtype::F16 | Dtype::BF16 | Dtype::F32 | Dtype::F64);
        if let Some(other) = tensors.clone().find(|it| !is_float(it)) {
            refuse!("{other} has a type that this operation does not take; it takes F16, BF16 and F32");
        }
        let first = |name| tensors.clone().find(|stored| Self::of(stored) == Some(name));
        match (asked, first(Self::F16), first(Self::Bf16)) {
            (Some(asked), ..) => Ok(asked),
            (None, Some(one), Some(other)) => {
                refuse!("{one} and {other} differ in type; choose one with --dtype")
            }
            (None, Some(_), None) => Ok(Self::F16),
            (None, None, _) => Ok(Self::Bf16),
        }
    }
}

/// How much of the large tensors to read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reader {
    /// Enough to plan the job.
    Shapes,
    Elements,
}

impl Reader {
    fn tensor<T>(self, stored: &Stored, read: impl FnOnce() -> Result<Vec<T>>) -> Result<Tensor<T>> {
        Ok(Tensor {
            shape: stored.shape.clone(),
            data: if self == Self::Shapes { Vec::new() } else { read()? },
        })
    }

    pub fn bytes(self, stored: &Stored) -> Result<Tensor<u8>> {
        self.tensor(stored, || Ok(stored.read()?))
    }

    pub fn halves<T: Half>(self, stored: &Stored) -> Result<Tensor<T>> {
        self.tensor(stored, || if stored.dtype == T::STORED { Ok(stored.read()?) } else { rounded(stored) })
    }
}

fn rounded<T: Half>(stored: &Stored) -> Result<Vec<T>> {
    let floats = stored.floats()?;
    let halves: Vec<T> = floats.iter().map(|&value| T::round(value)).collect();
    let overflows = |(value, half): &(&f32, &T)| value.is_finite() && !(**half).into().is_finite();
    if let Some((value, _)) = floats.iter().zip(&halves).find(overflows) {
        refuse!("{stored} holds {value:e}, which is too large for {}; see --dtype", T::DTYPE);
    }
    eprintln!("note: {stored} is rounded to {}; see --dtype", T::DTYPE);
    Ok(halves)
}

pub fn indices(stored: Option<&Stored>) -> Result<Option<Tensor<i32>>> {
    stored.map(|stored| Ok(Tensor { shape: stored.shape.clone(), data: stored.indices()? })).transpose()
}
