//! The table of the streaming kernels.

use super::*;

kernels! {
    /// 16-bit weights and a few rows of A, as in decoding.
    tiled STREAMING(StreamingParams, StreamingTile) => crate::gemm::mainloop::streaming::run::<
        T, { TILE.tokens as usize / 8 }, { TILE.tokens.div_ceil(16) as usize },
    >, {
        gemm_stream_8 for Sm90a = StreamingTile { tokens: 8 };
        gemm_stream_16 for Sm90a = StreamingTile { tokens: 16 };
        gemm_stream_32 for Sm90a = StreamingTile { tokens: 32 };
    }
}
