//! Evaluating a job's reference, and comparing results with it.

use ferrofuse::reference::{Comparison, Expected, Pick};

use super::{Elements, Job};
use crate::failure::Result;
use crate::progress::Progress;

const FLOPS_PER_SLICE: f64 = 2e9;
const ELEMENTS_PER_SLICE: usize = 1 << 22;
/// What the references hold for each element that they evaluate, with the copies that collecting makes.
const BYTES_PER_ELEMENT: f64 = 64.0;

/// The rows that are evaluated together, and their elements. Both are 0 if the results are empty.
fn slice_size(job: &dyn Job) -> (usize, usize) {
    let elements: usize = job.products().iter().map(|product| product.shape.iter().product::<usize>()).sum();
    if elements == 0 {
        return (0, 0);
    }
    let (rows, slices) = (job.rows(), (job.flops([1, 1]) / FLOPS_PER_SLICE) as usize);
    let width = elements / rows;
    let step = (rows / slices.max(1)).max(64).min(ELEMENTS_PER_SLICE / width).clamp(1, rows);
    (step, step * width)
}

/// About how much memory [`reference`] and [`verify`] need, besides the inputs and the results.
pub fn reference_bytes(job: &dyn Job) -> f64 {
    match slice_size(job) {
        (0, _) => 0.0,
        (_, elements) => elements as f64 * BYTES_PER_ELEMENT + job.reference_bytes(),
    }
}

/// Evaluates the reference a slice of rows at a time, which bounds its memory and lets it show progress.
fn in_slices(job: &dyn Job, mut take: impl FnMut(Vec<Expected>) -> Result<()>) -> Result<()> {
    let (step @ 1.., _) = slice_size(job) else { return Ok(()) };
    let (rows, evaluate) = (job.rows(), job.reference()?);
    let progress = Progress::new("evaluating the reference");
    for start in (0..rows).step_by(step) {
        progress.set(start as u64, rows as u64);
        take(evaluate(Pick::Only(&Vec::from_iter(start..rows.min(start + step))), Pick::All)?)?;
    }
    Ok(())
}

/// The reference's results, rounded to their types.
pub fn reference(job: &dyn Job) -> Result<Vec<Elements>> {
    let mut results: Vec<Elements> = job.products().iter().map(Elements::zeros).collect();
    in_slices(job, |slice| {
        for (result, expected) in results.iter_mut().zip(slice) {
            expected.values().for_each(|(place, value)| result.set(place, value));
        }
        Ok(())
    })?;
    Ok(results)
}

/// How a job's results compare with the reference, over all their elements.
#[derive(Default)]
pub struct Verdict {
    pub checked: usize,
    pub wrong: usize,
    /// The largest error, as a share of what that element is allowed.
    pub worst_share: f64,
    /// The result that holds that element, and the comparison of the rows around it.
    pub worst: String,
}

impl Verdict {
    pub fn add(&mut self, name: &str, comparison: &Comparison) {
        self.checked += comparison.checked();
        self.wrong += comparison.wrong();
        if let Some(worst) = comparison.worst().filter(|worst| worst.share >= self.worst_share) {
            (self.worst_share, self.worst) = (worst.share, format!("`{name}`: {comparison}"));
        }
    }
}

pub fn verify(job: &dyn Job, results: &[Elements]) -> Result<Verdict> {
    let (products, mut verdict) = (job.products(), Verdict::default());
    in_slices(job, |slice| {
        for ((product, result), expected) in products.iter().zip(results).zip(slice) {
            verdict.add(product.name, &expected.compare(result.values())?);
        }
        Ok(())
    })?;
    Ok(verdict)
}
