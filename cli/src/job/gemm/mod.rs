//! What the dual GEMM and the linear layer share: A, the forms, and the formats of the weights.

mod dual;
mod linear;
mod operand;
mod quantized;

use clap::ValueEnum;
pub use dual::{ActivationName, DualGemm};
use ferrofuse::ScaleLayout;
use ferrofuse::reference::{self, Pick, Values};
pub use linear::{FloatName, Linear};
pub use operand::Operand;
pub use quantized::{Encoding, Quantized};

use super::{HalfName, Input, Target, padded, steps};
use crate::failure::{Result, refuse};
use crate::files::Role;
use crate::text::say;

#[derive(clap::Args, Default)]
#[group(skip)]
pub struct Gemm {
    /// Activations: [..., K]. F8_E4M3 is FP8 and U8 is NVFP4, with scales in NAME_scale
    #[arg(long, value_name = "TENSOR")]
    pub a: Operand,
    /// Where each expert's rows of A start: [G + 1]
    #[arg(long, value_name = "TENSOR", display_order = 100)]
    pub group_offsets: Option<Input>,
    /// How the scales of NVFP4 operands are laid out
    #[arg(long, default_value = "rows", display_order = 100)]
    pub scale_layout: LayoutName,
    /// The weights are [K, N] or [L, K, N], as the stacked experts of Llama 4 and gpt-oss are
    #[arg(long, display_order = 100)]
    pub transposed: bool,
    /// Make each row's bits independent of the other rows, and of how many there are
    #[arg(long, display_order = 100)]
    pub batch_invariant: bool,
    /// First repack NVFP4, MXFP4 or INT4 weights, as a model does when it is loaded
    #[arg(long, display_order = 100)]
    pub repack: bool,
    #[arg(skip)]
    pub half: HalfName,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum LayoutName {
    /// [rows, K/16], as in checkpoints
    #[default]
    Rows,
    /// Padded tiles of 128 rows by 4 scales, as in cuBLAS and CUTLASS
    Blocked,
}

impl Gemm {
    fn settle(&mut self, mut weights: Vec<&mut Operand>, dtype: Option<HalfName>) -> Result<()> {
        let layout = match self.scale_layout {
            LayoutName::Rows => ScaleLayout::Rows,
            LayoutName::Blocked => ScaleLayout::Blocked,
        };
        self.a.recognise(layout)?;
        for weights in &mut weights {
            if self.transposed { weights.take_transposed(layout)? } else { weights.recognise(layout)? }
        }
        weights.iter().try_for_each(|weights| refuse_transposed(&self.a, weights))?;
        self.a.values.role = Some(if self.a.is_quantized() { Role::Weights } else { Role::Activations });
        self.a.find_scales(layout)?;
        for weights in &mut weights {
            weights.values.role = Some(Role::Weights);
            weights.find_scales(layout)?;
        }
        let operands = std::iter::once(&self.a).chain(weights.iter().map(|weights| &**weights));
        let dense = operands.filter(|operand| !operand.is_quantized()).map(|operand| &operand.values);
        self.half = HalfName::choose(dtype, &Vec::from_iter(dense))?;
        self.a.values.row_factors = self.find_pre_quant_scales(&weights)?;
        Ok(())
    }

    /// ModelOpt's `pre_quant_scale` multiplies A, so it can be applied only if A is not quantised yet and all the
    /// weights have one. Otherwise it stays unread, and is refused as any such companion is.
    fn find_pre_quant_scales(&self, weights: &[&mut Operand]) -> Result<Vec<Input>> {
        let mut scales = Vec::new();
        for weights in weights {
            let found = weights.values.found.as_ref().filter(|_| !self.a.is_quantized());
            let Some(scale) = found.map(|found| found.companion("pre_quant_scale")).transpose()?.flatten()
            else {
                return Ok(Vec::new());
            };
            let (scale, k) = (Input::new("  the weights' pre_quant_scale", scale), self.a.k());
            if (scale.leading(1), scale.back(0)) != (1, k) {
                refuse!("{scale} multiplies each row of A, so it must have shape [{k}]");
            }
            scales.push(scale);
        }
        Ok(scales)
    }

    /// A tensor of weights as the library takes it.
    fn weights_view<'t>(&self, weights: &Operand, target: &'t Target<'_>) -> Result<ferrofuse::Operand<'t>> {
        let stored = weights.view(target, self.half)?;
        if self.repack { target.repacked(stored) } else { Ok(stored) }
    }

