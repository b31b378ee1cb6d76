//! Cases for quantising to FP8, which must match the reference bit for bit.

use anyhow::Result;
use ferrofuse::reference::fp8;
use ferrofuse::{DType, Plan, QuantizeFp8, Stream};

use crate::{
    Action, Case, FLOAT_TYPES, FloatTensor, Floats, Layout, Outcome, Random, Tensor, act, any_float, same,
};

/// Which values share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Group {
    All,
    Matrix,
    Row,
    Block,
    RowBlock,
}

/// One quantisation.
#[derive(Clone, Debug)]
pub struct QuantizeFp8Case {
    pub seed: u64,
    pub group: Group,
    pub dtype: DType,
    /// Matrices, rows and K.
    pub shape: [usize; 3],
    pub layout: Layout,
}

impl QuantizeFp8Case {
    pub const GROUPS: [Group; 5] = [Group::All, Group::Matrix, Group::Row, Group::Block, Group::RowBlock];

    pub fn new(group: Group, dtype: DType, shape: [usize; 3]) -> Self {
        Self { seed: 0, group, dtype, shape, layout: Layout::Dense }
    }

    /// Any quantisation of at most about `most` values in each matrix.
    pub fn draw(seed: u64, most: usize) -> Self {
        let mut random = Random::new(seed);
        let (rows, unit) = (random.size(300), random.pick(&[1, 8, 8]));
        let shape = [random.range(1..=3), rows, unit * random.size((most / rows / unit).clamp(1, 20_000))];
        Self {
            seed,
            layout: random.pick(&[Layout::Dense, Layout::Strided, Layout::Unaligned]),
            ..Self::new(random.pick(&Self::GROUPS), random.pick(&FLOAT_TYPES), shape)
        }
    }

    fn scales_shape(&self) -> Vec<usize> {
        let [matrices, rows, k] = self.shape;
        match self.group {
            Group::All => vec![1],
            Group::Matrix => vec![matrices],
            Group::Row if self.seed.is_multiple_of(2) => vec![matrices, rows],
            Group::Row => vec![matrices, rows, 1],
            Group::Block => vec![matrices, rows.div_ceil(128), k.div_ceil(128)],
            Group::RowBlock => vec![matrices, rows, k.div_ceil(128)],
        }
    }
}

impl Case for QuantizeFp8Case {
    type Inputs = Vec<f32>;
    type Tensors = (FloatTensor, Tensor<u8>, Tensor<f32>);
    /// The codes and the scales.
    type Outputs = (Vec<u8>, Vec<f32>);

    fn seed(&self) -> u64 {
        self.seed
    }

    /// Runs of values differ in size, so that one group's scale cannot pass for another's, and some are below the floor.
    fn inputs(&self) -> Vec<f32> {
        let mut random = Random::new(self.seed);
        let mut x = random.normals(self.shape.iter().product());
        for run in x.chunks_mut(300) {
            let size = random.pick(&[0.0, 1e-6, 1e-3, 0.1, 1.0, 1.0, 30.0]);
            run.iter_mut().for_each(|x| *x *= size);
        }
        x
    }

    fn tensors(&self) -> Self::Tensors {
        let random = &mut Random::new(self.seed);
        let scales_layout = if self.scales_shape().len() == 1 { self.layout.loose() } else { self.layout };
        (
            FloatTensor::input(self.dtype, &self.shape, self.layout, random),
            Tensor::output(&self.shape, self.layout, random),
            Tensor::output(&self.scales_shape(), scales_layout, random),
        )
    }

    fn upload(&self, stream: &Stream, inputs: &Vec<f32>, (x, codes, scales): &mut Self::Tensors) -> Outcome {
        x.write(stream, inputs)?;
        codes.poison(stream)?;
        scales.poison(stream)
    }

    fn call(&self, (x, codes, scales): &mut Self::Tensors, action: Action<'_>) -> Result<Plan> {
        let (codes, scales) = (codes.view_mut()?, scales.view_mut()?);
        let call = any_float!(x, x => match self.group {
            Group::All | Group::Matrix => QuantizeFp8::per_tensor(x.view()?, codes, scales),
            Group::Row => QuantizeFp8::per_row(x.view()?, codes, scales),
            Group::Block => QuantizeFp8::per_block(x.view()?, codes, scales),
            Group::RowBlock => QuantizeFp8::per_row_block(x.view()?, codes, scales),
        });
        act!(call, action)
    }

    fn download(&self, stream: &Stream, (_, codes, scales): &Self::Tensors) -> Result<Self::Outputs> {
        Ok((codes.read(stream)?, scales.read(stream)?))
    }

    fn verify(&self, inputs: &Vec<f32>, outputs: &Self::Outputs) -> Outcome {
        let (x, [matrices, rows, k]) = (Floats::new(self.dtype, inputs).to_f32(), self.shape);
        if x.is_empty() {
            return Self::same_bits(
                outputs,
                &(Vec::new(), vec![1e-4 / 448.0; self.scales_shape().iter().product()]),
            );
        }
        let (rows, group) = match self.group {
            Group::All => (matrices * rows, [matrices * rows, k]),
            Group::Matrix => (rows, [rows, k]),
            Group::Row => (rows, [1, k]),
            Group::Block => (rows, [128, 128]),
            Group::RowBlock => (rows, [1, 128]),
        };
        let mut expected = Self::Outputs::default();
        for matrix in x.chunks(rows * k) {
            let quantized = fp8::quantize(matrix, [rows, k], group)?;
            expected.0.extend(quantized.codes);
            expected.1.extend(quantized.scales);
        }
        Self::same_bits(outputs, &expected)
    }

    fn same_bits(left: &Self::Outputs, right: &Self::Outputs) -> Outcome {
        // Any NaN is as good as another, except for the poison of a scale that was never written.
        let bits = |scales: &[f32]| {
            Vec::from_iter(scales.iter().map(|x| (!x.is_nan() || crate::is_poison(x)).then_some(x.to_bits())))
        };
        same("scales", &bits(&left.1), &bits(&right.1))?;
        same("codes", &left.0, &right.0)
    }
}
