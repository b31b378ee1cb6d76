//! Cases for quantising to NVFP4 and back, which must match the reference bit for bit.

use anyhow::Result;
use ferrofuse::reference::nvfp4;
use ferrofuse::{DType, Dequantize, Nvfp4, Plan, Quantize, ScaleLayout, Stream};

use crate::{Action, Case, HalfTensor, Halves, Layout, Outcome, Random, Tensor, act, same, typed};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Finds the global scale, and quantises.
    Measure,
    /// Quantises with a global scale that is on the device.
    Quantize,
    /// Quantises with such a global scale that divides.
    QuantizeDividing,
    Dequantize,
    /// Dequantises with a global scale that divides.
    DequantizeDividing,
}

impl Direction {
    fn expands(self) -> bool {
        matches!(self, Self::Dequantize | Self::DequantizeDividing)
    }
}

/// One conversion.
#[derive(Clone, Debug)]
pub struct QuantizeCase {
    pub seed: u64,
    pub direction: Direction,
    /// The wide side's type: f16, bf16 or f32.
    pub dtype: DType,
    /// Matrices, rows and K.
    pub shape: [usize; 3],
    /// Each matrix has its own global scale.
    pub per_matrix: bool,
    pub blocked: bool,
    pub layout: Layout,
}

/// Both sides of a conversion. Scales are in the case's layout.
#[derive(Clone, Default)]
pub struct Data {
    pub wide: Vec<f32>,
    pub codes: Vec<u8>,
    pub scales: Vec<u8>,
    pub globals: Vec<f32>,
}

pub struct Tensors {
    wide: Wide,
    codes: Tensor<u8>,
    scales: Tensor<u8>,
    globals: Tensor<f32>,
}

enum Wide {
    Halves(HalfTensor),
    F32(Tensor<f32>),
}

impl QuantizeCase {
    pub const DIRECTIONS: [Direction; 5] = [
        Direction::Measure,
        Direction::Quantize,
        Direction::QuantizeDividing,
        Direction::Dequantize,
        Direction::DequantizeDividing,
    ];
    pub const TYPES: [DType; 3] = [DType::F16, DType::Bf16, DType::F32];

    pub fn new(direction: Direction, dtype: DType, shape: [usize; 3]) -> Self {
        Self { seed: 0, direction, dtype, shape, per_matrix: false, blocked: false, layout: Layout::Dense }
    }

    /// Any conversion of at most about `most` elements in each matrix.
    pub fn draw(seed: u64, most: usize) -> Self {
        let mut random = Random::new(seed);
        let rows = random.size((most / 16).min(400));
        let shape = [random.range(1..=3), rows, 16 * random.size((most / 16 / rows).min(500))];
        Self {
            seed,
            per_matrix: random.one_in(2),
            blocked: random.one_in(2),
            layout: random.pick(&[Layout::Dense, Layout::Strided, Layout::Unaligned]),
            ..Self::new(random.pick(&Self::DIRECTIONS), random.pick(&Self::TYPES), shape)
        }
    }

    fn globals(&self) -> usize {
        if self.per_matrix { self.shape[0] } else { 1 }
    }

    fn rounded(&self, data: &[f32]) -> Vec<f32> {
        if self.dtype == DType::F32 { data.to_vec() } else { Halves::new(self.dtype, data).to_f32() }
    }

    /// What every tensor should hold after the call.
    fn expected(&self, inputs: &Data) -> Result<Data> {
        let (mut all, each) = (Data::default(), self.shape.iter().product::<usize>() / self.globals().max(1));
        if self.direction.expands() {
            let scales = if self.blocked {
                nvfp4::scales_from_blocked(&inputs.scales, self.shape)?
            } else {
                inputs.scales.clone()
            };
            for (matrix, &global) in inputs.globals.iter().enumerate() {
                let (codes, scales) = (
                    &inputs.codes[matrix * each / 2..][..each / 2],
                    &scales[matrix * each / 16..][..each / 16],
                );
                let values = match self.direction {
                    Direction::Dequantize => nvfp4::dequantize(codes, scales, global)?,
                    _ => nvfp4::dequantize(codes, scales, 1.0)?.iter().map(|x| x / global).collect(),
                };
                all.wide.extend(self.rounded(&values));
            }
            return Ok(Data { wide: all.wide, ..inputs.clone() });
        }
        all.wide = self.rounded(&inputs.wide);
        for (matrix, &global) in inputs.globals.iter().enumerate() {
            let (wide, measures) = (&all.wide[matrix * each..][..each], self.direction == Direction::Measure);
            let quantized = match self.direction {
                Direction::QuantizeDividing => nvfp4::quantize_with_global_divisor(wide, global)?,
                _ => nvfp4::quantize(wide, (!measures).then_some(global))?,
            };
            all.codes.extend(quantized.codes);
            all.scales.extend(quantized.scales);
            all.globals.push(if measures { quantized.global_scale } else { global });
        }
        if self.blocked {
            all.scales = nvfp4::scales_to_blocked(&all.scales, self.shape, 0)?;
        }
        Ok(all)
    }

    fn scales_shape(&self) -> Vec<usize> {
        let [matrices, rows, k] = self.shape;
        if self.blocked {
            vec![matrices, ScaleLayout::blocked_len(rows, k)]
        } else {
            vec![matrices, rows, k / 16]
        }
    }
}

