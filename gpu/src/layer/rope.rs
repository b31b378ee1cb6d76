//! What lies between the QKV projection and attention: the norm of each Q and K head, the rotary position
//! embedding, and the append of K and V to the caches, which may hold FP8. Each step can be switched off.
//!
//! A CTA takes heads of one section: Q, K or V. A head has a chunk in each of some adjacent threads, and a thread
//! takes the same chunk of up to four heads of one token.

use core::array::from_fn;
use core::hint::cold_path;

use super::norm::{sum_of_squares, sum_over_lanes};
use super::rotation::Rotation;
use super::row::{Chunk, Packed, Row, round, widen};
use super::{load_index, report, wait_for_earlier_launch};
use crate::abi::layer::norm::Weights;
use crate::abi::layer::rope::{MAX_HEADS_PER_THREAD, Params, Section, THREADS};
use crate::abi::layer::{CHUNK, PADDING_SLOT};
use crate::abi::{Dtype, status};
use crate::ptx::{global, math, thread};
use crate::tile::{Reciprocal, Warp, e4m3};

const HEADS: usize = MAX_HEADS_PER_THREAD as usize;

/// The kernel.
///
/// # Safety
/// Launched as planned.
#[inline(always)]
pub unsafe fn run(p: &Params) {
    // SAFETY: no thread leaves early, and whatever is collective stands under conditions that hold for the whole CTA.
    let warp = unsafe { Warp::current() };
    let section = section_of_cta(p);
    let Share { token, first_head, heads: count, column } = Share::of_thread(p, &section);
    let load_heads = #[inline(always)]
    || -> [Packed; HEADS] {
        wait_for_earlier_launch();
        let first = section.source.row(token, first_head) + 2 * column as u64;
        // SAFETY: the head exists, and heads are aligned.
        from_fn(|i| unsafe {
            global::ld_v4_or_zero(first + i as u64 * section.source.row_stride, (i as u32) < count)
        })
    };

    // Nothing but the heads depends on the projection, so all the rest can arrive while that still runs.
    let mut heads = if p.reads_early == 0 { load_heads() } else { [[0; 4]; HEADS] };
    let (has_positions, has_slots) = ((count > 0) & (p.angles.positions != 0), (count > 0) & (p.slots != 0));
    // SAFETY: each vector has an entry for each token.
    let (position, slot) = unsafe {
        (load_index(p.angles.positions, token, has_positions), load_index(p.slots, token, has_slots))
    };
    let mut steps = Steps::none(p, &section);
    if (section.norm.address != 0) & (count > 0) {
        // SAFETY: the norm has a weight for each column, which no thread writes.
        let weights = unsafe { Row::new(section.norm.address, p.head_dim, section.norm.float.get()) };
        steps.weights = weights.load(column, 0.0);
    }
    let bad_position = has_positions & (position >= p.angles.rows);
    let bad_slot = has_slots & (slot >= p.slot_count) & (slot != PADDING_SLOT);
    if steps.rotates & has_positions & !bad_position {
        // SAFETY: the position is in the table, the lanes of a head share it, and nothing else uses shared memory.
        steps.rotation = unsafe { Rotation::load(&p.angles, position, column) };
    }
    if p.reads_early != 0 {
        heads = load_heads();
    }

    // Without a norm or a rotation, the bits are only copied.
    if (section.norm.address != 0) | steps.rotates {
        match p.dtype.get() {
            Dtype::F16 => steps.apply(warp, Dtype::F16, &mut heads),
            Dtype::Bf16 => steps.apply(warp, Dtype::Bf16, &mut heads),
        }
    }

    if bad_position | bad_slot {
        let faults = (bad_position as u32 * status::POSITION) | (bad_slot as u32 * status::SLOT);
        // SAFETY: it is the caller's status word.
        unsafe { report(p.status, if first_head + column == 0 { faults } else { 0 }) };
    } else if (section.cached == 0) | (slot != PADDING_SLOT) {
        let (page, place) = if section.cached != 0 { p.page_size.split(slot) } else { (0, token) };
        let row = section.destination.row(place, first_head) + page as u64 * section.page_stride;
        if section.quantizes != 0 {
            cold_path();
            // SAFETY: the launch ahead has ended, and the slot is in the cache.
            return unsafe { store_codes(p, &section, row + column as u64, (first_head, count), heads) };
        }
        let first = row + 2 * column as u64;
        for i in 0..HEADS {
            // SAFETY: the head exists, and its slot is in the cache. In place, a thread replaces the chunk that it loaded.
            unsafe {
                global::st_v4_if(
                    first + i as u64 * section.destination.row_stride,
                    heads[i],
                    (i as u32) < count,
                )
            };
        }
    }
}

