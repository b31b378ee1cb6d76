//! Quantising single tensors to NVFP4.

use std::collections::BTreeSet;

use clap::ValueEnum;
use ferrofuse::reference::nvfp4::Quantized;
use safetensors::Dtype;

use super::{Arguments, nvfp4};
use crate::failure::{Result, refuse};
use crate::files::{Entry, Found, Output, Role, Stored, locate};
use crate::memory;
use crate::progress::Progress;
use crate::text::say;

/// Added to a tensor's name for its codes, its block scales and its global scale.
const SUFFIXES: [&str; 3] = ["", "_scale", "_scale_2"];

#[derive(Clone, Copy, ValueEnum)]
pub enum Sharing {
    /// Each layer's gate and up, and its Q, K and V, as their names show
    Fused,
    /// All the tensors
    All,
}

/// The sets that hold several of a fused layer's projections.
fn fused_sets(tensors: &[&Stored]) -> Vec<Vec<usize>> {
    nvfp4::fused_sets(tensors).into_iter().filter(|set| set.len() > 1).collect()
}

/// Each tensor's global scale, where it is shared. The others' follow from their own elements.
fn shared_scales(tensors: &[&Stored], sharing: Option<Sharing>) -> Result<Vec<Option<f32>>> {
    let sets = match sharing {
        None => Vec::new(),
        Some(Sharing::Fused) => fused_sets(tensors),
        Some(Sharing::All) => vec![Vec::from_iter(0..tensors.len())],
    };
    if sharing.is_some() && sets.is_empty() {
        refuse!("no two names show a gate and its up, or a Q, K and V; --share-scale=all goes by no names");
    }
    let mut scales = vec![None; tensors.len()];
    for set in sets {
        let scale = nvfp4::global_scale(set.iter().map(|&index| tensors[index]))?;
        set.into_iter().for_each(|index| scales[index] = Some(scale));
    }
    Ok(scales)
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let found = arguments.inputs.iter().map(|argument| locate(argument)).collect::<Result<Vec<Found>>>()?;
    let tensors = Vec::from_iter(found.iter().map(|found| &found.stored));
    let mut names = BTreeSet::new();
    for stored in &tensors {
        if !stored.shape.last().is_some_and(|k| k.is_multiple_of(16)) {
            refuse!("{stored} cannot be NVFP4: its last size, K, must be a multiple of 16");
        }
        if !matches!(stored.dtype, Dtype::F16 | Dtype::BF16 | Dtype::F32 | Dtype::F64) {
            refuse!("{stored} must be F16, BF16 or F32");
        }
        if let Some(name) = SUFFIXES.iter().find_map(|suffix| names.replace(stored.name.clone() + suffix)) {
            refuse!("two tensors of the output would be named `{name}`");
        }
    }
    let output = Output::new(&arguments.out, found.iter().map(|found| &*found.checkpoint))?;
    // The output holds no companions of its inputs, so one that matters would be lost.
    arguments
        .ignored
        .judge_companions(found.iter().map(|it| (it, Role::Weights)), &Vec::from_iter(&found))?;
    let sizes = tensors.iter().map(|stored| stored.bytes as u64);
    let total: u64 = sizes.clone().sum();
    // Every result, and one tensor both as stored and in f32.
    memory::require(0.3 * total as f64 + 3.0 * sizes.max().unwrap_or(0) as f64, "quantising these tensors")?;

    let scales = shared_scales(&tensors, arguments.share_scale)?;
    let (progress, mut done) = (Progress::new("quantising"), 0);
    let mut results = Vec::new();
    for (stored, scale) in tensors.iter().zip(scales) {
        progress.set(done, total);
        let floats = stored.floats()?;
        if !floats.iter().all(|value| value.is_finite()) {
            say!("note: {stored} holds NaN or infinity; each group of 16 that does becomes NaN");
        }
        results.push(nvfp4::quantize(&floats, scale, arguments.search)?);
        done += stored.bytes as u64;
    }
    let differs =
        |set: &Vec<usize>| set.iter().any(|&it| results[it].global_scale != results[set[0]].global_scale);
    if let Some(set) = fused_sets(&tensors).into_iter().find(differs) {
        let names =
            Vec::from_iter(set.iter().map(|&index| format!("`{}`", tensors[index].name))).join(" and ");
        say!(
            "note: {names} have different global scales, and vLLM keeps only one of them; see --share-scale"
        );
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
