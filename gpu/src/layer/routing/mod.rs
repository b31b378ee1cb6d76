//! The kernels around the two GEMMs of a mixture of experts: the router's top-k, the sort by expert, and the weighted
//! sum. None of them uses an atomic for its result, so all are deterministic.

pub mod combine;
pub mod sort;
pub mod top_k;
