//! The GEMM. [`DualGemm`] and [`Linear`] are two builders over one call, one check, one problem and one planner.

mod align_rows;
mod blackwell;
mod call;
mod check;
mod choose;
mod dequantizing;
mod dual;
mod fp8;
mod launch;
mod linear;
mod operand;
mod output;
mod plan;
mod problem;
mod quantized;
mod route;
mod streaming;
mod swapped;

pub(crate) use call::{Gemm, Weights};
pub use dual::{DualGemm, GateUpLayout};
pub use linear::Linear;
pub use operand::Operand;
pub(crate) use problem::{Epilogue, Format, Fp8Scales, Gather, Groups, Input, Int4Scales, Problem};
pub(crate) use route::Plan;

use crate::{DType, Device, Result};

/// Loads every kernel that a GEMM can need, for `a` and for weights of the given name and type.
pub(crate) fn warm_up(device: &Device, a: DType, (name, weights): (&'static str, DType)) -> Result<()> {
    check::check_types(("a", a), (name, weights))?;
    device.load_all(&route::kernels_for(a, weights, &device.facts)?)
}
