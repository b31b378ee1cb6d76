//! FP8, MXFP4 and INT4 tensors on the CPU, as checkpoints store them. Each converts to [`Values`].
//!
//! Every `shape` is `[matrices, rows, K]`, in values, and every slice is dense and row-major.

use std::array::from_fn;
use std::ops::Range;

use super::values::Precision;
use super::{Invalid, Values, e4m3, nvfp4, require, require_len};
use crate::DType;

/// The side of FP8's blocks.
const FP8_BLOCK: usize = 128;
const MXFP4_BLOCK: usize = 32;

/// An FP8 tensor, described as [`ferrofuse::Fp8`](crate::Fp8) is. An element is its code times its scale, in f32.
///
/// ```
/// use ferrofuse::reference::{Fp8, Linear, Pick};
///
/// let weights = Fp8::per_row(&[0x38, 0x40], &[0.25], [1, 1, 2])?; // 1 and 2, times 1/4
/// let expected = Linear::new(&[4.0, 8.0][..], weights, [1, 1, 2]).evaluate(Pick::All, Pick::All)?;
/// assert_eq!(expected.to_vec(), [5.0]);
/// # Ok::<(), ferrofuse::reference::Invalid>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Fp8<'a> {
    codes: &'a [u8],
    scales: &'a [f32],
    shape: [usize; 3],
    /// The matrices, rows and columns that share a scale.
    block: [usize; 3],
}

impl<'a> Fp8<'a> {
    /// One scale for all, or one for each matrix.
    ///
    /// # Errors
    /// For each constructor, if a slice does not fit the shape.
    pub fn per_tensor(codes: &'a [u8], scales: &'a [f32], shape: [usize; 3]) -> Result<Self, Invalid> {
        let matrices = if scales.len() == 1 { usize::MAX } else { 1 };
        Self::new(codes, scales, shape, [matrices, usize::MAX, usize::MAX])
    }

    /// A scale for each row.
    pub fn per_row(codes: &'a [u8], scales: &'a [f32], shape: [usize; 3]) -> Result<Self, Invalid> {
        Self::new(codes, scales, shape, [1, 1, usize::MAX])
    }

    /// A scale for each block of 128 by 128.
    pub fn per_block(codes: &'a [u8], scales: &'a [f32], shape: [usize; 3]) -> Result<Self, Invalid> {
        Self::new(codes, scales, shape, [1, FP8_BLOCK, FP8_BLOCK])
    }

    /// A scale for each 128 values of a row.
    pub fn per_row_block(codes: &'a [u8], scales: &'a [f32], shape: [usize; 3]) -> Result<Self, Invalid> {
        Self::new(codes, scales, shape, [1, 1, FP8_BLOCK])
    }

    fn new(
        codes: &'a [u8],
        scales: &'a [f32],
        shape: [usize; 3],
        block: [usize; 3],
    ) -> Result<Self, Invalid> {
        let tensor = Self { codes, scales, shape, block };
        require_len("the FP8 tensor", codes.len(), &shape)?;
        require_len("the FP8 tensor's scales", scales.len(), &tensor.blocks())?;
        Ok(tensor)
    }

    /// The blocks along each dimension.
    fn blocks(&self) -> [usize; 3] {
        [0, 1, 2].map(|dim| {
            if self.block[dim] == usize::MAX { 1 } else { self.shape[dim].div_ceil(self.block[dim]) }
        })
    }

    /// Some columns of one row, which is counted through all the matrices.
    fn decode(&self, row: usize, columns: Range<usize>) -> Vec<f32> {
        let ([_, rows, k], [_, row_blocks, k_blocks]) = (self.shape, self.blocks());
        let first_scale = (row / rows / self.block[0] * row_blocks + row % rows / self.block[1]) * k_blocks;
        let mut values = Vec::with_capacity(columns.len());
        for (block, columns) in by_groups(columns, self.block[2]) {
            let scale = self.scales[first_scale + block];
            values.extend(self.codes[row * k..][columns].iter().map(|&code| e4m3::value(code) * scale));
        }
        values
    }
}

/// An MXFP4 tensor, described as [`ferrofuse::Mxfp4`](crate::Mxfp4) is. The scale byte 255 is NaN.
#[derive(Clone, Copy, Debug)]
pub struct Mxfp4<'a> {
    blocks: &'a [u8],
    scales: &'a [u8],
    shape: [usize; 3],
    rounded_to: Precision,
}

