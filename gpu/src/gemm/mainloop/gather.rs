//! Loads the rows of a 16-bit A by index, as a mixture of experts needs them. TMA cannot do that on Hopper, so these
//! copies are `cp.async`.

use core::array::from_fn;
use core::ops::Range;

use crate::abi::Matrix;
use crate::abi::gemm::{Gather, K_TILE};
use crate::abi::swizzle::PANEL_ROW_BYTES;
use crate::gemm::schedule::Tile;
use crate::ptx::warp::lane_id_here;
use crate::ptx::{cp_async, global, thread};
use crate::tile::compiler::{as_written, rolled};
use crate::tile::load::RowLoader;
use crate::tile::{Float16, SharedTile, Warp};

/// One K tile of `16 * M` rows.
type Rows<T, const M: usize> = SharedTile<T, M, { K_TILE as usize / 16 }>;

/// The index of `row` if it comes before `row_end`, and else zero.
///
/// # Safety
/// There is an index for each row before `row_end`.
#[inline(always)]
unsafe fn index(indices: u64, row: u32, row_end: u32) -> u32 {
    // SAFETY: the caller's promise.
    unsafe { global::ld_u32_or(indices + 4 * row as u64, row < row_end, 0) }
}

/// A warp that loads all the rows of a tile by itself. They are 16-byte aligned.
pub struct GatheringWarp<'a, const M: usize, const WARPS: u32> {
    warp: Warp,
    a: &'a Matrix,
    rows: u32,
    /// Each lane holds the index of one row in every 32. Only the first half of these is used.
    indices: [u32; M],
}

impl<'a, const M: usize, const WARPS: u32> GatheringWarp<'a, M, WARPS> {
    /// The most runs of 8 rows that a warp takes.
    const RUNS: usize = (2 * M).div_ceil(WARPS as usize);

    /// The first row of this warp's first run.
    #[inline(always)]
    fn first_row(warp: Warp) -> u32 {
        if WARPS == 1 { 0 } else { 8 * warp.index() }
    }

    /// # Safety
    /// Launched as planned, and `tile` exists.
    #[inline(always)]
    pub unsafe fn new(warp: Warp, gather: &'a Gather, tile: &Tile) -> Self {
        let mut indices = [0; M];
        let (lane, row_end) = (lane_id_here(), tile.row_end.min(tile.row + 16 * M as u32));
        for four in 0..const { Self::RUNS.div_ceil(4) } {
            let row = Self::first_row(warp) + 8 * WARPS * (4 * four as u32 + lane / 8) + lane % 8;
            // SAFETY: the tile's rows have indices.
            indices[four] = unsafe { index(gather.indices, tile.row + row, row_end) };
        }
        Self { warp, a: &gather.a, rows: row_end - tile.row, indices }
    }

    /// Starts copying `columns` of the tile's rows, padded with zeros to a K tile. Eight lanes take each row. Rows past
    /// the tile's last keep what they held, since no result of theirs is stored.
    ///
    /// # Safety
    /// The columns lie within A, and nothing else touches `to` until the copies have been waited for.
    #[inline(always)]
    pub unsafe fn load<T: Float16>(&self, to: Rows<T, M>, columns: Range<u32>) {
        let lane = lane_id_here();
        let (lane_row, chunk) = (lane / 8, lane % 8);
        let rows_left = as_written(self.rows.wrapping_sub(Self::first_row(self.warp) + lane_row)) as i32;
        let column = columns.start + 8 * chunk;
        let (from, bytes) =
            (self.a.address + 2 * column as u64, 2 * columns.end.saturating_sub(column).min(8));
        // Moving down by eight rows leaves the swizzle as it is.
        let places = [0, 4]
            .map(|row| as_written(to.chunk_address(0, Self::first_row(self.warp) + row + lane_row, chunk)));
        for run in 0..const { Self::RUNS.div_ceil(4) } {
            if self.rows <= 32 * WARPS * run as u32 {
                continue;
            }
            let indices: [u32; 8] =
                from_fn(|pass| self.warp.shuffle(self.indices[run], 4 * pass as u32 + lane_row));
            for pass in 0..8 {
                if 4 * run + pass / 2 >= Self::RUNS {
                    continue;
                }
                let row = 8 * WARPS * (4 * run + pass / 2) as u32 + 4 * (pass % 2) as u32;
                let (to, from) = (
                    places[pass % 2] + row / 8 * 8 * PANEL_ROW_BYTES,
                    from + indices[pass] as u64 * self.a.row_stride,
                );
                // SAFETY: the index names a row of A, and only bytes within `columns` are read.
                unsafe { cp_async::copy_if(to, from, bytes, (row as i32) < rows_left) };
            }
        }
    }
}

/// This thread's share of loading `bytes` of the tile's rows, at any alignment, among the CTA's `threads`. The indices
/// come from L1 again for each K tile, so that they take no registers from the main loop.
///
/// # Safety
/// Launched as planned, and `tile` exists. The rest is as [`RowLoader::load_next`].
#[inline(always)]
pub unsafe fn load_with_cta<T: Float16, const M: usize>(
    to: Rows<T, M>,
    gather: &Gather,
    tile: &Tile,
    bytes: Range<u32>,
    threads: u32,
) {
    let (thread, apart) = (thread::thread_idx_here(), threads / 8);
    for pass in rolled(0..16 * M as u32 / apart) {
        let first = pass * apart;
        // SAFETY: the tile's rows have indices, each of which names a row of A.
        unsafe {
            let address = gather.a.row(0, index(gather.indices, tile.row + first + thread / 8, tile.row_end));
            let row = Matrix { address, row_stride: 0, batch_stride: 0 };
            RowLoader::new(&row, 0, tile.row + first..tile.row_end, bytes.clone(), thread).load_next(
                to,
                first..first + apart,
                threads,
            );
        }
    }
}
