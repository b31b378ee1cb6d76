//! Keys that change the mathematics in ways that the decoder does not follow.

use serde_json::Value;

use crate::error::Result;
use crate::json::Object;

/// The value at which a key changes nothing. `null` never does.
#[derive(Clone, Copy)]
enum Neutral {
    /// `false`, 0, or an empty list or object.
    Off,
    /// `true` or 1.
    One,
}
use Neutral::{Off, One};

/// Forks of these families keep their `model_type` and add such keys, which transformers ignores in silence.
const FEATURES: &[(&str, Neutral, &[&str])] = &[
    ("MLX's quantised checkpoints", Off, &["quantization"]),
    ("experts in this family", Off, &["num_experts", "num_local_experts", "n_routed_experts"]),
    ("capped logits", Off, &["attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"]),
    ("other attention scales", Off, &["query_pre_attn_scalar", "attention_multiplier"]),
    ("scaled embeddings", One, &["embedding_multiplier", "scale_emb"]),
    ("scaled residuals", One, &["residual_multiplier"]),
    ("scaled residuals", Off, &["scale_depth"]),
    ("scaled logits", One, &["logit_scale", "logits_scaling"]),
    ("partial rotary embeddings", One, &["partial_rotary_factor", "rotary_pct"]),
    (
        "other position embeddings",
        Off,
        &["alibi", "no_rope_layers", "rope_interleaved", "rope_traditional", "use_mrope"],
    ),
    ("attention in chunks", Off, &["attention_chunk_size", "dual_chunk_attention_config"]),
    ("models that are not causal", One, &["is_causal"]),
    ("models that are not causal", Off, &["use_bidirectional_attention"]),
    ("encoders and cross-attention", Off, &["is_encoder_decoder", "add_cross_attention"]),
    ("layers that differ in size", Off, &["per_layer_config", "pruned_heads"]),
];

/// Refuses all such keys but those that the model's family reads.
pub(super) fn refuse_any(json: &Object, own_keys: &[&str]) -> Result<()> {
    for &(feature, neutral, keys) in FEATURES {
        let is_set = |key: &&&str| json.get(key).is_some_and(|value| !neutral.is(value));
        if let Some(key) = keys.iter().filter(|key| !own_keys.contains(key)).find(is_set) {
            return Err(json.fault(key, format!("{feature} are not supported")));
        }
    }
    // The weights' own type decides the arithmetic. This only refuses early what their headers would refuse.
    for key in ["dtype", "torch_dtype"] {
        if !matches!(json.text(key)?, None | Some("auto" | "bfloat16" | "float16" | "float32")) {
            return Err(json.fault(key, "only bfloat16, float16 and float32 are supported"));
        }
    }
    Ok(())
}

pub(super) fn is_off(value: &Value) -> bool {
    Off.is(value)
}

impl Neutral {
    fn is(self, value: &Value) -> bool {
        match (self, value) {
            (Off, Value::Array(items)) => items.is_empty(),
            (Off, Value::Object(entries)) => entries.is_empty(),
            (Off, value) => *value == false || value.as_f64() == Some(0.0),
            (One, value) => *value == true || value.as_f64() == Some(1.0),
        }
    }
}
