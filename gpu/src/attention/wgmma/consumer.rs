//! The warpgroups that compute: the main loop of attention on Hopper.
//!
//! Two kinds of overlap keep the tensor cores busy, both as in FlashAttention-3. Within a warpgroup, the softmax of one
//! key tile runs under the `P V` of the tile before it. Between warpgroups, a ping-pong schedule puts one's softmax
//! under another's MMAs.
//!
//! The key tiles of all of a CTA's tasks form one stream. The tile before a task's first is the previous task's last,
//! so the pipeline does not drain between tasks.

use super::schedule::last_key_tile;
use super::{FIRST_TILES_THREADS, Pipeline};
use crate::abi::Matrix;
use crate::abi::attention::{Common, Extensions, Phase, WgmmaTile};
use crate::attention::carry::{Carry, InResult, segment_ends};
use crate::attention::epilogue;
use crate::attention::extensions::{ExtendedMask, ExtendedTask};
use crate::attention::mask::{Mask, TileMask};
use crate::attention::softmax::{Rescale, Softmax};
use crate::attention::task::{SharedTask, Task};
use crate::tile::compiler::zero_varying_with;
use crate::tile::{
    Accumulator, Barrier, Consumer, Float16, InFlight, Operand, PingPong, SharedTile, StageRef, Team, Warp,
    Warpgroup, Width,
};

/// Computes all of the CTA's tasks, for this warp's 16 rows of each query tile.
///
/// # Safety
/// Launched as planned. Every consumer warp calls it once the rings are published, numbered among the consumers.
#[inline(always)]
pub unsafe fn run<T: Float16, const D: usize, const V: usize, const R: usize, const N: usize>(
    pipeline: Pipeline<T, D, V, R, N>,
    warp: Warp,
) where
    [[f32; 8]; V]: Width,
    [[f32; 8]; N]: Width,
{
    let (shape, p) = (pipeline.tile, &pipeline.p.common);
    // SAFETY: all consumer warps go through the same key tiles, so they make the same MMAs and waits, and the
    // warpgroups stay in rotation. Each stage is released once, after the wait for the last MMA that reads it. A task
    // is released after its rows are stored, and those are this warp's alone.
    let (warpgroup, mut tasks, mut queries, mut keys, mut values, mma_ping_pong, softmax_ping_pong) = unsafe {
        let warpgroup = Warpgroup::of(warp);
        // Only one phase has a ping-pong. The other gets one of a single member, which does nothing.
        let ping_pong =
            |phase| PingPong::new(warpgroup, if shape.ping_pong() == phase { shape.consumers() } else { 1 });
        (
            warpgroup,
            Tasks { ring: pipeline.tasks.consumer(warp), shape, p, extensions: &pipeline.p.extensions, warp },
            Queries::new(pipeline.queries.consumer(warp), shape, warp),
            pipeline.keys.consumer(warp),
            pipeline.values.consumer(warp),
            ping_pong(Phase::Mma),
            ping_pong(Phase::Softmax),
        )
    };
    // Turns scores into P = exp(S - max) in place, and says how O must be rescaled.
    let update_softmax = #[inline(always)]
    |softmax: &mut Softmax<T>, scores: &mut Accumulator<N>| {
        softmax_ping_pong.wait();
        let rescale = softmax.update(warp, &p.scoring, scores);
        scores.fence();
        // The dependency on the sum keeps ptxas from releasing the next warpgroup before the exponentials are done.
        softmax_ping_pong.pass_after(softmax.lane_sum());
        rescale
    };

    let mut tile = tasks.open_next();
    if !tile.exists {
        return;
    }
    mma_ping_pong.start();
    softmax_ping_pong.start();

    // The very first key tile has no tile before it: only S = Q Kᵀ, and its softmax.
    let mask = tasks.mask(&tile);
    queries.wait_for_next();
    let k = keys.wait();
    mma_ping_pong.wait();
    let first_scores = queries.start_qk(warpgroup, k, Accumulator::ZERO);
    if warpgroup.index() == 0 && !shape.is_extended {
        // SAFETY: there is a task, so the warp that loads V is the barrier's other party.
        unsafe { Barrier::FirstTiles.arrive(FIRST_TILES_THREADS) };
    }
    mma_ping_pong.pass();
    let mut scores = first_scores.wait();
    keys.release(k);
    queries.release_if_done(&tile);
    tasks.apply(mask, &tile, &mut scores);
    let (mut softmax, mut output, mut carry) = (Softmax::EMPTY, Accumulator::<V>::ZERO, Carry::NONE);
    update_softmax(&mut softmax, &mut scores);

    while tile.exists {
        // The softmax left P in `scores`. Round it, and move on to the next key tile, which may open another task.
        let probabilities = scores.rounded::<T>().fenced();
        let (previous, previous_softmax) = (tile, softmax);
        if previous.closes_task() {
            (tile, softmax) = (tasks.open_next(), Softmax::EMPTY);
            if tile.exists {
                queries.wait_for_next();
            }
        } else {
            tile = previous.next_in_task(shape);
        }

        // O += P V for the previous tile. A task's first tile overwrites O instead.
        let accumulator = warpgroup.hand_over(output);
        let start_pv = #[inline(always)]
        || {
            let v = values.wait();
            (v, warpgroup.mma_ab_add_if(accumulator, !previous.opens_task, &probabilities, *v))
        };
        let (v, next_output, rescale) = if tile.exists {
            // Start S = Q Kᵀ for this tile, and behind it the previous tile's P V.
            let k = keys.wait();
            mma_ping_pong.wait();
            let next_scores = queries.start_qk(warpgroup, k, scores);
            let (v, next_output) = start_pv();
            mma_ping_pong.pass();

            // This tile's softmax runs under that P V.
            scores = next_scores.wait_ahead_of(&next_output);
            let mask = tasks.mask(&tile);
            keys.release(k);
            queries.release_if_done(&tile);
            tasks.apply(mask, &tile, &mut scores);
            (v, next_output, update_softmax(&mut softmax, &mut scores))
        } else {
            // The stream has ended, and only the last P V is left.
            let (v, next_output) = start_pv();
            (v, next_output, Rescale::NONE)
        };
        // This wait stands after the branch, so that it begins a basic block. In the same block as the softmax, ptxas
        // would hoist it above the exponentials.
        output = next_output.wait();
        values.release(v);

        // O is now complete if its task has ended. Otherwise it follows this tile's new running maximum.
        let previous_task_has_ended = tile.opens_task; // Also past the last task.
        let segment_has_ended = segment_ends(previous.first_key - previous.task_start, shape.keys);
        // The usual key tile gets past all that follows with one branch.
        if !(previous_task_has_ended | segment_has_ended | rescale.factors().is_some()) {
            continue;
        }
        // After a long run of keys, set O's leading bits aside (see `carry`). At a task's end, add back any that were.
        if segment_has_ended | (previous_task_has_ended & carry.holds_any(warp)) {
            carry.end_segment(warp, &mut tasks.shelf(&previous), &mut output, segment_has_ended);
        }
        if previous_task_has_ended {
            tasks.close(&previous, &previous_softmax, &mut output);
        } else {
            carry.rescale(rescale, &mut output);
        }
    }
    mma_ping_pong.finish(0);
    softmax_ping_pong.finish(0);
}

