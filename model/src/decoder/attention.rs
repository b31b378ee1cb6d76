//! The attention call of a pass, and the work lists that all layers with the same window share.

use std::collections::BTreeSet;

use ferrofuse::{Attention, Float16, Result, Stream, View, ViewMut, WorkList};

use super::forward::Pass;
use super::memory::{Activations, Indices, Memory};
use crate::config::Config;

/// Describes `attended = attention(q, k, v)`, where each query sees the last `window` keys, its own included.
pub(super) fn attention<'a, T: Float16>(
    Activations { q, attended, .. }: &'a mut Activations<'_, T>,
    [k, v]: [View<'a, T>; 2],
    indices: &Indices<'a>,
    pass: Pass,
    window: Option<usize>,
) -> Result<Attention<'a>> {
    let shape = [pass.sequences, pass.q_len, q.shape()[1], q.shape()[2]];
    let call = Attention::new(q.as_view().reshape(&shape)?, k, v, attended.reborrow().reshape(&shape)?)
        .causal(true)
        .window(window.map(|keys| keys - 1), None)
        .page_table(indices.page_table)
        .kv_lens(indices.kv_lens)
        .max_kv_len(pass.max_kv_len)
        .status(indices.status);
    // A prompt's partial results would take more memory than a small model's activations. Splitting would gain little,
    // since only a prompt's last chunk can have few queries and many keys.
    Ok(if pass.q_len > 1 { call.splits(1) } else { call })
}

/// A work list for each size of window. The default has none, and leaves each call to schedule itself.
#[derive(Default)]
pub(super) struct WorkLists(Vec<(Option<usize>, WorkList)>);

impl WorkLists {
    /// This allocates, so it comes before a capture.
    pub fn new<T: Float16>(
        config: &Config,
        memory: &mut Memory,
        pass: Pass,
        stream: &Stream,
    ) -> Result<Self> {
        let (indices, mut activations, cache, _) = memory.views::<T>(config, pass)?;
        let list = |window| {
            let call = attention(&mut activations, any_layer(&cache)?, &indices, pass, window)?;
            Ok((window, WorkList::new(stream, &call)?))
        };
        BTreeSet::from_iter(config.windows.iter().copied())
            .into_iter()
            .map(list)
            .collect::<Result<_>>()
            .map(Self)
    }

    /// Queues dividing this pass's keys among the SMs, where attention needs that done ahead.
    pub fn update<T: Float16>(
        &mut self,
        config: &Config,
        memory: &mut Memory,
        pass: Pass,
        stream: &Stream,
    ) -> Result<()> {
        let (indices, mut activations, cache, _) = memory.views::<T>(config, pass)?;
        self.0.iter_mut().try_for_each(|(window, list)| {
            list.update(stream, &attention(&mut activations, any_layer(&cache)?, &indices, pass, *window)?)
        })
    }

    /// Gives `call` the list for its window.
    pub fn lend<'a>(&'a mut self, window: Option<usize>, call: Attention<'a>) -> Attention<'a> {
        match self.0.iter_mut().find(|(other, _)| *other == window) {
            Some((_, list)) => call.work_list(list),
            None => call,
        }
    }
}

/// A list depends only on the shape of a layer's keys and values.
fn any_layer<'a, T: Float16>(cache: &'a ViewMut<'_, T>) -> Result<[View<'a, T>; 2]> {
    let layer = cache.as_view().index(0, 0)?;
    Ok([layer.index(0, 0)?, layer.index(0, 1)?])
}
