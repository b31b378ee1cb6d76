//! The 16 x 8 x 16 product that both `mma` and `wgmma` are made of.
//!
//! In a fragment, each register covers 8 x 8 elements: lane `l` holds elements `2 * (l % 4)` and the next, of
//! line `l / 4`. The four accumulators hold those two of the first 8 rows, and then of the other 8.

use super::finding::{At, Checked};
use super::registers::{Registers, Taint};
use crate::lanes::{Lanes, Mask, lanes, mask_of, vectorized};
use crate::numeric::Half;
use crate::program::{Pc, Slot};

/// The rows of A, or the columns of B, that have an unwritten element.
#[derive(Clone, Copy, Default)]
pub struct Spoilt {
    pub lines: u16,
    pub origin: Option<Pc>,
}

impl Spoilt {
    /// Adds those of a register that holds 8 lines from `first`.
    fn add(&mut self, taint: Taint, first: usize, pc: Pc) {
        for lane in lanes(taint.lanes()) {
            self.lines |= 1 << (first + lane / 4);
            self.origin = self.origin.or(taint.origin).or(Some(pc));
        }
    }
}

/// A block of an operand with `W` values in each of 16 rows: rows of A by k, or k by columns of B.
#[derive(Clone)]
pub struct Factor<const W: usize> {
    values: [[f32; W]; 16],
    pub spoilt: Spoilt,
}

pub type Left = Factor<16>;
pub type Right = Factor<8>;

impl<const W: usize> Factor<W> {
    pub const ZERO: Self = Self { values: [[0.0; W]; 16], spoilt: Spoilt { lines: 0, origin: None } };

    pub fn set(&mut self, format: Half, bits: &[[u16; W]; 16], spoilt: Spoilt) {
        self.spoilt = spoilt;
        let pairs = self.values.as_flattened_mut().iter_mut().zip(bits.as_flattened());
        vectorized(
            #[inline(always)]
            || match format {
                Half::F16 => pairs.for_each(|(value, &bits)| *value = Half::F16.widen(bits.into())),
                Half::Bf16 => pairs.for_each(|(value, &bits)| *value = Half::Bf16.widen(bits.into())),
            },
        );
    }

    pub fn negate(&mut self) {
        self.values.as_flattened_mut().iter_mut().for_each(|value| *value = -*value);
    }
}

impl Left {
    /// From the four registers of an A fragment, which go by rows and then by k.
    pub fn load(&mut self, registers: &Registers, at: At, format: Half, slots: [Slot; 4]) -> Checked {
        let (mut rows, mut spoilt) = ([[0; 16]; 16], Spoilt::default());
        for (index, slot) in slots.into_iter().enumerate() {
            let ((words, taint), first) = (registers.data(at, slot)?, index % 2 * 8);
            for (row, words) in rows[first..first + 8].iter_mut().zip(words.as_chunks::<4>().0) {
                row.as_chunks_mut().0[index / 2] = bytemuck::cast::<_, [u16; 8]>(*words);
            }
            spoilt.add(taint, first, at.pc);
        }
        self.set(format, &rows, spoilt);
        Ok(())
    }
}

impl Right {
    /// From the two registers of a B fragment, which go by k.
    pub fn load(&mut self, registers: &Registers, at: At, format: Half, slots: [Slot; 2]) -> Checked {
        let (mut rows, mut spoilt) = ([[0; 8]; 16], Spoilt::default());
        for (slot, rows) in slots.into_iter().zip(rows.as_chunks_mut().0) {
            let (words, taint) = registers.data(at, slot)?;
            *rows = transpose(bytemuck::cast_ref(words));
            spoilt.add(taint, 0, at.pc);
        }
        self.set(format, &rows, spoilt);
        Ok(())
    }
}

/// Swaps the rows and columns of 8 x 8 elements.
#[inline]
pub fn transpose(matrix: &[[u16; 8]; 8]) -> [[u16; 8]; 8] {
    // Three perfect shuffles of 64 elements swap the two octal digits of each index.
    let mut elements: [u16; 64] = bytemuck::cast(*matrix);
    for _ in 0..3 {
        let pairs: [u32; 32] =
            std::array::from_fn(|i| u32::from(elements[i]) | u32::from(elements[32 + i]) << 16);
        elements = bytemuck::cast(pairs);
    }
    bytemuck::cast(elements)
}