/// A place in the stream of key tiles. A task's tiles come from its last keys to its first.
#[derive(Clone, Copy)]
struct KeyTile {
    task: StageRef<SharedTask>,
    /// False past the last task.
    exists: bool,
    /// Whether it is the first of its task to be computed. This is also true past the last task.
    opens_task: bool,
    first_key: u32,
    /// Where the task's keys start.
    task_start: u32,
    mask: Mask,
    /// It takes the place of `mask` in an extended kernel.
    extended_mask: Option<ExtendedMask>,
}

impl KeyTile {
    #[inline(always)]
    fn closes_task(&self) -> bool {
        self.first_key == self.task_start
    }

    #[inline(always)]
    fn next_in_task(self, shape: WgmmaTile) -> Self {
        Self { first_key: self.first_key - shape.keys, opens_task: false, ..self }
    }
}

/// A consumer warp's view of the CTA's tasks. Only [`run`] makes one, under the contract that it states there.
struct Tasks<'a> {
    ring: Consumer<SharedTask>,
    shape: WgmmaTile,
    p: &'a Common,
    extensions: &'a Extensions,
    warp: Warp,
}

impl Tasks<'_> {
    /// A task, and the first of this warp's rows in its sequence.
    #[inline(always)]
    fn read(&self, stage: StageRef<SharedTask>) -> (Task, u32) {
        let task = stage.read();
        (task, task.item.tile * self.shape.rows + 16 * self.warp.index())
    }

    /// Waits for the next task, and gives its first key tile.
    #[inline(always)]
    fn open_next(&mut self) -> KeyTile {
        let stage = self.ring.wait();
        let (task, first_row) = self.read(stage);
        KeyTile {
            task: stage,
            exists: task.exists(),
            opens_task: true,
            first_key: last_key_tile(self.shape, task.keys),
            task_start: task.keys.start,
            mask: Mask::new(self.p, &task, first_row, 16),
            extended_mask: self.shape.is_extended.then(
                #[inline(always)]
                || {
                    let treeless = Extensions {
                        tree: Matrix { address: 0, ..self.extensions.tree },
                        ..*self.extensions
                    };
                    // SAFETY: launched as planned, and even the task that ends the stream names a sequence and a head that exist.
                    unsafe { ExtendedTask::new(self.p, &treeless, &task) }
                        .mask(self.warp, self.shape.rows, first_row)
                        .0
                },
            ),
        }
    }

    #[inline(always)]
    fn mask<const N: usize>(&self, tile: &KeyTile) -> TileMask<N> {
        if self.shape.is_extended {
            return TileMask::ALL;
        }
        tile.mask.of_tile(self.p, tile.first_key, || self.read(tile.task))
    }

    /// Turns the dot products of a key tile into its masked scores.
    #[inline(always)]
    fn apply<const N: usize>(&self, mask: TileMask<N>, tile: &KeyTile, scores: &mut Accumulator<N>) {
        match &tile.extended_mask {
            Some(extended) => extended.apply(self.p, self.extensions, tile.first_key, scores),
            None => mask.apply(&self.p.scoring, scores),
        }
    }

    #[inline(always)]
    fn shelf(&self, tile: &KeyTile) -> InResult<'_, impl Fn() -> (Task, u32)> {
        // SAFETY: launched as planned, each warp has its own 16 rows of the task, and adds back what it set aside before it closes.
        unsafe { InResult::new(self.p, || self.read(tile.task), 0) }
    }

    /// Stores the output of the task that `last` closed, and gives the task's stage back.
    #[inline(always)]
    fn close<T: Float16, const D: usize>(
        &self,
        last: &KeyTile,
        softmax: &Softmax<T>,
        output: &mut Accumulator<D>,
    ) {
        if self.shape.is_extended && self.extensions.is_fp8 != 0 {
            let task = last.task.read();
            // SAFETY: launched as planned, and the task is one of the schedule's.
            let v_scale = unsafe { ExtendedTask::new(self.p, self.extensions, &task) }.v_scale();
            output.scale_rows([v_scale; 2]);
        }
        // SAFETY: launched as planned, and each warp has its own 16 rows of the task.
        unsafe { epilogue::store(self.p, self.warp, self.read(last.task), softmax, output) };
        self.warp.sync();
        self.ring.release(last.task);
    }
}

