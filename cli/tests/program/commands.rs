//! `check`, `bench` and `ptx`.

use std::io::Write;

use serde_json::Value;

use crate::support::{Folder, backend, outcome};

#[test]
fn check_passes_with_each_family_of_kernels() {
    for arch in ["", "--arch sm80"] {
        let table = Folder::new()
            .run(&format!("check --backend {} {arch}", backend()))
            .ends(0, &["backend: "])
            .stdout;
        for family in [
            "dual GEMM",
            "NVFP4 x NVFP4",
            "FP8 x FP8",
            "MXFP4",
            "INT4",
            "repacked",
            "grouped",
            "split-K",
            "paged decode",
            "merge",
            "quantiser",
            "GELU",
            "gpt-oss",
            "linear",
        ] {
            assert!(
                table.lines().any(|line| line.contains(family) && line.contains(" ok ")),
                "{family}:\n{table}"
            );
        }
        assert!(arch.is_empty() || !table.contains("wgmma"), "{table}");
    }
}

#[test]
fn check_simulates_the_gpu_that_blackwells_kernels_need() {
    for (arch, gpu) in [("sm100a", "simulated sm_100"), ("sm120a", "simulated sm_120")] {
        let table = Folder::new().run(&format!("check --backend sim --arch {arch}")).ends(0, &[gpu]).stdout;
        let kernels = Vec::from_iter(ferrofuse::kernels().filter(|kernel| kernel.arch().to_string() == arch));
        assert!(!kernels.is_empty() && kernels.iter().all(|kernel| table.contains(kernel.name())), "{table}");
    }
}

/// No case can finish within a microsecond, so to `check` the first one hangs.
#[test]
fn check_ends_with_a_message_when_a_case_does_not() {
    let folder = Folder::new();
    folder
        .run("check --backend sim --arch sm100a --timeout 0.000001")
        .ends(1, &["`dual GEMM, f16`", "seems to hang"]);
    folder.run("check --timeout 0").ends(2, &["positive number of seconds"]);
}

#[test]
fn a_missing_gpu_is_a_failure_and_bad_usage_is_bad_input() {
    let folder = Folder::new();
    for line in ["check --backend cuda", "bench gemm-decode"] {
        outcome(folder.command().args(line.split(' ')).env("CUDA_VISIBLE_DEVICES", "")).ends(1, &["error: "]);
    }
    for line in ["", "check --arch sm75", "check --backend reference", "run dual-gemm", "bench --sweep x"] {
        folder.run(line).ends(2, &[]);
    }
    folder.run("bench nothing").ends(2, &["attention-decode"]);
}

#[test]
fn bench_prints_json_lines() {
    if backend() == "sim" || (backend() == "auto" && ferrofuse::Device::cuda(0).is_err()) {
        // Straight to the stream, as the test harness would swallow `eprintln!`.
        return writeln!(std::io::stderr(), "SKIPPED bench_prints_json_lines: it needs a GPU").unwrap();
    }
    let printed = Folder::new().run("bench --json gemm-decode").ends(0, &[]).stdout;
    let lines = Vec::from_iter(printed.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    assert_eq!(lines.len(), 3);
    for line in lines {
        assert!(line["set"] == "gemm-decode" && line["shape"].is_string() && line["kernel"] != "", "{line}");
        // No GPU reads these weights faster.
        assert!(line["micros"].as_f64().unwrap() > 15.0, "{line}");
    }
}

#[test]
fn ptx_shows_what_it_lists() {
    let folder = Folder::new();
    let list = folder.run("ptx list").ends(0, &[]).stdout;
    assert_eq!(list.lines().count(), ferrofuse::kernels().count());
    for (arch, target) in [("sm80", ".target sm_80"), ("sm90a", ".target sm_90a")] {
        let name = list.lines().find(|line| line.ends_with(arch)).unwrap().split(' ').next().unwrap();
        let ptx = folder.run(&format!("ptx show {name} --arch {arch}")).ends(0, &[]).stdout;
        assert!(ptx.contains(target) && ptx.contains(&format!(".entry {name}(")));
        let annotated = folder.run(&format!("ptx show {name} --arch {arch} --source")).ends(0, &[]).stdout;
        assert!(annotated.lines().any(|line| line.starts_with("// gpu/src/") && line.contains("  let ")));

        let stats = outcome(folder.command().args(["ptx", "stats", name]).env("CUDA_VISIBLE_DEVICES", ""))
            .ends(0, &[]);
        for part in ["threads", "shared bytes", "PTX instruction mix", "mma"] {
            assert!(stats.stdout.contains(part), "{part}:\n{}", stats.stdout);
        }
        assert!(stats.stdout.contains("registers") || stats.stderr.contains("need ptxas"));
        folder.run(&format!("ptx show {name}z")).ends(2, &[&format!("\n  {name}\n")]);
    }
    folder.run("ptx show attention").ends(2, &["several"]);
}
