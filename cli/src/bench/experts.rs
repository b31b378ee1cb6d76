//! A mixture of experts on the benchmark's data.

use ferrofuse::reference::{self, Pick};
use ferrofuse::{Buffer, Plan, RouterScores, Routing, Stream};

use super::data::{Action, Data, Inputs, Needs, Prepared, Probe, Timed, along, shaped};
use super::operand::Stored;
use super::problem::{Experts, Format};
use crate::failure::Result;

const PROBED_COLUMNS: usize = 40;
const SCORES: RouterScores = RouterScores::RenormalizedSoftmax;

impl Experts {
    /// Gate, up and down. Their values are about standard normal, so `x` is taken from the pool of small weights, which
    /// gives the same products as the other way round.
    fn weights(&self) -> [Stored; 3] {
        let mut last = Stored::activations(Format::Bf16, [0, 0]);
        [[self.n, self.k], [self.n, self.k], [self.k, self.n]].map(|shape| {
            last = last.then_weights(self.format, Some(self.experts), shape);
            last
        })
    }

    fn x_shape(&self) -> [usize; 2] {
        [self.choices.len(), self.k]
    }

    fn logits(&self, token: usize) -> Vec<f32> {
        let mut logits = vec![-16.0; self.experts];
        for (place, &expert) in self.choices[token].iter().enumerate() {
            logits[expert as usize] = place as f32 / -4.0;
        }
        logits
    }
}

impl Timed for Experts {
    fn needs(&self) -> Needs {
        let elements = self.x_shape().iter().product();
        Needs { weights: elements, ..Needs::of(&self.weights(), elements) }
    }

    fn prepare(&self, stream: &Stream, inputs: &Inputs) -> Result<Prepared> {
        let logits = Vec::from_iter((0..self.choices.len()).flat_map(|token| self.logits(token)));
        let logits = Some(Buffer::from_slice(stream, &logits, &[self.choices.len(), self.experts])?);
        Ok(Prepared { logits, ..Stored::repack_if(self.repacked, &self.weights(), stream, inputs)? })
    }

    fn call(
        &self,
        stream: &Stream,
        data: &mut Data,
        prepared: &Prepared,
        action: Action<'_>,
    ) -> Result<Plan> {
        let logits = prepared.logits.as_ref().expect("they are prepared");
        let routing = Routing::top_k(logits, self.choices[0].len(), SCORES);
        let weights = prepared.weights(&self.weights(), &data.inputs)?;
        let (x, out) =
            (data.inputs.weights.view(0, &self.x_shape())?, shaped(&mut data.output, &self.x_shape())?);
        action.apply(stream, ferrofuse::Experts::new(x, routing, weights[0], weights[1], weights[2], out))
    }

    /// A token's result needs all of its experts' gate and up, so the reference gets only those experts, in order.
    fn probe(&self, inputs: &Inputs, place: f64) -> Result<Probe> {
        let (token, [gate, up, down]) = (along(place, self.choices.len()), self.weights());
        let (chosen, n) = (&self.choices[token], self.n);
        let routed = reference::route(&self.logits(token), [1, self.experts], chosen.len(), SCORES)?;
        let shares = Vec::from_iter(routed.weights.to_vec().into_iter().map(|share| share as f32));
        let rows_of = |rows: usize| {
            Vec::from_iter(
                chosen.iter().flat_map(|&expert| expert as usize * rows..(expert as usize + 1) * rows),
            )
        };
        let rows = [
            gate.rows(inputs, &rows_of(n)),
            up.rows(inputs, &rows_of(n)),
            down.rows(inputs, &rows_of(self.k)),
        ];
        let x = inputs.weights.gather([token * self.k].into_iter(), self.k);
        let ids = Vec::from_iter(0..chosen.len() as i32);
        let projections = [rows[0].values()?, rows[1].values()?, rows[2].values()?];
        let expected =
            reference::Experts::new(&x, (&ids, &shares), projections, [1, chosen.len(), n, self.k])
                .evaluate(Pick::All, Pick::Sample(PROBED_COLUMNS))?;
        Ok(Probe { places: (token * self.k..(token + 1) * self.k).collect(), expected })
    }

    /// Each is costly, so there are only two, or one if there is one token.
    fn probed_places(&self) -> &'static [f64] {
        &[1.0, 0.0][..self.choices.len().min(2)]
    }
}
