//! A lane's share of the streaming kernel's operands.
//!
//! A K tile is `S` *steps* of 32 elements. In each, lane `t` of every four has elements `8 t..8 t + 8` of its rows: one
//! row of each slot for every fragment of weights, and one token of every group of 8.

use crate::abi::Dtype;
use crate::abi::gemm::{StreamingParams, StreamingTile};
use crate::ptx::math::{fma, fma_bf16x2};
use crate::ptx::warp::lane_id;
use crate::ptx::{cp_async, global};
use crate::tile::{Accumulator, Float16, LeftFragment, RightFragment, Vectors, Warp, unpack};

/// One K tile of a warp's weights. Lanes are interleaved, so their accesses have no bank conflicts.
pub type Stage = Vectors<256>;

/// Where in a stage this lane's vector for `step`, `fragment` and `slot` lies.
#[inline(always)]
fn vector_index<const F: usize>(step: usize, fragment: usize, slot: usize) -> u32 {
    32 * ((step * F + fragment) * 2 + slot) as u32 + lane_id()
}

/// A lane's place along K, as it walks its warp's K tiles.
struct Walk {
    /// Elements that are left from this lane's first of the next K tile on. Past the end, none is loaded.
    left: i32,
    stride: u32,
}

impl Walk {
    /// The walk that starts with the K tile at `k`, and the byte of a row at which it starts for this lane.
    #[inline(always)]
    fn new(p: &StreamingParams, k: u32, stride: u32) -> (Self, u64) {
        let first = k + lane_id() % 4 * 8;
        (Self { left: p.k.wrapping_sub(first) as i32, stride }, 2 * first as u64)
    }

    #[inline(always)]
    fn has_step(&self, step: usize) -> bool {
        self.left > 32 * step as i32
    }

    /// Moves on to the next K tile, and returns by how many bytes.
    #[inline(always)]
    fn advance(&mut self) -> u64 {
        self.left -= self.stride as i32;
        2 * self.stride as u64
    }
}

/// Loads a lane's weights, a K tile at a time. Rows past the last repeat it, and their results are not stored.
pub struct WeightLoader<const F: usize, const S: usize> {
    /// For each slot: this lane's place in its first row, and the bytes between rows.
    addresses: [u64; 2],
    row_strides: [u32; 2],
    rows: [[u32; 2]; F],
    walk: Walk,
}

impl<const F: usize, const S: usize> WeightLoader<F, S> {
    /// # Safety
    /// Launched as planned, and the weights may be read. The result is given only free stages of the warp's ring.
    #[inline(always)]
    pub unsafe fn new(p: &StreamingParams, first_column: u32, k: u32, k_stride: u32) -> Self {
        let ((walk, byte), mut rows) = (Walk::new(p, k, k_stride), [[0; 2]; F]);
        for fragment in 0..F {
            let row = p.row_of(first_column + 8 * fragment as u32 + lane_id() / 4);
            for slot in 0..2 {
                rows[fragment][slot] = row.min(p.weights[slot].rows - 1);
            }
        }
        let [first, second] = [p.weights[0].matrix, p.weights[1].matrix];
        let row_strides = [first.row_stride as u32, second.row_stride as u32];
        Self { addresses: [first.address + byte, second.address + byte], row_strides, rows, walk }
    }

    #[inline(always)]
    pub fn load_next(&mut self, stage: Stage) {
        for fragment in 0..F {
            for slot in 0..2 {
                let row =
                    global::indexed(self.addresses[slot], self.rows[fragment][slot], self.row_strides[slot]);
                for step in 0..S {
                    let to = stage.vector_address(vector_index::<F>(step, fragment, slot));
                    let from = row + 64 * step as u64;
                    // SAFETY: a step that exists is 16 aligned bytes of the row, and the place is this lane's and free.
                    unsafe { cp_async::copy_or_zero(to, from, self.walk.has_step(step)) };
                }
            }
        }
        let bytes = self.walk.advance();
        self.addresses = [self.addresses[0] + bytes, self.addresses[1] + bytes];
    }
}

/// A lane's tokens for one K tile, and the norm's weights for the same elements.
#[derive(Clone, Copy)]
pub struct Tokens<const G: usize, const S: usize> {
    values: [[[u32; 4]; G]; S],
    norm_weights: [[u32; 4]; S],
}

