//! NVFP4 on the CPU: quantising, dequantising and the blocked scale layout.
//!
//! The GPU's quantiser and dequantiser match these bit for bit, so the arithmetic here is f32, each step
//! rounded to nearest.

use rayon::prelude::*;

use super::values::Precision;
use super::{Invalid, Values, require, require_len};

/// Elements that share a scale.
pub(super) const BLOCK: usize = 16;
/// The magnitudes of e2m1's codes 0 to 7. Bit 3 is the sign.
const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
const E2M1_GRID: Precision = Precision { digits: 2, least_exponent: 0, largest: 6.0 };
pub(super) const E4M3_GRID: Precision = Precision { digits: 4, least_exponent: -6, largest: 448.0 };
const E4M3_ONE: u8 = 0x38;
pub(super) const E4M3_NAN: u8 = 0x7F;

/// The value of every e4m3fn byte with a clear sign bit, rising.
pub(super) const E4M3: [f32; 128] = {
    let mut table = [f32::NAN; 128];
    let mut byte = 0;
    while byte < E4M3_NAN as usize {
        let (exponent, fraction) = (byte >> 3, byte & 7);
        let multiples_of_least = if exponent == 0 { fraction } else { (8 + fraction) << (exponent - 1) };
        table[byte] = multiples_of_least as f32 / 512.0;
        byte += 1;
    }
    table
};

/// A quantised tensor. Element `i` stands for its code, times `scales[i / 16]`, times `global_scale`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Quantized {
    /// Two e2m1 codes per byte, the even element in the low nibble.
    pub codes: Vec<u8>,
    /// One e4m3 byte per 16 elements, row-major.
    pub scales: Vec<u8>,
    /// The factor for the whole tensor.
    pub global_scale: f32,
}

/// Quantises `x`, with the given global scale `g` or else `amax / (6 * 448)`, which is 1 if that is zero.
///
/// A scale group's scale is `amax(group) / (6 g)`, clamped to 2^-9..448 and rounded to e4m3, or 1 for a group of
/// zeros. A code is `x / (scale * g)`, rounded to nearest with ties to even and saturating at 6; it keeps the
/// sign bit of `x`. A group that holds a NaN or an infinity gets the NaN scale and zero codes, and such
/// elements do not count towards the tensor's `amax`.
///
/// # Errors
/// If the number of elements is not a multiple of 16.
pub fn quantize<'a>(x: impl Into<Values<'a>>, global_scale: Option<f32>) -> Result<Quantized, Invalid> {
    let x = x.into();
    let groups = groups(&x)?;
    let global_scale = global_scale.unwrap_or_else(|| {
        let scale = groups.clone().map(|group| amax(&group)).reduce(|| 0.0, f32::max) / (6.0 * 448.0);
        if scale == 0.0 { 1.0 } else { scale }
    });
    let (codes, scales): (Vec<[u8; 8]>, Vec<u8>) = groups
        .map(|group| quantize_group(&group, |amax| amax / (6.0 * global_scale), |scale| scale * global_scale))
        .unzip();
    Ok(Quantized { codes: codes.into_flattened(), scales, global_scale })
}

/// As [`quantize`], with a global scale `d` that divides, in compressed-tensors' order of operations: a group's
/// scale is rounded from `amax(group) / 6 * d`, and a code from `x / (scale / d)`. The result's `global_scale`,
/// which is a factor, is `1 / d`.
///
/// # Errors
/// If the number of elements is not a multiple of 16.
pub fn quantize_with_global_divisor<'a>(
    x: impl Into<Values<'a>>,
    divisor: f32,
) -> Result<Quantized, Invalid> {
    let (codes, scales): (Vec<[u8; 8]>, Vec<u8>) = groups(&x.into())?
        .map(|group| quantize_group(&group, |amax| amax / 6.0 * divisor, |scale| scale / divisor))
        .unzip();
    Ok(Quantized { codes: codes.into_flattened(), scales, global_scale: 1.0 / divisor })
}

/// The scale groups of `x`.
fn groups(x: &Values<'_>) -> Result<impl IndexedParallelIterator<Item = Vec<f32>> + Clone, Invalid> {
    require!(x.len().is_multiple_of(BLOCK), "x has {} elements, which is not a multiple of 16", x.len());
    x.require_shape("x", &[x.len()])?;
    Ok((0..x.len() / BLOCK).into_par_iter().map(|group| x.row(group, BLOCK)))
}

fn amax(group: &[f32]) -> f32 {
    group.iter().filter(|x| x.is_finite()).fold(0.0, |amax, x| x.abs().max(amax))
}

