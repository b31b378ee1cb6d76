//! The 16 x 8 x 16 MMA that both `mma` and `wgmma` are made of.
//!
//! In a fragment, each register covers 8 x 8 elements: lane `l` holds elements `2 * (l % 4)` and the next, of
//! line `l / 4`. The four accumulators hold those two of the first 8 rows, and then of the other 8.

use super::finding::{At, Checked};
use super::registers::{Registers, Taint};
use crate::lanes::{Lanes, Mask, lanes, mask_of, vectorized};
use crate::numeric::{Half, Multiplicand};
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

/// 8 x 8 elements by rows, as they lie in shared memory or in one register of a warp.
pub type Core = [[u16; 8]; 8];

/// An operand as `CORES` matrices of 8 x 8 values.
#[derive(Clone)]
pub struct Factor<const CORES: usize> {
    values: [[[f32; 8]; 8]; CORES],
    spoilt: Spoilt,
}

/// A, by rows and k. Its cores are the two of the first 8 rows, and then the two of the others.
pub type Left = Factor<4>;
/// B, by k and columns.
pub type Right = Factor<2>;

/// Widens a core, or its transpose.
#[inline(always)]
fn widen(format: Multiplicand, core: &Core, transposed: bool, values: &mut [[f32; 8]; 8]) {
    if !transposed {
        for (value, &bits) in values.as_flattened_mut().iter_mut().zip(core.as_flattened()) {
            *value = format.widen(bits.into());
        }
        return;
    }
    let (words, mut result): ([[u32; 4]; 8], _) = (bytemuck::cast(*core), [[0.0; 8]; 8]);
    for (column, pairs) in words.iter().enumerate() {
        for (pair, &word) in pairs.iter().enumerate() {
            result[2 * pair][column] = format.widen(word);
            result[2 * pair + 1][column] = format.widen(word >> 16);
        }
    }
    *values = result;
}

impl<const CORES: usize> Factor<CORES> {
    pub const ZERO: Self = Self { values: [[[0.0; 8]; 8]; CORES], spoilt: Spoilt { lines: 0, origin: None } };

    pub fn set(&mut self, format: Multiplicand, cores: [&Core; CORES], transposed: bool, spoilt: Spoilt) {
        self.spoilt = spoilt;
        vectorized(
            #[inline(always)]
            || {
                for (core, values) in cores.into_iter().zip(&mut self.values) {
                    match format {
                        Multiplicand::Half(Half::F16) => {
                            widen(Multiplicand::Half(Half::F16), core, transposed, values)
                        }
                        Multiplicand::Half(Half::Bf16) => {
                            widen(Multiplicand::Half(Half::Bf16), core, transposed, values)
                        }
                        Multiplicand::E4m3 { shift } => {
                            widen(Multiplicand::E4m3 { shift }, core, transposed, values)
                        }
                    }
                }
            },
        );
    }

    pub fn negate(&mut self) {
        self.values.as_flattened_mut().as_flattened_mut().iter_mut().for_each(|value| *value = -*value);
    }
}

impl Left {
    /// From the four registers of an A fragment, which go by rows and then by k.
    pub fn load(&mut self, registers: &Registers, at: At, format: Multiplicand, slots: [Slot; 4]) -> Checked {
        let mut spoilt = Spoilt::default();
        for (index, slot) in slots.into_iter().enumerate() {
            spoilt.add(registers.data(at, slot)?.1, index % 2 * 8, at.pc);
        }
        let cores = [0, 2, 1, 3].map(|index| bytemuck::cast_ref(&registers.values[slots[index] as usize]));
        self.set(format, cores, false, spoilt);
        Ok(())
    }
}

impl Right {
    /// From the two registers of a B fragment, which go by k.
    pub fn load(&mut self, registers: &Registers, at: At, format: Multiplicand, slots: [Slot; 2]) -> Checked {
        let mut spoilt = Spoilt::default();
        for slot in slots {
            spoilt.add(registers.data(at, slot)?.1, 0, at.pc);
        }
        self.set(
            format,
            slots.map(|slot| bytemuck::cast_ref(&registers.values[slot as usize])),
            true,
            spoilt,
        );
        Ok(())
    }
}

