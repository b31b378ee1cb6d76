//! `ptx gate`: finds what leaves a kernel right but slow, which no test of its results can see.

use ferrofuse::{Arch, Kernel};
use rayon::prelude::*;

use super::assembler::{self, assemble, figure};
use super::listing;
use crate::failure::{Failure, Result};
use crate::text::say;

/// The GPUs that the driver will compile a kernel for, its own first.
pub fn targets(kernel: &Kernel) -> &'static [&'static str] {
    match kernel.arch() {
        Arch::Sm90a => &["sm_90a"],
        Arch::Sm100a => &["sm_100a"],
        Arch::Sm120a => &["sm_120a"],
        _ => &["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"],
    }
}

fn defects_in_ptx(ptx: &str) -> Vec<String> {
    let has = |wanted: fn(&str) -> bool| listing::opcodes(ptx).any(wanted);
    let found = [
        (has(|opcode| opcode.starts_with("call")), "it calls a function"),
        (has(|opcode| opcode.contains(".local")), "its PTX uses local memory"),
    ];
    found.into_iter().filter(|(found, _)| *found).map(|(_, defect)| defect.to_owned()).collect()
}

fn defects_in_report(report: &str) -> Vec<String> {
    let nonzero =
        ["bytes stack frame", "bytes spill stores", "bytes spill loads"].into_iter().filter_map(|what| {
            match figure(report, what) {
                Some(0) => None,
                Some(bytes) => Some(format!("{bytes} {what}")),
                None => Some(format!("ptxas did not report its {what}")),
            }
        });
    // Serialised wgmma (C7510 and others) and an ignored setmaxnreg (C7508) are only remarks to ptxas.
    let is_remark = |line: &&str| {
        ["Performance Loss", "serialized", "setmaxnreg", "warning"].iter().any(|it| line.contains(it))
    };
    nonzero.chain(report.lines().filter(is_remark).map(str::to_owned)).collect()
}

pub fn run(kernels: &[&'static Kernel]) -> Result<()> {
    let ptxas = assembler::find("ptxas").ok_or_else(|| Failure::Other("ptxas was not found".to_owned()))?;
    let builds = Vec::from_iter(
        kernels.iter().flat_map(|&kernel| targets(kernel).iter().map(move |&target| (kernel, target))),
    );
    let is_defective = |&&(kernel, target): &&(&Kernel, &str)| {
        let ptx = kernel.ptx();
        let assembled = assemble(&ptxas, ptx, target);
        let reported = assembled.map_or_else(|why| vec![why.to_string()], |it| defects_in_report(&it.report));
        let defects = [defects_in_ptx(ptx), reported].concat();
        if !defects.is_empty() {
            say!("{} for {target}: {}", kernel.name(), defects.join("; "));
        }
        !defects.is_empty()
    };
    let defective = builds.par_iter().with_max_len(1).filter(is_defective).count();
    if defective > 0 {
        return Err(Failure::Other(format!("{defective} of {} builds have defects", builds.len())));
    }
    say!("{} builds of {} kernels are clean", builds.len(), kernels.len());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "ptxas info    : Function properties for k\n    \
        0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads\nptxas info    : Used 168 registers\n";

    #[test]
    fn each_defect_is_found() {
        assert_eq!(defects_in_report(CLEAN), [""; 0]);
        assert_eq!(
            defects_in_report(&CLEAN.replace("0 bytes spill s", "12 bytes spill s")),
            ["12 bytes spill stores"]
        );
        assert_eq!(
            defects_in_report(&CLEAN.replace("0 bytes stack", "8 bytes stack")),
            ["8 bytes stack frame"]
        );
        for remark in ["(C7510) wgmma.mma_async instructions are serialized", "(C7508) 'setmaxnreg' ignored"]
        {
            assert_eq!(defects_in_report(&format!("{CLEAN}{remark}")), [remark]);
        }
        assert_eq!(defects_in_report("").len(), 3);
        assert_eq!(defects_in_ptx(".entry k()\n{\ncall.uni f, ();\nst.local.b32 [%r1], 0;\n}").len(), 2);
        assert_eq!(defects_in_ptx(".entry k()\n{\nret;\n}"), [""; 0]);
    }
}
