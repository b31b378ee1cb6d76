//! The table of the streaming kernels.

use super::*;

kernels! {
    /// 16-bit weights and a few rows of A, as in decoding.
    tiled DENSE(StreamingParams, StreamingTile) => crate::gemm::mainloop::streaming::run::<
        T, crate::gemm::format::Dense, { TILE.tokens as usize / 8 }, { TILE.tokens.div_ceil(16) as usize },
    >, {
        gemm_stream_8 for Sm90a = StreamingTile { tokens: 8, bits: 16 };
        gemm_stream_16 for Sm90a = StreamingTile { tokens: 16, bits: 16 };
        gemm_stream_32 for Sm90a = StreamingTile { tokens: 32, bits: 16 };
    }

    /// FP8 weights and a few rows of A, as in decoding.
    tiled FP8(StreamingParams, StreamingTile) => crate::gemm::mainloop::streaming::run::<
        T, crate::gemm::format::Fp8, { TILE.tokens as usize / 8 }, { TILE.tokens.div_ceil(16) as usize },
    >, {
        gemm_stream_fp8_8 for Sm90a = StreamingTile { tokens: 8, bits: 8 };
        gemm_stream_fp8_16 for Sm90a = StreamingTile { tokens: 16, bits: 8 };
    }

    /// NVFP4 weights and a few rows of A, as in decoding.
    tiled NVFP4(StreamingParams, StreamingTile) => crate::gemm::mainloop::streaming::run::<
        T, crate::gemm::format::Nvfp4, { TILE.tokens as usize / 8 }, { TILE.tokens.div_ceil(16) as usize },
    >, {
        gemm_stream_nvfp4_8 for Sm90a = StreamingTile { tokens: 8, bits: 4 };
        gemm_stream_nvfp4_16 for Sm90a = StreamingTile { tokens: 16, bits: 4 };
    }

    /// MXFP4 weights and a few rows of A, as in decoding.
    tiled MXFP4(StreamingParams, StreamingTile) => crate::gemm::mainloop::streaming::run::<
        T, crate::gemm::format::Mxfp4, { TILE.tokens as usize / 8 }, { TILE.tokens.div_ceil(16) as usize },
    >, {
        gemm_stream_mxfp4_8 for Sm90a = StreamingTile { tokens: 8, bits: 4 };
        gemm_stream_mxfp4_16 for Sm90a = StreamingTile { tokens: 16, bits: 4 };
    }

    /// INT4 weights and a few rows of A, as in decoding.
    tiled INT4(StreamingParams, StreamingTile) => crate::gemm::mainloop::streaming::run::<
        T, crate::gemm::format::Int4, { TILE.tokens as usize / 8 }, { TILE.tokens.div_ceil(16) as usize },
    >, {
        gemm_stream_int4_8 for Sm90a = StreamingTile { tokens: 8, bits: 4 };
        gemm_stream_int4_16 for Sm90a = StreamingTile { tokens: 16, bits: 4 };
    }
}
