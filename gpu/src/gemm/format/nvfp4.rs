//! NVFP4: e2m1 values, with an e4m3 scale for each group of 16. It decodes exactly, and without tables.
//!
//! An e2m1 code whose bits are moved to the sign and the lowest exponent bits of a wider float has the right value
//! times a power of two, subnormals included. One packed multiplication by the group's scale then gives
//! `value * scale / DECODE_DIVISOR`, which both 16-bit types hold exactly.

use super::{Piece, Run, ScaleRow, StoredScales, WeightFormat, both, multiply, piece_of_nibbles};
use crate::abi::Dtype;
use crate::abi::gemm::ScaleCoding;
use crate::ptx::math::{blend, high_twice, low_twice};
use crate::tile::{Float16, e4m3};

pub struct Nvfp4;

impl WeightFormat for Nvfp4 {
    const BITS: u32 = 4;
    const SCALES_ARE_A_WORD: bool = true;

    /// One for each piece.
    type Scales = [u32; 4];

    #[inline(always)]
    fn read_scales(row: &impl ScaleRow, k: u32) -> StoredScales {
        [row.bytes::<4>(k), 0]
    }

    #[inline(always)]
    fn scales<T: Float16>([bytes, _]: StoredScales, _: &ScaleCoding) -> [u32; 4] {
        decode_scales(T::DTYPE, bytes)
    }

    #[inline(always)]
    fn decode<T: Float16>(run: &Run, scales: &[u32; 4], piece: u32) -> Piece {
        piece_of_nibbles(
            run,
            piece,
            #[inline(always)]
            |codes| decode_values(T::DTYPE, codes, scales[piece as usize]),
        )
    }
}

/// The four e4m3 scales of `bytes`, each in both halves of a pair, ready for [`decode_values`].
#[inline(always)]
pub fn decode_scales(dtype: Dtype, bytes: u32) -> [u32; 4] {
    // The codes' bits mean the value / 2^14 in f16, and / 2^126 in bf16. These factors leave `DECODE_DIVISOR` of that.
    let factor = both(match dtype {
        Dtype::F16 => 0x5800,
        Dtype::Bf16 => 0x7b00,
    });
    let [low, high] = e4m3::widen(dtype, bytes);
    let (low, high) = (multiply(dtype, low, factor), multiply(dtype, high, factor));
    [low_twice(low), high_twice(low), low_twice(high), high_twice(high)]
}

/// The eight values of `codes`, scaled. Pair `i` holds values `i` and `i + 4`.
#[inline(always)]
pub fn decode_values(dtype: Dtype, codes: u32, scale: u32) -> [u32; 4] {
    // Each blend sets the signs of four codes at the right distance from their magnitudes. A shift and a
    // mask then pick two.
    let ([a, b, c, d], mask) = match dtype {
        Dtype::F16 => {
            let (even, odd) =
                (blend(0x8080_8080, codes << 4, codes << 1), blend(0x8080_8080, codes, codes >> 3));
            ([even << 8, odd << 8, even, odd], both(0x8e00))
        }
        Dtype::Bf16 => {
            let (low, high) =
                (blend(both(0xfe00), codes << 8, codes << 2), blend(both(0xfe00), codes, codes >> 6));
            ([low << 4, low, high << 4, high], both(0x81c0))
        }
    };
    let scaled = |bits: u32| multiply(dtype, bits & mask, scale);
    [scaled(a), scaled(b), scaled(c), scaled(d)]
}
