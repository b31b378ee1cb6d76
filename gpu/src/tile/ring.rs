//! A ring of shared-memory stages between a producer that loads by TMA and its consumer warps. Hopper only.
//!
//! Each stage has two mbarriers. The producer's copies complete the *full* one, and each consumer warp arrives at the
//! *empty* one when it has read the stage. Every party keeps its own position, and visits the stages in order.

use core::ops::Deref;

use super::{Array, Cta, InShared, SharedMemory, Team, Warp};
use crate::abi::ring_bytes;
use crate::ptx::warp::lane_id;
use crate::ptx::{mbarrier, thread};

/// The stage of a ring that is wanted only for its barriers.
pub type BarriersOnly = super::Vectors<0>;

/// The stages and their barriers.
#[derive(Clone, Copy)]
pub struct Ring<S> {
    stages: Array<S>,
    barriers: u32,
    multicast: bool,
}

/// A stage that its holder may fill, or read. It dereferences to the stage's tiles.
#[derive(Clone, Copy)]
pub struct StageRef<S> {
    tiles: S,
    pub index: u32,
    /// The mbarrier that copies into this stage must count on.
    pub full: u32,
}

/// One party's place in a ring.
#[derive(Clone, Copy)]
struct Position<S> {
    ring: Ring<S>,
    index: u32,
    phase: u32,
}

/// The end of a ring that fills stages.
#[derive(Clone, Copy)]
pub struct Producer<S>(Position<S>);

/// One warp's end of a ring, which reads them.
#[derive(Clone, Copy)]
pub struct Consumer<S>(Position<S>);

impl<S: InShared> Ring<S> {
    /// A ring over `stages`, with its barriers next in `memory`.
    #[inline(always)]
    pub fn new(stages: Array<S>, memory: &mut SharedMemory) -> Self {
        Self { stages, barriers: memory.bytes(ring_bytes(stages.count()), 16), multicast: false }
    }

    /// With `multicast`, both CTAs of a cluster fill each stage, so it is empty only when both have read it.
    #[inline(always)]
    pub fn with_multicast(self, multicast: bool) -> Self {
        Self { multicast, ..self }
    }

    #[inline(always)]
    pub fn stages(self) -> Array<S> {
        self.stages
    }

    /// Sets up the barriers for `consumer_warps` in each CTA.
    ///
    /// # Safety
    /// One thread calls it, before [`Self::publish`].
    #[inline(always)]
    pub unsafe fn init(self, consumer_warps: u32) {
        // SAFETY: the caller's promise.
        unsafe { self.init_for_producers(1, consumer_warps) }
    }

    /// [`Self::init`] for stages that several producers fill together, each a share of its own. A stage is empty after
    /// `releases` arrivals from each CTA: one from each consumer warp, or one from each of their lanes.
    ///
    /// # Safety
    /// As [`Self::init`].
    #[inline(always)]
    pub unsafe fn init_for_producers(self, producers: u32, releases: u32) {
        for index in 0..self.stages.count() {
            // SAFETY: the barriers are this ring's alone, and nobody uses them yet.
            unsafe {
                mbarrier::init(self.full(index), producers);
                mbarrier::init(self.full(index) + EMPTY, releases << self.multicast as u32);
            }
        }
    }

    /// Makes every ring that was initialised visible to the CTA, and with multicast to the cluster.
    ///
    /// # Safety
    /// With multicast, collective over the cluster.
    #[inline(always)]
    pub unsafe fn publish(self, cta: Cta) {
        mbarrier::fence_init();
        if self.multicast {
            // SAFETY: every thread of the cluster arrives here, and waits below.
            unsafe { thread::cluster_arrive_relaxed() };
        }
        cta.sync();
        if self.multicast {
            // SAFETY: as above.
            unsafe { thread::cluster_wait() };
        }
    }

    /// # Safety
    /// The ring is published before the first wait, and each stage has as many producers as it was set up for. Each
    /// fills every stage that it acquires, with one [`StageRef::expect`] or [`StageRef::mark_full`], and none of its
    /// lanes is still waiting for the stage by then.
    #[inline(always)]
    pub unsafe fn producer(self) -> Producer<S> {
        Producer(Position { ring: self, index: 0, phase: 0 })
    }

    /// # Safety
    /// The ring is published, and the producer fills every stage that is waited for. The warp releases each such stage
    /// once, when all its lanes have passed the wait and all reads have ended, those of MMAs in flight included. A
    /// stage that is never filled again needs no release. The producer may also hold one of these, to watch stages arrive:
    /// it reads and releases nothing, and waits for each stage before it fills that stage again.
    #[inline(always)]
    pub unsafe fn consumer(self, _: Warp) -> Consumer<S> {
        Consumer(Position { ring: self, index: 0, phase: 0 })
    }

    #[inline(always)]
    fn full(self, index: u32) -> u32 {
        self.barriers + ring_bytes(1) * index
    }
}

/// How far a stage's empty barrier lies after its full one.
const EMPTY: u32 = 8;