impl<'a> Mxfp4<'a> {
    /// Each element is rounded to `dtype`, which is that of the activations. In bf16 that is exact short of overflow.
    ///
    /// # Errors
    /// If a slice does not fit the shape, K is not a multiple of 32, or `dtype` is not f16, bf16 or f32.
    pub fn new(blocks: &'a [u8], scales: &'a [u8], shape: [usize; 3], dtype: DType) -> Result<Self, Invalid> {
        let [matrices, rows, k] = shape;
        require!(k % MXFP4_BLOCK == 0, "K is {k}, but MXFP4 needs a multiple of 32");
        require_len("the MXFP4 tensor's blocks", blocks.len(), &[matrices, rows, k / 2])?;
        require_len("the MXFP4 tensor's scales", scales.len(), &[matrices, rows, k / MXFP4_BLOCK])?;
        Ok(Self { blocks, scales, shape, rounded_to: precision(dtype)? })
    }

    /// As [`Fp8::decode`].
    fn decode(&self, row: usize, columns: Range<usize>) -> Vec<f32> {
        let (k, mut values) = (self.shape[2], Vec::with_capacity(columns.len()));
        for (block, columns) in by_groups(columns, MXFP4_BLOCK) {
            let scale = match self.scales[row * k / MXFP4_BLOCK + block] {
                u8::MAX => f64::NAN,
                byte => f64::from_bits((u64::from(byte) + 1023 - 127) << 52),
            };
            let by_code: [f32; 16] =
                from_fn(|code| narrow(f64::from(nvfp4::e2m1(code as u8)) * scale, self.rounded_to));
            let code = |column: usize| self.blocks[(row * k + column) / 2] >> (column % 2 * 4) & 15;
            values.extend(columns.map(|column| by_code[usize::from(code(column))]));
        }
        values
    }
}

/// An INT4 tensor, described as [`ferrofuse::Int4`](crate::Int4) is. The number of scales gives the size of a group.
///
/// An element is `(q - z) * s` rounded to `dtype`, which is that of the activations, with `s` first rounded to it too.
#[derive(Clone, Copy, Debug)]
pub struct Int4<'a> {
    packing: Packing,
    words: &'a [i32],
    zero_points: Option<&'a [i32]>,
    scales: &'a [f32],
    shape: [usize; 3],
    /// Those in a row.
    groups: usize,
    rounded_to: Precision,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Packing {
    CompressedTensors,
    Awq,
    Gptq,
}

/// The columns that the nibbles of an AWQ word hold, from its low end.
const AWQ_COLUMNS: [usize; 8] = [0, 2, 4, 6, 1, 3, 5, 7];

impl<'a> Int4<'a> {
    /// compressed-tensors' packing. Without zero points, each is 8.
    ///
    /// # Errors
    /// For each constructor, if a slice does not fit the shape, or `dtype` is not f16, bf16 or f32.
    pub fn compressed_tensors(
        packed: &'a [i32],
        zero_points: Option<&'a [i32]>,
        scales: &'a [f32],
        shape: [usize; 3],
        dtype: DType,
    ) -> Result<Self, Invalid> {
        let [matrices, rows, k] = shape;
        require!(k % 8 == 0, "K is {k}, but INT4 needs a multiple of 8");
        require_len("the INT4 tensor", packed.len(), &[matrices, rows, k / 8])?;
        let groups = scales.len().checked_div(matrices * rows).unwrap_or(1);
        require_len("the INT4 tensor's scales", scales.len(), &[matrices, rows, groups])?;
        require!(k.is_multiple_of(groups), "a row has {groups} scales, which do not divide K {k}");
        if let Some(words) = zero_points {
            require_len("the INT4 tensor's zero points", words.len(), &[matrices, rows.div_ceil(8), groups])?;
        }
        let (packing, rounded_to) = (Packing::CompressedTensors, precision(dtype)?);
        Ok(Self { packing, words: packed, zero_points, scales, shape, groups, rounded_to })
    }

    /// AWQ's packing.
    pub fn awq(
        qweight: &'a [i32],
        qzeros: &'a [i32],
        scales: &'a [f32],
        shape: [usize; 3],
        dtype: DType,
    ) -> Result<Self, Invalid> {
        require!(shape[1].is_multiple_of(8), "N is {}, but AWQ needs a multiple of 8", shape[1]);
        Ok(Self { packing: Packing::Awq, ..Self::gptq(qweight, qzeros, scales, shape, dtype)? })
    }

