//! Which keys a query sees. Causal masks, sliding windows, chunks and splits all come down to a range of keys.

use crate::abi::Divisor;

/// A side of the window that hides nothing.
pub const UNBOUNDED: u32 = i32::MAX as u32;

/// The chunk size that stands for no chunks. It is above every length.
pub const NO_CHUNKS: u32 = 1 << 31;

/// The keys of one sequence from `start` up to, but not including, `end`.
#[derive(Clone, Copy, Debug)]
pub struct KeyRange {
    pub start: u32,
    pub end: u32,
}

impl KeyRange {
    /// The number of keys. `end` must not be before `start`.
    #[inline(always)]
    pub const fn count(self) -> u32 {
        self.end - self.start
    }

    /// Share `index` of the range, when it is cut into shares of `length` keys. Later shares may be empty.
    #[inline(always)]
    pub fn share(self, index: u32, length: u32) -> Self {
        let edge = |index: u32| (self.start + index * length).min(self.end);
        Self { start: edge(index), end: edge(index + 1) }
    }
}

params! {
    /// Query `i` sees the keys from `c - left` to `c + right`, where `c = i + k_len - q_len`, as far as they lie in
    /// the same chunk as `c`.
    pub struct Window {
        pub left: u32,
        pub right: u32,
        /// The keys in a chunk, or [`NO_CHUNKS`].
        pub chunk: Divisor,
        pub padding: u32,
    }
}

impl PartialEq for Window {
    fn eq(&self, other: &Self) -> bool {
        (self.left, self.right, self.chunk.get()) == (other.left, other.right, other.chunk.get())
    }
}

impl Window {
    /// Each side is at most [`UNBOUNDED`], and the chunk at most [`NO_CHUNKS`].
    pub const fn new(left: u32, right: u32, chunk: u32) -> Self {
        Self { left, right, chunk: Divisor::new(chunk), padding: 0 }
    }

    /// The keys that query `token` sees. The end may be before the start. A token past the last query sees what the
    /// last one does.
    #[inline(always)]
    pub fn keys(self, token: u32, q_len: u32, k_len: u32) -> KeyRange {
        // Counting from the end keeps every term below 2^32.
        let later_queries = q_len.saturating_sub(token + 1);
        let start = k_len.saturating_sub(later_queries + 1 + self.left);
        let end = k_len.saturating_sub(later_queries.saturating_sub(self.right));
        // `NO_CHUNKS` acts as one chunk that holds every key, so it needs no branch. It differs only for a query whose
        // place is before the first key: with real chunks, that query sees nothing.
        let (chunk, is_before_keys) = (self.chunk.get(), later_queries >= k_len);
        let chunk_start = self.chunk.quotient(k_len.saturating_sub(later_queries + 1)) * chunk;
        let chunk_end = if is_before_keys & (chunk != NO_CHUNKS) { 0 } else { chunk_start + chunk };
        KeyRange { start: start.max(chunk_start), end: end.min(chunk_end) }
    }

    /// The most keys that `tokens` successive queries see between them.
    #[inline(always)]
    pub const fn span(self, tokens: u32, k_len: u32) -> u32 {
        let span = (self.left + self.right).saturating_add(tokens);
        if span < k_len { span } else { k_len }
    }
}

#[cfg(test)]
mod tests {
    use super::{KeyRange, NO_CHUNKS, UNBOUNDED, Window};

    #[test]
    fn the_last_query_of_the_longest_sequence_sees_its_whole_chunk() {
        let longest = i32::MAX as u32;
        for (chunk, first) in [(NO_CHUNKS, 0), (longest, 0), (longest - 1, longest - 1), (1 << 30, 1 << 30)] {
            let KeyRange { start, end } = Window::new(UNBOUNDED, UNBOUNDED, chunk).keys(0, 1, longest);
            assert_eq!((start, end), (first, longest), "{chunk}");
        }
    }

    #[test]
    fn window_ranges_follow_the_definition() {
        let sides = [0, 1, 2, 5, UNBOUNDED];
        let windows = sides.into_iter().flat_map(|left| sides.map(|right| (left, right)));
        for ((left, right), chunk) in windows.flat_map(|sides| [1, 3, NO_CHUNKS].map(|chunk| (sides, chunk)))
        {
            for (q_len, k_len) in (1..8).flat_map(|q| (0..8).map(move |k| (q, k))) {
                for (token, key) in (0..q_len).flat_map(|i| (0..9).map(move |j| (i, j))) {
                    let place = i64::from(token) + i64::from(k_len) - i64::from(q_len);
                    let in_window = (-i64::from(left)..=i64::from(right)).contains(&(i64::from(key) - place));
                    let in_chunk =
                        chunk == NO_CHUNKS || place.div_euclid(chunk.into()) == i64::from(key / chunk);
                    let visible = key < k_len && in_window && in_chunk;
                    let KeyRange { start, end } = Window::new(left, right, chunk).keys(token, q_len, k_len);
                    assert_eq!((start..end).contains(&key), visible);
                }
            }
        }
    }
}
