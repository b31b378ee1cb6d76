//! FlashAttention's calls as custom operations of candle.

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, CudaStorage, CustomOp3, Layout, Result, Shape, Tensor, bail};
use ferrofuse::Attention;

use crate::launch::{Input, Launch, Output, with_type};

/// Attention on `[batch, tokens, heads, head size]` as a [`CustomOp3`] of Q, K and V, as in candle-flash-attn.
#[derive(Clone, Debug)]
pub struct FlashAttn {
    /// What `q · k` is multiplied by.
    pub softmax_scale: f32,
    /// An f32 slope for each query head. A score falls by the slope times the key's distance from the query.
    pub alibi_slopes: Option<Tensor>,
    /// How many keys before its own position a query sees, if not all. The last query lines up with the last key.
    pub window_size_left: Option<usize>,
    /// How many keys after its own position a query sees, if not all. `Some(0)` is causal.
    pub window_size_right: Option<usize>,
    /// A score becomes `cap * tanh(score / cap)`, unless the cap is 0.
    pub softcap: Option<f32>,
}

/// Attention on sequences that lie end to end in `[tokens, heads, head size]`.
pub(crate) struct Ragged {
    pub options: FlashAttn,
    /// The cumulative lengths of the queries and of the keys.
    pub offsets: [Tensor; 2],
    /// There is no such bound on the keys, because candle-flash-attn does not hold sequences to its `max_seqlen_k`.
    pub max_q_len: usize,
    /// Present if K and V are paged caches.
    pub block_table: Option<Tensor>,
    pub spans: Option<Tensor>,
}

impl FlashAttn {
    /// Queues the call with these options, and those that `more` adds.
    fn run<'a, T: Output>(
        &'a self,
        [q, k, v]: [Input<'a>; 3],
        more: impl FnOnce(&mut Launch<'a>, Attention<'a>) -> Result<Attention<'a>>,
    ) -> Result<(CudaStorage, Shape)> {
        let mut launch = Launch::new(q.0.device())?;
        // V's heads may be smaller than Q's.
        let mut shape = q.1.dims().to_vec();
        if let (Some(size), Some(&v_size)) = (shape.last_mut(), v.1.dims().last()) {
            *size = v_size;
        }
        launch.run::<T, _>(shape.into(), |launch, out| {
            let (q, k, v) = (launch.view_of("q", q)?, launch.view_of("k", k)?, launch.view_of("v", v)?);
            let mut call = Attention::new::<T>(q, k, v, out)
                .scale(self.softmax_scale)
                .window(self.window_size_left, self.window_size_right)
                .softcap(self.softcap.unwrap_or(0.0));
            if let Some(slopes) = &self.alibi_slopes {
                call = call.alibi(launch.view::<f32>("alibi_slopes", slopes)?);
            }
            more(launch, call)
        })
    }

    fn forward(&self, inputs: [Input<'_>; 3]) -> Result<(CudaStorage, Shape)> {
        with_type!("q" = inputs[0].0, Float16 T => self.run::<T>(inputs, |_, call| Ok(call)))
    }
}

impl Ragged {
    fn add_indices<'a>(&'a self, launch: &mut Launch<'a>, call: Attention<'a>) -> Result<Attention<'a>> {
        let mut call = call
            .q_offsets(launch.view::<i32>("seqlens_q", &self.offsets[0])?)
            .kv_offsets(launch.view::<i32>("seqlens_k", &self.offsets[1])?)
            .max_q_len(self.max_q_len);
        if let Some(table) = &self.block_table {
            call = call.page_table(launch.view::<i32>("block_table", table)?);
        }
        if let Some(spans) = &self.spans {
            call = call.two_way_spans(launch.view::<i32>("mm_prefix_ranges", spans)?);
        }
        Ok(call)
    }

    fn forward(&self, inputs: [Input<'_>; 3]) -> Result<(CudaStorage, Shape)> {
        with_type!("q" = inputs[0].0, Float16 T => {
            self.options.run::<T>(inputs, |launch, call| self.add_indices(launch, call))
        })
    }
}

macro_rules! custom_op {
    ($op:ty, $name:literal) => {
        impl CustomOp3 for $op {
            fn name(&self) -> &'static str {
                $name
            }

            fn cpu_fwd(
                &self,
                _: &CpuStorage,
                _: &Layout,
                _: &CpuStorage,
                _: &Layout,
                _: &CpuStorage,
                _: &Layout,
            ) -> Result<(CpuStorage, Shape)> {
                bail!("`q` is on Cpu, but it must be on a CUDA device")
            }

            fn cuda_fwd(
                &self,
                q: &CudaStorage,
                q_layout: &Layout,
                k: &CudaStorage,
                k_layout: &Layout,
                v: &CudaStorage,
                v_layout: &Layout,
            ) -> Result<(CudaStorage, Shape)> {
                self.forward([(q, q_layout), (k, k_layout), (v, v_layout)])
            }
        }
    };
}
custom_op!(FlashAttn, "flash-attn");
custom_op!(Ragged, "flash-attn-varlen");
