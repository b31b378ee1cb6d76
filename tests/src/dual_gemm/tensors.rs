//! A GEMM case's arguments on the device.

use anyhow::{Context, Result};
use ferrofuse::reference::nvfp4;
use ferrofuse::{DType, Element, Nvfp4, Operand, Repacked, Scalar, ScaleLayout, Stream, View};

use super::{Factor, Form, GemmCase, Inputs, Packing, QuantizedTensors, Residual};
use crate::{FloatTensor, HalfTensor, Layout, Outcome, Random, Tensor, typed};

pub struct Tensors {
    pub(super) operands: Operands,
    pub(super) alphas: [Number; 2],
    pub(super) offsets: Option<Tensor<i32>>,
    /// A packed bias is in the first.
    pub(super) biases: [Option<FloatTensor>; 2],
    pub(super) residual: Option<FloatTensor>,
    pub(super) norm_weight: Option<FloatTensor>,
    pub(super) c: FloatTensor,
}

/// A, gate and up. Whatever gate and up share is in the gate's place, and the list ends there.
pub(super) struct Operands {
    values: Vec<Stored>,
    /// Those of NVFP4 operands.
    scales: Vec<Option<Tensor<u8>>>,
    globals: Vec<Number>,
    /// The tensors of weights that the call takes, if they are repacked.
    repacked: Vec<Repacked>,
}

enum Stored {
    Halves(HalfTensor),
    Codes(Tensor<u8>),
    Quantized(Box<QuantizedTensors>),
}

/// An alpha or a global scale.
pub(super) enum Number {
    Absent,
    Host(f32),
    Device(Tensor<f32>),
}

impl Number {
    fn new(case: &GemmCase, factor: Factor, of_a: bool, random: &mut Random) -> Self {
        match factor {
            Factor::Absent => Self::Absent,
            Factor::Host => Self::Host(1.0),
            Factor::Device => {
                Self::Device(Tensor::input(&[case.factor_len(factor, of_a)], case.layout.loose(), random))
            }
        }
    }

    fn write(&mut self, stream: &Stream, values: &[f32]) -> Outcome {
        match self {
            Self::Absent => {}
            Self::Host(value) => *value = values[0],
            Self::Device(tensor) => tensor.write(stream, values)?,
        }
        Ok(())
    }

    pub fn scalar(&self) -> Result<Option<Scalar<'_>>> {
        Ok(match self {
            Self::Absent => None,
            Self::Host(value) => Some((*value).into()),
            Self::Device(tensor) => Some(tensor.view()?.into()),
        })
    }
}

fn shape(leading: Option<usize>, rest: &[usize]) -> Vec<usize> {
    leading.iter().chain(rest).copied().collect()
}

impl GemmCase {
    /// The layout of A, gate or up.
    fn layout_of(&self, index: usize) -> Layout {
        self.row_layout.filter(|_| index == 0).unwrap_or(self.layout)
    }

    /// Gate and up as one tensor, whose rows have `width` elements.
    fn pack<T: Clone>(&self, [gate, up]: [&[T]; 2], width: usize) -> Vec<T> {
        let run = if self.packing == Packing::Interleaved { width } else { self.sizes[1] * width }.max(1);
        gate.chunks(run).zip(up.chunks(run)).flat_map(|(gate, up)| [gate, up].concat()).collect()
    }

    /// Whether operand `index` holds up's values as well as its own, and whether it holds up's scales.
    fn holds_up(&self, index: usize) -> [bool; 2] {
        let is_sliced = self.packing == Packing::Sliced && self.quantized(1).is_none();
        [index == 1 && (is_sliced || self.packing.is_whole()), index == 1 && self.packing.is_whole()]
    }
}

