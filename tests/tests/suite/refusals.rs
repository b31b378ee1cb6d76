//! Bad arguments get a typed error that names them, change nothing, and leave the stream usable.

use anyhow::{Result, ensure};
use ferrofuse::ArgumentKind::{self, Device, Layout, Overlap, Shape, Type, Value};
use ferrofuse::{
    Attention, Buffer, Dequantize, DualGemm, Element, Error, Merge, Nvfp4, Quantize, ScaleLayout,
};
use ferrofuse::{SimulatorOptions, Stream, View, ViewMut, bf16, f16};
use ferrofuse_tests::attention::AttentionCase;
use ferrofuse_tests::{Case, Loaded, Outcome, Suite, Target, every, is_poison, poison, register};

pub fn register(suite: &mut Suite) {
    register!(suite.each_path: dual_gemm, nvfp4, attention, merge, short_workspace, out_of_memory);
}

const POOL: usize = 1 << 16;

/// Zeroed inputs and poisoned outputs, from which views of any shape are cut.
struct Bench {
    stream: Stream,
    halves: Buffer<bf16>,
    bytes: Buffer<u8>,
    indices: Buffer<i32>,
    floats: Buffer<f32>,
    failures: Vec<String>,
}

fn cut<'a, T: Element>(pool: &'a Buffer<T>, shape: &[usize]) -> Result<View<'a, T>> {
    Ok(pool.view().slice(0, ..shape.iter().product::<usize>())?.reshape(shape)?)
}

fn cut_mut<'a, T: Element>(pool: &'a mut Buffer<T>, shape: &[usize]) -> Result<ViewMut<'a, T>> {
    Ok(pool.view_mut().slice(0, ..shape.iter().product::<usize>())?.reshape(shape)?)
}

impl Bench {
    fn new(target: &Target) -> Result<Self> {
        let stream = target.stream()?;
        let (halves, bytes) = (Buffer::zeros(&stream, &[POOL])?, Buffer::zeros(&stream, &[POOL])?);
        let (indices, floats) = (Buffer::zeros(&stream, &[POOL])?, Buffer::zeros(&stream, &[POOL])?);
        Ok(Self { stream, halves, bytes, indices, floats, failures: Vec::new() })
    }

    fn output<T: Element>(&self) -> Result<Buffer<T>> {
        Ok(Buffer::from_slice(&self.stream, &[poison(); POOL], &[POOL])?)
    }

    fn is_untouched<T: Element>(&self, output: &Buffer<T>) -> Outcome {
        let data = output.to_vec(&self.stream)?;
        every(POOL, "elements were written by a refused call", |index| is_poison(&data[index]))
    }

    /// Reports every refusal that went wrong, and checks that the stream still runs a call.
    fn finish(self) -> Outcome {
        ensure!(self.failures.is_empty(), "{}", self.failures.join("\n"));
        still_works(self.stream)
    }
}

fn still_works(stream: Stream) -> Outcome {
    let case = AttentionCase::new(&[(1, 5)]);
    case.verify(&case.inputs(), &Loaded::on(stream, &case, &case.inputs())?.run()?)
}

/// What is wrong with `result`, unless it is a refusal of this `kind` that names `name`.
fn misjudged(result: ferrofuse::Result<()>, name: &str, kind: ArgumentKind) -> Option<String> {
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
        let problem = misjudged($call.run(&$bench.stream), $name, $kind);
        $bench.failures.extend(problem.map(|problem| format!("{} {problem}", stringify!($call))));
    )+};
}

