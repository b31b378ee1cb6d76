//! Correctly rounded division.

use crate::ptx::math::{fma, rcp};

/// A divisor, ready for any number of divisions of three instructions each. `div.rn` would be a call.
#[derive(Clone, Copy)]
pub struct Reciprocal {
    divisor: f32,
    reciprocal: f32,
}

impl Reciprocal {
    #[inline(always)]
    pub fn of(divisor: f32) -> Self {
        let estimate = rcp(divisor);
        Self { divisor, reciprocal: fma(fma(estimate, -divisor, 1.0), estimate, estimate) }
    }

    /// As [`of`](Self::of), worked out by the compiler.
    #[inline(always)]
    pub const fn of_constant(divisor: f32) -> Self {
        Self { divisor, reciprocal: 1.0 / divisor }
    }

    /// `x / divisor`. One correction by the exact remainder rounds it correctly (Markstein), unless that remainder
    /// underflows. A quotient that overflows is NaN.
    #[inline(always)]
    pub fn divide(self, x: f32) -> f32 {
        let estimate = x * self.reciprocal;
        fma(fma(estimate, self.divisor, -x), -self.reciprocal, estimate)
    }
}
