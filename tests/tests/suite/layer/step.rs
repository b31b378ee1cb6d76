//! The operations together, as a decode step that feeds itself.

use anyhow::{Result, ensure};
use ferrofuse::{
    Advance, Buffer, Embedding, NormWeights, QkvProjection, RmsNorm, Rope, RopeTable, Sample, Status, Stream,
    bf16,
};
use ferrofuse_tests::{Outcome, Random, Suite, Target, check_all, register, same};

pub fn register(suite: &mut Suite) {
    register!(suite.each_path: overlapping_replays_match_single_calls);
}

const BATCH: usize = 3;
const WIDTH: usize = 64;
const HEADS: usize = 4;
const HEAD_DIM: usize = 32;
/// A token's Q serves as its logits.
const VOCABULARY: usize = HEADS * HEAD_DIM;
const PAGE_SIZE: usize = 4;
const PAGES: usize = 3;
const STEPS: usize = 6;

/// A toy decoder with u32 indices, in which each launch depends on the one before it.
struct Decoder {
    embeddings: Buffer<bf16>,
    weights: Buffer<bf16>,
    norm: Buffer<bf16>,
    angles: Buffer<f32>,
    page_table: Buffer<u32>,
    positions: Buffer<u32>,
    slots: Buffer<u32>,
    tokens: Buffer<u32>,
    hidden: [Buffer<bf16>; 2],
    q: Buffer<bf16>,
    /// K and V are its halves.
    cache: Buffer<bf16>,
    workspace: Buffer<u8>,
    status: Status,
    has_qk_norm: bool,
}

impl Decoder {
    fn new(stream: &Stream, has_qk_norm: bool) -> Result<Self> {
        let mut random = Random::new(0);
        let mut halves = |shape: &[usize]| {
            let values = random.normals(shape.iter().product()).into_iter().map(bf16::from_f32);
            Buffer::from_slice(stream, &Vec::from_iter(values), shape)
        };
        let angles = Random::new(1).normals(PAGES * PAGE_SIZE * HEAD_DIM);
        Ok(Self {
            embeddings: halves(&[VOCABULARY, WIDTH])?,
            weights: halves(&[(HEADS + 2) * HEAD_DIM, WIDTH])?,
            norm: halves(&[WIDTH])?,
            angles: Buffer::from_slice(stream, &angles, &[PAGES * PAGE_SIZE, 2, HEAD_DIM / 2])?,
            page_table: Buffer::from_slice(stream, &[8, 1, 5, 0, 7, 3, 2, 6, 4], &[BATCH, PAGES])?,
            // The first sequence is empty, and the second is padding.
            positions: Buffer::from_slice(stream, &[u32::MAX, 2, 4], &[BATCH])?,
            slots: Buffer::from_slice(stream, &[0, u32::MAX, 0], &[BATCH])?,
            tokens: Buffer::from_slice(stream, &[5, 6, 127], &[BATCH])?,
            hidden: [halves(&[BATCH, WIDTH])?, halves(&[BATCH, WIDTH])?],
            q: halves(&[BATCH, HEADS, HEAD_DIM])?,
            cache: Buffer::zeros(stream, &[2 * BATCH * PAGES, PAGE_SIZE, 1, HEAD_DIM])?,
            workspace: Buffer::zeros(stream, &[1 << 16])?,
            status: Status::new(stream)?,
            has_qk_norm,
        })
    }

    fn step(&mut self, stream: &Stream) -> ferrofuse::Result<()> {
        let (status, [embedded, normalised]) = (&self.status, &mut self.hidden);
        let table = RopeTable::new(self.angles.view().index(1, 0)?, self.angles.view().index(1, 1)?);
        let head_norm = NormWeights::new(self.norm.view().slice(0, ..HEAD_DIM)?, 1e-6);
        let (keys, values) = self.cache.view_mut().split_at(0, BATCH * PAGES)?;

        Embedding::new(&self.embeddings, &self.tokens, &mut *embedded).status(status).run(stream)?;
        RmsNorm::new(&*embedded, NormWeights::new(&self.norm, 1e-6), &mut *normalised).run(stream)?;
        let qkv = QkvProjection::new(&*normalised, &self.weights, &mut self.q, keys, values, &self.slots);
        let qkv = qkv.rope(table, &self.positions).status(status);
        if self.has_qk_norm { qkv.qk_norm(head_norm, head_norm) } else { qkv }
            .run_with(stream, &mut self.workspace)?;
        self.advance(stream)?;
        // This launch must not read the positions early, since the one ahead of it writes them.
        let table = RopeTable::new(self.angles.view().index(1, 1)?, self.angles.view().index(1, 0)?);
        Rope::new(&mut self.q, table, &self.positions).status(&self.status).run(stream)?;
        Sample::new(self.q.view().reshape(&[BATCH, VOCABULARY])?, &mut self.tokens)
            .temperature(8.0)
            .top_k(50)
            .counters(&self.positions)
            .run_with(stream, &mut self.workspace)
    }

    fn advance(&mut self, stream: &Stream) -> ferrofuse::Result<()> {
        Advance::new(&mut self.positions)
            .slots(&mut self.slots, &self.page_table, PAGE_SIZE)
            .status(&self.status)
            .run(stream)
    }

    /// The last tokens, and the bits of the cache.
    fn results(&mut self, stream: &Stream) -> Result<(Vec<u32>, Vec<u16>)> {
        self.status.check(stream)?;
        same("positions", &self.positions.to_vec(stream)?, &[STEPS as u32, 2, 5 + STEPS as u32])?;
        Ok((self.tokens.to_vec(stream)?, self.cache.to_vec(stream)?.into_iter().map(bf16::to_bits).collect()))
    }
}

fn overlapping_replays_match_single_calls(target: &Target) -> Outcome {
    check_all([false, true], |has_qk_norm| {
        let stream = target.stream()?;
        let (mut single, mut replayed) =
            (Decoder::new(&stream, has_qk_norm)?, Decoder::new(&stream, has_qk_norm)?);
        single.advance(&stream)?;
        (0..STEPS).try_for_each(|_| single.step(&stream))?;
        let (tokens, cache) = single.results(&stream)?;
        let written = cache.chunks(HEAD_DIM).filter(|row| row.iter().any(|&bits| bits != 0)).count();
        ensure!(written == 4 * STEPS, "two sequences wrote {written} rows of K and V in {STEPS} steps");

        stream.set_overlapping(true);
        replayed.advance(&stream)?;
        // SAFETY: the stream is this thread's alone.
        let graph = unsafe { stream.capture(|| replayed.step(&stream)) }?;
        // SAFETY: the graph's buffers are this thread's alone, and there are no raw views.
        (0..STEPS).try_for_each(|_| unsafe { graph.replay(&stream) })?;
        let (replayed_tokens, replayed_cache) = replayed.results(&stream)?;
        same("tokens", &replayed_tokens, &tokens).and(same("cache", &replayed_cache, &cache))
    })
}
