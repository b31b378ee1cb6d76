//! `C = silu(A gateᵀ) * (A upᵀ)`. Three kernels share one schedule and one epilogue.

mod epilogue;
pub mod finish;
pub mod mma;
pub mod nvfp4;
mod schedule;
pub mod stage;
pub mod wgmma;
