//! `ferrofuse run dual-gemm`.

use std::ffi::OsString;

use clap::ValueEnum;
use ferrofuse::{ScaleLayout, bf16, f16};
use safetensors::Dtype;

use super::reader::{HalfName, Reader, indices};
use super::{Common, Inputs};
use crate::failure::{Result, refuse};
use crate::files::{Archive, Stored, locate};
use crate::job::{DualGemmJob, GlobalScale, Half, Job, Operand};

#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// Activations: [..., K]. A U8 tensor is NVFP4, with its scales in NAME_scale
    #[arg(long, value_name = "TENSOR")]
    a: OsString,
    /// The gate's weights: [N, K], or [L, N, K] if batched or grouped
    #[arg(long, value_name = "TENSOR")]
    b1: OsString,
    /// The up projection's weights, shaped as the gate's
    #[arg(long, value_name = "TENSOR")]
    b2: OsString,
    #[command(flatten)]
    pub(super) common: Common,
    /// The result's type [default: A's, or f16 if A is NVFP4]
    #[arg(long)]
    out_dtype: Option<HalfName>,
    /// Where each expert's rows of A start: [G + 1]
    #[arg(long, value_name = "TENSOR")]
    group_offsets: Option<OsString>,
    /// How the scales of NVFP4 operands are laid out
    #[arg(long, default_value = "rows")]
    scale_layout: LayoutName,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum LayoutName {
    /// [rows, K/16], as in checkpoints
    Rows,
    /// Padded tiles of 128 rows by 4 scales, as in cuBLAS and CUTLASS
    Blocked,
}

/// An operand's tensors.
struct StoredOperand {
    values: Stored,
    /// If it is NVFP4.
    scales: Option<Stored>,
    /// Its global scale, and whether that divides.
    global: Option<(Stored, bool)>,
}

pub struct Located<'a> {
    arguments: &'a Arguments,
    operands: [StoredOperand; 3],
    offsets: Option<Stored>,
}

fn is_nvfp4(stored: &Stored) -> bool {
    stored.dtype == Dtype::U8
}

/// The last size, counted in elements.
fn width(stored: &Stored) -> Option<usize> {
    Some(stored.shape.last()? * if is_nvfp4(stored) { 2 } else { 1 })
}

impl Arguments {
    pub fn locate(&self) -> Result<Located<'_>> {
        let [a, gate, up] = [locate(&self.a)?, locate(&self.b1)?, locate(&self.b2)?];
        refuse_transposed(&a.1, &gate.1)?;
        refuse_transposed(&a.1, &up.1)?;
        let operands = [self.with_scales(a)?, self.with_scales(gate)?, self.with_scales(up)?];
        let offsets = self.group_offsets.as_deref().map(locate).transpose()?.map(|(_, stored)| stored);
        Ok(Located { arguments: self, operands, offsets })
    }

    fn with_scales(&self, (archive, values): (Archive, Stored)) -> Result<StoredOperand> {
        if !is_nvfp4(&values) {
            return Ok(StoredOperand { values, scales: None, global: None });
        }
        let (Some((_, rows)), Some(k)) = (values.shape.split_last(), width(&values).filter(|k| k % 16 == 0))
        else {
            let k = width(&values).unwrap_or(2);
            refuse!("{values} is NVFP4 with K = {k}, two to a byte, but K must be a multiple of 16");
        };
        let stem = values
            .name
            .strip_suffix("_packed")
            .map_or_else(|| values.name.replace("_packed", ""), str::to_owned);
        let Some(scales) = archive.find(&format!("{stem}_scale"))? else {
            refuse!("{values} is NVFP4, as it is U8, but its scales `{stem}_scale` are not in the same file");
        };
        if !matches!(scales.dtype, Dtype::F8_E4M3 | Dtype::U8) {
            refuse!("the scales {scales} must be F8_E4M3 or U8");
        }
        match self.scale_layout {
            LayoutName::Rows => require_row_major(&scales, &[rows, &[k / 16]].concat())?,
            LayoutName::Blocked => require_blocked(&scales, rows, k)?,
        }
        let global =
            match (archive.find(&format!("{stem}_scale_2"))?, archive.find(&format!("{stem}_global_scale"))?)
            {
                (Some(one), Some(other)) => {
                    refuse!("{values} has two global scales, {one} and {other}; it may have one")
                }
                (multiplier, divisor) => multiplier.map(|it| (it, false)).or(divisor.map(|it| (it, true))),
            };
        Ok(StoredOperand { values, scales: Some(scales), global })
    }
}

