//! The families of models, and the keys that each reads in its own way.

use super::MOST_POSITIONS;
use crate::error::Result;
use crate::json::Object;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
}

impl Family {
    pub fn read(json: &Object) -> Result<Self> {
        let classes = json.texts("architectures")?.unwrap_or_default();
        let family = match json.text("model_type")? {
            Some("llama") => Self::Llama,
            Some("mistral") => Self::Mistral,
            Some("qwen2") => Self::Qwen2,
            Some("qwen3") => Self::Qwen3,
            _ => {
                let class = classes.first().map_or(String::new(), |class| format!(" ({class})"));
                let rule = format!(
                    "this architecture{class} is not supported, only llama, mistral, qwen2 and qwen3"
                );
                return Err(json.fault("model_type", rule));
            }
        };
        let class = format!("{family:?}ForCausalLM");
        if !classes.is_empty() && !classes.iter().any(|name| name.eq_ignore_ascii_case(&class)) {
            return Err(
                json.fault("architectures", format!("for this `model_type`, only {class} is supported"))
            );
        }
        Ok(family)
    }

    pub fn default_kv_heads(self) -> Option<usize> {
        match self {
            Self::Llama => None,
            Self::Mistral => Some(8),
            Self::Qwen2 | Self::Qwen3 => Some(32),
        }
    }

    pub fn default_head_dim(self) -> Option<usize> {
        (self == Self::Qwen3).then_some(128)
    }

    pub fn default_positions(self) -> usize {
        match self {
            Self::Llama => 2048,
            Self::Mistral => 131_072,
            Self::Qwen2 | Self::Qwen3 => 32_768,
        }
    }

    /// Whether the Q, K and V projections have biases, and whether the output projection has.
    pub fn attention_biases(self, json: &Object) -> Result<(bool, bool)> {
        match (self, json.flag("attention_bias")?.unwrap_or(false)) {
            (Self::Qwen2, _) => Ok((true, false)),
            (Self::Mistral, true) => Err(json.fault("attention_bias", "Mistral has no such biases")),
            (_, biased) => Ok((biased, biased)),
        }
    }

    pub fn mlp_bias(self, json: &Object) -> Result<bool> {
        match json.flag("mlp_bias")?.unwrap_or(false) {
            true if self != Self::Llama => {
                Err(json.fault("mlp_bias", format!("{self:?} has no such biases")))
            }
            biased => Ok(biased),
        }
    }

    /// The sliding window of each layer. One that spans the whole context is no window.
    pub fn windows(self, json: &Object, layers: usize, context_len: usize) -> Result<Vec<Option<usize>>> {
        let is_qwen = matches!(self, Self::Qwen2 | Self::Qwen3);
        let window = if is_qwen && json.flag("use_sliding_window")? != Some(true) {
            None
        } else if self != Self::Llama && !json.has("sliding_window") {
            Some(4096)
        } else {
            json.size("sliding_window", MOST_POSITIONS)?
        };
        let binding = window.filter(|&window| window < context_len);
        if self == Self::Llama && binding.is_some() {
            return Err(json.fault("sliding_window", "Llama has no sliding window"));
        }

        let Some(types) = json.texts("layer_types")? else {
            let first = json.typed("max_window_layers", "a whole number", |value| value.as_u64())?;
            let first = if is_qwen { first.unwrap_or(28) as usize } else { 0 };
            return Ok((0..layers).map(|layer| binding.filter(|_| layer >= first)).collect());
        };
        if types.len() != layers {
            return Err(json.fault("layer_types", format!("it must name {layers} layers")));
        }
        let window_of = |kind: &str| match kind {
            "full_attention" => Ok(None),
            "sliding_attention" if window.is_some() => Ok(binding),
            "sliding_attention" => Err(json.fault("layer_types", "no `sliding_window` is in use")),
            other => Err(json.fault("layer_types", format!("{other} is not supported"))),
        };
        types.into_iter().map(window_of).collect()
    }
}
