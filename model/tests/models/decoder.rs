//! The decoder on made-up weights, which needs no fixtures.

use anyhow::{Result, ensure};
use ferrofuse::{DType, bf16};
use ferrofuse_model::{Config, Decoder, Model, Sampling};
use ferrofuse_tests::{Outcome, Suite, Target};

const SMALL: &str = r#"{"model_type": "qwen3", "num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 96,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "vocab_size": 203,
    "max_position_embeddings": 300}"#;

pub fn register(suite: &mut Suite) {
    suite.each_path("model::decoder::running_ahead_changes_nothing", running_ahead);
    suite.each_path("model::decoder::seeds", seeds);
    suite.each_path("model::decoder::benchmark_graphs_match_generation", benchmark_graphs);
    suite.each_path("model::decoder::refusals", refusals);
    suite.each_path("model::decoder::an_overflow_at_one_step_is_an_error", overflow);
    suite.each_path("model::decoder::made_up_weights_can_be_quantised", quantised);
    suite.alone("model::decoder::memory_is_weights_cache_and_activations", memory);
}

fn small_model(target: &Target) -> Result<Model> {
    made_up(target, SMALL)
}

/// A tensor's values depend only on its name.
fn made_up(target: &Target, config: &str) -> Result<Model> {
    let stream = target.stream()?;
    Ok(Model::from_fn(&stream, Config::from_json(config)?, |name, mut tensor| {
        let mut random = fastrand::Rng::with_seed(
            name.bytes().fold(0, |hash, byte| hash % 1_000_003 * 131 + u64::from(byte)),
        );
        let centre = if name.ends_with("norm.weight") { 1.0 } else { 0.0 };
        let values = std::iter::repeat_with(|| bf16::from_f32(centre + (random.f32() - 0.5) / 2.0));
        tensor.copy_from_slice(&stream, &values.take(tensor.len()).collect::<Vec<_>>())
    })?)
}

fn prompt(len: usize) -> Vec<u32> {
    (0..len as u32).map(|position| (position * 37 + len as u32) % 203).collect()
}

/// The tokens of every step.
fn generate(decoder: &mut Decoder<'_>, lens: &[usize]) -> Result<Vec<Vec<u32>>> {
    decoder.prefill(&lens.iter().map(|&len| prompt(len)).collect::<Vec<_>>())?;
    let mut steps = Vec::new();
    while let Some(tokens) = decoder.next_tokens()? {
        steps.push(tokens.to_vec());
    }
    decoder.check()?;
    Ok(steps)
}

/// The longer sequence passes the bound of its first graph. A decoder can also be used again.
fn running_ahead(target: &Target) -> Outcome {
    let (model, lens, sampling) = (small_model(target)?, [253, 12], Sampling::default().temperature(1.0));
    let expected = generate(&mut Decoder::new(&model, &lens, 7, sampling)?, &lens)?;
    ensure!(expected.len() == 7, "there were {} steps", expected.len());
    let mut decoder = Decoder::new(&model, &lens, 7, sampling)?.run_ahead(true);
    for _ in 0..2 {
        let steps = generate(&mut decoder, &lens)?;
        ensure!(steps == expected, "running ahead gives {steps:?}, not {expected:?}");
    }
    Ok(())
}

fn seeds(target: &Target) -> Outcome {
    let model = small_model(target)?;
    let run = |sampling| generate(&mut Decoder::new(&model, &[3, 3], 6, sampling)?, &[3, 3]);
    let (greedy, hot) = (run(Sampling::default())?, Sampling::default().temperature(50.0));
    let first = run(hot.seed(1))?;
    ensure!(first == run(hot.seed(1))?, "one seed gave two results");
    ensure!(first != run(hot.seed(2))? && first != greedy, "the seed or the temperature changes nothing");
    ensure!(first.iter().any(|tokens| tokens[0] != tokens[1]), "the sequences of a batch share their draws");
    ensure!(
        first.windows(2).any(|steps| steps[0][0].abs_diff(steps[1][0]) > 20),
        "the steps share their draws"
    );
    ensure!(run(hot.top_k(1))? == greedy && run(hot.top_p(1e-6))? == greedy, "the filters keep too much");
    Ok(())
}

fn benchmark_graphs(target: &Target) -> Outcome {
    let (model, stream, prompt) = (small_model(target)?, target.stream()?, prompt(20));
    let new = || Decoder::new(&model, &[20], 2, Sampling::default());
    let (mut decoder, mut timed) = (new()?, new()?);
    decoder.prefill(&[&prompt])?;
    let mut fed = None;
    while let Some(tokens) = decoder.next_tokens()?.map(<[u32]>::to_vec) {
        let graph = match fed.replace(tokens) {
            None => timed.capture_prefill(&prompt)?,
            Some(tokens) => timed.capture_decode(&tokens)?,
        };
        // SAFETY: only this thread uses the decoder and the model, and they have no raw views.
        unsafe { graph.replay(&stream) }?;
        ensure!(timed.logits()? == decoder.logits()?, "the benchmark's graph gives other logits");
    }
    Ok(timed.check()?)
}

