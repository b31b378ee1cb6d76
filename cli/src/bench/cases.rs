//! The benchmark's fixed sets.

use super::problem::{Attention, Experts, Format, Gemm, GemmOp, Llama, Pass, Problem, Quantised};
use crate::random::Random;

#[derive(Clone, Debug, PartialEq)]
pub struct Case {
    pub set: &'static str,
    pub shape: String,
    pub problem: Problem,
    /// A plainer problem of ours to compare with, and its name.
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
const SMALL: [[usize; 3]; 4] = [[1, 8192, 2048], [16, 8192, 2048], [64, 8192, 2048], [8, 4864, 896]];
/// Published widths, at rows that lie between the tiles' sizes.
const ANY_M: [[usize; 3]; 12] = [
    [3, 8192, 2048],
    [24, 18944, 3584],
    [40, 14336, 4096],
    [72, 9728, 2560],
    [136, 14336, 4096],
    [200, 8960, 1536],
    [272, 13824, 5120],
    [400, 12288, 4096],
    [600, 8192, 3072],
    [900, 11008, 4096],
    [1400, 5632, 2048],
    [2048, 12288, 4096],
];
/// N and K of Llama-8B's QKV, output and down projections.
const LINEAR: [[usize; 2]; 3] = [[6144, 4096], [4096, 4096], [4096, 14336]];
/// Experts, those of each token, N and K: Mixtral-8x7B's, Qwen3-30B-A3B's and gpt-oss-20b's.
const MIXTRAL: [usize; 4] = [8, 2, 14336, 4096];
const QWEN3_MOE: [usize; 4] = [128, 8, 768, 2048];
const GPT_OSS: [usize; 4] = [32, 4, 2880, 2880];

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
/// Batch, query heads, key heads, queries and keys, with heads of 128: a few queries on a long cache, then single prompts.
const SERVED: [[usize; 5]; 8] = [
    [8, 40, 8, 1, 16384],
    [4, 28, 4, 4, 16384],
    [8, 32, 8, 32, 8192],
    [2, 64, 8, 128, 16384],
    [1, 32, 8, 512, 32768],
    [1, 28, 4, 700, 700],
    [1, 40, 8, 1500, 1500],
    [1, 32, 8, 2048, 2048],
];
/// Batch and query heads.
const MLA: [[usize; 2]; 3] = [[32, 16], [32, 128], [128, 128]];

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
    [gemms(), quantised_gemms(), mixtures(), attentions(), caches(), models()].concat()
}

fn dual(sizes: [usize; 3], format: Format) -> Gemm {
    Gemm::new(GemmOp::DualGemm, sizes, format)
}

fn gemms() -> Vec<Case> {
    let mut cases = Vec::new();
    for (set, shapes) in [
        ("gemm-contest", &CONTEST[..]),
        ("gemm-decode", &DECODE),
        ("gemm-prefill", &PREFILL),
        ("any-m", &ANY_M),
    ] {
        cases.extend(shapes.iter().map(|&sizes| gemm(set, dual(sizes, Format::Bf16))));
    }
    let linear = |sizes| gemm("linear", Gemm::new(GemmOp::Linear, sizes, Format::Bf16));
    cases.extend([1, 32, 2048].into_iter().flat_map(|m| LINEAR.map(|[n, k]| linear([m, n, k]))));
    cases
}

fn quantised_gemms() -> Vec<Case> {
    let (mut cases, nvfp4) = (Vec::new(), [&DECODE[..], &SMALL].concat());
    let both = |sizes, format| Gemm { quantised: Quantised::All, ..dual(sizes, format) };
    cases.extend(CONTEST.map(|sizes| gemm("nvfp4-contest", both(sizes, Format::Nvfp4))));
    for (set, format, repacked, shapes) in [
        ("nvfp4-weights", Format::Nvfp4, false, &DECODE[..]),
        ("nvfp4-small", Format::Nvfp4, false, &SMALL),
        ("nvfp4-repacked", Format::Nvfp4, true, &nvfp4),
        ("mxfp4-weights", Format::Mxfp4, false, &DECODE[..2]),
        ("mxfp4-repacked", Format::Mxfp4, true, &DECODE[..2]),
        ("int4-weights", Format::Int4, false, &DECODE[..2]),
        ("int4-repacked", Format::Int4, true, &DECODE[..2]),
        ("fp8-weights", Format::Fp8, false, &DECODE),
    ] {
        cases.extend(shapes.iter().map(|&sizes| gemm(set, Gemm { repacked, ..dual(sizes, format) })));
    }
    cases.extend([16, 512, 4096].map(|m| gemm("fp8-fp8", both([m, 14336, 4096], Format::Fp8))));
    for (set, format, repacked) in
        [("fp8-projections", Format::Fp8, false), ("nvfp4-projections", Format::Nvfp4, true)]
    {
        cases.extend(
            LINEAR.map(|[n, k]| gemm(set, Gemm { repacked, ..Gemm::new(GemmOp::Linear, [1, n, k], format) })),
        );
    }
    cases
}

