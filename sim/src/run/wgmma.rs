//! `wgmma`, and the descriptors of its operands in shared memory.
//!
//! The MMA is computed when the warpgroup issues it. What makes it asynchronous is that its accumulators
//! cannot be read, nor its operands in shared memory written, until a wait has covered it.

use std::ops::Range;

use super::bytes::{Payload, any_unwritten};
use super::clock::Clock;
use super::cluster::Cluster;
use super::finding::{At, Checked, Finding};
use super::mma::{Core, Left, Right, Spoilt, multiply_add, taint_after, transpose};
use super::registers::{Registers, Tag};
use super::shadow::{Access, Kind};
use super::step::Flow;
use super::warp::Wait;
use crate::lanes::{Mask, vectorized};
use crate::program::{Queue, RANK_SHIFT, SharedMatrix, Slot, Wgmma, WgmmaA, ZERO};
use crate::{Fault, Swizzle};

/// Where a descriptor puts a matrix of 16-bit elements, whose "lines" are the rows of A or the columns of B.
/// Two e4m3 values count as one element.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Layout {
    pub start: u32,
    pub leading: u32,
    pub stride: u32,
    pub swizzle: Swizzle,
    pub transposed: bool,
}

impl Layout {
    /// The address of the 16 bytes that start at this line and k. They run along k, or if the matrix is
    /// transposed, along the lines. These are the ISA's canonical layouts.
    #[inline(always)]
    pub fn chunk(&self, line: u32, k: u32) -> u32 {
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

        // Every warp reads all of B, so each must know that it is ready.
        let mut common = self.warps[leader.warp].clock.clone();
        members[1..].iter().for_each(|at| common.meet(&self.warps[at.warp].clock));
        let layout = self.layout(&members, wgmma.b)?;
        // For each 8 columns, one for each format.
        let passes = wgmma.formats.len();
        let mut rights = vec![Right::ZERO; wgmma.accumulators.len() / 4 * passes];
        let mut lines = Payload::ZERO;
        for (column, rights) in (0..).step_by(16).zip(rights.chunks_mut(2 * passes)) {
            let spoilt = self.read_lines(
                leader,
                &layout,
                column..column + 8 * (rights.len() / passes) as u32,
                (access, Some(&common)),
                &mut lines,
            )?;
            for (index, rights) in rights.chunks_mut(passes).enumerate() {
                let (cores, lines) = (cores(&lines.data), spoilt.lines >> (8 * index) & 0xff);
                let spoilt = if lines == 0 { Spoilt::default() } else { Spoilt { lines, ..spoilt } };
                for (right, &format) in rights.iter_mut().zip(wgmma.formats) {
                    right.set(format, [cores[2 * index], cores[2 * index + 1]], !layout.transposed, spoilt);
                }
            }
        }

        let mut left_layout = None;
        let lefts = &mut [Left::ZERO; 2][..passes];
        for (row, at) in (0..).step_by(16).zip(members) {
            match wgmma.a {
                WgmmaA::Registers(slots) => {
                    self.check_fence(at, &slots)?;
                    for (left, &format) in lefts.iter_mut().zip(wgmma.formats) {
                        left.load(&self.warps[at.warp].registers, at, format, slots)?;
                    }
                }
                WgmmaA::Shared(matrix) => {
                    let layout = left_layout.map_or_else(|| self.layout(&members, matrix), Ok)?;
                    let spoilt = self.read_lines(at, &layout, row..row + 16, (access, None), &mut lines)?;
                    for (left, &format) in lefts.iter_mut().zip(wgmma.formats) {
                        left.set(format, cores(&lines.data), layout.transposed, spoilt);
                    }
                    left_layout = Some(layout);
                }
            }
            if wgmma.negate {
                lefts.iter_mut().for_each(Left::negate);
            }
            let registers = &self.warps[at.warp].registers;
            let accumulate = registers.test(at, wgmma.accumulate)?;
            if accumulate != 0 && accumulate != at.mask {
                return Err(at.fault(Fault::InvalidOperand, "scale-d differs within the warp"));
            }
            self.check_fence(at, if accumulate == 0 { &[] } else { &wgmma.accumulators })?;
            let registers = &mut self.warps[at.warp].registers;
            for (rights, &slots) in rights.chunks(passes).zip(wgmma.accumulators.as_chunks().0) {
                for (pass, operands) in lefts.iter().zip(rights).enumerate() {
                    accumulate_into(registers, slots, accumulate != 0 || pass > 0, operands, access);
                }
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

    /// Reads 8 or 16 lines: for each 8 of them, a core for each 8 values of k.
    fn read_lines(
        &mut self,
        at: At,
        layout: &Layout,
        lines: Range<u32>,
        (access, clock): (Access, Option<&Clock>),
        into: &mut Payload,
    ) -> Checked<Spoilt> {
        let (rank, mask) = (self.warps[at.warp].block, Mask::MAX >> (32 - 2 * lines.len()));
        let mut addresses = [(rank as u64) << RANK_SHIFT; 32];
        vectorized(
            #[inline(always)]
            || {
                for (index, address) in (0..32).zip(&mut addresses) {
                    let (line, k) = if layout.transposed { (0, index % 16) } else { (index % 8, index & 8) };
                    *address += u64::from(layout.chunk(lines.start + index / 16 * 8 + line, k));
                }
            },
        );
        let offsets = (self.touch_lanes(At { mask, ..at }, &addresses, 16, access, clock))
            .map_err(|finding| Finding { at, ..*finding })?;
        self.blocks[rank].shared.gather(mask, &offsets, 16, into);
        if !any_unwritten(&into.unwritten[..32 * lines.len()]) {
            return Ok(Spoilt::default());
        }
        let flags =
            cores(&into.unwritten).map(|core| if layout.transposed { transpose(core) } else { *core });
        let is_spoilt =
            |&line: &usize| flags[line / 8 * 2..][..2].iter().any(|core| core[line % 8] != [0; 8]);
        let lines = (0..lines.len()).filter(is_spoilt).fold(0, |lines, line| lines | 1 << line);
        Ok(Spoilt { lines, origin: Some(at.pc) })
    }
}

/// One half of a payload, which is aligned for them, as cores.
fn cores(bytes: &[u8; 512]) -> [&Core; 4] {
    bytemuck::cast_ref::<_, [Core; 4]>(bytes).each_ref()
}

/// Adds a product to four accumulators, or sets them to it, and leaves them in flight.
fn accumulate_into(
    registers: &mut Registers,
    slots: [Slot; 4],
    add: bool,
    (left, right): (&Left, &Right),
    access: Access,
) {
    let from = if add { slots } else { [ZERO; 4] };
    multiply_add(left, right, &mut registers.values, from, slots);
    for index in 0..4 {
        let taint = taint_after(left, right, index, registers.tags[from[index] as usize].taint, access.pc);
        registers.tags[slots[index] as usize] = Tag { taint, wgmma: access.time, epoch: 0 };
    }
}
