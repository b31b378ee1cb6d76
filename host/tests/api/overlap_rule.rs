//! Every Hopper kernel keeps the rule for overlap, on every path through its PTX.
//!
//! The simulator checks the launches that a test happens to make. This covers the kernels and the branches that no
//! test reaches with a launch ahead of it.

use std::collections::HashSet;

use ferrofuse::Arch;

/// Kernels whose names begin so may read before their wait. They wait in one of several places, by a parameter or a
/// loop counter, and a walk that knows no values would pass by them all. So only their trigger is checked here, and
/// their loads and stores are left to the simulator.
const EARLY_READERS: [&str; 8] = [
    "dual_gemm_nvfp4",
    "dual_gemm_mxfp4",
    "dual_gemm_int4",
    "dual_gemm_fp8",
    "gemm_stream",
    "attention_mma",
    "attention_combine",
    "layer_rope_append",
];

enum Statement<'a> {
    Label(&'a str),
    Instruction { is_guarded: bool, opcode: &'a str, operands: &'a str },
}

fn statements(ptx: &str) -> Vec<Statement<'_>> {
    let body = &ptx[ptx.find(".entry").expect("a module has a kernel")..];
    let mut all = Vec::new();
    for text in body.lines().flat_map(|line| line.split("//").take(1).flat_map(|code| code.split(';'))) {
        let mut words =
            text.split_whitespace().map(|word| word.trim_matches(['{', '}'])).filter(|word| !word.is_empty());
        let mut is_guarded = false;
        while let Some(word) = words.next() {
            if let Some(label) = word.strip_suffix(':') {
                all.push(Statement::Label(label));
            } else if word.starts_with('@') {
                is_guarded = true;
            } else {
                all.push(Statement::Instruction {
                    is_guarded,
                    opcode: word,
                    operands: words.next().unwrap_or(""),
                });
                break;
            }
        }
    }
    all
}

/// Whether an instruction reads or writes global memory. A prefetch does neither.
fn touches_global_memory(opcode: &str) -> bool {
    let is_access = matches!(opcode.split('.').next(), Some("ld" | "st" | "red" | "atom" | "cp"));
    is_access && opcode.contains(".global") && !opcode.contains("prefetch")
}

/// Follows every path from the kernel's start until it waits, and gives the first breach of the rule.
fn breach(ptx: &str, reads_early: bool) -> Option<String> {
    let statements = statements(ptx);
    if !ptx.contains("griddepcontrol.wait") {
        return Some("it never waits".into());
    }
    // A thread that has waited on an mbarrier is taken to follow the producer's wait. The simulator checks that it does.
    let (mut open, mut seen) = (vec![(0, false)], HashSet::new());
    while let Some((at, follows_producer)) = open.pop() {
        if at >= statements.len() || !seen.insert((at, follows_producer)) {
            continue;
        }
        let Statement::Instruction { is_guarded, opcode, operands } = statements[at] else {
            open.push((at + 1, follows_producer));
            continue;
        };
        let is_early_access = !reads_early && !follows_producer && touches_global_memory(opcode);
        if is_early_access || opcode == "griddepcontrol.launch_dependents" {
            return Some(format!("{opcode} can come before its wait"));
        }
        let is_jump = opcode.starts_with("bra") || opcode.starts_with("brx");
        if is_jump {
            // An indirect branch may go to any label. Inline assembly repeats its own, and means the nearest.
            let mut targets = Vec::from_iter((0..statements.len()).filter(
                |&to| matches!(statements[to], Statement::Label(label) if label == operands || opcode.starts_with("brx")),
            ));
            assert!(!targets.is_empty(), "{operands} is no label");
            if opcode.starts_with("bra") {
                targets = Vec::from_iter(targets.into_iter().min_by_key(|to| to.abs_diff(at)));
            }
            open.extend(targets.into_iter().map(|to| (to, follows_producer)));
        }
        if is_guarded || !(is_jump || ["griddepcontrol.wait", "ret", "exit", "trap"].contains(&opcode)) {
            open.push((at + 1, follows_producer || opcode.starts_with("mbarrier.try_wait")));
        }
    }
    None
}

#[test]
fn every_hopper_kernel_waits_first() {
    let kernels = Vec::from_iter(ferrofuse::kernels().filter(|kernel| kernel.arch() == Arch::Sm90a));
    let breaches = Vec::from_iter(kernels.iter().filter_map(|kernel| {
        let reads_early = EARLY_READERS.iter().any(|prefix| kernel.name().starts_with(prefix));
        Some(format!("{}: {}", kernel.name(), breach(kernel.ptx(), reads_early)?))
    }));
    assert!(!kernels.is_empty() && breaches.is_empty(), "{}", breaches.join("\n"));
}

#[test]
fn each_breach_of_the_rule_is_found() {
    let check = |body: &str| {
        breach(&format!(".entry k() {{\n{}\nret;\n}}", body.replace("WAIT", "griddepcontrol.wait")), false)
    };
    for kept in [
        "prefetch.global.L2 [%a]; WAIT; griddepcontrol.launch_dependents; st.global.u32 [%a], 1;",
        "@%p bra END; WAIT; ld.global.u32 %r, [%a]; END:",
        "@%p bra CONSUMER; WAIT; ret; CONSUMER: mbarrier.try_wait.parity.shared.b64 %p, [%b], 0; st.global.u32 [%a], 1;",
    ] {
        assert_eq!(check(kept), None, "{kept}");
    }
    for (broken, words) in [
        ("st.global.u32 [%a], 1;", "never waits"),
        ("griddepcontrol.launch_dependents; WAIT;", "launch_dependents"),
        ("ld.global.u32 %r, [%a]; WAIT;", "ld.global"),
        ("@%p WAIT; red.global.or.b32 [%a], 1;", "red.global"),
        ("@%p bra SKIP; WAIT; SKIP: st.global.u32 [%a], 1;", "st.global"),
        ("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%m], [%s]; WAIT;", "cp.async"),
    ] {
        assert!(check(broken).is_some_and(|breach| breach.contains(words)), "{broken}");
    }
}
