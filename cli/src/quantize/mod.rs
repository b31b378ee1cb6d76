//! `ferrofuse quantize`. It runs on the CPU, whose quantisers give the same bits as the GPU's.

mod folder;
mod model;
mod nvfp4;
mod tensors;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::ValueEnum;

use crate::failure::{Result, refuse};
use crate::files::Ignored;

#[derive(clap::Args)]
pub struct Arguments {
    /// With --format, a model's folder or hub id. Otherwise FILE:NAME, whose last size is a multiple of 16; it
    /// becomes NAME, NAME_scale and NAME_scale_2, in NVFP4
    #[arg(required = true, value_name = "MODEL | TENSOR")]
    inputs: Vec<OsString>,
    /// Quantise a whole model to this format
    #[arg(long, conflicts_with_all = ["share_scale", "ignore"])]
    format: Option<Format>,
    /// The model's new folder, or the safetensors file to write
    #[arg(long, value_name = "FOLDER | FILE")]
    out: PathBuf,
    /// For NVFP4: try the block scales near the usual one, and keep that with the least squared error
    #[arg(long)]
    search: bool,
    /// Give one global scale to tensors that servers multiply as one, as ModelOpt does
    #[arg(long, value_name = "WHICH", num_args = 0..=1, require_equals = true, default_missing_value = "fused")]
    share_scale: Option<tensors::Sharing>,
    #[command(flatten)]
    ignored: Ignored,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    /// 4 bits, with an FP8 scale for every 16 weights, under ModelOpt's names
    Nvfp4,
    /// 8 bits, with a scale for every 128 by 128 weights, under DeepSeek's names
    Fp8,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    match (arguments.format, &arguments.inputs[..]) {
        (Some(Format::Fp8), _) if arguments.search => refuse!("--search is only for NVFP4"),
        (Some(format), [model]) => model::run(Path::new(model), format, arguments.search, &arguments.out),
        (Some(_), _) => refuse!("--format takes one model; single tensors become NVFP4 without it"),
        (None, [model]) if Path::new(model).join("config.json").is_file() => {
            refuse!("{} is a model's folder, so --format must say what to make of it", model.display())
        }
        (None, _) => tensors::run(arguments),
    }
}
