//! How an INT4 tensor is described in each of its three packings, and the checks of that description.

use ferrofuse_gpu::abi::repack::Packing;

use super::repack::Source;
use super::{Checked, Names};
use crate::ops::gemm::{Format, Input, Int4Scales};
use crate::runtime::memory::{Argument, Extent, Matrices, Region};
use crate::{Float16, Result, View};

/// The nibbles in a word.
const WORD: usize = 8;

/// INT4 weights `[.., N, K]`, with their words as a checkpoint stores them. K is a multiple of 8.
///
/// An element is `(q - z) * s`, rounded once to the activations' type. `q` is its nibble, and the zero point `z` and
/// the scale `s` belong to its group of `g` values along K. The scales' shape gives `g`, which is 32, 64, 128 or K.
///
/// The GEMM's kernels read [compressed-tensors' packing](Self::compressed_tensors) without zero points. A call with
/// any other first repacks the weights into its workspace, so make a [`Repacked`](crate::Repacked) of those once.
///
/// ```
/// use ferrofuse::{Int4, View, f16};
///
/// let (n, k, groups) = (4096, 1024, 8);
/// let symmetric =
///     Int4::compressed_tensors(View::placeholder(&[n, k / 8])?, View::<f16>::placeholder(&[n, groups])?);
/// let (qzeros, scales) = (View::placeholder(&[groups, n / 8])?, View::<f16>::placeholder(&[groups, n])?);
/// let awq = Int4::awq(View::placeholder(&[k, n / 8])?, qzeros, scales);
/// let gptq = Int4::gptq(View::placeholder(&[k / 8, n])?, qzeros, scales);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Int4<'a> {
    pub(crate) words: Region<'a>,
    scales: Region<'a>,
    zero_points: Option<Region<'a>>,
    packing: Packing,
}

impl<'a> Int4<'a> {
    /// `packed` is `weight_packed`, `[.., N, K/8]`, with a word's first element in its low nibble. `scales` is
    /// `weight_scale`, `[.., N, K/g]`. The zero point is 8, unless [`zero_points`](Self::zero_points) gives others.
    pub fn compressed_tensors<T: Float16>(
        packed: impl Into<View<'a, i32>>,
        scales: impl Into<View<'a, T>>,
    ) -> Self {
        Self {
            words: packed.into().region,
            scales: scales.into().region,
            zero_points: None,
            packing: Packing::Rows,
        }
    }

    /// AWQ's packing: `qweight` is `[.., K, N/8]`, `qzeros` is `[.., K/g, N/8]` and `scales` is `[.., K/g, N]`. From the
    /// low end, a word's nibbles hold columns 0, 2, 4, 6, 1, 3, 5 and 7.
    pub fn awq<T: Float16>(
        qweight: impl Into<View<'a, i32>>,
        qzeros: impl Into<View<'a, i32>>,
        scales: impl Into<View<'a, T>>,
    ) -> Self {
        Self { packing: Packing::Awq, ..Self::compressed_tensors(qweight, scales).zero_points(qzeros) }
    }

    /// GPTQ's first packing: `qweight` is `[.., K/8, N]`, `qzeros` is `[.., K/g, ceil(N/8)]` and `scales` is
    /// `[.., K/g, N]`, with nibbles in natural order. `qzeros` holds one less than each zero point, modulo 16.
    ///
    /// Groups are taken to be in order, so a checkpoint whose `g_idx` says otherwise cannot be described.
    pub fn gptq<T: Float16>(
        qweight: impl Into<View<'a, i32>>,
        qzeros: impl Into<View<'a, i32>>,
        scales: impl Into<View<'a, T>>,
    ) -> Self {
        Self { packing: Packing::Gptq, ..Self::awq(qweight, qzeros, scales) }
    }

