//! FP8: e4m3 codes, with a scale for the tensor, for each row, or for each 128 along K.
//!
//! Codes are widened exactly, by moving their bits to the sign and the lowest exponent bits of a wider float. Their scale
//! is applied to a segment's product, in f32.

use super::{Piece, Run, ScaleRow, StoredScales, WeightFormat, both, multiply};
use crate::abi::Dtype;
use crate::abi::gemm::ScaleCoding;
use crate::ptx::math::prmt;
use crate::tile::{Float16, float};

pub struct Fp8;

impl WeightFormat for Fp8 {
    const BITS: u32 = 8;
    const SCALES_PRODUCT: bool = true;

    type Scales = f32;

    #[inline(always)]
    fn read_scales(row: &impl ScaleRow, k: u32) -> StoredScales {
        [row.number(k), 0]
    }

    #[inline(always)]
    fn scales<T: Float16>([stored, _]: StoredScales, coding: &ScaleCoding) -> f32 {
        let scale = float::to_f32(stored, coding.float.get());
        match T::DTYPE {
            Dtype::F16 => 256.0 * scale,
            Dtype::Bf16 => scale,
        }
    }

    #[inline(always)]
    fn decode<T: Float16>(run: &Run, _: &f32, piece: u32) -> Piece {
        let mut pairs = [0; 8];
        for word in 0..4 {
            [pairs[2 * word], pairs[2 * word + 1]] = widen(T::DTYPE, run[4 * piece as usize + word]);
        }
        if piece == Self::PIECES - 1 {
            pairs[7] |= nan_if_any(run);
        }
        pairs
    }

    #[inline(always)]
    fn factor(scale: &f32) -> f32 {
        *scale
    }
}

/// The four codes of `word`, in order. In f16 they come out 256 times too small. NaN reads as 480: looking for it
/// once in a run costs much less than keeping it in each pair, as `tile::e4m3` does.
#[inline(always)]
fn widen(dtype: Dtype, word: u32) -> [u32; 2] {
    let pair = |selector: u32| {
        // Each selector extends two bytes by their signs.
        let extended = prmt(word, 0, selector);
        match dtype {
            Dtype::F16 => (extended << 7) & both(0xbf80),
            // The bits mean the value / 2^120.
            Dtype::Bf16 => multiply(dtype, (extended << 4) & both(0x87f0), both(0x7b80)),
        }
    };
    [pair(0x9180), pair(0xb3a2)]
}

/// The bits of a 16-bit NaN if any code of `run` is NaN, and else zero. One NaN spoils a whole sum, so it may stand in
/// for any element of the row.
#[inline(always)]
fn nan_if_any(run: &Run) -> u32 {
    // Adding 1 to a byte flips its sign only if its other bits are all set.
    let flipped = (0..8).fold(0, |flipped, i| flipped | (run[i].wrapping_add(0x0101_0101) ^ run[i]));
    if flipped & 0x8080_8080 != 0 { 0x7fff } else { 0 }
}
