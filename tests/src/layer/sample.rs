//! Cases for sampling.

use anyhow::Result;
use ferrofuse::{DType, Plan, Sample, Stream, reference};

use crate::{
    Action, Case, FLOAT_TYPES, FloatTensor, Floats, Layout, Outcome, Random, Tensor, act, any_float, passes,
    same, set,
};

/// One choice of a token for each row.
#[derive(Clone, Debug)]
pub struct SampleCase {
    pub seed: u64,
    pub dtype: DType,
    /// `[B, V]`.
    pub shape: [usize; 2],
    pub temperature: f32,
    pub top_k: usize,
    pub top_p: f32,
    /// The generator's own seed.
    pub key: u64,
    pub counters: bool,
    pub layout: Layout,
}

impl SampleCase {
    /// The greedy choice from f32 logits.
    pub fn new(shape: [usize; 2]) -> Self {
        let (dtype, layout) = (DType::F32, Layout::Dense);
        Self { seed: 0, dtype, shape, temperature: 0.0, top_k: 0, top_p: 1.0, key: 0, counters: true, layout }
    }

    pub fn draw(seed: u64) -> Self {
        let mut random = Random::new(seed);
        let most = random.pick(&[40, 1100, 6000]);
        Self {
            seed,
            dtype: random.pick(&FLOAT_TYPES),
            shape: [random.range(1..=6), random.size(most)],
            temperature: random.pick(&[0.0, 0.1, 0.7, 1.0, 1.0, 5.0]),
            top_k: random.maybe(2, &[1, 2, 5, 20, 50, 1000]).unwrap_or(0),
            top_p: random.maybe(2, &[0.0, 0.1, 0.5, 0.9, 0.95, 0.999]).unwrap_or(1.0),
            key: random.seed() << 32 | random.seed(),
            counters: !random.one_in(4),
            layout: random.pick(&[Layout::Dense, Layout::Strided, Layout::Unaligned]),
        }
    }

    pub fn reference<'a>(&self, logits: &'a Floats) -> reference::Sample<'a> {
        let sample = reference::Sample::new(logits.values(), self.shape).temperature(self.temperature);
        sample.top_k(self.top_k).top_p(self.top_p).seed(self.key)
    }
}

impl Case for SampleCase {
    /// The logits and the counters.
    type Inputs = (Vec<f32>, Vec<i32>);
    /// The logits, the counters and the tokens.
    type Tensors = (FloatTensor, Tensor<i32>, Tensor<i32>);
    type Outputs = Vec<i32>;

    fn seed(&self) -> u64 {
        self.seed
    }

    /// Rows are flat or peaked, and of either sign. Some have many ties, and some many masked tokens.
    fn inputs(&self) -> Self::Inputs {
        let (mut random, [batch, vocabulary]) = (Random::new(self.seed), self.shape);
        let mut logits = Vec::new();
        for _ in 0..batch {
            let (spread, level) =
                (random.pick(&[0.1, 1.0, 3.0, 10.0]), random.pick(&[0.0, 0.0, 15.0, -200.0]));
            let (ties, mask) = (random.one_in(4), random.maybe(3, &[f32::NEG_INFINITY, f32::NAN]));
            for value in random.normals(vocabulary) {
                let logit = level + if ties { (spread * value).round() } else { spread * value };
                logits.push(mask.filter(|_| random.one_in(2)).unwrap_or(logit));
            }
        }
        (logits, (0..batch).map(|_| random.seed() as i32).collect())
    }

    fn tensors(&self) -> Self::Tensors {
        let (random, vector) = (&mut Random::new(self.seed), &self.shape[..1]);
        (
            FloatTensor::input(self.dtype, &self.shape, self.layout, random),
            Tensor::input(vector, self.layout.loose(), random),
            Tensor::output(vector, self.layout.loose(), random),
        )
    }

    fn upload(&self, stream: &Stream, inputs: &Self::Inputs, tensors: &mut Self::Tensors) -> Outcome {
        tensors.0.write(stream, &inputs.0)?;
        tensors.1.write(stream, &inputs.1)?;
        tensors.2.poison(stream)
    }

    fn call(&self, (logits, counters, tokens): &mut Self::Tensors, action: Action<'_>) -> Result<Plan> {
        let call = any_float!(logits, logits => Sample::new(logits.view()?, tokens.view_mut()?));
        let mut call = call.temperature(self.temperature).top_k(self.top_k).top_p(self.top_p).seed(self.key);
        set!(call.counters(self.counters.then_some(counters.view()?)));
        act!(call, action)
    }

    fn download(&self, stream: &Stream, tensors: &Self::Tensors) -> Result<Vec<i32>> {
        tensors.2.read(stream)
    }

    fn verify(&self, (logits, counters): &Self::Inputs, tokens: &Vec<i32>) -> Outcome {
        let logits = Floats::new(self.dtype, logits);
        let mut sample = self.reference(&logits);
        set!(sample.counters(self.counters.then_some(&counters[..])));
        passes("tokens", &sample.compare(tokens)?)
    }

    fn same_bits(left: &Vec<i32>, right: &Vec<i32>) -> Outcome {
        same("tokens", left, right)
    }
}
