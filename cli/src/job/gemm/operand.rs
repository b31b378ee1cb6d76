//! An operand of a GEMM. Its format follows from its type and its companions' names.

use std::borrow::Cow;

use clap::builder::{MapValueParser, TypedValueParser, ValueParserFactory};
use ferrofuse::reference::{Values, nvfp4};
use ferrofuse::{Nvfp4, ScaleLayout, bf16, f16};
use safetensors::Dtype;

use super::Quantized;
use crate::failure::{Result, refuse};
use crate::files::Found;
use crate::job::input::{Locator, Readable};
use crate::job::{HalfName, Input, Target};

#[derive(Clone, Default)]
pub struct Operand {
    pub(super) values: Input,
    format: Format,
}

#[derive(Clone, Default)]
enum Format {
    #[default]
    Dense,
    Nvfp4 {
        scales: Input,
        layout: ScaleLayout,
        global: Option<GlobalScale>,
    },
    /// FP8, MXFP4 or INT4.
    Quantized(Quantized),
}

/// One number for an NVFP4 tensor, or one for each of its matrices.
#[derive(Clone)]
struct GlobalScale {
    values: Input,
    divides: bool,
}

impl From<Input> for Operand {
    fn from(values: Input) -> Self {
        Self { values, format: Format::Dense }
    }
}

impl ValueParserFactory for Operand {
    type Parser = MapValueParser<Locator, fn(Input) -> Self>;

    fn value_parser() -> Self::Parser {
        Locator.map(Self::from)
    }
}

impl Operand {
    pub fn nvfp4(codes: Input, scales: Input, layout: ScaleLayout, global_scale: Input) -> Self {
        let global = Some(GlobalScale { values: global_scale, divides: false });
        Self { values: codes, format: Format::Nvfp4 { scales, layout, global } }
    }

    pub fn quantized(values: Input, quantized: Quantized) -> Self {
        Self { values, format: Format::Quantized(quantized) }
    }

    pub(super) fn is_nvfp4(&self) -> bool {
        self.values.dtype == Dtype::U8 && !matches!(self.format, Format::Quantized(_))
    }

    pub(super) fn is_quantized(&self) -> bool {
        self.is_nvfp4() || matches!(self.format, Format::Quantized(_))
    }

    /// `[.., rows, K]`, except that NVFP4 counts K in bytes.
    pub(super) fn shape(&self) -> &[usize] {
        if let Format::Quantized(quantized) = &self.format { &quantized.shape } else { &self.values.shape }
    }

    pub(super) fn matrices(&self) -> usize {
        self.shape().iter().rev().skip(2).product()
    }

    /// The rows of each matrix.
    pub(super) fn rows(&self) -> usize {
        self.shape().iter().rev().nth(1).copied().unwrap_or(1)
    }

    /// The last size, counted in elements.
    pub(super) fn k(&self) -> usize {
        self.shape().last().unwrap_or(&1) * if self.is_nvfp4() { 2 } else { 1 }
    }

    /// Finds the companions of an FP8, MXFP4 or INT4 operand that lies in a file.
    pub(super) fn recognise(&mut self, layout: ScaleLayout) -> Result<()> {
        let Some(found) = self.values.found.clone() else { return Ok(()) };
        // NVFP4's blocked scales may have any shape, even that of MXFP4's.
        if layout == ScaleLayout::Blocked && self.is_nvfp4() && !found.is_named_as_mxfp4() {
            return Ok(());
        }
        if let Some(quantized) =
            found.weight()?.and_then(|weight| Quantized::of(&found, weight, &mut self.values))
        {
            self.format = Format::Quantized(quantized);
        }
        if !self.is_quantized() && !f16::SOURCES.contains(&self.values.dtype) {
            refuse!(
                "{} is in no format that a GEMM takes: F16, BF16, F32, F8_E4M3, U8 for NVFP4 and MXFP4, or I32 for \
                 INT4 that is named `X.weight_packed` or `X.qweight`",
                self.values
            );
        }
        Ok(())
    }

