//! The `ferrofuse` CLI.

// These panic if the write fails. Use `say!` and `writeln!`.
#![warn(clippy::print_stderr, clippy::print_stdout)]

mod backend;
mod bench;
mod check;
mod failure;
mod files;
mod generate;
mod interrupt;
mod job;
mod perplexity;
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
use text::say;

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
    /// Run a language model on a prompt
    Generate(generate::Arguments),
    /// Measure how well a language model predicts a text
    Perplexity(perplexity::Arguments),
    /// Compare every kernel family with its reference
    Check(check::Arguments),
    /// Run an operation on tensors from safetensors files
    #[command(subcommand)]
    Run(Box<run::Operation>),
    /// Turn a model into NVFP4 or FP8, or single tensors into NVFP4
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
    let outcome = match Arguments::try_parse() {
        Ok(arguments) => dispatch(arguments.command),
        Err(usage) if usage.use_stderr() => usage.exit(),
        // Help and the version are results like any other.
        Err(text) => may_be_cut_short(text.print().map_err(Failure::from)),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            say!("error: {failure}");
            failure.exit_code()
        }
    }
}

fn dispatch(command: Command) -> failure::Result<()> {
    match command {
        Command::Generate(arguments) => generate::run(&arguments),
        Command::Perplexity(arguments) => perplexity::run(&arguments),
        Command::Check(arguments) => check::run(&arguments),
        Command::Run(operation) => run::run(*operation),
        Command::Quantize(arguments) => quantize::run(&arguments),
        Command::Bench(arguments) => bench::run(&arguments),
        Command::Ptx(command) => may_be_cut_short(ptx::run(&command)),
        Command::Precompile(arguments) => precompile::run(&arguments),
    }
}

/// For text to look things up in, whose reader may stop once it has seen enough, as `head` does.
fn may_be_cut_short(outcome: failure::Result<()>) -> failure::Result<()> {
    if matches!(outcome, Err(Failure::OutputClosed)) { Ok(()) } else { outcome }
}
