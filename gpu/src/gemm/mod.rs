//! The GEMM, gated or linear: a main loop, a weight format and an epilogue.
//!
//! A [`mainloop`] moves and multiplies tiles, for two slots of weights at once. A [`format`] says how quantised weights
//! load and decode. The `epilogue` turns the two accumulators into C, and is chosen by run-time parameters.

#![deny(unsafe_op_in_unsafe_fn)]

mod epilogue;
pub mod finish;
pub mod format;
pub mod mainloop;
mod schedule;
pub mod stage_a;
