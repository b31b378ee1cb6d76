//! `ferrofuse quantize`. It runs on the CPU, whose quantiser gives the same bits as the GPU's.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::PathBuf;

use clap::ValueEnum;
use ferrofuse::reference::nvfp4::{Quantized, quantize};
use safetensors::Dtype;

use crate::failure::{Result, refuse};
use crate::files::{Entry, Found, Ignored, Output, Role, Stored, locate};
use crate::memory;
use crate::progress::Progress;
use crate::text::say;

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
    /// Give one global scale to tensors that servers multiply as one, as ModelOpt does
    #[arg(long, value_name = "WHICH", num_args = 0..=1, require_equals = true, default_missing_value = "fused")]
    share_scale: Option<Sharing>,
    #[command(flatten)]
    ignored: Ignored,
}

#[derive(Clone, Copy, ValueEnum)]
enum Sharing {
    /// Each layer's gate and up, and its Q, K and V, as their names show
    Fused,
    /// All the tensors
    All,
}

/// What checkpoints call the projections that vLLM fuses, keeping one global scale for each set.
const FUSED: [&[&str]; 5] =
    [&["gate", "up"], &["w1", "w3"], &["b1", "b2"], &["q", "k", "v"], &["wq", "wk", "wv"]];

/// The sets of tensors whose names differ only in which of a fused layer's projections they are.
fn fused_sets(tensors: &[&Stored]) -> Vec<Vec<usize>> {
    let mut sets: BTreeMap<Vec<&str>, Vec<usize>> = BTreeMap::new();
    for (index, stored) in tensors.iter().enumerate() {
        let first_of_set = |word| FUSED.iter().find(|set| set.contains(&word)).map_or(word, |set| set[0]);
        sets.entry(stored.name.split(['.', '_']).map(first_of_set).collect()).or_default().push(index);
    }
    sets.into_values().filter(|set| set.len() > 1).collect()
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
        // The scale follows from the largest magnitude alone, so one scale group that holds it stands for the set.
        let mut largest = [0.0f32; 16];
        for &index in &set {
            let finite = tensors[index].floats()?.into_iter().filter(|value| value.is_finite());
            largest[0] = finite.map(f32::abs).fold(largest[0], f32::max);
        }
        let scale = quantize(&largest[..], None)?.global_scale;
        set.into_iter().for_each(|index| scales[index] = Some(scale));
    }
    Ok(scales)
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let found = arguments.tensors.iter().map(|argument| locate(argument)).collect::<Result<Vec<Found>>>()?;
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
        results.push(quantize(&floats, scale)?);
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
