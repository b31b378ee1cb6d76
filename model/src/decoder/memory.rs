//! A decoder's device memory: the paged cache, the activations, and the indices that say where a pass is.

use ferrofuse::{Advance, Buffer, Device, Element, Float16, Status, Stream, View, ViewMut};

use super::forward::{Pass, Residual};
use crate::config::{Config, Family, MOST_POSITIONS};
use crate::error::{Result, refuse};
use crate::weights::require_memory;

/// The keys in a page of the cache.
pub(super) const PAGE: usize = 16;
/// The most tokens of a prompt in one forward pass.
pub(super) const CHUNK: usize = 2048;
/// Each activation starts on a multiple of this many bytes.
const ALIGNMENT: usize = 256;

/// The sizes of those [`Activations`] that not every model needs. They are 0 for a model that does not.
struct Widths {
    normed: usize,
    pending: usize,
    kv_heads: usize,
    gated: usize,
    router_logits: usize,
}

impl Widths {
    fn new(config: &Config) -> Self {
        let (is_gemma, mixture) = (config.family == Family::Gemma3, config.mixture.as_ref());
        // Only the checkpoint shows whether its Q, K and V projections are one operand.
        let may_be_apart = config.quantization.is_some();
        let has_mlp = (0..config.layers.len()).any(|layer| mixture.is_none_or(|it| !it.is_in(layer)));
        let only_if = |needed: bool, width: usize| if needed { width } else { 0 };
        Self {
            normed: only_if(is_gemma || mixture.is_some() || may_be_apart, config.hidden_size),
            pending: only_if(is_gemma, config.hidden_size),
            kv_heads: only_if(may_be_apart, config.kv_heads),
            gated: only_if(has_mlp, config.intermediate_size),
            router_logits: mixture.map_or(0, |it| it.experts),
        }
    }
}

/// The sizes that a batch needs.
#[derive(Debug)]
pub(super) struct Sizes {
    /// The pages of each sequence.
    pages: Vec<usize>,
    /// The most rows of any pass.
    rows: usize,
}

impl Sizes {
    pub fn new(config: &Config, prompt_lens: &[usize], new_tokens: usize) -> Result<Self> {
        let Some(&longest) = prompt_lens.iter().max() else { refuse!("a batch needs at least one prompt") };
        if new_tokens == 0 {
            refuse!("a decoder must generate at least one token");
        }
        prompt_lens.iter().try_for_each(|&len| config.check_len(len, new_tokens))?;
        let pages: Vec<usize> = prompt_lens.iter().map(|len| (len + new_tokens - 1).div_ceil(PAGE)).collect();
        let slots = PAGE * pages.iter().sum::<usize>();
        if slots > MOST_POSITIONS {
            refuse!("the cache would need {slots} slots, which 32-bit indices cannot number");
        }
        Ok(Self { pages, rows: longest.min(CHUNK).max(prompt_lens.len()) })
    }

    /// The most keys that any sequence has room for.
    pub fn longest(&self) -> usize {
        PAGE * self.pages.iter().max().unwrap_or(&0)
    }

    /// `[layers, 2, pages, PAGE, kv_heads, bytes of a head]`
    fn cache_shape(&self, config: &Config) -> [usize; 6] {
        let head = if config.fp8_cache { config.head_dim } else { 2 * config.head_dim };
        [config.layers.len(), 2, self.pages.iter().sum(), PAGE, config.kv_heads, head]
    }

    fn cache_bytes(&self, config: &Config) -> usize {
        self.cache_shape(config).into_iter().fold(1, usize::saturating_mul)
    }

    fn activation_bytes(&self, config: &Config) -> usize {
        let Widths { normed, pending, kv_heads, gated, router_logits } = Widths::new(config);
        let (q, kv) = (config.heads * config.head_dim, kv_heads * config.head_dim);
        let halves = [config.hidden_size, normed, pending, q, q, kv, kv, gated, 2 * router_logits];
        halves.iter().map(|width| (2 * self.rows * width).next_multiple_of(ALIGNMENT)).sum()
    }

    /// Rows of logits are padded, so that each is aligned whatever the vocabulary.
    fn logits_shape(&self, config: &Config) -> [usize; 2] {
        [self.pages.len(), config.vocab_size.next_multiple_of(8)]
    }

