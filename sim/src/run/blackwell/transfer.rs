//! `tcgen05.ld` and `tcgen05.st`: between a warp's registers and its quarter of tensor memory.

use std::array::from_fn;

use super::Work;
use crate::Fault;
use crate::program::blackwell::{Shape, TensorTransfer};
use crate::run::cluster::Cluster;
use crate::run::finding::{At, Checked};
use crate::run::registers::Taint;
use crate::run::shadow::Kind;

impl Shape {
    /// The lane and the column of a thread's register, from the address on.
    #[inline(always)]
    fn place(self, thread: usize, register: usize) -> (usize, usize) {
        match self {
            Self::Lanes => (thread, register),
            Self::Halves(apart) => (thread % 16, register + thread / 16 * apart as usize),
            Self::Fragments => {
                (thread / 4 + register / 2 % 2 * 8, register / 4 * 8 + thread % 4 * 2 + register % 2)
            }
        }
    }
}

impl Cluster<'_> {
    /// Issues a load or a store with every check, and returns the lane and the column where it starts.
    fn issue_transfer(&mut self, at: At, transfer: &TensorTransfer, work: Work) -> Checked<(usize, usize)> {
        let ((lane, column), count) = (self.tensor_place(at, transfer.address)?, transfer.registers.len());
        let (height, width, second) = match transfer.shape {
            Shape::Lanes => (32, count, None),
            Shape::Halves(apart) => (16, count, (apart > 0).then_some(column + apart as usize)),
            Shape::Fragments => (16, 2 * count, None),
        };
        let (block, own) = (self.warps[at.warp].block, self.warps[at.warp].index % 4 * 32);
        let lanes = lane..lane + height;
        if lanes.start < own || lanes.end > own + 32 {
            let message =
                format!("it names lanes {lanes:?}, and this warp can reach only {:?}", own..own + 32);
            return Err(at.fault(Fault::TensorMemory, message));
        }
        at.aligned("the lane", lane as u64, height)?;
        let access = self.issue_work(at, work, if let Work::Loads = work { Kind::Read } else { Kind::Write });
        for first in [column].into_iter().chain(second) {
            self.touch_columns(at, block, (lanes.clone(), first..first + width), access, None)?;
        }
        Ok((lane, column))
    }

    /// The registers may be read at once: the ISA respects a dependency on them even without a wait.
    pub(super) fn load_columns(&mut self, at: At, transfer: &TensorTransfer) -> Checked {
        let (first_lane, first_column) = self.issue_transfer(at, transfer, Work::Loads)?;
        let warp = &mut self.warps[at.warp];
        let columns = &self.blocks[warp.block].tensor_memory.columns[first_column..];
        for (register, &slot) in transfer.registers.iter().enumerate() {
            let places: [_; 32] = from_fn(|thread| transfer.shape.place(thread, register));
            let values = places.map(|(lane, column)| columns[column].cells[first_lane + lane]);
            let flags = places.map(|(lane, column)| columns[column].unwritten[first_lane + lane]);
            warp.registers.write_tainted(slot, at.mask, &values, Taint::of_flags(&flags, Some(at.pc)));
        }
        Ok(())
    }

    pub(super) fn store_columns(&mut self, at: At, transfer: &TensorTransfer) -> Checked {
        let (first_lane, first_column) = self.issue_transfer(at, transfer, Work::Stores)?;
        let warp = &self.warps[at.warp];
        let columns = &mut self.blocks[warp.block].tensor_memory.columns[first_column..];
        for (register, &slot) in transfer.registers.iter().enumerate() {
            let (values, taint) = warp.registers.data(at, slot)?;
            for (thread, (&value, flags)) in values.iter().zip(taint.flags()).enumerate() {
                let (lane, column) = transfer.shape.place(thread, register);
                columns[column].cells[first_lane + lane] = value;
                columns[column].unwritten[first_lane + lane] = flags;
            }
        }
        Ok(())
    }
}
