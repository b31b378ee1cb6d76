//! An operation with its inputs on the host. `run` reads one from files, and `check` makes them up.

mod attention;
mod dual_gemm;
mod tensor;

pub use attention::AttentionJob;
pub use dual_gemm::{DualGemmJob, GlobalScale, Operand};
use ferrofuse::reference::{Comparison, Expected, Pick};
use ferrofuse::{Device, Plan, Stream};
use safetensors::Dtype;
pub use tensor::{Elements, Half, Tensor};

use crate::failure::Result;
use crate::progress::Progress;

/// What to do with a job.
#[derive(Clone, Copy)]
pub enum Target<'a> {
    /// Only check and plan it. This needs the inputs' shapes, and not their elements.
    Plan(&'a Device),
    Run(&'a Stream),
}

impl<'a> Target<'a> {
    fn device(self) -> &'a Device {
        match self {
            Self::Plan(device) => device,
            Self::Run(stream) => stream.device(),
        }
    }
}

/// One of a job's results.
pub struct Product {
    pub name: &'static str,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

pub trait Job {
    /// The results. `call` and `expected` give them in this order.
    fn products(&self) -> Vec<Product>;

    /// The plan and, if the job was run, its results.
    fn call(&self, target: Target<'_>) -> Result<(Plan, Vec<Elements>)>;

    /// The rows that `expected` picks from.
    fn rows(&self) -> usize;

    /// About how many operations it takes in tiles of this size, for estimates of time.
    fn flops(&self, tile: [usize; 2]) -> f64;

    fn expected(&self, rows: Pick<'_>) -> Result<Vec<Expected>>;
}

/// The distances between neighbouring offsets.
fn steps(offsets: &Tensor<i32>) -> impl Iterator<Item = usize> {
    offsets.data.windows(2).map(|pair| pair[1].abs_diff(pair[0]) as usize)
}

fn padded(size: usize, tile: usize) -> f64 {
    size.next_multiple_of(tile.max(1)) as f64
}

/// Evaluates the reference a slice of rows at a time, which bounds its memory and lets it show progress.
fn in_slices(job: &dyn Job, mut take: impl FnMut(Vec<Expected>) -> Result<()>) -> Result<()> {
    const FLOPS_PER_SLICE: f64 = 2e9;
    const ELEMENTS_PER_SLICE: usize = 1 << 22;
    let elements: usize = job.products().iter().map(|product| product.shape.iter().product::<usize>()).sum();
    if elements == 0 {
        return Ok(());
    }
    let rows = job.rows();
    let slices = ((job.flops([1, 1]) / FLOPS_PER_SLICE) as usize).max(elements / ELEMENTS_PER_SLICE);
    let step = (rows / slices.max(1)).max(64);
    let progress = Progress::new("evaluating the reference");
    for start in (0..rows).step_by(step) {
        progress.set(start as u64, rows as u64);
        take(job.expected(Pick::Only(&Vec::from_iter(start..rows.min(start + step))))?)?;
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