fn mixtures() -> Vec<Case> {
    let grouped = |[experts, _, n, k]: [usize; 4], m| {
        let offsets = Some(Random::new(0).routing(m, experts));
        gemm("grouped", Gemm { offsets, ..dual([m, n, k], Format::Bf16) })
    };
    let down = |[experts, _, n, k]: [usize; 4], m| {
        let offsets = Some(Random::new(0).routing(m, experts));
        gemm("experts-down", Gemm { offsets, ..Gemm::new(GemmOp::Linear, [m, k, n], Format::Bf16) })
    };
    let block = |set, [experts, top, n, k]: [usize; 4], tokens, format| {
        let (choices, repacked) = (Random::new(0).choices(tokens, experts, top), format == Format::Mxfp4);
        let problem = Problem::Experts(Experts { experts, n, k, format, repacked, choices });
        let format =
            if format == Format::Bf16 { String::new() } else { format!(" {format:?}").to_uppercase() };
        Case { set, shape: format!("E{experts} T{tokens}x{top} N{n} K{k}{format}"), problem, baseline: None }
    };
    let shapes = [(MIXTRAL, 256), (MIXTRAL, 8192), (QWEN3_MOE, 256), (QWEN3_MOE, 8192)];
    let steps = [(QWEN3_MOE, Format::Bf16), (QWEN3_MOE, Format::Fp8), (GPT_OSS, Format::Mxfp4)];
    let mut cases = Vec::from(shapes.map(|(sizes, rows)| grouped(sizes, rows)));
    cases.extend(shapes.map(|(sizes, rows)| down(sizes, rows)));
    cases.extend(shapes.map(|(sizes, rows)| block("experts-block", sizes, rows / sizes[1], Format::Bf16)));
    cases.extend(steps.map(|(sizes, format)| block("experts-step", sizes, 1, format)));
    cases
}

fn attentions() -> Vec<Case> {
    let (mut cases, prefill, decode) = (Vec::new(), Attention::prefill, Attention::decode);
    for (set, shapes) in [("attention-short", &SHORT[..]), ("attention-prefill", &LONG)] {
        cases.extend(
            shapes.iter().flat_map(|&it| [false, true].map(|causal| attention(set, prefill(it, causal)))),
        );
    }
    cases
        .extend(CACHES.map(|[batch, keys]| attention("attention-decode", decode([batch, 32, 8, keys, 128]))));
    cases.extend(SERVED.map(|[batch, q_heads, kv_heads, queries, keys]| {
        let whole = prefill([batch, q_heads, kv_heads, keys, 128], queries > 1);
        attention("attention-server", Attention { queries, ..whole })
    }));
    cases.extend([false, true].map(|causal| {
        attention("attention-192", Attention { v_head_size: 128, ..prefill([1, 64, 64, 4096, 192], causal) })
    }));

    // A window's cost should be that of as many keys without one.
    let windowed = |whole| attention("window", Attention { window: Some(1023), causal: true, ..whole });
    cases
        .push(windowed(decode([16, 32, 8, 32768, 128])).against("1024 keys", decode([16, 32, 8, 1024, 128])));
    cases.push(windowed(prefill(LONG[2], true)).against("1024 keys", prefill(LONG[0], false)));
    cases
}

