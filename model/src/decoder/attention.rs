//! The attention call of a pass, and the work lists that all layers with the same window share.

use std::collections::BTreeMap;

use ferrofuse::{Attention, Float16, Result, Stream, WorkList};

use super::cache::LayerCache;
use super::forward::Pass;
use super::memory::{Activations, Indices, Memory};
use crate::weights::Model;

/// Describes a layer's `attended = attention(q, k, v)`.
pub(super) fn attention<'a, T: Float16>(
    model: &'a Model,
    layer: usize,
    Activations { q, attended, .. }: &'a mut Activations<'_, T>,
    cache: &'a LayerCache<'_>,
    indices: &Indices<'a>,
    pass: Pass,
) -> Result<Attention<'a>> {
    let shape = [pass.sequences, pass.q_len, q.shape()[1], q.shape()[2]];
    let mut call = cache
        .attention(q.as_view().reshape(&shape)?, attended.reborrow().reshape(&shape)?)?
        .causal(true)
        .window(model.config.layers[layer].window.map(|keys| keys - 1), None)
        .page_table(indices.page_table)
        .kv_lens(indices.kv_lens)
        .max_kv_len(pass.max_kv_len)
        .status(indices.status);
    if let Some(scale) = model.config.attention_scale {
        call = call.scale(scale);
    }
    if let Some(sinks) = &model.layout.layers[layer].sinks {
        call = call.half_sinks(model.view::<T>(sinks)?);
    }
    // A prompt's partial results would take more memory than a small model's activations. Splitting would gain little,
    // since only a prompt's last chunk can have few queries and many keys.
    Ok(if pass.q_len > 1 { call.splits(1) } else { call })
}

/// For each size of window, a layer that has it and a work list. The default has none, and leaves each call to
/// schedule itself.
#[derive(Default)]
pub(super) struct WorkLists(BTreeMap<Option<usize>, (usize, WorkList)>);

impl WorkLists {
    /// This allocates, so it comes before a capture.
    pub fn new<T: Float16>(model: &Model, memory: &mut Memory, pass: Pass, stream: &Stream) -> Result<Self> {
        let (indices, mut activations, mut cache, _) = memory.views::<T>(&model.config, pass)?;
        let list = |(window, layer)| {
            let cache = LayerCache::new(model, &mut cache, layer)?;
            let call = attention(model, layer, &mut activations, &cache, &indices, pass)?;
            Ok((window, (layer, WorkList::new(stream, &call)?)))
        };
        let windows = BTreeMap::from_iter(model.config.layers.iter().map(|layer| layer.window).zip(0..));
        windows.into_iter().map(list).collect::<Result<_>>().map(Self)
    }

    /// Queues dividing this pass's keys among the SMs, where attention needs that done ahead.
    pub fn update<T: Float16>(
        &mut self,
        model: &Model,
        memory: &mut Memory,
        pass: Pass,
        stream: &Stream,
    ) -> Result<()> {
        let (indices, mut activations, mut cache, _) = memory.views::<T>(&model.config, pass)?;
        self.0.values_mut().try_for_each(|(layer, list)| {
            let cache = LayerCache::new(model, &mut cache, *layer)?;
            list.update(stream, &attention(model, *layer, &mut activations, &cache, &indices, pass)?)
        })
    }

    /// Gives `call` the list for its window.
    pub fn lend<'a>(&'a mut self, window: Option<usize>, call: Attention<'a>) -> Attention<'a> {
        match self.0.get_mut(&window) {
            Some((_, list)) => call.work_list(list),
            None => call,
        }
    }
}
