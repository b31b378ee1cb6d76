//! `quantize`: shared global scales, and the names that it writes.

use safetensors::Dtype::BF16;

use crate::support::{Folder, Tensor, silu};

#[test]
fn gate_and_up_can_share_a_global_scale() {
    let names =
        ["0.gate_proj.weight", "0.up_proj.weight", "0.down_proj.weight", "1.w1.weight", "1.w3.weight"];
    let sizes = [1.5, -6.0, 12.0, 3.0, 0.0];
    let mut tensors =
        Vec::from_iter(names.into_iter().zip(sizes.map(|size| Tensor::full(BF16, &[2, 16], size))));
    tensors.push(("a", Tensor::full(BF16, &[1, 16], 0.0625)));
    let folder = Folder::with(&tensors);
    let quantize = |flag: &str, largest: [f32; 5]| {
        let inputs = names.map(|name| format!("in:{name}")).join(" ");
        let said = folder.run(&format!("quantize {flag} {inputs} --out small")).ends(0, &[]).stderr;
        let scales = names.map(|name| folder.load("small")[&format!("{name}_scale_2")].values()[0]);
        assert_eq!(scales, largest.map(|largest| f64::from(largest / 2688.0)));
        for result in
            folder.results(&format!("dual-gemm --a in:a --b1 small:{} --b2 small:{}", names[0], names[1]))
        {
            result["c"].assert_near(&[silu(1.5) * -6.0; 2], 0.0);
        }
        said
    };
    let said = quantize("", [1.5, 6.0, 12.0, 3.0, 2688.0]);
    assert!(
        said.contains("`0.gate_proj.weight` and `0.up_proj.weight`") && said.contains("--share-scale"),
        "{said}"
    );
    assert!(!quantize("--share-scale", [6.0, 6.0, 12.0, 3.0, 3.0]).contains("note"));
    quantize("--share-scale=all", [12.0; 5]);
    folder.run("quantize --share-scale in:a in:1.w1.weight --out small").ends(2, &["--share-scale=all"]);
}

#[test]
fn names_that_hold_packed_are_read_back() {
    let names = ["a_packed_b.weight", "a_b.weight", "w_packed", "w"];
    let mut tensors = Vec::from_iter(
        names.into_iter().zip([1.5, 6.0, 3.0, 12.0].map(|it| Tensor::full(BF16, &[1, 16], it))),
    );
    tensors.push(("a", Tensor::full(BF16, &[1, 16], 0.0625)));
    let folder = Folder::with(&tensors);
    for quantised in [&[names[0], names[2]][..], &names] {
        folder.run(&format!("quantize in:{} --out small", quantised.join(" in:"))).ends(0, &[]);
        for result in folder.results("dual-gemm --a in:a --b1 small:a_packed_b.weight --b2 small:w_packed") {
            result["c"].assert_near(&[silu(1.5) * 3.0], 0.0);
        }
    }
}
