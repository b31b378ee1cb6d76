//! A checkpoint in several files is one checkpoint, whichever of them is named.

use std::fs;
use std::os::unix::fs::symlink;

use safetensors::Dtype::{BF16, F8_E4M3, F32, U8};

use crate::nvfp4::ONE;
use crate::support::{Folder, Tensor, silu};

const NUMBERED: [&str; 3] = [
    "m/model-00001-of-00003.safetensors",
    "m/model-00002-of-00003.safetensors",
    "m/model-00003-of-00003.safetensors",
];
const PLAIN: [&str; 3] = ["m/one", "m/two", "m/three"];
const INDEX: &str = "m/model.safetensors.index.json";

/// The global scale is in the second shard. With it, the product is 16 * 6 * 1/64.
fn sharded(shards: [&str; 3], with_index: bool) -> Folder {
    let folder = Folder::with(&[("a", Tensor::full(BF16, &[1, 16], 1.0))]);
    let (sixes, scales) = (Tensor::full(U8, &[1, 8], f64::from(0x77)), Tensor::full(F8_E4M3, &[1, 1], ONE));
    folder
        .save(shards[0], &[("w", sixes), ("w_scale", scales), ("plain", Tensor::full(BF16, &[1, 16], 1.0))]);
    folder.save(shards[1], &[("w_scale_2", Tensor::full(F32, &[], 1.0 / 64.0))]);
    folder.save(shards[2], &[("plain_scale", Tensor::full(F32, &[], 3.0))]);
    if with_index {
        let [one, two, three] = shards.map(|shard| &shard[2..]);
        let map = serde_json::json!({"w": one, "w_scale": one, "plain": one, "w_scale_2": two, "plain_scale": three});
        fs::write(folder.path(INDEX), serde_json::json!({"weight_map": map}).to_string()).unwrap();
    }
    folder
}

fn gemm(file: &str, name: &str) -> String {
    format!("dual-gemm --a in --b1 {file}:{name} --b2 {file}:{name}")
}

#[track_caller]
fn assert_scaled(folder: &Folder, file: &str) {
    folder.run(&format!("run {} --out out --backend reference", gemm(file, "w"))).ends(0, &[]);
    folder.load("out")["c"].assert_near(&[silu(1.5) * 1.5], 0.0);
}

#[test]
fn companions_in_other_shards_count() {
    for (shards, with_index) in [(PLAIN, true), (NUMBERED, true), (NUMBERED, false)] {
        let folder = sharded(shards, with_index);
        assert_scaled(&folder, shards[0]);
        folder.refuses(&gemm(shards[0], "plain"), 2, &["`plain_scale`"]);
        symlink(shards[0], folder.path("link")).unwrap();
        assert_scaled(&folder, "link");

        fs::remove_file(folder.path(shards[1])).unwrap();
        folder.refuses(&gemm(shards[0], "w"), 2, &[if with_index { &shards[1][2..] } else { "`w_scale_2`" }]);
    }
}

#[test]
fn a_damaged_index_hides_no_global_scale() {
    let damaged = |shards| {
        let folder = sharded(shards, false);
        fs::write(folder.path(INDEX), r#"{"weight_map": {"w": "one", "w_scale_2": "two",}}"#).unwrap();
        folder
    };
    assert_scaled(&damaged(NUMBERED), NUMBERED[0]);
    let (folder, line) = (damaged(PLAIN), gemm(PLAIN[0], "w"));
    folder.refuses(&line, 2, &[INDEX, "trailing comma", "--ignore w_scale_2"]);
    folder.run(&format!("run {line} --ignore w_scale_2 --out out --backend reference")).ends(0, &[INDEX]);
    folder.load("out")["c"].assert_near(&[96.0 * 96.0], 0.0);
}

#[test]
fn a_hub_cache_keeps_its_names_beside_its_links() {
    let folder = sharded(PLAIN, true);
    for (blob, file) in [PLAIN[0], PLAIN[1], PLAIN[2], INDEX].into_iter().enumerate() {
        fs::rename(folder.path(file), folder.path(&format!("blob{blob}"))).unwrap();
        symlink(format!("../blob{blob}"), folder.path(file)).unwrap();
    }
    assert_scaled(&folder, PLAIN[0]);
    for out in ["blob1", "blob3"] {
        folder
            .run(&format!("run {} --out {out} --backend reference", gemm(PLAIN[0], "w")))
            .ends(2, &["would be lost"]);
    }
}

#[test]
fn a_companion_that_the_index_leaves_out_counts() {
    let folder = sharded(PLAIN, false);
    fs::write(folder.path(INDEX), r#"{"weight_map": {"w": "one", "w_scale_2": "two"}}"#).unwrap();
    assert_scaled(&folder, INDEX);
}

#[test]
fn the_output_replaces_no_part_of_a_checkpoint() {
    for (shards, with_index, named) in
        [(PLAIN, true, INDEX), (PLAIN, true, PLAIN[0]), (NUMBERED, false, NUMBERED[0])]
    {
        let folder = sharded(shards, with_index);
        symlink(shards[2], folder.path("soft")).unwrap();
        let configs = ["m/config.json", "m/quantize_config.json", "m/hf_quant_config.json"];
        configs.iter().for_each(|name| fs::write(folder.path(name), "{}").unwrap());
        symlink("m", folder.path("folder")).unwrap();
        fs::hard_link(folder.path(shards[2]), folder.path("hard")).unwrap();
        let through_folder = shards[2].replacen("m/", "folder/../folder/", 1);
        for out in shards
            .into_iter()
            .chain(["soft", "hard", &through_folder])
            .chain(configs)
            .chain(with_index.then_some(INDEX))
        {
            let before = fs::read(folder.path(out)).unwrap();
            folder
                .run(&format!("run {} --out {out} --backend reference", gemm(named, "w")))
                .ends(2, &["would be lost"]);
            folder
                .run(&format!("quantize {named}:plain --ignore plain_scale --out {out}"))
                .ends(2, &["would be lost"]);
            assert_eq!(fs::read(folder.path(out)).unwrap(), before);
        }
        folder.run(&format!("run {} --out m/result --backend reference", gemm(named, "w"))).ends(0, &[]);
    }
    // A result must not pass for a shard that is still to be downloaded.
    let folder = sharded(PLAIN, true);
    fs::remove_file(folder.path(PLAIN[2])).unwrap();
    folder
        .run(&format!("run {} --out {} --backend reference", gemm(INDEX, "w"), PLAIN[2]))
        .ends(2, &["checkpoint"]);
}