/// Swaps the rows and columns of 8 x 8 elements.
#[inline]
pub fn transpose(matrix: &Core) -> Core {
    // Three perfect shuffles of 64 elements swap the two octal digits of each index.
    let mut elements: [u16; 64] = bytemuck::cast(*matrix);
    for _ in 0..3 {
        let pairs: [u32; 32] =
            std::array::from_fn(|i| u32::from(elements[i]) | u32::from(elements[32 + i]) << 16);
        elements = bytemuck::cast(pairs);
    }
    bytemuck::cast(elements)
}

/// 8 rows of A, or all of B: a core for each 8 values of k.
pub type Cores = [[[f32; 8]; 8]; 2];

/// 8 rows of the product. Products of halves are exact in f32, so fusing the addition changes nothing.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma")]
fn rows_with_avx2(left: &Cores, right: &Cores) -> [[f32; 8]; 8] {
    use std::arch::x86_64::{_mm256_fmadd_ps, _mm256_set1_ps};
    let mut accumulators = [_mm256_set1_ps(0.0); 8];
    for (k, &b) in right.as_flattened().iter().enumerate() {
        for (accumulator, a) in accumulators.iter_mut().zip(&left[k / 8]) {
            *accumulator = _mm256_fmadd_ps(_mm256_set1_ps(a[k % 8]), bytemuck::cast(b), *accumulator);
        }
    }
    bytemuck::cast(accumulators)
}

#[inline(always)]
pub fn rows(left: &Cores, right: &Cores) -> [[f32; 8]; 8] {
    #[cfg(target_arch = "x86_64")]
    if crate::lanes::has_avx2() {
        // SAFETY: the CPU was just found to have both features.
        return unsafe { rows_with_avx2(left, right) };
    }
    portable_rows(left, right)
}

fn portable_rows(left: &Cores, right: &Cores) -> [[f32; 8]; 8] {
    std::array::from_fn(|row| {
        let a = left.iter().flat_map(|core| &core[row]);
        a.zip(right.as_flattened())
            .fold([0.0; 8], |accumulators, (a, b)| std::array::from_fn(|n| accumulators[n] + a * b[n]))
    })
}

/// Sets the accumulators `to` to the product plus those in `from`. They may be the same.
#[inline]
pub fn multiply_add(left: &Left, right: &Right, file: &mut [Lanes], from: [Slot; 4], to: [Slot; 4]) {
    vectorized(
        #[inline(always)]
        || {
            let mut accumulators = [[0; 32]; 4];
            for half in 0..2 {
                let product: [[f32; 2]; 32] =
                    bytemuck::cast(rows(&left.values.as_chunks().0[half], &right.values));
                let (even, odd) = (&file[from[2 * half] as usize], &file[from[2 * half + 1] as usize]);
                for lane in 0..32 {
                    accumulators[2 * half][lane] = (f32::from_bits(even[lane]) + product[lane][0]).to_bits();
                    accumulators[2 * half + 1][lane] =
                        (f32::from_bits(odd[lane]) + product[lane][1]).to_bits();
                }
            }
            for (slot, accumulators) in to.into_iter().zip(&accumulators) {
                file[slot as usize] = *accumulators;
            }
        },
    );
}

/// The taint of accumulator `index` of the four, after the MMA at `pc` is added to one with `before`.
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
    fn every_cpu_gets_the_same_results() {
        let value = |i: usize| Half::F16.widen(i as u32 * 7919 % 0x4400) * [1.0, -1.0][i % 3 % 2];
        let [left, right] = [0, 99].map(|first| bytemuck::cast(from_fn::<_, 128, _>(|i| value(first + i))));
        assert_eq!(rows(&left, &right), portable_rows(&left, &right));
    }

    #[test]
    fn transposes() {
        let matrix = from_fn(|row| from_fn(|column| (8 * row + column) as u16));
        assert_eq!(transpose(&matrix), from_fn(|row| from_fn(|column| matrix[column][row])));
    }
}
