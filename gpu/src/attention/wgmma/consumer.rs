//! The warpgroups that multiply.
//!
//! They take turns, mostly at the tensor cores, so that one's softmax runs under another's products. Each also
//! starts a block's scores together with the previous block's output, and computes the softmax under that.

use super::task::Task;
use super::{Block, STARTED};
use crate::abi::attention::Turns;
use crate::attention::epilogue;
use crate::attention::mask::{Mask, Seen};
use crate::attention::softmax::{Raised, Softmax};
use crate::old_tile::{Element, Operand, Stage, Sums, warpgroup};
use crate::ptx::warp::sync_warp;
use crate::ptx::wgmma::Width as Accumulator;
use crate::ptx::{math, thread};

/// A warp's place in the stream of key blocks.
#[derive(Clone, Copy)]
struct Cursor {
    task: Stage,
    /// False past the last task.
    live: bool,
    /// Whether this is the first block of its task.
    opening: bool,
    first_key: u32,
    /// The first key of the task's final block.
    final_key: u32,
    mask: Mask,
}

struct Consumer<'a, T, const D: usize, const N: usize> {
    block: Block<'a, T, D, N>,
    /// Among the consumer warps.
    warp: u32,
    q_stage: Stage,
    q: Operand<T, D>,
    scores: Sums<N>,
    /// The previous block's weights, which have yet to meet their V.
    weights: Operand<T, N>,
    out: Sums<D>,
}

/// Works through the block's tasks, a turn for each block of keys and one more.
///
/// # Safety
/// Launched as planned; every consumer warp calls it, with its number among them. All make the same turns.
/// Each stage is released once, and each register written, only after the products that read it have ended.
/// If there is a task, the first warpgroup arrives at [`STARTED`] once.
#[inline(always)]
pub unsafe fn run<T: Element, const D: usize, const N: usize>(block: Block<T, D, N>, warp: u32)
where
    [[f32; 8]; D]: Accumulator,
    [[f32; 8]; N]: Accumulator,
{
    let (shape, q_stage) = (block.shape, block.queries.current());
    let mut this = Consumer {
        block,
        warp,
        q_stage,
        q: Operand::ZERO,
        scores: Sums::ZERO,
        weights: Operand::ZERO,
        out: Sums::ZERO,
    };
    let mut at = this.open_task();
    if !at.live {
        return;
    }
    if warp / 4 == shape.consumers() - 1 {
        this.pass_turn(shape.turns(), 0);
    }
    let seen = this.seen(&at);
    this.take_queries();
    let k = this.start_scores();
    if warp < 4 {
        thread::bar_arrive(STARTED[0], STARTED[1]);
    }
    this.pass_turn(Turns::Products, 0);
    warpgroup::wait::<0>();
    let mut softmax = Softmax::EMPTY;
    this.weigh(&at, seen, &mut softmax, k);

    loop {
        this.weights = this.scores.rounded();
        warpgroup::settle_operand(&mut this.weights);
        let (before, finished) = (at, softmax);
        if at.first_key == at.final_key {
            (at, softmax) = (this.open_task(), Softmax::EMPTY);
            if at.live {
                this.take_queries();
            }
        } else {
            (at.first_key, at.opening) = (at.first_key - shape.keys, false);
        }
        warpgroup::settle(&mut this.out);
        let (v, raised) = if at.live {
            let k = this.start_scores();
            let v = this.start_output(&before);
            this.pass_turn(Turns::Products, 0);
            warpgroup::wait::<1>();
            (v, this.weigh(&at, this.seen(&at), &mut softmax, k))
        } else {
            (this.start_output(&before), Raised::NOTHING)
        };
        // In the same basic block as the exponentials, ptxas would move this wait above them. It must not
        // go under `rescale`, which differs between the warps of a warpgroup.
        warpgroup::wait::<0>();
        warpgroup::settle(&mut this.out);
        this.block.values.release(v);
        if at.opening {
            this.close_task(before.task, finished);
        } else if raised.rescale {
            this.out.scale_rows(raised.factors);
        }
        if !at.live {
            break;
        }
    }
    if warp / 4 == 0 {
        this.await_turn(shape.turns());
    }
}

