//! The FP8 quantiser, bit for bit against the reference.

use anyhow::ensure;
use ferrofuse::reference::e4m3;
use ferrofuse::{DType, Device, QuantizeFp8, SimulatorOptions, View, ViewMut};
use ferrofuse_tests::quantize_fp8::{Group, QuantizeFp8Case};
use ferrofuse_tests::{Case, HALF_TYPES, Halves, Layout, Outcome, Suite, Target};
use ferrofuse_tests::{check_all, check_cases, name, register};
use itertools::iproduct;

pub fn register(suite: &mut Suite) {
    suite.seeded(&name!(random), 60, 24, random);
    register!(suite.each_path: every_16_bit_value, ties, extreme_sizes, large_groups, empty_tensors);
    register!(suite.once: wrong_shapes_are_refused_by_name);
    register!(suite.alone: far_strides);
}

fn random(target: &Target, seed: u64) -> Outcome {
    QuantizeFp8Case::draw(seed, target.scaled(200_000, 20_000)).check(target).map(drop)
}

/// Quantises each `width` of the values under a scale of their own.
fn quantize(target: &Target, dtype: DType, x: Vec<f32>, width: usize) -> Outcome {
    QuantizeFp8Case::new(Group::Row, dtype, [1, x.len() / width, width]).check_with(target, &x).map(drop)
}

/// Subnormals, infinities and NaNs included, in an order that mixes sizes within a group.
fn every_16_bit_value(target: &Target) -> Outcome {
    let bits = Vec::from_iter((0..=u16::MAX).map(|index| index.wrapping_mul(73)));
    check_all(HALF_TYPES, |dtype| quantize(target, dtype, Halves { dtype, bits: bits.clone() }.to_f32(), 16))
}

/// The values midway between each two codes, and their neighbours, under scales that are and are not powers of two.
fn ties(target: &Target) -> Outcome {
    let midway = (0..0x7e).map(|code| (e4m3::value(code) + e4m3::value(code + 1)) / 2.0);
    let row = Vec::from_iter(midway.flat_map(|x| [x.next_down(), x, -x, x.next_up()]).chain([448.0, -0.0]));
    let x = iproduct!([1.0, 0.125, 3.0, 0.7, 1234.5], &row).map(|(scale, x)| scale * x).collect();
    quantize(target, DType::F32, x, row.len())
}

fn extreme_sizes(target: &Target) -> Outcome {
    let sizes = [0.0, 1e-44, 1e-36, 1e-9, 6e-6, 7e-6, 1e30, f32::MAX / 16.0];
    let x = iproduct!(sizes, 0..32u8).map(|(size, index)| (f32::from(index) - 15.0) * size).collect();
    quantize(target, DType::F32, x, 32)
}

/// A tensor's one scale comes from several CTAs, down the rows and along them, and a NaN in any of them shows.
fn large_groups(target: &Target) -> Outcome {
    let cases =
        iproduct!([Group::All, Group::Matrix, Group::Row], [[2, 130, 136], [2, 2, 16_400]], [false, true]);
    check_all(cases, |(group, shape, has_nan)| {
        let case = QuantizeFp8Case::new(group, DType::Bf16, shape);
        let mut x = case.inputs();
        *x.last_mut().expect("x is not empty") = if has_nan { f32::NAN } else { -1000.0 };
        case.check_with(target, &x).map(drop)
    })
}

fn empty_tensors(target: &Target) -> Outcome {
    let cases = iproduct!(
        QuantizeFp8Case::GROUPS,
        [[0, 2, 16], [0, 200, 4096], [0, 2, 20_000], [1, 0, 16], [2, 2, 0]]
    );
    check_cases(target, cases.map(|(group, shape)| QuantizeFp8Case::new(group, DType::Bf16, shape)))
}

fn far_strides(target: &Target) -> Outcome {
    target.require_memory(29)?;
    let cases = iproduct!([Group::Matrix, Group::RowBlock], 0..2).map(|(group, dim)| QuantizeFp8Case {
        layout: Layout::Far(dim),
        ..QuantizeFp8Case::new(group, DType::Bf16, [3, 5, 136])
    });
    check_cases(target, cases)
}

fn wrong_shapes_are_refused_by_name() -> Outcome {
    let (device, x) = (Device::simulator(SimulatorOptions::new()), View::<f32>::placeholder(&[3, 130])?);
    let (codes, scales) = (|| ViewMut::placeholder(&[3, 130]), ViewMut::placeholder);
    let calls = [
        ("codes", QuantizeFp8::per_row(x, ViewMut::placeholder(&[3, 128])?, scales(&[3])?)),
        ("scales", QuantizeFp8::per_tensor(x, codes()?, scales(&[3])?)),
        ("scales", QuantizeFp8::per_row(x, codes()?, scales(&[3, 2])?)),
        ("scales", QuantizeFp8::per_block(x, codes()?, scales(&[3, 2])?)),
        ("scales", QuantizeFp8::per_row_block(x, codes()?, scales(&[3, 1])?)),
    ];
    check_all(calls, |(name, call)| {
        let message = call.plan(&device).map(drop).map_err(|error| error.to_string());
        ensure!(
            message.as_ref().is_err_and(|it| it.contains(&format!("`{name}`"))),
            "{call:?} gave {message:?}"
        );
        Ok(())
    })
}
