//! Tasks, and the mailbox in shared memory through which one warp hands them to the others.
//!
//! Consumers read a task again whenever they need it. That keeps it out of their registers, and the
//! search for it off their critical path.

use core::mem::offset_of;

use crate::abi::attention::{PAIR_HEADS, PAIR_TILES, Run, UNPAIRED, WgmmaParams, WgmmaTile};
use crate::attention::work::Work;
use crate::old_tile::warp;
use crate::ptx::param::ParamAddress;
use crate::ptx::warp::lane_id;
use crate::ptx::{global, thread};

/// A tile and its keys. It has at least one block, which is all hidden if there are no keys.
#[derive(Clone, Copy)]
pub struct Task {
    pub work: Work,
    pub keys: [u32; 2],
    /// The first key of its last block.
    pub last_block: u32,
}

impl Task {
    /// False for the task that says there are no more.
    #[inline(always)]
    pub fn exists(&self) -> bool {
        self.work.item.q_len != 0
    }

    /// This block's task in wave `wave`.
    ///
    /// # Safety
    /// Launched as planned, and any planning kernel has ended. Collective over the warp.
    #[inline(always)]
    pub unsafe fn find(shape: WgmmaTile, p: &WgmmaParams, at: ParamAddress, wave: u32) -> Self {
        let (paired, rank) = ((p.pairing_for(shape) != UNPAIRED) as u32, thread::block_idx_x() % 2);
        let (schedule, blocks) = (&p.common.schedule, thread::grid_dim_x() >> paired);
        let (wave, index, blocks) = if schedule.items != 0 && wave > 0 {
            // A list's tasks differ in length in no order, so each goes to whichever block asks first.
            (0, blocks + warp::uniform(global::atom_add(schedule.tickets, 1, lane_id() == 0)), blocks)
        } else if schedule.items == 0 && shape.bounds().blocks == 2 {
            // The order balances SMs. The grid's two halves share them, and take turns at their waves.
            let (sms, upper) = (blocks / 2, (thread::block_idx_x() >= blocks / 2) as u32);
            (2 * wave + (wave + upper) % 2, thread::block_idx_x() - upper * sms, sms)
        } else {
            (wave, thread::block_idx_x() >> paired, blocks)
        };
        let runs = offset_of!(WgmmaParams, common.schedule.order.runs);
        let place = schedule.order.place(wave, index, blocks, |run| at.read(runs + run * size_of::<Run>()));
        let mut work = Work::find(&p.common, place.unwrap_or((0, 0)));
        work.item.q_len = warp::uniform(if place.is_some() { work.item.q_len } else { 0 });
        work.head = if p.pairing_for(shape) == PAIR_HEADS { 2 * work.head + rank } else { work.head };
        work.item.tile =
            if p.pairing_for(shape) == PAIR_TILES { 2 * work.item.tile + rank } else { work.item.tile };
        let keys = work.keys(&p.common, shape.rows, shape.keys, |key| key - p.alignment.split(key).1);
        let last_block = keys[0] + (keys[1] - keys[0]).saturating_sub(1) / shape.keys * shape.keys;
        Self { work, keys, last_block }
    }

    /// # Safety
    /// The slot at `address` is acquired, and one thread writes it.
    #[inline(always)]
    pub unsafe fn write(&self, address: u32) {
        self.work.write(address, [self.keys[0], self.keys[1], self.last_block]);
    }

    /// # Safety
    /// The slot at `address` is full, and not yet released.
    #[inline(always)]
    pub unsafe fn read(address: u32) -> Self {
        let (work, [start, end, last_block]) = Work::read(address);
        Self { work, keys: [start, end], last_block }
    }
}
