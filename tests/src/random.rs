//! Seeded random data and choices.

use std::ops::{Range, RangeInclusive};

/// A stream of random values that its seed reproduces.
pub struct Random(fastrand::Rng);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed))
    }

    /// A seed for another stream.
    pub fn seed(&mut self) -> u64 {
        self.0.u32(..).into()
    }

    pub fn range(&mut self, range: RangeInclusive<usize>) -> usize {
        self.0.usize(range)
    }

    pub fn one_in(&mut self, n: usize) -> bool {
        self.0.usize(..n) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.0.usize(..choices.len())]
    }

    /// One of `choices`, once in `n` times.
    pub fn maybe<T: Copy>(&mut self, n: usize, choices: &[T]) -> Option<T> {
        self.one_in(n).then(|| self.pick(choices))
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        self.0.shuffle(items);
    }

    /// A size from 1 to `most`: often small, and often at or beside the edge of a tile.
    pub fn size(&mut self, most: usize) -> usize {
        let size = match self.range(0..=3) {
            0 => self.range(1..=most.min(17)),
            1 => self.range(1..=most),
            _ => {
                let tile = self.pick(&[8, 16, 32, 64, 128]);
                self.range(1..=most.div_ceil(tile)) * tile + self.range(0..=2) - 1
            }
        };
        size.min(most)
    }

    /// All of `range` if it has at most `count` indices; or else its ends, and one from each of `count` equal
    /// parts.
    pub fn sample(&mut self, range: Range<usize>, count: usize) -> Vec<usize> {
        if count >= range.len() {
            return range.collect();
        }
        let edge = |part: usize| range.start + part * range.len() / count;
        (0..count)
            .map(|part| self.0.usize(edge(part)..edge(part + 1)))
            .chain([range.start, range.end - 1])
            .collect()
    }

    /// Uniform in [0, 1).
    pub fn unit(&mut self) -> f32 {
        self.0.f32()
    }

    /// Bell-shaped values of mean 0 and variance 1: each is a sum of four uniform ones.
    pub fn normals(&mut self, count: usize) -> Vec<f32> {
        let normal = |bits: u64| {
            let sum = (bits & 0xFFFF) + ((bits >> 16) & 0xFFFF) + ((bits >> 32) & 0xFFFF) + (bits >> 48);
            (sum as f32 / 65535.0 - 2.0) * 1.732_050_8
        };
        (0..count).map(|_| normal(self.0.u64(..))).collect()
    }

    pub fn bytes(&mut self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        self.0.fill(&mut bytes);
        bytes
    }
}
