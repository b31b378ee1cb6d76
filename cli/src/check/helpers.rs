//! The cases of `check` for the operations that `run` does not offer.

use ferrofuse::reference::{self, fp8, nvfp4};
use ferrofuse::{Buffer, Dequantize, Merge, Nvfp4, Plan, Quantize, QuantizeFp8, Stream, bf16};

use super::cases::normal;
use crate::failure::Result;
use crate::job::{Tensor, Verdict};
use crate::random::Random;

pub type Check = fn(&Stream) -> Result<(Plan, Verdict)>;

pub const CHECKS: [(&str, Check); 4] = [
    ("merge of two attentions", merge),
    ("NVFP4 quantiser", quantize),
    ("NVFP4 dequantiser", dequantize),
    ("FP8 quantiser", quantize_fp8),
];

const ROWS: usize = 37;
const K: usize = 208;

pub fn upload<T: ferrofuse::Element>(stream: &Stream, tensor: &Tensor<T>) -> Result<Buffer<T>> {
    Ok(Buffer::from_slice(stream, &tensor.data, &tensor.shape)?)
}

pub fn same_bytes(actual: &[u8], expected: &[u8]) -> Verdict {
    let wrong = actual.iter().zip(expected).filter(|(actual, expected)| actual != expected).count();
    let worst_share = if wrong == 0 { 0.0 } else { f64::INFINITY };
    Verdict {
        checked: expected.len(),
        wrong,
        worst_share,
        worst: format!("{wrong} of {} bytes differ", expected.len()),
    }
}

fn merge(stream: &Stream) -> Result<(Plan, Verdict)> {
    let (shape, lse_shape, random) = ([2, 5, 3, 72], [2, 3, 5], &mut Random::new(0));
    let outs = [(); 2].map(|()| normal::<bf16>(random, &shape, 1.0));
    let lses = [(); 2].map(|()| Tensor::from_fn(&lse_shape, || 3.0 * random.normal()));
    let expected =
        reference::merge(&[0, 1].map(|side| ((&outs[side].data).into(), &lses[side].data[..])), shape)?;

    let first = (upload(stream, &outs[0])?, upload(stream, &lses[0])?);
    let second = (upload(stream, &outs[1])?, upload(stream, &lses[1])?);
    let (mut out, mut lse) =
        (Buffer::<bf16>::zeros(stream, &shape)?, Buffer::<f32>::zeros(stream, &lse_shape)?);
    let mut call = Merge::new((&first.0, &first.1), (&second.0, &second.1), &mut out).lse(&mut lse);
    let plan = call.plan(stream.device())?;
    call.run(stream)?;
    let mut verdict = Verdict::default();
    verdict.add("out", &expected.out.compare(&out.to_vec(stream)?)?);
    verdict.add("lse", &expected.lse.compare(&lse.to_vec(stream)?)?);
    Ok((plan, verdict))
}

fn quantize(stream: &Stream) -> Result<(Plan, Verdict)> {
    let x = normal::<bf16>(&mut Random::new(0), &[ROWS, K], 1.0);
    let expected = nvfp4::quantize(&x.data, None)?;

    let x = upload(stream, &x)?;
    let (mut codes, mut scales) =
        (Buffer::zeros(stream, &[ROWS, K / 2])?, Buffer::zeros(stream, &[ROWS, K / 16])?);
    let mut global = Buffer::<f32>::zeros(stream, &[1])?;
    let mut call = Quantize::new(&x, &mut codes, &mut scales, &mut global);
    let plan = call.plan(stream.device())?;
    call.run(stream)?;
    let actual =
        [codes.to_vec(stream)?, scales.to_vec(stream)?, global.to_vec(stream)?[0].to_le_bytes().into()];
    let expected = [expected.codes, expected.scales, expected.global_scale.to_le_bytes().into()];
    Ok((plan, same_bytes(&actual.concat(), &expected.concat())))
}

fn dequantize(stream: &Stream) -> Result<(Plan, Verdict)> {
    let (random, global) = (&mut Random::new(0), 0.37);
    let codes = Tensor::from_fn(&[ROWS, K / 2], || random.codes());
    let scales = Tensor::from_fn(&[ROWS, K / 16], || random.scale());
    let expected = nvfp4::dequantize(&codes.data, &scales.data, global)?;

    let (codes, scales) = (upload(stream, &codes)?, upload(stream, &scales)?);
    let mut out = Buffer::<f32>::zeros(stream, &[ROWS, K])?;
    let mut call = Dequantize::new(Nvfp4::new(&codes, &scales).multiplied_by(global), &mut out);
    let plan = call.plan(stream.device())?;
    call.run(stream)?;
    Ok((plan, same_bytes(bytemuck::cast_slice(&out.to_vec(stream)?), bytemuck::cast_slice(&expected))))
}

fn quantize_fp8(stream: &Stream) -> Result<(Plan, Verdict)> {
    let x = normal::<bf16>(&mut Random::new(0), &[ROWS, K], 1.0);
    let expected = fp8::quantize(&x.data, [ROWS, K], [1, 128])?;

    let (x, mut codes) = (upload(stream, &x)?, Buffer::zeros(stream, &[ROWS, K])?);
    let mut scales = Buffer::zeros(stream, &[ROWS, K.div_ceil(128)])?;
    let mut call = QuantizeFp8::per_row_block(&x, &mut codes, &mut scales);
    let plan = call.plan(stream.device())?;
    call.run(stream)?;
    let bytes = |codes: &[u8], scales: &[f32]| [codes, bytemuck::cast_slice(scales)].concat();
    let actual = bytes(&codes.to_vec(stream)?, &scales.to_vec(stream)?);
    Ok((plan, same_bytes(&actual, &bytes(&expected.codes, &expected.scales))))
}
