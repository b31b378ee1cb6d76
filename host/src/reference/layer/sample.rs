//! The reference for sampling, which sorts the vocabulary, and its accuracy rule.

use crate::reference::compare::Element;
use crate::reference::{Comparison, Expected, Invalid, Values, require, require_len};

/// How far a kernel's cumulative probabilities may be from the exact ones.
const TOLERANCE: f64 = 1e-5;

/// The choice of a token from each row of logits: greedy, or at random with a temperature, top-k and top-p.
///
/// A row's random number `u` is the first 64 bits of Philox4x32-10 over 2^64, with the seed as the key and
/// `[counter, row, 0, 0]` as the counter. The token is the first, by index, at which the cumulative probability is
/// above `u`.
///
/// ```
/// use ferrofuse::reference::Sample;
///
/// let logits = vec![2.0, -1.0, 2.0, 0.5];
/// assert!(Sample::new(&logits, [1, 4]).compare(&[0])?.passed());
/// let top_two = Sample::new(&logits, [1, 4]).temperature(1.0).top_k(2);
/// assert_eq!(top_two.probabilities(0)?, [0.5, 0.0, 0.5, 0.0]);
/// # Ok::<(), ferrofuse::reference::Invalid>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Sample<'a> {
    logits: Values<'a>,
    shape: [usize; 2],
    temperature: f32,
    top_k: usize,
    top_p: f32,
    seed: u64,
    counters: Option<&'a [i32]>,
}

/// A token that passed top-k, with its probability among those that did.
#[derive(Clone, Copy)]
struct Candidate {
    token: usize,
    logit: f32,
    probability: f64,
}

impl<'a> Sample<'a> {
    /// The greedy choice from logits of `shape` `[B, V]`.
    pub fn new(logits: impl Into<Values<'a>>, shape: [usize; 2]) -> Self {
        Self { logits: logits.into(), shape, temperature: 0.0, top_k: 0, top_p: 1.0, seed: 0, counters: None }
    }

    /// Draws from `softmax(logits / temperature)`, unless it is 0.
    #[must_use]
    pub fn temperature(self, temperature: f32) -> Self {
        Self { temperature, ..self }
    }

    /// Keeps a token only if fewer than `top_k` logits are above its own, unless it is 0.
    #[must_use]
    pub fn top_k(self, top_k: usize) -> Self {
        Self { top_k, ..self }
    }

    /// Keeps the largest logits, and a token below them only if those above it hold less than `top_p`.
    #[must_use]
    pub fn top_p(self, top_p: f32) -> Self {
        Self { top_p, ..self }
    }

    /// Sets the generator's key.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Sets each row's counter, which is 0 by default.
    #[must_use]
    pub fn counters(self, counters: &'a [i32]) -> Self {
        Self { counters: Some(counters), ..self }
    }

    /// The probability with which each token of `row` is chosen.
    ///
    /// # Errors
    /// If a slice does not fit the shape, or `row` or an option is out of range.
    pub fn probabilities(&self, row: usize) -> Result<Vec<f64>, Invalid> {
        self.check()?;
        require!(row < self.shape[0], "row {row} was asked for, but there are only {}", self.shape[0]);
        let candidates = self.candidates(row);
        let nucleus = &candidates[..self.nucleus(&candidates, 0.0)];
        let total: f64 = nucleus.iter().map(|candidate| candidate.probability).sum();
        let mut probabilities = vec![0.0; self.shape[1]];
        nucleus.iter().for_each(|candidate| probabilities[candidate.token] = candidate.probability / total);
        Ok(probabilities)
    }

    /// Compares the chosen `tokens` with the reference's.
    ///
    /// The greedy choice and top-k are exact. A drawn token passes if it is the exact choice for some `u` and some
    /// top-p that are each within 1e-5 of the true ones.
    ///
    /// # Errors
    /// If a slice does not fit the shape, an option is out of range, or V is above 2^24.
    pub fn compare(&self, tokens: &[i32]) -> Result<Comparison, Invalid> {
        self.check()?;
        require_len("tokens", tokens.len(), &[self.shape[0]])?;
        // They are compared as f32 values.
        require!(self.shape[1] <= 1 << 24, "V is {}, but at most 2^24 can be compared", self.shape[1]);
        let mut elements = Vec::new();
        for (row, &token) in tokens.iter().enumerate() {
            let expected = if self.allows(row, token as usize) { token as usize } else { self.exact(row)? };
            elements.push(Element { offset: row, value: expected as f64, slack: 0.0 });
        }
        let actual: Vec<f32> = tokens.iter().map(|&token| token as f32).collect();
        Expected::new(&[("rows", tokens.len())], elements, 0.0).compare(&actual)
    }

    fn check(&self) -> Result<(), Invalid> {
        let Self { temperature, top_p, .. } = *self;
        self.logits.require_shape("logits", &self.shape)?;
        require!(self.shape[1] > 0, "V is 0, but must be at least 1");
        require!(
            temperature.is_finite() && temperature >= 0.0,
            "temperature is {temperature}, but must be finite and at least 0"
        );
        require!((0.0..=1.0).contains(&top_p), "top_p is {top_p}, but must be from 0 to 1");
        self.counters.map_or(Ok(()), |counters| require_len("counters", counters.len(), &[self.shape[0]]))
    }

