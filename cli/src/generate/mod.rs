//! `ferrofuse generate`: runs a whole model on a prompt, and prints the answer as it comes.

mod arguments;
mod logits;
mod printer;
mod setup;

use std::time::Instant;

pub use arguments::Arguments;
use ferrofuse_model::{Decoder, Tokenizer};
use logits::LogitsFile;
use printer::Printer;
pub use setup::{Setup, load};

use crate::failure::Result;
use crate::text::say;

pub fn run(arguments: &Arguments) -> Result<()> {
    // Whatever can be refused without the weights is refused before they are downloaded or read.
    let mut logits = arguments.logits.as_deref().map(LogitsFile::new).transpose()?;
    let source = arguments.setup.source(&arguments.model)?;
    let config = source.config();
    let tokenizer = arguments.prompt.is_some().then(|| source.tokenizer()).transpose()?;
    let (prompt, mut printer) = read_prompt(arguments, tokenizer.as_ref())?;
    config.check_prompt(&prompt)?;
    let max_tokens = arguments.max_tokens.get().min(config.room_after(prompt.len()));
    let device = arguments.setup.prepare(&source, &[prompt.len()], max_tokens)?;
    logits.as_ref().map_or(Ok(()), |logits| logits.refuse_overwriting(&source))?;
    let model = load(&device, &source)?;

    // The simulator works as it is asked, so there running ahead would only delay each token.
    let run_ahead = logits.is_none() && !device.is_simulator();
    let mut decoder =
        Decoder::new(&model, &[prompt.len()], max_tokens, arguments.sampling())?.run_ahead(run_ahead);
    let started = Instant::now();
    decoder.prefill(&[&prompt])?;
    let (mut arrivals, mut ended) = (Vec::new(), false);
    while !ended && let Some(&[token]) = decoder.next_tokens()? {
        arrivals.push(Instant::now());
        if let Some(logits) = &mut logits {
            logits.push(token, &decoder.logits()?)?;
        }
        ended = source.eos_tokens().contains(&token);
        printer.push(token, ended)?;
    }
    printer.finish()?;
    decoder.check()?;

    if !ended && max_tokens < arguments.max_tokens.get() {
        say!("note: the model's context of {} tokens is full", config.context_len());
    }
    report_speed(prompt.len(), started, &arrivals);
    logits.map_or(Ok(()), LogitsFile::write)
}

/// The prompt's tokens, and a printer for what follows them.
fn read_prompt<'a>(
    arguments: &Arguments,
    tokenizer: Option<&'a Tokenizer>,
) -> Result<(Vec<u32>, Printer<'a>)> {
    let Some((tokenizer, text)) = tokenizer.zip(arguments.prompt.as_deref()) else {
        return Ok((arguments.tokens.clone(), Printer::ids()));
    };
    if !arguments.raw {
        if tokenizer.has_chat_template() {
            return Ok((
                tokenizer.encode_chat(&[("user", text)])?,
                Printer::Text(tokenizer.text_stream(&[])),
            ));
        }
        say!("note: the model has no chat template, so it continues the prompt, as with --raw");
    }
    let prompt = tokenizer.encode(text)?;
    let printer = Printer::Text(tokenizer.text_stream(&prompt));
    Ok((prompt, printer))
}

/// The first token comes from the prefill, so the rate is that of the others.
fn report_speed(prompt_len: usize, started: Instant, arrivals: &[Instant]) {
    let (Some(first), Some(last)) = (arrivals.first(), arrivals.last()) else { return };
    let prefill = (*first - started).as_secs_f64();
    let rate = match arrivals.len() {
        1 => 1.0 / prefill,
        count => (count - 1) as f64 / (*last - *first).as_secs_f64(),
    };
    let decimals = if rate < 10.0 { 2 } else { 0 };
    say!(
        "prompt: {prompt_len} tokens in {prefill:.2} s; generated: {} tokens, {rate:.decimals$} tokens/s",
        arrivals.len()
    );
}
