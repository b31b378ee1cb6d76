//! What the warpgroup for the scores hands to the two for the output: each key tile's probabilities, and last the rows'
//! statistics.
//!
//! The probabilities go into the key tile's own stage. A row lies in the same lanes of the same warp in all three
//! warpgroups, so for the rest the four lanes of two rows have a 16-byte *note* to their counterparts. The two sides hold the notes in
//! alternation.

use super::{N, last_panel};
use crate::attention::softmax::{Rescale, Row};
use crate::ptx::{shared, thread, tma};
use crate::tile::{Barrier, Float16, Operand, SharedTile, Vectors, Warp, lane_column, shared_struct};

/// The three warpgroups.
const THREADS: u32 = 3 * 128;

shared_struct! {
    pub struct Handover {
        notes: Vectors<32>,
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
    /// One warpgroup holds the sender, with its warps numbered from 0, and they make each call together. They send as many
    /// tiles as the receivers take, each once its scores are complete, and then the statistics.
    #[inline(always)]
    pub unsafe fn sender(self, warp: Warp) -> Sender {
        Sender(self, warp)
    }

    /// # Safety
    /// Two warpgroups hold a receiver, and their warps make each call together. They read a tile's probabilities only after
    /// [`Receiver::wait_for_tile`].
    #[inline(always)]
    pub unsafe fn receiver(self) -> Receiver {
        Receiver(self)
    }
}

impl Sender {
    /// Hands over a key tile's probabilities, and how the output must be rescaled before they are added to it.
    #[inline(always)]
    pub fn send_tile<T: Float16, const D: usize>(
        &self,
        stage: SharedTile<T, N, D>,
        probabilities: &Operand<T, N>,
        rescale: Rescale,
    ) {
        let warp = self.1;
        let [first, second] = rescale.factors().unwrap_or([1.0; 2]);
        self.send([first.to_bits(), second.to_bits(), 0, 0], || {
            // SAFETY: all four warps have passed a barrier since their MMA read the panel, and each has 16 of its rows.
            unsafe { last_panel(stage).rows::<1>(16 * warp.index()).write_operand(warp, 0, probabilities) };
            tma::fence_proxy_async();
        });
    }

    #[inline(always)]
    pub fn send_statistics(self, rows: [Row; 2]) {
        let ([a, b], [c, d]) = (rows[0].to_bits(), rows[1].to_bits());
        self.send([a, b, c, d], || {});
    }

    #[inline(always)]
    fn send(&self, note: [u32; 4], write_tile: impl FnOnce()) {
        // SAFETY: the receivers arrive at the first barrier when they have read the notes, and wait at the second.
        unsafe {
            Barrier::Read.sync(THREADS);
            shared::st_v4_if(self.0.notes.vector_address(own_note()), note, lane_column() == 0);
            write_tile();
            Barrier::Written.arrive(THREADS);
        }
    }
}

impl Receiver {
    #[inline(always)]
    pub fn wait_for_tile(&self, warp: Warp) -> Rescale {
        let [first, second, ..] = self.receive();
        Rescale::by(warp, [f32::from_bits(first), f32::from_bits(second)])
    }

    #[inline(always)]
    pub fn statistics(self) -> [Row; 2] {
        let [a, b, c, d] = self.receive();
        [Row::from_bits([a, b]), Row::from_bits([c, d])]
    }

    /// Gives the notes to the sender, and waits for them to come back.
    #[inline(always)]
    fn receive(&self) -> [u32; 4] {
        // SAFETY: the sender waits at the first barrier, and arrives at the second when it has written.
        unsafe {
            Barrier::Read.arrive(THREADS);
            Barrier::Written.sync(THREADS);
            self.0.notes.read(own_note())
        }
    }
}
