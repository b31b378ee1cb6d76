//! Attention on `mma.sync`: all of it on other cards, and short queries on Hopper too, where memory is
//! the limit. The query heads of a key head are packed into the rows of a tile, so they read its keys once.

mod load;

use super::epilogue;
use super::mask::Mask;
use super::softmax::{Row, Softmax};
use super::work::Work;
use crate::abi::attention::{MmaParams, MmaTile};
use crate::ptx::param::ParamAddress;
use crate::ptx::warp::lane_id;
use crate::ptx::{cp_async, math, shared, thread};
use crate::tile::{Element, Operand, SharedTile, Sums, warp};

/// A warp's `16 * M` rows.
struct Rows<T, const D: usize, const M: usize> {
    q_tile: SharedTile<T, M, D>,
    q: [Operand<T, D>; M],
    mask: Mask,
    softmax: [Softmax; M],
    out: [Sums<D>; M],
}

/// The kernel: a block for each work. `D` is the head size, and `M` and `N` a warp's rows and keys, in
/// blocks of 16; a warp stores `PART` of the `D`. `AHEAD` stages may still be loading when one is needed.
///
/// # Safety
/// Launched as planned. Each barrier in the loop follows the wait for the stage about to be read, and the
/// last reads of the stage about to be refilled.
#[inline(always)]
pub unsafe fn run<
    T: Element,
    const D: usize,
    const M: usize,
    const N: usize,
    const PART: usize,
    const AHEAD: usize,
>(
    shape: MmaTile,
    p: &MmaParams,
    _: ParamAddress,
) {
    let warp = warp::index();
    thread::griddep_wait();
    thread::griddep_launch_dependents();
    let schedule = &p.common.schedule;
    let run = |run: usize| if run == 0 { schedule.order.runs[0] } else { schedule.order.runs[1] };
    let Some(place) = schedule.order.place(0, thread::block_idx_x(), 0, run) else { return };
    if schedule.items == 0 {
        load::prefetch_table(p, schedule.splits.quotient(schedule.heads.quotient(place.0)));
    }
    let work = Work::find(&p.common, place);
    if work.item.q_len == 0 {
        return;
    }
    let [start, end] = work.keys(&p.common, shape.rows, 16, |key| key);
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
        work.write(shared::base() + shape.work_offset(), [start, end, 0]);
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
    if shape.q_in_registers() {
        cp_async::wait_group::<AHEAD>();
        thread::sync_threads();
        for m in 0..M {
            for k in 0..D {
                rows.q[m].0[k] = rows.q_tile.left_block(m, k);
            }
        }
    }

    let (mut reading, mut free, mut first_key) = (0, shape.stages - 1, start);
    while first_key < end {
        cp_async::wait_group::<AHEAD>();
        thread::sync_threads();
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
        let (softmax, out) = gather::<D, PART>(shape, p, warp, rows.softmax[0], &rows.out[0]);
        epilogue::store::<T, PART>(&p.common, &work, [first_row, key_warp * 16 * PART as u32], softmax, &out);
    } else if has_rows {
        for m in 0..M {
            epilogue::store::<T, D>(
                &p.common,
                &work,
                [first_row + 16 * m as u32, 0],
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
    let (work, [_, end, _]) = Work::read(shared::base() + shape.work_offset());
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
            self.mask.apply(&p.common, &mut scores[m], first_key, || {
                let (work, first_row, end) = recall(shape);
                (work, first_row + 16 * m as u32, end)
            });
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

/// Adds up the results of the warps that shared the keys of some rows. Each gets `PART` of the columns.
///
/// # Safety
/// Collective over the block, after a barrier that ended all use of the stages.
#[inline(always)]
unsafe fn gather<const D: usize, const PART: usize>(
    shape: MmaTile,
    p: &MmaParams,
    warp: u32,
    softmax: Softmax,
    out: &Sums<D>,
) -> (Softmax, Sums<PART>) {
    // Each lane has four words of statistics, then its sums four at a time.
    let slot =
        |warp: u32, index: u32| shared::base() + warp * shape.result_bytes() + 512 * index + 16 * lane_id();
    let put = |index: usize, [a, b, c, d]: [f32; 4]| {
        shared::st_v4(slot(warp, index as u32), [a.to_bits(), b.to_bits(), c.to_bits(), d.to_bits()])
    };
    put(0, [softmax.0[0].reference, softmax.0[0].sum, softmax.0[1].reference, softmax.0[1].sum]);
    for four in 0..2 * D {
        let (block, i) = (&out.0[four / 2], four % 2 * 4);
        put(1 + four, [block[i], block[i + 1], block[i + 2], block[i + 3]]);
    }
    thread::sync_threads();

    let (place, scale) = (warp % shape.key_warps(), p.common.scoring.scale_log2);
    let (mut all, mut part) = (Softmax::EMPTY, Sums::ZERO);
    for other in 0..shape.key_warps() {
        let stats = shared::ld_v4(slot(warp - place + other, 0));
        let row =
            |r: usize| Row { reference: f32::from_bits(stats[2 * r]), sum: f32::from_bits(stats[2 * r + 1]) };
        let factors = [all.0[0].absorb(row(0), scale), all.0[1].absorb(row(1), scale)];
        for four in 0..2 * PART {
            let theirs = shared::ld_v4(slot(warp - place + other, 1 + place * 2 * PART as u32 + four as u32));
            for i in 0..4 {
                let (sum, [keep, take]) = (&mut part.0[four / 2][four % 2 * 4 + i], factors[i / 2]);
                *sum = math::fma(f32::from_bits(theirs[i]), take, *sum * keep);
            }
        }
    }
    (all, part)
}
