//! A GEMM's operand in the benchmark's pools, in any format.

use ferrofuse::reference::{self, Values};
use ferrofuse::{DType, Fp8, Int4, Mxfp4, Nvfp4, Operand, Repacked, Stream, bf16};

use super::data::{Inputs, Prepared, lay_out};
use super::problem::Format;
use crate::failure::Result;

/// The side of an FP8 block, and the size of an INT4 group.
const BLOCK: usize = 128;

/// `[rows, k]`, or one such matrix for each group.
#[derive(Clone, Copy)]
pub struct Stored {
    pub format: Format,
    /// Counted in values. Its codes and its scales begin at the matching places of their pools.
    start: usize,
    groups: Option<usize>,
    rows: usize,
    k: usize,
    /// The rows that share their FP8 scales.
    block_rows: usize,
}

/// Some rows of an operand, on the host. Those fields that its format has no use for are empty.
pub struct Rows {
    format: Format,
    shape: [usize; 3],
    values: Vec<bf16>,
    codes: Vec<u8>,
    words: Vec<i32>,
    scales: Vec<u8>,
    factors: Vec<f32>,
}

impl Stored {
    /// The first operand of a problem.
    pub fn activations(format: Format, [rows, k]: [usize; 2]) -> Self {
        Self { format, start: 0, groups: None, rows, k, block_rows: 1 }
    }

    /// Weights that lie after this operand.
    pub fn then_weights(self, format: Format, groups: Option<usize>, [rows, k]: [usize; 2]) -> Self {
        let [_, next] = lay_out([self.end(), 0]);
        Self { format, start: next.start, groups, rows, k, block_rows: BLOCK }
    }

    pub fn end(&self) -> usize {
        self.start + self.groups.unwrap_or(1) * self.rows * self.k
    }

    fn shape(&self, last: &[usize]) -> Vec<usize> {
        self.groups.iter().chain(last).copied().collect()
    }

    /// The shape of a matrix's FP8 scales.
    fn blocks(&self) -> [usize; 2] {
        [self.rows.div_ceil(self.block_rows), self.k.div_ceil(BLOCK)]
    }

    pub fn operand<'a>(&self, inputs: &'a Inputs) -> Result<Operand<'a>> {
        let (start, one_in) = (self.start, |values: usize| self.shape(&[self.rows, self.k / values]));
        let codes = || inputs.codes.view(start / 2, &one_in(2));
        Ok(match self.format {
            Format::Bf16 => inputs.values.view(start, &one_in(1))?.into(),
            Format::Fp8 => {
                let codes = inputs.fp8.view(start, &one_in(1))?;
                let scales = inputs.fp8_scales.view(start / BLOCK, &self.shape(&self.blocks()))?;
                if self.block_rows == 1 {
                    Fp8::per_row_block(codes, scales)
                } else {
                    Fp8::per_block(codes, scales)
                }
                .into()
            }
            Format::Nvfp4 => Nvfp4::new(codes()?, inputs.scales.view(start / 16, &one_in(16))?).into(),
            Format::Mxfp4 => {
                let blocks = codes()?.reshape(&self.shape(&[self.rows, self.k / 32, 16]))?;
                Mxfp4::new(blocks, inputs.exponents.view(start / 32, &one_in(32))?).into()
            }
            Format::Int4 => {
                let scales = inputs.int4_scales.view(start / BLOCK, &one_in(BLOCK))?;
                Int4::compressed_tensors(codes()?.cast::<i32>()?, scales).into()
            }
        })
    }

    /// What a call on `weights` needs besides the pools: their repacked copies, if it is to have those.
    pub fn repack_if(repacked: bool, weights: &[Self], stream: &Stream, inputs: &Inputs) -> Result<Prepared> {
        let repack = |weights: &Self| Ok(Repacked::new(stream, weights.operand(inputs)?)?);
        let repacked = weights.iter().filter(|_| repacked).map(repack).collect::<Result<_>>()?;
        Ok(Prepared { repacked, ..Prepared::default() })
    }

    /// These rows, counted through all the groups.
    pub fn rows(&self, inputs: &Inputs, rows: &[usize]) -> Rows {
        let (k, format) = (self.k, self.format);
        let starts = |values: usize| rows.iter().map(move |row| (self.start + row * k) / values);
        let (values, codes, words, scales, factors) = Default::default();
        let mut found = Rows { format, shape: [1, rows.len(), k], values, codes, words, scales, factors };
        match format {
            Format::Bf16 => found.values = inputs.values.gather(starts(1), k),
            Format::Fp8 => {
                let [down, across] = self.blocks();
                let scale_row = |row: &usize| row / self.rows * down + row % self.rows / self.block_rows;
                let scale_starts = rows.iter().map(|row| self.start / BLOCK + scale_row(row) * across);
                found.factors = inputs.fp8_scales.gather(scale_starts, across);
                found.codes = inputs.fp8.gather(starts(1), k);
            }
            Format::Nvfp4 | Format::Mxfp4 => {
                let (pool, block) =
                    if format == Format::Nvfp4 { (&inputs.scales, 16) } else { (&inputs.exponents, 32) };
                found.scales = pool.gather(starts(block), k / block);
                found.codes = inputs.codes.gather(starts(2), k / 2);
            }
            Format::Int4 => {
                let (bytes, scales) = (
                    inputs.codes.gather(starts(2), k / 2),
                    inputs.int4_scales.gather(starts(BLOCK), k / BLOCK),
                );
                found.words = bytes.as_chunks().0.iter().map(|&word| i32::from_le_bytes(word)).collect();
                found.factors = scales.into_iter().map(f32::from).collect();
            }
        }
        found
    }
}

impl Prepared {
    /// `weights` as the call takes them.
    pub fn weights<'a>(&'a self, weights: &[Stored], inputs: &'a Inputs) -> Result<Vec<Operand<'a>>> {
        match self.repacked.is_empty() {
            true => weights.iter().map(|weights| weights.operand(inputs)).collect(),
            false => Ok(self.repacked.iter().map(Operand::from).collect()),
        }
    }
}

impl Rows {
    /// As the references take them.
    pub fn values(&self) -> Result<Values<'_>> {
        let Self { format, shape, values, codes, words, scales, factors } = self;
        Ok(match format {
            Format::Bf16 => Values::Bf16(values),
            Format::Fp8 => reference::Fp8::per_row_block(codes, factors, *shape)?.into(),
            Format::Nvfp4 => Values::Nvfp4 { codes, scales },
            Format::Mxfp4 => reference::Mxfp4::new(codes, scales, *shape, DType::Bf16)?.into(),
            Format::Int4 => {
                reference::Int4::compressed_tensors(words, None, factors, *shape, DType::Bf16)?.into()
            }
        })
    }
}
