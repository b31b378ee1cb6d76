//! The NVFP4 quantiser and dequantiser, bit for bit against the reference.

use ferrofuse::DType;
use ferrofuse_tests::quantize::{Direction, QuantizeCase};
use ferrofuse_tests::{Case, Halves, Layout, Outcome, Suite, Target};
use ferrofuse_tests::{check_all, check_cases, name, register};
use itertools::iproduct;

pub fn register(suite: &mut Suite) {
    suite.seeded(&name!(random), 120, 40, random);
    register!(suite.each_path:
        every_code_with_every_scale, every_16_bit_value, ties, extreme_sizes, empty_tensors);
    register!(suite.alone: far_strides);
}

fn random(target: &Target, seed: u64) -> Outcome {
    QuantizeCase::draw(seed, target.scaled(500_000, 8192)).check(target).map(drop)
}

fn every_code_with_every_scale(target: &Target) -> Outcome {
    check_all(iproduct!(QuantizeCase::TYPES, [1.0, 0.3]), |(dtype, global)| {
        let case = QuantizeCase::new(Direction::Dequantize, dtype, [1, 256, 16]);
        let mut inputs = case.inputs();
        inputs.codes = [0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE].repeat(256);
        (inputs.scales, inputs.globals) = ((0..=255).collect(), vec![global]);
        case.check_with(target, &inputs).map(drop)
    })
}

/// Quantises `wide`, with a global scale that is measured, and with a given 1 that multiplies or divides.
fn quantize(target: &Target, dtype: DType, wide: &[f32]) -> Outcome {
    check_all([Direction::Measure, Direction::Quantize, Direction::QuantizeDividing], |direction| {
        let case = QuantizeCase::new(direction, dtype, [1, wide.len() / 16, 16]);
        let mut inputs = case.inputs();
        (inputs.wide, inputs.globals) = (wide.to_vec(), vec![1.0]);
        case.check_with(target, &inputs).map(drop)
    })
}

/// Subnormals, infinities and NaNs included, in an order that mixes sizes within a scale group.
fn every_16_bit_value(target: &Target) -> Outcome {
    let bits: Vec<u16> = (0..=u16::MAX).map(|index| index.wrapping_mul(73)).collect();
    check_all([DType::F16, DType::Bf16], |dtype| {
        quantize(target, dtype, &Halves { dtype, bits: bits.clone() }.to_f32())
    })
}

/// Values midway between two codes, under scales midway between two e4m3 numbers or exactly on one.
fn ties(target: &Target) -> Outcome {
    let group =
        [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0, -0.25, -0.75, -1.25, -1.75, -2.5, -3.5, -5.0, -0.0];
    let sizes = iproduct!(16..32u8, [-11, -9, -7, 0, 8])
        .map(|(sixteenths, power)| f32::from(sixteenths) / 16.0 * 2f32.powi(power));
    quantize(target, DType::F32, &iproduct!(sizes, group).map(|(size, x)| x * size).collect::<Vec<_>>())
}

fn extreme_sizes(target: &Target) -> Outcome {
    check_all([0.0, 1e-44, 1e-40, 1e-36, f32::MAX / 16.0], |size| {
        quantize(
            target,
            DType::F32,
            &(0..32u8).map(|index| (f32::from(index) - 15.0) * size).collect::<Vec<_>>(),
        )
    })
}

fn empty_tensors(target: &Target) -> Outcome {
    let cases = iproduct!(QuantizeCase::DIRECTIONS, [[0, 2, 16], [1, 0, 16], [2, 2, 0]])
        .map(|(direction, shape)| QuantizeCase::new(direction, DType::Bf16, shape));
    check_cases(target, cases)
}

fn far_strides(target: &Target) -> Outcome {
    target.require_memory(17)?;
    let cases = iproduct!(QuantizeCase::DIRECTIONS, 0..2).map(|(direction, dim)| QuantizeCase {
        layout: Layout::Far(dim),
        ..QuantizeCase::new(direction, DType::Bf16, [3, 5, 32])
    });
    check_cases(target, cases)
}