/// 8 rows of the product. Products of halves are exact in f32, so fusing the addition changes nothing.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma")]
fn rows_with_avx2(left: &[[f32; 16]; 8], right: &[[f32; 8]; 16]) -> [[f32; 8]; 8] {
    use std::arch::x86_64::{_mm256_fmadd_ps, _mm256_set1_ps};
    let mut sums = [_mm256_set1_ps(0.0); 8];
    for (k, &b) in right.iter().enumerate() {
        for (sum, a) in sums.iter_mut().zip(left) {
            *sum = _mm256_fmadd_ps(_mm256_set1_ps(a[k]), bytemuck::cast(b), *sum);
        }
    }
    bytemuck::cast(sums)
}

#[inline(always)]
fn rows(left: &[[f32; 16]; 8], right: &[[f32; 8]; 16]) -> [[f32; 8]; 8] {
    #[cfg(target_arch = "x86_64")]
    if crate::lanes::has_avx2() {
        // SAFETY: the CPU was just found to have both features.
        return unsafe { rows_with_avx2(left, right) };
    }
    portable_rows(left, right)
}

fn portable_rows(left: &[[f32; 16]; 8], right: &[[f32; 8]; 16]) -> [[f32; 8]; 8] {
    left.map(|a| {
        a.iter().zip(right).fold([0.0; 8], |sums, (a, b)| std::array::from_fn(|n| sums[n] + a * b[n]))
    })
}

/// Sets the accumulators `to` to the product plus those in `from`. They may be the same.
#[inline]
pub fn multiply_add(left: &Left, right: &Right, file: &mut [Lanes], from: [Slot; 4], to: [Slot; 4]) {
    vectorized(
        #[inline(always)]
        || {
            let mut sums = [[0; 32]; 4];
            for half in 0..2 {
                let product: [[f32; 2]; 32] =
                    bytemuck::cast(rows(&left.values.as_chunks().0[half], &right.values));
                let (even, odd) = (&file[from[2 * half] as usize], &file[from[2 * half + 1] as usize]);
                for lane in 0..32 {
                    sums[2 * half][lane] = (f32::from_bits(even[lane]) + product[lane][0]).to_bits();
                    sums[2 * half + 1][lane] = (f32::from_bits(odd[lane]) + product[lane][1]).to_bits();
                }
            }
            for (slot, sums) in to.into_iter().zip(&sums) {
                file[slot as usize] = *sums;
            }
        },
    );
}

/// The taint of accumulator `index` of the four, after the product at `pc` is added to one with `before`.
#[inline]
pub fn taint_after(left: &Left, right: &Right, index: usize, before: Taint, pc: Pc) -> Taint {
    let (left, right) = (left.spoilt, right.spoilt);
    if before.halves == 0 && left.lines == 0 && right.lines == 0 {
        return before;
    }
    let (rows, columns) = (left.lines >> (index / 2 * 8), right.lines >> (index % 2));
    let spoilt: Mask = before.lanes() | mask_of(|l| (rows >> (l / 4) | columns >> (l % 4 * 2)) & 1 == 1);
    let earlier = (before.halves != 0).then(|| before.origin.unwrap_or(pc));
    Taint::of_halves(spoilt, spoilt, earlier.or(left.origin).or(right.origin))
}

#[cfg(test)]
mod tests {
    use std::array::from_fn;

    use super::*;

    #[test]
    fn every_cpu_gets_the_same_sums() {
        let value = |i: usize| Half::F16.widen(i as u32 * 7919 % 0x4400) * [1.0, -1.0][i % 3 % 2];
        let (left, right) =
            (from_fn(|m| from_fn(|k| value(16 * m + k))), from_fn(|k| from_fn(|n| value(99 + 8 * k + n))));
        assert_eq!(rows(&left, &right), portable_rows(&left, &right));
    }

    #[test]
    fn transposes() {
        let matrix = from_fn(|row| from_fn(|column| (8 * row + column) as u16));
        assert_eq!(transpose(&matrix), from_fn(|row| from_fn(|column| matrix[column][row])));
    }
}
