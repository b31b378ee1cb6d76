//! `wgmma`, and the descriptors of its operands in shared memory.
//!
//! The product is computed when the warpgroup issues it. What makes it asynchronous is that its accumulators
//! cannot be read, nor its operands in shared memory written, until a wait has covered it.

use std::ops::Range;

use super::access::any_unwritten;
use super::clock::Clock;
use super::cluster::Cluster;
use super::finding::{At, Checked, Finding};
use super::product::{Left, Right, Spoilt, multiply_add, taint_after, transpose};
use super::registers::{Registers, Tag};
use super::shadow::{Access, Kind};
use super::step::Flow;
use super::warp::Wait;
use crate::program::{Queue, RANK_SHIFT, SharedMatrix, Slot, Wgmma, WgmmaA, ZERO};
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

/// 8 x 8 elements, as they lie in shared memory.
type Core = [[u16; 8]; 8];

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
        let mut rights = vec![Right::ZERO; wgmma.accumulators.len() / 4];
        for (column, right) in (0..).step_by(8).zip(&mut rights) {
            let (cores, spoilt) = self.read_lines(leader, &layout, column, access, Some(&common))?;
            let by_k = if layout.transposed { cores } else { cores.map(|core| transpose(&core)) };
            right.set(wgmma.format, bytemuck::cast_ref(&by_k), spoilt);
        }

        let mut left = Left::ZERO;
        for (row, at) in (0..).step_by(16).zip(members) {
            match wgmma.a {
                WgmmaA::Registers(slots) => {
                    self.check_fence(at, &slots)?;
                    left.load(&self.warps[at.warp].registers, at, wgmma.format, slots)?;
                }
                WgmmaA::Shared(matrix) => {
                    let (rows, spoilt) = self.read_rows(at, &self.layout(&members, matrix)?, row, access)?;
                    left.set(wgmma.format, &rows, spoilt);
                }
            }
            if wgmma.negate {
                left.negate();
            }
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

    /// 16 rows of A, from `first`.
    fn read_rows(
        &mut self,
        at: At,
        layout: &Layout,
        first: u32,
        access: Access,
    ) -> Checked<([[u16; 16]; 16], Spoilt)> {
        let (mut rows, mut all) = ([[[0; 8]; 2]; 16], Spoilt::default());
        for (start, rows) in [0, 8].into_iter().zip(rows.as_chunks_mut::<8>().0) {
            let (cores, spoilt) = self.read_lines(at, layout, first + start, access, None)?;
            let [low, high] = if layout.transposed { cores.map(|core| transpose(&core)) } else { cores };
            *rows = std::array::from_fn(|row| [low[row], high[row]]);
            all = Spoilt { lines: all.lines | spoilt.lines << start, origin: all.origin.or(spoilt.origin) };
        }
        Ok((bytemuck::cast(rows), all))
    }

    /// 8 lines from `first`, in a core for each 8 values of k.
    fn read_lines(
        &mut self,
        at: At,
        layout: &Layout,
        first: u32,
        access: Access,
        clock: Option<&Clock>,
    ) -> Checked<([Core; 2], Spoilt)> {
        let base = (self.warps[at.warp].block as u64) << RANK_SHIFT;
        let addresses: [u64; 16] = std::array::from_fn(|index| {
            let (line, k) = if layout.transposed { (0, index) } else { (index % 8, index / 8 * 8) };
            base + u64::from(layout.chunk(first + line as u32, k as u32))
        });
        let (mut cores, mut flags) = ([[[0u16; 8]; 8]; 2], [[[0u16; 8]; 8]; 2]);
        let (data, unwritten) = (bytemuck::bytes_of_mut(&mut cores), bytemuck::bytes_of_mut(&mut flags));
        self.for_shared(
            At { mask: 0xffff, ..at },
            &addresses,
            16,
            (access, clock),
            |shared, offset, part| {
                shared.read(offset, &mut data[part.clone()], &mut unwritten[part]);
            },
        )
        .map_err(|finding| Finding { at, ..*finding })?;
        if !any_unwritten(unwritten) {
            return Ok((cores, Spoilt::default()));
        }
        let by_line = if layout.transposed { flags.map(|core| transpose(&core)) } else { flags };
        let lines = (0..8).filter(|&line| by_line.iter().any(|core| core[line] != [0; 8]));
        Ok((cores, Spoilt { lines: lines.fold(0, |lines, line| lines | 1 << line), origin: Some(at.pc) }))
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
    let from = if add { slots } else { [ZERO; 4] };
    multiply_add(left, right, &mut registers.values, from, slots);
    for index in 0..4 {
        let taint = taint_after(left, right, index, registers.tags[from[index] as usize].taint, access.pc);
        registers.tags[slots[index] as usize] = Tag { taint, wgmma: access.time, epoch: 0 };
    }
}
