//! Stores of a warp's 16 rows by TMA, which run on while the warp does other work. Hopper only.

use super::{InShared, Team, Warp};
use crate::abi::swizzle;
use crate::ptx::warp::lane_id;
use crate::ptx::{shared, tma};

/// Where a warp's 16 rows of `16 * W` 16-bit elements wait for their store, as TMA boxes side by side.
#[derive(Clone, Copy)]
pub struct StoreBuffer<const W: usize> {
    address: u32,
}

impl<const W: usize> InShared for StoreBuffer<W> {
    const BYTES: u32 = 512 * W as u32;
    const ALIGN: u32 = 16 * Self::BOX_COLUMNS;

    #[inline(always)]
    unsafe fn at(address: u32) -> Self {
        Self { address }
    }
}

impl<const W: usize> StoreBuffer<W> {
    const BOX_COLUMNS: u32 = swizzle::box_columns(16 * W as u32);
    const BOX_BYTES: u32 = 32 * Self::BOX_COLUMNS;

    /// Starts storing packed `fragments` to the tensor of `map`, with their corner at `at`.
    ///
    /// # Safety
    /// The buffer, and those rows of the tensor, are this warp's to write. The map's box is 16 rows of
    /// `swizzle::box_columns`. The warp calls [`Self::wait_until_read`] before it exits.
    #[inline(always)]
    pub unsafe fn store(
        self,
        warp: Warp,
        fragments: [[u32; 4]; W],
        map: u64,
        [column, row, batch]: [u32; 3],
    ) {
        self.wait_until_read();
        warp.sync();
        for fragment in 0..W {
            let first = 16 * fragment as u32;
            let chunk = first % Self::BOX_COLUMNS / 8 + lane_id() / 16;
            let offset = swizzle::offset(2 * Self::BOX_COLUMNS, lane_id() % 16, chunk);
            // SAFETY: the place is in the buffer, which the last store has finished reading.
            unsafe {
                shared::stmatrix(self.box_address(first / Self::BOX_COLUMNS) + offset, fragments[fragment])
            };
        }
        tma::fence_proxy_async();
        warp.sync();
        if warp.elect() {
            for index in 0..Self::BYTES / Self::BOX_BYTES {
                let at = [column + index * Self::BOX_COLUMNS, row, batch];
                // SAFETY: the caller's promise, and the fence has ordered the writes above before this.
                unsafe { tma::store_3d(map, at, self.box_address(index)) };
            }
            tma::commit_group();
        }
    }

    /// Waits until this thread's stores have read their buffers.
    #[inline(always)]
    pub fn wait_until_read(self) {
        tma::wait_group_read();
    }

    #[inline(always)]
    fn box_address(self, index: u32) -> u32 {
        self.address + index * Self::BOX_BYTES
    }
}
