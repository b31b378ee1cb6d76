//! `tcgen05.cp`, `tcgen05.mma` and `tcgen05.commit`, which single threads issue.
//!
//! A warp's copies and MMAs execute in order. The ISA promises that for a copy and the MMA after it. It is silent on
//! a copy that overwrites the scales of the MMA before it, but Triton's and CUTLASS's main loops both do that.

use std::ops::Range;

use super::Work;
use super::descriptors::{self, Instruction};
use super::memory::{LANES, UNWRITTEN};
use super::operands::Line;
use crate::Fault;
use crate::lanes::{lanes, vectorized};
use crate::program::blackwell::{MmaKind, TensorAddress, TensorMma};
use crate::program::{Address, Pair, RANK_SHIFT, SHARED_START, Slot};
use crate::run::bytes::any_unwritten;
use crate::run::clock::Clock;
use crate::run::cluster::{Cluster, InFlight};
use crate::run::finding::{At, Checked};
use crate::run::shadow::{Access, Kind};
use crate::run::wgmma::Layout;

/// An arrival that waits for a thread's copies and MMAs.
pub struct Commit {
    at: At,
    /// What the thread knew, and that all of those have ended.
    clock: Clock,
}

/// A copy or an MMA that is being issued.
struct Issue {
    at: At,
    access: Access,
    /// What its thread knows, and that the pipeline's earlier work comes first.
    clock: Clock,
    /// The ranks of the blocks that it works in.
    blocks: Range<usize>,
}

