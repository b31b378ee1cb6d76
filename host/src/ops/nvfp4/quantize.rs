//! Quantising to NVFP4: the public call and its checks.

use super::format::BLOCK;
use super::launch::{self, Conversion, Direction};
use super::{GlobalScale, Packed};
use crate::ops::operation::{Call, operation_methods};
use crate::ops::scalar::Factor;
use crate::runtime::memory::{Arguments, Region};
use crate::{ArgumentKind, Device, Float, Result, Scalar, ScaleLayout, View, ViewMut};

/// Quantises `f16`, `bf16` or `f32` values to [`Nvfp4`](crate::Nvfp4), bit for bit as
/// [`reference::nvfp4::quantize`](crate::reference::nvfp4::quantize) does.
///
/// The global scale stays on the device, so quantising and multiplying fit in one graph.
///
/// ```
/// use ferrofuse::{Buffer, Device, Quantize, SimulatorOptions};
///
/// let stream = Device::simulator(SimulatorOptions::new()).stream()?;
/// let x = Buffer::from_slice(&stream, &[2688.0f32; 32], &[2, 16])?;
/// let mut values = Buffer::zeros(&stream, &[2, 8])?;
/// let mut scales = Buffer::zeros(&stream, &[2, 1])?;
/// let mut global_scale = Buffer::zeros(&stream, &[1])?;
/// Quantize::new(&x, &mut values, &mut scales, &mut global_scale).run(&stream)?;
/// assert_eq!(values.to_vec(&stream)?, [0x77; 16]); // 6
/// assert_eq!(scales.to_vec(&stream)?, [0x7E; 2]); // 448
/// assert_eq!(global_scale.to_vec(&stream)?, [1.0]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "an operation does nothing until it is run"]
pub struct Quantize<'a> {
    x: Region<'a>,
    values: Region<'a>,
    scales: Region<'a>,
    layout: ScaleLayout,
    global_scale: Global<'a>,
    /// Whether the global scale divides. Only one that is given can.
    divide: bool,
}

#[derive(Debug)]
enum Global<'a> {
    Found(Region<'a>),
    Given(Scalar<'a>),
}

impl<'a> Quantize<'a> {
    /// Quantises `x`, `[.., rows, K]`, into `values`, `[.., rows, K/2]`, and `scales`, `[.., rows, K/16]`.
    ///
    /// `global_scale` receives `amax(x) / (6 * 448)`, or 1 if all is zero; it multiplies. If it holds one value
    /// for each matrix, each matrix gets its own, as the experts of a mixture do.
    pub fn new<T: Float>(
        x: impl Into<View<'a, T>>,
        values: impl Into<ViewMut<'a, u8>>,
        scales: impl Into<ViewMut<'a, u8>>,
        global_scale: impl Into<ViewMut<'a, f32>>,
    ) -> Self {
        let global_scale = Global::Found(global_scale.into().region);
        Self { global_scale, ..Self::with_global_scale(x, values, scales, 1.0) }
    }

    /// As [`new`](Self::new), with a known global scale, such as a checkpoint's calibrated `input_scale`. It
    /// must be positive. This reads `x` once instead of twice, and needs no workspace.
    pub fn with_global_scale<T: Float>(
        x: impl Into<View<'a, T>>,
        values: impl Into<ViewMut<'a, u8>>,
        scales: impl Into<ViewMut<'a, u8>>,
        global_scale: impl Into<Scalar<'a>>,
    ) -> Self {
        Self {
            x: x.into().region,
            values: values.into().region,
            scales: scales.into().region,
            layout: ScaleLayout::Rows,
            global_scale: Global::Given(global_scale.into()),
            divide: false,
        }
    }

    /// As [`with_global_scale`](Self::with_global_scale), for a global scale that divides, such as
    /// compressed-tensors' `input_global_scale`. Describe the result with
    /// [`Nvfp4::divided_by`](crate::Nvfp4::divided_by).
    ///
    /// It must lie within 1e-30 to 1e30, where the result is bit for bit that of
    /// [`quantize_with_global_divisor`](crate::reference::nvfp4::quantize_with_global_divisor).
    pub fn with_global_divisor<T: Float>(
        x: impl Into<View<'a, T>>,
        values: impl Into<ViewMut<'a, u8>>,
        scales: impl Into<ViewMut<'a, u8>>,
        global_scale: impl Into<Scalar<'a>>,
    ) -> Self {
        Self { divide: true, ..Self::with_global_scale(x, values, scales, global_scale) }
    }

    /// Writes the scales in this layout. The blocked one is padded with zeros.
    pub fn layout(self, layout: ScaleLayout) -> Self {
        Self { layout, ..self }
    }

    /// Loads every kernel that quantising and [dequantising](crate::Dequantize) can need.
    pub fn warm_up(device: &Device) -> Result<()> {
        device.load_all(&launch::all_kernels(device.facts.arch))
    }
}

operation_methods!(Quantize);

impl Call for Quantize<'_> {
    type Problem = Conversion;

    fn arguments(&self) -> Arguments<'_> {
        let global_scale = match &self.global_scale {
            Global::Found(region) => Some(region.output("global_scale")),
            Global::Given(scalar) => scalar.argument("global_scale"),
        };
        let mut all =
            Arguments::of(&[self.x.input("x"), self.values.output("values"), self.scales.output("scales")]);
        all.add(&[global_scale]);
        all
    }

    fn check(&self) -> Result<Option<Conversion>> {
        let (x, values) = (self.x.input("x"), self.values.output("values"));
        let (_, extent) = x.matrices()?;
        if !(extent.columns as usize).is_multiple_of(BLOCK) {
            return Err(x.bad_shape("NVFP4 needs its last size, K, to be a multiple of 16"));
        }
        values.expect_shape_like(&x, extent.columns as usize / 2, "K/2")?;
        let packed = Packed::check(values, self.scales.output("scales"), self.layout)?;
        let (direction, factor, has_output) = match &self.global_scale {
            Global::Found(region) => {
                let device = Some(region.output("global_scale").scalars(extent.matrices)?);
                // The global scale of no values is 1, and still has to be written.
                (Direction::MeasureAndQuantize, Factor { host: 1.0, device }, !region.is_empty())
            }
            Global::Given(scalar) => {
                (Direction::Quantize, scalar.check("global_scale", extent.matrices)?, !x.is_empty())
            }
        };
        if factor.host <= 0.0 {
            let found = format!("is {}", factor.host);
            return Err(ArgumentKind::Value.error("global_scale", found, "it must be positive"));
        }
        if self.divide && !(1e-30..=1e30).contains(&factor.host) {
            let found = format!("is {:e}", factor.host);
            return Err(ArgumentKind::Value.error(
                "global_scale",
                found,
                "one that divides must lie within 1e-30 to 1e30",
            ));
        }
        let conversion = Conversion::new(direction, x, packed, GlobalScale { factor, divide: self.divide })?;
        Ok(has_output.then_some(conversion))
    }
}
