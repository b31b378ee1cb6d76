//! A checkpoint's tensors under the layout's names, each with its format, and checked against the config.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::discriminant;

use ferrofuse::DType;
use safetensors::Dtype;

use super::layout::{EMBEDDING, LM_HEAD, Layout, Stack};
use super::names::{Role, check_names, is_transposed, may_be_a_spare_bias, refuse_unused, role};
use crate::checkpoint::{Stored, Weight, WeightFormat};
use crate::config::{Config, Family, Format};
use crate::error::{Result, refuse};

pub(super) struct Catalogue {
    /// The config, with what only the tensors show: whether the embeddings are tied, and how the experts are stored.
    pub config: Config,
    entries: BTreeMap<String, Entry>,
    /// Each with its layer, and whether it is for K and for V.
    cache_scales: Vec<(Stored, usize, [bool; 2])>,
}

#[derive(Clone)]
pub(super) struct Entry {
    /// Its shapes are `[.., N, K]`, however it is stored.
    pub weight: Weight,
    /// Whether the file holds each matrix of its tensors by columns.
    pub transposed: bool,
    /// NVFP4's global scale, as a factor: one, or one for each matrix.
    pub global_scales: Vec<f32>,
}

impl Catalogue {
    /// Reads no large tensor, except to compare two embeddings that the config says are tied.
    pub fn new(config: &Config, tensors: &BTreeMap<String, Stored>) -> Result<(Self, Layout)> {
        let mut config = config.clone();
        check_names(&mut config, &Vec::from_iter(tensors.keys().cloned()))?;
        let (mut entries, mut companions, mut cache_scales) = (BTreeMap::new(), BTreeSet::new(), Vec::new());
        for (name, stored) in tensors {
            match role(&config, name) {
                Role::Values(known_as) => {
                    drop(entries.insert(known_as, Entry::new(&config, stored, tensors)?))
                }
                Role::Companion => drop(companions.insert(&name[..])),
                Role::CacheScale(layer, is_for) => cache_scales.push((stored.clone(), layer, is_for)),
                Role::Unused => {}
            }
        }
        for stored in entries.values().flat_map(|entry| entry.weight.tensors()) {
            companions.remove(&stored.name[..]);
        }
        refuse_unused(&Vec::from_iter(companions))?;
        if config.tie_word_embeddings {
            config.tie_word_embeddings = tie(&mut entries)?;
        }
        let catalogue = Self { config, entries, cache_scales };
        let layout = Layout::new(&catalogue.config, Some(&catalogue));
        catalogue.check(&layout)?;
        Ok((catalogue, layout))
    }

    fn check(&self, layout: &Layout) -> Result<()> {
        let mut spare = BTreeSet::from_iter(self.entries.keys().map(String::as_str));
        for (name, shape) in layout.members() {
            spare.remove(name);
            self.entry(name).check(shape, &self.config)?;
        }
        for name in spare.into_iter().filter(|name| may_be_a_spare_bias(&self.config, name)) {
            if self.entry(name).weight.values.floats()?.iter().any(|&value| value != 0.0) {
                refuse_unused(&[name])?;
            }
        }
        if let Some((name, _)) = layout.named.iter().find(|(name, _)| self.format(name).is_some()) {
            let Weight { values, format, .. } = &self.entry(name).weight;
            refuse!("the tensor {values} is {format}; only the weights of linear layers may be quantised");
        }
        let stacks = layout.quantized.iter().map(|stack| Vec::from_iter(stack.names()));
        for names in stacks.chain(layout.pairs.iter().map(|[gate, up]| vec![&gate[..], up])) {
            let first = self.entry(names[0]);
            if let Some(other) = names.iter().map(|name| self.entry(name)).find(|other| !first.is_like(other))
            {
                let (first, other) = (&first.weight.values, &other.weight.values);
                refuse!("{first} and {other} are quantised in different ways, and one GEMM must read both");
            }
        }
        Ok(())
    }

    /// The tensor that the layout knows by this name.
    pub fn entry(&self, name: &str) -> &Entry {
        &self.entries[name]
    }

    pub fn format(&self, name: &str) -> Option<Format> {
        self.entries.get(name)?.format()
    }

    pub fn can_be_one_matrix(&self, stack: &Stack) -> bool {
        let entries = Vec::from_iter(stack.names().map(|name| self.entry(name)));
        entries.iter().all(|it| it.is_like(entries[0]) && it.global_scales == entries[0].global_scales)
    }

    /// f16 if all unquantised matrices are, unless MXFP4's scales or Gemma's activations need bf16's range.
    pub fn dtype(&self) -> DType {
        let suits_f16 = |entry: &Entry| match entry.format() {
            None => entry.weight.shape.len() < 2 || entry.weight.values.dtype == Dtype::F16,
            Some(format) => format != Format::Mxfp4,
        };
        let is_f16 = self.config.family != Family::Gemma3 && self.entries.values().all(suits_f16);
        if is_f16 { DType::F16 } else { DType::Bf16 }
    }

