//! Running an attention case, and judging it.

use anyhow::{Context, Result};
use ferrofuse::reference::{self, Pick};
use ferrofuse::{Attention, Element, KvScales, Plan, Stream, View};

use super::{AttentionCase, Inputs, Keys, Scales};
use crate::{Action, Case, HalfTensor, Halves, Layout, Outcome, REFERENCE_WORK, Random, Tensor};
use crate::{act, every, is_poison, passes, same, set, typed, view};

pub struct Tensors {
    q: HalfTensor,
    cache: Cache,
    out: HalfTensor,
    lse: Option<Tensor<f32>>,
    sinks: Option<Tensor<f32>>,
    half_sinks: Option<HalfTensor>,
    slopes: Option<Tensor<f32>>,
    tree: Option<Tensor<u8>>,
    spans: Option<Tensor<i32>>,
    q_offsets: Option<Tensor<i32>>,
    kv_offsets: Option<Tensor<i32>>,
    kv_lens: Option<Tensor<i32>>,
    page_table: Option<Tensor<i32>>,
}

/// K and V. If V is a view of K, its own tensor is empty.
#[allow(clippy::large_enum_variant, reason = "a case has only one")]
enum Cache {
    Half([HalfTensor; 2]),
    Fp8 { codes: [Tensor<u8>; 2], scales: [Tensor<f32>; 2], numbers: [f32; 2] },
}

pub struct Outputs {
    pub out: Halves,
    /// Empty if the case asks for none.
    pub lse: Vec<f32>,
}

impl Outputs {
    /// Fails unless both have the same bits.
    pub fn same_as(&self, other: &Self) -> Outcome {
        same("out", &self.out.bits, &other.out.bits)?;
        same::<u32>("lse", bytemuck::cast_slice(&self.lse), bytemuck::cast_slice(&other.lse))
    }

    /// The rows of one sequence of `case`.
    pub fn sequence(&self, case: &AttentionCase, index: usize) -> Self {
        let ([_, sq, heads, d], starts) = (case.with_v_head_dim(case.q_shape()), case.q_starts());
        let tokens = starts[index]..starts[index + 1];
        let bits = self.out.bits[tokens.start * heads * d..tokens.end * heads * d].to_vec();
        let lse_offsets = tokens
            .flat_map(|token| (0..heads).map(move |head| (token / sq * heads + head) * sq + token % sq));
        let lse = lse_offsets.filter_map(|offset| self.lse.get(offset).copied()).collect();
        Self { out: Halves { dtype: self.out.dtype, bits }, lse }
    }
}

fn write<T: Element>(stream: &Stream, tensor: &mut Option<Tensor<T>>, data: &Option<Vec<T>>) -> Outcome {
    tensor.iter_mut().zip(data).try_for_each(|(tensor, data)| tensor.write(stream, data))
}

impl Case for AttentionCase {
    type Inputs = Inputs;
    type Tensors = Tensors;
    type Outputs = Outputs;

    fn seed(&self) -> u64 {
        self.seed
    }

    fn inputs(&self) -> Inputs {
        Inputs::new(self)
    }

    fn tensors(&self) -> Tensors {
        let random = &mut Random::new(self.seed);
        let (q_shape, kv_shape, batch) = (self.q_shape(), self.kv_shape(), self.batch());
        let lse_shape = &[q_shape[0], q_shape[2], q_shape[1]][usize::from(self.ragged)..];
        let v_shape = if self.v_in_k { [0; 4] } else { self.with_v_head_dim(kv_shape) };
        let [q_shape, out_shape] =
            &[q_shape, self.with_v_head_dim(q_shape)].map(|shape| shape[usize::from(self.ragged)..].to_vec());
        let kv_shapes =
            [kv_shape, v_shape].map(|shape| shape[usize::from(self.keys == Keys::Ragged)..].to_vec());
        let v_layout = if self.v_in_k { Layout::Dense } else { self.layout };
        let kv_shapes = [(&kv_shapes[0], self.layout), (&kv_shapes[1], v_layout)];
        // Only the 16-bit tensors need 16-byte rows.
        let loose = self.layout.loose();
        let mut indices = |used: bool, shape: &[usize]| used.then(|| Tensor::input(shape, loose, random));
        Tensors {
            q_offsets: indices(self.ragged, &[batch + 1]),
            kv_offsets: indices(self.has_kv_offsets(), &[batch + 1]),
            kv_lens: indices(self.has_lens(), &[batch]),
            page_table: indices(matches!(self.keys, Keys::Paged(_)), &[batch, self.table_width()]),
            q: HalfTensor::input(self.dtype, q_shape, self.layout, random),
            cache: match self.fp8 {
                None => Cache::Half(
                    kv_shapes.map(|(shape, layout)| HalfTensor::input(self.dtype, shape, layout, random)),
                ),
                Some(scales) => {
                    let count = if scales == Scales::PerHead { self.heads.1 } else { 1 };
                    Cache::Fp8 {
                        codes: kv_shapes.map(|(shape, layout)| Tensor::input(shape, layout, random)),
                        scales: [(); 2].map(|()| Tensor::input(&[count], loose, random)),
                        numbers: [1.0; 2],
                    }
                }
            },
            out: HalfTensor::output(self.dtype, out_shape, self.layout, random),
            lse: self.lse.then(|| Tensor::output(lse_shape, loose, random)),
            sinks: (self.sinks && self.sink_type.is_none())
                .then(|| Tensor::input(&[self.heads.0], loose, random)),
            half_sinks: (self.sink_type.filter(|_| self.sinks))
                .map(|dtype| HalfTensor::input(dtype, &[self.heads.0], loose, random)),
            slopes: self.alibi.then(|| Tensor::input(&[self.heads.0], loose, random)),
            tree: self
                .tree
                .then(|| Tensor::input(&[batch, self.tree_size(), self.tree_size()], loose, random)),
            spans: (self.spans > 0).then(|| Tensor::input(&[batch, self.spans, 2], loose, random)),
        }
    }

