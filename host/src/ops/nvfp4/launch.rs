//! Planning and launching the conversions to and from NVFP4.

use ferrofuse_gpu::abi::Divisor;
use ferrofuse_gpu::abi::nvfp4::BLOCK;
use ferrofuse_gpu::abi::quantize::{CONVERT_SHARED_BYTES, CONVERT_THREADS, ConvertParams, Scaling, kernels};

use super::{GlobalScale, Packed};
use crate::ops::operation::Problem;
use crate::runtime::backend::{LaunchConfig, Launcher};
use crate::runtime::device::DeviceFacts;
use crate::runtime::kernel::TypedKernel;
use crate::runtime::memory::{Argument, Arguments, Extent};
use crate::{Arch, Kernel, Plan, Result, ScaleLayout, Stream, View};

/// Measuring fills each SM once, as every CTA that quantises reads all the maxima.
const AMAX_CTAS_PER_SM: u32 = 5;
/// Converting takes several waves of CTAs, which evens out the SMs.
const CONVERT_CTAS_PER_SM: u32 = 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    MeasureAndQuantize,
    Quantize,
    Dequantize,
}

/// A checked conversion.
pub(crate) struct Conversion {
    direction: Direction,
    /// 1, or one for each matrix.
    groups: u32,
    /// Complete but for the grid and the workspace, and numbered without padding.
    params: ConvertParams,
    /// The numbering that takes in any padding to be written.
    padded: Extent,
}

/// `dense` as the kernels read or write it, in `groups` groups.
fn dense_params(dense: Argument<'_>, groups: u32) -> Result<(ConvertParams, Extent)> {
    let (matrices, extent) = dense.matrices()?;
    let runs = Extent { columns: extent.columns / BLOCK, ..extent };
    let params = ConvertParams {
        dense: matrices.to_abi(dense.dtype),
        dtype: dense.dtype.float_type().into(),
        rows: runs.rows,
        columns: runs.columns,
        ..bytemuck::Zeroable::zeroed()
    };
    check_runs(dense, runs)?;
    Ok((numbered(params, runs, groups), runs))
}

fn check_runs(dense: Argument<'_>, runs: Extent) -> Result<()> {
    if runs.len() < 1 << 31 {
        Ok(())
    } else {
        Err(dense.bad_shape("one call converts fewer than 2^35 values"))
    }
}

/// `runs` has passed [`check_runs`].
fn numbered(params: ConvertParams, runs: Extent, groups: u32) -> ConvertParams {
    ConvertParams {
        numbered_rows: Divisor::new(runs.rows),
        numbered_columns: Divisor::new(runs.columns),
        runs_per_group: runs.len() as u32 / groups.max(1),
        ..params
    }
}

impl Conversion {
    pub(super) fn new(
        direction: Direction,
        dense: Argument<'_>,
        packed: Packed,
        scale: GlobalScale,
    ) -> Result<Self> {
        let groups = match scale.factor.device {
            Some(scales) if scales.stride > 0 => packed.extent.matrices,
            _ => 1,
        };
        let (params, mut padded) = dense_params(dense, groups)?;
        if direction != Direction::Dequantize && packed.scales.layout == ScaleLayout::Blocked {
            (padded.rows, padded.columns) =
                (padded.rows.next_multiple_of(128), padded.columns.next_multiple_of(4));
            check_runs(dense, padded)?;
        }
        let params = ConvertParams {
            packed: packed.scales.to_abi(packed.values, packed.extent.columns),
            global_scales: scale.factor.device.map_or(0, |scales| scales.address),
            number: scale.factor.host,
            scaling: if scale.divide { Scaling::Divides } else { Scaling::Multiplies }.into(),
            ..params
        };
        Ok(Self { direction, groups, params, padded })
    }
}

/// One kernel with its parameters, which lack only the workspace.
#[derive(Clone, Copy)]
pub(crate) struct Pass {
    kernel: TypedKernel<ConvertParams>,
    params: ConvertParams,
    ctas: u32,
}

