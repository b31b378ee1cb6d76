//! The memory that all cases share, and what a problem must say to be timed in it.

use std::ops::Range;

use ferrofuse::reference::Expected;
use ferrofuse::{Buffer, Element, Operation, Plan, Stream, View, ViewMut, bf16};

use super::problem::{Pass, Problem};
use crate::failure::{Failure, Result};
use crate::random::Random;

/// A prime, so that no two nearby rows of any width are equal.
const PERIOD: usize = 1_048_573;

/// [`Pool::fill`] copies this many elements at a time.
const FILL_RUN: usize = 1 << 23;
/// The length of a pool that [`Pool::fill`] can take from.
pub const POOL_TO_FILL_FROM: usize = FILL_RUN + PERIOD;

/// Random inputs, made once. The device holds a short pattern many times over, so the host knows every element.
pub struct Pool<T> {
    pattern: Vec<T>,
    buffer: Buffer<T>,
}

impl<T: Element> Pool<T> {
    fn new(stream: &Stream, len: usize, draw: impl FnMut() -> T) -> Result<Self> {
        let pattern: Vec<T> = std::iter::repeat_with(draw).take(len.min(PERIOD)).collect();
        let source = Buffer::from_slice(stream, &pattern, &[pattern.len()])?;
        let mut buffer = Buffer::uninit(stream.device(), &[len])?;
        for start in (0..len).step_by(PERIOD) {
            let count = PERIOD.min(len - start);
            buffer
                .view_mut()
                .slice(0, start..start + count)?
                .copy_from(stream, source.view().slice(0, ..count)?)?;
        }
        Ok(Self { pattern, buffer })
    }

    pub fn view(&self, start: usize, shape: &[usize]) -> Result<View<'_, T>> {
        Ok(self.buffer.view().slice(0, start..start + shape.iter().product::<usize>())?.reshape(shape)?)
    }

    /// Fills a contiguous tensor of any size by copies on the device. Each `salt` gives other values.
    pub fn fill(&self, stream: &Stream, tensor: ViewMut<'_, T>, salt: usize) -> ferrofuse::Result<()> {
        let len = tensor.shape().iter().product();
        let mut tensor = tensor.reshape(&[len])?;
        for (run, start) in (0..len).step_by(FILL_RUN).enumerate() {
            // The copies stay aligned, which makes them faster.
            let (from, count) = (128 * ((331 * salt + 17 * run) % (PERIOD / 128)), FILL_RUN.min(len - start));
            let source = self.buffer.view().slice(0, from..from + count)?;
            tensor.reborrow().slice(0, start..start + count)?.copy_from(stream, source)?;
        }
        Ok(())
    }

    /// The runs of `width` elements at each of `starts`, end to end.
    pub fn gather(&self, starts: impl Iterator<Item = usize>, width: usize) -> Vec<T> {
        let mut elements = Vec::new();
        for start in starts {
            let mut next = start;
            while next < start + width {
                let rest = &self.pattern[next % PERIOD..];
                elements.extend_from_slice(&rest[..rest.len().min(start + width - next)]);
                next += rest.len();
            }
        }
        elements
    }
}

/// Where tensors of these lengths lie in a pool, each as aligned as an allocation of its own would be.
pub fn lay_out<const N: usize>(lengths: [usize; N]) -> [Range<usize>; N] {
    let mut end = 0usize;
    lengths.map(|length| {
        let start = end.next_multiple_of(1 << 14);
        end = start + length;
        start..end
    })
}

pub struct Inputs {
    /// Standard normal.
    pub values: Pool<bf16>,
    pub codes: Pool<u8>,
    pub scales: Pool<u8>,
    /// Normal, with the deviation of 0.02 that a model's weights start from.
    pub weights: Pool<bf16>,
}

/// The elements that a problem takes from each pool, and writes.
#[derive(Clone, Copy, Default)]
pub struct Needs {
    pub values: usize,
    pub nvfp4: usize,
    pub weights: usize,
    pub output: usize,
}

/// Some elements of a result, by their rising places in the output, and what they should be.
pub struct Probe {
    pub places: Vec<usize>,
    pub expected: Expected,
}

/// What to do with a call, besides planning it.
pub enum Action<'a> {
    Plan,
    Run(ViewMut<'a, u8>),
}

impl Action<'_> {
    /// Does this with `call`, and gives its plan.
    pub fn apply(self, stream: &Stream, mut call: impl Operation) -> Result<Plan> {
        if let Self::Run(workspace) = self {
            call.run_with(stream, workspace)?;
        }
        Ok(call.plan(stream.device())?)
    }
}

/// A problem that is one call of one operation.
pub trait Timed: Sync {
    fn needs(&self) -> Needs;

    /// The offsets, lengths or tables that `call` takes.
    fn indices(&self, stream: &Stream) -> Result<Vec<Buffer<i32>>>;

    fn call(
        &self,
        stream: &Stream,
        data: &mut Data,
        indices: &[Buffer<i32>],
        action: Action<'_>,
    ) -> Result<Plan>;

    /// One of a few samples of the result, spread evenly from its first row (0) to its last (1).
    fn probe(&self, inputs: &Inputs, place: f64) -> Result<Probe>;
}

/// How a problem is timed.
pub enum Kind<'a> {
    Call(&'a dyn Timed),
    Model(&'a Pass),
}

impl Problem {
    pub fn kind(&self) -> Kind<'_> {
        match self {
            Self::Gemm(problem) => Kind::Call(problem),
            Self::Attention(problem) => Kind::Call(problem),
            Self::Model(pass) => Kind::Model(pass),
        }
    }

    fn needs(&self) -> Needs {
        match self.kind() {
            Kind::Call(call) => call.needs(),
            Kind::Model(pass) => pass.needs(),
        }
    }
}