impl<S: InShared> Position<S> {
    #[inline(always)]
    fn stage(&self) -> StageRef<S> {
        // SAFETY: the index stays below the count, and each end's contract says when it may touch the tiles.
        let tiles = unsafe { self.ring.stages.get(self.index) };
        StageRef { tiles, index: self.index, full: self.ring.full(self.index) }
    }

    /// The current stage; moves on to the next.
    #[inline(always)]
    fn advance(&mut self) -> StageRef<S> {
        let stage = self.stage();
        let wraps = self.index + 1 == self.ring.stages.count();
        self.index = if wraps { 0 } else { self.index + 1 };
        self.phase ^= wraps as u32;
        stage
    }

    /// Waits for one of the current stage's barriers to complete the phase of this parity.
    #[inline(always)]
    fn wait(&self, barrier: u32, parity: u32) {
        // SAFETY: the ring is published.
        while !unsafe { mbarrier::try_wait_parity(self.ring.full(self.index) + barrier, parity) } {}
    }
}

impl<S: InShared> Producer<S> {
    /// Waits until the next stage is empty. On the first lap each is.
    #[inline(always)]
    pub fn acquire(&mut self) -> StageRef<S> {
        self.wait_until_empty();
        self.0.advance()
    }

    /// Waits until [`Self::acquire`] would not.
    #[inline(always)]
    pub fn wait_until_empty(&self) {
        self.0.wait(EMPTY, self.0.phase ^ 1);
    }

    /// The next stage, without a wait.
    ///
    /// # Safety
    /// It is empty, as every stage is on the first lap.
    #[inline(always)]
    pub unsafe fn acquire_unchecked(&mut self) -> StageRef<S> {
        self.0.advance()
    }

    /// With multicast, waits until every stage has been read. The other CTA's consumers arrive at barriers in this
    /// one, so it must not exit before they have.
    #[inline(always)]
    pub fn drain(mut self) {
        for _ in 0..if self.0.ring.multicast { self.0.ring.stages.count() } else { 0 } {
            self.acquire();
        }
    }
}

impl<S: InShared> Consumer<S> {
    /// Waits until the next stage is full.
    #[inline(always)]
    pub fn wait(&mut self) -> StageRef<S> {
        self.0.wait(0, self.0.phase);
        self.0.advance()
    }

    /// The stage that [`Self::wait`] will give, without a wait.
    ///
    /// # Safety
    /// Its tiles are not read until then.
    #[inline(always)]
    pub unsafe fn peek(&self) -> StageRef<S> {
        self.0.stage()
    }

    /// Moves on by `count` stages, which are another consumer's.
    #[inline(always)]
    pub fn skip(&mut self, count: u32) {
        let (position, stages) = (self.0, self.0.ring.stages.count());
        let index = position.index + count;
        self.0 = Position { index: index % stages, phase: position.phase ^ (index / stages % 2), ..position };
    }

    /// Gives a stage back to the producer.
    #[inline(always)]
    pub fn release(&self, stage: StageRef<S>) {
        self.release_if(stage, true);
    }

    /// [`Self::release`] in a ring that has no multicast, and that was set up for 32 arrivals from each consumer warp. Each
    /// lane arrives for its own reads, so the warp needs no barrier first.
    ///
    /// # Safety
    /// The ring is such a one, and all its consumers release in this way.
    #[inline(always)]
    pub unsafe fn release_by_every_lane(&self, stage: StageRef<S>) {
        // SAFETY: each phase awaits one arrival from this lane.
        unsafe { mbarrier::arrive(stage.full + EMPTY, true) }
    }

    /// [`Self::release`] if `done`. After a branch instead, ptxas would no longer know the warp to be converged.
    #[inline(always)]
    pub fn release_if(&self, stage: StageRef<S>, done: bool) {
        let (empty, multicast) = (stage.full + EMPTY, self.0.ring.multicast);
        // SAFETY: each phase awaits one arrival from this warp, in each CTA that fills the stage. With multicast, that
        // CTA's producer drains the ring before it exits.
        unsafe {
            mbarrier::arrive_in_block(
                empty,
                lane_id() & multicast as u32,
                done & multicast & (lane_id() < 2),
            );
            mbarrier::arrive(empty, done & !multicast & (lane_id() == 0));
        }
    }
}

impl<S> StageRef<S> {
    /// The stage will be full once `bytes` have been copied into it.
    ///
    /// # Safety
    /// One thread of the producer calls it, once for each time that the stage is acquired.
    #[inline(always)]
    pub unsafe fn expect(&self, bytes: u32) {
        // SAFETY: the full barrier awaits this one arrival.
        unsafe { mbarrier::arrive_expect_tx(self.full, bytes) }
    }

    /// The stage is full now.
    ///
    /// # Safety
    /// In place of [`Self::expect`], after the writes to the stage. Those to the first stage may also follow it, if
    /// [`Ring::publish`] follows them.
    #[inline(always)]
    pub unsafe fn mark_full(&self) {
        // SAFETY: the full barrier awaits this one arrival.
        unsafe { mbarrier::arrive(self.full, true) }
    }
}

impl<S> Deref for StageRef<S> {
    type Target = S;

    #[inline(always)]
    fn deref(&self) -> &S {
        &self.tiles
    }
}
