//! The forward pass. It only queues operations, so a graph can capture it.

use ferrofuse::{
    DualGemm, Embedding, Experts, Float, Float16, Linear, NormWeights, Result, RmsNorm, Rope, RopeTable,
    Routing, Stream, View, ViewMut,
};

use super::attention::{WorkLists, attention};
use super::cache::LayerCache;
use super::memory::{Activations, Indices, Memory};
use crate::config::{Family, Mixture};
use crate::weights::{GateUp, Layer, Model, Projection, Qkv, Tensor};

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
    let config = &model.config;
    work_lists.update::<T>(model, memory, pass, stream)?;
    let (indices, mut activations, mut cache, logits) = memory.views::<T>(config, pass)?;
    let forward = Forward { model, indices: &indices, stream };

    let embed_tokens = model.view::<T>(&model.layout.embed_tokens)?;
    Embedding::new(embed_tokens, indices.tokens, activations.residual.x.reborrow())
        .scale(if config.family == Family::Gemma3 { (config.hidden_size as f32).sqrt() } else { 1.0 })
        .status(indices.status)
        .run(stream)?;
    for (number, layer) in model.layout.layers.iter().enumerate() {
        let mut cache = LayerCache::new(model, &mut cache, number)?;
        let rope = indices.ropes.index(0, config.layers[number].rope)?;
        let rope = RopeTable::new(rope.index(0, 0)?, rope.index(0, 1)?);
        match &layer.qkv_proj {
            Qkv::Stacked(qkv) => forward.qkv(layer, qkv, rope, &mut cache, &mut activations)?,
            Qkv::Apart(qkv) => forward.qkv_apart(layer, qkv, rope, &mut cache, &mut activations)?,
        }
        let call = attention(model, number, &mut activations, &cache, &indices, pass)?;
        work_lists.lend(config.layers[number].window, call).run(stream)?;
        let attended = flat(activations.attended.reborrow())?;
        forward.add(&mut activations.residual, &layer.o_proj, attended.as_view(), &layer.output_norms[0])?;
        match layer.router.as_ref().zip(config.mixture.as_ref()) {
            Some((router, mixture)) => forward.experts(layer, router, mixture, &mut activations)?,
            None => forward.mlp(layer, &mut activations)?,
        }
    }
    if pass.logits {
        let (x, norm) = forward.input(&mut activations.residual, &model.layout.norm)?;
        let last = x.reshape(&[pass.sequences, pass.q_len, config.hidden_size])?.index(1, pass.q_len - 1)?;
        let lm_head = Linear::new(last, model.operand::<T>(&model.layout.lm_head)?, logits);
        with(lm_head, norm, Linear::rms_norm).run(stream)?;
    }
    Ok(())
}

/// The residual stream, `[rows, hidden_size]`. Models that need neither of the other two have no memory for them.
pub(super) struct Residual<'a, T> {
    pub x: ViewMut<'a, T>,
    /// `x` after a norm that no GEMM applies by itself.
    pub normed: ViewMut<'a, T>,
    /// What the next norm first adds to `x`, if `is_pending`. Gemma normalises it, so no GEMM can add it.
    pub pending: ViewMut<'a, T>,
    pub is_pending: bool,
}

struct Forward<'a> {
    model: &'a Model,
    indices: &'a Indices<'a>,
    stream: &'a Stream,
}

impl<'a> Forward<'a> {
    /// `q, k, v = rope(qk_norm(qkv_proj(norm(x))))`, of which K and V go to the cache.
    fn qkv<T: Float16>(
        &self,
        layer: &Layer,
        qkv: &Projection,
        rope: RopeTable<'_>,
        cache: &mut LayerCache<'_>,
        Activations { residual, q, .. }: &mut Activations<'_, T>,
    ) -> Result<()> {
        let (x, norm) = self.input(residual, &layer.attention_norm)?;
        let call = cache
            .projection(x, self.model.operand::<T>(&qkv.weight)?, q.reborrow(), self.indices.slots)?
            .rope(rope, self.indices.positions)
            .status(self.indices.status);
        let call = with(call, norm, |call, norm| call.rms_norm(norm));
        let call = with(call, self.bias::<T>(qkv)?, |call, bias| call.bias(bias));
        with(call, self.qk_norm::<T>(layer)?, |call, [q, k]| call.qk_norm(q, k)).run(self.stream)
    }

