//! Cases of a whole mixture of experts. Two grouped GEMM cases with no rows hold its weights and their options.

use anyhow::{Context, Result};
use ferrofuse::reference::{self, Expected, Pick};
use ferrofuse::{DType, Experts, GateUpLayout, Plan, RouterScores, Routing, Stream};

use super::{ACTIVATIONS, Bias, Factor, Form, Format, GemmCase, Inputs, Packing, Residual, Tensors};
use crate::route::ROUTER_SCORES;
use crate::{
    Action, Case, FLOAT_TYPES, FloatTensor, Floats, HALF_TYPES, HalfTensor, Halves, Layout, Outcome,
};
use crate::{REFERENCE_WORK, Random, Tensor, act, any_float, every, passes, same, set, typed};

/// One call of `Experts`.
#[derive(Clone, Debug)]
pub struct ExpertsCase {
    pub tokens: usize,
    pub k: usize,
    /// Without it, the ids and the weights are given.
    pub scores: Option<RouterScores>,
    /// The type of the logits, or of the given weights.
    pub routing_type: DType,
    pub out_type: DType,
    pub residual: Residual,
    /// It also has the seed, the type and the layout of `x`, and whether the call is batch-invariant.
    pub gated: GemmCase,
    pub down: GemmCase,
}

#[derive(Clone)]
pub struct ExpertsInputs {
    /// None of these is rounded yet.
    pub x: Vec<f32>,
    /// The logits, or the given weights.
    pub routing: Vec<f32>,
    pub residual: Vec<f32>,
    /// Empty unless they are given.
    pub ids: Vec<i32>,
    gemms: [Inputs; 2],
}

pub struct ExpertsTensors {
    x: HalfTensor,
    routing: FloatTensor,
    ids: Tensor<i32>,
    residual: Option<FloatTensor>,
    out: FloatTensor,
    gemms: [Tensors; 2],
}

impl ExpertsCase {
    /// A block of `[T, E, N, K]` with a renormalised top-k and no options.
    pub fn new(dtype: DType, [tokens, experts, n, width]: [usize; 4], k: usize) -> Self {
        let gemm = |n, k| GemmCase {
            form: Form::Grouped(vec![0; experts + 1]),
            ..GemmCase::new((dtype, dtype, dtype), [0, n, k])
        };
        Self {
            tokens,
            k,
            scores: Some(RouterScores::RenormalizedSoftmax),
            routing_type: DType::F32,
            out_type: dtype,
            residual: Residual::Absent,
            gated: gemm(n, width),
            down: GemmCase { seed: 1, ..gemm(width, n).linear() },
        }
    }

    /// A case with any options, whose sizes are at most about `[T, E, N, K]`.
    pub fn draw(seed: u64, most: [usize; 4]) -> Self {
        let mut random = Random::new(seed);
        let sizes = most.map(|most| random.size(most));
        let mut case = Self::new(random.pick(&HALF_TYPES), sizes, random.size(sizes[1].min(10))).seeded(seed);
        case.scores = (!random.one_in(3)).then(|| random.pick(&ROUTER_SCORES));
        [case.routing_type, case.out_type] = [(); 2].map(|()| random.pick(&FLOAT_TYPES));
        let other = Residual::Of(random.pick(&FLOAT_TYPES));
        case.residual = random.pick(&[Residual::Absent, Residual::InPlace, other]);
        let layout = random.pick(&[Layout::Dense, Layout::Strided, Layout::Strided, Layout::Unaligned]);
        let mut bias = || random.maybe(2, &FLOAT_TYPES).map(Bias::Each);
        (case.gated.biases, case.down.biases[0]) = ([bias(), bias()], bias());
        (case.gated.layout, case.down.layout) = (layout, layout);
        case.gated.packing = random.pick(&[Packing::Apart, Packing::Halves, Packing::Interleaved]);
        case.gated.packed_bias = case.gated.packing.is_whole() && random.one_in(2);
        case.gated.activation = random.pick(&ACTIVATIONS);
        case.gated.limit = random.maybe(3, &[1.5, 7.0]);
        case.gated.batch_invariant = random.one_in(4);
        case
    }

    #[must_use]
    pub fn seeded(mut self, seed: u64) -> Self {
        (self.gated.seed, self.down.seed) = (seed, !seed);
        self
    }

