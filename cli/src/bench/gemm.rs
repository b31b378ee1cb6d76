//! A dual GEMM or a linear layer on the benchmark's data.

use ferrofuse::reference::{self, Pick};
use ferrofuse::{Buffer, DualGemm, Linear, Plan, Stream};

use super::data::{Action, Data, Inputs, Needs, Prepared, Probe, Timed, along, shaped};
use super::operand::Stored;
use super::problem::{Gemm, GemmOp};
use crate::failure::Result;

const PROBED_COLUMNS: usize = 40;

impl Gemm {
    /// A, gate and up. A linear layer has the gate's weights alone.
    fn operands(&self) -> Vec<Stored> {
        let groups = self.offsets.as_ref().map(|_| self.groups());
        let a = Stored::activations(self.a_format(), [self.m, self.k]);
        let gate = a.then_weights(self.format, groups, [self.n, self.k]);
        [a, gate, gate.then_weights(self.format, groups, [self.n, self.k])][..=self.projections()].to_vec()
    }

    /// Brings the products to about unit variance, as trained weights do.
    fn alpha(&self) -> f32 {
        (self.k as f32).sqrt().recip()
    }
}

impl Timed for Gemm {
    fn needs(&self) -> Needs {
        Needs::of(&self.operands(), self.m * self.n)
    }

    fn prepare(&self, stream: &Stream, inputs: &Inputs) -> Result<Prepared> {
        let mut prepared = Stored::repack_if(self.repacked, &self.operands()[1..], stream, inputs)?;
        if let Some(offsets) = &self.offsets {
            prepared.indices.push(Buffer::from_slice(stream, offsets, &[offsets.len()])?);
        }
        Ok(prepared)
    }

    fn call(
        &self,
        stream: &Stream,
        data: &mut Data,
        prepared: &Prepared,
        action: Action<'_>,
    ) -> Result<Plan> {
        let (operands, offsets) = (self.operands(), prepared.indices.iter());
        let (a, weights) =
            (operands[0].operand(&data.inputs)?, prepared.weights(&operands[1..], &data.inputs)?);
        let c = shaped(&mut data.output, &[self.m, self.n])?;
        match self.op {
            GemmOp::DualGemm => {
                let call = DualGemm::new(a, weights[0], weights[1], c).alphas(self.alpha(), self.alpha());
                action.apply(stream, offsets.fold(call, DualGemm::group_offsets))
            }
            GemmOp::Linear => {
                let call = Linear::new(a, weights[0], c).alpha(self.alpha());
                action.apply(stream, offsets.fold(call, Linear::group_offsets))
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

        let rows = |(index, operand): (usize, Stored)| match index {
            0 => operand.rows(inputs, &[row]),
            _ => operand.rows(inputs, &weight_rows),
        };
        let rows = Vec::from_iter(self.operands().into_iter().enumerate().map(rows));
        let (a, gate) = (rows[0].values()?, rows[1].values()?);
        let (alpha, sizes) = ([self.alpha()], [1, columns.len(), self.k]);
        let expected = match self.op {
            GemmOp::DualGemm => reference::DualGemm::new(a, gate, rows[2].values()?, sizes)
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
