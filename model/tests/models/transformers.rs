//! Logits against transformers'.

use anyhow::{Context, Result, ensure};
use ferrofuse_model::{Decoder, Model, Sampling, Source};
use ferrofuse_tests::{Outcome, Suite, Target};

use crate::fixtures::{self, Sequence};

/// The checkpoints of `scripts/models/variants.py`.
const VARIANTS: &[&str] = &[
    "llama",
    "llama_older_sharded",
    "llama_llama3_tied",
    "llama_llama3_older",
    "llama_linear_f16",
    "llama_biases_gelu_f32",
    "llama_tied_but_different",
    "llama_two_chunks",
    "mistral_window",
    "mistral_older_no_window",
    "qwen2_window_unused",
    "qwen2_older_window_yarn",
    "qwen2_layer_types",
    "qwen3_tied",
    "qwen3_biases_yarn",
    "gemma3",
    "gemma3_older",
    "gemma3_multimodal",
    "qwen3_moe",
    "qwen3_moe_older_dense_layers",
    "qwen3_moe_stacked_window",
    "gpt_oss",
    "gpt_oss_mxfp4",
    "gpt_oss_nvfp4",
    "llama_fp8_blocks",
    "qwen3_moe_fp8_blocks",
    "qwen3_moe_stacked_fp8_blocks",
    "qwen3_moe_fp8_modelopt",
    "qwen2_fp8_rows",
    "llama_nvfp4",
    "gemma3_nvfp4_own_scales",
    "qwen3_moe_nvfp4_compressed",
    "llama_mxfp4_compressed",
    "qwen2_awq_f16",
    "qwen3_moe_awq",
    "qwen3_moe_gptq_f16",
    "gemma3_multimodal_int4",
    "qwen3_moe_int4_zero_points",
    "gemma3_fp8_cache",
    "llama_scaled_fp8_cache",
    "qwen3_apart_fp8_cache",
];

pub fn register(suite: &mut Suite) {
    for &name in VARIANTS {
        suite.each_path(&format!("model::transformers::{name}"), move |target| variant(target, name));
    }
    suite.once("model::transformers::every_fixture_is_tested", || {
        for entry in fixtures::root()?.read_dir()? {
            let folder = entry?.path();
            let is_tested = VARIANTS.iter().any(|name| folder.ends_with(name));
            ensure!(is_tested || !folder.join("config.json").exists(), "no test reads {}", folder.display());
        }
        Ok(())
    });
}

/// The sequences in one batch, and each alone, match transformers and each other.
fn variant(target: &Target, name: &str) -> Outcome {
    let folder = fixtures::root()?.join(name);
    let sequences = fixtures::sequences(&folder)?;
    let source = Source::open(&folder)?;
    let source = if name.ends_with("fp8_cache") { source.with_fp8_cache()? } else { source };
    let model = Model::load(&target.stream()?, &source, |_, _| ())?;
    for (sequence, batched) in sequences.iter().zip(logits(&model, &sequences)?) {
        sequence.check(&batched).context("in a batch")?;
        // A prompt of several chunks takes the simulator long enough once.
        if sequence.prompt.len() <= target.scaled(usize::MAX, 2048) {
            let alone = &logits(&model, std::slice::from_ref(sequence))?[0];
            sequence.check(alone).context("alone")?;
            sequence.check_near(alone, &batched).context("alone, against the batch")?;
        }
    }
    Ok(())
}

/// Our logits for each sequence, when it goes on with the fixture's tokens in place of those sampled.
fn logits(model: &Model, sequences: &[Sequence]) -> Result<Vec<Vec<f32>>> {
    let prompts: Vec<&[u32]> = sequences.iter().map(|sequence| &sequence.prompt[..]).collect();
    let lens: Vec<usize> = prompts.iter().map(|prompt| prompt.len()).collect();
    let steps = sequences[0].tokens.len();
    let mut decoder = Decoder::new(model, &lens, steps, Sampling::default())?;
    decoder.prefill(&prompts)?;
    let mut all = vec![Vec::new(); sequences.len()];
    for step in 0..steps {
        let chosen = decoder.next_tokens()?.context("the decoder stopped early")?.to_vec();
        let logits = decoder.logits()?;
        for ((all, row), chosen) in all.iter_mut().zip(logits.chunks(model.config().vocab_size())).zip(chosen)
        {
            ensure!(
                row.iter().all(|&logit| logit <= row[chosen as usize]),
                "token {chosen} is not the likeliest"
            );
            all.extend(row);
        }
        decoder
            .replace_tokens(&sequences.iter().map(|sequence| sequence.tokens[step]).collect::<Vec<_>>())?;
    }
    decoder.check()?;
    Ok(all)
}
