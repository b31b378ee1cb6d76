//! The repack kernel by itself: its result is read back by the layout's definition, and compared with the reference.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::{Result, bail, ensure};
use ferrofuse::DType::{F16, Int4, Mxfp4, Nvfp4};
use ferrofuse::reference::{self, Values, nvfp4};
use ferrofuse::testing::repacked_memory;
use ferrofuse::{Buffer, DType, Nvfp4Buffer, Repacked};
use ferrofuse_tests::dual_gemm::{Form, Format, GemmCase, Int4Packing, Scheme};
use ferrofuse_tests::{Case, Halves, Outcome, Suite, Target, check_all, register, same};
use itertools::iproduct;

use crate::dual_gemm::varied;

pub fn register(suite: &mut Suite) {
    register!(suite.each_path: every_packing, owns_its_global_scales);
}

fn every_packing(target: &Target) -> Outcome {
    let sizes = target.scaled([[1, 8], [200, 2880], [1027, 520]], [[1, 8], [67, 288], [9, 520]]);
    let int4 = Int4Packing::ALL.map(|packing| (Format::RepackedInt4, packing));
    let others =
        [Format::RepackedNvfp4, Format::RepackedMxfp4].map(|format| (format, Int4Packing::Symmetric));
    let kinds =
        Vec::from_iter(iproduct!(int4.into_iter().chain(others), sizes, [Form::Plain, Form::Batched(2)]));
    let cases = kinds.iter().map(|(_, [n, k], form)| GemmCase {
        form: form.clone(),
        ..GemmCase::new((F16, F16, F16), [1, *n, *k])
    });
    check_all(varied(cases).zip(&kinds), |(case, &((format, int4), [n, k], _))| {
        let case = case.linear().in_format(format);
        let scheme = Scheme { int4, repacked: true, ..case.scheme };
        let blocked = case.seed % 3 == 0;
        let case = GemmCase { scheme, blocked, sizes: [1, n, k], ..case }.with_valid_sizes();
        ferrofuse_tests::watched(format!("{format:?}, {scheme:?}, N {n}, K {k}"), || check(target, &case))
    })
}

fn check(target: &Target, case: &GemmCase) -> Outcome {
    let (stream, inputs, mut tensors) = (target.stream()?, case.inputs(), case.tensors());
    case.upload(&stream, &inputs, &mut tensors)?;
    let (weights, data, k) = (tensors.repacked(0), &inputs.operands[1], case.sizes[2]);
    let memory = repacked_memory(weights)?.to_vec(&stream)?;
    let expected = match case.quantized(1).map(|it| it.values(data)).transpose()? {
        Some(Values::Mxfp4(tensor)) => tensor.to_vec(),
        Some(Values::Int4(tensor)) => tensor.to_vec(),
        _ => nvfp4::dequantize(&data.codes, &data.scales, 1.0)?,
    };

    let (rows, padded) = (case.pairs() * case.sizes[1], k.next_multiple_of(256));
    let (values, scales) = memory.split_at(rows * padded / 2);
    ensure!(scales.len().is_multiple_of(16 * rows), "rows of scales are not multiples of 16 bytes");
    let (group, scale_bytes) = match (case.types.1, case.scheme.group.unwrap_or(k)) {
        (Nvfp4, _) => (16, 1),
        (Mxfp4, _) => (32, 1),
        (_, group @ (32 | 64)) => (group, 4),
        _ => (128, 4),
    };
    // The references are slow for one element, and codes and scales repeat.
    let (mut decoded, mut known) = (Vec::new(), HashMap::new());
    for (values, scales) in values.chunks(padded / 2).zip(scales.chunks(scales.len() / rows)) {
        let (values, value_padding) = values.split_at(k / 2);
        let (scales, scale_padding) = scales.split_at(k.div_ceil(group) * scale_bytes);
        ensure!(value_padding.iter().chain(scale_padding).all(|&byte| byte == 0), "the padding is not zero");
        for column in 0..k {
            let place = column / 8 * 8 + column % 8 / 2 + 4 * (column % 2);
            let code = values[place / 2] >> (place % 2 * 4) & 15;
            let scale = &scales[column / group * scale_bytes..][..scale_bytes];
            decoded.push(match known.entry((code, scale)) {
                Entry::Occupied(entry) => *entry.get(),
                Entry::Vacant(entry) => *entry.insert(decode(case, code, scale)?),
            });
        }
    }
    same("repacked weights", &decoded, &expected)
}

/// The value of one code under its repacked scale.
fn decode(case: &GemmCase, code: u8, scale: &[u8]) -> Result<f32> {
    Ok(match (case.types.1, scale) {
        (Nvfp4, _) => nvfp4::dequantize(&[code; 8], scale, 1.0)?[0],
        (Mxfp4, _) => reference::Mxfp4::new(&[code; 16], scale, [1, 1, 32], F16)?.to_vec()[0],
        (Int4, &[low, high, zero_point @ 0..16, 0]) => {
            let scale =
                Halves { dtype: case.scheme.scale_types[1], bits: vec![u16::from_le_bytes([low, high])] };
            let round = |x: f32| Halves::new(F16, &[x]).get(0);
            round((f32::from(code) - f32::from(zero_point)) * round(scale.get(0)))
        }
        _ => bail!("{scale:?} is no scale and zero point"),
    })
}

fn owns_its_global_scales(target: &Target) -> Outcome {
    let stream = target.stream()?;
    let (values, scales) = (Buffer::zeros(&stream, &[3, 8, 16])?, Buffer::zeros(&stream, &[3, 8, 2])?);
    let source =
        Nvfp4Buffer::new(values, scales).divided_by_each(Buffer::from_slice(&stream, &[2.0; 3], &[3])?);
    let weights = Repacked::new(&stream, &source)?;
    drop(source);
    ensure!((weights.dtype(), weights.shape()) == (DType::Nvfp4, &[3, 8, 32][..]), "it is {weights:?}");
    ensure!(weights.bytes() == 3 * 8 * (128 + 16) + 3 * 4, "it holds {} bytes", weights.bytes());
    Ok(stream.synchronize()?)
}
