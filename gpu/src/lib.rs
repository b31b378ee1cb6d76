//! The kernels of ferrofuse. Use them through the `ferrofuse` crate; this one has no stable API.
//!
//! For the host, only [`abi`] is compiled. For `nvptx64` the rest is too, in three layers: `ptx` has a
//! function per instruction, `tile` builds typed tiles and pipelines from them, and the kernels use both.
//!
//! # Safety
//!
//! Arithmetic on registers is safe code. `unsafe` marks accesses to memory, and the places where a kernel takes on a
//! protocol of synchronisation; `tile` explains those. Two terms recur in the contracts:
//!
//! - *Launched as planned*: the grid, CTA size, shared memory and parameters are those that the planner of
//!   `ferrofuse` derived from checked views, and that memory stays alive while the kernel runs.
//! - *Collective*: every thread of the warp, warpgroup or CTA makes the same call together.

#![no_std]
#![cfg_attr(
    target_arch = "nvptx64",
    feature(abi_ptx, asm_experimental_arch, link_llvm_intrinsics, stmt_expr_attributes),
    allow(internal_features, unsafe_op_in_unsafe_fn),
    // Register arrays are indexed by unrolled loop counters, as in the formulas they follow.
    allow(clippy::needless_range_loop)
)]

/// Where this crate's files were when it was compiled, for the build scripts of packages that depend on it.
#[cfg(not(target_arch = "nvptx64"))]
pub const SOURCE_DIR: &str = env!("CARGO_MANIFEST_DIR");

// Macros are visible only below their module, and the kernel table in `abi` uses those of `ptx` and `entry`.
#[cfg(target_arch = "nvptx64")]
#[macro_use]
pub mod ptx;
#[cfg(target_arch = "nvptx64")]
#[macro_use]
mod entry;

pub mod abi;
#[cfg(target_arch = "nvptx64")]
pub mod tile;

// Each family of kernels is compiled apart, so that an edit to one does not rebuild the others.
#[cfg(family = "attention")]
pub mod attention;
#[cfg(family = "blackwell")]
pub mod blackwell;
#[cfg(any(
    family = "blackwell",
    family = "gemm",
    family = "fp8",
    family = "dequantizing",
    family = "streaming"
))]
pub mod gemm;
#[cfg(family = "layer")]
pub mod layer;
#[cfg(family = "probes")]
pub mod probes;
#[cfg(family = "quantize")]
pub mod quantize;
#[cfg(family = "repack")]
pub mod repack;
