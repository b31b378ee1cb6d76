//! Seeded test data for `check` and `bench`.

use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

pub struct Random(SmallRng);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(SmallRng::seed_from_u64(seed))
    }

    /// A standard normal value, by the Box-Muller transform.
    pub fn normal(&mut self) -> f32 {
        let radius = (-2.0 * (1.0 - self.0.random::<f32>()).ln()).sqrt();
        radius * (std::f32::consts::TAU * self.0.random::<f32>()).cos()
    }

    /// Two e2m1 codes.
    pub fn codes(&mut self) -> u8 {
        self.0.random()
    }

    /// An e4m3 scale from 1/8 to nearly 1.
    pub fn scale(&mut self) -> u8 {
        self.0.random_range(0x20..0x38)
    }

    /// A whole number from `low` to `high` whose logarithm is uniform.
    pub fn between(&mut self, low: usize, high: usize) -> usize {
        (low as f64 * (high as f64 / low as f64).powf(self.0.random())).round() as usize
    }

    pub fn below(&mut self, count: usize) -> usize {
        self.0.random_range(0..count)
    }

    pub fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// `0..count` in random order.
    pub fn permutation(&mut self, count: usize) -> Vec<i32> {
        let mut all: Vec<i32> = (0..count as i32).collect();
        all.shuffle(&mut self.0);
        all
    }

    /// For each of `tokens`, `k` different experts. Their popularity is log-normal.
    pub fn choices(&mut self, tokens: usize, experts: usize, k: usize) -> Vec<Vec<i32>> {
        let popularity: Vec<f32> = (0..experts).map(|_| (0.7 * self.normal()).exp()).collect();
        let token = |_| {
            // The first to arrive of independent exponential waits are a weighted sample without replacement.
            let waits: Vec<f32> =
                popularity.iter().map(|rate| -(1.0 - self.0.random::<f32>()).ln() / rate).collect();
            let mut order: Vec<i32> = (0..experts as i32).collect();
            order.sort_by(|&left, &right| waits[left as usize].total_cmp(&waits[right as usize]));
            order[..k].to_vec()
        };
        (0..tokens).map(token).collect()
    }

    /// The offsets of `rows` routed among `groups` whose popularity is log-normal.
    pub fn routing(&mut self, rows: usize, groups: usize) -> Vec<i32> {
        let mut total = 0.0;
        let reach: Vec<f32> = std::iter::repeat_with(|| {
            total += (0.7 * self.normal()).exp();
            total
        })
        .take(groups)
        .collect();
        let draws: Vec<f32> = (0..rows).map(|_| total * self.0.random::<f32>()).collect();
        let ends = reach.iter().map(|&reach| draws.iter().filter(|&&draw| draw <= reach).count() as i32);
        std::iter::once(0).chain(ends).collect()
    }
}
