//! A tensor seen as a stack of matrices.

use ferrofuse_gpu::abi;

use super::Argument;
use crate::{DType, Result};

/// Where a stack of matrices lies. Strides are in elements, and 0 along a dimension of one index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Matrices {
    pub address: u64,
    pub matrix_stride: u64,
    pub row_stride: u64,
}

impl Matrices {
    /// As kernels take it, with strides in bytes.
    pub fn to_abi(self, dtype: DType) -> abi::Matrix {
        let bytes = dtype.bytes() as u64;
        abi::Matrix {
            address: self.address,
            row_stride: self.row_stride * bytes,
            batch_stride: self.matrix_stride * bytes,
        }
    }

    /// The same rows as one tall matrix, if one stride walks them. Each matrix has `rows` of them.
    pub fn folded(self, rows: u32) -> Option<Self> {
        let row_stride = if rows == 1 { self.matrix_stride } else { self.row_stride };
        (rows == 1 || self.matrix_stride == u64::from(rows) * self.row_stride).then_some(Self {
            address: self.address,
            matrix_stride: 0,
            row_stride,
        })
    }
}

/// How many matrices there are, and their size. A vector is one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub matrices: u32,
    pub rows: u32,
    pub columns: u32,
}

impl Extent {
    /// The number of elements. Two sizes may have any product if the third is 0.
    pub fn len(self) -> u128 {
        u128::from(self.matrices) * u128::from(self.rows) * u128::from(self.columns)
    }
}

impl Argument<'_> {
    /// The last two dimensions as matrices, stacked along all the others.
    pub fn matrices(&self) -> Result<(Matrices, Extent)> {
        let (leading, rows, columns) = match *self.shape() {
            [] => return Err(self.bad_shape("it must have at least one dimension")),
            [columns] => (&[][..], 1, columns),
            [ref leading @ .., rows, columns] => (leading, rows, columns),
        };
        self.expect_rows()?;
        let Some(matrix_stride) = self.layout.folded_stride(leading.len()) else {
            return Err(self.bad_strides("one stride must walk all dimensions before its last two"));
        };
        let count = leading.iter().product();
        self.count(count * rows)?;
        let row_stride = if rows > 1 { self.stride(leading.len()) } else { 0 };
        Ok((
            Matrices { address: self.address, matrix_stride: matrix_stride as u64, row_stride },
            Extent { matrices: self.count(count)?, rows: self.count(rows)?, columns: self.count(columns)? },
        ))
    }

    /// Requires `like`'s shape, but with `last` as the last size. `meaning` says what that is.
    pub fn expect_shape_like(&self, like: &Argument<'_>, last: usize, meaning: &str) -> Result<()> {
        let leading = like.shape().split_last().map_or(&[][..], |(_, leading)| leading);
        if self.shape().split_last() == Some((&last, leading)) {
            return Ok(());
        }
        let shape = [leading, &[last]].concat();
        Err(self.bad_shape(format!("it must be {shape:?} (the rows of `{}`, by {meaning})", like.name)))
    }
}
