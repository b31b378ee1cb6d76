//! The quantised formats that the GEMM reads, apart from NVFP4, and the repack of all the 4-bit ones.

mod fp8;
mod int4;
mod mxfp4;
mod quantize_fp8;
pub(crate) mod repack;
mod repacked;

pub use fp8::Fp8;
pub use int4::Int4;
pub use mxfp4::Mxfp4;
pub use quantize_fp8::QuantizeFp8;
pub use repacked::Repacked;
pub(crate) use repacked::RepackedView;

use crate::ops::gemm::Input;
use crate::runtime::memory::Extent;

/// What errors call the tensors of one operand.
#[derive(Debug)]
pub(crate) struct Names {
    pub values: &'static str,
    pub scales: &'static str,
    pub global_scale: &'static str,
    pub zero_points: &'static str,
}

/// The [`Names`] of the operand `$name`, by reference.
macro_rules! names {
    ($name:literal) => {
        &$crate::ops::formats::Names {
            values: $name,
            scales: concat!($name, ".scales"),
            global_scale: concat!($name, ".global_scale"),
            zero_points: concat!($name, ".zero_points"),
        }
    };
}
pub(crate) use names;

/// A checked operand.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Checked {
    /// What a GEMM's kernel reads.
    pub input: Input,
    /// It counts values, however they are packed.
    pub extent: Extent,
    /// Present if no GEMM kernel reads the operand as it is. `input` is then the result of this repack, and its
    /// addresses count from where that result is put.
    pub repack: Option<repack::Source>,
}

impl Checked {
    /// An operand that kernels read where it lies.
    pub fn in_place(input: Input, extent: Extent) -> Self {
        Self { input, extent, repack: None }
    }
}
