//! `ferrofuse quantize`. It runs on the CPU, whose quantiser gives the same bits as the GPU's.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::PathBuf;

use ferrofuse::reference::nvfp4::{Quantized, quantize};
use safetensors::Dtype;

use crate::failure::{Result, refuse};
use crate::files::{Entry, Output, Stored, locate};
use crate::memory;
use crate::progress::Progress;

/// Added to a tensor's name for its codes, its block scales and its global scale.
const SUFFIXES: [&str; 3] = ["", "_scale", "_scale_2"];

#[derive(clap::Args)]
pub struct Arguments {
    /// FILE:NAME, whose last size is a multiple of 16; it becomes NAME, NAME_scale and NAME_scale_2
    #[arg(required = true, value_name = "TENSOR")]
    tensors: Vec<OsString>,
    /// The safetensors file to write
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let tensors =
        arguments.tensors.iter().map(|argument| Ok(locate(argument)?.1)).collect::<Result<Vec<Stored>>>()?;
    let mut names = BTreeSet::new();
    for stored in &tensors {
        if !stored.shape.last().is_some_and(|k| k.is_multiple_of(16)) {
            refuse!("{stored} cannot be NVFP4: its last size, K, must be a multiple of 16");
        }
        if let Some(name) = SUFFIXES.iter().find_map(|suffix| names.replace(stored.name.clone() + suffix)) {
            refuse!("two tensors of the output would be named `{name}`");
        }
    }
    let output = Output::new(&arguments.out, &tensors)?;
    let sizes = tensors.iter().map(|stored| stored.bytes as u64);
    let total: u64 = sizes.clone().sum();
    // Every result, and one tensor both as stored and in f32.
    memory::require(0.3 * total as f64 + 3.0 * sizes.max().unwrap_or(0) as f64, "quantising these tensors")?;

    let (progress, mut done) = (Progress::new("quantising"), 0);
    let mut results = Vec::new();
    for stored in &tensors {
        progress.set(done, total);
        let floats = stored.floats()?;
        if !floats.iter().all(|value| value.is_finite()) {
            eprintln!("note: {stored} holds NaN or infinity; each block of 16 that does becomes NaN");
        }
        results.push(quantize(&floats, None)?);
        done += stored.bytes as u64;
    }
    output.write(tensors.iter().zip(&results).flat_map(|(stored, result)| entries(stored, result)).collect())
}

fn entries<'a>(stored: &Stored, result: &'a Quantized) -> [Entry<'a>; 3] {
    let (k, rows) = stored.shape.split_last().expect("scalars were refused");
    let [codes, scales, global] = SUFFIXES.map(|suffix| stored.name.clone() + suffix);
    [
        Entry { name: codes, dtype: Dtype::U8, shape: [rows, &[k / 2]].concat(), bytes: &result.codes },
        Entry {
            name: scales,
            dtype: Dtype::F8_E4M3,
            shape: [rows, &[k / 16]].concat(),
            bytes: &result.scales,
        },
        Entry {
            name: global,
            dtype: Dtype::F32,
            shape: Vec::new(),
            bytes: bytemuck::bytes_of(&result.global_scale),
        },
    ]
}
