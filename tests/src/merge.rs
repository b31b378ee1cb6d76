//! Cases for the merge of two (output, LSE) pairs.

use anyhow::Result;
use ferrofuse::{DType, Merge, Plan, Stream, reference};

use crate::attention::Outputs;
use crate::{
    Action, Case, HALF_TYPES, HalfTensor, Halves, Layout, Outcome, Random, Tensor, act, passes, typed,
};

/// One merge.
#[derive(Clone, Debug)]
pub struct MergeCase {
    pub seed: u64,
    pub dtype: DType,
    /// `[B, S, H, D]`.
    pub shape: [usize; 4],
    /// The tensors have no B, which must be 1.
    pub ragged: bool,
    pub in_place: bool,
    pub lse: bool,
    pub layout: Layout,
}

impl MergeCase {
    pub fn new(dtype: DType, shape: [usize; 4]) -> Self {
        Self { seed: 0, dtype, shape, ragged: false, in_place: false, lse: true, layout: Layout::Dense }
    }

    /// A merge into a third tensor, of any shape and layout.
    pub fn draw(seed: u64) -> Self {
        let mut random = Random::new(seed);
        let shape = [random.range(1..=3), random.size(20), random.range(1..=5), 8 * random.range(1..=64)];
        Self {
            seed,
            ragged: shape[0] == 1,
            lse: !random.one_in(4),
            layout: random.pick(&[Layout::Dense, Layout::Strided]),
            ..Self::new(random.pick(&HALF_TYPES), shape)
        }
    }

    /// Which pair of tensors gets the result.
    fn destination(&self) -> usize {
        if self.in_place { 0 } else { 2 }
    }
}

impl Case for MergeCase {
    /// Each partial result's output and LSE.
    type Inputs = [(Vec<f32>, Vec<f32>); 2];
    /// The two partial results, and the merged one.
    type Tensors = [(HalfTensor, Tensor<f32>); 3];
    type Outputs = Outputs;

    fn seed(&self) -> u64 {
        self.seed
    }

    /// LSEs are near each other, far apart, large, or -inf. The output of an empty row is NaN.
    fn inputs(&self) -> Self::Inputs {
        let (mut random, [batch, sq, heads, d]) = (Random::new(self.seed), self.shape);
        let level = random.pick(&[0.0, 0.0, -3000.0, 1e4]);
        [(); 2].map(|()| {
            let (mut out, mut lse) =
                (random.normals(batch * sq * heads * d), random.normals(batch * sq * heads));
            for (index, lse) in lse.iter_mut().enumerate() {
                *lse = level + *lse * random.pick(&[1.0, 1.0, 5.0, 300.0]);
                if random.one_in(5) {
                    let row = (index / sq / heads * sq + index % sq) * heads + index / sq % heads;
                    *lse = f32::NEG_INFINITY;
                    out[row * d..][..d].fill(f32::NAN);
                }
            }
            (out, lse)
        })
    }

    fn tensors(&self) -> Self::Tensors {
        let (random, [batch, sq, heads, _], skip) =
            (&mut Random::new(self.seed), self.shape, usize::from(self.ragged));
        [(); 3].map(|()| {
            let out = HalfTensor::output(self.dtype, &self.shape[skip..], self.layout, random);
            (out, Tensor::output(&[batch, heads, sq][skip..], self.layout.loose(), random))
        })
    }

    fn upload(&self, stream: &Stream, inputs: &Self::Inputs, tensors: &mut Self::Tensors) -> Outcome {
        for ((out, lse), partial) in tensors.iter_mut().zip(inputs) {
            out.write(stream, &partial.0)?;
            lse.write(stream, &partial.1)?;
        }
        tensors[2].0.poison(stream)?;
        tensors[2].1.poison(stream)
    }

    fn call(&self, tensors: &mut Self::Tensors, action: Action<'_>) -> Result<Plan> {
        let [(first, first_lse), (second, second_lse), (out, lse)] = tensors;
        let call = typed!((first, second, out) => {
            let second = (second.view()?, second_lse.view()?);
            if self.in_place {
                Merge::in_place((first.view_mut()?, first_lse.view_mut()?), second)
            } else {
                Merge::new((first.view()?, first_lse.view()?), second, out.view_mut()?)
            }
        });
        act!(if self.lse && !self.in_place { call.lse(lse.view_mut()?) } else { call }, action)
    }

    fn download(&self, stream: &Stream, tensors: &Self::Tensors) -> Result<Outputs> {
        let (out, lse) = &tensors[self.destination()];
        Ok(Outputs { out: out.read(stream)?, lse: lse.read(stream)? })
    }

    fn verify(&self, inputs: &Self::Inputs, outputs: &Outputs) -> Outcome {
        let outs = inputs.each_ref().map(|partial| Halves::new(self.dtype, &partial.0));
        let expected =
            reference::merge(&[0, 1].map(|index| (outs[index].values(), &inputs[index].1[..])), self.shape)?;
        passes("out", &expected.out.compare(outputs.out.values())?)?;
        if self.lse || self.in_place { passes("lse", &expected.lse.compare(&outputs.lse)?) } else { Ok(()) }
    }

    fn same_bits(left: &Outputs, right: &Outputs) -> Outcome {
        left.same_as(right)
    }
}
