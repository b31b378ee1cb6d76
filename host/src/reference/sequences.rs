//! Where each sequence's queries and keys lie, for dense, ragged and paged batches.
//!
//! A shape can be huge while its tensor is empty, and a short page table can name billions of keys. So nothing here
//! lists sequences or keys: time and memory follow the lengths of the index slices alone.

use std::ops::Range;

use super::{Attention, Invalid, ranges, require, require_len};

/// How the two leading axes of a tensor are divided among the sequences. Tokens are counted through both axes.
enum Tokens {
    Dense { sequences: usize, length: usize },
    Ragged(Vec<Range<usize>>),
}

impl Tokens {
    fn new(
        name: &str,
        offsets: Option<&[i32]>,
        [sequences, length, ..]: [usize; 4],
    ) -> Result<Self, Invalid> {
        match offsets {
            Some(offsets) => ranges(name, offsets, sequences * length).map(Self::Ragged),
            None => Ok(Self::Dense { sequences, length }),
        }
    }

    fn sequences(&self) -> usize {
        match self {
            Self::Dense { sequences, .. } => *sequences,
            Self::Ragged(ranges) => ranges.len(),
        }
    }

    fn longest(&self) -> usize {
        match self {
            Self::Dense { sequences, length } => length * sequences.min(&1),
            Self::Ragged(ranges) => ranges.iter().map(Range::len).max().unwrap_or(0),
        }
    }

    fn of(&self, sequence: usize) -> Range<usize> {
        match self {
            Self::Dense { length, .. } => sequence * length..(sequence + 1) * length,
            Self::Ragged(ranges) => ranges[sequence].clone(),
        }
    }
}

enum Keys<'a> {
    Contiguous(Tokens),
    /// `rooms` comes from cumulative lengths.
    Paged {
        table: &'a [i32],
        width: usize,
        page_size: usize,
        rooms: Option<Vec<Range<usize>>>,
    },
}

/// The sequences of a problem whose indices have been checked.
pub(super) struct Batch<'a> {
    problem: &'a Attention<'a>,
    queries: Tokens,
    keys: Keys<'a>,
    /// The rows and the columns of each sequence's tree mask.
    tree_size: usize,
}

impl<'a> Batch<'a> {
    /// Checks every offset and length, and the page id of every key that a query sees.
    pub fn new(problem: &'a Attention<'a>) -> Result<Self, Invalid> {
        let queries = Tokens::new("q_offsets", problem.q_offsets, problem.q_shape)?;
        let sequences = queries.sequences();
        if let Some(lens) = problem.kv_lens {
            require_len("kv_lens", lens.len(), &[sequences])?;
        }
        let per_sequence = |len: usize| len.checked_div(sequences).unwrap_or(0);
        let spans = problem.two_way_spans.map_or(0, |spans| spans.len());
        require_len("two_way_spans", spans, &[sequences, per_sequence(spans) / 2, 2])?;
        let tree_size = problem.tree_mask.map_or(0, |mask| per_sequence(mask.len()).isqrt());
        if let Some(mask) = problem.tree_mask {
            require_len("tree_mask", mask.len(), &[sequences, tree_size, tree_size])?;
            let longest = queries.longest();
            require!(
                longest <= tree_size,
                "a sequence has {longest} queries, but the tree mask has {tree_size} rows"
            );
        }
        let keys = if let Some(table) = problem.page_table {
            let width = per_sequence(table.len());
            require_len("page_table", table.len(), &[sequences, width])?;
            let rooms = problem.kv_offsets.map(|offsets| {
                require_len("kv_offsets", offsets.len(), &[sequences + 1])?;
                ranges("kv_offsets", offsets, i32::MAX as usize)
            });
            Keys::Paged { table, width, page_size: problem.kv_shape[1], rooms: rooms.transpose()? }
        } else {
            let slots = Tokens::new("kv_offsets", problem.kv_offsets, problem.kv_shape)?;
            let found = slots.sequences();
            require!(found == sequences, "q has {sequences} sequences, but k and v have {found}");
            Keys::Contiguous(slots)
        };
        let batch = Self { problem, queries, keys, tree_size };
        batch.check_lengths()?;
        batch.check_page_ids()?;
        Ok(batch)
    }

    fn check_lengths(&self) -> Result<(), Invalid> {
        for (sequence, &length) in self.problem.kv_lens.unwrap_or_default().iter().enumerate() {
            let capacity = self.capacity(sequence);
            require!(
                length >= 0 && length as usize <= capacity,
                "kv_lens[{sequence}] is {length}, but a length must be from 0 to {capacity}"
            );
        }
        if let (Keys::Paged { width, page_size, rooms: Some(rooms), .. }, None) =
            (&self.keys, self.problem.kv_lens)
        {
            let (longest, capacity) =
                (rooms.iter().map(Range::len).max().unwrap_or(0), width.saturating_mul(*page_size));
            require!(
                longest <= capacity,
                "kv_offsets give a length of {longest}, but the pages hold {capacity}"
            );
        }
        Ok(())
    }