impl Tensors {
    pub(super) fn new(case: &GemmCase) -> Self {
        let (random, [m, n, k]) = (&mut Random::new(case.seed), case.sizes);
        let operands = Operands::new(case, random);
        let (c_shape, row_layout) = (shape(case.leading().0, &[m, n]), case.layout_of(0));
        let vector_layout = if let Layout::Far(_) = case.layout { Layout::Unaligned } else { case.layout };
        let widths = if case.packed_bias { [Some(2 * n), None] } else { [Some(n); 2] };
        Self {
            operands,
            alphas: [(); 2].map(|()| Number::new(case, case.alphas, false, random)),
            offsets: matches!(case.form, Form::Grouped(_))
                .then(|| Tensor::input(&[case.pairs() + 1], case.layout.loose(), random)),
            c: FloatTensor::output(case.types.2, &c_shape, row_layout, random),
            biases: [0, 1].map(|side| {
                let ((dtype, leading), width) = case.bias(side).zip(widths[side])?;
                Some(FloatTensor::input(dtype, &shape(leading, &[width]), vector_layout, random))
            }),
            residual: match case.residual {
                Residual::Of(dtype) => Some(FloatTensor::input(dtype, &c_shape, row_layout, random)),
                Residual::Absent | Residual::InPlace => None,
            },
            norm_weight: case.norm.map(|norm| FloatTensor::input(norm.dtype, &[k], vector_layout, random)),
        }
    }

    /// A, gate or up, as the call takes it.
    pub fn operand(&self, case: &GemmCase, index: usize) -> Result<Operand<'_>> {
        self.operands.get(case, index)
    }

    /// The gate or up of a case whose weights are repacked.
    pub fn repacked(&self, side: usize) -> &Repacked {
        &self.operands.repacked[side]
    }

    pub(super) fn upload(&mut self, case: &GemmCase, stream: &Stream, inputs: &Inputs) -> Outcome {
        self.operands.upload(case, stream, inputs)?;
        for (alpha, values) in self.alphas.iter_mut().zip(&inputs.alphas) {
            alpha.write(stream, values)?;
        }
        self.offsets.iter_mut().try_for_each(|offsets| offsets.write(stream, &inputs.offsets))?;
        let [gate_bias, up_bias] = &inputs.biases;
        let packed_bias = case.packed_bias.then(|| case.pack([gate_bias, up_bias], 1));
        let [first, second] = &mut self.biases;
        for (tensor, data) in [
            (first, packed_bias.as_ref().unwrap_or(gate_bias)),
            (second, up_bias),
            (&mut self.residual, &inputs.residual),
            (&mut self.norm_weight, &inputs.norm_weight),
        ] {
            tensor.iter_mut().try_for_each(|tensor| tensor.write(stream, data))?;
        }
        match case.residual {
            Residual::InPlace => self.c.write(stream, &inputs.residual),
            Residual::Absent | Residual::Of(_) => self.c.poison(stream),
        }
    }
}

impl Operands {
    fn new(case: &GemmCase, random: &mut Random) -> Self {
        let k = case.sizes[2];
        let [value_count, scale_count] =
            case.holds_up(1).map(|shared| 3 - usize::from(shared || case.is_linear));
        let stored = |index: usize| {
            let ((dtype, leading, rows), layout) = (case.operand(index), case.layout_of(index));
            if let Some(quantized) = case.quantized(index) {
                return Stored::Quantized(Box::new(quantized.tensors(layout, random)));
            }
            let rows = if case.holds_up(index)[0] { 2 * rows } else { rows };
            match dtype {
                DType::Nvfp4 => Stored::Codes(Tensor::input(&shape(leading, &[rows, k / 2]), layout, random)),
                _ => Stored::Halves(HalfTensor::input(dtype, &shape(leading, &[rows, k]), layout, random)),
            }
        };
        let values = (0..value_count).map(stored).collect();
        let scale_tensor = |index: usize| {
            let (dtype, leading, rows) = case.operand(index);
            let rows = if case.holds_up(index)[1] { 2 * rows } else { rows };
            let blocked = vec![leading.unwrap_or(1), ScaleLayout::blocked_len(rows, k)];
            let shape = if case.blocked { blocked } else { shape(leading, &[rows, k / 16]) };
            (dtype == DType::Nvfp4).then(|| Tensor::input(&shape, case.layout_of(index), random))
        };
        let scales: Vec<_> = (0..scale_count).map(scale_tensor).collect();
        let global = |index: usize| {
            let factor = if scales[index].is_some() { case.globals } else { Factor::Absent };
            Number::new(case, factor, index == 0, random)
        };
        let mut operands =
            Self { values, globals: (0..scale_count).map(global).collect(), scales, repacked: Vec::new() };
        operands
            .repack(case, |weights| Repacked::placeholder(weights))
            .expect("the case's weights can be repacked");
        operands
    }

