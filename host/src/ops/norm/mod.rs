//! RMSNorm: the public call, and the weights that every normalising operation takes.

mod problem;

pub(crate) use problem::{Problem, Weights};

use crate::ops::operation::{Call, operation_methods};
use crate::runtime::memory::{Argument, Arguments, Region};
use crate::{ArgumentKind, Device, Float, Float16, Result, View, ViewMut};

/// The parameters of an RMSNorm, `x * rsqrt(mean(x²) + eps) * (offset + weight)`.
///
/// [`RmsNorm`] takes them, and so does every operation that can normalise its input or its heads.
#[derive(Clone, Copy, Debug)]
pub struct NormWeights<'a> {
    weight: Region<'a>,
    eps: f32,
    offset: f32,
}

impl<'a> NormWeights<'a> {
    /// `weight` is a contiguous `[D]` of any float type, and `eps` is finite and not negative. The offset is 0.
    pub fn new<T: Float>(weight: impl Into<View<'a, T>>, eps: f32) -> Self {
        Self { weight: weight.into().region, eps, offset: 0.0 }
    }

    /// Adds `offset` to every weight, in `f32`. Gemma's is 1.
    #[must_use]
    pub fn offset(self, offset: f32) -> Self {
        Self { offset, ..self }
    }

    /// The weight, as the call's argument `name`.
    pub(crate) fn argument(&self, name: &'static str) -> Argument<'_> {
        self.weight.input(name)
    }

    /// Checks the call's argument `name`, for rows of `len` values.
    pub(crate) fn check(&self, name: &'static str, len: usize) -> Result<Weights> {
        let Self { eps, offset, .. } = *self;
        let address = self.argument(name).vector(len, "a weight for each normalised value")?;
        if !(eps.is_finite() && eps >= 0.0) {
            let rule = "eps must be finite and not negative";
            return Err(ArgumentKind::Value.error(name, format!("has eps {eps}"), rule));
        }
        if !offset.is_finite() {
            let rule = "the offset must be finite";
            return Err(ArgumentKind::Value.error(name, format!("has offset {offset}"), rule));
        }
        Ok(Weights { address, dtype: self.weight.dtype, eps, offset })
    }
}

/// `out = x * rsqrt(mean(x²) + eps) * (offset + weight)` along the last dimension, in `f32`, rounded once.
///
/// `x` and `out` are `[.., D]`, so `[T, H, D]` normalises each head. Each last stride is 1, and all other strides
/// are free, except that one stride must walk all the dimensions before a tensor's last two. A row's bits do not
/// depend on the other rows, on how many there are, or on strides.
///
/// ```
/// use ferrofuse::{Buffer, Device, NormWeights, RmsNorm, SimulatorOptions, bf16};
///
/// let stream = Device::simulator(SimulatorOptions::new()).stream()?;
/// let x = Buffer::from_slice(&stream, &[bf16::from_f32(-4.0); 128], &[2, 64])?;
/// let weight = Buffer::from_slice(&stream, &[bf16::from_f32(3.0); 64], &[64])?;
/// let mut out = Buffer::<bf16>::zeros(&stream, x.shape())?;
///
/// RmsNorm::new(&x, NormWeights::new(&weight, 1e-6), &mut out).run(&stream)?;
/// assert_eq!(out.to_vec(&stream)?, [bf16::from_f32(-3.0); 128]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "an operation does nothing until it is run"]
pub struct RmsNorm<'a> {
    x: Region<'a>,
    weights: NormWeights<'a>,
    out: Region<'a>,
    residual: Option<Region<'a>>,
}

impl<'a> RmsNorm<'a> {
    /// Describes the call. No workspace is needed.
    pub fn new<T: Float16>(
        x: impl Into<View<'a, T>>,
        weights: NormWeights<'a>,
        out: impl Into<ViewMut<'a, T>>,
    ) -> Self {
        Self { x: x.into().region, weights, out: out.into().region, residual: None }
    }

    /// First adds `x` to `residual`, which has its shape and type. The sum is rounded and stored, and what was
    /// stored is normalised in place of `x`.
    pub fn residual<T: Float16>(mut self, residual: impl Into<ViewMut<'a, T>>) -> Self {
        self.residual = Some(residual.into().region);
        self
    }

    /// Loads the kernel, so that no later call waits for the driver's compiler.
    pub fn warm_up(device: &Device) -> Result<()> {
        device.load_all(&[Problem::kernel(&device.facts).untyped()])
    }
}

operation_methods!(RmsNorm);

impl Call for RmsNorm<'_> {
    type Problem = Problem;

    fn arguments(&self) -> Arguments<'_> {
        let mut all =
            Arguments::of(&[self.x.input("x"), self.weights.argument("weights"), self.out.output("out")]);
        all.add(&[self.residual.as_ref().map(|residual| residual.output("residual"))]);
        all
    }

    fn check(&self) -> Result<Option<Problem>> {
        let x = self.x.input("x");
        let (x_rows, extent) = x.matrices()?;
        let like_x = |tensor: Argument<'_>| {
            tensor.expect_type_of(&x)?;
            tensor.expect_shape(x.shape(), "as `x`")?;
            tensor.matrices().map(|(rows, _)| rows)
        };
        let problem = Problem {
            dtype: x.dtype,
            extent,
            x: x_rows,
            weights: self.weights.check("weights", extent.columns as usize)?,
            out: like_x(self.out.output("out"))?,
            residual: self.residual.as_ref().map(|it| like_x(it.output("residual"))).transpose()?,
        };
        Ok((!x.is_empty()).then_some(problem))
    }
}
