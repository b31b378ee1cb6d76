//! The references for a router's top-k and for a whole mixture of experts, with their accuracy rules.

use half::{bf16, f16};
use rayon::prelude::*;

use super::compare::Element;
use super::values::Precision;
use super::{DualGemm, Expected, Invalid, Linear, Pick, Values, require, require_len, sum_pairs};
use crate::{Activation, GateUpLayout, RouterScores};

/// The relative error allowed in a router's weight whose logit is the largest.
const WEIGHT_ERROR: f64 = 8e-6;
/// The relative error allowed in each term of the weighted sum, for its weight and for adding in f32.
const SUM_ERROR: f64 = 2e-5;
/// The relative error allowed in the gated product before it is rounded, for the activation's own arithmetic.
const ACTIVATION_ERROR: f64 = 1e-5;

/// What a router should choose.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ExpectedRoute {
    /// `[T, k]`. They must be met exactly.
    pub ids: Vec<i32>,
    /// `[T, k]`.
    pub weights: Expected,
}

/// Each token's `k` largest logits in falling order, the lowest id first among equals, and their weights. `shape` is the
/// logits' `[T, E]`.
///
/// A weight may be off by `8e-6 + 2⁻²² d` of itself, where `d` is how far its logit lies below the largest. One that is
/// below f32's normal range may be zero.
///
/// # Errors
/// If the logits do not fit `shape`, `k` is not from 1 to `E`, or a row holds NaN or +inf, or has no finite logit.
pub fn route<'a>(
    logits: impl Into<Values<'a>>,
    shape: [usize; 2],
    k: usize,
    scores: RouterScores,
) -> Result<ExpectedRoute, Invalid> {
    let (logits, [tokens, experts]) = (logits.into(), shape);
    logits.require_shape("logits", &shape)?;
    require!((1..=experts).contains(&k), "k is {k}, but must be from 1 to {experts}");
    let (mut ids, mut weights) = (Vec::new(), Vec::new());
    for token in 0..tokens {
        // Adding zero makes both zeros equal.
        let row = Vec::from_iter(logits.row(token, experts).into_iter().map(|logit| f64::from(logit) + 0.0));
        let mut order = Vec::from_iter(0..experts);
        order.sort_by(|&left, &right| row[right].total_cmp(&row[left]));
        let largest = row[order[0]];
        require!(
            largest.is_finite() && !row.iter().any(|logit| logit.is_nan()),
            "row {token} of the logits holds NaN or +inf, or has no finite logit"
        );
        let among = match scores {
            RouterScores::Softmax => experts,
            RouterScores::RenormalizedSoftmax => k,
        };
        let total: f64 = order[..among].iter().map(|&id| (row[id] - largest).exp()).sum();
        for &id in &order[..k] {
            let value = (row[id] - largest).exp() / total;
            let relative = if value > 0.0 { WEIGHT_ERROR + (largest - row[id]) / 2f64.powi(22) } else { 0.0 };
            let slack = relative * value + f64::from(f32::MIN_POSITIVE);
            weights.push(Element { offset: ids.len(), value, slack });
            ids.push(id as i32);
        }
    }
    Ok(ExpectedRoute { ids, weights: Expected::new(&[("tokens", tokens), ("choices", k)], weights, 0.0) })
}

