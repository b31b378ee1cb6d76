//! Time and memory follow the size of the files and of the work, never a number that a file holds.

use safetensors::Dtype::{self, BF16, I32, U8};

use crate::support::{Folder, Outcome, Tensor, outcome};

const ATTENTION: &str = "attention --q in:q --k in:k --v in:k";
const GEMM: &str = "dual-gemm --a in:a --b1 in:w --b2 in:w";
const MOST: usize = i32::MAX as usize;

/// Runs on zeros with 2 GB of address space and 10 s of CPU time, on the simulator and on the reference.
#[track_caller]
fn capped(tensors: &[(&str, Dtype, &[usize])], line: &str, status: i32, parts: &[&str]) -> Folder {
    let folder = Folder::new();
    folder.save_zeros("in", tensors);
    for backend in ["sim --verify", "reference"] {
        run_capped(&folder, &format!("run {line} --out out --backend {backend}")).ends(status, parts);
    }
    folder
}

fn run_capped(folder: &Folder, line: &str) -> Outcome {
    // Each thread reserves address space, so their number must not depend on the machine.
    let mut command = folder.in_shell("ulimit -v 2000000; ulimit -t 10", line);
    outcome(command.env("RAYON_NUM_THREADS", "2").env("MALLOC_ARENA_MAX", "2"))
}

#[test]
fn a_page_table_that_repeats_one_page_is_run_or_refused() {
    let tensors = |q| [("q", BF16, q), ("k", BF16, &[1, 32768, 1, 8][..]), ("table", I32, &[1, 32768])];
    let paged = format!("{ATTENTION} --page-table in:table");
    capped(&tensors(&[1, 1, 1, 8]), &paged, 2, &["1073741824 keys", "--kv-lens"]);
    capped(&tensors(&[1, 0, 1, 8]), &paged, 0, &[]);
    let folder = capped(&tensors(&[1, 1, 1, 8]), &format!("{paged} --window 6,0"), 0, &[]);
    folder.load("out")["lse"].assert_near(&[7f64.ln()], 1e-3);
}

#[test]
fn the_sizes_of_empty_tensors_cost_nothing() {
    let q: (_, _, &[usize]) = ("q", BF16, &[MOST, 0, 8, 128]);
    let pages: (_, _, &[usize]) = ("k", BF16, &[1, 16, 8, 128]);
    capped(&[q, ("k", BF16, q.2)], ATTENTION, 0, &[]);
    let heads_first = ["q", "k"].map(|name| (name, BF16, &[MOST, 8, 0, 128][..]));
    capped(&heads_first, &format!("{ATTENTION} --heads-first"), 0, &[]);
    capped(&[q, pages, ("table", I32, &[MOST, 0])], &format!("{ATTENTION} --page-table in:table"), 0, &[]);
    capped(&[q, pages, ("lens", I32, &[1])], &format!("{ATTENTION} --kv-lens in:lens"), 2, &["kv_lens"]);
    let many_heads: [(_, _, &[usize]); 3] =
        [("q", BF16, &[1, 0, MOST, 8]), ("k", BF16, &[1, 0, MOST, 8]), ("lens", I32, &[1])];
    capped(&many_heads, &format!("{ATTENTION} --kv-lens in:lens"), 0, &[]);

    capped(&[("a", BF16, &[MOST, 0, 0]), ("w", BF16, &[MOST, 1, 0])], GEMM, 0, &[]);
    let grouped = format!("{GEMM} --group-offsets in:offsets");
    for line in ["linear --a in:a --b in:w", "dual-gemm --a in:a --gate-up in:w --interleaved"] {
        capped(&[("a", BF16, &[0, 0]), ("w", BF16, &[1 << 30, 0])], line, 0, &[]);
    }
    capped(&[("a", BF16, &[0, 0]), ("w", BF16, &[1, 1 << 30, 0]), ("offsets", I32, &[2])], &grouped, 0, &[]);
    let nvfp4: [(_, _, &[usize]); 4] =
        [("a", BF16, &[0, 0]), ("w", U8, &[1, 1 << 30, 0]), ("w_scale", U8, &[0]), ("offsets", I32, &[2])];
    capped(&nvfp4, &format!("{grouped} --scale-layout blocked"), 0, &[]);
}

