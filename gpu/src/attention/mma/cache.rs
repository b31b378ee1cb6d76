//! The two MMAs on a key tile, for each type that its stage can hold.
//!
//! An FP8 cache is widened, which is exact, in one of two places. With few rows each key serves one warp, so the stage holds
//! codes, and that warp widens them in registers. That is cheapest to f16, so Q is brought to f16 too. With more rows, the
//! CTA widens each key tile once, in shared memory, to the type of Q.

use core::array::from_fn;

use crate::abi::Dtype;
use crate::abi::attention::MmaTile;
use crate::ptx::warp::lane_id;
use crate::ptx::{math, shared, thread};
use crate::tile::{
    Accumulator, E4M3, Element, F16, Float16, LeftFragment, Operand, RightFragment, SharedTile, Warp, e4m3,
    lane_column, lane_row, pack, unpack,
};

/// What K and V are in shared memory, where Q is `T`.
pub trait Staged<T: Float16>: Element {
    /// The type that the MMAs multiply.
    type Factor: Float16;

    /// Sixteen rows of Q, as [`Self::add_scores`] takes them, and what the scores of each of this lane's two rows must then
    /// be multiplied by.
    fn queries<const M: usize, const D: usize>(
        warp: Warp,
        q: SharedTile<T, M, D>,
        m: usize,
    ) -> (Operand<Self::Factor, D>, [f32; 2]);

    /// One fragment of Q, for tiles that keep it in shared memory.
    fn query_fragment<const M: usize, const D: usize>(
        warp: Warp,
        q: SharedTile<T, M, D>,
        m: usize,
        d: usize,
    ) -> LeftFragment<Self::Factor>;

    /// `scores += q kᵀ`.
    fn add_scores<const M: usize, const N: usize, const D: usize>(
        warp: Warp,
        scores: &mut [Accumulator<N>; M],
        q: impl Fn(usize, usize) -> LeftFragment<Self::Factor>,
        k: SharedTile<Self, N, D>,
    );

    /// `output += probabilities v`.
    fn add_output<const M: usize, const N: usize, const D: usize>(
        warp: Warp,
        output: &mut [Accumulator<D>; M],
        probabilities: &[Operand<Self::Factor, N>; M],
        v: SharedTile<Self, N, D>,
    );
}

impl<T: Float16> Staged<T> for T {
    type Factor = T;

    #[inline(always)]
    fn queries<const M: usize, const D: usize>(
        warp: Warp,
        q: SharedTile<T, M, D>,
        m: usize,
    ) -> (Operand<T, D>, [f32; 2]) {
        (q.operand(warp, m), [1.0; 2])
    }

    #[inline(always)]
    fn query_fragment<const M: usize, const D: usize>(
        warp: Warp,
        q: SharedTile<T, M, D>,
        m: usize,
        d: usize,
    ) -> LeftFragment<T> {
        q.left_fragment(warp, m, d)
    }

    #[inline(always)]
    fn add_scores<const M: usize, const N: usize, const D: usize>(
        warp: Warp,
        scores: &mut [Accumulator<N>; M],
        q: impl Fn(usize, usize) -> LeftFragment<T>,
        k: SharedTile<T, N, D>,
    ) {
        warp.mma_abt_add(scores, q, k);
    }

    #[inline(always)]
    fn add_output<const M: usize, const N: usize, const D: usize>(
        warp: Warp,
        output: &mut [Accumulator<D>; M],
        probabilities: &[Operand<T, N>; M],
        v: SharedTile<T, N, D>,
    ) {
        warp.mma_ab_add(output, probabilities, v);
    }
}

/// `ldmatrix` moves codes two at a time, which permutes the columns within each fragment. In K a lane gets four adjacent
/// columns, so Q is read in the same way. In V it gets two, which go to different MMAs: the first group of each fragment
/// of the output holds its even columns, and the second its odd ones.
impl<T: Float16> Staged<T> for E4M3 {
    type Factor = F16;

