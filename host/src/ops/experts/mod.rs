//! A whole mixture of experts: the public call and its checks.

mod problem;
mod routing;

use problem::{Problem, Sum};
use routing::rows_of;
pub use routing::{Route, RouterScores, Routing};

use crate::ops::formats::{Names, names};
use crate::ops::gemm::{self, Gemm, Weights};
use crate::ops::operation::{Call, operation_methods};
use crate::runtime::memory::{Argument, Arguments, Extent, Layout, Region};
use crate::{
    Activation, ArgumentKind, DType, Device, Embedding, Error, Float, Float16, GateUpLayout, Operand, Result,
    Status, View, ViewMut,
};

const X: &Names = names!("x");
const DOWN: &Names = names!("down");

/// The feed-forward block of a mixture of experts: `out[t] = Σ weight * down[e](act(gate[e] x[t]) * up[e] x[t])`, over the
/// experts `e` to which token `t` is [routed](Routing).
///
/// | `x`, `out` | `gate`, `up` | `down` |
/// |---|---|---|
/// | `[T, K]` | `[E, N, K]` | `[E, K, N]` |
///
/// The weights follow the rules of a grouped [`DualGemm`](crate::DualGemm) and [`Linear`](crate::Linear), and `down` may
/// have another format than the others. The gated product and each expert's result are rounded to `x`'s type. Their
/// weighted sum is in `f32`, in the order of the choices, and is rounded once. Nothing comes back to the host, so a
/// graph can replay the call with any routing, and the same inputs always give the same bits.
///
/// ```
/// use ferrofuse::{Buffer, Device, Experts, RouterScores, Routing, SimulatorOptions, bf16};
///
/// let stream = Device::simulator(SimulatorOptions::new()).stream()?;
/// let (experts, n, k) = (4, 32, 64);
/// let filled = |value, shape: &[usize]| {
///     Buffer::from_slice(&stream, &vec![bf16::from_f32(value); shape.iter().product()], shape)
/// };
/// let (x, logits) = (filled(1.0, &[3, k])?, filled(0.0, &[3, experts])?);
/// let (gate, up) = (filled(0.25, &[experts, n, k])?, filled(0.5, &[experts, n, k])?);
/// let down = filled(1.0 / 1024.0, &[experts, k, n])?;
/// let mut hidden = filled(1.0, &[3, k])?;
///
/// let routing = Routing::top_k(&logits, 2, RouterScores::RenormalizedSoftmax);
/// Experts::new(&x, routing, &gate, &up, &down, &mut hidden).accumulate(true).run(&stream)?;
/// assert_eq!(hidden.to_vec(&stream)?[0].to_f32(), 17.0); // 1 + silu(16) * 32 * n / 1024
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "an operation does nothing until it is run"]
pub struct Experts<'a> {
    routing: Routing<'a>,
    /// The gate and up with their options, the status word, and `x` as its A. Its C is `out`, until it is checked.
    gated: Gemm<'a>,
    down: Operand<'a>,
    down_bias: Option<Region<'a>>,
    residual: Option<Region<'a>>,
    accumulate: bool,
}

impl<'a> Experts<'a> {
    /// Describes the call. Nothing is checked until it is planned or run.
    pub fn new<T: Float16, O: Float>(
        x: impl Into<View<'a, T>>,
        routing: Routing<'a>,
        gate: impl Into<Operand<'a>>,
        up: impl Into<Operand<'a>>,
        down: impl Into<Operand<'a>>,
        out: impl Into<ViewMut<'a, O>>,
    ) -> Self {
        let weights = Weights::GateAndUp([gate.into(), up.into()]);
        Self::around(Gemm::new(Operand::from(x.into()), weights, out.into().region), routing, down.into())
    }

