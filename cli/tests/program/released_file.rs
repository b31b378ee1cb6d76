//! An NVFP4 file that the first release wrote, which every later one must read.
//!
//! `data/nvfp4-970040d.safetensors` is the output of `ferrofuse quantize in:gate in:up`, built from commit 970040d,
//! where `in` held the two tensors of [`weights`]. Never write it again with a later build.

use std::fs;

use safetensors::Dtype::BF16;

use crate::support::{Folder, Tensor, silu};

const FILE: &[u8] = include_bytes!("data/nvfp4-970040d.safetensors");
const N: usize = 4;
const K: usize = 48;

/// Each group of 16 holds every e2m1 value times a power of two, so quantising loses nothing. Neighbouring groups
/// differ in their scales, and the two tensors in their global scales.
fn weights() -> [(&'static str, Tensor); 2] {
    let tensor = |shift: usize, largest_scale: f64| {
        Tensor::new(BF16, &[N, K], |index| {
            let group = index / 16;
            let code = (5 * index + group + shift) % 16;
            let magnitude = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][code % 8];
            let sign = if code > 8 { -1.0 } else { 1.0 };
            sign * magnitude * largest_scale / f64::from(1 << ((group + shift) % 5))
        })
    };
    [("gate", tensor(0, 0.875)), ("up", tensor(3, 3.5))]
}

fn folder_with_file(tensors: &[(&str, Tensor)]) -> Folder {
    let folder = Folder::with(tensors);
    fs::write(folder.path("released"), FILE).unwrap();
    folder
}

#[test]
fn every_value_of_a_released_file_is_read() {
    // A row of A picks one column of the weights, and adds the next so that no zero hides a value of the other tensor.
    let a = |row: usize, k: usize| f64::from(k == row) + 0.25 * f64::from(k == (row + 1) % K);
    let folder = folder_with_file(&[("a", Tensor::new(BF16, &[K, K], |index| a(index / K, index % K)))]);
    let [gate, up] = weights().map(|(_, tensor)| tensor.values());
    let dot = |weights: &[f64], index: usize| -> f64 {
        (0..K).map(|k| a(index / N, k) * weights[index % N * K + k]).sum()
    };
    let expected = Vec::from_iter((0..K * N).map(|index| silu(dot(&gate, index)) * dot(&up, index)));
    for result in folder.results("dual-gemm --a in:a --b1 released:gate --b2 released:up") {
        result["c"].assert_near(&expected, 0.0);
    }
}

#[test]
fn quantize_still_writes_what_the_release_wrote() {
    let folder = folder_with_file(&weights());
    folder.run("quantize in:gate in:up --out today").ends(0, &[]);
    assert_eq!(folder.load("today"), folder.load("released"));
}
