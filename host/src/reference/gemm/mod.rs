//! What the references of the dual GEMM and the linear layer share: the forms, and `alpha * A Wᵀ + bias` with a
//! bound on its error. Each of the two adds its epilogue.

mod dual;
mod linear;
mod norm;

use std::ops::Range;

pub use dual::DualGemm;
pub use linear::Linear;
use norm::{Norm, Rounding};
use rayon::prelude::*;

use super::compare::Element;
use super::pick::within;
use super::{Expected, Invalid, Pick, Values, dot, ranges, require, sum_pairs};
use crate::GateUpLayout;

/// Rows of A that are decoded together, and stay in cache while the weights pass by.
const ROW_BLOCK: usize = 64;

/// The error allowed for multiplying FP8 by FP8 on tensor cores, which add with few bits.
const FP8_ERROR: f64 = 5e-4;

/// A, and how its rows meet the weights.
#[derive(Clone, Copy, Debug)]
struct Gemm<'a> {
    a: Values<'a>,
    sizes: [usize; 3],
    form: Form<'a>,
    norm: Option<Norm<'a>>,
}

#[derive(Clone, Copy, Debug)]
enum Form<'a> {
    Batched(usize),
    Grouped(&'a [i32]),
}

/// One weight tensor with its alpha and its bias.
#[derive(Clone, Copy, Debug)]
struct Projection<'a> {
    /// The names of the three, for messages.
    names: [&'static str; 3],
    weights: Values<'a>,
    /// If the tensor holds both gate and up: how, and which of the two this is.
    half: Option<(GateUpLayout, usize)>,
    alpha: &'a [f32],
    bias: Option<&'a [f32]>,
}

/// An exact value, and how far from it a correct kernel's may be.
#[derive(Clone, Copy, Debug)]
struct Bounded {
    value: f64,
    error: f64,
}

/// One row of A as it is multiplied.
struct Row {
    values: Vec<f64>,
    /// The ways in which a kernel may round a normalised row. A row that is not normalised has none.
    roundings: Vec<Rounding>,
}

impl<'a> Gemm<'a> {
    fn new(a: Values<'a>, sizes: [usize; 3]) -> Self {
        Self { a, sizes, form: Form::Batched(1), norm: None }
    }

    /// The size of the leading dimension of A and of the result.
    fn batch(&self) -> usize {
        if let Form::Batched(batch) = self.form { batch } else { 1 }
    }

    /// The error allowed for accumulating in f32, as a share of the sum of the terms' magnitudes.
    fn accumulation_error(&self) -> f64 {
        4e-6 * (self.sizes[2] as f64 / 8192.0).max(1.0)
    }

