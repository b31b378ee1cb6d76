//! Planning and launching the conversions to and from NVFP4.
#![allow(dead_code)]

use super::{GlobalScale, Packed};
use crate::backend::Launcher;
use crate::device::DeviceFacts;
use crate::memory::Argument;
use crate::operation::Problem;
use crate::{Error, Kernel, Plan, Result, Stream, View};

pub(super) enum Direction {
    MeasureAndQuantize,
    Quantize,
    Dequantize,
}

pub(crate) struct Conversion;

fn missing<T>() -> Result<T> {
    Err(Error::Unsupported { reason: "this build has no NVFP4 conversion kernels".into() })
}

impl Conversion {
    pub(super) fn new(_: Direction, _: Argument<'_>, _: Packed, _: GlobalScale) -> Result<Self> {
        Ok(Self)
    }
}

impl Problem for Conversion {
    type Plan = Plan;
    fn plan(&self, _: &DeviceFacts) -> Result<Plan> {
        missing()
    }
    fn summary(plan: &Plan) -> Plan {
        *plan
    }
    unsafe fn launch(&self, _: &Plan, _: u64, _: &Launcher<'_>) -> Result<()> {
        missing()
    }
}

pub(super) fn all_kernels(_: &DeviceFacts) -> Result<Vec<&'static Kernel>> {
    missing()
}

pub(crate) fn read_through(_: &Stream, _: View<'_, f32>) -> Result<()> {
    missing()
}
