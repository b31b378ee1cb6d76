//! A linear layer: the public call.

use super::Operand;
use super::call::{Gemm, Weights, gemm_methods};
use crate::{Float, Scalar, View, ViewMut};

/// `C = alpha * A Wᵀ + bias + residual`, in `f32`, rounded once.
///
/// | Form | `a` | `weights` | `c` |
/// |---|---|---|---|
/// | Plain | `[.., K]` | `[N, K]` | `[.., N]` |
/// | Batched | `[L, M, K]` | `[L, N, K]` | `[L, M, N]` |
/// | [Grouped](Self::group_offsets) | `[M, K]` | `[G, N, K]` | `[M, N]` |
///
/// Types and strides are as for [`DualGemm`](crate::DualGemm), except that `c` may also be `f32`.
///
/// ```
/// use ferrofuse::{Buffer, Device, Linear, SimulatorOptions, bf16};
///
/// let stream = Device::simulator(SimulatorOptions::new()).stream()?;
/// let (m, n, k) = (4, 32, 64);
/// let a = Buffer::from_slice(&stream, &vec![bf16::ONE; m * k], &[m, k])?;
/// let weights = Buffer::from_slice(&stream, &vec![bf16::from_f32(0.25); n * k], &[n, k])?;
/// let bias = Buffer::from_slice(&stream, &vec![0.5f32; n], &[n])?;
/// let mut hidden = Buffer::from_slice(&stream, &vec![bf16::ONE; m * n], &[m, n])?;
///
/// Linear::new(&a, &weights, &mut hidden).bias(&bias).accumulate(true).run(&stream)?;
/// assert_eq!(hidden.to_vec(&stream)?[0].to_f32(), 17.5); // 16 + 0.5 + 1
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "an operation does nothing until it is run"]
pub struct Linear<'a>(Gemm<'a>);

impl<'a> Linear<'a> {
    /// Describes the call, with an alpha of 1. Nothing is checked until it is planned or run.
    pub fn new<T: Float>(
        a: impl Into<Operand<'a>>,
        weights: impl Into<Operand<'a>>,
        c: impl Into<ViewMut<'a, T>>,
    ) -> Self {
        Self(Gemm::new(a.into(), Weights::Linear(weights.into()), c.into().region))
    }

    /// Scales the product, on top of any global scales. In the grouped form, a view may hold one alpha for each group.
    pub fn alpha(mut self, alpha: impl Into<Scalar<'a>>) -> Self {
        self.0.alphas[0] = alpha.into();
        self
    }

    /// Adds a bias, which is `[N]`, or has a row for each batch or group.
    pub fn bias<T: Float>(mut self, bias: impl Into<View<'a, T>>) -> Self {
        self.0.bias = Some(bias.into().region);
        self
    }

    /// Adds a residual of `c`'s shape. To add `c` itself, use [`accumulate`](Self::accumulate).
    pub fn residual<T: Float>(mut self, residual: impl Into<View<'a, T>>) -> Self {
        self.0.residual = Some(residual.into().region);
        self
    }

    /// Adds the result to what `c` holds.
    pub fn accumulate(mut self, accumulate: bool) -> Self {
        self.0.accumulate = accumulate;
        self
    }
}

gemm_methods!(Linear, "weights");
