//! The main loops. Each is a whole kernel: it finds its tiles, multiplies along K, and calls the epilogue.

#[cfg(family = "dequantizing")]
pub mod dequantizing;
#[cfg(family = "fp8")]
pub mod fp8;
#[cfg(family = "gemm")]
mod gather;
#[cfg(family = "gemm")]
pub mod mma;
#[cfg(family = "gemm")]
mod residual;
#[cfg(family = "streaming")]
pub mod streaming;
#[cfg(family = "gemm")]
pub mod swapped;
#[cfg(family = "gemm")]
pub mod wgmma;
