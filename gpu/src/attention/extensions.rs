//! What the extended kernels add to the mask: two-way spans, tree masks, ALiBi, and the scale of an FP8 cache's keys.
//!
//! Spans only widen a query's range of keys, since each holds the query's own place. A tree is a word of bits for each
//! row. A lane keeps all of this for its two rows in registers, so the main loop reads no memory for it.

use super::mask::{TileMask, columns_in};
use super::task::Task;
use crate::abi::attention::{Common, Extensions, KeyRange};
use crate::ptx::warp::lane_id;
use crate::ptx::{global, math};
use crate::tile::compiler::rolled;
use crate::tile::{Accumulator, Warp, e4m3, lane_column, lane_row};

/// A value for each of a lane's two rows. LLVM does not always inline `array::from_fn`.
macro_rules! each_row {
    (|$r:ident| $value:expr) => {{
        let of_row = #[inline(always)]
        |$r: usize| $value;
        [of_row(0), of_row(1)]
    }};
}

/// A task, with the extensions that apply to it.
#[derive(Clone, Copy)]
pub struct ExtendedTask<'a> {
    p: &'a Common,
    extensions: &'a Extensions,
    task: &'a Task,
}

impl<'a> ExtendedTask<'a> {
    /// # Safety
    /// Launched as planned, and the task is one of the schedule's. The extensions' tensors may be read when a method
    /// that needs them is called.
    #[inline(always)]
    pub unsafe fn new(p: &'a Common, extensions: &'a Extensions, task: &'a Task) -> Self {
        Self { p, extensions, task }
    }

    /// Where a query stands among the keys. A token past the last query stands where that one does.
    #[inline(always)]
    fn place(self, token: u32) -> i32 {
        let item = &self.task.item;
        item.k_len as i32 - 1 - item.q_len.saturating_sub(token + 1) as i32
    }

    /// The keys that a query sees, unless the tree hides them. It reads only the spans.
    #[inline(always)]
    pub fn keys(self, token: u32) -> KeyRange {
        let (item, place) = (&self.task.item, self.place(token));
        let mut keys = self.p.window.keys(token, item.q_len, item.k_len);
        for span in rolled(0..self.extensions.span_count) {
            let address = self.extensions.spans.row(item.batch, span);
            // SAFETY: each sequence has that many spans.
            let (start, end) =
                unsafe { ((global::ld_u32(address) as i32).max(0), global::ld_u32(address + 4) as i32) };
            if (start..end).contains(&place) {
                keys = KeyRange {
                    start: keys.start.min(start as u32),
                    end: keys.end.max(item.k_len.min(end as u32)),
                };
            }
        }
        keys
    }

    /// The first and the last token of the query tile, which has `rows` rows.
    #[inline(always)]
    fn tokens(self, rows: u32) -> [u32; 2] {
        let first_row = self.task.item.tile * rows;
        [self.p.schedule.packing.quotient(first_row), self.p.schedule.packing.quotient(first_row + rows - 1)]
    }

    /// As [`Task::split_keys`]. It reads only the spans.
    #[inline(always)]
    pub fn split_keys(self, rows: u32, granule: u32, align: impl Fn(u32) -> u32) -> KeyRange {
        let [first, last] = self.tokens(rows);
        let start = align(self.keys(first).start);
        self.task.split_of(KeyRange { start, end: self.keys(last).end.max(start) }, granule)
    }

    /// A bit for each of the tree's keys that a query sees, by all masks together.
    #[inline(always)]
    fn tree_row(self, token: u32, exists: bool) -> u64 {
        /// The bytes that a lane loads at once.
        const BYTES: u32 = 16;
        let (item, mut bits) = (&self.task.item, 0);
        let (row, columns) =
            (self.extensions.tree.row(item.batch, token), if exists { item.q_len } else { 0 });
        for group in rolled(0..item.q_len.div_ceil(BYTES)) {
            let (first, mut word) = (BYTES * group, 0);
            for i in 0..BYTES {
                // SAFETY: the mask has a row and a column for each query within the bound.
                let byte = unsafe {
                    global::ld_u8_or(global::base(row + first as u64) + i as u64, first + i < columns, 0)
                };
                word |= ((byte != 0) as u32) << i;
            }
            bits |= (word as u64) << first;
        }
        let keys = self.keys(token);
        let before = |key: u32| !u64::MAX.unbounded_shl((key as i32 - self.place(0)).max(0) as u32);
        bits & before(keys.end) & !before(keys.start)
    }

    /// The tree's keys that each of `tokens` does not see, and those that no query of the tile sees. The tile has `rows`
    /// rows, and `tokens` lie in it.
    #[inline(always)]
    fn tree(self, warp: Warp, rows: u32, tokens: [u32; 2]) -> ([HiddenKeys; 2], HiddenKeys) {
        let ([first, last], mut own, mut any) = (self.tokens(rows), [0; 2], 0);
        let count = self.task.item.q_len.min(last + 1).saturating_sub(first);
        // Each lane reads one query's row.
        for round in rolled(0..count.div_ceil(32)) {
            let index = 32 * round + lane_id();
            let bits = self.tree_row(first + index, index < count);
            any |= bits;
            for r in 0..2 {
                let index = tokens[r] - first;
                let theirs = by_words(bits, |word| warp.shuffle(word, index % 32));
                own[r] = if index / 32 == round { theirs } else { own[r] };
            }
        }
        for step in 0..5 {
            any |= by_words(any, |word| warp.shuffle_xor(word, 1 << step));
        }
        let hidden = |seen: u64| HiddenKeys { first: self.place(0), bits: !seen };
        ([hidden(own[0]), hidden(own[1])], hidden(any))
    }

