//! Decoding on a paged KV cache.

use candle_core::{Result, Tensor, bail};
use ferrofuse::{Attention, KvScales};

use crate::launch::{Launch, Output, tensor, with_type};

/// Causal attention of each sequence's newest tokens to its paged KV cache. Long caches are split over the whole GPU.
#[derive(Clone, Debug)]
#[must_use]
pub struct PagedAttention {
    scale: f32,
    window: Option<usize>,
    softcap: f32,
    sinks: Option<Tensor>,
    fp8_scales: Option<[Tensor; 2]>,
}

impl PagedAttention {
    /// `softmax_scale` is what `q · k` is multiplied by.
    pub fn new(softmax_scale: f32) -> Self {
        Self { scale: softmax_scale, window: None, softcap: 0.0, sinks: None, fp8_scales: None }
    }

    /// A query sees its own key and only `left` keys before it. So a model's `sliding_window` is `left + 1`.
    pub fn window(self, left: usize) -> Self {
        Self { window: Some(left), ..self }
    }

    /// A score becomes `cap * tanh(score / cap)`.
    pub fn softcap(self, cap: f32) -> Self {
        Self { softcap: cap, ..self }
    }

    /// An f32 logit for each query head, which joins the softmax as a key with no value.
    pub fn sinks(self, sinks: Tensor) -> Self {
        Self { sinks: Some(sinks), ..self }
    }

    /// Makes the caches FP8. An element is its code times an f32 scale, of which there is one, or one for each key head.
    pub fn fp8_cache(self, k_scale: Tensor, v_scale: Tensor) -> Self {
        Self { fp8_scales: Some([k_scale, v_scale]), ..self }
    }

    /// `q` is `[batch, new tokens, heads, head size]`, and so is the result. The caches are
    /// `[pages, page size, key heads, head size]`, and already hold the new tokens.
    ///
    /// `block_table` is `[batch, pages of a sequence]` and `kv_lens` is `[batch]`, both u32 or i32. `max_kv_len` bounds
    /// the lengths, and the work is planned for it. A longer sequence gets no meaningful result.
    pub fn forward(
        &self,
        q: &Tensor,
        k_cache: &Tensor,
        v_cache: &Tensor,
        block_table: &Tensor,
        kv_lens: &Tensor,
        max_kv_len: usize,
    ) -> Result<Tensor> {
        with_type!("q" = q, Float16 T => self.run::<T>([q, k_cache, v_cache, block_table, kv_lens], max_kv_len))
    }

    fn run<T: Output>(&self, [q, k, v, table, lens]: [&Tensor; 5], max_kv_len: usize) -> Result<Tensor> {
        let (&[batch, tokens, heads, _], &[_, _, _, v_size]) = (q.dims(), v.dims()) else {
            bail!(
                "`q` has shape {:?} and `v_cache` {:?}, but both must have four dimensions",
                q.dims(),
                v.dims()
            )
        };
        let mut launch = Launch::beside("q", q)?;
        let output = launch.run::<T, _>((batch, tokens, heads, v_size).into(), |launch, out| {
            let q = launch.view::<T>("q", q)?;
            let mut call = match &self.fp8_scales {
                None => {
                    Attention::new(q, launch.view::<T>("k_cache", k)?, launch.view::<T>("v_cache", v)?, out)
                }
                Some([k_scale, v_scale]) => {
                    let scales = KvScales::new(
                        launch.view::<f32>("k_scale", k_scale)?,
                        launch.view::<f32>("v_scale", v_scale)?,
                    );
                    let (k, v) = (launch.view::<u8>("k_cache", k)?, launch.view::<u8>("v_cache", v)?);
                    Attention::with_fp8_cache(q, k, v, scales, out)
                }
            };
            if let Some(sinks) = &self.sinks {
                call = call.sinks(launch.view::<f32>("sinks", sinks)?);
            }
            Ok(call
                .scale(self.scale)
                .window(self.window, Some(0))
                .softcap(self.softcap)
                .page_table(launch.view::<i32>("block_table", table)?)
                .kv_lens(launch.view::<i32>("kv_lens", lens)?)
                .max_kv_len(max_kv_len))
        });
        output.map(tensor)
    }
}
