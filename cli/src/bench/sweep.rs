//! The sets that a seed draws.

use super::cases::{Case, attention, gemm};
use super::problem::{Attention, Format, Gemm, GemmOp};
use crate::random::Random;

/// The MLP's width and the hidden size of published models.
const MLPS: [[usize; 2]; 14] = [
    [4864, 896],
    [8960, 1536],
    [5632, 2048],
    [9216, 2304],
    [9728, 2560],
    [2880, 2880],
    [8192, 3072],
    [18944, 3584],
    [11008, 4096],
    [12288, 4096],
    [13824, 5120],
    [27648, 5120],
    [2048, 7168],
    [28672, 8192],
];
/// Their query heads, key heads and head size.
const HEADS: [[usize; 3]; 12] = [
    [14, 2, 64],
    [32, 4, 64],
    [64, 8, 64],
    [32, 32, 80],
    [32, 32, 96],
    [12, 2, 128],
    [24, 8, 128],
    [28, 4, 128],
    [32, 32, 128],
    [40, 8, 128],
    [64, 8, 128],
    [16, 8, 256],
];

/// The heads and head size of published vision encoders, whose sequences are short and odd.
const VISION_HEADS: [[usize; 2]; 6] = [[6, 64], [12, 64], [16, 64], [16, 72], [16, 80], [16, 88]];

/// Shapes that nobody tuned for. Each range of sizes is drawn from, so that seeds are comparable.
pub fn cases(seed: u64) -> Vec<Case> {
    let mut random = Random::new(seed);
    let mut cases = Vec::new();
    for (set, format, draws, ranges) in [
        ("sweep-gemm", Format::Bf16, 3, &[(1, 64), (65, 512), (513, 2048), (2049, 6000)][..]),
        ("sweep-nvfp4-weights", Format::Nvfp4, 2, &[(1, 16), (17, 128)]),
    ] {
        for &(low, high) in ranges.iter().flat_map(|range| std::iter::repeat_n(range, draws)) {
            let [n, k] = random.one_of(&MLPS);
            cases.push(gemm(set, Gemm::new(GemmOp::DualGemm, [random.between(low, high), n, k], format)));
        }
    }
    for (low, high) in [(100, 700), (700, 3000), (3000, 9000)] {
        for causal in [false, true, true] {
            let ([q_heads, kv_heads, size], length) = (random.one_of(&HEADS), random.between(low, high));
            let batch = random.between(1, (12000 / length).min(16));
            cases.push(attention(
                "sweep-attention",
                Attention::prefill([batch, q_heads, kv_heads, length, size], causal),
            ));
        }
    }
    for (low, high) in [(1, 3), (4, 24), (25, 128)] {
        for _ in 0..2 {
            let ([q_heads, kv_heads, size], batch) = (random.one_of(&HEADS), random.between(low, high));
            // At most 2 GiB of keys and values.
            let keys = random.between(300, ((1 << 29) / (batch * kv_heads * size)).min(100_000));
            cases.push(attention(
                "sweep-attention",
                Attention::decode([batch, q_heads, kv_heads, keys, size]),
            ));
        }
    }
    for (low, high) in [(48, 200), (200, 400), (400, 800), (800, 1400)] {
        let ([heads, size], length) = (random.one_of(&VISION_HEADS), random.between(low, high) | 1);
        let batch = random.between(1, (20_000 / length).min(64));
        cases.push(attention("sweep-vision", Attention::prefill([batch, heads, heads, length, size], false)));
    }
    cases
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_names_a_sweep_that_fits_a_small_gpu() {
        assert_eq!(cases(7), cases(7));
        assert_ne!(cases(7), cases(8));
        assert!((0..20).flat_map(cases).all(|case| (1.0..2.2e9).contains(&case.problem.bytes())));
    }
}
