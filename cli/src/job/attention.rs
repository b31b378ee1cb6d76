//! Attention on host tensors.

use ferrofuse::reference::{self, Expected, Pick};
use ferrofuse::{Attention, Plan, Status};
use safetensors::Dtype;

use super::{Elements, Half, Job, Product, Target, Tensor, padded, steps};
use crate::failure::Result;

/// The options are those of [`Attention`].
pub struct AttentionJob<T> {
    pub q: Tensor<T>,
    pub k: Tensor<T>,
    pub v: Tensor<T>,
    pub causal: bool,
    pub scale: Option<f32>,
    pub window: [Option<usize>; 2],
    pub softcap: Option<f32>,
    pub sinks: Option<Tensor<f32>>,
    pub splits: Option<usize>,
    pub kv_lens: Option<Tensor<i32>>,
    pub page_table: Option<Tensor<i32>>,
    pub q_offsets: Option<Tensor<i32>>,
    pub kv_offsets: Option<Tensor<i32>>,
    pub batch_invariant: bool,
}

impl<T> AttentionJob<T> {
    pub fn new(q: Tensor<T>, k: Tensor<T>, v: Tensor<T>) -> Self {
        Self {
            q,
            k,
            v,
            causal: false,
            scale: None,
            window: [None; 2],
            softcap: None,
            sinks: None,
            splits: None,
            kv_lens: None,
            page_table: None,
            q_offsets: None,
            kv_offsets: None,
            batch_invariant: false,
        }
    }

    /// `[B, Hq, Sq]`, or `[Hq, total]` for a ragged Q.
    fn lse_shape(&self) -> Vec<usize> {
        [self.q.back(3), self.q.back(1), self.q.back(2)][usize::from(self.q_offsets.is_some())..].to_vec()
    }

    /// Each sequence's queries, where they differ.
    fn q_lengths(&self) -> Option<Vec<usize>> {
        self.q_offsets.as_ref().map(|offsets| steps(offsets).collect())
    }

    /// Each sequence's keys, where they do not simply fill its room in K.
    fn kv_lengths(&self) -> Option<Vec<usize>> {
        let given = |lens: &Tensor<i32>| lens.data.iter().map(|&len| len.max(0) as usize).collect();
        self.kv_lens.as_ref().map(given).or_else(|| Some(steps(self.kv_offsets.as_ref()?).collect()))
    }
}

/// Applies a builder's method if its argument is there.
fn with<B, A>(builder: B, argument: Option<A>, method: impl FnOnce(B, A) -> B) -> B {
    match argument {
        Some(argument) => method(builder, argument),
        None => builder,
    }
}

impl<T: Half> Job for AttentionJob<T> {
    fn products(&self) -> Vec<Product> {
        vec![
            Product { name: "out", dtype: T::STORED, shape: self.q.shape.clone() },
            Product { name: "lse", dtype: Dtype::F32, shape: self.lse_shape() },
        ]
    }

    fn call(&self, target: Target<'_>) -> Result<(Plan, Vec<Elements>)> {
        let (q, k, v) = (target.place(&self.q)?, target.place(&self.k)?, target.place(&self.v)?);
        let (mut out, mut lse) = (target.zeros::<T>(&self.q.shape)?, target.zeros::<f32>(&self.lse_shape())?);
        let sinks = target.place_any(self.sinks.as_ref())?;
        let indices = [&self.kv_lens, &self.page_table, &self.q_offsets, &self.kv_offsets];
        let indices = indices.iter().map(|it| target.place_any(it.as_ref())).collect::<Result<Vec<_>>>()?;
        let index = |which: usize| indices[which].as_ref().map(|it| it.view()).transpose();

        let mut call = Attention::new(q.view()?, k.view()?, v.view()?, out.view_mut()?)
            .lse(lse.view_mut()?)
            .causal(self.causal)
            .window(self.window[0], self.window[1])
            .batch_invariant(self.batch_invariant);
        call = with(call, self.scale, Attention::scale);
        call = with(call, self.softcap, Attention::softcap);
        call = with(call, self.splits, Attention::splits);
        call = with(call, sinks.as_ref().map(|it| it.view()).transpose()?, Attention::sinks);
        call = with(call, index(0)?, Attention::kv_lens);
        call = with(call, index(1)?, Attention::page_table);
        call = with(call, index(2)?, Attention::q_offsets);
        call = with(call, index(3)?, Attention::kv_offsets);
        call = with(call, self.q_lengths().into_iter().flatten().max(), Attention::max_q_len);
        call = with(call, self.kv_lengths().into_iter().flatten().max(), Attention::max_kv_len);

        let plan = call.plan(target.device())?;
        let Target::Run(stream) = target else { return Ok((plan, Vec::new())) };
        let mut status = Status::new(stream)?;
        call.status(&status).run(stream)?;
        status.check(stream)?;
        Ok((plan, vec![T::erase(out.view()?.to_vec(stream)?), Elements::F32(lse.view()?.to_vec(stream)?)]))
    }

    fn rows(&self) -> usize {
        self.q.leading(2)
    }

    fn flops(&self, tile: [usize; 2]) -> f64 {
        let (ratio, [left, right]) = (self.q.back(1) / self.k.back(1).max(1), self.window);
        let right = if self.causal { Some(0) } else { right };
        let pairs = |queries: usize, keys: usize| {
            // The query in the middle sees about the mean.
            let (before, after) = (keys.saturating_sub(queries / 2), keys.min(queries / 2));
            let visible = before.min(left.unwrap_or(before)) + after.min(right.unwrap_or(after));
            padded(queries * ratio, tile[0]) * padded(visible + 1, tile[1])
        };
        let room = self.page_table.as_ref().map_or(1, |table| table.back(0)).saturating_mul(self.k.back(2));
        let pairs = match (self.q_lengths(), self.kv_lengths()) {
            (Some(queries), Some(keys)) => queries.into_iter().zip(keys).map(|(q, k)| pairs(q, k)).sum(),
            (Some(queries), None) => queries.into_iter().map(|queries| pairs(queries, room)).sum(),
            (None, Some(keys)) => keys.into_iter().map(|keys| pairs(self.q.back(2), keys)).sum(),
            (None, None) => self.q.back(3) as f64 * pairs(self.q.back(2), room),
        };
        4.0 * pairs * (self.k.back(1) * self.k.back(0)) as f64
    }

    fn expected(&self, rows: Pick<'_>) -> Result<Vec<Expected>> {
        fn data<E>(tensor: &Option<Tensor<E>>) -> Option<&[E]> {
            tensor.as_ref().map(|tensor| &tensor.data[..])
        }
        let [q, k, v] = [&self.q, &self.k, &self.v].map(|tensor| T::values(&tensor.data));
        let [q_shape, kv_shape] =
            [&self.q, &self.k].map(|tensor| [3, 2, 1, 0].map(|index| tensor.back(index)));
        let mut problem = reference::Attention::new(q, k, v, q_shape, kv_shape);
        (problem.causal, problem.scale, problem.softcap) = (self.causal, self.scale, self.softcap);
        [problem.window_left, problem.window_right] = self.window;
        problem.sinks = data(&self.sinks);
        (problem.kv_lens, problem.page_table) = (data(&self.kv_lens), data(&self.page_table));
        (problem.q_offsets, problem.kv_offsets) = (data(&self.q_offsets), data(&self.kv_offsets));
        let expected = problem.evaluate(rows, Pick::All)?;
        Ok(vec![expected.out, expected.lse])
    }
}
