//! Running a dual GEMM case, and judging it.

use anyhow::{Context, Result};
use ferrofuse::reference::{self, Expected, Pick, Values, nvfp4};
use ferrofuse::{DType, DualGemm, Nvfp4, Operand, Plan, Scalar, ScaleLayout, Stream, View};

use super::{Factor, Form, GemmCase, Inputs, Matrix};
use crate::{Action, Case, HalfTensor, Halves, Outcome, REFERENCE_WORK, Random, Tensor};
use crate::{act, every, passes, same, typed};

pub struct Tensors {
    /// A, gate and up. If the weights are fused, gate's holds both.
    values: Vec<Stored>,
    /// Those of A, gate and up, if they are NVFP4.
    scales: [Option<Tensor<u8>>; 3],
    globals: [Number; 3],
    alphas: [Number; 2],
    offsets: Option<Tensor<i32>>,
    c: HalfTensor,
}

enum Stored {
    Halves(HalfTensor),
    Codes(Tensor<u8>),
}

/// An alpha or a global scale.
enum Number {
    Absent,
    Host(f32),
    Device(Tensor<f32>),
}

impl Number {
    fn write(&mut self, stream: &Stream, values: &[f32]) -> Outcome {
        match self {
            Self::Absent => {}
            Self::Host(value) => *value = values[0],
            Self::Device(tensor) => tensor.write(stream, values)?,
        }
        Ok(())
    }

    fn scalar(&self) -> Result<Option<Scalar<'_>>> {
        Ok(match self {
            Self::Absent => None,
            Self::Host(value) => Some((*value).into()),
            Self::Device(tensor) => Some(tensor.view()?.into()),
        })
    }
}

impl GemmCase {
    /// The type of A, gate or up, its leading dimension, and its rows.
    fn operand(&self, index: usize) -> (DType, Option<usize>, usize) {
        match index {
            0 => (self.types.0, self.leading().0, self.sizes[0]),
            _ => (self.types.1, self.leading().1, self.sizes[1]),
        }
    }

    /// Gate's matrices and up's, taking turns, if the weights are fused.
    fn stacked<T: Clone>(&self, inputs: &Inputs, index: usize, part: fn(&Matrix) -> &[T]) -> Vec<T> {
        let (own, up) = (part(&inputs.operands[index]), part(&inputs.operands[2]));
        if !self.fused || index == 0 || own.is_empty() {
            return own.to_vec();
        }
        let each = own.len() / self.pairs();
        own.chunks(each).zip(up.chunks(each)).flat_map(|(gate, up)| [gate, up].concat()).collect()
    }

    /// The part of `view` that is operand `index`.
    fn half<'a, T: ferrofuse::Element>(&self, view: View<'a, T>, index: usize) -> Result<View<'a, T>> {
        let (dim, n) = (view.shape().len() - 2, self.sizes[1]);
        Ok(if self.fused && index > 0 { view.slice(dim, (index - 1) * n..index * n)? } else { view })
    }

    /// The rows that the call writes.
    fn written_rows(&self, inputs: &Inputs) -> std::ops::Range<usize> {
        match inputs.offsets[..] {
            [] => 0..self.rows(),
            ref offsets => offsets[0] as usize..offsets[offsets.len() - 1] as usize,
        }
    }

    /// The reference: all of it if that takes at most `most_work` multiply-adds, or else a sample.
    pub fn expected(&self, inputs: &Inputs, most_work: usize) -> Result<Expected> {
        let [m, n, k] = self.sizes;
        let halves =
            [0, 1, 2].map(|index| Halves::new(self.operand(index).0, &inputs.operands[index].values));
        let [a, gate, up] = [0, 1, 2].map(|index| match (self.operand(index).0, &inputs.operands[index]) {
            (DType::Nvfp4, Matrix { codes, scales, .. }) => Values::Nvfp4 { codes, scales },
            _ => halves[index].values(),
        });
        let alpha = |side: usize, pair: usize| {
            let of_pair = |values: &[f32]| values.get(pair).or(values.first()).map_or(1.0, |&x| f64::from(x));
            let globals = of_pair(&inputs.operands[0].globals) * of_pair(&inputs.operands[1 + side].globals);
            (of_pair(&inputs.alphas[side]) * if self.divides { 1.0 / globals } else { globals }) as f32
        };
        let alphas = [0, 1].map(|side| (0..self.pairs()).map(|pair| alpha(side, pair)).collect::<Vec<_>>());
        let problem = |m| reference::DualGemm::new(a, gate, up, [m, n, k]).alphas(&alphas[0], &alphas[1]);
        let problem = match self.form {
            Form::Plain | Form::Folded(_) => problem(self.rows()),
            Form::Batched(count) => problem(m).batched(count),
            Form::Grouped(_) => problem(m).grouped(&inputs.offsets),
        };

        let elements = most_work / k.max(1);
        let rows = self.rows().min(elements.isqrt().max(elements / n.max(1)));
        let mut picked = Random::new(self.seed).sample(0..self.rows(), rows);
        // Each group's first and last rows.
        picked.extend(
            inputs.offsets.iter().flat_map(|&offset| [offset as usize, (offset as usize).wrapping_sub(1)]),
        );
        picked.retain(|&row| row < self.rows());
        Ok(problem.evaluate(Pick::Only(&picked), Pick::Sample(elements / rows.max(1)))?)
    }
}

impl Case for GemmCase {
    type Inputs = Inputs;
    type Tensors = Tensors;
    type Outputs = Halves;

    fn seed(&self) -> u64 {
        self.seed
    }

    fn inputs(&self) -> Inputs {
        Inputs::new(self)
    }