/// Divides a thread's chunk of `count` heads by their scales, and stores the nearest e4m3 codes from `address` on.
///
/// # Safety
/// The scales may be read, and those chunks of the cache are this thread's to write.
#[inline(always)]
unsafe fn store_codes(
    p: &Params,
    section: &Section,
    address: u64,
    (first_head, count): (u32, u32),
    heads: [Packed; HEADS],
) {
    for i in 0..HEADS {
        if (i as u32) < count {
            // SAFETY: the head exists.
            let scale = unsafe { e4m3::head_scale(&section.scales, first_head + i as u32) };
            // Whatever saturates is clamped first, since the division makes NaN of an infinite quotient.
            let (mut values, limit) = (widen(p.dtype.get(), heads[i]), 2.0 * e4m3::MAX * scale.abs());
            let divisor = Reciprocal::of(scale);
            for j in 0..values.len() {
                values[j] = divisor.divide(math::max_nan(math::min_nan(values[j], limit), -limit));
            }
            let [a, b, c, d, e, f, g, h] = values;
            let codes = [e4m3::narrow([a, b, c, d]), e4m3::narrow([e, f, g, h])];
            // SAFETY: the caller's promise.
            unsafe { global::st_v2(address + i as u64 * section.destination.row_stride, codes) };
        }
    }
}

#[inline(always)]
fn section_of_cta(p: &Params) -> Section {
    match thread::block_idx_x() {
        cta if cta < p.k.first_cta => p.q,
        cta if cta < p.v.first_cta => p.k,
        _ => p.v,
    }
}

/// A thread's work: the chunk at `column` of some adjacent heads of a token.
struct Share {
    token: u32,
    first_head: u32,
    /// Zero in the lanes that only fill up a head, or the section's last CTA.
    heads: u32,
    column: u32,
}

impl Share {
    #[inline(always)]
    fn of_thread(p: &Params, section: &Section) -> Self {
        let (cta, thread) = (thread::block_idx_x() - section.first_cta, thread::thread_idx_x());
        let (token, group) = section.groups.split(cta * (THREADS >> p.lane_bits) + (thread >> p.lane_bits));
        let (first_head, column) = (group * p.heads_per_thread, thread % (1 << p.lane_bits) * CHUNK);
        let exists = (token < p.tokens) & (column < section.head_dim);
        let heads = if exists { p.heads_per_thread.min(section.heads - first_head) } else { 0 };
        Self { token, first_head, heads, column }
    }
}

/// The arithmetic on a thread's chunk of each of its heads. Only the weights and the rotation differ within a CTA.
struct Steps {
    norm: Weights,
    weights: Chunk,
    rotates: bool,
    rotation: Rotation,
    lanes_per_head: u32,
    heads_per_thread: u32,
}

impl Steps {
    /// Those of a lane that has no head, and only keeps the others company.
    #[inline(always)]
    fn none(p: &Params, section: &Section) -> Self {
        Self {
            norm: section.norm,
            weights: [0.0; _],
            rotates: section.rotates != 0,
            // SAFETY: nothing else uses shared memory.
            rotation: unsafe { Rotation::none() },
            lanes_per_head: 1 << p.lane_bits,
            heads_per_thread: p.heads_per_thread,
        }
    }

    #[inline(always)]
    fn apply(&self, warp: Warp, dtype: Dtype, heads: &mut [Packed; HEADS]) {
        for i in 0..HEADS {
            if (i as u32) < self.heads_per_thread {
                let mut values = widen(dtype, heads[i]);
                if self.norm.address != 0 {
                    let squares = sum_over_lanes(warp, sum_of_squares(values), self.lanes_per_head);
                    values = self.norm.apply(values, self.norm.inverse_rms(squares), self.weights);
                }
                if self.rotates {
                    values = self.rotation.apply(warp, values);
                }
                heads[i] = round(dtype, values);
            }
        }
    }
}
