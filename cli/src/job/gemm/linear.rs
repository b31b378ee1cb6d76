//! A linear layer.

use clap::ValueEnum;
use ferrofuse::{Float, Linear as Call, Plan, bf16, f16, reference};
use safetensors::Dtype;

use super::{Gemm, Operand};
use crate::failure::Result;
use crate::job::{Elements, HalfName, Input, Job, Product, Reference, Target, with};

#[derive(clap::Args, Default)]
#[group(skip)]
pub struct Linear {
    #[command(flatten)]
    pub gemm: Gemm,
    /// The weights: [N, K], or [L, N, K] if batched or grouped
    #[arg(long, value_name = "TENSOR")]
    pub b: Operand,
    /// Added to each row: [N], or [L, N] if batched or grouped
    #[arg(long, value_name = "TENSOR")]
    pub bias: Option<Input>,
    /// Added to the result, and shaped as it
    #[arg(long, value_name = "TENSOR")]
    pub residual: Option<Input>,
    /// The result's type [default: A's; bf16 if A is FP8, f16 if it is NVFP4]
    #[arg(long)]
    pub out_dtype: Option<FloatName>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum FloatName {
    F16,
    Bf16,
    F32,
}

impl Linear {
    fn n(&self) -> usize {
        self.b.rows()
    }

    fn result(&self) -> FloatName {
        self.out_dtype.unwrap_or(match self.gemm.usual_result() {
            HalfName::F16 => FloatName::F16,
            HalfName::Bf16 => FloatName::Bf16,
        })
    }

    fn call_as<T: Float>(&self, target: &Target<'_>) -> Result<(Plan, Vec<Elements>)>
    where
        Vec<T>: Into<Elements>,
    {
        let gemm = &self.gemm;
        let (a, weights) = (gemm.a.view(target, gemm.half)?, gemm.weights_view(&self.b, target)?);
        let mut c = target.zeros::<T>(&gemm.result_shape(self.n()))?;
        let mut call = Call::new::<T>(a, weights, c.reborrow()).batch_invariant(gemm.batch_invariant);
        call = with(call, target.optional::<f32>(&self.bias)?, Call::bias);
        call = with(call, target.optional::<f32>(&self.residual)?, Call::residual);
        call = with(call, target.optional::<i32>(&gemm.group_offsets)?, Call::group_offsets);

        let plan = call.plan(target.device)?;
        target.launch(|stream, status| call.status(status).run(stream))?;
        Ok((plan, vec![target.fetch::<T>(&c)?]))
    }
}

impl Job for Linear {
    fn settle(&mut self, dtype: Option<HalfName>) -> Result<()> {
        self.b.values.label += " (weights)";
        self.gemm.settle(vec![&mut self.b], dtype)
    }

    fn products(&self) -> Vec<Product> {
        let dtype = match self.result() {
            FloatName::F16 => Dtype::F16,
            FloatName::Bf16 => Dtype::BF16,
            FloatName::F32 => Dtype::F32,
        };
        vec![Product::new("c", dtype, self.gemm.result_shape(self.n()))]
    }

    fn call(&self, target: &Target<'_>) -> Result<(Plan, Vec<Elements>)> {
        match self.result() {
            FloatName::F16 => self.call_as::<f16>(target),
            FloatName::Bf16 => self.call_as::<bf16>(target),
            FloatName::F32 => self.call_as::<f32>(target),
        }
    }

    fn announce(&self) {
        self.gemm.announce(&self.b, self.n());
    }

    fn check_values(&self, _: bool) -> Result<()> {
        self.gemm.check_values(&[&self.b])
    }

    fn rows(&self) -> usize {
        self.gemm.rows()
    }

    fn flops(&self, tile: [usize; 2]) -> f64 {
        self.gemm.flops(&self.b, self.n(), tile)
    }

    fn reference_bytes(&self) -> f64 {
        self.gemm.reference_bytes(&self.b)
    }

    fn reference(&self) -> Result<Reference<'_>> {
        let gemm = &self.gemm;
        let (a, weights, alpha) =
            (gemm.a.on_host(gemm.half)?, self.b.on_host(gemm.half)?, gemm.alphas(&self.b));
        let [bias, residual] = [&self.bias, &self.residual].map(|it| it.as_ref().map(Input::elements::<f32>));
        Ok(Box::new(move |rows, columns| {
            let problem =
                reference::Linear::new(a.values()?, weights.values()?, gemm.sizes(&self.b, self.n()));
            let problem = with(problem.alpha(&alpha), bias, reference::Linear::bias);
            let problem = with(problem, residual, reference::Linear::residual);
            let problem = match &gemm.group_offsets {
                Some(offsets) => problem.grouped(offsets.elements()),
                None => problem.batched(self.b.matrices()),
            };
            Ok(vec![problem.evaluate(rows, columns)?])
        }))
    }
}
