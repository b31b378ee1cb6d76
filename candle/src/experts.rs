//! The expert block.

use candle_core::{Error, Result, Tensor, bail};
use ferrofuse::{Element, RouterScores, Routing, View};

use crate::launch::{Launch, Output, tensor, with_type};
use crate::linear::{Projections, add_bias, as_rows};
use crate::{GatedLinear, Linear};

/// A mixture of experts. Each token goes through the gated MLPs that its router chose, and their results are weighted
/// and added. The routing stays on the GPU, so the host never waits for it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Experts {
    gated: GatedLinear,
    down: Linear,
}

impl Experts {
    /// Every weight and bias has the experts as its first dimension: gate and up are `[experts, N, K]`, and down is
    /// `[experts, K, N]`.
    pub fn new(gated: GatedLinear, down: Linear) -> Self {
        Self { gated, down }
    }

    /// Sends each token of `x`, `[.., K]`, to the `k` experts with the largest `logits`, `[.., experts]`.
    pub fn forward_top_k(
        &self,
        x: &Tensor,
        logits: &Tensor,
        k: usize,
        scores: RouterScores,
    ) -> Result<Tensor> {
        let (x, logits) = (&as_rows(x)?, &as_rows(logits)?);
        let mut launch = Launch::beside("x", x)?;
        let routing = with_type!("logits" = logits, Float T => {
            Routing::top_k(matrix::<T>(&mut launch, "logits", logits)?, k, scores)
        });
        with_type!("x" = x, Float16 T => self.run::<T>(launch, x, routing))
    }

    /// For any other router: `ids` (u32 or i32) and `weights` are `[.., k]`. An id that is no expert's adds nothing.
    pub fn forward_routed(&self, x: &Tensor, ids: &Tensor, weights: &Tensor) -> Result<Tensor> {
        let (x, ids, weights) = (&as_rows(x)?, &as_rows(ids)?, &as_rows(weights)?);
        let mut launch = Launch::beside("x", x)?;
        let ids = matrix::<i32>(&mut launch, "ids", ids)?;
        let routing = with_type!("weights" = weights, Float T => {
            Routing::given(ids, matrix::<T>(&mut launch, "weights", weights)?)
        });
        with_type!("x" = x, Float16 T => self.run::<T>(launch, x, routing))
    }

    fn run<'a, T: Output>(
        &'a self,
        mut launch: Launch<'a>,
        x: &'a Tensor,
        routing: Routing<'a>,
    ) -> Result<Tensor> {
        let output = launch.run::<T, _>(x.shape().clone(), |launch, out| {
            let (x, down) = (matrix::<T>(launch, "x", x)?, self.down.weights.operand(launch, "down")?);
            let out = out.reshape(x.shape()).map_err(Error::wrap)?;
            let mut call;
            match &self.gated.projections {
                Projections::Apart { gate, up } => {
                    let weights = (gate.weights.operand(launch, "gate")?, up.weights.operand(launch, "up")?);
                    call = ferrofuse::Experts::new(x, routing, weights.0, weights.1, down, out);
                    add_bias!(launch, call.gate_bias(&gate.bias));
                    add_bias!(launch, call.up_bias(&up.bias));
                }
                Projections::Together(gate_up, layout) => {
                    let weights = gate_up.weights.operand(launch, "gate_up")?;
                    call = ferrofuse::Experts::from_gate_up(x, routing, weights, *layout, down, out);
                    add_bias!(launch, call.gate_up_bias(&gate_up.bias));
                }
            }
            add_bias!(launch, call.down_bias(&self.down.bias));
            if let Some(limit) = self.gated.limit {
                call = call.limit(limit);
            }
            Ok(call.activation(self.gated.activation))
        });
        output.map(tensor)
    }
}

/// `tensor` with one row for each token.
fn matrix<'a, T: Element>(launch: &mut Launch<'a>, name: &str, tensor: &'a Tensor) -> Result<View<'a, T>> {
    let Some((&width, leading)) = tensor.dims().split_last() else {
        bail!("`{name}` is a scalar, but it must have a row for each token")
    };
    launch.view::<T>(name, tensor)?.reshape(&[leading.iter().product(), width]).map_err(Error::wrap)
}
