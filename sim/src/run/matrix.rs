//! A warp's own matrix instructions: `ldmatrix`, `stmatrix` and `mma.sync`.

use std::array::from_fn;

use super::access::any_unwritten;
use super::cluster::Cluster;
use super::finding::{At, Checked};
use super::load_store::Payload;
use super::product::{Left, Right, multiply_add, taint_after};
use super::registers::Taint;
use crate::lanes::{Lanes, Mask};
use crate::program::{Matrices, Mma};

/// The lanes that give the addresses of rows: eight for each 8 x 8 matrix.
fn row_lanes(at: At, matrices: &Matrices) -> At {
    At { mask: Mask::MAX >> (32 - 8 * matrices.registers.len()), ..at }
}

/// The offset, among a matrix's 128 bytes, of one half of a lane's register.
#[inline(always)]
fn element(transposed: bool, lane: usize, half: usize) -> usize {
    let (row, column) = (lane / 4, lane % 4 * 2 + half);
    if transposed { column * 16 + row * 2 } else { row * 16 + column * 2 }
}

fn fragment(bytes: &[u8; 128], transposed: bool) -> Lanes {
    if !transposed {
        return from_fn(|lane| u32::from_le_bytes(bytes.as_chunks().0[lane]));
    }
    let value =
        |lane, half| u32::from(u16::from_le_bytes(bytes.as_chunks().0[element(true, lane, half) / 2]));
    from_fn(|lane| value(lane, 0) | value(lane, 1) << 16)
}

impl Cluster<'_> {
    pub fn load_matrices(&mut self, at: At, matrices: &Matrices) -> Checked {
        let (rows, mut payload) = (row_lanes(at, matrices), Payload::new());
        let addresses = self.addresses(rows, matrices.address)?;
        self.gather(rows, matrices.address.space, &addresses, 16, &mut payload)?;
        for (index, &slot) in matrices.registers.iter().enumerate() {
            let (data, unwritten) =
                (&payload.data.as_chunks().0[index], &payload.unwritten.as_chunks().0[index]);
            let mut taint = Taint::default();
            if any_unwritten(&unwritten[..]) {
                taint = Taint::of_flags(&fragment(unwritten, matrices.transposed), Some(at.pc));
            }
            self.warps[at.warp].registers.write_tainted(
                slot,
                at.mask,
                &fragment(data, matrices.transposed),
                taint,
            );
        }
        Ok(())
    }

    pub fn store_matrices(&mut self, at: At, matrices: &Matrices) -> Checked {
        let (rows, mut payload) = (row_lanes(at, matrices), Payload::new());
        for (index, &slot) in matrices.registers.iter().enumerate() {
            let (values, taint) = self.warps[at.warp].registers.data(at, slot)?;
            for (lane, value) in values.iter().enumerate() {
                for (half, tainted) in [taint.low(), taint.high()].into_iter().enumerate() {
                    let place = index * 128 + element(matrices.transposed, lane, half);
                    payload.data[place..place + 2]
                        .copy_from_slice(&value.to_le_bytes()[2 * half..2 * half + 2]);
                    payload.unwritten[place..place + 2].fill((tainted >> lane & 1) as u8);
                }
            }
        }
        let addresses = self.addresses(rows, matrices.address)?;
        self.scatter(rows, matrices.address.space, &addresses, 16, &payload)
    }

    pub fn mma(&mut self, at: At, mma: &Mma) -> Checked {
        let registers = &mut self.warps[at.warp].registers;
        let left = Left::from_registers(registers, at, mma.format, mma.a, false)?;
        let right = Right::from_registers(registers, at, mma.format, mma.b)?;
        let (mut sums, mut taints) = ([[0; 32]; 4], [Taint::default(); 4]);
        for (index, &slot) in mma.c.iter().enumerate() {
            let (values, taint) = registers.data(at, slot)?;
            (sums[index], taints[index]) = (*values, taint_after(&left, &right, index, taint, at.pc));
        }
        multiply_add(&left, &right, &mut sums);
        for (index, &slot) in mma.d.iter().enumerate() {
            registers.write_tainted(slot, at.mask, &sums[index], taints[index]);
        }
        self.tally.flops += 2 * 16 * 8 * 16;
        Ok(())
    }
}
