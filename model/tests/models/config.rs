//! Configs and folders that must not run as a plain model in silence.

use std::{env, fs, process};

use anyhow::ensure;
use ferrofuse_model::{Config, Source};
use ferrofuse_tests::{Outcome, Suite};

use crate::decoder::refused;

pub fn register(suite: &mut Suite) {
    suite.once("model::config::no_rope_setting_is_ignored", rope_settings);
    suite.once("model::config::an_adapter_is_refused", adapter);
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
