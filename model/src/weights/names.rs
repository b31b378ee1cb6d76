//! What each tensor of a checkpoint is for, as far as its name shows. An index gives the names before any download.

use std::collections::BTreeSet;

use super::layout::{EMBEDDING, LM_HEAD, Layout};
use crate::checkpoint::Int4Packing;
use crate::config::{Config, Family, Format};
use crate::error::{Result, refuse};

pub(super) enum Role {
    /// The values of the tensor that the layout knows by this name.
    Values(String),
    /// Scales, zero points or the like, which some quantised weight must claim.
    Companion,
    /// A scale of an FP8 cache, with the layer's number, and whether it is for K and for V.
    CacheScale(usize, [bool; 2]),
    /// It takes no part in what the decoder computes.
    Unused,
}

const COMPANIONS: [&str; 9] = [
    "_scale",
    "_scale_inv",
    "_scale_2",
    "_scales",
    ".scales",
    ".qzeros",
    "g_idx",
    "_zero_point",
    ".weight_shape",
];

/// These serve to quantise activations, which stay in 16 bits here.
const FOR_ACTIVATIONS: [&str; 10] = [
    "activation_scale",
    "input_scale",
    "input_scale_ub",
    "input_global_scale",
    "input_zero_point",
    "output_scale",
    ".q_scale",
    ".prob_scale",
    ".k_zero_point",
    ".v_zero_point",
];

/// How a multimodal checkpoint's names begin, in the older and the newer form, and how the text model's own do.
const TEXT_MODEL: [(&str, &str); 2] = [("language_model.", ""), ("model.language_model.", "model.")];
const VISION_MODEL: [&str; 2] = ["vision_tower.", "multi_modal_projector."];

pub(super) fn role(config: &Config, name: &str) -> Role {
    let mut name = name.to_owned();
    if config.multimodal {
        if VISION_MODEL.iter().any(|start| name.trim_start_matches("model.").starts_with(start)) {
            return Role::Unused;
        }
        if let Some((start, own)) = TEXT_MODEL.iter().find(|(start, _)| name.starts_with(start)) {
            name.replace_range(..start.len(), own);
        }
    }
    // Old checkpoints hold RoPE's frequencies, which follow from the config.
    if name.ends_with(".rotary_emb.inv_freq") {
        return Role::Unused;
    }
    if config.quantization.is_none() {
        return Role::Values(name);
    }
    if let Some(role) = cache_scale(&name).filter(|(layer, _)| *layer < config.layers.len()) {
        return Role::CacheScale(role.0, role.1);
    }
    if FOR_ACTIVATIONS.iter().any(|end| name.ends_with(end)) {
        return Role::Unused;
    }
    if COMPANIONS.iter().any(|end| name.ends_with(end)) {
        return Role::Companion;
    }
    let packed = [(".weight_packed", ".weight"), (".qweight", ".weight"), ("_blocks", "")];
    let unpacked = packed.iter().find_map(|(end, plain)| Some(format!("{}{plain}", name.strip_suffix(end)?)));
    Role::Values(unpacked.unwrap_or(name))
}

fn cache_scale(name: &str) -> Option<(usize, [bool; 2])> {
    let (layer, rest) = name.strip_prefix("model.layers.")?.split_once(".self_attn.")?;
    let is_for = match rest.rsplit_once('.').unwrap_or(("", rest)) {
        (_, "k_scale") | ("k_proj", "output_scale") => [true, false],
        (_, "v_scale") | ("v_proj", "output_scale") => [false, true],
        (_, "kv_scale") => [true, true],
        _ => return None,
    };
    Some((layer.parse().ok()?, is_for))
}

/// gpt-oss stores its experts and their scales as `[experts, K, N]`, except in MXFP4.
pub(super) fn is_transposed(config: &Config, name: &str) -> bool {
    let is_by_rows = ["_bias", "_blocks", "_scales"].iter().any(|end| name.ends_with(end));
    config.family == Family::GptOss && name.contains(".experts.") && !is_by_rows
}

/// AutoGPTQ gives every quantised module a bias, of zeros if it had none.
pub(super) fn may_be_a_spare_bias(config: &Config, name: &str) -> bool {
    config.main_format() == Some(Format::Int4(Int4Packing::Gptq)) && name.ends_with(".bias")
}

/// Refuses a checkpoint that lacks a tensor, or holds one that the decoder would ignore. It notes in `config` how the
/// experts are stored.
pub(crate) fn check_names(config: &mut Config, names: &[String]) -> Result<()> {
    let (mut held, mut twice) = (BTreeSet::new(), Vec::new());
    for name in names {
        if let Role::Values(known_as) = role(config, name)
            && !held.insert(known_as)
        {
            twice.push(&name[..]);
        }
    }
    // Tied embeddings may be stored under either name, or under both.
    if config.tie_word_embeddings && held.remove(LM_HEAD) {
        held.insert(EMBEDDING.to_owned());
    }
    if let Some(mixture) = &mut config.mixture {
        mixture.stacked |= held.iter().any(|name| name.ends_with(".experts.gate_up_proj"));
    }

    let layout = Layout::new(config, None);
    let missing = Vec::from_iter(layout.members().map(|(name, _)| name).filter(|name| !held.remove(*name)));
    let unused = held.iter().map(String::as_str).filter(|name| !may_be_a_spare_bias(config, name));
    let unused = Vec::from_iter(unused.chain(twice));
    match (some_of(&missing), some_of(&unused)) {
        (None, _) => refuse_unused(&unused),
        (Some(missing), None) => refuse!("the checkpoint is missing {missing}"),
        (Some(missing), Some(unused)) => {
            refuse!("the checkpoint is missing {missing}; it holds {unused} instead")
        }
    }
}

pub(super) fn refuse_unused(names: &[&str]) -> Result<()> {
    if let Some(unused) = some_of(names) {
        refuse!(
            "the checkpoint holds {unused}, which its config does not call for and which would be ignored"
        );
    }
    Ok(())
}

fn some_of(names: &[&str]) -> Option<String> {
    match names {
        [] => None,
        [name] => Some(format!("the tensor `{name}`")),
        [first, second] => Some(format!("the tensors `{first}` and `{second}`")),
        [first, second, rest @ ..] => {
            Some(format!("the tensors `{first}`, `{second}` and {} more", rest.len()))
        }
    }
}
