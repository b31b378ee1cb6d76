//! `mma.sync.m16n8k64` on e2m1, with block scales.
//!
//! Four neighbouring lanes hold 16 bytes of a line in each register. The first two of them give the scales of A's upper
//! and lower row, and the first gives those of B's column.

use std::array::from_fn;

use super::operands::{Format, Line};
use crate::lanes::{Lanes, Mask, mask_of, vectorized};
use crate::program::Slot;
use crate::program::blackwell::ScaledMma;
use crate::run::cluster::Cluster;
use crate::run::finding::{At, Checked};
use crate::run::registers::{Registers, Taint};

impl Registers {
    /// The 8 lines whose halves are in two registers. Lane `giver` of each four has their `per_row` scales.
    #[inline(always)]
    fn lines(
        &self,
        at: At,
        halves: [Slot; 2],
        (scales, giver, per_row): (Slot, usize, usize),
    ) -> Checked<[Line; 8]> {
        let (first, second, scales) =
            (self.data(at, halves[0])?, self.data(at, halves[1])?, self.data(at, scales)?);
        let spoilt_values = first.1.lanes() | second.1.lanes();
        let spoilt_scales = if per_row == 2 { scales.1.low() } else { scales.1.lanes() };
        let quad = |words: &Lanes, line: usize| words.as_chunks::<4>().0[line];
        Ok(from_fn(|line| Line {
            bytes: bytemuck::cast([quad(first.0, line), quad(second.0, line)]),
            scales: scales.0[4 * line + giver],
            is_spoilt: (spoilt_values >> (4 * line) & 15) | (spoilt_scales >> (4 * line + giver) & 1) != 0,
        }))
    }
}

impl Cluster<'_> {
    pub fn scaled_mma(&mut self, at: At, mma: &ScaledMma) -> Checked {
        let (registers, operands) = (&mut self.warps[at.warp].registers, &mut self.wide_operands);
        let half_of_a = |half: usize| {
            registers.lines(at, [mma.a[half], mma.a[half + 2]], (mma.scales[0], half, mma.per_row))
        };
        let (a, b) =
            ([half_of_a(0)?, half_of_a(1)?], registers.lines(at, mma.b, (mma.scales[1], 0, mma.per_row))?);
        let is_any_spoilt = a.as_flattened().iter().chain(&b).any(|line| line.is_spoilt);

        let mut results = [([0; 32], Taint::default()); 4];
        for (index, result) in results.iter_mut().enumerate() {
            let (values, before) = registers.data(at, mma.c[index])?;
            let mut spoilt: Mask = before.lanes();
            if is_any_spoilt {
                spoilt |=
                    mask_of(|lane| a[index / 2][lane / 4].is_spoilt | b[lane % 4 * 2 + index % 2].is_spoilt);
            }
            *result = (*values, Taint::of_halves(spoilt, spoilt, before.origin.or(Some(at.pc))));
        }
        vectorized(
            #[inline(always)]
            || {
                operands.set(Format::E2m1 { scales: mma.format, per_row: mma.per_row }, a.as_flattened(), &b);
                for half in 0..2 {
                    let product: [[f32; 2]; 32] = bytemuck::cast(operands.product(half, 0));
                    for column in 0..2 {
                        for (value, pair) in results[2 * half + column].0.iter_mut().zip(&product) {
                            *value = (f32::from_bits(*value) + pair[column]).to_bits();
                        }
                    }
                }
            },
        );
        for (slot, (values, taint)) in mma.d.into_iter().zip(&results) {
            registers.write_tainted(slot, at.mask, values, *taint);
        }
        self.tally.flops += 2 * 16 * 8 * 64;
        Ok(())
    }
}
