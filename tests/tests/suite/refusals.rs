//! Bad arguments get a typed error that names them, change nothing, and leave the stream usable.
//!
//! These calls have a backend's memory behind them. `host/tests/api/refusals.rs` has the rest of the rules.

use anyhow::{Result, ensure};
use ferrofuse::ArgumentKind::{self, Device, Layout, Overlap, Shape, Type, Value};
use ferrofuse::{Attention, Buffer, DualGemm, Element, Error, Nvfp4, Quantize};
use ferrofuse::{SimulatorOptions, Stream, View, ViewMut, bf16, f16};
use ferrofuse_tests::attention::AttentionCase;
use ferrofuse_tests::{Case, Loaded, Outcome, Suite, Target, every, is_poison, poison, register};

pub fn register(suite: &mut Suite) {
    register!(suite.each_path: dual_gemm, quantize, attention, short_workspace);
}

const POOL: usize = 1 << 16;

/// Zeroed inputs and poisoned outputs, from which views of any shape are cut.
pub struct Bench {
    pub stream: Stream,
    pub halves: Buffer<bf16>,
    pub bytes: Buffer<u8>,
    pub failures: Vec<String>,
}

pub fn cut<'a, T: Element>(pool: &'a Buffer<T>, shape: &[usize]) -> Result<View<'a, T>> {
    Ok(pool.view().slice(0, ..shape.iter().product::<usize>())?.reshape(shape)?)
}

pub fn cut_mut<'a, T: Element>(pool: &'a mut Buffer<T>, shape: &[usize]) -> Result<ViewMut<'a, T>> {
    Ok(pool.view_mut().slice(0, ..shape.iter().product::<usize>())?.reshape(shape)?)
}

impl Bench {
    pub fn new(target: &Target) -> Result<Self> {
        let stream = target.stream()?;
        let (halves, bytes) = (Buffer::zeros(&stream, &[POOL])?, Buffer::zeros(&stream, &[POOL])?);
        Ok(Self { stream, halves, bytes, failures: Vec::new() })
    }

    pub fn output<T: Element>(&self) -> Result<Buffer<T>> {
        Ok(Buffer::from_slice(&self.stream, &[poison(); POOL], &[POOL])?)
    }

    pub fn is_untouched<T: Element>(&self, output: &Buffer<T>) -> Outcome {
        let data = output.to_vec(&self.stream)?;
        every(POOL, "elements were written by a refused call", |index| is_poison(&data[index]))
    }

    /// Reports every refusal that went wrong, and checks that the stream still runs a call.
    pub fn finish(self) -> Outcome {
        ensure!(self.failures.is_empty(), "{}", self.failures.join("\n"));
        let case = AttentionCase::new(&[(1, 5)]);
        case.verify(&case.inputs(), &Loaded::on(self.stream, &case, &case.inputs())?.run()?)
    }
}

/// What is wrong with `result`, unless it is a refusal of this `kind` that names `name`.
pub fn misjudged(result: ferrofuse::Result<()>, name: &str, kind: ArgumentKind) -> Option<String> {
    match &result {
        Err(error @ Error::Argument { argument, kind: found, .. })
            if (*argument, *found) == (name, kind)
                && error.is_bad_input()
                && error.to_string().contains(name) =>
        {
            None
        }
        _ => Some(format!("gave {result:?}, not a {kind:?} error for `{name}`")),
    }
}

/// Runs each call, and notes those that are not refused as stated.
macro_rules! refused {
    ($bench:ident: $($call:expr => $name:literal, $kind:expr;)+) => {$(
        let problem = $crate::refusals::misjudged($call.run(&$bench.stream), $name, $kind);
        $bench.failures.extend(problem.map(|problem| format!("{} {problem}", stringify!($call))));
    )+};
}
pub(crate) use refused;

