//! A stage of the streaming kernel, and a lane's share of it.
//!
//! A stage holds a TMA box of each slot of weights, of the tokens, of the norm's weights, and of each slot's scales. All
//! but the scales are one segment or panel after another, each with a swizzled row of 128 bytes for each of its rows.
//!
//! A lane takes its run of each of its rows of weights, and the same elements of its tokens.

use core::marker::PhantomData;

use crate::abi::gemm::{ScaleCoding, StreamingLayout, StreamingParams};
use crate::abi::swizzle::{self, PANEL_COLUMNS, PANEL_ROW_BYTES};
use crate::abi::{Dtype, FloatType};
use crate::gemm::format::{
    GlobalScaleRow, Piece, Run, SharedScaleRow, WeightFormat, decode_rare, interleave, is_rare, promote,
};
use crate::ptx::math::{fma, fma_bf16x2};
use crate::ptx::shared;
use crate::ptx::warp::lane_id;
use crate::tile::{Accumulator, Float16, LeftFragment, RightFragment, SharedMemory, Warp, unpack};

/// A lane holds at most this many pieces of its tokens at a time.
pub const PIECES_AT_ONCE: usize = 2;

/// How many it holds for weights of a format.
const fn held<F: WeightFormat>() -> usize {
    if F::PIECES == 1 { 1 } else { PIECES_AT_ONCE }
}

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

    /// This lane's reader of one fragment of weights and one segment. Tokens past the last repeat it.
    ///
    /// # Safety
    /// Both are within the layout. The result is given only stages that are full, and not yet released.
    #[inline(always)]
    pub unsafe fn reader<F: WeightFormat, const G: usize>(self, fragment: u32, segment: u32) -> Reader<F, G> {
        let (layout, row, k) =
            (self.layout, 8 * fragment + lane_id() / 4, (4 * segment + lane_id() % 4) * F::RUN);
        let (panel, chunk) = (k / PANEL_COLUMNS, k % PANEL_COLUMNS / 8);
        let mut tokens = [0; G];
        for group in 0..G {
            let token = (8 * group as u32 + lane_id() / 4).min(layout.tokens - 1);
            tokens[group] = swizzle::offset(PANEL_ROW_BYTES, panel * layout.token_rows + token, chunk);
        }
        Reader {
            row,
            k,
            weights: swizzle::offset(PANEL_ROW_BYTES, segment * layout.columns() + row, lane_id() % 4 * 2),
            tokens,
            norm_weights: swizzle::offset(PANEL_ROW_BYTES, panel, chunk),
            format: PhantomData,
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

    #[inline(always)]
    pub fn scales(self, slot: u32) -> u32 {
        self.norm_weights() + self.layout.norm_bytes() + slot * self.layout.scale_bytes()
    }
}

/// A lane's elements of one row of A, or of the norm's weights.
type Row = [Piece; PIECES_AT_ONCE];

/// Where a lane's rows lie in each box.
pub struct Reader<F, const G: usize> {
    /// Its row of weights in the tile, and the first element of its run in a stage.
    row: u32,
    k: u32,
    weights: u32,
    tokens: [u32; G],
    norm_weights: u32,
    format: PhantomData<F>,
}

/// The scales of a lane's rows of one tile.
pub struct ScaleRows<'a> {
    /// Both slots have the same.
    coding: &'a ScaleCoding,
    /// Where each row lies in its box, if the scales change along K.
    offsets: [u32; 2],
    /// Each row's one scale, if they do not.
    constants: [f32; 2],
}

/// A lane's run of each slot.
pub struct Weights<F: WeightFormat> {
    runs: [Run; 2],
    scales: [F::Scales; 2],
    is_rare: bool,
}

/// A lane's token of each group of 8.
pub struct Tokens<F, const G: usize>([Row; G], PhantomData<F>);

