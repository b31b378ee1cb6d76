//! The GEMM, gated or linear: a main loop, a weight format and an epilogue.
//!
//! A [`mainloop`] moves and multiplies tiles, for two slots of weights at once. A [`format`] says how quantised weights
//! load and decode. The `epilogue` turns the two accumulators into C, and is chosen by run-time parameters.

#![deny(unsafe_op_in_unsafe_fn)]

pub mod epilogue;
#[cfg(family = "gemm")]
pub mod finish;
#[cfg(any(family = "dequantizing", family = "streaming"))]
pub mod format;
pub mod mainloop;
pub mod schedule;
#[cfg(family = "dequantizing")]
pub mod stage_a;
