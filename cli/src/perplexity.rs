//! `ferrofuse perplexity`: how well a model predicts a text, which shows what a format costs in accuracy.
//!
//! The tokens are fed one at a time, so this measures the kernels and the cache that generation uses.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

use ferrofuse_model::{Decoder, Model, Sampling};
use rayon::prelude::*;

use crate::failure::{Result, refuse};
use crate::generate::{Setup, load};
use crate::progress::Progress;

/// The windows that are scored together.
const BATCH: usize = 16;

#[derive(clap::Args)]
pub struct Arguments {
    /// A folder in Hugging Face's layout, or a hub id
    model: PathBuf,
    /// A file of UTF-8 text
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// The text is cut into windows of this many tokens, each of which starts afresh
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = clap::value_parser!(u32).range(2..))]
    window: u32,
    #[command(flatten)]
    setup: Setup,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let text = match fs::read_to_string(&arguments.text) {
        Ok(text) => text,
        Err(why) => refuse!("cannot read {}: {why}", arguments.text.display()),
    };
    let source = arguments.setup.source(&arguments.model)?;
    let (tokenizer, config) = (source.tokenizer()?, source.config());
    let tokens = tokenizer.encode(&text)?;
    tokens.chunks(1).try_for_each(|token| config.check_prompt(token))?;
    // Every window begins with the BOS token, if the tokenizer adds one.
    let has_bos = !tokens.is_empty() && tokenizer.encode("")?.first() == tokens.first();
    let (bos, tokens) = tokens.split_at(usize::from(has_bos));
    let len = (arguments.window as usize).min(config.context_len() + 1) - bos.len();
    let windows = Vec::from_iter(tokens.chunks(len).map(|it| [bos, it].concat()).filter(|it| it.len() > 1));
    let Some(longest) = windows.first() else {
        refuse!("{} is too short: it has no token that follows another", arguments.text.display())
    };

    let device = arguments.setup.prepare(&source, &vec![1; windows.len().min(BATCH)], longest.len() - 1)?;
    let model = load(&device, &source)?;
    let (progress, count) = (Progress::new("scoring"), windows.iter().map(|it| it.len() - 1).sum::<usize>());
    let (mut sum, mut done) = (0.0, 0);
    for batch in windows.chunks(BATCH) {
        score(&model, batch, |surprise| {
            (sum, done) = (sum + surprise, done + 1);
            progress.set(done, count as u64);
        })?;
    }
    Ok(writeln!(io::stdout(), "perplexity {:.4} over {count} tokens", (sum / count as f64).exp())?)
}

/// Reports `-ln p` of each token but the windows' first. The first window is the longest.
fn score(model: &Model, windows: &[Vec<u32>], mut report: impl FnMut(f64)) -> Result<()> {
    let mut decoder =
        Decoder::new(model, &vec![1; windows.len()], windows[0].len() - 1, Sampling::default())?;
    decoder.prefill(&Vec::from_iter(windows.iter().map(|window| &window[..1])))?;
    for position in 1..windows[0].len() {
        decoder.next_tokens()?;
        let logits = decoder.logits()?;
        let rows = logits.par_chunks(model.config().vocab_size()).zip(windows);
        let scored = rows.filter_map(|(row, window)| Some(surprise(row, *window.get(position)?)));
        scored.collect::<Vec<f64>>().into_iter().for_each(&mut report);
        // A window that has ended repeats its last token.
        decoder.replace_tokens(&Vec::from_iter(windows.iter().map(|it| it[position.min(it.len() - 1)])))?;
    }
    Ok(decoder.check()?)
}

fn surprise(logits: &[f32], token: u32) -> f64 {
    let largest = logits.iter().copied().fold(f32::MIN, f32::max);
    let sum: f64 = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum();
    sum.ln() + f64::from(largest - logits[token as usize])
}
