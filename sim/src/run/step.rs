//! Executes a warp's instructions, and follows its lanes as they branch apart and meet again.

use super::cluster::Cluster;
use super::finding::{At, Checked};
use super::warp::Wait;
use crate::Fault;
use crate::lanes::{Mask, lanes};
use crate::program::{Instruction, Mbarrier, Members, Op, Pc, Queue, Slot};
use crate::races::Mode;

/// Where the lanes that executed an instruction go.
pub enum Flow {
    Next,
    Jump(Pc),
    /// They have exited, or been put among the warp's paths.
    Placed,
}

/// Whether another warp could notice the instruction.
fn has_effect(op: &Op) -> bool {
    match op {
        Op::Mbarrier(_, action) => !matches!(action, Mbarrier::Test { .. }),
        Op::Tcgen05(_) => true,
        _ => {
            matches!(op, Op::Store(_) | Op::AsyncStore(_) | Op::Atomic(_) | Op::Barrier(_) | Op::BulkCopy(_))
        }
    }
}

impl Cluster<'_> {
    /// Runs a warp for at most `slice` instructions, or until all its lanes wait.
    pub fn run_warp(&mut self, warp: usize, slice: u32) -> Checked {
        let (program, mut left) = (self.grid.program, slice);
        while left > 0
            && let Some(path) = self.warps[warp].take_ready()
        {
            let mut at = At { warp, pc: path.pc, mask: path.mask };
            loop {
                left -= 1;
                match self.step(at, &program.instructions[at.pc as usize])? {
                    Flow::Next => at.pc += 1,
                    Flow::Jump(target) => at.pc = target,
                    Flow::Placed => break,
                }
                if left == 0 || !self.warps[warp].paths.is_empty() {
                    self.warps[warp].resume(at.pc, at.mask);
                    break;
                }
            }
        }
        self.tally.instructions += u64::from(slice - left);
        Ok(())
    }

    #[inline(always)]
    fn step(&mut self, at: At, instruction: &Instruction) -> Checked<Flow> {
        let registers = &mut self.warps[at.warp].registers;
        let mask = instruction.guard.map_or(Ok(at.mask), |guard| registers.test(at, guard))?;
        let active = At { mask, ..at };
        match &instruction.op {
            _ if mask == 0 => {}
            Op::Compute(compute) => registers.compute(active, compute)?,
            Op::Move { to, from } => registers.copy(mask, *to, *from),
            Op::Branch(target) if mask == at.mask => return Ok(Flow::Jump(*target)),
            _ => match self.gather_and_execute(active, instruction)? {
                Flow::Next => {}
                flow if mask == at.mask => return Ok(flow),
                flow => {
                    if let Flow::Jump(target) = flow {
                        self.warps[at.warp].resume(target, mask);
                    }
                    self.warps[at.warp].resume(at.pc + 1, at.mask & !mask);
                    return Ok(Flow::Placed);
                }
            },
        }
        Ok(Flow::Next)
    }

    fn gather_and_execute(&mut self, at: At, instruction: &Instruction) -> Checked<Flow> {
        let members = match instruction.members {
            Members::Any => 0,
            Members::Live => self.warps[at.warp].live,
            Members::Whole => Mask::MAX,
            Members::Named(slot) => self.named_members(at, slot)?,
        };
        if members & !at.mask != 0 {
            self.warps[at.warp].park(at, Wait::Lanes(members));
            return Ok(Flow::Placed);
        }
        self.execute(at, instruction)
    }

    /// The live lanes that the member masks of `at` name.
    pub fn named_members(&self, at: At, slot: Slot) -> Checked<Mask> {
        let warp = &self.warps[at.warp];
        let masks = warp.registers.control(at, slot, "the member mask")?;
        if masks.iter().fold(Mask::MAX, |all, mask| all & mask) == Mask::MAX {
            return Ok(warp.live);
        }
        if let Some(lane) = lanes(at.mask).find(|&lane| masks[lane] >> lane & 1 == 0) {
            let message = format!("the member mask {:#010x} leaves out this thread", masks[lane]);
            return Err(at.lane(lane).fault(Fault::Divergence, message));
        }
        Ok(lanes(at.mask).fold(0, |all, lane| all | masks[lane]) & warp.live)
    }

    fn execute(&mut self, at: At, instruction: &Instruction) -> Checked<Flow> {
        let warp = &mut self.warps[at.warp];
        // A warp that does something between two failed tests is polling, and must not be put to sleep.
        if !warp.failed_tests.is_empty() && has_effect(&instruction.op) {
            warp.retry_tests();
        }
        match &instruction.op {
            Op::Compute(_) | Op::Move { .. } | Op::Nothing => {}
            Op::Branch(target) => return Ok(Flow::Jump(*target)),
            Op::BranchIndexed { index, targets } => return self.branch_indexed(at, *index, targets),
            Op::Exit => return self.exit(at),
            Op::Trap(message) => return Err(at.fault(Fault::Trap, message)),
            Op::Print(places) => {
                self.print(at, *places)?;
                self.log_access(at, Mode::READ, 0);
            }
            Op::Load(transfer) => self.load(at, transfer)?,
            Op::Store(transfer) => self.store(at, transfer)?,
            Op::AsyncStore(store) => self.store_async(at, &store.0, store.1)?,
            Op::Atomic(atomic) => self.atomic(at, atomic)?,
            Op::Exchange(exchange) => warp.registers.exchange(at, exchange, instruction.members)?,
            Op::WarpSync(members) => return self.warp_sync(at, *members),
            Op::Barrier(barrier) => return self.named_barrier(at, barrier),
            Op::ClusterArrive => self.cluster_arrive(at)?,
            Op::ClusterWait => return Ok(self.cluster_wait(at)),
            Op::SetRegisters(count) => return Ok(self.set_registers(at, *count)),
            Op::AwaitLaunchAhead => warp.clock.advance(self.agents.launch_ahead(), 1),
            Op::TriggerDependents => {
                let rank = warp.block;
                self.blocks[rank].triggered_early |= !self.has_waited(at.warp);
            }
            Op::Fence => self.release(at.warp),
            Op::ProxyFence => {
                warp.clock.fence(self.agents);
                warp.clock.tick(self.agents.warp(at.warp));
            }
            Op::Mbarrier(address, action) => return self.mbarrier(at, *address, action),
            Op::AsyncCopy(copy) => self.async_copy(at, copy)?,
            Op::BulkPrefetch(address, bytes) => self.bulk_prefetch(at, *address, *bytes)?,
            Op::BulkCopy(copy) => self.bulk_copy(at, copy)?,
            Op::Commit(queue) => warp.queue(*queue).commit(at.mask),
            Op::WaitGroup(queue, pending) => self.wait_group(at, *queue, *pending)?,
            Op::WaitAllCopies => {
                warp.queue(Queue::Copy).commit(at.mask);
                self.wait_group(at, Queue::Copy, 0)?;
            }
            Op::LoadMatrices(matrices) => self.load_matrices(at, matrices)?,
            Op::StoreMatrices(matrices) => self.store_matrices(at, matrices)?,
            Op::Mma(mma) => self.mma(at, mma)?,
            Op::WgmmaFence => warp.registers.epoch += 1,
            Op::Wgmma(wgmma) => return self.wgmma(at, wgmma),
            Op::ScaledMma(mma) => self.scaled_mma(at, mma)?,
            Op::Tcgen05(instruction) => self.tcgen05(at, instruction)?,
        }
        Ok(Flow::Next)
    }

    fn branch_indexed(&mut self, at: At, index: Slot, targets: &[Pc]) -> Checked<Flow> {
        let warp = &mut self.warps[at.warp];
        let indices = *warp.registers.control(at, index, "the index")?;
        for lane in lanes(at.mask) {
            let beyond =
                || at.lane(lane).fault(Fault::InvalidOperand, "the index is beyond the branch table");
            warp.resume(*targets.get(indices[lane] as usize).ok_or_else(beyond)?, 1 << lane);
        }
        Ok(Flow::Placed)
    }

    fn exit(&mut self, at: At) -> Checked<Flow> {
        let warp = &mut self.warps[at.warp];
        if let Some(store) = warp.queue(Queue::Bulk).unawaited(at.mask) {
            let message = "the thread exits without waiting for a bulk store to read its shared memory";
            return Err(At { pc: at.pc, ..store }
                .fault(Fault::EarlyExit, message)
                .with("issued by", store.pc));
        }
        warp.live &= !at.mask;
        warp.wake(|wait| matches!(wait, Wait::Lanes(_) | Wait::WarpSync(_)));
        if warp.live != 0 {
            return Ok(Flow::Placed);
        }
        let (rank, block) = (warp.block, &mut self.blocks[warp.block]);
        block.exit_clock.join(&warp.clock);
        block.live_warps -= 1;
        if block.live_warps == 0 {
            block.tensor_memory.expect_freed(at)?;
        }
        if block.live_warps == 0
            && let Some(&visit) = block.visits.iter().find(|v| v.time > block.exit_clock.get(v.agent))
        {
            let message = "the block exits with nothing to show that an access to its shared memory is over";
            let role = format!("issued by {} in", self.describe(visit.warp.into()));
            return Err(at.fault(Fault::EarlyExit, message).with(role, visit.pc));
        }
        if block.live_warps == 0 {
            self.log_exit(rank);
        }
        self.excuse_from_barriers(at.warp, rank);
        Ok(Flow::Placed)
    }
}
