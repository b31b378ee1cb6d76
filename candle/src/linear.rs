//! The linear layer and the gated one.

use candle_core::{Module, Result, Shape, Tensor, bail};
use ferrofuse::{Activation, DualGemm, GateUpLayout};

use crate::Weights;
use crate::launch::{Launch, Output, tensor, with_type};

/// Passes `$bias`, an `Option<Tensor>` of any float type, to the method `$method` of `$call`.
macro_rules! add_bias {
    ($launch:ident, $call:ident.$method:ident($bias:expr)) => {
        if let Some(bias) = $bias {
            $call = with_type!("bias" = bias, Float B => $call.$method($launch.view::<B>(stringify!($method), bias)?));
        }
    };
}
pub(crate) use add_bias;

/// `x Wᵀ + bias`, as `candle_nn::Linear`, with weights in any format. `x` is f16 or bf16, and `[.., K]`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Linear {
    pub(crate) weights: Weights,
    pub(crate) bias: Option<Tensor>,
}

impl Linear {
    /// The bias is `[N]`, or `[experts, N]`, in any float type.
    pub fn new(weights: impl Into<Weights>, bias: Option<Tensor>) -> Self {
        Self { weights: weights.into(), bias }
    }

    fn run<T: Output>(&self, x: &Tensor) -> Result<Tensor> {
        let mut launch = Launch::beside("x", x)?;
        let output = launch.run::<T, _>(with_width(x, self.weights.rows())?, |launch, out| {
            let (x, weights) = (launch.view::<T>("x", x)?, self.weights.operand(launch, "weights")?);
            let mut call = ferrofuse::Linear::new(x, weights, out);
            add_bias!(launch, call.bias(&self.bias));
            Ok(call)
        });
        output.map(tensor)
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        with_type!("x" = x, Float16 T => self.run::<T>(&as_rows(x)?))
    }
}

/// The first half of a gated MLP, `silu(x gateᵀ) * (x upᵀ)`, in one kernel. `x` is f16 or bf16, and `[.., K]`.
#[derive(Clone, Debug)]
#[must_use]
pub struct GatedLinear {
    pub(crate) projections: Projections,
    pub(crate) activation: Activation,
    pub(crate) limit: Option<f32>,
}

#[derive(Clone, Debug)]
pub(crate) enum Projections {
    Apart { gate: Linear, up: Linear },
    Together(Linear, GateUpLayout),
}

impl GatedLinear {
    /// `gate` and `up` have one shape and one format.
    pub fn new(gate: Linear, up: Linear) -> Self {
        Self { projections: Projections::Apart { gate, up }, activation: Activation::Silu, limit: None }
    }

    /// Takes gate and up as one projection of 2N rows. Its bias is laid out in the same way.
    pub fn from_gate_up(gate_up: Linear, layout: GateUpLayout) -> Self {
        Self {
            projections: Projections::Together(gate_up, layout),
            activation: Activation::Silu,
            limit: None,
        }
    }

    /// Replaces SiLU.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Before the activation, holds the gate to at most `limit`, and up to within `±limit`.
    pub fn limit(self, limit: f32) -> Self {
        Self { limit: Some(limit), ..self }
    }

    fn run<T: Output>(&self, x: &Tensor) -> Result<Tensor> {
        let width = match &self.projections {
            Projections::Apart { gate, .. } => gate.weights.rows(),
            Projections::Together(gate_up, _) => gate_up.weights.rows() / 2,
        };
        let mut launch = Launch::beside("x", x)?;
        let output = launch.run::<T, _>(with_width(x, width)?, |launch, out| {
            let x = launch.view::<T>("x", x)?;
            let mut call;
            match &self.projections {
                Projections::Apart { gate, up } => {
                    let weights = (gate.weights.operand(launch, "gate")?, up.weights.operand(launch, "up")?);
                    call = DualGemm::new(x, weights.0, weights.1, out);
                    add_bias!(launch, call.gate_bias(&gate.bias));
                    add_bias!(launch, call.up_bias(&up.bias));
                }
                Projections::Together(gate_up, layout) => {
                    call =
                        DualGemm::from_gate_up(x, gate_up.weights.operand(launch, "gate_up")?, *layout, out);
                    add_bias!(launch, call.gate_up_bias(&gate_up.bias));
                }
            }
            if let Some(limit) = self.limit {
                call = call.limit(limit);
            }
            Ok(call.activation(self.activation))
        });
        output.map(tensor)
    }
}

impl Module for GatedLinear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        with_type!("x" = x, Float16 T => self.run::<T>(&as_rows(x)?))
    }
}

/// `x` itself if its rows are contiguous and evenly spaced, which is what a GEMM reads, and otherwise a copy.
pub(crate) fn as_rows(x: &Tensor) -> Result<Tensor> {
    let mut steps = x.dims().iter().zip(x.stride()).rev();
    let is_row_contiguous = steps.next().is_none_or(|(&size, &stride)| size == 1 || stride == 1);
    let leading = steps.filter(|&(&size, _)| size != 1);
    let is_even =
        leading.clone().zip(leading.skip(1)).all(|((size, inner), (_, &outer))| outer == size * inner);
    if is_row_contiguous && is_even { Ok(x.clone()) } else { x.contiguous() }
}

/// `x`'s shape with another last dimension.
fn with_width(x: &Tensor, width: usize) -> Result<Shape> {
    let Some((_, leading)) = x.dims().split_last() else { bail!("`x` is a scalar, but it must be [.., K]") };
    Ok([leading, &[width]].concat().into())
}
