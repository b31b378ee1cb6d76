//! Quantising a whole checkpoint, one matrix at a time. The result has a shard for each of the model's.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use ferrofuse::reference::fp8;
use ferrofuse_model::checkpoint::{FP8_BLOCK, transpose};
use ferrofuse_model::{Inventory, Source};
use safetensors::Dtype;
use serde_json::{Map, Value, json};

use super::folder::{Description, Folder, Shard, bytes};
use super::{Format, nvfp4};
use crate::failure::{Failure, Result, refuse};
use crate::files::Stored;
use crate::memory;
use crate::progress::Progress;
use crate::text::say;

/// The files besides the config and the weights that an engine may need.
const COPIED: [&str; 13] = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "LICENSE",
];

pub fn run(model: &Path, format: Format, search: bool, out: &Path) -> Result<()> {
    let folder = Folder::new(out)?;
    let (source, downloading) = (Source::open(model)?, Progress::new("downloading"));
    let Inventory { tensors, projections } =
        Inventory::new(&source, |done, total| downloading.set(done, total))?;
    let projections =
        projections.into_iter().map(|(name, transposed)| Projection { stored: &tensors[&name], transposed });
    let projections = choose(projections.collect(), format)?;

    for name in COPIED {
        source.file(name)?.map_or(Ok(()), |path| folder.copy(name, &path))?;
    }
    write_configs(&folder, &source, format, &ignored_modules(&tensors, &projections))?;

    let size = |stored: &Stored| stored.bytes as u64;
    let mut job = Job {
        format,
        search,
        global_scales: BTreeMap::new(),
        progress: Progress::new("quantising"),
        done: 0,
        total: tensors.values().map(size).sum(),
    };
    if format == Format::Nvfp4 {
        job.find_global_scales(&Vec::from_iter(projections.values().map(|it| it.stored)))?;
    }
    let (files, mut places, mut written) =
        (BTreeSet::from_iter(tensors.values().map(|it| &it.path)), Map::new(), 0);
    for (number, file) in (1..).zip(&files) {
        let name = match files.len() {
            1 => "model.safetensors".to_owned(),
            count => format!("model-{number:05}-of-{count:05}.safetensors"),
        };
        let own = Vec::from_iter(tensors.values().filter(|stored| stored.path == **file));
        let describe = |stored: &&Stored| match projections.get(&stored.name[..]) {
            Some(projection) => projection.outputs(format),
            None => vec![(stored.name.clone(), stored.dtype, stored.shape.clone())],
        };
        let outputs = Vec::from_iter(own.iter().flat_map(describe));
        places.extend(outputs.iter().map(|(tensor, ..)| (tensor.clone(), json!(name))));
        written += outputs.iter().map(bytes).sum::<usize>();
        let mut shard = folder.start_shard(&name, outputs)?;
        for stored in own {
            match projections.get(&stored.name[..]) {
                Some(projection) => job.quantize(projection, &mut shard)?,
                None => job.copy(stored, &mut shard)?,
            }
        }
        shard.finish()?;
    }
    if files.len() > 1 {
        let index = json!({"metadata": {"total_size": written}, "weight_map": places});
        folder.write_json("model.safetensors.index.json", &index)?;
    }
    folder.finish()?;
    let [before, after] = [job.total as f64, written as f64].map(memory::in_words);
    say!("quantised {} tensors; the weights took {before}, and take {after}", projections.len());
    Ok(())
}

/// The weights of a linear layer, or of all a layer's experts.
struct Projection<'a> {
    stored: &'a Stored,
    /// Whether each matrix is `[K, N]`.
    transposed: bool,
}

