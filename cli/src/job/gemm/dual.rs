//! The dual GEMM of a gated MLP.

use std::borrow::Cow;

use clap::ValueEnum;
use ferrofuse::{Activation, DualGemm as Call, GateUpLayout, Plan, bf16, f16, reference};

use super::{Gemm, Operand};
use crate::failure::Result;
use crate::job::{Elements, Half, HalfName, Input, Job, Product, Reference, Target, parse_number, with};
use crate::text::say;

#[derive(clap::Args, Default)]
#[group(skip)]
pub struct DualGemm {
    #[command(flatten)]
    pub gemm: Gemm,
    /// The gate's weights: [N, K], or [L, N, K] if batched or grouped
    #[arg(long, value_name = "TENSOR", required_unless_present = "gate_up")]
    pub b1: Option<Operand>,
    /// The up projection's weights, shaped as the gate's
    #[arg(long, value_name = "TENSOR", required_unless_present = "gate_up")]
    pub b2: Option<Operand>,
    /// In place of --b1 and --b2: [2N, K] or [L, 2N, K], with the gate's N rows first
    #[arg(long, value_name = "TENSOR", conflicts_with_all = ["b1", "b2"])]
    pub gate_up: Option<Operand>,
    /// The even rows of --gate-up are the gate, and the odd rows the up projection
    #[arg(long, requires = "gate_up", conflicts_with_all = ["b1", "b2"])]
    pub interleaved: bool,
    /// How the gate G and the up projection U are combined
    #[arg(long, default_value = "silu")]
    pub activation: ActivationName,
    /// First hold G to at most X, and U to -X..X
    #[arg(long, value_name = "X", allow_hyphen_values = true, value_parser = parse_number)]
    pub limit: Option<f32>,
    /// Added to the gate: [N], or [L, N] if batched or grouped
    #[arg(long, value_name = "TENSOR")]
    pub bias1: Option<Input>,
    /// Added to the up projection: [N], or [L, N] if batched or grouped
    #[arg(long, value_name = "TENSOR")]
    pub bias2: Option<Input>,
    /// In place of --bias1 and --bias2: [2N] or [L, 2N], in the order of the rows of --gate-up
    #[arg(long, value_name = "TENSOR", requires = "gate_up", conflicts_with_all = ["b1", "b2", "bias1", "bias2"])]
    pub gate_up_bias: Option<Input>,
    /// The result's type [default: A's; bf16 if A is FP8, f16 if it is NVFP4]
    #[arg(long)]
    pub out_dtype: Option<HalfName>,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum ActivationName {
    /// silu(G) * U
    #[default]
    Silu,
    /// gelu(G) * U with the tanh approximation, as in Gemma
    GeluTanh,
    /// G * sigmoid(1.702 G) * (U + 1); the model also has biases and --limit 7
    GptOss,
}

impl From<ActivationName> for Activation {
    fn from(name: ActivationName) -> Self {
        match name {
            ActivationName::Silu => Self::Silu,
            ActivationName::GeluTanh => Self::GeluTanh,
            ActivationName::GptOss => Self::GptOss,
        }
    }
}

impl DualGemm {
    /// The tensors that hold the gate and the up projection. With `--gate-up` they are the same one.
    fn weights(&self) -> [&Operand; 2] {
        [&self.b1, &self.b2]
            .map(|it| it.as_ref().or(self.gate_up.as_ref()).expect("clap requires the weights"))
    }

    fn n(&self) -> usize {
        self.weights()[0].rows() / if self.gate_up.is_some() { 2 } else { 1 }
    }

    fn layout(&self) -> GateUpLayout {
        if self.interleaved { GateUpLayout::Interleaved } else { GateUpLayout::Halves }
    }

    fn result(&self) -> HalfName {
        self.out_dtype.unwrap_or(self.gemm.usual_result())
    }

