//! A K tile of NVFP4 in shared memory, and its block-scaled `mma.sync`.

use crate::abi::blackwell::{K_TILE, ROW_SCALE_BYTES, ROW_VALUE_BYTES};
use crate::ptx::warp::lane_id;
use crate::ptx::{blackwell, shared};
use crate::tile::{Accumulator, E2M1, F16, InShared, SharedTile, Warp};

/// The MMAs that a K tile takes. Each covers 64 elements of K, and so one word of each row's scales.
pub const MMA_STEPS: usize = K_TILE as usize / 64;
/// The rows whose scales lie together.
pub const SCALE_BLOCK_ROWS: u32 = 128;

/// `16 * R` rows of 256 e2m1 values, and after them their scales. `R` is a multiple of 8.
///
/// The scales have cuBLAS's blocked layout, which is what `tcgen05.cp` takes: 512 bytes for each 128 rows and each step.
#[derive(Clone, Copy)]
pub struct Nvfp4Tile<const R: usize> {
    address: u32,
}

/// 16 rows by 64 elements with their scales, as the left operand of `mma.sync`.
#[derive(Clone, Copy)]
pub struct ScaledLeft([u32; 4], u32);

/// 64 elements of K for 8 columns with their scales, as the right operand.
#[derive(Clone, Copy)]
pub struct ScaledRight([u32; 2], u32);

impl<const R: usize> InShared for Nvfp4Tile<R> {
    const BYTES: u32 = Self::ROWS * (ROW_VALUE_BYTES + ROW_SCALE_BYTES);
    /// TMA and `tcgen05` swizzle by address, in a pattern of 1,024 bytes.
    const ALIGN: u32 = 1024;

    #[inline(always)]
    unsafe fn at(address: u32) -> Self {
        const { assert!(Self::ROWS.is_multiple_of(SCALE_BLOCK_ROWS)) };
        Self { address }
    }
}

impl<const R: usize> Nvfp4Tile<R> {
    pub const ROWS: u32 = 16 * R as u32;

    #[inline(always)]
    pub fn values(self) -> SharedTile<E2M1, R, { K_TILE as usize / 16 }> {
        // SAFETY: the values start the tile, and its holder may read them.
        unsafe { SharedTile::at(self.address) }
    }

    /// Where the word of a row's four scales for `step` lies.
    #[inline(always)]
    pub fn scale_address(self, row: u32, step: u32) -> u32 {
        let block = self.address + Self::ROWS * ROW_VALUE_BYTES + row / 128 * (128 * ROW_SCALE_BYTES);
        block + 512 * step + row % 32 * 16 + row % 128 / 32 * 4
    }

    /// The 16 rows from `row` on, with four values counted as one element. A step is then a 16-bit fragment, whose
    /// registers are also those of the 4-bit MMA.
    ///
    /// # Safety
    /// `row` is a multiple of 16 within the tile.
    #[inline(always)]
    unsafe fn as_halves(self, row: u32) -> SharedTile<F16, 1, MMA_STEPS> {
        // SAFETY: these are the bytes of `values`, and the caller's promise.
        unsafe { SharedTile::<F16, R, MMA_STEPS>::at(self.address).rows(row) }
    }

    /// One step of the 16 rows from `row` on, as a left operand.
    ///
    /// # Safety
    /// `row` is a multiple of 16 within the tile.
    #[inline(always)]
    pub unsafe fn left(self, warp: Warp, row: u32, step: usize) -> ScaledLeft {
        let scales = self.scale_address(row, step as u32) + 16 * (lane_id() / 4 + lane_id() % 2 * 8);
        // SAFETY: the caller's promise, and the tile's holder may read it.
        unsafe { ScaledLeft(self.as_halves(row).left_fragment(warp, 0, step).0, shared::ld_u32(scales)) }
    }

    /// The same as the B of `A Bᵀ`: a right operand for each 8 rows.
    ///
    /// # Safety
    /// As [`Self::left`].
    #[inline(always)]
    pub unsafe fn right(self, warp: Warp, row: u32, step: usize) -> [ScaledRight; 2] {
        let scales = self.scale_address(row, step as u32) + 16 * (lane_id() / 4);
        // SAFETY: the caller's promise, and the tile's holder may read it.
        unsafe {
            let [first, second] = self.as_halves(row).right_fragments(warp, 0, step);
            [
                ScaledRight(first.0, shared::ld_u32(scales)),
                ScaledRight(second.0, shared::ld_u32(scales + 16 * 8)),
            ]
        }
    }
}

impl Warp {
    /// Adds `left * right` to fragment `n` of `accumulator`. For sm_120a only.
    #[inline(always)]
    pub fn scaled_mma<const W: usize>(
        self,
        accumulator: &mut Accumulator<W>,
        n: usize,
        left: ScaledLeft,
        right: [ScaledRight; 2],
    ) {
        for half in 0..2 {
            let (group, right) = (2 * n + half, right[half]);
            let ([a, b], [c, d]) = (accumulator.pair(0, group), accumulator.pair(1, group));
            // SAFETY: the warp is converged.
            let [a, b, c, d] =
                unsafe { blackwell::m16n8k64_nvfp4([a, b, c, d], left.0, right.0, [left.1, right.1]) };
            accumulator.set_pair(0, group, [a, b]);
            accumulator.set_pair(1, group, [c, d]);
        }
    }
}
