//! The asynchronous MMAs of a Hopper warpgroup. Each of its four warps holds 16 of every 64 rows.
//!
//! An MMA only starts the work, and returns its accumulator [`InFlight`]. Waiting is the one way to read that.

use core::mem::MaybeUninit;

use super::{Accumulator, E4M3, Float16, Operand, SharedTile, Warp};
pub use crate::ptx::wgmma::Width;
use crate::ptx::wgmma::{self, A};

/// The left operand of an MMA: rows of `16 * K` elements, in shared memory or in registers.
pub trait Left<T, const K: usize> {
    /// Its rows, in 64s.
    const SLABS: usize;

    fn fragment(&self, slab: usize, k: usize) -> A;
}

impl<T: Float16, const R: usize, const K: usize> Left<T, K> for SharedTile<T, R, K> {
    const SLABS: usize = R / 4;

    #[inline(always)]
    fn fragment(&self, slab: usize, k: usize) -> A {
        A::Shared(self.descriptor(4 * slab, k))
    }
}

impl<T: Float16, const M: usize, const K: usize> Left<T, K> for [SharedTile<T, 4, K>; M] {
    const SLABS: usize = M;

    #[inline(always)]
    fn fragment(&self, slab: usize, k: usize) -> A {
        self[slab].fragment(0, k)
    }
}

impl<T: Float16, const K: usize> Left<T, K> for Operand<T, K> {
    const SLABS: usize = 1;

    #[inline(always)]
    fn fragment(&self, _: usize, k: usize) -> A {
        // Word by word. Copied whole, two of them overlay the other variant's descriptor, and LLVM then keeps that
        // pair as one 64-bit value, which it unpacks after the wgmma's fence.
        let [a, b, c, d] = self.0[k].0;
        A::Registers([a, b, c, d])
    }
}

/// The result of an MMA, `16 * N` wide: an [`Accumulator`] for 64 rows, or an array of them for a multiple of 64.
///
/// # Safety
/// The type has the layout of `[Accumulator<N>; SLABS]`.
pub unsafe trait Accumulators<const N: usize>: Copy {
    const SLABS: usize;
}

// SAFETY: an array of one has the layout of its element.
unsafe impl<const N: usize> Accumulators<N> for Accumulator<N> {
    const SLABS: usize = 1;
}

// SAFETY: it is that type.
unsafe impl<const N: usize, const M: usize> Accumulators<N> for [Accumulator<N>; M] {
    const SLABS: usize = M;
}

/// The running warpgroup.
#[derive(Clone, Copy)]
pub struct Warpgroup {
    index: u32,
}

/// An accumulator that the tensor cores may be writing.
#[must_use]
pub struct InFlight<D, const N: usize>(MaybeUninit<D>);

impl Warpgroup {
    /// The warpgroup of `warp`.
    ///
    /// # Safety
    /// Its four warps make every call on it, and on the accumulators that it has in flight, together. An MMA's
    /// operands stay as they are until a wait has covered it.
    #[inline(always)]
    pub unsafe fn of(warp: Warp) -> Self {
        Self { index: warp.index() / 4 }
    }

    /// Its place among the warpgroups, counted as its warp's index is.
    #[inline(always)]
    pub fn index(self) -> u32 {
        self.index
    }

    /// Hands an accumulator to the tensor cores, for MMAs that add to it. All arithmetic on it ends here.
    #[inline(always)]
    pub fn hand_over<D: Accumulators<N>, const N: usize>(self, accumulator: D) -> InFlight<D, N> {
        InFlight(MaybeUninit::new(fenced(accumulator)))
    }

    /// Starts `a bᵀ`.
    #[inline(always)]
    pub fn mma_abt<T: Float16, D: Accumulators<N>, const N: usize, const K: usize>(
        self,
        a: &impl Left<T, K>,
        b: SharedTile<T, N, K>,
    ) -> InFlight<D, N>
    where
        [[f32; 8]; N]: Width,
    {
        InFlight(MaybeUninit::uninit()).issue::<false, T, K, _>(a, |k| b.descriptor(0, k), false)
    }

    /// Starts `a bᵀ` in the registers of `spent`, an earlier result that is no longer needed. In a loop that carries
    /// its result from one iteration to the next, this tells ptxas to keep that in the MMA's own registers. With
    /// [`Self::mma_abt`] it can add moves.
    #[inline(always)]
    pub fn mma_abt_over<T: Float16, D: Accumulators<N>, const N: usize, const K: usize>(
        self,
        spent: D,
        a: &impl Left<T, K>,
        b: SharedTile<T, N, K>,
    ) -> InFlight<D, N>
    where
        [[f32; 8]; N]: Width,
    {
        InFlight(MaybeUninit::new(spent)).issue::<false, T, K, _>(a, |k| b.descriptor(0, k), false)
    }

