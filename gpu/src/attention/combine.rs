//! Combines the partial results of split sequences, in a fixed order.

use super::partial::{Partial, Place};
use super::sequence;
use crate::abi::attention::{CombineParams, HELPER_THREADS, Item, Split};
use crate::ptx::{global, thread};
use crate::tile::Warp;

/// The partial results that a thread loads at once.
const IN_FLIGHT: u32 = 4;

/// The partial result of the lane whose number differs from this one's in the bits of `mask`.
#[inline(always)]
fn shuffle_xor(warp: Warp, partial: Partial, mask: u32) -> Partial {
    let (([max, sum], [a, b, c, d]), get) = (partial.to_bits(), |bits: u32| warp.shuffle_xor(bits, mask));
    Partial::from_bits([get(max), get(sum)], [get(a), get(b), get(c), get(d)])
}

/// The kernel. A few adjacent lanes share each chunk of four columns, and divide its splits among them.
///
/// # Safety
/// Launched as planned, after the kernels that wrote every split of every split sequence, empty ones too.
#[inline(always)]
pub unsafe fn run(p: &CombineParams) {
    // SAFETY: the loops below have the same bounds in all threads of the CTA.
    let warp = unsafe { Warp::current() };
    let scale = p.scoring.scale_log2;
    let (batch, cta) = p.ctas_per_sequence.split(thread::block_idx_x());
    let (split, first_partial) = (Split::new(0, p.splits), batch * p.splits * p.q_len);
    let uniform = Item { batch, q_len: p.q_len, split, first_partial, ..Item::END };
    // SAFETY: `attention_prepare` wrote an item for each sequence. It ended before the launch ahead passed its own wait.
    let item = if p.sequences == 0 { uniform } else { unsafe { sequence::load_item(p.sequences, batch) } };
    let splits = item.split.count();
    // A sequence of a work list may have far fewer splits than the most that were planned for.
    let lane_bits = p.lane_bits.min(u32::BITS - (splits.saturating_sub(1) / IN_FLIGHT).leading_zeros());
    let lanes = 1 << lane_bits;
    let (lane, chunks_per_cta) = (thread::thread_idx_x() & (lanes - 1), HELPER_THREADS >> lane_bits);
    let chunks = if splits > 1 { item.q_len * p.output.heads * p.chunks.get() } else { 0 };

    // Few sequences of a work list are split, and the other CTAs leave while the launch ahead still runs. The first one stays,
    // so that this launch neither ends nor lets the next one start too early.
    let mut first_chunk = cta * chunks_per_cta;
    if first_chunk >= chunks && thread::block_idx_x() > 0 {
        return;
    }
    thread::griddep_wait();
    thread::griddep_launch_dependents();
    while first_chunk < chunks {
        // Threads past the last chunk or split load that one again, so that no load stands under a branch.
        let number = first_chunk + (thread::thread_idx_x() >> lane_bits);
        let (row, chunk) = p.chunks.split(number.min(chunks - 1));
        let (token, head) = p.heads.split(row);
        let place = Place { token, head, chunk };
        let load = |split: u32| {
            let from = place.in_split(&p.output, &item, split.min(splits - 1));
            // SAFETY: the place and the split exist, so an earlier kernel wrote them.
            let partial =
                unsafe { Partial::from_bits(global::ld_v2(from.statistics), global::ld_v4(from.output)) };
            if split < splits { partial } else { Partial::EMPTY }
        };

        let (mut all, mut first_split) = (Partial::EMPTY, 0);
        while first_split < splits {
            all = Partial::sum::<{ 1 + IN_FLIGHT as usize }>(1 + IN_FLIGHT, scale, |i| {
                if i == 0 { all } else { load(first_split + (i - 1) * lanes + lane) }
            });
            first_split += IN_FLIGHT * lanes;
        }
        for bit in 0..lane_bits {
            let other = shuffle_xor(warp, all, 1 << bit);
            all = Partial::sum::<2>(2, scale, |i| if i == 0 { all } else { other });
        }
        if lane == 0 && number < chunks {
            // SAFETY: the chunk exists, and only this lane of this CTA stores it.
            unsafe { all.finish(&p.output, &p.scoring, p.dtype.get(), &item, place) };
        }
        first_chunk += p.ctas_per_sequence.get() * chunks_per_cta;
    }
}