/// `ideal_scale` takes the largest magnitude to the scale before rounding, and `step` a scale to the value of code 1.0.
fn quantize_group(
    group: &[f32],
    ideal_scale: impl Fn(f32) -> f32,
    step: impl Fn(f32) -> f32,
) -> ([u8; 8], u8) {
    if group.iter().any(|x| !x.is_finite()) {
        return ([0; 8], E4M3_NAN);
    }
    let scale = match amax(group) {
        0.0 => E4M3_ONE,
        amax => encode(ideal_scale(amax).max(E4M3[1]), E4M3_GRID, &E4M3),
    };
    let step = step(E4M3[usize::from(scale)]);
    let code = |x: f32| encode(x.abs() / step, E2M1_GRID, &E2M1) | (u8::from(x.is_sign_negative()) << 3);
    (std::array::from_fn(|pair| code(group[2 * pair]) | (code(group[2 * pair + 1]) << 4)), scale)
}

/// The index in `table` of `magnitude` rounded to `grid`, saturating. A NaN (0 / 0) gives index 0.
pub(super) fn encode(magnitude: f32, grid: Precision, table: &[f32]) -> u8 {
    let rounded = grid.round(f64::from(magnitude).clamp(0.0, grid.largest));
    table.partition_point(|&value| f64::from(value) < rounded) as u8
}

/// Element `index`: its code's value times its group's scale, which is exact.
pub(super) fn element(codes: &[u8], scales: &[u8], index: usize) -> f32 {
    e2m1((codes[index / 2] >> (index % 2 * 4)) & 15) * super::e4m3::value(scales[index / BLOCK])
}

/// The value of a 4-bit code.
pub(super) fn e2m1(code: u8) -> f32 {
    let magnitude = E2M1[usize::from(code & 7)];
    if code < 8 { magnitude } else { -magnitude }
}

/// Each code times its group's scale, which is exact, times `global_scale`. `scales` is row-major.
///
/// # Errors
/// Unless there is one scale for every eight bytes of codes.
pub fn dequantize(codes: &[u8], scales: &[u8], global_scale: f32) -> Result<Vec<f32>, Invalid> {
    require_len("codes", codes.len(), &[scales.len(), BLOCK / 2])?;
    Ok((0..2 * codes.len())
        .into_par_iter()
        .map(|index| element(codes, scales, index) * global_scale)
        .collect())
}

/// Rearranges row-major scales into the blocked layout of cuBLAS and CUTLASS, filling the gaps with
/// `padding`.
///
/// `shape` is `[matrices, rows, K]`; each matrix is padded by itself, to 128 rows and 4 scale columns.
///
/// # Errors
/// If K is not a multiple of 16, or `scales` does not fit the shape.
pub fn scales_to_blocked(scales: &[u8], shape: [usize; 3], padding: u8) -> Result<Vec<u8>, Invalid> {
    let (padded_shape, offsets) = blocked_layout(shape)?;
    require_len("scales", scales.len(), &[shape[0], shape[1], shape[2] / BLOCK])?;
    let mut blocked = vec![padding; padded_shape.iter().product()];
    for (offset, &scale) in offsets.zip(scales) {
        blocked[offset] = scale;
    }
    Ok(blocked)
}

/// The inverse of [`scales_to_blocked`].
///
/// # Errors
/// If K is not a multiple of 16, or `blocked` does not fit the padded shape.
pub fn scales_from_blocked(blocked: &[u8], shape: [usize; 3]) -> Result<Vec<u8>, Invalid> {
    let (padded_shape, offsets) = blocked_layout(shape)?;
    require_len("the blocked scales", blocked.len(), &padded_shape)?;
    Ok(offsets.map(|offset| blocked[offset]).collect())
}

/// The padded shape of blocked scales, and where each scale lies, in row-major order.
fn blocked_layout(
    [matrices, rows, k]: [usize; 3],
) -> Result<([usize; 3], impl Iterator<Item = usize>), Invalid> {
    require!(k % BLOCK == 0, "K is {k}, which is not a multiple of 16");
    let (columns, bands, tiles_across) = (k / BLOCK, rows.div_ceil(128), k.div_ceil(64));
    let offset = move |matrix: usize, row: usize, column: usize| {
        let tile = (matrix * bands + row / 128) * tiles_across + column / 4;
        tile * 512 + row % 32 * 16 + row % 128 / 32 * 4 + column % 4
    };
    let offsets = (0..matrices).flat_map(move |matrix| {
        (0..rows).flat_map(move |row| (0..columns).map(move |column| offset(matrix, row, column)))
    });
    Ok(([matrices, bands.saturating_mul(128), tiles_across * 4], offsets))
}
