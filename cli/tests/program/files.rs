//! Files as people have them: sharded, oddly named, huge, damaged.

use std::fs::{self, File};

use safetensors::Dtype::{BF16, F16};

use crate::dual_gemm::{GEMM, operands, product};
use crate::support::{Folder, Tensor, outcome};

/// Writes a header, and leaves `data_bytes` of holes after it.
fn save_sparse(folder: &Folder, name: &str, header: &str, data_bytes: u64) {
    let start = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
    fs::write(folder.path(name), &start).unwrap();
    File::options()
        .write(true)
        .open(folder.path(name))
        .unwrap()
        .set_len(start.len() as u64 + data_bytes)
        .unwrap();
}

#[test]
fn an_index_leads_to_its_shards_under_any_path() {
    let (folder, tensors) = (Folder::new(), operands([BF16; 2], &[3, 16], &[8, 16]));
    folder.save("12:30 入力.safetensors", &tensors[..1]);
    folder.save("my: модель/1.safetensors", &[("mlp.gate:0", tensors[1].1.clone())]);
    folder.save("my: модель/2.safetensors", &[("mlp.up", tensors[2].1.clone())]);
    let index = "my: модель/model.safetensors.index.json";
    let map = r#"{"mlp.gate:0": "1.safetensors", "mlp.up": "2.safetensors", "head": "absent.safetensors"}"#;
    fs::write(folder.path(index), format!("\u{feff}{{\"metadata\": {{}},\r\n\"weight_map\": {map}}}"))
        .unwrap();

    let run = |up: &str| {
        let (gate, up) = (format!("{index}:mlp.gate:0"), format!("{index}:{up}"));
        let inputs = ["--a", "12:30 入力.safetensors", "--b1", &gate, "--b2", &up];
        outcome(
            folder
                .command()
                .args(["run", "dual-gemm", "--backend", "reference", "--out", "ç: 1"])
                .args(inputs),
        )
    };
    run("mlp.up").ends(0, &[]);
    folder.load("ç: 1")["c"].assert_near(&product(&tensors, |_| Some(0)), 1e-4);
    run("head").ends(2, &["absent.safetensors"]);
    run("mlp.upp").ends(2, &["no tensor named `mlp.upp`", "nearest are:\n  mlp.up\n"]);
}

#[test]
fn only_the_named_tensors_of_a_huge_file_are_read() {
    const HUGE: u64 = 1 << 40;
    let folder = Folder::with(&operands([F16; 2], &[3, 16], &[8, 16]));
    let header = format!(
        r#"{{"rest":{{"dtype":"F16","shape":[{},16],"data_offsets":[0,{HUGE}]}},"w":{{"dtype":"F16","shape":[8,16],"data_offsets":[{HUGE},{}]}}}}"#,
        HUGE / 32,
        HUGE + 256,
    );
    save_sparse(&folder, "huge", &header, HUGE + 256);
    folder.run("run dual-gemm --a in:a --b1 in:gate --b2 huge:w --out c --backend reference").ends(0, &[]);
    folder.load("c")["c"].assert_near(&[0.0; 24], 0.0);
    folder.run("quantize huge:rest --out small").ends(1, &["not enough memory"]);
}

#[test]
fn a_result_too_large_for_memory_is_refused() {
    let tall = Tensor::full(F16, &[1 << 21, 0], 0.0);
    Folder::with(&[("a", tall.clone()), ("gate", tall.clone()), ("up", tall)]).refuses(
        GEMM,
        1,
        &["not enough memory", "GiB"],
    );
}

#[test]
fn damaged_files_are_refused() {
    let folder = Folder::with(&operands([F16; 2], &[3, 16], &[8, 16]));
    let refused = |part| folder.refuses("dual-gemm --a bad:a --b1 in:gate --b2 in:up", 2, &["bad", part]);
    refused("No such file");
    let whole = fs::read(folder.path("in")).unwrap();
    for (bytes, part) in [
        (&whole[..0], "truncated"),
        (&whole[..20], "truncated"),
        (&whole[..whole.len() - 1], "truncated"),
        (&[&whole[..], b"\n"].concat(), "too long"),
        (&[0xFF; 64], "not a safetensors file"),
        (b"version https://example.com/spec/v1\n", "Git LFS pointer"),
    ] {
        fs::write(folder.path("bad"), bytes).unwrap();
        refused(part);
    }
    for (shape, offsets) in [
        ("[4,16]", "[0,96]"),
        ("[3,16]", "[96,0]"),
        ("[4294967296,4294967296]", "[0,96]"),
        ("[-3]", "[0,96]"),
    ] {
        save_sparse(
            &folder,
            "bad",
            &format!(r#"{{"a":{{"dtype":"F16","shape":{shape},"data_offsets":{offsets}}}}}"#),
            96,
        );
        refused("header is not valid");
    }
    folder.refuses("dual-gemm --a in --b1 in:gate --b2 in:up", 2, &["holds 3 tensors", "gate"]);
    folder.refuses("dual-gemm --a . --b1 in:gate --b2 in:up", 2, &["folder"]);
}

#[test]
fn the_output_replaces_only_an_ordinary_file_that_is_no_input() {
    let folder = Folder::with(&operands([F16; 2], &[3, 16], &[8, 16]));
    let run = |out: &str| folder.run(&format!("run {GEMM} --backend reference --out {out}"));
    run("in").ends(2, &["would be lost"]);
    run(".").ends(2, &["not a regular file"]);
    run("absent/c").ends(2, &["cannot write absent/c: its folder does not exist"]);
    assert_eq!(folder.load("in").len(), 3);

    fs::write(folder.path("real"), "earlier").unwrap();
    std::os::unix::fs::symlink("real", folder.path("link")).unwrap();
    run("link").ends(0, &[]);
    assert!(folder.path("link").is_symlink());
    assert_eq!(folder.load("real")["c"].shape, [3, 8]);
}