    /// In place of [`recognise`](Self::recognise), for weights that the file holds as `[.., K, N]`.
    pub(super) fn take_transposed(&mut self, layout: ScaleLayout) -> Result<()> {
        let values = &self.values;
        if matches!(values.dtype, Dtype::F8_E4M3 | Dtype::I32)
            || values.found.as_ref().is_some_and(Found::is_named_as_mxfp4)
            || (self.is_nvfp4() && layout == ScaleLayout::Blocked)
        {
            refuse!(
                "--transposed takes unquantised weights, or NVFP4 with row-major scales, and {values} is neither"
            );
        }
        self.values.take_transposed();
        Ok(())
    }

    /// Finds the scales of an NVFP4 operand that lies in a file.
    pub(super) fn find_scales(&mut self, layout: ScaleLayout) -> Result<()> {
        let (values, k) = (&self.values, self.k());
        let Some(found) = values.found.as_ref().filter(|_| self.is_nvfp4()) else { return Ok(()) };
        let Some((_, rows)) = values.shape.split_last().filter(|_| k % 16 == 0) else {
            refuse!("{values} is NVFP4 with K = {k}, two to a byte, but K must be a multiple of 16");
        };
        let stem = found.nvfp4_stem();
        let Some(scales) = found.beside(&format!("{stem}_scale"))? else {
            refuse!(
                "{values} is NVFP4, as it is U8, but its scales `{stem}_scale` are not in the same checkpoint"
            );
        };
        let mut scales = Input::new("  its scales", scales);
        if values.is_transposed() {
            scales.take_transposed();
        }
        if !matches!(scales.dtype, Dtype::F8_E4M3 | Dtype::U8) {
            refuse!("the scales {scales} must be F8_E4M3 or U8");
        }
        match layout {
            ScaleLayout::Blocked => require_blocked(&scales, rows, k)?,
            _ => require_row_major(&scales, &[rows, &[k / 16]].concat())?,
        }
        self.format = Format::Nvfp4 { scales, layout, global: find_global_scale(found, &stem)? };
        Ok(())
    }

    pub(super) fn view<'t>(&self, target: &'t Target<'_>, half: HalfName) -> Result<ferrofuse::Operand<'t>> {
        if let Format::Quantized(quantized) = &self.format {
            return quantized.view(&self.values, target, half);
        }
        let Format::Nvfp4 { scales, layout, global } = &self.format else {
            return Ok(match half {
                HalfName::F16 => target.view::<f16>(&self.values)?.into(),
                HalfName::Bf16 => target.view::<bf16>(&self.values)?.into(),
            });
        };
        let nvfp4 = Nvfp4::new(target.view::<u8>(&self.values)?, target.view::<u8>(scales)?).layout(*layout);
        Ok(match global {
            None => nvfp4,
            Some(GlobalScale { values, divides: true }) => nvfp4.divided_by(target.view::<f32>(values)?),
            Some(GlobalScale { values, divides: false }) => nvfp4.multiplied_by(target.view::<f32>(values)?),
        }
        .into())
    }

    /// Refuses a global scale that nothing can be scaled by, and warns of weights that `half` cannot hold.
    pub(super) fn check_scales(&self, half: HalfName) -> Result<()> {
        if let (Format::Quantized(quantized), HalfName::F16) = (&self.format, half) {
            quantized.warn_if_beyond_f16(&self.values);
        }
        let Format::Nvfp4 { global: Some(GlobalScale { values, divides }), .. } = &self.format else {
            return Ok(());
        };
        let is_bad = |value: &&f32| !value.is_finite() || (*divides && **value == 0.0);
        match values.elements::<f32>().iter().find(is_bad) {
            Some(value) => refuse!("the global scale {values} holds {value}, which nothing can be scaled by"),
            None => Ok(()),
        }
    }

