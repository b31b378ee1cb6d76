//! `run linear` and the options of `run dual-gemm`, in every form and format.

use safetensors::Dtype::{self, BF16, F8_E4M3, F16, F32, U8};

use crate::support::{Folder, Tensor, silu};

const N: usize = 20;
const K: usize = 48;
const ROWS: usize = 6;

/// The formats of A and of the weights, where U8 is NVFP4, and whether the scales are blocked.
const FORMATS: [(Dtype, Dtype, bool); 4] =
    [(BF16, BF16, false), (F16, F16, false), (BF16, U8, false), (U8, U8, true)];

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Plain,
    Batched,
    Grouped,
}

/// Random operands in a file, with their values.
struct Layer {
    tensors: Vec<(String, Tensor)>,
    form: Form,
    blocked: bool,
    a: Vec<f64>,
}

impl Layer {
    /// One for each form and format, with the type of its weights.
    fn all() -> impl Iterator<Item = (Self, Dtype)> {
        let forms = [Form::Plain, Form::Batched, Form::Grouped];
        forms
            .into_iter()
            .flat_map(|form| FORMATS.map(|(a, weights, blocked)| (Self::new(form, a, blocked), weights)))
    }

    fn new(form: Form, a: Dtype, blocked: bool) -> Self {
        let tensors = vec![("offsets".to_owned(), Tensor::indices(&[3], &[0, 1, 5]))];
        let mut layer = Self { tensors, form, blocked, a: Vec::new() };
        layer.a = layer.add("a", a, &layer.rows(K));
        layer
    }

    /// The shape of A or of C.
    fn rows(&self, width: usize) -> Vec<usize> {
        if self.form == Form::Batched { vec![2, ROWS / 2, width] } else { vec![ROWS, width] }
    }

    /// The shape of something that each matrix of weights has.
    fn each(&self, shape: &[usize]) -> Vec<usize> {
        [if self.form == Form::Plain { &[][..] } else { &[2] }, shape].concat()
    }

    fn add(&mut self, name: &str, dtype: Dtype, shape: &[usize]) -> Vec<f64> {
        let seed = self.tensors.len() as u64;
        if dtype != U8 {
            self.tensors.push((name.to_owned(), Tensor::random(dtype, shape, seed)));
            return Tensor::random(dtype, shape, seed).values();
        }
        let [ref matrices @ .., rows, k] = *shape else { panic!("operands are matrices") };
        let draws = Tensor::random(F32, shape, seed).values();
        let code = |index: usize| (8.0 * (draws[index] + 1.0)) as usize;
        // The scales are 1, 2 and 4 in turn, and the global scale is 1/16.
        let exponent = |row: usize, group: usize| (row + 2 * group) % 3;
        let scale = |row, group| (0x38 + 8 * exponent(row, group)) as f64;
        let scales = if self.blocked {
            // Each matrix is one tile of 128 rows by 4 scales.
            Tensor::new(F8_E4M3, &[matrices, &[512]].concat(), |byte| {
                scale(byte / 512 * rows + byte % 512 / 16 + byte % 16 / 4 * 32, byte % 4)
            })
        } else {
            Tensor::new(F8_E4M3, &[matrices, &[rows, k / 16]].concat(), |it| {
                scale(it / (k / 16), it % (k / 16))
            })
        };
        let pair = |byte: usize| (code(2 * byte) + 16 * code(2 * byte + 1)) as f64;
        self.tensors.extend([
            (name.to_owned(), Tensor::new(U8, &[matrices, &[rows, k / 2]].concat(), pair)),
            (format!("{name}_scale"), scales),
            (format!("{name}_scale_2"), Tensor::full(F32, &[], 1.0 / 16.0)),
        ]);
        let value = |index: usize| {
            let magnitude = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][code(index) % 8];
            let sign = if code(index) < 8 { 1.0 } else { -1.0 };
            sign * magnitude * f64::from(1 << exponent(index / k, index % k / 16)) / 16.0
        };
        (0..draws.len()).map(value).collect()
    }

    /// Row `row` of A times row `index` of the weights, counted through all their matrices.
    fn dot(&self, row: usize, weights: &[f64], index: usize) -> f64 {
        (0..K).map(|k| self.a[row * K + k] * weights[index * K + k]).sum()
    }

    /// Requires C to hold `element(row, matrix of weights, column)`, and gives its type.
    #[track_caller]
    fn assert_gives(&self, line: &str, element: impl Fn(usize, usize, usize) -> f64) -> Dtype {
        let matrix_of = |row: usize| match self.form {
            Form::Plain => Some(0),
            Form::Batched => Some(row / (ROWS / 2)),
            Form::Grouped => (row < 5).then_some(row.min(1)),
        };
        let at =
            |index: usize| matrix_of(index / N).map_or(0.0, |matrix| element(index / N, matrix, index % N));
        let folder =
            Folder::with(&Vec::from_iter(self.tensors.iter().map(|(name, it)| (&name[..], it.clone()))));
        let grouped = if self.form == Form::Grouped { "--group-offsets in:offsets" } else { "" };
        let layout = if self.blocked { "blocked" } else { "rows" };
        let results = folder.results(&format!("{line} --a in:a --scale-layout {layout} {grouped}"));
        for result in &results {
            assert_eq!((result.len(), &result["c"].shape), (1, &self.rows(N)));
            result["c"].assert_near(&Vec::from_iter((0..ROWS * N).map(at)), 1e-4);
        }
        assert_eq!(results[0]["c"].dtype, results[1]["c"].dtype);
        results[0]["c"].dtype
    }
}

