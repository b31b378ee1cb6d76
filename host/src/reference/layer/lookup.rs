//! The references for the operations that only follow indices.

use super::{exact_row, index_below};
use crate::reference::compare::Element;
use crate::reference::{Expected, Invalid, Values, require};

/// `scale * table[tokens[t]]` for each token, where `shape` is the table's `[V, D]`.
///
/// The result must be exact if `scale` is 1. Otherwise an element may be off by one unit in the last place.
///
/// # Errors
/// If the table does not fit `shape`, or a token id is not in it.
pub fn embedding<'a>(
    table: impl Into<Values<'a>>,
    shape: [usize; 2],
    tokens: &[i32],
    scale: f32,
) -> Result<Expected, Invalid> {
    let (table, [vocabulary, width]) = (table.into(), shape);
    table.require_shape("table", &shape)?;
    let mut elements = Vec::new();
    for (place, &token) in tokens.iter().enumerate() {
        let row = table.row(index_below("tokens", place, token, vocabulary)?, width);
        let scaled =
            |(value, offset)| Element { offset, value: f64::from(value) * f64::from(scale), slack: 0.0 };
        elements.extend(row.into_iter().zip(place * width..).map(scaled));
    }
    let ulps = if scale == 1.0 { 0.0 } else { 1.0 };
    Ok(Expected::new(&[("tokens", tokens.len()), ("columns", width)], elements, ulps))
}

/// The whole of one cache after the `new` rows are appended at `slots`. Every element must be exact.
///
/// `shape` is the cache's `[slots, Hkv * D]`, and `new` has a row for each of `slots`. A slot of -1 is skipped.
///
/// # Errors
/// If a slice does not fit its shape, or a slot is outside the cache or is named twice.
pub fn cache_append<'a>(
    new: impl Into<Values<'a>>,
    cache: impl Into<Values<'a>>,
    shape: [usize; 2],
    slots: &[i32],
) -> Result<Expected, Invalid> {
    let (new, cache, [count, width]) = (new.into(), cache.into(), shape);
    new.require_shape("new", &[slots.len(), width])?;
    cache.require_shape("cache", &shape)?;
    let mut token_in = vec![None; count];
    for (token, &slot) in slots.iter().enumerate().filter(|&(_, &slot)| slot != -1) {
        let earlier = token_in[index_below("slots", token, slot, count)?].replace(token);
        require!(earlier.is_none(), "slots names {slot} twice");
    }
    let row = |(slot, token): (usize, Option<usize>)| {
        let row = token.map_or_else(|| exact_row(cache, slot, width), |token| exact_row(new, token, width));
        row.into_iter().zip(slot * width..).map(|(element, offset)| Element { offset, ..element })
    };
    let elements = token_in.into_iter().enumerate().flat_map(row).collect();
    Ok(Expected::new(&[("slots", count), ("columns", width)], elements, 0.0))
}

/// Where a sequence's next token goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NextToken {
    /// Its position.
    pub position: i32,
    /// The sequence's keys, with the new one.
    pub kv_len: i32,
    /// Its slot in the cache.
    pub slot: i32,
}

/// The token after `position`, in a sequence whose row of the page table is `pages`.
///
/// # Errors
/// If the token has no page, or a result is negative or does not fit in an `i32`.
pub fn advance(position: i32, pages: &[i32], page_size: usize) -> Result<NextToken, Invalid> {
    require!(page_size > 0, "page_size is 0, but must be at least 1");
    require!((-1..i32::MAX - 1).contains(&position), "position {position} has no next token");
    let next = (position + 1) as usize;
    require!(
        next / page_size < pages.len(),
        "position {next} is beyond {} pages of {page_size}",
        pages.len()
    );
    let page = pages[next / page_size];
    let slot = i128::from(page) * page_size as i128 + (next % page_size) as i128;
    require!((0..=i32::MAX.into()).contains(&slot), "page {page} gives slot {slot}");
    Ok(NextToken { position: position + 1, kv_len: position + 2, slot: slot as i32 })
}
