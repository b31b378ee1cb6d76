//! A dual GEMM on host tensors.

use std::borrow::Cow;
use std::marker::PhantomData;

use ferrofuse::reference::{self, Expected, Pick, Values};
use ferrofuse::{DualGemm, Nvfp4, Plan, ScaleLayout, Status};

use super::tensor::Placed;
use super::{Elements, Half, Job, Product, Target, Tensor, padded, steps};
use crate::failure::Result;

/// One number for an NVFP4 tensor, or one for each of its matrices.
pub struct GlobalScale {
    pub values: Vec<f32>,
    pub divides: bool,
}

pub enum Operand<T> {
    Dense(Tensor<T>),
    Nvfp4 { codes: Tensor<u8>, scales: Tensor<u8>, layout: ScaleLayout, global: Option<GlobalScale> },
}

/// Multiplies operands of type `T`, or NVFP4, into a result of type `U`.
pub struct DualGemmJob<T, U> {
    /// A, gate and up.
    operands: [Operand<T>; 3],
    offsets: Option<Tensor<i32>>,
    result: PhantomData<U>,
}

#[expect(clippy::large_enum_variant, reason = "a job has only three")]
enum PlacedOperand<T> {
    Dense(Placed<T>),
    Nvfp4 { codes: Placed<u8>, scales: Placed<u8>, layout: ScaleLayout, global: Option<(Placed<f32>, bool)> },
}

impl<T: Half> Operand<T> {
    /// The shape in elements, without any elements.
    fn outline(&self) -> Tensor<()> {
        let shape = match self {
            Self::Dense(tensor) => tensor.shape.clone(),
            Self::Nvfp4 { codes, .. } => with_last(&codes.shape, 2 * codes.back(0)),
        };
        Tensor { shape, data: Vec::new() }
    }

    fn place(&self, target: Target<'_>) -> Result<PlacedOperand<T>> {
        let place_global = |it: &GlobalScale| {
            target.place(&Tensor::list(it.values.clone())).map(|scale| (scale, it.divides))
        };
        Ok(match self {
            Self::Dense(tensor) => PlacedOperand::Dense(target.place(tensor)?),
            Self::Nvfp4 { codes, scales, layout, global } => PlacedOperand::Nvfp4 {
                codes: target.place(codes)?,
                scales: target.place(scales)?,
                layout: *layout,
                global: global.as_ref().map(place_global).transpose()?,
            },
        })
    }

    fn row_major_scales(&self) -> Result<Cow<'_, [u8]>> {
        Ok(match self {
            Self::Dense(_) => Cow::default(),
            Self::Nvfp4 { codes, scales, layout: ScaleLayout::Blocked, .. } => {
                let shape = [codes.leading(2), codes.back(1), 2 * codes.back(0)];
                reference::nvfp4::scales_from_blocked(&scales.data, shape)?.into()
            }
            Self::Nvfp4 { scales, .. } => Cow::Borrowed(&scales.data),
        })
    }

    /// The global scale of matrix `index`, as a factor.
    fn factor(&self, index: usize) -> f64 {
        let Self::Nvfp4 { global: Some(GlobalScale { values, divides }), .. } = self else { return 1.0 };
        let value = f64::from(values[index % values.len()]);
        if *divides { value.recip() } else { value }
    }
}

fn with_last(shape: &[usize], last: usize) -> Vec<usize> {
    [&shape[..shape.len().saturating_sub(1)], &[last]].concat()
}

impl<T: Half> PlacedOperand<T> {
    fn view(&self) -> Result<ferrofuse::Operand<'_>> {
        match self {
            Self::Dense(tensor) => Ok(tensor.view()?.into()),
            Self::Nvfp4 { codes, scales, layout, global } => {
                let nvfp4 = Nvfp4::new(codes.view()?, scales.view()?).layout(*layout);
                Ok(match global {
                    None => nvfp4.into(),
                    Some((scale, true)) => nvfp4.divided_by(scale.view()?).into(),
                    Some((scale, false)) => nvfp4.multiplied_by(scale.view()?).into(),
                })
            }
        }
    }
}

impl<T: Half, U: Half> DualGemmJob<T, U> {
    pub fn new(operands: [Operand<T>; 3], offsets: Option<Tensor<i32>>) -> Self {
        Self { operands, offsets, result: PhantomData }
    }

    fn result_shape(&self) -> Vec<usize> {
        with_last(&self.operands[0].outline().shape, self.operands[1].outline().back(1))
    }
}

impl<T: Half, U: Half> Job for DualGemmJob<T, U> {
    fn products(&self) -> Vec<Product> {
        vec![Product { name: "c", dtype: U::STORED, shape: self.result_shape() }]
    }

    fn call(&self, target: Target<'_>) -> Result<(Plan, Vec<Elements>)> {
        let [a, gate, up] = &self.operands;
        let (a, gate, up) = (a.place(target)?, gate.place(target)?, up.place(target)?);
        let offsets = target.place_any(self.offsets.as_ref())?;
        let mut c = target.zeros::<U>(&self.result_shape())?;
        let mut call = DualGemm::new(a.view()?, gate.view()?, up.view()?, c.view_mut()?);
        if let Some(offsets) = &offsets {
            call = call.group_offsets(offsets.view()?);
        }
        let plan = call.plan(target.device())?;
        let Target::Run(stream) = target else { return Ok((plan, Vec::new())) };
        let mut status = Status::new(stream)?;
        call.status(&status).run(stream)?;
        status.check(stream)?;
        Ok((plan, vec![U::erase(c.view()?.to_vec(stream)?)]))
    }

    fn rows(&self) -> usize {
        self.operands[0].outline().leading(1)
    }

    fn flops(&self, tile: [usize; 2]) -> f64 {
        let gate = self.operands[1].outline();
        let rows = match &self.offsets {
            Some(offsets) => steps(offsets).map(|rows| padded(rows, tile[0])).sum(),
            None => gate.leading(2) as f64 * padded(self.rows() / gate.leading(2).max(1), tile[0]),
        };
        4.0 * rows * padded(gate.back(1), tile[1]) * gate.back(0) as f64
    }

    fn expected(&self, rows: Pick<'_>) -> Result<Vec<Expected>> {
        let [a, gate, up] = &self.operands;
        let scales = [a.row_major_scales()?, gate.row_major_scales()?, up.row_major_scales()?];
        let values = |index: usize| match &self.operands[index] {
            Operand::Dense(tensor) => T::values(&tensor.data),
            Operand::Nvfp4 { codes, .. } => Values::Nvfp4 { codes: &codes.data, scales: &scales[index] },
        };
        let weights = gate.outline();
        let (all_rows, pairs) = (a.outline().leading(1), weights.leading(2));
        let [alpha1, alpha2] = [gate, up].map(|weights| {
            Vec::from_iter((0..pairs).map(|pair| (a.factor(pair) * weights.factor(pair)) as f32))
        });
        let problem = |m| {
            reference::DualGemm::new(values(0), values(1), values(2), [m, weights.back(1), weights.back(0)])
                .alphas(&alpha1, &alpha2)
        };
        let problem = match &self.offsets {
            Some(offsets) => problem(all_rows).grouped(&offsets.data),
            None => problem(all_rows.checked_div(pairs).unwrap_or(0)).batched(pairs),
        };
        Ok(vec![problem.evaluate(rows, Pick::All)?])
    }
}