    fn call_as<T: Half>(&self, target: &Target<'_>) -> Result<(Plan, Vec<Elements>)>
    where
        Vec<T>: Into<Elements>,
    {
        let (gemm, [gate, up]) = (&self.gemm, self.weights());
        let view = |operand: &Operand| gemm.weights_view(operand, target);
        let (a, first) = (gemm.a.view(target, gemm.half)?, view(gate)?);
        let mut c = target.zeros::<T>(&gemm.result_shape(self.n()))?;
        let mut call = match self.gate_up {
            Some(_) => Call::from_gate_up::<T>(a, first, self.layout(), c.reborrow()),
            None => Call::new::<T>(a, first, view(up)?, c.reborrow()),
        };
        call = call.activation(self.activation.into()).batch_invariant(gemm.batch_invariant);
        call = with(call, self.limit, Call::limit);
        call = with(call, target.optional::<f32>(&self.bias1)?, Call::gate_bias);
        call = with(call, target.optional::<f32>(&self.bias2)?, Call::up_bias);
        call = with(call, target.optional::<f32>(&self.gate_up_bias)?, Call::gate_up_bias);
        call = with(call, target.optional::<i32>(&gemm.group_offsets)?, Call::group_offsets);

        let plan = call.plan(target.device)?;
        target.launch(|stream, status| call.status(status).run(stream))?;
        Ok((plan, vec![target.fetch::<T>(&c)?]))
    }

    fn biases(&self) -> [Option<Cow<'_, [f32]>>; 2] {
        match &self.gate_up_bias {
            Some(both) => {
                let (both, run) =
                    (both.elements::<f32>(), if self.interleaved { 1 } else { self.n().max(1) });
                [0, 1].map(|side| Some(both.chunks(run).skip(side).step_by(2).flatten().copied().collect()))
            }
            None => [&self.bias1, &self.bias2].map(|bias| Some(bias.as_ref()?.elements().into())),
        }
    }
}

impl Job for DualGemm {
    fn settle(&mut self, dtype: Option<HalfName>) -> Result<()> {
        let mut weights = Vec::new();
        for (operand, meaning) in
            [(&mut self.b1, " (gate)"), (&mut self.b2, " (up)"), (&mut self.gate_up, "")]
        {
            let Some(operand) = operand else { continue };
            operand.values.label += meaning;
            weights.push(operand);
        }
        self.gemm.settle(weights, dtype)
    }

    fn products(&self) -> Vec<Product> {
        vec![Product::new("c", self.result().stored(), self.gemm.result_shape(self.n()))]
    }

    fn call(&self, target: &Target<'_>) -> Result<(Plan, Vec<Elements>)> {
        match self.result() {
            HalfName::F16 => self.call_as::<f16>(target),
            HalfName::Bf16 => self.call_as::<bf16>(target),
        }
    }

    fn announce(&self) {
        self.gemm.announce(self.weights()[0], self.n());
        if let [Some(gate), Some(up)] = [&self.b1, &self.b2].map(|it| it.as_ref()?.values.found.as_ref())
            && gate.is(up)
        {
            say!(
                "warning: {} is both the gate and the up projection; if it holds one of each, give it as --gate-up",
                gate.stored
            );
        }
    }

    fn check_values(&self, _: bool) -> Result<()> {
        self.gemm.check_values(&self.weights()[..if self.gate_up.is_some() { 1 } else { 2 }])
    }

    fn rows(&self) -> usize {
        self.gemm.rows()
    }

    fn flops(&self, tile: [usize; 2]) -> f64 {
        2.0 * self.gemm.flops(self.weights()[0], self.n(), tile)
    }

    fn reference_bytes(&self) -> f64 {
        self.gemm.reference_bytes(self.weights()[0])
    }

    fn reference(&self) -> Result<Reference<'_>> {
        let (gemm, n, weights) = (&self.gemm, self.n(), self.weights());
        let (a, gate) = (gemm.a.on_host(gemm.half)?, weights[0].on_host(gemm.half)?);
        let up = self.b2.as_ref().map(|up| up.on_host(gemm.half)).transpose()?;
        let (alphas, biases) = (weights.map(|weights| gemm.alphas(weights)), self.biases());
        Ok(Box::new(move |rows, columns| {
            let (a, gate, sizes) = (a.values()?, gate.values()?, gemm.sizes(weights[0], n));
            let operands = match &up {
                Some(up) => reference::DualGemm::new(a, gate, up.values()?, sizes),
                None => reference::DualGemm::from_gate_up(a, gate, self.layout(), sizes),
            };
            let problem = operands
                .alphas(&alphas[0], &alphas[1])
                .biases(biases[0].as_deref(), biases[1].as_deref())
                .activation(self.activation.into());
            let problem = with(problem, self.limit, reference::DualGemm::limit);
            let problem = match &gemm.group_offsets {
                Some(offsets) => problem.grouped(offsets.elements()),
                None => problem.batched(weights[0].matrices()),
            };
            Ok(vec![problem.evaluate(rows, columns)?])
        }))
    }
}