    /// GPTQ's first packing, with its groups in order.
    pub fn gptq(
        qweight: &'a [i32],
        qzeros: &'a [i32],
        scales: &'a [f32],
        shape: [usize; 3],
        dtype: DType,
    ) -> Result<Self, Invalid> {
        Ok(Self {
            packing: Packing::Gptq,
            ..Self::compressed_tensors(qweight, Some(qzeros), scales, shape, dtype)?
        })
    }

    /// As [`Fp8::decode`].
    fn decode(&self, row: usize, columns: Range<usize>) -> Vec<f32> {
        let ([_, n, k], groups) = (self.shape, self.groups);
        let (matrix, row, row_words) = (row / n, row % n, n.div_ceil(8));
        let nibble = |word: i32, place: usize| word >> (4 * place) & 15;
        let awq_place = AWQ_COLUMNS.iter().take_while(|&&held| held != row % 8).count();
        let q = |column: usize| match self.packing {
            Packing::CompressedTensors => {
                nibble(self.words[((matrix * n + row) * k + column) / 8], column % 8)
            }
            Packing::Awq => nibble(self.words[(matrix * k + column) * row_words + row / 8], awq_place),
            Packing::Gptq => nibble(self.words[(matrix * k + column) / 8 * n + row], column % 8),
        };
        let mut values = Vec::with_capacity(columns.len());
        for (group, columns) in by_groups(columns, k / groups.max(1)) {
            let transposed = (matrix * groups + group) * row_words + row / 8;
            let z = self.zero_points.map_or(8, |words| match self.packing {
                Packing::CompressedTensors => {
                    nibble(words[(matrix * row_words + row / 8) * groups + group], row % 8)
                }
                Packing::Awq => nibble(words[transposed], awq_place),
                Packing::Gptq => (nibble(words[transposed], row % 8) + 1) & 15,
            });
            let s = match self.packing {
                Packing::CompressedTensors => self.scales[(matrix * n + row) * groups + group],
                Packing::Awq | Packing::Gptq => self.scales[(matrix * groups + group) * n + row],
            };
            let s = f64::from(narrow(s.into(), self.rounded_to));
            let by_code: [f32; 16] = from_fn(|q| narrow(f64::from(q as i32 - z) * s, self.rounded_to));
            values.extend(columns.map(|column| by_code[q(column) as usize]));
        }
        values
    }
}

macro_rules! as_values {
    ($($format:ident),+) => {$(
        impl<'a> From<$format<'a>> for Values<'a> {
            fn from(tensor: $format<'a>) -> Self {
                Self::$format(tensor)
            }
        }

        impl $format<'_> {
            /// Every element, in row-major order.
            pub fn to_vec(&self) -> Vec<f32> {
                self.elements(0..self.len())
            }

            /// A range of the elements, in row-major order.
            pub(super) fn elements(&self, range: Range<usize>) -> Vec<f32> {
                let k = self.shape[2];
                let rows = by_groups(range, k).map(|(row, it)| self.decode(row, it.start - row * k..it.end - row * k));
                Vec::from_iter(rows).concat()
            }

            pub(super) fn len(&self) -> usize {
                self.shape.iter().product()
            }
        }
    )+};
}
as_values!(Fp8, Mxfp4, Int4);

/// Cuts `range` at the multiples of `size`, and gives each piece with the number of its group.
fn by_groups(range: Range<usize>, size: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    let groups = if range.is_empty() { 0..0 } else { range.start / size..range.end.div_ceil(size) };
    groups.map(move |group| (group, range.start.max(group * size)..range.end.min((group + 1) * size)))
}

fn precision(dtype: DType) -> Result<Precision, Invalid> {
    match dtype {
        DType::F16 => Ok(Values::F16(&[]).precision()),
        DType::Bf16 => Ok(Values::Bf16(&[]).precision()),
        DType::F32 => Ok(Values::F32(&[]).precision()),
        _ => Err(Invalid(format!("dtype is {dtype}, but must be f16, bf16 or f32"))),
    }
}

/// Rounds to nearest, with overflow to infinity.
fn narrow(x: f64, to: Precision) -> f32 {
    let rounded = if x.is_finite() { to.round(x) } else { x };
    if rounded.abs() > to.largest { (rounded * f64::INFINITY) as f32 } else { rounded as f32 }
}
