//! Asynchronous work that a thread commits in groups, and waits for.

use std::collections::VecDeque;

use super::bulk::Region;
use super::cluster::Cluster;
use super::copy::Copied;
use super::finding::{At, Checked};
use super::shadow::{Access, Kind};
use crate::Fault;
use crate::lanes::{Lanes, Mask, lanes, mask_of, vectorized};
use crate::program::Queue;

/// What is left to do when a piece of work completes.
pub enum Effect {
    Copy(Box<Copied>),
    Store(Box<Region>),
}

pub struct Work {
    /// Counted from 1 in its queue. This is its time on the queue's clock.
    pub number: u32,
    at: At,
    /// `None` if it was done early.
    effect: Option<Effect>,
}

#[derive(Default)]
pub struct WorkQueue {
    /// The number of the latest work.
    pub issued: u32,
    /// The lanes of each commit, and `issued` at the time.
    commits: Vec<(Mask, u32)>,
    committers: Mask,
    /// The number up to which each lane has waited.
    awaited: Lanes,
    open: VecDeque<Work>,
}

impl WorkQueue {
    pub fn commit(&mut self, mask: Mask) {
        self.commits.push((mask, self.issued));
        self.committers |= mask;
    }

    /// Notes that each lane of `mask` has waited for all but its latest `pending` groups.
    fn wait(&mut self, mask: Mask, pending: u32) {
        // Mostly all of them took part in every commit.
        if let Some(recent @ [(_, number), ..]) = self.commits.rchunks_exact(pending as usize + 1).next()
            && recent.iter().all(|&(committed, _)| committed & mask == mask)
        {
            return lanes(mask).for_each(|lane| self.awaited[lane] = self.awaited[lane].max(*number));
        }
        let (mut looking, mut passed) = (mask & self.committers, [0; 32]);
        for &(committed, number) in self.commits.iter().rev() {
            for lane in lanes(committed & looking) {
                passed[lane] += 1;
                if passed[lane] > pending {
                    self.awaited[lane] = number.max(self.awaited[lane]);
                    looking &= !(1 << lane);
                }
            }
            if looking == 0 {
                break;
            }
        }
    }

    /// Work that some lane of `mask` issued and has not waited for.
    pub fn unawaited(&self, mask: Mask) -> Option<At> {
        self.open.iter().find(|work| !self.covers(work, mask)).map(|work| work.at)
    }

    fn covers(&self, work: &Work, mask: Mask) -> bool {
        let behind = vectorized(
            #[inline(always)]
            || mask_of(|lane| self.awaited[lane] < work.number),
        );
        work.at.mask & mask & behind == 0
    }
}

impl Cluster<'_> {
    /// Numbers a new piece of work in one of the warp's queues, and returns its access to shared memory.
    pub fn issue(&mut self, at: At, queue: Queue, kind: Kind) -> Access {
        let state = self.warps[at.warp].queue(queue);
        state.issued += 1;
        Access { time: state.issued, agent: self.agents.queue(queue, at.warp), ..self.access(at, kind) }
    }

    /// Queues the work that was last numbered. A random schedule completes half of all work at once.
    pub fn enqueue(&mut self, at: At, queue: Queue, effect: Effect) -> Checked {
        let mut effect = Some(effect);
        if self.draw(2) == Some(0) {
            self.apply(at, effect.take())?;
        }
        let queue = self.warps[at.warp].queue(queue);
        queue.open.push_back(Work { number: queue.issued, at, effect });
        Ok(())
    }

    fn apply(&mut self, at: At, effect: Option<Effect>) -> Checked {
        match effect {
            Some(Effect::Copy(copied)) => {
                copied.land(at, &mut self.blocks[self.warps[at.warp].block].shared);
                self.landed_copies.push(copied);
            }
            Some(Effect::Store(region)) => self.complete_store(at, &region)?,
            None => {}
        }
        Ok(())
    }

    /// Completes work, oldest first, as long as it is `due`.
    pub fn finish_work(
        &mut self,
        warp: usize,
        queue: Queue,
        due: impl Fn(&WorkQueue, &Work) -> bool,
    ) -> Checked {
        loop {
            let queue = self.warps[warp].queue(queue);
            let is_due = queue.open.front().is_some_and(|work| due(queue, work));
            let Some(work) = queue.open.pop_front_if(|_| is_due) else { return Ok(()) };
            self.apply(work.at, work.effect)?;
        }
    }

    pub fn wait_group(&mut self, at: At, queue: Queue, pending: u32) -> Checked {
        if let Queue::Wgmma = queue {
            let number = self.warps[at.warp].wgmma_waits.len();
            if self
                .warpgroup(at.warp)
                .any(|warp| self.warps[warp].wgmma_waits.get(number).is_some_and(|&pc| pc != at.pc))
            {
                return Err(at.fault(
                    Fault::Divergence,
                    "another warp of the warpgroup waited at a different instruction",
                ));
            }
            self.warps[at.warp].wgmma_waits.push(at.pc);
        }
        self.warps[at.warp].queue(queue).wait(at.mask, pending);
        self.finish_work(at.warp, queue, |queue, work| queue.covers(work, Mask::MAX))?;

        let leader = self.warpgroup(at.warp).start;
        let warp = &mut self.warps[at.warp];
        let state = warp.queue(queue);
        let latest = state.awaited.into_iter().max().unwrap_or(0);
        let done = state.open.front().map_or(latest, |oldest| latest.min(oldest.number - 1));
        let mut owner = at.warp;
        if let Queue::Wgmma = queue {
            (owner, warp.registers.wgmma_done) = (leader, done);
        }
        warp.clock.advance(self.agents.queue(queue, owner), done);
        Ok(())
    }
}
