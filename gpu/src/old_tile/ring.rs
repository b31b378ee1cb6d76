//! A ring of shared-memory stages between a producer that loads by TMA and its consumer warps.
//!
//! Each stage has a *full* barrier, which the producer's copies complete, and an *empty* barrier, at
//! which each consumer warp arrives when it has read the stage. Every party keeps its own [`Ring`] and
//! visits the same stages in the same order.

use crate::ptx::warp::lane_id;
use crate::ptx::{mbarrier, thread};

/// One party's place in a ring.
#[derive(Clone, Copy)]
pub struct Ring {
    barriers: u32,
    stages: u32,
    paired: bool,
    index: u32,
    phase: u32,
}

/// A stage that its holder may fill, or read.
#[derive(Clone, Copy)]
pub struct Stage {
    pub index: u32,
    /// The barrier that copies into this stage must count on.
    pub full: u32,
}

/// Marks the consumers' branch, so that the producer's code follows the entry point. It is then fetched
/// with it, and the first loads do not wait for instructions from memory.
#[inline(always)]
pub fn producer_first() {
    core::hint::cold_path();
}

/// Waits for the phase of this parity.
///
/// # Safety
/// The barrier is initialised.
#[inline(always)]
unsafe fn wait(barrier: u32, parity: u32) {
    while !mbarrier::try_wait_parity(barrier, parity) {}
}

impl Ring {
    /// A ring with its barriers at `barriers`. If `paired`, both blocks of a cluster fill each stage, so
    /// it is empty only when the consumers of both have read it.
    #[inline(always)]
    pub fn new(barriers: u32, stages: u32, paired: bool) -> Self {
        Self { barriers, stages, paired, index: 0, phase: 0 }
    }

    /// Sets up the barriers for `consumer_warps` in each block.
    ///
    /// # Safety
    /// One thread calls it, before [`Self::publish`]. `abi::ring_bytes` at `barriers` are the ring's alone.
    #[inline(always)]
    pub unsafe fn init(&self, consumer_warps: u32) {
        for index in 0..self.stages {
            mbarrier::init(self.barriers + 16 * index, 1);
            mbarrier::init(self.barriers + 16 * index + 8, consumer_warps << self.paired as u32);
        }
    }

    /// Makes all that was initialised visible to the block, and to its pair.
    ///
    /// # Safety
    /// Collective over the block, and over the cluster if paired.
    #[inline(always)]
    pub unsafe fn publish(&self) {
        mbarrier::fence_init();
        if self.paired {
            thread::cluster_arrive_relaxed();
        }
        thread::sync_threads();
        if self.paired {
            thread::cluster_wait();
        }
    }

    /// The stage that comes next.
    #[inline(always)]
    pub fn current(&self) -> Stage {
        Stage { index: self.index, full: self.barriers + 16 * self.index }
    }

    /// The current stage; moves on to the next without a wait.
    #[inline(always)]
    pub fn pass(&mut self) -> Stage {
        let stage = self.current();
        let wraps = self.index + 1 == self.stages;
        self.index = if wraps { 0 } else { self.index + 1 };
        self.phase ^= wraps as u32;
        stage
    }

    /// Moves on by `count` stages, which are another consumer's.
    #[inline(always)]
    pub fn pass_over(&mut self, count: u32) {
        let index = self.index + count;
        (self.index, self.phase) = (index % self.stages, self.phase ^ (index / self.stages % 2));
    }

    /// Producer: waits until the next stage is empty. On the first lap each is.
    ///
    /// # Safety
    /// The ring is published. One thread must then call [`Stage::expect`] or [`Stage::fill`], and no
    /// thread may still be waiting here by then.
    #[inline(always)]
    pub unsafe fn acquire(&mut self) -> Stage {
        self.await_empty();
        self.pass()
    }

    /// Producer: waits until [`Self::acquire`] would not.
    ///
    /// # Safety
    /// The ring is published.
    #[inline(always)]
    pub unsafe fn await_empty(&self) {
        wait(self.barriers + 16 * self.index + 8, self.phase ^ 1);
    }

    /// Producer: in a pair, waits until every stage is read, since the other block's consumers arrive at
    /// barriers in this one, which must outlive that.
    ///
    /// # Safety
    /// The ring is published, and is not used afterwards.
    #[inline(always)]
    pub unsafe fn drain(&mut self) {
        for _ in 0..if self.paired { self.stages } else { 0 } {
            self.acquire();
        }
    }

    /// Consumer: waits until the next stage is full.
    ///
    /// # Safety
    /// The ring is published, and the producer fills that stage.
    #[inline(always)]
    pub unsafe fn next_full(&mut self) -> Stage {
        wait(self.barriers + 16 * self.index, self.phase);
        self.pass()
    }

    /// Consumer: gives a stage back.
    ///
    /// # Safety
    /// Each consumer warp calls it once for each [`Self::next_full`], when all its lanes have passed that
    /// and their reads of the stage have ended.
    #[inline(always)]
    pub unsafe fn release(&self, stage: Stage) {
        self.release_if(stage, true);
    }

    /// [`Self::release`] if `done`, without a branch.
    ///
    /// # Safety
    /// As [`Self::release`].
    #[inline(always)]
    pub unsafe fn release_if(&self, stage: Stage, done: bool) {
        mbarrier::arrive_in_block(
            stage.full + 8,
            lane_id() & self.paired as u32,
            done & self.paired & (lane_id() < 2),
        );
        mbarrier::arrive(stage.full + 8, done & !self.paired & (lane_id() == 0));
    }
}

impl Stage {
    /// The stage is full once `bytes` have been copied into it.
    ///
    /// # Safety
    /// One thread calls it, once for each [`Ring::acquire`].
    #[inline(always)]
    pub unsafe fn expect(self, bytes: u32) {
        mbarrier::arrive_expect_tx(self.full, bytes);
    }

    /// The stage is full now.
    ///
    /// # Safety
    /// In place of [`Self::expect`], after the writes to the stage. The first stage's may also follow,
    /// if [`Ring::publish`] follows them.
    #[inline(always)]
    pub unsafe fn fill(self) {
        mbarrier::arrive(self.full, true);
    }
}