#[test]
fn linear_adds_its_bias_and_residual() {
    for (mut layer, dtype) in Layer::all() {
        let weights = layer.add("w", dtype, &layer.each(&[N, K]));
        let (bias, residual) =
            (layer.add("bias", F16, &layer.each(&[N])), layer.add("r", BF16, &layer.rows(N)));
        let product = |row, matrix, column| layer.dot(row, &weights, matrix * N + column);
        let usual = layer.assert_gives("linear --b in:w", product);
        assert_eq!(usual, if layer.tensors[1].1.dtype == BF16 { BF16 } else { F16 });
        let line = "linear --b in:w --bias in:bias --residual in:r --out-dtype f32 --batch-invariant";
        let sum = |row, matrix, column| {
            product(row, matrix, column) + bias[matrix * N + column] + residual[row * N + column]
        };
        assert_eq!(layer.assert_gives(line, sum), F32);
    }
}

fn gelu(x: f64) -> f64 {
    x / 2.0 * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh())
}

#[test]
fn separate_weights_take_a_limit_and_biases() {
    for (mut layer, dtype) in Layer::all() {
        let [gate, up] = ["gate", "up"].map(|name| layer.add(name, dtype, &layer.each(&[N, K])));
        // Every matrix shares the first bias.
        let (bias1, bias2) = (layer.add("b1", BF16, &[N]), layer.add("b2", F32, &layer.each(&[N])));
        let line =
            "dual-gemm --b1 in:gate --b2 in:up --bias1 in:b1 --bias2 in:b2 --limit 1.5 --batch-invariant";
        layer.assert_gives(line, |row, matrix, column| {
            let index = matrix * N + column;
            let (gate, up) =
                (layer.dot(row, &gate, index) + bias1[column], layer.dot(row, &up, index) + bias2[index]);
            silu(gate.min(1.5)) * up.clamp(-1.5, 1.5)
        });
    }
}

#[test]
fn gate_and_up_may_be_halves_or_interleaved() {
    for (mut layer, dtype) in Layer::all() {
        let weights = layer.add("w", dtype, &layer.each(&[2 * N, K]));
        let (both, second) =
            (layer.add("both", BF16, &layer.each(&[2 * N])), layer.add("b2", F16, &layer.each(&[N])));
        layer.assert_gives(
            "dual-gemm --gate-up in:w --activation gelu-tanh --bias2 in:b2",
            |row, matrix, column| {
                let [gate, up] = [0, N].map(|half| layer.dot(row, &weights, 2 * matrix * N + half + column));
                gelu(gate) * (up + second[matrix * N + column])
            },
        );
        let biased = |row, index| layer.dot(row, &weights, index) + both[index];
        layer.assert_gives("dual-gemm --gate-up in:w --gate-up-bias in:both", |row, matrix, column| {
            silu(biased(row, 2 * matrix * N + column)) * biased(row, 2 * matrix * N + N + column)
        });
        let line =
            "dual-gemm --gate-up in:w --interleaved --activation gpt-oss --limit 2 --gate-up-bias in:both";
        layer.assert_gives(line, |row, matrix, column| {
            let [gate, up] = [0, 1].map(|side| biased(row, 2 * (matrix * N + column) + side));
            silu(1.702 * gate.min(2.0)) / 1.702 * (up.clamp(-2.0, 2.0) + 1.0)
        });
    }
}

