//! Brings the parts of a split sum together within a cluster, without a second launch. Hopper only.
//!
//! Each block has its part of the same numbered *pieces*. A piece is some vectors of 16 bytes in each thread of
//! a *team*: a warp or a warpgroup. Piece `i` goes to block `i % size`, where that same team finds every
//! block's part of it.

use crate::abi::{Divisor, INBOX_HEADER_BYTES};
use crate::ptx::warp::{elect, sync_warp};
use crate::ptx::{mbarrier, shared, thread};

/// One block's side of an exchange.
#[derive(Clone, Copy)]
pub struct Exchange {
    inbox: u32,
    size: Divisor,
    rank: u32,
    team: u32,
    vectors: u32,
}

impl Exchange {
    /// For clusters of `size` blocks, and pieces of `vectors` vectors in each of `team` threads. Each block has
    /// `abi::inbox_bytes` at `inbox`.
    #[inline(always)]
    pub fn new(inbox: u32, size: Divisor, team: u32, vectors: u32) -> Self {
        Self { inbox, size, rank: size.split(thread::block_idx_x()).1, team, vectors }
    }

    /// Tells the cluster that this block is ready for its share of `pieces`.
    ///
    /// # Safety
    /// Each warp of the cluster either exits or calls it once, with its number among those of its block that do.
    /// The block's other uses of the inbox have completed before a barrier. So the arrival has nothing to release
    /// but the set-up, and spares a fence over all memory.
    #[inline(always)]
    pub unsafe fn open(&self, pieces: u32, warp: u32) {
        if warp == 0 {
            let (others, piece_bytes) = (self.size.get() - 1, 16 * self.team * self.vectors);
            let owned = self.size.quotient(pieces + others - self.rank);
            if elect() {
                mbarrier::init(self.inbox, 1);
            }
            // The card initialises a barrier as a warp, so without this compute-sanitizer sees a race.
            sync_warp();
            if elect() {
                mbarrier::arrive_expect_tx(self.inbox, owned * others * piece_bytes);
            }
        }
        mbarrier::fence_init();
        thread::cluster_arrive_relaxed();
    }

    /// Waits until every block is ready.
    ///
    /// # Safety
    /// Collective over the cluster, once, after [`Self::open`].
    #[inline(always)]
    pub unsafe fn await_blocks(&self) {
        thread::cluster_wait();
    }

    /// Whether the piece comes to this block.
    #[inline(always)]
    pub fn owns(&self, piece: u32) -> bool {
        self.size.split(piece).1 == self.rank
    }

    /// The first piece from `piece` on that comes to this block.
    #[inline(always)]
    pub fn next_owned(&self, piece: u32) -> u32 {
        piece + self.size.split(self.size.get() + self.rank - self.size.split(piece).1).1
    }

    /// Where this thread's vector of the part from block `from` lies, in the owner.
    #[inline(always)]
    fn place(&self, piece: u32, from: u32, vector: u32) -> u32 {
        let slot = piece - self.size.split(piece).1 + from;
        let number = (slot * self.vectors + vector) * self.team + thread::thread_idx_x() % self.team;
        self.inbox + INBOX_HEADER_BYTES + 16 * number
    }

    /// Sends this block's part of a piece.
    ///
    /// # Safety
    /// After [`Self::await_blocks`]. In each block, one whole team sends each piece once.
    #[inline(always)]
    pub unsafe fn send(&self, piece: u32, vector: impl Fn(usize) -> [u32; 4]) {
        let (owner, place) = (self.size.split(piece).1, self.place(piece, self.rank, 0));
        if owner == self.rank {
            for i in 0..self.vectors {
                shared::st_v4(place + 16 * self.team * i, vector(i as usize));
            }
        } else {
            let (place, barrier) = (shared::in_block(place, owner), shared::in_block(self.inbox, owner));
            for i in 0..self.vectors {
                shared::st_async_v4(place + 16 * self.team * i, vector(i as usize), barrier);
            }
        }
    }

    /// Waits for all the parts of this block's pieces.
    ///
    /// # Safety
    /// This thread has sent all its pieces. A block that owns a piece does not exit before it has called this.
    #[inline(always)]
    pub unsafe fn await_parts(&self) {
        while !mbarrier::try_wait_parity_in_cluster(self.inbox, 0) {}
    }

    /// A vector of the part that block `from` sent.
    ///
    /// # Safety
    /// This thread sent the piece, this block owns it, and [`Self::await_parts`] has returned.
    #[inline(always)]
    pub unsafe fn part(&self, piece: u32, from: u32, vector: u32) -> [u32; 4] {
        shared::ld_v4(self.place(piece, from, vector))
    }
}
