//! The fused dual GEMM of a gated MLP: the public call.

use super::Operand;
use super::call::{Gemm, Weights, gemm_methods};
use crate::{Activation, Float, Float16, Scalar, View, ViewMut};

/// How one tensor of `2 N` rows holds both the gate and the up projection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GateUpLayout {
    /// The first `N` rows are the gate, as in Phi.
    Halves,
    /// The even rows are the gate, as in gpt-oss.
    Interleaved,
}

/// `C = silu(alpha1 * A gateᵀ) * (alpha2 * A upᵀ)`, in `f32`, rounded once. Options give it other
/// [activations](Self::activation), a [limit](Self::limit) and [biases](Self::gate_bias).
///
/// | Form | `a` | `gate` and `up` | `c` |
/// |---|---|---|---|
/// | Plain | `[.., K]` | `[N, K]` | `[.., N]` |
/// | Batched | `[L, M, K]` | `[L, N, K]` | `[L, M, N]` |
/// | [Grouped](Self::group_offsets) | `[M, K]` | `[G, N, K]` | `[M, N]` |
///
/// The weights have `a`'s type or are [`Nvfp4`](crate::Nvfp4); `a` may be NVFP4 too if they are. `c` is `f16` or `bf16`,
/// whatever the others are. Each last stride is 1, and all other strides are free, except that one stride must
/// walk all the dimensions before a tensor's last two.
///
/// ```
/// use ferrofuse::{Buffer, Device, DualGemm, SimulatorOptions, bf16};
///
/// let stream = Device::simulator(SimulatorOptions::new()).stream()?;
/// let (m, n, k) = (4, 32, 64);
/// let a = Buffer::from_slice(&stream, &vec![bf16::ONE; m * k], &[m, k])?;
/// // Gate and up may be two tensors, or the halves of one.
/// let weights = Buffer::from_slice(&stream, &vec![bf16::from_f32(0.25); 2 * n * k], &[2 * n, k])?;
/// let (gate, up) = (weights.view().slice(0, ..n)?, weights.view().slice(0, n..)?);
/// let mut c = Buffer::<bf16>::zeros(&stream, &[m, n])?;
///
/// DualGemm::new(&a, gate, up, &mut c).run(&stream)?;
/// assert_eq!(c.to_vec(&stream)?[0].to_f32(), 256.0); // silu(16) * 16
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "an operation does nothing until it is run"]
pub struct DualGemm<'a>(Gemm<'a>);

impl<'a> DualGemm<'a> {
    /// Describes the call, with both alphas 1. Nothing is checked until it is planned or run.
    pub fn new<T: Float16>(
        a: impl Into<Operand<'a>>,
        gate: impl Into<Operand<'a>>,
        up: impl Into<Operand<'a>>,
        c: impl Into<ViewMut<'a, T>>,
    ) -> Self {
        Self(Gemm::new(a.into(), Weights::GateAndUp([gate.into(), up.into()]), c.into().region))
    }

    /// As [`new`](Self::new), for gate and up in one tensor of `[.., 2 N, K]`. It may have any format and scale
    /// layout, and its global scale serves both.
    pub fn from_gate_up<T: Float16>(
        a: impl Into<Operand<'a>>,
        gate_up: impl Into<Operand<'a>>,
        layout: GateUpLayout,
        c: impl Into<ViewMut<'a, T>>,
    ) -> Self {
        Self(Gemm::new(a.into(), Weights::GateUp(gate_up.into(), layout), c.into().region))
    }

    /// Scales the gate's product by `alpha1` and the up product by `alpha2`, on top of any global scales. In the
    /// grouped form, a view may hold one alpha for each group.
    pub fn alphas(mut self, alpha1: impl Into<Scalar<'a>>, alpha2: impl Into<Scalar<'a>>) -> Self {
        self.0.alphas = [alpha1.into(), alpha2.into()];
        self
    }

    /// Chooses the gate's function. It is SiLU by default.
    pub fn activation(mut self, activation: Activation) -> Self {
        self.0.activation = activation;
        self
    }

    /// Holds the gate below `limit`, and up within `±limit`, after their biases. It is finite and positive.
    pub fn limit(mut self, limit: f32) -> Self {
        self.0.limit = Some(limit);
        self
    }

    /// Adds a bias to the gate's product, after its alpha. It is `[N]`, or has a row for each batch or group.
    pub fn gate_bias<T: Float>(mut self, bias: impl Into<View<'a, T>>) -> Self {
        self.0.slot_biases[0] = Some(bias.into().region);
        self
    }

    /// As [`gate_bias`](Self::gate_bias), for the up product.
    pub fn up_bias<T: Float>(mut self, bias: impl Into<View<'a, T>>) -> Self {
        self.0.slot_biases[1] = Some(bias.into().region);
        self
    }

    /// Gives both biases as `2 N` values, laid out as the rows of [`from_gate_up`](Self::from_gate_up)'s tensor.
    pub fn gate_up_bias<T: Float>(mut self, bias: impl Into<View<'a, T>>) -> Self {
        self.0.bias = Some(bias.into().region);
        self
    }
}

gemm_methods!(DualGemm, "gate");