fn refuse_transposed(a: &Stored, weights: &Stored) -> Result<()> {
    if let (Some(k), [.., rows, _]) = (width(a), &weights.shape[..])
        && width(weights) != Some(k)
        && (*rows == k || (is_nvfp4(weights) && 2 * rows == k))
    {
        refuse!("{weights} looks transposed: {a} has K = {k}, and weights must be [N, K], not [K, N]");
    }
    Ok(())
}

fn require_row_major(scales: &Stored, expected: &[usize]) -> Result<()> {
    if scales.shape != expected {
        let hint = if scales.bytes.is_multiple_of(512) {
            "; for blocked scales, give --scale-layout blocked"
        } else {
            ""
        };
        refuse!("the scales {scales} must have shape {expected:?}, one for each 16 elements of a row{hint}");
    }
    Ok(())
}

/// Blocked scales are saved under many shapes, so only their number counts. `rows` is the operand's shape but K.
fn require_blocked(scales: &Stored, rows: &[usize], k: usize) -> Result<()> {
    let (&last, matrices) = rows.split_last().unwrap_or((&1, &[]));
    let each = ScaleLayout::blocked_len(last, k);
    let expected = matrices.iter().fold(each, |all, &size| all.saturating_mul(size));
    if scales.bytes != expected {
        refuse!(
            "the blocked scales {scales} must have {expected} elements: padded to 128 rows and 4 columns"
        );
    }
    Ok(())
}

impl StoredOperand {
    fn read<T: Half>(&self, reader: Reader, layout: LayoutName) -> Result<Operand<T>> {
        let Some(scales) = &self.scales else { return Ok(Operand::Dense(reader.halves(&self.values)?)) };
        Ok(Operand::Nvfp4 {
            codes: reader.bytes(&self.values)?,
            scales: reader.bytes(scales)?,
            layout: if layout == LayoutName::Blocked { ScaleLayout::Blocked } else { ScaleLayout::Rows },
            global: self
                .global
                .as_ref()
                .map(|(stored, divides)| global_scale(stored, *divides))
                .transpose()?,
        })
    }
}

fn global_scale(stored: &Stored, divides: bool) -> Result<GlobalScale> {
    let values = stored.floats()?;
    if let Some(value) = values.iter().find(|value| !value.is_finite() || (divides && **value == 0.0)) {
        refuse!("the global scale {stored} holds {value}, which nothing can be scaled by");
    }
    Ok(GlobalScale { values, divides })
}

impl Located<'_> {
    fn typed_job<T: Half, U: Half>(&self, reader: Reader) -> Result<Box<dyn Job>> {
        let read = |index: usize| self.operands[index].read::<T>(reader, self.arguments.scale_layout);
        Ok(Box::new(DualGemmJob::<T, U>::new(
            [read(0)?, read(1)?, read(2)?],
            indices(self.offsets.as_ref())?,
        )))
    }
}

impl Inputs for Located<'_> {
    fn tensors(&self) -> Vec<(&'static str, &Stored)> {
        let mut tensors = Vec::new();
        for (flag, operand) in ["--a", "--b1 (gate)", "--b2 (up)"].into_iter().zip(&self.operands) {
            tensors.push((flag, &operand.values));
            tensors.extend(operand.scales.iter().map(|scales| ("  its scales", scales)));
            tensors.extend(operand.global.iter().map(|(global, _)| ("  its global scale", global)));
        }
        tensors.extend(self.offsets.iter().map(|offsets| ("--group-offsets", offsets)));
        tensors
    }

    fn job(&self, reader: Reader) -> Result<Box<dyn Job>> {
        let dense = self.operands.iter().map(|operand| &operand.values).filter(|values| !is_nvfp4(values));
        let input = HalfName::choose(self.arguments.common.dtype, dense)?;
        let usual = if is_nvfp4(&self.operands[0].values) { HalfName::F16 } else { input };
        match (input, self.arguments.out_dtype.unwrap_or(usual)) {
            (HalfName::F16, HalfName::F16) => self.typed_job::<f16, f16>(reader),
            (HalfName::F16, HalfName::Bf16) => self.typed_job::<f16, bf16>(reader),
            (HalfName::Bf16, HalfName::F16) => self.typed_job::<bf16, f16>(reader),
            (HalfName::Bf16, HalfName::Bf16) => self.typed_job::<bf16, bf16>(reader),
        }
    }
}
