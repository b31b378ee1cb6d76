//! Vector clocks: what each warp knows to have happened.
//!
//! Time passes separately for each agent. A warp is one, and so is each of its queues of asynchronous work, as
//! that work is over only when something has waited for it. An mbarrier is the agent of the bulk loads that
//! signal it, and its time is its phase.

use super::MAX_CLUSTER;
use super::blackwell::Work;
use crate::lanes::vectorized;
use crate::program::Queue;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Agent(u32);

/// Numbers the agents of a cluster with this many warps.
#[derive(Clone, Copy)]
pub struct Agents {
    pub warps: usize,
    /// Without it, clocks are shorter and so quicker to join.
    pub has_tensor_memory: bool,
}

impl Agents {
    fn nth(self, group: usize, index: usize) -> Agent {
        Agent((group * self.warps + index) as u32)
    }

    pub fn warp(self, warp: usize) -> Agent {
        self.nth(0, warp)
    }

    /// The `wgmma` queue is the whole warpgroup's, and is numbered by its first warp.
    pub fn queue(self, queue: Queue, warp: usize) -> Agent {
        match queue {
            Queue::Copy => self.nth(1, warp),
            Queue::Bulk => self.nth(4, warp),
            Queue::Wgmma => self.nth(5, warp),
        }
    }

    pub fn tensor(self, work: Work, warp: usize) -> Agent {
        self.nth(6 + work as usize, warp)
    }

    /// One of the agents that belong to no warp.
    fn after_warps(self, index: usize) -> Agent {
        self.nth(if self.has_tensor_memory { 9 } else { 6 }, index)
    }

    pub fn mbarrier(self, index: usize) -> Agent {
        self.after_warps(2 + MAX_CLUSTER + index)
    }

    /// Its time is 1 once the launch ahead of this one has ended.
    pub fn launch_ahead(self) -> Agent {
        self.after_warps(0)
    }

    /// Its time is the number of a signal that stands for those which have been read from global memory.
    pub fn signals(self) -> Agent {
        self.after_warps(1)
    }

    /// Its time is the epoch of the block with this rank, which dates its accesses to global memory.
    pub fn block(self, rank: usize) -> Agent {
        self.after_warps(2 + rank)
    }

    /// Warps and their `cp.async` queues write through the generic proxy. Each has a twin whose time says how
    /// many of those writes a `fence.proxy.async` has passed on to the async proxy.
    pub fn fenced(self, agent: Agent) -> Option<Agent> {
        ((agent.0 as usize) < 2 * self.warps).then(|| self.nth(2, agent.0 as usize))
    }
}

#[derive(Clone, Default)]
pub struct Clock(Vec<u32>);

impl Clock {
    #[inline]
    pub fn get(&self, agent: Agent) -> u32 {
        self.0.get(agent.0 as usize).copied().unwrap_or(0)
    }

    fn grow(&mut self, len: usize) {
        self.0.resize(len.max(self.0.len()), 0);
    }

    /// Learns that `agent` has reached `time`.
    pub fn advance(&mut self, agent: Agent, time: u32) {
        self.grow(agent.0 as usize + 1);
        self.0[agent.0 as usize] = time.max(self.get(agent));
    }

    pub fn tick(&mut self, agent: Agent) {
        self.advance(agent, self.get(agent) + 1);
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Learns all that `other` knows.
    pub fn join(&mut self, other: &Self) {
        self.grow(other.0.len());
        vectorized(
            #[inline(always)]
            || self.0.iter_mut().zip(&other.0).for_each(|(ours, &theirs)| *ours = theirs.max(*ours)),
        );
    }

    /// Keeps only what `other` knows too.
    pub fn meet(&mut self, other: &Self) {
        self.0.truncate(other.0.len());
        self.0.iter_mut().zip(&other.0).for_each(|(ours, &theirs)| *ours = theirs.min(*ours));
    }

    /// `fence.proxy.async`: every generic write that is known of becomes visible to the async proxy.
    pub fn fence(&mut self, agents: Agents) {
        self.grow(4 * agents.warps);
        self.0.copy_within(..2 * agents.warps, 2 * agents.warps);
    }
}
