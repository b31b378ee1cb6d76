//! What NVFP4's quantiser leaves open: which tensors share a global scale, and whether another block scale is better.

use std::collections::BTreeMap;

use ferrofuse::reference::e4m3;
use ferrofuse::reference::nvfp4::{self, Quantized};
use rayon::prelude::*;

use crate::failure::Result;
use crate::files::Stored;

/// The elements that share a block scale.
pub const GROUP: usize = 16;

/// What checkpoints call the projections that vLLM fuses, keeping one global scale for each set.
const FUSED: [&[&str]; 5] =
    [&["gate", "up"], &["w1", "w3"], &["b1", "b2"], &["q", "k", "v"], &["wq", "wk", "wv"]];

/// Divides the tensors into sets whose names differ only in which of a fused layer's projections they are.
pub fn fused_sets(tensors: &[&Stored]) -> Vec<Vec<usize>> {
    let mut sets: BTreeMap<Vec<&str>, Vec<usize>> = BTreeMap::new();
    for (index, stored) in tensors.iter().enumerate() {
        let first_of_set = |word| FUSED.iter().find(|set| set.contains(&word)).map_or(word, |set| set[0]);
        sets.entry(stored.name.split(['.', '_']).map(first_of_set).collect()).or_default().push(index);
    }
    sets.into_values().collect()
}

/// The global scale that these tensors would get if they were one.
pub fn global_scale<'a>(tensors: impl IntoIterator<Item = &'a Stored>) -> Result<f32> {
    const PIECE: usize = 4 << 20;
    // The scale follows from the largest magnitude alone, so one scale group that holds it stands for them all.
    let mut largest = [0.0f32; GROUP];
    for stored in tensors {
        let len = stored.shape.iter().product();
        for first in (0..len).step_by(PIECE) {
            let finite =
                stored.floats_in(first..len.min(first + PIECE))?.into_iter().filter(|it| it.is_finite());
            largest[0] = finite.map(f32::abs).fold(largest[0], f32::max);
        }
    }
    Ok(nvfp4::quantize(&largest[..], None)?.global_scale)
}

/// Quantises as the GPU does, and with `search` then gives each scale group the block scale that suits it best.
pub fn quantize(x: &[f32], global_scale: Option<f32>, search: bool) -> Result<Quantized> {
    let mut result = nvfp4::quantize(x, global_scale)?;
    if search {
        let Quantized { codes, scales, global_scale, .. } = &mut result;
        let groups = (x.par_chunks(GROUP), codes.par_chunks_mut(GROUP / 2), scales.par_iter_mut());
        groups.into_par_iter().for_each(|(group, codes, scale)| improve(group, codes, scale, *global_scale));
    }
    Ok(result)
}

/// The usual scale takes a group's largest magnitude to 6. These neighbours of it take that to between 3.3 and 8,
/// which trades the error of the largest element against that of the others.
const NEIGHBOURS: std::ops::RangeInclusive<i8> = -3..=7;

fn improve(group: &[f32], codes: &mut [u8], scale: &mut u8, global_scale: f32) {
    let step = |scale: u8| e4m3::value(scale) * global_scale;
    let error = |scale: u8| {
        let step = step(scale);
        let squares = group.iter().map(|x| x.abs() / step).map(|x| (x - nearest(x).1).powi(2));
        f64::from(squares.sum::<f32>()) * f64::from(step).powi(2)
    };
    let mut best = (error(*scale), *scale);
    // 0 is a scale of zero, and 0x7f is NaN. A group with the NaN scale keeps it, as no error is below NaN.
    for other in NEIGHBOURS.map(|by| scale.wrapping_add_signed(by)).filter(|other| (1..0x7f).contains(other))
    {
        let error = error(other);
        if error < best.0 {
            best = (error, other);
        }
    }
    if best.1 != *scale {
        *scale = best.1;
        let code = |x: f32| nearest(x.abs() / step(best.1)).0 | u8::from(x.is_sign_negative()) << 3;
        codes
            .iter_mut()
            .zip(group.chunks(2))
            .for_each(|(byte, pair)| *byte = code(pair[0]) | code(pair[1]) << 4);
    }
}

/// The e2m1 code nearest to a magnitude, and its value. It has no branches, since the search spends its time here.
fn nearest(magnitude: f32) -> (u8, f32) {
    const VALUES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
    VALUES.windows(2).fold((0, 0.0), |(code, value), pair| {
        let is_above = 2.0 * magnitude > pair[0] + pair[1];
        (code + u8::from(is_above), if is_above { pair[1] } else { value })
    })
}
