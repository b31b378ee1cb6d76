//! The benchmark's sets: the fixed ones, and those that a seed draws.

use super::problem::{Attention, Gemm, GemmOp, Llama, Pass, Problem, Quantised};
use crate::random::Random;

#[derive(Clone, Debug, PartialEq)]
pub struct Case {
    pub set: &'static str,
    pub shape: String,
    pub problem: Problem,
    /// Where no other library offers the same problem: a plainer one of ours to compare with, and its name.
    pub baseline: Option<(&'static str, Problem)>,
}

impl Case {
    /// Whether one of the comma-separated parts of `filter` occurs in "SET SHAPE".
    pub fn matches(&self, filter: &str) -> bool {
        let name = format!("{} {}", self.set, self.shape).to_lowercase();
        filter.split(',').any(|part| name.contains(&part.trim().to_lowercase()))
    }

    fn against(self, name: &'static str, baseline: Attention) -> Self {
        Self { baseline: Some((name, Problem::Attention(baseline))), ..self }
    }
}

const CONTEST: [[usize; 3]; 4] = [[256, 4096, 7168], [512, 4096, 7168], [256, 3072, 4096], [512, 3072, 7168]];
const DECODE: [[usize; 3]; 3] = [[1, 14336, 4096], [16, 14336, 4096], [64, 14336, 4096]];
const PREFILL: [[usize; 3]; 3] = [[512, 14336, 4096], [4096, 14336, 4096], [8192, 3072, 1024]];
/// N and K of Llama-8B's QKV, output and down projections.
const LINEAR: [[usize; 2]; 3] = [[6144, 4096], [4096, 4096], [4096, 14336]];
/// Experts, N and K.
const EXPERTS: [[usize; 3]; 2] = [[8, 14336, 4096], [128, 768, 2048]];

/// Batch, query heads, key heads, length and head size.
const SHORT: [[usize; 5]; 2] = [[1, 8, 8, 128, 64], [4, 8, 8, 512, 64]];
const LONG: [[usize; 5]; 5] = [
    [16, 16, 16, 1024, 128],
    [4, 32, 8, 4096, 128],
    [1, 16, 16, 16384, 128],
    [4, 32, 32, 4096, 64],
    [4, 8, 8, 4096, 256],
];
/// Batch and keys, for one query with 32/8 heads of 128.
const CACHES: [[usize; 2]; 5] = [[1, 1024], [1, 8192], [1, 131072], [16, 4096], [64, 8192]];

const LLAMA_1B: Llama = Llama {
    layers: 16,
    width: 2048,
    mlp: 8192,
    q_heads: 32,
    kv_heads: 8,
    head_size: 64,
    vocabulary: 128_256,
    tied: true,
};
const LLAMA_8B: Llama =
    Llama { layers: 32, width: 4096, mlp: 14336, head_size: 128, tied: false, ..LLAMA_1B };

pub fn fixed() -> Vec<Case> {
    let mut cases = Vec::new();
    for (set, quantised, shapes) in [
        ("gemm-contest", Quantised::None, &CONTEST[..]),
        ("gemm-decode", Quantised::None, &DECODE),
        ("gemm-prefill", Quantised::None, &PREFILL),
        ("nvfp4-contest", Quantised::All, &CONTEST),
        ("nvfp4-weights", Quantised::Weights, &DECODE),
    ] {
        cases.extend(shapes.iter().map(|&sizes| gemm(set, sizes, quantised, None)));
    }
    for [experts, n, k] in EXPERTS {
        let routed = |m| Some(Random::new(0).routing(m, experts));
        cases.extend([256, 8192].map(|m| gemm("grouped", [m, n, k], Quantised::None, routed(m))));
    }
    cases.extend([1, 32, 2048].into_iter().flat_map(|m| LINEAR.map(|[n, k]| linear([m, n, k]))));

    for (set, shapes) in [("attention-short", &SHORT[..]), ("attention-prefill", &LONG)] {
        cases.extend(
            shapes.iter().flat_map(|&it| [false, true].map(|causal| attention(set, prefill(it, causal)))),
        );
    }
    let caches = CACHES.map(|[batch, keys]| decode([batch, 32, 8, keys, 128]));
    cases.extend(caches.iter().map(|it| attention("attention-decode", it.clone())));

    let in_pages = |set, dense: Attention| {
        let paged = Attention { paged: Some(vec![dense.keys; dense.batch]), ..dense.clone() };
        attention(set, paged).against("contiguous", dense)
    };
    cases.extend(caches.map(|dense| in_pages("paged-decode", dense)));
    cases.extend([LONG[0], LONG[1], LONG[3]].map(|sizes| in_pages("paged-prefill", prefill(sizes, true))));

    let of_lengths = |lengths: Vec<usize>| {
        let dense = decode([lengths.len(), 32, 8, lengths[0], 128]);
        Attention { paged: Some(lengths), ..dense }
    };
    let uneven = of_lengths([&[65536][..], &[512; 63]].concat());
    let even = of_lengths(vec![(65536 + 63 * 512) / 64; 64]);
    let shape = "B1x65536+63x512 H32/8 D128".to_owned();
    cases.push(Case { shape, ..attention("uneven-decode", uneven).against("even", even) });

    // A window's cost should be that of as many keys without one.
    let windowed = |whole| attention("window", Attention { window: Some(1023), causal: true, ..whole });
    cases
        .push(windowed(decode([16, 32, 8, 32768, 128])).against("1024 keys", decode([16, 32, 8, 1024, 128])));
    cases.push(windowed(prefill(LONG[2], true)).against("1024 keys", prefill(LONG[0], false)));

    for (set, batch, queries, keys) in
        [("model-batch-1", 1, 1, 1024), ("model-batch-32", 32, 1, 1024), ("model-prefill", 1, 2048, 2048)]
    {
        cases.extend([("Llama-1B", LLAMA_1B), ("Llama-8B", LLAMA_8B)].map(|(name, model)| {
            let shape = format!("{name} B{batch} {}{keys}", if queries == 1 { "Sk" } else { "S" });
            Case { set, shape, problem: Problem::Model(Pass { model, batch, queries, keys }), baseline: None }
        }));
    }
    cases
}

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

/// Shapes that nobody tuned for. Each range of sizes is drawn from, so that seeds are comparable.
pub fn sweep(seed: u64) -> Vec<Case> {
    let mut random = Random::new(seed);
    let mut cases = Vec::new();
    for (set, quantised, draws, ranges) in [
        ("sweep-gemm", Quantised::None, 3, &[(1, 64), (65, 512), (513, 2048), (2049, 6000)][..]),
        ("sweep-nvfp4-weights", Quantised::Weights, 2, &[(1, 16), (17, 128)]),
    ] {
        for &(low, high) in ranges.iter().flat_map(|range| std::iter::repeat_n(range, draws)) {
            let [n, k] = random.one_of(&MLPS);
            cases.push(gemm(set, [random.between(low, high), n, k], quantised, None));
        }
    }
    for (low, high) in [(100, 700), (700, 3000), (3000, 9000)] {
        for causal in [false, true, true] {
            let ([q_heads, kv_heads, size], length) = (random.one_of(&HEADS), random.between(low, high));
            let batch = random.between(1, (12000 / length).min(16));
            cases.push(attention(
                "sweep-attention",
                prefill([batch, q_heads, kv_heads, length, size], causal),
            ));
        }
    }
    for (low, high) in [(1, 3), (4, 24), (25, 128)] {
        for _ in 0..2 {
            let ([q_heads, kv_heads, size], batch) = (random.one_of(&HEADS), random.between(low, high));
            // At most 2 GiB of keys and values.
            let keys = random.between(300, ((1 << 29) / (batch * kv_heads * size)).min(100_000));
            cases.push(attention("sweep-attention", decode([batch, q_heads, kv_heads, keys, size])));
        }
    }
    cases
}

fn gemm(set: &'static str, [m, n, k]: [usize; 3], quantised: Quantised, offsets: Option<Vec<i32>>) -> Case {
    let groups = offsets.as_ref().map_or(String::new(), |offsets| format!("G{} ", offsets.len() - 1));
    let problem = Problem::Gemm(Gemm { op: GemmOp::DualGemm, m, n, k, quantised, offsets });
    Case { set, shape: format!("{groups}M{m} N{n} K{k}"), problem, baseline: None }
}

fn linear([m, n, k]: [usize; 3]) -> Case {
    let problem = Gemm { op: GemmOp::Linear, m, n, k, quantised: Quantised::None, offsets: None };
    Case { problem: Problem::Gemm(problem), ..gemm("linear", [m, n, k], Quantised::None, None) }
}

fn attention(set: &'static str, it: Attention) -> Case {
    let mask = match (it.window, it.causal, it.queries) {
        (Some(left), ..) => format!(" last {}", left + 1),
        (None, true, _) => " causal".to_owned(),
        (None, false, 1) => String::new(),
        (None, false, _) => " full".to_owned(),
    };
    let length = if it.queries == 1 { "Sk" } else { "S" };
    let shape =
        format!("B{} H{}/{} {length}{} D{}{mask}", it.batch, it.q_heads, it.kv_heads, it.keys, it.head_size);
    Case { set, shape, problem: Problem::Attention(it), baseline: None }
}

fn prefill([batch, q_heads, kv_heads, keys, head_size]: [usize; 5], causal: bool) -> Attention {
    Attention { batch, queries: keys, keys, q_heads, kv_heads, head_size, causal, window: None, paged: None }
}

fn decode(sizes: [usize; 5]) -> Attention {
    Attention { queries: 1, ..prefill(sizes, false) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn only(filter: &str) -> Case {
        let found: Vec<Case> = fixed().into_iter().filter(|case| case.matches(filter)).collect();
        assert_eq!(found.len(), 1, "{filter}");
        found[0].clone()
    }

    #[test]
    fn a_filter_takes_alternatives() {
        assert_eq!(fixed().iter().filter(|case| case.matches("gemm-, Short")).count(), 14);
    }

    /// The peers script reads these, from other builds too.
    #[test]
    fn a_problem_names_its_operation() {
        for (filter, op) in [
            ("decode M1 N", "dual-gemm"),
            ("M1 N6144", "linear"),
            ("uneven", "attention"),
            ("8B B32", "model"),
        ] {
            assert_eq!(serde_json::json!(only(filter).problem)["op"], op);
        }
    }

    #[test]
    fn work_is_counted_by_what_is_visible() {
        let pairs = |filter| only(filter).problem.flops() / (4.0 * 8.0 * 64.0);
        assert_eq!(pairs("S128 D64 full"), 128.0 * 128.0);
        assert_eq!(pairs("S128 D64 causal"), 128.0 * 129.0 / 2.0);
        for filter in ["uneven", "window B16"] {
            let Case { problem, baseline, .. } = only(filter);
            assert_eq!(problem.bytes(), baseline.unwrap().1.bytes());
        }
    }

    #[test]
    fn a_decode_step_moves_little_but_the_weights() {
        // Llama 3.2 1B has 1.236 billion parameters, all of which a step reads. Its cache here is 34 MB.
        assert!((2.50e9..2.52e9).contains(&only("Llama-1B B1 Sk1024").problem.bytes()));
    }

    #[test]
    fn every_row_is_routed_and_unevenly() {
        let Problem::Gemm(Gemm { offsets: Some(offsets), .. }) = only("G8 M8192").problem else { panic!() };
        let sizes: Vec<i32> = offsets.windows(2).map(|pair| pair[1] - pair[0]).collect();
        assert_eq!((offsets[0], sizes.len(), offsets[8]), (0, 8, 8192));
        assert!(2 * sizes.iter().min().unwrap() < *sizes.iter().max().unwrap());
    }

    #[test]
    fn a_seed_names_a_sweep_that_fits_a_small_gpu() {
        assert_eq!(sweep(7), sweep(7));
        assert_ne!(sweep(7), sweep(8));
        assert!((0..20).flat_map(sweep).all(|case| (1.0..2.2e9).contains(&case.problem.bytes())));
    }
}
