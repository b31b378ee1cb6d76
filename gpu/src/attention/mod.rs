//! `O = softmax(Q Kᵀ) V`, tile by tile with an online softmax, as in FlashAttention.
//!
//! A *task* is one tile of queries against a range of keys, which a CTA goes through one *key tile* at a time. Causal
//! masks, windows and splits only narrow that range. So split-K is the same kernel, whose partial results [`combine`]
//! then adds up.
//!
//! There are two main loops: [`wgmma`] for long queries on Hopper, and [`mma`] for all else. They differ in how they
//! load and multiply, and share the tasks, the mask, the softmax and the epilogue.

#![deny(unsafe_op_in_unsafe_fn)]

mod carry;
pub mod combine;
mod epilogue;
mod extensions;
mod mask;
pub mod merge;
pub mod mla;
pub mod mma;
mod partial;
mod prefetch;
pub mod prepare;
mod sequence;
mod softmax;
mod task;
mod tma;
pub mod wgmma;
