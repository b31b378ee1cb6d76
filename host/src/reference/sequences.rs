//! Where each sequence's queries and keys lie, for dense, ragged and paged batches.

use std::ops::Range;

use super::{Attention, Invalid, ranges, require, require_len};

/// One sequence of a batch. Tokens are counted through the two leading axes of Q, or of K and V.
pub(super) struct Sequence {
    pub queries: Range<usize>,
    /// The token of each key, in order.
    pub keys: Vec<usize>,
}

pub(super) fn sequences(problem: &Attention<'_>) -> Result<Vec<Sequence>, Invalid> {
    let queries = token_ranges("q_offsets", problem.q_offsets, problem.q_shape)?;
    let batch = queries.len();
    if let Some(lens) = problem.kv_lens {
        require_len("kv_lens", lens.len(), &[batch])?;
    }
    require!(
        problem.kv_offsets.is_none() || (problem.kv_lens.is_none() && problem.page_table.is_none()),
        "kv_offsets cannot be combined with kv_lens or a page table"
    );
    let keys: Result<Vec<Vec<usize>>, Invalid> = if let Some(table) = problem.page_table {
        let width = table.len().checked_div(batch).unwrap_or(0);
        require_len("page_table", table.len(), &[batch, width])?;
        (0..batch).map(|index| paged_keys(problem, index, &table[index * width..][..width])).collect()
    } else {
        let slots = token_ranges("kv_offsets", problem.kv_offsets, problem.kv_shape)?;
        require!(slots.len() == batch, "q has {batch} sequences, but k and v have {}", slots.len());
        let used = |(index, slots): (usize, Range<usize>)| {
            let length = length(problem, index, slots.len())?;
            Ok(slots.take(length).collect())
        };
        slots.into_iter().enumerate().map(used).collect()
    };
    Ok(queries.into_iter().zip(keys?).map(|(queries, keys)| Sequence { queries, keys }).collect())
}

fn token_ranges(
    name: &str,
    offsets: Option<&[i32]>,
    shape: [usize; 4],
) -> Result<Vec<Range<usize>>, Invalid> {
    let [batch, length, ..] = shape;
    match offsets {
        Some(offsets) => ranges(name, offsets, batch * length),
        None => Ok((0..batch).map(|index| index * length..(index + 1) * length).collect()),
    }
}

/// How many keys sequence `index` has, in a cache with room for `capacity`.
fn length(problem: &Attention<'_>, index: usize, capacity: usize) -> Result<usize, Invalid> {
    let Some(lens) = problem.kv_lens else { return Ok(capacity) };
    let length = lens[index];
    require!(
        length >= 0 && length as usize <= capacity,
        "kv_lens[{index}] is {length}, but a length must be from 0 to {capacity}"
    );
    Ok(length as usize)
}

fn paged_keys(problem: &Attention<'_>, index: usize, table_row: &[i32]) -> Result<Vec<usize>, Invalid> {
    let [pages, page_size, ..] = problem.kv_shape;
    let token = |key: usize| {
        let column = key / page_size;
        let page = table_row[column];
        require!(
            page >= 0 && (page as usize) < pages,
            "page_table[{index}, {column}] is {page}, but a page id must be below {pages} and not negative"
        );
        Ok(page as usize * page_size + key % page_size)
    };
    (0..length(problem, index, table_row.len() * page_size)?).map(token).collect()
}
