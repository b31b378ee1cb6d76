//! Asynchronous products of a Hopper warpgroup. Each of its four warps holds 16 of the 64 rows.
//!
//! A product only starts the work, as one group. [`wait`] ends it, and [`settle`] then hands its
//! registers back to the compiler.

use super::{Element, Operand, SharedTile, Sums};
use crate::ptx::wgmma::{self, A, Width as Accumulator};

/// The left side of a product: 64 rows of `16 * K` elements.
pub trait Left<T, const K: usize> {
    fn block(&self, k: usize) -> A;
}

impl<T: Element, const K: usize> Left<T, K> for SharedTile<T, 4, K> {
    #[inline(always)]
    fn block(&self, k: usize) -> A {
        A::Shared(self.descriptor(0, k))
    }
}

impl<T: Element, const K: usize> Left<T, K> for Operand<T, K> {
    #[inline(always)]
    fn block(&self, k: usize) -> A {
        A::Registers(self.0[k])
    }
}

/// Starts `sums = a bᵀ`, or `sums += a bᵀ` if `add`.
///
/// # Safety
/// Collective over the warpgroup. The operands are ready, and nothing but products of the same shape
/// touches them or `sums` before [`wait`].
#[inline(always)]
pub unsafe fn mma_abt<T: Element, const N: usize, const K: usize>(
    sums: &mut Sums<N>,
    a: &impl Left<T, K>,
    b: SharedTile<T, N, K>,
    add: bool,
) where
    [[f32; 8]; N]: Accumulator,
{
    wgmma::fence();
    for k in 0..K {
        Accumulator::mma_async::<false>(
            &raw mut sums.0,
            T::DTYPE,
            a.block(k),
            b.descriptor(0, k),
            add || k > 0,
        );
    }
    wgmma::commit_group();
}

/// Starts `sums = a b`, or `sums += a b` if `add`.
///
/// # Safety
/// As [`mma_abt`].
#[inline(always)]
pub unsafe fn mma_ab<T: Element, const N: usize, const K: usize>(
    sums: &mut Sums<N>,
    a: &impl Left<T, K>,
    b: SharedTile<T, K, N>,
    add: bool,
) where
    [[f32; 8]; N]: Accumulator,
{
    wgmma::fence();
    for k in 0..K {
        Accumulator::mma_async::<true>(
            &raw mut sums.0,
            T::DTYPE,
            a.block(k),
            b.descriptor(k, 0),
            add || k > 0,
        );
    }
    wgmma::commit_group();
}

/// Waits until all but the last `PENDING` products have ended.
///
/// # Safety
/// Collective over the warpgroup.
#[inline(always)]
pub unsafe fn wait<const PENDING: usize>() {
    wgmma::wait_group::<PENDING>();
}

/// Keeps the compiler from moving work on `sums` across this point: after a [`wait`], before a product.
#[inline(always)]
pub fn settle<const W: usize>(sums: &mut Sums<W>) {
    sums.for_each(|_, _, sum| wgmma::fence_accumulator(sum));
}

/// [`settle`] for a left operand, so that it is complete before its product starts.
#[inline(always)]
pub fn settle_operand<T, const W: usize>(operand: &mut Operand<T, W>) {
    for block in 0..W {
        for i in 0..4 {
            wgmma::fence_operand(&mut operand.0[block][i]);
        }
    }
}
