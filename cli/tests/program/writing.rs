//! Writes that fail, or are interrupted.

use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::time::Duration;
use std::{fs, io};

use safetensors::Dtype::{BF16, F32};

use crate::dual_gemm::{GEMM, operands, product};
use crate::support::{Folder, Tensor, backend, outcome};

#[test]
fn a_message_that_cannot_be_written_does_not_cost_the_result() {
    let mut tensors = operands([F32; 2], &[3, 16], &[8, 16]);
    tensors.push(("nan", Tensor::full(F32, &[16], f64::NAN)));
    let folder = Folder::with(&tensors);
    let run = |line: &str| outcome(&mut folder.in_shell("", &format!("{line} 2>/dev/full")));
    for flags in ["--backend reference".to_owned(), format!("--verify --backend {}", backend())] {
        run(&format!("run {GEMM} {flags} --out out")).ends(0, &[]);
        folder.load("out")["c"].assert_near(&product(&tensors, |_| Some(0)), 1e-4);
        fs::remove_file(folder.path("out")).unwrap();
    }
    run("quantize in:nan --out out").ends(0, &[]);
    assert_eq!(folder.load("out").len(), 3);
    for line in ["quantize in:absent --out out", "ptx show absent", "bench absent", "run --absent"] {
        run(line).ends(2, &[]);
    }
}

#[test]
fn a_lost_result_is_not_a_success() {
    let folder = Folder::new();
    let into_closed_pipe = |line: &str| {
        let (_, writer) = io::pipe().unwrap();
        outcome(folder.command().args(line.split(' ')).stdout(writer))
    };
    for line in ["check --backend sim", "bench --serve", "ptx list", "--help", "--version"] {
        outcome(&mut folder.in_shell("", &format!("{line} >/dev/full"))).ends(1, &["error: "]);
    }
    for line in ["check --backend sim", "bench --serve"] {
        into_closed_pipe(line).ends(1, &["error: standard output was closed"]);
    }
    // Whoever looks something up in a listing may stop early.
    assert_eq!(into_closed_pipe("ptx list").ends(0, &[]).stderr, "");
}

#[test]
fn a_file_that_cannot_be_finished_leaves_nothing() {
    let folder = Folder::with(&operands([BF16; 2], &[256, 16], &[256, 16]));
    let line = format!("run {GEMM} --backend reference --out out");
    outcome(&mut folder.in_shell("ulimit -f 8", &line)).ends(1, &["cannot write"]);
    assert_eq!(Vec::from_iter(folder.listing()), ["in"]);
}

#[test]
fn a_signal_while_writing_leaves_nothing() {
    let folder = Folder::new();
    // No row is in a group, so the 64 MiB of the result take little time to compute, and much to write.
    folder.save_zeros(
        "in",
        &[("a", BF16, &[4096, 0]), ("w", BF16, &[1, 8192, 0]), ("offsets", safetensors::Dtype::I32, &[2])],
    );
    let line =
        "run dual-gemm --a in:a --b1 in:w --b2 in:w --group-offsets in:offsets --backend reference --out out";
    let is_being_written =
        |name: &String| name.starts_with('.') && folder.path(name).metadata().is_ok_and(|it| it.len() > 0);
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        // The write may finish before the signal arrives. That shows nothing, so it is tried again.
        let was_interrupted = (0..20).any(|_| {
            fs::write(folder.path("out"), "earlier").unwrap();
            let mut command = folder.command();
            // SAFETY: `signal` may be called between fork and exec. A background job inherits SIGINT as ignored.
            unsafe {
                std::os::unix::process::CommandExt::pre_exec(&mut command, move || {
                    libc::signal(signal, libc::SIG_DFL);
                    Ok(())
                })
            };
            let mut child = command.args(line.split(' ')).stderr(Stdio::null()).spawn().unwrap();
            while child.try_wait().unwrap().is_none() {
                if folder.listing().iter().any(is_being_written) {
                    // SAFETY: the child has not been reaped, so the id is still its own.
                    unsafe { libc::kill(child.id() as i32, signal) };
                    break;
                }
                std::thread::sleep(Duration::from_millis(1));
            }
            let status = child.wait().unwrap();
            assert_eq!(Vec::from_iter(folder.listing()), ["in", "out"]);
            status.signal() == Some(signal) && folder.path("out").metadata().unwrap().len() == 7
        });
        assert!(was_interrupted, "signal {signal} never arrived during the write");
    }
}
