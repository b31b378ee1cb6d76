//! The keys of a mixture of experts.

use ferrofuse::RouterScores;
use serde_json::Value;

use super::{Family, MOST_LAYERS, width};
use crate::error::Result;
use crate::json::Object;

// The limits of the router's kernel.
const MOST_EXPERTS: usize = 1024;
const MOST_CHOSEN: usize = 32;

#[derive(Clone, Debug)]
pub(crate) struct Mixture {
    pub experts: usize,
    /// How many experts each token meets.
    pub top_k: usize,
    pub scores: RouterScores,
    pub intermediate_size: usize,
    /// Clamps the gate and the up projection.
    pub limit: Option<f32>,
    /// Whether one tensor of the checkpoint holds the gate and up of all experts, and one their down projections.
    pub stacked: bool,
    /// Every `step`th layer has experts, unless it is one of `dense_layers`.
    step: usize,
    dense_layers: Vec<u64>,
}

impl Mixture {
    pub(super) fn read(json: &Object, family: Family) -> Result<Option<Self>> {
        if !matches!(family, Family::Qwen3Moe | Family::GptOss) {
            return Ok(None);
        }
        let key = if json.get("num_local_experts").is_some() { "num_local_experts" } else { "num_experts" };
        let size = |key, limit| json.required(key, |json, key| json.size(key, limit));
        let experts = size(key, MOST_EXPERTS)?;
        let top_k = size("num_experts_per_tok", experts.min(MOST_CHOSEN))?;
        if family == Family::GptOss {
            return Ok(Some(Self {
                experts,
                top_k,
                scores: RouterScores::RenormalizedSoftmax,
                intermediate_size: width(json, "intermediate_size")?,
                limit: Some(json.required("swiglu_limit", Object::positive)? as f32),
                stacked: true,
                step: 1,
                dense_layers: Vec::new(),
            }));
        }
        let numbers = |value: &Value| value.as_array()?.iter().map(Value::as_u64).collect();
        Ok(Some(Self {
            experts,
            top_k,
            scores: match json.flag("norm_topk_prob")? {
                Some(true) => RouterScores::RenormalizedSoftmax,
                _ => RouterScores::Softmax,
            },
            intermediate_size: width(json, "moe_intermediate_size")?,
            limit: None,
            stacked: false,
            step: json.size("decoder_sparse_step", MOST_LAYERS)?.unwrap_or(1),
            dense_layers: json.typed("mlp_only_layers", "a list of layers", numbers)?.unwrap_or_default(),
        }))
    }

    pub fn is_in(&self, layer: usize) -> bool {
        (layer + 1).is_multiple_of(self.step) && !self.dense_layers.contains(&(layer as u64))
    }
}
