//! Attention on the benchmark's data.

use std::ops::Range;

use ferrofuse::reference::{self, Pick, e4m3};
use ferrofuse::{Buffer, KvScales, Plan, Stream};

use super::data::{Action, Data, Inputs, Needs, Prepared, Probe, Timed, along, lay_out, shaped};
use super::problem::Attention;
use crate::failure::Result;
use crate::random::Random;

impl Attention {
    /// The shapes of Q, K and V as they are stored.
    fn shapes(&self) -> [[usize; 4]; 3] {
        let [outer, inner, heads, _] = self.kv_shape();
        let v_size = if self.v_in_k { self.head_size } else { self.v_head_size };
        [self.q_shape(), self.kv_shape(), [outer, inner, heads, v_size]]
    }

    /// Where they lie. The scales of an FP8 cache are the first two of their pool.
    fn operands(&self) -> [Range<usize>; 3] {
        let [q, k, v] = lay_out(self.shapes().map(|shape| shape.iter().product()));
        [q, k.clone(), if self.v_in_k { k } else { v }]
    }

    fn out_shape(&self) -> [usize; 4] {
        [self.batch, self.queries, self.q_heads, self.v_head_size]
    }

    /// A row for each sequence, or nothing if the keys are not paged.
    fn page_table(&self) -> Option<Vec<Vec<i32>>> {
        let lengths = self.paged.as_ref()?;
        let mut pages = Random::new(0).permutation(self.kv_shape()[0]).into_iter();
        let row = |length: &usize| {
            let mut row: Vec<i32> = pages.by_ref().take(length.div_ceil(self.page)).collect();
            row.resize(self.keys.div_ceil(self.page), -1);
            row
        };
        Some(lengths.iter().map(row).collect())
    }
}

impl Timed for Attention {
    fn needs(&self) -> Needs {
        let [q, _, v] = self.operands();
        let (values, fp8) = if self.fp8 { (q.end, v.end) } else { (v.end, 0) };
        Needs { values, fp8, output: self.out_shape().iter().product(), ..Needs::default() }
    }

    fn prepare(&self, stream: &Stream, _: &Inputs) -> Result<Prepared> {
        let Some(table) = self.page_table() else { return Ok(Prepared::default()) };
        let lengths: Vec<i32> = (0..self.batch).map(|sequence| self.length(sequence) as i32).collect();
        let indices = vec![
            Buffer::from_slice(stream, &lengths, &[self.batch])?,
            Buffer::from_slice(stream, &table.concat(), &[self.batch, table[0].len()])?,
        ];
        Ok(Prepared { indices, ..Prepared::default() })
    }

    fn call(
        &self,
        stream: &Stream,
        data: &mut Data,
        prepared: &Prepared,
        action: Action<'_>,
    ) -> Result<Plan> {
        let (Inputs { values, fp8, fp8_scales, .. }, [q, k, v]) = (&data.inputs, self.operands());
        let [q_shape, k_shape, v_shape] = self.shapes();
        let (q, out) = (values.view(q.start, &q_shape)?, shaped(&mut data.output, &self.out_shape())?);
        let call = if self.fp8 {
            let scales = KvScales::new(fp8_scales.view(0, &[1])?, fp8_scales.view(1, &[1])?);
            let v = fp8.view(v.start, &v_shape)?.slice(3, ..self.v_head_size)?;
            ferrofuse::Attention::with_fp8_cache(q, fp8.view(k.start, &k_shape)?, v, scales, out)
        } else {
            let v = values.view(v.start, &v_shape)?.slice(3, ..self.v_head_size)?;
            ferrofuse::Attention::new(q, values.view(k.start, &k_shape)?, v, out)
        };
        let mut call = call.causal(self.causal).window(self.window, None);
        if let [lengths, table] = &prepared.indices[..] {
            call = call.kv_lens(lengths).page_table(table).max_kv_len(self.keys);
        }
        action.apply(stream, call)
    }

    fn probe(&self, inputs: &Inputs, place: f64) -> Result<Probe> {
        let [sequence, query, head] =
            [self.batch, self.queries, self.q_heads].map(|count| along(place, count));
        let (size, kv_head) = (self.head_size, head / (self.q_heads / self.kv_heads));
        let table = self.page_table();
        let slot = |key: usize| match &table {
            Some(table) => table[sequence][key / self.page] as usize * self.page + key % self.page,
            None => sequence * self.keys + key,
        };
        let visible = self.visible(sequence, query);
        let (row, v_size) = ((sequence * self.queries + query) * self.q_heads + head, self.v_head_size);
        let (places, shapes) = (self.operands(), self.shapes());
        let q = inputs.values.gather([places[0].start + row * size].into_iter(), size);
        let [k, v] = [(1, size), (2, v_size)].map(|(operand, width)| -> Vec<f32> {
            let start =
                |key| places[operand].start + (slot(key) * self.kv_heads + kv_head) * shapes[operand][3];
            if !self.fp8 {
                return inputs
                    .values
                    .gather(visible.clone().map(start), width)
                    .into_iter()
                    .map(f32::from)
                    .collect();
            }
            let scale = inputs.fp8_scales.gather([operand - 1].into_iter(), 1)[0];
            let codes = inputs.fp8.gather(visible.clone().map(start), width);
            codes.into_iter().map(|code| scale * e4m3::value(code)).collect()
        });
        let mut problem = reference::Attention::new(&q, &k, &v, [1, 1, 1, size], [1, visible.len(), 1, size]);
        problem.v_head_dim = Some(v_size);
        Ok(Probe {
            places: (row * v_size..(row + 1) * v_size).collect(),
            expected: problem.evaluate(Pick::All, Pick::All)?.out,
        })
    }
}