impl Projection<'_> {
    /// The rows and columns of a matrix, as it is stored.
    fn matrix(&self) -> [usize; 2] {
        *self.stored.shape.last_chunk().expect("it is a matrix")
    }

    fn k(&self) -> usize {
        self.matrix()[usize::from(!self.transposed)]
    }

    /// The codes, their scales, and NVFP4's global scale.
    fn outputs(&self, format: Format) -> Vec<Description> {
        let (Stored { name, shape, .. }, [rows, columns]) = (self.stored, self.matrix());
        let each = |matrix: [usize; 2]| [&shape[..shape.len() - 2], &matrix].concat();
        let along_k = |by| each(if self.transposed { [rows / by, columns] } else { [rows, columns / by] });
        // ModelOpt adds `_weight` to the name of stacked experts.
        let stem = if name.ends_with(".weight") { name.clone() } else { format!("{name}_weight") };
        match format {
            Format::Fp8 => vec![
                (name.clone(), Dtype::F8_E4M3, shape.clone()),
                (
                    format!("{name}_scale_inv"),
                    Dtype::F32,
                    each([rows, columns].map(|it| it.div_ceil(FP8_BLOCK))),
                ),
            ],
            Format::Nvfp4 => vec![
                (name.clone(), Dtype::U8, along_k(2)),
                (format!("{stem}_scale"), Dtype::F8_E4M3, along_k(nvfp4::GROUP)),
                (format!("{stem}_scale_2"), Dtype::F32, Vec::new()),
            ],
        }
    }
}

/// The projections that the format can hold, by name.
fn choose(all: Vec<Projection<'_>>, format: Format) -> Result<BTreeMap<&str, Projection<'_>>> {
    let fits = |it: &Projection<'_>| format == Format::Fp8 || it.k().is_multiple_of(nvfp4::GROUP);
    let (chosen, others): (Vec<_>, Vec<_>) = all.into_iter().partition(fits);
    match (others.first(), chosen.is_empty()) {
        (Some(other), true) => {
            refuse!("no projection can be NVFP4, whose K is a multiple of 16; one is {}", other.stored)
        }
        (Some(other), false) => say!(
            "note: {} tensors such as {} stay as they are, since their K is no multiple of 16",
            others.len(),
            other.stored
        ),
        (None, _) => {}
    }
    let is_ragged = |it: &&Projection<'_>| it.matrix().iter().any(|size| !size.is_multiple_of(FP8_BLOCK));
    if let Some(ragged) = chosen.iter().find(is_ragged).filter(|_| format == Format::Fp8) {
        say!(
            "note: {} is no whole number of blocks of 128 by 128, which other engines may need",
            ragged.stored
        );
    }
    // A matrix in f32, its transpose, and the result.
    let largest = chosen.iter().map(|it| it.matrix().iter().product::<usize>()).max().unwrap_or(0);
    memory::require(10.0 * largest as f64, "quantising the largest matrix")?;
    Ok(chosen.into_iter().map(|it| (&it.stored.name[..], it)).collect())
}

/// The linear layers that stay as they are. `lm_head` is one even where it has no tensor of its own.
fn ignored_modules<'a>(
    tensors: &'a BTreeMap<String, Stored>,
    projections: &BTreeMap<&str, Projection<'_>>,
) -> BTreeSet<&'a str> {
    let matrices = tensors.values().filter(|it| it.shape.len() >= 2 && !it.name.ends_with("bias"));
    let kept = matrices.map(|it| &it.name[..]).filter(|name| !projections.contains_key(name));
    let modules =
        kept.filter(|name| !name.contains("embed")).filter_map(|name| Some(name.rsplit_once('.')?.0));
    modules.chain(["lm_head"]).collect()
}

