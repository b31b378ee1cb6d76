//! What `generate` refuses, and that it does so before it loads anything.

use std::fs;

use safetensors::Dtype::{BF16, F8_E4M3};
use serde_json::{Value, json};

use super::{Counter, generate};
use crate::support::{Folder, Tensor};

#[track_caller]
pub fn refuses(folder: &Folder, line: &str, status: i32, words: &[&str]) {
    let outcome = generate(folder, line).ends(status, words);
    let loaded_weights = outcome.stderr.lines().any(|line| line.starts_with("loaded "));
    assert!(outcome.stdout.is_empty() && !loaded_weights, "{outcome:?}");
}

/// A model with these keys changed, and no weights to read.
fn config_alone(keys: Value) -> Folder {
    let folder = Counter::new().with_keys(keys).save(1);
    fs::remove_file(folder.path("model/model.safetensors")).unwrap();
    folder
}

#[test]
fn a_config_is_refused_by_the_key_at_fault() {
    let yarn =
        |key: &str, value| json!({"rope_parameters": {"rope_type": "yarn", "factor": 2.0, key: value}});
    let sliding = ["sliding_attention"];
    let cases = [
        (
            json!({"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}),
            "\"gemma2\"; this architecture (Gemma2",
        ),
        (json!({"model_type": null}), "`model_type`"),
        (json!({"architectures": ["LlamaForSequenceClassification"]}), "LlamaForSequenceClassification"),
        (json!({"quantization_config": {"quant_method": "hqq"}}), "`quantization_config.quant_method`"),
        (json!({"hidden_act": "relu2"}), "`hidden_act` is \"relu2\""),
        (json!({"rope_scaling": {"type": "dynamic", "factor": 2.0}}), "`rope_scaling.type` is \"dynamic\""),
        (
            json!({"rope_parameters": {"rope_type": "longrope"}}),
            "`rope_parameters.rope_type` is \"longrope\"",
        ),
        (
            json!({"rope_scaling": {"rope_type": "llama3", "factor": 8}}),
            "`rope_scaling.low_freq_factor` is missing",
        ),
        (
            json!({"rope_parameters": {"full_attention": {"rope_theta": 1}}}),
            "`rope_parameters.full_attention`",
        ),
        (yarn("mrope_section", json!([4, 4])), "`rope_parameters.mrope_section`"),
        (yarn("partial_rotary_factor", json!(0.5)), "`rope_parameters.partial_rotary_factor`"),
        (json!({"partial_rotary_factor": 0.5}), "`partial_rotary_factor`"),
        (json!({"rope_interleaved": true}), "`rope_interleaved`"),
        (json!({"rope_theta": -1}), "`rope_theta`"),
        (json!({"attn_logit_softcapping": 50.0}), "`attn_logit_softcapping`"),
        (json!({"num_local_experts": 8}), "`num_local_experts`"),
        (json!({"is_causal": false}), "`is_causal`"),
        (json!({"sliding_window": 4}), "`sliding_window`"),
        (json!({"layer_types": ["linear_attention"]}), "linear_attention"),
        (json!({"layer_types": []}), "`layer_types`"),
        (
            json!({"model_type": "qwen3", "architectures": null, "num_key_value_heads": 1, "layer_types": sliding}),
            "`layer_types`",
        ),
        (
            json!({"model_type": "mistral", "architectures": null, "num_key_value_heads": 1, "mlp_bias": true}),
            "`mlp_bias`",
        ),
        (json!({"dtype": "float8_e4m3fn"}), "`dtype`"),
        (json!({"head_dim": 512}), "`head_dim`"),
        (json!({"hidden_size": 20}), "`hidden_size`"),
        (json!({"vocab_size": "16"}), "`vocab_size`"),
        (json!({"num_attention_heads": 0}), "`num_attention_heads`"),
        (json!({"num_key_value_heads": 3}), "`num_key_value_heads`"),
        (json!({"num_hidden_layers": 1u64 << 40}), "`num_hidden_layers`"),
        (json!({"eos_token_id": "</s>"}), "`eos_token_id`"),
    ];
    for (keys, words) in cases {
        refuses(&config_alone(keys), "--tokens 1", 2, &["config.json", words]);
    }
}

#[test]
fn a_tensor_is_refused_by_its_name() {
    let (up, bias) = ("model.layers.0.mlp.up_proj.weight", "model.layers.0.mlp.up_proj.bias");
    let cases = [
        (up, None, "missing"),
        ("lm_head.weight", None, "missing"),
        (up, Some(Tensor::full(BF16, &[8, 16], 0.0)), "calls for [16, 16]"),
        (up, Some(Tensor::full(F8_E4M3, &[16, 16], 0.0)), "F8_E4M3"),
        (bias, Some(Tensor::full(BF16, &[16], 0.0)), "would be ignored"),
    ];
    for (name, tensor, words) in cases {
        for shards in [1, 3] {
            let folder = Counter::new().with_tensor(name, tensor.clone()).save(shards);
            refuses(&folder, "--tokens 1", 2, &[name, words]);
        }
    }
}

#[test]
fn a_prompt_or_a_flag_is_refused_without_the_weights() {
    let folder = config_alone(json!({"max_position_embeddings": 4}));
    let cases = [
        ("--tokens 1,2,3,4,5", "5 tokens, which is beyond the model's context of 4"),
        ("--prompt ab", "5 tokens, which is beyond"),
        ("--prompt= --raw", "empty"),
        ("--tokens 1,16", "token id 16"),
        ("--tokens 1,,2", "--tokens"),
        ("", "--prompt"),
        ("--prompt a --tokens 1", "cannot be used with"),
        ("--tokens 1 --max-tokens 0", "--max-tokens"),
        ("--tokens 1 --temperature -1", "--temperature"),
        ("--tokens 1 --temperature nan", "--temperature"),
        ("--tokens 1 --top-p 1.5", "--top-p"),
        ("--tokens 1 --logits nowhere/out", "its folder does not exist"),
        ("--tokens 1 --logits model", "--logits"),
        ("--tokens 1", "no model.safetensors"),
    ];
    cases.iter().for_each(|(line, words)| refuses(&folder, line, 2, &[words]));
}

#[test]
fn a_model_or_a_cache_that_is_too_large_is_refused() {
    let wide = json!({"hidden_size": 1 << 20, "intermediate_size": 1 << 22, "head_dim": 128});
    refuses(&config_alone(wide), "--tokens 1", 1, &["not enough memory", "GiB of weights"]);
    let long = json!({"max_position_embeddings": 1 << 30, "num_hidden_layers": 4096});
    let line = "--tokens 1 --max-tokens 1000000000";
    refuses(&config_alone(long), line, 1, &["not enough memory", "GiB of cache"]);
}

#[test]
fn missing_and_broken_files_are_named() {
    let cases = [
        ("config.json", None, "no config.json"),
        ("config.json", Some("{"), "not a JSON object"),
        ("tokenizer.json", None, "no tokenizer.json"),
        ("tokenizer.json", Some("{}"), "tokenizer.json"),
        ("chat_template.jinja", Some("{{ raise_exception('No users, please') }}"), "No users, please"),
        ("chat_template.jinja", Some("{% if %}"), "chat template"),
        ("shard-1.safetensors", None, "shard-1.safetensors"),
        ("shard-1.safetensors", Some("version https://git-lfs"), "Git LFS"),
    ];
    for (name, text, words) in cases {
        let folder = Counter::new().save(2);
        let path = folder.path("model").join(name);
        text.map_or_else(|| fs::remove_file(&path), |text| fs::write(&path, text)).unwrap();
        refuses(&folder, "--prompt a", 2, &[words]);
    }
    refuses(&Folder::new(), "--tokens 1", 2, &["`model` is not a folder"]);
    Counter::new().save(1).run("generate model/model.safetensors --tokens 1").ends(2, &["is a file"]);
}

#[test]
fn a_broken_link_does_not_pass_for_an_optional_file() {
    let folder = Counter::new().save(1);
    let path = folder.path("model/hf_quant_config.json");
    std::os::unix::fs::symlink("../blobs/lost", path).unwrap();
    refuses(&folder, "--tokens 1", 2, &["hf_quant_config.json", "does not exist"]);
}

#[test]
fn logits_never_replace_the_models_files() {
    let folder = Counter::new().save(2);
    for name in ["shard-1.safetensors", "model.safetensors.index.json", "config.json", "tokenizer.json"] {
        refuses(&folder, &format!("--tokens 1 --logits model/{name}"), 2, &["would be lost"]);
    }
    fs::write(folder.path("model/quantize_config.json"), "{}").unwrap();
    refuses(&folder, "--tokens 1 --logits model/quantize_config.json", 2, &["would be lost"]);
    // This file would be read in place of the shards.
    refuses(&folder, "--tokens 1 --logits model/model.safetensors", 2, &["the model's files"]);
}

#[test]
fn logits_that_are_not_finite_are_no_success() {
    let folder =
        Counter::new().with_tensor("model.norm.weight", Some(Tensor::full(BF16, &[16], f64::NAN))).save(1);
    generate(&folder, "--tokens 1 --max-tokens 2").ends(2, &["not finite"]);
}
