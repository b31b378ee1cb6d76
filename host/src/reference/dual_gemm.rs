//! The dual GEMM's reference and its accuracy rule.

use std::ops::Range;

use rayon::prelude::*;

use super::compare::Element;
use super::pick::within;
use super::{Expected, Invalid, Pick, Values, dot, ranges, require, sum_pairs};

/// Rows of A that are decoded together, and stay in cache while the weights pass by.
const ROW_BLOCK: usize = 64;

/// `C = silu(alpha1 * A B1^T) * (alpha2 * A B2^T)`, plain, batched or grouped.
#[derive(Clone, Copy, Debug)]
pub struct DualGemm<'a> {
    a: Values<'a>,
    b1: Values<'a>,
    b2: Values<'a>,
    sizes: [usize; 3],
    form: Form<'a>,
    alphas: [&'a [f32]; 2],
}

#[derive(Clone, Copy, Debug)]
enum Form<'a> {
    Batched(usize),
    Grouped(&'a [i32]),
}

impl<'a> DualGemm<'a> {
    /// The plain form, with `sizes` of `[M, N, K]`: `a` is `[M, K]`, and `b1` and `b2` are `[N, K]`.
    pub fn new(
        a: impl Into<Values<'a>>,
        b1: impl Into<Values<'a>>,
        b2: impl Into<Values<'a>>,
        sizes: [usize; 3],
    ) -> Self {
        Self { a: a.into(), b1: b1.into(), b2: b2.into(), sizes, form: Form::Batched(1), alphas: [&[1.0]; 2] }
    }

    /// The batched form: every operand, and the result, has a leading dimension of `batch`.
    #[must_use]
    pub fn batched(self, batch: usize) -> Self {
        Self { form: Form::Batched(batch), ..self }
    }

    /// The grouped form: the weights are `[G, N, K]`, and rows `offsets[g]..offsets[g + 1]` use pair `g`.
    /// Rows in no group are not evaluated.
    #[must_use]
    pub fn grouped(self, offsets: &'a [i32]) -> Self {
        Self { form: Form::Grouped(offsets), ..self }
    }

    /// Sets the alphas, which are 1 by default. Each is one number, or one per pair of weights.
    #[must_use]
    pub fn alphas(self, alpha1: &'a [f32], alpha2: &'a [f32]) -> Self {
        Self { alphas: [alpha1, alpha2], ..self }
    }

    /// Evaluates the picked rows and columns of C. Rows are counted through the whole batch.
    ///
    /// An element may be off by one unit in the last place, plus `e * (|A||B1|^T |up| + |A||B2|^T
    /// |silu(gate)|)` for the f32 sums, alphas included. `e` is 4e-6 up to K 8,192, and grows in proportion
    /// beyond.
    ///
    /// # Errors
    /// If a slice does not fit the sizes, or an offset or a picked index is out of range.
    pub fn evaluate(&self, rows: Pick<'_>, columns: Pick<'_>) -> Result<Expected, Invalid> {
        let [m, n, k] = self.sizes;
        let (batch, groups): (usize, Vec<Range<usize>>) = match self.form {
            Form::Batched(batch) => (batch, (0..batch).map(|index| index * m..(index + 1) * m).collect()),
            Form::Grouped(offsets) => (1, ranges("group_offsets", offsets, m)?),
        };
        self.a.require_shape("a", &[batch, m, k])?;
        self.b1.require_shape("b1", &[groups.len(), n, k])?;
        self.b2.require_shape("b2", &[groups.len(), n, k])?;
        for (name, count) in [("alpha1", self.alphas[0].len()), ("alpha2", self.alphas[1].len())] {
            require!(
                count == 1 || count == groups.len(),
                "{name} has {count} values, not 1 or {}",
                groups.len()
            );
        }

        let (rows, columns) = (rows.indices("row", batch * m)?, columns.indices("column", n)?);
        let elements = (groups.par_iter().enumerate())
            .flat_map(|(group, range)| {
                within(&rows, range).par_chunks(ROW_BLOCK).map(move |block| (group, block))
            })
            .flat_map_iter(|(group, block)| self.block(group, block, &columns))
            .collect();
        let axes = [("batches", batch), ("rows", m), ("columns", n)];
        Ok(Expected::new(&axes[usize::from(batch == 1)..], elements, 1.0))
    }

    /// The elements at `rows` and `columns`, all of which use the weights of `group`.
    fn block(&self, group: usize, rows: &[usize], columns: &[usize]) -> Vec<Element> {
        let [_, n, k] = self.sizes;
        let [alpha1, alpha2] = self.alphas.map(|alphas| f64::from(alphas[group % alphas.len()]));
        let e = 4e-6 * (k as f64 / 8192.0).max(1.0);
        let magnitude = |x: &[f32], y: &[f32]| sum_pairs(x, y, |x, y| (x * y).abs());
        let a_rows: Vec<Vec<f32>> = rows.iter().map(|&row| self.a.row(row, k)).collect();
        let column = |&column: &usize| {
            let (b1, b2) = (self.b1.row(group * n + column, k), self.b2.row(group * n + column, k));
            rows.iter().zip(&a_rows).map(move |(row, a)| {
                let (gate, up) = (alpha1 * dot(a, &b1), alpha2 * dot(a, &b2));
                let silu = gate / (1.0 + (-gate).exp());
                let spread =
                    (alpha1 * magnitude(a, &b1) * up).abs() + (alpha2 * magnitude(a, &b2) * silu).abs();
                Element { offset: row * n + column, value: silu * up, slack: e * spread }
            })
        };
        columns.par_iter().flat_map_iter(column).collect()
    }
}
