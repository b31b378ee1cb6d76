//! `ferrofuse ptx`. Nothing here needs a GPU.

mod assembler;
mod gate;
mod listing;
mod stats;

use std::io::{self, BufWriter, Write};

use ferrofuse::{Arch, Kernel, kernels};

use crate::backend::ArchName;
use crate::failure::{Result, refuse};
use crate::text::{nearest, print_table};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Name every kernel, with the architecture that it is compiled for
    List {
        /// Only the kernels for this architecture
        #[arg(long)]
        arch: Option<ArchName>,
    },
    /// Print a kernel's PTX
    Show {
        /// A name from `ptx list`, or a part of only one
        kernel: String,
        /// Which build, of a kernel that has two [default: sm90a]
        #[arg(long)]
        arch: Option<ArchName>,
        /// Put the Rust source lines among the instructions, as comments
        #[arg(long)]
        source: bool,
    },
    /// Instruction mix, launch bounds and shared memory; with ptxas, also registers, spills and SASS counts
    Stats(Selection),
    /// Assemble kernels for every GPU, and fail on what slows them; for CI, not a stable interface
    #[command(hide = true)]
    Gate(Selection),
}

#[derive(clap::Args)]
pub struct Selection {
    /// A name from `ptx list`, or a part of several [default: all]
    kernel: Option<String>,
    /// Only the kernels for this architecture
    #[arg(long)]
    arch: Option<ArchName>,
}

impl Selection {
    fn kernels(&self) -> Result<Vec<&'static Kernel>> {
        select(self.kernel.as_deref().unwrap_or_default(), self.arch)
    }
}

/// The builds of the kernel with this name or, if there is none, of all whose names hold it.
fn select(wanted: &str, arch: Option<ArchName>) -> Result<Vec<&'static Kernel>> {
    let offered = || kernels().filter(|kernel| arch.is_none_or(|arch| kernel.arch() == arch.into()));
    let is_whole = kernels().any(|kernel| kernel.name() == wanted);
    let found = Vec::from_iter(
        offered().filter(|it| if is_whole { it.name() == wanted } else { it.name().contains(wanted) }),
    );
    if found.is_empty() {
        let kind = arch.map_or(String::new(), |arch| format!(" {}", Arch::from(arch)));
        refuse!(
            "no{kind} kernel is named `{wanted}`; the nearest are:{}",
            nearest(wanted, offered().map(Kernel::name))
        );
    }
    Ok(found)
}

pub fn run(command: &Command) -> Result<()> {
    match command {
        Command::List { arch } => {
            let row = |kernel: &Kernel| vec![kernel.name().to_owned(), kernel.arch().to_string()];
            Ok(print_table(&Vec::from_iter(select("", *arch)?.into_iter().map(row)))?)
        }
        Command::Show { kernel, arch, source } => show(kernel, *arch, *source),
        Command::Stats(selection) => stats::print(&selection.kernels()?),
        Command::Gate(selection) => gate::run(&selection.kernels()?),
    }
}

fn show(wanted: &str, arch: Option<ArchName>, with_source: bool) -> Result<()> {
    let found = select(wanted, arch)?;
    if found.iter().any(|kernel| kernel.name() != found[0].name()) {
        refuse!(
            "`{wanted}` is part of several names:{}",
            nearest(wanted, found.iter().map(|kernel| kernel.name()))
        );
    }
    let ptx = found.iter().find(|kernel| kernel.arch() == Arch::Sm90a).unwrap_or(&found[0]).ptx();
    let mut out = BufWriter::new(io::stdout());
    if with_source { listing::write_with_source(ptx, &mut out) } else { out.write_all(ptx.as_bytes()) }?;
    Ok(out.flush()?)
}