fn dual_gemm(target: &Target) -> Outcome {
    let mut bench = Bench::new(target)?;
    let (mut out, other_type) = (bench.output::<bf16>()?, Buffer::<f16>::zeros(&bench.stream, &[8, 32])?);
    let elsewhere =
        Buffer::<bf16>::zeros(&ferrofuse::Device::simulator(SimulatorOptions::new()).stream()?, &[4, 32])?;
    let x = |shape: &[usize]| cut(&bench.halves, shape);
    let (a, w, stacked) = (x(&[4, 32])?, x(&[8, 32])?, x(&[3, 8, 32])?);
    // SAFETY: the call is refused, so nothing is read through this view.
    let inside_c = unsafe { View::<bf16>::from_raw(out.view().address() + 16, &[4, 32], &[32, 1]) }?;
    refused! { bench:
        DualGemm::new(a, x(&[8, 16])?, w, cut_mut(&mut out, &[4, 8])?) => "gate", Shape;
        DualGemm::new(a, x(&[32, 8])?, x(&[32, 8])?, cut_mut(&mut out, &[4, 8])?) => "gate", Shape;
        DualGemm::new(a, w, x(&[9, 32])?, cut_mut(&mut out, &[4, 8])?) => "up", Shape;
        DualGemm::new(a, w, w, cut_mut(&mut out, &[4, 9])?) => "c", Shape;
        DualGemm::new(x(&[2, 4, 32])?, stacked, stacked, cut_mut(&mut out, &[2, 4, 8])?) => "a", Shape;
        DualGemm::new(a, &other_type, &other_type, cut_mut(&mut out, &[4, 8])?) => "gate", Type;
        DualGemm::new(a, w, &other_type, cut_mut(&mut out, &[4, 8])?) => "up", Type;
        DualGemm::new(x(&[32, 4])?.permute(&[1, 0])?, w, w, cut_mut(&mut out, &[4, 8])?) => "a", Layout;
        DualGemm::new(a, w, w, out.view_mut().strided(0, &[4, 8], &[4, 1])?) => "c", Overlap;
        DualGemm::new(inside_c, w, w, cut_mut(&mut out, &[4, 8])?) => "c", Overlap;
        DualGemm::new(&elsewhere, w, w, cut_mut(&mut out, &[4, 8])?) => "a", Device;
        DualGemm::new(View::<bf16>::placeholder(&[4, 32])?, w, w, cut_mut(&mut out, &[4, 8])?) => "a", Device;
        DualGemm::new(a, w, w, cut_mut(&mut out, &[4, 8])?).alphas(f32::NAN, 1.0) => "alpha1", Value;
        DualGemm::new(a, w, w, cut_mut(&mut out, &[4, 8])?).alphas(1.0, cut(&bench.floats, &[2])?)
            => "alpha2", Shape;
        DualGemm::new(a, w, w, cut_mut(&mut out, &[4, 8])?).group_offsets(cut(&bench.indices, &[2])?)
            => "gate", Shape;
        DualGemm::new(a, stacked, stacked, cut_mut(&mut out, &[4, 8])?).group_offsets(cut(&bench.indices, &[3])?)
            => "group_offsets", Shape;
    }
    bench.is_untouched(&out)?;
    bench.finish()
}

fn nvfp4(target: &Target) -> Outcome {
    let mut bench = Bench::new(target)?;
    let (mut out, mut codes, mut scales) =
        (bench.output::<bf16>()?, bench.output::<u8>()?, bench.output::<u8>()?);
    let packed = |values: &[usize], scales: &[usize]| {
        anyhow::Ok(Nvfp4::new(cut(&bench.bytes, values)?, cut(&bench.bytes, scales)?))
    };
    let (a, w, k_24) =
        (cut(&bench.halves, &[4, 32])?, packed(&[8, 16], &[8, 2])?, cut(&bench.halves, &[4, 24])?);
    let mut c =
        |a: ferrofuse::Operand<'_>, gate: Nvfp4<'_>, up: Nvfp4<'_>| -> Result<ferrofuse::Result<()>> {
            Ok(DualGemm::new(a, gate, up, cut_mut(&mut out, &[4, 8])?).run(&bench.stream))
        };
    let refusals = [
        (c(k_24.into(), packed(&[8, 12], &[8, 2])?, packed(&[8, 12], &[8, 2])?)?, "gate", Shape),
        (c(a.into(), packed(&[8, 16], &[8, 1])?, w)?, "gate.scales", Shape),
        (c(a.into(), w, packed(&[8, 16], &[0])?)?, "up.scales", Shape),
        (c(a.into(), w.layout(ScaleLayout::Blocked), w)?, "gate.scales", Shape),
        (c(a.into(), w, w.divided_by(0.0))?, "up.global_scale", Value),
        (c(packed(&[4, 16], &[2, 4])?.into(), w, w)?, "a.scales", Shape),
    ];
    bench
        .failures
        .extend(refusals.into_iter().filter_map(|(result, name, kind)| misjudged(result, name, kind)));
    refused! { bench:
        DualGemm::new(w, a, a, cut_mut(&mut out, &[8, 4])?) => "gate", Type;
        Dequantize::new(w, cut_mut(&mut out, &[8, 16])?) => "out", Shape;
        Quantize::with_global_scale(k_24, cut_mut(&mut codes, &[4, 12])?, cut_mut(&mut scales, &[4, 2])?, 1.0)
            => "x", Shape;
        Quantize::with_global_scale(a, cut_mut(&mut codes, &[4, 32])?, cut_mut(&mut scales, &[4, 2])?, 1.0)
            => "values", Shape;
        Quantize::with_global_scale(a, cut_mut(&mut codes, &[4, 16])?, cut_mut(&mut scales, &[4, 2])?, 0.0)
            => "global_scale", Value;
    }
    bench.is_untouched(&out).and(bench.is_untouched(&codes)).and(bench.is_untouched(&scales))?;
    bench.finish()
}