    /// The same, step by step, for projections that cannot be one operand.
    fn qkv_apart<T: Float16>(
        &self,
        layer: &Layer,
        [q_proj, k_proj, v_proj]: &[Projection; 3],
        rope: RopeTable<'_>,
        cache: &mut LayerCache<'_>,
        Activations { residual, q, k, v, attended, .. }: &mut Activations<'_, T>,
    ) -> Result<()> {
        let (Self { indices, stream, .. }, x) = (self, self.normed(residual, &layer.attention_norm)?);
        let norms = self.qk_norm::<T>(layer)?.map_or([None; 2], |norms| norms.map(Some));
        for ((projection, mut heads), norm) in
            [(q_proj, q.reborrow()), (k_proj, k.reborrow())].into_iter().zip(norms)
        {
            if let Some(norm) = norm {
                let mut projected = attended.reborrow().slice(1, ..heads.shape()[1])?;
                self.linear(x, projection, flat(projected.reborrow())?)?.run(stream)?;
                RmsNorm::new(projected.as_view(), norm, heads.reborrow()).run(stream)?;
            } else {
                self.linear(x, projection, flat(heads.reborrow())?)?.run(stream)?;
            }
            Rope::new(heads, rope, indices.positions).status(indices.status).run(stream)?;
        }
        self.linear(x, v_proj, flat(v.reborrow())?)?.run(stream)?;
        cache.append([k.as_view(), v.as_view()], indices.slots)?.status(indices.status).run(stream)
    }

    /// `x += down_proj(activation(gate_proj(h)) * up_proj(h))`, where `h = norm(x)`.
    fn mlp<T: Float16>(
        &self,
        layer: &Layer,
        Activations { residual, gated, .. }: &mut Activations<'_, T>,
    ) -> Result<()> {
        let GateUp::Apart(gate, up) = &layer.gate_up else { unreachable!("only experts are fused") };
        let (x, norm) = self.input(residual, &layer.mlp_norm)?;
        let (gate_weight, up_weight) =
            (self.model.operand::<T>(&gate.weight)?, self.model.operand::<T>(&up.weight)?);
        let call = DualGemm::new(x, gate_weight, up_weight, gated.reborrow())
            .activation(self.model.config.activation);
        let call = with(call, self.bias::<T>(gate)?, DualGemm::gate_bias);
        let call = with(call, self.bias::<T>(up)?, DualGemm::up_bias);
        with(call, norm, DualGemm::rms_norm).run(self.stream)?;
        self.add(residual, &layer.down_proj, gated.as_view(), &layer.output_norms[1])
    }

    /// Adds to each row of `x` the weighted MLPs of the experts that the router chooses for it.
    fn experts<T: Float16>(
        &self,
        layer: &Layer,
        router: &Projection,
        mixture: &Mixture,
        Activations { residual, router_logits, .. }: &mut Activations<'_, T>,
    ) -> Result<()> {
        self.normed(residual, &layer.mlp_norm)?;
        let (h, x) = (residual.normed.as_view(), residual.x.reborrow());
        self.linear(h, router, router_logits.reborrow())?.run(self.stream)?;
        let routing = Routing::top_k(router_logits.as_view(), mixture.top_k, mixture.scores);
        let weights = |projection: &Projection| self.model.operand::<T>(&projection.weight);
        let down = weights(&layer.down_proj)?;
        let call = match &layer.gate_up {
            GateUp::Apart(gate, up) => Experts::new(h, routing, weights(gate)?, weights(up)?, down, x),
            GateUp::Fused(both, layout) => {
                let call = Experts::from_gate_up(h, routing, weights(both)?, *layout, down, x);
                with(call, self.bias::<T>(both)?, Experts::gate_up_bias)
            }
        };
        let call = call.activation(self.model.config.activation).accumulate(true).status(self.indices.status);
        let call = with(call, mixture.limit, Experts::limit);
        with(call, self.bias::<T>(&layer.down_proj)?, Experts::down_bias).run(self.stream)
    }

