//! INT4: `(code - zero point) * scale`, with a 16-bit scale for each group of at least 32.
//!
//! A code in the lowest mantissa bits of a float whose last place is 1 reads as that float plus the code. Subtracting the
//! zero point in the same form is exact, so the multiplication by the scale is the only rounding.

use super::{
    Piece, Run, ScaleRow, StoredScales, WeightFormat, both, multiply, multiply_add, piece_of_nibbles,
};
use crate::abi::Dtype;
use crate::abi::gemm::ScaleCoding;
use crate::ptx::math::{blend, low_twice};
use crate::tile::compiler::{as_written, select};
use crate::tile::{Float16, pack, unpack};

pub struct Int4;

/// The scales of a run's two halves.
#[derive(Clone, Copy)]
pub struct Scales {
    /// Each has its zero point in the upper 16 bits. A scale that is stored in 16 bits has the zero point 8.
    words: [u32; 2],
    /// Whether they are of the 16-bit type that A is not.
    are_foreign: bool,
}

#[inline(always)]
const fn other(dtype: Dtype) -> Dtype {
    match dtype {
        Dtype::F16 => Dtype::Bf16,
        Dtype::Bf16 => Dtype::F16,
    }
}

/// The least float whose last place is 1, and 1 itself.
#[inline(always)]
const fn constants(dtype: Dtype) -> (u32, u32) {
    match dtype {
        Dtype::F16 => (0x6400, 0x3c00),
        Dtype::Bf16 => (0x4300, 0x3f80),
    }
}

impl WeightFormat for Int4 {
    const BITS: u32 = 4;
    const HAS_COMMON_CASE: bool = true;

    type Scales = Scales;

    #[inline(always)]
    fn read_scales(row: &impl ScaleRow, k: u32) -> StoredScales {
        [row.number(k), row.number(k + 32)]
    }

    #[inline(always)]
    fn scales<T: Float16>(stored: StoredScales, coding: &ScaleCoding) -> Scales {
        let are_foreign = coding.float.get().narrow() == Some(other(T::DTYPE));
        let implied = if coding.is_wide() { 0 } else { 8 << 16 };
        Scales { words: [as_written(stored[0] | implied), as_written(stored[1] | implied)], are_foreign }
    }

    #[inline(always)]
    fn decode<T: Float16>(run: &Run, scales: &Scales, piece: u32) -> Piece {
        let (bits, (base, one)) = (scales.words[piece as usize / 2], constants(T::DTYPE));
        let converted = pack(T::DTYPE, unpack(other(T::DTYPE), bits)[0], 0.0);
        let scale = low_twice(select(scales.are_foreign, converted, bits));
        let negated_zero_point = low_twice(0x8000 + base + (bits >> 16));
        let pair = |codes: u32| {
            let biased = blend(both(0xf), codes, both(base));
            multiply(T::DTYPE, multiply_add(T::DTYPE, biased, both(one), negated_zero_point), scale)
        };
        piece_of_nibbles(
            run,
            piece,
            #[inline(always)]
            |codes| [pair(codes), pair(codes >> 4), pair(codes >> 8), pair(codes >> 12)],
        )
    }

    /// Zero points of 8, and scales of A's type below 1/2.
    #[inline(always)]
    fn are_common<T: Float16>(scales: &Scales) -> bool {
        let half = if T::DTYPE == Dtype::F16 { 0x3800 } else { 0x3f00 };
        let is_common = |i: usize| (scales.words[i] ^ 8 << 16) & !0x8000 < half;
        !scales.are_foreign & is_common(0) & is_common(1)
    }

    /// A code that ends at the lowest exponent bit reads as a tiny multiple of itself. One multiply-add then makes
    /// `code * scale - 8 * scale`, both of whose terms are exact.
    #[inline(always)]
    fn decode_common<T: Float16>(run: &Run, scales: &Scales, piece: u32) -> Piece {
        // The code's lowest bit, -8, and two powers of two whose product undoes the tiny factor.
        let (bit, minus_eight, powers) = match T::DTYPE {
            Dtype::F16 => (7, 0xc800, [0x7800, 0x4400]),
            Dtype::Bf16 => (4, 0xc100, [0x7f00, 0x4080]),
        };
        let times = |value: u32, constant: u32| multiply(T::DTYPE, value, both(constant));
        let scale = low_twice(scales.words[piece as usize / 2]);
        let (factor, offset) = (times(times(scale, powers[0]), powers[1]), times(scale, minus_eight));
        let pair = |codes: u32, nibble: u32| {
            let placed =
                if 4 * nibble < bit { codes << (bit - 4 * nibble) } else { codes >> (4 * nibble - bit) };
            multiply_add(T::DTYPE, placed & both(0xf << bit), factor, offset)
        };
        piece_of_nibbles(
            run,
            piece,
            #[inline(always)]
            |codes| [pair(codes, 0), pair(codes, 1), pair(codes, 2), pair(codes, 3)],
        )
    }
}
