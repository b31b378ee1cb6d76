//! Combines the parts of split sequences, in a fixed order.

use super::softmax::Row;
use super::{epilogue, sequence};
use crate::abi::Dtype;
use crate::abi::attention::{CombineParams, HELPER_THREADS, Item};
use crate::ptx::warp::shuffle_xor;
use crate::ptx::{global, math, thread};
use crate::tile::pack;

/// Parts that a thread loads at once.
const IN_FLIGHT: usize = 4;

/// Four columns of a row, over some of its keys.
#[derive(Clone, Copy)]
struct Part {
    row: Row,
    sums: [f32; 4],
}

impl Part {
    const EMPTY: Self = Self { row: Row::EMPTY, sums: [0.0; 4] };

    #[inline(always)]
    fn from_bits([reference, sum]: [u32; 2], [a, b, c, d]: [u32; 4]) -> Self {
        let float = f32::from_bits;
        Self {
            row: Row { reference: float(reference), sum: float(sum) },
            sums: [float(a), float(b), float(c), float(d)],
        }
    }

    #[inline(always)]
    fn absorb(&mut self, other: Self, scale_log2: f32) {
        let [keep, take] = self.row.absorb(other.row, scale_log2);
        for i in 0..4 {
            self.sums[i] = math::fma(other.sums[i], take, self.sums[i] * keep);
        }
    }

    /// The part that lane `lane_id() ^ lanes` holds.
    ///
    /// # Safety
    /// Collective over the warp.
    #[inline(always)]
    unsafe fn of_lane(self, lanes: u32) -> Self {
        let get = |value: f32| shuffle_xor(value.to_bits(), lanes);
        let [a, b, c, d] = self.sums;
        Self::from_bits([get(self.row.reference), get(self.row.sum)], [get(a), get(b), get(c), get(d)])
    }
}

/// The kernel. A few adjacent lanes share each four columns of a row, and divide its parts among them.
///
/// # Safety
/// Launched as planned, after the kernels that wrote every part of every split sequence, empty ones too.
#[inline(always)]
pub unsafe fn run(p: &CombineParams) {
    let (output, scale, lanes) = (&p.output, p.scoring.scale_log2, 1 << p.lane_bits);
    let (batch, block) = p.blocks.split(thread::block_idx_x());
    let (lane, per_block) = (thread::thread_idx_x() & (lanes - 1), HELPER_THREADS >> p.lane_bits);
    let (split_of_splits, first_partial) = (p.splits << 16, batch * p.splits * p.q_len);
    let even = Item { batch, q_len: p.q_len, split_of_splits, first_partial, ..Item::END };
    thread::griddep_wait();
    let item = if p.sequences == 0 { even } else { sequence::load_item(p.sequences, batch) };
    let splits = item.split_of_splits >> 16;
    let chunks = if splits > 1 { item.q_len * output.heads * p.chunks.get() } else { 0 };

    let mut first_chunk = block * per_block;
    while first_chunk < chunks {
        let number = first_chunk + (thread::thread_idx_x() >> p.lane_bits);
        let (row, chunk) = p.chunks.split(number.min(chunks - 1));
        let (token, head) = p.heads.split(row);
        let mut all = Part::EMPTY;
        let mut first_split = 0;
        while first_split < splits {
            let mut parts = [Part::EMPTY; IN_FLIGHT];
            for i in 0..IN_FLIGHT {
                let split = first_split + i as u32 * lanes + lane;
                let row = epilogue::partial_row(output, &item, split.min(splits - 1), token, head);
                let sums = output.partial_sums + 4 * (row * output.head_dim as u64 + 4 * chunk as u64);
                let part =
                    Part::from_bits(global::ld_v2(output.partial_stats + 8 * row), global::ld_v4(sums));
                parts[i] = if split < splits { part } else { Part::EMPTY };
            }
            for i in 0..IN_FLIGHT {
                all.absorb(parts[i], scale);
            }
            first_split += IN_FLIGHT as u32 * lanes;
        }
        for bit in 0..p.lane_bits {
            all.absorb(all.of_lane(1 << bit), scale);
        }
        if lane == 0 && number < chunks {
            let factor = epilogue::finish_row(output, &p.scoring, &item, (token, head), all.row, chunk == 0);
            let pair =
                |i: usize| pack(Dtype::from_code(p.dtype), all.sums[i] * factor, all.sums[i + 1] * factor);
            global::st_v2(
                output.out.at(batch, item.q_start + token, head) + 8 * chunk as u64,
                [pair(0), pair(2)],
            );
        }
        first_chunk += p.blocks.get() * per_block;
    }
}
