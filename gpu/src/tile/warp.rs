//! What the 32 lanes of a warp do together: `mma.sync`, reductions and shuffles.

use super::{Accumulator, Float16, LeftFragment, Operand, RightFragment, SharedTile, Team};
use crate::ptx::warp::{self, lane_id};
use crate::ptx::{math, mma, thread};

/// The running warp, and the proof that its lanes act together.
#[derive(Clone, Copy)]
pub struct Warp {
    index: u32,
}

impl Team for Warp {
    #[inline(always)]
    fn sync(self) {
        // SAFETY: the warp is converged.
        unsafe { warp::sync_warp() }
    }
}

impl Warp {
    /// # Safety
    /// All 32 lanes make this call together, and likewise every call that takes the result or a copy of it.
    #[inline(always)]
    pub unsafe fn current() -> Self {
        Self { index: Self { index: 0 }.uniform(thread::thread_idx_x() / 32) }
    }

    /// This warp's place in its CTA, less any that were [skipped](Self::numbered_after).
    #[inline(always)]
    pub fn index(self) -> u32 {
        self.index
    }

    /// The same warp, numbered among those that follow the first `warps`.
    #[inline(always)]
    pub fn numbered_after(self, warps: u32) -> Self {
        Self { index: self.index - warps }
    }

    /// `value`, which is the same in all lanes, in a form that ptxas knows to be so. Only then does it keep what
    /// follows from it in uniform registers, where wgmma and TMA take their operands.
    #[inline(always)]
    pub fn uniform(self, value: u32) -> u32 {
        self.shuffle(value, 0)
    }

    /// The value of lane `lane`.
    #[inline(always)]
    pub fn shuffle(self, value: u32, lane: u32) -> u32 {
        // SAFETY: the warp is converged.
        unsafe { warp::shuffle_idx(value, lane) }
    }

    /// The value of the lane whose number differs from this one's in the bits of `mask`.
    #[inline(always)]
    pub fn shuffle_xor(self, value: u32, mask: u32) -> u32 {
        // SAFETY: the warp is converged.
        unsafe { warp::shuffle_xor(value, mask) }
    }

    /// True in one lane, always the same. Hopper only.
    #[inline(always)]
    pub fn elect(self) -> bool {
        // SAFETY: the warp is converged.
        unsafe { warp::elect() }
    }

    #[inline(always)]
    pub fn any(self, predicate: bool) -> bool {
        // SAFETY: the warp is converged.
        unsafe { warp::any(predicate) }
    }

    /// A bit for each lane.
    #[inline(always)]
    pub fn ballot(self, predicate: bool) -> u32 {
        // SAFETY: the warp is converged.
        unsafe { warp::ballot(predicate) }
    }

    /// Combines the values of each `LANES` adjacent lanes, and gives all of them the result.
    #[inline(always)]
    pub fn reduce<const LANES: u32>(self, mut value: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
        for step in 0..const { LANES.ilog2() } {
            value = combine(value, f32::from_bits(self.shuffle_xor(value.to_bits(), 1 << step)));
        }
        value
    }

    /// The largest value of each `LANES` adjacent lanes. Four lanes hold a row of a fragment.
    #[inline(always)]
    pub fn max<const LANES: u32>(self, value: f32) -> f32 {
        self.reduce::<LANES>(value, math::max)
    }

    /// The sum over each `LANES` adjacent lanes.
    #[inline(always)]
    pub fn sum<const LANES: u32>(self, value: f32) -> f32 {
        self.reduce::<LANES>(value, |a, b| a + b)
    }

    /// The largest integer of all lanes, in one instruction.
    #[inline(always)]
    pub fn max_u32(self, value: u32) -> u32 {
        // SAFETY: the warp is converged.
        unsafe { warp::reduce_max(value) }
    }

    /// The wrapping sum of all lanes' integers, in one instruction.
    #[inline(always)]
    pub fn sum_u32(self, value: u32) -> u32 {
        // SAFETY: the warp is converged.
        unsafe { warp::reduce_add(value) }
    }