    /// `x += projection(input)`, or with a norm `x += norm(projection(input))`.
    fn add<T: Float16>(
        &self,
        residual: &mut Residual<'_, T>,
        projection: &Projection,
        input: View<'_, T>,
        norm: &Option<Tensor>,
    ) -> Result<()> {
        let Some(norm) = norm else {
            return self.linear(input, projection, residual.x.reborrow())?.accumulate(true).run(self.stream);
        };
        let Residual { normed: projected, pending, is_pending, .. } = residual;
        self.linear(input, projection, projected.reborrow())?.run(self.stream)?;
        *is_pending = true;
        RmsNorm::new(projected.as_view(), self.model.norm::<T>(norm)?, pending.reborrow()).run(self.stream)
    }

    /// `norm(x)` for a GEMM: its A, and the norm if the GEMM is to apply that.
    fn input<'r, T: Float16>(
        &self,
        residual: &'r mut Residual<'_, T>,
        norm: &Tensor,
    ) -> Result<(View<'r, T>, Option<NormWeights<'a>>)> {
        match residual.is_pending {
            true => Ok((self.normed(residual, norm)?, None)),
            false => Ok((residual.x.as_view(), Some(self.model.norm::<T>(norm)?))),
        }
    }

    /// `norm(x)`, in a launch of its own.
    fn normed<'r, T: Float16>(
        &self,
        residual: &'r mut Residual<'_, T>,
        norm: &Tensor,
    ) -> Result<View<'r, T>> {
        let (Residual { x, normed, pending, is_pending }, norm) = (residual, self.model.norm::<T>(norm)?);
        let mut call = match std::mem::take(is_pending) {
            true => RmsNorm::new(pending.as_view(), norm, normed.reborrow()).residual(x.reborrow()),
            false => RmsNorm::new(x.as_view(), norm, normed.reborrow()),
        };
        call.run(self.stream)?;
        Ok(normed.as_view())
    }

    fn linear<'c, T: Float16>(
        &'c self,
        input: View<'c, T>,
        projection: &Projection,
        out: ViewMut<'c, impl Float>,
    ) -> Result<Linear<'c>> {
        let call = Linear::new(input, self.model.operand::<T>(&projection.weight)?, out);
        Ok(with(call, self.bias::<T>(projection)?, Linear::bias))
    }

    fn bias<T: Float16>(&self, projection: &Projection) -> Result<Option<View<'a, T>>> {
        projection.bias.as_ref().map(|bias| self.model.view(bias)).transpose()
    }

    fn qk_norm<T: Float16>(&self, layer: &Layer) -> Result<Option<[NormWeights<'a>; 2]>> {
        let Some([q, k]) = &layer.qk_norm else { return Ok(None) };
        Ok(Some([self.model.norm::<T>(q)?, self.model.norm::<T>(k)?]))
    }
}

/// Sets an option of a call, if the model has it.
fn with<Call, Value>(call: Call, value: Option<Value>, set: impl FnOnce(Call, Value) -> Call) -> Call {
    match value {
        Some(value) => set(call, value),
        None => call,
    }
}

/// `[rows, heads, head_dim]` as a matrix.
fn flat<T: Float16>(heads: ViewMut<'_, T>) -> Result<ViewMut<'_, T>> {
    let shape = [heads.shape()[0], heads.shape()[1] * heads.shape()[2]];
    heads.reshape(&shape)
}
