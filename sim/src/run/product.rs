//! The 16 x 8 x 16 product that both `mma` and `wgmma` are made of, computed in the accumulators' own layout.
//!
//! Lane `l` holds rows `l / 4` and `l / 4 + 8`, and columns `2 * (l % 4)` and the next. Its four accumulators
//! go by row, then by column.

use super::finding::{At, Checked};
use super::registers::{Registers, Taint};
use crate::lanes::{Lanes, Mask, lanes, mask_of, vectorized};
use crate::numeric::Half;
use crate::program::{Pc, Slot};

/// 16 rows of A, by 16 values of k.
pub struct Left {
    /// For each half of the rows and each k, the value of each lane's row.
    spread: [[[f32; 32]; 16]; 2],
    /// A bit for each row that has an unwritten element.
    tainted: u16,
    origin: Option<Pc>,
}

/// 8 columns of B, by 16 values of k.
#[derive(Clone, Copy)]
pub struct Right {
    /// For each k, the even columns and then the odd ones.
    values: [[f32; 8]; 16],
    /// A bit for each column that has an unwritten element.
    tainted: u8,
    origin: Option<Pc>,
}

#[inline(always)]
fn widen<const N: usize>(format: Half, bits: &[u16], sign: u16) -> [f32; N] {
    let mut values = [0.0; N];
    let pairs = values.iter_mut().zip(bits);
    match format {
        Half::F16 => pairs.for_each(|(value, &bits)| *value = Half::F16.widen((bits ^ sign).into())),
        Half::Bf16 => pairs.for_each(|(value, &bits)| *value = Half::Bf16.widen((bits ^ sign).into())),
    }
    values
}

/// Unpacks a fragment: each lane holds two neighbouring values of k, of line `lane / 4`, from `k` on.
fn unpack(
    registers: &Registers,
    at: At,
    slot: Slot,
    k: usize,
    lines: &mut [[u16; 16]],
) -> Checked<(u8, Option<Pc>)> {
    let (words, taint) = registers.data(at, slot)?;
    for (line, words) in lines.iter_mut().zip(words.as_chunks::<4>().0) {
        for (pair, word) in line[k..k + 8].as_chunks_mut().0.iter_mut().zip(words) {
            *pair = [*word as u16, (word >> 16) as u16];
        }
    }
    let tainted = lanes(taint.lanes()).fold(0, |lines, lane| lines | 1 << (lane / 4));
    Ok((tainted, (tainted != 0).then(|| taint.origin.unwrap_or(at.pc))))
}

impl Left {
    pub fn new(format: Half, rows: &[[u16; 16]], negate: bool, tainted: u16, origin: Option<Pc>) -> Self {
        let mut left = Self { spread: [[[0.0; 32]; 16]; 2], tainted, origin };
        vectorized(
            #[inline(always)]
            || {
                let values: [f32; 256] = widen(format, rows.as_flattened(), u16::from(negate) << 15);
                for (row, values) in values.as_chunks::<16>().0.iter().enumerate() {
                    for (spread, &value) in left.spread[row / 8].iter_mut().zip(values) {
                        spread.as_chunks_mut().0[row % 8] = [value; 4];
                    }
                }
            },
        );
        left
    }

    /// From the four registers of an A fragment, which go by rows and then by k.
    pub fn from_registers(
        registers: &Registers,
        at: At,
        format: Half,
        slots: [Slot; 4],
        negate: bool,
    ) -> Checked<Self> {
        let (mut rows, mut tainted, mut origin) = ([[0; 16]; 16], 0, None);
        for (index, slot) in slots.into_iter().enumerate() {
            let (row, k) = (index % 2 * 8, index / 2 * 8);
            let (lines, from) = unpack(registers, at, slot, k, &mut rows[row..row + 8])?;
            (tainted, origin) = (tainted | u16::from(lines) << row, origin.or(from));
        }
        Ok(Self::new(format, &rows, negate, tainted, origin))
    }
}

impl Right {
    /// From 8 columns of 16 values.
    pub fn new(format: Half, columns: &[[u16; 16]], tainted: u8, origin: Option<Pc>) -> Self {
        let mut values = [[0.0; 8]; 16];
        vectorized(
            #[inline(always)]
            || {
                let wide: [f32; 128] = widen(format, columns.as_flattened(), 0);
                for (k, values) in values.iter_mut().enumerate() {
                    for (place, value) in values.iter_mut().enumerate() {
                        *value = wide[(place % 4 * 2 + place / 4) * 16 + k];
                    }
                }
            },
        );
        Self { values, tainted, origin }
    }

    /// From the two registers of a B fragment.
    pub fn from_registers(registers: &Registers, at: At, format: Half, slots: [Slot; 2]) -> Checked<Self> {
        let mut columns = [[0; 16]; 8];
        let (low, origin) = unpack(registers, at, slots[0], 0, &mut columns)?;
        let (high, other) = unpack(registers, at, slots[1], 8, &mut columns)?;
        Ok(Self::new(format, &columns, low | high, origin.or(other)))
    }
}

/// Adds the product to four accumulators. Products of halves are exact in f32; they are summed in f32.
#[inline]
pub fn multiply_add(left: &Left, right: &Right, accumulators: &mut [Lanes; 4]) {
    vectorized(
        #[inline(always)]
        || {
            for (rows, accumulators) in left.spread.iter().zip(accumulators.as_chunks_mut::<2>().0) {
                let mut sums = [[0.0f32; 32]; 2];
                for (a, b) in rows.iter().zip(&right.values) {
                    for (sums, b) in sums.iter_mut().zip(b.as_chunks::<4>().0) {
                        for lane in 0..32 {
                            sums[lane] += a[lane] * b[lane % 4];
                        }
                    }
                }
                for (bits, sum) in accumulators.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
                    *bits = (f32::from_bits(*bits) + sum).to_bits();
                }
            }
        },
    );
}

/// The taint of accumulator `index` of the four, after the product at `pc` is added to one with `before`.
#[inline]
pub fn taint_after(left: &Left, right: &Right, index: usize, before: Taint, pc: Pc) -> Taint {
    if before.halves == 0 && left.tainted == 0 && right.tainted == 0 {
        return before;
    }
    let (rows, columns) = (left.tainted >> (index / 2 * 8), right.tainted >> (index % 2));
    let spoilt: Mask =
        before.lanes() | mask_of(|l| rows >> (l / 4) & 1 == 1 || columns >> (l % 4 * 2) & 1 == 1);
    let earlier = (before.halves != 0).then(|| before.origin.unwrap_or(pc));
    Taint::of_halves(spoilt, spoilt, earlier.or(left.origin).or(right.origin))
}
