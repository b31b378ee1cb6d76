//! Finding the fixtures. Without their variable a test is skipped; with it, a missing file is a failure.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ferrofuse_model::checkpoint::Archive;
use ferrofuse_tests::skip;

pub fn variable(name: &str) -> Result<PathBuf> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty());
    value.map(PathBuf::from).ok_or_else(|| skip(format!("needs {name}; scripts/test-models sets it up")))
}

pub fn root() -> Result<PathBuf> {
    variable("FERROFUSE_MODEL_FIXTURES")
}

/// A prompt, the tokens that follow it, and transformers' logits before each of those.
pub struct Sequence {
    pub prompt: Vec<u32>,
    pub tokens: Vec<u32>,
    f32: Vec<f32>,
    bf16: Vec<f32>,
}

pub fn sequences(folder: &Path) -> Result<Vec<Sequence>> {
    let tensors = Archive::open(&folder.join("expected.safetensors"))?.tensors()?;
    ensure!(!tensors.is_empty(), "{} has no sequences", folder.display());
    let sequence = |number| {
        let stored = |name| tensors.get(&format!("{name}.{number}")).context("the fixture is incomplete");
        Ok(Sequence {
            prompt: stored("prompt")?.read()?,
            tokens: stored("tokens")?.read()?,
            f32: stored("f32")?.read()?,
            bf16: stored("bf16")?.read()?,
        })
    };
    (0..tensors.len().div_ceil(4)).map(sequence).collect()
}

impl Sequence {
    /// Requires logits to be at most twice as far from transformers' in f32 as its own in bf16 are.
    pub fn check(&self, logits: &[f32]) -> Result<()> {
        self.check_near(logits, &self.f32)
    }

    /// The same bound, for the distance between any two results: both the largest error and the root mean square.
    pub fn check_near(&self, logits: &[f32], other: &[f32]) -> Result<()> {
        ensure!(logits.len() == self.f32.len(), "there are {} logits, not {}", logits.len(), self.f32.len());
        let (ours, theirs) = (distance(logits, other), distance(&self.bf16, &self.f32));
        let ratios = [ours[0] / theirs[0], ours[1] / theirs[1]];
        let report = format!(
            "after {} tokens, the largest and the mean error are {ours:.4?}: {ratios:.2?} times transformers' in bf16",
            self.prompt.len()
        );
        if std::env::var_os("FERROFUSE_SHOW_ERRORS").is_some() {
            eprintln!("{report}");
        }
        ensure!(ratios.iter().all(|&ratio| ratio <= 2.0), report);
        Ok(())
    }
}

/// The largest difference, and the root mean square, which is NaN if any value is.
fn distance(one: &[f32], other: &[f32]) -> [f64; 2] {
    let errors = one.iter().zip(other).map(|(one, other)| f64::from(one - other).abs());
    let squares: f64 = errors.clone().map(|error| error * error).sum();
    [errors.fold(0.0, f64::max), (squares / one.len() as f64).sqrt()]
}