    fn repack(
        &mut self,
        case: &GemmCase,
        repack: impl Fn(Operand<'_>) -> ferrofuse::Result<Repacked>,
    ) -> Outcome {
        let weights = (1..self.scales.len()).filter(|_| case.scheme.repacked);
        self.repacked = weights.map(|index| Ok(repack(self.stored(case, index)?)?)).collect::<Result<_>>()?;
        Ok(())
    }

    fn upload(&mut self, case: &GemmCase, stream: &Stream, inputs: &Inputs) -> Outcome {
        let (k, up) = (case.sizes[2], &inputs.operands[2]);
        for (index, (stored, own)) in self.values.iter_mut().zip(&inputs.operands).enumerate() {
            match (stored, case.holds_up(index)[0]) {
                (Stored::Halves(it), false) => it.write(stream, &own.values)?,
                (Stored::Halves(it), true) => it.write(stream, &case.pack([&own.values, &up.values], k))?,
                (Stored::Quantized(it), _) => it.write(stream, own)?,
                (Stored::Codes(it), false) => it.write(stream, &own.codes)?,
                (Stored::Codes(it), true) => it.write(stream, &case.pack([&own.codes, &up.codes], k / 2))?,
            }
        }
        for (index, (tensor, own)) in self.scales.iter_mut().zip(&inputs.operands).enumerate() {
            let Some(tensor) = tensor else { continue };
            let (_, leading, rows) = case.operand(index);
            let (mut scales, rows) = match case.holds_up(index)[1] {
                true => (case.pack([&own.scales, &up.scales], k / 16), 2 * rows),
                false => (own.scales.clone(), rows),
            };
            if case.blocked {
                scales = nvfp4::scales_to_blocked(&scales, [leading.unwrap_or(1), rows, k], 0x7F)?;
            }
            tensor.write(stream, &scales)?;
            self.globals[index].write(stream, &own.globals)?;
        }
        self.repack(case, |weights| Repacked::new(stream, weights))
    }

    /// A, gate or up, as the call takes it. If gate and up are given whole, the gate is both.
    pub fn get(&self, case: &GemmCase, index: usize) -> Result<Operand<'_>> {
        if index > 0 && case.scheme.repacked {
            Ok((&self.repacked[index - 1]).into())
        } else {
            self.stored(case, index)
        }
    }

    /// The same before any repack.
    fn stored(&self, case: &GemmCase, index: usize) -> Result<Operand<'_>> {
        let codes = match &self.values[index.min(self.values.len() - 1)] {
            Stored::Quantized(tensors) => return tensors.operand(),
            Stored::Halves(tensor) => {
                return Ok(typed!(tensor, it => own_rows(case, it.view()?, index)?.into()));
            }
            Stored::Codes(codes) => own_rows(case, codes.view()?, index)?,
        };
        let layout = if case.blocked { ScaleLayout::Blocked } else { ScaleLayout::Rows };
        let scales = crate::view(&self.scales[index])?.context("codes have scales")?;
        let tensor = Nvfp4::new(codes, scales).layout(layout);
        Ok(match self.globals[index].scalar()? {
            Some(global) if case.divides => tensor.divided_by(global).into(),
            Some(global) => tensor.multiplied_by(global).into(),
            None => tensor.into(),
        })
    }
}

/// The rows of `view` that are operand `index`.
fn own_rows<'a, T: Element>(case: &GemmCase, view: View<'a, T>, index: usize) -> Result<View<'a, T>> {
    let (dim, n) = (view.shape().len() - 2, case.sizes[1]);
    let is_half = case.packing == Packing::Sliced && index > 0;
    Ok(if is_half { view.slice(dim, (index - 1) * n..index * n)? } else { view })
}
