//! The checked facts of a step to the next token, and its launch.

use bytemuck::Zeroable;
use ferrofuse_gpu::abi::Divisor;
use ferrofuse_gpu::abi::layer::kernels;
use ferrofuse_gpu::abi::layer::lookup::{AdvanceParams, THREADS};

use crate::ops::operation;
use crate::runtime::backend::{DeviceFacts, LaunchConfig, Launcher};
use crate::runtime::kernel::TypedKernel;
use crate::runtime::memory::Matrices;
use crate::{DType, Plan, Result};

/// A step of at least one sequence. Each vector has an index for each.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Problem {
    pub batch: u32,
    pub positions: u64,
    pub kv_lens: Option<u64>,
    pub paging: Option<Paging>,
    pub status: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Paging {
    pub slots: u64,
    /// A row of `pages` page ids for each sequence.
    pub table: Matrices,
    pub pages: u32,
    /// From 1 to 2^31 - 1.
    pub page_size: u32,
}

impl Problem {
    pub fn kernel(device: &DeviceFacts) -> TypedKernel<AdvanceParams> {
        TypedKernel::plain(kernels::ADVANCE, device.arch)
    }
}

impl operation::Problem for Problem {
    type Plan = TypedKernel<AdvanceParams>;

    fn plan(&self, device: &DeviceFacts) -> Result<Self::Plan> {
        Ok(Self::kernel(device))
    }

    fn summary(kernel: &Self::Plan) -> Plan {
        Plan::launching([Some(kernel.untyped())])
    }

    unsafe fn launch(&self, &kernel: &Self::Plan, _: u64, launcher: &Launcher<'_>) -> Result<()> {
        let in_table = self.paging.map_or(u32::MAX, |paging| paging.pages.saturating_mul(paging.page_size));
        let params = AdvanceParams {
            positions: self.positions,
            kv_lens: self.kv_lens.unwrap_or(0),
            slots: self.paging.map_or(0, |paging| paging.slots),
            page_table: self.paging.map_or(Zeroable::zeroed(), |paging| paging.table.to_abi(DType::I32)),
            status: self.status.unwrap_or(0),
            page_size: Divisor::new(self.paging.map_or(1, |paging| paging.page_size)),
            // The key length, which is one more than the position, must fit in an `i32` too.
            capacity: in_table.min(i32::MAX.cast_unsigned()),
            batch: self.batch,
            unused: 0,
        };
        let threads = self.batch.next_multiple_of(32).min(THREADS);
        let config = LaunchConfig::new(self.batch.div_ceil(threads), threads, 0);
        // SAFETY: the parameters describe the caller's memory, and the kernel checks each position.
        unsafe { launcher.launch(kernel, &config, &params) }
    }
}
