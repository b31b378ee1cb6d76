//! One layer's keys and values, in the activations' type or in FP8, and the calls that write and read them.

use ferrofuse::{Attention, CacheAppend, Float16, KvScales, Operand, QkvProjection, Result, View, ViewMut};

use crate::weights::Model;

pub(super) struct LayerCache<'a> {
    /// `[pages, PAGE, kv_heads, bytes of a head]`, as is `v`.
    k: ViewMut<'a, u8>,
    v: ViewMut<'a, u8>,
    /// Only FP8 has these.
    scales: Option<KvScales<'a>>,
}

impl<'a> LayerCache<'a> {
    /// `all` is the cache of every layer.
    pub fn new(model: &'a Model, all: &'a mut ViewMut<'_, u8>, layer: usize) -> Result<Self> {
        let (k, v) = all.reborrow().index(0, layer)?.split_at(0, 1)?;
        Ok(Self { k: k.index(0, 0)?, v: v.index(0, 0)?, scales: model.cache_scales(layer)? })
    }

    pub fn projection<'c, T: Float16>(
        &'c mut self,
        x: View<'c, T>,
        weights: Operand<'c>,
        q: ViewMut<'c, T>,
        slots: View<'c, i32>,
    ) -> Result<QkvProjection<'c>> {
        let (k, v) = (self.k.reborrow(), self.v.reborrow());
        Ok(match self.scales {
            Some(scales) => QkvProjection::with_fp8_cache(x, weights, q, k, v, scales, slots),
            None => QkvProjection::new(x, weights, q, k.cast::<T>()?, v.cast::<T>()?, slots),
        })
    }

    pub fn append<'c, T: Float16>(
        &'c mut self,
        [new_k, new_v]: [View<'c, T>; 2],
        slots: View<'c, i32>,
    ) -> Result<CacheAppend<'c>> {
        let (k, v) = (self.k.reborrow(), self.v.reborrow());
        Ok(match self.scales {
            Some(scales) => CacheAppend::with_fp8_cache(new_k, new_v, k, v, scales, slots),
            None => CacheAppend::new(new_k, new_v, k.cast::<T>()?, v.cast::<T>()?, slots),
        })
    }

    pub fn attention<'c, T: Float16>(&'c self, q: View<'c, T>, out: ViewMut<'c, T>) -> Result<Attention<'c>> {
        let (k, v) = (self.k.as_view(), self.v.as_view());
        Ok(match self.scales {
            Some(scales) => Attention::with_fp8_cache(q, k, v, scales, out),
            None => Attention::new(q, k.cast::<T>()?, v.cast::<T>()?, out),
        })
    }
}
