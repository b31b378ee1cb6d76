//! `ferrofuse run`: the steps from a job's flags to its output file.

use std::borrow::Cow;
use std::path::PathBuf;

use clap::ValueEnum;
use ferrofuse::{Device, Plan};
use safetensors::Dtype;

use crate::backend::{self, ArchName, Backend};
use crate::failure::{Failure, Result};
use crate::files::{Entry, Found, Ignored, Output};
use crate::job::{self, Elements, HalfName, Job, Product, Target, Use, swap_heads};
use crate::memory;
use crate::text::say;

const TENSOR_HELP: &str = "A TENSOR is FILE:NAME, where FILE is a .safetensors file or a .safetensors.index.json. \
                           NAME may be left out if the file holds one tensor.";

#[derive(clap::Subcommand)]
#[expect(clippy::large_enum_variant, reason = "there is only one")]
pub enum Operation {
    /// C = activation(A B1^T) * (A B2^T); writes `c`
    #[command(after_help = TENSOR_HELP)]
    DualGemm(Arguments<job::DualGemm>),
    /// C = A B^T + bias + residual; writes `c`
    #[command(after_help = TENSOR_HELP)]
    Linear(Arguments<job::Linear>),
    /// softmax(scale Q K^T) V; writes `out` and `lse`
    #[command(after_help = TENSOR_HELP)]
    Attention(Arguments<job::Attention>),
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
pub struct Arguments<J: clap::Args> {
    #[command(flatten)]
    job: J,
    #[command(flatten)]
    common: Common,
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
    #[command(flatten)]
    ignored: Ignored,
}

pub fn run(operation: Operation) -> Result<()> {
    match operation {
        Operation::DualGemm(Arguments { mut job, common }) => execute(&mut job, &common),
        Operation::Linear(Arguments { mut job, common }) => execute(&mut job, &common),
        Operation::Attention(Arguments { mut job, common }) => execute(&mut job, &common),
    }
}

fn execute(job: &mut dyn Job, common: &Common) -> Result<()> {
    // Whatever the files' headers can show to be wrong is refused before any tensor is read.
    job.settle(common.dtype)?;
    let simulator = backend::simulated_for(common.arch, backend::simulator_options(None));
    let simulator = backend::with_arch(&simulator, common.arch)?;
    let Planned { uses, .. } = plan(job, &simulator)?;
    let found: Vec<&Found> = uses.iter().filter_map(|it| it.input.found.as_ref()).collect();
    let output = Output::new(&common.out, found.iter().map(|found| &*found.checkpoint))?;
    let operands = uses.iter().filter_map(|it| it.input.found.as_ref().zip(it.input.role));
    common.ignored.judge_companions(operands, &found)?;

    // Lengths and offsets say how much work there is.
    uses.iter().filter(|it| it.is_indices).try_for_each(Use::read)?;
    let Planned { plan, device_bytes, .. } = plan(job, &simulator)?;
    let device = open(common, job.flops(plan.tile()))?;
    job.announce();
    let is_simulated = device.as_ref().is_some_and(Device::is_simulator);
    let uses_reference = device.is_none() || common.verify;
    require_memory(job, &uses, is_simulated.then_some(device_bytes), uses_reference)?;

    uses.iter().try_for_each(Use::read)?;
    job.check_values(is_simulated || uses_reference)?;
    let results = match &device {
        Some(device) => job.call(&Target::run(&device.stream()?))?.1,
        None => job::reference(job)?,
    };
    if common.verify {
        verify(job, &results)?;
    }
    let products = job.products();
    warn_unless_finite(&products[0], &results[0]);
    write(output, products, &results)
}

struct Planned {
    plan: Plan,
    uses: Vec<Use>,
    /// What the device holds besides the inputs and the results: the workspace, and any repacked weights.
    device_bytes: f64,
}

/// Checks the job and lists its inputs. The library names its own arguments, so a refusal says which tensors they are.
fn plan(job: &dyn Job, device: &Device) -> Result<Planned> {
    let target = Target::plan(device);
    match (job.call(&target), target.repacked_bytes(), target.into_uses()) {
        (Ok((plan, _)), repacked, uses) => {
            Ok(Planned { device_bytes: plan.workspace_bytes() as f64 + repacked, plan, uses })
        }
        (Err(Failure::BadInput(message)), _, uses) => {
            let legend = uses.iter().map(|Use { input, .. }| format!("\n  {}: {input}", input.label));
            Err(Failure::BadInput(message + &legend.collect::<String>()))
        }
        (Err(failure), ..) => Err(failure),
    }
}

/// The device, or none for the reference.
fn open(common: &Common, flops: f64) -> Result<Option<Device>> {
    let backend = match common.backend {
        RunBackend::Auto => Backend::Auto,
        RunBackend::Cuda => Backend::Cuda,
        RunBackend::Sim => Backend::Sim,
        RunBackend::Reference => {
            say!("backend: reference (f64, on the CPU)");
            return Ok(None);
        }
    };
    backend::open(backend, common.arch, Some(flops)).map(Some)
}

fn require_memory(
    job: &dyn Job,
    uses: &[Use],
    simulated_bytes: Option<f64>,
    uses_reference: bool,
) -> Result<()> {
    let products = job.products();
    let tensors: f64 = uses.iter().map(|it| it.bytes[0]).chain(products.iter().map(Product::bytes)).sum();
    // These stages come one after another, and each frees what it took.
    let stages = [
        uses.iter().map(|it| it.bytes[1]).fold(0.0, f64::max),
        // The simulator holds its own copy of everything, and a record of what has been written.
        simulated_bytes.map_or(0.0, |more| 2.0 * (tensors + more)),
        if uses_reference { job::reference_bytes(job) } else { 0.0 },
        products.iter().filter(|product| product.heads_first).map(Product::bytes).sum(),
    ];
    Ok(memory::require(tensors + stages.into_iter().fold(0.0, f64::max), "this problem")?)
}

fn verify(job: &dyn Job, results: &[Elements]) -> Result<()> {
    let job::Verdict { checked, wrong, worst_share, worst } = job::verify(job, results)?;
    if wrong > 0 {
        let counts = format!("{wrong} of {checked} elements differ from the reference");
        return Err(Failure::Other(format!(
            "{counts}, so nothing was written\n  in the worst rows of {worst}"
        )));
    }
    say!(
        "verified: {checked} elements match the reference; the largest error is {worst_share:.2} of its tolerance"
    );
    Ok(())
}

/// An overflow is the correctly rounded result, so `--verify` passes it. It is still not what anyone wants.
fn warn_unless_finite(Product { name, dtype, .. }: &Product, result: &Elements) {
    let (infinite, nan) = (result.count(f32::is_infinite), result.count(f32::is_nan));
    let other_causes = "an input holds NaN or infinity, or a step overflowed f32";
    if infinite > 0 && *dtype == Dtype::F16 {
        // Attention's output has the type of Q, which the scaled values of an FP8 cache can outgrow.
        let flag = if *name == "c" { "--out-dtype" } else { "--dtype" };
        say!(
            "warning: {infinite} elements of `{name}` are infinite; f16 overflows above 65504, so try {flag} bf16"
        );
    } else if infinite > 0 {
        say!("warning: {infinite} elements of `{name}` are infinite: {other_causes}");
    }
    if nan > 0 {
        say!("warning: {nan} elements of `{name}` are NaN: {other_causes}");
    }
}

fn write(output: Output, products: Vec<Product>, results: &[Elements]) -> Result<()> {
    let as_stored = |(product, result): (&Product, _)| -> (Vec<usize>, Cow<'_, [u8]>) {
        if !product.heads_first {
            return (product.shape.clone(), Elements::bytes(result).into());
        }
        let swapped = swap_heads(&product.shape, Elements::bytes(result));
        (swapped.shape, swapped.data.into())
    };
    let stored: Vec<_> = products.iter().zip(results).map(as_stored).collect();
    let entries = products.iter().zip(&stored).map(|(product, (shape, bytes))| Entry {
        name: product.name.to_owned(),
        dtype: product.dtype,
        shape: shape.clone(),
        bytes,
    });
    output.write(entries.collect())
}
