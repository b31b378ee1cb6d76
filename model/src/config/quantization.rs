//! `quantization_config`: the formats that a checkpoint's weights may have, and the variants that are refused.
//!
//! Its ignore list is not read. Every library has its own kind of patterns, and a module's tensors show without any
//! doubt whether it is quantised.

use serde_json::{Value, json};

use super::unsupported::is_off;
use crate::checkpoint::{Fp8Scaling, Int4Packing};
use crate::error::Result;
use crate::json::Object;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Fp8(Fp8Scaling),
    Nvfp4,
    Mxfp4,
    Int4(Int4Packing),
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Quantization {
    /// There are none if only the cache is quantised.
    pub formats: Vec<Format>,
    /// Whether `k_scale` and `v_scale` were calibrated for a cache of another type than FP8.
    pub has_other_cache: bool,
    /// Whether compressed-tensors' integer weights are all asymmetric, so that none may lack zero points.
    pub needs_zero_points: bool,
}

impl Format {
    /// The bytes of a matrix with its scales, before any padding.
    pub fn bytes(self, n: usize, k: usize) -> usize {
        n * match self {
            Self::Fp8(_) => k,
            Self::Nvfp4 => k / 2 + k / 16,
            Self::Mxfp4 | Self::Int4(_) => k / 2 + k / 32,
        }
    }
}

impl Quantization {
    /// Reads the quantisation of `config.json`, if it has any.
    pub(super) fn read(config: &Object) -> Result<Option<Self>> {
        // compressed-tensors began with the second name.
        let is_set = |key: &&str| config.get(key).is_some_and(|value| !is_off(value));
        let Some(key) = ["quantization_config", "compression_config"].into_iter().find(is_set) else {
            return Ok(None);
        };
        let json = config.required(key, Object::object)?;
        let method = json.text("quant_method")?.map(str::to_lowercase);
        let formats = match method.as_deref() {
            Some("fp8" | "fbgemm_fp8") => vec![fp8(&json)?],
            Some("mxfp4") => vec![Format::Mxfp4],
            Some("awq") => vec![awq(&json)?],
            Some("gptq") => vec![gptq(&json)?],
            Some("compressed-tensors" | "compressed_tensors") => compressed_tensors(&json)?,
            Some("modelopt" | "modelopt_fp4" | "modelopt_mixed") => return Self::model_opt(&json).map(Some),
            None if json.has("quant_algo") => return Self::model_opt(&json).map(Some),
            _ => {
                let rule =
                    "only fp8, fbgemm_fp8, mxfp4, awq, gptq, compressed-tensors and modelopt are supported";
                return Err(json.fault("quant_method", rule));
            }
        };
        Ok(Some(Self {
            formats,
            has_other_cache: has_other_cache(&json),
            needs_zero_points: needs_zero_points(&json),
        }))
    }

    /// Reads ModelOpt's settings, which older checkpoints have only in `hf_quant_config.json`.
    pub fn model_opt(json: &Object) -> Result<Self> {
        let json = json.object("quantization")?.unwrap_or_else(|| json.clone());
        let is_mixed = json.text("quant_algo")? == Some("MIXED_PRECISION");
        let layers = if is_mixed {
            json.required("quantized_layers", Object::object)?.objects()?
        } else {
            vec![json.clone()]
        };
        let mut formats = Vec::new();
        for layer in layers.iter().filter(|layer| layer.get("quant_algo").is_some()) {
            formats.push(match layer.text("quant_algo")?.unwrap_or_default().to_uppercase().as_str() {
                "FP8" => Format::Fp8(Fp8Scaling::Tensor),
                "FP8_PER_CHANNEL_PER_TOKEN" => Format::Fp8(Fp8Scaling::Row),
                "FP8_PB_WO" => Format::Fp8(Fp8Scaling::Block),
                "NVFP4" | "W4A16_NVFP4" => {
                    allow(layer, "group_size", &[json!(16)])?;
                    Format::Nvfp4
                }
                _ => {
                    let rule = "only FP8, FP8_PER_CHANNEL_PER_TOKEN, FP8_PB_WO, NVFP4, W4A16_NVFP4 and mixtures \
                                of them are supported";
                    return Err(layer.fault("quant_algo", rule));
                }
            });
            formats.dedup();
        }
        Ok(Self { formats, has_other_cache: has_other_cache(&json), needs_zero_points: false })
    }
}

/// Refuses a key that is there and has none of these values. Text may be in any case.
fn allow(json: &Object, key: &str, values: &[Value]) -> Result<()> {
    let Some(found) = json.get(key) else { return Ok(()) };
    let values = Vec::from_iter(values.iter().map(Value::to_string));
    if values.iter().any(|value| value.eq_ignore_ascii_case(&found.to_string())) {
        return Ok(());
    }
    Err(json.fault(key, format!("only {} is supported", values.join(" or "))))
}

