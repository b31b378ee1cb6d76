//! `wgmma`, and the descriptors of its operands in shared memory.
//!
//! The product is computed when the warpgroup issues it. What makes it asynchronous is that its accumulators
//! cannot be read, nor its operands in shared memory written, until a wait has covered it.

use std::ops::Range;

use super::access::any_unwritten;
use super::clock::Clock;
use super::cluster::Cluster;
use super::finding::{At, Checked};
use super::product::{Left, Right, multiply_add, taint_after};
use super::registers::{Registers, Tag, Taint};
use super::shadow::{Access, Kind};
use super::step::Flow;
use super::warp::Wait;
use crate::program::{Queue, RANK_SHIFT, SharedMatrix, Slot, Space, Wgmma, WgmmaA};
use crate::{Fault, Swizzle};

/// Where a descriptor puts a matrix of 16-bit elements, whose "lines" are the rows of A or the columns of B.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Layout {
    start: u32,
    leading: u32,
    stride: u32,
    swizzle: Swizzle,
    transposed: bool,
}

impl Layout {
    /// The address of the 16 bytes that start at this line and k. They run along k, or if the matrix is
    /// transposed, along the lines. These are the ISA's canonical layouts.
    #[inline]
    fn chunk(&self, line: u32, k: u32) -> u32 {
        let (span, swizzled) = (self.swizzle.span(), self.swizzle != Swizzle::None);
        let offset = if !self.transposed {
            line / 8 * self.stride + line % 8 * span + k / 8 * if swizzled { 16 } else { self.leading }
        } else {
            let (along, down) =
                if swizzled { (self.leading, self.stride) } else { (self.stride, self.leading) };
            ((2 * line) >> span.ilog2()) * along + ((2 * line) & (span - 1)) + k / 8 * down + k % 8 * span
        };
        self.swizzle.apply(self.start + offset)
    }
}

/// Eight lines of a matrix, and a bit for each that has an unwritten element.
type Lines = ([[u16; 16]; 8], u8);

