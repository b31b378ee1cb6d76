//! Configs and folders that must not run as a plain model in silence.

use std::{env, fs, process};

use anyhow::ensure;
use ferrofuse_model::{Config, Source};
use ferrofuse_tests::{Outcome, Suite};

use crate::decoder::refused;

pub fn register(suite: &mut Suite) {
    suite.once("model::config::no_rope_setting_is_ignored", rope_settings);
    suite.once("model::config::an_adapter_is_refused", adapter);
    suite.once("model::config::quantised_variants_are_refused_by_key", quantised_variants);
    suite.once("model::config::published_configs_have_their_sizes", published);
}

fn llama_with(keys: &str) -> String {
    format!(
        r#"{{"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 96,
        "num_attention_heads": 4, "vocab_size": 100, "max_position_embeddings": 100, {keys}}}"#
    )
}

fn rope_settings() -> Outcome {
    let read = |keys: &str| Config::from_json(&llama_with(keys));
    let scaled = |kind: &str| read(&format!(r#""rope_scaling": {{{kind}, "factor": 4}}"#));
    for kind in [r#""rope_type": null, "type": "yarn""#, r#""rope_type": "yarn", "type": "yarn""#] {
        ensure!(scaled(kind)?.context_len() == 400, "{kind} does not scale");
    }
    refused(scaled(r#""rope_type": "default", "type": "yarn""#), "must agree with `rope_type`")?;
    refused(scaled(r#""rope_type": null"#), "needs a kind of scaling")?;
    read(r#""rope_traditional": false"#)?;
    refused(read(r#""rope_traditional": true"#), "`rope_traditional`")
}

fn adapter() -> Outcome {
    let folder = env::temp_dir().join(format!("ferrofuse-adapter-{}", process::id()));
    fs::create_dir_all(&folder)?;
    fs::write(folder.join("config.json"), llama_with(r#""eos_token_id": 1"#))?;
    let plain = Source::open(&folder);
    fs::write(folder.join("adapter_config.json"), r#"{"peft_type": "LORA"}"#)?;
    let adapted = Source::open(&folder);
    fs::remove_dir_all(&folder)?;
    plain?;
    refused(adapted, "adapter_config.json")
}

fn quantised_variants() -> Outcome {
    let compressed = |weights: &str| {
        format!(
            r#""quant_method": "compressed-tensors", "config_groups": {{"g": {{"weights": {{{weights}}}}}}}"#
        )
    };
    let cases = [
        (r#""quant_method": "bitsandbytes""#, "quant_method"),
        (r#""quant_method": "fp8", "fmt": "e5m2""#, "fmt"),
        (r#""quant_method": "fp8", "weight_block_size": [1, 32]"#, "weight_block_size"),
        (r#""quant_method": "awq", "bits": 4, "version": "gemv""#, "version"),
        (r#""quant_method": "awq", "bits": 4, "group_size": 16"#, "group_size"),
        (r#""quant_method": "gptq", "bits": 8"#, "bits"),
        (r#""quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": true"#, "desc_act"),
        (r#""quant_method": "gptq", "bits": 4, "checkpoint_format": "gptq_v2""#, "checkpoint_format"),
        (r#""quant_method": "modelopt", "quant_algo": "NVFP4_AWQ""#, "quant_algo"),
        (
            r#""quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "INT8"}}"#,
            "a.quant_algo",
        ),
        (r#""quant_method": "compressed-tensors", "format": "marlin-24""#, "format"),
        (r#""quant_method": "compressed-tensors", "transform_config": {"u": 1}"#, "transform_config"),
        (
            r#""quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-24-bitmask"}"#,
            "format",
        ),
        (&compressed(r#""type": "int", "num_bits": 8"#), "num_bits"),
        (&compressed(r#""type": "int", "num_bits": 4, "actorder": "group""#), "actorder"),
        (&compressed(r#""type": "float", "num_bits": 8, "strategy": "group", "group_size": 32"#), "strategy"),
    ];
    for (settings, key) in cases {
        let config = llama_with(&format!(r#""quantization_config": {{{settings}}}"#));
        refused(Config::from_json(&config), &format!(".{key}` is"))?;
    }
    Ok(())
}

/// These leave most keys to their defaults. The sizes are the models' published numbers of parameters.
fn published() -> Outcome {
    let gemma_4b = r#"{"model_type": "gemma3", "text_config": {"hidden_size": 2560, "intermediate_size": 10240,
        "num_hidden_layers": 34, "sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8}}}"#;
    let qwen_30b = r#"{"model_type": "qwen3_moe", "hidden_size": 2048, "intermediate_size": 6144, "head_dim": 128,
        "num_hidden_layers": 48, "num_attention_heads": 32, "vocab_size": 151936}"#;
    let oss_20b = r#"{"model_type": "gpt_oss", "hidden_size": 2880, "intermediate_size": 2880, "vocab_size": 201088,
        "num_hidden_layers": 24, "num_attention_heads": 64, "num_local_experts": 32}"#;
    let oss_mxfp4 = oss_20b.replace('}', r#", "quantization_config": {"quant_method": "mxfp4"}}"#);
    for (text, bytes) in
        [(gemma_4b, 2.0 * 3.88e9), (qwen_30b, 2.0 * 30.5e9), (oss_20b, 2.0 * 20.9e9), (&oss_mxfp4, 13.76e9)]
    {
        let found = Config::from_json(text)?.weight_bytes() as f64;
        ensure!((found / bytes - 1.0).abs() < 0.002, "{text} takes {found} bytes, not {bytes}");
    }
    Ok(())
}
