//! Generating tokens: prefill in chunks, and then one graph replay for each token of the whole batch.

mod attention;
mod bench;
mod cache;
mod forward;
mod memory;
mod sampling;

use attention::WorkLists;
use ferrofuse::{DType, Fault, Graph, PinnedBuffer, Sample, Stream, bf16, f16};
use forward::{Pass, forward};
use memory::{CHUNK, Memory, Sizes};
pub use sampling::Sampling;

use crate::error::{Error, Result, refuse};
use crate::weights::Model;

/// Attention is planned for a bound on the keys, so decode is captured again whenever it passes a multiple of this.
const KEYS_PER_GRAPH: usize = 256;

/// Generates tokens for a batch of prompts of different lengths. The [crate's page](crate) has an example.
#[derive(Debug)]
pub struct Decoder<'m> {
    model: &'m Model,
    /// This stream is never handed out, so only the holder of `&mut self` uses it.
    stream: Stream,
    memory: Memory,
    prompt_lens: Vec<usize>,
    new_tokens: usize,
    sampling: Sampling,
    run_ahead: bool,
    /// The decode step, and the bound on the keys that it was captured for.
    graph: Option<(Graph, usize)>,
    /// The tokens of step `n` are copied to `results[n % 2]`.
    results: [PinnedBuffer<u32>; 2],
    /// The steps that have been queued since the prefill, which is the first, and those handed to the caller.
    queued: usize,
    returned: usize,
}

impl<'m> Decoder<'m> {
    /// Allocates a cache for prompts of these lengths, each followed by up to `new_tokens` tokens.
    pub fn new(
        model: &'m Model,
        prompt_lens: &[usize],
        new_tokens: usize,
        sampling: Sampling,
    ) -> Result<Self> {
        let sizes = Sizes::new(&model.config, prompt_lens, new_tokens)?;
        sampling.check(&model.device)?;
        let stream = model.device.stream()?;
        stream.set_overlapping(true);
        let results = || PinnedBuffer::zeros(&model.device, prompt_lens.len());
        Ok(Self {
            model,
            memory: Memory::new(&stream, &model.config, sizes)?,
            stream,
            prompt_lens: prompt_lens.to_vec(),
            new_tokens,
            sampling,
            run_ahead: false,
            graph: None,
            results: [results()?, results()?],
            queued: 0,
            returned: 0,
        })
    }

    /// Lets [`next_tokens`](Self::next_tokens) queue one step more than it waits for, so that the GPU is not idle
    /// while the caller handles a token. That rules out [`logits`](Self::logits) and
    /// [`replace_tokens`](Self::replace_tokens).
    #[must_use]
    pub fn run_ahead(self, run_ahead: bool) -> Self {
        Self { run_ahead, ..self }
    }

    /// Starts anew from these prompts, whose lengths are those given to [`new`](Self::new).
    pub fn prefill(&mut self, prompts: &[impl AsRef<[u32]>]) -> Result<()> {
        let lens: Vec<usize> = prompts.iter().map(|prompt| prompt.as_ref().len()).collect();
        if lens != self.prompt_lens {
            refuse!(
                "the prompts have the lengths {lens:?}, and the decoder was made for {:?}",
                self.prompt_lens
            );
        }
        prompts.iter().try_for_each(|prompt| self.model.config.check_prompt(prompt.as_ref()))?;

        (self.queued, self.returned) = (0, 0);
        for (sequence, prompt) in prompts.iter().enumerate() {
            for (number, chunk) in prompt.as_ref().chunks(CHUNK).enumerate() {
                let pass = self.place_chunk(sequence, number * CHUNK, chunk)?;
                self.forward(pass, &mut WorkLists::default())?;
            }
        }
        self.memory.place(&self.stream, lens.iter().map(|len| len - 1).enumerate())?;
        self.sample()?;
        self.queue_result()
    }

    /// The next token of each sequence, or `None` after the last. A sequence goes on past its EOS token.
    pub fn next_tokens(&mut self) -> Result<Option<&[u32]>> {
        if self.queued == 0 {
            refuse!("there are no tokens before a prefill");
        }
        if self.returned == self.new_tokens {
            return Ok(None);
        }
        self.returned += 1;
        while self.queued < self.new_tokens.min(self.returned + usize::from(self.run_ahead)) {
            self.queue_step()?;
        }
        Ok(Some(self.results[(self.returned - 1) % 2].as_slice()?))
    }

    /// The logits, `[batch, vocab_size]`, from which the latest tokens were chosen.
    pub fn logits(&self) -> Result<Vec<f32>> {
        self.refuse_if_ahead()?;
        Ok(self.memory.logits.view().slice(1, ..self.model.config.vocab_size)?.to_vec(&self.stream)?)
    }