    /// The scale of the task's head of V, in an FP8 cache.
    #[inline(always)]
    pub fn v_scale(self) -> f32 {
        // SAFETY: the rows of an extended kernel's tile share one key head, which is the task's.
        unsafe { e4m3::head_scale(&self.extensions.v_scales, self.task.head) }
    }

    /// The mask of a warp's 16 rows from `first_row` on, in a tile of `rows` rows. With it come the keys that only the
    /// tree hides from the whole tile, which must load as zeros.
    #[inline(always)]
    pub fn mask(self, warp: Warp, rows: u32, first_row: u32) -> (ExtendedMask, HiddenKeys) {
        let (extensions, item) = (self.extensions, &self.task.item);
        let own = each_row!(|r| self.task.token_and_head(self.p, first_row + lane_row() + 8 * r as u32));
        let has_tree = extensions.tree.address != 0;
        let (tree, unseen) = if has_tree {
            self.tree(warp, rows, [own[0].0, own[1].0])
        } else {
            ([HiddenKeys::NONE; 2], HiddenKeys::NONE)
        };
        let keys = each_row!(|r| {
            let keys = self.keys(own[r].0);
            KeyRange { end: keys.end.min(self.task.keys.end), ..keys }
        });
        let before_tree = if has_tree { item.k_len.saturating_sub(item.q_len) } else { item.k_len };
        let mask = ExtendedMask {
            seen_by_both: KeyRange { start: keys[1].start, end: keys[0].end.min(before_tree) },
            keys,
            tree,
            places: each_row!(|r| self.place(own[r].0)),
            // SAFETY: every row's head exists, and has a slope if there are any.
            slopes: each_row!(|r| unsafe {
                f32::from_bits(global::ld_u32_or(
                    extensions.slopes + 4 * own[r].1 as u64,
                    extensions.slopes != 0,
                    0,
                ))
            }),
            // SAFETY: as in `v_scale`.
            factors: [unsafe { e4m3::head_scale(&extensions.k_scales, self.task.head) }; 2],
        };
        (mask, unseen)
    }
}

#[inline(always)]
fn by_words(bits: u64, shuffle: impl Fn(u32) -> u32) -> u64 {
    shuffle(bits as u32) as u64 | (shuffle((bits >> 32) as u32) as u64) << 32
}

/// Some of the 64 keys from `first` on, which may be negative.
#[derive(Clone, Copy)]
pub struct HiddenKeys {
    first: i32,
    bits: u64,
}

impl HiddenKeys {
    pub const NONE: Self = Self { first: 0, bits: 0 };

    #[inline(always)]
    pub fn contains(self, key: u32) -> bool {
        self.bits.unbounded_shr(key.wrapping_sub(self.first as u32)) & 1 != 0
    }

    /// A bit for each of a lane's columns that is among them, in a tile of `16 * N` keys. Its first is `lane_key`.
    #[inline(always)]
    fn columns<const N: usize>(self, lane_key: u32) -> u32 {
        let distance = lane_key.wrapping_sub(self.first as u32) as i32;
        let bits = if distance >= 0 {
            self.bits.unbounded_shr(distance as u32)
        } else {
            self.bits.unbounded_shl(distance.unsigned_abs())
        };
        // Only the `mma.sync` kernel takes trees, and its warps have at most 64 keys.
        assert!(N <= 4 || self.bits == 0);
        let mut columns = 0;
        for group in 0..(2 * N).min(8) {
            columns |= ((bits >> (8 * group)) as u32 & 3) << (2 * group);
        }
        columns
    }
}

/// The mask of a lane's two rows, over a whole task.
#[derive(Clone, Copy)]
pub struct ExtendedMask {
    /// Most key tiles lie within these, and need no masking.
    seen_by_both: KeyRange,
    keys: [KeyRange; 2],
    tree: [HiddenKeys; 2],
    places: [i32; 2],
    slopes: [f32; 2],
    /// Of the dot products with an FP8 cache.
    factors: [f32; 2],
}

impl ExtendedMask {
    /// Multiplies each row's dot products with an FP8 cache by one more factor.
    #[inline(always)]
    pub fn scale_rows(&mut self, factors: [f32; 2]) {
        self.factors = [self.factors[0] * factors[0], self.factors[1] * factors[1]];
    }

    /// Turns the dot products with the `16 * N` keys from `first_key` on into scores, and hides those that it must.
    #[inline(always)]
    pub fn apply<const N: usize>(
        &self,
        p: &Common,
        extensions: &Extensions,
        first_key: u32,
        scores: &mut Accumulator<N>,
    ) {
        if extensions.is_fp8 != 0 {
            scores.scale_rows(self.factors);
        }
        let lane_key = first_key + lane_column();
        let mut mask = TileMask::ALL;
        if (first_key < self.seen_by_both.start) | (first_key + 16 * N as u32 > self.seen_by_both.end) {
            mask = TileMask::showing(each_row!(|r| {
                columns_in(self.keys[r], lane_key) & !self.tree[r].columns::<N>(lane_key)
            }));
        }
        mask.apply(&p.scoring, scores);
        if extensions.slopes != 0 {
            // Scores are yet to be multiplied by the scale.
            let slopes = each_row!(|r| -self.slopes[r] * math::rcp(p.scoring.scale));
            let distances = each_row!(|r| self.places[r].wrapping_sub(lane_key as i32) as f32);
            scores.for_each(|r, column, score| {
                *score = math::fma(slopes[r], (distances[r] - column as f32).abs(), *score)
            });
        }
    }
}
