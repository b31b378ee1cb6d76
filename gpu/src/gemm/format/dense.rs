//! 16-bit weights, which need no decoding.

use super::{Piece, Run, ScaleRow, StoredScales, WeightFormat};
use crate::abi::gemm::ScaleCoding;
use crate::tile::Float16;

pub struct Dense;

impl WeightFormat for Dense {
    const BITS: u32 = 16;

    type Scales = ();

    #[inline(always)]
    fn read_scales(_: &impl ScaleRow, _: u32) -> StoredScales {
        [0; 2]
    }

    #[inline(always)]
    fn scales<T: Float16>(_: StoredScales, _: &ScaleCoding) {}

    #[inline(always)]
    fn decode<T: Float16>(run: &Run, _: &(), _: u32) -> Piece {
        *run
    }
}
