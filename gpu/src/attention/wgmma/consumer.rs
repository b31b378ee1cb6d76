//! The warpgroups that multiply.
//!
//! They take turns at the tensor cores, so that one's softmax runs under another's products. Each also
//! starts a block's scores together with the previous block's output, and computes the softmax under that.

use super::{Block, Task};
use crate::attention::epilogue;
use crate::attention::mask::Mask;
use crate::attention::softmax::Softmax;
use crate::ptx::thread;
use crate::ptx::warp::sync_warp;
use crate::ptx::wgmma::Accumulator;
use crate::tile::{Element, Operand, Stage, Sums, warpgroup};

struct Consumer<'a, T, const D: usize, const N: usize> {
    block: Block<'a, T, D, N>,
    /// Among the consumer warps.
    warp: u32,
    q_stage: Stage,
    q: Operand<T, D>,
    scores: Sums<N>,
    /// The last block's weights, which have yet to meet their V.
    weights: Operand<T, N>,
    out: Sums<D>,
    /// Whether `out` holds any of the current tile.
    started: bool,
}

/// Works through the block's tasks.
///
/// # Safety
/// Launched as planned; every consumer warp calls it, with its number among them. All make the same number
/// of turns, and each stage is released once, after the product that reads it has ended.
#[inline(always)]
pub unsafe fn run<T: Element, const D: usize, const N: usize>(mut block: Block<T, D, N>, warp: u32)
where
    [[f32; 8]; D]: Accumulator,
    [[f32; 8]; N]: Accumulator,
{
    let Some(mut task) = block.task() else { return };
    let (shape, p, q_stage) = (block.shape, &block.p.common, block.queries.current());
    let mut this = Consumer {
        block,
        warp,
        q_stage,
        q: Operand::ZERO,
        scores: Sums::ZERO,
        weights: Operand::ZERO,
        out: Sums::ZERO,
        started: false,
    };
    if warp / 4 == shape.consumers() - 1 {
        this.pass_turn();
    }
    let first_row = |task: &Task| task.work.item.tile * shape.rows + 16 * warp;
    let (mut mask, mut softmax) = (Mask::new(p, &task.work, first_row(&task), task.keys[1]), Softmax::EMPTY);

    this.take_q();
    let k = this.start_scores();
    this.pass_turn();
    warpgroup::wait::<0>();
    this.weigh(&task, &mask, &mut softmax, k, task.last_block);
    this.weights = this.scores.rounded();
    loop {
        let mut first_key = task.last_block;
        while first_key != task.keys[0] {
            first_key -= shape.keys;
            let rescale = this.turn(&task, &mask, &mut softmax, first_key);
            this.started = true;
            if let Some(factors) = rescale {
                this.out.scale_rows(factors);
            }
        }
        let Some(next) = this.block.task() else { break };
        let finished = core::mem::replace(&mut softmax, Softmax::EMPTY);
        mask = Mask::new(p, &next.work, first_row(&next), next.keys[1]);
        this.take_q();
        this.turn(&next, &mask, &mut softmax, next.last_block);
        epilogue::store::<T, D>(p, &task.work, first_row(&task), finished, &this.out);
        sync_warp();
        (task, this.started) = (next, false);
    }
    warpgroup::settle_operand(&mut this.weights);
    let v = this.start_output();
    this.end_output(v);
    epilogue::store::<T, D>(p, &task.work, first_row(&task), softmax, &this.out);
    sync_warp();
    if warp / 4 == 0 {
        this.await_turn();
    }
}

