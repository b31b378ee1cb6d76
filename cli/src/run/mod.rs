//! `ferrofuse run`: the steps that both operations share.

mod attention;
mod dual_gemm;
mod reader;

use std::path::PathBuf;

use clap::ValueEnum;
use ferrofuse::Device;
use ferrofuse::reference::Pick;
use reader::{HalfName, Reader};
use safetensors::Dtype;

use crate::backend::{self, ArchName, Backend};
use crate::failure::{Failure, Result};
use crate::files::{Entry, Output, Stored};
use crate::job::{self, Elements, Job, Target};
use crate::memory;

const TENSOR_HELP: &str = "A TENSOR is FILE:NAME, where FILE is a .safetensors file or a .safetensors.index.json. \
                           NAME may be left out if the file holds one tensor.";

#[derive(clap::Subcommand)]
pub enum Operation {
    /// C = silu(A B1^T) * (A B2^T); writes `c`
    #[command(after_help = TENSOR_HELP)]
    DualGemm(dual_gemm::Arguments),
    /// softmax(scale Q K^T) V; writes `out` and `lse`
    #[command(after_help = TENSOR_HELP)]
    Attention(attention::Arguments),
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum RunBackend {
    /// The GPU if there is one, and the simulator otherwise
    Auto,
    /// The GPU
    Cuda,
    /// The simulator, which runs the same PTX on the CPU
    Sim,
    /// The f64 reference, on the CPU
    Reference,
}

#[derive(clap::Args)]
struct Common {
    /// The safetensors file to write
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Where to run
    #[arg(long, default_value = "auto")]
    backend: RunBackend,
    /// Use these kernels, rather than the best for the device
    #[arg(long)]
    arch: Option<ArchName>,
    /// Round floating-point inputs to this type [default: that of the 16-bit inputs, else bf16]
    #[arg(long)]
    dtype: Option<HalfName>,
    /// Compare the result with the reference, and write it only if it passes
    #[arg(long)]
    verify: bool,
}

/// An operation's inputs, found in their files but not yet read.
trait Inputs {
    /// Each tensor, with the flag that led to it.
    fn tensors(&self) -> Vec<(&'static str, &Stored)>;

    fn job(&self, reader: Reader) -> Result<Box<dyn Job>>;
}

pub fn run(operation: &Operation) -> Result<()> {
    match operation {
        Operation::DualGemm(arguments) => execute(&arguments.locate()?, &arguments.common),
        Operation::Attention(arguments) => execute(&arguments.locate()?, &arguments.common),
    }
}

/// Whatever can be refused from the files' headers is refused before the large tensors are read.
fn execute(inputs: &dyn Inputs, common: &Common) -> Result<()> {
    let tensors = inputs.tensors();
    let outline = inputs.job(Reader::Shapes)?;
    let simulator = backend::with_arch(&backend::simulator(None), common.arch)?;
    let (plan, _) =
        outline.call(Target::Plan(&simulator)).map_err(|failure| with_legend(failure, &tensors))?;
    let output = Output::new(&common.out, tensors.iter().map(|&(_, stored)| stored))?;

    let open = |backend| backend::open(backend, common.arch, Some(outline.flops(plan.tile())));
    let device = match common.backend {
        RunBackend::Auto => Some(open(Backend::Auto)?),
        RunBackend::Cuda => Some(open(Backend::Cuda)?),
        RunBackend::Sim => Some(open(Backend::Sim)?),
        RunBackend::Reference => {
            eprintln!("backend: reference (f64, on the CPU)");
            None
        }
    };
    require_memory(&*outline, &tensors, device.as_ref())?;

    let job = inputs.job(Reader::Elements)?;
    // A kernel can only tell that some length, offset or page id is bad. The reference says which.
    // It lists every sequence, and empty tensors can have billions, so it is asked only if there are indices.
    if tensors.iter().any(|(_, stored)| matches!(stored.dtype, Dtype::I32 | Dtype::U32 | Dtype::I64)) {
        job.expected(Pick::Only(&[]))?;
    }
    let results = match &device {
        Some(device) => job.call(Target::Run(&device.stream()?))?.1,
        None => job::reference(&*job)?,
    };
    if common.verify {
        verify(&*job, &results)?;
    }
    let entries = job.products().into_iter().zip(&results).map(|(product, result)| Entry {
        name: product.name.to_owned(),
        dtype: product.dtype,
        shape: product.shape,
        bytes: result.bytes(),
    });
    output.write(entries.collect())
}

/// The library names its own arguments; this adds which tensors they are.
fn with_legend(failure: Failure, tensors: &[(&str, &Stored)]) -> Failure {
    let Failure::BadInput(message) = failure else { return failure };
    Failure::BadInput(
        tensors.iter().fold(message, |message, (flag, stored)| format!("{message}\n  {flag}: {stored}")),
    )
}

fn require_memory(job: &dyn Job, tensors: &[(&str, &Stored)], device: Option<&Device>) -> Result<()> {
    let result_bytes = |product: &job::Product| {
        product.shape.iter().map(|&size| size as f64).product::<f64>() * product.dtype.bitsize() as f64 / 8.0
    };
    let bytes = tensors
        .iter()
        .map(|(_, stored)| stored.bytes as f64)
        .chain(job.products().iter().map(result_bytes))
        .sum::<f64>();
    // The simulator holds its own copy of everything, and a record of what has been written.
    let copies = if device.is_some_and(Device::is_simulator) { 3.0 } else { 1.0 };
    Ok(memory::require(copies * bytes, "this problem")?)
}

fn verify(job: &dyn Job, results: &[Elements]) -> Result<()> {
    let job::Verdict { checked, wrong, worst_share, worst } = job::verify(job, results)?;
    if wrong > 0 {
        let counts = format!("{wrong} of {checked} elements differ from the reference");
        return Err(Failure::Other(format!(
            "{counts}, so nothing was written\n  in the worst rows of {worst}"
        )));
    }
    eprintln!(
        "verified: {checked} elements match the reference; the largest error is {worst_share:.2} of its tolerance"
    );
    Ok(())
}