/// Attention on paged caches.
fn caches() -> Vec<Case> {
    let decode = |[batch, keys]: [usize; 2]| Attention::decode([batch, 32, 8, keys, 128]);
    let in_pages = |set, dense: Attention| attention(set, dense.in_pages()).against("contiguous", dense);
    let mut cases = Vec::from(CACHES.map(|sizes| in_pages("paged-decode", decode(sizes))));
    cases.extend(
        [LONG[0], LONG[1], LONG[3]].map(|sizes| in_pages("paged-prefill", Attention::prefill(sizes, true))),
    );

    let lengths = [&[65536][..], &[512; 63]].concat();
    let uneven = Attention { paged: Some(lengths), ..decode([64, 65536]) };
    let even = decode([64, (65536 + 63 * 512) / 64]).in_pages();
    let shape = "B1x65536+63x512 H32/8 D128".to_owned();
    cases.push(Case { shape, ..attention("uneven-decode", uneven).against("even", even) });

    cases.extend([CACHES[3], CACHES[4]].map(|sizes| {
        let wide = decode(sizes).in_pages();
        attention("fp8-cache", Attention { fp8: true, ..wide.clone() }).against("bf16", wide)
    }));
    cases.extend(MLA.map(|[batch, heads]| {
        let latent = Attention::decode([batch, heads, 1, 4096, 576]).in_pages();
        attention("mla-decode", Attention { page: 64, v_head_size: 512, v_in_k: true, ..latent })
    }));
    cases
}

fn models() -> Vec<Case> {
    let pass = |set, (name, model), [batch, queries, keys]: [usize; 3], format| {
        let shape = format!("{name} B{batch} {}{keys}", if queries == 1 { "Sk" } else { "S" });
        Case {
            set,
            shape,
            problem: Problem::Model(Pass { model, batch, queries, keys, format }),
            baseline: None,
        }
    };
    let (mut cases, models, step) =
        (Vec::new(), [("Llama-1B", LLAMA_1B), ("Llama-8B", LLAMA_8B)], [1, 1, 1024]);
    for (set, sizes) in
        [("model-batch-1", step), ("model-batch-32", [32, 1, 1024]), ("model-prefill", [1, 2048, 2048])]
    {
        cases.extend(models.map(|model| pass(set, model, sizes, Format::Bf16)));
    }
    cases.extend([("model-fp8", Format::Fp8), ("model-nvfp4", Format::Nvfp4)].map(|(set, format)| {
        let baseline = Some(("bf16", pass(set, models[1], step, Format::Bf16).problem));
        Case { baseline, ..pass(set, models[1], step, format) }
    }));
    cases
}

pub fn gemm(set: &'static str, it: Gemm) -> Case {
    let groups = it.offsets.as_ref().map_or(String::new(), |offsets| format!("G{} ", offsets.len() - 1));
    let shape = format!("{groups}M{} N{} K{}", it.m, it.n, it.k);
    Case { set, shape, problem: Problem::Gemm(it), baseline: None }
}

pub fn attention(set: &'static str, it: Attention) -> Case {
    let mask = match (it.window, it.causal, it.queries) {
        (Some(left), ..) => format!(" last {}", left + 1),
        (None, true, _) => " causal".to_owned(),
        (None, false, 1) => String::new(),
        (None, false, _) => " full".to_owned(),
    };
    let lengths = match it.queries {
        1 => format!("Sk{}", it.keys),
        queries if queries == it.keys => format!("S{queries}"),
        queries => format!("Sq{queries} Sk{}", it.keys),
    };
    let v_size = if it.v_head_size == it.head_size { String::new() } else { format!("/{}", it.v_head_size) };
    let shape =
        format!("B{} H{}/{} {lengths} D{}{v_size}{mask}", it.batch, it.q_heads, it.kv_heads, it.head_size);
    Case { set, shape, problem: Problem::Attention(it), baseline: None }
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
            ("linear M1 N6144", "linear"),
            ("E8 T128", "experts"),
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
    fn each_case_has_a_name_of_its_own() {
        let cases = fixed();
        let names = std::collections::BTreeSet::from_iter(cases.iter().map(|case| (case.set, &case.shape)));
        assert_eq!(names.len(), cases.len());
    }

    #[test]
    fn every_row_is_routed_and_unevenly() {
        let Problem::Gemm(Gemm { offsets: Some(offsets), .. }) = only("grouped G8 M8192").problem else {
            panic!()
        };
        let sizes: Vec<i32> = offsets.windows(2).map(|pair| pair[1] - pair[0]).collect();
        assert_eq!((offsets[0], sizes.len(), offsets[8]), (0, 8, 8192));
        assert!(2 * sizes.iter().min().unwrap() < *sizes.iter().max().unwrap());
    }
}
