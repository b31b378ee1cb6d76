//! `run` on FP8, MXFP4 and INT4 checkpoints. Each holds weights whose values the test knows.

use std::fs;

use safetensors::Dtype::{self, BF16, F8_E4M3, F16, F32, I32, I64, U8};

use crate::support::{Folder, Tensor, silu};

type Named = Vec<(&'static str, Tensor)>;

const N: usize = 136;
const K: usize = 192;
/// INT4's groups in a row.
const GROUPS: usize = K / 64;

/// Two rows of multiples of 1/64.
fn a() -> Tensor {
    Tensor::random(BF16, &[2, K], 1)
}

/// The products of `a`'s rows with the weights' rows.
fn products(a: &[f64], weight: impl Fn(usize, usize) -> f64) -> Vec<f64> {
    let product = |index: usize| (0..K).map(|k| a[index / N * K + k] * weight(index % N, k)).sum();
    (0..2 * N).map(product).collect()
}

/// Requires `run linear` on the tensor `name` to multiply by `weight`, with and without `flags`.
#[track_caller]
fn multiplies_by(mut tensors: Named, name: &str, flags: &str, weight: impl Fn(usize, usize) -> f64) {
    tensors.push(("a", a()));
    let (folder, expected) = (Folder::with(&tensors), products(&a().values(), weight));
    for flags in std::collections::BTreeSet::from(["", flags]) {
        for result in folder.results(&format!("linear --a in:a --b in:{name} --out-dtype f32 {flags}")) {
            assert_eq!(result["c"].shape, [2, N]);
            let off =
                result["c"].values().iter().zip(&expected).map(|(c, it)| (c - it).abs()).fold(0.0, f64::max);
            assert!(off < 1e-3, "{name} {flags} is off by {off}");
        }
    }
}

fn matrix(dtype: Dtype, [rows, columns]: [usize; 2], value: impl Fn(usize, usize) -> f64) -> Tensor {
    Tensor::new(dtype, &[rows, columns], |index| value(index / columns, index % columns))
}

/// Some e4m3 codes, and their values.
fn fp8(row: usize, k: usize) -> (f64, f64) {
    [(56.0, 1.0), (196.0, -3.0), (48.0, 0.5), (0.0, 0.0), (74.0, 5.0)][(row + 3 * k + row * k / 7) % 5]
}

fn fp8_codes(rows: usize) -> Tensor {
    matrix(F8_E4M3, [rows, K], |row, k| fp8(row, k).0)
}

fn scale(row: usize, column: usize) -> f64 {
    [0.25, 0.5, 1.0, 0.125, 2.0][(row + 2 * column) % 5]
}

#[test]
fn fp8_is_scaled_as_its_companion_is_shaped() {
    type Scale = fn(usize, usize) -> f64;
    let cases: [(&str, Tensor, Scale); 4] = [
        ("p.weight_scale", Tensor::full(F32, &[], 0.25), |_, _| 0.25),
        ("p.weight_scale", matrix(BF16, [N, 1], scale), |row, _| scale(row, 0)),
        ("p.weight_scale_inv", matrix(F32, [2, 2], scale), |row, k| scale(row / 128, k / 128)),
        ("p.weight_scale", Tensor { shape: vec![2, 1, 2, 1], ..matrix(F16, [2, 2], scale) }, |row, k| {
            scale(row / 128, k / 128)
        }),
    ];
    for (name, scales, factor) in cases {
        let tensors =
            vec![("p.weight", fp8_codes(N)), (name, scales), ("p.input_scale", Tensor::full(F32, &[], 9.0))];
        multiplies_by(tensors, "p.weight", "", |row, k| fp8(row, k).1 * factor(row, k));
    }
}

#[test]
fn fp8_activations_have_a_scale_of_their_own() {
    let a = Vec::from_iter((0..2 * K).map(|i| fp8(i / K, i % K).1 * scale(i / K, i % K / 128) / 64.0));
    let both = products(&a, |row, k| fp8(row, k).1 * scale(row / 128, k / 128));
    let folder = Folder::with(&[
        ("a", fp8_codes(2)),
        ("a_scale", matrix(F32, [2, 2], |row, block| scale(row, block) / 64.0)),
        ("w", fp8_codes(N)),
        ("w_scale_inv", matrix(F32, [2, 2], scale)),
    ]);
    for result in folder.results("dual-gemm --a in:a --b1 in:w --b2 in:w") {
        assert_eq!(result["c"].dtype, BF16);
        result["c"].assert_near(&Vec::from_iter(both.iter().map(|&it| silu(it) * it)), 1e-2);
    }
}

fn nibble(row: usize, k: usize) -> usize {
    (5 * row + 3 * k + row * k / 11) % 16
}

fn mxfp4(row: usize, k: usize) -> f64 {
    let code = nibble(row, k);
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][code % 8] * [1.0, -1.0][code / 8] * scale(row, k / 32)
}

