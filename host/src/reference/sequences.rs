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

    fn of(&self, sequence: usize) -> Range<usize> {
        match self {
            Self::Dense { length, .. } => sequence * length..(sequence + 1) * length,
            Self::Ragged(ranges) => ranges[sequence].clone(),
        }
    }
}

enum Keys<'a> {
    Contiguous(Tokens),
    Paged { table: &'a [i32], width: usize, page_size: usize },
}

/// The sequences of a problem whose indices have been checked.
pub(super) struct Batch<'a> {
    problem: &'a Attention<'a>,
    queries: Tokens,
    keys: Keys<'a>,
}

impl<'a> Batch<'a> {
    /// Checks every offset and length, and the page id of every key that a query sees.
    pub fn new(problem: &'a Attention<'a>) -> Result<Self, Invalid> {
        let queries = Tokens::new("q_offsets", problem.q_offsets, problem.q_shape)?;
        let sequences = queries.sequences();
        if let Some(lens) = problem.kv_lens {
            require_len("kv_lens", lens.len(), &[sequences])?;
        }
        require!(
            problem.kv_offsets.is_none() || (problem.kv_lens.is_none() && problem.page_table.is_none()),
            "kv_offsets cannot be combined with kv_lens or a page table"
        );
        let keys = if let Some(table) = problem.page_table {
            let width = table.len().checked_div(sequences).unwrap_or(0);
            require_len("page_table", table.len(), &[sequences, width])?;
            Keys::Paged { table, width, page_size: problem.kv_shape[1] }
        } else {
            let slots = Tokens::new("kv_offsets", problem.kv_offsets, problem.kv_shape)?;
            let found = slots.sequences();
            require!(found == sequences, "q has {sequences} sequences, but k and v have {found}");
            Keys::Contiguous(slots)
        };
        let batch = Self { problem, queries, keys };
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
        Ok(())
    }

    fn check_page_ids(&self) -> Result<(), Invalid> {
        let Keys::Paged { table, width: width @ 1.., page_size } = self.keys else { return Ok(()) };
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
            Keys::Paged { width, page_size, .. } => width.saturating_mul(*page_size),
        }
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

    /// The keys of a sequence that any of its query `tokens` sees. The windows of neighbouring queries leave no gap.
    pub fn visible(&self, sequence: usize, tokens: Range<usize>) -> Range<usize> {
        if tokens.is_empty() {
            return 0..0;
        }
        let problem = self.problem;
        let keys =
            problem.kv_lens.map_or_else(|| self.capacity(sequence), |lens| lens[sequence] as usize) as i128;
        // The last query lines up with the last key.
        let position = |token: usize| token as i128 + keys - self.queries(sequence).end as i128;
        let right = if problem.causal { Some(0) } else { problem.window_right };
        let start = problem.window_left.map_or(0, |left| position(tokens.start) - left as i128);
        let end = right.map_or(keys, |right| position(tokens.end - 1) + right as i128 + 1);
        start.clamp(0, keys) as usize..end.clamp(0, keys) as usize
    }

    /// The tokens of K and V that hold some [visible](Self::visible) `keys`, in order: a range for each page.
    pub fn slots(&self, sequence: usize, keys: &Range<usize>) -> Vec<Range<usize>> {
        match self.keys {
            Keys::Contiguous(ref slots) => {
                let first = slots.of(sequence).start;
                Vec::from_iter(Some(first + keys.start..first + keys.end))
            }
            Keys::Paged { table, width, page_size } => columns(keys, page_size)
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
