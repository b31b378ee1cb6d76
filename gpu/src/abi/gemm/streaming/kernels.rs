//! The table of the streaming kernels.

use super::*;

const fn staged(tokens: u32, bits: u32) -> StreamingTile {
    StreamingTile { tokens, bits, resident: false }
}

const fn resident(bits: u32) -> StreamingTile {
    StreamingTile { tokens: 8, bits, resident: true }
}

kernels! {
    /// 16-bit weights and a few rows of A, as in decoding.
    tiled DENSE(StreamingParams, StreamingTile) => crate::gemm::mainloop::streaming::staged::run::<
        T, crate::gemm::format::Dense, { TILE.tokens as usize / 8 }, { TILE.tokens.div_ceil(16) as usize },
    >, {
        gemm_stream_8 for Sm90a = staged(8, 16);
        gemm_stream_16 for Sm90a = staged(16, 16);
        gemm_stream_32 for Sm90a = staged(32, 16);
    }

    /// FP8 weights and a few rows of A, as in decoding.
    tiled FP8(StreamingParams, StreamingTile) => crate::gemm::mainloop::streaming::staged::run::<
        T, crate::gemm::format::Fp8, { TILE.tokens as usize / 8 }, { TILE.tokens.div_ceil(16) as usize },
    >, {
        gemm_stream_fp8_8 for Sm90a = staged(8, 8);
        gemm_stream_fp8_16 for Sm90a = staged(16, 8);
    }

    /// NVFP4 weights and a few rows of A, as in decoding.
    tiled NVFP4(StreamingParams, StreamingTile) => crate::gemm::mainloop::streaming::staged::run::<
        T, crate::gemm::format::Nvfp4, { TILE.tokens as usize / 8 }, { TILE.tokens.div_ceil(16) as usize },
    >, {
        gemm_stream_nvfp4_8 for Sm90a = staged(8, 4);
        gemm_stream_nvfp4_16 for Sm90a = staged(16, 4);
    }

    /// MXFP4 weights and a few rows of A, as in decoding.
    tiled MXFP4(StreamingParams, StreamingTile) => crate::gemm::mainloop::streaming::staged::run::<
        T, crate::gemm::format::Mxfp4, { TILE.tokens as usize / 8 }, { TILE.tokens.div_ceil(16) as usize },
    >, {
        gemm_stream_mxfp4_8 for Sm90a = staged(8, 4);
        gemm_stream_mxfp4_16 for Sm90a = staged(16, 4);
    }

    /// INT4 weights and a few rows of A, as in decoding.
    tiled INT4(StreamingParams, StreamingTile) => crate::gemm::mainloop::streaming::staged::run::<
        T, crate::gemm::format::Int4, { TILE.tokens as usize / 8 }, { TILE.tokens.div_ceil(16) as usize },
    >, {
        gemm_stream_int4_8 for Sm90a = staged(8, 4);
        gemm_stream_int4_16 for Sm90a = staged(16, 4);
    }

    /// 16-bit weights, and an A that fits in shared memory.
    tiled DENSE_RESIDENT(StreamingParams, StreamingTile) => crate::gemm::mainloop::streaming::resident::run::<
        T, crate::gemm::format::Dense,
    >, {
        gemm_stream_resident for Sm90a = resident(16);
    }

    /// FP8 weights, and an A that fits in shared memory.
    tiled FP8_RESIDENT(StreamingParams, StreamingTile) => crate::gemm::mainloop::streaming::resident::run::<
        T, crate::gemm::format::Fp8,
    >, {
        gemm_stream_fp8_resident for Sm90a = resident(8);
    }

    /// NVFP4 weights, and an A that fits in shared memory.
    tiled NVFP4_RESIDENT(StreamingParams, StreamingTile) => crate::gemm::mainloop::streaming::resident::run::<
        T, crate::gemm::format::Nvfp4,
    >, {
        gemm_stream_nvfp4_resident for Sm90a = resident(4);
    }

    /// MXFP4 weights, and an A that fits in shared memory.
    tiled MXFP4_RESIDENT(StreamingParams, StreamingTile) => crate::gemm::mainloop::streaming::resident::run::<
        T, crate::gemm::format::Mxfp4,
    >, {
        gemm_stream_mxfp4_resident for Sm90a = resident(4);
    }

    /// INT4 weights, and an A that fits in shared memory.
    tiled INT4_RESIDENT(StreamingParams, StreamingTile) => crate::gemm::mainloop::streaming::resident::run::<
        T, crate::gemm::format::Int4,
    >, {
        gemm_stream_int4_resident for Sm90a = resident(4);
    }
}
