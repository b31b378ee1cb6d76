//! An NVFP4 tensor that owns its memory.

use super::format::BLOCK;
use crate::{Buffer, Float, Nvfp4, Operand, Quantize, Result, Scalar, ScaleLayout, Stream, View};

/// An [`Nvfp4`] tensor that owns its values, its scales and its global scale, as a model's weights must.
///
/// `&buffer` goes wherever an [`Operand`] does.
///
/// ```
/// use ferrofuse::{Buffer, Device, DualGemm, Nvfp4Buffer, SimulatorOptions, bf16};
///
/// let stream = Device::simulator(SimulatorOptions::new()).stream()?;
/// // From a checkpoint's bytes: every value is 1, every scale 2, and the global scale 1/8.
/// let values = Buffer::from_slice(&stream, &[0x22; 32 * 32], &[32, 32])?;
/// let scales = Buffer::from_slice(&stream, &[0x40; 32 * 4], &[32, 4])?;
/// let gate = Nvfp4Buffer::new(values, scales).divided_by(8.0);
/// // Or from dense weights, which may be dropped afterwards.
/// let up = Nvfp4Buffer::quantize(&stream, &Buffer::from_slice(&stream, &[0.5f32; 32 * 64], &[32, 64])?)?;
///
/// let a = Buffer::from_slice(&stream, &[bf16::ONE; 64], &[1, 64])?;
/// let mut c = Buffer::<bf16>::zeros(&stream, &[1, 32])?;
/// DualGemm::new(&a, &gate, &up, &mut c).run(&stream)?;
/// assert_eq!(c.to_vec(&stream)?[0].to_f32(), 512.0); // silu(16) * 32
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Nvfp4Buffer {
    values: Buffer<u8>,
    scales: Buffer<u8>,
    layout: ScaleLayout,
    global_scale: OwnedScalar,
    divide: bool,
}

#[derive(Debug)]
enum OwnedScalar {
    Host(f32),
    Device(Buffer<f32>),
}

impl Nvfp4Buffer {
    /// Takes values and scales that are shaped as for [`Nvfp4::new`]. The call that uses them checks them.
    pub fn new(values: Buffer<u8>, scales: Buffer<u8>) -> Self {
        Self {
            values,
            scales,
            layout: ScaleLayout::Rows,
            global_scale: OwnedScalar::Host(1.0),
            divide: false,
        }
    }

    /// Allocates a tensor, and queues [quantising](Quantize::new) `x`, `[.., rows, K]`, into it with one global scale.
    ///
    /// # Errors
    /// Those of [`Quantize`], and [`OutOfMemory`](crate::Error::OutOfMemory).
    pub fn quantize<'x, T: Float>(stream: &Stream, x: impl Into<View<'x, T>>) -> Result<Self> {
        let (x, device) = (x.into(), stream.device());
        let byte_for_each = |values: usize| {
            let mut shape = x.shape().to_vec();
            if let Some(k) = shape.last_mut() {
                *k /= values;
            }
            Buffer::uninit(device, &shape)
        };
        let (mut values, mut scales) = (byte_for_each(2)?, byte_for_each(BLOCK)?);
        let mut global_scale = Buffer::uninit(device, &[1])?;
        Quantize::new(x, &mut values, &mut scales, &mut global_scale).run(stream)?;
        Ok(Self::new(values, scales).multiplied_by_each(global_scale))
    }

    /// As [`Nvfp4::layout`].
    pub fn layout(self, layout: ScaleLayout) -> Self {
        Self { layout, ..self }
    }

    /// As [`Nvfp4::multiplied_by`], with one number.
    pub fn multiplied_by(self, global_scale: f32) -> Self {
        Self { global_scale: OwnedScalar::Host(global_scale), divide: false, ..self }
    }

    /// As [`Nvfp4::divided_by`], with one number.
    pub fn divided_by(self, global_scale: f32) -> Self {
        Self { divide: true, ..self.multiplied_by(global_scale) }
    }

    /// As [`Nvfp4::multiplied_by`], with global scales on the device: one for each matrix, or one for all.
    pub fn multiplied_by_each(self, global_scales: Buffer<f32>) -> Self {
        Self { global_scale: OwnedScalar::Device(global_scales), divide: false, ..self }
    }

    /// As [`Nvfp4::divided_by`], with global scales on the device: one for each matrix, or one for all.
    pub fn divided_by_each(self, global_scales: Buffer<f32>) -> Self {
        Self { divide: true, ..self.multiplied_by_each(global_scales) }
    }

    /// The whole tensor, for reading.
    pub fn view(&self) -> Nvfp4<'_> {
        let global_scale = match &self.global_scale {
            OwnedScalar::Host(number) => Scalar::from(*number),
            OwnedScalar::Device(buffer) => Scalar::from(buffer),
        };
        let tensor = Nvfp4::new(&self.values, &self.scales).layout(self.layout);
        if self.divide { tensor.divided_by(global_scale) } else { tensor.multiplied_by(global_scale) }
    }
}

impl<'a> From<&'a Nvfp4Buffer> for Operand<'a> {
    fn from(buffer: &'a Nvfp4Buffer) -> Self {
        buffer.view().into()
    }
}
