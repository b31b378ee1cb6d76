//! The shape of a streaming kernel's tiles and stages.

use bytemuck::Zeroable;
use ferrofuse_gpu::abi::gemm::{ScaleCoding, StreamingLayout, StreamingTile};
use ferrofuse_gpu::abi::ring_bytes;
use ferrofuse_gpu::abi::swizzle::PANEL_COLUMNS;

use super::ENDLESS;
use crate::ops::gemm::problem::Problem;
use crate::ops::tuning;
use crate::runtime::backend::DeviceFacts;

/// A stage is made smaller until the ring has this many.
const LEAST_STAGES: u32 = 5;
/// The most fragments in a tile if A is staged. A stage can then have two segments, so that TMA reads 256 bytes of each row.
const MOST_FRAGMENTS: u32 = StreamingTile::MAX_STAGED_WARPS / 2;
/// The most panels of A in a stage of 16-bit weights.
const MOST_DENSE_PANELS: u32 = 8;
/// A is resident only if that leaves the ring this many bytes.
const LEAST_RESIDENT_RING_BYTES: u32 = 96 * 1024;
/// The time of a stage by the warps on the busiest scheduler. Few warps cannot hide each other's latencies.
const STAGE_COST: [u32; 4] = [25, 33, 42, 50];
/// A is resident only if decoding then takes at most this percentage of its time in the fastest shape of stage.
const MOST_DECODING_PERCENT: u32 = 150;

/// The layout in which the kernel of `tile` takes the problem, if there is one.
pub(super) fn choose(p: &Problem, tile: StreamingTile, device: &DeviceFacts) -> Option<StreamingLayout> {
    if tile.resident { resident(p, tile, device) } else { Some(staged(p, tile, fragments(p, tile, device)?)) }
}

/// Each SM gets one tile. Of the ways to share that among the warps, this is the one that decodes it soonest.
///
/// Beside a large A, only stages for a few warps may fit. There is then no layout, since the staged kernel has room for more.
fn resident(p: &Problem, tile: StreamingTile, device: &DeviceFacts) -> Option<StreamingLayout> {
    let (k_segments, tile_fragments) =
        (p.k_segments(), p.least_columns().div_ceil(8).div_ceil(device.sm_count));
    // A must fit, and each column needs a finisher thread. These limits also keep the sizes below within 32 bits.
    if 2 * u64::from(p.k) * u64::from(p.m) > tile.shared_bytes().into()
        || tile_fragments > 4 * StreamingTile::MAX_FINISHER_WARPS
    {
        return None;
    }
    let decoding_time = |fragments: u32, segments: u32| {
        let (strips, steps) = (tile_fragments.div_ceil(fragments), k_segments.div_ceil(segments));
        // The end of a strip costs about a tenth of a step.
        strips * (10 * steps + 1) * STAGE_COST[(fragments * segments).div_ceil(4) as usize - 1]
    };
    let cost = |fragments: u32, segments: u32| {
        let (width, decoding) =
            (tile_fragments.next_multiple_of(fragments), decoding_time(fragments, segments));
        // With nothing to decode, it matters more to use every SM.
        if tile.bits == 16 { [width, decoding, segments] } else { [decoding, width, segments] }
    };
    let if_it_fits = |fragments: u32, segments: u32| {
        let (strips, resident_slices) = (tile_fragments.div_ceil(fragments), k_segments.div_ceil(segments));
        let layout = StreamingLayout { strips, resident_slices, ..one_strip(p, tile, fragments, segments) };
        let layout = with_most_stages(layout, tile);
        let is_deep = layout.stages >= 3 && layout.stages * layout.stage_bytes() >= LEAST_RESIDENT_RING_BYTES;
        (is_deep && layout.tile_columns() <= 32 * layout.finisher_warps()).then_some(layout)
    };
    // A box of one segment uses DRAM's pages badly.
    let fewest_segments = k_segments.min(2);
    let (mut best, mut least_decoding) = (None, u32::MAX);
    for fragments in (1..=tile.max_warps()).filter(|&fragments| suits(p, fragments)) {
        for segments in (fewest_segments..=tile.max_warps() / fragments)
            .rev()
            .filter(|&it| tuning::allows("segments", it))
        {
            least_decoding = least_decoding.min(decoding_time(fragments, segments));
            let cost = cost(fragments, segments);
            if best.is_none_or(|(least, _)| cost < least) {
                best = if_it_fits(fragments, segments).map(|layout| (cost, layout)).or(best);
            }
        }
    }
    let (_, layout) = best?;
    (100 * decoding_time(layout.fragments, layout.segments) <= MOST_DECODING_PERCENT * least_decoding)
        .then_some(layout)
}

