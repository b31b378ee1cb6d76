//! The GEMM on quantised weights that the tensor cores cannot read.
//!
//! It computes the transpose, `W Aᵀ`. The weights are the left operand, which an MMA can take from registers, so they
//! are decoded there. The rows of A, here called *tokens*, are the right operand. Each weight is thus decoded once for
//! a whole tile of tokens, and a tile of few tokens wastes little.
//!
//! A warp's 16 rows of weights are 8 from each slot, so the two accumulators of a column end up in the same lane. The
//! two kernels differ only in how tokens arrive and are multiplied.

pub mod mma;
mod scales;
mod token_scales;
mod weights;
pub mod wgmma;

use weights::Stage;

use crate::abi::gemm::DequantizingTile;
use crate::gemm::format::WeightFormat;
use crate::tile::{Array, Float16, Ring, SharedMemory, SharedTile};

/// A K tile of weights spans this many panels of tokens, each 64 elements wide.
const PANELS: u32 = 4;

/// A CTA's shared memory. A stage of tokens is `N` by `C` fragments.
struct Layout<T, F: WeightFormat, const N: usize, const C: usize> {
    tokens: Ring<SharedTile<T, N, C>>,
    /// A ring for each warp, one after another.
    weights: Array<Stage<F>>,
}

impl<T: Float16, F: WeightFormat, const N: usize, const C: usize> Layout<T, F, N, C> {
    #[inline(always)]
    fn new(shape: DequantizingTile) -> Self {
        let mut memory = SharedMemory::new(shape.shared_bytes());
        let tokens = Ring::new(memory.array(shape.token_stages), &mut memory);
        Self { tokens, weights: memory.array(shape.max_warps * shape.weight_stages) }
    }
}
