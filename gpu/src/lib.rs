//! The kernels of ferrofuse.
