//! How an NVFP4 tensor is described, and the checks of that description.

use ferrofuse_gpu::abi::nvfp4::{self, Nvfp4Matrix};

use crate::ops::formats::Names;
use crate::ops::scalar::Factor;
use crate::runtime::memory::{Argument, Extent, Matrices, Region};
use crate::{ArgumentKind, DType, Result, Scalar, View};

/// The values that share a scale.
pub(super) const BLOCK: usize = nvfp4::BLOCK as usize;

/// How the e4m3 scales of an NVFP4 matrix lie in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ScaleLayout {
    /// `[.., rows, K/16]`, as in checkpoints.
    #[default]
    Rows,
    /// The layout of cuBLAS and CUTLASS: tiles of 128 rows by 4 scales, with any bytes as padding. With
    /// `CB = ceil(K/64)`, the scale in row `r` and column `c` is byte
    /// `(r/128 * CB + c/4) * 512 + r%32 * 16 + r%128/32 * 4 + c%4`.
    ///
    /// The view may have any shape that holds [`blocked_len`](Self::blocked_len) contiguous bytes for each
    /// matrix. A matrix is the last two dimensions of the values, and each is padded by itself.
    Blocked,
}

impl ScaleLayout {
    /// The bytes of blocked scales for one matrix of `rows` by `k` values.
    ///
    /// ```
    /// assert_eq!(ferrofuse::ScaleLayout::blocked_len(130, 80), 256 * 8);
    /// ```
    pub const fn blocked_len(rows: usize, k: usize) -> usize {
        rows.div_ceil(128).saturating_mul(k.div_ceil(64)).saturating_mul(512)
    }
}

/// An NVFP4 tensor `[.., rows, K]`, with its bytes as a checkpoint stores them. K is a multiple of 16.
///
/// An element is its e2m1 value, times the e4m3 scale of its group of 16, times or divided by a global scale.
///
/// ```
/// use ferrofuse::{Nvfp4, View};
///
/// let (values, scales) = (View::placeholder(&[4096, 512])?, View::placeholder(&[4096, 64])?);
/// let model_opt = Nvfp4::new(values, scales).multiplied_by(0.002); // `weight_scale_2`
/// let compressed_tensors = Nvfp4::new(values, scales).divided_by(500.0); // `weight_global_scale`
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Nvfp4<'a> {
    pub(crate) values: Region<'a>,
    scales: Region<'a>,
    layout: ScaleLayout,
    pub(crate) global_scale: Scalar<'a>,
    divide: bool,
}

impl<'a> Nvfp4<'a> {
    /// `values` is `[.., rows, K/2]`: two codes in a byte, the even element in the low nibble. `scales` holds
    /// e4m3fn bytes, as `[.., rows, K/16]` unless [`layout`](Self::layout) says otherwise.
    pub fn new(values: impl Into<View<'a, u8>>, scales: impl Into<View<'a, u8>>) -> Self {
        let (values, scales) = (values.into().region, scales.into().region);
        Self { values, scales, layout: ScaleLayout::Rows, global_scale: Scalar::ONE, divide: false }
    }

    /// Says how the scales lie in memory.
    pub fn layout(self, layout: ScaleLayout) -> Self {
        Self { layout, ..self }
    }

    /// Sets a global scale that multiplies: ModelOpt's `weight_scale_2`, and what [`Quantize`](crate::Quantize)
    /// writes. For a grouped dual GEMM's weights, and for dequantising, a view may hold one for each matrix.
    pub fn multiplied_by(self, global_scale: impl Into<Scalar<'a>>) -> Self {
        Self { global_scale: global_scale.into(), divide: false, ..self }
    }

    /// As [`multiplied_by`](Self::multiplied_by), for a global scale that divides: compressed-tensors'
    /// `weight_global_scale`. A tensor has one global scale, so the later of the two calls counts.
    pub fn divided_by(self, global_scale: impl Into<Scalar<'a>>) -> Self {
        Self { global_scale: global_scale.into(), divide: true, ..self }
    }
}

/// Where the e4m3 scales lie. Blocked ones have no row stride.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Scales {
    pub bytes: Matrices,
    pub layout: ScaleLayout,
}

