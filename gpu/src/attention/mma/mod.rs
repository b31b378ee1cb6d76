//! Attention with `cp.async` and `mma.sync`: all of it on GPUs other than Hopper, and short queries on Hopper too,
//! where memory is the limit.
//!
//! A CTA has one task. The query heads that share a key head are packed into the rows of its query tile, so that they
//! read those keys once. If the tile has few rows, warps divide the keys instead, and on Hopper so can the CTAs of a
//! cluster; [`reduce`] then adds up their partial results. In the largest such tile each warp also loads its own keys,
//! so one warp's copies overlap another's MMAs. If V is too wide for a warp's registers, warps divide its columns.
//!
//! The plain tiles leave out FP8 caches and the [extensions](super::extensions), and so pay nothing for them.

mod cache;
mod load;
mod reduce;
mod start;

use cache::Staged;

use super::carry::{Carry, InRegisters, InResult, segment_ends};
use super::epilogue;
use super::extensions::ExtendedTask;
use super::mask::Mask;
use super::softmax::Softmax;
use super::task::{SharedTask, Task};
use crate::abi::attention::{MmaParams, MmaTile, SEGMENT_KEYS, probability_gain_log2};
use crate::ptx::param::ParamAddress;
use crate::ptx::{cp_async, thread};
use crate::tile::compiler::rolled;
use crate::tile::{
    Accumulator, Array, CopyRing, Cta, Element, Float16, InShared, Operand, SharedMemory, SharedTile, Team,
    Warp,
};

/// A CTA's shared memory, until the main loop has ended.
struct Shared<T, C, const D: usize, const W: usize, const ROWS: usize, const KEYS: usize> {
    /// Each is one key tile, with K and V side by side.
    stages: Array<SharedTile<C, KEYS, W>>,
    q: SharedTile<T, ROWS, D>,
    task: SharedTask,
}

impl<T: Float16, C: Element, const D: usize, const W: usize, const ROWS: usize, const KEYS: usize>
    Shared<T, C, D, W, ROWS, KEYS>
{
    /// # Safety
    /// Launched as planned. A barrier follows the writes to Q and to the task before either is read. If Q goes to
    /// registers, it is read before the last stage is first filled.
    #[inline(always)]
    unsafe fn new(shape: MmaTile) -> Self {
        let mut memory = SharedMemory::new(shape.shared_bytes());
        let stages = memory.array(shape.stages);
        // SAFETY: the caller's promise, and the tile's own checks say that Q fits a stage.
        unsafe {
            let q = if shape.q_in_registers() {
                SharedTile::at(stages.chunk(shape.stages - 1, 1).address())
            } else {
                memory.array(1).get(0)
            };
            Self { stages, q, task: memory.array(1).get(0) }
        }
    }
}

/// The first of a warp's rows in the query tile, of its keys in each key tile, and of its columns of V.
#[inline(always)]
fn corner_of_warp(shape: MmaTile, warp: u32) -> (u32, u32, u32) {
    let (warp, column) = (warp / shape.column_warps(), warp % shape.column_warps() * shape.warp_columns());
    (warp / shape.key_warps() * shape.warp_rows, warp % shape.key_warps() * shape.warp_keys, column)
}

/// The CTA's task, and the row of the sequence where this warp's row fragment `m` starts.
#[inline(always)]
fn recall(shape: MmaTile, task: SharedTask, m: usize) -> (Task, u32) {
    let (task, (row, ..)) = (task.read(), corner_of_warp(shape, thread::thread_idx_here() / 32));
    (task, task.item.tile * shape.rows + row + 16 * m as u32)
}

/// The kernel. Its stages hold elements of type `C`. The sizes are in fragments of 16: `D` is the head size, `W` is the
/// width of a stage, `ROWS` and `KEYS` are the CTA's tile, and `M`, `N` and `V` are a warp's rows, keys and columns of V.
/// `PENDING` stages may still be loading when one is needed.
///
/// # Safety
/// Launched as planned, and `params` is the address of `p`.
#[inline(always)]
pub unsafe fn run<
    T: Float16,
    C: Staged<T>,
    const D: usize,
    const W: usize,
    const ROWS: usize,
    const KEYS: usize,
    const M: usize,
    const N: usize,
    const V: usize,
    const PENDING: usize,
