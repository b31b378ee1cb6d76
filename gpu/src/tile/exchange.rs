//! Brings the partial results of a split together within a cluster, without a second launch. Hopper only.
//!
//! Each CTA has a partial result for each of the same numbered *pieces*. A piece is a few 16-byte vectors in each
//! thread of a team: a warp or a warpgroup. CTA `i % size` owns piece `i`. The others write their partial results
//! into its shared memory, where the same team adds them up.

use super::{SharedMemory, Team, Warp};
use crate::abi::{Divisor, INBOX_HEADER_BYTES, inbox_bytes};
use crate::ptx::{mbarrier, shared, thread};

/// Where a CTA receives partial results: an mbarrier, then a place for each.
#[derive(Clone, Copy)]
pub struct Inbox {
    address: u32,
    threads: u32,
    vectors: u32,
}

impl Inbox {
    /// For up to `pieces` pieces, each of `vectors` vectors in each of `threads` threads.
    #[inline(always)]
    pub fn new(memory: &mut SharedMemory, pieces: u32, threads: u32, vectors: u32) -> Self {
        Self { address: memory.bytes(inbox_bytes(pieces, 16 * threads * vectors), 16), threads, vectors }
    }
}

/// One CTA's side of an exchange.
#[derive(Clone, Copy)]
pub struct Exchange {
    inbox: Inbox,
    size: Divisor,
    rank: u32,
}

impl Exchange {
    /// For clusters of `size` CTAs.
    #[inline(always)]
    pub fn new(inbox: Inbox, size: Divisor) -> Self {
        Self { inbox, size, rank: size.split(thread::block_idx_x()).1 }
    }

    /// Tells the cluster that this CTA is ready for its share of `pieces`.
    ///
    /// # Safety
    /// Each warp of the cluster either exits or calls it once, and those that do are numbered from 0. The CTA's other
    /// uses of the inbox's memory have ended before a barrier. So the arrival has nothing to release but the
    /// mbarrier's set-up, and needs no fence over all memory.
    #[inline(always)]
    pub unsafe fn open(&self, warp: Warp, pieces: u32) {
        if warp.index() == 0 {
            let (others, piece_bytes) = (self.size.get() - 1, 16 * self.inbox.threads * self.inbox.vectors);
            let owned = self.size.quotient(pieces + others - self.rank);
            if warp.elect() {
                // SAFETY: nobody else uses the inbox until the cluster's barrier below.
                unsafe { mbarrier::init(self.inbox.address, 1) };
            }
            // The GPU initialises an mbarrier as a warp, so without this compute-sanitizer sees a race.
            warp.sync();
            if warp.elect() {
                // SAFETY: this is the one arrival that it awaits.
                unsafe { mbarrier::arrive_expect_tx(self.inbox.address, owned * others * piece_bytes) };
            }
        }
        mbarrier::fence_init();
        // SAFETY: `wait_for_cluster` follows.
        unsafe { thread::cluster_arrive_relaxed() };
    }

    /// Waits until every CTA is ready.
    ///
    /// # Safety
    /// Collective over the cluster, once, after [`Self::open`].
    #[inline(always)]
    pub unsafe fn wait_for_cluster(&self) {
        // SAFETY: the caller's promise.
        unsafe { thread::cluster_wait() }
    }

    /// Whether the piece comes to this CTA.
    #[inline(always)]
    pub fn owns(&self, piece: u32) -> bool {
        self.size.split(piece).1 == self.rank
    }

    /// The first piece from `piece` on that comes to this CTA.
    #[inline(always)]
    pub fn next_owned(&self, piece: u32) -> u32 {
        piece + self.size.split(self.size.get() + self.rank - self.size.split(piece).1).1
    }

    /// Where this thread's vector of the partial result from CTA `from` lies, in the owner.
    #[inline(always)]
    fn place(&self, piece: u32, from: u32, vector: u32) -> u32 {
        let Inbox { address, threads, vectors } = self.inbox;
        let slot = piece - self.size.split(piece).1 + from;
        address
            + INBOX_HEADER_BYTES
            + 16 * ((slot * vectors + vector) * threads + thread::thread_idx_x() % threads)
    }

    /// Sends this CTA's partial result for a piece.
    ///
    /// # Safety
    /// After [`Self::wait_for_cluster`]. In each CTA, one whole team sends each piece once.
    #[inline(always)]
    pub unsafe fn send(&self, piece: u32, vector: impl Fn(usize) -> [u32; 4]) {
        let (owner, place) = (self.size.split(piece).1, self.place(piece, self.rank, 0));
        let stride = 16 * self.inbox.threads;
        if owner == self.rank {
            for i in 0..self.inbox.vectors {
                // SAFETY: the place is this thread's alone.
                unsafe { shared::st_v4(place + stride * i, vector(i as usize)) };
            }
        } else {
            let (place, barrier) =
                (shared::in_block(place, owner), shared::in_block(self.inbox.address, owner));
            for i in 0..self.inbox.vectors {
                // SAFETY: the place is this thread's alone, and the owner waits for these bytes before it exits.
                unsafe { shared::st_async_v4(place + stride * i, vector(i as usize), barrier) };
            }
        }
    }

    /// Waits for all the partial results of this CTA's pieces.
    ///
    /// # Safety
    /// This thread has sent all its pieces. A CTA that owns a piece does not exit before it has called this.
    #[inline(always)]
    pub unsafe fn wait_for_partials(&self) {
        // SAFETY: `open` has initialised the mbarrier.
        while !unsafe { mbarrier::try_wait_parity_in_cluster(self.inbox.address, 0) } {}
    }

    /// A vector of the partial result that CTA `from` sent.
    ///
    /// # Safety
    /// This thread sent the piece, this CTA owns it, and [`Self::wait_for_partials`] has returned.
    #[inline(always)]
    pub unsafe fn partial(&self, piece: u32, from: u32, vector: u32) -> [u32; 4] {
        // SAFETY: the caller's promise.
        unsafe { shared::ld_v4(self.place(piece, from, vector)) }
    }
}
