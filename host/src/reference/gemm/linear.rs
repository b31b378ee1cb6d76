//! The linear layer's reference and its accuracy rule.

use super::{Bounded, Form, Gemm, Norm, Projection};
use crate::reference::{Expected, Invalid, Pick, Values};

/// `C = alpha * A B^T + bias + residual`: plain, batched or grouped.
///
/// ```
/// use ferrofuse::reference::{Linear, Pick};
///
/// let (a, b) = (vec![1.0, 2.0], vec![3.0, 4.0]);
/// let expected = Linear::new(&a, &b, [1, 1, 2]).bias(&[0.5]).evaluate(Pick::All, Pick::All)?;
/// assert_eq!(expected.to_vec(), [11.5]);
/// # Ok::<(), ferrofuse::reference::Invalid>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Linear<'a> {
    gemm: Gemm<'a>,
    projection: Projection<'a>,
    residual: Option<Values<'a>>,
}

impl<'a> Linear<'a> {
    /// The plain form, with `sizes` of `[M, N, K]`: `a` is `[M, K]`, and `b` is `[N, K]`.
    pub fn new(a: impl Into<Values<'a>>, b: impl Into<Values<'a>>, sizes: [usize; 3]) -> Self {
        let projection = Projection::new(["b", "alpha", "bias"], b.into());
        Self { gemm: Gemm::new(a.into(), sizes), projection, residual: None }
    }

    /// The batched form: A, the weights, the residual and the result have a leading dimension of `batch`.
    #[must_use]
    pub fn batched(mut self, batch: usize) -> Self {
        self.gemm.form = Form::Batched(batch);
        self
    }

    /// The grouped form: the weights are `[G, N, K]`, and rows `offsets[g]..offsets[g + 1]` use matrix `g`.
    /// Rows in no group are not evaluated.
    #[must_use]
    pub fn grouped(mut self, offsets: &'a [i32]) -> Self {
        self.gemm.form = Form::Grouped(offsets);
        self
    }

    /// Sets alpha, which is 1 by default. It is one number, or one for each weight matrix.
    #[must_use]
    pub fn alpha(mut self, alpha: &'a [f32]) -> Self {
        self.projection.alpha = alpha;
        self
    }

    /// Adds a bias: `[N]`, or `[N]` for each weight matrix.
    #[must_use]
    pub fn bias(mut self, bias: &'a [f32]) -> Self {
        self.projection.bias = Some(bias);
        self
    }

    /// Adds a residual, which has the result's shape.
    #[must_use]
    pub fn residual(self, residual: impl Into<Values<'a>>) -> Self {
        Self { residual: Some(residual.into()), ..self }
    }

    /// First replaces each row `x` of A with `x * rsqrt(mean(x²) + eps) * (offset + weight)`, where `weight` is
    /// `[K]`.
    ///
    /// A kernel may round each element once to A's type, either before or after it divides by the root mean square.
    /// The accuracy rule grows by the larger of the two changes that these roundings make to the product, and its
    /// unit in the last place is then that of the largest result allowed.
    #[must_use]
    pub fn rms_norm(mut self, weight: &'a [f32], eps: f32, offset: f32) -> Self {
        self.gemm.norm = Some(Norm { weight, eps, offset });
        self
    }

    /// Evaluates the picked rows and columns of C. Rows are counted through the whole batch.
    ///
    /// An element may be off by one unit in the last place of the result's type, which may be f32, plus
    /// `e * (|alpha| |A||B|^T + |bias| + |residual|)` for accumulating in f32. `e` is 4e-6 up to K 8,192, and grows
    /// in proportion beyond. For the product of FP8 A and FP8 weights it is 5e-4.
    ///
    /// # Errors
    /// If a slice does not fit the sizes, or an offset or a picked index is out of range.
    pub fn evaluate(&self, rows: Pick<'_>, columns: Pick<'_>) -> Result<Expected, Invalid> {
        let [m, n, _] = self.gemm.sizes;
        if let Some(residual) = self.residual {
            residual.require_shape("residual", &[self.gemm.batch(), m, n])?;
        }
        self.gemm.evaluate(&[self.projection], [rows, columns], |offset, [sum]| {
            let Some(residual) = self.residual else { return sum };
            let residual = f64::from(residual.get(offset));
            let error = sum.error + self.gemm.accumulation_error() * residual.abs();
            Bounded { value: sum.value + residual, error }
        })
    }
}
