//! A stage of the streaming kernel, and a lane's share of it.
//!
//! A stage holds four TMA boxes: each slot of weights, the tokens, and the norm's weights. A box is one panel after
//! another, each with a swizzled row of 128 bytes for each of its rows.
//!
//! A sum over K may take any order that both operands share. So nothing is transposed on the way to the tensor cores:
//! lane `t` of each four simply takes bytes `32 t..32 t + 32` of its rows from both.

use crate::abi::Dtype;
use crate::abi::gemm::StreamingLayout;
use crate::abi::swizzle::{self, PANEL_ROW_BYTES};
use crate::ptx::math::{fma, fma_bf16x2};
use crate::ptx::shared;
use crate::ptx::warp::lane_id;
use crate::tile::{Accumulator, Float16, LeftFragment, RightFragment, SharedMemory, Warp, unpack};

/// The stages, one after another.
#[derive(Clone, Copy)]
pub struct Stages {
    layout: StreamingLayout,
    address: u32,
}

#[derive(Clone, Copy)]
pub struct Stage {
    layout: StreamingLayout,
    address: u32,
}

impl Stages {
    #[inline(always)]
    pub fn new(layout: StreamingLayout, memory: &mut SharedMemory) -> Self {
        Self { layout, address: memory.bytes(layout.stages * layout.stage_bytes(), 1024) }
    }

    #[inline(always)]
    pub fn get(self, index: u32) -> Stage {
        Stage { layout: self.layout, address: self.address + index * self.layout.stage_bytes() }
    }

    /// This lane's reader of one fragment of weights and one panel. Tokens past the last repeat it.
    ///
    /// # Safety
    /// Both are within the layout. The result is given only stages that are full, and not yet released.
    #[inline(always)]
    pub unsafe fn reader<const G: usize>(self, fragment: u32, panel: u32) -> Reader<G> {
        let layout = self.layout;
        let offset = |row: u32| swizzle::offset(PANEL_ROW_BYTES, row, lane_id() % 4 * 2);
        let mut tokens = [0; G];
        for group in 0..G {
            tokens[group] =
                offset(panel * layout.tokens + (8 * group as u32 + lane_id() / 4).min(layout.tokens - 1));
        }
        Reader {
            weights: offset(panel * layout.columns() + 8 * fragment + lane_id() / 4),
            tokens,
            norm_weights: offset(panel),
        }
    }
}

/// Each gives the address of a box.
impl Stage {
    #[inline(always)]
    pub fn weights(self, slot: u32) -> u32 {
        self.address + slot * self.layout.slot_bytes()
    }

    #[inline(always)]
    pub fn tokens(self) -> u32 {
        self.weights(2)
    }

    #[inline(always)]
    pub fn norm_weights(self) -> u32 {
        self.tokens() + self.layout.token_bytes()
    }
}

/// A lane's 16 elements of one row, in pairs.
type Row = [u32; 8];

/// Where a lane's rows lie in each box.
pub struct Reader<const G: usize> {
    weights: u32,
    tokens: [u32; G],
    norm_weights: u32,
}

/// A lane's row of each slot.
pub struct Weights([Row; 2]);

/// A lane's token of each group of 8.
pub struct Tokens<const G: usize>([Row; G]);

impl<const G: usize> Reader<G> {
    #[inline(always)]
    pub fn weights(&self, stage: Stage) -> Weights {
        Weights([Self::row(stage.weights(0), self.weights), Self::row(stage.weights(1), self.weights)])
    }

    #[inline(always)]
    pub fn tokens(&self, stage: Stage) -> Tokens<G> {
        let mut rows = [[0; 8]; G];
        for group in 0..G {
            rows[group] = Self::row(stage.tokens(), self.tokens[group]);
        }
        Tokens(rows)
    }

    /// Only if the layout has a norm.
    #[inline(always)]
    pub fn norm_weights(&self, stage: Stage) -> Row {
        Self::row(stage.norm_weights(), self.norm_weights)
    }

    /// The swizzle keeps an even chunk and the next one together, in either order.
    #[inline(always)]
    fn row(of_box: u32, offset: u32) -> Row {
        // SAFETY: the row is in the box, and the stage is full.
        let ([a, b, c, d], [e, f, g, h]) =
            unsafe { (shared::ld_v4(of_box + offset), shared::ld_v4(of_box + (offset ^ 16))) };
        [a, b, c, d, e, f, g, h]
    }
}

impl<const G: usize> Tokens<G> {
    /// Adds the squares of the bf16 values to this lane's sum for each of its tokens, in the `groups` whose bits are set.
    #[inline(always)]
    pub fn add_squares_to(&self, sums: &mut [f32; G], groups: u32) {
        for group in 0..G {
            if groups >> group & 1 != 0 {
                let mut chains = [sums[group], 0.0];
                for pair in 0..8 {
                    let [low, high] = unpack(Dtype::Bf16, self.0[group][pair]);
                    chains = [fma(low, low, chains[0]), fma(high, high, chains[1])];
                }
                sums[group] = chains[0] + chains[1];
            }
        }
    }

    /// Multiplies each bf16 value by its norm weight, plus one if asked, with a single rounding.
    #[inline(always)]
    pub fn apply_norm_weights(&mut self, weights: Row, adds_one: bool) {
        if adds_one {
            self.map(|value, pair| fma_bf16x2(value, weights[pair], value));
        } else {
            self.map(|value, pair| fma_bf16x2(value, weights[pair], 0));
        }
    }

    #[inline(always)]
    fn map(&mut self, function: impl Fn(u32, usize) -> u32) {
        for group in 0..G {
            for pair in 0..8 {
                self.0[group][pair] = function(self.0[group][pair], pair);
            }
        }
    }
}

impl Weights {
    /// `accumulator += weights tokensᵀ`. Slot 0 is the accumulator's upper 8 rows, and slot 1 its lower.
    #[inline(always)]
    pub fn multiply<T: Float16, const G: usize, const W: usize>(
        &self,
        warp: Warp,
        tokens: &Tokens<G>,
        accumulator: &mut Accumulator<W>,
    ) {
        for k in 0..4 {
            let pairs = |row: &Row| [row[2 * k], row[2 * k + 1]];
            let left = LeftFragment::<T>::from_rows(pairs(&self.0[0]), pairs(&self.0[1]));
            for group in 0..G {
                warp.mma_group(accumulator, group, left, RightFragment::from_pairs(pairs(&tokens.0[group])));
            }
        }
    }
}
