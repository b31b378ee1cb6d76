//! The route of a GEMM whose operands are all NVFP4, on a device that has opted in to Blackwell's kernels.

mod launch;
mod plan;

pub(super) use plan::{Plan, kernels_for, plan};