impl Pass {
    fn new(
        kernel: TypedKernel<ConvertParams>,
        mut params: ConvertParams,
        groups: u32,
        cta_limit: u32,
    ) -> Self {
        let ctas_per_group = params.runs_per_group.div_ceil(CONVERT_THREADS).min(cta_limit / groups).max(1);
        params.ctas_per_group = Divisor::new(ctas_per_group);
        Self { kernel, params, ctas: groups * ctas_per_group }
    }

    fn amax(params: ConvertParams, groups: u32, device: &DeviceFacts) -> Self {
        Self::new(
            TypedKernel::plain(kernels::AMAX, device.arch),
            params,
            groups,
            device.sm_count * AMAX_CTAS_PER_SM,
        )
    }

    /// # Safety
    /// As [`Problem::launch`]. `maxima` has a word for each CTA that measures, or is 0 if none does.
    unsafe fn launch(&self, maxima: u64, launcher: &Launcher<'_>) -> Result<()> {
        // These kernels read nothing early, so they may overlap any kernel, on a stream that does not ask for it too.
        let config = LaunchConfig {
            dependent: self.kernel.overlaps(),
            ..LaunchConfig::new(self.ctas, CONVERT_THREADS, CONVERT_SHARED_BYTES)
        };
        // SAFETY: the caller's promise. All three kernels wait for the launch ahead.
        unsafe { launcher.launch(self.kernel, &config, &ConvertParams { maxima, ..self.params }) }
    }
}

impl Problem for Conversion {
    /// Measuring, if the global scale is not given, and then converting.
    type Plan = (Option<Pass>, Pass);

    fn plan(&self, device: &DeviceFacts) -> Result<Self::Plan> {
        let measures = self.direction == Direction::MeasureAndQuantize;
        let amax = measures.then(|| Pass::amax(self.params, self.groups, device));
        let mut params = numbered(self.params, self.padded, self.groups);
        params.maxima_per_group = amax.map_or(0, |amax| amax.params.ctas_per_group.get());
        let convert =
            if self.direction == Direction::Dequantize { kernels::DEQUANTIZE } else { kernels::QUANTIZE };
        let convert = TypedKernel::plain(convert, device.arch);
        Ok((amax, Pass::new(convert, params, self.groups, device.sm_count * CONVERT_CTAS_PER_SM)))
    }

    fn summary((amax, convert): &Self::Plan) -> Plan {
        Plan {
            tile: [1, CONVERT_THREADS * BLOCK],
            workspace: amax.map_or(0, |amax| 4 * amax.ctas as usize),
            ..Plan::launching([amax.map(|amax| amax.kernel.untyped()), Some(convert.kernel.untyped())])
        }
    }

    unsafe fn launch(
        &self,
        (amax, convert): &Self::Plan,
        workspace: u64,
        launcher: &Launcher<'_>,
    ) -> Result<()> {
        // SAFETY: the caller's promise. The workspace is 0 unless the plan asked for one, to hold the maxima.
        amax.iter().chain([convert]).try_for_each(|pass| unsafe { pass.launch(workspace, launcher) })
    }
}

/// The kernels that measure, quantise and dequantise.
pub(super) fn all_kernels(arch: Arch) -> [&'static Kernel; 3] {
    [kernels::AMAX, kernels::QUANTIZE, kernels::DEQUANTIZE]
        .map(|plain| TypedKernel::plain(plain, arch).untyped())
}

/// Queues the measuring pass alone, which reads all of `data`.
pub(crate) fn read_through(stream: &Stream, data: View<'_, f32>) -> Result<()> {
    let data = data.reshape(&[data.len() / BLOCK as usize, BLOCK as usize])?;
    let data = data.region.input("data");
    Arguments::of(&[data]).check(stream.device())?;
    let pass = Pass::amax(dense_params(data, 1)?.0, 1, &stream.device().facts);
    stream.with_scratch(4 * pass.ctas as usize, |maxima| {
        let arguments = Arguments::of(&[data, maxima.region.output("workspace")]);
        // SAFETY: both are ordered on the stream, and the scratch has a word for each CTA.
        stream.enqueue(arguments.uses(), |launcher| unsafe { pass.launch(maxima.address(), launcher) })
    })
}
