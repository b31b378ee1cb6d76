//! Every tensor beside a weight is applied, or harmless, or refused by name.

use safetensors::Dtype::{BF16, F8_E4M3, F8_E4M3FNUZ, F32, I32, I64, U8};

use crate::nvfp4::{ONE, ONES};
use crate::support::{Folder, Tensor, silu};

const MLP: &str = "dual-gemm --a in:a --b1 in:gate.weight --b2 in:up.weight";

/// Both products are 4: A is a row of 1/4, and the weights are 16 ones.
fn layer(nvfp4: bool, more: &[(&'static str, Tensor)]) -> Folder {
    let weight = if nvfp4 { Tensor::full(U8, &[2, 8], ONES) } else { Tensor::full(BF16, &[2, 16], 1.0) };
    let mut tensors = vec![
        ("a", Tensor::full(BF16, &[1, 16], 0.25)),
        ("gate.weight", weight.clone()),
        ("up.weight", weight),
    ];
    if nvfp4 {
        tensors.extend(
            ["gate.weight_scale", "up.weight_scale"].map(|it| (it, Tensor::full(F8_E4M3, &[2, 1], ONE))),
        );
    }
    Folder::with(&[&tensors, more].concat())
}

/// Requires both products to be `product`, and `parts` to be said.
#[track_caller]
fn gives(folder: &Folder, line: &str, product: f64, parts: &[&str]) {
    folder.run(&format!("run {line} --out out --backend reference")).ends(0, parts);
    folder.load("out")["c"].assert_near(&[silu(product) * product; 2], 0.0);
}

#[test]
fn pre_quant_scale_multiplies_a() {
    let scale = Tensor::new(BF16, &[16], |k| [0.125, 0.375][k % 2]);
    let both = [("gate.pre_quant_scale", scale.clone()), ("up.pre_quant_scale", scale)];
    for nvfp4 in [true, false] {
        for result in layer(nvfp4, &both).results(MLP) {
            result["c"].assert_near(&[0.7311; 2], 0.0);
        }
    }
    layer(true, &both).refuses(&format!("{MLP} --ignore up.pre_quant_scale"), 2, &["cannot be left out"]);
    // Each factor meets its own column.
    let mut tensors = both.to_vec();
    tensors.push(("odd", Tensor::new(BF16, &[1, 16], |k| (k % 2) as f64)));
    gives(
        &layer(true, &tensors),
        &MLP.replace("in:a", "in:odd"),
        3.0,
        &["multiplied by `gate.pre_quant_scale`"],
    );
}

#[test]
fn a_pre_quant_scale_that_cannot_be_applied_is_refused() {
    let scale = |k, value| Tensor::full(F32, &[k], value);
    let [gate, up] = ["gate.pre_quant_scale", "up.pre_quant_scale"];
    layer(true, &[(up, scale(16, 0.25))]).refuses(MLP, 2, &[up]);
    layer(true, &[(gate, scale(16, 0.25)), (up, scale(16, 0.5))]).refuses(MLP, 2, &[gate, up, "differ"]);
    layer(true, &[(gate, scale(8, 0.25)), (up, scale(8, 0.25))]).refuses(MLP, 2, &[gate, "[16]"]);
    let large = layer(true, &[(gate, scale(16, 1e6)), (up, scale(16, 1e6))]);
    large.refuses(&format!("{MLP} --dtype f16"), 2, &[gate, "too large for f16"]);
    let quantised_a = layer(
        true,
        &[
            (gate, scale(16, 0.25)),
            (up, scale(16, 0.25)),
            ("x", Tensor::full(U8, &[1, 8], ONES)),
            ("x_scale", Tensor::full(U8, &[1, 1], ONE)),
        ],
    );
    quantised_a.refuses(&MLP.replace("in:a", "in:x"), 2, &[gate]);
}

#[test]
fn companions_that_are_not_applied_are_refused_by_name() {
    let two = || Tensor::full(F32, &[1], 2.0);
    for (nvfp4, name, tensor) in [
        (true, "up.weight_zero_point", Tensor::full(U8, &[2, 1], 3.0)),
        (true, "up.qzeros", Tensor::full(I32, &[1, 1], 0.0)),
        (true, "gate.weight_g_idx", Tensor::new(I32, &[16], |k| (k % 2) as f64)),
        (true, "gate.g_idx", Tensor::full(I32, &[16], 1.0)),
        (true, "up.weight_scale_inv", two()),
        (true, "up.something_new", two()),
        (true, "up.weight_something_new", two()),
        (false, "gate.weight_scale", two()),
        (false, "gate.weight_scale_2", two()),
        (false, "gate.weight_global_scale", two()),
        (false, "gate.weight_scale_inv", two()),
        (false, "gate.weight.absmax", two()),
        (false, "up.lora_A.weight", two()),
    ] {
        let folder = layer(nvfp4, &[(name, tensor)]);
        folder.refuses(MLP, 2, &[&format!("`{name}`"), "--ignore"]);
        gives(&folder, &format!("{MLP} --ignore {name}"), 4.0, &[]);
    }
    for name in ["w_scale", "w.scales", "w_scale_inv", "w_weight_scale", "w_zero_point", "w_g_idx"] {
        let folder = layer(false, &[("w", Tensor::full(BF16, &[2, 16], 1.0)), (name, two())]);
        folder.refuses("dual-gemm --a in:a --b1 in:w --b2 in:up.weight", 2, &[&format!("`{name}`")]);
        folder.run("quantize in:w --out small").ends(2, &[&format!("`{name}`")]);
    }
}

#[test]
fn harmless_companions_get_a_notice() {
    let two = || Tensor::full(F32, &[], 2.0);
    let harmless = [
        ("gate.input_scale", two()),
        ("gate.input_global_scale", two()),
        ("gate.k_scale", two()),
        ("gate.v_scale", two()),
        ("up.bias", Tensor::full(BF16, &[2], 1.0)),
        ("up.weight_shape", Tensor::full(I64, &[2], 16.0)),
        ("up.weight_zero_point", Tensor::full(F8_E4M3, &[2, 1], 0.0)),
        ("up.weight_g_idx", Tensor::full(I32, &[16], 0.0)),
        ("up.pre_quant_scale", Tensor::full(BF16, &[16], 1.0)),
        ("a_scale", two()),
    ];
    for nvfp4 in [true, false] {
        gives(&layer(nvfp4, &harmless), MLP, 4.0, &Vec::from_iter(harmless.iter().map(|it| it.0)));
    }
}

#[test]
fn unrelated_tensors_are_left_alone() {
    let ones = || Tensor::full(BF16, &[2, 16], 1.0);
    let folder = layer(
        false,
        &[
            ("w", ones()),
            ("w_2", ones()),
            ("w_2_scale", ones()),
            ("gate_up.weight_scale", ones()),
            ("other", Tensor::full(F8_E4M3FNUZ, &[4], 1.0)),
            // The same weight in a second form, which owns the scales.
            ("up.weight_packed", Tensor::full(U8, &[2, 8], ONES)),
            ("up.weight_scale", Tensor::full(F8_E4M3, &[2, 1], ONE)),
        ],
    );
    gives(&folder, MLP, 4.0, &[]);
    gives(&folder, "dual-gemm --a in:a --b1 in:w --b2 in:up.weight", 4.0, &[]);
    gives(&folder, "dual-gemm --a in:a --b1 in:up.weight_packed --b2 in:up.weight_packed", 4.0, &[]);

    // A tensor of the weight's module is no stranger if the command reads it.
    let folder = layer(false, &[("gate.input", Tensor::full(BF16, &[1, 16], 0.25))]);
    gives(&folder, &MLP.replace("in:a", "in:gate.input"), 4.0, &[]);
}