    /// The scales of an FP8 cache, `[layers, 2, kv_heads]`. Those that the checkpoint lacks are 1.
    pub fn cache_scales(&self) -> Result<Vec<f32>> {
        let Config { layers, kv_heads, quantization, fp8_cache, .. } = &self.config;
        let mut all = vec![1.0; layers.len() * 2 * kv_heads];
        let applies = *fp8_cache && quantization.as_ref().is_some_and(|it| !it.has_other_cache);
        for (stored, layer, is_for) in self.cache_scales.iter().filter(|_| applies) {
            let scales = stored.floats()?;
            if ![1, *kv_heads].contains(&scales.len()) || !scales.iter().all(|it| it.is_normal() && *it > 0.0)
            {
                refuse!("the cache's scale {stored} must be one positive number, or one for each KV head");
            }
            for side in (0..2).filter(|&side| is_for[side]) {
                let heads = all[(2 * layer + side) * kv_heads..][..*kv_heads].iter_mut();
                heads.zip(scales.iter().cycle()).for_each(|(head, scale)| *head = *scale);
            }
        }
        Ok(all)
    }
}

impl Entry {
    fn new(config: &Config, values: &Stored, tensors: &BTreeMap<String, Stored>) -> Result<Self> {
        let transposed = is_transposed(config, &values.name);
        let by_rows = |stored: &Stored| {
            let mut stored = stored.clone();
            if transposed && stored.shape.len() == 3 {
                stored.shape.swap(1, 2);
            }
            stored
        };
        // ModelOpt names the scales of stacked experts `NAME_weight_scale`.
        let alias = |name: &str| Some(format!("{}_weight{}", values.name, name.strip_prefix(&values.name)?));
        let find = |name: &str| Ok(tensors.get(name).or_else(|| tensors.get(&alias(name)?)).map(by_rows));
        let values = by_rows(values);
        let weight = match config.quantization {
            Some(_) => Weight::recognise(values, find)?,
            None => Weight {
                shape: values.shape.clone(),
                values,
                format: WeightFormat::Dense,
                checked: Vec::new(),
            },
        };
        let mut global_scales = vec![1.0];
        if let WeightFormat::Nvfp4 { global: Some(global), .. } = &weight.format {
            global_scales = global.stored.floats()?;
            if global.divides {
                global_scales.iter_mut().for_each(|scale| *scale = scale.recip());
            }
            if !global_scales.iter().all(|scale| scale.is_finite()) {
                refuse!("the global scale {} holds a number that nothing can be scaled by", global.stored);
            }
        }
        Ok(Self { weight, transposed, global_scales })
    }

    fn format(&self) -> Option<Format> {
        match self.weight.format {
            WeightFormat::Dense => None,
            WeightFormat::Fp8 { scaling, .. } => Some(Format::Fp8(scaling)),
            WeightFormat::Nvfp4 { .. } => Some(Format::Nvfp4),
            WeightFormat::Mxfp4 { .. } => Some(Format::Mxfp4),
            WeightFormat::Int4 { packing, .. } => Some(Format::Int4(packing)),
        }
    }

    /// Whether both have one format, with the same kinds of scales.
    fn is_like(&self, other: &Self) -> bool {
        let groups = |entry: &Self| match &entry.weight.format {
            WeightFormat::Int4 { group, zeros, .. } => Some((*group, zeros.is_some())),
            _ => None,
        };
        self.format() == other.format() && groups(self) == groups(other)
    }

    fn check(&self, shape: &[usize], config: &Config) -> Result<()> {
        let Weight { values, format, .. } = &self.weight;
        if self.weight.shape != shape {
            let order = if self.transposed { ", with each matrix transposed" } else { "" };
            refuse!("the tensor {values} has the wrong shape; the config calls for {shape:?}{order}");
        }
        let Some(found) = self.format() else {
            if !matches!(values.dtype, Dtype::F16 | Dtype::BF16 | Dtype::F32) {
                refuse!(
                    "the tensor {values} must be BF16, F16 or F32, or be in a format that the config names"
                );
            }
            return Ok(());
        };
        // A small matrix's scales can look like those of another kind of FP8, which then means the same.
        let is_named = |named: &Format| match named {
            Format::Fp8(_) => discriminant(named) == discriminant(&found),
            _ => *named == found,
        };
        if !config.quantization.iter().flat_map(|it| &it.formats).any(is_named) {
            refuse!(
                "the tensor {values} is {format}, which the config's `quantization_config` does not name"
            );
        }
        let stem = values.name.trim_end_matches("_packed");
        match format {
            WeightFormat::Nvfp4 { global: None, .. } => {
                refuse!(
                    "the tensor {values} is missing its global scale, `{stem}_scale_2` or `{stem}_global_scale`"
                )
            }
            WeightFormat::Int4 { zeros: None, .. }
                if config.quantization.iter().any(|it| it.needs_zero_points) =>
            {
                refuse!(
                    "the tensor {values} is missing `{stem}_zero_point`, and its config says `symmetric: false`"
                )
            }
            _ => Ok(()),
        }
    }
}

/// Ties the embeddings, unless the checkpoint holds two that differ: then both are used, as in transformers.
fn tie(entries: &mut BTreeMap<String, Entry>) -> Result<bool> {
    match (entries.get(EMBEDDING), entries.get(LM_HEAD)) {
        (Some(embedding), Some(head)) => are_equal(&embedding.weight.values, &head.weight.values),
        (None, Some(head)) => {
            entries.insert(EMBEDDING.to_owned(), head.clone());
            Ok(true)
        }
        (_, None) => Ok(true),
    }
}

fn are_equal(one: &Stored, other: &Stored) -> Result<bool> {
    const PIECE: usize = 4 << 20;
    if (one.dtype, &one.shape) != (other.dtype, &other.shape) {
        return Ok(false);
    }
    for first in (0..one.bytes).step_by(PIECE) {
        let piece = first..one.bytes.min(first + PIECE);
        if one.read_bytes(piece.clone())? != other.read_bytes(piece)? {
            return Ok(false);
        }
    }
    Ok(true)
}
