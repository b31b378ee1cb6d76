//! How the next token is chosen.

use ferrofuse::{Device, Result, Sample, View, ViewMut};

/// How to choose a token from the logits. The default takes the likeliest. [`Sample`] defines each option.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Sampling {
    temperature: f32,
    top_k: usize,
    top_p: f32,
    seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { temperature: 0.0, top_k: 0, top_p: 1.0, seed: 0 }
    }
}

impl Sampling {
    /// Draws from `softmax(logits / temperature)`. 0 takes the likeliest token.
    pub fn temperature(self, temperature: f32) -> Self {
        Self { temperature, ..self }
    }

    /// Draws only from the `top_k` likeliest tokens. 0 keeps all.
    pub fn top_k(self, top_k: usize) -> Self {
        Self { top_k, ..self }
    }

    /// Draws only from the fewest likeliest tokens whose probabilities reach `top_p`. 1 keeps all.
    pub fn top_p(self, top_p: f32) -> Self {
        Self { top_p, ..self }
    }

    /// Sets the seed of the draws. The same seed gives the same tokens.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Refuses the options that `Sample` would.
    pub(super) fn check(self, device: &Device) -> Result<()> {
        let sample = Sample::new(View::<f32>::placeholder(&[1, 8])?, ViewMut::<u32>::placeholder(&[1])?);
        self.configure(sample).plan(device).map(drop)
    }

    pub(super) fn configure(self, sample: Sample<'_>) -> Sample<'_> {
        sample.temperature(self.temperature).top_k(self.top_k).top_p(self.top_p).seed(self.seed)
    }
}