/// Loads a lane's tokens, a K tile at a time. Those that do not exist are zero.
pub struct TokenLoader<const G: usize, const S: usize> {
    first_row: u64,
    row_stride: u32,
    /// Tokens that exist from this lane's first on.
    tokens_left: i32,
    norm_weights: u64,
    normalizes: bool,
    walk: Walk,
}

impl<const G: usize, const S: usize> TokenLoader<G, S> {
    /// # Safety
    /// Launched as planned, and earlier launches have ended.
    #[inline(always)]
    pub unsafe fn new<T: Float16>(shape: StreamingTile, p: &StreamingParams, k: u32, k_stride: u32) -> Self {
        let ((walk, byte), token) = (Walk::new(p, k, k_stride), lane_id() / 4);
        Self {
            first_row: p.a.row(0, token) + byte,
            row_stride: p.a.row_stride as u32,
            tokens_left: p.m as i32 - token as i32,
            norm_weights: p.norm.weights + byte,
            normalizes: shape.folds_norm(T::DTYPE) && p.norm.weights != 0,
            walk,
        }
    }

    /// Whether the kernel applies an RMSNorm.
    #[inline(always)]
    pub fn normalizes(&self) -> bool {
        self.normalizes
    }

    #[inline(always)]
    pub fn load_next(&mut self) -> Tokens<G, S> {
        let mut tokens = Tokens { values: [[[0; 4]; G]; S], norm_weights: [[0; 4]; S] };
        for step in 0..S {
            let (byte, exists) = (64 * step as u64, self.walk.has_step(step));
            // SAFETY: a step that exists is 16 aligned bytes of the norm's weights, and of each token that exists.
            unsafe {
                for group in 0..G {
                    let row = global::indexed(self.first_row, 8 * group as u32, self.row_stride);
                    tokens.values[step][group] =
                        global::ld_v4_or_zero(row + byte, exists & (self.tokens_left > 8 * group as i32));
                }
                tokens.norm_weights[step] =
                    global::ld_v4_or_zero(self.norm_weights + byte, exists & self.normalizes);
            }
        }
        let bytes = self.walk.advance();
        (self.first_row, self.norm_weights) =
            (self.first_row + bytes, global::base(self.norm_weights + bytes));
        tokens
    }
}

impl<const G: usize, const S: usize> Tokens<G, S> {
    /// Adds the squares of the bf16 values to this lane's sum for each of its tokens.
    #[inline(always)]
    pub fn add_squares_to(&self, sums: &mut [f32; G]) {
        for group in 0..G {
            let mut chains = [sums[group], 0.0];
            for step in 0..S {
                for pair in 0..4 {
                    let [low, high] = unpack(Dtype::Bf16, self.values[step][group][pair]);
                    chains = [fma(low, low, chains[0]), fma(high, high, chains[1])];
                }
            }
            sums[group] = chains[0] + chains[1];
        }
    }

    /// Multiplies each bf16 value by its norm weight, plus one if asked, with a single rounding.
    #[inline(always)]
    pub fn apply_norm_weights(&mut self, adds_one: bool) {
        let kept = if adds_one { u32::MAX } else { 0 };
        for step in 0..S {
            for group in 0..G {
                for pair in 0..4 {
                    let value = &mut self.values[step][group][pair];
                    *value = fma_bf16x2(*value, self.norm_weights[step][pair], *value & kept);
                }
            }
        }
    }

    /// `accumulators += weights tokensᵀ`. Slot 0 is a fragment's upper 8 rows, and slot 1 its lower.
    #[inline(always)]
    pub fn multiply_into<T: Float16, const F: usize, const W: usize>(
        &self,
        warp: Warp,
        weights: Stage,
        accumulators: &mut [Accumulator<W>; F],
    ) {
        for step in 0..S {
            for fragment in 0..F {
                // SAFETY: a stage has that many vectors.
                let [upper, lower] =
                    [0, 1].map(|slot| unsafe { weights.read(vector_index::<F>(step, fragment, slot)) });
                for half in 0..2 {
                    let pairs = |vector: [u32; 4]| [vector[2 * half], vector[2 * half + 1]];
                    let left = LeftFragment::<T>::from_rows(pairs(upper), pairs(lower));
                    for group in 0..G {
                        let right = RightFragment::from_pairs(pairs(self.values[step][group]));
                        warp.mma_group(&mut accumulators[fragment], group, left, right);
                    }
                }
            }
        }
    }
}
