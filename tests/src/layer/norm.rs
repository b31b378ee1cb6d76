//! Cases for RMSNorm.

use anyhow::Result;
use ferrofuse::reference::{self, Pick};
use ferrofuse::{DType, NormWeights, Plan, RmsNorm, Stream};

use crate::{
    Action, Case, FLOAT_TYPES, FloatTensor, Floats, HALF_TYPES, HalfTensor, Halves, Layout, Outcome, Random,
    act, any_float, passes, same, typed,
};

/// The parameters of a norm, apart from its weights' values.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    pub dtype: DType,
    pub eps: f32,
    pub offset: f32,
}

impl Norm {
    pub fn new(dtype: DType) -> Self {
        Self { dtype, eps: 1e-5, offset: 0.0 }
    }

    /// A norm for values of `dtype`, whose weights usually have the same type.
    pub fn draw(dtype: DType, random: &mut Random) -> Self {
        Self {
            dtype: random.maybe(3, &FLOAT_TYPES).unwrap_or(dtype),
            eps: random.pick(&[1e-6, 1e-5, 0.5]),
            offset: random.pick(&[0.0, 0.0, 1.0, -0.25]),
        }
    }

    /// Random weights, which are exact in their type.
    pub fn values(self, len: usize, random: &mut Random) -> Vec<f32> {
        Floats::new(self.dtype, &random.normals(len)).to_f32()
    }

    pub fn tensor(self, len: usize, layout: Layout, random: &mut Random) -> FloatTensor {
        let layout = if let Layout::Far(_) = layout { Layout::Strided } else { layout };
        FloatTensor::input(self.dtype, &[len], layout, random)
    }

    pub fn on_device(self, tensor: &FloatTensor) -> Result<NormWeights<'_>> {
        Ok(any_float!(tensor, tensor => NormWeights::new(tensor.view()?, self.eps)).offset(self.offset))
    }

    pub fn on_host(self, values: &[f32]) -> reference::NormWeights<'_> {
        reference::NormWeights::new(values, self.eps).offset(self.offset)
    }
}

/// One RMSNorm.
#[derive(Clone, Debug)]
pub struct NormCase {
    pub seed: u64,
    pub dtype: DType,
    /// `[.., D]`.
    pub shape: Vec<usize>,
    pub norm: Norm,
    pub residual: bool,
    pub layout: Layout,
}

#[derive(Clone)]
pub struct NormInputs {
    pub x: Vec<f32>,
    pub residual: Vec<f32>,
    pub weight: Vec<f32>,
}

impl NormCase {
    pub fn new(dtype: DType, shape: &[usize]) -> Self {
        let (shape, norm) = (shape.to_vec(), Norm::new(dtype));
        Self { seed: 0, dtype, shape, norm, residual: false, layout: Layout::Dense }
    }

    pub fn draw(seed: u64) -> Self {
        let mut random = Random::new(seed);
        let most = random.pick(&[40, 300, 1100, 5000]);
        let width = if random.one_in(3) { random.size(most) } else { 8 * random.size(most / 8) };
        let shape = [random.range(1..=3), random.size(6000 / most), width];
        let dtype = random.pick(&HALF_TYPES);
        Self {
            seed,
            norm: Norm::draw(dtype, &mut random),
            residual: random.one_in(2),
            layout: random.pick(&[Layout::Dense, Layout::Strided, Layout::Strided, Layout::Unaligned]),
            ..Self::new(dtype, &shape[random.pick(&[0, 0, 1, 1, 2])..])
        }
    }

    /// Its rows and their length.
    pub fn matrix(&self) -> [usize; 2] {
        let (width, leading) = self.shape.split_last().expect("x has a dimension");
        [leading.iter().product(), *width]
    }
}

impl Case for NormCase {
    type Inputs = NormInputs;
    /// x, the residual, the output and the weight.
    type Tensors = ([HalfTensor; 3], FloatTensor);
    /// The output and the residual.
    type Outputs = [Halves; 2];

    fn seed(&self) -> u64 {
        self.seed
    }

    /// Rows differ in size, so that one row's mean cannot pass for another's, and eps matters to some.
    fn inputs(&self) -> NormInputs {
        let (random, [rows, width]) = (&mut Random::new(self.seed), self.matrix());
        let mut tensor = || {
            let row = |_| {
                let size = random.pick(&[1.0, 1.0, 0.002, 30.0, 2000.0]);
                random.normals(width).into_iter().map(move |value| value * size)
            };
            (0..rows).flat_map(row).collect()
        };
        NormInputs { x: tensor(), residual: tensor(), weight: self.norm.values(width, random) }
    }

    fn tensors(&self) -> Self::Tensors {
        let random = &mut Random::new(self.seed);
        let x = HalfTensor::input(self.dtype, &self.shape, self.layout, random);
        let [residual, out] =
            [(); 2].map(|()| HalfTensor::output(self.dtype, &self.shape, self.layout, random));
        ([x, residual, out], self.norm.tensor(self.matrix()[1], self.layout, random))
    }

    fn upload(&self, stream: &Stream, inputs: &NormInputs, tensors: &mut Self::Tensors) -> Outcome {
        let ([x, residual, out], weight) = tensors;
        x.write(stream, &inputs.x)?;
        residual.write(stream, &inputs.residual)?;
        weight.write(stream, &inputs.weight)?;
        out.poison(stream)
    }

    fn call(&self, ([x, residual, out], weight): &mut Self::Tensors, action: Action<'_>) -> Result<Plan> {
        let call = typed!((x, residual, out) => {
            let call = RmsNorm::new(x.view()?, self.norm.on_device(weight)?, out.view_mut()?);
            if self.residual { call.residual(residual.view_mut()?) } else { call }
        });
        act!(call, action)
    }

    fn download(&self, stream: &Stream, ([_, residual, out], _): &Self::Tensors) -> Result<[Halves; 2]> {
        Ok([out.read(stream)?, residual.read(stream)?])
    }

    fn verify(&self, inputs: &NormInputs, [out, residual]: &[Halves; 2]) -> Outcome {
        let [x, before] = [&inputs.x, &inputs.residual].map(|data| Halves::new(self.dtype, data));
        let norm = reference::RmsNorm::new(x.values(), self.norm.on_host(&inputs.weight), self.matrix());
        let expected =
            if self.residual { norm.residual(before.values()) } else { norm }.evaluate(Pick::All)?;
        passes("out", &expected.out.compare(out.values())?)?;
        expected.residual.map_or(Ok(()), |expected| passes("residual", &expected.compare(residual.values())?))
    }

    fn same_bits(left: &[Halves; 2], right: &[Halves; 2]) -> Outcome {
        same("out", &left[0].bits, &right[0].bits).and(same("residual", &left[1].bits, &right[1].bits))
    }
}