fn fp8(json: &Object) -> Result<Format> {
    allow(json, "fmt", &[json!("e4m3")])?;
    allow(json, "weight_block_size", &[json!([128, 128])])?;
    let has_blocks = json.get("weight_block_size").is_some();
    Ok(Format::Fp8(if has_blocks { Fp8Scaling::Block } else { Fp8Scaling::Tensor }))
}

/// What all packings of INT4 need. A group size of -1 stands for a whole row.
fn int4(json: &Object, bits: &str, packing: Int4Packing) -> Result<Format> {
    allow(json, bits, &[json!(4)])?;
    allow(json, "group_size", &[32, 64, 128, -1].map(Value::from))?;
    Ok(Format::Int4(packing))
}

fn awq(json: &Object) -> Result<Format> {
    for key in ["version", "format"] {
        allow(json, key, &[json!("gemm")])?;
    }
    allow(json, "zero_point", &[json!(true)])?;
    if json.text("backend")? == Some("llm-awq") {
        return Err(json.fault("backend", "its packing is not supported"));
    }
    int4(json, "bits", Int4Packing::Awq)
}

fn gptq(json: &Object) -> Result<Format> {
    for key in ["checkpoint_format", "format"] {
        allow(json, key, &[json!("gptq")])?;
    }
    allow(json, "is_marlin_format", &[json!(false)])?;
    // Static groups stay in order, and so does a single group.
    let has_groups = json.get("group_size").is_none_or(|size| *size != -1);
    if json.flag("desc_act")? == Some(true) && json.flag("static_groups")? != Some(true) && has_groups {
        return Err(json.fault("desc_act", "activation reordering is not supported"));
    }
    int4(json, "bits", Int4Packing::Gptq)
}

fn compressed_tensors(json: &Object) -> Result<Vec<Format>> {
    let packings = [
        "dense",
        "float-quantized",
        "naive-quantized",
        "pack-quantized",
        "nvfp4-pack-quantized",
        "mxfp4-pack-quantized",
        "mixed-precision",
    ];
    allow(json, "format", &packings.map(Value::from))?;
    if json.get("transform_config").is_some_and(|value| !is_off(value)) {
        return Err(json.fault("transform_config", "rotated weights are not supported"));
    }
    allow(&json.object("sparsity_config")?.unwrap_or_default(), "format", &[json!("dense")])?;

    let mut formats = Vec::new();
    for group in json.object("config_groups")?.unwrap_or_default().objects()? {
        allow(&group, "format", &packings.map(Value::from))?;
        formats.extend(group.object("weights")?.as_ref().map(compressed_weights).transpose()?);
    }
    Ok(formats)
}

fn compressed_weights(json: &Object) -> Result<Format> {
    let bits = json.size("num_bits", 64)?.unwrap_or(8);
    if json.text("type")? != Some("float") {
        if bits != 4 {
            return Err(json.fault("num_bits", "integer weights are supported only with 4 bits"));
        }
        allow(json, "strategy", &[json!("group"), json!("channel")])?;
        // With the others, the order served only to choose the codes.
        allow(json, "actorder", &[json!("weight"), json!("static"), json!(false)])?;
        return int4(json, "num_bits", Int4Packing::CompressedTensors);
    }
    allow(json, "symmetric", &[json!(true)])?;
    match (bits, json.text("strategy")?, json.get("group_size").and_then(Value::as_u64)) {
        (8, None | Some("tensor"), _) => Ok(Format::Fp8(Fp8Scaling::Tensor)),
        (8, Some("channel"), _) => Ok(Format::Fp8(Fp8Scaling::Row)),
        (8, Some("block"), _) => allow(json, "block_structure", &[json!([128, 128]), json!("128x128")])
            .map(|()| Format::Fp8(Fp8Scaling::Block)),
        (8, Some("group"), Some(128)) => Ok(Format::Fp8(Fp8Scaling::RowBlock)),
        (8, ..) => {
            Err(json.fault("strategy", "FP8 must be scaled by tensor, channel, block, or groups of 128"))
        }
        (4, _, Some(16)) => Ok(Format::Nvfp4),
        (4, _, Some(32)) => Ok(Format::Mxfp4),
        (4, ..) => Err(json.fault("group_size", "4-bit floats need groups of 16 (NVFP4) or 32 (MXFP4)")),
        _ => Err(json.fault("num_bits", "float weights are supported only with 4 or 8 bits")),
    }
}

fn has_other_cache(json: &Object) -> bool {
    // AutoFP8, and the checkpoints that follow it, know only FP8 and say "static".
    let is_fp8 = |cache: &Value| {
        matches!(cache.as_str(), Some("FP8" | "static"))
            || (cache["num_bits"] == 8 && cache["type"] == "float")
    };
    ["kv_cache_quant_algo", "kv_cache_scheme"].iter().filter_map(|key| json.get(key)).any(|it| !is_fp8(it))
}

fn needs_zero_points(json: &Object) -> bool {
    let groups = json.get("config_groups").and_then(Value::as_object).into_iter().flatten();
    let weights = groups.map(|(_, group)| &group["weights"]);
    weights.filter(|it| it.is_object() && it["type"] != "float").all(|it| it["symmetric"] == false)
}