    /// The global scale as factors: one, or one for each matrix.
    pub(super) fn factors(&self) -> Vec<f64> {
        let Format::Nvfp4 { global: Some(GlobalScale { values, divides }), .. } = &self.format else {
            return vec![1.0];
        };
        let factor = |&value: &f32| if *divides { f64::from(value).recip() } else { value.into() };
        values.elements::<f32>().iter().map(factor).collect()
    }

    /// The elements as the reference takes them.
    pub(super) fn on_host(&self, half: HalfName) -> Result<HostOperand<'_>> {
        if let Format::Quantized(of) = &self.format {
            return Ok(HostOperand::Quantized {
                of,
                values: &self.values,
                scales: of.widened_scales(half),
                half,
            });
        }
        let Format::Nvfp4 { scales, layout, .. } = &self.format else {
            return Ok(HostOperand::Dense(half.values(&self.values)));
        };
        let (codes, scales) = (self.values.elements::<u8>(), scales.elements::<u8>());
        // An empty tensor may have any number of rows, and rearranging would visit each.
        let scales = if *layout == ScaleLayout::Blocked && !codes.is_empty() {
            nvfp4::scales_from_blocked(scales, [self.values.leading(2), self.values.back(1), self.k()])?
                .into()
        } else {
            scales.into()
        };
        Ok(HostOperand::Nvfp4 { codes, scales })
    }
}

/// An operand's elements, with any scales in row-major order.
pub(super) enum HostOperand<'a> {
    Dense(Values<'a>),
    Nvfp4 { codes: &'a [u8], scales: Cow<'a, [u8]> },
    Quantized { of: &'a Quantized, values: &'a Input, scales: Vec<f32>, half: HalfName },
}

impl HostOperand<'_> {
    pub fn values(&self) -> Result<Values<'_>> {
        match self {
            Self::Dense(values) => Ok(*values),
            Self::Nvfp4 { codes, scales } => Ok(Values::Nvfp4 { codes, scales }),
            Self::Quantized { of, values, scales, half } => of.values(values, scales, *half),
        }
    }
}

fn find_global_scale(found: &Found, stem: &str) -> Result<Option<GlobalScale>> {
    let global = |found: Found, divides| {
        let mut values = Input::new("  its global scale", found);
        values.shape = vec![values.leading(0)];
        Some(GlobalScale { values, divides })
    };
    let stored = &found.stored;
    match (found.beside(&format!("{stem}_scale_2"))?, found.beside(&format!("{stem}_global_scale"))?) {
        (Some(one), Some(other)) => {
            refuse!("{stored} has two global scales, {} and {}; it may have one", one.stored, other.stored)
        }
        (Some(factor), None) => Ok(global(factor, false)),
        (None, Some(divisor)) => Ok(global(divisor, true)),
        (None, None) => Ok(None),
    }
}

fn require_row_major(scales: &Input, expected: &[usize]) -> Result<()> {
    if scales.shape != expected {
        let mut expected = expected.to_vec();
        if let (true, [.., rows, columns]) = (scales.is_transposed(), &mut expected[..]) {
            std::mem::swap(rows, columns);
        }
        let may_be_blocked = scales.leading(0).is_multiple_of(512) && !scales.is_transposed();
        let hint = if may_be_blocked { "; for blocked scales, give --scale-layout blocked" } else { "" };
        refuse!("the scales {scales} must have shape {expected:?}, one for each 16 elements along K{hint}");
    }
    Ok(())
}

/// Blocked scales are saved under many shapes, so only their number counts. `rows` is the operand's shape but K.
fn require_blocked(scales: &Input, rows: &[usize], k: usize) -> Result<()> {
    let (&last, matrices) = rows.split_last().unwrap_or((&1, &[]));
    let each = ScaleLayout::blocked_len(last, k);
    let expected = matrices.iter().fold(each, |all, &size| all.saturating_mul(size));
    if scales.leading(0) != expected {
        refuse!(
            "the blocked scales {scales} must have {expected} elements: padded to 128 rows and 4 columns"
        );
    }
    Ok(())
}
