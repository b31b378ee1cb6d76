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

/// The warps that gather A for the wgmma kernel.
pub const GATHERING_WARPS: u32 = 3;
/// They take runs of 8 rows in rotation, so one warp's runs are this many rows apart.
const RUN_DISTANCE: u32 = 8 * GATHERING_WARPS;

/// One of those warps, and its share of a tile's rows, which are 16-byte aligned.
pub struct GatheringWarp<'a, const M: usize> {
    warp: Warp,
    a: &'a Matrix,
    /// The rows that the tile has.
    rows: u32,
    /// Each holds the indices of four runs, a row to a lane. Only the first few are used.
    indices: [u32; M],
}

impl<'a, const M: usize> GatheringWarp<'a, M> {
    /// The most runs that a warp has.
    const RUNS: usize = (2 * M).div_ceil(GATHERING_WARPS as usize);
    const FOURS: usize = Self::RUNS.div_ceil(4);

    /// # Safety
    /// Launched as planned, `tile` exists, and the warps are numbered from 0.
    #[inline(always)]
    pub unsafe fn new(warp: Warp, gather: &'a Gather, tile: &Tile) -> Self {
        let (lane, row_end) = (lane_id_here(), tile.row_end.min(tile.row + 16 * M as u32));
        let mut indices = [0; M];
        for four in 0..Self::FOURS {
            let row = 8 * warp.index() + RUN_DISTANCE * (4 * four as u32 + lane / 8) + lane % 8;
            // SAFETY: the tile's rows have indices.
            indices[four] = unsafe { index(gather.indices, tile.row + row, row_end) };
        }
        Self { warp, a: &gather.a, rows: row_end - tile.row, indices }
    }

    /// Starts copying `columns` of the warp's rows, padded with zeros to a K tile. Eight lanes take each row, so a run is
    /// two copies. Rows past the tile's last keep what they held, since no result of theirs is stored.
    ///
    /// # Safety
    /// The columns lie within A, and nothing else touches these rows of `to` until the copies have been waited for.
    #[inline(always)]
    pub unsafe fn load<T: Float16>(&self, to: Rows<T, M>, columns: Range<u32>) {
        let lane = lane_id_here();
        let (first_row, chunk) = (8 * self.warp.index() + lane / 8, lane % 8);
        let rows_left = as_written(self.rows.wrapping_sub(first_row)) as i32;
        let column = columns.start + 8 * chunk;
        let (from, bytes) =
            (self.a.address + 2 * column as u64, 2 * columns.end.saturating_sub(column).min(8));
        // Moving down by whole runs leaves the swizzle as it is.
        let places = [0, 4].map(|half| as_written(to.chunk_address(0, first_row + half, chunk)));
        for four in 0..Self::FOURS {
            // A `break` would keep the loop from being unrolled.
            if self.rows <= RUN_DISTANCE * 4 * four as u32 {
                continue;
            }
            let indices: [u32; 8] =
                from_fn(|copy| self.warp.shuffle(self.indices[four], 4 * copy as u32 + lane / 8));
            for copy in 0..8 {
                let (run, half) = (4 * four + copy / 2, copy % 2);
                if run < Self::RUNS {
                    let below = RUN_DISTANCE * run as u32;
                    let exists = ((below + 4 * half as u32) as i32) < rows_left;
                    let from = from + indices[copy] as u64 * self.a.row_stride;
                    // SAFETY: the index names a row of A, and only bytes within `columns` are read.
                    unsafe { cp_async::copy_if(places[half] + below * PANEL_ROW_BYTES, from, bytes, exists) };
                }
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
