//! What operations run on: devices, streams, memory, kernels, and the backends that implement them.

pub(crate) mod backend;
pub(crate) mod device;
pub(crate) mod kernel;
mod kernel_cache;
pub(crate) mod memory;
pub(crate) mod status;
pub(crate) mod stream;
