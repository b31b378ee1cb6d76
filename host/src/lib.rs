//! Fused dual GEMM and attention.
