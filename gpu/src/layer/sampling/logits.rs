//! A row of logits, cut into tiles, and the integer keys by which logits are ordered.

use core::array::from_fn;

use super::{exchange, join, split};
use crate::abi::layer::CHUNK;
use crate::abi::layer::sampling::{Params, RUN};
use crate::layer::row::{Chunk, Row};
use crate::ptx::math;
use crate::ptx::warp::lane_id;
use crate::tile::Warp;

const SIGN: u32 = 1 << 31;

/// An integer that is ordered as the logit is, which must not be NaN. Both zeros have the same key.
#[inline(always)]
pub fn key(logit: f32) -> u32 {
    let bits = (logit + 0.0).to_bits();
    if bits & SIGN == 0 { bits | SIGN } else { !bits }
}

/// The logit that has this [`key`].
#[inline(always)]
pub fn logit_of(key: u32) -> f32 {
    f32::from_bits(if key & SIGN == 0 { !key } else { key & !SIGN })
}

/// The largest of some logits, and the lowest token that has it. It is their key above the complement of the token, so
/// the better of two is the larger integer.
#[derive(Clone, Copy)]
pub struct Maximum(u64);

impl Maximum {
    /// Below that of any logits.
    pub const NONE: Self = Self(0);

    #[inline(always)]
    pub fn new(logit: f32, token: u32) -> Self {
        Self::from_words([!token, key(logit)])
    }

    #[inline(always)]
    pub fn from_words(words: [u32; 2]) -> Self {
        Self(join(words))
    }

    #[inline(always)]
    pub fn to_words(self) -> [u32; 2] {
        split(self.0)
    }

    #[inline(always)]
    pub fn token(self) -> u32 {
        !self.to_words()[0]
    }

    #[inline(always)]
    pub fn key(self) -> u32 {
        self.to_words()[1]
    }

    #[inline(always)]
    pub fn logit(self) -> f32 {
        logit_of(self.key())
    }

    /// The best of all lanes'.
    #[inline(always)]
    pub fn over(mut self, warp: Warp) -> Self {
        for step in 0..5 {
            self.0 = self.0.max(exchange(self.0, |word| warp.shuffle_xor(word, 1 << step)));
        }
        self
    }
}

/// One row, which a warp reads a tile at a time.
#[derive(Clone, Copy)]
pub struct Logits {
    row: Row,
    tile_len: u32,
}

impl Logits {
    /// # Safety
    /// `row` is below the batch size, and the launch ahead has ended.
    #[inline(always)]
    pub unsafe fn of_row(p: &Params, row: u32) -> Self {
        // SAFETY: the caller's promise, and no thread writes logits.
        let row = unsafe { Row::new(p.logits.row(0, row), p.vocabulary, p.float.get()) };
        Self { row, tile_len: p.runs_per_tile * RUN }
    }

    #[inline(always)]
    pub fn first_token(self, tile: u32) -> u32 {
        tile * self.tile_len
    }

    /// Gives `visit` this lane's chunk of each run of the tile, in order, with its first token. A NaN, and whatever lies
    /// beyond the vocabulary, is -inf. All lanes make the same number of visits.
    #[inline(always)]
    pub fn for_each_chunk(self, tile: u32, mut visit: impl FnMut(u32, Chunk)) {
        self.for_each_raw_chunk(tile, |first, chunk| {
            visit(first, from_fn(|i| math::max(chunk[i], f32::NEG_INFINITY)));
        });
    }

    /// As [`Self::for_each_chunk`], but a NaN stays NaN.
    #[inline(always)]
    pub fn for_each_raw_chunk(self, tile: u32, mut visit: impl FnMut(u32, Chunk)) {
        let (mut run, end) = (self.first_token(tile), self.first_token(tile + 1).min(self.row.len()));
        while run < end {
            let first = run + lane_id() * CHUNK;
            visit(first, self.row.load(first, f32::NEG_INFINITY));
            run += RUN;
        }
    }
}