    /// Goes on from these tokens, one for each sequence, in place of the latest.
    pub fn replace_tokens(&mut self, tokens: &[u32]) -> Result<()> {
        self.refuse_if_ahead()?;
        if tokens.len() != self.prompt_lens.len() {
            refuse!("{} tokens were given for {} sequences", tokens.len(), self.prompt_lens.len());
        }
        tokens.chunks(1).try_for_each(|token| self.model.config.check_prompt(token))?;
        self.memory.set_tokens(&self.stream, tokens)
    }

    /// Waits for the queued work, and fails if any step since the last check met a bad index, or chose a token from
    /// logits that hold NaN or +inf or have no finite value. The tokens from that step on mean nothing.
    pub fn check(&mut self) -> Result<()> {
        match self.memory.status.check(&self.stream) {
            // A bad index may be the cause of bad logits, so it is named if there is one.
            Err(ferrofuse::Error::BadIndex(faults)) if faults.iter().eq([Fault::Logits]) => {}
            other => return Ok(other?),
        }
        let dtype = self.model.dtype();
        Err(Error::BadInput(format!(
            "the logits are not finite: a weight is NaN or infinite, or an activation has overflowed {dtype}"
        )))
    }

    fn refuse_if_ahead(&self) -> Result<()> {
        if self.run_ahead {
            refuse!("a decoder that runs ahead has already gone on from its latest tokens");
        }
        Ok(())
    }

    /// Uploads the chunk of a prompt that begins at position `start`.
    fn place_chunk(&mut self, sequence: usize, start: usize, chunk: &[u32]) -> Result<Pass> {
        let end = start + chunk.len();
        self.memory.set_tokens(&self.stream, chunk)?;
        self.memory.place(&self.stream, (start..end).map(|position| (sequence, position)))?;
        let logits = end == self.prompt_lens[sequence];
        Ok(Pass { first_sequence: sequence, sequences: 1, q_len: chunk.len(), max_kv_len: end, logits })
    }

    /// The pass that feeds back each sequence's new token number `step`, counted from 1.
    fn decode_pass(&self, step: usize) -> Pass {
        let keys = self.prompt_lens.iter().max().unwrap_or(&0) + step;
        let max_kv_len = keys.next_multiple_of(KEYS_PER_GRAPH).min(self.memory.sizes.longest());
        Pass { first_sequence: 0, sequences: self.prompt_lens.len(), q_len: 1, max_kv_len, logits: true }
    }

    /// Queues one decode step. Its graph leaves on the device all that the next replay needs.
    fn queue_step(&mut self) -> Result<()> {
        let pass = self.decode_pass(self.queued);
        if self.graph.as_ref().is_none_or(|(_, max_kv_len)| *max_kv_len != pass.max_kv_len) {
            let graph = self.capture(pass, Memory::advance)?;
            self.graph = Some((graph, pass.max_kv_len));
        }
        let (graph, _) = self.graph.as_ref().expect("it was just captured");
        // SAFETY: the graph writes only this decoder's buffers, which `&mut self` keeps from other threads, and reads
        // besides only the model's, which nothing writes while it is borrowed. It has no raw views.
        unsafe { graph.replay(&self.stream) }?;
        self.queue_result()
    }

    /// Captures `first`, a forward pass, and the choice of the next tokens.
    fn capture(
        &mut self,
        pass: Pass,
        first: fn(&mut Memory, &Stream) -> ferrofuse::Result<()>,
    ) -> Result<Graph> {
        let stream = self.stream.clone();
        let new =
            if self.model.dtype() == DType::F16 { WorkLists::new::<f16> } else { WorkLists::new::<bf16> };
        // The graph keeps the lists' memory alive.
        let mut work_lists = new(self.model, &mut self.memory, pass, &stream)?;
        let work = || {
            first(&mut self.memory, &self.stream)?;
            self.forward(pass, &mut work_lists)?;
            self.sample()
        };
        // SAFETY: the stream is private to this decoder, which `&mut self` keeps from other threads.
        Ok(unsafe { stream.capture(work) }?)
    }

    fn forward(&mut self, pass: Pass, work_lists: &mut WorkLists) -> ferrofuse::Result<()> {
        let forward = if self.model.dtype() == DType::F16 { forward::<f16> } else { forward::<bf16> };
        forward(self.model, &mut self.memory, work_lists, pass, &self.stream)
    }

    /// Chooses each sequence's next token. Its position makes each draw a new one.
    fn sample(&mut self) -> ferrofuse::Result<()> {
        let (Memory { logits, tokens, positions, status, .. }, batch) =
            (&mut self.memory, ..self.prompt_lens.len());
        let logits = logits.view().slice(1, ..self.model.config.vocab_size)?;
        let sample = Sample::new(logits, tokens.view_mut().slice(0, batch)?)
            .counters(positions.view().slice(0, batch)?)
            .status(status);
        self.sampling.configure(sample).run(&self.stream)
    }

    fn queue_result(&mut self) -> Result<()> {
        let tokens = self.memory.tokens.view().slice(0, ..self.prompt_lens.len())?;
        tokens.copy_to_pinned(&self.stream, &mut self.results[self.queued % 2], 0)?;
        self.queued += 1;
        Ok(())
    }
}
