//! Wrong FP8, MXFP4, INT4 and repacked operands get a typed error that names the tensor, and write nothing.

use ferrofuse::ArgumentKind::{Device, Layout, Shape, Type};
use ferrofuse::{
    Buffer, DualGemm, Fp8, Int4, Linear, Mxfp4, NormWeights, Operand, Repacked, View, bf16, f16,
};
use ferrofuse_tests::{Outcome, Suite, Target, register};

use crate::refusals::{Bench, cut, cut_mut, misjudged, refused};

pub fn register(suite: &mut Suite) {
    register!(suite.each_path: fp8, mxfp4, int4, repacked);
}

fn fp8(target: &Target) -> Outcome {
    let mut bench = Bench::new(target)?;
    let (mut out, floats) = (bench.output::<bf16>()?, Buffer::<f32>::zeros(&bench.stream, &[64])?);
    let (x, s) = (|shape: &[usize]| cut(&bench.halves, shape), |shape: &[usize]| cut(&floats, shape));
    let (a, a_codes, codes) = (x(&[4, 200])?, cut(&bench.bytes, &[4, 200])?, cut(&bench.bytes, &[8, 200])?);
    let (by_row, norm) = (Fp8::per_row(codes, s(&[8])?), NormWeights::new(x(&[200])?, 1e-6));
    let spaced = floats.view().strided(0, &[1, 2], &[4, 2])?;
    macro_rules! c {
        () => {
            cut_mut(&mut out, &[4, 8])?
        };
    }
    refused! { bench:
        Linear::new(a, Fp8::per_tensor(codes, s(&[8])?), c!()) => "weights.scales", Shape;
        Linear::new(a, Fp8::per_row(codes, s(&[1, 8])?), c!()) => "weights.scales", Shape;
        Linear::new(a, Fp8::per_block(codes, s(&[1, 1])?), c!()) => "weights.scales", Shape;
        Linear::new(a, Fp8::per_block(codes, spaced), c!()) => "weights.scales", Layout;
        Linear::new(a, Fp8::per_row_block(codes, s(&[1, 2])?), c!()) => "weights.scales", Shape;
        Linear::new(x(&[4, 100])?, by_row, c!()) => "weights", Shape;
        Linear::new(Fp8::per_row(a_codes, s(&[4])?), x(&[8, 200])?, c!()) => "weights", Type;
        Linear::new(Fp8::per_row(a_codes, s(&[8])?), by_row, c!()) => "a.scales", Shape;
        Linear::new(Fp8::per_block(a_codes, s(&[1, 2])?), by_row, c!()) => "a.scales", Layout;
        Linear::new(Fp8::per_row(a_codes, s(&[4])?), by_row, c!()).rms_norm(norm) => "a", Type;
        DualGemm::new(a, by_row, x(&[8, 200])?, c!()) => "up", Type;
        DualGemm::new(a, by_row, Fp8::per_tensor(codes, s(&[1])?), c!()) => "up.scales", Layout;
        DualGemm::new(a, by_row, Fp8::per_row(codes, x(&[8])?), c!()) => "up.scales", Type;
    }
    bench.is_untouched(&out)?;
    bench.finish()
}

fn mxfp4(target: &Target) -> Outcome {
    let mut bench = Bench::new(target)?;
    let mut out = bench.output::<bf16>()?;
    let (a, b) = (cut(&bench.halves, &[4, 64])?, |shape: &[usize]| cut(&bench.bytes, shape));
    let (blocks, scales) = (b(&[8, 2, 16])?, b(&[8, 2])?);
    let (good, spaced) =
        (Mxfp4::new(blocks, scales), bench.bytes.view().strided(0, &[8, 2, 16], &[64, 32, 1])?);
    macro_rules! c {
        () => {
            cut_mut(&mut out, &[4, 8])?
        };
    }
    refused! { bench:
        Linear::new(a, Mxfp4::new(b(&[8, 32])?, scales), c!()) => "weights", Shape;
        Linear::new(a, Mxfp4::new(b(&[8, 4, 8])?, b(&[8, 4])?), c!()) => "weights", Shape;
        Linear::new(a, Mxfp4::new(b(&[8, 1, 16])?, b(&[8, 1])?), c!()) => "weights", Shape;
        Linear::new(a, Mxfp4::new(blocks, b(&[8, 4])?), c!()) => "weights.scales", Shape;
        Linear::new(a, Mxfp4::new(spaced, scales), c!()) => "weights", Layout;
        Linear::new(good, good, c!()) => "a", Type;
        DualGemm::new(a, good, Mxfp4::new(b(&[9, 2, 16])?, b(&[9, 2])?), c!()) => "up", Shape;
    }
    bench.is_untouched(&out)?;
    bench.finish()
}

