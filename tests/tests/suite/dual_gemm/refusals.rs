//! Wrong epilogues, packings and linear layers get a typed error that names the argument, and write nothing.

use ferrofuse::ArgumentKind::{Layout, Overlap, Shape, Type, Value};
use ferrofuse::GateUpLayout::{Halves, Interleaved};
use ferrofuse::{Buffer, DualGemm, Linear, NormWeights, Nvfp4, View, bf16, f16};
use ferrofuse_tests::{Outcome, Suite, Target, register};

use crate::refusals::{Bench, cut, cut_mut, refused};

pub fn register(suite: &mut Suite) {
    register!(suite.each_path: gates, linear, norms);
}

fn gates(target: &Target) -> Outcome {
    let mut bench = Bench::new(target)?;
    let mut out = bench.output::<bf16>()?;
    let offsets = Buffer::from_slice(&bench.stream, &[0, 1, 4], &[3])?;
    let x = |shape: &[usize]| cut(&bench.halves, shape);
    let (a, w, experts, both) = (x(&[4, 32])?, x(&[8, 32])?, x(&[2, 8, 32])?, x(&[16, 32])?);
    let spaced = bench.halves.view().strided(0, &[8], &[2])?;
    // SAFETY: the call is refused, so nothing is read through this view.
    let inside_c = unsafe { View::<bf16>::from_raw(out.view().address() + 16, &[8], &[1]) }?;
    macro_rules! c {
        () => {
            cut_mut(&mut out, &[4, 8])?
        };
    }
    for limit in [0.0, -1.0, f32::NAN, f32::INFINITY] {
        refused! { bench: DualGemm::new(a, w, w, c!()).limit(limit) => "limit", Value; }
    }
    refused! { bench:
        DualGemm::new(a, w, w, c!()).gate_bias(x(&[7])?) => "gate_bias", Shape;
        DualGemm::new(a, w, w, c!()).up_bias(x(&[16])?) => "up_bias", Shape;
        DualGemm::new(a, w, w, c!()).up_bias(x(&[4, 8])?) => "up_bias", Shape;
        DualGemm::new(a, w, w, c!()).gate_bias(spaced) => "gate_bias", Layout;
        DualGemm::new(a, w, w, c!()).up_bias(inside_c) => "c", Overlap;
        DualGemm::new(a, experts, experts, c!()).group_offsets(&offsets).gate_bias(x(&[3, 8])?) => "gate_bias", Shape;
        DualGemm::new(a, w, w, c!()).gate_up_bias(x(&[16])?) => "gate_up_bias", Value;
        DualGemm::from_gate_up(a, both, Halves, c!()).gate_up_bias(x(&[8])?) => "gate_up_bias", Shape;
        DualGemm::from_gate_up(a, both, Halves, c!()).gate_up_bias(x(&[16])?).up_bias(x(&[8])?) => "gate_up_bias", Value;
        DualGemm::from_gate_up(a, x(&[17, 32])?, Halves, c!()) => "gate_up", Shape;
        DualGemm::from_gate_up(a, x(&[17, 32])?, Interleaved, c!()) => "gate_up", Shape;
        DualGemm::from_gate_up(a, x(&[32, 16])?, Halves, c!()) => "gate_up", Shape;
        DualGemm::from_gate_up(a, w, Interleaved, c!()) => "c", Shape;
    }
    let half_the_scales = Nvfp4::new(cut(&bench.bytes, &[16, 16])?, cut(&bench.bytes, &[8, 2])?);
    refused! { bench: DualGemm::from_gate_up(a, half_the_scales, Halves, c!()) => "gate_up.scales", Shape; }
    bench.is_untouched(&out)?;
    bench.finish()
}

fn linear(target: &Target) -> Outcome {
    let mut bench = Bench::new(target)?;
    let (mut out, other_type) = (bench.output::<f32>()?, Buffer::<f16>::zeros(&bench.stream, &[8, 32])?);
    let offsets = Buffer::from_slice(&bench.stream, &[0, 1, 4], &[3])?;
    let two_alphas = Buffer::<f32>::zeros(&bench.stream, &[2])?;
    let x = |shape: &[usize]| cut(&bench.halves, shape);
    let (a, w) = (x(&[4, 32])?, x(&[8, 32])?);
    let quantised_a = Nvfp4::new(cut(&bench.bytes, &[4, 16])?, cut(&bench.bytes, &[4, 2])?);
    // SAFETY: the call is refused, so nothing is read through this view.
    let shifted_c = unsafe { View::<f32>::from_raw(out.view().address() + 16, &[4, 8], &[8, 1]) }?;
    macro_rules! c {
        () => {
            cut_mut(&mut out, &[4, 8])?
        };
    }
    refused! { bench:
        Linear::new(a, &other_type, c!()) => "weights", Type;
        Linear::new(quantised_a, w, c!()) => "weights", Type;
        Linear::new(a, x(&[32, 8])?, c!()) => "weights", Shape;
        Linear::new(a, x(&[32])?, c!()) => "weights", Shape;
        Linear::new(a, x(&[9, 32])?, c!()) => "c", Shape;
        Linear::new(a, x(&[2, 8, 32])?, c!()) => "a", Shape;
        Linear::new(a, w, c!()).group_offsets(&offsets) => "weights", Shape;
        Linear::new(a, x(&[3, 8, 32])?, c!()).group_offsets(&offsets) => "group_offsets", Shape;
        Linear::new(a, w, c!()).alpha(&two_alphas) => "alpha", Shape;
        Linear::new(a, w, c!()).bias(x(&[4])?) => "bias", Shape;
        Linear::new(a, w, c!()).residual(x(&[8])?) => "residual", Shape;
        Linear::new(a, w, c!()).residual(x(&[3, 8])?) => "residual", Shape;
        Linear::new(a, w, c!()).residual(x(&[8, 4])?.permute(&[1, 0])?) => "residual", Layout;
        Linear::new(a, w, c!()).residual(shifted_c) => "c", Overlap;
        Linear::new(a, w, c!()).residual(x(&[4, 8])?).accumulate(true) => "residual", Value;
        Linear::new(a, w, out.view_mut().strided(0, &[4, 8], &[4, 1])?) => "c", Overlap;
    }
    bench.is_untouched(&out)?;
    bench.finish()
}

fn norms(target: &Target) -> Outcome {
    let mut bench = Bench::new(target)?;
    let mut out = bench.output::<bf16>()?;
    let x = |shape: &[usize]| cut(&bench.halves, shape);
    let packed =
        |rows| anyhow::Ok(Nvfp4::new(cut(&bench.bytes, &[rows, 16])?, cut(&bench.bytes, &[rows, 2])?));
    let (a, w, norm) = (x(&[4, 32])?, x(&[8, 32])?, NormWeights::new(x(&[32])?, 1e-6));
    macro_rules! c {
        () => {
            cut_mut(&mut out, &[4, 8])?
        };
    }
    refused! { bench:
        Linear::new(a, w, c!()).rms_norm(NormWeights::new(x(&[8])?, 1e-6)) => "rms_norm", Shape;
        Linear::new(a, w, c!()).rms_norm(NormWeights::new(x(&[32])?, -1.0)) => "rms_norm", Value;
        DualGemm::new(a, w, w, c!()).rms_norm(norm.offset(f32::NAN)) => "rms_norm", Value;
        DualGemm::new(packed(4)?, packed(8)?, packed(8)?, c!()).rms_norm(norm) => "a", Type;
    }
    bench.is_untouched(&out)?;
    bench.finish()
}
