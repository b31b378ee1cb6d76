//! Quantising to FP8 on the CPU. Every step is correctly rounded `f32` arithmetic.

use rayon::prelude::*;

use super::{Invalid, Values, e4m3, require};

/// A matrix in FP8.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Quantized {
    /// An e4m3fn code for each value, row-major.
    pub codes: Vec<u8>,
    /// A scale for each group, row-major.
    pub scales: Vec<f32>,
}

/// Quantises a matrix of `[rows, k]`, in groups of `[group_rows, group_k]` values that share a scale. Those at the
/// edges may be smaller. So `[1, 128]` suits activations, `[128, 128]` weights, and `[rows, k]` gives a single scale.
///
/// A scale is `max(amax, 1e-4) / 448`, or NaN if a value of its group is not finite. A code is the nearest to
/// `x / scale`.
///
/// ```
/// let quantized = ferrofuse::reference::fp8::quantize(&[7.0f32, -3.5, 0.0, 896.0][..], [2, 2], [1, 2])?;
/// assert_eq!(quantized.scales, [1.0 / 64.0, 2.0]);
/// assert_eq!(quantized.codes, [0x7e, 0xf6, 0x00, 0x7e]);
/// # Ok::<(), ferrofuse::reference::Invalid>(())
/// ```
///
/// # Errors
/// If `x` does not have that shape, or a side of a group is 0.
pub fn quantize<'a>(
    x: impl Into<Values<'a>>,
    [rows, k]: [usize; 2],
    [group_rows, group_k]: [usize; 2],
) -> Result<Quantized, Invalid> {
    let x = x.into();
    x.require_shape("x", &[rows, k])?;
    require!(group_rows > 0 && group_k > 0, "a group is {group_rows} by {group_k}, but cannot be empty");
    let band = |first: usize| {
        let band = Vec::from_iter((first..first + group_rows.min(rows - first)).map(|row| x.row(row, k)));
        let scale = |first: usize| {
            let mut group = band.iter().flat_map(|row| row[first..].iter().take(group_k));
            let largest = group.try_fold(1e-4, |largest, x| x.is_finite().then_some(x.abs().max(largest)));
            largest.map_or(f32::NAN, |largest| largest / 448.0)
        };
        let scales = Vec::from_iter((0..k).step_by(group_k).map(scale));
        let values = band.iter().flat_map(|row| row.iter().enumerate());
        (Vec::from_iter(values.map(|(column, x)| e4m3::code(x / scales[column / group_k]))), scales)
    };
    let (codes, scales): (Vec<_>, Vec<_>) = (0..rows).into_par_iter().step_by(group_rows).map(band).unzip();
    Ok(Quantized { codes: codes.concat(), scales: scales.concat() })
}
