//! The flags of `generate`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::ArgGroup;
use ferrofuse_model::Sampling;

use super::Setup;

#[derive(clap::Args)]
#[command(group(ArgGroup::new("input").required(true).args(["prompt", "tokens"])))]
pub struct Arguments {
    /// A folder in Hugging Face's layout, or a hub id such as HuggingFaceTB/SmolLM2-135M-Instruct
    pub(super) model: PathBuf,
    /// The user's message, to which the chat template is applied
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub(super) prompt: Option<String>,
    /// The prompt as token ids, with no template and no tokenizer; the answer is printed as ids too
    #[arg(long, value_name = "ID,ID,...", value_delimiter = ',', value_parser = token_id)]
    pub(super) tokens: Vec<u32>,
    /// Stop after this many tokens, unless an EOS token comes first
    #[arg(long, value_name = "N", default_value = "256")]
    pub(super) max_tokens: NonZeroUsize,
    /// Continue the prompt's text, without the chat template
    #[arg(long)]
    pub(super) raw: bool,
    /// Write the generated `tokens` (I32) and their `logits` (F32) to this safetensors file
    #[arg(long, value_name = "FILE")]
    pub(super) logits: Option<PathBuf>,
    /// Sample at this temperature; 0 is greedy [default: 0, or 1 with --top-k or --top-p]
    #[arg(long, value_name = "T", allow_negative_numbers = true, value_parser = temperature)]
    temperature: Option<f32>,
    /// Sample from the K likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Sample from the fewest likeliest tokens whose probabilities reach P
    #[arg(long, value_name = "P", allow_negative_numbers = true, value_parser = probability)]
    top_p: Option<f32>,
    /// The seed for sampling; the same seed gives the same text
    #[arg(long, value_name = "S", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    pub(super) setup: Setup,
}

impl Arguments {
    pub(super) fn sampling(&self) -> Sampling {
        let is_filtered = self.top_k.is_some() || self.top_p.is_some();
        Sampling::default()
            .temperature(self.temperature.unwrap_or(if is_filtered { 1.0 } else { 0.0 }))
            .top_k(self.top_k.unwrap_or(0))
            .top_p(self.top_p.unwrap_or(1.0))
            .seed(self.seed)
    }
}

fn token_id(text: &str) -> Result<u32, &'static str> {
    text.trim().parse().map_err(|_| "a token id is a whole number from 0")
}

fn temperature(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|value| (0.0..f32::INFINITY).contains(value)).ok_or("it must be a number from 0")
}

fn probability(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|&value| value > 0.0 && value <= 1.0).ok_or("it must be above 0, and at most 1")
}