    fn tensors(&self) -> Tensors {
        let (random, [m, n, k]) = (&mut Random::new(self.seed), self.sizes);
        let shape = |leading: Option<usize>, rows, columns| {
            leading.into_iter().chain([rows, columns]).collect::<Vec<_>>()
        };
        let mut stored = |index: usize| {
            let (dtype, leading, rows) = self.operand(index);
            let rows = if self.fused && index > 0 { 2 * rows } else { rows };
            match dtype {
                DType::Nvfp4 => {
                    Stored::Codes(Tensor::input(&shape(leading, rows, k / 2), self.layout, random))
                }
                _ => Stored::Halves(HalfTensor::input(dtype, &shape(leading, rows, k), self.layout, random)),
            }
        };
        let values = (0..if self.fused { 2 } else { 3 }).map(&mut stored).collect();
        let scales = [0, 1, 2].map(|index| {
            let (dtype, leading, rows) = self.operand(index);
            let blocked = vec![leading.unwrap_or(1), ScaleLayout::blocked_len(rows, k)];
            let shape = if self.blocked { blocked } else { shape(leading, rows, k / 16) };
            (dtype == DType::Nvfp4).then(|| Tensor::input(&shape, self.layout, random))
        });
        let mut number = |factor: Factor, of_a: bool| match factor {
            Factor::Absent => Number::Absent,
            Factor::Host => Number::Host(1.0),
            Factor::Device => {
                Number::Device(Tensor::input(&[self.factor_len(factor, of_a)], self.layout.loose(), random))
            }
        };
        Tensors {
            globals: [0, 1, 2].map(|index| {
                number(scales[index].as_ref().map_or(Factor::Absent, |_| self.globals), index == 0)
            }),
            alphas: [(); 2].map(|()| number(self.alphas, false)),
            offsets: matches!(self.form, Form::Grouped(_))
                .then(|| Tensor::input(&[self.pairs() + 1], self.layout.loose(), random)),
            c: HalfTensor::output(self.types.2, &shape(self.leading().0, m, n), self.layout, random),
            values,
            scales,
        }
    }

    fn upload(&self, stream: &Stream, inputs: &Inputs, tensors: &mut Tensors) -> Outcome {
        for (index, stored) in tensors.values.iter_mut().enumerate() {
            match stored {
                Stored::Halves(tensor) => {
                    tensor.write(stream, &self.stacked(inputs, index, |matrix| &matrix.values))?
                }
                Stored::Codes(tensor) => {
                    tensor.write(stream, &self.stacked(inputs, index, |matrix| &matrix.codes))?
                }
            }
        }
        for (index, Matrix { scales, globals, .. }) in inputs.operands.iter().enumerate() {
            let (_, leading, rows) = self.operand(index);
            let shape = [leading.unwrap_or(1), rows, self.sizes[2]];
            match &mut tensors.scales[index] {
                Some(tensor) if self.blocked => {
                    tensor.write(stream, &nvfp4::scales_to_blocked(scales, shape, 0x7F)?)?
                }
                Some(tensor) => tensor.write(stream, scales)?,
                None => {}
            }
            tensors.globals[index].write(stream, globals)?;
        }
        tensors
            .alphas
            .iter_mut()
            .zip(&inputs.alphas)
            .try_for_each(|(alpha, values)| alpha.write(stream, values))?;
        tensors.offsets.iter_mut().try_for_each(|offsets| offsets.write(stream, &inputs.offsets))?;
        tensors.c.poison(stream)
    }

    fn call(&self, tensors: &mut Tensors, action: Action<'_>) -> Result<Plan> {
        let Tensors { values, scales, globals, alphas, offsets, c } = tensors;
        let operand = |index: usize| -> Result<Operand<'_>> {
            let codes = match &values[index.min(values.len() - 1)] {
                Stored::Halves(tensor) => {
                    return Ok(typed!(tensor, tensor => self.half(tensor.view()?, index)?.into()));
                }
                Stored::Codes(codes) => self.half(codes.view()?, index)?,
            };
            let layout = if self.blocked { ScaleLayout::Blocked } else { ScaleLayout::Rows };
            let tensor =
                Nvfp4::new(codes, crate::view(&scales[index])?.context("codes have scales")?).layout(layout);
            Ok(match globals[index].scalar()? {
                Some(global) if self.divides => tensor.divided_by(global).into(),
                Some(global) => tensor.multiplied_by(global).into(),
                None => tensor.into(),
            })
        };
        let mut call = typed!(c, c => DualGemm::new(operand(0)?, operand(1)?, operand(2)?, c.view_mut()?));
        if let Some((alpha1, alpha2)) = alphas[0].scalar()?.zip(alphas[1].scalar()?) {
            call = call.alphas(alpha1, alpha2);
        }
        crate::set!(call.group_offsets(crate::view(offsets)?).status(action.status()));
        act!(call, action)
    }

    fn download(&self, stream: &Stream, tensors: &Tensors) -> Result<Halves> {
        tensors.c.read(stream).context("c")
    }

    fn verify(&self, inputs: &Inputs, c: &Halves) -> Outcome {
        passes("c", &self.expected(inputs, REFERENCE_WORK)?.compare(c.values())?)?;
        let (written, n) = (self.written_rows(inputs), self.sizes[1]);
        let right = |row: usize| {
            let mut elements = row * n..(row + 1) * n;
            elements.all(|index| {
                if written.contains(&row) { !c.get(index).is_nan() } else { c.bits[index] == u16::MAX }
            })
        };
        every(self.rows(), "rows of c hold a NaN, or were written though in no group", right)
    }

    fn same_bits(left: &Halves, right: &Halves) -> Outcome {
        same("c", &left.bits, &right.bits)
    }
}
