//! What the warpgroup for the scores hands to the two for the output: each key tile's probabilities, and last the rows'
//! statistics.
//!
//! The probabilities go into the key tile's own stage. A row lies in the same lanes of the same warp in all three
//! warpgroups, so for the rest the four lanes of two rows have a 16-byte *note* to their counterparts. The two sides hold the notes in
//! alternation. A named barrier gives them back to the sender. An mbarrier gives them to the receivers, because
//! compute-sanitizer does not see that `bar.arrive` releases a thread's stores.

use super::{N, last_panel};
use crate::attention::softmax::{Rescale, Row};
use crate::ptx::{mbarrier, shared, thread, tma};
use crate::tile::{Barrier, Float16, Operand, SharedTile, Vectors, Warp, lane_column, shared_struct};

/// The warpgroup that sends, and all three.
const SENDING_THREADS: u32 = 128;
const THREADS: u32 = 3 * 128;

shared_struct! {
    pub struct Handover {
        notes: Vectors<32>,
        /// An mbarrier, which has a phase for each note. A `Ring` would keep its phase in a register, which the
        /// receivers cannot spare.
        sent: Vectors<1>,
    }
}

/// The side that writes.
pub struct Sender(Handover, Warp);

/// The side that reads.
pub struct Receiver(Handover);

#[inline(always)]
fn own_note() -> u32 {
    thread::thread_idx_here() % 128 / 4
}

impl Handover {
    /// # Safety
    /// One thread calls it, and a barrier follows before either side is made.
    #[inline(always)]
    pub unsafe fn init(self) {
        // SAFETY: nobody uses the mbarrier yet.
        unsafe { mbarrier::init(self.sent.vector_address(0), SENDING_THREADS) };
    }

    /// # Safety
    /// One warpgroup holds the sender, with its warps numbered from 0, and they make each call together. They write as many
    /// tiles as the receivers take, each once its scores are complete, and then the statistics. Each is sent before the next.
    #[inline(always)]
    pub unsafe fn sender(self, warp: Warp) -> Sender {
        Sender(self, warp)
    }

    /// # Safety
    /// Two warpgroups call it, and their warps make each call together. They read a tile's probabilities only after
    /// [`Receiver::wait_for_tile`], and tell each call how many tiles they have taken before it.
    #[inline(always)]
    pub unsafe fn receiver(self) -> Receiver {
        // SAFETY: the sender waits here before it first writes.
        unsafe { Barrier::Read.arrive(THREADS) };
        Receiver(self)
    }
}

impl Sender {
    /// Writes a key tile's probabilities, and how the output must be rescaled before they are added to it.
    #[inline(always)]
    pub fn write_tile<T: Float16, const D: usize>(
        &self,
        stage: SharedTile<T, N, D>,
        probabilities: &Operand<T, N>,
        rescale: Rescale,
    ) {
        let (warp, [first, second]) = (self.1, rescale.factors().unwrap_or([1.0; 2]));
        self.write_note([first.to_bits(), second.to_bits(), 0, 0]);
        // SAFETY: all four warps have passed a barrier since their MMA read the panel, and each has 16 of its rows.
        unsafe { last_panel(stage).rows::<1>(16 * warp.index()).write_operand(warp, 0, probabilities) };
        tma::fence_proxy_async();
    }

    #[inline(always)]
    pub fn write_statistics(&self, rows: [Row; 2]) {
        let ([a, b], [c, d]) = (rows[0].to_bits(), rows[1].to_bits());
        self.write_note([a, b, c, d]);
    }

    /// Lets the receivers have what was last written.
    #[inline(always)]
    pub fn send(&self) {
        // SAFETY: the receivers passed the last phase before they gave the notes back, and this one awaits each thread here.
        unsafe { mbarrier::arrive(self.0.sent.vector_address(0), true) };
    }

    #[inline(always)]
    fn write_note(&self, note: [u32; 4]) {
        // SAFETY: the receivers arrive at the barrier when they have read the notes.
        unsafe {
            Barrier::Read.sync(THREADS);
            shared::st_v4_if(self.0.notes.vector_address(own_note()), note, lane_column() == 0);
        }
    }
}

impl Receiver {
    #[inline(always)]
    pub fn wait_for_tile(&self, warp: Warp, tiles_before: u32) -> Rescale {
        let [first, second, ..] = self.read_note(tiles_before);
        let rescale = Rescale::by(warp, [f32::from_bits(first), f32::from_bits(second)]);
        // SAFETY: the sender waits here before it writes again, as it does after every tile.
        unsafe { Barrier::Read.arrive(THREADS) };
        rescale
    }

    #[inline(always)]
    pub fn statistics(self, tiles_before: u32) -> [Row; 2] {
        let [a, b, c, d] = self.read_note(tiles_before);
        [Row::from_bits([a, b]), Row::from_bits([c, d])]
    }

    #[inline(always)]
    fn read_note(&self, number: u32) -> [u32; 4] {
        // SAFETY: the sender completes this note's phase when it has written, and cannot go on until the note is read.
        unsafe {
            while !mbarrier::try_wait_parity(self.0.sent.vector_address(0), number % 2) {}
            self.0.notes.read(own_note())
        }
    }
}