/// The bounds are a few times the formats' own errors, which are 3% and 10%. Unrelated logits are 140% apart.
fn quantised(target: &Target) -> Outcome {
    let logits = |model: &Model| -> Result<Vec<f32>> {
        let mut decoder = Decoder::new(model, &[9], 1, Sampling::default())?;
        generate(&mut decoder, &[9])?;
        Ok(decoder.logits()?)
    };
    let with = |settings: &str| {
        made_up(target, &SMALL.replace('}', &format!(r#", "quantization_config": {settings}}}"#)))
    };
    let expected = logits(&small_model(target)?)?;
    let formats = [
        (r#"{"quant_method": "fp8", "weight_block_size": [128, 128]}"#, DType::Fp8, 0.12),
        (r#"{"quant_method": "fp8"}"#, DType::Fp8, 0.12),
        (r#"{"quant_method": "modelopt", "quant_algo": "NVFP4"}"#, DType::Nvfp4, 0.4),
    ];
    for (settings, dtype, bound) in formats {
        let model = with(settings)?;
        ensure!(model.weight_dtypes() == [dtype, DType::Bf16], "the weights are {:?}", model.weight_dtypes());
        let squares: f32 =
            logits(&model)?.iter().zip(&expected).map(|(found, it)| (found - it).powi(2)).sum();
        let error = (squares / expected.iter().map(|it| it * it).sum::<f32>()).sqrt();
        ensure!(error < bound, "with {settings}, the logits are off by {error}");
    }
    ensure!(
        with(r#"{"quant_method": "awq"}"#)
            .is_err_and(|why| why.to_string().contains("only from checkpoints"))
    );
    Ok(())
}

/// Only token 7 reaches the MLP's huge weights. The cache stays finite, so the step after it has good logits again.
fn overflow(target: &Target) -> Outcome {
    let stream = target.stream()?;
    let model = Model::from_fn(&stream, Config::from_json(SMALL)?, |name, mut tensor| {
        let value = |index: usize| match (name.rsplit('.').nth(1), index / 64, index % 64) {
            (Some("embed_tokens"), token, 0) => f32::from(token == 7),
            (Some("gate_proj" | "up_proj"), _, 0) => 1e30,
            (Some("o_proj"), ..) => 0.0,
            _ => 0.125,
        };
        tensor.copy_from_slice(&stream, &Vec::from_iter((0..tensor.len()).map(value).map(bf16::from_f32)))
    })?;
    let run = |middle: u32| -> Result<_> {
        let mut decoder = Decoder::new(&model, &[2], 3, Sampling::default())?;
        decoder.prefill(&[[1, 2]])?;
        decoder.next_tokens()?;
        for token in [middle, 3] {
            decoder.replace_tokens(&[token])?;
            decoder.next_tokens()?;
        }
        ensure!(decoder.logits()?.iter().all(|logit| logit.is_finite()), "the last step overflowed");
        Ok(decoder.check())
    };
    run(5)??;
    refused(run(7)?, "the logits are not finite")
}

pub fn refused<T>(result: ferrofuse_model::Result<T>, words: &str) -> Outcome {
    let error = result.err().filter(ferrofuse_model::Error::is_bad_input).map(|error| error.to_string());
    ensure!(error.as_ref().is_some_and(|error| error.contains(words)), "{error:?} does not say {words:?}");
    Ok(())
}

fn refusals(target: &Target) -> Outcome {
    let model = small_model(target)?;
    let new = |lens: &[usize], new_tokens| Decoder::new(&model, lens, new_tokens, Sampling::default());
    refused(new(&[], 1), "at least one prompt")?;
    refused(new(&[4, 0], 1), "empty")?;
    refused(new(&[4], 0), "at least one token")?;
    refused(new(&[301], 1), "context of 300")?;
    refused(new(&[300], 2), "context of 300")?;
    refused(new(&[1], usize::MAX), "context of 300")?;
    refused(Decoder::new(&model, &[1], 1, Sampling::default().top_p(2.0)), "top_p")?;

    let mut decoder = new(&[2], 2)?;
    refused(decoder.next_tokens(), "before a prefill")?;
    refused(decoder.prefill(&[[1, 2, 3]]), "made for [2]")?;
    refused(decoder.prefill(&[[1, 203]]), "token id 203")?;
    decoder.prefill(&[[1, 2]])?;
    refused(decoder.replace_tokens(&[1, 2]), "2 tokens")?;
    refused(decoder.replace_tokens(&[203]), "token id 203")?;
    refused(decoder.run_ahead(true).logits(), "runs ahead")
}

/// At SmolLM2's size, where the driver's rounding weighs most.
fn memory(target: &Target) -> Outcome {
    target.require_gpu()?;
    let config = Config::from_json(
        r#"{"model_type": "llama", "num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536,
        "num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152, "tie_word_embeddings": true,
        "max_position_embeddings": 8192}"#,
    )?;
    let (stream, lens) = (target.stream()?, [3000, 40]);
    let needed = config.weight_bytes() + config.decoder_bytes(&lens, 8)?;
    let used = || -> Result<usize> {
        let free = target.device.memory()?.free;
        let model =
            Model::from_fn(&stream, config.clone(), |_, mut tensor| tensor.fill(&stream, bf16::ZERO))?;
        let mut decoder = Decoder::new(&model, &lens, 8, Sampling::default())?;
        generate(&mut decoder, &lens)?;
        Ok(free.saturating_sub(target.device.memory()?.free))
    };
    // The first run also loads the kernels, which stay.
    let used = used().and_then(|_| used())?;
    ensure!(used as f64 <= 1.05 * needed as f64, "{used} bytes are in use, for {needed} that are needed");
    Ok(())
}
