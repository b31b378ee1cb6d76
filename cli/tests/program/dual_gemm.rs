//! `run dual-gemm` on 16-bit and f32 tensors.

use safetensors::Dtype::{self, BF16, F16, F32, I32};

use crate::support::{Folder, Tensor, silu};

pub const GEMM: &str = "dual-gemm --a in:a --b1 in:gate --b2 in:up";

pub fn operands(dtypes: [Dtype; 2], a: &[usize], weights: &[usize]) -> Vec<(&'static str, Tensor)> {
    let weights = |seed| Tensor::random(dtypes[1], weights, seed);
    vec![("a", Tensor::random(dtypes[0], a, 1)), ("gate", weights(2)), ("up", weights(3))]
}

/// C, where each row uses the pair of weights that `pair_of` gives it, and is zero if there is none.
pub fn product(tensors: &[(&str, Tensor)], pair_of: impl Fn(usize) -> Option<usize>) -> Vec<f64> {
    let [a, gate, up] = [0, 1, 2].map(|index| tensors[index].1.values());
    let &[.., n, k] = &tensors[1].1.shape[..] else { panic!("weights are matrices") };
    let element = |index: usize| {
        let Some(pair) = pair_of(index / n) else { return 0.0 };
        let dot = |weights: &[f64]| {
            (0..k).map(|i| a[index / n * k + i] * weights[(pair * n + index % n) * k + i]).sum()
        };
        silu(dot(&gate)) * dot(&up)
    };
    (0..a.len() / k * n).map(element).collect()
}

#[test]
fn leading_dimensions_fold_into_the_rows() {
    let tensors = operands([BF16; 2], &[2, 3, 5, 72], &[40, 72]);
    for arch in ["", "--arch sm80"] {
        for result in Folder::with(&tensors).results(&format!("{GEMM} {arch}")) {
            assert_eq!(Vec::from_iter(result.keys()), ["c"]);
            assert_eq!((result["c"].dtype, &result["c"].shape[..]), (BF16, &[2, 3, 5, 40][..]));
            result["c"].assert_near(&product(&tensors, |_| Some(0)), 1e-4);
        }
    }
}

#[test]
fn a_batch_takes_another_output_type() {
    let tensors = operands([F16; 2], &[3, 5, 33], &[3, 7, 33]);
    for result in Folder::with(&tensors).results(&format!("{GEMM} --out-dtype bf16")) {
        assert_eq!(result["c"].dtype, BF16);
        result["c"].assert_near(&product(&tensors, |row| Some(row / 5)), 1e-4);
    }
}

#[test]
fn rows_in_no_group_are_zero() {
    let mut tensors = operands([BF16; 2], &[12, 64], &[3, 24, 64]);
    tensors.push(("offsets", Tensor::new(Dtype::I64, &[4], |index| [1.0, 4.0, 4.0, 10.0][index])));
    let pair_of = |row| (1..10).contains(&row).then_some(if row < 4 { 0 } else { 2 });
    for result in Folder::with(&tensors).results(&format!("{GEMM} --group-offsets in:offsets")) {
        result["c"].assert_near(&product(&tensors, pair_of), 1e-4);
    }
}

#[test]
fn empty_tensors_are_valid() {
    for (m, n, k) in [(0, 8, 16), (3, 0, 16), (3, 8, 0)] {
        for result in Folder::with(&operands([F16; 2], &[m, k], &[n, k])).results(GEMM) {
            assert_eq!(result["c"], Tensor::full(F16, &[m, n], 0.0));
        }
    }
}

#[test]
fn other_types_are_rounded_with_a_notice() {
    for (dtypes, flag, used) in [
        ([F32, F16], "", F16),
        ([F32, F32], "", BF16),
        ([F32, F32], "--dtype f16", F16),
        ([F16, BF16], "--dtype bf16", BF16),
    ] {
        let tensors = operands(dtypes, &[3, 16], &[8, 16]);
        let folder = Folder::with(&tensors);
        folder
            .run(&format!("run {GEMM} {flag} --out out --backend reference"))
            .ends(0, &["`a`", "is rounded to"]);
        assert_eq!(folder.load("out")["c"].dtype, used);
        folder.load("out")["c"].assert_near(&product(&tensors, |_| Some(0)), 1e-4);
    }
}

#[test]
fn wrong_types_and_shapes_are_refused() {
    let refused =
        |tensors: &[_], flags, parts| Folder::with(tensors).refuses(&format!("{GEMM} {flags}"), 2, parts);
    refused(&operands([F16, BF16], &[3, 16], &[8, 16]), "", &["differ in type", "--dtype"]);
    refused(&operands([I32, F16], &[3, 16], &[8, 16]), "", &["`a` (I32 [3, 16])"]);
    refused(&operands([F16; 2], &[3, 16], &[16, 40]), "", &["`gate` (F16 [16, 40]) looks transposed"]);
    refused(&operands([F16; 2], &[3, 16], &[8, 24]), "", &["16", "--b1 (gate): `gate` (F16 [8, 24])"]);
    refused(&operands([F16; 2], &[], &[8, 24]), "", &["`a`"]);
    refused(&operands([F16; 2], &[3, 16], &[16]), "", &["[N, K]"]);

    let mut tensors = operands([F32; 2], &[3, 16], &[2, 8, 16]);
    tensors.extend([
        ("good", Tensor::indices(&[3], &[0, 1, 3])),
        ("falling", Tensor::indices(&[3], &[0, 3, 2])),
    ]);
    refused(&tensors, "", &["group_offsets"]);
    refused(&tensors, "--group-offsets in:falling", &["offsets[2] is 2"]);
    tensors[0].1 = Tensor::full(F32, &[3, 16], 1e6);
    refused(&tensors, "--group-offsets in:good --dtype f16", &["too large for f16"]);
}