fn dual_gemm(target: &Target) -> Outcome {
    let mut bench = Bench::new(target)?;
    let (mut out, other_type) = (bench.output::<bf16>()?, Buffer::<f16>::zeros(&bench.stream, &[8, 32])?);
    let elsewhere =
        Buffer::<bf16>::zeros(&ferrofuse::Device::simulator(SimulatorOptions::new()).stream()?, &[4, 32])?;
    let x = |shape: &[usize]| cut(&bench.halves, shape);
    let packed = |values: &[usize], scales: &[usize]| {
        anyhow::Ok(Nvfp4::new(cut(&bench.bytes, values)?, cut(&bench.bytes, scales)?))
    };
    let (a, w, w4) = (x(&[4, 32])?, x(&[8, 32])?, packed(&[8, 16], &[8, 2])?);
    // SAFETY: the call is refused, so nothing is read through this view.
    let inside_c = unsafe { View::<bf16>::from_raw(out.view().address() + 16, &[4, 32], &[32, 1]) }?;
    refused! { bench:
        DualGemm::new(a, w, &other_type, cut_mut(&mut out, &[4, 8])?) => "up", Type;
        DualGemm::new(x(&[32, 4])?.permute(&[1, 0])?, w, w, cut_mut(&mut out, &[4, 8])?) => "a", Layout;
        DualGemm::new(inside_c, w, w, cut_mut(&mut out, &[4, 8])?) => "c", Overlap;
        DualGemm::new(&elsewhere, w, w, cut_mut(&mut out, &[4, 8])?) => "a", Device;
        DualGemm::new(a, packed(&[8, 16], &[0])?, w4, cut_mut(&mut out, &[4, 8])?) => "gate.scales", Shape;
        DualGemm::new(packed(&[4, 16], &[2, 4])?, w4, w4, cut_mut(&mut out, &[4, 8])?) => "a.scales", Shape;
    }
    bench.is_untouched(&out)?;
    bench.finish()
}

fn quantize(target: &Target) -> Outcome {
    let mut bench = Bench::new(target)?;
    let (mut codes, mut scales) = (bench.output::<u8>()?, bench.output::<u8>()?);
    let x = cut(&bench.halves, &[4, 32])?;
    refused! { bench:
        Quantize::with_global_scale(x, cut_mut(&mut codes, &[4, 16])?, cut_mut(&mut scales, &[4, 2])?, 0.0)
            => "global_scale", Value;
    }
    bench.is_untouched(&codes).and(bench.is_untouched(&scales))?;
    bench.finish()
}

fn attention(target: &Target) -> Outcome {
    let mut bench = Bench::new(target)?;
    let mut out = bench.output::<bf16>()?;
    let (q, kv) = (cut(&bench.halves, &[2, 3, 4, 64])?, cut(&bench.halves, &[2, 5, 2, 64])?);
    let spaced = bench.halves.view().strided(0, kv.shape(), &[1280, 256, 128, 2])?;
    refused! { bench:
        Attention::new(q, spaced, kv, cut_mut(&mut out, q.shape())?) => "k", Layout;
        Attention::new(q, kv, kv, out.view_mut().strided(0, q.shape(), &[0, 256, 64, 1])?) => "out", Overlap;
    }
    bench.is_untouched(&out)?;
    bench.finish()
}

fn short_workspace(target: &Target) -> Outcome {
    let bench = Bench::new(target)?;
    let (mut out, kv) = (bench.output::<bf16>()?, cut(&bench.halves, &[1, 1000, 1, 64])?);
    let mut call = Attention::new(kv.slice(1, ..1)?, kv, kv, cut_mut(&mut out, &[1, 1, 1, 64])?).splits(9);
    let bytes = call.plan(&target.device)?.workspace_bytes();
    ensure!(bytes > 0, "more splits than a cluster has CTAs need a workspace");
    let result = call.run_with(&bench.stream, &mut Buffer::zeros(&bench.stream, &[bytes - 1])?);
    let is_right = matches!(result, Err(Error::WorkspaceTooSmall { needed, .. }) if needed == bytes);
    ensure!(is_right, "one byte short of {bytes} gave {result:?}");
    bench.is_untouched(&out)?;
    bench.finish()
}
