//! A ring of shared-memory stages that the same threads both fill, by `cp.async`, and read.
//!
//! The copies into a stage are one commit group. Groups complete in order, so a stage is full when all but the
//! latest few groups have completed, and the team has then met at a barrier.

use super::{Array, InShared, Team};
use crate::ptx::cp_async;

/// The stages, and the team's place among them.
pub struct CopyRing<S, T> {
    stages: Array<S>,
    team: T,
    /// The byte offsets of the next stages to read and to fill.
    reading: u32,
    filling: u32,
}

impl<S: InShared, T: Team> CopyRing<S, T> {
    /// # Safety
    /// The stages are `team`'s alone, and all its threads make every call together. A stage is read only after a wait
    /// has covered its copies, and filled again only after a barrier of the team has followed those reads.
    #[inline(always)]
    pub unsafe fn new(stages: Array<S>, team: T) -> Self {
        Self { stages, team, reading: 0, filling: 0 }
    }

    /// Has `copy` start the copies into the next free stage, and commits them as a group. It may start none.
    #[inline(always)]
    pub fn fill(&mut self, copy: impl FnOnce(S)) {
        copy(self.next_free());
        cp_async::commit_group();
    }

    /// The next free stage, for copies that join the group of a later [`Self::fill`].
    #[inline(always)]
    pub fn next_free(&mut self) -> S {
        let stage = self.stage(self.filling);
        self.filling = self.after(self.filling);
        stage
    }

    /// Waits for the oldest stage, while the latest `PENDING` groups may still be loading. Its barrier also frees the
    /// stages that were read before it.
    #[inline(always)]
    pub fn wait<const PENDING: usize>(&mut self) -> S {
        cp_async::wait_group::<PENDING>();
        self.team.sync();
        self.next_full()
    }

    /// The oldest stage, whose copies another ring's wait has covered.
    #[inline(always)]
    pub fn next_full(&mut self) -> S {
        let stage = self.stage(self.reading);
        self.reading = self.after(self.reading);
        stage
    }

    /// Waits for all of this thread's copies. A CTA must not exit, or reuse a stage, while one is under way.
    #[inline(always)]
    pub fn drain(self) {
        cp_async::wait_group::<0>();
    }

    #[inline(always)]
    fn stage(&self, offset: u32) -> S {
        // SAFETY: the offset is a stage's, and the contract of `new` says when it may be read.
        unsafe { S::at(self.stages.address() + offset) }
    }

    #[inline(always)]
    fn after(&self, offset: u32) -> u32 {
        if offset == (self.stages.count() - 1) * S::BYTES { 0 } else { offset + S::BYTES }
    }
}
