//! Cases for a router's top-k.

use anyhow::Result;
use ferrofuse::{DType, Plan, Route, RouterScores, Stream, reference};

use crate::{
    Action, Case, FLOAT_TYPES, FloatTensor, Floats, Layout, Outcome, Random, Tensor, act, any_float, passes,
    same, set,
};

pub const ROUTER_SCORES: [RouterScores; 2] = [RouterScores::Softmax, RouterScores::RenormalizedSoftmax];

/// One call of `Route`.
#[derive(Clone, Debug)]
pub struct RouteCase {
    pub seed: u64,
    pub dtype: DType,
    /// `[T, E]`.
    pub shape: [usize; 2],
    pub k: usize,
    pub scores: RouterScores,
    pub layout: Layout,
}

impl RouteCase {
    pub fn new(shape: [usize; 2], k: usize) -> Self {
        Self { seed: 0, dtype: DType::F32, shape, k, scores: RouterScores::Softmax, layout: Layout::Dense }
    }

    pub fn draw(seed: u64) -> Self {
        let mut random = Random::new(seed);
        let most = random.pick(&[8, 130, 1100]);
        let experts = random.size(most);
        Self {
            seed,
            dtype: random.pick(&FLOAT_TYPES),
            scores: random.pick(&ROUTER_SCORES),
            layout: random.pick(&[Layout::Dense, Layout::Strided, Layout::Unaligned]),
            ..Self::new([random.size(12), experts], random.size(experts.min(32)))
        }
    }
}

impl Case for RouteCase {
    type Inputs = Vec<f32>;
    /// The logits, the ids and the weights.
    type Tensors = (FloatTensor, Tensor<i32>, Tensor<f32>);
    type Outputs = (Vec<i32>, Vec<f32>);

    fn seed(&self) -> u64 {
        self.seed
    }

    /// Every other row is coarse, so that it has ties and both zeros. Some logits are masked, but never a row's first.
    fn inputs(&self) -> Vec<f32> {
        let (mut random, [tokens, experts]) = (Random::new(self.seed), self.shape);
        let logit = |(index, normal): (usize, f32)| match index % experts > 0 && random.one_in(9) {
            true => f32::NEG_INFINITY,
            false if index / experts % 2 == 1 => normal.round(),
            false => 6.0 * normal,
        };
        Random::new(!self.seed).normals(tokens * experts).into_iter().enumerate().map(logit).collect()
    }

    fn tensors(&self) -> Self::Tensors {
        let (random, chosen) = (&mut Random::new(self.seed), [self.shape[0], self.k]);
        (
            FloatTensor::input(self.dtype, &self.shape, self.layout, random),
            Tensor::output(&chosen, self.layout, random),
            Tensor::output(&chosen, self.layout, random),
        )
    }

    fn upload(
        &self,
        stream: &Stream,
        inputs: &Vec<f32>,
        (logits, ids, weights): &mut Self::Tensors,
    ) -> Outcome {
        logits.write(stream, inputs)?;
        ids.poison(stream)?;
        weights.poison(stream)
    }

    fn call(&self, (logits, ids, weights): &mut Self::Tensors, action: Action<'_>) -> Result<Plan> {
        let (ids, weights) = (ids.view_mut()?, weights.view_mut()?);
        let mut call = any_float!(logits, it => Route::new(it.view()?, self.scores, ids, weights));
        set!(call.status(action.status()));
        act!(call, action)
    }

    fn download(&self, stream: &Stream, (_, ids, weights): &Self::Tensors) -> Result<Self::Outputs> {
        Ok((ids.read(stream)?, weights.read(stream)?))
    }

    fn verify(&self, logits: &Vec<f32>, (ids, weights): &Self::Outputs) -> Outcome {
        let expected =
            reference::route(Floats::new(self.dtype, logits).values(), self.shape, self.k, self.scores)?;
        same("ids", ids, &expected.ids)?;
        passes("weights", &expected.weights.compare(weights)?)
    }

    fn same_bits(left: &Self::Outputs, right: &Self::Outputs) -> Outcome {
        same("ids", &left.0, &right.0)?;
        same::<u32>("weights", bytemuck::cast_slice(&left.1), bytemuck::cast_slice(&right.1))
    }
}
