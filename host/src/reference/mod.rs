//! Plain f64 references for every operation, and the accuracy rules as comparisons.
//!
//! Everything here runs on the CPU, on dense row-major slices, and shares no arithmetic with the kernels.
//! Evaluating a problem gives an [`Expected`], which knows each element's value and how far a result may be
//! from it. To check a large result cheaply, evaluate only some of it: see [`Pick`].
//!
//! ```
//! use ferrofuse::reference::{DualGemm, Pick};
//! use half::f16;
//!
//! let (a, gate, up) = ([f16::ONE], [f16::ONE], [f16::from_f32(2.0)]);
//! let expected = DualGemm::new(&a[..], &gate[..], &up[..], [1, 1, 1]).evaluate(Pick::All, Pick::All)?;
//! let comparison = expected.compare(&[f16::from_f32(1.4621)][..])?;
//! assert!(comparison.passed(), "{comparison}");
//! # Ok::<(), ferrofuse::reference::Invalid>(())
//! ```

mod attention;
mod compare;
pub mod e4m3;
mod experts;
pub mod fp8;
mod gemm;
mod layer;
mod merge;
pub mod nvfp4;
mod pick;
mod quantized;
mod sequences;
mod values;

pub use attention::{Attention, ExpectedAttention};
pub use compare::{Comparison, Expected, Worst};
pub use experts::{ExpectedRoute, Experts, route};
pub use gemm::{DualGemm, Linear};
pub use layer::{
    ExpectedQkv, ExpectedRmsNorm, NextToken, NormWeights, QkvProjection, RmsNorm, RopeTable, Sample, advance,
    cache_append, embedding, rope,
};
pub use merge::merge;
pub use pick::Pick;
pub use quantized::{Fp8, Int4, Mxfp4};
pub use values::Values;

/// The arguments of a reference do not describe a problem. The message names the argument and the rule.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(String);

/// Returns [`Invalid`], with a formatted message, unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::reference::Invalid(format!($($message)+)));
        }
    };
}
use require;

/// Requires `len` to be the number of elements in `shape`.
fn require_len(name: &str, len: usize, shape: &[usize]) -> Result<(), Invalid> {
    let elements = shape.iter().try_fold(1usize, |product, &size| product.checked_mul(size));
    require!(elements == Some(len), "{name} has {len} elements, but its shape is {shape:?}");
    Ok(())
}

/// The ranges between neighbouring `offsets`, which must rise and stay within `0..=total`.
fn ranges(name: &str, offsets: &[i32], total: usize) -> Result<Vec<std::ops::Range<usize>>, Invalid> {
    require!(!offsets.is_empty(), "{name} is empty, but needs at least one entry");
    let mut least = 0;
    for (index, &offset) in offsets.iter().enumerate() {
        require!(
            offset >= least && offset as usize <= total,
            "{name}[{index}] is {offset}, but must be from {least} to {total}"
        );
        least = offset;
    }
    Ok(offsets.windows(2).map(|pair| pair[0] as usize..pair[1] as usize).collect())
}

/// The sum of `term(x[i], y[i])` in f64, kept in eight accumulators so that it vectorises.
fn sum_pairs(x: &[impl Into<f64> + Copy], y: &[f32], term: impl Fn(f64, f64) -> f64) -> f64 {
    let ((x_chunks, x_rest), (y_chunks, y_rest)) = (x.as_chunks::<8>(), y.as_chunks::<8>());
    let mut accumulators = [0.0; 8];
    for (x, y) in x_chunks.iter().zip(y_chunks) {
        for lane in 0..8 {
            accumulators[lane] += term(x[lane].into(), y[lane].into());
        }
    }
    accumulators.iter().sum::<f64>()
        + x_rest.iter().zip(y_rest).map(|(&x, &y)| term(x.into(), y.into())).sum::<f64>()
}

fn dot(x: &[impl Into<f64> + Copy], y: &[f32]) -> f64 {
    sum_pairs(x, y, |x, y| x * y)
}