    pub fn bytes(&self, config: &Config) -> usize {
        let activations = self.activation_bytes(config);
        let logits: usize = self.logits_shape(config).iter().product();
        let (rope, table) =
            (config.ropes.len() * self.longest() * config.head_dim, self.pages.len() * self.longest() / PAGE);
        self.cache_bytes(config).saturating_add(activations + 4 * (logits + rope + table))
    }
}

impl Config {
    /// The bytes of cache and activations that [`Decoder::new`](crate::Decoder::new) takes for these arguments.
    pub fn decoder_bytes(&self, prompt_lens: &[usize], new_tokens: usize) -> Result<usize> {
        Ok(Sizes::new(self, prompt_lens, new_tokens)?.bytes(self))
    }

    /// Refuses, with nothing loaded, a model and a decoder that would not fit the device's free memory together.
    pub fn check_memory(&self, device: &Device, prompt_lens: &[usize], new_tokens: usize) -> Result<()> {
        require_memory(device, self.weight_bytes(), self.decoder_bytes(prompt_lens, new_tokens)?)
    }
}

#[derive(Debug)]
pub(super) struct Memory {
    pub sizes: Sizes,
    /// The activations, and then the cache.
    arena: Buffer<u8>,
    /// For each kind of layer, the cosines and then the sines.
    ropes: Buffer<f32>,
    page_table: Buffer<i32>,
    /// The first page of each sequence. Its others follow.
    first_pages: Vec<usize>,
    /// One of each for every row of a pass.
    pub tokens: Buffer<u32>,
    pub positions: Buffer<i32>,
    slots: Buffer<i32>,
    /// One for every sequence.
    kv_lens: Buffer<i32>,
    pub logits: Buffer<f32>,
    pub status: Status,
}

/// What every layer of a pass reads besides its weights.
pub(super) struct Indices<'a> {
    pub tokens: View<'a, u32>,
    pub positions: View<'a, i32>,
    pub slots: View<'a, i32>,
    pub kv_lens: View<'a, i32>,
    pub page_table: View<'a, i32>,
    /// `[kinds of layers, 2, positions, head_dim / 2]`
    pub ropes: View<'a, f32>,
    pub status: &'a Status,
}

pub(super) struct Activations<'a, T> {
    pub residual: Residual<'a, T>,
    /// `[rows, heads, head_dim]`, as is `attended`.
    pub q: ViewMut<'a, T>,
    pub attended: ViewMut<'a, T>,
    /// `[rows, kv_heads, head_dim]`, as is `v`, for projections that do not write to the cache themselves.
    pub k: ViewMut<'a, T>,
    pub v: ViewMut<'a, T>,
    /// `[rows, intermediate_size]`
    pub gated: ViewMut<'a, T>,
    /// `[rows, experts]`
    pub router_logits: ViewMut<'a, f32>,
}

/// The indices, the activations, the bytes of the whole cache, and the logits of a pass.
type Views<'a, T> = (Indices<'a>, Activations<'a, T>, ViewMut<'a, u8>, ViewMut<'a, f32>);

impl Memory {
    pub fn new(stream: &Stream, config: &Config, sizes: Sizes) -> Result<Self> {
        let (device, batch, table_width) = (stream.device(), sizes.pages.len(), sizes.longest() / PAGE);
        require_memory(device, 0, sizes.bytes(config))?;
        let (mut first_pages, mut table, mut next) = (Vec::new(), Vec::new(), 0);
        for &pages in &sizes.pages {
            first_pages.push(next);
            table.extend((0..table_width).map(|page| if page < pages { (next + page) as i32 } else { -1 }));
            next += pages;
        }
        let arena_bytes = sizes.activation_bytes(config) + sizes.cache_bytes(config);
        let ropes = Vec::from_iter(config.ropes.iter().flat_map(|rope| rope.table(sizes.longest())));
        let ropes_shape = [config.ropes.len(), 2, sizes.longest(), config.head_dim / 2];
        Ok(Self {
            arena: Buffer::uninit(device, &[arena_bytes])?,
            ropes: Buffer::from_slice(stream, &ropes, &ropes_shape)?,
            page_table: Buffer::from_slice(stream, &table, &[batch, table_width])?,
            first_pages,
            tokens: Buffer::zeros(stream, &[sizes.rows])?,
            positions: Buffer::zeros(stream, &[sizes.rows])?,
            slots: Buffer::zeros(stream, &[sizes.rows])?,
            kv_lens: Buffer::zeros(stream, &[batch])?,
            logits: Buffer::zeros(stream, &sizes.logits_shape(config))?,
            status: Status::new(stream)?,
            sizes,
        })
    }

