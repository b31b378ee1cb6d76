//! How an FP8 tensor is described, and the checks of that description.

use super::{Checked, Names};
use crate::ops::gemm::{Format, Fp8Scales, Input};
use crate::runtime::memory::{Argument, Extent, Matrices, Region};
use crate::{ArgumentKind, Float, Result, View};

/// The side of a block of values that share a scale.
const BLOCK: usize = 128;

/// An FP8 tensor `[.., rows, K]`: e4m3fn codes, one to a byte, and their scales. An element is its code **times**
/// its scale, whether a checkpoint calls that `weight_scale` or `weight_scale_inv`.
///
/// The constructor says which codes share a scale. The scales are `f32`, `bf16` or `f16`.
///
/// ```
/// use ferrofuse::{Fp8, View};
///
/// let codes = View::<u8>::placeholder(&[4096, 1000])?;
/// let per_channel = Fp8::per_row(codes, View::<f32>::placeholder(&[4096, 1])?);
/// let as_deepseek = Fp8::per_block(codes, View::<f32>::placeholder(&[32, 8])?);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Fp8<'a> {
    pub(crate) codes: Region<'a>,
    pub(super) scales: Region<'a>,
    pub(super) granularity: Granularity,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Granularity {
    Tensor,
    Row,
    Block,
    RowBlock,
}

impl<'a> Fp8<'a> {
    /// `scale` holds one value, or one for each matrix, under any shape.
    pub fn per_tensor<T: Float>(codes: impl Into<View<'a, u8>>, scale: impl Into<View<'a, T>>) -> Self {
        Self { codes: codes.into().region, scales: scale.into().region, granularity: Granularity::Tensor }
    }

    /// `scales` is `[.., rows]` or `[.., rows, 1]`: one for each output channel, or for each token.
    pub fn per_row<T: Float>(codes: impl Into<View<'a, u8>>, scales: impl Into<View<'a, T>>) -> Self {
        Self { granularity: Granularity::Row, ..Self::per_tensor(codes, scales) }
    }

    /// `scales` is `[.., ceil(rows/128), ceil(K/128)]`: one for each block of 128 by 128. Only weights are scaled so.
    pub fn per_block<T: Float>(codes: impl Into<View<'a, u8>>, scales: impl Into<View<'a, T>>) -> Self {
        Self { granularity: Granularity::Block, ..Self::per_tensor(codes, scales) }
    }

    /// `scales` is `[.., rows, ceil(K/128)]`: one for each 128 values of a row, as activations have beside weights
    /// that are scaled [per block](Self::per_block).
    pub fn per_row_block<T: Float>(codes: impl Into<View<'a, u8>>, scales: impl Into<View<'a, T>>) -> Self {
        Self { granularity: Granularity::RowBlock, ..Self::per_tensor(codes, scales) }
    }
}

impl Fp8<'_> {
    pub(crate) fn arguments(&self, names: &Names) -> [Option<Argument<'_>>; 3] {
        [Some(self.codes.input(names.values)), Some(self.scales.input(names.scales)), None]
    }

    pub(crate) fn check(&self, names: &Names) -> Result<Checked> {
        let (codes, scales) = (self.codes.input(names.values), self.scales.input(names.scales));
        let (values, extent) = codes.matrices()?;
        let (place, rows_shift, along_k) = match self.granularity {
            Granularity::Tensor => (per_tensor(&scales, extent)?, 31, false),
            Granularity::Row => (per_row(&scales, &codes, extent)?, 0, false),
            Granularity::Block => (per_block(&scales, &codes)?, BLOCK.ilog2(), true),
            Granularity::RowBlock => {
                scales.expect_shape_like(&codes, (extent.columns as usize).div_ceil(BLOCK), "ceil(K/128)")?;
                (scales.matrices()?.0, 0, true)
            }
        };
        let format = Format::Fp8(Fp8Scales { values: place, dtype: scales.dtype, rows_shift, along_k });
        Ok(Checked::in_place(Input { values, format, repacked: false }, extent))
    }

    /// Refuses the scaling that activations cannot have.
    pub(crate) fn check_as_activations(&self, names: &Names) -> Result<()> {
        if self.granularity != Granularity::Block {
            return Ok(());
        }
        let rule = "activations have one scale, one for each row, or one for each 128 values of a row";
        Err(ArgumentKind::Layout.error(names.scales, "has one for each block of 128 by 128", rule))
    }
}

fn per_tensor(scale: &Argument<'_>, extent: Extent) -> Result<Matrices> {
    let scalars = scale.scalars(extent.matrices)?;
    Ok(Matrices { address: scalars.address, matrix_stride: scalars.stride.into(), row_stride: 0 })
}

fn per_row(scales: &Argument<'_>, codes: &Argument<'_>, extent: Extent) -> Result<Matrices> {
    let rows = &codes.shape()[..codes.shape().len() - 1];
    if scales.shape() != rows && scales.shape().split_last() != Some((&1, rows)) {
        let rule = format!("it must be {rows:?}, or that by 1 (a scale for each row of `{}`)", codes.name);
        return Err(scales.bad_shape(rule));
    }
    let leading = rows.len().saturating_sub(1);
    let Some(matrix_stride) = scales.layout.folded_stride(leading) else {
        return Err(scales.bad_strides("one stride must walk its matrices"));
    };
    let row_stride = if extent.rows > 1 { scales.stride(leading) } else { 0 };
    Ok(Matrices { address: scales.address, matrix_stride: matrix_stride as u64, row_stride })
}

fn per_block(scales: &Argument<'_>, codes: &Argument<'_>) -> Result<Matrices> {
    let leading = codes.shape().len().saturating_sub(2);
    let expected = || {
        let size = |(dim, &size): (usize, &usize)| if dim < leading { size } else { size.div_ceil(BLOCK) };
        codes.shape().iter().enumerate().map(size)
    };
    if !scales.shape().iter().copied().eq(expected()) {
        let (shape, name) = (Vec::from_iter(expected()), codes.name);
        return Err(scales.bad_shape(format!("it must be {shape:?} (the blocks of 128 by 128 in `{name}`)")));
    }
    Ok(scales.matrices()?.0)
}
