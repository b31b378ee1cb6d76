//! Which task a persistent CTA takes next.

use core::mem::offset_of;

use crate::abi::attention::{KeyRange, Multicast, Run, Schedule, Tickets, WgmmaParams, WgmmaTile};
use crate::attention::extensions::ExtendedTask;
use crate::attention::task::Task;
use crate::ptx::param::ParamAddress;
use crate::ptx::warp::lane_id;
use crate::ptx::{global, thread};
use crate::tile::Warp;

/// The first key of the last key tile of `keys`. A task goes through its key tiles from that one down to the one at
/// `keys.start`. With no keys it still has one tile, which is wholly masked.
#[inline(always)]
pub fn last_key_tile(tile: WgmmaTile, keys: KeyRange) -> u32 {
    keys.start + keys.count().saturating_sub(1) / tile.keys * tile.keys
}

/// Draws the next ticket of a work list. A CTA draws one after each of its tasks, so there are as many draws as tasks,
/// and the last one can leave the counter at zero for the next launch that uses the list.
///
/// # Safety
/// Launched as planned with a work list, after the wait for the launch ahead. Each task is followed by one call.
#[inline(always)]
unsafe fn draw_ticket(schedule: &Schedule, warp: Warp) -> u32 {
    let drawn = schedule.tickets + offset_of!(Tickets, drawn) as u64;
    let items = schedule.tickets + offset_of!(Tickets, items) as u64;
    // SAFETY: this launch only reads `items`, and accesses `drawn` only atomically.
    unsafe {
        let (ticket, tasks) =
            (global::atom_add(drawn, 1, lane_id() == 0), global::ld_u32(items) * schedule.heads.get());
        global::atom_add(drawn, tasks.wrapping_neg(), (lane_id() == 0) & (ticket + 1 == tasks));
        warp.uniform(ticket)
    }
}

/// This CTA's task in wave `wave`.
///
/// # Safety
/// Launched as planned, after the wait for the launch ahead, and `params` is the address of `p`. One warp of the CTA
/// calls it for each wave in order, until a task does not exist.
#[inline(always)]
pub unsafe fn find_task(
    tile: WgmmaTile,
    p: &WgmmaParams,
    params: ParamAddress,
    warp: Warp,
    wave: u32,
) -> Task {
    // The two CTAs of a cluster take one place in the order.
    let (schedule, cluster_bits) = (&p.common.schedule, p.multicasts(tile) as u32);
    let (cta, ctas) = (thread::block_idx_x(), thread::grid_dim_x() >> cluster_bits);
    let (wave, index, ctas) = if !schedule.is_static() && wave > 0 {
        // A list's tasks differ in length in no order, so each goes to whichever CTA asks first.
        // SAFETY: the caller's promise.
        (0, ctas + unsafe { draw_ticket(schedule, warp) }, ctas)
    } else if schedule.is_static() && tile.bounds().blocks == 2 {
        // The order is made for SMs, each of which has a CTA from either half of the grid. Those two divide each two
        // waves between them, and swap sides from one time to the next.
        let (sms, half) = (ctas / 2, (cta >= ctas / 2) as u32);
        (2 * wave + (wave + half) % 2, cta - half * sms, sms)
    } else {
        (wave, cta >> cluster_bits, ctas)
    };
    let runs = offset_of!(WgmmaParams, common.schedule.order.runs);
    // SAFETY: the order asks only for one of its runs.
    let place =
        schedule.order.place(wave, index, ctas, |run| unsafe { params.read(runs + run * size_of::<Run>()) });
    // SAFETY: the order's first unit exists, as does any that it gives, and the launch ahead has ended.
    let mut task = unsafe {
        let (task, faults) = Task::find(&p.common, place.unwrap_or((0, 0)));
        faults.report(&p.common.lengths);
        task
    };
    task.item.q_len = warp.uniform(if place.is_some() { task.item.q_len } else { 0 });

    // Two neighbouring query tiles go through all the keys that either of them sees.
    let rows = tile.rows << p.multicast_is(tile, Multicast::Tiles) as u32;
    let align = |key: u32| key - p.key_alignment.split(key).1;
    task.keys = if tile.is_extended {
        // SAFETY: the task names a sequence that exists, and the launch ahead has ended.
        unsafe { ExtendedTask::new(&p.common, &p.extensions, &task) }.split_keys(rows, tile.keys, align)
    } else {
        task.split_keys(&p.common, rows, tile.keys, align)
    };
    let own_of_two =
        |index: u32, multicast| if p.multicast_is(tile, multicast) { 2 * index + cta % 2 } else { index };
    (task.head, task.item.tile) =
        (own_of_two(task.head, Multicast::Heads), own_of_two(task.item.tile, Multicast::Tiles));
    task
}