/// The blocks, as rows of bytes, and the scales.
fn mxfp4_tensors() -> [Tensor; 2] {
    let bytes =
        matrix(U8, [N, K / 2], |row, byte| (nibble(row, 2 * byte) + 16 * nibble(row, 2 * byte + 1)) as f64);
    [bytes, matrix(U8, [N, K / 32], |row, block| 127.0 + scale(row, block).log2())]
}

#[test]
fn mxfp4_under_both_of_its_conventions() {
    let [bytes, scales] = mxfp4_tensors();
    let blocks = Tensor { shape: vec![N, K / 32, 16], ..bytes.clone() };
    multiplies_by(vec![("p_blocks", blocks), ("p_scales", scales.clone())], "p_blocks", "--repack", mxfp4);
    for dtype in [U8, Dtype::F8_E8M0] {
        let tensors =
            vec![("p.weight_packed", bytes.clone()), ("p.weight_scale", Tensor { dtype, ..scales.clone() })];
        multiplies_by(tensors, "p.weight_packed", "", mxfp4);
    }
}

/// Two experts of 34 columns each, with a row of A for each.
#[test]
fn gpt_oss_experts_as_they_are_published() {
    let [bytes, scales] = mxfp4_tensors();
    let bias = Tensor::random(BF16, &[2, N / 2], 2);
    let (all, biases) = (products(&a().values(), mxfp4), bias.values());
    let expected = (0..N / 2).map(|index| {
        let [gate, up] = [2 * index, 2 * index + 1].map(|row| all[index / (N / 4) * N + row] + biases[row]);
        gate.min(7.0) / (1.0 + (-1.702 * gate.min(7.0)).exp()) * (up.clamp(-7.0, 7.0) + 1.0)
    });
    let expected = Vec::from_iter(expected);
    let folder = Folder::with(&[
        ("a", a()),
        ("gate_up_blocks", Tensor { shape: vec![2, N / 2, K / 32, 16], ..bytes }),
        ("gate_up_scales", Tensor { shape: vec![2, N / 2, K / 32], ..scales }),
        ("gate_up_bias", bias),
        ("offsets", Tensor::indices(&[3], &[0, 1, 2])),
    ]);
    let line = "dual-gemm --a in:a --gate-up in:gate_up_blocks --interleaved --gate-up-bias in:gate_up_bias \
                --activation gpt-oss --limit 7 --group-offsets in:offsets";
    for result in folder.results(line) {
        result["c"].assert_near(&expected, 1e-3);
    }
}

fn zero_point(row: usize, group: usize) -> usize {
    (7 * row + group) % 16
}

/// Words whose nibble `i` is `nibble(row, column, i)`.
fn words(sizes: [usize; 2], nibble: impl Fn(usize, usize, usize) -> usize) -> Tensor {
    let word = |row, column| (0..8).map(|i| (nibble(row, column, i) as u32) << (4 * i)).sum::<u32>();
    matrix(I32, sizes, |row, column| word(row, column).cast_signed().into())
}

fn int4(row: usize, k: usize) -> f64 {
    (nibble(row, k) as f64 - zero_point(row, k / 64) as f64) * scale(row, k / 64)
}

fn compressed_tensors() -> Named {
    vec![
        ("p.weight_packed", words([N, K / 8], |row, word, i| nibble(row, 8 * word + i))),
        ("p.weight_scale", matrix(BF16, [N, GROUPS], scale)),
        ("p.weight_shape", Tensor::new(I64, &[2], |dim| [N, K][dim] as f64)),
    ]
}

fn gptq() -> Named {
    vec![
        ("p.qweight", words([K / 8, N], |word, row, i| nibble(row, 8 * word + i))),
        ("p.qzeros", words([GROUPS, N / 8], |group, word, i| (zero_point(8 * word + i, group) + 15) % 16)),
        ("p.scales", matrix(F16, [GROUPS, N], |group, row| scale(row, group))),
        ("p.g_idx", Tensor::new(I32, &[K], |k| (k / 64) as f64)),
    ]
}