impl<F: WeightFormat, const G: usize> Reader<F, G> {
    /// # Safety
    /// Launched as planned, earlier launches have ended, and a tile starts at `first_row`.
    #[inline(always)]
    pub unsafe fn scale_rows<'a>(&self, p: &'a StreamingParams, first_row: u32) -> ScaleRows<'a> {
        let mut rows = ScaleRows { coding: &p.slots[0].coding, offsets: [0; 2], constants: [1.0; 2] };
        for i in 0..2 {
            let (slot, row) = (&p.slots[i], first_row + self.row);
            rows.offsets[i] =
                (slot.scale_index(row) - slot.scale_index(first_row)) * p.layout.scale_row_bytes;
            if F::SCALES_PRODUCT && p.layout.scale_rows == 0 {
                let address = slot.scale_row(0, row.min(slot.rows - 1));
                // SAFETY: it is a row of the weights, which has one scale.
                rows.constants[i] = unsafe { GlobalScaleRow::new(address, rows.coding, 1, true) }.value(0);
            }
        }
        rows
    }

    /// The stage's scales start `skipped` bytes into the rows of their boxes.
    #[inline(always)]
    pub fn weights<T: Float16>(
        &self,
        warp: Warp,
        stage: Stage,
        rows: &ScaleRows<'_>,
        skipped: u32,
    ) -> Weights<F> {
        let scales = #[inline(always)]
        |slot: u32| {
            if F::SCALES_PRODUCT && stage.layout.scale_rows == 0 {
                return F::scales::<T>(
                    [1f32.to_bits(), 0],
                    &ScaleCoding { float: FloatType::F32.into(), ..*rows.coding },
                );
            }
            // SAFETY: the box has this lane's row, and the scales of the whole stage, which is full.
            let row = unsafe {
                SharedScaleRow::new(stage.scales(slot) + rows.offsets[slot as usize] + skipped, rows.coding)
            };
            F::scales::<T>(F::read_scales(&row, self.k), rows.coding)
        };
        let run = |slot: u32| Self::piece(stage.weights(slot) + self.weights, 0);
        let (runs, scales) = ([run(0), run(1)], [scales(0), scales(1)]);
        let is_rare = is_rare::<T, F>(warp, &scales);
        Weights { runs, scales, is_rare }
    }

    #[inline(always)]
    pub fn tokens(&self, stage: Stage, first_piece: u32) -> Tokens<F, G> {
        let mut rows = [[[0; 8]; PIECES_AT_ONCE]; G];
        for group in 0..G {
            rows[group] = Self::row(stage.tokens() + self.tokens[group], first_piece);
        }
        Tokens(rows, PhantomData)
    }

    /// Only if the layout has a norm.
    #[inline(always)]
    pub fn norm_weights(&self, stage: Stage, first_piece: u32) -> Row {
        Self::row(stage.norm_weights() + self.norm_weights, first_piece)
    }

    #[inline(always)]
    fn row(address: u32, first_piece: u32) -> Row {
        let mut row = [[0; 8]; PIECES_AT_ONCE];
        for piece in 0..const { held::<F>() } {
            row[piece] = Self::piece(address, first_piece + piece as u32);
        }
        row
    }

    /// 32 bytes of the run whose first chunk lies at `address`. The swizzle keeps a run's chunks together.
    #[inline(always)]
    fn piece(address: u32, piece: u32) -> [u32; 8] {
        // SAFETY: the run is in the box, and the stage is full.
        let chunk = |chunk: u32| unsafe { shared::ld_v4(address ^ (16 * chunk)) };
        let ([a, b, c, d], [e, f, g, h]) = (chunk(2 * piece), chunk(2 * piece + 1));
        [a, b, c, d, e, f, g, h]
    }
}

impl ScaleRows<'_> {
    /// Applies the scales that do not change along K.
    #[inline(always)]
    pub fn finish<F: WeightFormat, const W: usize>(&self, accumulator: &mut Accumulator<W>) {
        if F::SCALES_PRODUCT {
            accumulator.scale_rows(self.constants);
        }
    }
}