#[test]
fn what_the_reference_or_the_workspace_cannot_hold_is_refused() {
    capped(&[("a", BF16, &[1, 0]), ("w", BF16, &[1 << 27, 0])], GEMM, 1, &["not enough memory"]);
    let folder = Folder::new();
    folder.save_zeros("in", &[("q", BF16, &[1, 4096, 1, 64]), ("k", BF16, &[1, 1 << 19, 1, 64])]);
    run_capped(&folder, &format!("run {ATTENTION} --splits 4096 --out out --backend sim"))
        .ends(1, &["not enough memory"]);
}

#[test]
fn shapes_are_refused_from_the_header() {
    // Reading any of these would be refused for its memory, with exit status 1.
    let (small, large): (&[usize], &[usize]) = (&[1, 1, 1, 8], &[1 << 30]);
    for (flag, part) in [
        ("--kv-lens", "kv_lens"),
        ("--page-table", "page_table"),
        ("--q-offsets", "q_offsets"),
        ("--kv-offsets", "kv_offsets"),
    ] {
        let tensors = [("q", BF16, small), ("k", BF16, small), ("large", I32, large)];
        capped(&tensors, &format!("{ATTENTION} {flag} in:large"), 2, &[part]);
    }
    capped(
        &[("q", BF16, small), ("k", BF16, small), ("large", BF16, large)],
        &format!("{ATTENTION} --sinks in:large"),
        2,
        &["sinks"],
    );
    let (a, w): ((_, _, &[usize]), (_, _, &[usize])) = (("a", BF16, &[1, 16]), ("w", U8, &[1, 1, 8]));
    let scales: (_, _, &[usize]) = ("w_scale", U8, &[1, 1, 1]);
    let grouped = format!("{GEMM} --group-offsets in:offsets");
    capped(&[a, w, scales, ("offsets", I32, large)], &grouped, 2, &["group_offsets"]);
    capped(
        &[a, w, scales, ("offsets", I32, &[2]), ("w_scale_2", BF16, large)],
        &grouped,
        2,
        &["`w_scale_2`"],
    );
    capped(
        &[a, w, scales, ("offsets", I32, &[2]), ("w_pre_quant_scale", BF16, large)],
        &grouped,
        2,
        &["[16]"],
    );

    let tensors = [a, ("w", BF16, &[2, 16]), ("large", BF16, large)];
    for line in [
        "linear --b in:w --bias",
        "linear --b in:w --residual",
        "dual-gemm --gate-up in:w --bias1",
        "dual-gemm --gate-up in:w --bias2",
        "dual-gemm --gate-up in:w --gate-up-bias",
    ] {
        capped(&tensors, &format!("{line} in:large --a in:a"), 2, &["[1073741824]"]);
    }

    let folder = Folder::new();
    folder.save_zeros("in", &[("large", BF16, large), ("bytes", U8, &[16])]);
    run_capped(&folder, "quantize in:large in:bytes --out out").ends(2, &["`bytes`"]);
}

#[test]
fn a_long_name_costs_no_more_than_its_length() {
    let name = "w".repeat(1 << 22);
    let folder = Folder::with(&[(&name, Tensor::full(BF16, &[16], 1.0))]);
    run_capped(&folder, &format!("quantize in:{} --out out", "x".repeat(1000))).ends(2, &["no tensor named"]);
}

#[test]
fn repacked_weights_count_towards_the_memory() {
    // Each row of 4 bytes is padded to 128.
    let (folder, rows): (_, &[usize]) = (Folder::new(), &[1 << 24, 1]);
    folder.save_zeros("in", &[("a", BF16, &[1, 8]), ("w_packed", I32, rows), ("w_scale", BF16, rows)]);
    run_capped(&folder, "run linear --a in:a --b in:w_packed --repack --out out --backend sim")
        .ends(1, &["not enough memory"]);
}
