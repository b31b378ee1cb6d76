//! One forward pass of a whole model with random weights, on the decoder that `generate` runs.

use ferrofuse::{Graph, Stream, bf16};
use ferrofuse_model::{Config, Decoder, Model, Sampling};
use serde_json::json;

use super::data::{Inputs, Needs, POOL_TO_FILL_FROM};
use super::problem::{Format, Pass};
use super::protocol::Memory;
use crate::failure::{Failure, Result};
use crate::random::Random;

/// How far a decode step's logits may be from a prefill's, as a share of their norm. Roundings to bf16 add up to a
/// few hundredths through the layers, and logits that have nothing to do with each other are 1.4 apart.
const LARGEST_RELATIVE_ERROR: f32 = 0.15;

impl Pass {
    pub fn needs(&self) -> Needs {
        Needs { values: POOL_TO_FILL_FROM, weights: POOL_TO_FILL_FROM, ..Needs::default() }
    }

    fn config(&self) -> Result<Config> {
        let model = &self.model;
        let mut config = json!({
            "model_type": "llama",
            "num_hidden_layers": model.layers,
            "hidden_size": model.width,
            "intermediate_size": model.mlp,
            "num_attention_heads": model.q_heads,
            "num_key_value_heads": model.kv_heads,
            "head_dim": model.head_size,
            "vocab_size": model.vocabulary,
            "tie_word_embeddings": model.tied,
            "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-5,
            "rope_theta": 500_000.0,
        });
        match self.format {
            Format::Bf16 => {}
            Format::Fp8 => {
                config["quantization_config"] =
                    json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
            }
            Format::Nvfp4 => {
                config["quantization_config"] = json!({"quant_method": "modelopt", "quant_algo": "NVFP4"});
            }
            Format::Mxfp4 | Format::Int4 => unreachable!("no set has such a model"),
        }
        Ok(Config::from_json(&config.to_string())?)
    }

    /// The prompts' lengths, and the tokens to generate. The prefill gives the first, and a decode step the second.
    fn request(&self) -> (Vec<usize>, usize) {
        if self.queries == 1 {
            (vec![self.keys - 1; self.batch], 2)
        } else {
            (vec![self.keys; self.batch], 1)
        }
    }

    /// The bytes of the weights, the cache and the activations together.
    pub fn bytes_needed(&self) -> Result<usize> {
        let (config, (prompt_lens, new_tokens)) = (self.config()?, self.request());
        Ok(config.weight_bytes() + config.decoder_bytes(&prompt_lens, new_tokens)?)
    }

    fn tokens(&self, seed: usize, count: usize) -> Vec<u32> {
        let mut random = Random::new(seed as u64);
        (0..count).map(|_| random.below(self.model.vocabulary) as u32).collect()
    }

    /// Makes the model, lets `time` replay the graph of the pass, and checks what it can of the result.
    ///
    /// Nothing is kept. Making even 16 GB of weights takes a fraction of a second, and a peer or another variant
    /// then has the GPU's memory to itself.
    pub fn measure(
        &self,
        stream: &Stream,
        inputs: &Inputs,
        cross_check: bool,
        time: impl FnOnce(&Graph) -> Result<Vec<f64>>,
    ) -> Result<(Vec<f64>, Memory)> {
        let free_before = stream.device().memory()?.free;
        let mut tensors = 0;
        let model = Model::from_fn(stream, self.config()?, |name, mut tensor| {
            tensors += 1;
            match name.ends_with("norm.weight") {
                true => tensor.fill(stream, bf16::ONE),
                false => inputs.weights.fill(stream, tensor, tensors),
            }
        })?;

        let (prompt_lens, new_tokens) = self.request();
        let mut decoder = Decoder::new(&model, &prompt_lens, new_tokens, Sampling::default())?;
        decoder.fill_cache(|cache| inputs.values.fill(stream, cache, 0))?;
        let tokens = self.tokens(0, self.batch * self.queries);
        let graph = if self.queries == 1 {
            decoder.capture_decode(&tokens)
        } else {
            decoder.capture_prefill(&tokens)
        }?;
        let micros = time(&graph)?;
        decoder.check()?;
        let in_use = free_before.saturating_sub(stream.device().memory()?.free);

        drop((graph, decoder));
        if cross_check {
            self.cross_check(&model)?;
        }
        Ok((micros, Memory { in_use, needed: self.bytes_needed()? }))
    }

    /// An f64 reference for a whole model would take minutes. But decode and prefill run different kernels, so
    /// each checks the other: at these sizes, they must give the last sequence's last token the same logits.
    fn cross_check(&self, model: &Model) -> Result<()> {
        let sequences: Vec<Vec<u32>> = (0..self.batch).map(|index| self.tokens(index, self.keys)).collect();
        let (prompts, last_tokens): (Vec<&[u32]>, Vec<u32>) =
            sequences.iter().map(|tokens| (&tokens[..self.keys - 1], tokens[self.keys - 1])).unzip();

        let mut decoder = Decoder::new(model, &vec![self.keys - 1; self.batch], 2, Sampling::default())?;
        decoder.prefill(&prompts)?;
        decoder.next_tokens()?;
        decoder.replace_tokens(&last_tokens)?;
        decoder.next_tokens()?;
        let decoded = decoder.logits()?.split_off((self.batch - 1) * self.model.vocabulary);
        drop(decoder);

        let mut decoder = Decoder::new(model, &[self.keys], 1, Sampling::default())?;
        decoder.prefill(&sequences[self.batch - 1..])?;
        decoder.next_tokens()?;
        let error = relative_error(&decoded, &decoder.logits()?);
        if error <= LARGEST_RELATIVE_ERROR {
            return Ok(());
        }
        Err(Failure::Other(format!(
            "wrong result: the logits of decode and of prefill differ by {error:.3} of their norm"
        )))
    }
}

fn relative_error(found: &[f32], expected: &[f32]) -> f32 {
    let difference: f32 =
        found.iter().zip(expected).map(|(found, expected)| (found - expected).powi(2)).sum();
    (difference / expected.iter().map(|x| x * x).sum::<f32>()).sqrt()
}

#[cfg(test)]
mod tests {
    use super::super::data::Data;
    use super::super::problem::{Llama, Problem};
    use super::*;

    #[test]
    fn a_small_model_runs_and_agrees_with_itself() -> Result<()> {
        let (layers, width, mlp, head_size) = (2, 64, 96, 32);
        let model =
            Llama { layers, width, mlp, q_heads: 4, kv_heads: 2, head_size, vocabulary: 100, tied: false };
        let stream = crate::backend::simulator(None).stream()?;
        let passes = [(2, 1), (1, 20)].map(|(batch, queries)| Pass {
            model,
            batch,
            queries,
            keys: 20,
            format: Format::Bf16,
        });
        let data = Data::new(&stream, [Problem::Model(passes[0].clone())].iter())?;
        for pass in passes {
            // SAFETY: this thread alone uses the graph's buffers, and there are no raw views.
            let replay = |graph: &Graph| Ok(unsafe { graph.replay(&stream) }.map(|()| Vec::new())?);
            let (_, memory) = pass.measure(&stream, &data.inputs, true, replay)?;
            assert!(memory.in_use >= memory.needed, "{memory:?}");
        }
        Ok(())
    }
}
