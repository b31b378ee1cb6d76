//! The families of models, and the keys that each reads in its own way.

use serde_json::{Value, json};

use super::MOST_POSITIONS;
use crate::error::Result;
use crate::json::Object;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    Gemma3,
    GptOss,
}

/// The `model_type` whose text model is in `text_config`, beside a vision model.
pub(super) const MULTIMODAL: &str = "gemma3";

/// Each `model_type`, with its class in transformers.
const TYPES: [(&str, &str, Family); 8] = [
    ("llama", "LlamaForCausalLM", Family::Llama),
    ("mistral", "MistralForCausalLM", Family::Mistral),
    ("qwen2", "Qwen2ForCausalLM", Family::Qwen2),
    ("qwen3", "Qwen3ForCausalLM", Family::Qwen3),
    ("qwen3_moe", "Qwen3MoeForCausalLM", Family::Qwen3Moe),
    ("gemma3_text", "Gemma3ForCausalLM", Family::Gemma3),
    (MULTIMODAL, "Gemma3ForConditionalGeneration", Family::Gemma3),
    ("gpt_oss", "GptOssForCausalLM", Family::GptOss),
];

impl Family {
    pub(super) fn read(json: &Object) -> Result<Self> {
        let (classes, given) = (json.texts("architectures")?.unwrap_or_default(), json.text("model_type")?);
        let Some(&(_, class, family)) = TYPES.iter().find(|(name, ..)| Some(*name) == given) else {
            let class = classes.first().map_or(String::new(), |class| format!(" ({class})"));
            let known = TYPES.map(|(name, ..)| name).join(", ");
            return Err(
                json.fault("model_type", format!("this architecture{class} is not supported, only {known}"))
            );
        };
        if !classes.is_empty() && !classes.iter().any(|name| name.eq_ignore_ascii_case(class)) {
            return Err(
                json.fault("architectures", format!("for this `model_type`, only {class} is supported"))
            );
        }
        Ok(family)
    }

    /// What transformers takes for absent keys, where the families differ. Gemma's configs leave out even sizes.
    pub(super) fn defaults(self) -> Value {
        match self {
            Self::Llama => json!({"max_position_embeddings": 2048}),
            Self::Mistral => {
                json!({"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096})
            }
            Self::Qwen2 => {
                json!({"max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096})
            }
            Self::Qwen3 => json!({
                "max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096,
                "head_dim": 128,
            }),
            Self::Qwen3Moe => json!({
                "max_position_embeddings": 32_768, "num_key_value_heads": 4, "sliding_window": 4096,
                "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
            }),
            Self::Gemma3 => json!({
                "max_position_embeddings": 131_072, "num_key_value_heads": 4, "sliding_window": 4096,
                "head_dim": 256, "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216,
                "num_hidden_layers": 26, "num_attention_heads": 8, "query_pre_attn_scalar": 256,
                "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true,
                "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
            }),
            Self::GptOss => json!({
                "max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 128,
                "head_dim": 64, "num_experts": 128, "num_experts_per_tok": 4, "swiglu_limit": 7,
                "rms_norm_eps": 1e-5, "attention_bias": true, "rope_theta": 150_000,
                "rope_parameters": {
                    "rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": false,
                },
            }),
        }
    }

    /// The keys that this family reads, and that are refused in any other.
    pub(super) fn own_keys(self) -> &'static [&'static str] {
        match self {
            Self::Qwen3Moe | Self::GptOss => &["num_experts", "num_local_experts"],
            Self::Gemma3 => &["query_pre_attn_scalar"],
            Self::Llama | Self::Mistral | Self::Qwen2 | Self::Qwen3 => &[],
        }
    }

    /// Whether the Q, K and V projections have biases, and whether the output projection has.
    pub(super) fn attention_biases(self, json: &Object) -> Result<(bool, bool)> {
        match (self, json.flag("attention_bias")?.unwrap_or(false)) {
            (Self::Qwen2, _) => Ok((true, false)),
            (Self::Mistral, true) => Err(json.fault("attention_bias", "Mistral has no such biases")),
            (_, biased) => Ok((biased, biased)),
        }
    }

    pub(super) fn mlp_bias(self, json: &Object) -> Result<bool> {
        match (self, json.flag("mlp_bias")?.unwrap_or(false)) {
            (Self::GptOss, _) | (Self::Llama, true) => Ok(true),
            (_, true) => Err(json.fault("mlp_bias", format!("{self:?} has no such biases"))),
            (_, false) => Ok(false),
        }
    }

    /// The sliding window of each layer that has one.
    pub(super) fn windows(
        self,
        json: &Object,
        layers: usize,
        context_len: usize,
    ) -> Result<Vec<Option<usize>>> {
        let is_qwen = matches!(self, Self::Qwen2 | Self::Qwen3 | Self::Qwen3Moe);
        let is_unused = is_qwen && json.flag("use_sliding_window")? != Some(true);
        let window = if is_unused { None } else { json.size("sliding_window", MOST_POSITIONS)? };
        if self == Self::Llama && window.is_some_and(|window| window < context_len) {
            return Err(json.fault("sliding_window", "Llama has no sliding window"));
        }

        let Some(types) = json.texts("layer_types")? else {
            let first = json.typed("max_window_layers", "a whole number", Value::as_u64)?.unwrap_or(28);
            let period = json.size("sliding_window_pattern", MOST_POSITIONS)?.unwrap_or(6);
            let slides = |layer: usize| match self {
                Self::Qwen2 | Self::Qwen3 => layer as u64 >= first,
                Self::Gemma3 => !(layer + 1).is_multiple_of(period),
                Self::GptOss => layer.is_multiple_of(2),
                Self::Llama | Self::Mistral | Self::Qwen3Moe => true,
            };
            if window.is_none() && matches!(self, Self::Gemma3 | Self::GptOss) {
                return Err(json.fault("sliding_window", "some of this family's layers need one"));
            }
            return Ok((0..layers).map(|layer| window.filter(|_| slides(layer))).collect());
        };
        if types.len() != layers {
            return Err(json.fault("layer_types", format!("it must name {layers} layers")));
        }
        let window_of = |kind: &str| match kind {
            "full_attention" => Ok(None),
            "sliding_attention" if window.is_some() => Ok(window),
            "sliding_attention" => Err(json.fault("layer_types", "no `sliding_window` is in use")),
            other => Err(json.fault("layer_types", format!("{other} is not supported"))),
        };
        types.into_iter().map(window_of).collect()
    }
}
