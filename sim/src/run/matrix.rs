//! A warp's own matrix instructions: `ldmatrix`, `stmatrix` and `mma.sync`.

use super::bytes::{Payload, any_unwritten};
use super::cluster::Cluster;
use super::finding::{At, Checked};
use super::mma::{multiply_add, taint_after, transpose};
use super::registers::{Tag, Taint};
use crate::lanes::{Lanes, Mask};
use crate::program::{Matrices, Mma};

/// The lanes that give the addresses of rows: eight for each 8 x 8 matrix.
fn row_lanes(at: At, matrices: &Matrices) -> At {
    At { mask: Mask::MAX >> (32 - 8 * matrices.registers.len()), ..at }
}

/// A register holds a matrix's rows in order, or if transposed, its columns. This converts either way.
fn arranged(words: Lanes, transposed: bool) -> Lanes {
    if transposed { bytemuck::cast(transpose(bytemuck::cast_ref(&words))) } else { words }
}

impl Cluster<'_> {
    pub fn load_matrices(&mut self, at: At, matrices: &Matrices) -> Checked {
        let (rows, mut payload) = (row_lanes(at, matrices), Payload::ZERO);
        let addresses = self.addresses(rows, matrices.address)?;
        self.gather(rows, matrices.address.space, &addresses, 16, &mut payload)?;
        let tainted = any_unwritten(&payload.unwritten);
        for (index, &slot) in matrices.registers.iter().enumerate() {
            let fragment = |bytes: &[u8; 512]| {
                arranged(bytemuck::pod_read_unaligned(&bytes[128 * index..][..128]), matrices.transposed)
            };
            let taint = if tainted {
                Taint::of_flags(&fragment(&payload.unwritten), Some(at.pc))
            } else {
                Taint::default()
            };
            self.warps[at.warp].registers.write_tainted(slot, at.mask, &fragment(&payload.data), taint);
        }
        Ok(())
    }

    pub fn store_matrices(&mut self, at: At, matrices: &Matrices) -> Checked {
        let (rows, mut payload) = (row_lanes(at, matrices), Payload::ZERO);
        for (index, &slot) in matrices.registers.iter().enumerate() {
            let (values, taint) = self.warps[at.warp].registers.data(at, slot)?;
            for (bytes, words) in [(&mut payload.data, *values), (&mut payload.unwritten, taint.flags())] {
                bytes.as_chunks_mut::<128>().0[index] = bytemuck::cast(arranged(words, matrices.transposed));
            }
        }
        let addresses = self.addresses(rows, matrices.address)?;
        self.scatter(rows, matrices.address.space, &addresses, 16, &payload)
    }

    pub fn mma(&mut self, at: At, mma: &Mma) -> Checked {
        let (registers, (left, right)) = (&mut self.warps[at.warp].registers, &mut self.operands);
        left.load(registers, at, mma.format, mma.a)?;
        right.load(registers, at, mma.format, mma.b)?;
        let mut taints = [Taint::default(); 4];
        for (index, &slot) in mma.c.iter().enumerate() {
            taints[index] = taint_after(left, right, index, registers.data(at, slot)?.1, at.pc);
        }
        multiply_add(left, right, &mut registers.values, mma.c, mma.d);
        for (slot, taint) in mma.d.into_iter().zip(taints) {
            registers.tags[slot as usize] = Tag { taint, wgmma: 0, epoch: registers.epoch };
        }
        self.tally.flops += 2 * 16 * 8 * 16;
        Ok(())
    }
}
