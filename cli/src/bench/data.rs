//! The memory that all cases share, and what a problem must say to be timed in it.

use std::ops::Range;

use ferrofuse::reference::{Expected, e4m3};
use ferrofuse::{Buffer, Element, Operation, Plan, Repacked, Stream, View, ViewMut, bf16};

use super::operand::Stored;
use super::problem::{Format, Pass, Problem};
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
    /// Pairs of 4-bit codes.
    pub codes: Pool<u8>,
    /// Standard normal, times 64.
    pub fp8: Pool<u8>,
    /// The scales of NVFP4, MXFP4, INT4 and FP8. Each brings its values' deviation near 1.
    pub scales: Pool<u8>,
    pub exponents: Pool<u8>,
    pub int4_scales: Pool<bf16>,
    pub fp8_scales: Pool<f32>,
    /// Normal, with the deviation of 0.02 that a model's weights start from.
    pub weights: Pool<bf16>,
}

/// The elements that a problem takes from each pool, and writes.
#[derive(Clone, Copy, Default)]
pub struct Needs {
    pub values: usize,
    pub four_bit: usize,
    pub fp8: usize,
    pub weights: usize,
    pub output: usize,
}

impl Needs {
    /// For a problem that reads these tensors, and writes `output` elements.
    pub fn of(tensors: &[Stored], output: usize) -> Self {
        let end = |formats: &[Format]| {
            tensors.iter().filter(|it| formats.contains(&it.format)).map(Stored::end).max().unwrap_or(0)
        };
        Self {
            values: end(&[Format::Bf16]),
            four_bit: end(&[Format::Nvfp4, Format::Mxfp4, Format::Int4]),
            fp8: end(&[Format::Fp8]),
            weights: 0,
            output,
        }
    }
}

/// What a call takes that is not in the pools.
#[derive(Default)]
pub struct Prepared {
    /// Offsets, lengths or tables.
    pub indices: Vec<Buffer<i32>>,
    pub logits: Option<Buffer<f32>>,
    pub repacked: Vec<Repacked>,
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

    fn prepare(&self, stream: &Stream, inputs: &Inputs) -> Result<Prepared>;

    fn call(&self, stream: &Stream, data: &mut Data, prepared: &Prepared, action: Action<'_>)
    -> Result<Plan>;

    /// One of a few samples of the result, spread evenly from its first row (0) to its last (1).
    fn probe(&self, inputs: &Inputs, place: f64) -> Result<Probe>;

    /// The places of the samples that are checked.
    fn probed_places(&self) -> &'static [f64] {
        &[0.0, 0.29, 0.53, 0.77, 1.0]
    }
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
            Self::Experts(problem) => Kind::Call(problem),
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
        let (mut random, four_bit, fp8) = (Random::new(0), most(|it| it.four_bit), most(|it| it.fp8));
        let inputs = Inputs {
            values: Pool::new(stream, most(|it| it.values), || bf16::from_f32(random.normal()))?,
            codes: Pool::new(stream, four_bit / 2, || random.codes())?,
            scales: Pool::new(stream, four_bit / 16, || random.scale())?,
            exponents: Pool::new(stream, four_bit / 32, || 124 + random.below(3) as u8)?,
            int4_scales: Pool::new(stream, four_bit / 128, || {
                bf16::from_f32(e4m3::value(random.scale()) / 2.0)
            })?,
            fp8: Pool::new(stream, fp8, || e4m3::code(64.0 * random.normal()))?,
            fp8_scales: Pool::new(stream, fp8.div_ceil(16), || e4m3::value(random.scale()) / 32.0)?,
            weights: Pool::new(stream, most(|it| it.weights), || bf16::from_f32(0.02 * random.normal()))?,
        };
        Ok(Self { inputs, output: Buffer::uninit(stream.device(), &[most(|it| it.output)])? })
    }

    pub fn probes(&self, problem: &dyn Timed) -> Result<Vec<Probe>> {
        std::thread::scope(|scope| {
            let probe = |place| scope.spawn(move || problem.probe(&self.inputs, place));
            let threads = Vec::from_iter(problem.probed_places().iter().copied().map(probe));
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
    use super::super::problem::{Attention, Experts, Gemm, GemmOp, Quantised};
    use super::*;

    /// The benchmark's own calls and samples, at sizes that the simulator can take.
    #[test]
    fn samples_pass_a_true_result_and_fail_a_missing_one() -> Result<()> {
        let gemm = |format| Gemm::new(GemmOp::DualGemm, [20, 72, 128], format);
        let gemms = [
            Gemm { offsets: Some(vec![0, 0, 7, 7, 20]), ..gemm(Format::Bf16) },
            Gemm { op: GemmOp::Linear, ..gemm(Format::Bf16) },
            gemm(Format::Nvfp4),
            Gemm { quantised: Quantised::All, ..gemm(Format::Nvfp4) },
            Gemm { quantised: Quantised::All, n: 136, k: 256, ..gemm(Format::Fp8) },
            gemm(Format::Mxfp4),
            Gemm { repacked: true, ..gemm(Format::Int4) },
        ];
        let prefill = Attention::prefill([2, 4, 2, 70, 64], true);
        let decode = Attention { paged: Some(vec![70, 19]), ..Attention::decode([2, 4, 2, 70, 64]) };
        let attentions = [
            Attention { window: Some(9), ..prefill.clone() },
            Attention { queries: 5, v_head_size: 32, ..prefill },
            Attention { fp8: true, ..decode.clone() },
            Attention {
                kv_heads: 1,
                head_size: 576,
                v_head_size: 512,
                v_in_k: true,
                page: 64,
                ..decode.clone()
            },
            decode,
        ];
        let experts = [Format::Bf16, Format::Fp8].map(|format| Experts {
            experts: 3,
            n: 32,
            k: 160,
            format,
            repacked: false,
            choices: vec![vec![2, 0], vec![1, 2]],
        });
        let mut problems = Vec::from(gemms.map(Problem::Gemm));
        problems.extend(attentions.map(Problem::Attention));
        problems.extend(experts.map(Problem::Experts));
        let stream = crate::backend::simulator(None).stream()?;
        let mut data = Data::new(&stream, problems.iter())?;
        for problem in &problems {
            let Kind::Call(timed) = problem.kind() else { unreachable!("none is a model") };
            let probes = data.probes(timed)?;
            data.poison(&stream, timed)?;
            assert!(data.check(&stream, &probes).is_err(), "{problem:?}");
            let prepared = timed.prepare(&stream, &data.inputs)?;
            let plan = timed.call(&stream, &mut data, &prepared, Action::Plan)?;
            let mut workspace = Buffer::uninit(stream.device(), &[plan.workspace_bytes()])?;
            timed.call(&stream, &mut data, &prepared, Action::Run(workspace.view_mut()))?;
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