    /// The case with weights in `format`, or else in NVFP4 as it is published. N and K grow to what that allows.
    #[must_use]
    pub fn quantized(mut self, format: Option<Format>) -> Self {
        for gemm in [&mut self.gated, &mut self.down] {
            gemm.globals = Factor::Device;
            gemm.types.1 = DType::Nvfp4;
            *gemm = format.into_iter().fold(gemm.clone().with_valid_sizes(), GemmCase::in_format);
        }
        // Every step is a power of two, so the larger of two sizes suits both.
        let ([_, n, width], [_, down_width, down_n]) = (self.gated.sizes, self.down.sizes);
        let (n, width) = (n.max(down_n), width.max(down_width));
        (self.gated.sizes, self.down.sizes) = ([0, n, width], [0, width, n]);
        self
    }

    pub fn experts(&self) -> usize {
        self.gated.pairs()
    }

    pub fn width(&self) -> usize {
        self.gated.sizes[2]
    }

    /// Multiply-adds in one of the three products, with short sides counted as a small tile.
    pub fn work(&self) -> usize {
        GemmCase { sizes: [self.tokens * self.k, self.gated.sizes[1], self.width()], ..self.gated.clone() }
            .work()
    }

    fn routing_shape(&self) -> [usize; 2] {
        [self.tokens, if self.scores.is_some() { self.experts() } else { self.k }]
    }

    fn residual_type(&self) -> Option<DType> {
        match self.residual {
            Residual::Absent => None,
            Residual::Of(dtype) => Some(dtype),
            Residual::InPlace => Some(self.out_type),
        }
    }

    fn gate_up_layout(&self) -> Option<GateUpLayout> {
        match self.gated.packing {
            Packing::Apart | Packing::Sliced => None,
            Packing::Halves => Some(GateUpLayout::Halves),
            Packing::Interleaved => Some(GateUpLayout::Interleaved),
        }
    }

    fn expected(&self, inputs: &ExpertsInputs) -> Result<Expected> {
        let (routing, [gated, down]) = (Floats::new(self.routing_type, &inputs.routing), &inputs.gemms);
        let (ids, weights) = match self.scores {
            None => (inputs.ids.clone(), routing.to_f32()),
            Some(scores) => {
                let routed = reference::route(routing.values(), self.routing_shape(), self.k, scores)?;
                (routed.ids, routed.weights.to_vec().into_iter().map(|weight| weight as f32).collect())
            }
        };
        let x = Halves::new(self.gated.types.0, &inputs.x);
        let slots = [(&self.gated, gated, 0), (&self.gated, gated, 1), (&self.down, down, 0)];
        let halves =
            slots.map(|(case, inputs, side)| Halves::new(case.types.1, &inputs.operands[1 + side].values));
        let values = |slot: usize| {
            let (case, inputs, side) = slots[slot];
            anyhow::Ok(case.quantized_values(inputs, 1 + side)?.unwrap_or(halves[slot].values()))
        };
        let alphas = slots.map(|(case, inputs, side)| case.whole_alphas(inputs, side));
        let biases = slots.map(|(case, inputs, side)| {
            case.bias(side).map(|(dtype, _)| Floats::new(dtype, &inputs.biases[side]).to_f32())
        });
        let residual = self.residual_type().map(|dtype| Floats::new(dtype, &inputs.residual));

        let (x, routing, n) = (x.values(), (&ids[..], &weights[..]), self.gated.sizes[1]);
        let sizes = [self.tokens, self.experts(), n, self.width()];
        let operands = match self.gate_up_layout().filter(|_| self.gated.quantized(1).is_some()) {
            Some(layout) => {
                reference::Experts::from_gate_up(x, routing, [values(0)?, values(2)?], layout, sizes)
            }
            None => reference::Experts::new(x, routing, [values(0)?, values(1)?, values(2)?], sizes),
        };
        let mut problem = operands
            .alphas(alphas.each_ref().map(Vec::as_slice))
            .biases(biases.each_ref().map(Option::as_deref))
            .activation(self.gated.activation);
        set!(problem.limit(self.gated.limit).residual(residual.as_ref().map(Floats::values)));
        let tokens = REFERENCE_WORK / (4 * self.k * n * self.width()).max(1);
        Ok(problem.evaluate(Pick::Sample(tokens.max(1)), Pick::All)?)
    }
}

impl Case for ExpertsCase {
    type Inputs = ExpertsInputs;
    type Tensors = ExpertsTensors;
    type Outputs = Floats;

    fn seed(&self) -> u64 {
        self.gated.seed
    }

