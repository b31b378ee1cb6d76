//! An RMSNorm ahead of a GEMM, and the error that rounding the normalised A to 16 bits may cause.
//!
//! A bound on all possible roundings, half a unit for each element with every sign against us, would be a
//! sixth of a typical result in bf16 at K = 4,096, and would let a wrong norm pass. So the roundings that a
//! kernel may do are carried out here, and a result may be as far off as they make it.

use super::{Row, magnitude};
use crate::reference::values::Precision;
use crate::reference::{Invalid, Values, dot, require, require_len};

/// `x * rsqrt(mean(x²) + eps) * (offset + weight)` along each row.
#[derive(Clone, Copy, Debug)]
pub(super) struct Norm<'a> {
    pub weight: &'a [f32],
    pub eps: f32,
    pub offset: f32,
}

/// What one way of rounding does to each element of a normalised row: it adds `shift`, give or take `doubt`.
pub(super) struct Rounding {
    shift: Vec<f64>,
    /// Zero unless the element is so near a tie that f32 arithmetic may round it either way.
    doubt: Vec<f64>,
}

impl Norm<'_> {
    pub fn check(&self, a: Values<'_>, k: usize) -> Result<(), Invalid> {
        require!(!matches!(a, Values::Nvfp4 { .. }), "a is NVFP4, which cannot be normalised");
        require!(!matches!(a, Values::Fp8(_)), "a is FP8, which cannot be normalised");
        require!(
            self.eps >= 0.0 && self.eps.is_finite(),
            "eps is {}, but must be finite and at least 0",
            self.eps
        );
        require_len("the norm's weight", self.weight.len(), &[k])
    }

    /// Normalises a row whose type has this `precision`. Before it is rounded, a kernel's f32 value of an element
    /// may be off by the share `f32_error`.
    pub fn apply(&self, x: &[f64], precision: Precision, f32_error: f64) -> Row {
        let mean_square = x.iter().map(|x| x * x).sum::<f64>() / x.len() as f64;
        let inverse_rms = (mean_square + f64::from(self.eps)).sqrt().recip();
        let factors = self.weight.iter().map(|&weight| f64::from(self.offset) + f64::from(weight));
        let weighted: Vec<f64> = x.iter().zip(factors).map(|(x, factor)| x * factor).collect();

        // Each weighted element is multiplied by `before`, rounded, and multiplied by `after`.
        let rounding = |before: f64, after: f64| {
            let element = |&weighted: &f64| {
                let exact = weighted * before;
                let [low, high] = [-f32_error, f32_error].map(|error| precision.round(exact * (1.0 + error)));
                (((low + high) / 2.0 - exact) * after, (high - low) / 2.0 * after)
            };
            let (shift, doubt) = weighted.iter().map(element).unzip();
            Rounding { shift, doubt }
        };
        Row {
            values: weighted.iter().map(|weighted| weighted * inverse_rms).collect(),
            // A norm kernel rounds its result. A GEMM that folds the norm in scales by 1/rms in its epilogue.
            roundings: vec![rounding(inverse_rms, 1.0), rounding(1.0, inverse_rms)],
        }
    }
}

impl Rounding {
    /// The most that this rounding changes the row's dot product with `weights`.
    pub fn effect(&self, weights: &[f32]) -> f64 {
        dot(&self.shift, weights).abs() + magnitude(&self.doubt, weights)
    }
}
