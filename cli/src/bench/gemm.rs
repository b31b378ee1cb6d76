//! A dual GEMM or a linear layer on the benchmark's data.

use std::ops::Range;

use ferrofuse::reference::{self, Pick, Values};
use ferrofuse::{Buffer, DualGemm, Linear, Nvfp4, Operand, Plan, Stream};

use super::data::{Action, Data, Inputs, Needs, Probe, Timed, along, lay_out, shaped};
use super::problem::{Gemm, GemmOp, Quantised};
use crate::failure::Result;

const PROBED_COLUMNS: usize = 40;

impl Gemm {
    /// Where A, gate and up lie, counted in elements, and whether that is in the NVFP4 pools. A linear
    /// layer has the gate's weights alone.
    fn operands(&self) -> [(Range<usize>, bool); 3] {
        let weights = self.groups() * self.n * self.k;
        let [a, gate, up] = lay_out([self.m * self.k, weights, weights]);
        let nvfp4_weights = self.quantised != Quantised::None;
        [(a, self.quantised == Quantised::All), (gate, nvfp4_weights), (up, nvfp4_weights)]
    }

    /// Brings the products to about unit variance, as trained weights do.
    fn alpha(&self) -> f32 {
        (self.k as f32).sqrt().recip()
    }
}

impl Timed for Gemm {
    fn needs(&self) -> Needs {
        let operands = &self.operands()[..=self.projections()];
        let end = |nvfp4| operands.iter().rfind(|it| it.1 == nvfp4).map_or(0, |it| it.0.end);
        Needs { values: end(false), nvfp4: end(true), output: self.m * self.n, ..Needs::default() }
    }

    fn indices(&self, stream: &Stream) -> Result<Vec<Buffer<i32>>> {
        self.offsets
            .iter()
            .map(|offsets| Ok(Buffer::from_slice(stream, offsets, &[offsets.len()])?))
            .collect()
    }

    fn call(
        &self,
        stream: &Stream,
        data: &mut Data,
        indices: &[Buffer<i32>],
        action: Action<'_>,
    ) -> Result<Plan> {
        let Inputs { values, codes, scales, .. } = &data.inputs;
        let operand = |(place, nvfp4): (Range<usize>, bool), rows: &[usize]| -> Result<Operand<'_>> {
            let shape = |per_byte: usize| [rows, &[self.k / per_byte]].concat();
            if !nvfp4 {
                return Ok(values.view(place.start, &shape(1))?.into());
            }
            Ok(Nvfp4::new(
                codes.view(place.start / 2, &shape(2))?,
                scales.view(place.start / 16, &shape(16))?,
            )
            .into())
        };
        let [a, gate, up] = self.operands();
        let weights = &[self.groups(), self.n][usize::from(self.offsets.is_none())..];
        let c = shaped(&mut data.output, &[self.m, self.n])?;
        let (a, gate) = (operand(a, &[self.m])?, operand(gate, weights)?);
        match self.op {
            GemmOp::DualGemm => {
                let call =
                    DualGemm::new(a, gate, operand(up, weights)?, c).alphas(self.alpha(), self.alpha());
                action.apply(stream, indices.iter().fold(call, DualGemm::group_offsets))
            }
            GemmOp::Linear => {
                let call = Linear::new(a, gate, c).alpha(self.alpha());
                action.apply(stream, indices.iter().fold(call, Linear::group_offsets))
            }
        }
    }

    fn probe(&self, inputs: &Inputs, place: f64) -> Result<Probe> {
        let row = along(place, self.m);
        let group =
            self.offsets.as_ref().map_or(0, |it| it.partition_point(|&start| start as usize <= row) - 1);
        // Both edges, and between them columns that differ from probe to probe.
        let inner = (1..PROBED_COLUMNS)
            .map(|step| along((step as f64 - place / 2.0) / PROBED_COLUMNS as f64, self.n));
        let columns: Vec<usize> = [0].into_iter().chain(inner).chain([self.n - 1]).collect();
        let weight_rows: Vec<usize> = columns.iter().map(|column| group * self.n + column).collect();

        let gather = |(place, nvfp4): (Range<usize>, bool), rows: &[usize]| {
            let starts =
                |per_byte: usize| rows.iter().map(move |row| (place.start + row * self.k) / per_byte);
            match nvfp4 {
                true => (
                    Vec::new(),
                    inputs.codes.gather(starts(2), self.k / 2),
                    inputs.scales.gather(starts(16), self.k / 16),
                ),
                false => (inputs.values.gather(starts(1), self.k), Vec::new(), Vec::new()),
            }
        };
        let [a, gate, up] = self.operands();
        let gathered = [gather(a, &[row]), gather(gate, &weight_rows), gather(up, &weight_rows)];
        let [a, gate, up] = gathered.each_ref().map(|(values, codes, scales)| match codes.is_empty() {
            true => Values::Bf16(values),
            false => Values::Nvfp4 { codes, scales },
        });
        let (alpha, sizes) = ([self.alpha()], [1, columns.len(), self.k]);
        let expected = match self.op {
            GemmOp::DualGemm => reference::DualGemm::new(a, gate, up, sizes)
                .alphas(&alpha, &alpha)
                .evaluate(Pick::All, Pick::All),
            GemmOp::Linear => {
                reference::Linear::new(a, gate, sizes).alpha(&alpha).evaluate(Pick::All, Pick::All)
            }
        };
        Ok(Probe {
            places: columns.iter().map(|column| row * self.n + column).collect(),
            expected: expected?,
        })
    }
}