    /// The sum of `value` over the lanes below this one, and over all lanes. Both saturate.
    #[inline(always)]
    pub fn prefix_sum(self, value: u32) -> (u32, u32) {
        let mut through = value;
        for step in 0..5 {
            // SAFETY: the warp is converged.
            let below = unsafe { warp::shuffle_up(through, 1 << step) };
            through = through.saturating_add(if lane_id() >= 1 << step { below } else { 0 });
        }
        (through - value, self.uniform(self.shuffle(through, 31)))
    }

    /// Transposes words within each four lanes: lane `i` gets word `i` of all four. That turns a packed fragment into
    /// 16 contiguous bytes for each lane, at [`chunk_row`](super::chunk_row) and [`chunk_column`](super::chunk_column).
    #[inline(always)]
    pub fn row_chunk(self, [a, b, c, d]: [u32; 4]) -> [u32; 4] {
        let exchange = |low: u32, high: u32, lanes: u32| {
            let upper = lane_id() & lanes != 0;
            let received = self.shuffle_xor(if upper { low } else { high }, lanes);
            if upper { (received, high) } else { (low, received) }
        };
        let ((a, b), (c, d)) = (exchange(a, b, 1), exchange(c, d, 1));
        let ((a, c), (b, d)) = (exchange(a, c, 2), exchange(b, d, 2));
        [a, b, c, d]
    }

    /// Adds `left * right` to column group `group` of `accumulator`.
    #[inline(always)]
    pub fn mma_group<T: Float16, const W: usize>(
        self,
        accumulator: &mut Accumulator<W>,
        group: usize,
        left: LeftFragment<T>,
        right: RightFragment<T>,
    ) {
        let ([a, b], [c, d]) = (accumulator.pair(0, group), accumulator.pair(1, group));
        // SAFETY: the warp is converged.
        let [a, b, c, d] = unsafe { mma::m16n8k16(T::DTYPE, [a, b, c, d], left.0, right.0) };
        accumulator.set_pair(0, group, [a, b]);
        accumulator.set_pair(1, group, [c, d]);
    }

    /// Adds `left * right` to fragment `n` of `accumulator`.
    #[inline(always)]
    pub fn mma<T: Float16, const W: usize>(
        self,
        accumulator: &mut Accumulator<W>,
        n: usize,
        left: LeftFragment<T>,
        right: [RightFragment<T>; 2],
    ) {
        self.mma_group(accumulator, 2 * n, left, right[0]);
        self.mma_group(accumulator, 2 * n + 1, left, right[1]);
    }

    /// `accumulators += a bᵀ`, for `16 * M` rows. `a(m, k)` gives each fragment of the left operand as it is needed.
    #[inline(always)]
    pub fn mma_abt_add<T: Float16, const M: usize, const N: usize, const K: usize>(
        self,
        accumulators: &mut [Accumulator<N>; M],
        a: impl Fn(usize, usize) -> LeftFragment<T>,
        b: SharedTile<T, N, K>,
    ) {
        for k in 0..K {
            let mut left = [LeftFragment::ZERO; M];
            for m in 0..M {
                left[m] = a(m, k);
            }
            for n in 0..N {
                let right = b.right_fragments(self, n, k);
                for m in 0..M {
                    self.mma(&mut accumulators[m], n, left[m], right);
                }
            }
        }
    }

    /// `accumulators += a b`, for `16 * M` rows.
    #[inline(always)]
    pub fn mma_ab_add<T: Float16, const M: usize, const N: usize, const K: usize>(
        self,
        accumulators: &mut [Accumulator<N>; M],
        a: &[Operand<T, K>; M],
        b: SharedTile<T, K, N>,
    ) {
        for k in 0..K {
            for n in 0..N {
                let right = b.right_fragments_transposed(self, k, n);
                for m in 0..M {
                    self.mma(&mut accumulators[m], n, a[m].0[k], right);
                }
            }
        }
    }
}
