//! Running a GEMM case, and judging it.

use anyhow::{Context, Result, bail};
use ferrofuse::{DualGemm, GateUpLayout, Linear, NormWeights, Plan, Stream};

use super::{GemmCase, Inputs, Packing, Residual, Tensors};
use crate::{Action, Case, FloatTensor, Floats, Outcome, REFERENCE_WORK};
use crate::{act, any_float, every, passes, same, set, typed, view};

impl GemmCase {
    fn norm_weights<'a>(&self, weight: &'a Option<FloatTensor>) -> Result<Option<NormWeights<'a>>> {
        let Some((norm, weight)) = self.norm.zip(weight.as_ref()) else { return Ok(None) };
        Ok(Some(any_float!(weight, it => NormWeights::new(it.view()?, norm.eps)).offset(norm.offset)))
    }

    fn call_dual_gemm(&self, tensors: &mut Tensors, action: Action<'_>) -> Result<Plan> {
        let Tensors { operands, alphas, offsets, biases, norm_weight, c, .. } = tensors;
        let FloatTensor::Halves(c) = c else { bail!("a dual GEMM has no f32 result") };
        let (a, gate) = (operands.get(self, 0)?, operands.get(self, 1)?);
        let mut call = typed!(c, c => match self.packing {
            Packing::Apart | Packing::Sliced => DualGemm::new(a, gate, operands.get(self, 2)?, c.view_mut()?),
            Packing::Halves => DualGemm::from_gate_up(a, gate, GateUpLayout::Halves, c.view_mut()?),
            Packing::Interleaved => DualGemm::from_gate_up(a, gate, GateUpLayout::Interleaved, c.view_mut()?),
        });
        if let Some((alpha1, alpha2)) = alphas[0].scalar()?.zip(alphas[1].scalar()?) {
            call = call.alphas(alpha1, alpha2);
        }
        match &biases[0] {
            Some(bias) if self.packed_bias => call = any_float!(bias, it => call.gate_up_bias(it.view()?)),
            Some(bias) => call = any_float!(bias, it => call.gate_bias(it.view()?)),
            None => {}
        }
        if let Some(bias) = &biases[1] {
            call = any_float!(bias, it => call.up_bias(it.view()?));
        }
        set!(call.limit(self.limit).rms_norm(self.norm_weights(norm_weight)?));
        set!(call.group_offsets(view(offsets)?).status(action.status()));
        act!(call.activation(self.activation).batch_invariant(self.batch_invariant), action)
    }

    fn call_linear(&self, tensors: &mut Tensors, action: Action<'_>) -> Result<Plan> {
        let Tensors { operands, alphas, offsets, biases, residual, norm_weight, c } = tensors;
        let (a, weights) = (operands.get(self, 0)?, operands.get(self, 1)?);
        let mut call = any_float!(c, c => Linear::new(a, weights, c.view_mut()?));
        if let Some(bias) = &biases[0] {
            call = any_float!(bias, it => call.bias(it.view()?));
        }
        if let Some(residual) = &*residual {
            call = any_float!(residual, it => call.residual(it.view()?));
        }
        set!(call.alpha(alphas[0].scalar()?).rms_norm(self.norm_weights(norm_weight)?));
        set!(call.group_offsets(view(offsets)?).status(action.status()));
        act!(
            call.accumulate(self.residual == Residual::InPlace).batch_invariant(self.batch_invariant),
            action
        )
    }

    /// The rows that the call writes.
    pub fn written_rows(&self, inputs: &Inputs) -> std::ops::Range<usize> {
        match inputs.offsets[..] {
            [] => 0..self.rows(),
            ref offsets => offsets[0] as usize..offsets[offsets.len() - 1] as usize,
        }
    }
}

impl Case for GemmCase {
    type Inputs = Inputs;
    type Tensors = Tensors;
    type Outputs = Floats;

    fn seed(&self) -> u64 {
        self.seed
    }

    fn inputs(&self) -> Inputs {
        Inputs::new(self)
    }

    fn tensors(&self) -> Tensors {
        Tensors::new(self)
    }

    fn upload(&self, stream: &Stream, inputs: &Inputs, tensors: &mut Tensors) -> Outcome {
        tensors.upload(self, stream, inputs)
    }

    fn call(&self, tensors: &mut Tensors, action: Action<'_>) -> Result<Plan> {
        if self.is_linear { self.call_linear(tensors, action) } else { self.call_dual_gemm(tensors, action) }
    }

    fn download(&self, stream: &Stream, tensors: &Tensors) -> Result<Floats> {
        tensors.c.read(stream).context("c")
    }

    fn verify(&self, inputs: &Inputs, c: &Floats) -> Outcome {
        passes("c", &self.expected(inputs, REFERENCE_WORK)?.compare(c.values())?)?;
        let (written, n) = (self.written_rows(inputs), self.sizes[1]);
        let before =
            (self.residual == Residual::InPlace).then(|| Floats::new(self.types.2, &inputs.residual));
        let is_unchanged =
            |index| before.as_ref().map_or(c.is_poison(index), |it| it.get(index) == c.get(index));
        let right = |row: usize| {
            let mut elements = row * n..(row + 1) * n;
            elements.all(
                |index| if written.contains(&row) { !c.get(index).is_nan() } else { is_unchanged(index) },
            )
        };
        every(self.rows(), "rows of c hold a NaN, or were written though in no group", right)
    }

    fn same_bits(left: &Floats, right: &Floats) -> Outcome {
        same("c", &left.bits(), &right.bits())
    }
}
