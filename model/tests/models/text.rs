//! Tokenizers, chat templates and SmolLM2's answer, against transformers'.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use ferrofuse::{Device, SimulatedCard, SimulatorOptions};
use ferrofuse_model::{Decoder, Model, Sampling, Source, Tokenizer};
use ferrofuse_tests::{Outcome, Suite, Target, skip};
use serde::Deserialize;

use crate::fixtures;

#[derive(Deserialize)]
struct Expected {
    texts: Vec<Text>,
    chats: Vec<Chat>,
    question: Option<String>,
    answer: Option<String>,
}

#[derive(Deserialize)]
struct Text {
    text: String,
    tokens: Vec<u32>,
    decoded: String,
}

#[derive(Deserialize)]
struct Chat {
    messages: Vec<(String, String)>,
    tokens: Option<Vec<u32>>,
    error: Option<String>,
}

pub fn register(suite: &mut Suite) {
    for name in ["headers", "thinking", "alternating"] {
        suite.once(&format!("model::tokenizer::{name}"), move || {
            let folder = fixtures::root()?.join("tokenizers").join(name);
            check_tokenizer(&Source::open(&folder)?.tokenizer()?, &expected(&folder)?)
        });
    }
    suite.once("model::tokenizer::smollm2", || {
        let (source, folder) = open_smollm2()?;
        check_tokenizer(&source.tokenizer()?, &expected(&folder)?)
    });
    suite.each_path("model::smollm2", smollm2);
}

/// The model, and the folder of what transformers makes of it.
fn open_smollm2() -> Result<(Source, PathBuf)> {
    let folder = fixtures::root()?.join("smollm2");
    Ok((Source::open(fixtures::variable("FERROFUSE_SMOLLM2")?)?, folder))
}

fn expected(folder: &Path) -> Result<Expected> {
    let path = folder.join("expected.json");
    Ok(serde_json::from_slice(&std::fs::read(&path).with_context(|| path.display().to_string())?)?)
}

fn check_tokenizer(tokenizer: &Tokenizer, expected: &Expected) -> Outcome {
    ensure!(!expected.texts.is_empty() && !expected.chats.is_empty(), "the fixture is empty");
    for Text { text, tokens, decoded } in &expected.texts {
        let ours = tokenizer.encode(text)?;
        ensure!(ours == *tokens, "{text:?} gives {ours:?}, not {tokens:?}");
        // The pieces only add up to the text if none holds the U+FFFD of half a character.
        let ours = streamed(tokenizer, &[], tokens)?;
        ensure!(ours == *decoded, "{tokens:?} streams as {ours:?}, not {decoded:?}");
        for (before, rest) in (1..tokens.len()).map(|cut| tokens.split_at(cut)) {
            let start = streamed(tokenizer, &[], before)?;
            if !start.contains(char::REPLACEMENT_CHARACTER) {
                let ours = start + &streamed(tokenizer, before, rest)?;
                ensure!(
                    ours == *decoded,
                    "continued after {before:?}, the text is {ours:?}, not {decoded:?}"
                );
            }
        }
    }
    for Chat { messages, tokens, error } in &expected.chats {
        let pairs: Vec<(&str, &str)> = messages.iter().map(|(role, content)| (&**role, &**content)).collect();
        match (tokenizer.encode_chat(&pairs), tokens, error) {
            (Ok(ours), Some(tokens), _) if ours == *tokens => {}
            (Ok(ours), Some(tokens), _) => {
                let [ours, theirs] = [&ours, tokens].map(|tokens| streamed(tokenizer, &[], tokens));
                bail!("{messages:?} gives other tokens:\n{:?}, not\n{:?}", ours?, theirs?);
            }
            (Err(ours), _, Some(error)) if ours.to_string().contains(error) => {}
            (ours, ..) => bail!("{messages:?} gives {ours:?}, not {tokens:?} or {error:?}"),
        }
    }
    Ok(())
}

fn streamed(tokenizer: &Tokenizer, before: &[u32], tokens: &[u32]) -> Result<String> {
    let mut stream = tokenizer.text_stream(before);
    let text = tokens.iter().map(|&token| stream.push(token)).collect::<Result<String, _>>()?;
    Ok(text + &stream.finish()?)
}

/// Greedy decoding gives transformers' tokens, logits and text, and stops where it does.
fn smollm2(target: &Target) -> Outcome {
    let (source, folder) = open_smollm2()?;
    let device = match (target.card, target.arch) {
        (None, _) => target.device.clone(),
        (Some(SimulatedCard::Sm90), ferrofuse::Arch::Sm90a) => {
            Device::simulator(SimulatorOptions::new().checks(false))
        }
        _ => return Err(skip("the simulator runs this model on the Hopper path alone, for time")),
    };
    let (expected, sequence) = (expected(&folder)?, fixtures::sequences(&folder)?.remove(0));
    let tokenizer = source.tokenizer()?;
    let prompt =
        tokenizer.encode_chat(&[("user", &expected.question.context("the fixture has no question")?)])?;
    ensure!(prompt == sequence.prompt, "the prompt is {prompt:?}, not {:?}", sequence.prompt);

    let model = Model::load(&device.stream()?, &source, |_, _| ())?;
    let mut decoder = Decoder::new(&model, &[prompt.len()], 20, Sampling::default())?;
    decoder.prefill(&[prompt])?;
    let (mut tokens, mut logits) = (Vec::new(), Vec::new());
    while let Some(&[token]) = decoder.next_tokens()? {
        tokens.push(token);
        logits.extend(decoder.logits()?);
        if source.eos_tokens().contains(&token) {
            break;
        }
    }
    decoder.check()?;
    let answer = streamed(&tokenizer, &[], &tokens)?;
    ensure!(
        tokens == sequence.tokens && Some(&answer) == expected.answer.as_ref(),
        "the answer is {answer:?}"
    );
    sequence.check(&logits)
}
