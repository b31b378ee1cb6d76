//! The arithmetic of one run: from 16 values to their codes and their scale byte, and back.

use core::array::from_fn;

use super::rounding::{
    E4M3_NAN, E4M3_ONE, Reciprocal, divide_all, e2m1_round, e2m1_value, e4m3_round, e4m3_value,
};
use crate::abi::quantize::Scaling;

/// Magnitudes are compared as bits, where infinity and NaN are this or more.
const INFINITY: u32 = f32::INFINITY.to_bits();

/// The largest value of a code.
const E2M1_MAX: f32 = 6.0;

#[inline(always)]
fn magnitude(x: f32) -> u32 {
    x.to_bits() & u32::MAX >> 1
}

/// The largest of `largest` and the finite magnitudes of `x`, as bits.
#[inline(always)]
pub fn largest_finite(mut largest: u32, x: [f32; 16]) -> u32 {
    for i in 0..16 {
        largest = largest.max(if magnitude(x[i]) < INFINITY { magnitude(x[i]) } else { 0 });
    }
    largest
}

/// The global scale of a group of runs.
#[derive(Clone, Copy)]
pub struct GlobalScale {
    number: f32,
    reciprocal: Reciprocal,
    scaling: Scaling,
}

impl GlobalScale {
    #[inline(always)]
    pub fn new(number: f32, scaling: Scaling) -> Self {
        Self { number, reciprocal: Reciprocal::of(number), scaling }
    }

    /// Each of `x` with this scale applied.
    #[inline(always)]
    fn apply<const N: usize>(self, x: [f32; N]) -> [f32; N] {
        match self.scaling {
            Scaling::Multiplies => from_fn(|i| x[i] * self.number),
            Scaling::Divides => from_fn(|i| self.reciprocal.divide(x[i])),
        }
    }

    /// The scale, not yet rounded to e4m3, under which the magnitude `largest` gets the largest code.
    #[inline(always)]
    fn ideal_scale(self, largest: f32) -> f32 {
        match self.scaling {
            Scaling::Multiplies => divide_all([largest], E2M1_MAX * self.number)[0],
            Scaling::Divides => const { Reciprocal::of_constant(E2M1_MAX) }.divide(largest) * self.number,
        }
    }

    /// The codes and the scale byte of a run.
    #[inline(always)]
    pub fn encode(self, x: [f32; 16]) -> ([u32; 2], u32) {
        let mut largest = 0;
        for i in 0..16 {
            largest = largest.max(magnitude(x[i]));
        }
        if largest >= INFINITY {
            return ([0; 2], E4M3_NAN);
        }
        let ideal = self.ideal_scale(f32::from_bits(largest));
        let scale = if largest == 0 { E4M3_ONE } else { e4m3_round(ideal) };
        let [step] = self.apply([e4m3_value(scale)]);
        let quotients: [f32; 16] = divide_all(from_fn(|i| x[i].abs()), step);
        let codes = from_fn(|word| {
            // The top four bits of each value, of which only the sign is kept.
            let tops = (0..8).rev().fold(0, |tops, i| tops << 4 | x[8 * word + i].to_bits() >> 28);
            e2m1_round(from_fn(|i| quotients[8 * word + i])) | tops & 0x8888_8888
        });
        (codes, scale)
    }

    /// The values of a run.
    #[inline(always)]
    pub fn decode(self, codes: [u32; 2], scale: u32) -> [f32; 16] {
        self.apply(from_fn(|i| e2m1_value(codes[i / 8] >> (i % 8 * 4)) * e4m3_value(scale)))
    }
}
