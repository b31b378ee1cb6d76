//! The quantised checkpoints that `generate` refuses for their tensors, and the FP8 cache.

use safetensors::Dtype::{BF16, F8_E4M3, F32, I32, U8};
use serde_json::{Value, json};

use super::refusals::refuses;
use super::{Counter, prints};
use crate::support::Tensor;

/// The counter, in which these tensors stand for a module's weight.
fn quantised(config: &Value, module: &str, tensors: &[(&str, Tensor)]) -> Counter {
    let model = Counter::new().with_keys(json!({"quantization_config": config}));
    let add = |model: Counter, (kind, tensor): &(&str, Tensor)| {
        model.with_tensor(&format!("{module}.{kind}"), Some(tensor.clone()))
    };
    tensors.iter().fold(model.with_tensor(&format!("{module}.weight"), None), add)
}

#[test]
fn a_quantised_tensor_is_refused_by_its_name() {
    let (fp8, gptq) = (&json!({"quant_method": "fp8"}), &json!({"quant_method": "gptq", "bits": 4}));
    let model_opt = &json!({"quant_method": "modelopt", "quant_algo": "NVFP4"});
    let ones = |dtype, shape: &[usize]| Tensor::full(dtype, shape, 1.0);
    let codes = || ("weight", ones(F8_E4M3, &[16, 16]));
    let scaled = || vec![codes(), ("weight_scale", ones(F32, &[]))];
    let nvfp4 = |more| vec![("weight", ones(U8, &[16, 8])), ("weight_scale", ones(F8_E4M3, &[16, 1])), more];
    let int4 = |words, more| {
        vec![
            ("qweight", ones(I32, &[words, 16])),
            ("qzeros", ones(I32, &[1, words])),
            ("scales", ones(BF16, &[1, 16])),
            more,
        ]
    };
    let (down, up) = ("model.layers.0.mlp.down_proj", "model.layers.0.mlp.up_proj");
    let asymmetric = &json!({"quant_method": "compressed-tensors", "config_groups": {"group_0": {
        "weights": {"type": "int", "num_bits": 4, "strategy": "channel", "symmetric": false}}}});
    let packed = vec![("weight_packed", ones(I32, &[16, 2])), ("weight_scale", ones(BF16, &[16, 1]))];
    let cases = [
        (asymmetric, down, packed, "weight_zero_point"),
        (model_opt, down, nvfp4(("input_scale", ones(F32, &[]))), "missing its global scale"),
        (fp8, down, vec![codes()], "weight_scale_inv"),
        (fp8, down, vec![codes(), ("weight_scale", ones(F32, &[2, 2]))], "other blocks"),
        (
            fp8,
            down,
            vec![("weight", ones(BF16, &[16, 16])), ("weight_scale", ones(F32, &[]))],
            "would be ignored",
        ),
        (fp8, up, scaled(), "in different ways"),
        (fp8, "model.embed_tokens", scaled(), "only the weights of linear layers"),
        (model_opt, down, scaled(), "does not name"),
        (model_opt, down, nvfp4(("pre_quant_scale", ones(BF16, &[16]))), "pre_quant_scale"),
        (
            model_opt,
            down,
            nvfp4(("weight_global_scale", Tensor::full(F32, &[1], 0.0))),
            "nothing can be scaled by",
        ),
        (gptq, down, int4(2, ("g_idx", ones(I32, &[16]))), "not in order"),
        (gptq, down, int4(2, ("bias", ones(BF16, &[16]))), "would be ignored"),
        (gptq, down, int4(4, ("g_idx", Tensor::full(I32, &[16], 0.0))), "other widths"),
    ];
    for (config, module, tensors, words) in cases {
        refuses(&quantised(config, module, &tensors).save(2), "--tokens 1", 2, &[module, words]);
    }
}

#[test]
fn the_cache_can_be_fp8() {
    prints(&Counter::new().save(1), "--tokens 3,5 --max-tokens 2 --kv-dtype fp8", &[], "6,7");
    let narrow = Counter::new().with_keys(json!({"num_attention_heads": 2})).save(1);
    refuses(&narrow, "--tokens 1 --kv-dtype fp8", 2, &["`head_dim`", "multiple of 16"]);
}

/// A scale that is read is refused for being negative.
#[test]
fn the_caches_scales_are_read_in_each_convention_for_fp8_and_no_other() {
    let with_scale = |config: Value, name: &str| {
        let model = Counter::new().with_keys(json!({"quantization_config": config}));
        let name = format!("model.layers.0.self_attn.{name}");
        model.with_tensor(&name, Some(Tensor::full(F32, &[], -1.0))).save(1)
    };
    let fp8 = |cache: Value| json!({"quant_method": "fp8", "kv_cache_scheme": cache});
    let compressed = |kind: &str| json!({"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8, "type": kind}});
    let model_opt = |cache: &str| json!({"quant_algo": "FP8", "kv_cache_quant_algo": cache});
    let read = [
        (fp8(Value::Null), "k_scale"),
        (fp8(json!("static")), "v_scale"),
        (fp8(json!("static")), "kv_scale"),
        (fp8(json!("static")), "k_proj.output_scale"),
        (compressed("float"), "v_proj.output_scale"),
        (model_opt("FP8"), "k_proj.k_scale"),
    ];
    for (config, name) in read {
        refuses(&with_scale(config, name), "--tokens 3 --kv-dtype fp8", 2, &[name, "positive"]);
    }
    let unread = [
        (fp8(Value::Null), "k_scale", "auto"),
        (fp8(json!("static")), "q_proj.output_scale", "fp8"),
        (compressed("int"), "k_scale", "fp8"),
        (model_opt("NVFP4"), "k_proj.k_scale", "fp8"),
    ];
    for (config, name, cache) in unread {
        prints(&with_scale(config, name), &format!("--tokens 3 --max-tokens 1 --kv-dtype {cache}"), &[], "4");
    }
}
