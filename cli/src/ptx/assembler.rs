//! Running ptxas and nvdisasm, and reading what they say.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::failure::{Failure, Result};
use crate::interrupt::removed_on_signal;

/// A tool of the CUDA toolkit, on `PATH`, or in one of the toolkit's usual places.
pub fn find(tool: &str) -> Option<PathBuf> {
    let on_path = std::env::var_os("PATH").unwrap_or_default();
    let toolkits =
        ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(std::env::var_os).chain(["/usr/local/cuda".into()]);
    let folders =
        std::env::split_paths(&on_path).chain(toolkits.map(|toolkit| Path::new(&toolkit).join("bin")));
    folders.map(|folder| folder.join(tool)).find(|path| path.is_file())
}

/// What ptxas made of a kernel.
pub struct Assembled {
    folder: tempfile::TempDir,
    /// Its verbose report.
    pub report: String,
}

pub fn assemble(ptxas: &Path, ptx: &str, target: &str) -> Result<Assembled> {
    let folder = removed_on_signal(tempfile::tempdir)?;
    fs::write(folder.path().join("kernel.ptx"), ptx)?;
    let mut command = Command::new(std::path::absolute(ptxas)?);
    command.current_dir(&folder).args([
        "--verbose",
        "--gpu-name",
        target,
        "-o",
        "kernel.cubin",
        "kernel.ptx",
    ]);
    Ok(Assembled { report: output_of(&mut command)?, folder })
}

fn output_of(command: &mut Command) -> Result<String> {
    let tool = command.get_program().display().to_string();
    let output = command.output().map_err(|why| Failure::Other(format!("cannot run {tool}: {why}")))?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if output.status.success() {
        Ok(text)
    } else {
        Err(Failure::Other(format!("{tool} failed: {}", text.trim())))
    }
}

/// The number that stands before `what` in a report of ptxas, as in "168 registers".
pub fn figure(report: &str, what: &str) -> Option<usize> {
    report.split_once(what)?.0.split_whitespace().next_back()?.parse().ok()
}

impl Assembled {
    /// The opcode of each machine instruction, without its modifiers.
    pub fn opcodes(&self, nvdisasm: &Path) -> Result<Vec<String>> {
        let cubin = self.folder.path().join("kernel.cubin");
        let listing = output_of(Command::new(nvdisasm).args(["--print-code", "--no-dataflow"]).arg(cubin))?;
        let opcode = |line: &str| {
            let (_, instruction) = line.trim_start().strip_prefix("/*")?.split_once("*/")?;
            let word = instruction.split_whitespace().find(|word| !word.starts_with('@'))?;
            word.split(['.', ';'])
                .next()
                .filter(|&opcode| !opcode.is_empty() && opcode != "NOP")
                .map(str::to_owned)
        };
        Ok(listing.lines().filter_map(opcode).collect())
    }
}
