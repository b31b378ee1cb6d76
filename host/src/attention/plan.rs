//! Chooses kernel, tile and splits.

use crate::device::DeviceFacts;
use crate::{DType, Error, Kernel, Result};

pub(super) fn no_kernel<T>() -> Result<T> {
    Err(Error::Unsupported { reason: "this build has no kernel for the operation".into() })
}

/// Every kernel that a plan for these types can name.
pub(super) fn kernels_for(
    _dtype: DType,
    _head_dim: u32,
    _device: &DeviceFacts,
) -> Result<Vec<&'static Kernel>> {
    no_kernel()
}
