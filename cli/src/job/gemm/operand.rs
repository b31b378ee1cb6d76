//! An operand of a GEMM. Its format follows from its type and its companions' names.

use std::borrow::Cow;

use clap::builder::{MapValueParser, TypedValueParser, ValueParserFactory};
use ferrofuse::reference::{Values, nvfp4};
use ferrofuse::{GateUpLayout, Nvfp4, ScaleLayout, bf16, f16};
use safetensors::Dtype;

use crate::failure::{Result, refuse};
use crate::files::{Found, Role};
use crate::job::input::Locator;
use crate::job::{HalfName, Input, Target};

#[derive(Clone, Default)]
pub struct Operand {
    pub(super) values: Input,
    format: Format,
}

#[derive(Clone, Default)]
#[expect(clippy::large_enum_variant, reason = "a job has only three")]
enum Format {
    #[default]
    Dense,
    Nvfp4 {
        scales: Input,
        layout: ScaleLayout,
        global: Option<GlobalScale>,
    },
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

    pub(super) fn is_nvfp4(&self) -> bool {
        self.values.dtype == Dtype::U8
    }

    /// The last size, counted in elements.
    pub(super) fn k(&self) -> usize {
        self.values.back(0) * if self.is_nvfp4() { 2 } else { 1 }
    }

    /// Finds the scales of an NVFP4 operand that lies in a file.
    pub(super) fn find_scales(&mut self, layout: ScaleLayout) -> Result<()> {
        let (values, k) = (&self.values, self.k());
        let Some(found) = values.found.as_ref().filter(|_| self.is_nvfp4()) else { return Ok(()) };
        let Some((_, rows)) = values.shape.split_last().filter(|_| k % 16 == 0) else {
            refuse!("{values} is NVFP4 with K = {k}, two to a byte, but K must be a multiple of 16");
        };
        let stem = found.stem();
        let Some(scales) = found.beside(&format!("{stem}_scale"))? else {
            refuse!(
                "{values} is NVFP4, as it is U8, but its scales `{stem}_scale` are not in the same checkpoint"
            );
        };
        let scales = Input::new("  its scales", scales);
        if !matches!(scales.dtype, Dtype::F8_E4M3 | Dtype::U8) {
            refuse!("the scales {scales} must be F8_E4M3 or U8");
        }
        match layout {
            ScaleLayout::Blocked => require_blocked(&scales, rows, k)?,
            _ => require_row_major(&scales, &[rows, &[k / 16]].concat())?,
        }
        self.format = Format::Nvfp4 { scales, layout, global: find_global_scale(found, &stem)? };
        self.values.role = Some(Role::Weights);
        Ok(())
    }

    pub(super) fn view<'t>(&self, target: &'t Target<'_>, half: HalfName) -> Result<ferrofuse::Operand<'t>> {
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

    pub(super) fn check_global_scale(&self) -> Result<()> {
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
        let Format::Nvfp4 { scales, layout, .. } = &self.format else {
            return Ok(match half {
                HalfName::F16 => HostOperand::F16(self.values.elements().into()),
                HalfName::Bf16 => HostOperand::Bf16(self.values.elements().into()),
            });
        };
        let (codes, scales) = (self.values.elements::<u8>(), scales.elements::<u8>());
        // An empty tensor may have any number of rows, and rearranging would visit each.
        let scales = if *layout == ScaleLayout::Blocked && !codes.is_empty() {
            nvfp4::scales_from_blocked(scales, [self.values.leading(2), self.values.back(1), self.k()])?
                .into()
        } else {
            scales.into()
        };
        Ok(HostOperand::Nvfp4 { codes: codes.into(), scales })
    }
}

/// An operand's elements, with any scales in row-major order.
pub(super) enum HostOperand<'a> {
    F16(Cow<'a, [f16]>),
    Bf16(Cow<'a, [bf16]>),
    Nvfp4 { codes: Cow<'a, [u8]>, scales: Cow<'a, [u8]> },
}

impl HostOperand<'_> {
    pub fn values(&self) -> Values<'_> {
        match self {
            Self::F16(elements) => Values::F16(elements),
            Self::Bf16(elements) => Values::Bf16(elements),
            Self::Nvfp4 { codes, scales } => Values::Nvfp4 { codes, scales },
        }
    }

    /// As [`split_rows`].
    pub fn split<'b>(&self, rows: usize, n: usize, layout: GateUpLayout) -> [HostOperand<'b>; 2] {
        match self {
            Self::F16(elements) => split_rows(elements, rows, n, layout).map(HostOperand::F16),
            Self::Bf16(elements) => split_rows(elements, rows, n, layout).map(HostOperand::Bf16),
            Self::Nvfp4 { codes, scales } => {
                let [[gate, up], [gate_scales, up_scales]] =
                    [codes, scales].map(|it| split_rows(it, rows, n, layout));
                [(gate, gate_scales), (up, up_scales)]
                    .map(|(codes, scales)| HostOperand::Nvfp4 { codes, scales })
            }
        }
    }
}

/// The gate's and the up projection's rows, of `rows` in all. Each matrix has `n` of each.
pub(super) fn split_rows<'a, T: Clone>(
    data: &[T],
    rows: usize,
    n: usize,
    layout: GateUpLayout,
) -> [Cow<'a, [T]>; 2] {
    if data.is_empty() {
        return Default::default();
    }
    let run = data.len() / rows * if layout == GateUpLayout::Interleaved { 1 } else { n };
    [0, 1].map(|side| Vec::from_iter(data.chunks(run).skip(side).step_by(2)).concat().into())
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
        let may_be_blocked = scales.leading(0).is_multiple_of(512);
        let hint = if may_be_blocked { "; for blocked scales, give --scale-layout blocked" } else { "" };
        refuse!("the scales {scales} must have shape {expected:?}, one for each 16 elements of a row{hint}");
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