impl Cluster<'_> {
    fn issue_in_pipeline(&mut self, at: At, paired: bool) -> Checked<Issue> {
        let rank = self.warps[at.warp].block;
        let blocks = if paired { rank & !1..(rank | 1) + 1 } else { rank..rank + 1 };
        if blocks.end > self.blocks.len() {
            return Err(at.fault(Fault::InvalidOperand, "the block has no peer in its cluster"));
        }
        let access = self.issue_work(at, Work::Pipeline, Kind::AsyncRead);
        blocks.clone().try_for_each(|block| self.visit(at, block, access))?;
        let mut clock = self.warps[at.warp].clock.clone();
        clock.advance(access.agent, access.time);
        Ok(Issue { at, access, clock, blocks })
    }

    fn matrix_layout(&self, at: At, descriptor: Pair) -> Checked<Layout> {
        let half = |slot| self.warps[at.warp].registers.uniform(at, slot, "the matrix descriptor");
        descriptors::layout([half(descriptor[0])?, half(descriptor[1])?])
            .map_err(|message| at.fault(Fault::InvalidOperand, message))
    }

    /// Checks a read of `chunks` times 16 bytes from each of a matrix's first `lines`, and returns their offsets.
    fn touch_matrix(
        &mut self,
        issue: &Issue,
        block: usize,
        layout: &Layout,
        [lines, chunks]: [usize; 2],
    ) -> Checked<Vec<usize>> {
        let (at, size) = (issue.at, self.blocks[block].shared.data.len());
        let mut offsets = Vec::with_capacity(lines * chunks);
        for line in 0..lines as u32 {
            for chunk in 0..chunks as u32 {
                let offset = layout.chunk(line, 8 * chunk).wrapping_sub(SHARED_START) as usize;
                if offset + 16 > size {
                    let message =
                        format!("16 bytes at offset {} of {size} bytes of shared memory", offset as i32);
                    return Err(at.fault(Fault::OutOfBounds, message));
                }
                offsets.push(offset);
            }
        }
        if self.grid.options.checks {
            let pieces = offsets.iter().map(|&offset| (offset, 16));
            let recorded = self.blocks[block].shadow.record_pieces(pieces, issue.access, &issue.clock);
            recorded.map_err(|clash| self.race(at, issue.access.kind, &clash))?;
        }
        Ok(offsets)
    }

    /// Checks an access to all lanes of `count` columns from `address` on, and returns the first.
    fn touch_all_lanes(
        &mut self,
        issue: &Issue,
        block: usize,
        (address, count): (TensorAddress, usize),
        kind: Kind,
    ) -> Checked<usize> {
        let (lane, first) = self.tensor_place(issue.at, address)?;
        if lane != 0 {
            return Err(issue
                .at
                .fault(Fault::TensorMemory, format!("it takes all lanes, but starts at lane {lane}")));
        }
        let access = Access { kind, ..issue.access };
        self.touch_columns(issue.at, block, (0..LANES, first..first + count), access, Some(&issue.clock))?;
        Ok(first)
    }

    pub(super) fn copy_to_columns(
        &mut self,
        at: At,
        to: TensorAddress,
        descriptor: Pair,
        paired: bool,
    ) -> Checked {
        let (issue, layout) = (self.issue_in_pipeline(at, paired)?, self.matrix_layout(at, descriptor)?);
        for block in issue.blocks.clone() {
            let offsets = self.touch_matrix(&issue, block, &layout, [32, 1])?;
            let first = self.touch_all_lanes(&issue, block, (to, 4), Kind::Write)?;
            let block = &mut self.blocks[block];
            for (index, column) in block.tensor_memory.columns[first..first + 4].iter_mut().enumerate() {
                for (lane, &offset) in offsets.iter().enumerate() {
                    let (mut cell, mut unwritten) = ([0; 4], [0; 4]);
                    block.shared.read(offset + 4 * index, &mut cell, &mut unwritten);
                    for lane in (lane..LANES).step_by(32) {
                        column.cells[lane] = u32::from_le_bytes(cell);
                        column.unwritten[lane] = u32::from_le_bytes(unwritten);
                    }
                }
            }
        }
        Ok(())
    }

    /// The first `count` lines of a matrix in a block's shared memory, still without scales.
    fn read_matrix(
        &mut self,
        issue: &Issue,
        block: usize,
        layout: &Layout,
        count: usize,
    ) -> Checked<Vec<Line>> {
        let (offsets, shared) =
            (self.touch_matrix(issue, block, layout, [count, 2])?, &self.blocks[block].shared);
        let line = |&[first, second]: &[usize; 2]| {
            let (mut bytes, mut unwritten) = ([0; 32], [0; 32]);
            shared.read(first, &mut bytes[..16], &mut unwritten[..16]);
            shared.read(second, &mut bytes[16..], &mut unwritten[16..]);
            Line { bytes, scales: 0, is_spoilt: any_unwritten(&unwritten) }
        };
        Ok(offsets.as_chunks().0.iter().map(line).collect())
    }

    /// Gives `lines` their scales, which are `bytes` of a cell. Line `i` has lane `i % 32` of column `i / 32`, and every
    /// quarter of the lanes must hold the same.
    fn read_scales(
        &mut self,
        issue: &Issue,
        block: usize,
        (address, bytes): (TensorAddress, Range<usize>),
        lines: &mut [Line],
    ) -> Checked {
        let first = self.touch_all_lanes(issue, block, (address, lines.len().div_ceil(32)), Kind::Read)?;
        let field = |cell: u32| cell >> (8 * bytes.start) & u32::MAX >> (32 - 8 * bytes.len());
        for (index, line) in lines.iter_mut().enumerate() {
            let (column, lane) = (&self.blocks[block].tensor_memory.columns[first + index / 32], index % 32);
            let copies = [lane, lane + 32, lane + 64, lane + 96];
            line.scales = field(column.cells[lane]);
            line.is_spoilt |= copies.iter().any(|&lane| field(column.unwritten[lane]) != 0);
            if !line.is_spoilt && copies.iter().any(|&lane| field(column.cells[lane]) != line.scales) {
                let message =
                    format!("the four quarters of column {} hold different scales", first + index / 32);
                return Err(issue.at.fault(Fault::TensorMemory, message));
            }
        }
        Ok(())
    }

    /// In a pair, each block has half of B's columns in its shared memory, and its own rows of A and of D.
    pub(super) fn tensor_mma(&mut self, at: At, mma: &TensorMma) -> Checked {
        let registers = &self.warps[at.warp].registers;
        let bits = registers.uniform(at, mma.instruction, "the instruction descriptor")?;
        let accumulates = registers.test(at, mma.accumulate)? != 0;
        let instruction = Instruction::decode(bits, mma.kind, mma.paired)
            .map_err(|message| at.fault(Fault::InvalidOperand, message))?;
        let layouts =
            [self.matrix_layout(at, mma.descriptors[0])?, self.matrix_layout(at, mma.descriptors[1])?];
        let issue = self.issue_in_pipeline(at, mma.paired)?;

        let mut b = Vec::with_capacity(instruction.columns);
        for block in issue.blocks.clone() {
            b.extend(self.read_matrix(
                &issue,
                block,
                &layouts[1],
                instruction.columns / issue.blocks.len(),
            )?);
        }
        for block in issue.blocks.clone() {
            let mut operands = [self.read_matrix(&issue, block, &layouts[0], instruction.rows)?, b.clone()];
            if let MmaKind::Scaled { per_row, scales } = mma.kind {
                for (index, lines) in operands.iter_mut().enumerate() {
                    let first = instruction.first_scales[index];
                    self.read_scales(&issue, block, (scales[index], first..first + per_row), lines)?;
                }
            }
            let corner = self.touch_accumulator(&issue, block, mma.d, &instruction)?;
            self.accumulate(block, corner, &instruction, &operands, accumulates);
        }
        Ok(())
    }

    /// Checks the write of D, and returns its first lane and column. With 64 rows it has half of each quarter.
    fn touch_accumulator(
        &mut self,
        issue: &Issue,
        block: usize,
        d: TensorAddress,
        &Instruction { rows, columns, .. }: &Instruction,
    ) -> Checked<(usize, usize)> {
        let (lane @ (0 | 16), first, 64) =
            self.tensor_place(issue.at, d).map(|(lane, first)| (lane, first, rows))?
        else {
            return Ok((0, self.touch_all_lanes(issue, block, (d, columns), Kind::Write)?));
        };
        let access = Access { kind: Kind::Write, ..issue.access };
        for lane in (lane..LANES).step_by(32) {
            self.touch_columns(
                issue.at,
                block,
                (lane..lane + 16, first..first + columns),
                access,
                Some(&issue.clock),
            )?;
        }
        Ok((lane, first))
    }

    /// Adds the product to D, or sets D to it.
    fn accumulate(
        &mut self,
        block: usize,
        (first_lane, first_column): (usize, usize),
        instruction: &Instruction,
        [a, b]: &[Vec<Line>; 2],
        accumulates: bool,
    ) {
        let (operands, in_quarter) = (&mut self.wide_operands, a.len() / 4);
        let columns = &mut self.blocks[block].tensor_memory.columns[first_column..first_column + b.len()];
        let flags = |line: &Line| u32::from(line.is_spoilt) * UNWRITTEN;
        let (spoilt_rows, kept) =
            (Vec::from_iter(a.iter().map(flags)), if accumulates { u32::MAX } else { 0 });
        vectorized(
            #[inline(always)]
            || {
                // A column's lanes are neighbours here, so B is the left operand.
                operands.set(instruction.format, b, a);
                for (across, columns) in columns.as_chunks_mut::<8>().0.iter_mut().enumerate() {
                    for (down, spoilt_rows) in spoilt_rows.as_chunks::<8>().0.iter().enumerate() {
                        let product = operands.product(across, down);
                        let eight = (first_lane + 8 * down / in_quarter * 32 + 8 * down % in_quarter) / 8;
                        for (index, column) in columns.iter_mut().enumerate() {
                            let cells = &mut column.cells.as_chunks_mut::<8>().0[eight];
                            let unwritten = &mut column.unwritten.as_chunks_mut::<8>().0[eight];
                            let spoilt_column = flags(&b[8 * across + index]);
                            for row in 0..8 {
                                cells[row] =
                                    (f32::from_bits(cells[row] & kept) + product[index][row]).to_bits();
                                unwritten[row] = unwritten[row] & kept | spoilt_rows[row] | spoilt_column;
                            }
                        }
                    }
                }
            },
        );
        self.tally.flops += (2 * a.len() * b.len() * instruction.format.depth()) as u64;
    }

    pub(super) fn commit(&mut self, at: At, barrier: Address, multicast: Option<Slot>) -> Checked {
        let (address, warp) = (self.addresses(at, barrier)?[at.first()], &mut self.warps[at.warp]);
        let in_block = |rank: usize| address & !(0xff << RANK_SHIFT) | (rank as u64) << RANK_SHIFT;
        let targets = match multicast {
            Some(mask) => lanes(warp.registers.uniform(at, mask, "the multicast mask")? & 0xffff)
                .map(in_block)
                .collect(),
            None => vec![address],
        };
        let mut clock = warp.clock.clone();
        clock.advance(self.agents.tensor(Work::Pipeline, at.warp), warp.issued.latest[at.first()]);
        warp.clock.tick(self.agents.warp(at.warp));
        for target in targets {
            let index = self.mbarrier_at(at, barrier.space, target)?;
            self.signal_later(at, index)?;
            self.in_flight
                .push_back((index, InFlight::Commit(Box::new(Commit { at, clock: clock.clone() }))));
        }
        Ok(())
    }

    pub fn complete_commit(&mut self, index: usize, Commit { at, clock }: &Commit) -> Checked {
        self.arrive_knowing(*at, index, clock)
    }
}
