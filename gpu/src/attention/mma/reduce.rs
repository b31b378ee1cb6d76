//! Adds up the partial results of those who divided a task's keys: first a CTA's warps, then a cluster's CTAs.
//!
//! Only the rows that exist are handled, since a decoding query fills few of a tile's. They are cut into *pieces*, each
//! of which gives every lane of a warp one chunk of four columns.

use super::{corner_of_warp, start};
use crate::abi::MOST_CLUSTER_BLOCKS;
use crate::abi::attention::{Common, MmaParams, MmaTile};
use crate::attention::partial::{Partial, Place};
use crate::attention::softmax::Row;
use crate::attention::task::Task;
use crate::ptx::warp::lane_id;
use crate::ptx::{global, shared};
use crate::tile::compiler::as_written;
use crate::tile::{
    Accumulator, Array, Cta, Exchange, Float16, InShared, Inbox, SharedMemory, Team, Warp, lane_column,
    lane_row,
};

/// The most warps that divide some rows' keys, and the most CTAs.
const MOST: usize = MOST_CLUSTER_BLOCKS as usize;

/// Stores the task's output, normalised or as the partial result of a split.
///
/// # Safety
/// Launched as planned. Every thread of the cluster calls it, after a barrier that ended its CTA's use of Q, K and V.
#[inline(always)]
pub unsafe fn store<T: Float16, const D: usize>(
    shape: MmaTile,
    p: &MmaParams,
    (warp, cta): (Warp, Cta),
    task: &Task,
    statistics: [Row; 2],
    output: &Accumulator<D>,
) {
    let (common, cluster) = (&p.common, start::cluster(shape, p));
    let (scale, in_cluster) = (common.scoring.scale_log2, cluster.get() > 1);
    let rows =
        (task.item.q_len * common.schedule.packing.get() - task.item.tile * shape.rows).min(shape.rows);
    let pieces = (rows * shape.head_dim / 4).div_ceil(32);

    let mut memory = SharedMemory::new(shape.operand_bytes());
    let partials = WarpPartials::<D> { shape, rows, memory: memory.array(shape.key_warps() * shape.rows) };
    // A lane sends two vectors for each piece: its chunk, and the row's statistics.
    let most_pieces = if shape.may_split_in_cluster() { shape.pieces() } else { 0 };
    let exchange = Exchange::new(Inbox::new(&mut memory, most_pieces, 32, 2), cluster);
    // SAFETY: the memory is free. Every warp of the cluster opens the exchange once, and then waits for the others.
    unsafe {
        if in_cluster {
            exchange.open(warp, pieces);
        }
        partials.write(warp, statistics, output);
        cta.sync();
        if in_cluster {
            exchange.wait_for_cluster();
        }
    }

    // Across the warps.
    let mut piece = warp.index();
    while piece < as_written(pieces) {
        // SAFETY: the barrier above follows every warp's write.
        let sum = Partial::sum::<MOST>(shape.key_warps(), scale, |key_warp| unsafe {
            partials.read(key_warp, piece)
        });
        let ([max, denominator], chunk) = sum.to_bits();
        // SAFETY: in each CTA, one warp has each piece.
        unsafe {
            if in_cluster {
                exchange.send(piece, |i| if i == 0 { chunk } else { [max, denominator, 0, 0] });
            } else {
                partials.store::<T>(common, task, piece, sum);
            }
        }
        piece += shape.warps();
    }

    // Across the cluster.
    let mut piece = warp.index();
    while in_cluster && piece < as_written(pieces) {
        if exchange.owns(piece) {
            // SAFETY: this warp has sent all its pieces, this one among them, and it alone stores this one.
            unsafe {
                exchange.wait_for_partials();
                let sum = Partial::sum::<MOST>(MOST_CLUSTER_BLOCKS, scale, |rank| {
                    let vector = |i: u32| exchange.partial(piece, rank.min(cluster.get() - 1), i);
                    let (chunk, [max, denominator, ..]) = (vector(0), vector(1));
                    if rank < cluster.get() {
                        Partial::from_bits([max, denominator], chunk)
                    } else {
                        Partial::EMPTY
                    }
                });
                partials.store::<T>(common, task, piece, sum);
            }
        }
        piece += shape.warps();
    }
}

/// One row of one warp's partial result in shared memory: `16 * D` values of output, and then the statistics.
#[derive(Clone, Copy)]
struct SharedRow<const D: usize> {
    address: u32,
}

