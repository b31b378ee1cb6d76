//! The dual GEMM of a gated MLP.

use ferrofuse::{DualGemm as Call, Plan, bf16, f16, reference};

use super::{Gemm, Operand};
use crate::failure::Result;
use crate::job::{Elements, Half, HalfName, Job, Product, Reference, Target, with};
use crate::text::say;

#[derive(clap::Args, Default)]
#[group(skip)]
pub struct DualGemm {
    #[command(flatten)]
    pub gemm: Gemm,
    /// The gate's weights: [N, K], or [L, N, K] if batched or grouped
    #[arg(long, value_name = "TENSOR")]
    pub b1: Operand,
    /// The up projection's weights, shaped as the gate's
    #[arg(long, value_name = "TENSOR")]
    pub b2: Operand,
    /// The result's type [default: A's, or f16 if A is NVFP4]
    #[arg(long)]
    pub out_dtype: Option<HalfName>,
}

impl DualGemm {
    fn n(&self) -> usize {
        self.b1.values.back(1)
    }

    fn result(&self) -> HalfName {
        self.out_dtype.unwrap_or(self.gemm.usual_result())
    }

    fn call_as<T: Half>(&self, target: &Target<'_>) -> Result<(Plan, Vec<Elements>)>
    where
        Vec<T>: Into<Elements>,
    {
        let gemm = &self.gemm;
        let view = |operand: &Operand| operand.view(target, gemm.half);
        let (a, gate, up) = (view(&gemm.a)?, view(&self.b1)?, view(&self.b2)?);
        let mut c = target.zeros::<T>(&gemm.result_shape(self.n()))?;
        let mut call = Call::new::<T>(a, gate, up, c.reborrow());
        call = with(call, target.optional::<i32>(&gemm.group_offsets)?, Call::group_offsets);

        let plan = call.plan(target.device)?;
        target.launch(|stream, status| call.status(status).run(stream))?;
        Ok((plan, vec![target.fetch::<T>(&c)?]))
    }
}

impl Job for DualGemm {
    fn settle(&mut self, dtype: Option<HalfName>) -> Result<()> {
        self.b1.values.label += " (gate)";
        self.b2.values.label += " (up)";
        self.gemm.settle(vec![&mut self.b1, &mut self.b2], dtype)
    }

    fn products(&self) -> Vec<Product> {
        vec![Product::new("c", self.result().stored(), self.gemm.result_shape(self.n()))]
    }

    fn call(&self, target: &Target<'_>) -> Result<(Plan, Vec<Elements>)> {
        match self.result() {
            HalfName::F16 => self.call_as::<f16>(target),
            HalfName::Bf16 => self.call_as::<bf16>(target),
        }
    }

    fn announce(&self) {
        self.gemm.announce(&self.b1, self.n());
        if let (Some(gate), Some(up)) = (&self.b1.values.found, &self.b2.values.found)
            && gate.is(up)
        {
            say!(
                "warning: {} is both the gate and the up projection; if it holds one of each, give it as --gate-up",
                gate.stored
            );
        }
    }

    fn check_values(&self, _: bool) -> Result<()> {
        [&self.b1, &self.b2].into_iter().try_for_each(|weights| self.gemm.check_values(weights))
    }

    fn rows(&self) -> usize {
        self.gemm.rows()
    }

    fn flops(&self, tile: [usize; 2]) -> f64 {
        2.0 * self.gemm.flops(&self.b1, self.n(), tile)
    }

    fn reference_bytes(&self) -> f64 {
        self.gemm.reference_bytes(&self.b1)
    }

    fn reference(&self) -> Result<Reference<'_>> {
        let gemm = &self.gemm;
        let (a, gate, up) =
            (gemm.a.on_host(gemm.half)?, self.b1.on_host(gemm.half)?, self.b2.on_host(gemm.half)?);
        let alphas = [gemm.alphas(&self.b1), gemm.alphas(&self.b2)];
        Ok(Box::new(move |rows, columns| {
            let sizes = gemm.sizes(&self.b1, self.n());
            let problem = reference::DualGemm::new(a.values(), gate.values(), up.values(), sizes)
                .alphas(&alphas[0], &alphas[1]);
            let problem = match &gemm.group_offsets {
                Some(offsets) => problem.grouped(offsets.elements()),
                None => problem.batched(self.b1.values.leading(2)),
            };
            Ok(vec![problem.evaluate(rows, columns)?])
        }))
    }
}
