//! Runs SmolLM2 in candle twice: with candle's own attention, and with ferrofuse's.
//!
//! The model is candle-transformers' Llama, unchanged. It calls candle-flash-attn when `use_flash_attn` is set, and
//! the `[patch]` line in `Cargo.toml` puts ferrofuse in that crate's place.
//!
//! ```sh
//! cargo run --release --example smollm2 -- FOLDER [PROMPT]
//! ```
//!
//! FOLDER has `config.json`, `tokenizer.json` and `model.safetensors` of HuggingFaceTB/SmolLM2-135M-Instruct.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Error, Result};
use candle_core::{D, DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Cache, Config, Llama, LlamaConfig};
use tokenizers::Tokenizer;

const MAX_NEW_TOKENS: usize = 64;
const LONG_PROMPT_TOKENS: usize = 4096;

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let folder = PathBuf::from(arguments.next().context("usage: smollm2 FOLDER [PROMPT]")?);
    let question = arguments.next().unwrap_or_else(|| "Why is the sky blue?".into());
    let read = |name: &str| std::fs::read(folder.join(name)).with_context(|| format!("{name} in {folder:?}"));

    let config: LlamaConfig = serde_json::from_slice(&read("config.json")?)?;
    let tokenizer = Tokenizer::from_bytes(read("tokenizer.json")?).map_err(Error::msg)?;
    let chat = format!("<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n");
    let prompt = tokenizer.encode(chat, false).map_err(Error::msg)?.get_ids().to_vec();
    let long_prompt = Vec::from_iter(prompt.iter().copied().cycle().take(LONG_PROMPT_TOKENS));
    let end = tokenizer.token_to_id("<|im_end|>").context("the tokenizer has no <|im_end|>")?;

    let device = Device::new_cuda(0)?;
    let weights = VarBuilder::from_buffered_safetensors(read("model.safetensors")?, DType::BF16, &device)?;
    for (name, use_flash_attn) in [("candle", false), ("ferrofuse", true)] {
        let config = config.clone().into_config(use_flash_attn);
        let model = Model { llama: Llama::load(weights.clone(), &config)?, config, device: device.clone() };
        let answer = best_of_three(|| model.generate(&prompt, MAX_NEW_TOKENS, end))?;
        let long = best_of_three(|| model.generate(&long_prompt, 1, end))?;

        println!("== {name}\n{}", tokenizer.decode(&answer.tokens, true).map_err(Error::msg)?);
        println!(
            "{} tokens at {:.0} tokens/s",
            answer.tokens.len(),
            answer.tokens.len() as f64 / answer.seconds
        );
        println!("a prompt of {LONG_PROMPT_TOKENS} tokens in {:.1} ms\n", long.seconds * 1e3);
    }
    Ok(())
}

struct Model {
    llama: Llama,
    config: Config,
    device: Device,
}

struct Generated {
    tokens: Vec<u32>,
    /// From the start of the prompt to the last token.
    seconds: f64,
}

impl Model {
    /// Decodes greedily.
    fn generate(&self, prompt: &[u32], max_tokens: usize, end: u32) -> Result<Generated> {
        let mut cache = Cache::new(true, DType::BF16, &self.config, &self.device)?;
        self.device.synchronize()?;
        let (start, mut all, mut position) = (Instant::now(), prompt.to_vec(), 0);
        while all.len() < prompt.len() + max_tokens && all[prompt.len()..].last() != Some(&end) {
            let input = Tensor::new(&all[position..], &self.device)?.unsqueeze(0)?;
            let logits = self.llama.forward(&input, position, &mut cache)?;
            position = all.len();
            all.push(logits.squeeze(0)?.argmax(D::Minus1)?.to_scalar()?);
        }
        Ok(Generated { seconds: start.elapsed().as_secs_f64(), tokens: all.split_off(prompt.len()) })
    }
}

/// The first run also has the driver compile the kernels.
fn best_of_three(run: impl Fn() -> Result<Generated>) -> Result<Generated> {
    let faster = |a: Generated, b: Generated| if a.seconds < b.seconds { a } else { b };
    Ok(faster(faster(run()?, run()?), run()?))
}
