//! Random FP8, MXFP4 and INT4 operands for `check`. Each has a `shape` of `[.., rows, K]`, and elements near `size`.

use ferrofuse_model::checkpoint::{FP8_BLOCK, Fp8Scaling, Int4Packing};

use super::cases::normal;
use crate::job::{Encoding, Half, Operand, Quantized, Tensor};
use crate::random::Random;

/// The values that share one of INT4's scales.
const GROUP: usize = 64;

/// `shape` with its last two sizes changed.
fn resized(shape: &[usize], change: impl Fn(usize, usize) -> [usize; 2]) -> Vec<usize> {
    let (stack, &[rows, k]) = shape.split_last_chunk().expect("an operand has rows");
    [stack, &change(rows, k)].concat()
}

pub fn fp8(random: &mut Random, shape: Vec<usize>, scaling: Fp8Scaling, size: f32) -> Operand {
    let codes = Tensor::from_fn(&shape, || ferrofuse::reference::e4m3::code(64.0 * random.normal()));
    let scale_shape = resized(&shape, |rows, k| match scaling {
        Fp8Scaling::Tensor => [1, 1],
        Fp8Scaling::Row => [rows, 1],
        Fp8Scaling::RowBlock => [rows, k.div_ceil(FP8_BLOCK)],
        Fp8Scaling::Block => [rows.div_ceil(FP8_BLOCK), k.div_ceil(FP8_BLOCK)],
    });
    let scales = Tensor::from_fn(&scale_shape, || size / 64.0 * (0.5 * random.normal()).exp()).into();
    Operand::quantized(codes.into(), Quantized { shape, scales, encoding: Encoding::Fp8(scaling) })
}

pub fn mxfp4(random: &mut Random, shape: Vec<usize>, size: f32) -> Operand {
    let scale_shape = resized(&shape, |rows, k| [rows, k / 32]);
    let blocks = Tensor::from_fn(&[&scale_shape[..], &[16]].concat(), || random.codes());
    let scales = Tensor::from_fn(&scale_shape, || (125.0 + size.log2()) as u8 + random.below(3) as u8).into();
    Operand::quantized(blocks.into(), Quantized { shape, scales, encoding: Encoding::Mxfp4 })
}

pub fn int4<T: Half>(random: &mut Random, shape: Vec<usize>, packing: Int4Packing, size: f32) -> Operand {
    let mut words = |change: fn(usize, usize) -> [usize; 2]| {
        Tensor::from_fn(&resized(&shape, change), || u32::from_le_bytes([(); 4].map(|()| random.codes())))
    };
    let packed = words(match packing {
        Int4Packing::CompressedTensors => |n, k| [n, k / 8],
        Int4Packing::Awq => |n, k| [k, n / 8],
        Int4Packing::Gptq => |n, k| [k / 8, n],
    });
    let is_transposed = packing != Int4Packing::CompressedTensors;
    let zeros = is_transposed.then(|| Box::new(words(|n, k| [k / GROUP, n / 8]).into()));
    let scale_shape = resized(&shape, |n, k| if is_transposed { [k / GROUP, n] } else { [n, k / GROUP] });
    let scales = normal::<T>(random, &scale_shape, size / 5.0).into();
    Operand::quantized(packed.into(), Quantized { shape, scales, encoding: Encoding::Int4(packing, zeros) })
}
