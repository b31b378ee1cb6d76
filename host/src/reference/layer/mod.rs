//! The references for the small operations of a decoder layer.

mod lookup;
mod norm;
mod qkv;
mod rope;
mod sample;

pub use lookup::{NextToken, advance, cache_append, embedding};
pub use norm::{ExpectedRmsNorm, NormWeights, RmsNorm};
pub use qkv::{ExpectedQkv, QkvProjection};
pub use rope::{RopeTable, rope};
pub use sample::Sample;

use super::compare::Element;
use super::{Invalid, Values, require};

/// Row `index` of a matrix `width` wide, as elements with no error yet.
///
/// The steps of a reference change each element's value, and let its slack grow to cover a correct kernel's error.
fn exact_row(values: Values<'_>, index: usize, width: usize) -> Vec<Element> {
    let element = |(value, offset): (f32, usize)| Element { offset, value: value.into(), slack: 0.0 };
    values.row(index, width).into_iter().zip(index * width..).map(element).collect()
}

/// Entry `place` of the tensor `name`, which must be an index below `count`.
fn index_below(name: &str, place: usize, index: i32, count: usize) -> Result<usize, Invalid> {
    let valid = usize::try_from(index).is_ok_and(|index| index < count);
    require!(valid, "{name}[{place}] is {index}, but must be at least 0 and below {count}");
    Ok(index as usize)
}
