//! A matrix in any of the formats that the GEMM reads.

use super::problem::{self, Input};
use crate::ops::nvfp4::{GlobalScale, Names};
use crate::runtime::memory::{Argument, Extent, Region};
use crate::{Buffer, DType, Float16, Nvfp4, Result, View};

/// An input of [`DualGemm`](crate::DualGemm) or [`Linear`](crate::Linear): a view or a buffer of `f16` or `bf16`, or an [`Nvfp4`] tensor.
///
/// Calls convert to it by themselves. Name it to choose the type at run time:
///
/// ```
/// use ferrofuse::{Nvfp4, Operand, View, bf16};
///
/// let quantized = true;
/// let gate: Operand = if quantized {
///     Nvfp4::new(View::placeholder(&[256, 32])?, View::placeholder(&[256, 4])?).into()
/// } else {
///     View::<bf16>::placeholder(&[256, 64])?.into()
/// };
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a>(Format<'a>);

#[derive(Clone, Copy, Debug)]
#[expect(clippy::large_enum_variant, reason = "a call must not allocate")]
enum Format<'a> {
    Dense(Region<'a>),
    Nvfp4(Nvfp4<'a>),
}

impl<'a, T: Float16> From<View<'a, T>> for Operand<'a> {
    fn from(view: View<'a, T>) -> Self {
        Self(Format::Dense(view.region))
    }
}

impl<'a, T: Float16> From<&'a Buffer<T>> for Operand<'a> {
    fn from(buffer: &'a Buffer<T>) -> Self {
        buffer.view().into()
    }
}

impl<'a> From<Nvfp4<'a>> for Operand<'a> {
    fn from(tensor: Nvfp4<'a>) -> Self {
        Self(Format::Nvfp4(tensor))
    }
}

impl Operand<'_> {
    pub(crate) fn dtype(&self) -> DType {
        match &self.0 {
            Format::Dense(region) => region.dtype,
            Format::Nvfp4(_) => DType::Nvfp4,
        }
    }

    pub(crate) fn values(&self, names: &Names) -> Argument<'_> {
        match &self.0 {
            Format::Dense(region) => region.input(names.values),
            Format::Nvfp4(tensor) => tensor.values.input(names.values),
        }
    }

    pub(crate) fn arguments(&self, names: &Names) -> [Option<Argument<'_>>; 3] {
        match &self.0 {
            Format::Dense(_) => [Some(self.values(names)), None, None],
            Format::Nvfp4(tensor) => tensor.arguments(names),
        }
    }

    pub(super) fn check(&self, names: &Names) -> Result<(Input, Extent)> {
        match &self.0 {
            Format::Dense(region) => {
                let (values, extent) = self.values(names).matrices()?;
                Ok((Input { values, format: problem::Format::Dense(region.dtype) }, extent))
            }
            Format::Nvfp4(tensor) => {
                let packed = tensor.check(names)?;
                Ok((
                    Input { values: packed.values, format: problem::Format::Nvfp4(packed.scales) },
                    packed.extent,
                ))
            }
        }
    }

    pub(super) fn global_scale(&self, names: &Names, groups: u32) -> Result<GlobalScale> {
        match &self.0 {
            Format::Dense(_) => Ok(GlobalScale::NONE),
            Format::Nvfp4(tensor) => tensor.check_global_scale(names, groups),
        }
    }
}