fn int4(target: &Target) -> Outcome {
    let mut bench = Bench::new(target)?;
    let (mut out, words) = (bench.output::<bf16>()?, Buffer::<i32>::zeros(&bench.stream, &[1024])?);
    let other_type = Buffer::<f16>::zeros(&bench.stream, &[8, 3])?;
    let (x, w) = (|shape: &[usize]| cut(&bench.halves, shape), |shape: &[usize]| cut(&words, shape));
    let (a, packed) = (x(&[4, 192])?, w(&[8, 24])?);
    let good = Int4::compressed_tensors(packed, x(&[8, 3])?);
    macro_rules! c {
        () => {
            cut_mut(&mut out, &[4, 8])?
        };
    }
    refused! { bench:
        Linear::new(a, Int4::compressed_tensors(packed, x(&[8, 2])?), c!()) => "weights.scales", Shape;
        Linear::new(a, Int4::compressed_tensors(packed, x(&[8, 12])?), c!()) => "weights.scales", Shape;
        Linear::new(a, Int4::compressed_tensors(packed, x(&[3, 8])?), c!()) => "weights.scales", Shape;
        Linear::new(a, Int4::compressed_tensors(packed, x(&[8])?), c!()) => "weights.scales", Shape;
        Linear::new(a, good.zero_points(w(&[8, 3])?), c!()) => "weights.zero_points", Shape;
        Linear::new(x(&[4, 24])?, good, c!()) => "weights", Shape;
        Linear::new(a, Int4::awq(w(&[192, 1])?, w(&[1, 3])?, x(&[3, 8])?), c!()) => "weights.zero_points", Shape;
        Linear::new(a, Int4::awq(w(&[24, 8])?, w(&[3, 1])?, x(&[3, 8])?), c!()) => "weights.scales", Shape;
        Linear::new(a, Int4::gptq(w(&[192, 1])?, w(&[3, 1])?, x(&[3, 8])?), c!()) => "weights.scales", Shape;
        Linear::new(x(&[4, 12])?, Int4::awq(w(&[12, 1])?, w(&[1, 1])?, x(&[1, 8])?), c!()) => "weights", Shape;
        Linear::new(good, good, c!()) => "a", Type;
        DualGemm::new(a, good, good.zero_points(w(&[1, 3])?), c!()) => "up", Layout;
        DualGemm::new(a, good, Int4::compressed_tensors(packed, x(&[8, 6])?), c!()) => "up.scales", Shape;
        DualGemm::new(a, good, Int4::compressed_tensors(packed, &other_type), c!()) => "up.scales", Type;
    }
    bench.is_untouched(&out)?;
    bench.finish()
}

fn repacked(target: &Target) -> Outcome {
    let mut bench = Bench::new(target)?;
    let mut out = bench.output::<bf16>()?;
    let (x, b) = (|shape: &[usize]| cut(&bench.halves, shape), |shape: &[usize]| cut(&bench.bytes, shape));
    let published = ferrofuse::Nvfp4::new(b(&[8, 32])?, b(&[8, 4])?);
    let (weights, placeholder) =
        (Repacked::new(&bench.stream, published)?, Repacked::placeholder(published)?);
    let sources: [(Operand<'_>, _, _); 6] = [
        (x(&[8, 64])?.into(), "weights", Type),
        (Fp8::per_tensor(b(&[8, 64])?, x(&[1])?).into(), "weights", Type),
        ((&weights).into(), "weights", Layout),
        (Mxfp4::new(b(&[2, 2, 8, 2, 16])?, b(&[2, 2, 8, 2])?).into(), "weights", Shape),
        (Mxfp4::new(b(&[8, 2, 16])?, b(&[8, 4])?).into(), "weights.scales", Shape),
        (Mxfp4::new(b(&[8, 2, 16])?, View::placeholder(&[8, 2])?).into(), "weights.scales", Device),
    ];
    for (source, name, kind) in sources {
        bench.failures.extend(misjudged(Repacked::new(&bench.stream, source).map(drop), name, kind));
    }
    macro_rules! c {
        ($rows:literal) => {
            cut_mut(&mut out, &[$rows, 8])?
        };
    }
    refused! { bench:
        Linear::new(x(&[4, 32])?, &weights, c!(4)) => "weights", Shape;
        Linear::new(x(&[4, 64])?, &placeholder, c!(4)) => "weights", Device;
        Linear::new(&weights, published, c!(8)) => "a", Layout;
        DualGemm::new(x(&[4, 64])?, &weights, published, c!(4)) => "up", Shape;
    }
    bench.is_untouched(&out)?;
    bench.finish()
}