>(
    shape: MmaTile,
    p: &MmaParams,
    params: ParamAddress,
) {
    // SAFETY: all threads of the CTA have the same task, and so take the same branches around barriers. The first wait
    // on the ring also covers Q and the task, and the last stage is not filled until after Q has been read.
    let (warp, cta, shared) =
        unsafe { (Warp::current(), Cta::current(), Shared::<T, C, D, W, ROWS, KEYS>::new(shape)) };
    let common = &p.common;
    // SAFETY: launched as planned, and nothing has touched global memory yet.
    let (task, mut loader) = unsafe { start::find_task(shape, p, params, warp) };
    if !task.exists() {
        return;
    }

    // Start loading Q, and key tiles into all stages but one.
    // SAFETY: each stage is read after a wait and a barrier, and that barrier frees the stage that was read before it.
    // Where warps own their keys, each has its own rows of every stage, and after the first tile a barrier of its own will do.
    let mut ring = unsafe { CopyRing::new(shared.stages, cta) };
    // SAFETY: the launch ahead has ended, and nothing else uses Q's memory yet.
    unsafe { load::queries(shape, p, &task, shared.q) };
    let (warp_row, warp_key, warp_column) = corner_of_warp(shape, warp.index());
    let first_row = task.item.tile * shape.rows + warp_row;
    // SAFETY: the launch ahead has ended.
    let extended = unsafe { ExtendedTask::new(common, &p.extensions, &task) };
    let mut extended_mask = None;
    if shape.is_extended() {
        let (mask, unseen) = extended.mask(warp, shape.rows, first_row);
        (extended_mask, loader.unseen) = (Some((mask, extended.v_scale())), unseen);
    }
    let mut load_next_tile = #[inline(always)]
    |ring: &mut CopyRing<SharedTile<C, KEYS, W>, Cta>| {
        // SAFETY: the launch ahead has ended, and the ring gives a free stage.
        ring.fill(
            #[inline(always)]
            |stage| unsafe { loader.load_next((shape, warp), &task, stage) },
        );
    };
    for _ in rolled(0..shape.stages - 1) {
        load_next_tile(&mut ring);
    }
    if thread::thread_idx_x() == 0 {
        // SAFETY: one thread writes it, before the first barrier.
        unsafe { shared.task.write(&task) };
    }

    let has_rows = task.token_and_head(common, first_row).0 < task.item.q_len;
    let mask = Mask::new(common, &task, first_row, shape.warp_rows);
    // SAFETY: a warp's rows lie within the query tile.
    let (q_rows, mut q_registers) =
        (unsafe { shared.q.rows::<M>(warp_row) }, [Operand::<C::Factor, D>::ZERO; M]);
    let (mut softmax, mut output) = ([Softmax::<C::Factor>::EMPTY; M], [Accumulator::<V>::ZERO; M]);
    let (mut carry, mut shelf) = ([Carry::NONE; M], InRegisters::EMPTY);

    // A task of one segment sets nothing aside, so it has nothing to add back after its last key. A tall tile has no
    // register to remember that in, and always looks.
    let may_set_aside = shape.key_warps() == 1 || task.keys.count() > SEGMENT_KEYS;

    let mut first_key = task.keys.start;
    while first_key < task.keys.end {
        cp_async::wait_group::<PENDING>();
        let stage = ring.next_full();
        if load::widens_in_place(shape, p) {
            // SAFETY: this thread's copies into the stage have completed, and the barrier follows.
            unsafe { cache::widen_in_place::<T, C, KEYS, W>(shape, stage) };
        }
        if shape.warps_own_keys() && first_key != task.keys.start {
            warp.sync();
        } else {
            cta.sync();
        }
        // Q arrives with the first key tile. Reading it here, and not before the loop, lets all of the loop's set-up
        // run while both are on their way.
        if shape.q_in_registers() && first_key == task.keys.start {
            for m in 0..M {
                let factors;
                (q_registers[m], factors) = C::queries(warp, q_rows, m);
                if let (Some((mask, _)), true) = (&mut extended_mask, shape.keeps_codes()) {
                    mask.scale_rows(factors);
                }
            }
            cta.sync();
        }
        load_next_tile(&mut ring);

        // A warp with two row fragments has no register to spare for this test.
        if has_rows || M > 1 {
            // SAFETY: a warp's keys and columns lie within the key tile, and the columns start a panel.
            let (k, v) = unsafe {
                let keys = stage.rows::<N>(warp_key);
                (keys.columns::<D>(0), keys.columns::<V>(shape.v_column() + warp_column))
            };

            // S = Q Kᵀ
            let mut scores = [Accumulator::<N>::ZERO; M];
            let q = |m: usize, d: usize| {
                if shape.q_in_registers() {
                    q_registers[m].0[d]
                } else {
                    C::query_fragment(warp, q_rows, m, d)
                }
            };
            C::add_scores(warp, &mut scores, q, k);

            // P = exp(S - max), for 16 rows at a time. Where the maximum rises, O is rescaled.
            let mut probabilities = [Operand::<C::Factor, N>::ZERO; M];
            for m in 0..M {
                if let Some((mask, _)) = &extended_mask {
                    mask.apply(common, &p.extensions, first_key + warp_key, &mut scores[m]);
                } else {
                    let mask = mask.of_tile(common, first_key + warp_key, || recall(shape, shared.task, m));
                    mask.apply(&common.scoring, &mut scores[m]);
                }
                let (rescale, offsets) = softmax[m].update_max(warp, &common.scoring, &mut scores[m]);
                carry[m].rescale(rescale, &mut output[m]);
                softmax[m].exponentiate(&common.scoring, &mut scores[m], offsets);
                probabilities[m] = scores[m].rounded();
            }

            // O += P V
            C::add_output(warp, &mut output, &probabilities, v);
        }
        first_key += shape.keys;

        let keys_left = task.keys.end.saturating_sub(first_key);
        let more_follow = segment_ends(keys_left, shape.keys);
        if more_follow | ((keys_left == 0) & may_set_aside) {
            for m in 0..M {
                if shape.key_warps() > 1 {
                    carry[m].end_segment(warp, &mut shelf, &mut output[m], more_follow);
                } else {
                    // SAFETY: no other warp has these columns of these rows, which are stored after the loop.
                    let mut shelf =
                        unsafe { InResult::new(common, || recall(shape, shared.task, m), warp_column) };
                    carry[m].end_segment(warp, &mut shelf, &mut output[m], more_follow);
                }
            }
        }
    }
    ring.drain();
    cta.sync();

    if let Some((_, v_scale)) = extended_mask.filter(|_| p.extensions.is_fp8 != 0) {
        output[0].scale_rows([v_scale; 2]);
    }
    let (task, first_row) = recall(shape, shared.task, 0);
    if shape.key_warps() > 1 {
        // Partial results carry the gain of `T`'s probabilities, whichever type the MMAs took.
        let gain = |dtype| (1 << probability_gain_log2(dtype)) as f32;
        let (mut statistics, regain) = (softmax[0].whole_rows(warp), gain(T::DTYPE) / gain(C::Factor::DTYPE));
        if regain != 1.0 {
            output[0].scale_rows([regain; 2]);
            (statistics[0].sum, statistics[1].sum) = (statistics[0].sum * regain, statistics[1].sum * regain);
        }
        // SAFETY: every CTA of the cluster comes here, and the barrier above ended this one's use of its stages.
        unsafe { reduce::store::<T, V>(shape, p, (warp, cta), &task, statistics, &output[0]) };
    } else if task.token_and_head(common, first_row).0 < task.item.q_len {
        for m in 0..M {
            let (rows, statistics) = ((task, first_row + 16 * m as u32), softmax[m].whole_rows(warp));
            // SAFETY: no other warp has these columns of these rows.
            unsafe {
                epilogue::store_columns::<T, V>(common, warp, rows, warp_column, statistics, &mut output[m])
            };
        }
    }
}