    /// As [`new`](Self::new), for gate and up in one tensor of `[E, 2 N, K]`.
    pub fn from_gate_up<T: Float16, O: Float>(
        x: impl Into<View<'a, T>>,
        routing: Routing<'a>,
        gate_up: impl Into<Operand<'a>>,
        layout: GateUpLayout,
        down: impl Into<Operand<'a>>,
        out: impl Into<ViewMut<'a, O>>,
    ) -> Self {
        let weights = Weights::GateUp(gate_up.into(), layout);
        Self::around(Gemm::new(Operand::from(x.into()), weights, out.into().region), routing, down.into())
    }

    fn around(gated: Gemm<'a>, routing: Routing<'a>, down: Operand<'a>) -> Self {
        let gated = Gemm { a_names: X, ..gated };
        Self { routing, gated, down, down_bias: None, residual: None, accumulate: false }
    }

    /// Chooses the gate's function. It is SiLU by default.
    pub fn activation(mut self, activation: Activation) -> Self {
        self.gated.activation = activation;
        self
    }

    /// Holds the gate below `limit`, and up within `±limit`, after their biases. It is finite and positive.
    pub fn limit(mut self, limit: f32) -> Self {
        self.gated.limit = Some(limit);
        self
    }

    /// Adds a bias of `[E, N]` to the gate's product.
    pub fn gate_bias<T: Float>(mut self, bias: impl Into<View<'a, T>>) -> Self {
        self.gated.slot_biases[0] = Some(bias.into().region);
        self
    }

    /// Adds a bias of `[E, N]` to the up product.
    pub fn up_bias<T: Float>(mut self, bias: impl Into<View<'a, T>>) -> Self {
        self.gated.slot_biases[1] = Some(bias.into().region);
        self
    }

    /// Gives both biases as `[E, 2 N]`, laid out as the rows of [`from_gate_up`](Self::from_gate_up)'s tensor.
    pub fn gate_up_bias<T: Float>(mut self, bias: impl Into<View<'a, T>>) -> Self {
        self.gated.bias = Some(bias.into().region);
        self
    }

    /// Adds a bias of `[E, K]` to each expert's result, before it is weighted.
    pub fn down_bias<T: Float>(mut self, bias: impl Into<View<'a, T>>) -> Self {
        self.down_bias = Some(bias.into().region);
        self
    }

    /// Adds a residual of `out`'s shape. To add `out` itself, use [`accumulate`](Self::accumulate).
    pub fn residual<T: Float>(mut self, residual: impl Into<View<'a, T>>) -> Self {
        self.residual = Some(residual.into().region);
        self
    }

    /// Adds the result to what `out` holds.
    pub fn accumulate(mut self, accumulate: bool) -> Self {
        self.accumulate = accumulate;
        self
    }

    /// Makes a token's bits independent of the other tokens, and of how many there are.
    pub fn batch_invariant(mut self, batch_invariant: bool) -> Self {
        self.gated.batch_invariant = batch_invariant;
        self
    }

    /// Reports bad expert ids and bad logits in `status`.
    pub fn status(mut self, status: &'a Status) -> Self {
        self.gated.status = Some(status.region());
        self
    }

    /// Loads every kernel that a call on activations and weights of these types can need, so that no later call waits for
    /// the driver's compiler.
    pub fn warm_up(device: &Device, x: DType, weights: DType) -> Result<()> {
        if !matches!(x, DType::F16 | DType::Bf16) {
            return Err(ArgumentKind::Type.error("x", format!("is {x}"), "it must be f16 or bf16"));
        }
        gemm::warm_up(device, x, ("gate", weights))?;
        Embedding::warm_up(device)?;
        device.load_all(&Problem::kernels(&device.facts))
    }

    /// The number of experts, and the width of each, as the gate's tensor has them.
    fn sizes(&self) -> Result<[u32; 2]> {
        let (tensor, names, projections) = match &self.gated.weights {
            Weights::GateAndUp([gate, _]) => (gate, names!("gate"), 1),
            Weights::GateUp(tensor, _) | Weights::Linear(tensor) => (tensor, names!("gate_up"), 2),
        };
        let refuse =
            || tensor.values(names).bad_shape("it must hold a matrix for each of at least one expert");
        if tensor.rank() != 3 {
            return Err(refuse());
        }
        let Extent { matrices, rows, .. } = tensor.check(names)?.extent;
        if matrices == 0 { Err(refuse()) } else { Ok([matrices, rows / projections]) }
    }

