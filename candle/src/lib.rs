//! ferrofuse's kernels on candle's tensors.
//!
//! The `flash_attn*` functions and [`FlashAttn`] have the names and signatures of candle-flash-attn's, so one line in
//! `Cargo.toml` replaces that crate. The rest are layers that it does not have:
//!
//! | Type | Computes |
//! |---|---|
//! | [`GatedLinear`] | `silu(x gateᵀ) * (x upᵀ)` in one kernel |
//! | [`Linear`] | `x Wᵀ + bias` |
//! | [`Experts`] | A mixture of experts, from the router's logits to the weighted sum |
//! | [`PagedAttention`] | Decoding on a paged KV cache |
//!
//! The first three take [`Weights`] in 16 bits, FP8, NVFP4, MXFP4 or INT4.
//!
//! ```no_run
//! use candle_core::{DType, Device, Tensor};
//! use ferrofuse_candle::{GatedLinear, Linear};
//!
//! let device = Device::new_cuda(0)?;
//! let ones = |shape: (usize, usize)| Tensor::ones(shape, DType::BF16, &device);
//! let (gate, up) = (Linear::new(ones((1536, 576))?, None), Linear::new(ones((1536, 576))?, None));
//! let (gated, down) = (GatedLinear::new(gate, up), Linear::new(ones((576, 1536))?, None));
//! let y = ones((7, 576))?.apply(&gated)?.apply(&down)?;
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! Every call is queued on the stream of its tensors' device, reads them where they lie, and takes its output and its
//! workspace from candle's allocator. None waits for the GPU, and none has a gradient.

#![warn(missing_docs)]

mod attention;
mod experts;
mod flash;
mod launch;
mod linear;
mod paged;
mod weights;

pub use attention::FlashAttn;
pub use experts::Experts;
#[doc(no_inline)]
pub use ferrofuse::{Activation, GateUpLayout, RouterScores};
pub use flash::*;
pub use linear::{GatedLinear, Linear};
pub use paged::PagedAttention;
pub use weights::Weights;
