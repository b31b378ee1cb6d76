//! The masks that a sequence has on the device, and the keys that they leave unseen.

use std::ops::Range;

use super::AttentionCase;
use crate::Random;

/// One sequence's tree mask and spans.
pub(super) struct Masks {
    /// A square of the case's [`AttentionCase::tree_size`], or empty.
    pub tree: Vec<u8>,
    pub spans: Vec<[i32; 2]>,
}

impl Masks {
    /// Some spans are empty, overlap, or leave the sequence. Some columns of the tree are hidden from every query.
    pub fn draw(case: &AttentionCase, (sq, sk): (usize, usize), random: &mut Random) -> Self {
        let span = |_| {
            let start = sk as i32 - random.range(0..=sq + 40) as i32;
            let end = start + random.size(sq + 60) as i32;
            random.pick(&[[start, end], [start, end], [start, end], [start / 3, end], [end, start], [-1, -1]])
        };
        let spans = (0..case.spans).map(span).collect();
        let size = case.tree_size();
        let mut tree = vec![u8::MAX; size * size];
        for column in 0..sq.min(size) {
            let bytes: &[u8] = if random.one_in(5) { &[0] } else { &[0, 0, 1, 1, 128] };
            (0..sq).for_each(|row| tree[row * size + column] = random.pick(bytes));
        }
        Self { tree, spans }
    }

    /// The keys that query `token` sees, unless the tree hides them.
    fn range(&self, case: &AttentionCase, (sq, sk): (usize, usize), token: usize) -> Range<usize> {
        let place = token as i128 + sk as i128 - sq as i128;
        let right = if case.causal { Some(0) } else { case.window.1 };
        let mut start = case.window.0.map_or(0, |left| place - left as i128);
        let mut end = right.map_or(i128::MAX, |right| place + right as i128 + 1);
        if let Some(chunk) = case.chunk.map(|chunk| chunk as i128) {
            let first = place - place.rem_euclid(chunk);
            (start, end) = (start.max(first), end.min(first + chunk));
        }
        for [from, to] in self.spans.iter().map(|span| span.map(i128::from)) {
            if (from.max(0)..to).contains(&place) {
                (start, end) = (start.min(from), end.max(to));
            }
        }
        start.clamp(0, sk as i128) as usize..end.clamp(0, sk as i128) as usize
    }

    /// The keys whose pages must exist: all from the start of the first query's range.
    pub fn reach(&self, case: &AttentionCase, lengths: (usize, usize)) -> Range<usize> {
        if lengths.0 == 0 { 0..0 } else { self.range(case, lengths, 0).start..lengths.1 }
    }

    /// Whether any query sees `key`, which is within [`Self::reach`].
    pub fn shows(&self, case: &AttentionCase, (sq, sk): (usize, usize), key: usize) -> bool {
        let Some(column) = (key + sq).checked_sub(sk).filter(|_| case.tree) else { return true };
        let allows = |token: usize| self.tree[token * case.tree_size() + column] != 0;
        (0..sq).any(|token| allows(token) && self.range(case, (sq, sk), token).contains(&key))
    }
}
