//! Tensor memory, the accumulators in it, and the MMAs that write them. For sm_100a only.

use super::{MMA_STEPS, Nvfp4Tile, SCALE_BLOCK_ROWS};
use crate::abi::ring_bytes;
use crate::ptx::{shared, tcgen05, tma};
use crate::tile::{Accumulator, Cta, StageRef, Team, Warp};

/// All 512 columns of an SM's tensor memory. Accumulators start it, and the scales of one K tile end it.
#[derive(Clone, Copy)]
pub struct TensorMemory {
    address: u32,
}

/// 128 rows by `16 * N` columns of f32 in tensor memory. Each row is a lane.
#[derive(Clone, Copy)]
pub struct TensorAccumulator<const N: usize> {
    address: u32,
}

/// The thread that issues a CTA's MMAs.
pub struct TensorCore {
    scales: u32,
}

const COLUMNS: u32 = 512;
/// The columns that hold one step's scales of 128 rows.
const SCALE_COLUMNS: u32 = 4;
/// Where the scales start. They have room for 128 rows of A and 256 of B.
const FIRST_SCALE_COLUMN: u32 = COLUMNS - 64;

impl TensorMemory {
    /// Has the first warp allocate it, and pass its address on through the shared word at `word`.
    ///
    /// # Safety
    /// A CTA calls this once, and [`Self::free`] before it exits. The word is used for nothing else.
    #[inline(always)]
    pub unsafe fn allocate(cta: Cta, warp: Warp, word: u32) -> Self {
        if warp.index() == 0 {
            // SAFETY: one whole warp is here, and the caller's promise.
            unsafe { tcgen05::alloc(word, COLUMNS) };
        }
        sync(cta);
        // SAFETY: the barrier orders the allocation's write before this.
        Self { address: warp.uniform(unsafe { shared::ld_u32(word) }) }
    }

    /// # Safety
    /// Some warp has seen the commit of every MMA, and nothing uses the memory afterwards.
    #[inline(always)]
    pub unsafe fn free(self, cta: Cta, warp: Warp) {
        sync(cta);
        if warp.index() == 0 {
            // SAFETY: one whole warp is here, and the barrier orders every access before this.
            unsafe { tcgen05::dealloc(self.address, COLUMNS) };
        }
    }

    /// Accumulator `index` of `count`, which must be a constant.
    ///
    /// # Safety
    /// `index` is below `count`. Barriers give the holder the accumulator to itself, for MMAs or for loads.
    #[inline(always)]
    pub unsafe fn accumulator<const N: usize>(self, index: u32, count: u32) -> TensorAccumulator<N> {
        assert!(count * 16 * N as u32 <= FIRST_SCALE_COLUMN);
        TensorAccumulator { address: self.address + index * 16 * N as u32 }
    }

    /// # Safety
    /// It is always the same thread of the CTA that calls this. That thread [releases](TensorCore::release) each stage
    /// that it multiplies, and [publishes](TensorCore::publish) each accumulator that it finishes.
    #[inline(always)]
    pub unsafe fn tensor_core(self) -> TensorCore {
        TensorCore { scales: self.address + FIRST_SCALE_COLUMN }
    }
}

/// A barrier of the whole CTA that orders its use of tensor memory too.
#[inline(always)]
fn sync(cta: Cta) {
    tcgen05::fence_before_sync();
    cta.sync();
    tcgen05::fence_after_sync();
}

/// The descriptor of a matrix in shared memory, whose groups of 8 rows lie `stride` bytes apart. Its fields are the
/// address and the stride in units of 16 bytes, a constant 1, and the swizzle.
#[inline(always)]
fn descriptor(address: u32, stride: u32, swizzle: u64) -> u64 {
    ((address & 0x3ffff) / 16) as u64 | ((stride / 16) as u64) << 32 | 1 << 46 | swizzle << 61
}

const NO_SWIZZLE: u64 = 0;
const SWIZZLE_128: u64 = 2;

/// The instruction descriptor of an MMA of 128 rows by `columns`. Its fields are e2m1 for A and for B, N in units of 8,
/// and M in units of 128. Those left zero choose ue4m3 scales.
const fn instruction(columns: u32) -> u32 {
    1 << 7 | 1 << 10 | (columns / 8) << 17 | 1 << 27
}