    /// Gives compressed-tensors' `weight_zero_point`, `[.., ceil(N/8), K/g]`, in which a word holds the zero points of
    /// 8 rows, the first in its low nibble. In the other packings it replaces `qzeros`.
    pub fn zero_points(self, zero_points: impl Into<View<'a, i32>>) -> Self {
        Self { zero_points: Some(zero_points.into().region), ..self }
    }
}

impl Int4<'_> {
    pub(crate) fn arguments(&self, names: &Names) -> [Option<Argument<'_>>; 3] {
        let zero_points = self.zero_points.as_ref().map(|words| words.input(names.zero_points));
        [Some(self.words.input(names.values)), Some(self.scales.input(names.scales)), zero_points]
    }

    pub(crate) fn check(&self, names: &Names) -> Result<Checked> {
        let source = self.source(names)?;
        Ok(match source.zero_points {
            None => Checked::in_place(source.input, source.extent),
            Some(_) => Checked { input: source.result(0), extent: source.extent, repack: Some(source) },
        })
    }

    /// N and K, or zeros if there are fewer than two dimensions.
    pub(crate) fn sizes(&self) -> [usize; 2] {
        let [rows, columns] = self.words.shape().last_chunk().copied().unwrap_or_default();
        match self.packing {
            Packing::Rows => [rows, WORD * columns],
            Packing::Awq => [WORD * columns, rows],
            Packing::Gptq => [columns, WORD * rows],
        }
    }

    fn source(&self, names: &Names) -> Result<Source> {
        let (words, scales) = (self.words.input(names.values), self.scales.input(names.scales));
        let [leading @ .., _, _] = words.shape() else {
            return Err(words.bad_shape("INT4 weights must have at least two dimensions"));
        };
        let (place, extent) = words.matrices()?;
        let [n, k] = self.sizes();
        if !k.is_multiple_of(WORD) {
            return Err(words.bad_shape(format!("that makes K {k}, and INT4 needs K to be a multiple of 8")));
        }
        words.count(extent.matrices as usize * n)?;
        let extent = Extent { rows: words.count(n)?, columns: words.count(k)?, ..extent };

        let by_rows = self.packing == Packing::Rows;
        let groups = match *scales.shape() {
            [.., _, groups] if by_rows => groups,
            [.., groups, _] => groups,
            _ => 1,
        };
        let expect = |tensor: &Argument<'_>, rows: usize, meanings: [&str; 2]| {
            let last = if by_rows { [rows, groups] } else { [groups, rows] };
            if tensor.shape().split_last_chunk() != Some((leading, &last)) {
                let (shape, meaning) = ([leading, &last].concat(), meanings[usize::from(!by_rows)]);
                return Err(tensor.bad_shape(format!("it must be {shape:?} ({meaning})")));
            }
            Ok(tensor.matrices()?.0)
        };
        let values = expect(&scales, n, ["N by K/g", "K/g by N"])?;
        let zero_points = self.zero_points.as_ref().map(|words| {
            expect(&words.input(names.zero_points), n.div_ceil(WORD), ["N/8 by K/g", "K/g by N/8"])
        });
        let format =
            Format::Int4(Int4Scales { values, dtype: scales.dtype, group: group(&scales, k, groups)? });
        let bytes =
            Matrices { matrix_stride: 4 * place.matrix_stride, row_stride: 4 * place.row_stride, ..place };
        let input = Input { values: bytes, format, repacked: false };
        Ok(Source { input, extent, packing: self.packing, zero_points: zero_points.transpose()? })
    }
}

/// The values in each of `groups` groups along `k`.
fn group(scales: &Argument<'_>, k: usize, groups: usize) -> Result<u32> {
    match [128, 64, 32].into_iter().find(|&group| groups.checked_mul(group) == Some(k)) {
        Some(group) => Ok(group as u32),
        None if groups == 1 => Ok(if k == 0 { 128 } else { k as u32 }),
        None => Err(scales.bad_shape(format!(
            "that divides K {k} into {groups} groups, and a group must have 32, 64, 128 or K values"
        ))),
    }
}