    fn upload(&self, stream: &Stream, inputs: &Inputs, tensors: &mut Tensors) -> Outcome {
        tensors.q.write(stream, &inputs.q)?;
        match &mut tensors.cache {
            Cache::Half([k, v]) => k.write(stream, &inputs.k).and(v.write(stream, &inputs.v))?,
            Cache::Fp8 { codes, scales, numbers } => {
                let data =
                    inputs.codes(self).zip(inputs.scales.as_ref()).context("the inputs have no scales")?;
                for index in 0..2 {
                    codes[index].write(stream, &data.0[index])?;
                    scales[index].write(stream, &data.1[index])?;
                    numbers[index] = data.1[index][0];
                }
            }
        }
        tensors
            .half_sinks
            .iter_mut()
            .zip(&inputs.sinks)
            .try_for_each(|(sinks, data)| sinks.write(stream, data))?;
        write(stream, &mut tensors.slopes, &inputs.slopes)?;
        write(stream, &mut tensors.tree, &inputs.tree)?;
        write(stream, &mut tensors.spans, &inputs.spans)?;
        write(stream, &mut tensors.sinks, &inputs.sinks)?;
        write(stream, &mut tensors.q_offsets, &inputs.q_offsets)?;
        write(stream, &mut tensors.kv_offsets, &inputs.kv_offsets)?;
        write(stream, &mut tensors.kv_lens, &inputs.kv_lens)?;
        write(stream, &mut tensors.page_table, &inputs.page_table)?;
        tensors.out.poison(stream)?;
        tensors.lse.iter_mut().try_for_each(|lse| lse.poison(stream))
    }

    fn call(&self, tensors: &mut Tensors, action: Action<'_>) -> Result<Plan> {
        let mut call = self.builder(tensors)?;
        set!(call.status(action.status()));
        act!(call, action)
    }

    fn download(&self, stream: &Stream, tensors: &Tensors) -> Result<Outputs> {
        let lse = tensors.lse.as_ref().map(|lse| lse.read(stream)).transpose().context("lse")?;
        Ok(Outputs { out: tensors.out.read(stream).context("out")?, lse: lse.unwrap_or_default() })
    }

    fn verify(&self, inputs: &Inputs, outputs: &Outputs) -> Outcome {
        // Long sequences get a sample of their tokens, at every head; each sequence gets its share.
        let (starts, mut random) = (self.q_starts(), Random::new(self.seed));
        let mut tokens = Vec::new();
        for (&start, &(sq, sk)) in starts.iter().zip(&self.lengths.0) {
            let count = (REFERENCE_WORK / (self.batch() * self.heads.0 * self.d * sk).max(1)).max(2);
            tokens.extend(random.sample(start..start + sq, count));
        }
        self.verify_tokens(inputs, outputs, &tokens)?;

        let (used, width) = (starts[self.batch()], self.heads.0 * self.v_head_dim());
        let finite = |index: usize| index >= used * width || outputs.out.get(index).is_finite();
        every(outputs.out.bits.len(), "elements of out are not finite", finite)?;
        let unused = &outputs.out.bits[used * width..];
        every(unused.len(), "elements after the last sequence were written", |index| {
            unused[index] == u16::MAX
        })?;
        let length = self.q_shape()[1];
        let right = |index: usize| match &outputs.lse[index] {
            lse if self.ragged && index % length >= used => is_poison(lse),
            lse => !lse.is_nan(),
        };
        every(outputs.lse.len(), "elements of lse are NaN, or were written after the last sequence", right)
    }

