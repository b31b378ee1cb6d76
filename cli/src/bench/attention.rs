//! Attention on the benchmark's data.

use std::ops::Range;

use ferrofuse::reference::{self, Pick};
use ferrofuse::{Buffer, Plan, Stream};

use super::data::{Action, Data, Inputs, Needs, Probe, Timed, along, lay_out, shaped};
use super::problem::{Attention, PAGE};
use crate::failure::Result;
use crate::random::Random;

impl Attention {
    /// Where Q, K and V lie.
    fn operands(&self) -> [Range<usize>; 3] {
        lay_out([self.q_shape(), self.kv_shape(), self.kv_shape()].map(|shape| shape.iter().product()))
    }

    /// A row for each sequence, or nothing if the keys are not paged.
    fn page_table(&self) -> Option<Vec<Vec<i32>>> {
        let lengths = self.paged.as_ref()?;
        let mut pages = Random::new(0).permutation(self.kv_shape()[0]).into_iter();
        let row = |length: &usize| {
            let mut row: Vec<i32> = pages.by_ref().take(length.div_ceil(PAGE)).collect();
            row.resize(self.keys.div_ceil(PAGE), -1);
            row
        };
        Some(lengths.iter().map(row).collect())
    }
}

impl Timed for Attention {
    fn needs(&self) -> Needs {
        let [q, _, v] = self.operands();
        Needs { values: v.end, output: q.len(), ..Needs::default() }
    }

    fn indices(&self, stream: &Stream) -> Result<Vec<Buffer<i32>>> {
        let Some(table) = self.page_table() else { return Ok(Vec::new()) };
        let lengths: Vec<i32> = (0..self.batch).map(|sequence| self.length(sequence) as i32).collect();
        Ok(vec![
            Buffer::from_slice(stream, &lengths, &[self.batch])?,
            Buffer::from_slice(stream, &table.concat(), &[self.batch, table[0].len()])?,
        ])
    }

    fn call(
        &self,
        stream: &Stream,
        data: &mut Data,
        indices: &[Buffer<i32>],
        action: Action<'_>,
    ) -> Result<Plan> {
        let (values, [q, k, v]) = (&data.inputs.values, self.operands());
        let (q_shape, kv_shape) = (self.q_shape(), self.kv_shape());
        let (q, k, v) = (
            values.view(q.start, &q_shape)?,
            values.view(k.start, &kv_shape)?,
            values.view(v.start, &kv_shape)?,
        );
        let mut call = ferrofuse::Attention::new(q, k, v, shaped(&mut data.output, &q_shape)?)
            .causal(self.causal)
            .window(self.window, None);
        if let [lengths, table] = indices {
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
            Some(table) => table[sequence][key / PAGE] as usize * PAGE + key % PAGE,
            None => sequence * self.keys + key,
        };
        let visible = self.visible(sequence, query);
        let row = ((sequence * self.queries + query) * self.q_heads + head) * size;
        let [q, k, v] = self.operands();
        let q = inputs.values.gather([q.start + row].into_iter(), size);
        let [k, v] = [k, v].map(|place| {
            inputs.values.gather(
                visible.clone().map(|key| place.start + (slot(key) * self.kv_heads + kv_head) * size),
                size,
            )
        });
        let problem = reference::Attention::new(&q, &k, &v, [1, 1, 1, size], [1, visible.len(), 1, size]);
        Ok(Probe {
            places: (row..row + size).collect(),
            expected: problem.evaluate(Pick::All, Pick::All)?.out,
        })
    }
}
