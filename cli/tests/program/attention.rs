//! `run attention`. A query of zeros weighs its keys alike, and key `j` has the value `j`, so a row's result
//! is the mean of the numbers of the keys that it sees.

use safetensors::Dtype::{self, BF16, BOOL, F8_E4M3, F16, F32};

use crate::support::{Folder, Tensor};

const ATTENTION: &str = "attention --q in:q --k in:k --v in:v";
const D: usize = 8;

/// Tensors with one head, whose other sizes are `q` and `kv`.
fn inputs(q: &[usize], kv: &[usize], more: &[(&'static str, Tensor)]) -> Vec<(&'static str, Tensor)> {
    let (q, kv) = ([q, &[1, D]].concat(), [kv, &[1, D]].concat());
    let v = Tensor::new(F16, &kv, |index| (index / D) as f64);
    [&[("q", Tensor::full(F16, &q, 0.0)), ("k", Tensor::random(F16, &kv, 1)), ("v", v)], more].concat()
}

#[track_caller]
fn assert_sees(tensors: &[(&str, Tensor)], flags: &str, lse_shape: &[usize], rows: &[&[usize]]) {
    let mean = |keys: &&[usize]| [keys.iter().sum::<usize>() as f64 / keys.len().max(1) as f64; D];
    for result in Folder::with(tensors).results(&format!("{ATTENTION} {flags}")) {
        assert_eq!((&result["out"].shape, result["out"].dtype), (&tensors[0].1.shape, F16));
        assert_eq!((&result["lse"].shape[..], result["lse"].dtype), (lse_shape, F32));
        result["out"].assert_near(&Vec::from_iter(rows.iter().flat_map(mean)), 0.0);
        result["lse"].assert_near(&Vec::from_iter(rows.iter().map(|keys| (keys.len() as f64).ln())), 1e-3);
    }
}

#[test]
fn masks_show_the_right_keys() {
    let tensors = inputs(&[1, 2], &[1, 4], &[]);
    let sees = |flags, rows: [&[usize]; 2]| assert_sees(&tensors, flags, &[1, 1, 2], &rows);
    sees("--splits 1", [&[0, 1, 2, 3], &[0, 1, 2, 3]]);
    sees("--causal --splits 3 --batch-invariant", [&[0, 1, 2], &[0, 1, 2, 3]]);
    sees("--window=1,-1", [&[1, 2, 3], &[2, 3]]);
    sees("--window -1,0 --arch sm80", [&[0, 1, 2], &[0, 1, 2, 3]]);
    assert_sees(&inputs(&[1, 2], &[1, 1], &[]), "--causal", &[1, 1, 2], &[&[], &[0]]);
}

#[test]
fn caches_and_ragged_batches_use_their_own_keys() {
    let more = [
        ("lens", Tensor::indices(&[2], &[3, 1])),
        ("table", Tensor::indices(&[2, 2], &[2, 0, 1, -1])),
        ("q_offsets", Tensor::indices(&[3], &[0, 1, 3])),
        ("kv_offsets", Tensor::indices(&[3], &[0, 2, 5])),
    ];
    assert_sees(&inputs(&[2, 1], &[2, 4], &more), "--kv-lens in:lens", &[2, 1, 1], &[&[0, 1, 2], &[4]]);
    let paged = "--kv-lens in:lens --page-table in:table --q-offsets in:q_offsets";
    assert_sees(&inputs(&[3], &[3, 2], &more), paged, &[1, 3], &[&[4, 5, 0], &[2], &[2]]);
    let ragged = "--q-offsets in:q_offsets --kv-offsets in:kv_offsets --causal";
    assert_sees(&inputs(&[3], &[5], &more), ragged, &[1, 3], &[&[0, 1], &[2, 3], &[2, 3, 4]]);
}

#[test]
fn scale_softcap_and_sinks_shape_the_scores() {
    let ones = Tensor::full(BF16, &[1, 1, 1, D], 1.0);
    let folder = Folder::with(&[
        ("q", ones.clone()),
        ("k", ones.clone()),
        ("v", ones),
        ("sinks", Tensor::full(BF16, &[1], -1.0)),
    ]);
    let weight = (2.0 * (-0.25 * D as f64 / 2.0).tanh()).exp();
    let sum = weight + (-1.0f64).exp();
    for result in folder.results(&format!("{ATTENTION} --scale -0.25 --softcap 2 --sinks in:sinks")) {
        result["out"].assert_near(&[weight / sum; D], 0.0);
        result["lse"].assert_near(&[sum.ln()], 2e-2);
    }
}

#[test]
fn a_vast_batch_of_empty_sequences_needs_no_memory() {
    const BATCH: usize = (1 << 31) - 1;
    let folder =
        Folder::with(&["q", "k", "v"].map(|name| (name, Tensor::full(BF16, &[BATCH, 0, 1, D], 0.0))));
    for result in folder.results(ATTENTION) {
        assert_eq!(result["out"].shape, [BATCH, 0, 1, D]);
    }
}

#[test]
fn bad_options_and_indices_are_refused() {
    let more = [
        ("lens", Tensor::indices(&[1], &[3])),
        ("long", Tensor::indices(&[1], &[5])),
        ("table", Tensor::indices(&[1, 2], &[0, 1])),
        ("floats", Tensor::full(F32, &[1], 3.0)),
    ];
    let folder = Folder::with(&inputs(&[1, 1], &[1, 2], &more));
    for (flags, part) in [
        ("--splits 0", "splits"),
        ("--softcap=-1", "softcap"),
        ("--scale nan", "scale"),
        ("--window=-2,0", "-2"),
        ("--window=4", "two numbers"),
        ("--page-table in:table --kv-lens in:lens", "page_table[0, 1] is 1"),
        ("--page-table in:table --kv-lens in:long", "kv_lens[0] is 5"),
        ("--kv-lens in:floats", "must be I32"),
        ("--q-offsets in:lens", "[total, Hq, D]"),
    ] {
        folder.refuses(&format!("{ATTENTION} {flags}"), 2, &[part]);
    }
}

#[test]
fn pages_behind_the_window_may_have_been_freed() {
    let more = [("lens", Tensor::indices(&[1], &[6])), ("table", Tensor::indices(&[1, 3], &[-1, 1, 0]))];
    let (tensors, paged) = (inputs(&[1, 1], &[2, 2], &more), "--kv-lens in:lens --page-table in:table");
    assert_sees(&tensors, &format!("{paged} --window 2,0"), &[1, 1, 1], &[&[3, 0, 1]]);
    Folder::with(&tensors).refuses(
        &format!("{ATTENTION} {paged} --window 4,0"),
        2,
        &["page_table[0, 0] is -1"],
    );
}

#[test]
fn a_softcap_of_zero_is_off() {
    let folder = Folder::with(&["q", "k", "v"].map(|name| (name, Tensor::random(BF16, &[1, 5, 1, D], 1))));
    assert_eq!(folder.results(&format!("{ATTENTION} --softcap 0")), folder.results(ATTENTION));
}

#[test]
fn chunks_trees_and_spans_show_the_right_keys() {
    let more = [
        ("tree", Tensor::new(BOOL, &[1, 2, 2], |index| [1.0, 0.0, 0.0, 1.0][index])),
        ("spans", Tensor::indices(&[1, 2, 2], &[-1, -1, 1, 5])),
        ("cumulative", Tensor::indices(&[2], &[7, 12])),
        ("table", Tensor::indices(&[1, 1], &[0])),
    ];
    let tensors = inputs(&[1, 2], &[1, 6], &more);
    let sees = |flags, rows: [&[usize]; 2]| assert_sees(&tensors, flags, &[1, 1, 2], &rows);
    sees("--chunk 5", [&[0, 1, 2, 3, 4], &[5]]);
    sees("--tree-mask in:tree --window 2,-1", [&[2, 3, 4], &[3, 5]]);
    sees("--two-way-spans in:spans --window 0,0", [&[1, 2, 3, 4], &[5]]);
    sees("--kv-offsets in:cumulative --page-table in:table --window 1,0", [&[2, 3], &[3, 4]]);
}

#[test]
fn an_fp8_cache_is_scaled_and_may_hold_its_own_values() {
    // The codes of 1 and of 2.
    let k = Tensor::new(F8_E4M3, &[1, 2, 1, 32], |index| [0x38, 0x40][index / 32].into());
    let one = |value| Tensor::full(F32, &[1], value);
    let q = Tensor::full(F16, &[1, 1, 1, 32], 0.0);
    let folder = Folder::with(&[("q", q), ("k", k), ("three", one(3.0)), ("slope", one(2f64.ln()))]);
    // ALiBi halves the weight of the first key, so the mean is 5/3 of the scale.
    for result in folder.results("attention --q in:q --k in:k --v-dim 16 --k-scale in:three --alibi in:slope")
    {
        assert_eq!(result["out"].shape, [1, 1, 1, 16]);
        result["out"].assert_near(&[5.0; 16], 4e-3);
    }
    for (flags, part) in [
        ("--k in:q --v in:q --k-scale in:three", "is not F8_E4M3"),
        ("--k in:k --v in:q", "must be F8_E4M3"),
        ("--k in:k --v-dim 48", "more than the head size"),
        ("--k in:k --v-dim 8", "multiple of 16"),
        ("--k in:k --v in:k --v-dim 16", "cannot be used with"),
        ("--k in:k --v in:k --tree-mask in:three", "BOOL or U8"),
        ("--k in:k --v in:k --chunk 0", "at least 1"),
    ] {
        folder.refuses(&format!("attention --q in:q {flags}"), 2, &[part]);
    }
}

#[test]
fn an_fp8_cache_is_never_misread_in_silence() {
    let cache = |dtype: Dtype| Tensor::full(dtype, &[1, 2, 1, 16], 0x38.into());
    let one = |value: f64| Tensor::full(F32, &[], value);
    let folder = Folder::with(&[
        ("q", Tensor::full(F16, &[1, 1, 1, 16], 0.0)),
        ("k", cache(F8_E4M3)),
        ("k_zero_point", one(0.0)),
        ("v", cache(F8_E4M3)),
        ("v_scale", one(1e6)),
        ("shifted", cache(F8_E4M3)),
        ("shifted_zero_point", one(2.0)),
        ("powers", cache(Dtype::F8_E8M0)),
        ("bytes", cache(Dtype::U8)),
    ]);
    for (flags, parts) in [
        ("--k in:k --v in:shifted", ["`shifted_zero_point`", "--ignore"]),
        ("--k in:k --v in:powers", ["`powers`", "must be F8_E4M3"]),
        ("--k in:bytes --v in:bytes", ["`bytes`", "--k-scale"]),
        ("--k in:q --v in:v", ["`v`", "must be too"]),
    ] {
        folder.refuses(&format!("attention --q in:q {flags}"), 2, &parts);
    }
    let run = |flags: &str| {
        folder.run(&format!("run attention --q in:q --k in:k --v in:v {flags} --out out --backend reference"))
    };
    run("").ends(0, &["without --k-scale its scale is 1", "without --v-scale its scale is 1"]);
    let said = run("--v-scale in:v_scale").ends(0, &["warning: ", "try --dtype bf16"]).stderr;
    assert!(!said.contains("without --v-scale"), "{said}");
    run("--v-scale in:v_scale --dtype bf16").ends(0, &[]);
    folder.load("out")["out"].assert_near(&[1e6; 16], 0.0);
}