#[test]
fn int4_in_each_packing() {
    let symmetric = |row, k| (nibble(row, k) as f64 - 8.0) * scale(row, k / 64);
    multiplies_by(compressed_tensors(), "p.weight_packed", "--repack", symmetric);
    let zero_points = words([N / 8, GROUPS], |word, group, i| zero_point(8 * word + i, group));
    multiplies_by(
        [compressed_tensors(), vec![("p.weight_zero_point", zero_points)]].concat(),
        "p.weight_packed",
        "",
        int4,
    );
    multiplies_by(gptq(), "p.qweight", "--repack", int4);

    let column = |word: usize, i: usize| 8 * word + [0, 2, 4, 6, 1, 3, 5, 7][i];
    let awq = vec![
        ("p.qweight", words([K, N / 8], |k, word, i| nibble(column(word, i), k))),
        ("p.qzeros", words([GROUPS, N / 8], |group, word, i| zero_point(column(word, i), group))),
        gptq().swap_remove(2),
    ];
    multiplies_by(awq, "p.qweight", "", int4);
}

/// `tensors`, with `changed` added or in place of the one of its name.
fn with(mut tensors: Named, changed: (&'static str, Tensor)) -> Folder {
    tensors.retain(|(name, _)| *name != changed.0);
    tensors.extend([changed, ("a", a())]);
    Folder::with(&tensors)
}

#[test]
fn variants_and_companions_that_are_not_applied_are_refused_by_name() {
    let two = || Tensor::full(F32, &[1], 2.0);
    let fp8 = || vec![("p.weight", fp8_codes(N)), ("p.weight_scale", two())];
    let [bytes, scales] = mxfp4_tensors();
    let mxfp4 = || {
        vec![
            ("p_blocks", Tensor { shape: vec![N, K / 32, 16], ..bytes.clone() }),
            ("p_scales", scales.clone()),
        ]
    };
    for (tensors, changed, why) in [
        (fp8(), ("p.weight_scale", Tensor::full(F32, &[3, 3], 1.0)), "blocks"),
        (fp8(), ("p.weight_scale_inv", two()), "both"),
        (fp8(), ("p.weight_scale_2", two()), "--ignore"),
        (fp8(), ("p.weight_zero_point", two()), "--ignore"),
        (mxfp4(), ("p_scales", Tensor::full(U8, &[N, K / 16], 127.0)), "shape"),
        (mxfp4(), ("p_global_scale", two()), "--ignore"),
        (compressed_tensors(), ("p.weight_scale", Tensor::full(BF16, &[N, K / 16], 1.0)), "32, 64, 128"),
        (compressed_tensors(), ("p.weight_scale", Tensor::full(BF16, &[N, 2], 1.0)), "32, 64, 128"),
        (
            compressed_tensors(),
            ("p.weight_shape", Tensor::new(I64, &[2], |dim| [N, K / 2][dim] as f64)),
            "4 bits",
        ),
        (
            compressed_tensors(),
            ("p.weight_g_idx", Tensor::new(I32, &[K], |k| (k % 3) as f64)),
            "not in order",
        ),
        (gptq(), ("p.g_idx", Tensor::new(I32, &[K], |k| (k % 3) as f64)), "not in order"),
        (gptq(), ("p.g_idx", Tensor::new(I32, &[3, K], |at| (at % K / 64) as f64)), "shape"),
        (gptq(), ("p.lora_A.weight", two()), "--ignore"),
    ] {
        let line = format!("linear --a in:a --b in:{}", tensors[0].0);
        let named = if why == "32, 64, 128" { tensors[0].0 } else { changed.0 };
        with(tensors, changed).refuses(&line, 2, &[&format!("`{named}`"), why]);
    }

    let folder = with(gptq(), ("unscaled", fp8_codes(N)));
    folder.refuses("linear --a in:a --b in:unscaled", 2, &["`unscaled_scale`"]);
    fs::write(folder.path("config.json"), r#"{"quantization_config": {"checkpoint_format": "gptq_v2"}}"#)
        .unwrap();
    folder.refuses("linear --a in:a --b in:p.qweight", 2, &["gptq_v2"]);
    with(fp8(), ("other", two())).refuses(
        "linear --a in:a --b in:p.weight --repack",
        2,
        &["is FP8", "repacked"],
    );
}

#[test]
fn pre_quant_scale_multiplies_a_before_int4() {
    let factors = Tensor::new(F16, &[K], |k| [0.5, 2.0][k % 2]);
    let tensors = [gptq(), vec![("p.pre_quant_scale", factors)]].concat();
    multiplies_by(tensors, "p.qweight", "", |row, k| [0.5, 2.0][k % 2] * int4(row, k));
}

#[test]
fn a_type_that_fits_no_format_is_told_the_formats() {
    for dtype in [Dtype::F8_E5M2, Dtype::I8, I32] {
        let folder = with(Vec::new(), ("w", Tensor::full(dtype, &[1, K], 0.0)));
        folder.refuses("linear --a in:a --b in:w", 2, &["`w`", "F8_E4M3", "X.qweight"]);
    }
}
