//! Fused dual GEMM and attention.

pub mod reference;
