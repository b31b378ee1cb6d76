//! The table of Blackwell's kernels. Their operands are all NVFP4, so the element type in a name is that of C.

use super::*;

kernels! {
    /// The GEMM on `tcgen05`, with its accumulators in tensor memory.
    tiled TCGEN05(Fp4Params, Fp4Tile) => crate::blackwell::tcgen05::run::<T, { fragments(2 * TILE.columns) }>, {
        dual_gemm_fp4_tcgen05_128x128 for Sm100a = Fp4Tile { columns: 128, stages: 4, accumulator_buffers: 1 };
        dual_gemm_fp4_tcgen05_128x64 for Sm100a = Fp4Tile { columns: 64, stages: 6, accumulator_buffers: 2 };
    }

    /// The GEMM on block-scaled `mma.sync`, within 99 KiB of shared memory.
    tiled MMA(Fp4Params, Fp4Tile) => crate::blackwell::mma::run::<T, { fragments(2 * TILE.columns) }>, {
        dual_gemm_fp4_mma_128x64 for Sm120a = Fp4Tile { columns: 64, stages: 2, accumulator_buffers: 0 };
    }
}
