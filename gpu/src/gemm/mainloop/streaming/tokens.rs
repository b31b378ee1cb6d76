//! A lane's share of the tokens in registers, and the arithmetic of a folded RMSNorm.

use core::marker::PhantomData;

use crate::abi::Dtype;
use crate::abi::gemm::FoldedNorm;
use crate::gemm::format::{Piece, WeightFormat, interleave};
use crate::ptx::math::{fma, fma_bf16x2, rsqrt};
use crate::tile::{Accumulator, Float16, LeftFragment, RightFragment, Warp, unpack};

/// A lane holds at most this many pieces of its tokens at a time.
pub const PIECES_AT_ONCE: usize = 2;

/// Eight elements of 16 bits, in pairs.
type Chunk = [u32; 4];

/// A lane's token of each of `G` groups of 8, for a few pieces of a run.
pub struct Tokens<F, const G: usize>([[Chunk; 2 * PIECES_AT_ONCE]; G], PhantomData<F>);

impl<F: WeightFormat, const G: usize> Tokens<F, G> {
    /// How many pieces it holds.
    const PIECES: usize = if F::PIECES == 1 { 1 } else { PIECES_AT_ONCE };

    /// The pieces from `first_piece` on, where `chunk(group, index)` reads a chunk of the run.
    #[inline(always)]
    pub fn read(first_piece: u32, chunk: impl Fn(usize, u32) -> Chunk) -> Self {
        let mut rows = [[[0; 4]; 2 * PIECES_AT_ONCE]; G];
        for group in 0..G {
            for index in 0..2 * Self::PIECES {
                rows[group][index] = chunk(group, 2 * first_piece + index as u32);
            }
        }
        Self(rows, PhantomData)
    }

    /// Adds the squares of the bf16 values to this lane's sum for each of its tokens, in the `groups` whose bits are set.
    #[inline(always)]
    pub fn add_squares_to(&self, sums: &mut [f32; G], groups: u32) {
        for group in 0..G {
            if groups >> group & 1 != 0 {
                for index in 0..2 * Self::PIECES {
                    sums[group] = add_squares(sums[group], self.0[group][index]);
                }
            }
        }
    }

    #[inline(always)]
    pub fn apply_norm_weights(&mut self, Tokens([weights], _): Tokens<F, 1>, adds_one: bool) {
        // One branch for all the chunks.
        if adds_one {
            self.map(|chunk, index| with_norm_weights(chunk, weights[index], true));
        } else {
            self.map(|chunk, index| with_norm_weights(chunk, weights[index], false));
        }
    }

    /// Pairs the elements as published 4-bit weights decode.
    #[inline(always)]
    pub fn interleave(&mut self) {
        self.map(|chunk, _| interleave(chunk));
    }

    /// `product += weights tokensᵀ`, where `weights(slot, piece)` decodes a piece.
    #[inline(always)]
    pub fn multiply<T: Float16, const W: usize>(
        &self,
        warp: Warp,
        product: &mut Accumulator<W>,
        weights: impl Fn(usize, u32) -> Piece,
    ) {
        for piece in 0..Self::PIECES {
            let (upper, lower) = (weights(0, piece as u32), weights(1, piece as u32));
            for k in 0..4 {
                let pairs = |piece: &Piece| [piece[2 * k], piece[2 * k + 1]];
                let left = LeftFragment::<T>::from_rows(pairs(&upper), pairs(&lower));
                for group in 0..G {
                    let chunk = &self.0[group][2 * piece + k / 2];
                    let right = RightFragment::from_pairs([chunk[k % 2 * 2], chunk[k % 2 * 2 + 1]]);
                    warp.mma_group(product, group, left, right);
                }
            }
        }
    }

    #[inline(always)]
    fn map(&mut self, function: impl Fn(Chunk, usize) -> Chunk) {
        for group in 0..G {
            for index in 0..2 * Self::PIECES {
                self.0[group][index] = function(self.0[group][index], index);
            }
        }
    }
}

/// `sum` plus the squares of a chunk of bf16 values.
#[inline(always)]
pub fn add_squares(sum: f32, chunk: Chunk) -> f32 {
    let mut chains = [sum, 0.0];
    for pair in 0..4 {
        let [low, high] = unpack(Dtype::Bf16, chunk[pair]);
        chains = [fma(low, low, chains[0]), fma(high, high, chains[1])];
    }
    chains[0] + chains[1]
}

/// Each bf16 value times its norm weight, plus one if asked, with a single rounding.
#[inline(always)]
pub fn with_norm_weights(chunk: Chunk, weights: Chunk, adds_one: bool) -> Chunk {
    let pair = |i: usize| fma_bf16x2(chunk[i], weights[i], if adds_one { chunk[i] } else { 0 });
    [pair(0), pair(1), pair(2), pair(3)]
}

/// One over a token's RMS.
#[inline(always)]
pub fn norm_factor(sum_of_squares: f32, norm: &FoldedNorm) -> f32 {
    rsqrt(fma(sum_of_squares, norm.inverse_k, norm.eps))
}