    /// Checks the two GEMMs, on `rows` choices. What lies in the workspace has no place yet.
    fn check_gemms(&self, rows: u32, [experts, n, k]: [u32; 3]) -> Result<[Option<gemm::Problem>; 2]> {
        let dtype = self.gated.a.dtype();
        let matrix = |columns: u32| -> Result<Region<'a>> {
            Ok(Region::placeholder(Layout::contiguous(&[rows as usize, columns as usize])?, dtype))
        };
        let offsets = Some(Region::placeholder(Layout::contiguous(&[experts as usize + 1])?, DType::I32));
        let gated = Gemm {
            a: Operand::dense(matrix(k)?),
            c: matrix(n)?,
            group_offsets: offsets,
            status: None,
            ..self.gated
        };
        let gated = gated.check()?;

        let expected = Extent { matrices: experts, rows: k, columns: n };
        if self.down.rank() != 3 || self.down.check(DOWN)?.extent != expected {
            let rule = format!("it must hold [{experts}, {k}, {n}] weights (E, K, N)");
            return Err(self.down.values(DOWN).bad_shape(rule));
        }
        let down = Gemm {
            a_names: X,
            bias: self.down_bias,
            group_offsets: offsets,
            batch_invariant: self.gated.batch_invariant,
            ..Gemm::new(Operand::dense(matrix(n)?), Weights::Linear(self.down), matrix(k)?)
        };
        Ok([gated, down.check().map_err(name_as_down)?])
    }

    fn check_sum(&self, x: &Argument<'_>) -> Result<Sum> {
        let out = self.gated.c.output("out");
        out.expect_shape(x.shape(), "as `x`")?;
        let residual = match (&self.residual, self.accumulate) {
            (Some(_), true) => {
                let rule = "`accumulate` already makes `out` the residual";
                return Err(ArgumentKind::Value.error("residual", "is given", rule));
            }
            (Some(residual), false) => Some(residual.input("residual")),
            (None, accumulate) => accumulate.then_some(out),
        };
        let typed = |tensor: Argument<'_>| {
            tensor.expect_shape(out.shape(), "as `out`")?;
            Ok((rows_of(&tensor)?, tensor.dtype))
        };
        Ok(Sum { out: typed(out)?, residual: residual.map(typed).transpose()? })
    }
}

/// Gives an error of the down projection the name that its argument has here, in place of a linear layer's.
fn name_as_down(mut error: Error) -> Error {
    if let Error::Argument { argument, .. } = &mut error {
        *argument = match *argument {
            "weights" => DOWN.values,
            "weights.global_scale" => DOWN.global_scale,
            "bias" => "down_bias",
            other => other,
        };
    }
    error
}

operation_methods!(Experts);

impl Call for Experts<'_> {
    type Problem = Problem;

    fn arguments(&self) -> Arguments<'_> {
        let mut all = self.gated.inputs();
        all.add(&self.routing.arguments());
        all.add(&self.down.arguments(DOWN));
        all.add(&[
            self.down_bias.as_ref().map(|bias| bias.input("down_bias")),
            self.residual.as_ref().map(|residual| residual.input("residual")),
            Some(self.gated.c.output("out")),
        ]);
        all
    }

    fn check(&self) -> Result<Option<Problem>> {
        let x = self.gated.a.values(X);
        if x.shape().len() != 2 {
            return Err(x.bad_shape("it must be [T, K]"));
        }
        let (x_rows, Extent { rows: tokens, columns: k, .. }) = x.matrices()?;
        let [experts, n] = self.sizes()?;
        let choices =
            self.routing.check([tokens, experts], self.gated.status.map(|status| status.address))?;
        let [gated, down] = self.check_gemms(choices.count(), [experts, n, k])?;
        let sum = self.check_sum(&x)?;
        Ok(down.map(|down| Problem { choices, x: x_rows, gated, down, sum }))
    }
}
