//! Factors that are numbers or are read from the device.

use crate::runtime::memory::Argument;
use crate::{ArgumentKind, Buffer, Result, View};

/// A factor: an `f32`, or a view of `f32`s that the kernel reads when it runs.
///
/// A view holds one value or, where an operation says so, one for each group or matrix. Use a view for what
/// another kernel computes, or what changes between replays of a graph.
///
/// ```
/// use ferrofuse::{Buffer, Device, Scalar, SimulatorOptions};
///
/// let stream = Device::simulator(SimulatorOptions::new()).stream()?;
/// let per_expert = Buffer::from_slice(&stream, &[0.5f32, 2.0], &[2])?;
/// let (on_host, on_device) = (Scalar::from(0.5), Scalar::from(&per_expert));
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Scalar<'a>(Source<'a>);

#[derive(Clone, Copy, Debug)]
enum Source<'a> {
    Host(f32),
    Device(View<'a, f32>),
}

impl From<f32> for Scalar<'_> {
    fn from(value: f32) -> Self {
        Self(Source::Host(value))
    }
}

impl<'a> From<View<'a, f32>> for Scalar<'a> {
    fn from(view: View<'a, f32>) -> Self {
        Self(Source::Device(view))
    }
}

impl<'a> From<&'a Buffer<f32>> for Scalar<'a> {
    fn from(buffer: &'a Buffer<f32>) -> Self {
        buffer.view().into()
    }
}

/// `f32`s on the device, one for each group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DeviceScalars {
    pub address: u64,
    /// 1, or 0 if all groups share one value.
    pub stride: u32,
}

/// A checked factor: `host`, times the value on the device if there is one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Factor {
    /// Finite; 1 if there is a value on the device.
    pub host: f32,
    pub device: Option<DeviceScalars>,
}

impl Scalar<'_> {
    pub(crate) const ONE: Self = Self(Source::Host(1.0));

    pub(crate) fn argument(&self, name: &'static str) -> Option<Argument<'_>> {
        match &self.0 {
            Source::Host(_) => None,
            Source::Device(view) => Some(view.region.input(name)),
        }
    }

    pub(crate) fn on_device(&self) -> Option<View<'_, f32>> {
        match self.0 {
            Source::Host(_) => None,
            Source::Device(view) => Some(view),
        }
    }

    /// Requires a finite number, or one value on the device, or one for each of `groups`.
    pub(crate) fn check(&self, name: &'static str, groups: u32) -> Result<Factor> {
        match &self.0 {
            &Source::Host(host) if host.is_finite() => Ok(Factor { host, device: None }),
            Source::Host(host) => {
                Err(ArgumentKind::Value.error(name, format!("is {host}"), "it must be finite"))
            }
            Source::Device(view) => {
                Ok(Factor { host: 1.0, device: Some(view.region.input(name).scalars(groups)?) })
            }
        }
    }
}

impl Argument<'_> {
    /// Requires one value, or one for each of `groups`, under any shape.
    pub fn scalars(&self, groups: u32) -> Result<DeviceScalars> {
        match self.layout.len() {
            1 => Ok(DeviceScalars { address: self.address, stride: 0 }),
            len if len != groups as usize => Err(self.bad_shape(match groups {
                1 => "it must hold one value".into(),
                _ => format!("it must hold one value, or one for each of the {groups} matrices"),
            })),
            _ if self.layout.is_contiguous() => Ok(DeviceScalars { address: self.address, stride: 1 }),
            _ => Err(self.bad_strides("it must be contiguous")),
        }
    }
}
