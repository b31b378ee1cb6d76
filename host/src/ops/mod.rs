//! The operations, one folder each, and what their checks and planners share.

pub(crate) mod advance;
pub(crate) mod attention;
mod cost;
pub(crate) mod embedding;
pub(crate) mod experts;
pub(crate) mod formats;
pub(crate) mod gemm;
pub(crate) mod kv_scales;
mod memo;
pub(crate) mod norm;
pub(crate) mod nvfp4;
pub(crate) mod operation;
pub(crate) mod plan;
pub(crate) mod qkv;
pub(crate) mod rope;
pub(crate) mod sample;
pub(crate) mod scalar;
mod tuning;
