//! MXFP4: e2m1 values, with a power of two for each group of 32.
//!
//! The values decode as NVFP4's do. No one 16-bit factor can both undo that decoding and reach every scale, so in
//! general there are two multiplications. The first is exact, and the second
//! rounds only what A's type cannot hold.

use super::nvfp4::decode_values;
use super::{Piece, Run, ScaleRow, StoredScales, WeightFormat, both, multiply, piece_of_nibbles};
use crate::abi::Dtype;
use crate::abi::gemm::ScaleCoding;
use crate::ptx::math::{fma, low_twice};
use crate::tile::compiler::as_written;
use crate::tile::{Float16, pack};

pub struct Mxfp4;

impl WeightFormat for Mxfp4 {
    const BITS: u32 = 4;

    const HAS_COMMON_CASE: bool = true;

    /// The exponent byte of each of the run's two groups.
    type Scales = [u32; 2];

    #[inline(always)]
    fn read_scales(row: &impl ScaleRow, k: u32) -> StoredScales {
        [row.bytes::<2>(k), 0]
    }

    #[inline(always)]
    fn scales<T: Float16>([bytes, _]: StoredScales, _: &ScaleCoding) -> Self::Scales {
        [as_written(bytes & 0xff), as_written(bytes >> 8 & 0xff)]
    }

    #[inline(always)]
    fn decode<T: Float16>(run: &Run, scales: &Self::Scales, piece: u32) -> Piece {
        let [first, second] = factors(T::DTYPE, scales[piece as usize / 2]);
        piece_of_nibbles(
            run,
            piece,
            #[inline(always)]
            |codes| {
                let [a, b, c, d] = decode_values(T::DTYPE, codes, first);
                let scaled = |pair: u32| multiply(T::DTYPE, pair, second);
                [scaled(a), scaled(b), scaled(c), scaled(d)]
            },
        )
    }

    /// One normal factor does for scales up to 2.
    #[inline(always)]
    fn are_common<T: Float16>(&[first, second]: &Self::Scales) -> bool {
        first.max(second) <= 128 && (T::DTYPE == Dtype::Bf16 || first.min(second) > 98)
    }

    #[inline(always)]
    fn decode_common<T: Float16>(run: &Run, scales: &Self::Scales, piece: u32) -> Piece {
        let byte = scales[piece as usize / 2];
        let factor = low_twice(match T::DTYPE {
            Dtype::F16 => (byte - 98) << 10,
            Dtype::Bf16 => (byte + 126) << 7,
        });
        piece_of_nibbles(
            run,
            piece,
            #[inline(always)]
            |codes| decode_values(T::DTYPE, codes, factor),
        )
    }
}

/// The two factors for the scale `2^(byte - 127)`, each in both halves of a pair.
#[inline(always)]
fn factors(dtype: Dtype, byte: u32) -> [u32; 2] {
    // The byte 0 is subnormal in f32. The byte 255 reads as infinity, and 0 * inf is the NaN that it means.
    let power = f32::from_bits((byte << 23).max(1 << 22));
    let scale = fma(power, 0.0, power);
    let (first, second) = match dtype {
        // The codes' bits mean the value / 2^126.
        Dtype::Bf16 => (0x7e80, scale),
        // They mean the value / 2^14. The first factor is 2^10 or 2^15, which keeps the second within f16's range.
        Dtype::F16 if byte < 127 => (0x6400, 16.0 * scale),
        Dtype::F16 => (0x7800, 0.5 * scale),
    };
    [both(first), pack(dtype, second, second)]
}
