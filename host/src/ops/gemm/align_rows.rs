//! The copy of an FP8 A whose rows TMA cannot load. With it, where A lies has no bearing on which tensor cores multiply
//! it, and so none on the result's bits.

use ferrofuse_gpu::abi::Divisor;
use ferrofuse_gpu::abi::gemm::fp8::{ALIGN_THREADS, AlignParams, kernels};

use super::problem::{Input, Problem};
use crate::ops::{cost, operation};
use crate::runtime::backend::{DeviceFacts, LaunchConfig, Launcher};
use crate::runtime::kernel::TypedKernel;
use crate::runtime::memory::{Extent, Matrices};
use crate::{Arch, Kernel, Plan, Result};

/// The bytes that a thread copies.
const CHUNK: u32 = 16;

/// A copy of at least one code. It writes to the start of its workspace.
#[derive(Clone, Copy, Debug)]
pub(super) struct AlignRows {
    a: Input,
    extent: Extent,
}

impl Problem {
    /// The copy of A, if the FP8 tensor cores of `arch` need one, and the problem that is left once it lies at `address`.
    pub(super) fn with_a_aligned(&self, arch: Arch, address: u64) -> Option<(AlignRows, Self)> {
        if self.a.matrix().suits_tma() || self.fp8_scale_columns(arch).is_none() {
            return None;
        }
        let row_stride = u64::from(self.k.next_multiple_of(CHUNK));
        let values = Matrices { address, row_stride, matrix_stride: u64::from(self.m) * row_stride };
        let extent = Extent { matrices: self.batch, rows: self.m, columns: self.k };
        Some((AlignRows { a: self.a, extent }, Self { a: Input { values, ..self.a }, ..*self }))
    }
}

impl AlignRows {
    /// The kernel, which only Hopper has.
    pub(super) fn kernel_of(arch: Arch) -> Option<&'static Kernel> {
        (arch == Arch::Sm90a).then(|| TypedKernel::plain(kernels::ALIGN_ROWS, arch).untyped())
    }
}

impl operation::Problem for AlignRows {
    /// The kernel, and the chunks that it copies.
    type Plan = (TypedKernel<AlignParams>, u32);

    fn plan(&self, device: &DeviceFacts) -> Result<Self::Plan> {
        let Extent { matrices, rows, columns } = self.extent;
        let chunks = u128::from(matrices * rows) * u128::from(columns.div_ceil(CHUNK));
        Ok((
            TypedKernel::plain(kernels::ALIGN_ROWS, device.arch),
            cost::index(chunks, "chunks of A to align")?,
        ))
    }

    fn summary(&(kernel, chunks): &Self::Plan) -> Plan {
        Plan::launching([Some(kernel.untyped())]).with_more_workspace(chunks as usize * CHUNK as usize)
    }

    unsafe fn launch(
        &self,
        &(kernel, chunks): &Self::Plan,
        workspace: u64,
        launcher: &Launcher<'_>,
    ) -> Result<()> {
        let Extent { rows, columns, .. } = self.extent;
        let params = AlignParams {
            from: self.a.matrix(),
            to: workspace,
            m: Divisor::new(rows),
            row_chunks: Divisor::new(columns.div_ceil(CHUNK)),
            k: columns,
            chunks,
        };
        let config = LaunchConfig::new(chunks.div_ceil(ALIGN_THREADS), ALIGN_THREADS, 0);
        // SAFETY: the parameters describe A, and the summary has room for every chunk.
        unsafe { launcher.launch(kernel, &config, &params) }
    }
}
