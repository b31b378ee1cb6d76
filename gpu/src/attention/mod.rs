//! `O = softmax(Q Kᵀ) V`, by tiles with an online softmax.
//!
//! Causal masks, windows and splits all come down to a range of keys for each row, so a split is the same
//! kernel on a narrower range, followed by [`combine`]. The two attention kernels differ in how they load
//! and multiply; they share the work order, the masks, the softmax and the epilogue.

pub mod combine;
mod epilogue;
mod mask;
pub mod merge;
pub mod mma;
mod part;
mod prefetch;
pub mod prepare;
mod sequence;
mod softmax;
pub mod wgmma;
mod work;