impl<F: WeightFormat, const G: usize> Tokens<F, G> {
    /// Adds the squares of the bf16 values to this lane's sum for each of its tokens, in the `groups` whose bits are set.
    #[inline(always)]
    pub fn add_squares_to(&self, sums: &mut [f32; G], groups: u32) {
        for group in 0..G {
            if groups >> group & 1 != 0 {
                let mut chains = [sums[group], 0.0];
                for pair in 0..8 * const { held::<F>() } {
                    let [low, high] = unpack(Dtype::Bf16, self.0[group][pair / 8][pair % 8]);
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
            self.map(|value, piece, pair| fma_bf16x2(value, weights[piece][pair], value));
        } else {
            self.map(|value, piece, pair| fma_bf16x2(value, weights[piece][pair], 0));
        }
    }

    /// Pairs the elements as published 4-bit weights decode.
    #[inline(always)]
    pub fn interleave(&mut self) {
        for group in 0..G {
            for piece in 0..const { held::<F>() } {
                let [a, b, c, d, e, f, g, h] = self.0[group][piece];
                let ([a, b, c, d], [e, f, g, h]) = (interleave([a, b, c, d]), interleave([e, f, g, h]));
                self.0[group][piece] = [a, b, c, d, e, f, g, h];
            }
        }
    }

    /// `product += weights tokensᵀ`, where `weights(slot, piece)` decodes a piece.
    #[inline(always)]
    fn multiply<T: Float16, const W: usize>(
        &self,
        warp: Warp,
        product: &mut Accumulator<W>,
        weights: impl Fn(usize, u32) -> Piece,
    ) {
        for piece in 0..const { held::<F>() } {
            let (upper, lower) = (weights(0, piece as u32), weights(1, piece as u32));
            for k in 0..4 {
                let pairs = |piece: &Piece| [piece[2 * k], piece[2 * k + 1]];
                let left = LeftFragment::<T>::from_rows(pairs(&upper), pairs(&lower));
                for group in 0..G {
                    warp.mma_group(
                        product,
                        group,
                        left,
                        RightFragment::from_pairs(pairs(&self.0[group][piece])),
                    );
                }
            }
        }
    }

    #[inline(always)]
    fn map(&mut self, function: impl Fn(u32, usize, usize) -> u32) {
        for group in 0..G {
            for piece in 0..const { held::<F>() } {
                for pair in 0..8 {
                    self.0[group][piece][pair] = function(self.0[group][piece][pair], piece, pair);
                }
            }
        }
    }
}

impl<F: WeightFormat> Weights<F> {
    /// `accumulator += weights tokensᵀ`, for the pieces that `tokens` holds. Slot 0 is the accumulator's upper 8 rows, and
    /// slot 1 its lower.
    #[inline(always)]
    pub fn multiply<T: Float16, const G: usize, const W: usize>(
        &self,
        warp: Warp,
        first_piece: u32,
        tokens: &Tokens<F, G>,
        accumulator: &mut Accumulator<W>,
    ) {
        let mut product = if F::SCALES_PRODUCT { Accumulator::ZERO } else { *accumulator };
        if self.is_rare {
            core::hint::cold_path();
            tokens.multiply::<T, W>(
                warp,
                &mut product,
                #[inline(always)]
                |slot, piece| decode_rare::<T, F>(&self.runs[slot], &self.scales[slot], first_piece + piece),
            );
        } else {
            tokens.multiply::<T, W>(
                warp,
                &mut product,
                #[inline(always)]
                |slot, piece| {
                    F::decode_common::<T>(&self.runs[slot], &self.scales[slot], first_piece + piece)
                },
            );
        }
        if F::SCALES_PRODUCT {
            promote(accumulator, &product, [F::factor(&self.scales[0]), F::factor(&self.scales[1])]);
        } else {
            *accumulator = product;
        }
    }
}