impl<const D: usize> InShared for SharedRow<D> {
    const BYTES: u32 = MmaTile::partial_row_bytes(16 * D as u32);
    const ALIGN: u32 = 16;

    #[inline(always)]
    unsafe fn at(address: u32) -> Self {
        Self { address }
    }
}

impl<const D: usize> SharedRow<D> {
    #[inline(always)]
    fn output(self, column: u32) -> u32 {
        self.address + 4 * column
    }

    /// Each of the row's four lanes stores a copy of the statistics, at its own first column. That spares a branch.
    #[inline(always)]
    fn statistics(self, column: u32) -> u32 {
        self.output(16 * D as u32 + column)
    }
}

/// The partial results of a CTA's warps.
struct WarpPartials<const D: usize> {
    shape: MmaTile,
    /// The rows of the query tile that exist.
    rows: u32,
    /// For each of the warps that divide the keys, a whole query tile.
    memory: Array<SharedRow<D>>,
}

impl<const D: usize> WarpPartials<D> {
    /// This lane's row in a piece, which may not exist, and its chunk of that row.
    #[inline(always)]
    fn row_and_chunk(&self, piece: u32) -> (u32, u32) {
        let (number, chunks) = (32 * piece + lane_id(), self.shape.head_dim / 4);
        (number / chunks, number % chunks)
    }

    /// # Safety
    /// The memory is free.
    #[inline(always)]
    unsafe fn write(&self, warp: Warp, statistics: [Row; 2], output: &Accumulator<D>) {
        let (key_warp, column) = (warp.index() % self.shape.key_warps(), lane_column());
        for r in 0..2 {
            let row = corner_of_warp(self.shape, warp.index()).0 + lane_row() + 8 * r as u32;
            if row >= self.rows {
                continue;
            }
            // SAFETY: the row is this warp's, and these columns of it are this lane's.
            unsafe {
                let to = self.memory.get(key_warp * self.shape.rows + row);
                for fragment in 0..D {
                    let ([a, b], [c, d]) =
                        (output.pair_bits(r, 2 * fragment), output.pair_bits(r, 2 * fragment + 1));
                    let first = 16 * fragment as u32;
                    if self.shape.keeps_codes() {
                        // The two groups hold the even and the odd columns.
                        shared::st_v4(to.output(first + 2 * column), [a, c, b, d]);
                    } else {
                        shared::st_v2(to.output(first + column), [a, b]);
                        shared::st_v2(to.output(first + column + 8), [c, d]);
                    }
                }
                shared::st_v2(to.statistics(column), statistics[r].to_bits());
            }
        }
    }

    /// This lane's chunk of a piece, from one of the warps that divided the keys.
    ///
    /// # Safety
    /// A barrier follows every warp's [`Self::write`].
    #[inline(always)]
    unsafe fn read(&self, key_warp: u32, piece: u32) -> Partial {
        let (row, chunk) = self.row_and_chunk(piece);
        // SAFETY: every row that exists was written.
        unsafe {
            let from = self.memory.get(key_warp * self.shape.rows + row.min(self.rows - 1));
            Partial::from_bits(shared::ld_v2(from.statistics(0)), shared::ld_v4(from.output(4 * chunk)))
        }
    }

    /// Stores this lane's chunk of a piece in global memory, if it exists.
    ///
    /// # Safety
    /// Launched as planned, and the piece is this warp's to store.
    #[inline(always)]
    unsafe fn store<T: Float16>(&self, p: &Common, task: &Task, piece: u32, sum: Partial) {
        let (item, (row, chunk)) = (&task.item, self.row_and_chunk(piece));
        let (token, head) = task.token_and_head(p, item.tile * self.shape.rows + row);
        let place = Place { token, head, chunk };
        if (row >= self.rows) | (4 * chunk >= p.output.head_dim) {
            return;
        }
        if item.split.count() == 1 {
            // SAFETY: the place exists, and the caller's promise.
            return unsafe { sum.finish(&p.output, &p.scoring, T::DTYPE, item, place) };
        }
        let (to, (statistics, output)) = (place.in_split(&p.output, item, item.split.index()), sum.to_bits());
        // SAFETY: as above, and the workspace has room for every split's rows.
        unsafe {
            global::st_v4(to.output, output);
            if chunk == 0 {
                global::st_v2(to.statistics, statistics);
            }
        }
    }
}