impl Cluster<'_> {
    /// The warps of a warp's warpgroup.
    pub fn warpgroup(&self, warp: usize) -> Range<usize> {
        let first = warp - self.warps[warp].index % 4;
        first..(first + 4).min(self.warps_of(self.warps[warp].block).end)
    }

    pub fn wgmma(&mut self, at: At, wgmma: &Wgmma) -> Checked<Flow> {
        let group = self.warpgroup(at.warp);
        self.warps[at.warp].park(at, Wait::Warpgroup);
        let is_here = |warp: usize| {
            self.warps[warp].paths.iter().any(|path| (path.pc, path.wait) == (at.pc, Some(Wait::Warpgroup)))
        };
        if group.clone().filter(|&warp| is_here(warp)).count() == 4 {
            self.multiply(At { warp: group.start, ..at }, wgmma)?;
            group.for_each(|warp| _ = self.warps[warp].release(Wait::Warpgroup));
        }
        Ok(Flow::Placed)
    }

    /// Executes it for the warpgroup whose first warp is at `leader`.
    fn multiply(&mut self, leader: At, wgmma: &Wgmma) -> Checked {
        let members = [0, 1, 2, 3].map(|index| At { warp: leader.warp + index, ..leader });
        let access = members.map(|at| self.issue(at, Queue::Wgmma, Kind::AsyncRead))[0];
        let origin = |tainted: bool| tainted.then_some(leader.pc);

        // Every warp reads all of B, so each must know that it is ready.
        let mut common = self.warps[leader.warp].clock.clone();
        members[1..].iter().for_each(|at| common.meet(&self.warps[at.warp].clock));
        let layout = self.layout(&members, wgmma.b)?;
        let mut rights = Vec::with_capacity(wgmma.accumulators.len() / 4);
        for column in (0..2 * wgmma.accumulators.len() as u32).step_by(8) {
            let (columns, tainted) = self.read_lines(leader, &layout, column, access, Some(&common))?;
            rights.push(Right::new(wgmma.format, &columns, tainted, origin(tainted != 0)));
        }

        for (row, at) in (0..).step_by(16).zip(members) {
            let left = match wgmma.a {
                WgmmaA::Registers(slots) => {
                    self.check_fence(at, &slots)?;
                    Left::from_registers(
                        &self.warps[at.warp].registers,
                        at,
                        wgmma.format,
                        slots,
                        wgmma.negate,
                    )?
                }
                WgmmaA::Shared(matrix) => {
                    let layout = self.layout(&members, matrix)?;
                    let (upper, low) = self.read_lines(at, &layout, row, access, None)?;
                    let (lower, high) = self.read_lines(at, &layout, row + 8, access, None)?;
                    let tainted = u16::from_le_bytes([low, high]);
                    Left::new(
                        wgmma.format,
                        [upper, lower].as_flattened(),
                        wgmma.negate,
                        tainted,
                        origin(tainted != 0),
                    )
                }
            };
            let registers = &self.warps[at.warp].registers;
            let accumulate = registers.test(at, wgmma.accumulate)?;
            if accumulate != 0 && accumulate != at.mask {
                return Err(at.fault(Fault::InvalidOperand, "scale-d differs within the warp"));
            }
            self.check_fence(at, if accumulate == 0 { &[] } else { &wgmma.accumulators })?;
            let registers = &mut self.warps[at.warp].registers;
            for (right, &slots) in rights.iter().zip(wgmma.accumulators.as_chunks().0) {
                accumulate_into(registers, slots, accumulate != 0, (&left, right), access);
            }
        }
        self.tally.flops += 2 * 64 * 8 * 16 * rights.len() as u64;
        Ok(())
    }

    /// A `wgmma.fence` must come before the first `wgmma`, and after other instructions write its registers.
    fn check_fence(&self, at: At, slots: &[Slot]) -> Checked {
        let Registers { tags, epoch, .. } = &self.warps[at.warp].registers;
        if self.grid.options.checks
            && (*epoch == 1 || slots.iter().any(|&slot| tags[slot as usize].epoch == *epoch))
        {
            let message = "no `wgmma.fence` stands between the writing of its registers and this";
            return Err(at.fault(Fault::MissingFence, message));
        }
        Ok(())
    }

    fn layout(&self, members: &[At; 4], matrix: SharedMatrix) -> Checked<Layout> {
        let read = |at: At| -> Checked<[u32; 2]> {
            let half = |slot| self.warps[at.warp].registers.uniform(at, slot, "the matrix descriptor");
            Ok([half(matrix.descriptor[0])?, half(matrix.descriptor[1])?])
        };
        let [low, high] = read(members[0])?;
        for &at in &members[1..] {
            if read(at)? != [low, high] {
                return Err(
                    at.fault(Fault::InvalidOperand, "the matrix descriptor differs within the warpgroup")
                );
            }
        }
        if high >> 17 & 7 != 0 {
            return Err(members[0]
                .fault(Fault::InvalidOperand, "the simulator does not know a descriptor's base offset"));
        }
        let field = |bits: u32| (bits & 0x3fff) << 4;
        let swizzle =
            [Swizzle::None, Swizzle::Bytes128, Swizzle::Bytes64, Swizzle::Bytes32][high as usize >> 30];
        let transposed = matrix.transposed;
        Ok(Layout { start: field(low), leading: field(low >> 16), stride: field(high), swizzle, transposed })
    }

    fn read_lines(
        &mut self,
        at: At,
        layout: &Layout,
        first: u32,
        access: Access,
        clock: Option<&Clock>,
    ) -> Checked<Lines> {
        let (mut lines, mut tainted) = ([[0; 16]; 8], 0);
        let base = (self.warps[at.warp].block as u64) << RANK_SHIFT;
        for index in 0..16 {
            let (line, k) = if layout.transposed { (0, index) } else { (index / 2, index % 2 * 8) };
            let address = base + u64::from(layout.chunk(first + line as u32, k as u32));
            let (block, offset) = self.locate_shared(at, Space::Shared, address, 16, 16)?;
            self.touch(at, block, offset..offset + 16, access, clock)?;
            let (mut data, mut unwritten) = ([[0; 2]; 8], [[0; 2]; 8]);
            self.blocks[block].shared.read(offset, data.as_flattened_mut(), unwritten.as_flattened_mut());
            let values = data.map(u16::from_le_bytes);
            if layout.transposed {
                lines.iter_mut().zip(values).for_each(|(line, value)| line[k] = value);
            } else {
                lines[line][k..k + 8].copy_from_slice(&values);
            }
            if any_unwritten(unwritten.as_flattened()) {
                let spoilt = (0..8).filter(|&place| any_unwritten(&unwritten[place]));
                tainted |=
                    spoilt.fold(0, |lines, place| lines | 1 << if layout.transposed { place } else { line });
            }
        }
        Ok((lines, tainted))
    }
}

/// Adds a product to four accumulators, or sets them to it, and leaves them in flight.
fn accumulate_into(
    registers: &mut Registers,
    slots: [Slot; 4],
    add: bool,
    (left, right): (&Left, &Right),
    access: Access,
) {
    let mut sums = if add { slots.map(|slot| registers.values[slot as usize]) } else { [[0; 32]; 4] };
    multiply_add(left, right, &mut sums);
    for (index, slot) in slots.map(|slot| slot as usize).into_iter().enumerate() {
        let before = if add { registers.tags[slot].taint } else { Taint::default() };
        let taint = taint_after(left, right, index, before, access.pc);
        (registers.values[slot], registers.tags[slot]) =
            (sums[index], Tag { taint, wgmma: access.time, epoch: 0 });
    }
}