impl<T: Element, const D: usize, const N: usize> Consumer<'_, T, D, N>
where
    [[f32; 8]; D]: Accumulator,
    [[f32; 8]; N]: Accumulator,
{
    /// # Safety
    /// Collective over the warpgroup, and alternates with [`Self::pass_turn`].
    #[inline(always)]
    unsafe fn await_turn(&self) {
        if self.block.shape.turns {
            thread::bar_sync(1 + self.warp / 4, 256);
        }
    }

    /// # Safety
    /// As [`Self::await_turn`].
    #[inline(always)]
    unsafe fn pass_turn(&self) {
        let next = self.warp / 4 + 1;
        if self.block.shape.turns {
            thread::bar_arrive(if next == self.block.shape.consumers() { 1 } else { 1 + next }, 256);
        }
    }

    /// Waits for the next tile's Q.
    ///
    /// # Safety
    /// As [`run`], and the last product with the old Q has ended.
    #[inline(always)]
    unsafe fn take_q(&mut self) {
        self.q_stage = self.block.queries.next_full();
        if self.block.shape.q_in_registers {
            let tile = self.block.q_tile(self.q_stage, 16 * self.warp);
            for k in 0..D {
                self.q.0[k] = tile.left_block(0, k);
            }
        }
    }

    /// Waits for the next K and for this warpgroup's turn, and starts `Q Kᵀ`.
    ///
    /// # Safety
    /// As [`run`].
    #[inline(always)]
    unsafe fn start_scores(&mut self) -> Stage {
        let stage = self.block.ring.next_full();
        self.await_turn();
        let k = self.block.kv_tile(stage);
        if self.block.shape.q_in_registers {
            warpgroup::mma_abt(&mut self.scores, &self.q, k, false);
        } else {
            warpgroup::mma_abt(
                &mut self.scores,
                &self.block.q_tile(self.q_stage, self.warp / 4 * 64),
                k,
                false,
            );
        }
        stage
    }

    /// Waits for the next V, and starts multiplying the weights by it.
    ///
    /// # Safety
    /// As [`run`].
    #[inline(always)]
    unsafe fn start_output(&mut self) -> Stage {
        let stage = self.block.ring.next_full();
        warpgroup::mma_ab(&mut self.out, &self.weights, self.block.kv_tile(stage), self.started);
        stage
    }

    /// # Safety
    /// As [`run`], after [`Self::start_output`].
    #[inline(always)]
    unsafe fn end_output(&mut self, v: Stage) {
        warpgroup::wait::<0>();
        warpgroup::settle(&mut self.out);
        self.block.ring.release(v);
    }

    /// Turns finished scores into weights, in place, and returns any factors for the output.
    ///
    /// # Safety
    /// As [`run`], and the product that read `k` has ended.
    #[inline(always)]
    unsafe fn weigh(
        &mut self,
        task: &Task,
        mask: &Mask,
        softmax: &mut Softmax,
        k: Stage,
        first_key: u32,
    ) -> Option<[f32; 2]> {
        let (block, p) = (&self.block, &self.block.p.common);
        warpgroup::settle(&mut self.scores);
        block.ring.release(k);
        // Q in registers has been read once a product has used it; else it is needed to the last block.
        let last_use = if block.shape.q_in_registers { task.last_block } else { task.keys[0] };
        block.queries.release_if(self.q_stage, first_key == last_use);
        mask.apply(p, &task.work, &mut self.scores, first_key);
        let (offsets, rescale) = softmax.raise(&p.scoring, &mut self.scores);
        softmax.exponentiate(&p.scoring, &mut self.scores, offsets);
        rescale
    }

    /// One turn: the weights for the block at `first_key`, and the output of the block before it.
    ///
    /// # Safety
    /// As [`run`]. The new weights replace the old only when the product that reads those has ended.
    #[inline(always)]
    unsafe fn turn(
        &mut self,
        task: &Task,
        mask: &Mask,
        softmax: &mut Softmax,
        first_key: u32,
    ) -> Option<[f32; 2]> {
        warpgroup::settle_operand(&mut self.weights);
        warpgroup::settle(&mut self.out);
        let k = self.start_scores();
        let v = self.start_output();
        self.pass_turn();
        warpgroup::wait::<1>();
        let rescale = self.weigh(task, mask, softmax, k, first_key);
        warpgroup::settle(&mut self.scores);
        self.end_output(v);
        self.weights = self.scores.rounded();
        rescale
    }
}
