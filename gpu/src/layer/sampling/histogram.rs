//! A CTA's histogram of 64-bit amounts, with a bucket for each thread, and the search of its running total.

use super::logits::Maximum;
use super::{exchange, join, split};
use crate::abi::layer::sampling::{MAX_TILES, SHARED_BYTES};
use crate::ptx::warp::lane_id;
use crate::ptx::{shared, thread};
use crate::shared_struct;
use crate::tile::{Cta, SharedMemory, Team, Vectors, Warp};

shared_struct! {
    struct Storage {
        /// Two words for each thread.
        buckets: Vectors<{ MAX_TILES as usize / 2 }>,
        /// Two words for each warp.
        warp_words: Vectors<16>,
        /// The result of a search.
        found: Vectors<1>,
    }
}

#[inline(always)]
fn storage() -> Storage {
    // SAFETY: the launch has these bytes, and each read below names the barrier that precedes it.
    unsafe { SharedMemory::new(SHARED_BYTES).array(1).get(0) }
}

/// One of a sequence of amounts, which cut up the numbers from 1 to their total.
#[derive(Clone, Copy)]
pub struct Interval {
    /// The sum of the amounts before it.
    pub before: u64,
    pub own: u64,
    pub total: u64,
}

impl Interval {
    /// This lane's among the amounts of all lanes.
    #[inline(always)]
    pub fn among_lanes(warp: Warp, own: u64) -> Self {
        // A butterfly: each step joins two halves, and the upper one comes after the lower one's total.
        let (mut before, mut total) = (0, own);
        for step in 0..5 {
            let other = exchange(total, |word| warp.shuffle_xor(word, 1 << step));
            before += if lane_id() >> step & 1 == 1 { other } else { 0 };
            total += other;
        }
        Self { before, own, total }
    }

    #[inline(always)]
    pub fn contains(self, target: u64) -> bool {
        (self.before < target) & (target <= self.before + self.own)
    }
}

#[derive(Clone, Copy)]
pub struct Histogram {
    warp: Warp,
    cta: Cta,
}

impl Histogram {
    /// An empty histogram. It touches no global memory.
    ///
    /// # Safety
    /// The CTA's size is a power of two, and its shared memory is the histogram's alone. All its threads make this call
    /// together, then [`Self::maximum`], and then any number of rounds. In a round each thread adds what it likes, and
    /// then all call [`Self::take`] and at most one [`Self::find`].
    #[inline(always)]
    pub unsafe fn new() -> Self {
        // SAFETY: the caller's promise. The barrier in `maximum` orders the store before any addition.
        unsafe {
            shared::st_v2(Self::bucket(thread::thread_idx_x()), [0; 2]);
            Self { warp: Warp::current(), cta: Cta::current() }
        }
    }

    /// The number of buckets is two to this power.
    #[inline(always)]
    pub fn bucket_bits(self) -> u32 {
        thread::block_dim_x().trailing_zeros()
    }

    #[inline(always)]
    fn bucket(index: u32) -> u32 {
        storage().buckets.word_address(2 * (index & (thread::block_dim_x() - 1)))
    }

    /// The best of all threads' maxima.
    #[inline(always)]
    pub fn maximum(self, own: Maximum) -> Maximum {
        Maximum::from_words(self.gather_from_warps(own.over(self.warp).to_words())).over(self.warp)
    }

    /// Adds `amount` to a bucket, as two words: an atomic addition of 64 bits in shared memory would be a loop.
    #[inline(always)]
    pub fn add(self, bucket: u32, amount: u64) {
        let ([low, high], address) = (split(amount), Self::bucket(bucket));
        // SAFETY: until the next `take`, buckets are accessed only atomically.
        unsafe {
            let (_, carry) = shared::atom_add(address, low).overflowing_add(low);
            if high + carry as u32 != 0 {
                shared::atom_add(address + 4, high + carry as u32);
            }
        }
    }

    /// Empties the histogram, and gives each thread its bucket's interval.
    #[inline(always)]
    pub fn take(self) -> Interval {
        self.cta.sync();
        let address = Self::bucket(thread::thread_idx_x());
        // SAFETY: the barrier above follows all additions, and the one below precedes the next.
        let own = unsafe { join(shared::ld_v2(address)) };
        // SAFETY: as above.
        unsafe { shared::st_v2(address, [0; 2]) };
        let in_warp = Interval::among_lanes(self.warp, own);
        let warps = Interval::among_lanes(self.warp, join(self.gather_from_warps(split(in_warp.total))));
        let before_warp = exchange(warps.before, |word| self.warp.shuffle(word, self.warp.index()));
        Interval { before: before_warp + in_warp.before, own, total: warps.total }
    }

    /// The bucket whose interval holds `target`, which is from 1 to the total, and the target's place from 1 within it.
    #[inline(always)]
    pub fn find(self, interval: Interval, target: u64) -> (u32, u64) {
        let [low, high] = split(target.wrapping_sub(interval.before));
        // SAFETY: one thread writes, the barrier orders the reads after it, and a `take` precedes the next write.
        let [low, high, bucket, _] = unsafe {
            let found = [low, high, thread::thread_idx_x(), 0];
            shared::st_v4_if(storage().found.vector_address(0), found, interval.contains(target));
            self.cta.sync();
            storage().found.read(0)
        };
        (bucket, join([low, high]))
    }

    /// Gives lane `w` of every warp the `words` of warp `w`, or zeros if there is no such warp.
    #[inline(always)]
    fn gather_from_warps(self, words: [u32; 2]) -> [u32; 2] {
        let (all, warps) = (storage().warp_words, thread::block_dim_x() / 32);
        if lane_id() == 0 {
            // SAFETY: the word is this warp's, and the first barrier of `take` follows its last readers.
            unsafe { shared::st_v2(all.word_address(2 * self.warp.index()), words) };
        }
        self.cta.sync();
        // SAFETY: every warp has written its word.
        let gathered = unsafe { shared::ld_v2(all.word_address(2 * lane_id().min(warps - 1))) };
        if lane_id() < warps { gathered } else { [0; 2] }
    }
}
