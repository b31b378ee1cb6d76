//! Barriers among a CTA's threads: for all of them, for some by name, and the ping-pong schedule.

use super::Warpgroup;
use super::compiler::zero_after;
use crate::ptx::thread;

/// Threads that share some memory.
pub trait Team: Copy {
    /// Waits for all of them. What each wrote before is then visible to the others.
    fn sync(self);
}

/// A team of one, which has nobody to wait for.
#[derive(Clone, Copy)]
pub struct ThisThread;

impl Team for ThisThread {
    #[inline(always)]
    fn sync(self) {}
}

/// The running CTA.
#[derive(Clone, Copy)]
pub struct Cta(());

impl Cta {
    /// # Safety
    /// Every thread of the CTA makes each call that takes the result, or a copy of it, together.
    #[inline(always)]
    pub unsafe fn current() -> Self {
        Self(())
    }
}

impl Team for Cta {
    #[inline(always)]
    fn sync(self) {
        // SAFETY: the CTA acts together.
        unsafe { thread::sync_threads() }
    }
}

/// The named barriers. Number 0 is the whole CTA's.
#[derive(Clone, Copy)]
pub enum Barrier {
    /// Where a warpgroup of a [`PingPong`] waits; there are up to three.
    PingPong(u32),
    /// Among the four warps of one consumer warpgroup; there are up to five.
    Warpgroup(u32),
    /// Among all the consumers.
    Consumers,
    /// Where a consumer tells a producer that the first tiles have arrived.
    FirstTiles,
    /// Where the warpgroup that writes a buffer waits for its readers, before it writes again.
    Read,
}

impl Barrier {
    #[inline(always)]
    fn number(self) -> u32 {
        match self {
            Self::PingPong(warpgroup) => 1 + warpgroup,
            Self::Warpgroup(warpgroup) => 4 + warpgroup,
            Self::Consumers => 9,
            Self::FirstTiles => 10,
            Self::Read => 11,
        }
    }

    /// Arrives, and waits until `threads` threads have.
    ///
    /// # Safety
    /// Collective over the warp. All who use the barrier give the same multiple of 32, and that many arrive.
    #[inline(always)]
    pub unsafe fn sync(self, threads: u32) {
        // SAFETY: the caller's promise.
        unsafe { thread::bar_sync(self.number(), threads) }
    }

    /// Arrives without waiting.
    ///
    /// # Safety
    /// As [`Self::sync`].
    #[inline(always)]
    pub unsafe fn arrive(self, threads: u32) {
        // SAFETY: the caller's promise.
        unsafe { thread::bar_arrive(self.number(), threads) }
    }
}

/// Lets warpgroups through one phase of their work in strict rotation, so that one's other phase runs under it.
/// With fewer than two members it does nothing.
#[derive(Clone, Copy)]
pub struct PingPong {
    member: u32,
    members: u32,
}

impl PingPong {
    /// One warpgroup waits at each barrier, and the one before it arrives.
    const THREADS: u32 = 256;

    /// The place of `warpgroup` in a rotation of the first `members`.
    ///
    /// # Safety
    /// A CTA has one rotation. Each member calls [`Self::start`], then [`Self::wait`] and [`Self::pass`] alternately
    /// in the rotation's order, and last [`Self::finish`].
    #[inline(always)]
    pub unsafe fn new(warpgroup: Warpgroup, members: u32) -> Self {
        Self { member: warpgroup.index(), members }
    }

    /// Lets the first member go.
    #[inline(always)]
    pub fn start(self) {
        if self.member + 1 == self.members {
            self.pass();
        }
    }

    /// Waits until the member before this one has passed.
    #[inline(always)]
    pub fn wait(self) {
        if self.members > 1 {
            // SAFETY: the member before this one arrives once for each wait.
            unsafe { Barrier::PingPong(self.member).sync(Self::THREADS) }
        }
    }

    /// Lets the next member go.
    #[inline(always)]
    pub fn pass(self) {
        self.pass_to(self.next());
    }

    /// [`Self::pass`], but no sooner than `value` has been computed. It must not be negative.
    #[inline(always)]
    pub fn pass_after(self, value: f32) {
        self.pass_to(self.next() + zero_after(value));
    }

    /// Takes up the last pass, which went to member `next`, so that no barrier is left half arrived at.
    #[inline(always)]
    pub fn finish(self, next: u32) {
        if self.member == next {
            self.wait();
        }
    }

    #[inline(always)]
    fn next(self) -> u32 {
        if self.member + 1 == self.members { 0 } else { self.member + 1 }
    }

    #[inline(always)]
    fn pass_to(self, member: u32) {
        if self.members > 1 {
            // SAFETY: that member waits once for each arrival.
            unsafe { Barrier::PingPong(member).arrive(Self::THREADS) }
        }
    }
}
