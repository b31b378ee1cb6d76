//! RMSNorm's reference and its accuracy rule.

use super::exact_row;
use crate::reference::compare::Element;
use crate::reference::{Expected, Invalid, Pick, Values, require, require_len};

/// The relative error allowed for computing a norm in f32.
const F32_ERROR: f64 = 4e-6;

/// The parameters of an RMSNorm, `x * rsqrt(mean(x²) + eps) * (offset + weight)`.
#[derive(Clone, Copy, Debug)]
pub struct NormWeights<'a> {
    pub(super) weight: &'a [f32],
    pub(super) eps: f32,
    pub(super) offset: f32,
}

impl<'a> NormWeights<'a> {
    /// `weight` is `[D]`, and the offset is 0.
    pub fn new(weight: &'a [f32], eps: f32) -> Self {
        Self { weight, eps, offset: 0.0 }
    }

    /// Adds `offset` to every weight.
    #[must_use]
    pub fn offset(self, offset: f32) -> Self {
        Self { offset, ..self }
    }

    pub(super) fn check(&self, width: usize) -> Result<(), Invalid> {
        let eps = self.eps;
        require!(eps.is_finite() && eps >= 0.0, "eps is {eps}, but must be finite and at least 0");
        require_len("the norm's weight", self.weight.len(), &[width])
    }

    /// Normalises a row whose elements may each be off by their slack.
    pub(super) fn apply(&self, row: &mut [Element]) {
        let mean_square = |of: fn(&Element) -> f64| {
            row.iter().map(|element| of(element).powi(2)).sum::<f64>() / row.len() as f64
        };
        let rms = (mean_square(|element| element.value) + f64::from(self.eps)).sqrt();
        // By the triangle inequality, the errors move the root mean square by no more than their own.
        let least_rms = (rms - mean_square(|element| element.slack).sqrt()).max(0.0);
        for (element, &weight) in row.iter_mut().zip(self.weight) {
            let gain = f64::from(self.offset) + f64::from(weight);
            let largest = (element.value.abs() + element.slack) / least_rms * gain.abs();
            element.value *= gain / rms;
            element.slack = largest * (1.0 + F32_ERROR) - element.value.abs();
        }
    }
}

/// RMSNorm along each row, after an optional residual add.
///
/// ```
/// use ferrofuse::reference::{NormWeights, Pick, RmsNorm};
///
/// let (x, weights) = (vec![1.0, -7.0], NormWeights::new(&[4.0, 9.0], 0.0).offset(1.0));
/// assert_eq!(RmsNorm::new(&x, weights, [1, 2]).evaluate(Pick::All)?.out.to_vec(), [1.0, -14.0]);
/// # Ok::<(), ferrofuse::reference::Invalid>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct RmsNorm<'a> {
    x: Values<'a>,
    weights: NormWeights<'a>,
    shape: [usize; 2],
    residual: Option<Values<'a>>,
}

/// What an RMSNorm should write.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ExpectedRmsNorm {
    /// The normalised rows.
    pub out: Expected,
    /// The residual after the add, if there is one.
    pub residual: Option<Expected>,
}

impl<'a> RmsNorm<'a> {
    /// `shape` is `[rows, D]`.
    pub fn new(x: impl Into<Values<'a>>, weights: NormWeights<'a>, shape: [usize; 2]) -> Self {
        Self { x: x.into(), weights, shape, residual: None }
    }

    /// Normalises `residual + x` instead, after rounding it to the residual's type.
    #[must_use]
    pub fn residual(self, residual: impl Into<Values<'a>>) -> Self {
        Self { residual: Some(residual.into()), ..self }
    }

    /// Evaluates the picked rows.
    ///
    /// An element of the output may be off by one unit in the last place, plus 4e-6 of its value. The residual must
    /// be the correctly rounded sum.
    ///
    /// # Errors
    /// If a slice does not fit the shape, eps is negative or not finite, or a picked row is out of range.
    pub fn evaluate(&self, rows: Pick<'_>) -> Result<ExpectedRmsNorm, Invalid> {
        let [count, width] = self.shape;
        self.x.require_shape("x", &self.shape)?;
        self.residual.iter().try_for_each(|residual| residual.require_shape("residual", &self.shape))?;
        self.weights.check(width)?;

        let (mut out, mut stored) = (Vec::new(), Vec::new());
        for index in rows.indices("row", count)? {
            let mut row = exact_row(self.x, index, width);
            if let Some(residual) = self.residual {
                for element in &mut row {
                    element.value =
                        as_stored(element.value + f64::from(residual.get(element.offset)), residual);
                }
                stored.extend_from_slice(&row);
            }
            self.weights.apply(&mut row);
            out.append(&mut row);
        }
        let axes = [("rows", count), ("columns", width)];
        Ok(ExpectedRmsNorm {
            out: Expected::new(&axes, out, 1.0),
            residual: self.residual.map(|_| Expected::new(&axes, stored, 0.0)),
        })
    }
}

/// `value` as a tensor of this type holds it, which is infinite if it is too large.
fn as_stored(value: f64, tensor: Values<'_>) -> f64 {
    let precision = tensor.precision();
    let rounded = precision.round(value);
    if rounded.abs() <= precision.largest { rounded } else { value * f64::INFINITY }
}
