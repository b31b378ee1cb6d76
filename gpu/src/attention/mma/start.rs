//! How a CTA finds its task, and what it can do while the launch ahead is still running.
//!
//! A decoding CTA reaches its first key through a chain of dependent loads: the length, then the page table, then K. On
//! Hopper as much of that chain as is allowed runs before the wait for the launch ahead.

use core::mem::offset_of;

use super::load::KeyLoader;
use crate::abi::Divisor;
use crate::abi::attention::{Common, MmaParams, MmaTile, ReadIndices};
use crate::abi::swizzle::PANEL_ROW_BYTES;
use crate::attention::extensions::ExtendedTask;
use crate::attention::task::Task;
use crate::attention::{prefetch, sequence};
use crate::ptx::param::ParamAddress;
use crate::ptx::{global, thread};
use crate::tile::Warp;

/// The CTAs of a cluster, which divide one task's keys.
#[inline(always)]
pub fn cluster(shape: MmaTile, p: &MmaParams) -> Divisor {
    if thread::HOPPER && shape.may_split_in_cluster() { p.cluster } else { const { Divisor::new(1) } }
}

#[inline(always)]
fn wait_for_launch_ahead() {
    thread::griddep_wait();
    thread::griddep_launch_dependents();
}

/// Finds the CTA's task and a loader for its keys. It returns only after the launch ahead has ended.
///
/// # Safety
/// Launched as planned, `params` is the address of `p`, and every thread of the CTA calls it.
#[inline(always)]
pub unsafe fn find_task(
    shape: MmaTile,
    p: &MmaParams,
    params: ParamAddress,
    warp: Warp,
) -> (Task, KeyLoader<'_>) {
    let (common, order, cluster) = (&p.common, &p.common.schedule.order, cluster(shape, p));
    // SAFETY: launched as planned.
    unsafe { prefetch::start(&common.prefetch, (params, offset_of!(MmaParams, common.prefetch)), warp) };
    // The grid has a cluster for each place in the order, which is not folded and has at most two runs.
    let (index, rank) = cluster.split(thread::block_idx_x());
    let run = |run: usize| if run == 0 { order.runs[0] } else { order.runs[1] };
    let place = if order.is_plain() { (index, 0) } else { order.unfolded(index, run) };
    if common.pages.are_used() {
        // SAFETY: launched as planned, and the unit is in the order.
        unsafe { prefetch_paged(shape, p, warp, place.0) };
    }

    let is_early = thread::HOPPER && p.read_indices.is(ReadIndices::BeforeWait);
    if !is_early {
        wait_for_launch_ahead();
    }
    // SAFETY: either the launch ahead has ended, or the host knows that it writes no length, work list or page table.
    let (mut task, faults) = unsafe { Task::find(common, place) };
    let keys = if shape.is_extended() {
        // SAFETY: a launch with spans is never early.
        unsafe { ExtendedTask::new(common, &p.extensions, &task) }.split_keys(shape.rows, 16, |key| key)
    } else {
        task.split_keys(common, shape.rows, 16, |key| key)
    };
    task.keys = keys.share(rank, cluster.quotient_up(keys.count()).next_multiple_of(16));
    // SAFETY: as above.
    let loader = unsafe { KeyLoader::new(shape, p, warp, &task) };
    if is_early {
        // The launch ahead may be appending to the cache, so K and V cannot be loaded yet. A prefetch is always safe.
        if p.page_prefetch.ctas == 0 {
            // SAFETY: as above.
            unsafe { prefetch_keys(shape, p, &task) };
        }
        wait_for_launch_ahead();
    }
    // SAFETY: the launch ahead has ended.
    unsafe { faults.report(&common.lengths) };
    (task, loader)
}

/// Prefetches what a paged task reads first: its indices, and then the first pages.
///
/// # Safety
/// Launched as planned with pages, and `unit` is in the order.
#[inline(always)]
unsafe fn prefetch_paged(shape: MmaTile, p: &MmaParams, warp: Warp, unit: u32) {
    let schedule = &p.common.schedule;
    if schedule.is_static() {
        // SAFETY: in a static schedule, a unit counts heads, then splits, then the sequences that exist.
        unsafe { prefetch_indices(&p.common, schedule.splits.quotient(schedule.heads.quotient(unit))) };
    }
    if thread::HOPPER && warp.index() == shape.warps() - 1 {
        if p.read_indices.is(ReadIndices::AfterWait) {
            thread::griddep_wait();
        }
        // SAFETY: either the launch ahead has ended, or the host knows that it writes no length or page table.
        unsafe { prefetch::first_pages(p, warp) };
    }
}

/// Prefetches as many of the task's first keys as the stages hold, with their values. A bad page is left for its load to
/// report. The loop is kept small, because launches that do not start early have to jump over it.
///
/// # Safety
/// Launched as planned, the task's keys are within its sequence, and the page table may be read.
#[inline(always)]
unsafe fn prefetch_keys(shape: MmaTile, p: &MmaParams, task: &Task) {
    // Four threads take a row, each a sector of 32 bytes in every panel.
    let element_bytes = if shape.keeps_codes() { 1 } else { 2 };
    let (thread, item, pages) = (thread::thread_idx_x(), &task.item, &p.common.pages);
    let end = task.keys.end.min(task.keys.start + shape.stages * shape.keys);
    let mut key = task.keys.start + thread / 4;
    while key < end {
        let (outer, token) = if pages.are_used() {
            // SAFETY: the caller's promise.
            (unsafe { sequence::page_of(pages, item.batch, key, true) }, pages.size.split(key).1)
        } else {
            (item.batch, item.k_start + key)
        };
        let exists = !pages.are_used() | (outer < pages.count);
        let (k, v) = (p.k.at(outer, token, task.head), p.v.at(outer, token, task.head));
        for panel in 0..(element_bytes * shape.head_dim).div_ceil(PANEL_ROW_BYTES) {
            let byte = panel * PANEL_ROW_BYTES + thread % 4 * 32;
            let prefetch = |row: u64, columns: u32| {
                if exists & (byte < element_bytes * columns) {
                    // SAFETY: the row and the column exist.
                    unsafe { global::prefetch(row + byte as u64) };
                }
            };
            prefetch(k, p.head_dim);
            prefetch(v, p.common.output.head_dim);
        }
        key += shape.bounds().threads / 4;
    }
}

/// Prefetches a sequence's length, and the start of its page table, whose loads would otherwise wait for that length.
///
/// # Safety
/// Launched as planned with pages, and the sequence exists.
#[inline(always)]
unsafe fn prefetch_indices(p: &Common, batch: u32) {
    /// The table's entries in a cache line.
    const LINE: u32 = 32;
    let column = LINE * thread::thread_idx_x();
    if column < p.pages.size.quotient_up(p.lengths.max_k) {
        // SAFETY: the table has an entry for every key below the bound.
        unsafe { global::prefetch(p.pages.entry(batch, column)) };
    }
    if column == 0 && p.lengths.k_lens != 0 {
        // SAFETY: each sequence has a length.
        unsafe { global::prefetch(p.lengths.k_lens + 4 * batch as u64) };
    }
}