/// The index `place` of the way from 0 to `count - 1`.
pub fn along(place: f64, count: usize) -> usize {
    (place * (count - 1) as f64).round() as usize
}

pub struct Data {
    pub inputs: Inputs,
    pub output: Buffer<bf16>,
}

impl Data {
    /// Enough for any one of `problems`.
    pub fn new<'a>(stream: &Stream, problems: impl Iterator<Item = &'a Problem>) -> Result<Self> {
        let needs: Vec<Needs> = problems.map(Problem::needs).collect();
        let most = |need: fn(&Needs) -> usize| needs.iter().map(need).max().unwrap_or(0);
        let mut random = Random::new(0);
        let inputs = Inputs {
            values: Pool::new(stream, most(|it| it.values), || bf16::from_f32(random.normal()))?,
            codes: Pool::new(stream, most(|it| it.nvfp4) / 2, || random.codes())?,
            scales: Pool::new(stream, most(|it| it.nvfp4) / 16, || random.scale())?,
            weights: Pool::new(stream, most(|it| it.weights), || bf16::from_f32(0.02 * random.normal()))?,
        };
        Ok(Self { inputs, output: Buffer::uninit(stream.device(), &[most(|it| it.output)])? })
    }

    pub fn probes(&self, problem: &dyn Timed) -> Result<Vec<Probe>> {
        std::thread::scope(|scope| {
            let probe = |place| scope.spawn(move || problem.probe(&self.inputs, place));
            let threads = [0.0, 0.29, 0.53, 0.77, 1.0].map(probe);
            threads.into_iter().map(|thread| thread.join().expect("a reference panicked")).collect()
        })
    }

    /// Keeps an earlier result from passing for the next.
    pub fn poison(&mut self, stream: &Stream, problem: &dyn Timed) -> Result<()> {
        Ok(self.output.view_mut().slice(0, ..problem.needs().output)?.fill(stream, bf16::NAN)?)
    }

    pub fn check(&self, stream: &Stream, probes: &[Probe]) -> Result<()> {
        for Probe { places, expected } in probes {
            let (first, last) = (places[0], places[places.len() - 1]);
            let span = self.output.view().slice(0, first..=last)?.to_vec(stream)?;
            let comparison =
                expected.compare(&Vec::from_iter(places.iter().map(|place| span[place - first])))?;
            if !comparison.passed() {
                return Err(Failure::Other(format!(
                    "wrong result in the sample from element {first}: {comparison}"
                )));
            }
        }
        Ok(())
    }
}

/// The start of `output`, in this shape.
pub fn shaped<'a>(output: &'a mut Buffer<bf16>, shape: &[usize]) -> Result<ViewMut<'a, bf16>> {
    Ok(output.view_mut().slice(0, ..shape.iter().product::<usize>())?.reshape(shape)?)
}

#[cfg(test)]
mod tests {
    use super::super::problem::{Attention, Gemm, GemmOp, Quantised};
    use super::*;

    /// The benchmark's own calls and samples, at sizes that the simulator can take.
    #[test]
    fn samples_pass_a_true_result_and_fail_a_missing_one() -> Result<()> {
        let gemm =
            |op, quantised, offsets| Problem::Gemm(Gemm { op, m: 20, n: 72, k: 128, quantised, offsets });
        let attention = |queries, window: Option<usize>, paged| {
            let (q_heads, kv_heads, causal) = (4, 2, window.is_some());
            Problem::Attention(Attention {
                batch: 2,
                queries,
                keys: 70,
                q_heads,
                kv_heads,
                head_size: 64,
                causal,
                window,
                paged,
            })
        };
        let problems = [
            gemm(GemmOp::DualGemm, Quantised::None, Some(vec![0, 0, 7, 7, 20])),
            gemm(GemmOp::DualGemm, Quantised::Weights, None),
            gemm(GemmOp::DualGemm, Quantised::All, None),
            gemm(GemmOp::Linear, Quantised::None, None),
            attention(70, Some(9), None),
            attention(1, None, Some(vec![70, 19])),
        ];
        let stream = crate::backend::simulator(None).stream()?;
        let mut data = Data::new(&stream, problems.iter())?;
        for problem in &problems {
            let Kind::Call(timed) = problem.kind() else { unreachable!("none is a model") };
            let probes = data.probes(timed)?;
            data.poison(&stream, timed)?;
            assert!(data.check(&stream, &probes).is_err(), "{problem:?}");
            let indices = timed.indices(&stream)?;
            let plan = timed.call(&stream, &mut data, &indices, Action::Plan)?;
            let mut workspace = Buffer::uninit(stream.device(), &[plan.workspace_bytes()])?;
            timed.call(&stream, &mut data, &indices, Action::Run(workspace.view_mut()))?;
            data.check(&stream, &probes)?;
        }
        Ok(())
    }

    #[test]
    fn the_host_knows_a_pool_across_its_period() -> Result<()> {
        let (stream, mut random) = (crate::backend::simulator(None).stream()?, Random::new(0));
        let pool = Pool::new(&stream, 2 * PERIOD + 50, || random.codes())?;
        let start = 2 * PERIOD - 50;
        assert_eq!(pool.view(start, &[100])?.to_vec(&stream)?, pool.gather([start].into_iter(), 100));
        Ok(())
    }
}
