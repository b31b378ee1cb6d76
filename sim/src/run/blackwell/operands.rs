//! The operands of Blackwell's MMAs, widened and scaled, and their products.
//!
//! A *line* is a row of A or a column of B. Whatever its type, an MMA takes 32 bytes of each.

use std::array::from_fn;

use crate::numeric::{Half, widen_e4m3};
use crate::program::blackwell::ScaleFormat;
use crate::run::mma::{Cores, rows};

/// The type of both operands.
#[derive(Clone, Copy)]
pub enum Format {
    Half(Half),
    E4m3,
    E2m1 { scales: ScaleFormat, per_row: usize },
}

impl Format {
    /// The elements of K in a line.
    pub fn depth(self) -> usize {
        match self {
            Self::Half(_) => 16,
            Self::E4m3 => 32,
            Self::E2m1 { .. } => 64,
        }
    }
}

impl ScaleFormat {
    /// The ISA gives no meaning to a ue4m3 byte with its top bit set, so that is NaN here.
    #[inline(always)]
    fn widen(self, byte: u8) -> f32 {
        match (self, byte) {
            (Self::Ue4m3, 0x80..) | (Self::Ue8m0, 0xff) => f32::NAN,
            (Self::Ue4m3, _) => widen_e4m3(byte.into()),
            (Self::Ue8m0, 0) => f32::MIN_POSITIVE / 2.0,
            (Self::Ue8m0, _) => f32::from_bits(u32::from(byte) << 23),
        }
    }
}

/// The two e2m1 values of each byte, the low one first.
static E2M1_PAIRS: [[f32; 2]; 256] = {
    const VALUES: [f32; 16] =
        [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];
    let (mut pairs, mut byte) = ([[0.0; 2]; 256], 0);
    while byte < 256 {
        pairs[byte] = [VALUES[byte % 16], VALUES[byte / 16]];
        byte += 1;
    }
    pairs
};

/// One line, as it is stored.
#[derive(Clone, Copy)]
pub struct Line {
    pub bytes: [u8; 32],
    /// From the lowest byte on.
    pub scales: u32,
    /// Whether any of that derives from nothing that was written.
    pub is_spoilt: bool,
}

impl Line {
    /// Its values from element `16 * part` of K on.
    #[inline(always)]
    fn widen(&self, format: Format, part: usize) -> [f32; 16] {
        match format {
            Format::Half(half) => {
                from_fn(|k| half.widen(u16::from_le_bytes(self.bytes.as_chunks().0[k]).into()))
            }
            Format::E4m3 => from_fn(|k| widen_e4m3(self.bytes[16 * part + k].into())),
            Format::E2m1 { scales, per_row } => {
                let scale = scales.widen(self.scales.to_le_bytes()[part * per_row / 4]);
                let pairs: [_; 8] = from_fn(|byte| E2M1_PAIRS[usize::from(self.bytes[8 * part + byte])]);
                from_fn(|k| pairs.as_flattened()[k] * scale)
            }
        }
    }
}

/// Storage for both operands, which is used again. Each has a [`Cores`] for every 8 lines and 16 elements of K.
#[derive(Default)]
pub struct Operands {
    left: Vec<Cores>,
    right: Vec<Cores>,
    parts: usize,
}

impl Operands {
    /// Takes the lines of both operands, of which there are multiples of 8.
    #[inline(always)]
    pub fn set(&mut self, format: Format, left: &[Line], right: &[Line]) {
        let parts = format.depth() / 16;
        self.parts = parts;
        self.left.resize(left.len() / 8 * parts, Cores::default());
        self.right.resize(right.len() / 8 * parts, Cores::default());
        for part in 0..parts {
            for (index, line) in left.iter().enumerate() {
                let cores = &mut self.left[index / 8 * parts + part];
                [cores[0][index % 8], cores[1][index % 8]] = bytemuck::cast(line.widen(format, part));
            }
            for (index, line) in right.iter().enumerate() {
                let cores = self.right[index / 8 * parts + part].as_flattened_mut();
                cores.iter_mut().zip(line.widen(format, part)).for_each(|(k, value)| k[index % 8] = value);
            }
        }
    }

    /// The products of 8 left lines from `8 * left` on, by 8 right lines from `8 * right` on.
    #[inline(always)]
    pub fn product(&self, left: usize, right: usize) -> [[f32; 8]; 8] {
        let mut sum = [0.0; 64];
        for part in 0..self.parts {
            let product = rows(&self.left[left * self.parts + part], &self.right[right * self.parts + part]);
            sum.iter_mut().zip(product.as_flattened()).for_each(|(sum, term)| *sum += term);
        }
        bytemuck::cast(sum)
    }
}