    /// Given ids favour the low experts, so that groups are uneven, and a token may name an expert twice.
    fn inputs(&self) -> ExpertsInputs {
        let (mut random, elements) = (Random::new(self.seed() ^ 0xE0), self.tokens * self.width());
        let choices = if self.scores.is_none() { self.tokens * self.k } else { 0 };
        ExpertsInputs {
            ids: (0..choices).map(|_| (random.unit().powi(2) * self.experts() as f32) as i32).collect(),
            x: random.normals(elements),
            routing: random.normals(self.routing_shape().iter().product()),
            residual: random.normals(elements),
            gemms: [self.gated.inputs(), self.down.inputs()],
        }
    }

    fn tensors(&self) -> ExpertsTensors {
        let (random, shape) = (&mut Random::new(self.seed()), [self.tokens, self.width()]);
        let layout = self.gated.row_layout.unwrap_or(self.gated.layout);
        ExpertsTensors {
            x: HalfTensor::input(self.gated.types.0, &shape, layout, random),
            routing: FloatTensor::input(self.routing_type, &self.routing_shape(), layout.loose(), random),
            ids: Tensor::input(&[self.tokens, self.k], layout.loose(), random),
            residual: match self.residual {
                Residual::Of(dtype) => Some(FloatTensor::input(dtype, &shape, layout.loose(), random)),
                Residual::Absent | Residual::InPlace => None,
            },
            out: FloatTensor::output(self.out_type, &shape, layout, random),
            gemms: [self.gated.tensors(), self.down.tensors()],
        }
    }

    fn upload(&self, stream: &Stream, inputs: &ExpertsInputs, tensors: &mut ExpertsTensors) -> Outcome {
        self.gated.upload(stream, &inputs.gemms[0], &mut tensors.gemms[0])?;
        self.down.upload(stream, &inputs.gemms[1], &mut tensors.gemms[1])?;
        tensors.x.write(stream, &inputs.x)?;
        tensors.routing.write(stream, &inputs.routing)?;
        if self.scores.is_none() {
            tensors.ids.write(stream, &inputs.ids)?;
        }
        tensors.residual.iter_mut().try_for_each(|residual| residual.write(stream, &inputs.residual))?;
        match self.residual {
            Residual::InPlace => tensors.out.write(stream, &inputs.residual),
            Residual::Absent | Residual::Of(_) => tensors.out.poison(stream),
        }
    }

    fn call(&self, tensors: &mut ExpertsTensors, action: Action<'_>) -> Result<Plan> {
        let ExpertsTensors { x, routing, ids, residual, out, gemms: [gated, down] } = tensors;
        let routing = any_float!(routing, it => match self.scores {
            Some(scores) => Routing::top_k(it.view()?, self.k, scores),
            None => Routing::given(ids.view()?, it.view()?),
        });
        let (gate, weights) = (gated.operands.get(&self.gated, 1)?, down.operands.get(&self.down, 1)?);
        let mut call = typed!(x, x => any_float!(out, out => match self.gate_up_layout() {
            Some(layout) => Experts::from_gate_up(x.view()?, routing, gate, layout, weights, out.view_mut()?),
            None => {
                let up = gated.operands.get(&self.gated, 2)?;
                Experts::new(x.view()?, routing, gate, up, weights, out.view_mut()?)
            }
        }));
        for (index, tensor) in
            [&gated.biases[0], &gated.biases[1], &down.biases[0], residual].into_iter().enumerate()
        {
            let Some(tensor) = tensor else { continue };
            call = any_float!(tensor, it => match index {
                0 if self.gated.packed_bias => call.gate_up_bias(it.view()?),
                0 => call.gate_bias(it.view()?),
                1 => call.up_bias(it.view()?),
                2 => call.down_bias(it.view()?),
                _ => call.residual(it.view()?),
            });
        }
        set!(call.limit(self.gated.limit).status(action.status()));
        let call = call.activation(self.gated.activation).batch_invariant(self.gated.batch_invariant);
        act!(call.accumulate(self.residual == Residual::InPlace), action)
    }

    fn download(&self, stream: &Stream, tensors: &ExpertsTensors) -> Result<Floats> {
        tensors.out.read(stream).context("out")
    }

    fn verify(&self, inputs: &ExpertsInputs, out: &Floats) -> Outcome {
        passes("out", &self.expected(inputs)?.compare(out.values())?)?;
        every(self.tokens * self.width(), "elements of out are NaN", |index| !out.get(index).is_nan())
    }

    fn same_bits(left: &Floats, right: &Floats) -> Outcome {
        same("out", &left.bits(), &right.bits())
    }
}