impl Scales {
    /// These scales with their `values`, `k` to a row, as kernels take them.
    pub fn to_abi(self, values: Matrices, k: u32) -> Nvfp4Matrix {
        let (mut scales, blocked) = (self.bytes.to_abi(DType::U8), self.layout == ScaleLayout::Blocked);
        if blocked {
            scales.row_stride = ScaleLayout::blocked_len(128, k as usize) as u64;
        }
        Nvfp4Matrix { values: values.to_abi(DType::Nvfp4), scales, blocked: blocked.into(), unused: 0 }
    }

    /// As [`Matrices::folded`], for matrices of `rows` by `k` values.
    pub fn folded(self, rows: u32, k: u32) -> Option<Self> {
        let bytes = match self.layout {
            ScaleLayout::Rows => self.bytes.folded(rows)?,
            ScaleLayout::Blocked => {
                let dense =
                    self.bytes.matrix_stride == ScaleLayout::blocked_len(rows as usize, k as usize) as u64;
                (dense && rows.is_multiple_of(128)).then_some(Matrices { matrix_stride: 0, ..self.bytes })?
            }
        };
        Some(Self { bytes, ..self })
    }
}

/// Checked values and scales. Their strides are in bytes, at any alignment; the extent counts values.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Packed {
    pub values: Matrices,
    pub scales: Scales,
    pub extent: Extent,
}

impl Packed {
    pub(super) fn check(values: Argument<'_>, scales: Argument<'_>, layout: ScaleLayout) -> Result<Self> {
        let (bytes, extent) = values.matrices()?;
        let (count, rows, k) = (extent.matrices as usize, extent.rows as usize, 2 * extent.columns as usize);
        if !k.is_multiple_of(BLOCK) {
            return Err(
                values.bad_shape(format!("that makes K {k}, and NVFP4 needs K to be a multiple of 16"))
            );
        }
        let scale_bytes = match layout {
            ScaleLayout::Rows => {
                scales.expect_shape_like(&values, k / BLOCK, "K/16")?;
                scales.matrices()?.0
            }
            ScaleLayout::Blocked => {
                let len = ScaleLayout::blocked_len(rows, k);
                if count.checked_mul(len) != Some(scales.layout.len()) {
                    return Err(scales.bad_shape(format!(
                        "blocked scales for {count} x {rows} rows with K {k} are {count} x {len} bytes"
                    )));
                }
                let stacked = scales.layout.reshape(&[count, len]).ok();
                let Some(stacked) = stacked.filter(|stacked| scales.is_empty() || stacked.strides()[1] == 1)
                else {
                    return Err(scales.bad_strides("each matrix's blocked scales must be contiguous"));
                };
                let matrix_stride = if count > 1 { stacked.strides()[0] as u64 } else { 0 };
                Matrices { address: scales.address, matrix_stride, row_stride: 0 }
            }
        };
        let extent = Extent { columns: values.count(k)?, ..extent };
        Ok(Self { values: bytes, scales: Scales { bytes: scale_bytes, layout }, extent })
    }
}

/// A checked global scale.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct GlobalScale {
    pub factor: Factor,
    pub divide: bool,
}

impl GlobalScale {
    pub const NONE: Self = Self { factor: Factor { host: 1.0, device: None }, divide: false };
}

impl Nvfp4<'_> {
    pub(crate) fn arguments(&self, names: &Names) -> [Option<Argument<'_>>; 3] {
        let (values, scales) = (self.values.input(names.values), self.scales.input(names.scales));
        [Some(values), Some(scales), self.global_scale.argument(names.global_scale)]
    }

    pub(crate) fn check(&self, names: &Names) -> Result<Packed> {
        Packed::check(self.values.input(names.values), self.scales.input(names.scales), self.layout)
    }

    /// Checks the global scale, which may have a value for each of `groups`.
    pub(crate) fn check_global_scale(&self, names: &Names, groups: u32) -> Result<GlobalScale> {
        let factor = self.global_scale.check(names.global_scale, groups)?;
        if self.divide && factor.host == 0.0 {
            return Err(ArgumentKind::Value.error(names.global_scale, "is 0", "it divides"));
        }
        Ok(GlobalScale { factor, divide: self.divide })
    }
}