impl TensorCore {
    /// Starts `accumulator = a bᵀ` over one K tile, or `+=` if it `accumulates`.
    #[inline(always)]
    pub fn mma_abt<const N: usize>(
        &self,
        accumulator: TensorAccumulator<N>,
        a: Nvfp4Tile<8>,
        b: Nvfp4Tile<N>,
        accumulates: bool,
    ) {
        const { assert!(N <= 16) };
        // Threads may have written some of the tiles, and other warps have loaded from the accumulator.
        tma::fence_proxy_async();
        tcgen05::fence_after_sync();
        let a_scales = self.copy_scales(a, self.scales);
        let b_scales = self.copy_scales(b, self.scales + MMA_STEPS as u32 * SCALE_COLUMNS);
        for step in 0..MMA_STEPS {
            let values = |address: u32| descriptor(address, 1024, SWIZZLE_128) + 2 * step as u64;
            // SAFETY: the tiles stay as they are until `release`, and the accumulator is this thread's until `publish`.
            unsafe {
                tcgen05::mma_nvfp4(
                    accumulator.address,
                    [values(a.values().row_address(0, 0)), values(b.values().row_address(0, 0))],
                    [a_scales[step], b_scales[step]],
                    instruction(Nvfp4Tile::<N>::ROWS),
                    accumulates | (step > 0),
                )
            };
        }
    }

    /// Starts copying a tile's scales to the columns from `to` on, and returns where each step's are. The copies wait
    /// for the earlier MMAs, which still read those columns.
    #[inline(always)]
    fn copy_scales<const R: usize>(&self, tile: Nvfp4Tile<R>, mut to: u32) -> [u32; MMA_STEPS] {
        let mut starts = [0; MMA_STEPS];
        for step in 0..MMA_STEPS {
            starts[step] = to;
            for block in 0..Nvfp4Tile::<R>::ROWS / SCALE_BLOCK_ROWS {
                let from = tile.scale_address(block * SCALE_BLOCK_ROWS, step as u32);
                // SAFETY: only this thread uses the scales' columns, and the tile stays as it is until `release`.
                unsafe { tcgen05::copy_32x128b(to, descriptor(from, 128, NO_SWIZZLE)) };
                to += SCALE_COLUMNS;
            }
        }
        starts
    }

    /// Gives a stage back to its producer, once the MMAs so far have ended.
    #[inline(always)]
    pub fn release<S>(&self, stage: &StageRef<S>) {
        // SAFETY: a stage's empty barrier follows its full one, and awaits this one arrival.
        unsafe { tcgen05::commit(stage.full + ring_bytes(1) / 2) }
    }

    /// Marks the stage that stands for an accumulator as full, once the MMAs so far have ended.
    #[inline(always)]
    pub fn publish<S>(&self, stage: &StageRef<S>) {
        // SAFETY: the full barrier awaits this one arrival.
        unsafe { tcgen05::commit(stage.full) }
    }
}

impl<const N: usize> TensorAccumulator<N> {
    /// The 16 rows from `row` on, and `16 * W` columns from each of `columns` on. The accumulator may be given back as
    /// soon as this returns.
    ///
    /// # Safety
    /// The columns exist. `row` is a multiple of 16 in the warp's own quarter of the lanes, which is quarter `w % 4` for
    /// warp `w` of the CTA.
    #[inline(always)]
    pub unsafe fn load<const W: usize>(self, _: Warp, row: u32, columns: [u32; 2]) -> [Accumulator<W>; 2] {
        let mut loaded = [Accumulator::ZERO; 2];
        tcgen05::fence_after_sync();
        for index in 0..2 {
            for fragment in 0..W {
                let address = self.address + (row << 16) + columns[index] + 16 * fragment as u32;
                // SAFETY: the caller's promise, the warp is converged, and the holder may read the accumulator.
                loaded[index].0[fragment] = unsafe { tcgen05::ld_16x16(address) };
            }
        }
        // SAFETY: the warp is converged.
        unsafe { tcgen05::wait_for_loads() };
        tcgen05::fence_before_sync();
        // No arithmetic on the registers may move above the wait.
        loaded[0].fence();
        loaded[1].fence();
        loaded
    }
}