/// Whether a strip may have this many fragments. It cannot cross from one run of the weights' rows to the next.
fn suits(p: &Problem, fragments: u32) -> bool {
    let weight_run = p.runs()[1];
    tuning::allows("fragments", fragments)
        && (weight_run == ENDLESS || weight_run.is_multiple_of(8 * fragments))
}

/// A tile of one strip, with no stages and no slices of A yet.
fn one_strip(p: &Problem, tile: StreamingTile, fragments: u32, segments: u32) -> StreamingLayout {
    // The lanes of a row read neighbouring panels of quantised weights' tokens, and two rows are read together.
    let token_rows = if tile.bits == 16 || p.m == 1 { p.m } else { (p.m + 2).next_multiple_of(4) - 2 };
    let panels = segments * tile.segment_panels();
    let (scale_rows, scale_row_bytes) = scale_box(p, 8 * fragments, panels * PANEL_COLUMNS);
    StreamingLayout {
        tokens: p.m,
        token_rows,
        norm_rows: p.norm.is_some().into(),
        fragments,
        strips: 1,
        segments,
        panels,
        scale_rows,
        scale_row_bytes,
        ..Zeroable::zeroed()
    }
}

/// Gives the ring all the shared memory that is left.
fn with_most_stages(layout: StreamingLayout, tile: StreamingTile) -> StreamingLayout {
    let room = tile.shared_bytes().saturating_sub(layout.shared_bytes(tile));
    StreamingLayout { stages: room / (layout.stage_bytes() + ring_bytes(1)), ..layout }
}

/// The fragments in a tile if A is staged. Each tile reads all of A, so the best width is the one for which an SM loads the fewest bytes.
fn fragments(p: &Problem, tile: StreamingTile, device: &DeviceFacts) -> Option<u32> {
    // What the end of a tile costs, in rows of A. With 16-bit weights, memory nearly hides it.
    let epilogue = if tile.bits == 16 { 2 } else { 3 };
    let bits_per_sm = |fragments: u32| {
        let waves = p.least_columns().div_ceil(8 * fragments).div_ceil(device.sm_count);
        u64::from(waves) * u64::from(16 * fragments * tile.bits + 16 * (p.m + epilogue))
    };
    (1..=MOST_FRAGMENTS)
        .filter(|&fragments| suits(p, fragments))
        .min_by_key(|&fragments| bits_per_sm(fragments))
}

/// The rows and the bytes in a row of a box that holds the scales of `columns` rows of weights, and of `k` elements,
/// wherever those start.
fn scale_box(p: &Problem, columns: u32, k: u32) -> (u32, u32) {
    let coding = p.slots[0].tensor.with_scales(p.k).1;
    if coding.step == 0 || coding.k_shift == ScaleCoding::CONSTANT {
        return (0, 0);
    }
    let (span, bytes) = ((columns - 1) * p.slots[0].row_step * p.row_step(), coding.offset(k));
    // A box starts at a multiple of 16 bytes, and a stage's scales at a multiple of their own size.
    let skipped = 16 - (1 << (bytes | 16).trailing_zeros());
    (span.div_ceil(1 << coding.rows_shift) + 1, (skipped + bytes).next_multiple_of(16))
}

/// The layout with the most segments, and so the most warps, that still leaves a deep ring and pads K only a little.
fn staged(p: &Problem, tile: StreamingTile, fragments: u32) -> StreamingLayout {
    let with_segments = |segments: u32| {
        with_most_stages(
            StreamingLayout { staged_slices: 1, ..one_strip(p, tile, fragments, segments) },
            tile,
        )
    };
    let (k_segments, most) = (p.k_segments(), tile.max_warps() / fragments);
    // Decoding needs many warps more than it needs a deep ring.
    let (most, least_stages) =
        if tile.bits == 16 { (most.min(MOST_DENSE_PANELS), LEAST_STAGES) } else { (most, 3) };
    (2..=most.min(tuning::number("segments").unwrap_or(most)))
        .rev()
        .filter(|&segments| k_segments.next_multiple_of(segments) - k_segments <= k_segments / 16)
        .map(with_segments)
        .find(|layout| layout.stages >= tuning::number("stages").unwrap_or(least_stages))
        .unwrap_or(with_segments(1))
}