    /// Evaluates the picked elements. `epilogue` gets an element's place in the result and its projections.
    fn evaluate<const P: usize>(
        &self,
        projections: &[Projection<'_>; P],
        [rows, columns]: [Pick<'_>; 2],
        epilogue: impl Fn(usize, [Bounded; P]) -> Bounded + Sync,
    ) -> Result<Expected, Invalid> {
        let (batch, [m, n, k]) = (self.batch(), self.sizes);
        let groups: Vec<Range<usize>> = match self.form {
            Form::Batched(_) => (0..batch).map(|index| index * m..(index + 1) * m).collect(),
            Form::Grouped(offsets) => ranges("group_offsets", offsets, m)?,
        };
        self.a.require_shape("a", &[batch, m, k])?;
        self.norm.iter().try_for_each(|norm| norm.check(self.a, k))?;
        projections.iter().try_for_each(|projection| projection.check([groups.len(), n, k]))?;

        let (rows, columns) = (rows.indices("row", batch * m)?, columns.indices("column", n)?);
        let block = |(group, rows): (usize, &[usize])| -> Vec<Element> {
            let a_rows: Vec<Row> = rows.iter().map(|&row| self.row(row)).collect();
            let column = |&column: &usize| {
                let weights = projections.each_ref().map(|it| it.weights.row(it.row([group, column], n), k));
                let epilogue = &epilogue;
                rows.iter().zip(&a_rows).map(move |(row, a)| {
                    let project = |p: usize| self.project(&projections[p], a, &weights[p], [group, column]);
                    let offset = row * n + column;
                    let Bounded { value, error } = epilogue(offset, std::array::from_fn(project));
                    Element { offset, value, slack: error }
                })
            };
            columns.par_iter().flat_map_iter(column).collect()
        };
        let elements = (groups.par_iter().enumerate())
            .flat_map(|(group, range)| {
                within(&rows, range).par_chunks(ROW_BLOCK).map(move |rows| (group, rows))
            })
            .flat_map_iter(block)
            .collect();
        let axes = [("batches", batch), ("rows", m), ("columns", n)];
        Ok(Expected::new(&axes[usize::from(batch == 1)..], elements, 1.0)
            .with_ulps_at_edge(self.norm.is_some()))
    }

    fn row(&self, index: usize) -> Row {
        let values: Vec<f64> = self.a.row(index, self.sizes[2]).into_iter().map(f64::from).collect();
        match &self.norm {
            Some(norm) => norm.apply(&values, self.a.precision(), self.accumulation_error()),
            None => Row { values, roundings: Vec::new() },
        }
    }

    /// `alpha * a · weights + bias`, where `weights` is that column's row of the group's matrix. The bias counts
    /// as one more term of the f32 sum.
    fn project(&self, of: &Projection<'_>, a: &Row, weights: &[f32], [group, column]: [usize; 2]) -> Bounded {
        let alpha = f64::from(of.alpha[group % of.alpha.len()]);
        let bias = of.bias.map(|bias| f64::from(bias[(group * self.sizes[1] + column) % bias.len()]));
        let product = alpha * dot(&a.values, weights);
        let magnitude = alpha.abs() * magnitude(&a.values, weights);
        let is_fp8 = matches!((self.a, of.weights), (Values::Fp8(_), Values::Fp8(_)));
        let share = if is_fp8 { FP8_ERROR } else { self.accumulation_error() };
        let rounding = a.roundings.iter().map(|rounding| rounding.effect(weights)).fold(0.0, f64::max);
        Bounded {
            value: bias.map_or(product, |bias| product + bias),
            error: share * magnitude
                + self.accumulation_error() * bias.map_or(0.0, f64::abs)
                + alpha.abs() * rounding,
        }
    }
}

impl<'a> Projection<'a> {
    fn new(names: [&'static str; 3], weights: Values<'a>) -> Self {
        Self { names, weights, half: None, alpha: &[1.0], bias: None }
    }

    /// The row of the tensor that gives a group's column, where C has `n` columns.
    fn row(&self, [group, column]: [usize; 2], n: usize) -> usize {
        match self.half {
            None => group * n + column,
            Some((GateUpLayout::Halves, half)) => (2 * group + half) * n + column,
            Some((GateUpLayout::Interleaved, half)) => 2 * (group * n + column) + half,
        }
    }

    fn check(&self, [groups, n, k]: [usize; 3]) -> Result<(), Invalid> {
        let [weights, alpha, bias] = self.names;
        self.weights.require_shape(
            weights,
            &[groups, if self.half.is_some() { n.saturating_mul(2) } else { n }, k],
        )?;
        let count = self.alpha.len();
        require!(count == 1 || count == groups, "{alpha} has {count} values, not 1 or {groups}");
        let count = self.bias.map_or(n, <[f32]>::len);
        require!(count == n || count == groups * n, "{bias} has {count} values, not {n} or {groups} x {n}");
        Ok(())
    }
}

/// The dot product with every term made positive.
fn magnitude(x: &[f64], y: &[f32]) -> f64 {
    sum_pairs(x, y, |x, y| (x * y).abs())
}
