//! The dual GEMM's reference and its accuracy rule.

use std::f64::consts::FRAC_2_PI;

use super::{Bounded, Form, Gemm, Norm, Projection};
use crate::reference::{Expected, Invalid, Pick, Values, require};
use crate::{Activation, GateUpLayout};

/// The absolute error allowed in the factor between 0 and 1 that an activation puts on its gate: one rounding
/// to f32 of a number near 1. It matters only far below zero, where the factor underflows.
const FACTOR_ERROR: f64 = f32::EPSILON as f64 / 2.0;

/// The gated product of `G = alpha1 * A B1^T + bias1` and `U = alpha2 * A B2^T + bias2`: plain, batched or
/// grouped. By default it is `C = silu(G) * U`.
#[derive(Clone, Copy, Debug)]
pub struct DualGemm<'a> {
    gemm: Gemm<'a>,
    /// Gate and up.
    projections: [Projection<'a>; 2],
    activation: Activation,
    limit: Option<f32>,
}

impl<'a> DualGemm<'a> {
    /// The plain form, with `sizes` of `[M, N, K]`: `a` is `[M, K]`, and `b1` and `b2` are `[N, K]`.
    pub fn new(
        a: impl Into<Values<'a>>,
        b1: impl Into<Values<'a>>,
        b2: impl Into<Values<'a>>,
        sizes: [usize; 3],
    ) -> Self {
        let gate = Projection::new(["b1", "alpha1", "bias1"], b1.into());
        let up = Projection::new(["b2", "alpha2", "bias2"], b2.into());
        let gemm = Gemm::new(a.into(), sizes);
        Self { gemm, projections: [gate, up], activation: Activation::Silu, limit: None }
    }

    /// As [`new`](Self::new), for gate and up in one tensor of `[2 N, K]`.
    pub fn from_gate_up(
        a: impl Into<Values<'a>>,
        gate_up: impl Into<Values<'a>>,
        layout: GateUpLayout,
        sizes: [usize; 3],
    ) -> Self {
        let gate_up = gate_up.into();
        let mut problem = Self::new(a, gate_up, gate_up, sizes);
        for (half, projection) in problem.projections.iter_mut().enumerate() {
            (projection.names[0], projection.half) = ("gate_up", Some((layout, half)));
        }
        problem
    }

    /// The batched form: every operand, and the result, has a leading dimension of `batch`.
    #[must_use]
    pub fn batched(mut self, batch: usize) -> Self {
        self.gemm.form = Form::Batched(batch);
        self
    }

    /// The grouped form: the weights are `[G, N, K]`, and rows `offsets[g]..offsets[g + 1]` use pair `g`.
    /// Rows in no group are not evaluated.
    #[must_use]
    pub fn grouped(mut self, offsets: &'a [i32]) -> Self {
        self.gemm.form = Form::Grouped(offsets);
        self
    }

    /// Sets the alphas, which are 1 by default. Each is one number, or one per pair of weights.
    #[must_use]
    pub fn alphas(mut self, alpha1: &'a [f32], alpha2: &'a [f32]) -> Self {
        (self.projections[0].alpha, self.projections[1].alpha) = (alpha1, alpha2);
        self
    }

    /// Adds biases to the gate and to the up projection, after their alphas. Each is `[N]`, or `[N]` for each pair
    /// of weights.
    #[must_use]
    pub fn biases(mut self, bias1: Option<&'a [f32]>, bias2: Option<&'a [f32]>) -> Self {
        (self.projections[0].bias, self.projections[1].bias) = (bias1, bias2);
        self
    }

    /// Sets the activation, which is SiLU by default.
    #[must_use]
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Holds `G` to at most `limit`, and `U` to `-limit..=limit`, ahead of the activation. A NaN stays a NaN.
    #[must_use]
    pub fn limit(self, limit: f32) -> Self {
        Self { limit: Some(limit), ..self }
    }

    /// First normalises each row of A, as [`Linear::rms_norm`](super::Linear::rms_norm) does.
    #[must_use]
    pub fn rms_norm(mut self, weight: &'a [f32], eps: f32, offset: f32) -> Self {
        self.gemm.norm = Some(Norm { weight, eps, offset });
        self
    }

    /// Evaluates the picked rows and columns of C. Rows are counted through the whole batch.
    ///
    /// For SiLU with no limit, bias or norm, an element may be off by one unit in the last place, plus
    /// `e * (|A||B1|^T |up| + |A||B2|^T |silu(gate)|)` for accumulating in f32, alphas included. `e` is 4e-6 up to
    /// K 8,192, and grows in proportion beyond. It is 5e-4 if A and the weights are both FP8.
    ///
    /// Otherwise `G` and `U` may each be off as a [`Linear`](super::Linear::evaluate) may before its rounding. An
    /// element may be off by as much as that can move it through the limit and the activation, plus one unit in
    /// the last place, plus 2⁻²⁴ of what it would be if the activation let all of `G` through.
    ///
    /// # Errors
    /// If a slice does not fit the sizes, an offset or a picked index is out of range, or the limit is not finite
    /// and above zero.
    pub fn evaluate(&self, rows: Pick<'_>, columns: Pick<'_>) -> Result<Expected, Invalid> {
        if let Some(limit) = self.limit {
            require!(limit > 0.0 && limit.is_finite(), "limit is {limit}, but must be finite and above 0");
        }
        let is_plain_silu = (self.activation, self.limit) == (Activation::Silu, None)
            && self.gemm.norm.is_none()
            && self.projections.iter().all(|projection| projection.bias.is_none());
        self.gemm.evaluate(&self.projections, [rows, columns], |_, [gate, up]| {
            if is_plain_silu { plain_silu(gate, up) } else { self.gated(gate, up) }
        })
    }

    fn gated(&self, gate: Bounded, up: Bounded) -> Bounded {
        let limit = self.limit.map_or(f64::INFINITY, f64::from);
        let gate = gate.map(|gate| gate.clamp(f64::NEG_INFINITY, limit));
        let mut activated = gate.map(|gate| activate(self.activation, gate));
        activated.error += FACTOR_ERROR * gate.value.abs();
        let shift = if self.activation == Activation::GptOss { 1.0 } else { 0.0 };
        let up = up.map(|up| up.clamp(-limit, limit) + shift);
        Bounded {
            value: activated.value * up.value,
            error: activated.error * (up.value.abs() + up.error) + up.error * activated.value.abs(),
        }
    }
}

/// To first order, with SiLU's slope taken as 1.
fn plain_silu(gate: Bounded, up: Bounded) -> Bounded {
    let silu = activate(Activation::Silu, gate.value);
    Bounded { value: silu * up.value, error: gate.error * up.value.abs() + up.error * silu.abs() }
}

/// Each activation as its model defines it, and not in the one form that the kernels share.
fn activate(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::GeluTanh => 0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh()),
        Activation::GptOss => x / (1.0 + (-1.702 * x).exp()),
    }
}

impl Bounded {
    /// Applies `function`. The new error is the most that it changes from the value to either end of the old one.
    fn map(self, function: impl Fn(f64) -> f64) -> Self {
        let value = function(self.value);
        let change = |error: f64| (function(self.value + error) - value).abs();
        Self { value, error: change(-self.error).max(change(self.error)) }
    }
}