    #[inline(always)]
    fn queries<const M: usize, const D: usize>(
        warp: Warp,
        q: SharedTile<T, M, D>,
        m: usize,
    ) -> (Operand<F16, D>, [f32; 2]) {
        assert!(m < M);
        let (column, mut operand, mut factors) = (2 * lane_column(), Operand::ZERO, [1.0; 2]);
        for r in 0..2 {
            let (row, mut pairs) = (16 * m as u32 + lane_row() + 8 * r as u32, [[0; 2]; D]);
            for d in 0..D {
                let address =
                    q.chunk_address(d as u32 / 4, row, d as u32 % 4 * 2 + column / 8) + column % 8 * 2;
                // SAFETY: the fragment is in bounds, and the tile's holder may read it.
                pairs[d] = unsafe { shared::ld_v2(address) };
            }
            if T::DTYPE == Dtype::Bf16 {
                factors[r] = row_to_f16(warp, &mut pairs);
            }
            for group in 0..2 * D {
                operand.set_pair(r, group, pairs[group / 2][group % 2]);
            }
        }
        (operand, factors)
    }

    #[inline(always)]
    fn query_fragment<const M: usize, const D: usize>(
        _: Warp,
        _: SharedTile<T, M, D>,
        _: usize,
        _: usize,
    ) -> LeftFragment<F16> {
        unreachable!("a tile that keeps codes has Q in registers")
    }