/// A mixture of experts: `out[t] = residual[t] + Σ weights[t, j] * down[e](gated[e](x[t]))`, where `e` is `ids[t, j]`.
#[derive(Clone, Copy, Debug)]
pub struct Experts<'a> {
    x: Values<'a>,
    /// Each of these three is the gate's, up's and down's.
    projections: [Values<'a>; 3],
    /// If the first two are one tensor: how it holds them.
    gate_up: Option<GateUpLayout>,
    alphas: [&'a [f32]; 3],
    biases: [Option<&'a [f32]>; 3],
    sizes: [usize; 4],
    ids: &'a [i32],
    weights: &'a [f32],
    activation: Activation,
    limit: Option<f32>,
    residual: Option<Values<'a>>,
}

impl<'a> Experts<'a> {
    /// `sizes` is `[T, E, N, K]`. `x` is `[T, K]` in f16 or bf16, and `projections` are the gate and up of `[E, N, K]` and
    /// down of `[E, K, N]`. `ids` and `weights` are `[T, k]`, and a choice whose id names no expert adds nothing.
    pub fn new(
        x: impl Into<Values<'a>>,
        (ids, weights): (&'a [i32], &'a [f32]),
        projections: [Values<'a>; 3],
        sizes: [usize; 4],
    ) -> Self {
        Self {
            x: x.into(),
            projections,
            gate_up: None,
            alphas: [&[1.0]; 3],
            biases: [None; 3],
            sizes,
            ids,
            weights,
            activation: Activation::Silu,
            limit: None,
            residual: None,
        }
    }

    /// As [`new`](Self::new), for gate and up in one tensor of `[E, 2 N, K]`.
    pub fn from_gate_up(
        x: impl Into<Values<'a>>,
        routing: (&'a [i32], &'a [f32]),
        [gate_up, down]: [Values<'a>; 2],
        layout: GateUpLayout,
        sizes: [usize; 4],
    ) -> Self {
        Self { gate_up: Some(layout), ..Self::new(x, routing, [gate_up, gate_up, down], sizes) }
    }

    /// Scales the three products, as global scales do. Each is one number, or one for each expert.
    #[must_use]
    pub fn alphas(self, alphas: [&'a [f32]; 3]) -> Self {
        Self { alphas, ..self }
    }

    /// Adds biases to the three products. Each has a row for every expert, or one for all.
    #[must_use]
    pub fn biases(self, biases: [Option<&'a [f32]>; 3]) -> Self {
        Self { biases, ..self }
    }

    /// Sets the activation, which is SiLU by default.
    #[must_use]
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// As [`DualGemm::limit`].
    #[must_use]
    pub fn limit(self, limit: f32) -> Self {
        Self { limit: Some(limit), ..self }
    }

    /// Adds a residual of `[T, K]`.
    #[must_use]
    pub fn residual(self, residual: impl Into<Values<'a>>) -> Self {
        Self { residual: Some(residual.into()), ..self }
    }

    /// Evaluates the picked tokens and columns.
    ///
    /// The gated product is rounded to `x`'s type. Before that it may be off as a [`DualGemm`]'s may, and where that could
    /// round it the other way, the result may differ by what that changes. An expert's result may be off as a [`Linear`]'s
    /// may in `x`'s type. Their weighted sum may be off by 2e-5 of its terms, and by one unit in its last place.
    ///
    /// # Errors
    /// If `x` is not 16-bit, a slice does not fit the sizes, a picked index is out of range, or the limit is not finite and
    /// above zero.
    pub fn evaluate(&self, tokens: Pick<'_>, columns: Pick<'_>) -> Result<Expected, Invalid> {
        let [count, experts, n, width] = self.sizes;
        require!(matches!(self.x, Values::F16(_) | Values::Bf16(_)), "x must be f16 or bf16");
        self.x.require_shape("x", &[count, width])?;
        self.residual.iter().try_for_each(|residual| residual.require_shape("residual", &[count, width]))?;
        let k = self.ids.len().checked_div(count).unwrap_or(0);
        require_len("ids", self.ids.len(), &[count, k])?;
        require_len("weights", self.weights.len(), &[count, k])?;
        let (tokens, columns) = (tokens.indices("token", count)?, columns.indices("column", width)?);

        // The picked tokens' choices, sorted by expert, are the rows of two grouped problems.
        let exists = |&choice: &usize| usize::try_from(self.ids[choice]).is_ok_and(|id| id < experts);
        let mut choices =
            Vec::from_iter(tokens.iter().flat_map(|token| token * k..(token + 1) * k).filter(exists));
        choices.sort_by_key(|&choice| self.ids[choice]);
        let first_of =
            |expert| choices.partition_point(|&choice| (self.ids[choice] as usize) < expert) as i32;
        let offsets = Vec::from_iter((0..=experts).map(first_of));
        let (hidden, doubts) = self.gated(choices.iter().map(|choice| choice / k), &offsets)?;
        let mut down = Linear::new(hidden.values(), self.projections[2], [choices.len(), width, n])
            .grouped(&offsets)
            .alpha(self.alphas[2]);
        if let Some(bias) = self.biases[2] {
            down = down.bias(bias);
        }

        let term = |Element { offset, value, slack }: Element| {
            let (row, column) = (offset / width, offset % width);
            let (choice, expert) = (choices[row], self.ids[choices[row]] as usize);
            let weights = self.projections[2].row(expert * width + column, n);
            let alpha = f64::from(self.alphas[2][expert % self.alphas[2].len()]).abs();
            let slack = slack + alpha * sum_pairs(&doubts[row * n..][..n], &weights, |x, y| x * y.abs());
            let slack = slack + self.x.precision().ulp(value.abs() + slack) + SUM_ERROR * value.abs();
            let weight = f64::from(self.weights[choice]);
            (choice / k * width + column, weight * value, weight.abs() * slack)
        };
        let terms: Vec<_> = down
            .evaluate(Pick::All, Pick::Only(&columns))?
            .into_elements()
            .into_par_iter()
            .map(term)
            .collect();

        let start = |offset| {
            let value = self.residual.map_or(0.0, |residual| f64::from(residual.get(offset)));
            Element { offset, value, slack: SUM_ERROR * value.abs() }
        };
        let offsets =
            tokens.iter().flat_map(|token| columns.iter().map(move |column| token * width + column));
        let mut sums = Vec::from_iter(offsets.map(start));
        for (offset, value, slack) in terms {
            let place = sums.partition_point(|sum| sum.offset < offset);
            sums[place].value += value;
            sums[place].slack += slack;
        }
        Ok(Expected::new(&[("tokens", count), ("columns", width)], sums, 1.0))
    }

    /// The rounded gated product of these tokens' rows, and how far a correct kernel's may lie from each element.
    fn gated(
        &self,
        tokens: impl Iterator<Item = usize>,
        offsets: &[i32],
    ) -> Result<(Rounded, Vec<f64>), Invalid> {
        let ([_, _, n, width], [gate, up, _]) = (self.sizes, self.projections);
        let rows = offsets[offsets.len() - 1] as usize;
        let a = Rounded::like(self.x, tokens.flat_map(|token| self.x.row(token, width)).map(f64::from));
        let operands = match self.gate_up {
            Some(layout) => DualGemm::from_gate_up(a.values(), gate, layout, [rows, n, width]),
            None => DualGemm::new(a.values(), gate, up, [rows, n, width]),
        };
        let mut gated = operands
            .grouped(offsets)
            .alphas(self.alphas[0], self.alphas[1])
            .biases(self.biases[0], self.biases[1])
            .activation(self.activation);
        if let Some(limit) = self.limit {
            gated = gated.limit(limit);
        }
        let mut elements = gated.evaluate(Pick::All, Pick::All)?.into_elements();
        elements.sort_unstable_by_key(|element| element.offset);
        let precision = self.x.precision();
        let doubts = Vec::from_iter(elements.iter().map(|element| doubt(precision, element)));
        Ok((Rounded::like(self.x, elements.iter().map(|element| precision.round(element.value))), doubts))
    }
}

/// The most by which an element's rounding changes if it is first moved by all its slack. It is usually zero.
fn doubt(precision: Precision, element: &Element) -> f64 {
    let slack = element.slack + ACTIVATION_ERROR * element.value.abs();
    let change = |by: f64| (precision.round(element.value + by) - precision.round(element.value)).abs();
    change(slack).max(change(-slack))
}

/// Values in `x`'s type, which decides how the GEMMs' references round some weights.
enum Rounded {
    F16(Vec<f16>),
    Bf16(Vec<bf16>),
}

impl Rounded {
    fn like(x: Values<'_>, values: impl Iterator<Item = f64>) -> Self {
        match x {
            Values::F16(_) => Self::F16(values.map(f16::from_f64).collect()),
            _ => Self::Bf16(values.map(bf16::from_f64).collect()),
        }
    }

    fn values(&self) -> Values<'_> {
        match self {
            Self::F16(values) => values.into(),
            Self::Bf16(values) => values.into(),
        }
    }
}
