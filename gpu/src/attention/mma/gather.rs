//! Adds up the results of those who shared the keys of some rows: a block's warps, then a cluster's blocks.
//!
//! Only the rows that exist are handled, four columns to a thread. A decoding query fills few of a tile's.

use crate::abi::MOST_CLUSTER_BLOCKS;
use crate::abi::attention::{MmaParams, MmaTile};
use crate::attention::part::{Part, Place};
use crate::attention::softmax::Softmax;
use crate::attention::work::Work;
use crate::old_tile::{Element, Exchange, Sums, quad_column, quad_row, warp};
use crate::ptx::warp::lane_id;
use crate::ptx::{global, math, shared, thread};

/// The most warps that share some rows, and the most blocks.
const MOST: usize = MOST_CLUSTER_BLOCKS as usize;

/// A block's results in shared memory: for each warp's keys and each row, the sums and then the statistics.
struct Results<'a> {
    shape: MmaTile,
    p: &'a MmaParams,
    work: &'a Work,
    /// The rows of the tile that exist.
    rows: u32,
}

/// Stores the block's results, finished or as a part of a split.
///
/// # Safety
/// Launched as planned. Collective over the cluster, after a barrier that ended the block's use of its stages.
#[inline(always)]
pub unsafe fn store<T: Element, const D: usize>(
    shape: MmaTile,
    p: &MmaParams,
    work: &Work,
    softmax: Softmax,
    out: &Sums<D>,
) {
    let (warp, scale_log2) = (warp::index(), p.common.scoring.scale_log2);
    let rows =
        (work.item.q_len * p.common.schedule.packing.get() - work.item.tile * shape.rows).min(shape.rows);
    let results = Results { shape, p, work, rows };
    // A piece is a chunk for each lane of a warp.
    let pieces = (rows * shape.head_dim / 4).div_ceil(32);
    let clustered = thread::HOPPER && shape.clusters() && p.cluster.get() > 1;
    let exchange = Exchange::new(shared::base() + shape.inbox_offset(), p.cluster, 32, 2);
    if clustered {
        exchange.open(pieces, warp);
    }
    results.write(warp, softmax, out);
    thread::sync_threads();
    if clustered {
        exchange.await_blocks();
    }

    let mut piece = warp;
    while piece < math::opaque(pieces) {
        let part = Part::sum::<MOST>(shape.key_warps(), scale_log2, |key_warp| results.read(key_warp, piece));
        if clustered {
            let ([reference, sum], sums) = part.to_bits();
            exchange.send(piece, |vector| if vector == 0 { sums } else { [reference, sum, 0, 0] });
        } else {
            results.store::<T>(piece, part);
        }
        piece += shape.warps();
    }
    let mut piece = warp;
    while clustered && piece < math::opaque(pieces) {
        if exchange.owns(piece) {
            exchange.await_parts();
            let part = Part::sum::<MOST>(MOST_CLUSTER_BLOCKS, scale_log2, |block| {
                let vector = |vector: u32| exchange.part(piece, block.min(p.cluster.get() - 1), vector);
                let (sums, [reference, sum, ..]) = (vector(0), vector(1));
                if block < p.cluster.get() { Part::from_bits([reference, sum], sums) } else { Part::EMPTY }
            });
            results.store::<T>(piece, part);
        }
        piece += shape.warps();
    }
}

impl Results<'_> {
    #[inline(always)]
    fn address(&self, key_warp: u32, row: u32) -> u32 {
        shared::base() + (key_warp * self.shape.rows + row) * self.shape.result_row_bytes()
    }

    /// This lane's row in a piece, which may not exist, and its chunk of four columns.
    #[inline(always)]
    fn chunk(&self, piece: u32) -> (u32, u32) {
        let (number, in_row) = (32 * piece + lane_id(), self.shape.head_dim / 4);
        (number / in_row, number % in_row)
    }

    /// # Safety
    /// Collective over the warp, and the stages are free.
    #[inline(always)]
    unsafe fn write<const D: usize>(&self, warp: u32, softmax: Softmax, out: &Sums<D>) {
        let (key_warps, column) = (self.shape.key_warps(), quad_column());
        let totals = [warp::sum::<4>(softmax.0[0].sum), warp::sum::<4>(softmax.0[1].sum)];
        for r in 0..2 {
            let row = warp / key_warps * self.shape.warp_rows + quad_row() + 8 * r as u32;
            if row >= self.rows {
                continue;
            }
            let address = self.address(warp % key_warps, row) + 4 * column;
            for eight in 0..2 * D {
                let (block, i) = (&out.0[eight / 2], eight % 2 * 4 + 2 * r);
                shared::st_v2(address + 32 * eight as u32, [block[i].to_bits(), block[i + 1].to_bits()]);
            }
            shared::st_v2(address + 64 * D as u32, [softmax.0[r].reference.to_bits(), totals[r].to_bits()]);
        }
    }

    /// # Safety
    /// A barrier follows every warp's [`Self::write`].
    #[inline(always)]
    unsafe fn read(&self, key_warp: u32, piece: u32) -> Part {
        let (row, chunk) = self.chunk(piece);
        let address = self.address(key_warp, row.min(self.rows - 1));
        Part::from_bits(shared::ld_v2(address + 4 * self.shape.head_dim), shared::ld_v4(address + 16 * chunk))
    }

    /// # Safety
    /// Launched as planned, and the piece is this warp's to store.
    #[inline(always)]
    unsafe fn store<T: Element>(&self, piece: u32, part: Part) {
        let (p, work, (row, chunk)) = (&self.p.common, self.work, self.chunk(piece));
        let (token, head) = work.row(p, work.item.tile * self.shape.rows + row);
        let place = Place { token, head, chunk };
        if (row >= self.rows) | (4 * chunk >= p.output.head_dim) {
            return;
        }
        if work.splits() == 1 {
            return part.finish(&p.output, &p.scoring, T::DTYPE, &work.item, place);
        }
        let ([to_statistics, to_sums], (statistics, sums)) =
            (place.partial(&p.output, &work.item, work.split()), part.to_bits());
        global::st_v4(to_sums, sums);
        if chunk == 0 {
            global::st_v2(to_statistics, statistics);
        }
    }
}