    /// Makes the next pass's rows these pairs of sequence and position. A sequence's last row sets its length.
    pub fn place(&mut self, stream: &Stream, rows: impl Iterator<Item = (usize, usize)>) -> Result<()> {
        let (mut positions, mut slots, mut kv_lens) = (Vec::new(), Vec::new(), vec![0; self.kv_lens.len()]);
        for (sequence, position) in rows {
            positions.push(position as i32);
            slots.push((self.first_pages[sequence] * PAGE + position) as i32);
            kv_lens[sequence] = position as i32 + 1;
        }
        self.positions.view_mut().slice(0, ..positions.len())?.copy_from_slice(stream, &positions)?;
        self.slots.view_mut().slice(0, ..slots.len())?.copy_from_slice(stream, &slots)?;
        Ok(self.kv_lens.copy_from_slice(stream, &kv_lens)?)
    }

    pub fn set_tokens(&mut self, stream: &Stream, tokens: &[u32]) -> Result<()> {
        Ok(self.tokens.view_mut().slice(0, ..tokens.len())?.copy_from_slice(stream, tokens)?)
    }

    /// Queues moving every sequence's row on to its next position.
    pub fn advance(&mut self, stream: &Stream) -> ferrofuse::Result<()> {
        let batch = ..self.kv_lens.len();
        Advance::new(self.positions.view_mut().slice(0, batch)?)
            .kv_lens(&mut self.kv_lens)
            .slots(self.slots.view_mut().slice(0, batch)?, &self.page_table, PAGE)
            .status(&self.status)
            .run(stream)
    }

    pub fn cache<T: Float16>(&mut self, config: &Config) -> ferrofuse::Result<ViewMut<'_, T>> {
        self.arena.view_mut().slice(0, self.sizes.activation_bytes(config)..)?.cast()
    }

    pub fn views<T: Float16>(&mut self, config: &Config, pass: Pass) -> ferrofuse::Result<Views<'_, T>> {
        let rows = pass.sequences * pass.q_len;
        let sequences = pass.first_sequence..pass.first_sequence + pass.sequences;
        let indices = Indices {
            tokens: self.tokens.view().slice(0, ..rows)?,
            positions: self.positions.view().slice(0, ..rows)?,
            slots: self.slots.view().slice(0, ..rows)?,
            kv_lens: self.kv_lens.view().slice(0, sequences.clone())?,
            page_table: self.page_table.view().slice(0, sequences.clone())?,
            ropes: self.ropes.view(),
            status: &self.status,
        };
        let widths = Widths::new(config);
        let (arena, cache) = self.arena.view_mut().split_at(0, self.sizes.activation_bytes(config))?;
        let mut arena = Arena { rest: Some(arena), rows, most_rows: self.sizes.rows };
        let activations = Activations {
            residual: Residual {
                x: arena.take(&[config.hidden_size])?,
                normed: arena.take(&[widths.normed])?,
                pending: arena.take(&[widths.pending])?,
                is_pending: false,
            },
            q: arena.take(&[config.heads, config.head_dim])?,
            attended: arena.take(&[config.heads, config.head_dim])?,
            k: arena.take(&[widths.kv_heads, config.head_dim])?,
            v: arena.take(&[widths.kv_heads, config.head_dim])?,
            gated: arena.take(&[widths.gated])?,
            router_logits: arena.take(&[widths.router_logits])?,
        };
        let logits = self.logits.view_mut().slice(0, sequences)?.slice(1, ..config.vocab_size)?;
        Ok((indices, activations, cache.reshape(&self.sizes.cache_shape(config))?, logits))
    }
}

/// Hands out the activations. Each has room for `most_rows`, so that it lies in the same place in every pass.
struct Arena<'a> {
    rest: Option<ViewMut<'a, u8>>,
    rows: usize,
    most_rows: usize,
}

impl<'a> Arena<'a> {
    fn take<T: Element>(&mut self, row: &[usize]) -> ferrofuse::Result<ViewMut<'a, T>> {
        let width: usize = row.iter().product();
        let bytes = (self.most_rows * width * size_of::<T>()).next_multiple_of(ALIGNMENT);
        let (taken, rest) = self.rest.take().expect("it is put back").split_at(0, bytes)?;
        self.rest = Some(rest);
        taken.cast()?.slice(0, ..self.rows * width)?.reshape(&[&[self.rows], row].concat())
    }
}
