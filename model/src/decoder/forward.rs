//! The forward pass. It only queues operations, so a graph can capture it.

use ferrofuse::{
    DualGemm, Embedding, Float16, Linear, QkvProjection, Result, RopeTable, Stream, View, ViewMut,
};

use super::attention::{WorkLists, attention};
use super::memory::{Activations, Indices, Memory};
use crate::weights::{Layer, Model, Projection};

/// Which rows a forward pass computes: one sequence's chunk of a prompt, or one token of every sequence.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pass {
    pub first_sequence: usize,
    pub sequences: usize,
    /// The tokens of each sequence.
    pub q_len: usize,
    /// A bound on every sequence's keys, these tokens included. Attention's kernel is chosen by it.
    pub max_kv_len: usize,
    /// Whether to compute the logits that follow each sequence's last token.
    pub logits: bool,
}

pub(super) fn forward<T: Float16>(
    model: &Model,
    memory: &mut Memory,
    work_lists: &mut WorkLists,
    pass: Pass,
    stream: &Stream,
) -> Result<()> {
    work_lists.update::<T>(&model.config, memory, pass, stream)?;
    let (indices, mut activations, mut cache, logits) = memory.views::<T>(&model.config, pass)?;
    let mut forward = Forward { model, indices: &indices, work_lists, pass, stream };

    let embed_tokens = model.view::<T>(&model.layout.embed_tokens)?;
    Embedding::new(embed_tokens, indices.tokens, activations.x.reborrow())
        .status(indices.status)
        .run(stream)?;
    for (number, layer) in model.layout.layers.iter().enumerate() {
        let (k, v) = cache.reborrow().index(0, number)?.split_at(0, 1)?;
        let window = model.config.windows[number];
        forward.self_attn(layer, window, [k.index(0, 0)?, v.index(0, 0)?], &mut activations)?;
        forward.mlp(layer, &mut activations)?;
    }
    if pass.logits {
        let x = activations.x.as_view().reshape(&[pass.sequences, pass.q_len, model.config.hidden_size])?;
        Linear::new(x.index(1, pass.q_len - 1)?, model.view::<T>(&model.layout.lm_head)?, logits)
            .rms_norm(model.norm::<T>(&model.layout.norm)?)
            .run(stream)?;
    }
    Ok(())
}

struct Forward<'a> {
    model: &'a Model,
    indices: &'a Indices<'a>,
    work_lists: &'a mut WorkLists,
    pass: Pass,
    stream: &'a Stream,
}

impl Forward<'_> {
    /// `x += o_proj(attention(rope(qkv_proj(input_layernorm(x)))))`, which also appends K and V to the cache.
    fn self_attn<T: Float16>(
        &mut self,
        layer: &Layer,
        window: Option<usize>,
        [mut k, mut v]: [ViewMut<'_, T>; 2],
        activations: &mut Activations<'_, T>,
    ) -> Result<()> {
        let Self { model, indices, work_lists, pass, stream } = self;
        let Activations { x, q, .. } = activations;

        let weight = model.view::<T>(&layer.qkv_proj.weight)?;
        let mut qkv =
            QkvProjection::new(x.as_view(), weight, q.reborrow(), k.reborrow(), v.reborrow(), indices.slots)
                .rms_norm(model.norm::<T>(&layer.input_layernorm)?)
                .rope(RopeTable::new(indices.cos, indices.sin), indices.positions)
                .status(indices.status);
        if let Some(bias) = &layer.qkv_proj.bias {
            qkv = qkv.bias(model.view::<T>(bias)?);
        }
        if let Some([q_norm, k_norm]) = &layer.qk_norm {
            qkv = qkv.qk_norm(model.norm::<T>(q_norm)?, model.norm::<T>(k_norm)?);
        }
        qkv.run(stream)?;

        let call = attention(activations, [k.as_view(), v.as_view()], indices, *pass, window)?;
        work_lists.lend(window, call).run(stream)?;

        let Activations { x, attended, .. } = activations;
        let attended =
            attended.as_view().reshape(&[x.shape()[0], model.config.heads * model.config.head_dim])?;
        self.add_projection(x, &layer.o_proj, attended)
    }

    /// `x += down_proj(activation(gate_proj(h)) * up_proj(h))`, where `h = post_attention_layernorm(x)`.
    fn mlp<T: Float16>(
        &self,
        layer: &Layer,
        Activations { x, gated, .. }: &mut Activations<'_, T>,
    ) -> Result<()> {
        let (model, gate, up) = (self.model, &layer.gate_proj, &layer.up_proj);
        let (gate_weight, up_weight) = (model.view::<T>(&gate.weight)?, model.view::<T>(&up.weight)?);
        let mut gate_up = DualGemm::new(x.as_view(), gate_weight, up_weight, gated.reborrow())
            .rms_norm(model.norm::<T>(&layer.post_attention_layernorm)?)
            .activation(model.config.activation);
        if let (Some(gate), Some(up)) = (&gate.bias, &up.bias) {
            gate_up = gate_up.gate_bias(model.view::<T>(gate)?).up_bias(model.view::<T>(up)?);
        }
        gate_up.run(self.stream)?;

        self.add_projection(x, &layer.down_proj, gated.as_view())
    }

    /// `x += projection(input)`.
    fn add_projection<T: Float16>(
        &self,
        x: &mut ViewMut<'_, T>,
        projection: &Projection,
        input: View<'_, T>,
    ) -> Result<()> {
        let mut linear =
            Linear::new(input, self.model.view::<T>(&projection.weight)?, x.reborrow()).accumulate(true);
        if let Some(bias) = &projection.bias {
            linear = linear.bias(self.model.view::<T>(bias)?);
        }
        linear.run(self.stream)
    }
}
