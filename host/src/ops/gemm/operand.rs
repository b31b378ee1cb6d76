//! A matrix in any of the formats that the GEMM reads.

use super::problem::{self, Input};
use crate::ops::formats::{Checked, Names, RepackedView};
use crate::ops::nvfp4::GlobalScale;
use crate::runtime::memory::{Argument, Region};
use crate::{ArgumentKind, Buffer, DType, Float16, Fp8, Int4, Mxfp4, Nvfp4, Repacked, Result, View};

/// An input of [`DualGemm`](crate::DualGemm) or [`Linear`](crate::Linear): a view or a buffer of `f16` or `bf16`, an
/// [`Fp8`], [`Nvfp4`], [`Mxfp4`] or [`Int4`] tensor, or [`Repacked`] weights.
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
enum Format<'a> {
    Dense(Region<'a>),
    Nvfp4(Nvfp4<'a>),
    Fp8(Fp8<'a>),
    Mxfp4(Mxfp4<'a>),
    Int4(Int4<'a>),
    Repacked(RepackedView<'a>),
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

macro_rules! from_tensors {
    ($($format:ident),+) => {$(
        impl<'a> From<$format<'a>> for Operand<'a> {
            fn from(tensor: $format<'a>) -> Self {
                Self(Format::$format(tensor))
            }
        }
    )+};
}
from_tensors!(Nvfp4, Fp8, Mxfp4, Int4);

impl<'a> From<&'a Repacked> for Operand<'a> {
    fn from(weights: &'a Repacked) -> Self {
        Self(Format::Repacked(weights.view()))
    }
}

impl<'a> Operand<'a> {
    /// A region of `f16` or `bf16`.
    pub(crate) fn dense(region: Region<'a>) -> Self {
        Self(Format::Dense(region))
    }
}

impl Operand<'_> {
    pub(crate) fn dtype(&self) -> DType {
        match &self.0 {
            Format::Dense(region) => region.dtype,
            Format::Nvfp4(_) => DType::Nvfp4,
            Format::Fp8(_) => DType::Fp8,
            Format::Mxfp4(_) => DType::Mxfp4,
            Format::Int4(_) => DType::Int4,
            Format::Repacked(view) => view.weights.dtype(),
        }
    }

    /// The values as the caller shaped them, for checks and errors.
    pub(crate) fn values(&self, names: &Names) -> Argument<'_> {
        self.stored().input(names.values)
    }

    fn stored(&self) -> &Region<'_> {
        match &self.0 {
            Format::Dense(region) => region,
            Format::Nvfp4(tensor) => &tensor.values,
            Format::Fp8(tensor) => &tensor.codes,
            Format::Mxfp4(tensor) => &tensor.blocks,
            Format::Int4(tensor) => &tensor.words,
            Format::Repacked(view) => &view.shape,
        }
    }

    /// The dimensions of `[.., rows, K]`, however it is packed.
    pub(crate) fn rank(&self) -> usize {
        self.stored().shape().len().saturating_sub(matches!(self.0, Format::Mxfp4(_)).into())
    }

    /// The rows of each matrix, however it is packed. The rank is at least 2.
    pub(crate) fn rows(&self) -> usize {
        match &self.0 {
            Format::Int4(tensor) => tensor.sizes()[0],
            _ => self.stored().shape()[self.rank() - 2],
        }
    }

    pub(crate) fn arguments(&self, names: &Names) -> [Option<Argument<'_>>; 3] {
        match &self.0 {
            Format::Dense(_) => [Some(self.values(names)), None, None],
            Format::Nvfp4(tensor) => tensor.arguments(names),
            Format::Fp8(tensor) => tensor.arguments(names),
            Format::Mxfp4(tensor) => tensor.arguments(names),
            Format::Int4(tensor) => tensor.arguments(names),
            Format::Repacked(view) => view.arguments(names),
        }
    }

    pub(crate) fn check(&self, names: &Names) -> Result<Checked> {
        let in_place =
            |values, format, extent| Ok(Checked::in_place(Input { values, format, repacked: false }, extent));
        match &self.0 {
            Format::Dense(region) => {
                let (values, extent) = self.values(names).matrices()?;
                in_place(values, problem::Format::Dense(region.dtype), extent)
            }
            Format::Nvfp4(tensor) => {
                let packed = tensor.check(names)?;
                in_place(packed.values, problem::Format::Nvfp4(packed.scales), packed.extent)
            }
            Format::Fp8(tensor) => tensor.check(names),
            Format::Mxfp4(tensor) => tensor.check(names),
            Format::Int4(tensor) => tensor.check(names),
            Format::Repacked(view) => Ok(view.checked()),
        }
    }

    /// As [`check`](Self::check), with the rules that only activations have.
    pub(super) fn check_as_activations(&self, names: &Names) -> Result<Checked> {
        match &self.0 {
            Format::Fp8(tensor) => tensor.check_as_activations(names)?,
            Format::Repacked(_) => {
                return Err(ArgumentKind::Layout.error(names.values, "is repacked", "only weights can be"));
            }
            Format::Dense(_) | Format::Nvfp4(_) | Format::Mxfp4(_) | Format::Int4(_) => {}
        }
        self.check(names)
    }

    pub(crate) fn global_scale(&self, names: &Names, groups: u32) -> Result<GlobalScale> {
        match &self.0 {
            Format::Dense(_) | Format::Fp8(_) | Format::Mxfp4(_) | Format::Int4(_) => Ok(GlobalScale::NONE),
            Format::Nvfp4(tensor) => tensor.check_global_scale(names, groups),
            Format::Repacked(view) => view.check_global_scale(names, groups),
        }
    }

    /// Those of an [`Nvfp4`] tensor that were given as a view.
    pub(crate) fn global_scales_on_device(&self) -> Option<View<'_, f32>> {
        if let Format::Nvfp4(tensor) = &self.0 { tensor.global_scale.on_device() } else { None }
    }
}
