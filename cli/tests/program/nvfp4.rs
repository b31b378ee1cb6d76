//! `quantize`, and `run dual-gemm` on NVFP4 as checkpoints store it.

use safetensors::Dtype::{BF16, F8_E4M3, F16, F32, U8};

use crate::dual_gemm::{GEMM, product};
use crate::support::{Folder, Tensor, silu};

/// Two codes for 1, and the e4m3 scale 1.
pub const ONES: f64 = 0x22 as f64;
pub const ONE: f64 = 0x38 as f64;

fn ones() -> Vec<(&'static str, Tensor)> {
    let (codes, scales) = (Tensor::full(U8, &[2, 8], ONES), Tensor::full(F8_E4M3, &[2, 1], ONE));
    let named = [["a", "a_scale"], ["gate", "gate_scale"], ["up", "up_scale"]];
    named.into_iter().flat_map(|[name, scale]| [(name, codes.clone()), (scale, scales.clone())]).collect()
}

#[test]
fn both_conventions_for_global_scales_are_read() {
    let mut tensors = ones();
    tensors[4].0 = "up_packed";
    tensors.extend([
        ("a_scale_2", Tensor::full(F32, &[], 0.25)),
        ("gate_scale_2", Tensor::full(F32, &[], 0.5)),
        ("up_global_scale", Tensor::full(F32, &[1], 8.0)),
    ]);
    for result in Folder::with(&tensors).results("dual-gemm --a in:a --b1 in:gate --b2 in:up_packed") {
        assert_eq!(result["c"].dtype, F16);
        result["c"].assert_near(&[silu(2.0) * 0.5; 4], 0.0);
    }
}

#[test]
fn blocked_scales_may_be_padded_with_nan() {
    let mut tensors = ones();
    for index in [1, 3, 5] {
        // Row 1's scale is 2.
        tensors[index].1 = Tensor::new(U8, &[32, 16], |place| match place {
            0 => ONE,
            16 => 64.0,
            _ => 127.0,
        });
    }
    let folder = Folder::with(&tensors);
    for result in folder.results(&format!("{GEMM} --scale-layout blocked")) {
        result["c"].assert_near(&[16.0, 32.0, 32.0, 64.0].map(|sum| silu(sum) * sum), 0.0);
    }
    folder.refuses(GEMM, 2, &["`a_scale`", "[2, 1]", "--scale-layout blocked"]);
}

#[test]
fn quantised_weights_are_read_back() {
    // Every scale group holds e2m1's values times a power of two, so quantising loses nothing.
    let weights = |shift: usize, size: f64| {
        Tensor::new(BF16, &[24, 32], |index| {
            size * [0.0, 0.5, -1.0, 1.5, 2.0, -3.0, 4.0, -6.0][(index + index / 32 + shift) % 8]
        })
    };
    let tensors =
        [("a", Tensor::random(BF16, &[3, 32], 1)), ("gate", weights(0, 0.25)), ("up", weights(3, 2.0))];
    let folder = Folder::with(&tensors);
    folder.run("quantize in:gate in:up --out small").ends(0, &[]);
    let small = folder.load("small");
    let forms = Vec::from_iter(small.iter().map(|(name, it)| (&name[..], it.dtype, &it.shape[..])));
    let expected =
        [("gate", U8, &[24, 16][..]), ("gate_scale", F8_E4M3, &[24, 2]), ("gate_scale_2", F32, &[])];
    assert_eq!((&forms[..3], forms.len()), (&expected[..], 6));
    assert_eq!(small["up_scale_2"].values(), [f64::from(12.0f32 / 2688.0)]);
    for result in folder.results("dual-gemm --a in:a --b1 small:gate --b2 small:up") {
        assert_eq!(result["c"].dtype, BF16);
        result["c"].assert_near(&product(&tensors, |_| Some(0)), 1e-4);
    }
}

#[test]
fn bad_scales_are_named() {
    let refused = |index: usize, replacement: (&'static str, Tensor), parts: &[&str]| {
        let mut tensors = ones();
        tensors.push(("up_scale_2", Tensor::full(F32, &[], 1.0)));
        tensors[index] = replacement;
        Folder::with(&tensors).refuses(GEMM, 2, parts);
    };
    refused(3, ("other", Tensor::full(U8, &[1], 0.0)), &["`gate_scale`", "not in"]);
    refused(3, ("gate_scale", Tensor::full(F32, &[2, 1], 1.0)), &["`gate_scale`", "F8_E4M3"]);
    refused(3, ("gate_scale", Tensor::full(U8, &[1, 2], ONE)), &["`gate_scale`", "[2, 1]"]);
    refused(2, ("gate", Tensor::full(U8, &[2, 12], ONES)), &["`gate`", "K = 24", "multiple of 16"]);
    refused(2, ("gate", Tensor::full(U8, &[8, 2], ONES)), &["`gate`", "transposed"]);
    refused(6, ("up_global_scale", Tensor::full(F32, &[], 0.0)), &["`up_global_scale`", "holds 0"]);
    refused(6, ("up_scale_2", Tensor::full(F32, &[3], 1.0)), &["`up_scale_2`", "one value"]);
}

#[test]
fn quantize_refuses_what_it_cannot_store() {
    let folder = Folder::with(&[
        ("w", Tensor::full(F16, &[2, 16], 1.0)),
        ("odd", Tensor::full(F16, &[2, 24], 1.0)),
        ("bytes", Tensor::full(U8, &[2, 16], 1.0)),
    ]);
    folder.run("quantize in:w in:odd --out out").ends(2, &["`odd`", "multiple of 16"]);
    folder.run("quantize in:w in:w --out out").ends(2, &["named `w`"]);
    folder.run("quantize in:w in:bytes --out out").ends(2, &["`bytes`", "F16"]);
    assert!(!folder.path("out").exists());
}