impl Case for QuantizeCase {
    type Inputs = Data;
    type Tensors = Tensors;
    type Outputs = Data;

    fn seed(&self) -> u64 {
        self.seed
    }

    /// Scale groups differ in size by more than a scale can span, and some are zero. Codes and scales are any
    /// bytes.
    fn inputs(&self) -> Data {
        let (mut random, count) = (Random::new(self.seed), self.shape.iter().product());
        let mut wide = random.normals(count);
        for group in wide.chunks_mut(16) {
            let size = random.pick(&[0.0, 1e-5, 1e-3, 0.1, 1.0, 1.0, 30.0]);
            group.iter_mut().for_each(|x| *x *= size);
        }
        let globals = (0..self.globals()).map(|_| 0.003 + 0.05 * random.unit()).collect();
        Data {
            wide,
            codes: random.bytes(count / 2),
            scales: random.bytes(self.scales_shape().iter().product()),
            globals,
        }
    }

    fn tensors(&self) -> Tensors {
        let (random, [matrices, rows, k]) = (&mut Random::new(self.seed), self.shape);
        Tensors {
            wide: match self.dtype {
                DType::F32 => Wide::F32(Tensor::output(&self.shape, self.layout, random)),
                dtype => Wide::Halves(HalfTensor::output(dtype, &self.shape, self.layout, random)),
            },
            codes: Tensor::output(&[matrices, rows, k / 2], self.layout, random),
            scales: Tensor::output(&self.scales_shape(), self.layout, random),
            globals: Tensor::output(&[self.globals()], self.layout.loose(), random),
        }
    }

    fn upload(&self, stream: &Stream, inputs: &Data, tensors: &mut Tensors) -> Outcome {
        let expands = self.direction.expands();
        match &mut tensors.wide {
            Wide::Halves(tensor) if expands => tensor.poison(stream),
            Wide::F32(tensor) if expands => tensor.poison(stream),
            Wide::Halves(tensor) => tensor.write(stream, &inputs.wide),
            Wide::F32(tensor) => tensor.write(stream, &inputs.wide),
        }?;
        // Where these are outputs, the random bytes are their poison.
        tensors.codes.write(stream, &inputs.codes)?;
        tensors.scales.write(stream, &inputs.scales)?;
        tensors.globals.write(stream, &inputs.globals)
    }

    fn call(&self, tensors: &mut Tensors, action: Action<'_>) -> Result<Plan> {
        let Tensors { wide, codes, scales, globals } = tensors;
        match wide {
            Wide::Halves(wide) => typed!(wide, wide => self.call_typed(wide, codes, scales, globals, action)),
            Wide::F32(wide) => self.call_typed(wide, codes, scales, globals, action),
        }
    }

    fn download(&self, stream: &Stream, tensors: &Tensors) -> Result<Data> {
        let wide = match &tensors.wide {
            Wide::Halves(tensor) => tensor.read(stream)?.to_f32(),
            Wide::F32(tensor) => tensor.read(stream)?,
        };
        let (codes, scales) = (tensors.codes.read(stream)?, tensors.scales.read(stream)?);
        Ok(Data { wide, codes, scales, globals: tensors.globals.read(stream)? })
    }

    fn verify(&self, inputs: &Data, outputs: &Data) -> Outcome {
        Self::same_bits(outputs, &self.expected(inputs)?)
    }

    fn same_bits(left: &Data, right: &Data) -> Outcome {
        // Any NaN is as good as another.
        let bits =
            |values: &[f32]| values.iter().map(|x| (!x.is_nan()).then_some(x.to_bits())).collect::<Vec<_>>();
        same("global scales", &bits(&left.globals), &bits(&right.globals))?;
        same("scales", &left.scales, &right.scales)?;
        same("codes", &left.codes, &right.codes)?;
        same("values", &bits(&left.wide), &bits(&right.wide))
    }
}

impl QuantizeCase {
    fn call_typed<T: ferrofuse::Float>(
        &self,
        wide: &mut Tensor<T>,
        codes: &mut Tensor<u8>,
        scales: &mut Tensor<u8>,
        globals: &mut Tensor<f32>,
        action: Action<'_>,
    ) -> Result<Plan> {
        let layout = if self.blocked { ScaleLayout::Blocked } else { ScaleLayout::Rows };
        let call = match self.direction {
            Direction::Measure => {
                Quantize::new(wide.view()?, codes.view_mut()?, scales.view_mut()?, globals.view_mut()?)
            }
            Direction::Quantize => Quantize::with_global_scale(
                wide.view()?,
                codes.view_mut()?,
                scales.view_mut()?,
                globals.view()?,
            ),
            Direction::QuantizeDividing => Quantize::with_global_divisor(
                wide.view()?,
                codes.view_mut()?,
                scales.view_mut()?,
                globals.view()?,
            ),
            direction => {
                let packed = Nvfp4::new(codes.view()?, scales.view()?).layout(layout);
                let packed = match direction {
                    Direction::Dequantize => packed.multiplied_by(globals.view()?),
                    _ => packed.divided_by(globals.view()?),
                };
                return act!(Dequantize::new(packed, wide.view_mut()?), action);
            }
        };
        act!(call.layout(layout), action)
    }
}