impl<T: Element, const D: usize, const N: usize> Consumer<'_, T, D, N>
where
    [[f32; 8]; D]: Accumulator,
    [[f32; 8]; N]: Accumulator,
{
    /// Waits for this warpgroup's turn, if turns are taken `at` this.
    ///
    /// # Safety
    /// Collective over the warpgroup, and alternates with [`Self::pass_turn`].
    #[inline(always)]
    unsafe fn await_turn(&self, at: Turns) {
        if at == self.block.shape.turns() && at != Turns::None {
            thread::bar_sync(1 + self.warp / 4, 256);
        }
    }

    /// Ends the turn once `zero` is known. Only such a dependence keeps ptxas from ending it early.
    ///
    /// # Safety
    /// As [`Self::await_turn`].
    #[inline(always)]
    unsafe fn pass_turn(&self, at: Turns, zero: u32) {
        let next = self.warp / 4 + 1;
        if at == self.block.shape.turns() && at != Turns::None {
            thread::bar_arrive(zero + if next == self.block.shape.consumers() { 1 } else { 1 + next }, 256);
        }
    }

    /// A task, and the first of this warp's rows in it.
    ///
    /// # Safety
    /// This warp holds the stage.
    #[inline(always)]
    unsafe fn task(&self, stage: Stage) -> (Task, u32) {
        let task = Task::read(self.block.slot(stage));
        (task, task.work.item.tile * self.block.shape.rows + 16 * self.warp)
    }

    /// # Safety
    /// This warp holds the cursor's task.
    #[inline(always)]
    unsafe fn seen(&self, at: &Cursor) -> Seen {
        at.mask.seen::<N>(&self.block.p.common, at.first_key, || {
            let (task, first_row) = self.task(at.task);
            (task.work, first_row, task.keys[1])
        })
    }

    /// Waits for the new task's Q.
    ///
    /// # Safety
    /// As [`run`], and the last product with the old Q has ended.
    #[inline(always)]
    unsafe fn take_queries(&mut self) {
        self.q_stage = self.block.queries.next_full();
        if self.block.shape.q_in_registers {
            let tile = self.block.q_tile(self.q_stage, 16 * self.warp);
            for k in 0..D {
                self.q.0[k] = tile.left_block(0, k);
            }
        }
    }

    /// Waits for the next task.
    ///
    /// # Safety
    /// As [`run`].
    #[inline(always)]
    unsafe fn open_task(&mut self) -> Cursor {
        let stage = self.block.tasks.next_full();
        let (task, first_row) = self.task(stage);
        let mask = Mask::new(&self.block.p.common, &task.work, [first_row, first_row + 15], task.keys[1]);
        Cursor {
            task: stage,
            live: task.exists(),
            opening: true,
            first_key: task.last_block,
            final_key: task.keys[0],
            mask,
        }
    }

    /// Stores the output, and gives the task back.
    ///
    /// # Safety
    /// As [`run`], and the task's last product has ended.
    #[inline(always)]
    unsafe fn close_task(&mut self, stage: Stage, softmax: Softmax) {
        let (task, first_row) = self.task(stage);
        epilogue::store::<T, D>(&self.block.p.common, &task.work, first_row, softmax, &self.out);
        sync_warp();
        self.block.tasks.release(stage);
    }

    /// Waits for the next K and for this warpgroup's turn, and starts `Q Kᵀ`.
    ///
    /// # Safety
    /// As [`run`].
    #[inline(always)]
    unsafe fn start_scores(&mut self) -> Stage {
        let stage = self.block.keys.next_full();
        self.await_turn(Turns::Products);
        let k = self.block.kv_tile(false, stage);
        if self.block.shape.q_in_registers {
            warpgroup::mma_abt(&mut self.scores, &self.q, k, false);
        } else {
            // A zero that seems to vary keeps Q's many descriptors from being held all through the loop.
            let row = self.warp / 4 * 64 + (math::opaque(stage.index) & 0x100);
            warpgroup::mma_abt(&mut self.scores, &self.block.q_tile(self.q_stage, row), k, false);
        }
        stage
    }

    /// Waits for the V of the block at `at`, and starts multiplying the weights by it.
    ///
    /// # Safety
    /// As [`run`].
    #[inline(always)]
    unsafe fn start_output(&mut self, at: &Cursor) -> Stage {
        let stage = self.block.values.next_full();
        warpgroup::mma_ab(&mut self.out, &self.weights, self.block.kv_tile(true, stage), !at.opening);
        stage
    }

    /// Turns finished scores into weights, in place.
    ///
    /// # Safety
    /// As [`run`], and the product that read `k` has ended.
    #[inline(always)]
    unsafe fn weigh(&mut self, at: &Cursor, seen: Seen, softmax: &mut Softmax, k: Stage) -> Raised {
        let (block, p) = (&self.block, &self.block.p.common);
        warpgroup::settle(&mut self.scores);
        block.keys.release(k);
        // Q in registers has been read once a product has used it; else it is needed to the final block.
        block.queries.release_if(
            self.q_stage,
            if block.shape.q_in_registers { at.opening } else { at.first_key == at.final_key },
        );
        let mut scores = self.scores;
        seen.apply(p, &mut scores);
        self.await_turn(Turns::Softmax);
        let raised = softmax.raise(&p.scoring, &mut scores);
        softmax.exponentiate(&p.scoring, &mut scores, raised.offsets);
        warpgroup::settle(&mut scores);
        // No weight is negative.
        self.pass_turn(Turns::Softmax, (softmax.0[0].sum + softmax.0[1].sum < 0.0) as u32);
        self.scores = scores;
        raised
    }
}