fn attention(target: &Target) -> Outcome {
    let mut bench = Bench::new(target)?;
    let (mut out, mut lse) = (bench.output::<bf16>()?, bench.output::<f32>()?);
    let (x, ints) =
        (|shape: &[usize]| cut(&bench.halves, shape), |shape: &[usize]| cut(&bench.indices, shape));
    let (q, kv) = (x(&[2, 3, 4, 64])?, x(&[2, 5, 2, 64])?);
    let strided = |offset, strides: &[usize]| bench.halves.view().strided(offset, kv.shape(), strides);
    macro_rules! call {
        () => {
            call!(q, kv, kv)
        };
        ($q:expr, $k:expr, $v:expr) => {
            Attention::new($q, $k, $v, cut_mut(&mut out, $q.shape())?)
        };
    }
    refused! { bench:
        call!(x(&[2, 3, 4, 60])?, kv, kv) => "q", Shape;
        call!(x(&[1, 1, 1, 264])?, kv, kv) => "q", Shape;
        call!(x(&[6, 4, 64])?, kv, kv) => "q", Shape;
        call!(q, x(&[2, 5, 3, 64])?, kv) => "k", Shape;
        call!(q, x(&[2, 5, 2, 32])?, kv) => "k", Shape;
        call!(q, x(&[3, 5, 2, 64])?, x(&[3, 5, 2, 64])?) => "k", Shape;
        call!(q, kv, x(&[2, 6, 2, 64])?) => "v", Shape;
        call!(q, strided(4, kv.strides())?, kv) => "k", Layout;
        call!(q, kv, strided(0, &[680, 136, 68, 1])?) => "v", Layout;
        call!(q, strided(0, &[1280, 256, 128, 2])?, kv) => "k", Layout;
        Attention::new(q, kv, kv, cut_mut(&mut out, &[2, 4, 4, 64])?) => "out", Shape;
        Attention::new(q, kv, kv, out.view_mut().strided(0, q.shape(), &[0, 256, 64, 1])?) => "out", Overlap;
        call!().lse(cut_mut(&mut lse, &[2, 3, 4])?) => "lse", Shape;
        call!().sinks(cut(&bench.floats, &[2])?) => "sinks", Shape;
        call!().scale(f32::INFINITY) => "scale", Value;
        call!().softcap(0.0) => "softcap", Value;
        call!().splits(0) => "splits", Value;
        call!().max_kv_len(4) => "max_kv_len", Value;
        call!().kv_lens(ints(&[3])?) => "kv_lens", Shape;
        call!().page_table(ints(&[3, 1])?) => "page_table", Shape;
        call!().q_offsets(ints(&[3])?) => "q", Shape;
        call!(q, x(&[5, 2, 64])?, x(&[5, 2, 64])?).kv_offsets(ints(&[2])?) => "kv_offsets", Shape;
        call!(q, x(&[5, 2, 64])?, x(&[5, 2, 64])?).kv_offsets(ints(&[3])?).kv_lens(ints(&[2])?)
            => "kv_lens", Value;
    }
    bench.is_untouched(&out).and(bench.is_untouched(&lse))?;
    bench.finish()
}

fn merge(target: &Target) -> Outcome {
    let mut bench = Bench::new(target)?;
    let mut out = bench.output::<bf16>()?;
    let part = (cut(&bench.halves, &[3, 2, 64])?, cut(&bench.floats, &[2, 3])?);
    refused! { bench:
        Merge::new(part, (cut(&bench.halves, &[4, 2, 64])?, part.1), cut_mut(&mut out, &[3, 2, 64])?)
            => "second.0", Shape;
        Merge::new((part.0, cut(&bench.floats, &[3, 2])?), part, cut_mut(&mut out, &[3, 2, 64])?)
            => "first.1", Shape;
        Merge::new(part, part, cut_mut(&mut out, &[3, 2, 32])?) => "out", Shape;
    }
    bench.is_untouched(&out)?;
    bench.finish()
}

fn short_workspace(target: &Target) -> Outcome {
    let bench = Bench::new(target)?;
    let (mut out, kv) = (bench.output::<bf16>()?, cut(&bench.halves, &[1, 1000, 1, 64])?);
    let mut call = Attention::new(kv.slice(1, ..1)?, kv, kv, cut_mut(&mut out, &[1, 1, 1, 64])?).splits(4);
    let bytes = call.plan(&target.device)?.workspace_bytes();
    ensure!(bytes > 0, "four splits need a workspace");
    let result = call.run_with(&bench.stream, &mut Buffer::zeros(&bench.stream, &[bytes - 1])?);
    let is_right = matches!(result, Err(Error::WorkspaceTooSmall { needed, .. }) if needed == bytes);
    ensure!(is_right, "one byte short of {bytes} gave {result:?}");
    bench.is_untouched(&out)?;
    bench.finish()
}

fn out_of_memory(target: &Target) -> Outcome {
    let too_many = 2 * target.device.memory()?.total;
    let result = Buffer::<u8>::uninit(&target.device, &[too_many]);
    ensure!(matches!(result, Err(Error::OutOfMemory { bytes, .. }) if bytes == Some(too_many)), "{result:?}");
    still_works(target.stream()?)
}
