//! Parameters and tiles of the NVFP4 GEMM on Blackwell's FP4 tensor cores.
