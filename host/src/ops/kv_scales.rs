//! The scales of an FP8 KV cache.

use ferrofuse_gpu::abi::HeadScales;

use crate::runtime::memory::Argument;
use crate::{ArgumentKind, Result, Scalar};

const NAMES: [&str; 2] = ["k_scale", "v_scale"];

/// The scales of a KV cache that holds FP8 (e4m3fn) codes as bytes. A key or a value is its code times its scale.
///
/// Each scale is a positive number, or a view that holds one `f32` or one for each KV head.
///
/// ```
/// use ferrofuse::{Attention, Buffer, CacheAppend, Device, KvScales, SimulatorOptions, f16};
///
/// let stream = Device::simulator(SimulatorOptions::new()).stream()?;
/// let new = Buffer::from_slice(&stream, &[f16::from_f32(3.0); 16], &[1, 1, 16])?;
/// let slots = Buffer::from_slice(&stream, &[0], &[1])?;
/// let mut k = Buffer::<u8>::zeros(&stream, &[1, 1, 1, 16])?;
/// let mut v = Buffer::<u8>::zeros(&stream, &[1, 1, 1, 16])?;
/// let scales = KvScales::new(0.5, 0.25);
/// CacheAppend::with_fp8_cache(&new, &new, &mut k, &mut v, scales, &slots).run(&stream)?;
///
/// let q = Buffer::<f16>::zeros(&stream, &[1, 1, 1, 16])?;
/// let mut out = Buffer::zeros(&stream, q.shape())?;
/// Attention::with_fp8_cache(&q, &k, &v, scales, &mut out).run(&stream)?;
/// assert_eq!(out.to_vec(&stream)?, [f16::from_f32(3.0); 16]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct KvScales<'a>([Scalar<'a>; 2]);

impl<'a> KvScales<'a> {
    /// The scale of the keys, and that of the values.
    pub fn new(k_scale: impl Into<Scalar<'a>>, v_scale: impl Into<Scalar<'a>>) -> Self {
        Self([k_scale.into(), v_scale.into()])
    }

    pub(crate) fn arguments(&self) -> [Option<Argument<'_>>; 2] {
        [0, 1].map(|index| self.0[index].argument(NAMES[index]))
    }

    /// Checks them for a cache with this many heads.
    pub(crate) fn check(&self, heads: u32) -> Result<[HeadScales; 2]> {
        let check = |scale: &Scalar<'_>, name| {
            if let Some(view) =
                scale.argument(name).filter(|view| ![1, heads as usize].contains(&view.layout.len()))
            {
                return Err(view
                    .bad_shape(format!("it must hold one value, or one for each of the {heads} KV heads")));
            }
            let factor = scale.check(name, heads)?;
            if factor.host <= 0.0 {
                return Err(ArgumentKind::Value.error(
                    name,
                    format!("is {}", factor.host),
                    "it must be positive",
                ));
            }
            let (address, stride) =
                factor.device.map_or((0, 0), |device| (device.address, 4 * device.stride));
            Ok(HeadScales { address, stride, number: factor.host })
        };
        Ok([check(&self.0[0], NAMES[0])?, check(&self.0[1], NAMES[1])?])
    }
}