/// The current task's Q. Where there are registers to spare it moves into them, and otherwise it stays in its stage.
struct Queries<T, const R: usize, const D: usize> {
    ring: Consumer<SharedTile<T, R, D>>,
    stage: StageRef<SharedTile<T, R, D>>,
    registers: Operand<T, D>,
    in_registers: bool,
    warp: Warp,
}

impl<T: Float16, const R: usize, const D: usize> Queries<T, R, D> {
    /// # Safety
    /// `warp` is numbered among the consumers. Each task begins with [`Self::wait_for_next`], once the last MMA with
    /// the old Q has ended.
    #[inline(always)]
    unsafe fn new(ring: Consumer<SharedTile<T, R, D>>, shape: WgmmaTile, warp: Warp) -> Self {
        // SAFETY: the stage is not read before the first wait.
        let stage = unsafe { ring.peek() };
        Self { ring, stage, registers: Operand::ZERO, in_registers: shape.q_in_registers, warp }
    }

    #[inline(always)]
    fn wait_for_next(&mut self) {
        self.stage = self.ring.wait();
        if self.in_registers {
            // SAFETY: the tile has 16 rows for each consumer warp.
            let own_rows = unsafe { self.stage.rows::<1>(16 * self.warp.index()) };
            self.registers = own_rows.operand(self.warp, 0);
        }
    }

    /// Starts `Q Kᵀ` for the warpgroup's 64 rows, reusing the registers of `old_scores`.
    #[inline(always)]
    fn start_qk<const N: usize>(
        &self,
        warpgroup: Warpgroup,
        k: StageRef<SharedTile<T, N, D>>,
        old_scores: Accumulator<N>,
    ) -> InFlight<Accumulator<N>, N>
    where
        [[f32; 8]; N]: Width,
    {
        if self.in_registers {
            return warpgroup.mma_abt_over(old_scores, &self.registers, *k);
        }
        // SAFETY: the tile has 64 rows for each consumer warpgroup.
        let own_rows = unsafe { self.stage.rows::<4>(64 * warpgroup.index() + zero_varying_with(k.index)) };
        warpgroup.mma_abt_over(old_scores, &own_rows, *k)
    }

    /// Gives Q's stage back if it is no longer needed, now that the scores of `tile` are complete.
    #[inline(always)]
    fn release_if_done(&self, tile: &KeyTile) {
        self.ring
            .release_if(self.stage, if self.in_registers { tile.opens_task } else { tile.closes_task() });
    }
}
