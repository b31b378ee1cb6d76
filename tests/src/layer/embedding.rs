//! Cases for the embedding lookup.

use anyhow::Result;
use ferrofuse::{DType, Embedding, Plan, Stream, reference};

use super::{good_and_bad, is_unwritten, rows_of};
use crate::{
    Action, Case, HALF_TYPES, HalfTensor, Halves, Layout, Outcome, Random, Tensor, act, passes, same, set,
    typed,
};

/// One lookup.
#[derive(Clone, Debug)]
pub struct EmbeddingCase {
    pub seed: u64,
    pub dtype: DType,
    /// `[V, D]`.
    pub table: [usize; 2],
    pub tokens: usize,
    pub scale: Option<f32>,
    pub layout: Layout,
}

impl EmbeddingCase {
    pub fn new(dtype: DType, table: [usize; 2], tokens: usize) -> Self {
        Self { seed: 0, dtype, table, tokens, scale: None, layout: Layout::Dense }
    }

    pub fn draw(seed: u64) -> Self {
        let mut random = Random::new(seed);
        let most = random.pick(&[100, 700, 4500]);
        Self {
            seed,
            scale: random.maybe(2, &[48.0, 55.425_625, -0.3]),
            layout: random.pick(&[Layout::Dense, Layout::Strided, Layout::Unaligned]),
            ..Self::new(random.pick(&HALF_TYPES), [random.size(40), random.size(most)], random.size(20))
        }
    }
}

impl Case for EmbeddingCase {
    /// The table and the token ids.
    type Inputs = (Vec<f32>, Vec<i32>);
    /// The table, the token ids and the output.
    type Tensors = (HalfTensor, Tensor<i32>, HalfTensor);
    type Outputs = Halves;

    fn seed(&self) -> u64 {
        self.seed
    }

    /// The first token is the last of the vocabulary.
    fn inputs(&self) -> Self::Inputs {
        let (mut random, last) = (Random::new(self.seed), self.table[0].saturating_sub(1));
        let table = random.normals(self.table.iter().product());
        (
            table,
            (0..self.tokens)
                .map(|token| if token == 0 { last } else { random.range(0..=last) } as i32)
                .collect(),
        )
    }

    fn tensors(&self) -> Self::Tensors {
        let random = &mut Random::new(self.seed);
        (
            HalfTensor::input(self.dtype, &self.table, self.layout, random),
            Tensor::input(&[self.tokens], self.layout.loose(), random),
            HalfTensor::output(self.dtype, &[self.tokens, self.table[1]], self.layout, random),
        )
    }

    fn upload(
        &self,
        stream: &Stream,
        inputs: &Self::Inputs,
        (table, tokens, out): &mut Self::Tensors,
    ) -> Outcome {
        table.write(stream, &inputs.0)?;
        tokens.write(stream, &inputs.1)?;
        out.poison(stream)
    }

    fn call(&self, (table, tokens, out): &mut Self::Tensors, action: Action<'_>) -> Result<Plan> {
        let mut call = typed!((table, out) => Embedding::new(table.view()?, tokens.view()?, out.view_mut()?));
        set!(call.scale(self.scale).status(action.status()));
        act!(call, action)
    }

    fn download(&self, stream: &Stream, tensors: &Self::Tensors) -> Result<Halves> {
        tensors.2.read(stream)
    }

    fn verify(&self, (table, tokens): &Self::Inputs, out: &Halves) -> Outcome {
        let (good, bad) = good_and_bad(tokens, self.table[0]);
        is_unwritten("rows of bad token ids", &rows_of(out, self.table[1], &bad))?;
        let (table, ids) =
            (Halves::new(self.dtype, table), Vec::from_iter(good.iter().map(|&token| tokens[token])));
        let expected = reference::embedding(table.values(), self.table, &ids, self.scale.unwrap_or(1.0))?;
        passes("out", &expected.compare(rows_of(out, self.table[1], &good).values())?)
    }

    fn same_bits(left: &Halves, right: &Halves) -> Outcome {
        same("out", &left.bits, &right.bits)
    }
}
