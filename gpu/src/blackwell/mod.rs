//! The NVFP4 GEMM on Blackwell's FP4 tensor cores.
