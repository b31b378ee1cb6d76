//! The checked facts of an embedding lookup, and its launch.

use ferrofuse_gpu::abi::Divisor;
use ferrofuse_gpu::abi::layer::lookup::{EmbeddingParams, THREADS};
use ferrofuse_gpu::abi::layer::{CHUNK, kernels};

use crate::ops::{cost, operation};
use crate::runtime::backend::{DeviceFacts, LaunchConfig, Launcher};
use crate::runtime::kernel::TypedKernel;
use crate::runtime::memory::Matrices;
use crate::{DType, Plan, Result};

/// A lookup with at least one output element. Nothing is aligned beyond its type.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Problem {
    /// `F16` or `Bf16`.
    pub dtype: DType,
    pub table: Matrices,
    /// May be 0, which makes every token id bad.
    pub vocabulary: u32,
    pub width: u32,
    /// `count` token ids.
    pub tokens: u64,
    pub count: u32,
    pub out: Matrices,
    pub scale: f32,
    pub status: Option<u64>,
}

impl Problem {
    pub fn kernel(device: &DeviceFacts) -> TypedKernel<EmbeddingParams> {
        TypedKernel::plain(kernels::EMBEDDING, device.arch)
    }
}

impl operation::Problem for Problem {
    type Plan = (TypedKernel<EmbeddingParams>, LaunchConfig);

    fn plan(&self, device: &DeviceFacts) -> Result<Self::Plan> {
        let chunks = self.width.div_ceil(CHUNK);
        let threads = chunks.next_multiple_of(32).min(THREADS);
        let ctas = cost::index(u128::from(self.count) * u128::from(chunks.div_ceil(threads)), "CTAs")?;
        Ok((Self::kernel(device), LaunchConfig::new(ctas, threads, 0)))
    }

    fn summary((kernel, _): &Self::Plan) -> Plan {
        Plan::launching([Some(kernel.untyped())])
    }

    unsafe fn launch(&self, (kernel, config): &Self::Plan, _: u64, launcher: &Launcher<'_>) -> Result<()> {
        let params = EmbeddingParams {
            table: self.table.to_abi(self.dtype),
            out: self.out.to_abi(self.dtype),
            tokens: self.tokens,
            status: self.status.unwrap_or(0),
            ctas_per_token: Divisor::new(config.grid[0] / self.count),
            vocabulary: self.vocabulary,
            columns: self.width,
            scale: self.scale,
            float: self.dtype.float_type().into(),
            unused: 0,
        };
        // SAFETY: the parameters describe the caller's memory, and the kernel checks each token id.
        unsafe { launcher.launch(*kernel, config, &params) }
    }
}
