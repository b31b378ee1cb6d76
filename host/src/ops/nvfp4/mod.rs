//! NVFP4: 4-bit values with a scale for each 16, and the conversions to and from it.

mod buffer;
mod dequantize;
mod format;
mod launch;
mod quantize;

pub use buffer::Nvfp4Buffer;
pub use dequantize::Dequantize;
pub(crate) use format::{GlobalScale, Packed, Scales};
pub use format::{Nvfp4, ScaleLayout};
pub(crate) use launch::read_through;
pub use quantize::Quantize;