    /// The result's type unless one is asked for.
    fn usual_result(&self) -> HalfName {
        if self.a.is_nvfp4() { HalfName::F16 } else { self.half }
    }

    fn result_shape(&self, n: usize) -> Vec<usize> {
        let shape = &self.a.values.shape;
        [&shape[..shape.len().saturating_sub(1)], &[n]].concat()
    }

    fn rows(&self) -> usize {
        self.a.values.leading(1)
    }

    /// `[M, N, K]` as the reference takes them: M counts the rows of one matrix of a batch.
    fn sizes(&self, weights: &Operand, n: usize) -> [usize; 3] {
        let batch = if self.group_offsets.is_some() { 1 } else { weights.matrices() };
        [self.rows().checked_div(batch).unwrap_or(0), n, self.a.k()]
    }

    fn announce(&self, weights: &Operand, n: usize) {
        let ([m, n, k], count) = (self.sizes(weights, n), weights.matrices());
        let form = match (&self.group_offsets, weights.shape().len()) {
            (Some(_), _) => format!(", {count} groups"),
            (None, 3) => format!(", batch {count}"),
            (None, _) => String::new(),
        };
        say!("sizes: M {m}, N {n}, K {k}{form}");
        // A square matrix fits A either way, and models differ in the order of the stacks that they name so.
        let is_stack = weights.values.found.as_ref().is_some_and(|it| it.stored.name.ends_with("_proj"));
        if is_stack && !self.transposed && !weights.is_quantized() && weights.rows() == k {
            say!(
                "warning: {} is taken as [N, K]; if it is [K, N], as in Llama 4 and gpt-oss, give --transposed",
                weights.values
            );
        }
    }

    /// The operations of one matrix product with `n` columns.
    fn flops(&self, weights: &Operand, n: usize, tile: [usize; 2]) -> f64 {
        let [m, n, k] = self.sizes(weights, n);
        let rows = match &self.group_offsets {
            Some(offsets) => steps(offsets).map(|rows| padded(rows, tile[0])).sum(),
            None => weights.matrices() as f64 * padded(m, tile[0]),
        };
        2.0 * rows * padded(n, tile[1]) * k as f64
    }

    fn reference_bytes(&self, weights: &Operand) -> f64 {
        // A range of rows for each matrix; and on each thread, up to 64 rows of A and two of the weights, in f32.
        let rows = rayon::current_num_threads() * (self.rows().min(64) + 2);
        16.0 * weights.matrices() as f64 + 4.0 * rows as f64 * self.a.k() as f64
    }

    /// The product of A's global scale and the weights': one number, or one for each matrix.
    fn alphas(&self, weights: &Operand) -> Vec<f32> {
        let a = self.a.factors()[0];
        weights.factors().into_iter().map(|factor| (a * factor) as f32).collect()
    }

    fn check_values(&self, weights: &[&Operand]) -> Result<()> {
        if let Some(offsets) = &self.group_offsets {
            // A product with no columns has the same offsets, and needs no operands.
            let outline = reference::Linear::new(Values::F32(&[]), Values::F32(&[]), [self.rows(), 0, 0]);
            outline.grouped(offsets.elements()).evaluate(Pick::Only(&[]), Pick::All)?;
        }
        self.a.check_scales(self.half)?;
        for weights in weights {
            weights.check_scales(self.half)?;
            if self.alphas(weights).iter().any(|alpha| alpha.is_infinite()) {
                let (a, weights) = (&self.a.values, &weights.values);
                refuse!("the global scales of {a} and {weights} are together too large for f32");
            }
        }
        Ok(())
    }
}

fn refuse_transposed(a: &Operand, weights: &Operand) -> Result<()> {
    let k = a.k();
    if let ([.., _], &[.., rows, _]) = (&a.values.shape[..], weights.shape())
        && weights.k() != k
        && (rows == k || (weights.is_nvfp4() && 2 * rows == k))
    {
        let (a, weights) = (&a.values, &weights.values);
        if weights.is_transposed() {
            refuse!("{weights} looks like [N, K] already, as {a} has K = {k}; leave out --transposed");
        }
        refuse!(
            "{weights} looks transposed: {a} has K = {k}, and weights must be [N, K], not [K, N]; see --transposed"
        );
    }
    Ok(())
}