#[test]
fn batch_invariant_rows_keep_their_bits() {
    // Values of many sizes, so that the order of the additions shows in an f32 result.
    let spread = |shape: &[usize], seed| {
        let values = Tensor::random(F32, shape, seed).values();
        Tensor::new(BF16, shape, |index| values[index] / 3f64.powi((index % 7) as i32))
    };
    let folder = Folder::with(&[
        ("one", spread(&[1, 2048], 1)),
        ("many", spread(&[70, 2048], 1)),
        ("w", spread(&[32, 2048], 2)),
    ]);
    for line in ["linear --b in:w --out-dtype f32", "dual-gemm --gate-up in:w"] {
        let [one, many] =
            ["one", "many"].map(|a| folder.results(&format!("{line} --a in:{a} --batch-invariant")));
        assert!(many[1]["c"].bytes.starts_with(&one[1]["c"].bytes), "{line}");
    }
}

#[test]
fn a_bias_beside_the_weight_is_used_only_if_named() {
    let ones = Tensor::full(BF16, &[1, 16], 1.0);
    let folder =
        Folder::with(&[("a", ones.clone()), ("l.weight", ones), ("l.bias", Tensor::full(BF16, &[1], 2.0))]);
    for (flag, value) in [("", 16.0), ("--bias in:l.bias", 18.0)] {
        let line = format!("run linear --a in:a --b in:l.weight {flag} --out out --backend reference");
        assert_eq!(folder.run(&line).ends(0, &[]).stderr.contains("without `l.bias`"), flag.is_empty());
        assert_eq!(folder.load("out")["c"].values(), [value]);
    }
}

#[test]
fn wrong_options_are_refused() {
    let folder = Folder::with(&[
        ("a", Tensor::random(BF16, &[3, 16], 1)),
        ("w", Tensor::random(BF16, &[8, 16], 2)),
        ("odd", Tensor::random(BF16, &[7, 16], 3)),
        ("turned", Tensor::random(BF16, &[16, 8], 3)),
        ("four", Tensor::random(F32, &[4], 4)),
        ("eight", Tensor::random(F32, &[8], 5)),
        ("ints", Tensor::indices(&[8], &[0; 8])),
    ]);
    for (line, part) in [
        ("dual-gemm", "--b1"),
        ("dual-gemm --b1 in:w", "--b2"),
        ("dual-gemm --gate-up in:w --b2 in:w", "cannot be used with"),
        ("dual-gemm --b1 in:w --b2 in:w --interleaved", "--interleaved"),
        ("dual-gemm --b1 in:w --b2 in:w --gate-up-bias in:eight", "--gate-up-bias"),
        ("dual-gemm --gate-up in:w --gate-up-bias in:eight --bias1 in:four", "cannot be used with"),
        ("dual-gemm --gate-up in:odd", "--gate-up: `odd`"),
        ("dual-gemm --gate-up in:four", "--gate-up: `four`"),
        ("dual-gemm --gate-up in:turned", "transposed"),
        ("dual-gemm --gate-up in:w --bias1 in:eight", "--bias1: `eight`"),
        ("dual-gemm --gate-up in:w --gate-up-bias in:four", "--gate-up-bias: `four`"),
        ("dual-gemm --gate-up in:w --activation relu", "gelu-tanh"),
        ("dual-gemm --gate-up in:w --limit 0", "limit"),
        ("dual-gemm --gate-up in:w --limit -7", "limit"),
        ("dual-gemm --gate-up in:w --limit nan", "limit"),
        ("dual-gemm --gate-up in:w --out-dtype f32", "bf16"),
        ("linear --b in:turned", "transposed"),
        ("linear --b in:w --bias in:four", "--bias: `four`"),
        ("linear --b in:w --bias in:ints", "`ints` (I32 [8]) must be F16"),
        ("linear --b in:w --residual in:a", "residual"),
    ] {
        folder.refuses(&format!("{line} --a in:a"), 2, &[part]);
    }
}
