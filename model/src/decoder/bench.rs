//! Single forward passes as graphs, for `ferrofuse bench` to time. This is not a stable interface.
//!
//! A replay feeds its sampled tokens to the next, as in generation, but stays at the same positions.

use ferrofuse::{Graph, ViewMut, bf16};

use super::{CHUNK, Decoder};
use crate::error::{Result, refuse};

#[doc(hidden)]
impl Decoder<'_> {
    /// Lets `fill` make up the keys and values of a bf16 model, which it gets as one contiguous vector.
    pub fn fill_cache(
        &mut self,
        fill: impl FnOnce(ViewMut<'_, bf16>) -> ferrofuse::Result<()>,
    ) -> Result<()> {
        Ok(fill(self.memory.cache(&self.model.config)?)?)
    }

    /// The pass that feeds `tokens` to the sequences after their prompts: a decode step without its `Advance`.
    pub fn capture_decode(&mut self, tokens: &[u32]) -> Result<Graph> {
        if self.new_tokens < 2 {
            refuse!("a decode step needs room for two new tokens");
        }
        self.replace_tokens(tokens)?;
        self.memory.place(&self.stream, self.prompt_lens.iter().copied().enumerate())?;
        self.capture(self.decode_pass(1), |_, _| Ok(()))
    }

    /// The prefill of a batch's only prompt, which is one chunk.
    pub fn capture_prefill(&mut self, tokens: &[u32]) -> Result<Graph> {
        if self.prompt_lens != [tokens.len()] || tokens.len() > CHUNK {
            refuse!("a graph holds the prefill of the decoder's only prompt, of up to {CHUNK} tokens");
        }
        let pass = self.place_chunk(0, 0, tokens)?;
        self.capture(pass, |_, _| Ok(()))
    }
}
