//! Q, which is kept in registers as far as they reach. Its last columns are in shared memory.

use super::Pipeline;
use crate::abi::attention::MlaTile;
use crate::ptx::wgmma::A;
use crate::ptx::{global, tma};
use crate::tile::{Barrier, Float16, Left, LeftFragment, Operand, Vectors, Warp, chunk_column, chunk_row};

const ROWS: u32 = MlaTile::ROWS;
/// The fragments of a row that are in shared memory.
const SPILLED: usize = MlaTile::SHARED_QUERY_COLUMNS as usize / 16;

/// Those columns, in chunks of eight: first every row's first chunk, then every row's second. wgmma reads this layout
/// without a swizzle, and it has no padding.
pub type SharedColumns = Vectors<{ 2 * SPILLED * ROWS as usize }>;

/// A warp's 16 rows of Q, as the left operand of `Q Kᵀ`.
pub struct Queries<T, const D: usize> {
    /// The last `SPILLED` fragments are not used.
    registers: Operand<T, D>,
    shared: SharedColumns,
}

impl<T: Float16, const D: usize> Queries<T, D> {
    const KEPT: usize = D - SPILLED;

    /// # Safety
    /// [`Self::load`] comes before any MMA.
    #[inline(always)]
    pub unsafe fn new(shared: SharedColumns) -> Self {
        Self { registers: Operand::ZERO, shared }
    }

    /// Loads the rows. Rows and columns that do not exist are zero.
    ///
    /// # Safety
    /// Launched as planned, and the launch ahead has ended. Collective over the warpgroup, before its first MMA.
    #[inline(always)]
    pub unsafe fn load(&mut self, pipeline: Pipeline<T, D>, warp: Warp) {
        let (p, (task, first_row)) = (pipeline.p, pipeline.own_rows());
        // Each lane loads one chunk of each fragment.
        let ((token, head), column) =
            (task.token_and_head(&p.common, first_row + chunk_row()), chunk_column());
        let address =
            global::base(p.q_rows.at(task.item.batch, task.item.q_start + token, head) + 2 * column as u64);
        let columns = if token < task.item.q_len { p.q_columns.saturating_sub(column) } else { 0 };
        let mut chunks = [[0; 4]; D];
        for fragment in 0..D {
            // SAFETY: the head size is a multiple of 8, so a chunk that starts within a row ends there too.
            chunks[fragment] = unsafe {
                global::ld_v4_or_zero(address + 32 * fragment as u64, (16 * fragment as u32) < columns)
            };
        }
        for fragment in 0..Self::KEPT {
            let [a, b, c, d] = warp.row_chunk(chunks[fragment]);
            self.registers.0[fragment] = LeftFragment::from_rows([a, c], [b, d]);
        }
        self.registers = self.registers.fenced();
        // SAFETY: each lane writes its own chunks, and all four warps meet at the barrier.
        unsafe {
            for i in 0..SPILLED {
                let chunk = 2 * i as u32 + column / 8;
                self.shared.write(chunk * ROWS + 16 * warp.index() + chunk_row(), chunks[Self::KEPT + i]);
            }
            tma::fence_proxy_async();
            Barrier::Warpgroup(0).sync(128);
        }
    }
}

impl<T: Float16, const D: usize> Left<T, D> for Queries<T, D> {
    const SLABS: usize = 1;

    #[inline(always)]
    fn fragment(&self, slab: usize, k: usize) -> A {
        if k < Self::KEPT {
            return self.registers.fragment(slab, k);
        }
        // A descriptor's fields, in chunks: the address, the distance to the next chunk of a row, and that to the next 8 rows.
        let address = (self.shared.vector_address(0) & 0x3ffff) / 16 + 2 * (k - Self::KEPT) as u32 * ROWS;
        A::Shared((address + (ROWS << 16)) as u64 | 8 << 32)
    }
}
