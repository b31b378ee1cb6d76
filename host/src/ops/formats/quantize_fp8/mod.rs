//! Quantising to FP8: the public call and its checks.

mod problem;

use problem::Problem;

use super::Names;
use super::fp8::{Fp8, Granularity};
use crate::ops::gemm::Format;
use crate::ops::operation::{Call, operation_methods};
use crate::runtime::memory::{Arguments, Region};
use crate::{Device, Float, Result, View, ViewMut};

/// Quantises `f16`, `bf16` or `f32` values to [`Fp8`], bit for bit as
/// [`reference::fp8::quantize`](crate::reference::fp8::quantize) does.
///
/// Each group of values gets the scale `max(amax, 1e-4) / 448`, and each value the code nearest to `x / scale`. A group
/// that holds an infinity or a NaN gets a NaN scale and NaN codes. The constructor says which values form a group, and
/// `scales` has the shape that [`Fp8`]'s constructor of the same name takes. `x` and `codes` are `[.., rows, K]`.
///
/// ```
/// use ferrofuse::{Buffer, Device, Fp8, Linear, QuantizeFp8, SimulatorOptions};
///
/// let stream = Device::simulator(SimulatorOptions::new()).stream()?;
/// let x = Buffer::from_slice(&stream, &[7.0f32; 2 * 256], &[2, 256])?;
/// let (mut codes, mut scales) = (Buffer::zeros(&stream, &[2, 256])?, Buffer::zeros(&stream, &[2, 2])?);
/// QuantizeFp8::per_row_block(&x, &mut codes, &mut scales).run(&stream)?;
///
/// // The code 0x38 is 1.
/// let weights = Buffer::from_slice(&stream, &[0x38u8; 16 * 256], &[16, 256])?;
/// let weight_scales = Buffer::from_slice(&stream, &[1.0f32, 0.5], &[1, 2])?;
/// let mut c = Buffer::<f32>::zeros(&stream, &[2, 16])?;
/// Linear::new(Fp8::per_row_block(&codes, &scales), Fp8::per_block(&weights, &weight_scales), &mut c).run(&stream)?;
/// assert_eq!(c.to_vec(&stream)?[0], 7.0 * 192.0);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "an operation does nothing until it is run"]
pub struct QuantizeFp8<'a> {
    x: Region<'a>,
    /// Its codes and scales are outputs.
    result: Fp8<'a>,
}

impl<'a> QuantizeFp8<'a> {
    fn new(
        x: Region<'a>,
        codes: ViewMut<'a, u8>,
        scales: ViewMut<'a, f32>,
        granularity: Granularity,
    ) -> Self {
        Self { x, result: Fp8 { codes: codes.region, scales: scales.region, granularity } }
    }

    /// `scale` holds one value for all of `x`, or one for each matrix. Unless `x` is small, this reads it twice, and
    /// needs a workspace.
    pub fn per_tensor<T: Float>(
        x: impl Into<View<'a, T>>,
        codes: impl Into<ViewMut<'a, u8>>,
        scale: impl Into<ViewMut<'a, f32>>,
    ) -> Self {
        Self::new(x.into().region, codes.into(), scale.into(), Granularity::Tensor)
    }

    /// `scales` is `[.., rows]` or `[.., rows, 1]`: one for each token, or for each output channel of weights.
    pub fn per_row<T: Float>(
        x: impl Into<View<'a, T>>,
        codes: impl Into<ViewMut<'a, u8>>,
        scales: impl Into<ViewMut<'a, f32>>,
    ) -> Self {
        Self::new(x.into().region, codes.into(), scales.into(), Granularity::Row)
    }

    /// `scales` is `[.., ceil(rows/128), ceil(K/128)]`: one for each block of 128 by 128 weights.
    pub fn per_block<T: Float>(
        x: impl Into<View<'a, T>>,
        codes: impl Into<ViewMut<'a, u8>>,
        scales: impl Into<ViewMut<'a, f32>>,
    ) -> Self {
        Self::new(x.into().region, codes.into(), scales.into(), Granularity::Block)
    }

    /// `scales` is `[.., rows, ceil(K/128)]`: one for each 128 values of a token.
    pub fn per_row_block<T: Float>(
        x: impl Into<View<'a, T>>,
        codes: impl Into<ViewMut<'a, u8>>,
        scales: impl Into<ViewMut<'a, f32>>,
    ) -> Self {
        Self::new(x.into().region, codes.into(), scales.into(), Granularity::RowBlock)
    }

    /// Loads the kernel, so that no later call waits for the driver's compiler.
    pub fn warm_up(device: &Device) -> Result<()> {
        device.load_all(&[Problem::kernel(&device.facts).untyped()])
    }
}

operation_methods!(QuantizeFp8);

impl Call for QuantizeFp8<'_> {
    type Problem = Problem;

    fn arguments(&self) -> Arguments<'_> {
        Arguments::of(&[
            self.x.input("x"),
            self.result.codes.output("codes"),
            self.result.scales.output("scales"),
        ])
    }

    fn check(&self) -> Result<Option<Problem>> {
        let x = self.x.input("x");
        let (values, extent) = x.matrices()?;
        self.result.codes.output("codes").expect_shape(x.shape(), "as `x`")?;
        let names = Names { values: "codes", scales: "scales", global_scale: "", zero_points: "" };
        let result = self.result.check(&names)?.input;
        let Format::Fp8(scales) = result.format else { unreachable!("an FP8 tensor has FP8 scales") };
        let problem = Problem::new((values, x.dtype), extent, result.values, scales)?;
        // A group with no values still has its scale written.
        Ok((!self.result.scales.is_empty()).then_some(problem))
    }
}
