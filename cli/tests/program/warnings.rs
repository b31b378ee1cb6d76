//! Input that is valid, but whose result is probably not what was meant; and input that would overflow.

use safetensors::Dtype::{BF16, F16, F32, F64, U8};

use crate::dual_gemm::{GEMM, operands};
use crate::nvfp4::{ONE, ONES};
use crate::support::{Folder, Tensor, backend};

const ATTENTION: &str = "attention --q in:q --k in:k --v in:v";

#[test]
fn a_result_that_overflows_f16_names_the_remedy() {
    let weights = Tensor::full(F16, &[1, 16], 20.0);
    let folder =
        Folder::with(&[("a", Tensor::full(F16, &[1, 16], 1.0)), ("gate", weights.clone()), ("up", weights)]);
    for flags in ["--backend reference".to_owned(), format!("--verify --backend {}", backend())] {
        folder.run(&format!("run {GEMM} {flags} --out out")).ends(0, &["warning: ", "--out-dtype bf16"]);
        assert_eq!(folder.load("out")["c"].values(), [f64::INFINITY]);
        let said = folder.run(&format!("run {GEMM} {flags} --out-dtype bf16 --out out")).ends(0, &[]).stderr;
        assert!(!said.contains("warning"), "{said}");
        assert_eq!(folder.load("out")["c"].values(), [320.0 * 320.0]);
    }
}

#[test]
fn scores_that_overflow_f32_do_not_pass_in_silence() {
    let folder = Folder::with(&["q", "k", "v"].map(|name| (name, Tensor::full(BF16, &[1, 2, 1, 64], 1e30))));
    let said = folder.run(&format!("run {ATTENTION} --out out --backend {}", backend())).ends(0, &[]).stderr;
    let is_finite = folder.load("out")["out"].values().iter().all(|value| value.is_finite());
    assert_eq!(said.contains("warning: "), !is_finite, "{said}");
}

#[test]
fn every_input_that_overflows_is_refused() {
    let huge = |shape: &[usize]| Tensor::full(F64, shape, 1e300);
    for index in 0..3 {
        let mut tensors = operands([BF16; 2], &[1, 16], &[1, 16]);
        tensors[index].1 = huge(&[1, 16]);
        Folder::with(&tensors).refuses(GEMM, 2, &[&format!("`{}`", tensors[index].0), "1e300", "too large"]);
    }
    let ones = Tensor::full(BF16, &[1, 1, 1, 16], 1.0);
    let folder = Folder::with(&[
        ("q", ones.clone()),
        ("k", ones.clone()),
        ("v", ones),
        ("huge", huge(&[1, 1, 1, 16])),
        ("sinks", huge(&[1])),
        ("w", Tensor::full(U8, &[1, 8], ONES)),
        ("w_scale", Tensor::full(U8, &[1, 1], ONE)),
        ("w_scale_2", huge(&[])),
        ("x", Tensor::full(U8, &[1, 8], ONES)),
        ("x_scale", Tensor::full(U8, &[1, 1], ONE)),
        ("x_scale_2", Tensor::full(F32, &[], 1e30)),
    ]);
    folder.refuses("attention --q in:q --k in:k --v in:huge", 2, &["`huge`", "too large"]);
    folder.refuses(&format!("{ATTENTION} --sinks in:sinks"), 2, &["`sinks`", "too large"]);
    folder.refuses(&format!("{ATTENTION} --scale 1e300"), 2, &["scale"]);
    folder.refuses(&format!("{ATTENTION} --softcap 1e-60"), 2, &["--softcap", "too small"]);
    folder.refuses("dual-gemm --a in:q --b1 in:w --b2 in:x", 2, &["`w_scale_2`", "too large"]);
    folder.refuses("dual-gemm --a in:x --b1 in:x --b2 in:x", 2, &["global scales", "too large"]);
    folder.run("quantize in:huge --out small").ends(2, &["`huge`", "too large"]);
}