    /// Starts `accumulator + a bᵀ`.
    #[inline(always)]
    pub fn mma_abt_add<T: Float16, D: Accumulators<N>, const N: usize, const K: usize>(
        self,
        accumulator: InFlight<D, N>,
        a: &impl Left<T, K>,
        b: SharedTile<T, N, K>,
    ) -> InFlight<D, N>
    where
        [[f32; 8]; N]: Width,
    {
        accumulator.issue::<false, T, K, _>(a, |k| b.descriptor(0, k), true)
    }

    /// Starts `accumulator + a b`, or `a b` alone unless `add`.
    #[inline(always)]
    pub fn mma_ab_add_if<T: Float16, D: Accumulators<N>, const N: usize, const K: usize>(
        self,
        accumulator: InFlight<D, N>,
        add: bool,
        a: &impl Left<T, K>,
        b: SharedTile<T, K, N>,
    ) -> InFlight<D, N>
    where
        [[f32; 8]; N]: Width,
    {
        accumulator.issue::<true, T, K, _>(a, |k| b.descriptor(k, 0), add)
    }

    /// Starts `a bᵀ` on e4m3. The tensor cores add these products with fewer bits than f32 has, so `K` should be short.
    #[inline(always)]
    pub fn mma_abt_e4m3<const N: usize, const K: usize>(
        self,
        a: SharedTile<E4M3, 4, K>,
        b: SharedTile<E4M3, N, K>,
    ) -> InFlight<Accumulator<N>, N>
    where
        [[f32; 8]; N]: Width,
    {
        const { assert!(K.is_multiple_of(2), "an instruction takes two fragments along K") };
        let mut product = MaybeUninit::<Accumulator<N>>::uninit();
        let registers = product.as_mut_ptr().cast::<[[f32; 8]; N]>();
        // SAFETY: the contract of a `Warpgroup` is that of the instructions, and the first one sets every register.
        unsafe {
            wgmma::fence();
            for step in 0..K / 2 {
                Width::mma_async_e4m3(
                    registers,
                    a.descriptor(0, 2 * step),
                    b.descriptor(0, 2 * step),
                    step > 0,
                );
            }
            wgmma::commit_group();
        }
        InFlight(product)
    }

    /// Waits until every MMA but the latest has ended, so that their operands can be released.
    #[inline(always)]
    pub fn wait_for_all_but_latest(self) {
        // SAFETY: the warpgroup acts together.
        unsafe { wgmma::wait_group::<1>() }
    }
}

impl<D: Accumulators<N>, const N: usize> InFlight<D, N> {
    /// Issues one group of wgmma. `b(k)` is the descriptor of the right operand's fragment `k`.
    #[inline(always)]
    fn issue<const TRANSPOSED_B: bool, T: Float16, const K: usize, L: Left<T, K>>(
        mut self,
        a: &L,
        b: impl Fn(usize) -> u64,
        add: bool,
    ) -> Self
    where
        [[f32; 8]; N]: Width,
    {
        const { assert!(L::SLABS == D::SLABS, "the left operand and the accumulator differ in their rows") };
        let slabs = self.0.as_mut_ptr().cast::<[[f32; 8]; N]>();
        // SAFETY: only a `Warpgroup` comes here, and its contract is that of the instructions. There are `SLABS`
        // accumulators, and they are uninitialised only if `add` is false.
        unsafe {
            wgmma::fence();
            for slab in 0..D::SLABS {
                for k in 0..K {
                    Width::mma_async::<TRANSPOSED_B>(
                        slabs.add(slab),
                        T::DTYPE,
                        a.fragment(slab, k),
                        b(k),
                        add || k > 0,
                    );
                }
            }
            wgmma::commit_group();
        }
        self
    }

    /// Waits for every MMA.
    #[inline(always)]
    pub fn wait(self) -> D {
        // SAFETY: the warpgroup acts together, and the MMAs have then written every register.
        fenced(unsafe {
            wgmma::wait_group::<0>();
            self.0.assume_init()
        })
    }

    /// Waits for this accumulator while `later`, whose MMA must have been started after it, stays in flight.
    #[inline(always)]
    pub fn wait_ahead_of<E, const W: usize>(self, _later: &InFlight<E, W>) -> D {
        // SAFETY: as in `wait`.
        fenced(unsafe {
            wgmma::wait_group::<1>();
            self.0.assume_init()
        })
    }
}

/// The compiler cannot see that wgmma uses its registers later than where it stands, so arithmetic on them is fenced
/// off on both sides.
#[inline(always)]
fn fenced<D: Accumulators<N>, const N: usize>(mut accumulators: D) -> D {
    for slab in 0..D::SLABS {
        // SAFETY: `D` is that many accumulators.
        unsafe { (*core::ptr::from_mut(&mut accumulators).cast::<Accumulator<N>>().add(slab)).fence() };
    }
    accumulators
}
