//! Stacked experts that a checkpoint holds as `[E, K, N]`.

use safetensors::Dtype::{BF16, F8_E4M3, F32, I32, U8};

use crate::support::{Folder, Tensor, silu};

const K: usize = 32;
const GROUPED: &str = "--a in:a --group-offsets in:offsets";

/// A row of A for each of two experts, and `tensors`.
fn experts(tensors: &[(&str, Tensor)]) -> Folder {
    let rows = [("a", Tensor::random(BF16, &[2, K], 1)), ("offsets", Tensor::indices(&[3], &[0, 1, 2]))];
    Folder::with(&[&rows, tensors].concat())
}

/// Each row of A times its own expert, whose element at `k` and `column` is `weight(expert, k, column)`.
fn products(n: usize, weight: impl Fn(usize, usize, usize) -> f64) -> Vec<f64> {
    let a = Tensor::random(BF16, &[2, K], 1).values();
    (0..2 * n).map(|at| (0..K).map(|k| a[at / n * K + k] * weight(at / n, k, at % n)).sum()).collect()
}

#[test]
fn a_square_stack_gets_a_warning_unless_its_order_is_given() {
    let down = Tensor::random(BF16, &[2, K, K], 2);
    let (values, folder) = (down.values(), experts(&[("experts.down_proj", down)]));
    let line = format!("linear {GROUPED} --b in:experts.down_proj --out-dtype f32");
    for result in folder.results(&format!("{line} --transposed")) {
        result["c"].assert_near(&products(K, |expert, k, column| values[(expert * K + k) * K + column]), 0.0);
    }
    let run = |flag: &str| folder.run(&format!("run {line} {flag} --out out --backend reference"));
    run("").ends(0, &["warning: ", "--transposed"]);
    assert!(!run("--transposed").ends(0, &[]).stderr.contains("warning"));
}

#[test]
fn gate_and_up_may_be_the_columns_of_one_stack() {
    let both = Tensor::random(F32, &[2, K, 6], 2);
    let values = both.values();
    let folder = experts(&[("both", both), ("usual", Tensor::random(BF16, &[2, 6, K], 2))]);
    let sides = products(6, |expert, k, column| values[(expert * K + k) * 6 + column]);
    let line = format!("dual-gemm {GROUPED} --interleaved --gate-up");
    for result in folder.results(&format!("{line} in:both --transposed")) {
        result["c"].assert_near(&Vec::from_iter(sides.chunks(2).map(|it| silu(it[0]) * it[1])), 1e-4);
    }
    folder.refuses(&format!("{line} in:both"), 2, &["`both`", "see --transposed"]);
    folder.refuses(&format!("{line} in:usual --transposed"), 2, &["`usual`", "leave out --transposed"]);
}

/// Each byte still holds two neighbours along K.
#[test]
fn modelopts_stacks_have_their_scales_under_another_name() {
    const N: usize = 5;
    let code = |expert: usize, k: usize, column: usize| (expert + 3 * k + 5 * column + k * column / 3) % 8;
    let exponent = |expert: usize, group: usize, column: usize| (expert + 2 * group + column) % 3;
    let bytes = Tensor::new(U8, &[2, K / 2, N], |at| {
        let (expert, k) = (at / (K / 2 * N), at / N % (K / 2) * 2);
        (code(expert, k, at % N) + 16 * code(expert, k + 1, at % N)) as f64
    });
    let scales =
        Tensor::new(F8_E4M3, &[2, 2, N], |at| (0x38 + 8 * exponent(at / (2 * N), at / N % 2, at % N)) as f64);
    let mut tensors =
        vec![("w", bytes), ("w_weight_scale_2", Tensor::full(F32, &[], 0.25)), ("w_weight_scale", scales)];
    let expected = products(N, |expert, k, column| {
        let scale = f64::from(1 << exponent(expert, k / 16, column)) * 0.25;
        [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][code(expert, k, column)] * scale
    });
    let line = format!("linear {GROUPED} --b in:w --transposed --out-dtype f32");
    for result in experts(&tensors).results(&line) {
        result["c"].assert_near(&expected, 0.0);
    }
    experts(&tensors).refuses(&format!("{line} --scale-layout blocked"), 2, &["row-major"]);
    tensors[2].1.shape = vec![2, N, 2];
    experts(&tensors).refuses(&line, 2, &["`w_weight_scale`", "shape [2, 2, 5]"]);
}

#[test]
fn other_formats_are_refused() {
    for (name, dtype) in [("w", F8_E4M3), ("w.qweight", I32), ("w_blocks", U8)] {
        let folder = experts(&[(name, Tensor::full(dtype, &[2, K, K], 0.0))]);
        folder.refuses(
            &format!("linear {GROUPED} --b in:{name} --transposed"),
            2,
            &[name, "--transposed takes"],
        );
    }
}
