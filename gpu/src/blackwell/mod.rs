//! The NVFP4 GEMM on Blackwell's FP4 tensor cores.
//!
//! Both kernels are persistent and warp-specialised. They share the `producer`, which fills a ring of stages with A and
//! both slots of weights, and they share the other GEMMs' schedule and epilogue. They have been simulated and assembled,
//! but have never run on a GPU; `docs/blackwell.md` says what the evidence is.

#![deny(unsafe_op_in_unsafe_fn)]

pub mod mma;
mod producer;
pub mod tcgen05;

use crate::tile::blackwell::Nvfp4Tile;
use crate::tile::shared_struct;

shared_struct! {
    /// One K tile of the operands.
    struct Stage<; const MMA_N: usize> {
        a: Nvfp4Tile<8>,
        /// Slot 0's rows, then slot 1's.
        weights: Nvfp4Tile<MMA_N>,
    }
}
