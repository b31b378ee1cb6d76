//! Cases for the small operations of a decoder layer.
//!
//! A case's inputs may hold bad indices. Its `verify` then requires that those tokens touched nothing.

mod advance;
mod append;
mod embedding;
mod norm;
mod qkv;
mod rope;
mod sample;

pub use advance::{AdvanceCase, Sequences};
pub use append::{AppendCase, AppendInputs, Cache};
pub use embedding::EmbeddingCase;
pub use norm::{Norm, NormCase, NormInputs};
pub use qkv::QkvCase;
pub use rope::{Angles, RopeCase, Table};
pub use sample::SampleCase;

use crate::{Halves, Outcome, same};

/// These rows of a matrix `width` wide.
fn rows_of(matrix: &Halves, width: usize, rows: &[usize]) -> Halves {
    let bits = rows.iter().flat_map(|row| &matrix.bits[row * width..][..width]).copied().collect();
    Halves { dtype: matrix.dtype, bits }
}

/// Whether `index` is from 0 to below `count`.
fn is_below(index: i32, count: usize) -> bool {
    usize::try_from(index).is_ok_and(|index| index < count)
}

/// The tokens whose index is below `count`, and the others.
fn good_and_bad(indices: &[i32], count: usize) -> (Vec<usize>, Vec<usize>) {
    (0..indices.len()).partition(|&token| is_below(indices[token], count))
}

/// Fails unless all of `rows` still holds the poison that an output starts with.
fn is_unwritten(name: &str, rows: &Halves) -> Outcome {
    same(name, &rows.bits, &vec![u16::MAX; rows.bits.len()])
}