fn write_configs(folder: &Folder, source: &Source, format: Format, ignored: &BTreeSet<&str>) -> Result<()> {
    let text = source.file("config.json")?.map(fs::read_to_string).transpose()?.unwrap_or_default();
    let mut config: Map<String, Value> = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|why| Failure::Other(format!("config.json has changed meanwhile: {why}")))?;
    let quantization = match format {
        Format::Fp8 => json!({
            "quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic",
            "weight_block_size": [FP8_BLOCK, FP8_BLOCK], "modules_to_not_convert": ignored,
        }),
        Format::Nvfp4 => {
            // Plain `NVFP4` would promise a calibrated scale for each layer's activations.
            let (algorithm, producer) =
                ("W4A16_NVFP4", json!({"name": "ferrofuse", "version": env!("CARGO_PKG_VERSION")}));
            let older = json!({
                "quant_algo": algorithm, "kv_cache_quant_algo": null, "group_size": nvfp4::GROUP,
                "exclude_modules": ignored,
            });
            folder
                .write_json("hf_quant_config.json", &json!({"producer": producer, "quantization": older}))?;
            let weights =
                json!({"type": "float", "num_bits": 4, "group_size": nvfp4::GROUP, "dynamic": false});
            json!({
                "quant_method": "modelopt", "quant_algo": algorithm, "producer": producer, "ignore": ignored,
                "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
            })
        }
    };
    config.insert("quantization_config".to_owned(), quantization);
    folder.write_json("config.json", &config.into())
}

struct Job {
    format: Format,
    search: bool,
    global_scales: BTreeMap<String, f32>,
    progress: Progress,
    /// Bytes of the model.
    done: u64,
    total: u64,
}

impl Job {
    /// Q, K and V share a global scale, and so do a gate and its up projection.
    fn find_global_scales(&mut self, tensors: &[&Stored]) -> Result<()> {
        let (progress, sets) = (Progress::new("reading"), nvfp4::fused_sets(tensors));
        for (done, set) in (0..).zip(&sets) {
            progress.set(done, sets.len() as u64);
            let scale = nvfp4::global_scale(set.iter().map(|&index| tensors[index]))?;
            self.global_scales.extend(set.iter().map(|&index| (tensors[index].name.clone(), scale)));
        }
        Ok(())
    }

    fn copy(&mut self, stored: &Stored, shard: &mut Shard<'_>) -> Result<()> {
        const PIECE: usize = 16 << 20;
        for first in (0..stored.bytes).step_by(PIECE) {
            let piece = stored.read_bytes(first..stored.bytes.min(first + PIECE))?;
            shard.append(&stored.name, &piece)?;
            self.advance(piece.len());
        }
        Ok(())
    }

    fn quantize(&mut self, projection: &Projection<'_>, shard: &mut Shard<'_>) -> Result<()> {
        let (&Projection { stored, transposed }, outputs) = (projection, projection.outputs(self.format));
        let ([rows, columns], global_scale) =
            (projection.matrix(), self.global_scales.get(&stored.name).copied());
        for first in (0..stored.shape.iter().product()).step_by(rows * columns) {
            let mut x = stored.floats_in(first..first + rows * columns)?;
            if !x.iter().all(|value| value.is_finite()) {
                refuse!("{stored} holds NaN or infinity");
            }
            let results = match self.format {
                // The blocks are square, so it does not matter which way K runs.
                Format::Fp8 => {
                    let result = fp8::quantize(&x, [rows, columns], [FP8_BLOCK; 2])?;
                    [result.codes, bytemuck::cast_slice(&result.scales).to_vec()]
                }
                Format::Nvfp4 => {
                    if transposed {
                        x = transpose(&x, [rows, columns]);
                    }
                    let result = nvfp4::quantize(&x, global_scale, self.search)?;
                    let as_stored = |it: Vec<u8>| {
                        if transposed { transpose(&it, [columns, it.len() / columns]) } else { it }
                    };
                    [result.codes, result.scales].map(as_stored)
                }
            };
            outputs.iter().zip(results).try_for_each(|((name, ..), bytes)| shard.append(name, &bytes))?;
            self.advance(rows * columns * stored.dtype.bitsize() / 8);
        }
        global_scale.map_or(Ok(()), |scale| shard.append(&outputs[2].0, &scale.to_le_bytes()))
    }

    fn advance(&mut self, bytes: usize) {
        self.done += bytes as u64;
        self.progress.set(self.done, self.total);
    }
}