    fn same_bits(left: &Outputs, right: &Outputs) -> Outcome {
        left.same_as(right)
    }
}

impl AttentionCase {
    /// The call on `tensors`, with all of the case's options.
    pub fn builder<'a>(&self, tensors: &'a mut Tensors) -> Result<Attention<'a>> {
        let Tensors { q, cache, out, lse, sinks, q_offsets, kv_offsets, kv_lens, page_table, .. } = tensors;
        let mut call = match &*cache {
            Cache::Half([k, v]) => {
                typed!((q, k, v, out) => Attention::new(q.view()?, k.view()?, self.values(k, v)?, out.view_mut()?))
            }
            Cache::Fp8 { codes: [k, v], scales, numbers } => {
                let scales = match self.fp8 {
                    Some(Scales::Numbers) => KvScales::new(numbers[0], numbers[1]),
                    _ => KvScales::new(scales[0].view()?, scales[1].view()?),
                };
                let (k, v) = (k.view()?, self.values(k, v)?);
                typed!((q, out) => Attention::with_fp8_cache(q.view()?, k, v, scales, out.view_mut()?))
            }
        };
        if let Some(sinks) = &tensors.half_sinks {
            call = typed!(sinks, sinks => call.half_sinks(sinks.view()?));
        }
        set!(call.chunk(self.chunk).alibi(view(&tensors.slopes)?));
        set!(call.tree_mask(view(&tensors.tree)?).two_way_spans(view(&tensors.spans)?));
        call = call.causal(self.causal).window(self.window.0, self.window.1).batch_invariant(self.invariant);
        set!(call.scale(self.scale).softcap(self.softcap).splits(self.splits));
        set!(
            call.max_q_len(self.bounds.map(|bounds| bounds.0)).max_kv_len(self.bounds.map(|bounds| bounds.1))
        );
        set!(call.lse(lse.as_mut().map(Tensor::view_mut).transpose()?).sinks(view(sinks)?));
        set!(call.q_offsets(view(q_offsets)?).kv_offsets(view(kv_offsets)?));
        set!(call.kv_lens(view(kv_lens)?).page_table(view(page_table)?));
        Ok(call)
    }

    fn values<'a, T: Element>(&self, k: &'a Tensor<T>, v: &'a Tensor<T>) -> Result<View<'a, T>> {
        let keys = k.view()?;
        if self.v_in_k { Ok(keys.slice(keys.shape().len() - 1, ..self.v_head_dim())?) } else { v.view() }
    }

    /// Compares the rows of the query `tokens` with the reference.
    pub fn verify_tokens(&self, inputs: &Inputs, outputs: &Outputs, tokens: &[usize]) -> Outcome {
        let halves = [&inputs.q, &inputs.k, &inputs.v].map(|data| Halves::new(self.dtype, data));
        let ([q, k, v], codes) = (halves.each_ref().map(Halves::values), inputs.codes(self));
        let (q_shape, kv_shape) = (self.q_shape(), self.kv_shape());
        let mut problem = match codes.as_ref().zip(inputs.scales.as_ref()) {
            None => reference::Attention::new(q, k, if self.v_in_k { k } else { v }, q_shape, kv_shape),
            Some(([k, v], [k_scales, v_scales])) => {
                let v = if self.v_in_k { k } else { v };
                reference::Attention::with_fp8_cache(q, (k, k_scales), (v, v_scales), q_shape, kv_shape)
            }
        };
        (problem.v_head_dim, problem.v_in_k, problem.chunk) = (self.dv, self.v_in_k, self.chunk);
        (problem.alibi, problem.tree_mask) = (inputs.slopes.as_deref(), inputs.tree.as_deref());
        problem.two_way_spans = inputs.spans.as_deref();
        (problem.scale, problem.softcap, problem.causal) = (self.scale, self.softcap, self.causal);
        (problem.window_left, problem.window_right) = self.window;
        problem.sinks = inputs.sinks.as_deref();
        (problem.q_offsets, problem.kv_offsets) = (inputs.q_offsets.as_deref(), inputs.kv_offsets.as_deref());
        (problem.kv_lens, problem.page_table) = (inputs.kv_lens.as_deref(), inputs.page_table.as_deref());
        let expected = problem.evaluate(Pick::Only(tokens), Pick::All)?;
        let out = expected.out.compare(outputs.out.values())?;
        if !self.lse {
            return passes("out", &out);
        }
        // Which of the two is wrong tells a fault in the scores from one in the values.
        let lse = expected.lse.compare(&outputs.lse)?;
        passes(&format!("lse: {lse}; out"), &out).and_then(|()| passes(&format!("out: {out}; lse"), &lse))
    }
}