#[test]
fn one_tensor_as_gate_and_up_names_the_flag_for_that() {
    let folder = Folder::with(&operands([BF16; 2], &[1, 16], &[80, 16]));
    let run = |up: &str| {
        folder.run(&format!("run dual-gemm --a in:a --b1 in:gate --b2 {up} --out out --backend reference"))
    };
    run("./in:gate").ends(0, &["warning: ", "--gate-up", "N 80"]);
    assert!(!run("in:up").ends(0, &[]).stderr.contains("warning"));
}

/// Swaps the two sizes before the last.
fn swapped(tensor: &Tensor) -> Tensor {
    let (values, mut shape, rank) = (tensor.values(), tensor.shape.clone(), tensor.shape.len());
    let [outer, inner, width] = shape[rank - 3..] else { unreachable!() };
    shape.swap(rank - 3, rank - 2);
    Tensor::new(tensor.dtype, &shape, |index| {
        let (row, matrix) = (index / width % (outer * inner), index / (width * outer * inner));
        values[((matrix * outer + row % outer) * inner + row / outer) * width + index % width]
    })
}

#[test]
fn the_sizes_are_printed_as_they_were_understood() {
    let kv = Tensor::random(BF16, &[1, 2, 32, 64], 2);
    let folder =
        Folder::with(&[("q", Tensor::random(BF16, &[1, 8, 32, 64], 1)), ("k", kv.clone()), ("v", kv)]);
    let run = |flag: &str| folder.run(&format!("run {ATTENTION} {flag} --out out --backend reference"));
    run("").ends(0, &["8 queries, 2 keys, 32 query heads, 32 KV heads", "--heads-first"]);
    run("--heads-first").ends(0, &["32 queries, 32 keys, 8 query heads, 2 KV heads"]);
}

#[test]
fn heads_first_tensors_give_the_same_result() {
    let indices =
        [("offsets", Tensor::indices(&[3], &[0, 2, 5])), ("table", Tensor::indices(&[2, 1], &[2, 0]))];
    for (q, kv, flags) in [
        (&[2, 5, 4, 16][..], &[2, 7, 2, 16][..], "--causal"),
        (&[5, 4, 16], &[3, 7, 2, 16], "--q-offsets in:offsets --page-table in:table"),
    ] {
        let tensors =
            [("q", q, 1), ("k", kv, 2), ("v", kv, 3)].map(|it| (it.0, Tensor::random(F16, it.1, it.2)));
        let heads_first = tensors.each_ref().map(|(name, tensor)| (*name, swapped(tensor)));
        let usual = Folder::with(&[&tensors[..], &indices].concat()).results(&format!("{ATTENTION} {flags}"));
        let other = Folder::with(&[&heads_first[..], &indices].concat());
        for (usual, other) in usual.iter().zip(other.results(&format!("{ATTENTION} {flags} --heads-first"))) {
            assert_eq!((swapped(&usual["out"]), &usual["lse"]), (other["out"].clone(), &other["lse"]));
        }
    }
}

#[test]
fn mxfp4_weights_that_f16_cannot_hold_name_the_remedy() {
    // The codes of 0.5 and 6, and zeros.
    for (scale, codes, warns) in
        [(103, 0x71, true), (104, 0x71, false), (140, 0x71, false), (141, 0x71, true), (0, 0x80, false)]
    {
        let folder = Folder::with(&[
            ("a", Tensor::full(F16, &[1, 32], 1.0)),
            ("w_blocks", Tensor::full(U8, &[1, 1, 16], codes.into())),
            ("w_scales", Tensor::full(U8, &[1, 1], scale.into())),
        ]);
        let exact = if codes == 0x80 { 0.0 } else { 16.0 * 6.5 * 2f64.powi(scale - 127) };
        for (flag, warns) in [("", warns), ("--dtype bf16", false)] {
            let line = format!(
                "run linear --a in:a --b in:w_blocks --out-dtype f32 {flag} --out out --backend reference"
            );
            let said = folder.run(&line).ends(0, &[]).stderr;
            assert_eq!(said.contains("try --dtype bf16"), warns, "{scale} {flag}: {said}");
            assert_eq!(folder.load("out")["c"].values() != [exact], warns, "{scale} {flag}");
        }
    }
}
