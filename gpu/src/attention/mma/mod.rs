//! Attention on `mma.sync`: all of it on other cards, and short queries on Hopper too, where memory is
//! the limit. The query heads of a key head are packed into the rows of a tile, so they read its keys once.

mod gather;
mod load;

use super::mask::Mask;
use super::softmax::Softmax;
use super::work::{Work, share};
use super::{epilogue, prefetch};
use crate::abi::Divisor;
use crate::abi::attention::{MmaParams, MmaTile};
use crate::old_tile::{Element, Operand, SharedTile, Sums, warp};
use crate::ptx::param::ParamAddress;
use crate::ptx::{cp_async, math, shared, thread};

/// A warp's `16 * M` rows.
struct Rows<T, const D: usize, const M: usize> {
    q_tile: SharedTile<T, M, D>,
    q: [Operand<T, D>; M],
    mask: Mask,
    softmax: [Softmax; M],
    out: [Sums<D>; M],
}

/// The kernel: a block for each work. `D` is the head size, and `M` and `N` a warp's rows and keys, in
/// blocks of 16. `AHEAD` stages may still be loading when one is needed.
///
/// # Safety
/// Launched as planned. Each barrier in the loop follows the wait for the stage about to be read, and the
/// last reads of the stage about to be refilled.
#[inline(always)]
pub unsafe fn run<T: Element, const D: usize, const M: usize, const N: usize, const AHEAD: usize>(
    shape: MmaTile,
    p: &MmaParams,
    _: ParamAddress,
) {
    let warp = warp::index();
    if warp == shape.warps() - 1 {
        prefetch::start(&p.common.prefetch);
    }
    thread::griddep_wait();
    thread::griddep_launch_dependents();
    let schedule = &p.common.schedule;
    let run = |run: usize| if run == 0 { schedule.order.runs[0] } else { schedule.order.runs[1] };
    let cluster = if thread::HOPPER && shape.clusters() { p.cluster } else { const { Divisor::new(1) } };
    let (index, rank) = cluster.split(thread::block_idx_x());
    let place =
        if schedule.order.is_plain() { Some((index, 0)) } else { schedule.order.place(0, index, 0, run) };
    let Some(place) = place else { return };
    if p.common.pages.table != 0 && schedule.items == 0 {
        load::prefetch_table(p, schedule.splits.quotient(schedule.heads.quotient(place.0)));
    }
    let work = Work::find(&p.common, place);
    if work.item.q_len == 0 {
        return;
    }
    let keys = work.keys(&p.common, shape.rows, 16, |key| key);
    let [start, end] = share(keys, rank, cluster.quotient_up(keys[1] - keys[0]).next_multiple_of(16));
    let address = |stage: u32| shared::base() + stage * shape.stage_bytes();
    let mut keys = load::Keys::new(shape, p, &work, [start, end]);
    let mut refill = #[inline(always)]
    |stage: u32| {
        keys.load(shape, p, &work, address(stage));
        cp_async::commit_group();
    };
    load::queries(shape, p, &work);
    for stage in 0..math::opaque(shape.stages - 1) {
        refill(stage);
    }

    if thread::thread_idx_x() == 0 {
        work.write(shared::base() + shape.work_offset(), [end, 0, 0]);
    }
    let (row, key_warp) = (warp / shape.key_warps() * shape.warp_rows, warp % shape.key_warps());
    let first_row = work.item.tile * shape.rows + row;
    let has_rows = work.row(&p.common, first_row).0 < work.item.q_len;
    let mut rows = Rows::<T, D, M> {
        q_tile: SharedTile::within(shared::base() + shape.q_offset(), shape.rows, row),
        q: [Operand::ZERO; M],
        mask: Mask::new(&p.common, &work, [first_row, first_row + shape.warp_rows - 1], end),
        softmax: [Softmax::EMPTY; M],
        out: [Sums::ZERO; M],
    };

    let (mut reading, mut free, mut first_key) = (0, shape.stages - 1, start);
    while first_key < end {
        cp_async::wait_group::<AHEAD>();
        thread::sync_threads();
        // In the loop, so that all that is computed ahead of it is done before the first keys arrive.
        if shape.q_in_registers() && first_key == start {
            for m in 0..M {
                for k in 0..D {
                    rows.q[m].0[k] = rows.q_tile.left_block(m, k);
                }
            }
            thread::sync_threads();
        }
        refill(free);
        if has_rows {
            let own = key_warp * shape.warp_keys;
            let tile =
                |offset: u32| SharedTile::<T, N, D>::within(address(reading) + offset, shape.keys, own);
            rows.attend(shape, p, [tile(0), tile(shape.stage_bytes() / 2)], first_key + own);
        }
        (reading, free) = (if reading + 1 == shape.stages { 0 } else { reading + 1 }, reading);
        first_key += shape.keys;
    }
    cp_async::wait_group::<0>();
    thread::sync_threads();
    let (work, first_row, _) = recall(shape);

    if shape.key_warps() > 1 {
        gather::store::<T, D>(shape, p, &work, rows.softmax[0], &rows.out[0]);
    } else if has_rows {
        for m in 0..M {
            epilogue::store::<T, D>(
                &p.common,
                &work,
                first_row + 16 * m as u32,
                rows.softmax[m],
                &rows.out[m],
            );
        }
    }
}

/// The block's work, the first of this warp's rows, and the end of the keys. The loop seldom needs them, and
/// has no registers to keep them in.
///
/// # Safety
/// A barrier follows their write in [`run`].
#[inline(always)]
unsafe fn recall(shape: MmaTile) -> (Work, u32, u32) {
    let (work, [end, ..]) = Work::read(shared::base() + shape.work_offset());
    (
        work,
        work.item.tile * shape.rows + thread::thread_idx_here() / 32 / shape.key_warps() * shape.warp_rows,
        end,
    )
}

impl<T: Element, const D: usize, const M: usize> Rows<T, D, M> {
    /// Takes in one block of keys.
    ///
    /// # Safety
    /// Collective over the warp, and the tiles are loaded.
    #[inline(always)]
    unsafe fn attend<const N: usize>(
        &mut self,
        shape: MmaTile,
        p: &MmaParams,
        [k, v]: [SharedTile<T, N, D>; 2],
        first_key: u32,
    ) {
        let mut scores = [Sums::<N>::ZERO; M];
        for d in 0..D {
            let mut q = [[0; 4]; M];
            for m in 0..M {
                q[m] = if shape.q_in_registers() { self.q[m].0[d] } else { self.q_tile.left_block(m, d) };
            }
            for n in 0..N {
                let keys = k.right_block(n, d);
                for m in 0..M {
                    warp::mma::<T>(&mut scores[m].0[n], q[m], keys);
                }
            }
        }
        let mut weights = [Operand::<T, N>::ZERO; M];
        for m in 0..M {
            let seen = self.mask.seen::<N>(&p.common, first_key, || {
                let (work, first_row, end) = recall(shape);
                (work, first_row + 16 * m as u32, end)
            });
            seen.apply(&p.common, &mut scores[m]);
            let raised = self.softmax[m].raise(&p.common.scoring, &mut scores[m]);
            if raised.rescale {
                self.out[m].scale_rows(raised.factors);
            }
            self.softmax[m].exponentiate(&p.common.scoring, &mut scores[m], raised.offsets);
            weights[m] = scores[m].rounded();
        }
        for n in 0..N {
            for d in 0..D {
                let values = v.right_block_transposed(n, d);
                for m in 0..M {
                    warp::mma::<T>(&mut self.out[m].0[d], weights[m].0[n], values);
                }
            }
        }
    }
}
