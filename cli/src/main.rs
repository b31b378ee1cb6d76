//! The `ferrofuse` program.

mod backend;
mod bench;
mod check;
mod failure;
mod files;
mod job;
mod precompile;
mod progress;
mod ptx;
mod quantize;
mod random;
mod run;
mod text;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use failure::Failure;
use ferrofuse_model::checkpoint::memory;

/// Fused dual GEMM and attention on NVIDIA GPUs
#[derive(Parser)]
#[command(name = "ferrofuse", version)]
#[command(after_help = "Exit status: 0 for success, 2 for bad input, 1 for any other failure.")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Compare every kernel family with its reference
    Check(check::Arguments),
    /// Run an operation on tensors from safetensors files
    #[command(subcommand)]
    Run(Box<run::Operation>),
    /// Turn tensors into NVFP4, under ModelOpt's names
    Quantize(quantize::Arguments),
    /// Time the kernels on the GPU
    Bench(bench::Arguments),
    /// Read the kernels' PTX
    #[command(subcommand)]
    Ptx(ptx::Command),
    /// Fill the driver's cache of compiled kernels; for the project's scripts, not a stable interface
    #[command(hide = true)]
    Precompile(precompile::Arguments),
}

fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Check(arguments) => check::run(&arguments),
        Command::Run(operation) => run::run(&operation),
        Command::Quantize(arguments) => quantize::run(&arguments),
        Command::Bench(arguments) => bench::run(&arguments),
        Command::Ptx(command) => ptx::run(&command),
        Command::Precompile(arguments) => precompile::run(&arguments),
    };
    match outcome {
        Ok(()) | Err(Failure::OutputClosed) => ExitCode::SUCCESS,
        Err(failure) => {
            eprintln!("error: {failure}");
            failure.exit_code()
        }
    }
}
