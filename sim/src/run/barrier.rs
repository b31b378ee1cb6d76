//! The barriers of a warp, a block and a cluster, and the block's pool of registers.

use super::clock::Clock;
use super::cluster::Cluster;
use super::finding::{At, Checked};
use super::step::Flow;
use super::warp::Wait;
use crate::Fault;
use crate::program::{Barrier, Op, Slot};

/// One of a block's 16 barriers. It counts 32 threads for each warp, however many lanes are live.
#[derive(Default)]
pub struct NamedBarrier {
    arrived: usize,
    /// `None` means every warp that has not exited.
    expected: Option<usize>,
    /// For `bar.red`: the threads whose predicate holds, and those that gave one.
    yes: u32,
    voters: u32,
    clock: Clock,
}

impl NamedBarrier {
    fn needed(&self, live_warps: usize) -> usize {
        self.expected.unwrap_or(32 * live_warps)
    }

    pub fn attendance(&self, live_warps: usize) -> String {
        format!("{} of {} threads have arrived", self.arrived, self.needed(live_warps))
    }
}

#[derive(Default)]
pub struct ClusterBarrier {
    completed: u32,
    gathering: Clock,
    released: Clock,
}

impl Cluster<'_> {
    /// `bar.warp.sync`, which lanes may reach at different instructions.
    pub fn warp_sync(&mut self, at: At, members: Slot) -> Checked<Flow> {
        let wait = Wait::WarpSync(self.named_members(at, members)?);
        let warp = &mut self.warps[at.warp];
        let present =
            warp.paths.iter().filter(|path| path.wait == Some(wait)).fold(at.mask, |m, path| m | path.mask);
        if wait != Wait::WarpSync(present) {
            warp.park(at, wait);
            return Ok(Flow::Placed);
        }
        let waiting: Vec<_> = warp.paths.extract_if(.., |path| path.wait == Some(wait)).collect();
        waiting.into_iter().for_each(|path| warp.resume(path.pc + 1, path.mask));
        Ok(Flow::Next)
    }

    pub fn named_barrier(&mut self, at: At, operands: &Barrier) -> Checked<Flow> {
        let warp = &mut self.warps[at.warp];
        let id = warp.registers.uniform(at, operands.id, "the barrier's number")? as usize;
        let threads = operands.threads.map(|slot| warp.registers.uniform(at, slot, "the thread count"));
        let expected = threads.transpose()?.map(|threads| threads as usize);
        let (rank, block) = (warp.block, &mut self.blocks[warp.block]);
        let invalid = |message: String| Err(at.fault(Fault::InvalidOperand, message));
        let Some(barrier) = block.barriers.get_mut(id) else {
            return invalid(format!("there is no barrier {id}"));
        };
        if let Some(threads) = expected.filter(|&threads| threads == 0 || threads % 32 != 0) {
            return invalid(format!("the thread count {threads} is not a positive multiple of 32"));
        }
        let (ours, theirs) = (expected.unwrap_or(32 * block.live_warps), barrier.needed(block.live_warps));
        if barrier.arrived > 0 && ours != theirs {
            return invalid(format!(
                "it expects {ours} threads at barrier {id}, where others expect {theirs}"
            ));
        }
        if let Some((_, predicate, _)) = operands.reduction {
            barrier.yes += warp.registers.test(at, predicate)?.count_ones();
            barrier.voters += at.mask.count_ones();
        }
        (barrier.arrived, barrier.expected) = (barrier.arrived + 32, expected);
        barrier.clock.join(&warp.clock);
        warp.clock.tick(self.agents.warp(at.warp));
        if operands.wait {
            warp.park(at, Wait::Barrier(id));
        }
        self.open_if_full(rank, id);
        Ok(if operands.wait { Flow::Placed } else { Flow::Next })
    }

    fn open_if_full(&mut self, rank: usize, id: usize) {
        let (warps, block) = (self.warps_of(rank), &mut self.blocks[rank]);
        if block.barriers[id].arrived < block.barriers[id].needed(block.live_warps) {
            return;
        }
        let barrier = std::mem::take(&mut block.barriers[id]);
        for warp in &mut self.warps[warps] {
            let Some(path) = warp.release(Wait::Barrier(id)) else { continue };
            warp.clock.join(&barrier.clock);
            if let Op::Barrier(Barrier { reduction: Some((poll, _, result)), .. }) =
                self.grid.program.instructions[path.pc as usize].op
            {
                warp.registers.write(result, path.mask, &[poll.outcome(barrier.yes, barrier.voters, 0); 32]);
            }
        }
    }

    /// Barriers for a whole block or cluster stop waiting for a warp that has exited.
    pub fn excuse_from_barriers(&mut self, warp: usize, rank: usize) {
        for id in 0..16 {
            if self.blocks[rank].barriers[id].arrived > 0 {
                self.open_if_full(rank, id);
            }
        }
        self.release(warp);
        self.barrier.gathering.join(&self.warps[warp].clock);
        self.open_cluster_barrier_if_full();
    }

    pub fn cluster_arrive(&mut self, at: At) -> Checked {
        self.release(at.warp);
        let warp = &mut self.warps[at.warp];
        if warp.cluster_arrivals > self.barrier.completed {
            return Err(
                at.fault(Fault::InvalidOperand, "it arrives again before the cluster's barrier has opened")
            );
        }
        warp.cluster_arrivals += 1;
        self.barrier.gathering.join(&warp.clock);
        warp.clock.tick(self.agents.warp(at.warp));
        self.open_cluster_barrier_if_full();
        Ok(())
    }

    fn open_cluster_barrier_if_full(&mut self) {
        let barrier = &mut self.barrier;
        if self.warps.iter().all(|warp| warp.live == 0 || warp.cluster_arrivals > barrier.completed) {
            barrier.completed += 1;
            barrier.released.join(&barrier.gathering);
            self.warps.iter_mut().for_each(|warp| warp.wake(|wait| wait == Wait::ClusterBarrier));
        }
    }

    pub fn cluster_wait(&mut self, at: At) -> Flow {
        let warp = &mut self.warps[at.warp];
        if warp.cluster_waits >= self.barrier.completed {
            warp.park(at, Wait::ClusterBarrier);
            return Flow::Placed;
        }
        warp.cluster_waits += 1;
        warp.clock.join(&self.barrier.released);
        Flow::Next
    }

    /// `setmaxnreg`: a warp can only take registers that others of its block have given up.
    pub fn set_registers(&mut self, at: At, count: u32) -> Flow {
        let warp = &mut self.warps[at.warp];
        let (rank, block) = (warp.block, &mut self.blocks[warp.block]);
        let Some(spare) = (block.spare_registers + warp.register_count).checked_sub(count) else {
            warp.park(at, Wait::Registers);
            return Flow::Placed;
        };
        (block.spare_registers, warp.register_count) = (spare, count);
        for warp in self.warps_of(rank) {
            self.warps[warp].wake(|wait| wait == Wait::Registers);
        }
        Flow::Next
    }
}
