//! Dequantising NVFP4: the public call and its checks.

use super::launch::{Conversion, Direction};
use crate::ops::formats::{Names, names};
use crate::ops::operation::{Call, operation_methods};
use crate::runtime::memory::{Arguments, Region};
use crate::{Float, Nvfp4, Result, ViewMut};

const NAMES: &Names = names!("x");

/// Expands [`Nvfp4`] to `f16`, `bf16` or `f32`.
///
/// A value times its group's scale is exact. The global scale is applied to that in `f32`, and the result is
/// rounded to the output's type. A global scale that divides gives the correctly rounded quotient if it lies
/// within 1e-30 to 1e30.
///
/// ```
/// use ferrofuse::{Buffer, Dequantize, Device, Nvfp4, SimulatorOptions};
///
/// let stream = Device::simulator(SimulatorOptions::new()).stream()?;
/// let values = Buffer::from_slice(&stream, &[0xF1; 8], &[1, 8])?; // 0.5 and -6
/// let scales = Buffer::from_slice(&stream, &[0x40], &[1, 1])?; // 2
/// let mut out = Buffer::<f32>::zeros(&stream, &[1, 16])?;
/// Dequantize::new(Nvfp4::new(&values, &scales).multiplied_by(10.0), &mut out).run(&stream)?;
/// assert_eq!(out.to_vec(&stream)?[..2], [10.0, -120.0]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "an operation does nothing until it is run"]
pub struct Dequantize<'a> {
    x: Nvfp4<'a>,
    out: Region<'a>,
}

impl<'a> Dequantize<'a> {
    /// Expands `x` into `out`, which is `[.., rows, K]`. No workspace is needed.
    pub fn new<T: Float>(x: Nvfp4<'a>, out: impl Into<ViewMut<'a, T>>) -> Self {
        Self { x, out: out.into().region }
    }
}

operation_methods!(Dequantize);

impl Call for Dequantize<'_> {
    type Problem = Conversion;

    fn arguments(&self) -> Arguments<'_> {
        let mut all = Arguments::of(&[self.out.output("out")]);
        all.add(&self.x.arguments(NAMES));
        all
    }

    fn check(&self) -> Result<Option<Conversion>> {
        let (packed, out) = (self.x.check(NAMES)?, self.out.output("out"));
        out.expect_shape_like(&self.x.values.input(NAMES.values), packed.extent.columns as usize, "K")?;
        let global_scale = self.x.check_global_scale(NAMES, packed.extent.matrices)?;
        let conversion = Conversion::new(Direction::Dequantize, out, packed, global_scale)?;
        Ok((!out.is_empty()).then_some(conversion))
    }
}