    #[inline(always)]
    fn add_scores<const M: usize, const N: usize, const D: usize>(
        warp: Warp,
        scores: &mut [Accumulator<N>; M],
        q: impl Fn(usize, usize) -> LeftFragment<F16>,
        k: SharedTile<E4M3, N, D>,
    ) {
        for d in 0..D / 2 {
            for n in 0..N {
                // SAFETY: the warp is converged, and the tile's holder may read it.
                let codes = unsafe { shared::ldmatrix(two_fragments(k, n, d)) };
                for half in 0..2 {
                    let right = from_fn(|i| RightFragment::from_pairs(widen_to_f16(codes[2 * half + i])));
                    for m in 0..M {
                        warp.mma(&mut scores[m], n, q(m, 2 * d + half), right);
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn add_output<const M: usize, const N: usize, const D: usize>(
        warp: Warp,
        output: &mut [Accumulator<D>; M],
        probabilities: &[Operand<F16, N>; M],
        v: SharedTile<E4M3, N, D>,
    ) {
        for n in 0..N {
            for d in 0..D / 2 {
                // SAFETY: as in `add_scores`.
                let codes = unsafe { shared::ldmatrix_trans(two_fragments(v, n, d)) };
                for half in 0..2 {
                    // A word holds two columns of two keys, and a pair must hold two keys of one column.
                    let pairs: [_; 2] = from_fn(|i| widen_to_f16(math::prmt(codes[2 * half + i], 0, 0x3120)));
                    let right =
                        from_fn(|parity| RightFragment::from_pairs([pairs[0][parity], pairs[1][parity]]));
                    for m in 0..M {
                        warp.mma(&mut output[m], 2 * d + half, probabilities[m].0[n], right);
                    }
                }
            }
        }
    }
}

/// Turns this lane's share of a row from bf16 to f16, divided by the power of two that it returns. That brings the row's
/// largest value to the top of f16's range, so every value within 2^-31 of it stays exact.
#[inline(always)]
fn row_to_f16<const D: usize>(warp: Warp, pairs: &mut [[u32; 2]; D]) -> f32 {
    const BIAS: u32 = 127;
    const TOP: u32 = 14;
    let (power_of_two, mut largest) = (|biased: u32| f32::from_bits(biased << 23), 0.0);
    for i in 0..2 * D {
        let [first, second] = unpack(Dtype::Bf16, pairs[i / 2][i % 2]);
        largest = math::max(largest, math::max(first.abs(), second.abs()));
    }
    let divisor = (warp.max::<4>(largest).to_bits() >> 23).max(TOP + 1) - TOP;
    let factor = power_of_two(2 * BIAS - divisor);
    for i in 0..2 * D {
        let [first, second] = unpack(Dtype::Bf16, pairs[i / 2][i % 2]);
        pairs[i / 2][i % 2] = pack(Dtype::F16, first * factor, second * factor);
    }
    power_of_two(divisor)
}

/// [`e4m3::widen`] to f16. On Hopper, ptxas then folds the choice of a half into the conversion.
#[inline(always)]
fn widen_to_f16(codes: u32) -> [u32; 2] {
    if thread::HOPPER {
        return [math::cvt_f16x2_e4m3x2(codes), math::cvt_f16x2_e4m3x2(math::high_twice(codes))];
    }
    e4m3::widen(Dtype::F16, codes)
}

/// The address that this lane gives `ldmatrix` for fragments `2 * d` and `2 * d + 1` of fragment row `n`.
#[inline(always)]
fn two_fragments<const N: usize, const D: usize>(codes: SharedTile<E4M3, N, D>, n: usize, d: usize) -> u32 {
    assert!(n < N && 2 * d + 1 < D && D <= 8);
    // The swizzle is an exclusive or, so it can be finished last.
    let first = codes.chunk_address(0, lane_id() % 16, lane_id() / 16);
    (first ^ (32 * d as u32)) + codes.row_address(0, 16 * n as u32) - codes.row_address(0, 0)
}

/// Sixteen codes on their way into a 16-bit stage, where they will take two chunks. The eight threads of a row divide it two
/// panels at a time. Each copies its codes into one of its own two chunks, so it can widen them without a barrier.
/// Of a last, single panel it has eight codes, and one chunk.
#[derive(Clone, Copy)]
pub struct Codes {
    pub panel: u32,
    /// Where the codes land. Threads of the second panel use their second chunk, which spreads a row over all banks.
    pub chunk: u32,
}

impl Codes {
    /// The share of thread `lane` of a row, in panels `2 * step` and `2 * step + 1`.
    #[inline(always)]
    pub fn of(step: u32, lane: u32) -> Self {
        Self { panel: 2 * step + lane / 4, chunk: lane % 4 * 2 + lane / 4 }
    }
}

/// Widens the codes that this thread copied into a stage.
///
/// # Safety
/// Those copies have completed, and no other thread reads the stage before the next barrier.
#[inline(always)]
pub unsafe fn widen_in_place<T: Float16, C: Element, const KEYS: usize, const W: usize>(
    shape: MmaTile,
    stage: SharedTile<C, KEYS, W>,
) {
    let (thread, panels) = (thread::thread_idx_here(), SharedTile::<C, KEYS, W>::PANELS);
    let widen = #[inline(always)]
    |[first, second]: [u32; 2]| {
        let ([a, b], [c, d]) = (e4m3::widen(T::DTYPE, first), e4m3::widen(T::DTYPE, second));
        [a, b, c, d]
    };
    for pass in 0..shape.passes() {
        let row = shape.key_row_of(pass, thread);
        for step in 0..panels / 2 {
            let Codes { panel, chunk } = Codes::of(step, thread % 8);
            let address = stage.chunk_address(panel, row, chunk);
            // SAFETY: both chunks are this thread's, and the caller's promise.
            unsafe {
                let [a, b, c, d] = shared::ld_v4(address);
                let (own, other) = if chunk % 2 == 0 { ([a, b], [c, d]) } else { ([c, d], [a, b]) };
                shared::st_v4(address, widen(own));
                shared::st_v4(address ^ 16, widen(other));
            }
        }
        if panels % 2 == 1 {
            let address = stage.chunk_address(panels - 1, row, thread % 8);
            // SAFETY: as above.
            unsafe { shared::st_v4(address, widen(shared::ld_v2(address))) };
        }
    }
}
