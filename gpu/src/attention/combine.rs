//! Combines the parts of split sequences, in a fixed order.

use super::part::{Part, Place};
use super::sequence;
use crate::abi::Dtype;
use crate::abi::attention::{CombineParams, HELPER_THREADS, Item};
use crate::ptx::warp::shuffle_xor;
use crate::ptx::{global, thread};

/// Parts that a thread loads at once.
const IN_FLIGHT: u32 = 4;

/// The part that lane `lane_id() ^ lanes` holds.
///
/// # Safety
/// Collective over the warp.
#[inline(always)]
unsafe fn of_lane(part: Part, lanes: u32) -> Part {
    let (([reference, sum], [a, b, c, d]), get) = (part.to_bits(), |bits: u32| shuffle_xor(bits, lanes));
    Part::from_bits([get(reference), get(sum)], [get(a), get(b), get(c), get(d)])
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
        let (place, mut all) = (Place { token, head, chunk }, Part::EMPTY);
        let mut first_split = 0;
        while first_split < splits {
            all = Part::sum::<{ 1 + IN_FLIGHT as usize }>(1 + IN_FLIGHT, scale, |i| {
                if i == 0 {
                    return all;
                }
                let split = first_split + (i - 1) * lanes + lane;
                let [statistics, sums] = place.partial(output, &item, split.min(splits - 1));
                let part = Part::from_bits(global::ld_v2(statistics), global::ld_v4(sums));
                if split < splits { part } else { Part::EMPTY }
            });
            first_split += IN_FLIGHT * lanes;
        }
        for bit in 0..p.lane_bits {
            let other = of_lane(all, 1 << bit);
            all = Part::sum::<2>(2, scale, |i| if i == 0 { all } else { other });
        }
        if lane == 0 && number < chunks {
            all.finish(output, &p.scoring, Dtype::from_code(p.dtype), &item, place);
        }
        first_chunk += p.blocks.get() * per_block;
    }
}
