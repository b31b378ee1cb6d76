//! The table of a rotary position embedding, and its checks.

use super::problem::Angles;
use crate::runtime::memory::{Argument, Extent, Region};
use crate::{ArgumentKind, Result, View};

/// The cosines and sines of a rotary position embedding, and the columns of a head that they rotate.
///
/// The caller computes the table, so it can hold any scaling of the frequencies, such as llama3's or YaRN's. A
/// table with `R / 2` columns rotates `R` values of each head. By default these are the first `R`, in pairs
/// `(i, i + R / 2)`, as in Llama.
#[derive(Clone, Copy, Debug)]
pub struct RopeTable<'a> {
    cos: Region<'a>,
    sin: Region<'a>,
    interleaved: bool,
    start: usize,
}

impl<'a> RopeTable<'a> {
    /// `cos` and `sin` are `[positions, R / 2]`, with a last stride of 1. They may be halves of one tensor.
    pub fn new(cos: impl Into<View<'a, f32>>, sin: impl Into<View<'a, f32>>) -> Self {
        Self { cos: cos.into().region, sin: sin.into().region, interleaved: false, start: 0 }
    }

    /// Pairs neighbours, `(2i, 2i + 1)`, as GPT-J does.
    #[must_use]
    pub fn interleaved(self, interleaved: bool) -> Self {
        Self { interleaved, ..self }
    }

    /// Rotates columns `start..start + R` of each head.
    #[must_use]
    pub fn start(self, start: usize) -> Self {
        Self { start, ..self }
    }
}

/// A table, with the position of each token in it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rotation<'a> {
    pub table: RopeTable<'a>,
    pub positions: Region<'a>,
}

impl Rotation<'_> {
    pub fn arguments(&self) -> [Argument<'_>; 3] {
        [self.table.cos.input("cos"), self.table.sin.input("sin"), self.positions.input("positions")]
    }

    /// Checks it for a `[T, H, D]` tensor of this extent.
    pub fn check(&self, heads: Extent) -> Result<Angles> {
        let ([cos, sin, positions], RopeTable { interleaved, start, .. }) = (self.arguments(), self.table);
        let head_dim = heads.columns as usize;
        let &[rows, pairs] = cos.shape() else {
            return Err(cos.bad_shape("it must be [positions, R / 2]"));
        };
        if !(1..=head_dim / 2).contains(&pairs) {
            let rule = format!("it must have from 1 to {} columns, one for each rotated pair", head_dim / 2);
            return Err(cos.bad_shape(rule));
        }
        if start > head_dim - 2 * pairs {
            let rule = format!("the {} rotated columns must lie within a head of {head_dim}", 2 * pairs);
            return Err(ArgumentKind::Value.error("start", format!("is {start}"), rule));
        }
        sin.expect_shape(cos.shape(), "as `cos`")?;
        Ok(Angles {
            tables: [cos.matrices()?.0, sin.matrices()?.0],
            rows: rows as u32,
            pairs: pairs as u32,
            start: start as u32,
            interleaved,
            positions: positions.vector(heads.matrices as usize, "a position for each token")?,
        })
    }
}
