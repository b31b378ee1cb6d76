//! What a GEMM case should give.

use anyhow::Result;
use ferrofuse::reference::{self, Expected, Pick, Values};
use ferrofuse::{DType, GateUpLayout};

use super::{Form, GemmCase, Inputs, Matrix, Norm, Packing};
use crate::{Floats, Halves, Random, set};

impl GemmCase {
    /// The reference: all of it if that takes at most `most_work` multiply-adds, or else a sample.
    pub fn expected(&self, inputs: &Inputs, most_work: usize) -> Result<Expected> {
        let [m, n, k] = self.sizes;
        let halves =
            [0, 1, 2].map(|index| Halves::new(self.operand(index).0, &inputs.operands[index].values));
        let values = |index: usize| {
            anyhow::Ok(self.quantized_values(inputs, index)?.unwrap_or(halves[index].values()))
        };
        let (a, gate) = (values(0)?, values(1)?);
        let alphas = [0, 1].map(|side| self.whole_alphas(inputs, side));
        let rounded = |dtype: DType, data: &[f32]| Floats::new(dtype, data).to_f32();
        let biases =
            [0, 1].map(|side| self.bias(side).map(|(dtype, _)| rounded(dtype, &inputs.biases[side])));
        let residual = self.residual_type().map(|dtype| rounded(dtype, &inputs.residual));
        let norm = self.norm.map(|norm| (rounded(norm.dtype, &inputs.norm_weight), norm));
        let sizes = [if let Form::Folded(_) = self.form { self.rows() } else { m }, n, k];
        let (rows, columns) = self.sample(inputs, most_work);

        // The two references have these methods in common, but no trait.
        macro_rules! evaluate {
            ($problem:ident) => {{
                match self.form {
                    Form::Plain | Form::Folded(_) => {}
                    Form::Batched(count) => $problem = $problem.batched(count),
                    Form::Grouped(_) => $problem = $problem.grouped(&inputs.offsets),
                }
                if let Some((weight, Norm { eps, offset, .. })) = &norm {
                    $problem = $problem.rms_norm(weight, *eps, *offset);
                }
                Ok($problem.evaluate(Pick::Only(&rows), Pick::Sample(columns))?)
            }};
        }
        if self.is_linear {
            let mut problem = reference::Linear::new(a, gate, sizes).alpha(&alphas[0]);
            set!(problem.bias(biases[0].as_deref()).residual(&residual));
            return evaluate!(problem);
        }
        let operands = match (self.quantized(1), self.packing) {
            (Some(_), Packing::Halves) => {
                reference::DualGemm::from_gate_up(a, gate, GateUpLayout::Halves, sizes)
            }
            (Some(_), Packing::Interleaved) => {
                reference::DualGemm::from_gate_up(a, gate, GateUpLayout::Interleaved, sizes)
            }
            _ => reference::DualGemm::new(a, gate, values(2)?, sizes),
        };
        let mut problem = operands
            .alphas(&alphas[0], &alphas[1])
            .biases(biases[0].as_deref(), biases[1].as_deref())
            .activation(self.activation);
        set!(problem.limit(self.limit));
        evaluate!(problem)
    }

    /// A, gate or up as the references take it, unless it has 16 bits. Global scales are left out.
    pub fn quantized_values<'a>(&self, inputs: &'a Inputs, index: usize) -> Result<Option<Values<'a>>> {
        let data @ Matrix { codes, scales, .. } = &inputs.operands[index];
        match self.operand(index).0 {
            DType::Nvfp4 => Ok(Some(Values::Nvfp4 { codes, scales })),
            _ => self.quantized(index).map(|quantized| quantized.values(data)).transpose(),
        }
    }

    /// The gate's or up's alpha for each pair of weights, with the global scales folded in.
    pub(super) fn whole_alphas(&self, inputs: &Inputs, side: usize) -> Vec<f32> {
        let alpha = |pair: usize| {
            let of_pair = |values: &[f32]| values.get(pair).or(values.first()).map_or(1.0, |&x| f64::from(x));
            let globals = of_pair(&inputs.operands[0].globals) * of_pair(&inputs.operands[1 + side].globals);
            (of_pair(&inputs.alphas[side]) * if self.divides { 1.0 / globals } else { globals }) as f32
        };
        (0..self.pairs()).map(alpha).collect()
    }

    /// Which rows to evaluate, and how many columns.
    fn sample(&self, inputs: &Inputs, most_work: usize) -> (Vec<usize>, usize) {
        let [_, n, k] = self.sizes;
        let elements = most_work / k.max(1);
        let rows = self.rows().min(elements.isqrt().max(elements / n.max(1)));
        let mut picked = Random::new(self.seed).sample(0..self.rows(), rows);
        // Each group's first and last rows.
        picked.extend(
            inputs.offsets.iter().flat_map(|&offset| [offset as usize, (offset as usize).wrapping_sub(1)]),
        );
        picked.retain(|&row| row < self.rows());
        (picked, elements / rows.max(1))
    }
}
