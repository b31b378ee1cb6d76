//! Weight formats. Each is one file, which says what scales a lane needs and how it decodes its codes.
//!
//! The dequantising and the streaming main loops both cut a row of weights into *segments* of 128 bytes. Each of a row's
//! four lanes takes a *run* of 32 bytes from each segment, and decodes it in *pieces* of 16 elements. A sum over K may
//! take any order that both operands share, so nothing is transposed on the way to the tensor cores.

mod dense;
mod fp8;
mod int4;
mod mxfp4;
pub mod nvfp4;
mod scales;

pub use dense::Dense;
pub use fp8::Fp8;
pub use int4::Int4;
pub use mxfp4::Mxfp4;
pub use nvfp4::Nvfp4;
pub use scales::{GlobalScaleRow, ScaleRow, SharedScaleRow};

use crate::abi::Dtype;
use crate::abi::gemm::ScaleCoding;
use crate::ptx::math::{fma, fma_bf16x2, fma_f16x2, prmt};
use crate::tile::compiler::as_written;
use crate::tile::{Accumulator, Float16, Warp};

/// A lane's 32 bytes of a segment.
pub type Run = [u32; 8];
/// 16 elements of 16 bits, in pairs.
pub type Piece = [u32; 8];
/// A run's scales, as memory holds them.
pub type StoredScales = [u32; 2];

/// The way from a checkpoint's bytes to the left operand of an MMA.
pub trait WeightFormat {
    /// The size of a code.
    const BITS: u32;
    /// The elements in a run.
    const RUN: u32 = 256 / Self::BITS;
    /// The pieces in a run. A segment spans as many panels of A.
    const PIECES: u32 = Self::RUN / 16;
    /// Whether the main loop multiplies each segment's product by [`Self::factor`], in f32.
    const SCALES_PRODUCT: bool = false;
    /// Whether a run's scales are one word in memory, which is also how [`Self::read_scales`] gives them.
    const SCALES_ARE_A_WORD: bool = false;

    /// A run's scales, ready for use.
    type Scales: Copy;

    /// Reads the scales of the run that starts at element `k`.
    fn read_scales(row: &impl ScaleRow, k: u32) -> StoredScales;

    /// The dequantising main loop may load the next scales right after this, into the same registers. So the result must hold
    /// no copy of `stored`, nor anything that LLVM could compute from it later: ptxas would then wait for the new loads.
    fn scales<T: Float16>(stored: StoredScales, coding: &ScaleCoding) -> Self::Scales;

    /// Decodes piece `piece`, which is a constant. It reads no later piece's codes.
    ///
    /// A word of 4-bit codes gives pairs of its nibbles `i` and `i + 4`. In repacked weights those are neighbours along K.
    /// In published ones they are not, and A is [interleaved](interleave) to match.
    fn decode<T: Float16>(run: &Run, scales: &Self::Scales, piece: u32) -> Piece;

    /// Whether the format has a [`Self::decode_common`].
    const HAS_COMMON_CASE: bool = false;

    /// Whether these scales are within the range that real checkpoints keep to.
    #[inline(always)]
    fn are_common<T: Float16>(_: &Self::Scales) -> bool {
        false
    }

    /// [`Self::decode`] for scales that [are common](Self::are_common): the same values, in fewer instructions.
    #[inline(always)]
    fn decode_common<T: Float16>(run: &Run, scales: &Self::Scales, piece: u32) -> Piece {
        Self::decode::<T>(run, scales, piece)
    }

    #[inline(always)]
    fn factor(_: &Self::Scales) -> f32 {
        1.0
    }
}

/// Whether some lane of the warp, in either slot, needs [`WeightFormat::decode`] in place of the common case.
#[inline(always)]
pub fn is_rare<T: Float16, F: WeightFormat>(warp: Warp, [first, second]: &[F::Scales; 2]) -> bool {
    F::HAS_COMMON_CASE && warp.any(!(F::are_common::<T>(first) & F::are_common::<T>(second)))
}

/// [`WeightFormat::decode`], for the branch in which [`is_rare`] holds.
#[inline(always)]
pub fn decode_rare<T: Float16, F: WeightFormat>(run: &Run, scales: &F::Scales, piece: u32) -> Piece {
    // The two ways to decode start alike. LLVM would do that ahead of the branch, and run out of registers.
    F::decode::<T>(&run.map(as_written), scales, piece)
}

/// Adds a segment's product to `total`, with each slot's [`WeightFormat::factor`].
#[inline(always)]
pub fn promote<const N: usize>(total: &mut Accumulator<N>, product: &Accumulator<N>, factors: [f32; 2]) {
    total.for_each(|slot, token, total| {
        *total = fma(product.pair(slot, token as usize / 8)[token as usize % 2], factors[slot], *total);
    });
}

/// Turns eight elements in their order into pairs of elements `i` and `i + 4`.
#[inline(always)]
pub fn interleave([a, b, c, d]: [u32; 4]) -> [u32; 4] {
    [prmt(a, c, 0x5410), prmt(a, c, 0x7632), prmt(b, d, 0x5410), prmt(b, d, 0x7632)]
}

/// The inverse of [`interleave`].
#[inline(always)]
pub fn deinterleave([a, b, c, d]: [u32; 4]) -> [u32; 4] {
    [prmt(a, b, 0x5410), prmt(c, d, 0x5410), prmt(a, b, 0x7632), prmt(c, d, 0x7632)]
}

/// A piece of a run of 4-bit codes, from `decode` of each of its two words.
#[inline(always)]
fn piece_of_nibbles(run: &Run, piece: u32, decode: impl Fn(u32) -> [u32; 4]) -> Piece {
    let ([a, b, c, d], [e, f, g, h]) = (decode(run[2 * piece as usize]), decode(run[2 * piece as usize + 1]));
    [a, b, c, d, e, f, g, h]
}

/// A constant for both halves of a pair.
#[inline(always)]
const fn both(half: u32) -> u32 {
    half * 0x0001_0001
}

#[inline(always)]
fn multiply_add(dtype: Dtype, a: u32, b: u32, c: u32) -> u32 {
    match dtype {
        Dtype::F16 => fma_f16x2(a, b, c),
        Dtype::Bf16 => fma_bf16x2(a, b, c),
    }
}

/// Ampere has no packed multiplication of bf16. Adding -0 changes nothing.
#[inline(always)]
fn multiply(dtype: Dtype, a: u32, b: u32) -> u32 {
    multiply_add(dtype, a, b, both(0x8000))
}