    fn check_page_ids(&self) -> Result<(), Invalid> {
        let Keys::Paged { table, width: width @ 1.., page_size, .. } = self.keys else { return Ok(()) };
        let pages = self.problem.kv_shape[0];
        for (sequence, row) in table.chunks(width).enumerate() {
            for column in columns(&self.visible(sequence, self.queries(sequence)), page_size) {
                let page = row[column];
                require!(
                    page >= 0 && (page as usize) < pages,
                    "page_table[{sequence}, {column}] is {page}, but a page id must be below {pages} and not negative"
                );
            }
        }
        Ok(())
    }

    fn capacity(&self, sequence: usize) -> usize {
        match &self.keys {
            Keys::Contiguous(slots) => slots.of(sequence).len(),
            Keys::Paged { width, page_size, rooms, .. } => width
                .saturating_mul(*page_size)
                .min(rooms.as_ref().map_or(usize::MAX, |rooms| rooms[sequence].len())),
        }
    }

    fn key_count(&self, sequence: usize) -> i128 {
        self.problem.kv_lens.map_or_else(|| self.capacity(sequence), |lens| lens[sequence] as usize) as i128
    }

    /// Where a query token stands among its sequence's keys. The last query lines up with the last key.
    pub fn place(&self, sequence: usize, token: usize) -> i128 {
        token as i128 + self.key_count(sequence) - self.queries(sequence).end as i128
    }

    /// The query tokens of a sequence.
    pub fn queries(&self, sequence: usize) -> Range<usize> {
        self.queries.of(sequence)
    }

    /// The sequence that a query token belongs to, if any.
    pub fn sequence_of(&self, token: usize) -> Option<usize> {
        match &self.queries {
            Tokens::Dense { length, .. } => token.checked_div(*length),
            Tokens::Ragged(ranges) => {
                let sequence = ranges.partition_point(|range| range.end <= token);
                ranges.get(sequence)?.contains(&token).then_some(sequence)
            }
        }
    }

    /// The keys of a sequence that any of its query `tokens` sees, unless a tree mask hides them. Both ends of a query's
    /// range rise with its place, and the ranges of neighbouring queries leave no gap.
    pub fn visible(&self, sequence: usize, tokens: Range<usize>) -> Range<usize> {
        if tokens.is_empty() {
            return 0..0;
        }
        let [first, last] = [tokens.start, tokens.end - 1].map(|token| self.range(sequence, token));
        let clamp = |key: i128| key.clamp(0, self.key_count(sequence)) as usize;
        clamp(first.start)..clamp(last.end)
    }

    /// The same for one token. It may reach past either end of the sequence.
    fn range(&self, sequence: usize, token: usize) -> Range<i128> {
        let (problem, place) = (self.problem, self.place(sequence, token));
        let right = if problem.causal { Some(0) } else { problem.window_right };
        let mut start = problem.window_left.map_or(0, |left| place - left as i128);
        let mut end = right.map_or(i128::MAX, |right| place + right as i128 + 1);
        if let Some(chunk) = problem.chunk.map(|chunk| chunk as i128) {
            let own = place.div_euclid(chunk);
            (start, end) = (start.max(own * chunk), end.min((own + 1) * chunk));
        }
        let spans = problem.two_way_spans.unwrap_or_default();
        let each = spans.len() / self.queries.sequences();
        for span in spans[sequence * each..][..each].chunks(2) {
            let span = i128::from(span[0].max(0))..i128::from(span[1]);
            if span.contains(&place) {
                (start, end) = (start.min(span.start), end.max(span.end));
            }
        }
        start..end
    }

    /// Whether the tree mask, if there is one, lets a query token see `key`.
    pub fn tree_shows(&self, sequence: usize, token: usize, key: usize) -> bool {
        let Some(mask) = self.problem.tree_mask else { return true };
        let first = self.queries(sequence).start;
        let row = (sequence * self.tree_size + token - first) * self.tree_size;
        usize::try_from(key as i128 - self.place(sequence, first))
            .map_or(true, |column| mask[row + column] != 0)
    }

    /// The tokens of K and V that hold some [visible](Self::visible) `keys`, in order: a range for each page.
    pub fn slots(&self, sequence: usize, keys: &Range<usize>) -> Vec<Range<usize>> {
        match self.keys {
            Keys::Contiguous(ref slots) => {
                let first = slots.of(sequence).start;
                Vec::from_iter(Some(first + keys.start..first + keys.end))
            }
            Keys::Paged { table, width, page_size, .. } => columns(keys, page_size)
                .map(|column| {
                    let first = table[sequence * width + column] as usize * page_size;
                    let slot = |key: usize| first + key.saturating_sub(column * page_size).min(page_size);
                    slot(keys.start)..slot(keys.end)
                })
                .collect(),
        }
    }
}

/// The columns of a page table that hold `keys`.
fn columns(keys: &Range<usize>, page_size: usize) -> Range<usize> {
    if keys.is_empty() { 0..0 } else { keys.start / page_size..keys.end.div_ceil(page_size) }
}
