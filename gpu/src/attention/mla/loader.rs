//! Keeps the ring full of key tiles. The registers do not stretch to a warpgroup that only loads, so this is a side job of
//! a warp that computes the output.

use super::{N, Pipeline, multicasts};
use crate::abi::attention::MlaTile;
use crate::attention::tma::Source;
use crate::tile::{Float16, Producer, SharedTile, Warp};

pub struct Loader<'a, T: Float16, const D: usize> {
    pipeline: Pipeline<'a, T, D>,
    ring: Producer<SharedTile<T, N, D>>,
    map: u64,
    warp: Warp,
    /// The next key tile. It is looked up early, so that its copy does not wait for the page table.
    next: Source<N>,
}

impl<'a, T: Float16, const D: usize> Loader<'a, T, D> {
    /// # Safety
    /// Launched as planned, the ring is published, and `map` is that of K. Only one warp of the CTA calls the methods.
    #[inline(always)]
    pub unsafe fn new(pipeline: Pipeline<'a, T, D>, map: u64, warp: Warp) -> Self {
        let task = pipeline.task.read();
        // SAFETY: that warp alone fills the ring, and a copy has its stage expect its bytes.
        let (ring, next) =
            unsafe { (pipeline.keys.producer(), Source::locate(pipeline.p, &task, task.keys.start)) };
        Self { pipeline, ring, map, warp, next }
    }

    /// Waits for an empty stage, and starts loading the task's next key tile into it, if there is one.
    #[inline(always)]
    pub fn load_next(&mut self) {
        let (p, first_key) = (self.pipeline.p, self.next.first_key());
        if self.warp.any(first_key < self.pipeline.task.read().keys.end) {
            let (stage, task) = (self.ring.acquire(), self.pipeline.task.read());
            // SAFETY: the stage is acquired, and the launch ahead has ended.
            unsafe {
                self.next.copy((p, self.map, multicasts(p)), self.warp, &task, *stage, stage.full);
                self.next = Source::locate(p, &task, first_key + MlaTile::KEYS);
            }
        }
    }

    /// Waits until the other CTA of a cluster no longer needs this one.
    #[inline(always)]
    pub fn finish(self) {
        self.ring.drain();
    }
}