    /// The tokens that top-k keeps, largest first. A greedy row, or one that is all masked, has just one.
    fn candidates(&self, row: usize) -> Vec<Candidate> {
        let logits = self.logits.row(row, self.shape[1]).into_iter().enumerate();
        let mut ranked: Vec<Candidate> = (logits.filter(|&(_, logit)| logit > f32::NEG_INFINITY))
            .map(|(token, logit)| Candidate { token, logit: logit + 0.0, probability: 1.0 })
            .collect();
        ranked.sort_by(|a, b| b.logit.total_cmp(&a.logit));
        let top = ranked.first().copied().unwrap_or(Candidate { token: 0, logit: 0.0, probability: 1.0 });
        if self.temperature == 0.0 || ranked.is_empty() {
            return vec![top];
        }
        if let Some(&last) = self.top_k.checked_sub(1).and_then(|index| ranked.get(index)) {
            ranked.retain(|candidate| candidate.logit >= last.logit);
        }
        for candidate in ranked.iter_mut().filter(|candidate| candidate.logit < top.logit) {
            let below = f64::from(candidate.logit) - f64::from(top.logit);
            candidate.probability = (below / f64::from(self.temperature)).exp();
        }
        let total: f64 = ranked.iter().map(|candidate| candidate.probability).sum();
        ranked.iter_mut().for_each(|candidate| candidate.probability /= total);
        ranked
    }

    /// How many of the `candidates` top-p keeps, if it is moved by `shift`.
    fn nucleus(&self, candidates: &[Candidate], shift: f64) -> usize {
        let (mut kept, mut above) = (0, 0.0);
        for equals in candidates.chunk_by(|a, b| a.logit == b.logit) {
            if kept > 0 && self.top_p < 1.0 && above >= f64::from(self.top_p) + shift {
                break;
            }
            kept += equals.len();
            above += equals.iter().map(|candidate| candidate.probability).sum::<f64>();
        }
        kept
    }

    /// Whether the accuracy rule lets `row` choose `token`.
    fn allows(&self, row: usize, token: usize) -> bool {
        let (candidates, u) = (self.candidates(row), self.uniform(row));
        let [fewest, most] = [-TOLERANCE, TOLERANCE].map(|shift| self.nucleus(&candidates, shift));
        // Let the nucleus grow, and see at each size that it may have whether `u` falls on the token.
        let (mut kept, mut total, mut before, mut own) = (0, 0.0, 0.0, 0.0);
        candidates[..most].chunk_by(|a, b| a.logit == b.logit).any(|equals| {
            for candidate in equals {
                total += candidate.probability;
                before += if candidate.token < token { candidate.probability } else { 0.0 };
                own += if candidate.token == token { candidate.probability } else { 0.0 };
            }
            kept += equals.len();
            let interval = before / total - TOLERANCE..(before + own) / total + TOLERANCE;
            kept >= fewest && own > 0.0 && interval.contains(&u)
        })
    }

    /// The token that exact arithmetic chooses.
    fn exact(&self, row: usize) -> Result<usize, Invalid> {
        let (mut left, mut chosen) = (self.uniform(row), 0);
        for (token, probability) in self.probabilities(row)?.into_iter().enumerate() {
            if probability > 0.0 && left >= 0.0 {
                (chosen, left) = (token, left - probability);
            }
        }
        Ok(chosen)
    }

    fn uniform(&self, row: usize) -> f64 {
        let counter = self.counters.map_or(0, |counters| counters[row].cast_unsigned());
        let [high, low, ..] =
            philox([counter, row as u32, 0, 0], [self.seed as u32, (self.seed >> 32) as u32]);
        (f64::from(high) + f64::from(low) / 2f64.powi(32)) / 2f64.powi(32)
    }
}

/// Philox4x32-10, of Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".
fn philox(counter: [u32; 4], key: [u32; 2]) -> [u32; 4] {
    (0..10u32).fold(counter, |[a, b, c, d], round| {
        let bumped = |word: usize, step: u32| key[word].wrapping_add(step.wrapping_mul(round));
        let (low_a, high_a) = a.carrying_mul(0xD251_1F53, 0);
        let (low_c, high_c) = c.carrying_mul(0xCD9E_8D57, 0);
        [high_c ^ b ^ bumped(0, 0x9E37_79B9), low_c, high_a ^ d ^ bumped(1, 0xBB67_AE85), low_a]
    })
}

#[cfg(test)]
mod tests {
    use super::philox;

    #[test]
    fn philox_gives_the_published_answers() {
        assert_eq!(philox([0; 4], [0; 2]), [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]);
        assert_eq!(
            philox([0x243f_6a88, 0x85a3_08d3, 0x1319_8a2e, 0x0370_7344], [0xa409_3822, 0x299f_31d0]),
            [0xd16c_fe09, 0x94fd_cceb, 0x5001_e420, 0x2412_6ea1]
        );
    }
}
