//! `ptx stats`: a row for each of many kernels, or the whole instruction mix of one.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use ferrofuse::Kernel;
use ferrofuse_gpu::abi::table::VARIANTS;
use rayon::prelude::*;

use super::assembler::{self, assemble, figure};
use super::listing;
use crate::failure::Result;
use crate::progress::Progress;
use crate::text::{print_table, say};

/// The columns of the table that count PTX instructions, and how those begin.
const KINDS: [(&str, &[&str]); 4] = [
    ("mma", &["wgmma.mma_async", "tcgen05.mma", "mma"]),
    ("global", &["ld.global", "st.global", "cp.async", "atom", "red"]),
    ("shared", &["ld.shared", "st.shared", "ldmatrix", "stmatrix"]),
    ("sync", &["bar", "mbarrier", "fence", "shfl"]),
];

/// How often each opcode occurs.
type Mix = BTreeMap<String, usize>;

struct Stats {
    kernel: &'static Kernel,
    /// Named figures. Those that need a missing tool are left out.
    figures: Vec<(&'static str, usize)>,
    ptx: Mix,
    sass: Mix,
}

struct Tools {
    ptxas: Option<PathBuf>,
    nvdisasm: Option<PathBuf>,
}

fn tally(opcodes: impl Iterator<Item = String>) -> Mix {
    let mut mix = Mix::new();
    opcodes.for_each(|opcode| *mix.entry(opcode).or_default() += 1);
    mix
}

/// An opcode with only those modifiers that say what kind of work it is.
fn kind_of(opcode: &str) -> String {
    let parts = Vec::from_iter(opcode.split('.').map(|part| part.split("::").next().unwrap_or(part)));
    match parts[..] {
        ["cp", "async", "bulk", ..] => parts[..3].join("."),
        ["wgmma" | "tcgen05" | "mbarrier" | "cp", _, ..] => parts[..2].join("."),
        [access @ ("ld" | "st"), ..] => {
            let space = parts.iter().find(|part| matches!(**part, "global" | "shared" | "param" | "local"));
            space.map_or(access.to_owned(), |space| format!("{access}.{space}"))
        }
        _ => parts[0].to_owned(),
    }
}

fn measure(kernel: &'static Kernel, tools: &Tools) -> Result<Stats> {
    let text = kernel.ptx();
    let ptx = tally(listing::opcodes(text).map(kind_of));
    let variant = VARIANTS.iter().find(|variant| variant.name == kernel.name());
    let resources = variant.expect("every kernel is in the table").resources;
    let mut figures = vec![
        ("threads", resources.bounds.threads as usize),
        ("blocks/SM", resources.bounds.blocks as usize),
        ("shared bytes", resources.shared_bytes as usize),
        ("PTX instructions", ptx.values().sum()),
    ];
    let mut sass = Mix::new();
    if let Some(ptxas) = &tools.ptxas {
        let assembled = assemble(ptxas, text, super::gate::targets(kernel)[0])?;
        let reported = |what| figure(&assembled.report, what).unwrap_or(0);
        figures
            .extend([("registers", reported("registers")), ("spill bytes", reported("bytes spill stores"))]);
        if let Some(nvdisasm) = &tools.nvdisasm {
            sass = tally(assembled.opcodes(nvdisasm)?.into_iter());
            figures.push(("SASS instructions", sass.values().sum()));
        }
    }
    Ok(Stats { kernel, figures, ptx, sass })
}

pub fn print(kernels: &[&'static Kernel]) -> Result<()> {
    let tools = Tools { ptxas: assembler::find("ptxas"), nvdisasm: assembler::find("nvdisasm") };
    match tools {
        Tools { ptxas: None, .. } => {
            say!("note: registers, spills and SASS counts need ptxas, which was not found")
        }
        Tools { nvdisasm: None, .. } => say!("note: SASS counts need nvdisasm, which was not found"),
        _ => {}
    }
    let (progress, done) = (Progress::new("assembling"), AtomicU64::new(0));
    progress.set(0, kernels.len() as u64);
    let all = (kernels.par_iter().map(|kernel| measure(kernel, &tools)))
        .inspect(|_| progress.set(done.fetch_add(1, Ordering::Relaxed) + 1, kernels.len() as u64))
        .collect::<Result<Vec<Stats>>>()?;
    let is_one = kernels.iter().all(|kernel| kernel.name() == kernels[0].name());
    Ok(if is_one { all.iter().try_for_each(print_in_full) } else { print_rows(&all) }?)
}

fn print_rows(all: &[Stats]) -> io::Result<()> {
    let figures = all[0].figures.iter().map(|&(name, _)| name);
    let header =
        ["kernel", "arch"].into_iter().chain(figures).chain(KINDS.map(|(name, _)| name)).map(str::to_owned);
    let row = |stats: &Stats| {
        let count = |starts: &[&str]| -> usize {
            stats
                .ptx
                .iter()
                .filter(|(kind, _)| starts.iter().any(|start| kind.starts_with(start)))
                .map(|it| it.1)
                .sum()
        };
        let numbers =
            stats.figures.iter().map(|&(_, value)| value).chain(KINDS.map(|(_, starts)| count(starts)));
        let names = [stats.kernel.name().to_owned(), stats.kernel.arch().to_string()];
        names.into_iter().chain(numbers.map(|number| number.to_string())).collect()
    };
    print_table(&Vec::from_iter(std::iter::once(header.collect()).chain(all.iter().map(row))))
}

fn print_in_full(stats: &Stats) -> io::Result<()> {
    let row = |name: &str, value: usize| vec![format!("  {name}"), value.to_string()];
    writeln!(io::stdout(), "{} ({})", stats.kernel.name(), stats.kernel.arch())?;
    print_table(&Vec::from_iter(stats.figures.iter().map(|&(name, value)| row(name, value))))?;
    for (title, mix) in
        [("PTX", &stats.ptx), ("SASS", &stats.sass)].into_iter().filter(|(_, mix)| !mix.is_empty())
    {
        let mut counts = Vec::from_iter(mix);
        counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
        writeln!(io::stdout(), "{title} instruction mix")?;
        print_table(&Vec::from_iter(counts.into_iter().map(|(opcode, &count)| row(opcode, count))))?;
    }
    Ok(())
}
